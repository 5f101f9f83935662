//! What a seed decides: the layout of a world, and the ranks' data.

use std::ops::Range;
use std::panic::{RefUnwindSafe, catch_unwind};
use std::time::Duration;

use fanfold::Element;
use fanfold_tests::seeds;
use fanfold_tests::values::difference;
use fanfold_transports::sim::{Layout, Path};
use fastrand::Rng;

/// Runs `test` for each seed of `usual`, or of `SIM_SEEDS`, and names those that fail.
pub fn for_seeds(usual: Range<u64>, test: impl Fn(&mut Rng) + RefUnwindSafe) {
    let fails = |&seed: &u64| catch_unwind(|| test(&mut Rng::with_seed(seed))).is_err();
    let failed: Vec<_> = seeds("SIM_SEEDS", usual).filter(fails).take(5).collect();
    assert!(failed.is_empty(), "the seeds {failed:?} failed: repeat seed N with SIM_SEEDS=N..N+1");
}

/// A number up to `most`, with each order of magnitude as likely as another.
pub fn up_to(random: &mut Rng, most: usize) -> usize {
    let bits = random.u32(..=most.max(1).ilog2() + 1);
    random.usize(..=most.min(1 << bits))
}

pub fn delay(random: &mut Rng, most: Duration) -> Duration {
    Duration::from_nanos(up_to(random, most.as_nanos() as usize) as u64)
}

/// A world on hosts that are even, uneven, dealt out in turn or shuffled, with links of any quality.
pub fn layout(random: &mut Rng, world: usize) -> Layout {
    let (span, kind) = (1 + up_to(random, world - 1) as u32, random.u8(..5));
    let mut uneven = 0;
    let hosts = (0..world as u32).map(|rank| match kind {
        0 => rank / span.next_power_of_two(),
        1 => rank / span,
        2 => rank % span,
        3 => random.u32(..span),
        _ => {
            uneven += u32::from(random.u32(..span) == 0);
            uneven
        }
    });
    let layout = Layout::new(hosts.collect());
    Layout { seed: random.u64(..), inside: path(random), between: path(random), ..layout }
}

fn path(random: &mut Rng) -> Path {
    Path {
        latency: delay(random, Duration::from_micros(200)),
        jitter: delay(random, Duration::from_micros(500)),
        per_message: delay(random, Duration::from_micros(5)),
        bytes_per_second: 100_000_000 << random.u32(..8),
        packet_bytes: random.usize(300..600) << random.u32(..8),
        room_bytes: random.usize(100..200) << random.u32(..14),
        // The pipeline counts on 64 KiB, and on whole elements.
        max_payload: (64 << 10) << random.u32(..4),
    }
}

/// Random bits, but for each top byte: floats are then of a similar size, so their order matters.
pub fn values<T: Element>(random: &mut Rng, count: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); count];
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
    random.fill(bytes);
    for top in bytes.iter_mut().skip(size_of::<T>() - 1).step_by(size_of::<T>()) {
        *top = *top & 0x83 | 0x3c;
    }
    values
}

#[track_caller]
pub fn assert_same<T: Element>(found: &[T], expected: &[T], what: impl std::fmt::Debug) {
    assert_eq!(difference(found, expected), None, "{what:?}");
}
