//! The GPU code on the stand-in driver: the checks for any driver, and those that need its controls.

mod gpu_checks;
mod gpu_controls;

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use fanfold::{DeviceBuffer, Gpu};
use fanfold_actors::gpu::{Completion, DeviceRegion, DeviceStorage, GpuActor, Operand, Reduce};
use fanfold_core::{DataType, ReduceOp, Result, Width};
use fanfold_tests::assert_fails;
use fanfold_tests::driver::{self, StandIn};
use fanfold_tests::heap::Counting;
use fanfold_tests::polling::until;
use futures::FutureExt;
use futures::executor::block_on;
use gpu_checks::{download, reduce, upload};

gpu_checks!(
    #[cfg(test)]
    driver::load()
);

/// Two ranks that each hold a 1.
fn ones(gpus: [StandIn; 2]) -> [DeviceRegion; 2] {
    gpus.map(|gpu| upload(&GpuActor::open(gpu.0).unwrap(), &[1u32]))
}

fn sum(rank: usize, regions: &[DeviceRegion]) -> Result<Completion> {
    reduce(DataType::U32, ReduceOp::Sum, rank, 0..1, regions, regions)
}

#[test]
fn a_sleeping_completion_is_woken_without_polling() {
    let [gpu, _] = StandIn::pair();
    let regions = ones([gpu; 2]);
    gpu.pause();
    let mut completion = sum(0, &regions).unwrap();
    assert!(completion.is_done().is_none());
    assert_eq!(gpu.queries(), 1);

    let waiter = std::thread::spawn(|| block_on(completion));
    until(|| gpu.queries() == 2);
    std::thread::sleep(Duration::from_millis(50));
    assert!(gpu.queries() == 2 && !waiter.is_finished());
    gpu.resume();
    until(|| waiter.is_finished());
    waiter.join().unwrap().unwrap();
    assert_eq!(download::<u32>(&regions[1]), [2]);
    assert_eq!(gpu.contexts_on_this_thread(), 0);
}

#[test]
fn more_sleepers_than_the_mailbox_holds_are_all_woken() {
    let [gpu, _] = StandIn::pair();
    let [total, one] = ones([gpu; 2]);
    let (inputs, outputs) = ([total.clone(), one], [total.clone(), total.clone()]);
    gpu.pause();
    let add = |_| reduce(DataType::U32, ReduceOp::Sum, 0, 0..1, &inputs, &outputs).unwrap();
    let all = futures::future::try_join_all((0..600).map(add));
    let waiter = std::thread::spawn(|| block_on(all));
    until(|| gpu.queries() >= 600);
    gpu.resume();
    until(|| waiter.is_finished());
    waiter.join().unwrap().unwrap();
    assert_eq!(download::<u32>(&total), [601]);
}

#[test]
fn memory_outlives_a_dropped_completion_and_its_actor() {
    let gpus = StandIn::pair();
    let [own, peer] = ones(gpus);
    gpus[0].pause();
    drop(sum(0, &[own, peer.clone()]).unwrap());
    assert_eq!(gpus[0].allocations(), 1);

    gpus[0].resume();
    until(|| gpus[0].allocations() == 0);
    assert_eq!(download::<u32>(&peer), [2]);
    drop(peer);
    until(|| gpus[1].allocations() == 0);
}

#[test]
fn a_late_kernel_cannot_write_to_a_buffer_that_was_taken_back() {
    let [own, peer] = StandIn::pair();
    let storage = DeviceStorage::from_bytes(&GpuActor::open(own.0).unwrap(), &1u32.to_ne_bytes());
    let mut storage = storage.unwrap();
    let (old, loan) = storage.region_mut(0..4).map(|region| (region.address(), region.lend(true))).unwrap();
    let theirs = upload(&GpuActor::open(peer.0).unwrap(), &[1u32]);
    peer.pause();
    let late = sum(1, &[DeviceRegion::claim(loan.token()).unwrap(), theirs]).unwrap();

    drop(loan);
    storage.region_mut(0..4).unwrap().write(&9u32.to_ne_bytes()).unwrap();
    assert_ne!(storage.region(0..4).unwrap().address(), old);
    peer.resume();
    block_on(late).unwrap();
    assert_eq!(download::<u32>(&storage.region(0..4).unwrap()), [9]);
}

#[test]
fn refused_peer_access_names_both_gpus() {
    let ([near, _], [far, _]) = (StandIn::pair(), StandIn::pair());
    let words = format!("GPU {}: could not reach the memory of GPU {}", near.0, far.0);
    assert_fails(sum(0, &ones([near, far])), &words);
    block_on(sum(0, &ones([near; 2])).unwrap()).unwrap();
}

#[test]
fn a_refused_launch_fails_that_call_alone() {
    let [gpu, _] = StandIn::pair();
    let regions = ones([gpu; 2]);
    gpu.refuse_next();
    assert_fails(sum(0, &regions), "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES");
    block_on(sum(0, &regions).unwrap()).unwrap();
    assert_eq!(download::<u32>(&regions[0]), [2]);
}

#[test]
fn a_fault_fails_the_calls_on_its_gpu_and_no_others() {
    let [bad, good] = StandIn::pair();
    let (regions, gpu) = (ones([bad; 2]), Gpu::open(bad.0).unwrap());
    bad.pause();
    bad.fault_next();
    let mut doomed = [sum(0, &regions).unwrap(), sum(1, &regions).unwrap()];
    assert!((&mut doomed[0]).now_or_never().is_none());
    bad.resume();
    for completion in doomed {
        assert_fails(block_on(completion), &format!("GPU {}: could not finish its work", bad.0));
    }
    assert_fails(sum(0, &regions), "CUDA_ERROR_ILLEGAL_ADDRESS");
    assert_fails(regions[0].read(&mut [0; 4]), "CUDA_ERROR_ILLEGAL_ADDRESS");
    assert_fails(DeviceBuffer::<u8>::zeroed(&gpu, 1), "CUDA_ERROR_ILLEGAL_ADDRESS");
    block_on(sum(0, &ones([good; 2])).unwrap()).unwrap();
}

#[test]
fn a_panic_in_the_actor_fails_its_calls() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("a faulty waker");
        }
    }

    let [gpu, _] = StandIn::pair();
    let regions = ones([gpu; 2]);
    gpu.pause();
    let mut first = sum(0, &regions).unwrap();
    assert!(first.poll_unpin(&mut Context::from_waker(&Waker::from(Arc::new(Panics)))).is_pending());
    gpu.resume();
    until(|| sum(0, &regions).and_then(block_on).is_err());
    assert_fails(sum(0, &regions), "actor failed (a faulty waker)");
    block_on(sum(1, &regions).unwrap()).unwrap();
}

#[global_allocator]
static HEAP: Counting = Counting;

#[test]
fn a_steady_call_allocates_nothing() {
    let regions = ones(StandIn::pair());
    for sleeps in [false, true] {
        let call = || {
            let loans = regions.each_ref().map(|region| region.lend(true));
            let claimed = loans.each_ref().map(|loan| DeviceRegion::claim(loan.token()).unwrap());
            let (sources, targets) = (&claimed.clone().map(Operand::from), &claimed);
            let (dtype, op, width) = (DataType::U32, ReduceOp::Sum, Width::Element);
            let sum = Reduce { dtype, op, world: 2, count: 1, sources, targets, width };
            let mut completion = regions[0].gpu().reduce(&sum).unwrap();
            if !sleeps {
                until(|| completion.is_done().is_some());
            }
            block_on(completion).unwrap();
            loans.into_iter().for_each(|loan| loan.settle());
        };
        // Pools grow until they cover the worst timing seen so far, so some round must need nothing.
        let clean_round = |_| {
            let before = HEAP.allocations_on_this_thread();
            (0..100).for_each(|_| call());
            HEAP.allocations_on_this_thread() == before
        };
        assert!((0..20).any(clean_round));
    }
}
