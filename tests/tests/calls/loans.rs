//! When a failed call's buffer stays lent. One that is lent moves when it is next written to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use fanfold::{Error, HostBuffer};
use fanfold_tests::polling::{Polled, until};
use fanfold_tests::ranks::world;
use futures::FutureExt;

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

#[test]
fn a_call_that_panics_leaves_its_buffer_to_the_peers() {
    struct PanicsOnDrop(AtomicBool);

    impl Wake for PanicsOnDrop {
        fn wake(self: Arc<Self>) {}
    }

    impl Drop for PanicsOnDrop {
        fn drop(&mut self) {
            assert!(!self.0.load(Relaxed), "the waker panics");
        }
    }

    let (comms, mut x) = (world(2, "shm"), HostBuffer::<u32>::zeroed(COUNT).unwrap());
    let (address, waker) = (x.as_mut_ptr(), Arc::new(PanicsOnDrop(false.into())));
    let mut call = comms[0].all_reduce(&mut x);
    // A call that sleeps keeps a waker, and drops it in the middle of its next poll.
    until(|| {
        assert_eq!(call.poll_unpin(&mut Context::from_waker(&Waker::from(waker.clone()))), Poll::Pending);
        Arc::strong_count(&waker) > 1
    });
    waker.0.store(true, Relaxed);
    drop(waker);
    assert!(matches!(call.wait(), Err(Error::ActorFailed { .. })));
    assert_ne!(x.as_mut_ptr(), address);
}
