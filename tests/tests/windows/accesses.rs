//! Puts, gets, notices and atomics that succeed.

use std::ops::Range;

use fanfold::{Access, Communicator, Data, DataMut, Ending, Exposable, HostBuffer, Span, Window};
use fanfold_tests::ranks::{assert_works, run};
use futures::future::try_join_all;

use crate::{builder, count, counting, hold, transports, worlds};

#[test]
fn puts_and_gets_of_any_length_touch_just_their_elements() {
    for comms in worlds(2) {
        // Rank 0 is its own holder. The longest is beyond what a link carries without grants.
        for (holder, len) in
            [1, 0].into_iter().flat_map(|holder| [0, 1, 3, 5000, 140_001, 2_500_001].map(|len| (holder, len)))
        {
            let window = counting(len + 20);
            let grant = window.grant(7..len + 15, Access::Write).unwrap();
            let remote = hold(&comms, holder, &grant);
            let mut seen = vec![0; len];
            remote.get(&mut seen, 3).wait().unwrap();
            assert!(seen == count(10..len + 10));
            let mut buffer = HostBuffer::from_slice(&count(99..len + 99)).unwrap();
            remote.put(&buffer, 5).wait().unwrap();
            remote.get(&mut buffer, 4).wait().unwrap();
            assert_eq!(grant.revoke().wait(), Ok(Ending::Revoked));
            let expected = [count(0..12), count(99..len + 99), count(len + 12..len + 20)].concat();
            assert!(buffer[..] == expected[11..len + 11] && window.read(..).unwrap()[..] == expected);
        }
    }
}

/// Disjoint ranges of up to `longest` elements, shuffled.
fn scatter(random: &mut fastrand::Rng, count: usize, longest: usize) -> Vec<Range<usize>> {
    let mut end = 0;
    let mut ranges: Vec<_> = (0..count)
        .map(|_| {
            let start = end + random.usize(..3);
            end = start + random.usize(..=longest);
            start..end
        })
        .collect();
    random.shuffle(&mut ranges);
    ranges
}

/// Scattered pages, and spans from scattered ranges to ranges that straddle them.
pub struct Lists {
    pub pages: Vec<Range<usize>>,
    pub spans: Vec<Span>,
    /// Of the window and of the caller's data.
    pub len: usize,
}

impl Lists {
    pub fn draw(seed: u64, count: usize, longest: usize) -> Self {
        let random = &mut fastrand::Rng::with_seed(seed);
        let (pages, mut local) = (scatter(random, count, longest), 0);
        let granted = pages.iter().map(Range::len).sum();
        let ranges = scatter(random, count, longest).into_iter().filter(|range| range.end <= granted);
        let spans = ranges.map(|range| {
            local += range.len() + 1;
            Span { local: local - range.len(), remote: range.start, len: range.len() }
        });
        Self { spans: spans.collect(), pages, len: count * (longest + 3) }
    }

    /// Gets and then puts the spans, with a window that is [`counting`], and checks both ends.
    pub fn exchange<D: Data<u32> + DataMut<u32>>(
        &self,
        comms: &[Communicator],
        holder: usize,
        window: Window<impl Exposable<Element = u32>>,
        make: impl Fn(&[u32]) -> D,
        read: impl Fn(&D) -> Vec<u32>,
    ) {
        let grant = window.grant_pages(self.pages.clone(), Access::Write).unwrap();
        let remote = hold(comms, holder, &grant);
        let values = count(1 << 30..(1 << 30) + self.len);
        let (mut got, mut put) = (vec![0; self.len], count(0..self.len));
        let (source, mut seen) = (make(&values), make(&got));
        remote.get_spans(&mut seen, &self.spans).wait().unwrap();
        remote.put_spans(&source, &self.spans).wait().unwrap();
        grant.revoke().wait().unwrap();
        let positions: Vec<_> = self.pages.iter().cloned().flatten().collect();
        for span in &self.spans {
            for (local, &position) in (span.local..).zip(&positions[span.remote..][..span.len]) {
                (got[local], put[position]) = (position as u32, values[local]);
            }
        }
        assert!(read(&seen) == got && window.read(..).unwrap().to_vec().unwrap() == put);
    }
}

pub fn on_host(values: &[u32]) -> HostBuffer<u32> {
    HostBuffer::from_slice(values).unwrap()
}

pub fn from_host(buffer: &HostBuffer<u32>) -> Vec<u32> {
    buffer.to_vec()
}

#[test]
fn lists_of_scattered_spans_reach_scattered_pages() {
    for comms in worlds(2) {
        for (seed, (pages, longest)) in (0..).zip([(5000, 3), (3000, 300), (12, 60_000), (1, 50)]) {
            let lists = Lists::draw(seed, pages, longest);
            lists.exchange(&comms, 1, counting(lists.len), on_host, from_host);
        }
    }
}

#[test]
fn a_list_too_large_for_the_cache_touches_just_its_bytes() {
    let lists = Lists::draw(7, 500, 48_000);
    assert!(lists.spans.iter().map(|span| span.len).sum::<usize>() > 8 << 20);
    let pattern = |period: u8| (1..=period).collect::<Vec<_>>().repeat(lists.len / period as usize + 1);
    let (before, source) = (pattern(251), HostBuffer::from_slice(&pattern(241)).unwrap());
    let mut granted: Vec<u8> =
        lists.pages.iter().map(|page| &before[page.clone()]).collect::<Vec<_>>().concat();
    let (mut got, mut put) = (vec![0; lists.len], before.clone());
    for &Span { local, remote, len } in &lists.spans {
        got[local..][..len].copy_from_slice(&granted[remote..][..len]);
        granted[remote..][..len].copy_from_slice(&source[local..][..len]);
    }
    let mut rest = &granted[..];
    lists
        .pages
        .iter()
        .for_each(|page| put[page.clone()].copy_from_slice(rest.split_off(..page.len()).unwrap()));
    for comms in worlds(2).take(2) {
        let window = Window::new(HostBuffer::from_slice(&before).unwrap()).unwrap();
        let grant = window.grant_pages(lists.pages.clone(), Access::Write).unwrap();
        let (remote, mut seen) = (hold(&comms, 1, &grant), vec![0; lists.len]);
        remote.get_spans(&mut seen, &lists.spans).wait().unwrap();
        remote.put_spans(&source, &lists.spans).wait().unwrap();
        grant.revoke().wait().unwrap();
        assert!(seen == got && window.read(..).unwrap()[..] == put);
    }
}

#[test]
fn a_notice_comes_after_the_data_and_in_order() {
    const LEN: usize = 200_000;
    for comms in worlds(2) {
        let window = counting(8 * LEN);
        let grant = window.grant(.., Access::Write).unwrap();
        let (remote, own) = (hold(&comms, 1, &grant), grant.open().unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for part in 0..8 {
                    remote.put(&vec![!0 - part as u32; LEN], part * LEN).wait().unwrap();
                    remote.notify(part as u64).wait().unwrap();
                }
                remote.finish().wait().unwrap();
            });
            let mut last = [0];
            for part in 0..8 {
                let notice = grant.notified().wait().unwrap();
                assert_eq!((notice.from, notice.value), (1, part as u64));
                if own.get(&mut last, (part + 1) * LEN - 1).wait().is_err() {
                    grant.returned().wait().unwrap();
                    last[0] = window.read(..).unwrap()[(part + 1) * LEN - 1];
                }
                assert_eq!(last, [!0 - part as u32]);
            }
        });
        assert_eq!(grant.returned().wait(), Ok(Ending::Finished));
    }
}

#[test]
fn atomics_are_atomic_among_holders_on_different_transports() {
    const ROUNDS: u64 = 300;
    let window = Window::new(HostBuffer::<u64>::zeroed(4).unwrap()).unwrap();
    let grant = window.grant_pages([3..4, 1..2], Access::Write).unwrap();
    let mut remotes = vec![grant.open().unwrap()];
    let worlds: Vec<_> =
        transports().iter().map(|transport| builder(transport).local(2).wait().unwrap()).collect();
    remotes.extend(worlds.iter().map(|comms| hold(comms, 1, &grant)));
    let mut seen: Vec<u64> = std::thread::scope(|scope| {
        let threads: Vec<_> = (remotes.iter())
            .map(|remote| {
                scope.spawn(move || {
                    let round = |_| {
                        let mut guess = 0;
                        while let held = remote.compare_swap(1, guess, guess + 2).wait().unwrap()
                            && held != guess
                        {
                            guess = held;
                        }
                        std::thread::yield_now();
                        remote.fetch_add(0, 1).wait().unwrap()
                    };
                    (0..ROUNDS).map(round).collect::<Vec<_>>()
                })
            })
            .collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    seen.sort_unstable();
    let total = ROUNDS * remotes.len() as u64;
    assert!(seen.into_iter().eq(0..total));
    grant.revoke().wait().unwrap();
    assert_eq!(window.read(..).unwrap()[..], [0, 2 * total, 0, total]);
}

#[test]
fn many_accesses_run_at_once_both_ways_beside_collectives() {
    const LEN: usize = 40_000;
    for comms in worlds(2) {
        let windows = [counting(100 * LEN), counting(100 * LEN)];
        let grants = windows.each_ref().map(|window| window.grant(.., Access::Write).unwrap());
        let remotes = [0, 1].map(|owner| {
            let ticket = comms[owner].ticket(&grants[owner], 1 - owner).unwrap();
            comms[1 - owner].open(&ticket).wait().unwrap()
        });
        let turn_round = async |index: usize| {
            let (remote, at, mut part) = (&remotes[index % 2], index / 2 * LEN, vec![0; LEN]);
            remote.get(&mut part, at).await?;
            part.reverse();
            remote.put(&part, at).await
        };
        std::thread::scope(|scope| {
            scope.spawn(|| (0..20).for_each(|_| assert_works(&comms)));
            run(try_join_all((0..200).map(turn_round))).unwrap();
        });
        let mut expected = count(0..100 * LEN);
        expected.chunks_mut(LEN).for_each(<[u32]>::reverse);
        for (window, grant) in windows.iter().zip(grants) {
            grant.revoke().wait().unwrap();
            assert!(window.read(..).unwrap()[..] == expected);
        }
    }
}

#[test]
fn a_holder_that_is_no_neighbour_gets_its_link_on_first_use() {
    for comms in worlds(12).take(2) {
        let window = counting(10);
        let grant = window.grant(.., Access::Read).unwrap();
        let mut seen = [0; 10];
        hold(&comms, 11, &grant).get(&mut seen, 0).wait().unwrap();
        assert_eq!(seen[..], count(0..10));
    }
}
