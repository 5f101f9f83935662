//! Files, the page cache, and what this process has asked of memory and disks.

use std::fs;
use std::path::Path;

/// `len` bytes that depend on `seed` and on their position.
pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut words = vec![0u64; len.div_ceil(8)];
    let mut word = seed;
    for slot in &mut words {
        word = word.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        *slot = word ^ word >> 32;
    }
    bytemuck::cast_slice(&words)[..len].to_vec()
}

/// Takes a file out of the page cache.
pub fn evict(path: &Path) {
    let file = fs::File::open(path).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

/// The number after `key` in `/proc/self/FILE`.
pub fn counter(file: &str, key: &str) -> usize {
    let text = fs::read_to_string(Path::new("/proc/self").join(file)).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.trim_matches(|it: char| !it.is_ascii_digit()).parse().unwrap()
}

/// Runs `work`, and also returns the most bytes by which this process's resident memory grew meanwhile.
pub fn peak_growth<R>(work: impl FnOnce() -> R) -> (R, usize) {
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = counter("status", "VmRSS");
    let outcome = work();
    (outcome, counter("status", "VmHWM").saturating_sub(before) << 10)
}
