//! Accesses that are dropped or leaked at each of their yield points.

use fanfold::{Access, Error, HostBuffer, WindowError};
use fanfold_tests::polling::{Fate, Polled, at_each_yield_point, until};
use fanfold_tests::ranks::assert_works;

use crate::{count, counting, hold, refusal, worlds};

/// Polls `future` up to `polls` times, abandons it, and says whether it had resolved.
pub fn abandon<T>(future: impl Future<Output = Result<T, Error>> + Unpin, polls: usize, fate: Fate) -> bool {
    let mut polled = Polled::new(future);
    (0..polls).any(|_| polled.poll());
    polled.abandon(fate).map(|outcome| outcome.unwrap()).is_some()
}

#[test]
fn an_abandoned_put_or_get_blocks_nothing_and_touches_nothing_later() {
    for (fate, len) in [(Fate::Dropped, 10), (Fate::Dropped, 1_200_000), (Fate::Leaked, 1_200_000)] {
        for comms in worlds(2) {
            let (window, zeros) = (counting(len), vec![0; len]);
            let mut data = HostBuffer::zeroed(len).unwrap();
            at_each_yield_point(4, |polls| {
                let grant = window.grant(.., Access::Write).unwrap();
                let remote = hold(&comms, 1, &grant);
                data.fill(7);
                let is_put = abandon(remote.put(&data, 0), polls, fate);
                let is_got = abandon(remote.get(&mut data, 0), polls, fate);
                data.fill(0);
                remote.get(&mut [0; 3], 0).wait().unwrap();
                grant.revoke().wait().unwrap();
                window.write(..).unwrap().fill(0);
                assert_eq!(refusal(remote.notify(0).wait()), WindowError::Revoked);
                assert!(window.read(..).unwrap()[..] == zeros && data[..] == zeros);
                is_put && is_got
            });
            assert_works(&comms);
        }
    }
}

#[test]
fn a_dropped_put_never_delivers_what_its_buffer_holds_later() {
    const LEN: usize = 1_100_000;
    for comms in worlds(2).take(2) {
        let (window, mut data) = (counting(LEN), HostBuffer::zeroed(LEN).unwrap());
        at_each_yield_point(4, |polls| {
            let grant = window.grant(.., Access::Write).unwrap();
            let remote = hold(&comms, 1, &grant);
            data.fill(7);
            let is_put = abandon(remote.put(&data, 0), polls, Fate::Dropped);
            data.fill(!0);
            remote.finish().wait().unwrap();
            grant.returned().wait().unwrap();
            assert!(!window.read(..).unwrap().contains(&!0));
            is_put
        });
    }
}

#[test]
fn dropped_accesses_leave_nothing_behind_on_the_link() {
    const LEN: usize = 100_000;
    for comms in worlds(2) {
        let window = counting(LEN);
        let grant = window.grant(.., Access::Read).unwrap();
        let (ticket, mut data) = (comms[0].ticket(&grant, 1).unwrap(), vec![0; LEN]);
        let remote = comms[1].open(&ticket).wait().unwrap();
        // Their answers add up to several times the link's budget.
        for round in 0..100 {
            abandon(remote.get(&mut data, 0), round % 4, Fate::Dropped);
            abandon(comms[1].open(&ticket), round % 4, Fate::Dropped);
        }
        remote.get(&mut data, 0).wait().unwrap();
        assert!(data == count(0..LEN));
        // This needs half of the budget, since nobody receives it.
        comms[0].send(&vec![0u8; 3 << 20], 1).wait().unwrap();
    }
}

#[test]
fn an_abandoned_atomic_or_notice_counts_once_or_not_at_all() {
    for comms in worlds(2) {
        let window = fanfold::Window::new(HostBuffer::<u64>::zeroed(1).unwrap()).unwrap();
        let grant = window.grant(.., Access::Write).unwrap();
        let remote = hold(&comms, 1, &grant);
        let (mut added, mut notified) = (0, Vec::new());
        for trial in 0..30 {
            added |= u64::from(abandon(remote.fetch_add(0, 1 << (2 * trial)), trial / 2, Fate::Dropped))
                << (2 * trial);
            notified.extend(
                abandon(remote.notify(trial as u64), trial / 2, Fate::Dropped).then_some(trial as u64),
            );
        }
        remote.finish().wait().unwrap();
        grant.returned().wait().unwrap();
        let sum = window.read(..).unwrap()[0];
        assert_eq!((sum & added, sum & 0xaaaa_aaaa_aaaa_aaaa), (added, 0));
        let notices: Vec<_> = std::iter::from_fn(|| Some(grant.notified().wait().ok()?.value)).collect();
        assert!(notices.is_sorted_by(|a, b| a < b) && notified.iter().all(|value| notices.contains(value)));
    }
}

#[test]
fn the_pages_of_a_dropped_grant_come_back_by_themselves() {
    for comms in worlds(2) {
        let (window, data) = (counting(1_200_000), vec![1; 1_200_000]);
        let grant = window.grant(.., Access::Write).unwrap();
        let remote = hold(&comms, 1, &grant);
        let mut put = Polled::new(remote.put(&data, 0));
        assert!(!put.poll());
        drop(grant);
        until(|| window.write(..).is_ok());
        until(|| put.poll());
        assert_eq!(refusal(put.output.unwrap()), WindowError::Revoked);
    }
}
