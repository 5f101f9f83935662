//! Telling a cut TCP connection from a peer that is busy or stopped.
//!
//! The peer's kernel acknowledges data and probes whatever its process is doing, so only silence from
//! the kernel counts. `TCP_USER_TIMEOUT` would also end a connection whose window merely stays closed.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::net::sockopt;

/// Several retransmissions, and with the time between checks still under ten seconds.
pub const SILENCE: Duration = Duration::from_secs(7);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Has the kernel probe the connection while it is idle, and end it after [`SILENCE`].
pub fn probe_when_idle(socket: &TcpStream) -> io::Result<()> {
    sockopt::set_tcp_keepidle(socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(socket, SILENCE.div_duration_f32(PROBE_INTERVAL) as u32 - 1)?;
    // From Linux 6.15 this keeps the probes of a closed window from backing off to minutes.
    let longest_ms = PROBE_INTERVAL.as_millis() as libc::c_int;
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    // SAFETY: the option's value is an `int`, and this passes one with its size.
    unsafe {
        let (value, len) = ((&raw const longest_ms).cast(), size_of_val(&longest_ms) as libc::socklen_t);
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, len);
    }
    Ok(sockopt::set_socket_keepalive(socket, true)?)
}

/// Fails if data or probes have gone unanswered for [`SILENCE`]. The kernel sends no idle probes while
/// it has data to send, and would retry that for a quarter of an hour.
pub fn check(socket: &TcpStream) -> io::Result<()> {
    let info = state_of(socket.as_fd());
    let is_unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    if is_unanswered && u128::from(info.tcpi_last_ack_recv) >= SILENCE.as_millis() {
        return Err(io::ErrorKind::TimedOut.into());
    }
    Ok(())
}

/// Whether a TCP connection that is still up has data that the peer's kernel has not confirmed.
pub fn has_unacknowledged_data(socket: BorrowedFd<'_>) -> bool {
    /// The kernel's `TCP_ESTABLISHED` and `TCP_FIN_WAIT1`.
    const SENDING_STATES: [u8; 2] = [1, 4];
    let mut bytes: libc::c_int = 0;
    // SAFETY: on a socket this request writes one `int`.
    let mut count = || unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    SENDING_STATES.contains(&state_of(socket).tcpi_state) && count() == 0 && bytes > 0
}

/// All zeroes for anything but a TCP socket.
fn state_of(socket: BorrowedFd<'_>) -> libc::tcp_info {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the struct is plain integers, and the kernel writes at most `len` bytes of it.
    unsafe {
        let mut info = std::mem::zeroed::<libc::tcp_info>();
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        info
    }
}
