//! When a failed call's buffer stays lent. One that is lent moves when it is next written to.

use fanfold::{Error, HostBuffer};
use fanfold_tests::polling::Polled;
use fanfold_tests::ranks::world;

/// Enough for both ends of a message to lend their buffers.
const COUNT: usize = 100_000;

#[test]
fn messages_on_an_aborted_communicator_keep_no_buffer() {
    let comms = world(2, "shm");
    let [sent, mut x] = [(); 2].map(|()| HostBuffer::<u32>::zeroed(COUNT).unwrap());
    let mut send = Polled::new(comms[1].send(&sent, 0));
    send.poll();
    assert!(matches!(comms[0].recv(&mut [0u32], 1).wait(), Err(Error::MessageTooLong { .. })));
    comms[0].abort();

    let address = x.as_mut_ptr();
    assert_eq!(comms[0].send(&x, 1).wait(), Err(Error::Closed));
    assert_eq!(x.as_mut_ptr(), address, "the send kept it");
    assert_eq!(comms[0].recv(&mut x, 1).wait(), Err(Error::Closed));
    assert_eq!(x.as_mut_ptr(), address, "the receive kept it");
}
