//! Buffers, ranges and loans.

use fanfold::{DeviceBuffer, Gpu};
use fanfold_actors::gpu::{DeviceRegion, DeviceStorage, GpuActor};
use fanfold_core::{DataType, Error, ReduceOp};
use fanfold_tests::assert_fails;

use super::{download, reduce, upload};

pub fn buffers_and_ranges_copy_both_ways() {
    let gpu = Gpu::open(0).unwrap();
    assert!(gpu.ordinal() == 0 && !gpu.name().is_empty());

    let mut x = DeviceBuffer::<i16>::zeroed(&gpu, 6).unwrap();
    assert_eq!(x.to_vec().unwrap(), [0; 6]);
    x.copy_from_slice(&[1, 2, 3, 4, 5, 6]).unwrap();
    x.range_mut(1..5).unwrap().range_mut(2..).unwrap().copy_from_slice(&[-4, -5]).unwrap();
    assert_eq!(x.to_vec().unwrap(), [1, 2, 3, -4, -5, 6]);
    let mut pair = [0; 2];
    x.range(1..).unwrap().range(1..=2).unwrap().copy_to_slice(&mut pair).unwrap();
    assert_eq!(pair, [3, -4]);
    assert_eq!(x.range(6..6).unwrap().to_vec().unwrap(), [0; 0]);

    assert_eq!(DeviceBuffer::from_slice(&gpu, &[1.5, -2.0]).unwrap().to_vec().unwrap(), [1.5, -2.0]);
    let empty = DeviceBuffer::<f64>::zeroed(&gpu, 0).unwrap();
    assert!(empty.is_empty() && empty.to_vec().unwrap().is_empty());
}

pub fn bad_requests_are_errors() {
    for ordinal in [Gpu::count(), 1 << 32, usize::MAX] {
        assert_fails(Gpu::open(ordinal), &format!("GPU {ordinal}: there is no such GPU"));
    }
    let gpu = Gpu::open(0).unwrap();
    for len in [1 << 40, usize::MAX] {
        assert!(matches!(DeviceBuffer::<f32>::zeroed(&gpu, len), Err(Error::OutOfMemory { .. })));
    }

    let mut x = DeviceBuffer::<f32>::zeroed(&gpu, 4).unwrap();
    assert_eq!(x.range(2..5).unwrap_err(), Error::Range { start: 2, end: 5, len: 4 });
    assert_eq!(x.range_mut(5..).unwrap_err(), Error::Range { start: 5, end: 4, len: 4 });
    assert_eq!(x.range(1..3).unwrap().range(..3).unwrap_err(), Error::Range { start: 0, end: 3, len: 2 });
    assert_fails(x.range(..=usize::MAX), "is not inside");
    assert_fails(x.copy_from_slice(&[1.0]), "4 elements on a GPU and 1 on the host");
    assert_fails(x.copy_to_slice(&mut [0.0; 5]), "4 elements on a GPU and 5 on the host");
    assert_eq!(x.to_vec().unwrap(), [0.0; 4]);
}

pub fn a_token_lasts_as_long_as_its_loan() {
    let region = upload(&GpuActor::open(0).unwrap(), &[7u8]);
    let (settled, dropped) = (region.lend(true), region.lend(false));
    let tokens = [settled.token(), dropped.token()];
    let claimed = tokens.map(|token| [DeviceRegion::claim(token).unwrap()]);
    assert_eq!(download::<u8>(&claimed[0][0]), [7]);
    assert_fails(reduce(DataType::U8, ReduceOp::Sum, 0, 0..1, &claimed[0], &claimed[1]), "writable");

    settled.settle();
    drop(dropped);
    assert!(tokens.iter().all(|&token| DeviceRegion::claim(token).is_none()));
}

pub fn a_buffer_moves_only_while_a_borrower_could_interfere() {
    let gpu = GpuActor::open(0).unwrap();
    for writable in [false, true] {
        for ending in ["settled", "dropped", "leaked"] {
            let mut storage = DeviceStorage::from_bytes(&gpu, &[1, 2]).unwrap();
            let old = storage.region_mut(0..1).unwrap();
            let loan = old.lend(writable);
            match ending {
                "settled" => loan.settle(),
                "dropped" => drop(loan),
                _ => std::mem::forget(loan),
            }

            let read = storage.region(0..2).unwrap();
            old.write(&[3]).unwrap();
            let moved = writable && ending != "settled";
            assert_eq!(download::<u8>(&read), [if moved { 1 } else { 3 }, 2], "{writable}, {ending}");

            storage.region_mut(0..1).unwrap().write(&[4]).unwrap();
            assert_eq!(download::<u8>(&storage.region(0..2).unwrap()), [4, 2]);
            let moved = ending != "settled";
            assert_eq!(download::<u8>(&old), [if moved { 3 } else { 4 }], "{writable}, {ending}");
        }
    }
}
