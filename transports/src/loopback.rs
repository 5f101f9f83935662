//! The link from a rank to itself.

use std::collections::VecDeque;
use std::io;

use fanfold_core::View;

use crate::{Header, Interest, Link, Ringer};

const MAX_PAYLOAD: usize = 64 << 10;

/// A link whose frames arrive at the end that sent them. The pipeline's flow control bounds its queue.
#[derive(Debug)]
pub struct LoopLink {
    ringer: Ringer,
    frames: VecDeque<(Header, Vec<u8>)>,
    /// How much of the oldest frame's payload is consumed.
    read: usize,
    armed: bool,
    hung_up: bool,
}

impl LoopLink {
    /// An empty link.
    pub fn new(ringer: Ringer) -> Self {
        Self { ringer, frames: VecDeque::new(), read: 0, armed: false, hung_up: false }
    }
}

impl Link for LoopLink {
    fn max_payload(&self) -> usize {
        MAX_PAYLOAD
    }

    fn send(&mut self, header: &Header, payload: View<'_>) -> io::Result<bool> {
        let mut bytes = Vec::new();
        payload.append_to(&mut bytes);
        self.frames.push_back((*header, bytes));
        if std::mem::take(&mut self.armed) {
            self.ringer.ring();
        }
        Ok(true)
    }

    fn flush(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn peek(&mut self) -> io::Result<Option<(&Header, usize)>> {
        match self.frames.front() {
            None if self.hung_up => Err(io::ErrorKind::UnexpectedEof.into()),
            frame => Ok(frame.map(|(header, bytes)| (header, bytes.len() - self.read))),
        }
    }

    fn fill(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn payload(&self) -> View<'_> {
        self.frames.front().map_or(View::EMPTY, |(_, bytes)| bytes[self.read..].into())
    }

    fn consume(&mut self, bytes: usize) {
        self.read += bytes;
        if self.payload().is_empty() {
            self.frames.pop_front();
            self.read = 0;
        }
    }

    fn arm(&mut self, _: Interest) -> io::Result<()> {
        self.armed = true;
        Ok(())
    }

    fn answer(&mut self) -> io::Result<bool> {
        Ok(self.hung_up)
    }

    fn hang_up(&mut self) {
        if !std::mem::replace(&mut self.hung_up, true) {
            self.ringer.ring();
        }
    }
}
