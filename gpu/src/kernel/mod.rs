//! The host's side of the kernels in `kernels/`: their names, parameters and grids.

mod copies;
mod hold;
mod job;
mod message;
mod room;
mod status;
mod team;

use std::ffi::CString;
use std::time::Duration;

use fanfold_core::DataType;

pub use self::copies::Copies;
pub use self::hold::Hold;
pub use self::job::{MAX_OPERANDS, Reduction, Source};
pub use self::message::{Message, Messages};
pub use self::room::WaitingBlocks;
pub(crate) use self::room::waiting_room;
pub use self::status::{Failure, Status};
pub use self::team::{Flow, MAX_TEAM, Team, TeamCall};

/// Every kernel, for NVIDIA's driver to compile.
pub(crate) const PTX: &str = concat!(include_str!("../../kernels/kernels.ptx"), "\0");

/// The widest access that a thread can make.
const VECTOR_BYTES: u64 = 16;

/// Eight warps: at least four such blocks fit a multiprocessor.
const BLOCK_THREADS: u32 = 256;

/// Several times what is resident at once, so that the last wave is a small part of the whole, and
/// an urgent kernel soon finds room.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 32;

/// One of the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// See [`Reduction`].
    Reduce(DataType),
    /// See [`TeamCall`].
    Team(DataType),
    /// See [`Copies`].
    Copy,
    /// See [`Hold`].
    Hold,
    /// See [`Messages`].
    Message,
}

impl Kernel {
    /// In the order of [`Self::index`].
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let typed = DataType::ALL.iter().flat_map(|&dtype| [Self::Reduce(dtype), Self::Team(dtype)]);
        [Self::Copy, Self::Hold, Self::Message].into_iter().chain(typed)
    }

    pub(crate) fn index(self) -> usize {
        match self {
            Self::Copy => 0,
            Self::Hold => 1,
            Self::Message => 2,
            Self::Reduce(dtype) => 3 + 2 * dtype as usize,
            Self::Team(dtype) => 4 + 2 * dtype as usize,
        }
    }

    /// Its symbol.
    pub(crate) fn name(self) -> CString {
        let name = match self {
            Self::Copy => "copy_ranges".into(),
            Self::Hold => "hold_stream".into(),
            Self::Message => "pass_messages".into(),
            Self::Reduce(dtype) => format!("reduce_{dtype}"),
            Self::Team(dtype) => format!("team_{dtype}"),
        };
        CString::new(name).expect("type names hold no NUL")
    }

    pub(crate) fn threads(self) -> u32 {
        match self {
            Self::Reduce(_) | Self::Copy | Self::Hold => BLOCK_THREADS,
            Self::Team(_) | Self::Message => team::TEAM_THREADS,
        }
    }
}

fn nanoseconds(timeout: Duration) -> i64 {
    timeout.as_nanos().try_into().unwrap_or(i64::MAX)
}

/// One launch of a kernel.
pub trait Launch {
    /// The kernel's one parameter, whose fields its source explains.
    type Parameter;

    /// Which kernel.
    fn kernel(&self) -> Kernel;

    /// How many thread blocks.
    fn blocks(&self, multiprocessors: u32) -> u32;

    /// What the kernel is passed.
    fn parameter(&self) -> &Self::Parameter;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_listed_in_the_order_of_their_indices() {
        assert!(Kernel::all().map(Kernel::index).eq(0..3 + 2 * DataType::ALL.len()));
    }

    #[test]
    fn every_reduction_keeps_its_vector_accesses_whole() {
        let bodies = PTX.split(".func ").filter(|ptx| ptx.starts_with("_ZL6reduce"));
        let accesses: Vec<_> = bodies
            .map(|ptx| ptx.split(".entry").next().unwrap())
            .map(|ptx| ["ld.v", "st.v"].map(|op| ptx.matches(op).count()))
            .filter(|counts| *counts != [0, 0])
            .collect();
        assert_eq!(accesses, [[4, 1]; DataType::ALL.len()]);
    }

    #[test]
    fn the_ptx_neither_fuses_nor_flushes_nor_approximates() {
        for inexact in ["fma.", "mad.rn", ".ftz", ".approx", "div.full", "add.f", "mul.f"] {
            assert!(!PTX.contains(inexact), "found {inexact}");
        }
        assert!(PTX.contains("div.rn.f32"));
    }
}
