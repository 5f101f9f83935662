//! Connections between processes that share no world.
//!
//! Each is a private world of two ranks, so all that works between ranks works on it. Only its errors
//! differ: they name the peer, since the ranks mean nothing to the user.

mod address;
mod endpoint;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fanfold_core::{Element, Error, Result};
use futures::TryFutureExt;

pub use self::address::Address;
pub use self::endpoint::Endpoint;
use crate::join::Paired;
use crate::wiring::on_control_thread;
use crate::{Builder, Communicator, Data, DataMut, Steps};

/// The other end of a connection to or from an [`Endpoint`], and one lane of that connection.
///
/// Both ends can do the same: send messages, make and serve [remote calls](crate::rpc), and use windows.
/// Dropping the last handle closes the connection. It displays as the name that errors give it.
#[derive(Clone)]
pub struct Peer {
    pub(crate) comm: Communicator,
    pub(crate) name: Arc<str>,
}

impl Builder {
    /// As [`Peer::connect`], cancel safety included. Only [`secret`](Self::secret),
    /// [`transports`](Self::transports), [`encryption`](Self::encryption) and [`timeout`](Self::timeout) apply.
    pub fn dial(self, address: impl fmt::Display) -> Steps<'static, Peer> {
        self.dial_within(address, Duration::ZERO)
    }

    /// As [`Peer::connect_within`], cancel safety included, with the settings that apply to [`Self::dial`].
    pub fn dial_within(self, address: impl fmt::Display, patience: Duration) -> Steps<'static, Peer> {
        let address = address.to_string().parse::<Address>();
        Steps::new(on_control_thread(async move {
            let address = address?;
            self.call_at(&address.0, address.to_string(), patience).await.map(Peer::new)
        }))
    }
}

impl Peer {
    /// Connects to an [`Address`], or to `HOST:PORT`. It fails at once if nothing listens there. The secret
    /// and the transports come from the environment.
    ///
    /// # Cancel safety
    ///
    /// If it is dropped, the service may accept a peer that has gone.
    pub fn connect(address: impl fmt::Display) -> Steps<'static, Self> {
        Builder::default().dial(address)
    }

    /// Like [`Self::connect`], but keeps trying for `patience`, for a service that may yet have to start.
    ///
    /// # Cancel safety
    ///
    /// As for [`Self::connect`].
    pub fn connect_within(address: impl fmt::Display, patience: Duration) -> Steps<'static, Self> {
        Builder::default().dial_within(address, patience)
    }

    fn new(Paired { node, name, timeout }: Paired) -> Self {
        Self { comm: Communicator::on(node, timeout), name: name.into() }
    }

    /// The other end's rank in the private world.
    pub(crate) fn other(&self) -> usize {
        1 - self.comm.rank()
    }

    /// An error of the private world, as the user should see it.
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        blame(error, self.comm.rank(), &self.name)
    }

    fn blaming<'a, T>(&'a self, call: impl Future<Output = Result<T>> + Send + 'a) -> Steps<'a, T> {
        Steps::new(call.map_err(|error| self.blame(error)))
    }

    /// As [`Communicator::send`], cancel safety included.
    pub fn send<'a, T: Element>(&'a self, data: &'a (impl Data<T> + ?Sized)) -> Steps<'a, ()> {
        self.blaming(self.comm.send(data, self.other()))
    }

    /// As [`Communicator::recv`], cancel safety included.
    pub fn recv<'a, T: Element>(&'a self, data: &'a mut (impl DataMut<T> + ?Sized)) -> Steps<'a, usize> {
        self.blaming(self.comm.recv(data, self.other()))
    }

    /// As [`Communicator::recv_vec`], cancel safety included.
    pub fn recv_vec<T: Element>(&self) -> Steps<'_, Vec<T>> {
        self.blaming(self.comm.recv_vec(self.other()).map_ok(|message| message.data))
    }

    /// A handle to the lane `id`, whose messages are independent of all other lanes'.
    pub fn lane(&self, id: u64) -> Self {
        Self { comm: self.comm.lane(id), name: self.name.clone() }
    }

    /// A handle to the same lane whose calls, receives included, fail once they have waited `timeout`.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { comm: self.comm.with_timeout(timeout), name: self.name.clone() }
    }

    /// Resolves to the reason once the connection has ended: [`Error::Disconnected`] if the other end has
    /// closed it, died or been cut off, and [`Error::Closed`] if this one has closed it.
    ///
    /// # Cancel safety
    ///
    /// Dropping it has no effect.
    pub fn gone(&self) -> Steps<'_, Error> {
        Steps::new(async { Ok(self.blame(self.comm.node().parting(self.other()).await)) })
    }

    /// Closes the connection for all handles, and resolves once what was sent has arrived.
    ///
    /// # Cancel safety
    ///
    /// As for [`Communicator::close`].
    pub fn close(&self) -> Steps<'static, ()> {
        self.comm.close()
    }
}

/// As [`Peer::blame`], for those who must not keep the connection open.
pub(crate) fn blame(error: Error, own: usize, other: &str) -> Error {
    let peer = other.to_owned();
    match error {
        Error::PeerGone { cause, .. } | Error::Unreachable { cause, .. } => {
            Error::Disconnected { peer, cause: cause.replace("its communicator", "the connection") }
        }
        Error::AllGone => Error::Disconnected { peer, cause: "it closed the connection".into() },
        Error::SendTimeout { after, .. }
        | Error::RecvTimeout { after, .. }
        | Error::Timeout { after, .. } => Error::PeerTimeout { peer, after },
        Error::MessageTooLong { .. }
        | Error::MessageType { .. }
        | Error::Cancelled { .. }
        | Error::Failed { .. } => Error::Peer { problem: reword(&error, own, &peer) },
        Error::System { action, cause } => Error::System { action: reword(&action, own, &peer), cause },
        error => error,
    }
}

/// The text of a message about a private world, in which this end is rank `own`, with names for its ranks.
pub(crate) fn reword(message: &impl fmt::Display, own: usize, other: &str) -> String {
    message
        .to_string()
        .replace(&format!("rank {own}"), "this process")
        .replace(&format!("rank {}", 1 - own), other)
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.name).finish()
    }
}
