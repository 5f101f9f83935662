//! Many joins, kills and replacements in a row.

use std::collections::HashMap;
use std::thread;

use fanfold_tests::processes::wait_until;
use fanfold_tests::ranks::Rendezvous;
use fastrand::Rng;
use rustix::process::Signal;

use super::*;

const WORLD: usize = 4;

#[test]
fn a_thousand_joins_leave_no_thread_descriptor_or_mapping_behind() {
    for transport in transports() {
        let (mut job, port) = (Job::new(transport), Rendezvous::reserve());
        job.rendezvous = port.address();
        job.start(2, |_| (program(), "close churn:1000"));
        // On a busy machine, all of them take longer than one wait may.
        (0..10).for_each(|index| drop(job.nth(0, "hundred", index)));
        (0..2).for_each(|rank| println!("{transport}: {}", job.step(rank, "churn").says("mappings").text));
    }
}

/// `SOAK_KILLS` sets the length.
#[test]
fn ranks_killed_at_random_are_replaced_and_never_disagree() {
    let kills = std::env::var("SOAK_KILLS").map_or(20, |kills| kills.parse().unwrap());
    jobs(
        WORLD,
        |_| "soak:4",
        |job| {
            let (mut random, mut living) = (Rng::with_seed(1), Vec::from_iter(0..WORLD));
            let mut worlds = HashMap::new();
            let mut note_worlds = |job: &Job, name| {
                for outcome in job.outcomes(name, "world") {
                    let (count, names) = outcome.text.split_once('=').unwrap();
                    assert_eq!(
                        worlds.entry(count.to_owned()).or_insert(names.to_owned()),
                        names,
                        "in world {count}"
                    );
                }
            };
            for _ in 0..kills {
                // Kills come during sums, shrinks and grows alike, but one rank must carry the job on.
                let has_joined = |name: &&usize| !job.outcomes(**name, "world").is_empty();
                wait_until("two ranks were in the job", || living.iter().filter(has_joined).count() >= 2);
                thread::sleep(Duration::from_micros(random.u64(..1 << random.clone().u32(8..19))));
                let victim = living.swap_remove(random.usize(..WORLD));
                job.signal(victim, Signal::KILL);
                note_worlds(job, victim);
                living.push(job.add_newcomer(program(), "soak:4"));
            }
            living.iter().for_each(|&name| drop(job.step(name, "world")));
            job.tell(0);
            job.all_say(living.clone(), "soak", "ok");
            living.into_iter().for_each(|name| note_worlds(job, name));
            println!("  {kills} kills, {} worlds", worlds.len());
        },
    );
}
