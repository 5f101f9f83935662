//! Cuts a transfer's spans into pieces. Spans that lie close together in a file share one, so many small
//! tensors cost the disk no more requests than one large one.

use std::ops::Range;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::piece::Piece;
use super::{CHUNK_BYTES, Runs, SMALL_BYTES, Span, disk};

/// A larger buffer is read by requests of its own, which need no copy by the call.
const LARGEST_SHARING_BYTES: usize = CHUNK_BYTES / 4;
/// Reading this much in vain costs a fast disk less than another request would.
const WIDEST_GAP_BYTES: u64 = 16 << 10;

/// What a piece has of one span.
pub(super) struct Part {
    pub span: usize,
    pub runs: Runs,
    pub memory: Range<usize>,
}

/// A piece, and its parts in the file's order. They do not overlap, and all are on the host or on one GPU.
pub(super) struct Cut {
    pub piece: Piece,
    pub parts: SmallVec<[Part; 1]>,
}

/// How far the spans have been cut.
#[derive(Default)]
pub(super) struct Cutter {
    span: usize,
    at: usize,
}

impl Cutter {
    pub fn next(&mut self, spans: &[Span<'_>], is_write: bool) -> Option<Cut> {
        let first = self.peek(spans)?;
        let (lead, mut extent) = (&spans[first.span], first.runs.extent());
        // A write that straddled two of the file's chunks could be direct, and share cached units with others.
        let origin =
            if is_write { extent.start - extent.start % CHUNK_BYTES as u64 } else { disk::origin(&extent) };
        let limit = origin + CHUNK_BYTES as u64;
        let may_share = |span: &Span<'_>| {
            is_write || span.place.is_slice() || span.runs.len_bytes() <= LARGEST_SHARING_BYTES
        };
        let widest_gap = if is_write { 0 } else { WIDEST_GAP_BYTES };
        self.at = first.memory.end;
        let mut parts: SmallVec<[Part; 1]> = smallvec![first];
        while let Some(part) = self.peek(spans).filter(|part| part.memory.start == 0 && may_share(lead)) {
            let (span, next) = (&spans[part.span], part.runs.extent());
            let is_near = (extent.end..=extent.end + widest_gap).contains(&next.start) && next.end <= limit;
            if !(is_near
                && may_share(span)
                && Arc::ptr_eq(span.file, lead.file)
                && span.place.gpu() == lead.place.gpu())
            {
                break;
            }
            (extent.end, self.at) = (next.end, part.memory.end);
            parts.push(part);
        }
        let runs = match &parts[..] {
            [only] => only.runs,
            _ => Runs::one(extent.start, (extent.end - extent.start) as usize),
        };
        let is_small = runs.len_bytes().max(lead.runs.len_bytes()) <= SMALL_BYTES;
        Some(Cut { piece: Piece { file: Arc::clone(lead.file), runs, is_small }, parts })
    }

    fn peek(&mut self, spans: &[Span<'_>]) -> Option<Part> {
        while self.at == spans.get(self.span)?.runs.len_bytes() {
            *self = Self { span: self.span + 1, at: 0 };
        }
        let runs = spans[self.span].runs.piece(self.at);
        Some(Part { span: self.span, runs, memory: self.at..self.at + runs.len_bytes() })
    }
}

#[cfg(test)]
mod tests {
    use fanfold_core::memory::Borrowed;

    use super::*;
    use crate::storage::{Access, OpenFile, Route};

    #[test]
    fn neighbouring_writes_share_a_piece_only_inside_one_of_the_files_chunks() {
        let access = Access { read: true, route: Some(Route::Plain), ..Access::default() };
        let file = OpenFile::open(&std::env::current_exe().unwrap(), access).unwrap();
        let (half, bytes) = (CHUNK_BYTES as u64 / 2, vec![0u8; CHUNK_BYTES / 2]);
        let spans = [1, 2, 3, 4].map(|number| Span {
            file: &file,
            runs: Runs::one(number * half, bytes.len()),
            place: Borrowed::from(&bytes[..]).into(),
            tensor: None,
        });
        let mut cutter = Cutter::default();
        let cuts = std::iter::from_fn(|| cutter.next(&spans, true));
        let extents: Vec<_> = cuts.map(|cut| cut.piece.runs.extent()).collect();
        assert_eq!(extents, [half..2 * half, 2 * half..4 * half, 4 * half..5 * half]);
    }
}
