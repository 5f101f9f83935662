//! The one error type.

mod rpc;
mod window;

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::rpc::RpcError;
pub use self::window::WindowError;
use crate::{DataType, Description, ReduceOp};

/// The result of anything in Fanfold that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message names the rank at fault and says what to do.
#[derive(Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// A setting is missing or cannot be used.
    #[error("{name}: {problem}")]
    Setting { name: String, problem: String },

    /// A rank number is not below the world size.
    #[error("rank {rank} is outside a world of {world}: ranks count from 0 and stay below the world size")]
    RankOutsideWorld { rank: usize, world: usize },

    /// Two processes joined as the same rank.
    #[error(
        "two processes joined as rank {rank}: give each process its own rank, and each job its own rendezvous"
    )]
    DuplicateRank { rank: usize },

    /// Ranks were started with different world sizes.
    #[error(
        "rank {rank} has world size {world}, but rank 0 has {expected}: start every rank with the same one"
    )]
    WorldsDisagree { rank: usize, world: usize, expected: usize },

    /// The other end of a connection holds a different secret.
    #[error(
        "{peer} holds a different secret: give every process the same FANFOLD_SECRET or FANFOLD_SECRET_FILE"
    )]
    WrongSecret { peer: String },

    /// The other end of a connection speaks another version of the protocol.
    #[error(
        "{peer} speaks protocol version {theirs}, and this rank {ours}: build every rank with the same Fanfold"
    )]
    ProtocolVersion { peer: String, theirs: u32, ours: u32 },

    /// The ranks could not meet.
    #[error("could not join the job: {problem}")]
    Join { problem: String },

    /// No allowed transport connects two ranks.
    #[error("no transport connects rank {rank} and rank {peer}: {problem}")]
    NoTransport { rank: usize, peer: usize, problem: String },

    /// A bitwise operator was asked of floating-point elements.
    #[error("{op:?} is a bitwise operator and {dtype} is a float: use an integer type, or another operator")]
    BitwiseOnFloats { op: ReduceOp, dtype: DataType },

    /// An argument's length does not fit the call.
    #[error("rank {rank} passed {passed} elements as {what}, where {expected} were expected")]
    Length { rank: usize, what: String, passed: usize, expected: usize },

    /// A buffer does not divide into one part for each rank.
    #[error(
        "rank {rank} passed {passed} elements as {what}, where a multiple of the world size {world} was expected"
    )]
    Indivisible { rank: usize, what: String, passed: usize, world: usize },

    /// The next message does not fit the buffer. It can still be received.
    #[error(
        "rank {from} sent {count} elements, but the buffer holds {capacity}: receive the message again with a longer buffer, or with `recv_vec`"
    )]
    MessageTooLong { from: usize, count: usize, capacity: usize },

    /// The next message has another element type. It can still be received.
    #[error("rank {from} sent a message of {sent}, but {wanted} was asked for: receive it again as {sent}")]
    MessageType { from: usize, sent: DataType, wanted: DataType },

    /// On a stream, a message and its receive differ in length or element type.
    #[error(
        "rank {from} sent {} x {}, but rank {to} asked for {} x {}: on a stream both ends must pass the same",
        .counts[0], .dtypes[0], .counts[1], .dtypes[1]
    )]
    MessageEnds { from: usize, to: usize, counts: [usize; 2], dtypes: [DataType; 2] },

    /// A value could not be serialised, or what arrived is not a value of the type asked for.
    #[error("rank {rank}'s value could not be {problem}")]
    Value { rank: usize, problem: String },

    /// The plans of a custom collective are wrong.
    #[error("the plan is wrong at {flaw}")]
    Plan { flaw: String },

    /// A range does not lie inside its buffer.
    #[error("the range {start}..{end} is not inside a buffer of {len} elements")]
    Range { start: usize, end: usize, len: usize },

    /// The two sides of a copy between a GPU and the host differ in length.
    #[error("cannot copy between {device} elements on a GPU and {host} on the host: make them as long")]
    CopyLength { device: usize, host: usize },

    /// Two ranks made different calls at the same point of a lane.
    #[error(
        "rank {} called {}, but rank {} called {}: every rank must make the same calls in the same order",
        .ranks[0], .calls[0], .ranks[1], .calls[1]
    )]
    Mismatch { ranks: [usize; 2], calls: [Description; 2] },

    /// Two ranks passed different counts to a collective on parts of different lengths.
    #[error(
        "rank {} and rank {} passed different counts, and rank {rank} passed {counts:?}: every rank must pass the same",
        .ranks[0], .ranks[1]
    )]
    CountsDisagree { ranks: [usize; 2], rank: usize, counts: Vec<usize> },

    /// A rank left a call that the others needed, which closed the lane.
    #[error("rank {rank} dropped its call before it finished, which closed the lane: go on in another lane")]
    Cancelled { rank: usize },

    /// A rank could not do its part of a call, which closed the lane.
    #[error("rank {rank} failed, which closed the lane: {cause}")]
    Failed { rank: usize, cause: String },

    /// A call passed its deadline.
    #[error("timed out after {after:?}: rank {rank} {}", if *.entered {
        "entered the call but stopped advancing it: see whether it is stuck, or awaits its calls in another order"
    } else {
        "never entered the call: see whether it is stuck or skipped the call, or allow a longer timeout"
    })]
    Timeout { rank: usize, entered: bool, after: Duration },

    /// A message was not taken in time. The receiver gets all of it or none.
    #[error(
        "timed out after {after:?}: rank {rank} did not receive the message: see whether it is stuck, or allow a longer timeout"
    )]
    SendTimeout { rank: usize, after: Duration },

    /// No whole message arrived in time. None is lost.
    #[error("timed out after {after:?}: no message came from {}", .rank.map_or("any rank".into(), |rank| format!("rank {rank}")))]
    RecvTimeout { rank: Option<usize>, after: Duration },

    /// The connection to a rank has stopped carrying data. The rank may still be running.
    #[error(
        "rank {rank} cannot be reached from rank {from} ({cause}): check its host, and the network between them"
    )]
    Unreachable { rank: usize, from: usize, cause: String },

    /// A rank has exited or closed its communicator, and will not be heard from again.
    #[error("rank {rank} is gone ({cause}): see its output for the reason")]
    PeerGone { rank: usize, cause: String },

    /// The other ranks agreed on a new world without this one.
    #[error(
        "rank {rank} was left out, since it was late or cut off, and the other ranks have gone on: exit, or connect again as a newcomer"
    )]
    LeftOut { rank: usize },

    /// Too few ranks could be reached to go on safely.
    #[error(
        "no majority of the {world} ranks answered, and rank {rank} may still be running: going on could split the job in two, so restart it"
    )]
    NoMajority { rank: usize, world: usize },

    /// A receive from any rank has nobody left to wait for.
    #[error("all the other ranks have gone, so no message will come")]
    AllGone,

    /// A future was polled after it had resolved.
    #[error("the call has already finished: poll a future only until it resolves")]
    Finished,

    /// This rank's communicator has been closed.
    #[error("the communicator is closed: make every call before `close`")]
    Closed,

    /// Memory could not be allocated.
    #[error("out of memory for {bytes} bytes: {cause}")]
    OutOfMemory { bytes: u128, cause: String },

    /// A GPU or its driver failed, or is missing.
    #[error("GPU {ordinal}: {problem}")]
    Gpu { ordinal: usize, problem: String },

    /// A service could not be reached.
    #[error("could not connect to {address}: {problem}")]
    Connect { address: String, problem: String },

    /// The other end of a connection between two endpoints has gone.
    #[error("{peer} is gone ({cause}): a new connection is needed")]
    Disconnected { peer: String, cause: String },

    /// A message to or from the other end of a connection was not through in time.
    #[error(
        "timed out after {after:?} waiting for {peer}: see whether it is stuck, or allow a longer timeout"
    )]
    PeerTimeout { peer: String, after: Duration },

    /// Any other failure that concerns the other end of a connection, whose name is in the message.
    #[error("{problem}")]
    Peer { problem: String },

    /// A remote call failed. Other calls go on.
    #[error("the call of `{method}` on {peer} failed: {cause}")]
    Rpc { method: String, peer: String, cause: RpcError },

    /// A window refused an access, or a grant.
    #[error(transparent)]
    Window(#[from] WindowError),

    /// A file could not be read or written, or is not what it should be.
    #[error("{path}: {problem}")]
    File { path: String, problem: String },

    /// A tensor is missing from its file, or is not what it should be.
    #[error("{path}: tensor {tensor:?} {problem}")]
    Tensor { path: String, tensor: String, problem: String },

    /// The call is valid, but there is no path that can carry it.
    #[error("{problem}")]
    Unsupported { problem: String },

    /// The operating system refused something.
    #[error("could not {action}: {cause}")]
    System { action: String, cause: String },

    /// An actor panicked. This is a fault in Fanfold.
    #[error("the {actor} actor failed ({cause}): this is a bug in Fanfold, please report it")]
    ActorFailed { actor: String, cause: String },
}

/// The message, since that is what `unwrap` and a `main` that returns an error print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl Error {
    /// An [`Error::System`]. `action` completes "could not ...".
    #[doc(hidden)]
    #[cold]
    pub fn system(action: impl Display, cause: impl Display) -> Self {
        Self::System { action: action.to_string(), cause: cause.to_string() }
    }

    /// An [`Error::PeerGone`].
    #[doc(hidden)]
    #[cold]
    pub fn peer_gone(rank: usize, cause: impl Display) -> Self {
        Self::PeerGone { rank, cause: cause.to_string() }
    }
}
