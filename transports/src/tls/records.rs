//! Seals and opens the records of an established session. It does no I/O, and rustls renews the keys
//! before AES-GCM's limit of records.

use std::io::{self, IoSlice, Read, Write};
use std::ops::Range;

use rustls::Connection;

use super::TlsStream;

/// The most plaintext in a record.
const RECORD_BYTES: usize = 16 << 10;
/// rustls would read 4 KiB at a time. This hides the system call, and still stays in the cache.
const INBOX_BYTES: usize = 128 << 10;

pub struct Records {
    session: Connection,
    /// `inbox[unopened]` has been received, and not yet given to the session.
    inbox: Box<[u8]>,
    unopened: Range<usize>,
    /// The plaintext that the session holds.
    opened_bytes: usize,
    /// Reported once the plaintext before it has been.
    failure: Option<io::Error>,
}

fn tampered(cause: rustls::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("its encrypted data was altered on the way: {cause}"))
}

impl Records {
    /// Parts a stream from its session, which keeps whatever it has read ahead.
    pub fn take_from<S>(stream: TlsStream<S>) -> io::Result<(S, Self)> {
        let (stream, mut session): (S, Connection) = match stream {
            TlsStream::Client(stream) => {
                let (stream, session) = stream.into_inner();
                (stream, session.into())
            }
            TlsStream::Server(stream) => {
                let (stream, session) = stream.into_inner();
                (stream, session.into())
            }
        };
        let opened_bytes = session.process_new_packets().map_err(tampered)?.plaintext_bytes_to_read();
        let inbox = vec![0; INBOX_BYTES].into();
        Ok((stream, Self { session, inbox, unopened: 0..0, opened_bytes, failure: None }))
    }

    /// Appends the records of `head` and `body` to `wire`. A short `head` shares the first.
    pub fn seal(&mut self, head: &[u8], body: &[u8], wire: &mut Vec<u8>) -> io::Result<()> {
        let (first, rest) = body.split_at(body.len().min(RECORD_BYTES - head.len()));
        self.seal_one(&[IoSlice::new(head), IoSlice::new(first)], wire)?;
        // One at a time, so that rustls gets the same warm allocation for each.
        rest.chunks(RECORD_BYTES).try_for_each(|record| self.seal_one(&[IoSlice::new(record)], wire))
    }

    fn seal_one(&mut self, parts: &[IoSlice<'_>], wire: &mut Vec<u8>) -> io::Result<()> {
        if self.session.writer().write_vectored(parts)? < parts.iter().map(|part| part.len()).sum() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        while self.session.wants_write() {
            self.session.write_tls(wire)?;
        }
        Ok(())
    }

    /// Moves authenticated plaintext into `target`, and returns how much. If that does not fill it,
    /// nothing more can be opened until `receive`, which returns zero for "not now", has more to give.
    pub fn open(
        &mut self,
        target: &mut [u8],
        mut receive: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let (mut filled, mut is_dry) = (0, false);
        while filled < target.len() {
            if self.opened_bytes > 0 {
                let bytes = self.session.reader().read(&mut target[filled..])?;
                (filled, self.opened_bytes) = (filled + bytes, self.opened_bytes - bytes);
            } else if let Some(cause) = &self.failure {
                return if filled > 0 {
                    Ok(filled)
                } else {
                    Err(io::Error::new(cause.kind(), cause.to_string()))
                };
            } else if !self.unopened.is_empty() {
                self.failure = self.feed().err();
            } else if is_dry {
                break;
            } else {
                self.unopened = 0..0;
                self.failure = receive(&mut self.inbox).map(|bytes| self.unopened.end = bytes).err();
                is_dry = self.unopened.len() < self.inbox.len();
            }
        }
        Ok(filled)
    }

    fn feed(&mut self) -> io::Result<()> {
        match self.session.read_tls(&mut &self.inbox[self.unopened.clone()])? {
            // The peer has ended the session, and sent more.
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            bytes => self.unopened.start += bytes,
        }
        self.opened_bytes = self.session.process_new_packets().map_err(tampered)?.plaintext_bytes_to_read();
        Ok(())
    }

    /// Whether [`Self::open`] may have something to give that is no longer in the socket.
    pub fn has_unread(&self) -> bool {
        self.opened_bytes > 0 || !self.unopened.is_empty() || self.failure.is_some()
    }
}
