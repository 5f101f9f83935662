//! Where rank 0 listens while it is the host, whether its job is starting or growing.

use std::io;
use std::net::Ipv4Addr;

use fanfold_core::{Error, Result};
use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::board::Board;
use super::local_name;
use crate::join::address::{Host, HostPort, Rendezvous};
use crate::join::door::{Arrival, Door};
use crate::join::handshake::Identity;
use crate::join::secret::{Key, random};
use crate::join::settings::Settings;
use crate::join::socket::{self, Listeners, TcpListener};

/// A door at the rendezvous, and in a store the card that leads to it.
pub(super) struct Reception<'a> {
    door: Door,
    board: Option<Board>,
    /// What tending the card yields.
    news: BoxStream<'a, Result<TcpListener>>,
}

impl<'a> Reception<'a> {
    /// `callers` is how many may rightly come at once.
    pub fn open(at: &Rendezvous, settings: &'a Settings, key: &Key, callers: usize) -> io::Result<Self> {
        let board = Board::of(at, settings, key);
        let (name, key, news) = match board.clone() {
            Some(board) => {
                let id = u128::from_le_bytes(random().map_err(io::Error::other)?);
                (id, key.for_member(id), board.tend(id, settings).fuse().boxed())
            }
            None => (local_name(at), key.clone(), stream::empty().boxed()),
        };
        let door = Door::new(listen(at, name, settings)?, Identity::new(key, 0), callers);
        Ok(Self { door, board, news })
    }

    /// An error is the store's, and the door stays open after it. Cancel-safe.
    pub async fn next(&mut self) -> Result<Arrival> {
        loop {
            tokio::select! {
                arrival = self.door.next() => return Ok(arrival),
                Some(listener) = self.news.next() => {
                    // The card stays up, for the other rank 0 to see however late it looks.
                    self.board.take_if(|_| matches!(listener, Err(Error::DuplicateRank { .. })));
                    self.door.open_tcp(listener?);
                }
            }
        }
    }

    /// Stops listening, and takes the card down.
    pub async fn close(self) {
        drop(self.door);
        if let Some(board) = self.board {
            board.clear().await;
        }
    }
}

/// `name` is that of the Unix socket.
fn listen(at: &Rendezvous, name: u128, settings: &Settings) -> io::Result<Listeners> {
    let local = || socket::listen_unix(name).map(Some);
    Ok(match at {
        Rendezvous::Tcp(address @ HostPort { host: Host::Name(_), .. }) => {
            Listeners { shm: local()?, tcp: Some(listen_at(address, settings)?) }
        }
        Rendezvous::Tcp(address) => Listeners { shm: None, tcp: Some(listen_at(address, settings)?) },
        Rendezvous::Store(_) | Rendezvous::Local(_) => Listeners { shm: local()?, tcp: None },
    })
}

fn listen_at(&HostPort { ref host, port }: &HostPort, settings: &Settings) -> io::Result<TcpListener> {
    match host {
        Host::Name(name) if name == "localhost" => socket::listen_tcp((Ipv4Addr::LOCALHOST, port).into()),
        // What the name means here, often 127.0.1.1 or nothing, says nothing of what it means to the guests.
        Host::Name(_) => socket::listen_everywhere(port),
        Host::Ip(ip) => socket::listen_tcp((*ip, port).into()).or_else(|cause| match cause.kind() {
            // A rank that advertises an address is behind something that forwards to it.
            io::ErrorKind::AddrNotAvailable if settings.advertise.is_some() => {
                socket::listen_everywhere(port)
            }
            _ => Err(cause),
        }),
    }
}
