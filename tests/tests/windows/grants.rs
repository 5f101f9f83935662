//! Who may touch what, and how grants end.

use std::time::Duration;

use fanfold::{Access, DataType, Ending, Error, HostBuffer, Span, Ticket, Window, WindowError};
use fanfold_tests::polling::until;

use crate::{count, counting, hold, refusal, worlds};

#[test]
fn each_element_has_readers_or_one_writer() {
    const LEN: usize = 40;
    let (window, mut random) = (counting(LEN), fastrand::Rng::with_seed(1));
    let mut uses: Vec<(Vec<usize>, bool, Box<dyn std::fmt::Debug>)> = Vec::new();
    for _ in 0..5000 {
        if !uses.is_empty() && random.bool() {
            drop(uses.swap_remove(random.usize(..uses.len())));
        }
        let (writes, is_grant) = (random.u8(..3) == 0, random.bool());
        let pages: Vec<_> = (0..if is_grant { 3 } else { 1 })
            .map(|_| random.usize(..LEN - 6))
            .collect::<Vec<_>>()
            .into_iter()
            .map(|start| start..start + random.usize(..=6))
            .collect();
        let elements: Vec<_> = pages.iter().cloned().flatten().collect();
        let is_taken = |(index, element): (usize, &usize)| {
            writes && elements[..index].contains(element)
                || uses
                    .iter()
                    .any(|(held, held_writes, _)| (writes || *held_writes) && held.contains(element))
        };
        let conflicts = elements.iter().enumerate().any(is_taken);
        let access = if writes { Access::Write } else { Access::Read };
        let made: Result<Box<dyn std::fmt::Debug>, _> = match (is_grant, writes) {
            (true, _) => window.grant_pages(pages, access).map(|grant| Box::new(grant) as _),
            (false, true) => window.write(pages[0].clone()).map(|guard| Box::new(guard) as _),
            (false, false) => window.read(pages[0].clone()).map(|guard| Box::new(guard) as _),
        };
        match conflicts {
            true => assert!(matches!(refusal(made), WindowError::InUse { .. })),
            false => uses.push((elements, writes, made.unwrap())),
        }
    }
    drop(uses);
    assert_eq!(window.into_inner().unwrap()[..], count(0..LEN));
}

#[test]
fn the_owner_keeps_what_it_has_not_granted_and_never_gets_what_it_leaked() {
    for comms in worlds(2) {
        let window = counting(12);
        let grant = window.grant_pages([8..10, 2..4], Access::Write).unwrap();
        let remote = hold(&comms, 1, &grant);
        std::mem::forget(grant);
        window.write(4..8).unwrap().fill(0);
        assert_eq!(refusal(window.read(3..5)), WindowError::InUse { start: 3, end: 5 });
        drop(window.into_inner().unwrap_err());
        // The memory outlives the window, and is not handed to the next buffer of its size.
        let next = HostBuffer::<u32>::zeroed(12).unwrap();
        remote.put(&[70, 71], 1).wait().unwrap();
        let mut seen = [0; 4];
        remote.get(&mut seen, 0).wait().unwrap();
        assert_eq!((seen, &next[..]), ([8, 70, 71, 3], &[0; 12][..]));
    }
}

#[test]
fn a_window_gives_its_buffer_back_where_it_was() {
    let buffer = HostBuffer::<u32>::zeroed(100).unwrap();
    let address = buffer.as_ptr();
    let window = Window::new(buffer).unwrap();
    let grant = window.grant(.., Access::Write).unwrap();
    let own = grant.open().unwrap();
    own.put(&[5], 99).wait().unwrap();
    grant.revoke().wait().unwrap();
    let buffer = window.into_inner().unwrap();
    assert_eq!((buffer.as_ptr(), buffer[99]), (address, 5));
    assert_eq!(refusal(own.put(&[6], 99).wait()), WindowError::Revoked);
}

#[test]
fn a_refused_access_changes_nothing_and_the_next_one_works() {
    for comms in worlds(2) {
        let window = Window::new(HostBuffer::from_slice(&[1u64; 16]).unwrap()).unwrap();
        let grants = [window.grant(2..6, Access::Write).unwrap(), window.grant(8..12, Access::Read).unwrap()];
        let [writable, readable] = grants.each_ref().map(|grant| hold(&comms, 1, grant));
        let outside = |start, end| WindowError::OutOfRange { start, end, len: 4 };
        assert_eq!(refusal(writable.put(&[9, 9], 3).wait()), outside(3, 5));
        assert_eq!(refusal(writable.put(&[9], usize::MAX).wait()), outside(usize::MAX, usize::MAX));
        assert_eq!(refusal(writable.put(&[9], 1 << 61).wait()), outside(1 << 61, (1 << 61) + 1));
        assert_eq!(refusal(readable.get(&mut [0; 5], 0).wait()), outside(0, 5));
        assert_eq!(refusal(writable.fetch_add(4, 1).wait()), outside(4, 5));
        let span = |local, remote| Span { local, remote, len: 1 };
        assert_eq!(refusal(writable.put_spans(&[9], &[span(0, 0), span(0, 4)]).wait()), outside(4, 5));
        let beyond_data = writable.put_spans(&[9], &[span(0, 0), span(1, 1)]).wait();
        assert_eq!(beyond_data, Err(Error::Range { start: 1, end: 2, len: 1 }));
        let too_many = writable.put_spans(&[9], &vec![span(0, 0); (1 << 20) + 1]).wait();
        assert!(matches!(refusal(too_many), WindowError::TooManyRanges { .. }));
        assert_eq!(refusal(readable.put(&[9], 0).wait()), WindowError::ReadOnly);
        assert_eq!(refusal(readable.compare_swap(0, 1, 9).wait()), WindowError::ReadOnly);
        assert_eq!(writable.compare_swap(3, 7, 9).wait(), Ok(1));
        assert_eq!(
            window.grant(9..17, Access::Read).err(),
            Some(Error::Range { start: 9, end: 17, len: 16 })
        );

        grants[0].revoke().wait().unwrap();
        // The same elements are granted again, which must not let the old handle in.
        let again = window.grant(2..6, Access::Write).unwrap();
        let _holder = hold(&comms, 1, &again);
        assert_eq!(refusal(writable.put(&[9], 0).wait()), WindowError::Revoked);
        let large = HostBuffer::from_slice(&[9; 4]).unwrap();
        assert_eq!(refusal(writable.put(&large, 0).wait()), WindowError::Revoked);
        assert_eq!(refusal(writable.get(&mut [], 0).wait()), WindowError::Revoked);
        assert_eq!(refusal(writable.fetch_add(0, 1).wait()), WindowError::Revoked);
        assert_eq!(refusal(writable.notify(0).wait()), WindowError::Revoked);
        again.revoke().wait().unwrap();
        readable.get(&mut [0; 4], 0).wait().unwrap();
        assert_eq!(window.read(..).unwrap()[..], [1; 16]);
    }
}

#[test]
fn a_ticket_opens_again_and_again_but_only_for_its_holder() {
    for (comms, others) in worlds(3).zip(worlds(2)) {
        let window = counting(4);
        let grant = window.grant(.., Access::Read).unwrap();
        let sent = postcard::to_stdvec(&comms[0].ticket(&grant, 1).unwrap()).unwrap();
        assert!(sent.len() <= 40);
        let ticket: Ticket<u32> = postcard::from_bytes(&sent).unwrap();
        for _ in 0..2 {
            let mut seen = [0; 4];
            comms[1].open(&ticket).wait().unwrap().get(&mut seen, 0).wait().unwrap();
            assert_eq!(seen, [0, 1, 2, 3]);
        }
        for stranger in [&comms[0], &comms[2], &others[0], &others[1]] {
            assert_eq!(refusal(stranger.open(&ticket).wait()), WindowError::Foreign);
        }
        let mistyped: Ticket<f32> = postcard::from_bytes(&sent).unwrap();
        let wrong_type = WindowError::Type { granted: DataType::U32, wanted: DataType::F32 };
        assert_eq!(refusal(comms[1].open(&mistyped).wait()), wrong_type);
        assert_eq!(comms[0].ticket(&grant, 3), Err(Error::RankOutsideWorld { rank: 3, world: 3 }));
        drop(grant);
        assert_eq!(refusal(comms[1].open(&ticket).wait()), WindowError::Revoked);
    }
}

#[test]
fn a_grant_expires_with_nobody_polling() {
    for comms in worlds(2) {
        let window = counting(4);
        let grant = window.grant(.., Access::Write).unwrap();
        grant.expire_after(Duration::MAX).unwrap();
        let remote = hold(&comms, 1, &grant);
        remote.put(&[9], 0).wait().unwrap();
        grant.expire_after(Duration::from_millis(5)).unwrap();
        until(|| window.write(..).is_ok());
        assert_eq!(refusal(remote.put(&[8], 0).wait()), WindowError::Revoked);
        assert_eq!(grant.revoke().wait(), Ok(Ending::Expired));
        assert_eq!(refusal(grant.notified().wait()), WindowError::Revoked);
        assert_eq!(refusal(comms[0].ticket(&grant, 1)), WindowError::Revoked);
    }
}

#[test]
fn a_renewal_that_succeeds_holds_however_late_it_comes() {
    let window = counting(1);
    for round in 0..300 {
        let grant = window.grant(.., Access::Read).unwrap();
        grant.expire_after(Duration::ZERO).unwrap();
        // Timers ring on the millisecond.
        std::thread::sleep(Duration::from_micros(4 * round));
        let expected = match grant.expire_after(Duration::from_secs(1000)) {
            Ok(()) => Ending::Revoked,
            Err(_) => Ending::Expired,
        };
        std::thread::sleep(Duration::from_micros(100));
        assert_eq!(grant.revoke().wait(), Ok(expected));
    }
}

#[test]
fn a_grant_lasts_until_its_last_holder_has_finished_or_gone() {
    for comms in worlds(4) {
        let window = counting(4);
        let grant = window.grant(.., Access::Write).unwrap();
        let [first, second, third] = [1, 2, 3].map(|holder| hold(&comms, holder, &grant));
        let buffer = HostBuffer::from_slice(&[9]).unwrap();
        first.clone().finish().wait().unwrap();
        assert_eq!(refusal(first.put(&buffer, 0).wait()), WindowError::Revoked);
        assert_eq!(refusal(comms[0].ticket(&grant, 1)), WindowError::Revoked);
        comms[2].close().wait().unwrap();
        assert!(matches!(grant.notified().wait(), Err(Error::PeerGone { rank: 2, .. })));
        until(|| second.get(&mut [0], 0).wait() == Err(Error::Closed));
        third.put(&buffer, 3).wait().unwrap();
        assert!(window.read(..).is_err());
        third.finish().wait().unwrap();
        assert!(matches!(grant.returned().wait(), Ok(Ending::HolderGone(Error::PeerGone { rank: 2, .. }))));
        assert_eq!(window.read(..).unwrap()[..], [0, 1, 2, 9]);
        let late = window.grant(.., Access::Read).unwrap();
        assert!(matches!(comms[0].ticket(&late, 2), Err(Error::PeerGone { rank: 2, .. })));
    }
}

#[test]
fn unread_notices_are_bounded_and_none_is_lost() {
    let (comms, window) = (worlds(1).next().unwrap(), counting(1));
    let grant = window.grant(.., Access::Read).unwrap();
    let remote = hold(&comms, 0, &grant);
    let taken = (0..).take_while(|&value| remote.notify(value).wait().is_ok()).count();
    assert_eq!(refusal(remote.notify(0).wait()), WindowError::UnreadNotices { most: taken });
    grant.revoke().wait().unwrap();
    assert!(std::iter::from_fn(|| Some(grant.notified().wait().ok()?.value)).eq(0..taken as u64));
}

#[test]
fn once_revoked_nothing_writes_however_busy_the_holders_were() {
    const LEN: usize = 150_000;
    for comms in worlds(2) {
        let window = counting(LEN);
        for round in 0..12 {
            let grant = window.grant(.., Access::Write).unwrap();
            let remote = hold(&comms, 1, &grant);
            std::thread::scope(|scope| {
                for len in [1, LEN] {
                    let (remote, data) = (&remote, HostBuffer::from_slice(&vec![!0; len]).unwrap());
                    scope.spawn(move || {
                        let failure =
                            std::iter::repeat_with(|| remote.put(&data, 0).wait()).find(Result::is_err);
                        assert_eq!(refusal(failure.unwrap()), WindowError::Revoked);
                    });
                }
                std::thread::sleep(Duration::from_micros(300 * round));
                grant.revoke().wait().unwrap();
                window.write(..).unwrap().fill(0);
            });
            assert!(window.read(..).unwrap()[..] == [0; LEN]);
        }
    }
}
