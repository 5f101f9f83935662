//! The receiving end of a ring. Frames arrive in any order, by any rail, and are read in order.

use std::io;
use std::sync::Arc;

use fanfold_core::{View, ViewMut};

use super::ring::{self, LINE_BYTES, MAX_PAYLOAD, MOST_FRAMES, PREFIX_BYTES, Prefix, RING_BYTES, Ring};
use super::seal::Cipher;
use crate::Header;

/// A credit is sent once this part of the frames or bytes has been consumed. The rest is then still
/// enough for the largest frame, so a sender never waits for a credit that is not due.
const CREDIT_PART: usize = 4;

pub struct Inbox {
    ring: Arc<Ring>,
    cipher: Option<Cipher>,
    /// A bit for each line of the ring at which an unread frame starts.
    arrived: Box<[u64]>,
    /// That of the oldest unconsumed frame.
    pub position: u64,
    /// Its prefix once it has been peeked, and how much of its payload is consumed.
    prefix: Option<Prefix>,
    read: usize,
    /// The position in the last credit, and the frames consumed since.
    credited: u64,
    uncredited: usize,
    pub owes_credit: bool,
}

fn bit(position: u64) -> (usize, u64) {
    let line = ring::offset(position) / LINE_BYTES;
    (line / 64, 1 << (line % 64))
}

impl Inbox {
    pub fn new(ring: Arc<Ring>, cipher: Option<Cipher>) -> Self {
        let arrived = vec![0; RING_BYTES / LINE_BYTES / 64].into();
        Self {
            ring,
            cipher,
            arrived,
            position: 0,
            prefix: None,
            read: 0,
            credited: 0,
            uncredited: 0,
            owes_credit: false,
        }
    }

    /// Notes that the frame at `position` is in the ring.
    #[inline]
    pub fn arrive(&mut self, position: u64) {
        let (word, mask) = bit(position);
        self.arrived[word] |= mask;
    }

    /// Takes a frame that came over TCP.
    pub fn deliver(&mut self, position: u64, frame: View<'_>) -> io::Result<()> {
        let room = (self.position + RING_BYTES as u64).saturating_sub(position);
        if position < self.position || frame.len() as u64 > room || frame.len() > PREFIX_BYTES + MAX_PAYLOAD {
            return Err(io::Error::other("it sent a frame that lies outside its ring"));
        }
        // SAFETY: a frame goes over TCP only if no rail can deliver it any more.
        unsafe { self.ring.frame(position, frame.len()) }.write(frame);
        self.arrive(position);
        Ok(())
    }

    #[inline]
    pub fn has_frame(&self) -> bool {
        let (word, mask) = bit(self.position);
        self.arrived[word] & mask != 0
    }

    /// Needs [`Self::has_frame`].
    #[inline]
    pub fn peek(&mut self) -> io::Result<(&Header, usize)> {
        let prefix = match self.prefix {
            Some(ref prefix) => prefix,
            None => {
                let prefix = self.open()?;
                self.prefix.insert(prefix)
            }
        };
        Ok((&prefix.header, prefix.len as usize - self.read))
    }

    fn open(&mut self) -> io::Result<Prefix> {
        // SAFETY: the frame has arrived, and its sender leaves it alone until it has been credited.
        let frame = |len| *unsafe { self.ring.frame(self.position, len) };
        let mut prefix = [Prefix::default()];
        ViewMut::from(&mut prefix[..]).write(frame(PREFIX_BYTES));
        match (prefix[0].len as usize, &mut self.cipher) {
            (len, _) if len > MAX_PAYLOAD => {
                Err(io::Error::other(format!("it sent a frame of more than {MAX_PAYLOAD} bytes")))
            }
            (len, Some(cipher)) => cipher.open(self.position, frame(PREFIX_BYTES + len)),
            (_, None) => Ok(prefix[0]),
        }
    }

    #[inline]
    pub fn payload(&self) -> View<'_> {
        let len =
            PREFIX_BYTES + self.prefix.as_ref().expect("a frame is peeked before it is read").len as usize;
        let frame = match &self.cipher {
            Some(cipher) => cipher.frame(len),
            // SAFETY: as in `open`.
            None => *unsafe { self.ring.frame(self.position, len) },
        };
        frame.skip(PREFIX_BYTES + self.read)
    }

    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.read += bytes;
        let Some(prefix) = self.prefix.take_if(|prefix| self.read >= prefix.len as usize) else { return };
        let (word, mask) = bit(self.position);
        self.arrived[word] &= !mask;
        self.position += ring::extent(prefix.len as usize);
        (self.read, self.uncredited) = (0, self.uncredited + 1);
        self.owes_credit |= prefix.is_awaited != 0
            || self.uncredited >= MOST_FRAMES / CREDIT_PART
            || self.position - self.credited >= (RING_BYTES / CREDIT_PART) as u64;
    }

    /// The position to tell the sender.
    pub fn take_credit(&mut self) -> u64 {
        (self.credited, self.uncredited, self.owes_credit) = (self.position, 0, false);
        self.position
    }
}
