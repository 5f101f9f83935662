//! All-reduce on device buffers, through a communicator.

use fanfold::{DeviceBuffer, Element, Error, Gpu, ReduceOp, bf16};
use fanfold_core::reduce::reference;
use fanfold_tests::polling::{Fate, Polled, at_each_yield_point, until};
use fanfold_tests::ranks::{assert_works, each, in_worlds, lanes, worlds};
use fanfold_tests::values::{assert_same, draw, numbers, sum_of_numbers};

use super::assert_fails;

fn on_gpu<T: Element>(values: &[T]) -> DeviceBuffer<T> {
    DeviceBuffer::from_slice(&Gpu::open(0).unwrap(), values).unwrap()
}

fn reduces<T: Element>(comms: &[fanfold::Communicator], op: ReduceOp, count: usize) {
    let values = draw::<T>(comms.len(), count);
    let column = |position| values.iter().map(|own: &Vec<T>| own[position]).collect::<Vec<_>>();
    let expected: Vec<_> = (0..count).map(|position| reference::reduce(op, &column(position))).collect();
    each(comms.to_vec(), async |comm| {
        let mut x = on_gpu(&values[comm.rank()]);
        let mut y = DeviceBuffer::zeroed(x.gpu(), count).unwrap();
        comm.all_reduce_into(&x, &mut y).op(op).await.unwrap();
        assert_same(&x.to_vec().unwrap(), &values[comm.rank()]);
        assert_same(&y.to_vec().unwrap(), &expected);
        comm.all_reduce(&mut x).op(op).wait().unwrap();
        assert_same(&x.to_vec().unwrap(), &expected);
    });
}

pub fn device_buffers_all_reduce_in_place_or_not() {
    for comms in worlds([1, 2, 3, 8]) {
        for count in [0, 1, 700] {
            reduces::<f32>(&comms, ReduceOp::Sum, count);
        }
        reduces::<bf16>(&comms, ReduceOp::Avg, 333);
        reduces::<i64>(&comms, ReduceOp::Min, 65);
    }
}

pub fn device_ranges_leave_the_rest_alone() {
    in_worlds([3], async |comm| {
        let margin = vec![7; comm.rank() + 1];
        let mut x = on_gpu(&[&margin[..], &numbers(comm.rank(), 500), &margin].concat());
        comm.all_reduce(&mut x.range_mut(margin.len()..margin.len() + 500).unwrap()).await.unwrap();
        assert_same(&x.to_vec().unwrap(), &[&margin[..], &sum_of_numbers(0..3, 500), &margin].concat());
    });
}

pub fn a_call_that_is_dropped_or_leaked_leaves_its_buffer_alone() {
    const COUNT: usize = 300;
    for comms in worlds([2]) {
        let mut id = 0;
        for fate in [Fate::Dropped, Fate::Leaked] {
            at_each_yield_point(4, |polls| {
                id += 1;
                let (lanes, [mut x, mut y]) =
                    (lanes(&comms, id), [0, 1].map(|rank| on_gpu(&numbers(rank, COUNT))));
                let mut own = Polled::new(lanes[0].all_reduce(&mut x));
                let mut other = Polled::new(lanes[1].all_reduce(&mut y));
                for _ in 0..polls {
                    other.poll();
                    own.poll();
                }
                let outcome = own.abandon(fate);
                x.copy_from_slice(&[7; COUNT]).unwrap();
                if fate == Fate::Leaked && outcome.is_none() {
                    (0..100).any(|_| other.poll());
                } else {
                    until(|| other.poll());
                }
                match other.abandon(Fate::Dropped) {
                    Some(Ok(())) => assert_same(&y.to_vec().unwrap(), &sum_of_numbers(0..2, COUNT)),
                    Some(Err(error)) => assert_eq!((error, &outcome), (Error::Cancelled { rank: 0 }, &None)),
                    None => {}
                }
                // Reading waits for any kernel on that rank's stream.
                y.to_vec().unwrap();
                assert_works(&comms);
                assert_same(&x.to_vec().unwrap(), &[7; COUNT]);
                outcome.map(Result::unwrap).is_some()
            });
        }
    }
}

pub fn mixing_host_and_device_is_an_error() {
    in_worlds([2], async |comm| {
        let mut host = fanfold::HostBuffer::<f32>::zeroed(1000).unwrap();
        let mut device = on_gpu(&host);
        let advice = "copy the data to a HostBuffer";
        assert_fails(comm.all_reduce_into(&host, &mut device).await, advice);
        assert_fails(comm.all_gather_in_place(&mut device).await, advice);
        assert_fails(comm.send(&device, 0).await, advice);
        assert_fails(comm.recv(&mut device, 0).await, advice);
        assert_fails(comm.lane(1).broadcast(&mut device, 0).await, advice);
        assert_fails(comm.lane(2).all_reduce(&mut device).scale(2.0).await, advice);
        for (id, is_buffer) in [(3, true), (4, false)] {
            let lane = comm.lane(id);
            let outcome = match comm.rank() {
                0 => lane.all_reduce(&mut device).await,
                _ if is_buffer => lane.all_reduce(&mut host).await,
                _ => lane.all_reduce(&mut host[..]).await,
            };
            assert_fails(outcome, "rank 1's data is not in a device buffer");
        }
        comm.barrier().await.unwrap();
    });
}
