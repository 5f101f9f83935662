//! The path that is chosen, and the reasons that it gives.

use std::process::Command;

use fanfold::{Communicator, Encryption, Error, Transport};
use fanfold_tests::ranks::{TIMEOUT, assert_works, run, world};
use fanfold_tests::script::Job;

const RANK: &str = env!("CARGO_BIN_EXE_scripted-rank");

#[test]
fn a_path_says_why_it_is_not_faster() {
    // Ranks 0 and 9 are no neighbours, so asking opens their link.
    let comms = world(10, "mixed");
    let path = |peer| comms[0].path(peer).wait();
    assert_eq!([0, 1].map(|peer| path(peer).unwrap().to_string()), ["shm"; 2]);
    let expected = "tcp; not shm: rank 9 does not allow shm; not rdma: rank 0 does not allow rdma";
    assert_eq!(path(9).unwrap().to_string(), expected);
    assert_eq!(path(10), Err(Error::RankOutsideWorld { rank: 10, world: 10 }));
    comms[1].abort();
    assert_eq!(comms[1].path(8).wait(), Err(Error::Closed));
}

/// Two ranks that bash starts after `setup`.
fn job_after(setup: &str, transports: &str) -> Job {
    let mut job = Job::new(transports);
    job.start(2, |_| {
        let mut command = Command::new("bash");
        command.args(["-c", &format!("{setup} \"$0\" \"$@\""), RANK]);
        (command, "sum:50000 path")
    });
    job
}

#[test]
fn with_no_device_ranks_take_tcp_if_they_may() {
    let setup = "FANFOLD_RDMA_DEVICES=absent exec";
    let job = job_after(setup, "rdma,tcp");
    job.all_say(0..2, "sum", "ok");
    job.step(0, "path").says("tcp; not shm").says("not rdma: rank 0 has no usable RDMA device: ");
    job_after(setup, "rdma").step(0, "join").says("RDMA device: ").says("does not allow tcp");
    job_after("FANFOLD_RDMA_DEVICES=, exec", "tcp").step(0, "join").says("FANFOLD_RDMA_DEVICES");
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn a_low_memlock_limit_is_named() {
    // The first has no room for a ring. The second has, and then too little for the buffer.
    let limited =
        |kib| format!("ulimit -l {kib}; FANFOLD_RDMA_DEVICES=rxe0 exec setpriv --bounding-set -ipc_lock");
    let job = job_after(&limited(64), "rdma,tcp");
    job.all_say(0..2, "sum", "ok");
    job.step(0, "path").says("tcp;").says("the memlock limit of 64 KiB: raise `ulimit -l`");
    let job = job_after(&limited(4700), "rdma");
    job.all_say(0..2, "sum", "ok");
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn devices_are_found_and_used_with_no_setting() {
    let devices = fanfold::rdma_devices().unwrap();
    assert_eq!(
        devices.iter().map(|device| &*device.name).collect::<Vec<_>>(),
        ["rxe0", "rxe1", "rxe2", "rxe3"]
    );
    assert!(devices[2].state.as_ref().unwrap().starts_with("RoCE v2, 198.51.100.1, MTU 4096"), "{devices:?}");
    for (encryption, is_encrypted) in [(Encryption::Auto, false), (Encryption::Always, true)] {
        let builder = Communicator::builder().transports("rdma,tcp").encryption(encryption).timeout(TIMEOUT);
        let comms = builder.local(2).wait().unwrap();
        assert_works(&comms);
        let path = comms[0].path(1).wait().unwrap();
        assert_eq!((path.transport, path.is_encrypted, path.rails.len()), (Transport::Rdma, is_encrypted, 4));
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn peers_that_share_no_world_use_rdma_too() {
    let builder = Communicator::builder().transports("rdma,tcp").secret("a service's").timeout(TIMEOUT);
    run(async {
        let endpoint = builder.clone().bind("127.0.0.1:0").await.unwrap();
        let (client, server) = tokio::try_join!(builder.dial(endpoint.address()), endpoint.accept()).unwrap();
        let written = || fanfold_transports::rdma::traffic().iter().map(|(_, card)| card.bytes).sum::<u64>();
        let (data, before) = (Vec::from_iter(0..250_000u32), written());
        let ((), received) = tokio::try_join!(client.send(&data), server.recv_vec::<u32>()).unwrap();
        assert!(received == data && written() - before >= 1_000_000);
        let path = server.path().await.unwrap().to_string();
        assert!(
            path.starts_with("rdma") && path.ends_with("not shm: this process does not allow shm"),
            "{path}"
        );
    });
}
