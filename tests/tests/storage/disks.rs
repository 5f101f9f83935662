//! Saves on a disk that fills up or loses power, and with a fault at each system call in turn.

use std::fs;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use fanfold::storage::{File, Route};
use fanfold_tests::files::noise;
use fanfold_tests::processes::{Process, wait_until};
use tempfile::TempDir;

use crate::model::{FORMS, save_step, whole_step};
use crate::{MIB, as_child, assert_fails, child, folder, names_in};

/// A small file system of this test's own.
struct Disk(TempDir);

impl Disk {
    fn new(kind: &str) -> Self {
        let disk = Self(folder());
        fs::create_dir(disk.root()).unwrap();
        if kind == "ext4" {
            disk.run("mkfs.ext4 -q -m 0 -b 4096 image 32M");
            disk.run("mount -o loop image root");
        } else {
            disk.run(&format!("mount -t {kind} -o size=32M none root"));
        }
        disk
    }

    fn root(&self) -> PathBuf {
        self.0.path().join("root")
    }

    fn run(&self, line: &str) {
        let words: Vec<_> = line.split(' ').collect();
        Process::start(Command::new(words[0]).args(&words[1..]).current_dir(&self.0)).succeeds();
    }

    /// Stops ext4 without writing its data or its journal.
    fn cut_power(&self) {
        const EXT4_IOC_SHUTDOWN: u32 = 0x8004_587d;
        const NO_LOG_FLUSH: u32 = 2;
        let root = fs::File::open(self.root()).unwrap();
        // SAFETY: the request reads one `u32`.
        assert_eq!(unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_SHUTDOWN as _, &NO_LOG_FLUSH) }, 0);
    }

    fn restart(&self) {
        // Writes that were under way when a save failed still have its files open.
        let unmount = || Process::start(Command::new("umount").arg(self.root())).finish().0.success();
        wait_until("the disk was free to unmount", unmount);
        self.run("mount -o loop image root");
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.root()).status();
    }
}

#[test]
#[ignore = "mounts file systems"]
fn a_full_disk_is_an_error_and_loses_nothing() {
    for (kind, (name, _)) in ["ext4", "tmpfs"].into_iter().flat_map(|kind| FORMS.map(|form| (kind, form))) {
        let disk = Disk::new(kind);
        let (path, filler) = (disk.root().join(name), disk.root().join("filler"));
        save_step(&path, 1, 10_000).unwrap();
        let file = File::create(&filler).wait().unwrap();
        assert_fails(file.write_at(&vec![1u8; 40 * MIB], 0).wait(), &["filler", "No space left"]);
        drop(file);
        let mut filler = fs::File::options().write(true).truncate(true).open(filler).unwrap();
        while std::io::Write::write_all(&mut filler, &[1; 4096]).is_ok() {}

        // With one more block free each time, the disk fills at each step of the save.
        let (before, mut failures) = (names_in(&disk.root()), 0);
        while let failed @ Err(_) = save_step(&path, 2, 10_000) {
            assert_fails(failed, &[name, "No space left"]);
            assert_eq!((whole_step(&path), &names_in(&disk.root())), (1, &before));
            filler.set_len(filler.metadata().unwrap().len() - 4096).unwrap();
            filler.sync_all().unwrap();
            failures += 1;
        }
        assert!(whole_step(&path) == 2 && failures > 10, "{failures}");
    }
}

#[test]
#[ignore = "mounts file systems"]
fn a_power_cut_keeps_the_last_save_that_resolved() {
    let mut random = fastrand::Rng::with_seed(1);
    for (name, _) in FORMS {
        let disk = Disk::new("ext4");
        let path = disk.root().join(name);
        for round in 0..20 {
            save_step(&path, 0, 400_000).unwrap();
            let resolved = std::thread::scope(|scope| {
                let saver =
                    scope.spawn(|| (1..).take_while(|&step| save_step(&path, step, 400_000).is_ok()).count());
                std::thread::sleep(std::time::Duration::from_micros(round.min(1) * random.u64(..100_000)));
                disk.cut_power();
                saver.join().unwrap() as u64
            });
            disk.restart();
            assert!((resolved..=resolved + 1).contains(&whole_step(&path)));
        }
    }
}

#[test]
#[ignore = "mounts file systems"]
fn plain_calls_stand_in_where_direct_io_is_refused() {
    let (disk, bytes) = (Disk::new("ramfs"), noise(5 * MIB, 1));
    let (file, mut read) = (File::create(disk.root().join("f")).wait().unwrap(), vec![0u8; bytes.len()]);
    assert!(file.choice().route == Route::Plain && file.choice().reason.contains("refuses O_DIRECT"));
    file.write_at(&bytes, 0).wait().unwrap();
    file.read_at(&mut read, 0).wait().unwrap();
    assert!(read == bytes);
    let on_ext4 = Disk::new("ext4");
    assert_eq!(fanfold::storage::probe(on_ext4.root(), None).wait().unwrap().host.route, Route::Uring);
}

/// Saves step 2 in a process in which each thread meets `fault` at its call number `nth` of `call`.
/// Returns whether one did, and whether the save resolved as a success.
fn save_with_fault(path: &Path, call: &str, fault: &str, nth: usize) -> (bool, bool) {
    let (saver, mut traced) = (child(path), Command::new("strace"));
    traced.args(["-f", &format!("--trace={call}"), &format!("--inject={call}:{fault}:when={nth}")]);
    traced.arg(saver.get_program()).args(saver.get_args()).env(crate::CHILD, path);
    let (_, output) = Process::start(&mut traced).finish();
    (output.contains("INJECTED") || output.contains("SIGKILL"), output.contains("outcome: Ok"))
}

#[test]
#[ignore = "needs strace"]
fn a_kill_or_an_error_at_any_call_leaves_a_whole_checkpoint() {
    if let Some(path) = as_child() {
        return println!("outcome: {:?}", save_step(&path, 2, 1000));
    }
    for (name, files) in FORMS {
        let folder = folder();
        let path = folder.path().join(name);
        for call in ["fallocate", "pwrite64", "fsync", "/^rename", "/^unlink"] {
            for fault in ["signal=KILL", "error=ENOSPC"] {
                for nth in 1.. {
                    save_step(&path, 1, 1000).unwrap();
                    assert_eq!(names_in(folder.path()).len(), files, "{:?}", names_in(folder.path()));
                    let (was_met, is_saved) = save_with_fault(&path, call, fault, nth);
                    assert!(whole_step(&path) == 2 || !is_saved, "{fault} at {call} {nth}");
                    if !was_met {
                        assert!(is_saved && nth > 1, "{call} was never met");
                        break;
                    }
                }
            }
        }
    }
}
