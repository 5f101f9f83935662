//! Polling by hand, to abandon a future at a chosen yield point.

use std::time::Instant;

use futures::FutureExt;

use crate::ranks::TIMEOUT;

/// A future that keeps its output, so it can be polled any number of times.
pub struct Polled<F: Future> {
    future: F,
    /// Set once it has resolved.
    pub output: Option<F::Output>,
}

impl<F: Future + Unpin> Polled<F> {
    /// Does not poll it.
    pub fn new(future: F) -> Self {
        Self { future, output: None }
    }

    /// Polls it unless it has resolved, and says whether it now has.
    pub fn poll(&mut self) -> bool {
        if self.output.is_none() {
            // Inside a runtime, nothing would renew the task's budget between these polls.
            self.output = tokio::task::unconstrained(&mut self.future).now_or_never();
        }
        self.output.is_some()
    }

    /// Ends the future's life, and returns its output if it had resolved.
    pub fn abandon(self, fate: Fate) -> Option<F::Output> {
        match fate {
            Fate::Dropped => drop(self.future),
            Fate::Leaked => std::mem::forget(self.future),
        }
        self.output
    }
}

/// How a future is abandoned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Its destructor runs.
    Dropped,
    /// It does not.
    Leaked,
}

/// Polls each future once, and says whether all have resolved.
pub fn poll_all<F: Future + Unpin>(futures: &mut [Polled<F>]) -> bool {
    futures.iter_mut().map(Polled::poll).filter(|&resolved| !resolved).count() == 0
}

/// Tries `condition` until it holds.
#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TIMEOUT, "it never happened");
        std::thread::yield_now();
    }
}

/// Runs `trial` with 0, 1, 2 and more polls, until it says that its future resolved within them.
///
/// How often a long call yields depends on the clock, so past `exact` polls it takes growing steps.
pub fn at_each_yield_point(exact: usize, mut trial: impl FnMut(usize) -> bool) {
    let (mut polls, started) = (0, Instant::now());
    while !trial(polls) {
        // This covers all the trials, which may run on an emulated machine.
        assert!(started.elapsed() < 5 * TIMEOUT, "it does not finish in {polls} polls");
        polls += if polls < exact { 1 } else { polls.div_ceil(2) };
    }
}
