//! Collective communication for async Rust.
//!
//! ```
//! use fanfold::Communicator;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> fanfold::Result<()> {
//! let comm = Communicator::from_env().await?;
//! let mut gradients = vec![1.0f32; 1000];
//! comm.all_reduce(&mut gradients).await?;
//! assert_eq!(gradients[0], comm.world_size() as f32);
//! comm.close().await
//! # }
//! ```
//!
//! Start it as several ranks with `fanfold run -n 4 -- ./program`.
//!
//! | for | see |
//! | --- | --- |
//! | collectives and messages | [`Communicator`], on slices, [`HostBuffer`] or [`DeviceBuffer`] |
//! | collectives on your own CUDA stream | [`StreamCommunicator`] |
//! | services that share no world | [`Endpoint`], [`Peer`] and [`rpc`] |
//! | one-sided access to a peer's memory | [`Window`] |
//! | files and checkpoints | [`storage`] |

mod collectives;
mod communicator;
mod data;
mod device;
mod futures;
mod host;
mod join;
mod membership;
mod messages;
mod note;
mod observe;
mod path;
mod peer;
mod range;
pub mod rpc;
mod split;
pub mod storage;
mod window;
mod wiring;

pub use fanfold_core::{
    Collective, DataType, Description, Element, Error, F8E4M3, F8E5M2, ReduceOp, Result, RpcError,
    WindowError, bf16, f16, with_element,
};

pub use self::collectives::custom;
pub use self::communicator::Communicator;
pub use self::data::{Data, DataMut};
pub use self::device::{
    DeviceBuffer, DeviceRange, DeviceRangeMut, Gpu, StreamCommunicator, StreamData, StreamDataMut,
};
pub use self::futures::{Exchange, Reduction, Steps};
pub use self::host::{HostBuffer, HostRange, HostRangeMut};
pub use self::join::{Builder, Encryption};
#[doc(hidden)]
pub use self::membership::{Fate, Survivors};
pub use self::messages::{Message, Messages, Recv, RecvAny, RecvVec, Transmit};
pub use self::observe::{Awaited, CallOutcome, CallRecord, Operation, RankReport, Report, TraceContext};
pub use self::path::{Path, RdmaDevice, RdmaRail, Transport, rdma_devices};
pub use self::peer::{Address, Endpoint, Peer};
pub use self::window::{
    Access, Ending, Exposable, Fetch, Grant, Notice, Remote, Span, Ticket, Transfer, Window, WindowRead,
    WindowWrite,
};
