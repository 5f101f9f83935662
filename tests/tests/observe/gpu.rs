//! Kernels and copies from a stand-in for CUPTI, and ranges for a stand-in for Nsight.

use std::ffi::{CStr, c_char};
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use fanfold::{Communicator, DeviceBuffer, Gpu};
use fanfold_actors::observe::{self, Activity, Span};
use fanfold_tests::processes::Process;
use fanfold_tests::ranks::each;
use libloading::Library;

use crate::job::{Job, as_rank, is_rank};
use crate::timeline::Slice;

const LIBRARY: &str = "libcupti.so.13";

/// The one rank of `job`, with the stand-in where the loader looks first.
fn with_stand_in(job: &Job) -> Command {
    let (mut rank, library) = (job.command(0), job.path(0).with_file_name(LIBRARY));
    let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()));
    compiler.args([
        "-std=c++17",
        "-shared",
        "-fPIC",
        concat!(env!("CARGO_MANIFEST_DIR"), "/driver/cupti.cpp"),
        "-o",
    ]);
    Process::start(compiler.arg(&library)).succeeds();
    rank.env("LD_LIBRARY_PATH", library.parent().unwrap());
    rank
}

/// Does what a driver would: queues work on this thread, which then runs for a microsecond.
fn launch(kernel: Option<&'static CStr>, stream: u32) {
    type Ran = extern "C" fn(u64, *const c_char, i32, u32, u64, u64, u64);
    // SAFETY: the stand-in's initialisers only allocate, and these are its functions' types.
    let (queued, ran) = unsafe {
        let library = Box::leak(Box::new(Library::new(LIBRARY).unwrap()));
        (
            *library.get::<extern "C" fn() -> u64>("stand_in_queued").unwrap(),
            *library.get::<Ran>("stand_in_ran").unwrap(),
        )
    };
    let (token, start) = (queued(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64);
    ran(token, kernel.map_or(std::ptr::null(), CStr::as_ptr), 3, stream, start, start + 1000, 4096);
}

async fn launch_from_calls(comm: Communicator) {
    let pause = || std::thread::sleep(std::time::Duration::from_millis(2));
    let (first, second) = (Span::begin(|| Activity::call("first")), Span::begin(|| Activity::call("second")));
    pause();
    for _ in 0..5 {
        first.within(|| launch(Some(c"sum<\"f32\">"), 7));
        second.within(|| launch(None, 8));
    }
    let id = second.within(observe::current);
    std::thread::spawn(move || (observe::on_behalf_of(id), launch(None, 9)).1).join().unwrap();
    launch(Some(c"the application's"), 7);
    pause();
    drop((first, second));
    comm.barrier().await.unwrap();
}

#[test]
fn kernels_and_copies_are_tied_to_the_calls_that_launched_them() {
    if as_rank(launch_from_calls) {
        return;
    }
    let job = Job::on_one_host(1);
    Process::start(&mut with_stand_in(&job)).succeeds();
    let timeline = job.timeline(0);
    let count = |call: &str, work: &str, track: &str| {
        timeline
            .arrows
            .iter()
            .filter(|(from, to)| from.name == call && to.name == work && to.track.starts_with(track))
            .count()
    };
    assert_eq!(count("first", "sum<\"f32\">", "GPU 3, stream 7"), 5);
    assert_eq!(count("second", "copy to GPU", "GPU 3, stream 8"), 5);
    assert_eq!(count("second", "copy between GPUs", "GPU 3, stream 9"), 1);
    assert_eq!((timeline.arrows.len(), timeline.of(0, "the application's").len()), (11, 1));
    assert_eq!(timeline.of(0, "copy to GPU")[0].event["args"]["bytes"], 4096);
    for (call, work) in &timeline.arrows {
        assert!(
            call.start < work.start && work.end < call.end && work.end - work.start == 1000,
            "{call:?} {work:?}"
        );
    }
}

#[test]
fn each_kernel_of_the_stand_in_driver_is_tied_to_its_call() {
    if is_rank() {
        fanfold_tests::driver::load();
        each(Communicator::local(2).wait().unwrap(), async |comm| {
            let mut data = DeviceBuffer::<f32>::zeroed(&Gpu::open(0).unwrap(), 1000).unwrap();
            for _ in 0..3 {
                comm.all_reduce(&mut data).await.unwrap();
            }
            let stream = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
            let queue = comm.on_stream(&stream).await.unwrap();
            queue.all_reduce(&mut data, fanfold::ReduceOp::Sum).unwrap();
            stream.synchronize().unwrap();
            queue.close().await.unwrap();
        });
        return;
    }
    let job = Job::on_one_host(1);
    fanfold_tests::driver::folder();
    Process::start(&mut with_stand_in(&job)).succeeds();
    let timeline = job.timeline(0);
    let kernels: Vec<_> = timeline.arrows.iter().filter(|(_, work)| work.name == "kernel").collect();
    assert_eq!(kernels.len(), timeline.counts::<2>("kernel").iter().sum::<usize>());
    assert!(kernels.iter().all(|(call, kernel)| call.rank == kernel.rank));
    assert_eq!(kernels.iter().filter(|(call, _)| call.name == "enqueue").count(), 2);
    // Whichever rank launches it, each round has one.
    for [first, second] in (0..3).map(|round| [0, 1].map(|rank| timeline.of(rank, "all_reduce")[round])) {
        let is_its = |call: &Slice| call.event == first.event || call.event == second.event;
        assert!(kernels.iter().any(|(call, _)| is_its(call)));
    }
}

#[test]
fn the_rest_works_if_another_profiler_has_cupti() {
    if as_rank(launch_from_calls) {
        return;
    }
    let job = Job::on_one_host(1);
    Process::start(with_stand_in(&job).env("STAND_IN_CUPTI_IS_TAKEN", "1")).succeeds();
    let timeline = job.timeline(0);
    assert_eq!((timeline.counts("barrier"), timeline.counts("copy to GPU")), ([1], [0]));
}

#[test]
#[ignore = "needs the folder of NVIDIA's libcupti in REAL_CUPTI"]
fn nvidias_library_has_every_function_and_the_rest_works_without_a_driver() {
    if is_rank() {
        tracing_subscriber::fmt().init();
    }
    if as_rank(async |comm| {
        assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains(LIBRARY));
        comm.barrier().await.unwrap();
    }) {
        return;
    }
    let (job, folder) = (Job::on_one_host(1), std::env::var_os("REAL_CUPTI").unwrap());
    let output = Process::start(job.command(0).env("LD_LIBRARY_PATH", folder)).succeeds();
    println!("{output}");
    assert!(!output.contains("CUPTI lacks"));
    assert_eq!(job.timeline(0).counts("barrier"), [1]);
}

#[test]
fn a_profiler_gets_a_range_for_each_call() {
    if as_rank(async |comm| {
        comm.barrier().await.unwrap();
        comm.all_reduce(&mut [1]).await.unwrap();
    }) {
        return;
    }
    let job = Job::on_one_host(1);
    let output =
        Process::start(with_stand_in(&job).env_remove("FANFOLD_TRACE").env("NVTX_INJECTION64_PATH", LIBRARY))
            .succeeds();
    let ranges =
        "range 1 starts: fanfold::barrier\nrange 1 ends\nrange 2 starts: fanfold::all_reduce\nrange 2 ends\n";
    assert!(output.contains(ranges), "{output}");
}
