//! The chunks that all calls share, which bound the memory that staging takes.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::held::Held;
use super::{BLOCK_BYTES, CHUNK_BYTES, SMALL_BYTES};

/// fio gains nothing from a deeper queue of requests this large.
pub(super) const CHUNKS: usize = 32;
/// A call that leaves a chunk lying this long is taken to be unpolled or leaked.
const PATIENCE: Duration = Duration::from_millis(200);

static PLACES: Semaphore = Semaphore::const_new(CHUNKS);
static FREE: Mutex<Vec<Held>> = Mutex::new(Vec::new());
static PARKED: Mutex<Vec<(Instant, Weak<Slot>)>> = Mutex::new(Vec::new());

type Slot = Mutex<Option<Chunk>>;

/// Staging memory, aligned for direct I/O.
pub(super) struct Chunk {
    /// Absent while the kernel or a helper has it.
    held: Option<Held>,
    /// Absent if it is not from the pool.
    place: Option<SemaphorePermit<'static>>,
}

impl Chunk {
    /// Room for `len` bytes and the blocks around them, from outside the pool.
    pub fn private(len: usize) -> Self {
        Self { held: Some(Held::zeroed(len + 2 * BLOCK_BYTES, BLOCK_BYTES)), place: None }
    }

    /// Room for a piece whose extent is `len` bytes, if there is some.
    pub fn try_take(len: usize) -> Option<Self> {
        if len <= SMALL_BYTES {
            return Some(Self::private(len));
        }
        PLACES.try_acquire().ok().map(Self::pooled)
    }

    /// Waits for room, on the actor's thread.
    pub async fn take(len: usize) -> Self {
        if let Some(chunk) = Self::try_take(len) {
            return chunk;
        }
        let mut place = pin!(PLACES.acquire());
        loop {
            match tokio::time::timeout(PATIENCE, &mut place).await {
                Ok(place) => return Self::pooled(place.expect("the pool is never closed")),
                Err(_) => take_back_parked(),
            }
        }
    }

    fn pooled(place: SemaphorePermit<'static>) -> Self {
        let free = FREE.lock().pop();
        Self {
            held: Some(free.unwrap_or_else(|| Held::zeroed(CHUNK_BYTES, CHUNK_BYTES))),
            place: Some(place),
        }
    }

    pub fn held(&mut self) -> &mut Held {
        self.held.as_mut().expect("a chunk is not used after its memory was lost")
    }

    /// Passes the memory through `work`. If that fails, the pool makes more when it needs to.
    pub async fn with<E>(mut self, work: impl AsyncFnOnce(Held) -> Result<Held, E>) -> Result<Self, E> {
        self.held = Some(work(self.held.take().expect("a chunk has its memory")).await?);
        Ok(self)
    }

    /// Leaves it for a call to claim when that is next polled.
    pub fn park(self) -> Parked {
        let is_pooled = self.place.is_some();
        let slot = Arc::new(Mutex::new(Some(self)));
        if is_pooled {
            let mut parked = PARKED.lock();
            parked.retain(|(_, slot)| slot.strong_count() > 0);
            parked.push((Instant::now(), Arc::downgrade(&slot)));
        }
        Parked(slot)
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if self.place.is_some() {
            FREE.lock().extend(self.held.take());
        }
    }
}

/// A chunk that waits for its call. Other calls may take it, so an unpolled call blocks none of them.
pub(super) struct Parked(Arc<Slot>);

impl Parked {
    pub fn claim(self) -> Option<Chunk> {
        self.0.lock().take()
    }
}

fn take_back_parked() {
    for (_, slot) in PARKED.lock().extract_if(.., |(since, _)| since.elapsed() >= PATIENCE) {
        drop(slot.upgrade().and_then(|slot| slot.lock().take()));
    }
}

/// Frees the chunks that are not in use, and returns whether that was all of them.
pub(super) fn release() -> bool {
    let is_idle = PLACES.available_permits() == CHUNKS;
    FREE.lock().clear();
    is_idle
}
