use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::*;
use crate::join::Connection;

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

fn local(transports: &str, world: usize) -> Vec<Membership> {
    let builder = Builder::default().transports(transports).timeout(PATIENCE);
    builder.join_local_in(world, &Environment::of(&[])).unwrap()
}

/// Asks for the peers that `wants` picks, and checks that every peer turns up once, at the other end
/// of a connection of the right kind with nothing stray in it.
pub(super) async fn connect_all(mut own: Membership, wants: impl Fn(usize, usize) -> bool) -> Membership {
    let peers: Vec<_> = (0..own.roster.world()).filter(|&peer| peer != own.rank).collect();
    for &peer in peers.iter().chain(&peers).filter(|&&peer| wants(own.rank, peer)) {
        own.switchboard.want(peer);
    }
    let mut links = Vec::new();
    for _ in &peers {
        let (peer, connection) = timeout(PATIENCE, own.switchboard.next()).await.unwrap();
        let mut connection = connection.unwrap();
        match (own.roster.shares_memory(own.rank, peer), &connection) {
            (true, Connection::Shm(_)) => {}
            (false, Connection::Tcp(stream)) => assert!(stream.nodelay().unwrap()),
            (false, Connection::Tls(stream)) => assert!(stream.get_ref().0.nodelay().unwrap()),
            other => panic!("{other:?}"),
        }
        connection.stream().write_u64(own.rank as u64).await.unwrap();
        links.push((peer, connection));
    }
    links.sort_by_key(|link| link.0);
    for ((peer, connection), expected) in links.iter_mut().zip(peers) {
        assert_eq!((*peer, connection.stream().read_u64().await.unwrap()), (expected, expected as u64));
        own.switchboard.want(*peer);
    }
    own
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn each_pair_gets_one_connection_whoever_asks() {
    let askers: [fn(usize, usize) -> bool; 3] = [|own, peer| own < peer, |own, peer| own > peer, |_, _| true];
    for transports in TRANSPORTS {
        for wants in askers.repeat(4) {
            let tasks = local(transports, 6).into_iter().map(|own| tokio::spawn(connect_all(own, wants)));
            let mut ranks: Vec<_> = join_all(tasks).await.into_iter().map(Result::unwrap).collect();
            let extra =
                ranks.iter_mut().map(|own| timeout(Duration::from_millis(10), own.switchboard.next()));
            assert!(join_all(extra).await.iter().all(Result::is_err));
        }
    }
}

#[tokio::test]
async fn transports_are_chosen_pair_by_pair() {
    let port = Port::new();
    let lists = ["shm,tcp", "tcp", "shm,tcp,rdma"];
    let ranks = join_together((0..3).map(|rank| port.rank(rank, 3).transports(lists[rank]))).await;
    assert_eq!(ranks[1].roster.memory_domains(), [0, 1, 0]);
    join_all(ranks.into_iter().map(|own| connect_all(own, |_, _| true))).await;
}

#[tokio::test]
async fn a_peer_that_has_left_or_is_leaving_is_gone() {
    for transports in TRANSPORTS {
        for (asker, leaver) in [(0, 1), (1, 0)] {
            for turns_before_asking in 0..3 {
                let mut ranks = local(transports, 2);
                drop(ranks.remove(leaver));
                for _ in 0..turns_before_asking {
                    tokio::task::yield_now().await;
                }
                assert_eq!(ranks[0].rank, asker);
                ranks[0].switchboard.want(leaver);
                let (peer, outcome) = timeout(PATIENCE / 2, ranks[0].switchboard.next()).await.unwrap();
                assert_eq!(peer, leaver);
                assert!(
                    matches!(outcome, Err(Error::PeerGone { rank, .. }) if rank == leaver),
                    "{outcome:?}"
                );
            }
        }
    }
}

#[tokio::test]
async fn what_a_peer_sent_just_before_leaving_arrives() {
    for transports in TRANSPORTS {
        for sender in [0, 1] {
            let mut ranks = local(transports, 2);
            let (mut leaver, mut own) = (ranks.remove(sender), ranks.remove(0));
            own.switchboard.want(sender);
            leaver.switchboard.want(own.rank);
            leaver.switchboard.next().await.1.unwrap().stream().write_u8(7).await.unwrap();
            drop(leaver);
            assert_eq!(own.switchboard.next().await.1.unwrap().stream().read_u8().await.unwrap(), 7);
        }
    }
}

#[tokio::test]
async fn dropping_the_switchboards_ends_every_task() {
    let mut ranks = local("tcp", 3);
    let _silent =
        TcpStream::connect(ranks[0].roster.member(0).contact.as_ref().unwrap().loopback()).await.unwrap();
    ranks[1].switchboard.want(0);
    ranks[1].switchboard.next().await.1.unwrap();
    ranks[2].switchboard.want(0);
    let metrics = tokio::runtime::Handle::current().metrics();
    assert!(metrics.num_alive_tasks() > 3);
    drop(ranks);
    let ended = async {
        while metrics.num_alive_tasks() > 0 {
            tokio::task::yield_now().await;
        }
    };
    timeout(PATIENCE, ended).await.unwrap();
}

#[tokio::test]
async fn alone_with_no_settings_is_a_world_of_one_with_no_socket() {
    // With no HOME, looking for a key file would be an error.
    let own = join(Builder::default()).await.unwrap();
    assert_eq!((own.rank, own.roster.world(), own.timeout), (0, 1, Duration::from_secs(600)));
    assert!(own.roster.member(0).memory_domain().is_none() && own.roster.member(0).contact.is_none());
    assert!(!own.roster.is_crowded(0));
}

#[tokio::test]
async fn a_local_world_needs_ranks_and_a_transport() {
    let error = |builder: Builder, world| builder.join_local_in(world, &Environment::of(&[])).err().unwrap();
    assert_says(&error(Builder::default(), 0), "from 1 to 65536 ranks, not 0");
    if crate::rdma_devices().is_err() {
        assert_says(&error(Builder::default().transports("rdma"), 2), "rank 0 has no RDMA device: ");
    }
}
