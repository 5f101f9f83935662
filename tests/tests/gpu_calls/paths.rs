//! Which path each pair takes, and what is logged about it.

use std::sync::{Mutex, OnceLock};

use fanfold::Communicator;
use fanfold_tests::driver::StandIn;
use fanfold_tests::held::Memory::{self, Buffer, Slice};
use fanfold_tests::held::{Held, junk};
use fanfold_tests::model::{Case, FORMS, Form};
use fanfold_tests::ranks::{together, world};
use fanfold_tests::values::{assert_same, numbers};
use tracing::Dispatch;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;

pub fn on(gpu: StandIn) -> Memory {
    Memory::Device { gpu: gpu.0, margin: 0 }
}

/// The fallbacks that every form and a message from rank 0 to the last log, as "LEVEL fields", sorted.
fn fallbacks(comms: &[Communicator], memory: &[Memory]) -> Vec<String> {
    const COUNT: usize = 1_500_000;
    // While only one subscriber exists, `tracing` turns an event off for all threads if the first to
    // reach it is another test's, which has no subscriber.
    static SECOND: OnceLock<Dispatch> = OnceLock::new();
    SECOND.get_or_init(|| Dispatch::new(tracing_subscriber::registry().with(LevelFilter::OFF)));
    let (log, last) = (tempfile::NamedTempFile::new().unwrap(), comms.len() - 1);
    let subscriber = tracing_subscriber::fmt().with_writer(Mutex::new(log.reopen().unwrap()));
    let _guard = tracing::subscriber::set_default(subscriber.with_ansi(false).without_time().finish());
    together(comms, async |comm| {
        let own = memory[comm.rank()];
        for &form in FORMS {
            Case::new(form, comms.len(), 100, own).check_rank(comm).await;
        }
        if comm.rank() == 0 {
            comm.send(&Held::new(own, &numbers(0, COUNT)).data(), last).await.unwrap();
        } else if comm.rank() == last {
            let mut room = Held::<u32>::new(own, &junk(COUNT));
            comm.recv(&mut room.data(), 0).await.unwrap();
            assert_same(room.values(), &numbers(0, COUNT));
        }
    });
    let text = std::fs::read_to_string(log).unwrap();
    let event = |line: &str| {
        let (before, fields) = line.split_once("device data goes through pinned host memory")?;
        Some(format!("{}{fields}", before.split_whitespace().next()?))
    };
    let mut events: Vec<_> = text.lines().filter_map(event).collect();
    events.sort();
    events
}

#[test]
fn gpus_that_reach_each_other_never_fall_back() {
    let [first, second] = StandIn::pair().map(on);
    assert_eq!(fallbacks(&world(3, "shm"), &[first, first, second]), [""; 0]);
    assert_eq!(fallbacks(&world(10, "shm"), &[[first; 5], [second; 5]].concat()), [""; 0]);
}

#[test]
fn only_the_pairs_that_must_fall_back_do_and_say_why_once() {
    let ([first, second], [far, _]) = (StandIn::pair().map(on), StandIn::pair());
    for host in [Slice(0), Buffer] {
        let expected =
            [0, 1].map(|rank| format!("INFO rank={rank} peer=2 reason=a buffer of the peer is on the host"));
        assert_eq!(fallbacks(&world(3, "shm"), &[first, second, host]), expected);
    }

    let pairs = [(0, 2), (1, 2), (2, 0), (2, 1)];
    let expected = pairs
        .map(|(rank, peer)| format!("INFO rank={rank} peer={peer} reason=the two ranks share no memory"));
    assert_eq!(fallbacks(&world(3, "mixed"), &[first, second, first]), expected);

    let events = fallbacks(&world(3, "shm"), &[first, second, on(far)]);
    assert_eq!(events.len(), pairs.len(), "{events:?}");
    for (event, (rank, peer)) in events.iter().zip(pairs) {
        assert!(event.starts_with(&format!("WARN rank={rank} peer={peer} ")), "{event}");
        assert!(event.contains("could not reach the memory of GPU"), "{event}");
    }
}

/// In a world of 10 the two that cannot reach each other are not neighbours of every rank.
#[test]
fn all_ranks_take_larger_chunks_when_some_gpus_cannot_reach_each_other() {
    const COUNT: usize = 1_200_007;
    let ([near, _], [far, _]) = (StandIn::pair(), StandIn::pair());
    for size in [2, 10] {
        let (comms, before) = (world(size, "shm"), far.launches() + far.copies());
        let memory = [vec![[on(near); 2]; size - 1], vec![[on(far); 2]]].concat();
        Case { memory, ..Case::new(Form::AllReduce, size, COUNT, Buffer) }.check(&comms);
        let submissions = far.launches() + far.copies() - before;
        assert!(size > 2 || submissions < 20, "{submissions}");
    }
}
