//! Bytes, between files and host memory.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fanfold::HostBuffer;
use fanfold::storage::{Batch, File, Route, probe};
use fanfold_tests::files::{evict, noise, peak_growth};
use fanfold_tests::polling::{Fate, Polled};
use fanfold_tests::ranks::run;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{MIB, alone, assert_fails, folder, names_in};

/// Offsets and lengths on, beside and far from the edges of blocks and chunks.
pub fn extents(file_len: usize, seed: u64, count: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut position = move || {
        let unit = random.choice([1, 4096, 2 * MIB]).unwrap();
        let nudge = random.choice([0, 0, 1, -1]).unwrap();
        (random.usize(..=file_len / unit) * unit).saturating_add_signed(nudge).min(file_len)
    };
    let drawn = (0..count).map(move |number| {
        let [one, other] = [position(), position()];
        (one.min(other), one.abs_diff(other) % if number % 3 == 0 { 70_000 } else { usize::MAX })
    });
    [(0, file_len), (file_len, 0), (file_len - 1, 1)].into_iter().chain(drawn)
}

/// The file by default, and by each route that works here.
fn by_each_route(path: &Path) -> Vec<File> {
    let options = File::options().write(true);
    let chosen = options.open(path).wait().unwrap();
    let routes = [Route::Plain, chosen.choice().route];
    let asked = routes.map(|route| options.route(route).open(path).wait().unwrap());
    assert_eq!(asked.each_ref().map(|file| file.choice().route), routes);
    asked.into_iter().chain([chosen]).collect()
}

fn check_reads(folder: &Path, count: usize) {
    let (path, bytes) = (folder.join("f"), noise(5 * MIB + 123, 1));
    fs::write(&path, &bytes).unwrap();
    for (seed, file) in (0..).zip(by_each_route(&path)) {
        for (number, (offset, len)) in extents(bytes.len(), seed, count).enumerate() {
            let (mut slice, mut buffer) = (vec![0u8; len], HostBuffer::<u8>::zeroed(len + 2).unwrap());
            let (start, chill) = (number % 2, || (number % 4 < 3).then(|| evict(&path)));
            chill();
            run(file.read_at(&mut slice, offset as u64)).unwrap();
            chill();
            file.read_at(&mut buffer.range_mut(start..start + len).unwrap(), offset as u64).wait().unwrap();
            assert!(slice == bytes[offset..][..len] && buffer[start..][..len] == slice, "{len} at {offset}");
            assert!(buffer[..start].iter().chain(&buffer[start + len..]).all(|&byte| byte == 0));
        }
    }
}

fn check_writes(folder: &Path, count: usize) {
    let (path, mut expected, source) = (folder.join("f"), Vec::new(), noise(5 * MIB + 200, 2));
    let buffer = HostBuffer::from_slice(&source).unwrap();
    File::create(&path).wait().unwrap();
    for (seed, file) in (10..).zip(by_each_route(&path)) {
        for (number, (offset, len)) in extents(5 * MIB + 123, seed, count).enumerate().skip(seed as usize % 2)
        {
            let part = number / 2..number / 2 + len;
            match number % 2 {
                0 => file.write_at(&buffer.range(part.clone()).unwrap(), offset as u64).wait().unwrap(),
                _ => run(file.write_at(&source[part.clone()], offset as u64)).unwrap(),
            }
            expected.resize(expected.len().max(offset + len), 0);
            expected[offset..][..len].copy_from_slice(&source[part]);
            assert!(fs::read(&path).unwrap() == expected, "{len} at {offset}");
        }
        file.sync().wait().unwrap();
    }
}

#[test]
fn any_bytes_are_read_by_any_route() {
    check_reads(folder().path(), 16);
}

#[test]
fn a_write_changes_its_own_bytes_and_no_others() {
    check_writes(folder().path(), 10);
}

#[test]
fn a_file_system_in_memory_works() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    check_reads(folder.path(), 4);
    check_writes(folder.path(), 2);
}

#[test]
fn a_batch_writes_and_then_reads_in_any_order_and_memory() {
    let (folder, bytes, mut random) = (folder(), noise(6 * MIB, 3), fastrand::Rng::with_seed(3));
    let files = ["a", "b"].map(|name| File::create(folder.path().join(name)).wait().unwrap());
    let mut cuts: Vec<_> = (0..300).map(|_| random.usize(..4 * MIB)).chain([0, 0, bytes.len()]).collect();
    cuts.sort_unstable();
    let mut parts: Vec<_> = cuts.windows(2).map(|two| two[0]..two[1]).collect();
    random.shuffle(&mut parts);
    let (mut batch, mut last) = (Batch::new(), [0u8; 5]);
    batch.read_at(&files[1], &mut last, bytes.len() as u64 - 5);
    for file in &files {
        parts.iter().for_each(|part| batch.write_at(file, &bytes[part.clone()], part.start as u64));
    }
    batch.run().wait().unwrap();
    assert!(bytes.ends_with(&last) && files.iter().all(|file| fs::read(file.path()).unwrap() == bytes));

    // These overlap, and leave gaps.
    let parts: Vec<_> = (0..200).map(|_| (random.usize(..5 * MIB), random.usize(..80_000))).collect();
    let mut slices: Vec<_> = parts.iter().map(|&(_, len)| vec![0u8; len]).collect();
    let mut buffers: Vec<_> = slices.iter().map(|zeros| HostBuffer::from_slice(zeros).unwrap()).collect();
    let mut batch = Batch::new();
    for ((&(offset, _), slice), buffer) in parts.iter().zip(&mut slices).zip(&mut buffers) {
        batch.read_at(&files[0], slice, offset as u64);
        batch.read_at(&files[usize::from(offset < MIB)], buffer, offset as u64);
    }
    files.iter().for_each(|file| evict(file.path()));
    run(batch.run()).unwrap();
    for ((&(offset, len), slice), buffer) in parts.iter().zip(&slices).zip(&buffers) {
        assert!(slice[..] == bytes[offset..][..len] && buffer[..] == slice[..]);
    }
}

#[test]
fn mistakes_name_the_file_and_the_cause() {
    let folder = folder();
    let [path, pipe] = ["data.bin", "pipe"].map(|name| folder.path().join(name));
    assert_fails(File::open(&path).wait(), &["data.bin", "No such file"]);
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    for other in [&*pipe, folder.path()] {
        assert_fails(File::open(other).wait(), &["not a regular file"]);
    }
    fs::write(&path, noise(MIB, 1)).unwrap();
    assert_fails(File::options().truncate(true).open(&path).wait(), &["unless it is opened to write"]);
    assert_fails(File::open(&path).wait().unwrap().write_at(&[1u8], 0).wait(), &["only to read"]);
    for file in by_each_route(&path) {
        for (len, offset) in [(1, MIB as u64), (MIB, 1), (3 * MIB, 0), (8, 1 << 40)] {
            assert_fails(file.read_at(&mut vec![0u8; len], offset).wait(), &["data.bin", "ends too soon"]);
        }
        assert_fails(file.read_at(&mut [0u8; 8], u64::MAX).wait(), &["no offset as large"]);
    }
    assert!(fs::read(&path).unwrap() == noise(MIB, 1));
}

#[test]
fn an_abandoned_read_writes_nothing_later_and_holds_up_no_other() {
    let (folder, bytes) = (folder(), noise(70 * MIB, 4));
    let path = folder.path().join("f");
    fs::write(&path, &bytes).unwrap();
    evict(&path);
    let file = File::open(&path).wait().unwrap();
    let (mut slice, mut buffer) = (vec![0u8; bytes.len()], HostBuffer::<u8>::zeroed(8 * MIB).unwrap());
    for fate in [Fate::Dropped, Fate::Leaked] {
        // The slice's read asks for every staging chunk that there is.
        for read in [file.read_at(&mut slice, 0), file.read_at(&mut buffer, 0)] {
            let mut read = Polled::new(read);
            read.poll();
            read.abandon(fate);
        }
        slice.fill(7);
        buffer.fill(7);
        let mut other = vec![0u8; 3 * MIB];
        run(file.read_at(&mut other, 5)).unwrap();
        assert!(
            other == bytes[5..][..3 * MIB] && slice == vec![7; bytes.len()] && slice.starts_with(&buffer)
        );
    }
}

#[test]
fn a_dropped_write_does_not_land_on_a_later_one() {
    let (folder, old) = (folder(), HostBuffer::from_slice(&vec![1u8; 16 * MIB]).unwrap());
    let file = File::create(folder.path().join("f")).wait().unwrap();
    let mut write = Polled::new(file.write_at(&old, 0));
    write.poll();
    write.abandon(Fate::Dropped);
    let last = old.len() - 3;
    file.write_at(&[2u8; 3], last as u64).wait().unwrap();
    file.sync().wait().unwrap();
    assert_eq!(fs::read(file.path()).unwrap()[last - 1..], [1, 2, 2, 2]);
}

#[test]
fn staging_does_not_grow_with_the_file() {
    alone(|folder| {
        let path = folder.join("holes");
        fs::File::create(&path).unwrap().set_len(400 * MIB as u64 + 1).unwrap();
        let (file, mut slice) = (File::open(&path).wait().unwrap(), vec![1u8; 400 * MIB]);
        let mut batch = Batch::new();
        for (number, part) in slice.chunks_mut(40 * MIB).enumerate() {
            batch.read_at(&file, part, (number * 40 * MIB + 1) as u64);
        }
        let ((), grown) = peak_growth(|| batch.run().wait().unwrap());
        assert!(grown < 128 * MIB && slice.iter().step_by(4096).all(|&byte| byte == 0), "{grown}");
    });
}

fn works_without(call: libc::c_long, folder: &Path) {
    let (rules, denied) = (BTreeMap::from([(call, vec![])]), SeccompAction::Errno(libc::EPERM as u32));
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, denied, std::env::consts::ARCH.try_into().unwrap());
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    let found = probe(folder, None).wait().unwrap();
    assert!(found.host.route == Route::Plain && found.uring_refusal.unwrap().contains("not permitted"));
    assert!(names_in(folder).is_empty());
    check_writes(folder, 1);
    check_reads(folder, 1);
    let emptied = File::options().write(true).truncate(true).route(Route::Uring).open(folder.join("f"));
    assert_fails(emptied.wait(), &["io_uring with O_DIRECT was asked for, but"]);
    assert!(folder.join("f").metadata().unwrap().len() > 0);
}

#[test]
fn plain_calls_stand_in_where_rings_are_refused() {
    alone(|folder| works_without(libc::SYS_io_uring_setup, folder));
}

#[test]
fn plain_calls_stand_in_where_submitting_is_refused() {
    alone(|folder| works_without(libc::SYS_io_uring_enter, folder));
}
