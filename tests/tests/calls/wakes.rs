//! A call that sleeps is woken, whatever the other calls on its link do.

use std::pin::pin;
use std::time::Duration;

use fanfold::Communicator;
use fanfold_actors::pipeline::{Clock, Node, Setup};
use fanfold_tests::polling::Polled;
use fanfold_tests::ranks::{TIMEOUT, run, worlds};
use fanfold_transports::ShmLink;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, poll, try_join};
use tokio::net::UnixStream;

/// A rank of two whose actor runs only while the test yields, and whose calls sleep once they are stuck.
async fn rank_on_this_runtime(rank: usize, socket: UnixStream) -> Communicator {
    let setup = Setup {
        rank,
        hosts: vec![0, 0],
        crowded_here: false,
        crowded_anywhere: false,
        clock: Clock::Virtual,
    };
    let (node, wiring, _) = Node::start(setup).unwrap();
    let link = ShmLink::open(socket, rank == 0, wiring.ringer(1 - rank)).await.unwrap();
    wiring.connect(1 - rank, Ok(Box::new(link))).await;
    Communicator::on(node, TIMEOUT)
}

async fn pair_on_this_runtime() -> (Communicator, Communicator) {
    let (first, second) = UnixStream::pair().unwrap();
    futures::join!(rank_on_this_runtime(0, first), rank_on_this_runtime(1, second))
}

#[test]
fn a_send_that_waits_for_budget_is_woken_when_a_crossing_message_refunds_it() {
    run(async {
        let (sender, receiver) = pair_on_this_runtime().await;
        let bulk = vec![7u8; 3 << 20];
        // These leave too little of the budget for a third, and nothing tells the sender that it is back.
        for _ in 0..2 {
            try_join!(sender.send(&bulk, 1), receiver.recv_vec::<u8>(0)).unwrap();
        }
        // It is polled only if it is woken.
        let mut send = FuturesUnordered::from_iter([sender.send(&bulk, 1)]);
        assert!(poll!(send.next()).is_pending());
        receiver.send(&[1u8], 0).await.unwrap();
        send.next().await.unwrap().unwrap();
    });
}

#[test]
fn a_send_that_gets_its_grant_while_the_link_is_full_is_woken_by_room() {
    run(async {
        let (sender, receiver) = pair_on_this_runtime().await;
        let (bulk, other) = (vec![7u8; 3 << 20], sender.lane(1));
        // These leave too little of the budget for a third.
        try_join!(other.send(&bulk, 1), other.send(&bulk, 1)).unwrap();
        tokio::time::sleep(Duration::from_millis(50)).await;

        let (mut send, mut receive) = (sender.send(&bulk, 1), Polled::new(receiver.recv_vec::<u8>(0)));
        assert!(poll!(&mut send).is_pending());
        assert!(!receive.poll());
        let small: Vec<_> = (0..1000).map(|_| other.send(&[1u8], 1)).collect();
        // From here on it is polled only if it is woken.
        let mut send = FuturesUnordered::from_iter([send]);
        assert!(poll!(send.next()).is_pending());

        drop(receive);
        let sent = async { send.next().await.unwrap() };
        let (.., message) = try_join!(sent, try_join_all(small), receiver.recv_vec::<u8>(0)).unwrap();
        assert!(message.data == bulk);
    });
}

#[test]
fn a_call_that_is_no_longer_polled_does_not_keep_its_link_from_a_sleeper() {
    for comms in worlds([3]) {
        let [ours, theirs] = [0, 1].map(|rank| [0, 1, 2].map(|id| comms[rank].lane(id)));
        run(async {
            // Rank 2 never enters, so this is stuck with rank 1's frame in hand.
            let (mut own, mut other) = ([1u8], [1u8]);
            let mut stuck = Polled::new(ours[0].all_reduce(&mut own));
            let mut entered = Polled::new(theirs[0].all_reduce(&mut other));
            let (bulk, mut x) = (vec![0u8; 32 << 20], [0u8]);
            let (mut left, receive) = (Polled::new(ours[1].send(&bulk, 1)), ours[2].recv(&mut x, 1));
            for _ in 0..5 {
                assert!(!entered.poll() && !stuck.poll());
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            assert!(!left.poll());
            let mut receive = FuturesUnordered::from_iter([receive]);
            let mut sent = pin!(async {
                tokio::time::sleep(Duration::from_millis(50)).await;
                theirs[2].send(&[1u8], 0).await.unwrap();
                std::future::pending().await
            });
            loop {
                assert!(!stuck.poll());
                tokio::select! {
                    received = receive.next() => break assert_eq!(received, Some(Ok(1))),
                    () = &mut sent => {}
                    () = tokio::task::yield_now() => {}
                }
            }
        });
    }
}
