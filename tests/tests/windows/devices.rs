//! Windows and data in device memory, on the stand-in driver.

use std::time::Duration;

use cudarc::driver::CudaContext;
use fanfold::{Access, Communicator, DeviceBuffer, Ending, Error, Gpu, Span, Window, WindowError};
use fanfold_tests::driver::{self, StandIn};
use fanfold_tests::polling::{Fate, Polled, at_each_yield_point, until};
use rustix::process::Signal;

use crate::abandoned::abandon;
use crate::accesses::{Lists, from_host, on_host};
use crate::processes::{receive_ticket, send_ticket, with_child};
use crate::{count, counting, hold, refusal, transports, worlds};

/// More than the chunks that are in flight at once.
const LONG: usize = 1_100_000;

fn gpu(ordinal: usize) -> Gpu {
    driver::load();
    Gpu::open(ordinal).unwrap()
}

fn on(gpu: &Gpu, values: &[u32]) -> DeviceBuffer<u32> {
    DeviceBuffer::from_slice(gpu, values).unwrap()
}

fn counting_on(gpu: &Gpu, len: usize) -> Window<DeviceBuffer<u32>> {
    Window::new(on(gpu, &count(0..len))).unwrap()
}

#[test]
fn lists_move_between_every_kind_of_memory() {
    let (own, near, far) = (gpu(0), gpu(1), gpu(StandIn::pair()[0].0));
    let from_device = |device: &DeviceBuffer<u32>| device.to_vec().unwrap();
    let long = Lists {
        pages: std::iter::once(3..LONG + 3).collect(),
        spans: vec![Span { local: 1, remote: 0, len: LONG }],
        len: LONG + 5,
    };
    let lists = [Lists::draw(1, 100, 9), Lists::draw(2, 6, 2000), long];
    for comms in worlds(2).take(2) {
        for (lists, holder) in lists.iter().flat_map(|lists| [(lists, 0), (lists, 1)]) {
            let window = || counting_on(&own, lists.len);
            lists.exchange(&comms, holder, window(), on_host, from_host);
            lists.exchange(&comms, holder, counting(lists.len), |values| on(&near, values), from_device);
            for data in [&near, &far] {
                lists.exchange(&comms, holder, window(), |values| on(data, values), from_device);
            }
        }
    }
}

#[test]
fn atomics_on_a_gpu_are_atomic_even_when_dropped() {
    const ROUNDS: u64 = 40;
    for comms in worlds(2).take(2) {
        let window = Window::new(DeviceBuffer::<u64>::zeroed(&gpu(0), 3).unwrap()).unwrap();
        let grant = window.grant(1.., Access::Write).unwrap();
        let remotes = [grant.open().unwrap(), hold(&comms, 1, &grant)];
        std::thread::scope(|scope| {
            for remote in &remotes {
                scope.spawn(|| {
                    for round in 0..ROUNDS {
                        abandon(remote.fetch_add(0, 1 << 32), round as usize % 4, Fate::Dropped);
                        remote.fetch_add(0, 1).wait().unwrap();
                    }
                });
            }
        });
        assert_eq!(remotes[1].compare_swap(1, 1, 5).wait(), Ok(0));
        assert_eq!(remotes[1].compare_swap(1, 0, 6).wait(), Ok(0));
        grant.revoke().wait().unwrap();
        let words = window.read(..).unwrap().to_vec().unwrap();
        assert_eq!([words[0], words[1] % (1 << 32), words[2]], [0, 2 * ROUNDS, 6]);
    }
}

#[test]
fn the_owner_and_its_calls_use_the_rest_of_a_device_window() {
    let (comms, window) = (worlds(2).next().unwrap(), counting_on(&gpu(0), 8));
    let grant = window.grant(..2, Access::Write).unwrap();
    let mut source = window.write(6..).unwrap();
    assert_eq!(refusal(source.store(&[1])), WindowError::Length { given: 1, len: 2 });
    source.store(&[60, 70]).unwrap();
    let remote = hold(&comms, 1, &grant);
    remote.get(&mut window.write(2..4).unwrap(), 0).wait().unwrap();
    remote.put(&source, 0).wait().unwrap();
    drop(source);
    grant.revoke().wait().unwrap();
    assert_eq!(window.into_inner().unwrap().to_vec().unwrap(), [60, 70, 0, 1, 4, 5, 60, 70]);
}

#[test]
fn an_abandoned_access_keeps_no_pages_and_touches_nothing_later() {
    let (gpu, zeros) = (gpu(0), vec![0; LONG]);
    for comms in worlds(2).take(2) {
        for (holder, fate) in [(0, Fate::Leaked), (1, Fate::Leaked), (1, Fate::Dropped)] {
            let (window, mut data, mut host) = (counting_on(&gpu, LONG), on(&gpu, &zeros), vec![7; LONG]);
            let mut trials = 0;
            at_each_yield_point(2, |polls| {
                let grant = window.grant(.., Access::Write).unwrap();
                let remote = hold(&comms, holder, &grant);
                abandon(remote.put(&host, 0), polls, fate);
                abandon(remote.get(&mut host, 0), polls, fate);
                abandon(remote.put(&data, 0), polls, fate);
                abandon(remote.get(&mut data, 0), polls, fate);
                data.copy_from_slice(&zeros).unwrap();
                grant.revoke().wait().unwrap();
                window.write(..).unwrap().store(&zeros).unwrap();
                assert_eq!(refusal(remote.get(&mut on(&gpu, &[0]), 0).wait()), WindowError::Revoked);
                assert!(
                    window.read(..).unwrap().to_vec().unwrap() == zeros && data.to_vec().unwrap() == zeros
                );
                trials += 1;
                trials == 3
            });
        }
    }
}

#[test]
fn gpus_that_reach_each_other_copy_once_on_the_one_that_receives() {
    let (comms, [owners, holders]) = (worlds(2).next().unwrap(), StandIn::pair());
    let (window, mut data) = (counting_on(&gpu(owners.0), LONG), on(&gpu(holders.0), &vec![0; LONG]));
    let grant = window.grant(.., Access::Write).unwrap();
    let remote = hold(&comms, 1, &grant);
    let work = || [owners, holders].map(|gpu| gpu.copies() + gpu.launches());
    // Cards do it all.
    let each = u64::from(transports()[0] != "rdma");
    let [owner, holder] = work();
    remote.get(&mut data, 0).wait().unwrap();
    assert_eq!(work(), [owner, holder + each]);
    remote.put(&data, 0).wait().unwrap();
    assert_eq!(work(), [owner + each, holder + each]);
}

#[test]
fn the_application_queues_work_of_its_own_on_a_guard() {
    let window = counting_on(&gpu(0), 6);
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    stream.memcpy_dtod(&window.read(..2).unwrap(), &mut window.write(4..).unwrap()).unwrap();
    let (grant, mut seen) = (window.grant(3.., Access::Read).unwrap(), [0; 3]);
    grant.open().unwrap().get(&mut seen, 0).wait().unwrap();
    assert_eq!(seen, [3, 0, 1]);
}

/// Two spans, which take a kernel, and only kernels can be paused.
const APART: [Span; 2] = [Span { local: 0, remote: 0, len: 1 }, Span { local: 1, remote: 2, len: 1 }];

#[test]
fn pages_come_back_only_once_the_gpu_has_written_them() {
    for comms in worlds(2).take(2) {
        let [stand_in, _] = StandIn::pair();
        let window = counting_on(&gpu(stand_in.0), 4);
        let grant = window.grant(.., Access::Write).unwrap();
        let (remote, launches) = (hold(&comms, 1, &grant), stand_in.launches());
        stand_in.pause();
        let mut put = Polled::new(remote.put_spans(&[8, 9], &APART));
        until(|| put.poll() || stand_in.launches() > launches);
        let mut revoke = Polled::new(grant.revoke());
        until(|| put.poll());
        std::thread::sleep(Duration::from_millis(20));
        assert!(!revoke.poll() && window.read(..).is_err());
        stand_in.resume();
        assert_eq!(grant.returned().wait(), Ok(Ending::Revoked));
        assert_eq!(window.read(..).unwrap().to_vec().unwrap(), [8, 1, 9, 3]);
    }
}

#[test]
fn a_gpu_that_fails_is_named_to_both_ends() {
    let (comms, [stand_in, _]) = (worlds(2).next().unwrap(), StandIn::pair());
    let window = counting_on(&gpu(stand_in.0), 4);
    let grant = window.grant(.., Access::Write).unwrap();
    let remote = hold(&comms, 1, &grant);
    stand_in.fault_next();
    for failure in [remote.put_spans(&[8, 9], &APART).wait().err(), grant.revoke().wait().err()] {
        assert!(matches!(failure, Some(Error::Gpu { ordinal, .. }) if ordinal == stand_in.0), "{failure:?}");
    }
}

#[test]
fn a_holder_in_another_process_keeps_no_device_pages_when_it_is_stopped() {
    let reverse_and_go_on = |comm: &Communicator| {
        let (gpu, ticket) = (gpu(1), receive_ticket(comm).unwrap());
        let (remote, mut data) = (comm.open(&ticket).wait().unwrap(), on(&gpu, &vec![0; ticket.len()]));
        remote.get(&mut data, 0).wait().unwrap();
        let reversed = on(&gpu, &data.to_vec().unwrap().into_iter().rev().collect::<Vec<_>>());
        remote.put(&reversed, 0).wait().unwrap();
        remote.notify(0).wait().unwrap();
        let failure = std::iter::repeat_with(|| remote.put(&reversed, 0).wait()).find(Result::is_err);
        assert_eq!(refusal(failure.unwrap()), WindowError::Revoked);
        assert_eq!(refusal(remote.get(&mut data, 0).wait()), WindowError::Revoked);
        comm.send(&[0u8], 0).wait().unwrap();
    };
    with_child(reverse_and_go_on, |_, comm, holder| {
        let (window, zeros) = (counting_on(&gpu(0), 100_000), vec![0; 100_000]);
        let grant = window.grant(.., Access::Write).unwrap();
        send_ticket(comm, &grant);
        grant.notified().wait().unwrap();
        let mut seen = zeros.clone();
        grant.open().unwrap().get(&mut seen, 0).wait().unwrap();
        assert!(seen.into_iter().eq((0..100_000).rev()));
        holder.stop();
        grant.revoke().wait().unwrap();
        window.write(..).unwrap().store(&zeros).unwrap();
        holder.signal(Signal::CONT);
        comm.recv(&mut [0u8], 1).wait().unwrap();
        assert!(window.read(..).unwrap().to_vec().unwrap() == zeros);
    });
}
