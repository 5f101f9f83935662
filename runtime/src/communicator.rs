//! A rank's handle to its world: joining, lanes, timeouts and closing.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fanfold_actors::pipeline::{Lane, LaneId, Node, Realm};
use fanfold_core::{Error, Result};

use crate::join::{Line, Member, Membership, Origin};
use crate::wiring::{Opening, on_control_thread};
use crate::{Builder, Steps};

/// One rank's handle to a world of ranks, and to one lane of it.
///
/// Within a lane, collectives match in the order they were called. Clones share the lane, so tasks that
/// call at the same time each take their own with [`Self::lane`].
#[derive(Clone)]
pub struct Communicator {
    pub(crate) lane: Arc<Lane>,
    pub(crate) timeout: Duration,
    /// Set only by [`Self::with_timeout`].
    pub(crate) recv_timeout: Option<Duration>,
    local_rank: usize,
    /// `None` on a simulated network, where nothing was joined.
    origin: Option<Arc<Origin>>,
}

impl Builder {
    /// Joins the job. Resolves once every rank has joined, and this one's neighbours are linked.
    ///
    /// # Cancel safety
    ///
    /// Dropping it before its first poll has no effect. After that it leaves the job.
    pub fn connect(self) -> Steps<'static, Communicator> {
        Steps::new(on_control_thread(async {
            match self.is_newcomer {
                // It has its place already, so a neighbour that has died since is a reason to shrink.
                true => Ok(Communicator::start_unlinked(self.join().await?)?.0),
                false => Communicator::start(self.join().await?).await,
            }
        }))
    }

    /// Makes all `world` ranks of a job in this process, in rank order. Only
    /// [`transports`](Self::transports), [`encryption`](Self::encryption) and [`timeout`](Self::timeout) apply.
    ///
    /// # Cancel safety
    ///
    /// Dropping it closes the ranks that it has made.
    pub fn local(self, world: usize) -> Steps<'static, Vec<Communicator>> {
        Steps::new(on_control_thread(async move {
            futures::future::try_join_all(self.join_local(world).await?.into_iter().map(Communicator::start))
                .await
        }))
    }
}

impl Communicator {
    /// Joins the job that the environment describes. A process started on its own is a world of one.
    ///
    /// # Cancel safety
    ///
    /// As for [`Builder::connect`].
    pub fn from_env() -> Steps<'static, Self> {
        Self::builder().connect()
    }

    /// Whether torchrun, mpirun, srun or Kubernetes started this process. For a program that would
    /// otherwise start its own ranks.
    #[doc(hidden)]
    pub fn is_under_a_launcher() -> bool {
        crate::join::is_under_a_launcher()
    }

    /// Makes all `world` ranks of a job in this process, in rank order.
    ///
    /// # Cancel safety
    ///
    /// As for [`Builder::local`].
    pub fn local(world: usize) -> Steps<'static, Vec<Self>> {
        Self::builder().local(world)
    }

    /// Settings to join with. Those not given come from the environment.
    pub fn builder() -> Builder {
        Builder::default()
    }

    async fn start(membership: Membership) -> Result<Self> {
        let timeout = membership.timeout;
        Self::start_within(membership, timeout).await
    }

    async fn start_within(membership: Membership, patience: Duration) -> Result<Self> {
        let (comm, opening) = Self::start_unlinked(membership)?;
        opening.finish(patience).await.map(|()| comm)
    }

    /// Does not wait for the links to the neighbours. If one fails, so do the calls that need it.
    pub(crate) fn start_unlinked(membership: Membership) -> Result<(Self, Opening)> {
        let (timeout, local_rank) = (membership.timeout, membership.station.local_rank);
        let origin = Some(Arc::new(membership.origin()));
        let (node, opening) = crate::observe::start(membership)?;
        Ok((Self { local_rank, origin, ..Self::on(node, timeout) }, opening))
    }

    pub(crate) fn origin(&self) -> Result<&Origin> {
        let problem = "a communicator on a simulated network cannot make another";
        self.origin.as_deref().ok_or_else(|| Error::Unsupported { problem: problem.into() })
    }

    /// How to reach `rank`, whichever communicator it is called for.
    pub(crate) fn member(&self, rank: usize) -> Result<Member> {
        Ok(self.origin()?.roster.member(rank).clone())
    }

    /// The first step to a new communicator. Tell its other ranks the line's number, then [`Self::derive`].
    pub(crate) fn reserve_line(&self) -> Result<Line> {
        Ok(self.origin()?.station.upgrade().ok_or(Error::Closed)?.reserve())
    }

    /// Starts a communicator on `line`. `seats` has, in rank order, each member and its line's number.
    pub(crate) async fn derive(&self, line: Line, seats: Vec<(Member, u64)>) -> Result<Self> {
        let patience = self.timeout;
        on_control_thread(async move { Self::start_within(Membership::among(line, seats)?, patience).await })
            .await
    }

    /// The main lane of a node.
    #[doc(hidden)]
    pub fn on(node: Arc<Node>, timeout: Duration) -> Self {
        Self {
            lane: Arc::new(Lane::new(node, LaneId::MAIN)),
            timeout,
            recv_timeout: None,
            local_rank: 0,
            origin: None,
        }
    }

    #[inline]
    pub(crate) fn node(&self) -> &Node {
        self.lane.node()
    }

    /// This rank, counted from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.node().rank()
    }

    /// This rank's number on its host: the launcher's, or else its position among the ranks there.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The number of ranks.
    #[inline]
    pub fn world_size(&self) -> usize {
        self.node().world()
    }

    /// A handle to the lane `id`, whose calls and messages are independent of all other lanes'.
    ///
    /// This involves no other rank, and a lane with no handle and no traffic holds no memory. The
    /// communicator's own lane is none of the numbered ones. After a collective has failed, its lane
    /// stays closed until this rank drops its last handle to it, so keep one for the whole request.
    /// Use a failed lane's id again only if every rank has seen the error: one that has not gets it at
    /// its next call there, for up to twenty minutes.
    pub fn lane(&self, id: u64) -> Self {
        self.in_lane(LaneId { realm: Realm::Numbered, number: id })
    }

    pub(crate) fn in_lane(&self, id: LaneId) -> Self {
        let lane = Lane::new(self.lane.node().clone(), id);
        Self { lane: Arc::new(lane), origin: self.origin.clone(), ..*self }
    }

    /// A handle to the same lane whose calls, receives included, fail once they have waited `timeout`.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, recv_timeout: Some(timeout), ..self.clone() }
    }

    /// Closes all lanes of this rank, and resolves once what it has sent has reached its peers.
    ///
    /// It does not wait for the other ranks to close. Calls in progress and later ones fail, on this
    /// rank and on those that need it. Dropping the last handle closes too, but does not wait.
    ///
    /// # Cancel safety
    ///
    /// Closing begins with the call, and goes on if the future is dropped.
    pub fn close(&self) -> Steps<'static, ()> {
        let (closed, traced) = (self.node().close(), crate::observe::leave(self.node()));
        Steps::new(async {
            futures::future::join(closed, traced).await;
            Ok(())
        })
    }

    /// Closes all lanes of this rank at once, without waiting for what it has sent to arrive.
    ///
    /// Calls in progress on any thread fail with [`Error::Closed`], and peers find this rank gone.
    pub fn abort(&self) {
        self.node().abort();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Communicator");
        debug.field("rank", &self.rank()).field("world_size", &self.world_size()).finish_non_exhaustive()
    }
}
