//! cudarc's slices, streams and graphs. These do not run on HIP.

use std::sync::Arc;

use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream};
use fanfold::{DeviceBuffer, Gpu, ReduceOp, StreamCommunicator};
use fanfold_tests::assert_fails;
use fanfold_tests::ranks::{run, together, world};
use fanfold_tests::rerun::{as_rank, assert_passed, in_processes, run_ranks};
use fanfold_tests::values::{assert_same, numbers, sum_of_numbers};

use super::streams::{ROUTES, Route, placed, two_gpus};

/// A stream that is ready for graphs, whose slices record no events.
pub fn untracked(ordinal: usize) -> Arc<CudaStream> {
    let context = CudaContext::new(ordinal).unwrap();
    // SAFETY: each slice is used on one stream only.
    unsafe { context.disable_event_tracking() };
    context.new_stream().unwrap()
}

pub fn pair(
    route: Route,
    stream: fn(usize) -> Arc<CudaStream>,
) -> Vec<(StreamCommunicator, Arc<CudaStream>)> {
    placed(2, route, async |comm, gpu| {
        let stream = stream(gpu);
        (comm.on_stream(&stream).await.unwrap(), stream)
    })
}

pub fn download(slice: &CudaSlice<u32>) -> Vec<u32> {
    let values = slice.stream().clone_dtoh(slice).unwrap();
    slice.stream().synchronize().map(|()| values).unwrap()
}

/// A capture in the strictest mode, which any careless call to the driver on any thread would ruin.
fn capture(stream: &Arc<CudaStream>, enqueue: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    enqueue();
    stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
        .unwrap()
        .unwrap()
}

/// Runs `check` in a process of its own, since such a capture restricts the other tests' threads too.
fn alone(check: impl FnOnce() + Send) {
    as_rank(async |_| std::thread::scope(|scope| scope.spawn(check).join()).unwrap());
    assert_passed(&run_ranks(1, "shm", tempfile::tempdir().unwrap().path()));
}

pub fn cudarc_slices_and_views_are_reduced() {
    for route in ROUTES {
        let ranks = pair(route, |ordinal| CudaContext::new(ordinal).unwrap().new_stream().unwrap());
        let upload = |rank: usize| [0, 1].map(|_| ranks[rank].1.clone_htod(&numbers(rank, 9000)).unwrap());
        let mut slices = [0, 1].map(upload);
        for ((ordered, _), [x, y]) in ranks.iter().zip(&mut slices) {
            ordered.all_reduce_into(&x.slice(..5), &mut y.slice_mut(1..6), ReduceOp::Sum).unwrap();
            ordered.all_reduce(x, ReduceOp::Sum).unwrap();
        }
        for (rank, [x, y]) in slices.iter().enumerate() {
            let (sum, own) = (sum_of_numbers(0..2, 9000), numbers(rank, 9000));
            assert_same(&download(x), &sum);
            assert_same(&download(y), &[&own[..1], &sum[..5], &own[6..]].concat());
            ranks[rank].0.check().unwrap();
        }
    }
}

pub fn cudarc_graphs_replay_on_new_values() {
    const COUNT: usize = 20_000;
    alone(|| {
        for route in [Route::OneGpu, Route::TwoGpus] {
            let (ordered, streams): (Vec<_>, Vec<_>) = pair(route, untracked).into_iter().unzip();
            let mut slices =
                [0, 1].map(|rank| [0; 3].map(|_| streams[rank].alloc_zeros::<u32>(COUNT).unwrap()));
            // An odd number of calls, so that replays alternate between the two sets of inboxes.
            let graphs = [0, 1].map(|rank| {
                let ([x, y, z], ordered) = (&mut slices[rank], &ordered[rank]);
                capture(&streams[rank], || {
                    ordered.all_reduce_into(x, y, ReduceOp::Sum).unwrap();
                    assert_fails(run(ordered.synchronize()), "being captured");
                    // Long enough for the watcher to look at the GPU.
                    std::thread::sleep(std::time::Duration::from_millis(if rank == 0 { 150 } else { 0 }));
                    ordered.all_gather(&y.slice(..10), &mut z.slice_mut(..20)).unwrap();
                    ordered.send_recv(&x.slice(20..), 1 - rank, &mut z.slice_mut(20..), 1 - rank).unwrap();
                    ordered.barrier().unwrap();
                })
            });
            for replay in 0..4 {
                for rank in 0..2 {
                    streams[rank].memcpy_htod(&numbers(replay + rank, COUNT), &mut slices[rank][0]).unwrap();
                }
                graphs.iter().for_each(|graph| graph.launch().unwrap());
                if replay == 1 {
                    ordered.iter().for_each(|ordered| ordered.barrier().unwrap());
                }
                let sum = sum_of_numbers(replay..replay + 2, COUNT);
                for (rank, ([_, y, z], ordered)) in slices.iter().zip(&ordered).enumerate() {
                    assert_same(&download(y), &sum);
                    assert_same(&download(z)[..20], &sum[..10].repeat(2));
                    assert_same(&download(z)[20..], &numbers(replay + 1 - rank, COUNT)[20..]);
                    ordered.check().unwrap();
                }
            }

            // A graph that outlives its communicator touches none of the memory that has gone with it.
            drop(ordered);
            std::thread::sleep(std::time::Duration::from_millis(100));
            streams
                .iter()
                .for_each(|stream| Gpu::open(stream.context().ordinal()).unwrap().release_idle_memory());
            graphs[0].launch().unwrap();
            assert_same(&download(&slices[0][1]), &[u32::MAX; COUNT]);
        }
    });
}

pub fn cudarc_graphs_replay_between_processes_or_say_why_not() {
    in_processes([2], async |comm| {
        let stream = untracked(comm.rank() % Gpu::count());
        let ordered = comm.on_stream(&stream).await.unwrap();
        let (x, mut y) =
            (stream.clone_htod(&numbers(comm.rank(), 100)).unwrap(), stream.alloc_zeros(100).unwrap());
        let mut captured = Ok(());
        let graph = capture(&stream, || {
            stream.memset_zeros(&mut y).unwrap();
            captured = ordered.all_reduce_into(&x, &mut y, ReduceOp::Sum);
        });
        assert_eq!(captured, ordered.capturable());
        assert_eq!(captured.is_ok(), std::env::var("FANFOLD_TRANSPORTS").unwrap() == "shm");
        (0..3).for_each(|_| graph.launch().unwrap());
        if captured.is_err() {
            assert_fails(
                captured,
                "cannot be captured in a graph, because rank 0 and rank 1 share no memory",
            );
            ordered.all_reduce_into(&x, &mut y, ReduceOp::Sum).unwrap();
        }
        ordered.close().await.unwrap();
        assert_same(&download(&y), &sum_of_numbers(0..2, 100));
        comm.close().await.unwrap();
    });
}

pub fn cudarc_per_thread_streams_keep_their_order_across_threads() {
    let ranks = pair(Route::OneGpu, |ordinal| CudaContext::new(ordinal).unwrap().per_thread_stream());
    let gpu = Gpu::open(ranks[0].1.context().ordinal()).unwrap();
    let mut buffers =
        [0, 1].map(|rank| [7, 8, 9].map(|len| DeviceBuffer::from_slice(&gpu, &numbers(rank, len)).unwrap()));
    for ((ordered, _), buffers) in ranks.iter().zip(&mut buffers) {
        for x in buffers {
            std::thread::scope(|scope| scope.spawn(|| ordered.all_reduce(x, ReduceOp::Sum)).join())
                .unwrap()
                .unwrap();
        }
    }
    ranks.iter().for_each(|(ordered, _)| run(ordered.synchronize()).unwrap());
    buffers.iter().flatten().for_each(|x| assert_same(&x.to_vec().unwrap(), &sum_of_numbers(0..2, x.len())));
}

pub fn cudarc_streams_must_differ_between_ranks() {
    let stream = CudaContext::new(two_gpus()[0]).unwrap().default_stream();
    for outcome in together(&world(2, "shm"), async |comm| comm.on_stream(&stream).await) {
        assert_fails(outcome, "rank 0 and rank 1 passed the same stream");
    }
}

pub fn cudarc_uses_device_buffers_directly() {
    let ordinal = two_gpus()[0];
    let (gpu, stream) = (Gpu::open(ordinal).unwrap(), untracked(ordinal));
    let mut x = DeviceBuffer::<u32>::zeroed(&gpu, 6).unwrap();
    stream.memcpy_htod(&[1, 2, 3], &mut x.range_mut(2..5).unwrap()).unwrap();
    assert_eq!(x.to_vec().unwrap(), [0, 0, 1, 2, 3, 0]);
    assert_eq!(download(&stream.clone_dtod(&x.range(3..).unwrap()).unwrap()), [2, 3, 0]);
}
