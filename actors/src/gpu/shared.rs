//! Regions as other processes on the host see them.

use bytemuck::{Pod, Zeroable};
use fanfold_core::Result;
use fanfold_gpu::{Exported, Segment};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::region::{Allocation, Backing, access, inside};
use super::{DeviceRegion, GpuActor, unsupported};

/// What another process on the host [opens](GpuActor::import) a region by.
///
/// It does not keep the memory: the owner must [lend](DeviceRegion::lend) it for as long as it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct SharedRegion {
    segment: Exported,
    start: u64,
    end: u64,
    is_writable: u64,
}

impl DeviceRegion {
    /// Lets other processes map this device memory. Only an allocation's first export asks the driver.
    pub fn share(&self) -> Result<SharedRegion> {
        let problem = "only a process's own device memory can be shared";
        let segment = self.memory().ok_or_else(|| unsupported(problem))?.segment();
        let start = self.address() - segment.address();
        let (end, is_writable) = (start + self.len_bytes() as u64, self.is_writable().into());
        Ok(SharedRegion { segment: segment.export()?, start, end, is_writable })
    }
}

impl GpuActor {
    /// Maps a region of another process for this GPU, or says why it cannot be reached.
    pub fn import(&self, shared: &SharedRegion) -> Result<DeviceRegion> {
        let segment = Segment::import(self.device(), &shared.segment)?;
        let bytes = inside(shared.start as usize..shared.end as usize, segment.len_bytes())?;
        let allocation = Allocation::new(Backing::Imported(segment));
        Ok(DeviceRegion::new(self, allocation, bytes, access(shared.is_writable != 0)))
    }
}

impl Serialize for SharedRegion {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        bytemuck::bytes_of(self).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for SharedRegion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        bytemuck::try_pod_read_unaligned(&Vec::<u8>::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
