//! Gives a socket the heap's own pages to send, which spares copying them.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use fanfold_core::memory::heap_file;
use rustix::io::Errno;

/// Bytes of the heap that a socket has yet to take.
pub struct Splice {
    heap: File,
    bytes: Range<u64>,
}

impl Splice {
    pub fn new(offset: u64, len: usize) -> io::Result<Self> {
        Ok(Self { heap: heap_file()?.into(), bytes: offset..offset + len as u64 })
    }

    pub fn is_done(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Adds a copy of the bytes to `tail`.
    pub fn append_to(&self, tail: &mut Vec<u8>) -> io::Result<()> {
        let start = tail.len();
        tail.resize(start + (self.bytes.end - self.bytes.start) as usize, 0);
        self.heap.read_exact_at(&mut tail[start..], self.bytes.start)
    }

    /// Sends as much as the socket has room for.
    pub fn send(&mut self, socket: &TcpStream) -> Result<usize, Errno> {
        let len = (self.bytes.end - self.bytes.start) as usize;
        without_sigpipe(|| rustix::fs::sendfile(socket, &self.heap, Some(&mut self.bytes.start), len))
    }
}

/// `sendfile` has no flag against the signal, which would end a process that has not ignored it.
fn without_sigpipe<T>(send: impl FnOnce() -> T) -> T {
    let (mut pipe, mut before) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
    // SAFETY: both sets are written before they are read, and this thread's mask is put back.
    unsafe {
        libc::sigemptyset(pipe.as_mut_ptr());
        libc::sigaddset(pipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, pipe.as_ptr(), before.as_mut_ptr());
        let outcome = send();
        // Even a call that sent some bytes may have raised it.
        libc::sigtimedwait(pipe.as_ptr(), null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut());
        outcome
    }
}
