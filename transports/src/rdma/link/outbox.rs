//! The sending end of a ring. It keeps every frame until its credit, so any can be sent again.

use std::collections::VecDeque;
use std::io;
use std::mem::offset_of;
use std::sync::Arc;

use fanfold_core::View;

use super::ring::{self, MAX_PAYLOAD, MOST_FRAMES, PREFIX_BYTES, Prefix, RING_BYTES, Ring};
use super::seal::Cipher;
use crate::Header;
use crate::rdma::Memory;

/// A frame that the peer is not known to have consumed.
pub struct Sent {
    pub position: u64,
    pub len: usize,
    /// The allocation and address of its payload, if that is not in the ring.
    pub lent: Option<(Memory, u64)>,
    /// Its rail, and how many frames went there before it. `None` on TCP.
    pub carrier: Option<(usize, u64)>,
}

pub struct Outbox {
    pub ring: Arc<Ring>,
    cipher: Option<Cipher>,
    pub unconsumed: VecDeque<Sent>,
    /// The position of the next frame.
    pub end: u64,
    /// How many frames the peer has consumed.
    pub taken: u64,
}

impl Outbox {
    pub fn new(ring: Arc<Ring>, cipher: Option<Cipher>) -> Self {
        Self { ring, cipher, unconsumed: VecDeque::new(), end: 0, taken: 0 }
    }

    pub fn is_encrypted(&self) -> bool {
        self.cipher.is_some()
    }

    /// The position of the oldest frame that it keeps.
    #[inline]
    pub fn start(&self) -> u64 {
        self.unconsumed.front().map_or(self.end, |oldest| oldest.position)
    }

    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.unconsumed.len() < MOST_FRAMES
            && self.end + ring::extent(len) - self.start() <= RING_BYTES as u64
    }

    /// Copies a frame in. Needs [`Self::has_room`].
    #[inline]
    pub fn push(&mut self, header: &Header, payload: View<'_>) -> io::Result<()> {
        let prefix = Prefix { len: payload.len() as u32, header: *header, ..Prefix::default() };
        // SAFETY: the frames that lay here have been consumed.
        let frame = unsafe { self.ring.frame(self.end, PREFIX_BYTES + payload.len()) };
        match &mut self.cipher {
            Some(cipher) => frame.write(cipher.seal(self.end, &prefix, payload)?),
            None => {
                frame.write(bytemuck::bytes_of(&prefix).into());
                frame.skip(PREFIX_BYTES).write(payload);
            }
        }
        self.keep(payload.len(), None);
        Ok(())
    }

    /// Like [`Self::push`], but leaves the payload at `offset` of the heap. Never on an encrypted link.
    pub fn push_lent(&mut self, header: &Header, offset: u64, len: usize) -> io::Result<()> {
        let lent = Memory::of_heap(offset).and_then(|memory| Some((memory.address(offset, len)?, memory)));
        let (address, memory) =
            lent.ok_or_else(|| io::Error::other("a payload lies outside the shared memory"))?;
        let prefix = Prefix { len: len as u32, is_awaited: 1, header: *header, ..Prefix::default() };
        // SAFETY: as in `push`.
        unsafe { self.ring.frame(self.end, PREFIX_BYTES) }.write(bytemuck::bytes_of(&prefix).into());
        self.keep(len, Some((memory, address)));
        Ok(())
    }

    /// Spares the peer a credit for the last frame. Never on an encrypted link.
    ///
    /// # Safety
    /// No card may have been given that frame yet.
    pub unsafe fn stop_awaiting_last(&mut self) {
        let Some(last) = self.unconsumed.back() else { return };
        // SAFETY: the caller's condition.
        let prefix = unsafe { self.ring.frame(last.position, PREFIX_BYTES) };
        prefix.skip(offset_of!(Prefix, is_awaited)).write(bytemuck::bytes_of(&0u32).into());
    }

    #[inline]
    fn keep(&mut self, len: usize, lent: Option<(Memory, u64)>) {
        assert!(len <= MAX_PAYLOAD && self.has_room(len), "a frame must fit in its ring");
        self.unconsumed.push_back(Sent { position: self.end, len, lent, carrier: None });
        self.end += ring::extent(len);
    }

    /// Copies the payload of an unconsumed frame into the ring, if it is lent.
    pub fn stage(&mut self, index: usize) {
        let sent = &mut self.unconsumed[index];
        let Some((_, address)) = sent.lent.take() else { return };
        // SAFETY: the heap stays mapped, a lent payload does not change until it has been taken, and its
        // room in the ring has not been used.
        unsafe {
            let payload = View::from_raw(std::ptr::with_exposed_provenance(address as usize), sent.len);
            self.ring.frame(sent.position, PREFIX_BYTES + sent.len).skip(PREFIX_BYTES).write(payload);
        }
    }

    /// Forgets the frames before `position`. A credit that was overtaken seems to lie beyond the end.
    pub fn credit(&mut self, position: u64) {
        while position <= self.end && self.start() < position {
            self.unconsumed.pop_front();
            self.taken += 1;
        }
    }
}
