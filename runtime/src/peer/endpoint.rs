//! The listening end of connections.

use std::fmt;
use std::sync::Arc;

use fanfold_core::Error;
use tokio::sync::Mutex;

use super::{Address, Peer};
use crate::join::Answering;
use crate::wiring::on_control_thread;
use crate::{Builder, Steps};

/// A place at which processes that hold the secret can connect, each becoming a [`Peer`].
///
/// Dropping the last clone stops the listening. Peers that were accepted stay connected.
#[derive(Clone)]
pub struct Endpoint(Arc<Listening>);

struct Listening {
    address: Address,
    answering: Mutex<Answering>,
}

impl Builder {
    /// As [`Endpoint::bind`], cancel safety included. Only [`secret`](Self::secret),
    /// [`transports`](Self::transports), [`encryption`](Self::encryption), [`advertise`](Self::advertise)
    /// and [`timeout`](Self::timeout) apply.
    pub fn bind(self, place: impl fmt::Display) -> Steps<'static, Endpoint> {
        let place = place.to_string();
        Steps::new(on_control_thread(async move {
            let (addresses, answering) = self.listen_at(&place).await?;
            Ok(Endpoint(Arc::new(Listening { address: Address(addresses), answering: answering.into() })))
        }))
    }
}

impl Endpoint {
    /// Listens at `HOST:PORT`, and on no other interface. Port 0 takes a free one, and the host `0.0.0.0`
    /// or `[::]` all interfaces, in which case `FANFOLD_ADVERTISE=HOST` sets its [address](Self::address). The
    /// secret and the transports come from the environment.
    ///
    /// # Cancel safety
    ///
    /// Dropping it leaves nothing listening.
    pub fn bind(place: impl fmt::Display) -> Steps<'static, Self> {
        Builder::default().bind(place)
    }

    /// What others connect to.
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// The next process that has connected. Strangers and failed connections never show here.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no peer.
    pub fn accept(&self) -> Steps<'_, Peer> {
        Steps::new(async {
            let paired = self.0.answering.lock().await.arrivals.recv().await;
            paired.map(Peer::new).ok_or(Error::Closed)
        })
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(self.address()).finish()
    }
}
