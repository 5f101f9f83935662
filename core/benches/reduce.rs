//! Times the reduction kernels: `cargo bench -p fanfold-core`.
//!
//! GB/s counts the bytes of one source, as an all-reduce's bandwidth does.

use std::hint::black_box;
use std::time::{Duration, Instant};

use fanfold_core::reduce::{InstructionSet, Kernel, Source};
use fanfold_core::{DataType, ReduceOp, ViewMut, Width};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    op: ReduceOp,
    bytes: usize,
    sources: usize,
    targets: usize,
    /// How far the buffers start past a cache line.
    skew: usize,
}

const SUM: Case = Case { name: "8 KiB", op: ReduceOp::Sum, bytes: 8 * KIB, sources: 2, targets: 1, skew: 0 };
const IN_L2: Case = Case { name: "128 KiB", bytes: 128 * KIB, ..SUM };
const CASES: &[Case] = &[
    SUM,
    IN_L2,
    Case { name: "64 MiB", bytes: 64 * MIB, ..SUM },
    Case { name: "skewed", skew: 16, ..IN_L2 },
    Case { name: "2 to 2", targets: 2, ..IN_L2 },
    Case { name: "4 to 1", sources: 4, ..IN_L2 },
    Case { name: "8 to 8", sources: 8, targets: 8, bytes: 32 * KIB, ..SUM },
    Case { name: "prod", op: ReduceOp::Prod, ..IN_L2 },
    Case { name: "max", op: ReduceOp::Max, ..IN_L2 },
    Case { name: "avg", op: ReduceOp::Avg, ..IN_L2 },
];
/// Sources and elements of the calls that are timed in nanoseconds.
const SHORT: [(usize, usize); 4] = [(2, 2), (2, 15), (2, 63), (8, 2)];

fn main() {
    println!("GB/s of one source, then ns for sources x elements. Unless named: sum, 2 to 1, 128 KiB.");
    // These bytes are ordinary numbers in every type: neither denormal nor NaN.
    let mut memory = vec![0x3c_u8; 193 * MIB];
    for set in InstructionSet::available() {
        print!("\n{:8}", set.name());
        CASES.iter().for_each(|case| print!("{:>8}", case.name));
        SHORT.iter().for_each(|(sources, count)| print!("{:>9}", format!("{sources}x{count} ns")));
        println!();
        for &dtype in DataType::ALL {
            print!("{:8}", dtype.name());
            for case in CASES {
                print!("{:8.1}", case.bytes as f64 / nanoseconds(set, dtype, case, &mut memory));
            }
            for (sources, count) in SHORT {
                let case = Case { bytes: count * dtype.size(), sources, ..SUM };
                print!("{:9.1}", nanoseconds(set, dtype, &case, &mut memory));
            }
            println!();
        }
    }
}

/// The time of one call, looking up the kernel included, in the fastest of several batches.
fn nanoseconds(set: InstructionSet, dtype: DataType, case: &Case, memory: &mut [u8]) -> f64 {
    let start = memory.as_ptr().align_offset(64) + case.skew;
    let memory = ViewMut::from(memory).skip(start);
    let buffer = |index: usize| memory.part(index * case.bytes.next_multiple_of(64), case.bytes);
    let sources: Vec<_> =
        (0..case.sources).map(|i| Source { bytes: *buffer(i), width: Width::Element }).collect();
    let targets: Vec<_> = (0..case.targets).map(|i| buffer(case.sources + i)).collect();
    let count = case.bytes / dtype.size();

    let calls = (MIB / case.bytes).clamp(1, 10_000);
    let began = Instant::now();
    let mut fastest = Duration::MAX;
    while began.elapsed() < Duration::from_millis(8) {
        let batch = Instant::now();
        for _ in 0..calls {
            let kernel = Kernel::with_instruction_set(set, black_box(dtype), case.op, case.sources).unwrap();
            kernel.reduce(count, black_box(&sources), &targets, Width::Element);
        }
        fastest = fastest.min(batch.elapsed());
    }
    fastest.as_secs_f64() * 1e9 / calls as f64
}
