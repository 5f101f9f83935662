//! Listening and dialling, over TCP and abstract Unix sockets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::task::{Context, Poll};
use std::time::Duration;

use fanfold_transports::{Side, TlsKey, TlsStream, Unforked};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream, UnixListener, UnixStream};

/// Every rank may call at once. The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u32 = fanfold_core::MAX_WORLD as u32;

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

/// A connection to another rank. Nothing is ever read from a plain one ahead of need.
#[derive(Debug)]
pub(crate) enum Connection {
    /// To a rank that shares this one's kernel, so that memory can be passed over it.
    Shm(UnixStream),
    /// With Nagle's algorithm off.
    Tcp(TcpStream),
    /// The same, encrypted.
    Tls(Box<TlsStream<TcpStream>>),
    /// To a rendezvous on this host.
    LocalTls(Box<TlsStream<UnixStream>>),
}

impl Connection {
    fn tcp(&self) -> Option<&TcpStream> {
        match self {
            Self::Tcp(stream) => Some(stream),
            Self::Tls(stream) => Some(stream.get_ref().0),
            Self::Shm(_) | Self::LocalTls(_) => None,
        }
    }

    /// This end's address, if it has one.
    pub(super) fn local_ip(&self) -> Option<IpAddr> {
        Some(self.tcp()?.local_addr().ok()?.ip().to_canonical())
    }

    /// The other end's address, if it has one.
    pub(super) fn peer_ip(&self) -> Option<IpAddr> {
        Some(self.tcp()?.peer_addr().ok()?.ip().to_canonical())
    }

    /// Runs TLS over a plain connection, if its handshake yielded a key.
    pub(super) async fn encrypt(self, key: Option<TlsKey>, side: Side) -> io::Result<Self> {
        Ok(match (self, key) {
            (Self::Shm(stream), Some(key)) => Self::LocalTls(key.start(stream, side).await?.into()),
            (Self::Tcp(stream), Some(key)) => Self::Tls(key.start(stream, side).await?.into()),
            (connection, _) => connection,
        })
    }

    /// Write to it with [`say`](super::frame::say).
    pub(super) fn stream(&mut self) -> &mut dyn Stream {
        match self {
            Self::Shm(stream) => stream,
            Self::Tcp(stream) => stream,
            Self::Tls(stream) => stream,
            Self::LocalTls(stream) => stream,
        }
    }
}

pub(super) struct Listeners {
    pub shm: Option<Unforked<UnixListener>>,
    pub tcp: Option<TcpListener>,
}

impl Listeners {
    /// The next connection, and the address it came from if it has one.
    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(Connection, Option<SocketAddr>)>> {
        if let Some(Poll::Ready(accepted)) = self.shm.as_ref().map(|listener| listener.poll_accept(cx)) {
            return Poll::Ready(accepted.map(|(stream, _)| (Connection::Shm(stream), None)));
        }
        let Some(listener) = &self.tcp else { return Poll::Pending };
        listener.poll_accept(cx).map_ok(|(stream, from)| (Connection::Tcp(stream), Some(from)))
    }
}

impl Drop for Listeners {
    /// Closing is not enough: a child that another thread is spawning holds the sockets until its exec.
    fn drop(&mut self) {
        for socket in self.shm.iter().map(AsFd::as_fd).chain(self.tcp.iter().map(AsFd::as_fd)) {
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
        }
    }
}

pub(super) type TcpListener = Unforked<tokio::net::TcpListener>;

/// `SO_REUSEADDR` lets rank 0 bind a port that a launcher has reserved, or that a closed or outgoing
/// connection still holds. Accepted connections inherit `TCP_NODELAY`.
fn tcp_socket(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

pub(super) fn listen_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = tcp_socket(address)?;
    if address.is_ipv6() {
        socket2::SockRef::from(&socket).set_only_v6(false)?;
    }
    socket.bind(address)?;
    socket.listen(BACKLOG).map(Unforked::new)
}

/// Listens on every address, of both families if the kernel has both.
pub(super) fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    listen_tcp((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => Err(cause),
        _ => listen_tcp((Ipv4Addr::UNSPECIFIED, port).into()),
    })
}

pub(super) async fn dial_tcp(address: SocketAddr) -> io::Result<TcpStream> {
    refuse_self_connection(tcp_socket(address)?.connect(address).await?)
}

/// Dialling an unused local port can pick that same port as the source, and so connect to itself.
pub(super) fn refuse_self_connection(stream: TcpStream) -> io::Result<TcpStream> {
    if stream.local_addr()? == stream.peer_addr()? {
        // A reset frees the port at once.
        socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

/// The leading zero makes the name abstract: it is no file, and vanishes with its process.
fn unix_name(id: u128) -> String {
    format!("\0fanfold-{id:032x}")
}

pub(super) fn listen_unix(id: u128) -> io::Result<Unforked<UnixListener>> {
    UnixListener::bind(unix_name(id)).map(Unforked::new)
}

pub(super) async fn dial_unix(id: u128) -> io::Result<UnixStream> {
    loop {
        match UnixStream::connect(unix_name(id)).await {
            // The backlog is full, and the kernel offers no event for when it has room.
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            outcome => return outcome,
        }
    }
}
