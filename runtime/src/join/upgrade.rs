//! Turns a connection into a link, on RDMA if it came over the network and both ends can.

use std::io;

use fanfold_core::{Error, Result};
use fanfold_transports::rdma::{self, Terms};
use fanfold_transports::{Link, Ringer, ShmLink, TcpLink};

use super::roster::Roster;
use super::settings::{self, Environment};
use super::socket::Connection;
use crate::path::{Path, Record, Transport};

/// One rank of a roster, as the end of its links.
#[derive(Clone, Copy)]
pub(crate) struct LinkEnd<'a> {
    pub rank: usize,
    pub local_rank: usize,
    pub roster: &'a Roster,
}

impl LinkEnd<'_> {
    pub async fn open(
        self,
        peer: usize,
        connection: Connection,
        ringer: Ringer,
    ) -> Result<(Box<dyn Link>, Record)> {
        let rank = self.rank;
        let (link, record) = match connection {
            Connection::Shm(socket) => {
                let link =
                    ShmLink::open(socket, rank < peer, ringer).await.map_err(|cause| broken(peer, cause))?;
                (Box::new(link) as _, (Path::SHARED_MEMORY, None))
            }
            connection => self.open_network(peer, connection, ringer).await?,
        };
        let path = &record.0;
        match path.transport {
            Transport::Shm => tracing::debug!(rank, peer, %path, "connected"),
            _ => tracing::info!(rank, peer, %path, "connected"),
        }
        Ok((link, record))
    }

    async fn open_network(
        self,
        peer: usize,
        mut connection: Connection,
        ringer: Ringer,
    ) -> Result<(Box<dyn Link>, Record)> {
        let (Self { rank, local_rank, roster }, broken) = (self, |cause| broken(peer, cause));
        let is_encrypted = matches!(connection, Connection::Tls(_));
        let rails = match roster.obstacle_to_rdma(rank, peer) {
            Some(why) => Err(why),
            None => {
                let devices = settings::rdma_devices(&Environment::of_process())?;
                let allows_tcp = roster.without_tcp(rank, peer).is_none();
                let terms =
                    Terms { name: format!("rank {rank}"), allows_tcp, devices, local_rank, is_encrypted };
                rdma::negotiate(&mut connection.stream(), terms).await.map_err(broken)?
            }
        };
        let tcp = match connection {
            Connection::Tcp(socket) => {
                socket.into_std().and_then(|socket| TcpLink::new(socket, ringer.clone()))
            }
            Connection::Tls(stream) => TcpLink::encrypted(*stream, ringer.clone()),
            _ => Err(io::Error::other("a call over the network came by the local socket")),
        };
        let passed_over =
            roster.obstacle_to_shm(rank, peer).map(|why| (Transport::Shm, why)).into_iter().collect();
        let mut path = Path { transport: Transport::Rdma, is_encrypted, rails: Vec::new(), passed_over };
        match rails {
            Ok(rails) => {
                let link = tcp.and_then(|tcp| rails.into_link(tcp, ringer)).map_err(broken)?;
                let watch = link.watch();
                path.rails = watch.lock().clone();
                Ok((Box::new(link), (path, Some(watch))))
            }
            Err(why) => {
                roster.require_tcp(rank, peer, &why)?;
                path.transport = Transport::Tcp;
                path.passed_over.push((Transport::Rdma, why));
                Ok((Box::new(tcp.map_err(broken)?), (path, None)))
            }
        }
    }
}

fn broken(peer: usize, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
            Error::peer_gone(peer, "it hung up while its link was opening")
        }
        _ => Error::system(format!("open the link to rank {peer}"), cause),
    }
}
