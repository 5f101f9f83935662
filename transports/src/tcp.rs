//! A link over one non-blocking TCP socket, plain or encrypted.

use std::fmt;
use std::io::{self, IoSlice};
use std::net::{Shutdown, TcpStream};

use fanfold_core::{View, ViewMut};
use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};

use crate::splice::Splice;
use crate::tls::Records;
use crate::{Header, Interest, Link, Ringer, TlsStream, Unforked, parting, reachability};

/// Large enough to hide the system calls, and small enough to be reduced while still in the cache.
const MAX_PAYLOAD: usize = 512 << 10;
/// A frame up to this size is read together with its header, in one call. More would keep large
/// frames from being read straight into the caller's memory.
const READ_AHEAD: usize = 32 << 10;
/// Up to this size, copying a frame into one piece is cheaper than a vectored send.
const JOINED_BYTES: usize = 2 << 10;
/// An encrypted frame leaves in pieces of this size, so that the peer opens one while the next is sealed.
const SEALED_BYTES: usize = 112 << 10;

/// A header and the payload's length, padded so that the payload starts on a cache line.
type Prefix = [u64; 8];
const PREFIX: usize = size_of::<Prefix>();
const LENGTH_WORD: usize = 5;

/// See the [crate](crate).
pub struct TcpLink {
    socket: Unforked<TcpStream>,
    /// If there are any, the tail is ciphertext. The inbox is always plaintext.
    records: Option<Box<Records>>,
    ringer: Ringer,
    /// The part of the last frame that the socket has not taken yet is `tail[tail_sent..]`.
    tail: Vec<u8>,
    tail_sent: usize,
    /// What follows the tail, if that frame's payload was kept in the heap.
    splice: Option<Splice>,
    /// Received bytes are `inbox[start..end]`. A frame is moved to `origin`, which is aligned.
    inbox: Box<[u8]>,
    origin: usize,
    start: usize,
    end: usize,
    /// A failed send takes the error from the socket, after which a read would only see its end.
    send_error: Option<Errno>,
    /// The frame being read, and how much of its payload is unconsumed.
    frame: Option<(Header, usize)>,
    armed: bool,
}

impl TcpLink {
    /// Takes over a connected socket.
    pub fn new(socket: TcpStream, ringer: Ringer) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        if socket.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback()) {
            // Nothing can be congested here, and BBR's pacing at times halves the rate. Every kernel has
            // Reno, but may not let this user choose it.
            let _ = rustix::net::sockopt::set_tcp_congestion(&socket, "reno");
        }
        reachability::probe_when_idle(&socket)?;
        parting::wait_at_exit();
        let socket = Unforked::new(socket);
        ringer.add(&socket, EventFlags::RDHUP | EventFlags::ONESHOT)?;
        let inbox = vec![0; PREFIX + MAX_PAYLOAD + 2 * READ_AHEAD].into_boxed_slice();
        let origin = inbox.as_ptr().align_offset(PREFIX);
        Ok(Self {
            socket,
            records: None,
            ringer,
            tail: Vec::new(),
            tail_sent: 0,
            splice: None,
            inbox,
            origin,
            start: 0,
            end: 0,
            send_error: None,
            frame: None,
            armed: false,
        })
    }

    /// Takes over a connection whose TLS handshake is done, and which has been flushed.
    pub fn encrypted(stream: TlsStream<tokio::net::TcpStream>, ringer: Ringer) -> io::Result<Self> {
        let (socket, records) = Records::take_from(stream)?;
        Ok(Self { records: Some(records.into()), ..Self::new(socket.into_std()?, ringer)? })
    }

    fn buffered(&self) -> usize {
        self.end - self.start
    }

    /// Reads until `wanted` bytes are buffered, with room for `ahead` more.
    fn buffer(&mut self, wanted: usize, ahead: usize) -> io::Result<bool> {
        if self.buffered() >= wanted {
            return Ok(true);
        }
        if self.buffered() < PREFIX && self.frame.is_none() || self.start + wanted + ahead > self.inbox.len()
        {
            if self.buffered() > 0 {
                self.inbox.copy_within(self.start..self.end, self.origin);
            }
            (self.start, self.end) = (self.origin, self.origin + self.buffered());
        }
        let target = &mut self.inbox[self.end..self.start + wanted + ahead];
        self.end += read(&self.socket, &mut self.records, target, self.send_error)?;
        Ok(self.buffered() >= wanted)
    }

    fn send_sealed(&mut self, mut prefix: &[u8], mut payload: &[u8]) -> io::Result<()> {
        while let Some(records) = self.records.as_mut().filter(|_| prefix.len() + payload.len() > 0) {
            // A short remainder is not worth a system call of its own.
            let len =
                if payload.len() < 2 * SEALED_BYTES { payload.len() } else { SEALED_BYTES - prefix.len() };
            records.seal(std::mem::take(&mut prefix), &payload[..len], &mut self.tail)?;
            payload = &payload[len..];
            self.flush()?;
        }
        Ok(())
    }

    fn has_read_ahead(&self) -> bool {
        self.buffered() >= self.frame.map_or(PREFIX, |(_, left)| left)
            || self.records.as_ref().is_some_and(|records| records.has_unread())
    }

    fn sent(&mut self, outcome: Result<usize, Errno>) -> io::Result<usize> {
        moved(outcome).inspect_err(|_| self.send_error = self.send_error.or(outcome.err()))
    }

    fn count_consumed(&mut self, bytes: usize) {
        self.frame =
            self.frame.filter(|(_, left)| *left > bytes).map(|(header, left)| (header, left - bytes));
    }
}

fn prefix(header: &Header, payload: View<'_>) -> Prefix {
    let mut prefix = Prefix::default();
    prefix[..LENGTH_WORD].copy_from_slice(header);
    prefix[LENGTH_WORD] = payload.len() as u64;
    prefix
}

/// Maps "not now" to zero bytes.
fn moved(outcome: Result<usize, Errno>) -> io::Result<usize> {
    match outcome {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        outcome => Ok(outcome?),
    }
}

fn receive(socket: &TcpStream, target: &mut [u8], send_error: Option<Errno>) -> io::Result<usize> {
    match rustix::net::recv(socket, target, RecvFlags::empty()) {
        Ok((0, _)) => Err(send_error
            .filter(|&error| error != Errno::PIPE)
            .map_or(io::ErrorKind::UnexpectedEof.into(), Into::into)),
        outcome => moved(outcome.map(|(bytes, _)| bytes)),
    }
}

/// Reads the bytes of frames, which on an encrypted link are not those of the socket.
#[inline]
fn read(
    socket: &TcpStream,
    records: &mut Option<Box<Records>>,
    target: &mut [u8],
    send_error: Option<Errno>,
) -> io::Result<usize> {
    match records {
        None => receive(socket, target, send_error),
        Some(records) => records.open(target, |wire| receive(socket, wire, send_error)),
    }
}

impl fmt::Debug for TcpLink {
    /// Leaves out the keys and the data.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("TcpLink");
        debug
            .field("socket", &self.socket)
            .field("encrypted", &self.records.is_some())
            .finish_non_exhaustive()
    }
}

impl Link for TcpLink {
    fn max_payload(&self) -> usize {
        MAX_PAYLOAD
    }

    fn send(&mut self, header: &Header, payload: View<'_>) -> io::Result<bool> {
        if !self.flush()? {
            return Ok(false);
        }
        let prefix = prefix(header, payload);
        let prefix = bytemuck::bytes_of(&prefix);
        if self.records.is_some() {
            // SAFETY: this thread writes only to the link's own memory meanwhile.
            return self.send_sealed(prefix, unsafe { payload.as_slice() }).map(|()| true);
        }
        let mut sent = 0;
        if payload.len() > JOINED_BYTES {
            // SAFETY: only the kernel reads the slice, and this thread writes nothing meanwhile.
            let parts = [IoSlice::new(prefix), IoSlice::new(unsafe { payload.as_slice() })];
            let mut nothing = SendAncillaryBuffer::default();
            sent =
                self.sent(rustix::net::sendmsg(&self.socket, &parts, &mut nothing, SendFlags::NOSIGNAL))?;
            if sent == 0 {
                return Ok(false);
            }
        }
        self.tail.extend_from_slice(&prefix[sent.min(PREFIX)..]);
        payload.skip(sent.saturating_sub(PREFIX)).append_to(&mut self.tail);
        self.flush().map(|_| true)
    }

    fn send_kept(&mut self, header: &Header, payload: View<'_>, offset: u64) -> io::Result<bool> {
        if !self.flush()? {
            return Ok(false);
        }
        self.splice = self.records.is_none().then(|| Splice::new(offset, payload.len()).ok()).flatten();
        if self.splice.is_none() {
            return self.send(header, payload);
        }
        self.tail.extend_from_slice(bytemuck::bytes_of(&prefix(header, payload)));
        self.flush().map(|_| true)
    }

    fn copy_kept(&mut self) -> io::Result<()> {
        self.splice.take().map_or(Ok(()), |splice| splice.append_to(&mut self.tail))
    }

    fn flush(&mut self) -> io::Result<bool> {
        // A frame that was read ahead has left the socket, which therefore rings no bell for it.
        if self.armed && self.has_read_ahead() {
            self.armed = false;
            self.ringer.ring();
        }
        if self.tail.is_empty() {
            return Ok(true);
        }
        if self.tail_sent < self.tail.len() {
            let more = if self.splice.is_some() { SendFlags::MORE } else { SendFlags::empty() };
            let rest = &self.tail[self.tail_sent..];
            self.tail_sent += self.sent(rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL | more))?;
        }
        if let Some(splice) = self.splice.as_mut().filter(|_| self.tail_sent == self.tail.len()) {
            let outcome = splice.send(&self.socket);
            self.splice.take_if(|splice| splice.is_done());
            self.sent(outcome)?;
        }
        if self.tail_sent == self.tail.len() && self.splice.is_none() {
            self.tail.clear();
            self.tail_sent = 0;
        }
        Ok(self.tail.is_empty())
    }

    fn peek(&mut self) -> io::Result<Option<(&Header, usize)>> {
        if self.frame.is_none() && self.buffer(PREFIX, READ_AHEAD)? {
            let prefix: Prefix = bytemuck::pod_read_unaligned(&self.inbox[self.start..][..PREFIX]);
            if prefix[LENGTH_WORD] > MAX_PAYLOAD as u64 {
                return Err(io::Error::other(format!("it sent a frame of more than {MAX_PAYLOAD} bytes")));
            }
            self.start += PREFIX;
            self.frame = Some((std::array::from_fn(|word| prefix[word]), prefix[LENGTH_WORD] as usize));
        }
        Ok(self.frame.as_ref().map(|(header, left)| (header, *left)))
    }

    fn fill(&mut self) -> io::Result<bool> {
        self.buffer(self.frame.map_or(0, |(_, left)| left), 0)
    }

    fn payload(&self) -> View<'_> {
        self.inbox[self.start..self.end][..self.frame.map_or(0, |(_, left)| left)].into()
    }

    fn consume(&mut self, bytes: usize) {
        self.start += bytes;
        self.count_consumed(bytes);
    }

    fn read_into(&mut self, target: ViewMut<'_>) -> io::Result<usize> {
        let wanted = target.len().min(self.frame.map_or(0, |(_, left)| left));
        let buffered = wanted.min(self.buffered());
        if buffered > 0 || wanted == 0 {
            target.write(self.inbox[self.start..][..buffered].into());
            self.consume(buffered);
            return Ok(buffered);
        }
        // SAFETY: the view is writable, and nothing else touches it while the slice exists.
        let target = unsafe { std::slice::from_raw_parts_mut(target.as_mut_ptr(), wanted) };
        let bytes = read(&self.socket, &mut self.records, target, self.send_error)?;
        self.count_consumed(bytes);
        Ok(bytes)
    }

    fn arm(&mut self, interest: Interest) -> io::Result<()> {
        self.armed = true;
        let room = if interest == Interest::FramesAndRoom { EventFlags::OUT } else { EventFlags::empty() };
        self.ringer.change(&self.socket, EventFlags::IN | EventFlags::RDHUP | EventFlags::ONESHOT | room)
    }

    fn answer(&mut self) -> io::Result<bool> {
        self.armed = false;
        let mut socket = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        let hung_up = moved(rustix::event::poll(&mut socket, Some(&Timespec::default())))? > 0;
        if !hung_up {
            self.ringer.change(&self.socket, EventFlags::RDHUP | EventFlags::ONESHOT)?;
        }
        Ok(hung_up)
    }

    fn check_reachable(&mut self) -> io::Result<()> {
        reachability::check(&self.socket)
    }

    fn hang_up(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}
