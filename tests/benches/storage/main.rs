//! Times files and checkpoints, each case in turn with `fio` on the same file.
//!
//!     cargo bench -p fanfold-tests --bench storage_bench -- [FOLDER [WORD...]]
//!
//! It runs the cases whose names hold one of the words. `--gpu FILE` instead prints the seconds that
//! loading the checkpoint onto GPU 0 takes, for `tests/storage/load_on_gpu.py`.

mod cases;
mod peer;

use std::path::Path;
use std::time::Instant;

use fanfold::storage::Checkpoint;
use fanfold::{DeviceBuffer, Gpu};
use fanfold_tests::files::evict;
use fanfold_tests::ranks::run;

use self::peer::Fio;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROUNDS: usize = 5;

struct Bench<'a> {
    folder: &'a Path,
    words: &'a [String],
}

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let (folder, words) = match &arguments[..] {
        [flag, file] if flag == "--gpu" => return load_on_gpu(file),
        [folder, words @ ..] => (&**folder, words),
        [] => (env!("CARGO_TARGET_TMPDIR"), &[][..]),
    };
    let folder = tempfile::tempdir_in(folder)?;
    println!("{:<44} {:>7} {:>7} {:>6}", "case", "GB/s", "fio", "ratio");
    cases::all(&Bench { folder: folder.path(), words })
}

impl Bench<'_> {
    fn wants(&self, name: &str) -> bool {
        self.words.is_empty() || self.words.iter().any(|word| name.contains(word))
    }

    /// Prints the medians for `work`, which moves `bytes` of the file at `path`, starting cold.
    fn time<T>(
        &self,
        name: &str,
        (path, bytes, fio): (&Path, usize, Fio),
        mut work: impl AsyncFnMut() -> fanfold::Result<T>,
    ) -> Result {
        let [mut own, mut peer, mut ratios] = [const { Vec::new() }; _];
        for round in 0..ROUNDS {
            evict(path);
            let started = Instant::now();
            let seconds = run(work()).map(|_kept| started.elapsed().as_secs_f64())?;
            own.push(bytes as f64 / seconds);
            evict(path);
            peer.push(fio.bytes_per_second(path)?);
            ratios.push(own[round] / peer[round]);
        }
        let [own, peer, ratio] = [own, peer, ratios].map(|mut figures| {
            figures.sort_by(f64::total_cmp);
            figures[ROUNDS / 2]
        });
        println!("{name:<44} {:>7.2} {:>7.2} {ratio:>6.2}", own / 1e9, peer / 1e9);
        Ok(())
    }
}

/// Opening and allocating are timed, as they are part of the peer's `load_file`.
fn load_on_gpu(path: &str) -> Result {
    let gpu = Gpu::open(0)?;
    drop(DeviceBuffer::<u8>::zeroed(&gpu, 1)?);
    let started = Instant::now();
    let checkpoint = Checkpoint::open(path).wait()?;
    let buffers = checkpoint.tensors().map(|tensor| DeviceBuffer::<u8>::zeroed(&gpu, tensor.len_bytes()));
    let mut buffers = buffers.collect::<fanfold::Result<Vec<_>>>()?;
    let mut load = checkpoint.batch();
    checkpoint.tensors().zip(&mut buffers).for_each(|(tensor, buffer)| load.tensor(tensor.name(), buffer));
    load.read().wait()?;
    let seconds = started.elapsed().as_secs_f64();

    let mut sum = 0;
    for buffer in &buffers {
        sum += buffer.to_vec()?.into_iter().map(u64::from).sum::<u64>();
    }
    let file = checkpoint.files().first().ok_or("the checkpoint has no files")?;
    println!("{seconds} {sum} {}", file.device_choice(&gpu).wait()?.route);
    Ok(())
}
