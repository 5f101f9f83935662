use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use super::*;
use crate::join::Member;
use crate::join::frame::{read_frame, write_frame};
use crate::join::handshake::{NEWCOMER, VERSION};
use crate::join::socket::{Listeners, listen_tcp, refuse_self_connection};

#[tokio::test]
async fn ranks_start_in_any_order_and_agree_on_the_roster() {
    let port = Port::new();
    let late = async |rank, millis| {
        sleep(Duration::from_millis(millis)).await;
        join(port.rank(rank, 3)).await.unwrap()
    };
    let ranks = join_all([late(0, 30), late(1, 60), late(2, 0)]).await;
    for (rank, membership) in ranks.iter().enumerate() {
        assert_eq!(
            (membership.rank, membership.station.local_rank, membership.roster.world()),
            (rank, rank, 3)
        );
        assert_eq!(format!("{:?}", membership.roster), format!("{:?}", ranks[0].roster));
        assert!(membership.roster.member(rank).contact.is_none(), "shared memory needs no port");
    }
}

#[tokio::test]
async fn a_host_name_serves_as_the_address() {
    let port = Port::new();
    let address = format!("tcp://localhost:{}", port.address.port());
    let ranks =
        join_together((0..2).map(|rank| port.rank(rank, 2).rendezvous(&address).transports("tcp"))).await;
    assert_eq!(ranks[0].roster.member(1).contact.as_ref().unwrap().addresses, []);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn joins_in_a_row_at_one_address_stay_apart() {
    let port = Port::new();
    let run = async |rank| {
        let mut jobs = Vec::new();
        for _ in 0..40 {
            jobs.push(join(port.rank(rank, 4)).await.unwrap().roster.member(0).id);
        }
        jobs
    };
    let jobs = join_all((0..4).map(run)).await;
    assert!(jobs.iter().all(|seen| *seen == jobs[0]));
    assert!(jobs[0].windows(2).all(|pair| pair[0] != pair[1]));
}

#[tokio::test]
async fn a_retry_after_a_failed_join_starts_afresh() {
    let port = Port::new();
    let run = async |rank, mistaken_world| {
        let error = join(port.rank(rank, mistaken_world)).await.err();
        assert_eq!(error, Some(Error::WorldsDisagree { rank: 1, world: 3, expected: 2 }));
        assert_eq!(join(port.rank(rank, 2)).await.unwrap().rank, rank);
    };
    tokio::join!(run(0, 2), run(1, 3));
}

#[tokio::test]
async fn a_duplicate_rank_fails_every_rank_even_a_late_one() {
    discount_stalls();
    let port = Port::new();
    let late = async {
        sleep(Duration::from_millis(50)).await;
        errors([port.rank(2, 3)]).await
    };
    let (early, late) = tokio::join!(errors([0, 1, 1].map(|rank| port.rank(rank, 3))), late);
    assert_eq!([early, late].concat(), vec![Error::DuplicateRank { rank: 1 }; 4]);
}

#[tokio::test]
async fn a_second_rank_0_is_told_from_a_busy_port() {
    discount_stalls();
    let port = Port::new();
    let errors_seen = errors([0, 0, 1].map(|rank| port.rank(rank, 3))).await;
    assert_eq!(errors_seen, vec![Error::DuplicateRank { rank: 0 }; 3]);

    let other_job = tokio::spawn(join(port.rank(0, 2).secret("another")));
    port.connect().await;
    assert_says(&errors([port.rank(0, 2)]).await[0], "in use by a Fanfold job with another secret");
    join(port.rank(1, 2).secret("another")).await.unwrap();
    other_job.await.unwrap().unwrap();
}

#[tokio::test]
async fn another_program_on_the_port_is_named() {
    let port = Port::new();
    let server = listen_tcp(port.address).unwrap();
    tokio::spawn(async move {
        let mut clients = Vec::new();
        while let Ok((mut client, _)) = server.accept().await {
            client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
            clients.push(client);
        }
    });
    let errors = errors([port.rank(0, 2), port.rank(1, 2)]).await;
    assert_says(&errors[0], "in use by another program");
    assert_says(&errors[1], "not Fanfold");
}

#[tokio::test]
async fn no_common_transport_fails_every_rank() {
    let port = Port::new();
    let lists = ["shm,tcp", "shm", "tcp,rdma"];
    for error in errors((0..3).map(|rank| port.rank(rank, 3).transports(lists[rank]))).await {
        assert!(matches!(error, Error::NoTransport { rank: 1, peer: 2, .. }), "{error}");
    }
}

#[tokio::test]
async fn a_timeout_lists_the_missing_ranks_whoever_runs_out_of_time() {
    discount_stalls();
    for hurried in [0, 2] {
        let port = Port::new();
        let timeout = |rank| if rank == hurried { Duration::from_secs(1) } else { Duration::MAX };
        for error in errors([0, 2, 5].map(|rank| port.rank(rank, 10).timeout(timeout(rank)))).await {
            assert_says(&error, "waiting for rank 1, rank 3, rank 4, rank 6 to rank 9 in a world of 10");
        }
    }
}

#[tokio::test]
async fn an_absent_rank_0_is_named() {
    let port = Port::new();
    let errors = errors([port.rank(1, 2).timeout(Duration::from_millis(100))]).await;
    assert_says(&errors[0], &format!("waiting for rank 0 at tcp://{}", port.address));
}

#[tokio::test]
async fn a_guest_that_leaves_is_named() {
    discount_stalls();
    let port = Port::new();
    let leave = tokio::time::timeout(Duration::from_secs(1), port.rank(2, 4).join_in(Environment::of(&[])));
    for error in tokio::join!(errors([port.rank(0, 4), port.rank(1, 4)]), leave).0 {
        assert!(matches!(error, Error::PeerGone { rank: 2, .. }), "{error}");
    }
}

#[tokio::test]
async fn a_call_given_up_for_another_address_does_no_harm() {
    let port = Port::new();
    let guest = async {
        port.call_as(1).await;
        join(port.rank(1, 2)).await
    };
    let (host, guest) = tokio::try_join!(join(port.rank(0, 2)), guest).unwrap();
    assert_eq!(host.roster.member(1).id, guest.station.id);
}

#[tokio::test]
async fn a_host_that_leaves_is_named() {
    let port = Port::new();
    let listener = listen_tcp(port.address).unwrap();
    let leave = async { drop(take_call(&listener).await) };
    let (errors, _) = tokio::join!(errors([port.rank(1, 3)]), leave);
    assert!(matches!(errors[0], Error::PeerGone { rank: 0, .. }), "{errors:?}");
}

#[tokio::test]
async fn another_version_fails_every_rank() {
    discount_stalls();
    let port = Port::new();
    let newer = Identity { version: VERSION + 1, ..identity(2).await };
    let call = async { newer.call(&mut port.connect().await, 0).await.unwrap_err() };
    let (errors, refusal) = tokio::join!(errors([port.rank(0, 3), port.rank(1, 3)]), call);
    assert_eq!(refusal.to_string(), format!("rank 0 speaks protocol version {VERSION}"));
    let expected = Error::ProtocolVersion { peer: "rank 2".into(), theirs: VERSION + 1, ours: VERSION };
    assert_eq!(errors, vec![expected; 2]);
}

#[tokio::test]
async fn a_newcomer_of_another_version_does_not_fail_a_join() {
    let port = Port::new();
    let newer = Identity { version: VERSION + 1, ..identity(NEWCOMER).await };
    let guest = async {
        let called = newer.call(&mut port.connect().await, 0).await;
        assert!(matches!(called, Err(Refusal::Version { rank: 0, .. })));
        join(port.rank(1, 2)).await
    };
    let (host, _) = tokio::try_join!(join(port.rank(0, 2)), guest).unwrap();
    assert_eq!(host.roster.world(), 2);
}

#[tokio::test]
async fn a_newcomer_refuses_a_welcome_to_a_rank_outside_the_world() {
    discount_stalls();
    let port = Port::new();
    let listener = listen_tcp(port.address).unwrap();
    let welcome = async {
        let mut stream = take_call(&listener).await;
        let member: Member = read_frame(&mut stream, 1024).await.unwrap();
        write_frame(&mut stream, &(vec![member], 7usize, 0usize, false, None::<()>)).await.unwrap();
        stream
    };
    let newcomer = port.rank(0, 1).newcomer().timeout(Duration::from_secs(2));
    let (errors, _stream) = tokio::join!(errors([newcomer]), welcome);
    assert_says(&errors[0], "no place for this process");
}

#[tokio::test]
async fn an_oversized_or_malformed_introduction_names_its_sender() {
    for (bytes, words) in [(&[0xff; 4][..], "over the limit of 1024"), (&[1, 0, 0, 0, 9], "malformed")] {
        let port = Port::new();
        let send = async {
            let mut stream = port.call_as(1).await;
            stream.write_all(bytes).await.unwrap();
            stream
        };
        let (errors, _stream) = tokio::join!(errors([port.rank(0, 2)]), send);
        assert_says(&errors[0], "rank 1");
        assert_says(&errors[0], words);
    }
}

#[tokio::test]
async fn a_connection_to_itself_is_refused() {
    let Port { address, _reservation: socket } = Port::new();
    let error = refuse_self_connection(socket.connect(address).await.unwrap()).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionRefused);
}

#[tokio::test]
async fn a_closed_port_is_free_even_if_a_child_inherited_its_descriptor() {
    let port = Port::new();
    let listener = listen_tcp(port.address).unwrap();
    let _inherited = rustix::io::dup(&listener).unwrap();
    drop(Listeners { shm: None, tcp: Some(listener) });
    listen_tcp(port.address).unwrap();
}
