//! Every instruction set of this CPU against the reference, bit for bit.

use bytemuck::{cast_slice, pod_collect_to_vec, pod_read_unaligned};
use fanfold_core::ReduceOp::{Avg, Max, Min, Prod, Sum};
use fanfold_core::Width::{self, Partial};
use fanfold_core::plan::MAX_OPERANDS;
use fanfold_core::reduce::reference::{reduce, same_bits};
use fanfold_core::reduce::{InstructionSet, Kernel, Source};
use fanfold_core::{
    DataType, Element, Error, F8E4M3, F8E5M2, MAX_WORLD, ReduceOp, View, ViewMut, bf16, f16, with_element,
};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

fn rng() -> TestRng {
    TestRng::deterministic_rng(RngAlgorithm::XorShift)
}

fn below(rng: &mut TestRng, end: usize) -> usize {
    rng.next_u32() as usize % end
}

fn every_type_and_operator() -> impl Iterator<Item = (DataType, ReduceOp)> {
    let pairs = DataType::ALL.iter().flat_map(|&dtype| ReduceOp::ALL.iter().map(move |&op| (dtype, op)));
    pairs.filter(|&(dtype, op)| op.check(dtype).is_ok())
}

fn kernels<T: Element>(op: ReduceOp, world: usize) -> impl Iterator<Item = (InstructionSet, Kernel)> {
    InstructionSet::available()
        .map(move |set| (set, Kernel::with_instruction_set(set, T::TYPE, op, world).unwrap()))
}

/// Any bits, extremes (zeros, denormals, infinities, NaNs), and floats near enough to 1 that the order
/// of combining them shows.
fn values<T: Element>(rng: &mut TestRng, count: usize) -> Vec<T> {
    let bits = 8 * size_of::<T>();
    let mut value = |index: usize| {
        let random = rng.next_u64();
        let high_ones = (u64::MAX << (63 - below(rng, 12))) >> 1;
        let sign = random & 1 << 63;
        let aligned = match index % 4 {
            0 => random,
            1 => {
                sign | ([0, high_ones][below(rng, 2)]
                    .wrapping_add((below(rng, 3) as u64).wrapping_sub(1) << (64 - bits)))
            }
            _ => sign | ((1 << 62) - (1 << 57) + (random >> 6 & u64::MAX >> 6)),
        };
        pod_read_unaligned(&(aligned >> (64 - bits)).to_le_bytes()[..size_of::<T>()])
    };
    (0..count).map(|index| value(index + count)).collect()
}

fn expected<T: Element>(op: ReduceOp, ranks: &[Vec<T>]) -> Vec<T> {
    (0..ranks[0].len()).map(|i| reduce(op, &ranks.iter().map(|rank| rank[i]).collect::<Vec<_>>())).collect()
}

#[track_caller]
fn assert_same<T: Element>(actual: &[u8], expected: &[T], case: impl std::fmt::Debug) {
    let actual: Vec<T> = pod_collect_to_vec(actual);
    assert_eq!(actual.len(), expected.len());
    if let Some(i) = (0..actual.len()).find(|&i| !same_bits(actual[i], expected[i])) {
        panic!("{case:?}: value {i} of {} is {:?}, not {:?}", actual.len(), actual[i], expected[i]);
    }
}

/// Reduces `sources` into a new buffer.
fn run<T: Element>(kernel: Kernel, count: usize, sources: &[(&[u8], Width)], width: Width) -> Vec<u8> {
    let sources: Vec<_> =
        sources.iter().map(|&(bytes, width)| Source { bytes: bytes.into(), width }).collect();
    let mut result = vec![0; count * T::TYPE.size_at(width)];
    kernel.reduce(count, &sources, &[ViewMut::from(&mut result[..])], width);
    result
}

fn check<T: Element>(op: ReduceOp, ranks: &[Vec<T>]) {
    let expected = expected(op, ranks);
    let sources: Vec<_> = ranks.iter().map(|rank| (cast_slice(rank), Width::Element)).collect();
    for (set, kernel) in kernels::<T>(op, ranks.len()) {
        assert_same(&run::<T>(kernel, expected.len(), &sources, Width::Element), &expected, (set, kernel));
    }
}

#[test]
fn two_sources_of_every_short_length() {
    let rng = &mut rng();
    for (dtype, op) in every_type_and_operator() {
        for count in 0..=140 {
            with_element!(dtype, T => check::<T>(op, &[values(rng, count), values(rng, count)]));
        }
    }
}

/// Lays sources and targets out at odd addresses, some targets over sources, and checks every byte.
fn check_layout<T: Element>(rng: &mut TestRng, op: ReduceOp, sources: usize, targets: usize, count: usize) {
    let ranks: Vec<Vec<T>> = (0..sources).map(|_| values(rng, count)).collect();
    let expected = expected(op, &ranks);
    let bytes = count * size_of::<T>();
    let starts: Vec<_> = (0..2 * MAX_OPERANDS).map(|i| i * (bytes + 128) + 1 + below(rng, 64)).collect();
    let mut before = vec![0xa5; 2 * MAX_OPERANDS * (bytes + 128)];
    for (rank, &start) in ranks.iter().zip(&starts) {
        before[start..][..bytes].copy_from_slice(cast_slice(rank));
    }
    let targets: Vec<_> = (0..targets).map(|_| starts[below(rng, sources + targets)]).collect();

    for (set, kernel) in kernels::<T>(op, sources) {
        let mut after = before.clone();
        let memory = ViewMut::from(&mut after[..]);
        let source = |&start| Source { bytes: *memory.skip(start), width: Width::Element };
        let sources: Vec<_> = starts[..sources].iter().map(source).collect();
        let views: Vec<_> = targets.iter().map(|&start| memory.skip(start)).collect();
        kernel.reduce(count, &sources, &views, Width::Element);

        let mut rest = after.clone();
        for &start in &targets {
            assert_same(&after[start..][..bytes], &expected, (set, kernel, &targets));
            rest[start..][..bytes].copy_from_slice(&before[start..][..bytes]);
        }
        assert!(rest == before, "{set:?} {kernel:?} wrote outside its targets");
    }
}

#[test]
fn any_number_of_sources_and_targets_unaligned_and_in_place() {
    let rng = &mut rng();
    for (dtype, op) in every_type_and_operator() {
        for sources in 1..=MAX_OPERANDS {
            let several_batches = 4200 / dtype.size_at(Partial);
            for (targets, count) in [(1, 77), (2, 3), (2, 131), (3 + below(rng, 6), several_batches)] {
                with_element!(dtype, T => check_layout::<T>(rng, op, sources, targets, count));
            }
        }
    }
}

/// Reduces a subtree as a plan might: in up to eight runs of ranks, each a smaller subtree.
fn staged<T: Element>(rng: &mut TestRng, kernel: Kernel, ranks: &[Vec<T>], width: Width) -> Vec<u8> {
    let run_length = ranks.len().div_ceil(2 + below(rng, MAX_OPERANDS - 1)).next_power_of_two();
    let runs: Vec<_> = ranks
        .chunks(run_length)
        .map(|run| match run {
            [rank] if ranks.len() == 1 || below(rng, 4) > 0 => (cast_slice(rank).to_vec(), Width::Element),
            _ => (staged(rng, kernel, run, Partial), Partial),
        })
        .collect();
    let sources: Vec<_> = runs.iter().map(|(bytes, width)| (&bytes[..], *width)).collect();
    run::<T>(kernel, ranks[0].len(), &sources, width)
}

#[test]
fn partial_results_of_subtrees_combine_into_the_same_bits() {
    let rng = &mut rng();
    for (dtype, op) in every_type_and_operator() {
        for (world, count) in
            [(1, 601), (2, 43), (3, 601), (4, 75), (5, 1), (7, 43), (13, 75), (21, 43), (300, 19)]
        {
            with_element!(dtype, T => {
                let ranks: Vec<Vec<T>> = (0..world).map(|_| values(rng, count)).collect();
                let expected = expected(op, &ranks);
                for (set, kernel) in kernels::<T>(op, world) {
                    assert_same(&staged(rng, kernel, &ranks, Width::Element), &expected, (set, kernel));
                    let partial = staged(rng, kernel, &ranks, Partial);
                    let finished = run::<T>(kernel, count, &[(&partial, Partial)], Width::Element);
                    assert_same(&finished, &expected, (set, kernel));
                }
            });
        }
    }
}

#[test]
fn every_pair_of_bytes() {
    let a: Vec<u8> = (0..=u16::MAX).map(|pair| pair as u8).collect();
    let b: Vec<u8> = (0..=u16::MAX).map(|pair| (pair >> 8) as u8).collect();
    for (dtype, op) in
        every_type_and_operator().filter(|(dtype, op)| dtype.size() == 1 && (dtype.is_float() || *op == Avg))
    {
        with_element!(dtype, T => check::<T>(op, &[pod_collect_to_vec(&a), pod_collect_to_vec(&b)]));
    }
}

#[test]
fn every_16_bit_float_with_itself_and_with_others() {
    let all: Vec<u16> = (0..=u16::MAX).collect();
    let others =
        [all.clone(), all.iter().map(|bits| bits.wrapping_add(1)).collect(), values(&mut rng(), all.len())];
    for other in &others {
        for op in [Sum, Prod, Min, Max, Avg] {
            check::<f16>(op, &[pod_collect_to_vec(&all), pod_collect_to_vec(other)]);
            check::<bf16>(op, &[pod_collect_to_vec(&all), pod_collect_to_vec(other)]);
        }
    }
}

/// Widens every element, and rounds every f32 whose last 12 bits are 0, 1 or all ones: every value and
/// every tie of each format, with the nearest f32 on either side.
fn check_conversions<T: Element>(widen: fn(T) -> f32, round: fn(f32) -> T) {
    let narrow: Vec<T> = pod_collect_to_vec(&(0..=u16::MAX).collect::<Vec<_>>());
    let widened: Vec<f32> = narrow.iter().map(|&value| widen(value)).collect();
    let wide: Vec<f32> =
        (0..1 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low))).collect();
    let rounded: Vec<T> = wide.iter().map(|&value| round(value)).collect();
    for (set, kernel) in kernels::<T>(Sum, 1) {
        let actual = run::<T>(kernel, narrow.len(), &[(cast_slice(&narrow), Width::Element)], Partial);
        assert_same(&actual, &widened, (set, kernel));
        let actual = run::<T>(kernel, wide.len(), &[(cast_slice(&wide), Partial)], Width::Element);
        assert_same(&actual, &rounded, (set, kernel));
    }
}

#[test]
fn conversions_match_the_element_types_own() {
    check_conversions(f16::to_f32, f16::from_f32);
    check_conversions(bf16::to_f32, bf16::from_f32);
    check_conversions(|value| F8E4M3::to_f32(&value), F8E4M3::from_f32);
    check_conversions(|value| F8E5M2::to_f32(&value), F8E5M2::from_f32);
}

#[test]
fn integer_averages_are_exact_around_multiples_of_any_world() {
    macro_rules! check {
        ($($type:ty)*) => {$(
            for world in [1, 2, 3, 7, 127, 128, 255, 256, 257, 32_767, 32_768, MAX_WORLD - 1, MAX_WORLD] {
                let divisor = world as i128;
                let multiples = [<$type>::MIN as i128 / divisor, 0, 1, <$type>::MAX as i128 / divisor];
                let around = |k: i128| (-20..20).map(move |d| (k * divisor + d) as $type);
                let sums: Vec<_> = multiples.into_iter().flat_map(around).collect();
                let expected: Vec<_> = sums.iter().map(|&sum| (sum as i128 / divisor) as $type).collect();
                for (set, kernel) in kernels::<$type>(Avg, world) {
                    let source = (cast_slice(&sums), Partial);
                    let actual = run::<$type>(kernel, sums.len(), &[source], Width::Element);
                    assert_same(&actual, &expected, (set, kernel));
                }
            }
        )*};
    }
    check!(i8 i16 i32 i64 u8 u16 u32 u64);
}

/// A stray access, even a read or a write of the same bytes, ends this test with SIGSEGV.
#[test]
fn nothing_outside_the_count_is_touched() {
    let page = rustix::param::page_size();
    // SAFETY: the mapping is new, and only its middle page is opened and viewed.
    let (mapping, memory) = unsafe {
        let mapping =
            mmap_anonymous(std::ptr::null_mut(), 3 * page, ProtFlags::empty(), MapFlags::PRIVATE).unwrap();
        mprotect(mapping.byte_add(page), page, MprotectFlags::READ | MprotectFlags::WRITE).unwrap();
        (mapping, ViewMut::from_raw(mapping.byte_add(page).cast(), page))
    };
    for (dtype, op) in every_type_and_operator() {
        for set in InstructionSet::available() {
            let kernel = Kernel::with_instruction_set(set, dtype, op, 3).unwrap();
            for (count, from, to) in (0..70)
                .flat_map(|n| [Width::Element, Partial].map(|w| [(n, w, Width::Element), (n, w, Partial)]))
                .flatten()
            {
                let edges = |width| [memory, memory.skip(page - count * dtype.size_at(width))];
                let sources = edges(from).map(|edge| Source { bytes: *edge, width: from });
                kernel.reduce(count, &sources, &edges(to), to);
                kernel.reduce(count, &sources[1..], &edges(to), to);
            }
        }
    }
    let mut bytes = Vec::new();
    memory.append_to(&mut bytes);
    assert!(bytes.iter().all(|&byte| byte == 0), "every operator turns zeros into zeros");
    // SAFETY: no view of the mapping is used again.
    unsafe { munmap(mapping, 3 * page).unwrap() };
}

#[test]
fn impossible_kernels_are_refused() {
    for &dtype in DataType::ALL {
        for &op in ReduceOp::ALL {
            assert_eq!(Kernel::new(dtype, op, 2).err(), op.check(dtype).err());
        }
    }
    for world in [0, MAX_WORLD + 1, usize::MAX] {
        assert!(matches!(Kernel::new(DataType::I32, Avg, world), Err(Error::Unsupported { .. })));
    }
}

#[test]
fn short_views_and_wrong_numbers_of_them_panic() {
    let panics = |count: usize, sources: &[usize], targets: &[usize], width| {
        std::panic::catch_unwind(|| {
            let (input, mut output) = ([0_u8; 16], [0_u8; 16]);
            let (input, output) = (View::from(&input[..]), ViewMut::from(&mut output[..]));
            let sources: Vec<_> =
                sources.iter().map(|&len| Source { bytes: input.part(0, len), width }).collect();
            let targets: Vec<_> = targets.iter().map(|&len| output.part(0, len)).collect();
            Kernel::new(DataType::F16, Sum, 2).unwrap().reduce(count, &sources, &targets, width);
        })
        .is_err()
    };
    for (width, enough) in [(Width::Element, 8), (Partial, 16)] {
        assert!(!panics(4, &[enough; 2], &[enough; 2], width));
        for short in 0..4 {
            let mut lengths = [enough; 4];
            lengths[short] -= 1;
            assert!(panics(4, &lengths[..2], &lengths[2..], width));
        }
        assert!(panics(1 << 63, &[enough; 2], &[enough], width));
        for (sources, targets) in [(0, 1), (2, 0), (MAX_OPERANDS + 1, 1), (2, MAX_OPERANDS + 1)] {
            assert!(panics(4, &vec![enough; sources], &vec![enough; targets], width));
        }
    }
}

#[test]
fn a_kernel_is_small_and_can_be_shared() {
    fn size<T: Copy + Send + Sync>() -> usize {
        size_of::<T>()
    }
    assert!(size::<Kernel>() <= 16);
}
