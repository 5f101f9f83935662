//! Puts and gets that RDMA cards do by themselves, with no work for the owner.
//!
//! The owner registers each page of a grant for its holder alone, and deregisters it to take it back.
//! The holder's buffer is registered once, with no rights for peers.

use std::any::Any;
use std::io;
use std::sync::Arc;

use fanfold_transports::rdma::{self, DeviceMemory, Exposure, Key, Memory, Span, Transfer};

use super::held::{Direction, Local};
use super::pool::Claim;
use super::runs::{Pages, Runs};
use crate::gpu::DeviceRegion;

/// Registering a page takes about as long as sending this much of it in frames, so a grant of many
/// smaller pages is served instead.
const WORTHWHILE_PAGE_BYTES: usize = 1 << 20;
/// So few are registered whatever their size.
const FEW_PAGES: usize = 64;

/// A grant's pages, which a holder's cards can reach until this is dropped.
pub struct Exposed {
    exposures: Vec<Exposure>,
    _claim: Arc<Claim>,
}

impl Exposed {
    /// It blocks while the pages are pinned. `None` if they are too many, or no card takes them.
    pub fn new(claim: Arc<Claim>) -> Option<Self> {
        let pages = claim.runs.list();
        if pages.len() > FEW_PAGES.max(claim.runs.bytes() / WORTHWHILE_PAGE_BYTES) {
            return None;
        }
        let (memory, start) = match claim.on_device() {
            Some(device) => (memory_of(&device.region)?, device.region.address()),
            None => claim
                .pool
                .in_heap()
                .and_then(|all| Some((Memory::of_heap(all.offset as u64)?, all.offset as u64)))?,
        };
        let positions = pages.iter().map(|page| start + page.offset as u64..start + page.end() as u64);
        // SAFETY: the claim gives the grant's holders these rights, and is dropped after the exposures.
        let exposures = positions.map(|page| unsafe { memory.expose(page, claim.is_writable) });
        Some(Self { exposures: exposures.collect::<Option<_>>()?, _claim: claim })
    }

    /// One for each page.
    pub fn keys(&self) -> Vec<Key> {
        self.exposures.iter().map(|exposure| *exposure.key()).collect()
    }
}

/// The holder's way to [`Exposed`] pages.
pub struct Cards {
    pub remote: rdma::Remote,
    pub keys: Vec<Key>,
    pub pages: Pages,
}

/// The caller's data, as a card knows it.
struct Registered {
    memory: Memory,
    start: u64,
    /// Keeps the bytes, and has their buffer move away if it is touched meanwhile.
    loan: Arc<dyn Any + Send + Sync>,
}

impl Registered {
    /// `None` for a slice, whose address no card may ever hold.
    fn new(local: &Local<'_>, direction: Direction) -> Option<Self> {
        let is_written = direction == Direction::Get;
        Some(match local {
            Local::Host(buffers) => {
                let start = buffers.heap_offset(direction.side())?;
                let loan = Arc::new(buffers.lend(direction.side(), is_written)?);
                Self { memory: Memory::of_heap(start)?, start, loan }
            }
            Local::Device(region) => {
                let memory = memory_of(region)?;
                // The cards let go of it only once they are done.
                let loan = Arc::new(region.lend(is_written).settling());
                Self { memory, start: region.address(), loan }
            }
        })
    }
}

/// The driver's allocation that holds `region`, which keeps its registrations for as long as it lives.
fn memory_of(region: &DeviceRegion) -> Option<Memory> {
    let segment = region.memory()?.segment();
    let describe = || DeviceMemory {
        address: segment.address(),
        len: segment.len_bytes(),
        dmabuf: segment.dmabuf().ok().map(|file| (file, 0)),
        pci: Some(segment.device().pci_bus_id().into()),
    };
    // SAFETY: the segment drops this before it is freed, and each use of a clone holds a region of it.
    let memory = segment.attached(0, || Ok(unsafe { Memory::of_device(describe()) }));
    memory.ok().map(|memory| Memory::clone(&memory))
}

impl Cards {
    /// Starts an access, unless the cards cannot make it. It resolves once none of it is in flight.
    pub fn start(
        &self,
        direction: Direction,
        local: &Local<'_>,
        local_runs: &Runs,
        runs: &Runs,
    ) -> Option<impl Future<Output = io::Result<()>> + use<>> {
        let Registered { memory, start, loan } = Registered::new(local, direction)?;
        let mut by_page = vec![Vec::new(); self.keys.len()];
        let mut near = local_runs.cursor();
        for (page, far) in self.pages.locate(runs) {
            let in_page = far.offset - self.pages.runs().list()[page].offset;
            by_page.get_mut(page)?.extend(near.take(far.len).map(|(at, run)| Span {
                local: start + run.offset as u64,
                remote: (in_page + at) as u64,
                len: run.len,
            }));
        }
        let way = if direction == Direction::Put { rdma::Direction::Write } else { rdma::Direction::Read };
        let used = self.keys.iter().zip(by_page).filter(|(_, spans)| !spans.is_empty());
        // SAFETY: the loan keeps the bytes for the cards, for writing if this is a get.
        let start = |(key, spans)| unsafe { self.remote.transfer(way, &memory, key, spans, loan.clone()) };
        let transfers: Vec<Transfer> = used.map(start).collect();
        (!transfers.is_empty()).then_some(async {
            let mut outcome = Ok(());
            for transfer in transfers {
                outcome = outcome.and(transfer.await);
            }
            outcome
        })
    }
}
