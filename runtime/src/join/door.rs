//! Accepts connections and runs their handshakes side by side, so that no caller delays another.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fanfold_transports::Side;
use parking_lot::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until, timeout};

use super::handshake::{Greeting, Identity, Refusal};
use super::socket::{Connection, Listeners, TcpListener};

/// Up to four round trips, with room for a few lost packets on an overloaded host.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Handshakes at one [`Progress`], beyond one per rank. Past that the oldest is dropped, so that
/// strangers cannot use up the usual limit of 1,024 descriptors.
pub(super) const SPARE_HANDSHAKES: usize = 128;

/// A failed `accept` usually fails again at once, until a descriptor is freed.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// How far a handshake has come. Callers crowd out only those that have come exactly as far, and none
/// that has proved the secret.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Silent,
    Greeted,
    Proved,
}

pub(super) enum Arrival {
    /// A caller that proved the secret.
    Admitted {
        rank: usize,
        connection: Connection,
    },
    Refused {
        from: Option<SocketAddr>,
        why: Refusal,
    },
    /// No connection can be accepted, and not because of those in their handshakes.
    Jammed(io::Error),
}

/// Dropping it closes the listeners and ends the handshakes in progress.
pub(super) struct Door {
    listeners: Listeners,
    identity: Arc<Identity>,
    handshakes: JoinSet<Arrival>,
    oldest_first: VecDeque<(AbortHandle, Arc<Mutex<Progress>>)>,
    limit: usize,
    paused_until: Option<Instant>,
}

impl Door {
    pub fn new(listeners: Listeners, identity: Identity, world: usize) -> Self {
        Self {
            listeners,
            identity: identity.into(),
            handshakes: JoinSet::new(),
            oldest_first: VecDeque::new(),
            limit: world + SPARE_HANDSHAKES,
            paused_until: None,
        }
    }

    pub fn open_tcp(&mut self, listener: TcpListener) {
        self.listeners.tcp = Some(listener);
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Arrival {
        loop {
            let accept = async {
                if let Some(instant) = self.paused_until {
                    sleep_until(instant).await;
                }
                poll_fn(|cx| self.listeners.poll_accept(cx)).await
            };
            tokio::select! {
                biased;
                Some(ended) = self.handshakes.join_next() => {
                    if let Ok(arrival) = ended {
                        return arrival;
                    }
                }
                accepted = accept => match accepted {
                    Ok((connection, from)) => self.start_handshake(connection, from),
                    Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(cause) => {
                        self.paused_until = Some(Instant::now() + ACCEPT_PAUSE);
                        if self.handshakes.is_empty() {
                            return Arrival::Jammed(cause);
                        }
                    }
                },
            }
        }
    }

    fn start_handshake(&mut self, mut connection: Connection, from: Option<SocketAddr>) {
        self.paused_until = None;
        self.make_room();
        let (identity, progress) = (self.identity.clone(), Arc::new(Mutex::new(Progress::Silent)));
        let watched = progress.clone();
        let task = self.handshakes.spawn(async move {
            let handshake = async move {
                let greeting = Greeting::read(connection.stream()).await?;
                *progress.lock() = Progress::Greeted;
                let (rank, key) = identity.answer(connection.stream(), greeting).await?;
                *progress.lock() = Progress::Proved;
                Ok((rank, connection.encrypt(key, Side::Listener).await?))
            };
            let outcome = timeout(HANDSHAKE_TIMEOUT, handshake).await;
            match outcome.unwrap_or_else(|elapsed| Err(Refusal::Io(elapsed.into()))) {
                Ok((rank, connection)) => Arrival::Admitted { rank, connection },
                Err(why) => {
                    tracing::debug!(?from, %why, "refused a connection");
                    Arrival::Refused { from, why }
                }
            }
        });
        self.oldest_first.push_back((task, watched));
    }

    fn make_room(&mut self) {
        self.oldest_first.retain(|(task, _)| !task.is_finished());
        for crowded in [Progress::Silent, Progress::Greeted] {
            let mut alike =
                (0..self.oldest_first.len()).filter(|&index| *self.oldest_first[index].1.lock() == crowded);
            if let Some(oldest) = alike.next()
                && alike.count() + 1 >= self.limit
                && let Some((task, _)) = self.oldest_first.remove(oldest)
            {
                task.abort();
            }
        }
    }
}
