//! Random faults strike during collectives, messages and the agreement on survivors.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use fanfold::{Communicator, Error, Fate, Result, Survivors};
use fanfold_transports::sim::Layout;
use fastrand::Rng;
use futures::future::{join, join_all, try_join};
use tokio::sync::watch;

use crate::collectives::Case;
use crate::draw::{self, assert_same, for_seeds};
use crate::world::World;

const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// Longer than the calls can keep a rank, so that only a fault makes one late.
const AGREEMENT_TIMEOUT: Duration = Duration::from_secs(4);
const ROUNDS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Kill,
    Stall(Duration),
    Cut,
    Reset,
    /// The rank drops the futures that it is waiting for: its calls, or its part in the agreement.
    Drop,
}

#[derive(Debug)]
struct Fault {
    kind: Kind,
    rank: usize,
    /// The other end, if it is a link's.
    peer: usize,
    /// It strikes `delay` after this many ranks have entered the agreement.
    entered: usize,
    delay: Duration,
}

impl Fault {
    fn draw(random: &mut Rng, world: usize, round_trip: Duration) -> Self {
        let stall = Kind::Stall(Duration::from_millis(random.u64(..12_000)));
        let kind = [Kind::Kill, Kind::Kill, stall, Kind::Cut, Kind::Reset, Kind::Drop][random.usize(..6)];
        // The lowest ranks lead the agreement.
        let rank = draw::up_to(random, world - 1);
        let (peer, entered) = ((rank + random.usize(1..world)) % world, random.usize(..3));
        let entered = [0, 1, world - random.usize(..2)][entered];
        let delay = match random.u8(..8) {
            0 => AGREEMENT_TIMEOUT + Duration::from_secs(random.u64(..4)),
            1 => draw::delay(random, 100 * round_trip),
            _ => Duration::ZERO,
        };
        Self { kind, rank, peer, entered, delay: delay + round_trip.mul_f64(4.0 * random.f64()) }
    }

    fn touches(&self, rank: usize) -> bool {
        self.rank == rank || self.peer == rank && matches!(self.kind, Kind::Cut | Kind::Reset)
    }
}

/// One run: its faults, and what the ranks' listeners would tell an inquiry.
struct Run<'a> {
    world: &'a World,
    struck: RefCell<Vec<&'a Fault>>,
    fates: RefCell<Vec<Fate>>,
    entered: watch::Sender<usize>,
    drops: Vec<tokio::sync::Notify>,
}

impl<'a> Run<'a> {
    async fn strike(&self, fault: &'a Fault) {
        let (network, &Fault { rank, peer, .. }) = (&self.world.network, fault);
        self.entered.subscribe().wait_for(|&entered| entered >= fault.entered).await.unwrap();
        network.sleep(fault.delay).await;
        if self.has_struck(Kind::Kill, rank) {
            return;
        }
        self.struck.borrow_mut().push(fault);
        match fault.kind {
            Kind::Kill => network.kill(rank),
            Kind::Cut => network.cut(rank, peer),
            Kind::Reset => network.reset(rank, peer),
            Kind::Drop => self.drops[rank].notify_waiters(),
            Kind::Stall(duration) => {
                network.stall(rank);
                network.sleep(duration).await;
                if !self.has_struck(Kind::Kill, rank) {
                    network.resume(rank);
                }
            }
        }
    }

    fn has_struck(&self, kind: Kind, rank: usize) -> bool {
        self.struck.borrow().iter().any(|fault| fault.kind == kind && fault.rank == rank)
    }

    /// Stands in for the call to a rank's listener, which a cut stops too.
    async fn inquire(&self, rank: usize, peer: usize) -> Fate {
        let network = &self.world.network;
        network.sleep(network.handshake(rank, peer)).await;
        let is_cut = |fault: &&Fault| fault.kind == Kind::Cut && fault.touches(rank) && fault.touches(peer);
        let fate = match () {
            () if self.struck.borrow().iter().any(is_cut) => Fate::Unknown,
            () if self.has_struck(Kind::Kill, peer) => Fate::Dead,
            () => self.fates.borrow()[peer].clone(),
        };
        network.sleep(network.handshake(rank, peer)).await;
        fate
    }

    async fn unless_dropped<T>(&self, rank: usize, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.drops[rank].notified() => Err(Error::Cancelled { rank }),
            outcome = work => outcome,
        }
    }

    async fn rank(&self, comm: &Communicator, cases: &[Case<i32>], aborts: bool) -> Result<Survivors> {
        let rank = comm.rank();
        let _ = self.unless_dropped(rank, work(&comm.with_timeout(CALL_TIMEOUT), cases)).await;
        self.entered.send_modify(|entered| *entered += 1);
        let patient = comm.with_timeout(AGREEMENT_TIMEOUT);
        let agreement = patient.agree(vec![rank as u8], |peer| self.inquire(rank, peer));
        let outcome = self.unless_dropped(rank, agreement).await;
        self.fates.borrow_mut()[rank] = outcome.clone().map_or(Fate::Dead, Fate::Decided);
        if aborts {
            comm.abort()
        } else {
            drop(comm.close())
        }
        outcome
    }
}

/// Collectives beside messages round a ring, all checked, until one fails.
async fn work(comm: &Communicator, cases: &[Case<i32>]) -> Result<()> {
    let (rank, world, ring) = (comm.rank(), comm.world_size(), comm.lane(0));
    let letter = |from: usize, round: usize| {
        draw::values::<u32>(&mut Rng::with_seed((from + round) as u64), 9 << (4 * round))
    };
    let collectives = async {
        for case in cases {
            case.run(comm).await?;
        }
        Ok(())
    };
    let messages = async {
        for round in 0..ROUNDS {
            let (sent, from) = (letter(rank, round), (rank + world - 1) % world);
            let ((), heard) = try_join(ring.send(&sent, (rank + 1) % world), ring.recv_vec(from)).await?;
            assert_same(&heard.data, &letter(from, round), (from, rank));
        }
        Ok(())
    };
    try_join(collectives, messages).await.map(drop)
}

/// `outcomes` has `None` for a rank that was killed before it finished.
fn check(outcomes: &[Option<Result<Survivors>>], struck: &[&Fault]) {
    let (world, story) = (outcomes.len(), format!("{struck:?} {outcomes:?}"));
    let is_killed = |rank| struck.iter().any(|fault| fault.kind == Kind::Kill && fault.rank == rank);
    let decided = |rank: usize| outcomes[rank].as_ref()?.as_ref().ok();
    let living: Vec<_> = (0..world).filter(|&rank| decided(rank).is_some() && !is_killed(rank)).collect();
    // What a majority decided may be lost with it, if it dies.
    let witnesses = if 2 * living.len() > world { (0..world).collect() } else { living };
    let decisions: BTreeSet<_> = witnesses.into_iter().filter_map(decided).collect();
    assert!(decisions.len() <= 1, "two sets of survivors: {story}");

    let survivors = decisions.first().map_or(&[][..], |survivors| survivors);
    assert!(survivors.iter().all(|(rank, offer)| *offer == [*rank as u8]), "{story}");
    let untouched: Vec<_> =
        (0..world).filter(|&rank| !struck.iter().any(|fault| fault.touches(rank))).collect();
    let only_deaths = struck.iter().all(|fault| matches!(fault.kind, Kind::Kill | Kind::Drop));
    // Above 8 ranks a reset is reported as two deaths, and the ranks that believe it may be left out.
    let is_misled = world > 8 && struck.iter().any(|fault| fault.kind == Kind::Reset);
    if only_deaths || 2 * untouched.len() > world && !is_misled {
        let goes_on = |&rank: &usize| decided(rank).is_some() && survivors.iter().any(|seat| seat.0 == rank);
        assert!(untouched.iter().all(goes_on), "a healthy rank does not go on: {story}");
    }
}

fn simulate(layout: Layout, cases: &[Case<i32>], faults: &[Fault], aborts: bool) {
    let size = layout.hosts.len();
    World::run(layout, async |world| {
        let run = Run {
            world,
            struck: RefCell::default(),
            fates: RefCell::new(vec![Fate::Unknown; size]),
            entered: watch::Sender::new(0),
            drops: (0..size).map(|_| Default::default()).collect(),
        };
        let strikes =
            join(join_all(faults.iter().map(|fault| run.strike(fault))), std::future::pending::<()>());
        let outcomes = tokio::select! {
            biased;
            _ = strikes => unreachable!("it is pending for ever"),
            outcomes = world.each(async |comm| run.rank(comm, cases, aborts).await) => outcomes,
        };
        check(&outcomes, &run.struck.borrow());
    });
}

#[test]
fn random_faults_never_cause_a_hang_a_wrong_result_or_two_sets_of_survivors() {
    for_seeds(0..1000, |random| {
        let size = if random.u8(..10) == 0 { random.usize(9..=20) } else { random.usize(2..=7) };
        let cases: Vec<_> = (0..ROUNDS).map(|_| Case::draw_any(random, size, 2000)).collect();
        let (layout, aborts) = (draw::layout(random, size), random.bool());
        let path = if random.bool() { layout.inside } else { layout.between };
        let round_trip = 2 * (path.latency + path.jitter + path.per_message);
        let faults: Vec<_> = (0..random.usize(..=4)).map(|_| Fault::draw(random, size, round_trip)).collect();
        simulate(layout, &cases, &faults, aborts);
    });
}

#[test]
fn a_world_of_256_agrees_though_its_first_two_leaders_fail() {
    let fault = |kind, rank| Fault { kind, rank, peer: rank, entered: 1, delay: Duration::ZERO };
    let faults = [fault(Kind::Kill, 0), fault(Kind::Stall(10 * AGREEMENT_TIMEOUT), 1)];
    simulate(Layout::new((0..256).map(|rank| rank / 8).collect()), &[], &faults, false);
}
