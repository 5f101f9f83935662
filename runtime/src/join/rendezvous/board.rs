//! How guests find the host through a store.
//!
//! The host posts a [`Card`] that names a Unix socket. A guest that cannot see that socket posts a knock,
//! and only then does the host listen on the network and add its addresses to the card. Entries are
//! signed, so guests call no address that the job did not announce. A card has a fresh id, which keys
//! the handshake and is quoted by a knock, so nothing that an earlier job left leads anywhere.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use fanfold_core::{Error, Result};
use futures::Stream;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::GRACE;
use super::store::{self, Store};
use crate::join::address::{HostPort, Rendezvous, StoreAddress};
use crate::join::contact::{Callers, Contact};
use crate::join::secret::{Key, PROOF_BYTES};
use crate::join::settings::Settings;
use crate::join::socket::TcpListener;

/// How often the host looks for a knock. It is most of the time that a join across hosts takes.
const HOST_PAUSE: Duration = Duration::from_millis(50);

const CARD: &str = "card";
const KNOCK: &str = "knock";

/// Like the handshake, this must be the same in all versions of the protocol.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Card {
    pub id: u128,
    pub addresses: Vec<HostPort>,
}

/// One job's entries in a store.
#[derive(Clone)]
pub(super) struct Board {
    address: StoreAddress,
    store: Arc<Mutex<Option<Box<dyn Store>>>>,
    key: Key,
    /// Differs between jobs that have different secrets, or that their launcher tells apart.
    prefix: String,
}

impl Board {
    /// `None` if the rendezvous is no store.
    pub fn of(rendezvous: &Rendezvous, settings: &Settings, key: &Key) -> Option<Self> {
        let Rendezvous::Store(address) = rendezvous else { return None };
        let job = key.prove(format!("entries of job {}", settings.job).as_bytes());
        let digits: String = job[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let prefix = format!("fanfold-{digits}");
        Some(Self { address: address.clone(), store: Arc::default(), key: key.clone(), prefix })
    }

    pub async fn card(&self) -> Result<Option<Card>> {
        self.read(CARD).await
    }

    pub async fn knock(&self, card: &Card) -> Result<()> {
        self.write(KNOCK, &card.id).await
    }

    /// Keeps the host's card posted. Yields its listener once a guest knocks, and any reason to stop.
    pub fn tend(self, id: u128, settings: &Settings) -> impl Stream<Item = Result<TcpListener>> {
        let card = Card { id, addresses: Vec::new() };
        futures::stream::try_unfold((self, card, false), move |(board, mut card, is_listening)| async move {
            board.write(CARD, &card).await?;
            let listener = loop {
                sleep(HOST_PAUSE).await;
                let posted = board.card().await?;
                if posted.as_ref() != Some(&card) {
                    board.write(CARD, &card).await?;
                }
                // Only a live rank 0 can have replaced the card. It will now see this one's in turn.
                if posted.is_some_and(|posted| posted.id != id) {
                    return Err(Error::DuplicateRank { rank: 0 });
                }
                if !is_listening && board.read(KNOCK).await? == Some(id) {
                    let (listener, contact) = Contact::open(settings, Callers::Remote { proven: None })?;
                    card.addresses = contact.addresses;
                    break listener;
                }
            };
            Ok(Some((listener, (board, card, true))))
        })
    }

    /// Whatever this fails to remove is harmless.
    pub async fn clear(&self) {
        for name in [CARD, KNOCK].map(|kind| self.name(kind)) {
            let _ = timeout(GRACE, self.with_store(move |store| store.remove(&name))).await;
        }
    }

    fn name(&self, kind: &str) -> String {
        format!("{}-{kind}", self.prefix)
    }

    /// An entry that this job's secret did not sign counts as missing.
    async fn read<T: DeserializeOwned>(&self, kind: &str) -> Result<Option<T>> {
        let name = self.name(kind);
        let entry = self.with_store(move |store| store.get(&name)).await?;
        let signed = entry.split_at_checked(PROOF_BYTES);
        let signed = signed.filter(|(proof, body)| self.key.verifies(&self.statement(kind, body), proof));
        Ok(signed.and_then(|(_, body)| postcard::from_bytes(body).ok()))
    }

    async fn write(&self, kind: &str, value: &impl Serialize) -> Result<()> {
        let body = crate::note::encode(value)?;
        let (name, entry) =
            (self.name(kind), [&self.key.prove(&self.statement(kind, &body)), &body[..]].concat());
        self.with_store(move |store| store.put(&name, &entry)).await
    }

    fn statement(&self, kind: &str, body: &[u8]) -> Vec<u8> {
        [self.name(kind).as_bytes(), body].concat()
    }

    /// Runs `work` off the control thread, opening the store first if need be.
    async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Store) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (address, store) = (self.address.clone(), self.store.clone());
        let outcome = tokio::task::spawn_blocking(move || match &mut *store.lock() {
            Some(store) => work(store.as_mut()),
            unopened => work(unopened.insert(store::open(&address)?).as_mut()),
        });
        let outcome = outcome.await.unwrap_or_else(|panic| Err(panic.into()));
        outcome.map_err(|cause| Error::system(format!("use the rendezvous {}", self.address), cause))
    }
}
