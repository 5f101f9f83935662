//! How time and memory grow when a job has ten times the size, the ranks, the lanes or the messages.

use std::time::Instant;

use fanfold::Communicator;
use futures::StreamExt;
use futures::stream::FuturesUnordered;

use crate::ranks::{checked_sum, shuffled_lanes, status_kib};

/// What grows, and the usual amount of it.
const JOBS: [(&str, usize); 4] = [("MiB", 64), ("ranks", 64), ("lanes", 10_000), ("messages", 10_000)];

pub fn measure(transport: &str) {
    for (what, usual) in JOBS {
        let [small, large] = [usual, 10 * usual].map(|count| {
            let (world, start) = (if what == "ranks" { count } else { 2 }, Instant::now());
            let printed = crate::on_this_host(&format!("{count} {what}"), world, transport);
            let mut figures = printed.split_whitespace().map(|figure| figure.parse::<f64>().unwrap());
            let (seconds, mib) = (figures.next().unwrap(), figures.next().unwrap());
            // Ranks are timed from the start of the first to the end of the last.
            (if what == "ranks" { start.elapsed().as_secs_f64() } else { seconds }, mib)
        });
        println!(
            "{transport}: {usual} {what} take {:.3} s and {:.1} MiB a rank; ten times as many {:.1}x and {:.1}x",
            small.0,
            small.1,
            large.0 / small.0,
            large.1 / small.1
        );
    }
}

/// Prints the job's seconds, and the rank's peak memory in MiB.
pub async fn run(comm: &Communicator, what: &str, count: usize) {
    let mut values = vec![1.0; if what == "MiB" { count << 18 } else { 1000 }];
    comm.barrier().await.unwrap();
    let start = Instant::now();
    match what {
        "lanes" => shuffled_lanes(comm, count as u64).await,
        "messages" => waiting_receives(comm, count).await,
        _ => checked_sum(comm, &mut values).await,
    }
    println!("{} {}", start.elapsed().as_secs_f64(), status_kib("VmHWM") as f64 / 1024.0);
}

/// Rank 0 has a receive waiting in one lane for every message.
async fn waiting_receives(comm: &Communicator, count: usize) {
    if comm.rank() == 1 {
        for number in 0..count as u64 {
            comm.send(&[number], 0).await.unwrap();
        }
        return;
    }
    let receive = async |_| comm.recv_vec::<u64>(1).await.unwrap().data[0];
    let receives: FuturesUnordered<_> = (0..count).map(receive).collect();
    let sum = receives.fold(0, async |sum, number| sum + number).await;
    assert_eq!(sum as usize, count * (count - 1) / 2);
}
