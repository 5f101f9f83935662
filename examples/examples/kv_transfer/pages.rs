//! Which pages of a pool are free.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use fanfold::rpc::BoxError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::model::ENTRY;

pub const PAGE_TOKENS: usize = 16;
/// The elements of a page.
pub const PAGE: usize = PAGE_TOKENS * ENTRY;
pub const POOL_PAGES: usize = 8;

#[derive(Clone)]
pub struct Allocator {
    free: Arc<Mutex<Vec<usize>>>,
    /// One for each free page. Requests get theirs in the order they came.
    permits: Arc<Semaphore>,
}

/// Pages that are free again once this is dropped. They lie anywhere in the pool.
pub struct Pages {
    pub numbers: Vec<usize>,
    allocator: Allocator,
    _permits: OwnedSemaphorePermit,
}

impl Allocator {
    pub fn new() -> Self {
        Self {
            free: Arc::new(Mutex::new((0..POOL_PAGES).collect())),
            permits: Semaphore::new(POOL_PAGES).into(),
        }
    }

    /// Waits for enough pages to hold `tokens`.
    pub async fn allocate(&self, tokens: usize) -> Result<Pages, BoxError> {
        let count = tokens.div_ceil(PAGE_TOKENS);
        if !(1..=POOL_PAGES).contains(&count) {
            return Err(format!("a prompt has 1 to {} tokens, not {tokens}", POOL_PAGES * PAGE_TOKENS).into());
        }
        let permits = self.permits.clone().acquire_many_owned(count as u32).await?;
        let mut free = self.free.lock().unwrap();
        let numbers = std::iter::from_fn(|| free.pop()).take(count).collect();
        Ok(Pages { numbers, allocator: self.clone(), _permits: permits })
    }

    pub fn free(&self) -> usize {
        self.free.lock().unwrap().len()
    }
}

impl Pages {
    /// The elements of each in the pool.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.numbers.iter().map(|number| number * PAGE..(number + 1) * PAGE)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.allocator.free.lock().unwrap().append(&mut self.numbers);
    }
}
