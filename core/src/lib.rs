//! The parts of Fanfold that do no I/O: elements, host memory, reduction, plans and errors.

mod description;
mod element;
mod error;
pub mod memory;
pub mod plan;
mod random;
pub mod reduce;
mod view;

pub use description::{Collective, Description};
pub use element::{DataType, Element, F8E4M3, F8E5M2, ReduceOp, Width, bf16, f16};
pub use error::{Error, Result, RpcError, WindowError};
pub use random::{random_bits, random_id};
pub use view::{View, ViewMut};

/// The largest world. Clusters have far fewer ranks, and the roster of this many fits in memory.
pub const MAX_WORLD: usize = 1 << 16;
