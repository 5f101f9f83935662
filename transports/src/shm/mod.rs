//! A link over shared memory, with a Unix socket to wake the peer and to notice its end.

mod handover;
mod queue;
mod region;

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use fanfold_core::memory::{MappedFile, heap_file};
use fanfold_core::{View, ViewMut};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use self::queue::{Frame, Queue};
use self::region::{Region, SLOT_BYTES, SLOTS};
use crate::{Header, Interest, Link, Ringer, SharedHeap, Unforked};

/// A payload this small shares the entry's cache line, so one transfer brings everything.
const INLINE_BYTES: usize = 16;

/// Where a payload is, besides the slots.
const INLINE: u8 = u8::MAX;
const LENT: u8 = u8::MAX - 1;

/// See the [crate](crate).
#[derive(Debug)]
pub struct ShmLink {
    queue: Queue,
    peer_heap: MappedFile,
    socket: Unforked<UnixStream>,
    /// The frame being read, if `peeked`, and how much of its payload is consumed.
    frame: Frame,
    peeked: bool,
    read: usize,
    hung_up: bool,
}

impl ShmLink {
    /// Sets up shared memory with the rank at the other end of `socket`. Exactly one is the `creator`.
    pub async fn open(socket: tokio::net::UnixStream, creator: bool, ringer: Ringer) -> io::Result<Self> {
        handover::give(&socket, &heap_file()?).await?;
        let peer_heap = MappedFile::new(handover::take(&socket).await?)?;
        let file = if creator { Region::create()? } else { handover::take(&socket).await? };
        if creator {
            handover::give(&socket, &file).await?;
        }
        let socket = Unforked::new(socket.into_std()?);
        ringer.add(&socket, EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            queue: Queue::new(Region::map(file, creator)?, creator),
            peer_heap,
            socket,
            frame: Frame::default(),
            peeked: false,
            read: 0,
            hung_up: false,
        })
    }

    /// Needs [`Queue::has_entry`].
    #[inline]
    fn publish(&mut self, header: &Header, inline: [u64; 2], place: u8, len: usize) {
        // Both were just written a word at a time, and a wider load would wait for those stores.
        // SAFETY: a reference can be read.
        let word = |word: &u64| unsafe { std::ptr::read_volatile(word) };
        let (header, inline) = (header.each_ref().map(word), inline.each_ref().map(word));
        let frame = Frame { header, inline, extent: (len as u32) << 8 | u32::from(place) };
        // SAFETY: `has_entry` saw that the peer has consumed the frame that last used this entry.
        unsafe { self.queue.publish(&frame) };
    }

    #[inline]
    fn place_and_len(&self) -> (u8, usize) {
        (self.frame.extent as u8, (self.frame.extent >> 8) as usize)
    }

    #[inline]
    fn check_frame(&mut self) -> io::Result<()> {
        match self.place_and_len() {
            (INLINE, ..=INLINE_BYTES) | (..SLOTS, ..=SLOT_BYTES) => Ok(()),
            (LENT, len) => self.reach(self.frame.inline[0], len),
            _ => Err(io::Error::other("it sent a frame that lies outside the shared memory")),
        }
    }

    #[cold]
    fn wake_peer(&self) {
        // A full socket will wake the peer anyway, and a closed one is noticed by reading.
        let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
    }
}

impl Link for ShmLink {
    fn max_payload(&self) -> usize {
        SLOT_BYTES
    }

    fn send(&mut self, header: &Header, payload: View<'_>) -> io::Result<bool> {
        if !self.queue.has_entry() {
            return Ok(false);
        }
        let (mut inline, mut place) = ([0; 2], INLINE);
        if payload.len() <= INLINE_BYTES {
            ViewMut::from(&mut inline[..]).write(payload);
        } else {
            let Some(slot) = self.queue.take_slot() else { return Ok(false) };
            // SAFETY: this end holds the slot until it publishes the frame.
            unsafe { self.queue.region().slot(slot) }.write(payload);
            place = slot;
        }
        self.publish(header, inline, place, payload.len());
        Ok(true)
    }

    fn flush(&mut self) -> io::Result<bool> {
        if self.queue.must_wake() {
            self.wake_peer();
        }
        Ok(true)
    }

    #[inline(always)]
    fn peek(&mut self) -> io::Result<Option<(&Header, usize)>> {
        if !self.peeked {
            let Some(frame) = self.queue.front() else {
                return if self.hung_up { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(None) };
            };
            self.frame = frame;
            self.check_frame()?;
            (self.peeked, self.read) = (true, 0);
        }
        Ok(Some((&self.frame.header, self.place_and_len().1 - self.read)))
    }

    fn fill(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn payload(&self) -> View<'_> {
        assert!(self.peeked, "a frame is peeked before it is read");
        let (place, len) = self.place_and_len();
        let whole = match place {
            INLINE => View::from(&self.frame.inline[..]),
            // SAFETY: the peer leaves a lent payload alone until its frame is consumed.
            LENT => *unsafe { self.peer_heap.view(self.frame.inline[0], len) },
            // SAFETY: the slot came with the frame, and goes only when that is consumed.
            slot => *unsafe { self.queue.region().slot(slot) },
        };
        whole.part(self.read, len - self.read)
    }

    #[inline(always)]
    fn consume(&mut self, bytes: usize) {
        assert!(self.peeked, "a frame is peeked before it is consumed");
        let (place, len) = self.place_and_len();
        self.read += bytes;
        if self.read < len {
            return;
        }
        self.peeked = false;
        self.queue.consume((place < SLOTS).then_some(place), place == LENT);
    }

    fn returnable(&self) -> Option<ViewMut<'_>> {
        let (slot, len) = self.place_and_len();
        let is_returnable =
            self.peeked && self.read == 0 && slot < SLOTS && self.queue.is_known_to_have_entry();
        // SAFETY: the slot came with the frame, and goes only when that is consumed.
        is_returnable.then(|| unsafe { self.queue.region().slot(slot) }.part(0, len))
    }

    fn send_back(&mut self, header: &Header) {
        assert!(self.returnable().is_some(), "only a returnable frame is sent back");
        let (slot, len) = self.place_and_len();
        self.peeked = false;
        self.queue.consume(None, false);
        self.publish(header, [0; 2], slot, len);
    }

    fn arm(&mut self, interest: Interest) -> io::Result<()> {
        self.queue.arm(interest);
        Ok(())
    }

    fn answer(&mut self) -> io::Result<bool> {
        while !self.hung_up {
            match rustix::net::recv(&self.socket, &mut [0; 64], RecvFlags::empty()) {
                Err(Errno::AGAIN) => break,
                Ok((1.., _)) | Err(Errno::INTR) => {}
                Ok((0, _)) | Err(_) => self.hung_up = true,
            }
        }
        Ok(self.hung_up)
    }

    fn hang_up(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    fn shared_heap(&mut self) -> Option<&mut dyn SharedHeap> {
        Some(self)
    }

    fn peer_heap(&self) -> Option<&MappedFile> {
        Some(&self.peer_heap)
    }
}

impl SharedHeap for ShmLink {
    fn send_lent(&mut self, header: &Header, offset: u64, len: usize) -> bool {
        assert!(len < 1 << 24, "a frame's length has three bytes");
        let room = self.queue.has_entry();
        if room {
            self.publish(header, [offset, 0], LENT, len);
        }
        room
    }

    fn taken(&mut self) -> u64 {
        self.queue.taken()
    }

    fn reach(&mut self, offset: u64, len: usize) -> io::Result<()> {
        self.peer_heap.address(offset, len).map(drop)
    }
}
