use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use fanfold_tests::ranks::Rendezvous;

use super::*;

#[test]
fn a_job_on_one_host_never_opens_a_network_socket() {
    all_succeed(Folder::new().start(3, |_, rank| rank.arg("inet")));
    let folder = Folder::new();
    let mut ranks = folder.start(2, |_, rank| rank.arg("inet").env("FANFOLD_TRANSPORTS", "tcp"));
    assert_eq!(ranks.remove(0).finish().0.code(), None, "the filter should kill a rank that needs TCP");
}

#[test]
fn over_tcp_it_has_one_port_on_loopback() {
    for output in all_succeed(Folder::new().start(3, |_, rank| rank.env("FANFOLD_TRANSPORTS", "tcp"))) {
        assert!(output.contains("[127.0.0.1:") && output.matches(':').count() == 1, "{output}");
    }
}

#[test]
fn a_fixed_port_that_is_taken_is_named_on_every_rank() {
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for unlucky in [0, 2] {
        let folder = Folder::new();
        let ranks = folder.start(3, |rank, command| {
            command
                .env("FANFOLD_TRANSPORTS", "tcp")
                .envs((rank == unlucky).then_some(("FANFOLD_LISTEN_PORT", &port)))
        });
        for rank in ranks {
            rank.fails_saying(&format!("could not listen on rank {unlucky} at FANFOLD_LISTEN_PORT"));
        }
    }
}

#[tokio::test]
async fn one_port_serves_the_rendezvous_the_links_the_splits_and_the_next_join() {
    let reserved = [Rendezvous::reserve(), Rendezvous::reserve()];
    let run = async |rank: usize| {
        let port = reserved[rank].address().rsplit_once(':').unwrap().1.parse().unwrap();
        for _ in 0..10 {
            let comm = reserved[0].rank(rank, 2).transports("tcp").port(port).connect().await.unwrap();
            let child = comm.split(0, 0).await.unwrap();
            comm.close().await.unwrap();
            child.barrier().await.unwrap();
            // Rank 1 goes on to call a port that still belongs to this join.
            tokio::time::sleep(Duration::from_millis(if rank == 0 { 5 } else { 0 })).await;
            child.close().await.unwrap();
        }
    };
    tokio::join!(run(0), run(1));
}
