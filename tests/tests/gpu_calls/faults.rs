//! Errors of the driver, and kernels that run late.

use fanfold::{Communicator, Error, Result};
use fanfold_tests::assert_fails;
use fanfold_tests::driver::StandIn;
use fanfold_tests::held::Memory::Slice;
use fanfold_tests::held::{Held, junk};
use fanfold_tests::model::{Case, Form};
use fanfold_tests::polling::{Polled, until};
use fanfold_tests::ranks::{assert_works, lanes, run, together, transports, world};
use fanfold_tests::values::{assert_same, numbers};

use crate::paths::on;

const COUNT: usize = 1000;

/// An all-reduce in lane 1, with `fault` injected once the buffers have been made.
fn sum_after(comms: &[Communicator], gpus: [StandIn; 2], fault: impl FnOnce()) -> [Result<()>; 2] {
    let ([mut x, mut y], lanes) = (gpus.map(|gpu| Held::new(on(gpu), &numbers(0, COUNT))), lanes(comms, 1));
    let (mut x, mut y) = (x.data(), y.data());
    fault();
    run(futures::future::join(lanes[0].all_reduce(&mut x), lanes[1].all_reduce(&mut y))).into()
}

#[test]
fn a_refused_launch_fails_its_call_alone() {
    for transport in transports() {
        let (comms, gpus) = (world(2, transport), StandIn::pair());
        let [own, peers] = sum_after(&comms, gpus, || gpus[0].refuse_next());
        assert_fails(own, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES");
        assert!(matches!(peers, Ok(()) | Err(Error::Failed { rank: 0, .. })), "{peers:?}");
        Case::new(Form::AllReduce, 2, COUNT, on(gpus[0])).check(&comms);
    }
}

#[test]
fn a_sticky_error_fails_only_the_calls_on_its_gpu() {
    for transport in transports() {
        let (comms, [bad, good]) = (world(2, transport), StandIn::pair());
        let mut stranded = Held::new(on(bad), &numbers(0, COUNT));
        let [own, peers] = sum_after(&comms, [bad, good], || bad.fault_next());
        assert_fails(own, "CUDA_ERROR_ILLEGAL_ADDRESS");
        match transport {
            "shm" => drop(assert_fails(peers, "rank 0")),
            // Its own data may have left before the fault.
            _ => assert!(matches!(peers, Ok(()) | Err(Error::Failed { rank: 0, .. })), "{peers:?}"),
        }

        // A send from it delivers nothing, and a receive into it leaves the message.
        assert_fails(run(comms[0].send(&stranded.data(), 1)), "CUDA_ERROR_ILLEGAL_ADDRESS");
        run(comms[0].send(&[7u32], 1)).unwrap();
        assert_eq!(run(comms[1].recv_vec::<u32>(0)).unwrap().data, [7]);
        run(comms[1].send(&numbers(1, COUNT), 0)).unwrap();
        assert_fails(run(comms[0].recv(&mut stranded.data(), 1)), "CUDA_ERROR_ILLEGAL_ADDRESS");
        assert_same(&run(comms[0].recv_vec(1)).unwrap().data, &numbers(1, COUNT));

        let memory = vec![[Slice(0); 2], [on(good); 2]];
        Case { memory, ..Case::new(Form::AllReduce, 2, COUNT, Slice(0)) }.check(&comms);
    }
}

#[test]
fn a_message_that_is_lost_with_its_gpu_holds_up_no_other() {
    const BULK: usize = 8 << 20;
    let (comms, [gpu, _]) = (world(2, "tcp"), StandIn::pair());
    let (sent, mut room) = (numbers(0, BULK), Held::<u32>::new(on(gpu), &junk(BULK)));
    let (mut room, mut send) = (room.data(), Polled::new(comms[0].send(&sent, 1)));
    let mut recv = Polled::new(comms[1].recv(&mut room, 0));
    let before = gpu.copies();
    // More chunks than can be in flight, so the first has landed.
    until(|| {
        assert!(!send.poll() && !recv.poll());
        gpu.copies() > before + 10
    });
    gpu.fault_next();
    until(|| send.poll() & recv.poll());
    assert_fails(recv.output.unwrap(), "CUDA_ERROR_ILLEGAL_ADDRESS");
    run(comms[0].send(&[7u32], 1)).unwrap();
    assert_eq!(run(comms[1].recv_vec::<u32>(0)).unwrap().data, [7]);
}

#[test]
fn a_late_kernel_of_a_dropped_call_writes_to_no_buffer() {
    let (comms, [own, late]) = (world(2, "shm"), StandIn::pair());
    let ([mut x, mut y], lanes) =
        ([own, late].map(|gpu| Held::new(on(gpu), &numbers(0, COUNT))), lanes(&comms, 1));
    let (mut theirs, before) = (y.data(), late.launches());
    late.pause();
    let mut other = Polled::new(lanes[1].all_reduce(&mut theirs));
    {
        let mut data = x.data();
        let mut call = Polled::new(lanes[0].all_reduce(&mut data));
        until(|| {
            assert!(!call.poll() && !other.poll());
            late.launches() > before
        });
    }
    x.scribble();
    until(|| other.poll());
    assert_eq!(other.output, Some(Err(Error::Cancelled { rank: 0 })));
    late.resume();
    // This kernel follows the late one on its stream.
    Case::new(Form::AllReduce, 2, COUNT, on(late)).check(&comms);
    x.assert_is_junk();
    assert_works(&comms);
}

#[test]
fn ranks_that_share_a_gpu_make_one_launch() {
    let (comms, [gpu, _]) = (world(8, "shm"), StandIn::pair());
    let before = gpu.launches();
    together(&comms, async |comm| Case::new(Form::AllReduceInto, 8, 4096, on(gpu)).check_rank(comm).await);
    assert_eq!(gpu.launches() - before, 1);
}
