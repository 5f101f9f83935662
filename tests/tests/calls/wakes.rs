//! A call that sleeps is woken, whatever the other calls on its link do.

use std::time::Duration;

use fanfold::Communicator;
use fanfold_actors::pipeline::{Clock, Node, Setup};
use fanfold_tests::polling::Polled;
use fanfold_tests::ranks::{TIMEOUT, run};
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

#[test]
fn a_send_that_gets_its_grant_while_the_link_is_full_is_woken_by_room() {
    run(async {
        let (first, second) = UnixStream::pair().unwrap();
        let (sender, receiver) =
            futures::join!(rank_on_this_runtime(0, first), rank_on_this_runtime(1, second));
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
