//! A link over shared memory, with a Unix socket to wake the peer and to notice its end.
//!
//! The receiver of a frame keeps its slot, and sends its own next frame from it: those cache lines
//! are already on its core, so they cross once per exchange instead of twice.

mod handover;
mod region;

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{Ordering, fence};

use fanfold_core::memory::{MappedFile, heap_file};
use fanfold_core::{View, ViewMut};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use self::region::{ENTRIES, Frame, INLINE_BYTES, Region, SLOT_BYTES, SLOTS};
use crate::{Header, Interest, Link, Ringer, SharedHeap};

/// An end keeps a few slots beyond its half, and returns the rest so that one-way traffic flows.
const KEPT_SLOTS: usize = SLOTS as usize / 2 + 2;

/// Where a payload is, besides the slots.
const INLINE: u8 = u8::MAX;
const LENT: u8 = u8::MAX - 1;

/// Bits of `armed`.
const FRAMES: u32 = 1;
const ROOM: u32 = 2;

/// See the [crate](crate).
#[derive(Debug)]
pub struct ShmLink {
    region: Region,
    peer_heap: MappedFile,
    socket: UnixStream,
    /// The slots that this end may fill, the most recently touched last.
    slots: Vec<u8>,
    sent: u64,
    /// The peer's `consumed`, when last read.
    taken: u64,
    consumed: u64,
    /// The frame being read, if `peeked`, and how much of its payload is consumed.
    frame: Frame,
    peeked: bool,
    read: usize,
    /// What the peer would want to be woken for since the last flush.
    news: u32,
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
        let socket = socket.into_std()?;
        ringer.add(&socket, EventFlags::IN | EventFlags::ET)?;
        let mut slots = Vec::with_capacity(SLOTS.into());
        slots.extend((0..SLOTS).filter(|slot| (slot % 2 == 0) == creator));
        Ok(Self {
            region: Region::map(file, creator)?,
            peer_heap,
            socket,
            slots,
            sent: 0,
            taken: 0,
            consumed: 0,
            frame: Frame::default(),
            peeked: false,
            read: 0,
            news: 0,
            hung_up: false,
        })
    }

    #[inline]
    fn has_entry(&mut self) -> bool {
        self.sent.wrapping_sub(self.taken) < ENTRIES || self.sent.wrapping_sub(self.taken()) < ENTRIES
    }

    #[inline]
    fn take_slot(&mut self) -> Option<u8> {
        let returned = &self.region.theirs().returned.0;
        if self.slots.is_empty() && returned.load(Ordering::Relaxed) != 0 {
            let bits = returned.swap(0, Ordering::Acquire);
            self.slots.extend((0..SLOTS).filter(|slot| bits >> slot & 1 != 0));
        }
        self.slots.pop()
    }

    /// Needs [`Self::has_entry`].
    #[inline]
    fn publish(&mut self, header: &Header, inline: [u64; 2], place: u8, len: usize) {
        let frame = Frame { header: *header, inline, extent: (len as u32) << 8 | u32::from(place) };
        // SAFETY: `has_entry` saw that the peer has consumed the frame that last used this entry.
        unsafe { self.region.publish(self.sent, &frame) };
        self.sent += 1;
        self.news |= FRAMES;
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
        if self.region.theirs().armed.0.swap(0, Ordering::Relaxed) != 0 {
            // A full socket will wake the peer anyway, and a closed one is noticed by reading.
            let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
        }
    }
}

impl Link for ShmLink {
    fn max_payload(&self) -> usize {
        SLOT_BYTES
    }

    fn send(&mut self, header: &Header, payload: View<'_>) -> io::Result<bool> {
        if !self.has_entry() {
            return Ok(false);
        }
        let (mut inline, mut place) = ([0; 2], INLINE);
        if payload.len() <= INLINE_BYTES {
            ViewMut::from(&mut inline[..]).write(payload);
        } else {
            let Some(slot) = self.take_slot() else { return Ok(false) };
            // SAFETY: this end holds the slot until it publishes the frame.
            unsafe { self.region.slot(slot) }.write(payload);
            place = slot;
        }
        self.publish(header, inline, place, payload.len());
        Ok(true)
    }

    fn flush(&mut self) -> io::Result<bool> {
        if self.news != 0 {
            // Pairs with the fence in `arm`: either the peer sees the news, or this end sees it armed.
            fence(Ordering::SeqCst);
            if self.region.theirs().armed.0.load(Ordering::Relaxed) & std::mem::take(&mut self.news) != 0 {
                self.wake_peer();
            }
        }
        Ok(true)
    }

    fn peek(&mut self) -> io::Result<Option<(&Header, usize)>> {
        if !self.peeked {
            // SAFETY: the shared counter equals `self.consumed`.
            let Some(frame) = (unsafe { self.region.published(self.consumed) }) else {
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
            slot => *unsafe { self.region.slot(slot) },
        };
        whole.part(self.read, len - self.read)
    }

    fn consume(&mut self, bytes: usize) {
        assert!(self.peeked, "a frame is peeked before it is consumed");
        let (place, len) = self.place_and_len();
        self.read += bytes;
        if self.read < len {
            return;
        }
        if place < SLOTS {
            if self.slots.len() < KEPT_SLOTS {
                self.slots.push(place);
            } else {
                self.region.ours().returned.0.fetch_or(1 << place, Ordering::Release);
            }
        }
        self.peeked = false;
        self.consumed += 1;
        self.region.ours().consumed.0.store(self.consumed, Ordering::Release);
        self.news |= ROOM;
    }

    fn arm(&mut self, interest: Interest) -> io::Result<()> {
        let bits = if interest == Interest::FramesAndRoom { FRAMES | ROOM } else { FRAMES };
        self.region.ours().armed.0.store(bits, Ordering::Relaxed);
        fence(Ordering::SeqCst);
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
        let room = self.has_entry();
        if room {
            self.publish(header, [offset, 0], LENT, len);
        }
        room
    }

    fn taken(&mut self) -> u64 {
        self.taken = self.region.theirs().consumed.0.load(Ordering::Acquire);
        self.taken
    }

    fn reach(&mut self, offset: u64, len: usize) -> io::Result<()> {
        self.peer_heap.address(offset, len).map(drop)
    }
}
