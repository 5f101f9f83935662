//! Puts and gets between GPUs of one host, as one copy.
//!
//! The end that receives makes the copy, so no process writes another's device memory, and none that
//! stops or dies can keep a grant's pages. A holder gets straight from the window, and the owner fetches
//! a put from the holder's buffer.

use std::sync::atomic::{AtomicBool, Ordering};

use fanfold_core::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::request::Verb;
use super::runs::{Pages, Runs};
use super::staging::{OnDevice, copy_between};
use super::there::There;
use super::visit::Doorway;
use crate::gpu::DeviceRegion;
use crate::pipeline::device::{Fallback, Lent, PROCESS, Whereabouts, log_fallback};

/// Where another rank of this host finds some device memory.
pub struct Location(pub Whereabouts);

impl Serialize for Location {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        bytemuck::bytes_of(&self.0).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Location {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = Vec::<u8>::deserialize(deserializer)?;
        bytemuck::try_pod_read_unaligned(&bytes).map(Self).map_err(de::Error::custom)
    }
}

/// A holder's way to a window on a GPU of its own host.
pub struct Near {
    window: Location,
    /// It only shows whether the grant is open.
    doorway: Doorway,
    pages: Pages,
    /// Set once a put has found that the owner's GPU cannot reach the holder's.
    is_out_of_reach: AtomicBool,
}

impl Near {
    pub fn new(window: Location, doorway: Doorway, pages: Pages) -> Self {
        Self { window, doorway, pages, is_out_of_reach: AtomicBool::new(false) }
    }

    /// Returns false if the two GPUs cannot reach each other.
    pub async fn get(
        &self,
        owner: &There,
        data: &DeviceRegion,
        data_runs: &Runs,
        runs: &Runs,
    ) -> Result<bool> {
        let window = self.window.0.open(data.gpu());
        self.doorway.check()?;
        let log = |cause: &Error| log_fallback(&owner.node, owner.party.rank, Fallback::Unreachable, cause);
        let Ok(window) = window.inspect_err(log) else { return Ok(false) };
        let (source, target) = (OnDevice::new(window, None), OnDevice::new(data.clone(), None));
        let runs = self.pages.translate(runs.clone());
        copy_between((&source, runs.cursor()), (&target, data_runs.cursor())).await?;
        self.doorway.check().map(|()| true)
    }

    /// Returns false if the two GPUs cannot reach each other.
    pub async fn put(
        &self,
        owner: &There,
        data: &DeviceRegion,
        data_runs: &Runs,
        runs: &Runs,
    ) -> Result<bool> {
        if self.is_out_of_reach.load(Ordering::Relaxed) {
            return Ok(false);
        }
        data.ready().await?;
        let lent = Lent::new(data.clone(), false);
        let data = Location(lent.whereabouts(self.window.0.process != *PROCESS)).into();
        let is_fetched =
            owner.ask_for_word(Verb::Fetch { data, from: data_runs.clone(), to: runs.clone() }).await? != 0;
        lent.settle();
        self.is_out_of_reach.store(!is_fetched, Ordering::Relaxed);
        Ok(is_fetched)
    }
}
