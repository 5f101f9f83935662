//! Keeps freed memory and other processes' mappings for reuse, and lets go of what stays idle.
//!
//! Freeing waits for the GPU, so a thread of its own does it. That thread sleeps while there is
//! nothing to free.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fanfold_core::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::segment::{Exported, Kind, Segment};
use crate::driver::Status;
use crate::{Device, Event};

/// A GPU's large page. The driver packs smaller allocations together, and would export their neighbours.
const SEGMENT_BYTES: usize = 2 << 20;
/// Pieces are aligned to their size, and the drivers' own allocations to this.
const SMALLEST_BYTES: usize = 256;
/// Longer than the gap between the calls of a training step or a request.
const IDLE: Duration = Duration::from_secs(1);
/// The driver wants importers to unmap first, and they take up to twice [`IDLE`] to do so.
const IDLE_IF_EXPORTED: Duration = Duration::from_secs(4);

pub(super) struct Piece {
    pub segment: Arc<Segment>,
    pub offset: usize,
    pub capacity: usize,
}

struct Idle {
    piece: Piece,
    since: Instant,
    /// The ends of the application's work on it.
    events: Vec<Arc<Event>>,
}

/// A GPU of this process, and the process and number of a segment.
type ImportKey = (usize, [u64; 2], u64);

struct Pool {
    /// By GPU, kind and capacity, the latest last.
    idle: BTreeMap<(usize, Kind, usize), Vec<Idle>>,
    /// With when each was last seen in use.
    imports: BTreeMap<ImportKey, (Arc<Segment>, Instant)>,
    pauses: usize,
    has_sweeper: bool,
    /// Whether the sweeper will look again without being woken.
    is_sweeping: bool,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    idle: BTreeMap::new(),
    imports: BTreeMap::new(),
    pauses: 0,
    has_sweeper: false,
    is_sweeping: false,
});
static WAKE_SWEEPER: Condvar = Condvar::new();
/// Held while segments are mapped or let go, so that none is mapped while it is being unmapped.
static CHANGING: Mutex<()> = Mutex::new(());

pub(super) fn take(device: &'static Device, kind: Kind, len_bytes: usize) -> Result<Piece> {
    let too_little = || {
        let place =
            if kind == Kind::Pinned { "the host".into() } else { format!("GPU {}", device.ordinal()) };
        Error::OutOfMemory { bytes: len_bytes as u128, cause: format!("{place} has too little free") }
    };
    let capacity = match len_bytes {
        ..=SEGMENT_BYTES => len_bytes.next_power_of_two().max(SMALLEST_BYTES),
        _ => len_bytes.checked_next_multiple_of(SEGMENT_BYTES).ok_or_else(too_little)?,
    };
    let key = (device.ordinal(), kind, capacity);
    if let Some(piece) = POOL.lock().reuse(key) {
        return Ok(piece);
    }

    let allocate = || Segment::allocate(device, kind, capacity.max(SEGMENT_BYTES));
    let mut allocated = allocate();
    for waits in [false, true] {
        if matches!(allocated, Err(Status::OUT_OF_MEMORY)) && capacity <= device.total_bytes() {
            device.release(waits);
            allocated = allocate();
        }
    }
    let segment = Arc::new(allocated.map_err(|status| match status {
        Status::OUT_OF_MEMORY => too_little(),
        _ => device.failure(format_args!("allocate {len_bytes} bytes"), status),
    })?);
    let (piece, since) = (|offset| Piece { segment: segment.clone(), offset, capacity }, Instant::now());
    let others = (capacity..SEGMENT_BYTES).step_by(capacity).rev();
    let others = others.map(|offset| Idle { piece: piece(offset), since, events: Vec::new() });
    POOL.lock().idle.entry(key).or_default().extend(others);
    Ok(piece(0))
}

pub(super) fn give_back(piece: Piece, events: Vec<Arc<Event>>) {
    let Some(kind) = piece.segment.kind() else { return };
    let (key, mut pool) = ((piece.segment.device().ordinal(), kind, piece.capacity), POOL.lock());
    pool.idle.entry(key).or_default().push(Idle { piece, since: Instant::now(), events });
    pool.wake_sweeper();
}

pub(super) fn import(
    device: &Device,
    exported: &Exported,
    map: impl Fn() -> Result<Segment, Status>,
) -> Result<Arc<Segment>, Status> {
    let key = (device.ordinal(), exported.process, exported.id);
    let known = || {
        let mut pool = POOL.lock();
        let (segment, used) = pool.imports.get_mut(&key)?;
        *used = Instant::now();
        Some(segment.clone())
    };
    if let Some(segment) = known() {
        return Ok(segment);
    }
    let _changing = CHANGING.lock();
    if let Some(segment) = known() {
        return Ok(segment);
    }
    let segment = Arc::new(map().or_else(|status| {
        if status != Status::ALREADY_MAPPED {
            return Err(status);
        }
        // Its owner has freed a segment that is still mapped here, and has been given the same addresses.
        let unused = POOL.lock().take_unused_imports(key);
        drop(unused);
        map()
    })?);
    let mut pool = POOL.lock();
    pool.imports.insert(key, (segment.clone(), Instant::now()));
    pool.wake_sweeper();
    Ok(segment)
}

impl Idle {
    /// An event of a failed GPU never passes.
    fn is_settled(&mut self) -> bool {
        self.events.retain(|event| event.has_passed() == Ok(false));
        self.events.is_empty()
    }
}

/// What one look at the pool found.
#[derive(Default)]
struct Sweep {
    segments: Vec<Arc<Segment>>,
    /// How long until the last of those that were too recently used could go.
    longest_wait: Option<Duration>,
}

impl Sweep {
    fn later(&mut self, wait: Duration) {
        self.longest_wait = self.longest_wait.max(Some(wait));
    }
}

impl Pool {
    /// A large piece may be up to an eighth too large, so that sizes which vary a little share it.
    fn reuse(&mut self, (ordinal, kind, capacity): (usize, Kind, usize)) -> Option<Piece> {
        let fitting = (ordinal, kind, capacity)..=(ordinal, kind, capacity.saturating_add(capacity / 8));
        self.idle.range_mut(fitting).find_map(|(_, pieces)| {
            let index =
                pieces.iter_mut().rposition(|idle| !idle.piece.segment.is_retired() && idle.is_settled())?;
            Some(pieces.remove(index).piece)
        })
    }

    /// Takes out all that this GPU has mapped of this process, and is not using.
    fn take_unused_imports(&mut self, (ordinal, process, _): ImportKey) -> Vec<Arc<Segment>> {
        let mut unused = Vec::new();
        self.imports.retain(|key, (segment, _)| {
            let goes = (key.0, key.1) == (ordinal, process) && Arc::strong_count(segment) == 1;
            unused.extend(goes.then(|| segment.clone()));
            !goes
        });
        unused
    }

    /// Takes out the `chosen` GPUs' segments of which no part has been used for `patience`.
    fn sweep(&mut self, chosen: impl Fn(usize) -> bool, patience: Duration) -> Sweep {
        let (mut sweep, now) = (Sweep::default(), Instant::now());
        self.imports.retain(|key, (segment, used)| {
            if Arc::strong_count(segment) > 1 {
                *used = now;
                return true;
            }
            let goes = chosen(key.0) && now - *used >= patience;
            sweep.segments.extend(goes.then(|| segment.clone()));
            !goes
        });
        for (_, pieces) in self.idle.iter_mut().filter(|(key, _)| chosen(key.0)) {
            // For each segment: its idle bytes, and how long until all of them may go.
            let mut segments = BTreeMap::<u64, (usize, Duration)>::new();
            for idle in pieces.iter_mut() {
                let patience = if idle.piece.segment.is_exported() { IDLE_IF_EXPORTED } else { patience };
                let wait = if idle.is_settled() { patience.saturating_sub(now - idle.since) } else { IDLE };
                let (bytes, longest) = segments.entry(idle.piece.segment.id()).or_default();
                (*bytes, *longest) = (*bytes + idle.piece.capacity, wait.max(*longest));
            }
            pieces.retain(|Idle { piece: Piece { segment, offset, .. }, .. }| {
                let (bytes, wait) = segments[&segment.id()];
                let is_whole = bytes == segment.len_bytes();
                match (is_whole && *offset == 0, wait.is_zero()) {
                    (true, true) => sweep.segments.push(segment.clone()),
                    (true, false) => sweep.later(wait),
                    (false, _) => {}
                }
                !(is_whole && wait.is_zero())
            });
        }
        self.idle.retain(|_, pieces| !pieces.is_empty());
        sweep
    }

    fn wake_sweeper(&mut self) {
        if !std::mem::replace(&mut self.is_sweeping, true) && !WAKE_SWEEPER.notify_one() && !self.has_sweeper
        {
            // Without the thread, memory is still released when an allocation needs it.
            self.has_sweeper =
                std::thread::Builder::new().name("fanfold-gpu-pool".into()).spawn(sweeper).is_ok();
        }
    }
}

fn sweeper() {
    loop {
        std::thread::sleep(IDLE);
        let changing = CHANGING.lock();
        let mut pool = POOL.lock();
        let sweep = if pool.pauses == 0 { pool.sweep(|_| true, IDLE) } else { Sweep::default() };
        pool.is_sweeping = sweep.longest_wait.is_some() || pool.pauses == 0 && !pool.imports.is_empty();
        MutexGuard::unlocked(&mut pool, || drop((sweep, changing)));
        WAKE_SWEEPER.wait_while(&mut pool, |pool| !pool.is_sweeping);
    }
}

impl Device {
    /// Gives the driver back all of this GPU's idle memory, and blocks meanwhile. For memory that another
    /// process may have mapped, that takes up to four seconds.
    pub fn release_idle_memory(&self) {
        self.release(true);
    }

    fn release(&self, waits: bool) {
        let once = || {
            let _changing = CHANGING.lock();
            let sweep = POOL.lock().sweep(|ordinal| ordinal == self.ordinal(), Duration::ZERO);
            sweep.longest_wait
        };
        if let Some(wait) = once().filter(|_| waits) {
            std::thread::sleep(wait);
            once();
        }
    }
}

/// While one lives, idle memory is freed only on demand.
///
/// Freeing waits for running kernels and can hold up other threads' launches meanwhile. That would be a
/// deadlock if such a kernel waits for a rank that in turn waits for this process.
pub struct FreesPaused(());

impl FreesPaused {
    /// Pauses freeing, after any that is under way.
    pub fn begin() -> Self {
        let _changing = CHANGING.lock();
        POOL.lock().pauses += 1;
        Self(())
    }
}

impl Drop for FreesPaused {
    fn drop(&mut self) {
        let mut pool = POOL.lock();
        pool.pauses -= 1;
        pool.wake_sweeper();
    }
}
