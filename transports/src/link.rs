//! What every transport provides.

use std::io;

use fanfold_core::memory::MappedFile;
use fanfold_core::{View, ViewMut};

use crate::rdma::Remote;

/// The start of every frame. It leaves room in a cache line for a link's own word and a tiny payload.
pub type Header = [u64; 5];

/// The longest payload of a lent frame. It bounds the time for which one holds up the frames behind it.
pub const MOST_LENT_BYTES: usize = 256 << 10;

/// What an armed link rings its bell for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Incoming bytes.
    Frames,
    /// Those, and room to send or frames taken by the peer.
    FramesAndRoom,
}

/// One end of an ordered, reliable stream of frames. No method blocks.
///
/// An error is final. When the peer has closed its end, reading fails with
/// [`io::ErrorKind::UnexpectedEof`], but only after every frame it sent.
pub trait Link: Send {
    /// The longest payload that [`Self::send`] takes, which is at least 64 KiB.
    fn max_payload(&self) -> usize;

    /// Takes a whole frame, or returns false if there is no room. Keeps no reference to `payload`.
    fn send(&mut self, header: &Header, payload: View<'_>) -> io::Result<bool>;

    /// Like [`Self::send`], for a payload at `offset` of the heap, from where the kernel may send it later.
    /// The peer gets what those bytes hold when it reads the frame.
    fn send_kept(&mut self, header: &Header, payload: View<'_>, _offset: u64) -> io::Result<bool> {
        self.send(header, payload)
    }

    /// Copies what it has yet to give the kernel of a kept payload, whose offset may then be used again.
    fn copy_kept(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Pushes out what `send` took, and tells a sleeping peer what has been sent or consumed. Returns
    /// true once the last frame would arrive even if this process exited.
    fn flush(&mut self) -> io::Result<bool>;

    /// The header of the oldest frame and the length of its unconsumed payload.
    fn peek(&mut self) -> io::Result<Option<(&Header, usize)>>;

    /// Whether the whole payload of the frame that was peeked has arrived.
    fn fill(&mut self) -> io::Result<bool>;

    /// The unconsumed payload, after [`Self::fill`] returned true.
    fn payload(&self) -> View<'_>;

    /// Discards the first `bytes` of the payload, and the frame if that was all of it.
    fn consume(&mut self, bytes: usize);

    /// The payload of the frame that was peeked, if it may be overwritten and [sent back](Self::send_back).
    fn returnable(&self) -> Option<ViewMut<'_>> {
        None
    }

    /// Consumes a [returnable](Self::returnable) frame, and sends what its payload now holds with no copy.
    fn send_back(&mut self, _: &Header) {
        unreachable!("no frame of this link is returnable")
    }

    /// Moves as much of the payload as has arrived and fits into `target`, and returns how much. The
    /// frame that was peeked must have some left.
    fn read_into(&mut self, target: ViewMut<'_>) -> io::Result<usize> {
        if !self.fill()? {
            return Ok(0);
        }
        let payload = self.payload();
        let bytes = payload.len().min(target.len());
        target.write(payload.part(0, bytes));
        self.consume(bytes);
        Ok(bytes)
    }

    /// Like [`Self::peek`], but a frame of up to `longest` bytes counts only once its payload is here too.
    fn peek_whole(&mut self, longest: usize) -> io::Result<Option<(&Header, usize)>> {
        let Some((_, len)) = self.peek()? else { return Ok(None) };
        if len > longest || self.fill()? { self.peek() } else { Ok(None) }
    }

    /// Consumes the frame that [`Self::peek_whole`] found, and returns its header.
    fn take_whole(&mut self) -> Header {
        let Ok(Some((&header, len))) = self.peek() else { return Header::default() };
        self.consume(len);
        header
    }

    /// Asks for the bell to ring once, at the next thing of interest. What happened before this call
    /// may go unreported, so look again after it.
    fn arm(&mut self, interest: Interest) -> io::Result<()>;

    /// Acknowledges that the bell rang for this link, and returns whether the peer has hung up. The
    /// link is then unarmed, and rings only for that.
    fn answer(&mut self) -> io::Result<bool>;

    /// Fails with [`io::ErrorKind::TimedOut`] if the peer's host has stopped answering. It is called
    /// about once a second.
    fn check_reachable(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Hangs up after the frames that have been flushed. The peer's frames can still be read.
    fn hang_up(&mut self);

    /// Whether [`SharedHeap::send_lent`] can be used.
    fn takes_lent_frames(&self) -> bool {
        self.peer_heap().is_some()
    }

    /// The way to the memory that the peer has exposed, on an RDMA link that is not encrypted.
    fn remote(&self) -> Option<Remote> {
        None
    }

    /// Access to the heaps, if the link [takes lent frames](Self::takes_lent_frames).
    fn shared_heap(&mut self) -> Option<&mut dyn SharedHeap> {
        None
    }

    /// The peer's heap, once [`SharedHeap::reach`] has been called for the bytes wanted.
    fn peer_heap(&self) -> Option<&MappedFile> {
        None
    }
}

/// The part of a link that works on the two ranks' heaps.
pub trait SharedHeap {
    /// Like [`Link::send`], but the payload stays at `offset` in this process's heap, where the peer
    /// or a card reads it. It must not change until the frame has been [taken](Self::taken).
    fn send_lent(&mut self, header: &Header, offset: u64, len: usize) -> bool;

    /// How many of the frames sent so far, lent or not, the peer is known to have consumed. The last that
    /// was lent before each flush always comes to count.
    fn taken(&mut self) -> u64;

    /// Maps `len` bytes at `offset` of the peer's heap.
    fn reach(&mut self, offset: u64, len: usize) -> io::Result<()>;
}
