//! A grant, as its owner keeps it: who holds it, what they have said, and taking it back.
//!
//! A grant **ends** at once, after which no access begins. Its pages come **back** later, when the last
//! access that had begun is over, and only then is its claim let go.

mod access;
mod ending;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fanfold_core::{Error, Result, WindowError};
use fanfold_transports::rdma::Key;
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use super::cards::Exposed;
use super::news::{Ending, Notice};
use super::place::Place;
use super::pool::{Claim, Pool};
use super::request::Voucher;
use super::runs::{Pages, Runs};
use super::visit::{Doorway, Entrance, Visitor};
use super::{Party, Reach, Vigil};
use crate::control;
use crate::gpu::DeviceRegion;
use crate::pipeline::Node;
use crate::pipeline::device::{Lent, Whereabouts};

/// Far more than an owner that reads them falls behind by.
const MOST_NOTICES: usize = 1 << 16;

/// A rank of one node, by the node's number as an issuer.
pub(super) type HolderId = (u64, usize);

struct Holder {
    id: HolderId,
    reach: Arc<Reach>,
    party: Party,
    /// It has neither finished nor gone.
    is_active: bool,
    /// Kept until it has mapped the window, after which its data needs no answer.
    vigil: Option<Vigil>,
    exposed: Option<Exposed>,
    /// A window on a GPU, for the holder to read.
    lent: Option<Lent>,
}

impl Holder {
    fn shut_out(&mut self) {
        (self.vigil, self.exposed) = (None, None);
        // A read that is still under way harms nobody, and fails.
        self.lent.take().into_iter().for_each(Lent::settle);
    }
}

#[derive(Default)]
struct State {
    /// `None` once the pages are back.
    claim: Option<Arc<Claim>>,
    ending: Option<Ending>,
    holders: Vec<Holder>,
    /// The gates, each with its holder unless it is for the owner itself.
    entrances: Vec<(Option<HolderId>, Entrance)>,
    /// An error tells of a holder that has gone.
    notices: VecDeque<Result<Notice, Box<Error>>>,
    /// The first holder that went without finishing.
    lost: Option<Error>,
    /// The timer that is to end it.
    expiry: Option<AbortHandle>,
    /// Why the pages will never be back.
    failure: Option<Error>,
}

impl State {
    fn holder(&mut self, id: HolderId) -> &mut Holder {
        self.holders.iter_mut().find(|holder| holder.id == id).expect("the grant is open to it")
    }
}

/// The owner's side of a grant.
pub struct Granted {
    pub(super) id: u64,
    pub(super) pages: Pages,
    pub(super) is_writable: bool,
    state: Mutex<State>,
    changed: Notify,
    runtime: &'static Handle,
}

impl Granted {
    /// Claims `runs` of `pool`, for no holder yet.
    pub fn new(pool: &Arc<Pool>, runs: Runs, is_writable: bool) -> Result<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let state = State { claim: Some(pool.claim(runs.clone(), is_writable)?), ..State::default() };
        Ok(Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            pages: Pages::new(runs),
            is_writable,
            state: Mutex::new(state),
            changed: Notify::new(),
            runtime: control::runtime()?,
        }))
    }

    /// The size of all its pages.
    pub fn len_bytes(&self) -> usize {
        self.pages.bytes()
    }

    /// Makes a rank of `node` a holder.
    pub fn issue(self: &Arc<Self>, node: &Arc<Node>, party: Party) -> Result<Voucher> {
        node.check_rank(party.rank)?;
        let (reach, mut state) = (Reach::of(node), self.open_state(None)?);
        let id = (reach.issuer, party.rank);
        if state.holders.iter().all(|holder| holder.id != id) {
            reach.enlist(party.rank, self);
            let vigil = Some(Vigil::new(node, party.rank));
            state.holders.push(Holder {
                id,
                reach,
                party: party.clone(),
                is_active: true,
                vigil,
                exposed: None,
                lent: None,
            });
            self.changed.notify_waiters();
        }
        drop(state);
        // The node reports only a departure that comes after the holder was enlisted.
        if let Some(cause) = super::with_port(node, id.1, |port| port.gone().cloned()) {
            _ = self.dismiss(id, Some(&cause), || ());
            return Err(party.blame(cause));
        }
        drop(self.open_state(Some(id))?);
        Ok(Voucher { owner: node.rank(), issuer: id.0, grant: self.id })
    }

    /// The state, if the grant is still open to `holder`.
    fn open_state(&self, holder: Option<HolderId>) -> Result<MutexGuard<'_, State>> {
        let state = self.state.lock();
        let is_active = |id| state.holders.iter().any(|holder| holder.id == id && holder.is_active);
        match state.ending.is_none() && holder.is_none_or(is_active) {
            true => Ok(state),
            false => Err(WindowError::Revoked.into()),
        }
    }

    /// The claim, for one access. The pages cannot come back while it is held.
    pub(super) fn claim(&self, holder: Option<HolderId>) -> Result<Arc<Claim>> {
        self.open_state(holder)?.claim.clone().ok_or(WindowError::Revoked.into())
    }

    /// Opens a gate for the process with this token, unless it has one, and hands it to `then`.
    pub(super) fn admit<T>(
        &self,
        holder: Option<HolderId>,
        token: Option<u64>,
        then: impl FnOnce(&Entrance) -> T,
    ) -> Result<T> {
        let mut state = self.open_state(holder)?;
        let known = state.entrances.iter().position(|(id, entrance)| *id == holder && entrance.is_for(token));
        let index = known.unwrap_or(state.entrances.len());
        if known.is_none() {
            state.entrances.push((holder, Visitor::find(token).admit(self.id)?));
        }
        if let Some(holder) = holder.map(|id| state.holder(id)).filter(|holder| holder.lent.is_none()) {
            holder.vigil = None;
        }
        Ok(then(&state.entrances[index].1))
    }

    /// Lets a holder's cards reach the pages, if they can, and returns the pages' keys.
    pub(super) async fn expose(&self, id: HolderId) -> Result<Option<Vec<Key>>> {
        let keys = |fresh: Option<Exposed>| {
            let mut state = self.open_state(Some(id))?;
            let exposed = &mut state.holder(id).exposed;
            *exposed = exposed.take().or(fresh);
            Ok(exposed.as_ref().map(Exposed::keys))
        };
        if let Some(known) = keys(None)? {
            return Ok(Some(known));
        }
        let claim = self.claim(Some(id))?;
        let fresh = self.runtime.spawn_blocking(|| Exposed::new(claim)).await;
        keys(fresh.map_err(|cause| Error::system("register a grant's pages", cause))?)
    }

    /// Lets a holder on this host read `window`, and returns where it finds that.
    pub(super) fn lend(&self, id: HolderId, window: DeviceRegion, is_abroad: bool) -> Result<Whereabouts> {
        let mut state = self.open_state(Some(id))?;
        Ok(state.holder(id).lent.get_or_insert_with(|| Lent::new(window, false)).whereabouts(is_abroad))
    }

    /// This process's own way to the pages, if they are in host memory.
    pub(super) fn doorway(&self, holder: Option<HolderId>) -> Result<Option<Doorway>> {
        let claim = self.claim(holder)?;
        let Place::Host(window) = claim.place() else { return Ok(None) };
        // SAFETY: the claim is let go only after every entrance is clear.
        self.admit(holder, None, |entrance| Some(unsafe { entrance.doorway(window) }))
    }

    /// Queues a notice. `answer` runs before the owner can see it.
    pub(super) fn notify(&self, holder: HolderId, value: u64, answer: impl FnOnce()) -> Result<()> {
        let mut state = self.open_state(Some(holder))?;
        if state.notices.len() >= MOST_NOTICES {
            return Err(WindowError::UnreadNotices { most: MOST_NOTICES }.into());
        }
        state.notices.push_back(Ok(Notice { from: holder.1, value }));
        answer();
        drop(state);
        self.changed.notify_waiters();
        Ok(())
    }

    /// Shuts out a holder that has finished, or has gone for `cause`. The grant ends with its last holder.
    /// `answer` runs before the owner can see that.
    pub(super) fn dismiss(
        self: &Arc<Self>,
        id: HolderId,
        cause: Option<&Error>,
        answer: impl FnOnce(),
    ) -> Result<()> {
        let mut state = self.open_state(Some(id))?;
        let holder = state.holder(id);
        holder.is_active = false;
        holder.shut_out();
        if let Some(cause) = cause.map(|cause| holder.party.blame(cause.clone())) {
            state.lost.get_or_insert_with(|| cause.clone());
            state.notices.push_back(Err(cause.into()));
        }
        state.entrances.iter().filter(|(holder, _)| *holder == Some(id)).for_each(|(_, gate)| gate.shut());
        answer();
        if state.holders.iter().all(|holder| !holder.is_active) {
            let ending = match state.lost.clone() {
                None => Ending::Finished,
                Some(Error::Closed) => Ending::Revoked,
                Some(cause) => Ending::HolderGone(cause),
            };
            self.end_in(state, ending);
        } else {
            self.changed.notify_waiters();
        }
        Ok(())
    }
}
