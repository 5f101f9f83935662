//! Device buffers, on the stand-ins for CUDA and cuFile, and on a real GPU.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use fanfold::storage::{Checkpoint, File, Route, Save, probe};
use fanfold::{DeviceBuffer, Gpu};
use fanfold_tests::driver::{self, StandIn};
use fanfold_tests::files::{evict, noise};
use fanfold_tests::polling::{Fate, Polled};
use fanfold_tests::processes::{Process, wait_until};
use fanfold_tests::ranks::{each, world};
use libloading::Library;
use tempfile::TempDir;

use crate::checkpoints::small_tensors;
use crate::files::extents;
use crate::model::{Weights, assert_holds};
use crate::together::shards;
use crate::{MIB, as_child, assert_fails, child, folder, names_in};

/// Writes and reads back parts of a buffer, and checks both the file and the bytes around each part.
fn check_bytes(gpu: &Gpu, file: &File, count: usize) {
    let mut expected = noise(5 * MIB + 123, 1);
    fs::write(file.path(), &expected).unwrap();
    for (seed, (offset, len)) in (2..).zip(extents(expected.len(), 1, count)) {
        let values = noise(len + 3, seed);
        let source = DeviceBuffer::from_slice(gpu, &values).unwrap();
        file.write_at(&source.range(3..).unwrap(), offset as u64).wait().unwrap();
        expected[offset..][..len].copy_from_slice(&values[3..]);
        assert!(fs::read(file.path()).unwrap() == expected, "{len} to {offset}");
        if seed % 3 != 0 {
            evict(file.path());
        }
        let mut target = DeviceBuffer::<u8>::zeroed(gpu, len + 2).unwrap();
        file.read_at(&mut target.range_mut(1..=len).unwrap(), offset as u64).wait().unwrap();
        assert!(target.to_vec().unwrap() == [&[0], &values[3..], &[0]].concat(), "{len} from {offset}");
    }
    let past_the_end = &mut DeviceBuffer::<u8>::zeroed(gpu, MIB).unwrap();
    assert_fails(file.read_at(past_the_end, 5 * MIB as u64).wait(), &["ends too soon"]);
}

/// Saves shards from the GPU, and loads others onto it, alone and together.
fn check_checkpoints(folder: &Path) {
    let mut model: Vec<_> =
        (0..3).map(|seed| Weights::new(format!("w{seed}"), &[1201, 1001], seed)).collect();
    model.extend(small_tensors().into_iter().take(40));
    for ranks in [1, 2] {
        each(world(ranks, "shm"), async |comm| {
            let (gpu, mut save, held) = (Gpu::open(0).unwrap(), Save::new(), shards(&model, &comm, 0));
            let buffers: Vec<_> =
                held.iter().map(|(_, it)| DeviceBuffer::from_slice(&gpu, it).unwrap()).collect();
            for ((it, (shard, _)), buffer) in model.iter().zip(&held).zip(&buffers) {
                save.shard(&it.name, &it.shape, shard.clone(), buffer);
            }
            save.write_together(&comm, folder).await.unwrap();

            let checkpoint = Checkpoint::open(folder).await.unwrap();
            assert_holds(&checkpoint, &model);
            evict(checkpoint.path());
            let wanted: Vec<_> =
                (0..).zip(&model).map(|(turn, it)| it.even(turn % 2, comm.rank(), 2)).collect();
            let mut buffers: Vec<_> =
                wanted.iter().map(|(_, it)| DeviceBuffer::<u16>::zeroed(&gpu, it.len()).unwrap()).collect();
            let mut load = checkpoint.batch();
            for ((it, (shard, _)), buffer) in model.iter().zip(&wanted).zip(&mut buffers) {
                load.shard(&it.name, shard.clone(), buffer);
            }
            load.read_together(&comm).await.unwrap();
            assert!(buffers.iter().zip(&wanted).all(|(buffer, (_, it))| buffer.to_vec().unwrap() == *it));
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_hardware_bytes_and_checkpoints_reach_the_gpu_by_every_route() {
    let (folder, gpu) = (tempfile::tempdir_in(".").unwrap(), Gpu::open(0).unwrap());
    let (path, chosen) = (folder.path().join("f"), probe(&folder, Some(&gpu)).wait().unwrap());
    println!("{chosen:?}");
    check_bytes(&gpu, &File::create(&path).wait().unwrap(), 30);
    for route in [chosen.device.unwrap().route, chosen.host.route, Route::Plain] {
        check_bytes(&gpu, &File::options().write(true).route(route).open(&path).wait().unwrap(), 30);
    }
    check_checkpoints(folder.path());
}

/// Runs `test` in a process whose cuFile plays `machine`, in an empty working folder.
fn on_stand_ins(machine: &str, test: impl FnOnce(&Gpu, &File)) {
    if as_child().is_some() {
        driver::load();
        return test(&Gpu::open(0).unwrap(), &File::create("f").wait().unwrap());
    }
    static CUFILE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let (built, sources) = (folder(), Path::new(env!("CARGO_MANIFEST_DIR")).join("driver"));
        let library = built.path().join("libcufile.so.0");
        let mut build = Command::new(sources.join("build"));
        build.args([&sources.join("cufile.cpp"), &library]).arg("-ldl");
        if let Some(headers) = std::env::var_os("CUFILE_HEADERS") {
            build.args(["-DNVIDIA_HEADER", "-I"]).arg(headers);
        }
        Process::start(&mut build).succeeds();
        fs::read(library).unwrap()
    });
    let [libraries, working]: [TempDir; 2] = [folder(), folder()];
    fs::write(libraries.path().join("libcufile.so.0"), &*CUFILE).unwrap();
    // An empty file hides a real driver too.
    let cuda = libraries.path().join("libcuda.so.1");
    match machine {
        "no-driver" => fs::write(cuda, "").unwrap(),
        _ => std::os::unix::fs::symlink(driver::folder().join("libcuda.so"), cuda).unwrap(),
    }
    let mut command = child(working.path());
    command.current_dir(&working).env("LD_LIBRARY_PATH", libraries.path()).env("STAND_IN_CUFILE", machine);
    assert!(Process::start(&mut command).succeeds().contains("1 passed"));
    assert!(!names_in(working.path()).iter().any(|name| name.contains("cufile")));
}

fn cufile_count(name: &str) -> usize {
    // SAFETY: it is the stand-in, whose counters have this signature.
    unsafe { Library::new("libcufile.so.0").unwrap().get::<extern "C" fn() -> usize>(name).unwrap()() }
}

#[test]
fn cufile_moves_the_bytes_where_it_is_direct() {
    on_stand_ins("direct", |gpu, file| {
        assert_eq!(probe(".", Some(gpu)).wait().unwrap().device.unwrap().route, Route::CuFile);
        check_bytes(gpu, file, 6);
        check_checkpoints(".".as_ref());
        assert_eq!(file.device_choice(gpu).wait().unwrap().route, Route::CuFile);
        wait_until("only one file is registered", || cufile_count("stand_in_handles") == 1);

        let mut buffer = DeviceBuffer::<u8>::zeroed(gpu, 3 * MIB).unwrap();
        for (route, by_cufile) in [(Route::CuFile, 3 * MIB), (file.choice().route, 0), (Route::Plain, 0)] {
            let (asked, before) = (
                File::options().route(route).open("f").wait().unwrap(),
                cufile_count("stand_in_moved_bytes"),
            );
            asked.read_at(&mut buffer, 1).wait().unwrap();
            assert_eq!(cufile_count("stand_in_moved_bytes") - before, by_cufile);
            assert_eq!(asked.device_choice(gpu).wait().unwrap().route, route);
        }
    });
}

fn falls_back(machine: &str, reason: &str) {
    on_stand_ins(machine, |gpu, file| {
        check_bytes(gpu, file, 1);
        let choice = file.device_choice(gpu).wait().unwrap();
        assert!(choice.route == file.choice().route && choice.reason.contains(reason), "{choice}");
        let asked = File::options().route(Route::CuFile).open("f").wait().unwrap();
        let buffer = &mut DeviceBuffer::<u8>::zeroed(gpu, 8).unwrap();
        assert_fails(asked.read_at(buffer, 0).wait(), &["f: cuFile was asked for, but", reason]);
    });
}

#[test]
fn the_compatibility_mode_is_not_used() {
    falls_back("compatibility", "compatibility mode is on");
}

#[test]
fn cufile_without_its_module_is_not_used() {
    falls_back("no-module", "nvidia-fs module is not loaded");
}

#[test]
fn cufile_is_never_opened_without_a_cuda_driver() {
    falls_back("no-driver", "libcuda.so.1");
}

#[test]
fn a_file_that_cufile_refuses_takes_the_next_route() {
    falls_back("unsupported-file", "this file system has no GPUDirect Storage");
}

#[test]
fn a_transfer_that_cufile_fails_takes_the_next_route() {
    falls_back("failing", "a transfer failed");
}

#[test]
fn an_abandoned_read_writes_nothing_to_the_buffer_later() {
    on_stand_ins("no-module", |gpu, file| {
        fs::write("f", noise(8 * MIB, 1)).unwrap();
        for fate in [Fate::Dropped, Fate::Leaked] {
            let (mut buffer, sevens) = (DeviceBuffer::<u8>::zeroed(gpu, 8 * MIB).unwrap(), vec![7; 8 * MIB]);
            evict(file.path());
            let mut read = Polled::new(file.read_at(&mut buffer, 0));
            read.poll();
            read.abandon(fate);
            buffer.copy_from_slice(&sevens).unwrap();
            file.read_at(&mut DeviceBuffer::<u8>::zeroed(gpu, 8 * MIB).unwrap(), 0).wait().unwrap();
            assert!(buffer.to_vec().unwrap() == sevens);
        }
    });
}

#[test]
fn a_gpu_that_fails_fails_the_save_and_the_old_checkpoint_stays() {
    on_stand_ins("no-module", |gpu, _| {
        crate::model::save_step(".".as_ref(), 1, 10).unwrap();
        let (mut save, buffer) = (Save::new(), DeviceBuffer::<u8>::zeroed(gpu, 5 * MIB).unwrap());
        save.tensor("w", &[5 * MIB], &buffer);
        StandIn(0).fault_next();
        assert_fails(save.write(".").wait(), &["GPU 0"]);
        assert_eq!(crate::model::whole_step(".".as_ref()), 1);
    });
}
