//! Fanfold's work on a buffer waits for the application's, and the other way round.

use std::time::Duration;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{DevicePtrMut, DeviceSlice, DriverError};
use fanfold::{DeviceBuffer, Gpu};
use fanfold_gpu::kernel::{Hold, Status};
use fanfold_gpu::{Access, Device, Kind, Memory, Priority, Stream};
use fanfold_tests::driver::StandIn;
use fanfold_tests::polling::{Polled, until};
use fanfold_tests::ranks::{TIMEOUT, world};

use crate::gpu_checks::cuda::untracked;

/// Stands for a long kernel of the application's.
struct Gate(Status);

impl Gate {
    fn close(stream: &Stream) -> Self {
        let status = Status::new(stream.device()).unwrap();
        // SAFETY: each test opens the gate, and sees the stream pass it before dropping it.
        unsafe { stream.launch(&Hold::new(&status, 0, 1, TIMEOUT)) }.unwrap();
        Self(status)
    }

    fn open(&self) {
        self.0.set_carried(1);
    }
}

/// `write` queues the filling of a buffer with ones on `stream`, which is held back while a call starts.
fn a_call_waits_for(stream: &Stream, write: impl FnOnce(&mut DeviceBuffer<u8>)) {
    let (gpu, comms) = (Gpu::open(stream.device().ordinal()).unwrap(), world(2, "shm"));
    let [mut x, mut y] = [0, 5].map(|value| DeviceBuffer::from_slice(&gpu, &[value; 4]).unwrap());
    let gate = Gate::close(stream);
    write(&mut x);
    {
        let mut calls =
            Polled::new(futures::future::try_join(comms[0].all_reduce(&mut x), comms[1].all_reduce(&mut y)));
        for _ in 0..20 {
            assert!(!calls.poll());
            std::thread::sleep(Duration::from_millis(1));
        }
        gate.open();
        until(|| calls.poll());
        calls.output.unwrap().unwrap();
    }
    assert_eq!([x.to_vec().unwrap(), y.to_vec().unwrap()], [[6; 4]; 2]);
}

fn fill(stream: &Stream, address: u64) {
    // SAFETY: the tests' buffers are this long, and their memory is kept until the stream has passed.
    unsafe { stream.fill(address, 1, 4) }.unwrap();
}

fn new_stream() -> Stream {
    Stream::new(Device::open(StandIn::pair()[0].0).unwrap(), Priority::Normal).unwrap()
}

#[test]
fn a_call_waits_for_work_on_a_raw_stream() {
    let stream = new_stream();
    a_call_waits_for(&stream, |x| {
        // SAFETY: the stream is of the buffer's GPU.
        unsafe { x.with_address(stream.handle() as _, |at| fill(&stream, at)) }.unwrap()
    });
}

#[test]
fn a_call_waits_for_cudarc_work_streams_and_events() {
    let cudarc = untracked(StandIn::pair()[0].0);
    // SAFETY: it is in the primary context, and outlives this.
    let stream = unsafe { Stream::borrow(Device::of_stream(&cudarc).unwrap(), cudarc.cu_stream().cast()) };
    a_call_waits_for(&stream, |x| cudarc.memcpy_htod(&[1; 4], x).unwrap());

    let write_unseen = |x: &mut DeviceBuffer<u8>| {
        let idle = cudarc.context().new_stream().unwrap();
        fill(&stream, x.device_ptr_mut(&idle).0);
    };
    a_call_waits_for(&stream, |x| {
        write_unseen(x);
        x.after_stream(&cudarc).unwrap();
    });
    a_call_waits_for(&stream, |x| {
        write_unseen(x);
        x.after_event(&cudarc.record_event(None).unwrap()).unwrap();
    });
}

#[test]
fn a_call_waits_whatever_is_done_to_the_cudarc_context_of_its_buffer() {
    let cudarc = untracked(StandIn::pair()[0].0);
    // SAFETY: it is in the primary context, and outlives this.
    let stream = unsafe { Stream::borrow(Device::of_stream(&cudarc).unwrap(), cudarc.cu_stream().cast()) };
    a_call_waits_for(&stream, |x| {
        // SAFETY: that context has no slices.
        unsafe { x.stream().context().disable_event_tracking() };
        cudarc.memcpy_htod(&[1; 4], x).unwrap();
    });
    a_call_waits_for(&stream, |x| {
        x.stream().context().record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE)));
        cudarc.memcpy_htod(&[1; 4], x).unwrap();
    });
}

#[test]
fn threads_that_read_on_one_stream_leave_one_event() {
    let stream = new_stream();
    let (memory, gate) = (Memory::new(stream.device(), Kind::Device, 4).unwrap(), Gate::close(&stream));
    let read = || stream.record(&memory.prepare(&stream, Access::Read).unwrap().unwrap()).unwrap();
    (0..8).for_each(|_| std::thread::scope(|scope| scope.spawn(read).join()).unwrap());
    let events = memory.unfinished(Access::Write).len();
    gate.open();
    stream.synchronize().unwrap();
    assert_eq!(events, 1);
}

#[test]
fn memory_is_not_reused_while_the_application_is_at_work_on_it() {
    let stream = new_stream();
    let (gpu, gate) = (Gpu::open(stream.device().ordinal()).unwrap(), Gate::close(&stream));
    let mut x = DeviceBuffer::<u8>::zeroed(&gpu, 4).unwrap();
    // SAFETY: the stream is of the buffer's GPU.
    unsafe { x.with_address(stream.handle() as _, |at| fill(&stream, at)) }.unwrap();
    drop(x);
    let next = DeviceBuffer::<u8>::zeroed(&gpu, 4).unwrap();
    gate.open();
    stream.synchronize().unwrap();
    assert_eq!(next.to_vec().unwrap(), [0; 4]);
}
