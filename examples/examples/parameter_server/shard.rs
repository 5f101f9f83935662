//! One shard. It serves workers over remote calls, and is a rank among the other shards.

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use fanfold::rpc::{BoxError, Replies, Router};
use fanfold::{Communicator, Endpoint, HostBuffer, ReduceOp};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use crate::model::{self, Adam};
use crate::protocol::{COMMIT, SHARDS, STOP, Snapshot, Step, Version, pull, share, stage};

type Buffer = HostBuffer<f32>;
type Answer = oneshot::Sender<Option<Version>>;

/// A pull that so many steps overtake has to start again.
const VERSIONS_KEPT: usize = 32;
/// How often idle shards make an empty round, which shows whether one has died.
const ROLL_CALL: Duration = Duration::from_secs(1);

struct Shard {
    len: usize,
    staged: Mutex<HashMap<Step, Buffer>>,
    /// Oldest first, and never empty.
    snapshots: watch::Sender<VecDeque<Arc<Snapshot<Buffer>>>>,
    /// Only shard 0 takes orders.
    orders: Option<mpsc::Sender<(Order, Answer)>>,
}

#[derive(Serialize, Deserialize)]
enum Order {
    Commit(Step),
    Stop,
}

pub async fn run(rank: usize, shards: usize, rendezvous: &str) -> Result<()> {
    let comm = Communicator::builder().rank(rank).world_size(shards).rendezvous(rendezvous).connect().await?;
    let endpoint = Endpoint::bind("127.0.0.1:0").await?;
    let addresses = comm.all_gather_value(endpoint.address()).await?;
    if rank == 0 {
        println!("{}", endpoint.address());
    }

    let weights = &model::initial_weights()[share(model::WEIGHTS, rank, shards)];
    let first = Snapshot { version: 0, weights: Buffer::from_slice(weights)? };
    let (orders, queue) = mpsc::channel(1);
    let shard = Arc::new(Shard {
        len: weights.len(),
        staged: Mutex::default(),
        snapshots: watch::Sender::new([Arc::new(first)].into()),
        orders: (rank == 0).then_some(orders),
    });
    let [pulls, stages, commits, stops] = [(); 4].map(|()| shard.clone());
    let router = Router::new()
        .route(SHARDS, async move |(), _| Ok(addresses))
        .route(pull(), async move |version, _| pulls.pull(version).await)
        .stream(stage(), async move |(step, part), _, replies| stages.stage(step, part, replies).await)
        .route(COMMIT, async move |step, _| commits.order(Order::Commit(step)).await)
        .route(STOP, async move |(), _| stops.order(Order::Stop).await.map(drop));

    // A handler is dropped when its caller dies, and a dropped collective would close its lane. So the
    // collectives run beside the handlers, where no worker can interrupt them.
    let (finished, stop) = oneshot::channel();
    let updating = async { shard.follow_orders(&comm, queue).await.map(|()| finished.send(())) };
    let (_, ()) = tokio::try_join!(updating, router.serve(&endpoint).until(stop))?;
    Ok(comm.close().await?)
}

impl Shard {
    async fn pull(&self, version: Option<Version>) -> Result<Option<Arc<Snapshot<Buffer>>>, BoxError> {
        // Another shard may have applied a step a moment before this one.
        let mut snapshots = self.snapshots.subscribe();
        let kept = snapshots.wait_for(|kept| kept.back().map(|latest| latest.version) >= version).await?;
        Ok(kept.iter().rfind(|snapshot| version.is_none_or(|wanted| snapshot.version == wanted)).cloned())
    }

    async fn stage(&self, step: Step, part: Buffer, replies: Replies<()>) -> Result<(), BoxError> {
        struct Unstage<'a>(&'a Shard, Step);

        impl Drop for Unstage<'_> {
            fn drop(&mut self) {
                self.0.take_staged(self.1);
            }
        }

        if part.len() != self.len || !part.iter().all(|slope| slope.is_finite()) {
            return Err(format!("this shard's part of a gradient is {} finite numbers", self.len).into());
        }
        match self.staged.lock().unwrap().entry(step) {
            Entry::Vacant(place) => place.insert(part),
            Entry::Occupied(_) => return Err(format!("{step:?} is staged already").into()),
        };
        // The call ends when the worker drops it or dies, so nothing is left behind either way.
        let _unstage = Unstage(self, step);
        replies.send(&()).await?;
        std::future::pending().await
    }

    fn take_staged(&self, step: Step) -> Option<Buffer> {
        self.staged.lock().unwrap().remove(&step)
    }

    /// Queues an order, and waits until it has been followed. Gives the version that it made, if any.
    async fn order(&self, order: Order) -> Result<Option<Version>, BoxError> {
        let (answer, version) = oneshot::channel();
        self.orders.as_ref().ok_or("ask shard 0")?.send((order, answer)).await?;
        Ok(version.await?)
    }

    /// Applies the steps that shard 0 names, in its order, until it is told to stop.
    async fn follow_orders(
        &self,
        comm: &Communicator,
        mut queue: mpsc::Receiver<(Order, Answer)>,
    ) -> fanfold::Result<()> {
        let mut optimiser = Adam::new(self.len);
        loop {
            // The other shards' queues are closed, so they go straight on to the broadcast.
            let (order, answer) = timeout(ROLL_CALL, queue.recv()).await.ok().flatten().unzip();
            let order = comm.broadcast_value(Some(&order), 0).await?;
            let version = match order {
                Some(Order::Commit(step)) => self.commit(comm, step, &mut optimiser).await?,
                Some(Order::Stop) | None => None,
            };
            // Whoever asked may have died since.
            _ = answer.map(|answer| answer.send(version));
            if let Some(Order::Stop) = order {
                return Ok(());
            }
        }
    }

    /// Applies a step if every shard has its part.
    async fn commit(
        &self,
        comm: &Communicator,
        step: Step,
        optimiser: &mut Adam,
    ) -> fanfold::Result<Option<Version>> {
        let part = self.take_staged(step);
        let mut all_have_theirs = [u8::from(part.is_some())];
        comm.all_reduce(&mut all_have_theirs).op(ReduceOp::Min).await?;
        part.filter(|_| all_have_theirs == [1]).map(|part| self.apply(&part, optimiser)).transpose()
    }

    fn apply(&self, gradient: &[f32], optimiser: &mut Adam) -> fanfold::Result<Version> {
        let latest = self.snapshots.borrow().back().expect("there is always one").clone();
        let (version, mut weights) = (latest.version + 1, Buffer::from_slice(&latest.weights)?);
        optimiser.descend(&mut weights, gradient);
        self.snapshots.send_modify(|kept| {
            kept.push_back(Arc::new(Snapshot { version, weights }));
            kept.drain(..kept.len().saturating_sub(VERSIONS_KEPT));
        });
        Ok(version)
    }
}
