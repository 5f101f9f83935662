//! The pool, pinned memory and exports.

use std::os::unix::fs::FileExt;

use fanfold::{DeviceBuffer, Error, Gpu};
use fanfold_actors::gpu::GpuActor;
use fanfold_gpu::FreesPaused;
use fanfold_tests::assert_fails;
use fanfold_tests::driver::{self, StandIn};
use fanfold_tests::polling::until;
use fanfold_tests::rerun::{as_rank, assert_passed, run_ranks};
use futures::executor::block_on;

use crate::gpu_checks::{download, upload};

#[test]
fn a_device_says_what_it_is() {
    let device = GpuActor::open(StandIn::pair()[0].0).unwrap().device();
    assert_eq!(device.pci_bus_id(), format!("ffff:{:02x}:00.0", device.ordinal()));
    assert_eq!((device.name(), device.total_bytes()), (&*format!("Stand-in {}", device.ordinal()), 1 << 30));
    assert_eq!(device.cudarc_stream().is_none(), std::env::var_os("STAND_IN_HIP").is_some());
}

#[test]
fn idle_memory_makes_way_and_running_out_fails_one_allocation() {
    let [stand_in, _] = StandIn::pair();
    let (actor, gpu) = (GpuActor::open(stand_in.0).unwrap(), Gpu::open(stand_in.0).unwrap());
    let large = actor.scratch(600 << 20).unwrap();
    assert!(matches!(actor.scratch(500 << 20), Err(Error::OutOfMemory { .. })));
    assert_eq!(DeviceBuffer::from_slice(&gpu, &[7u8]).unwrap().to_vec().unwrap(), [7]);

    let address = large.address();
    drop(large);
    assert_eq!(actor.scratch(600 << 20).unwrap().address(), address);
    actor.scratch(500 << 20).unwrap();
}

#[test]
fn copies_of_any_alignment_fan_out_through_pinned_memory() {
    let gpu = GpuActor::open(StandIn::pair()[0].0).unwrap();
    let values: Vec<u8> = (0..40_000u32).map(|position| (position % 251) as u8).collect();
    let (source, target, mut pinned) =
        (upload(&gpu, &values), upload(&gpu, &[0u8; 100_000]), gpu.pinned(40_000).unwrap());

    let (mut expected, mut pairs) = (vec![0; 100_000], Vec::new());
    // More than one launch holds, and runs of one source longer than it fans out to.
    for index in 0..300 {
        let (from, to, len) = (index / 20, 301 * index, 17 * (index / 20));
        expected[to..to + len].copy_from_slice(&values[from..from + len]);
        pairs.push((source.part(from..from + len).unwrap(), target.part(to..to + len).unwrap()));
    }
    pairs.push((source, pinned.region(0..40_000).unwrap()));
    block_on(gpu.copy(&pairs).unwrap()).unwrap();
    assert!(pinned.bytes_mut().is_none());
    drop(pairs);
    assert!(download::<u8>(&target) == expected && pinned.bytes_mut().unwrap() == values);
}

#[test]
fn an_export_does_not_open_in_its_own_process() {
    let gpu = GpuActor::open(StandIn::pair()[0].0).unwrap();
    assert_fails(
        gpu.import(&upload(&gpu, &[1u8]).share().unwrap()),
        "could not map another process's memory",
    );
    assert_fails(gpu.pinned(1).unwrap().region(0..1).unwrap().share(), "only a process's own device memory");
}

#[test]
fn a_mapping_of_freed_memory_makes_way_for_the_next() {
    driver::load();
    as_rank(async |comm| {
        let (gpu, _paused) = (GpuActor::open(0).unwrap(), FreesPaused::begin());
        for value in [1u8, 2] {
            let own = (comm.rank() == 0).then(|| upload(&gpu, &[value]));
            let shared = comm.all_gather_value(&own.as_ref().map(|own| own.share().unwrap())).await.unwrap();
            if own.is_none() {
                assert_eq!(download::<u8>(&gpu.import(&shared[0].unwrap()).unwrap()), [value]);
            }
            comm.barrier().await.unwrap();
            if value == 1 && own.map(drop).is_some() {
                until(|| {
                    gpu.device().release_idle_memory();
                    StandIn(0).allocations() == 0
                });
            }
        }
        comm.close().await.unwrap();
    });
    assert_passed(&run_ranks(2, "shm", tempfile::tempdir().unwrap().path()));
}

#[test]
fn cuda_exports_a_dmabuf() {
    let gpu = GpuActor::open(StandIn::pair()[0].0).unwrap();
    let (_first, region) = (upload(&gpu, &[0u8; 3]), upload(&gpu, &[1u8, 2, 3]));
    let (segment, mut read) = (region.memory().unwrap().segment(), [0; 3]);
    let file = std::fs::File::from(segment.dmabuf().unwrap());
    file.read_exact_at(&mut read, region.address() - segment.address()).unwrap();
    assert_eq!(read, [1, 2, 3]);
}
