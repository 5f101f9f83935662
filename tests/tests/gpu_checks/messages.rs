//! Messages on the caller's stream, and the collectives that are made of them.

use std::time::Duration;

use fanfold::{DeviceBuffer, Error, ReduceOp};
use fanfold_tests::assert_fails;
use fanfold_tests::ranks::run;
use fanfold_tests::values::{assert_same, numbers, sum_of_numbers};

use super::streams::{ROUTES, Rank, Route, assert_spoiled, ranks, ranks_within};

/// Fills a buffer, and must be left wherever a call should not write.
const GUARD: u32 = 0x3a3a_3a3a;

/// A rank's numbers, and as many guards.
fn ends(rank: &Rank, count: usize) -> [DeviceBuffer<u32>; 2] {
    [numbers(rank.ordered.rank(), count), vec![GUARD; count]].map(|values| rank.buffer(&values))
}

pub fn messages_go_round_a_ring_of_streams() {
    const COUNTS: [usize; 5] = [0, 1, 701, 7002, 200_003];
    for (size, route) in ROUTES.into_iter().flat_map(|route| [1, 2, 3].map(|size| (size, route))) {
        let ranks = ranks(size, route);
        let mut buffers: Vec<_> =
            ranks.iter().map(|rank| COUNTS.map(|count| ends(rank, count + size))).collect();
        for (rank, (Rank { ordered, .. }, buffers)) in ranks.iter().zip(&mut buffers).enumerate() {
            for (count, [x, y]) in COUNTS.into_iter().zip(buffers) {
                let (x, y) = (&x.range(..count).unwrap(), &mut y.range_mut(rank..rank + count).unwrap());
                ordered.send_recv(x, (rank + 1) % size, y, (rank + size - 1) % size).unwrap();
            }
        }
        for (rank, buffers) in buffers.iter().enumerate() {
            ranks[rank].outcome().unwrap();
            for (count, [_, y]) in COUNTS.into_iter().zip(buffers) {
                let sent = numbers((rank + size - 1) % size, count);
                assert_same(
                    &y.to_vec().unwrap(),
                    &[vec![GUARD; rank], sent, vec![GUARD; size - rank]].concat(),
                );
            }
        }
    }
}

/// Rank 2 has no part in the messages, so it writes its next tiles to rank 1 while those pass.
pub fn messages_and_collectives_keep_out_of_each_others_way() {
    const COUNT: usize = 100_000;
    for route in ROUTES {
        let ranks = ranks(3, route);
        let mut buffers = [2, 1, 0].map(|rank| (rank, [0; 3].map(|_| ends(&ranks[rank], COUNT))));
        for (rank, steps) in &mut buffers {
            let ordered = &ranks[*rank].ordered;
            for [x, y] in steps {
                match rank {
                    0 => ordered.send(x, 1).unwrap(),
                    1 => ordered.recv(y, 0).unwrap(),
                    _ => {}
                }
                ordered.broadcast(x, 2).and_then(|()| ordered.barrier()).unwrap();
            }
        }
        for (rank, steps) in &buffers {
            ranks[*rank].outcome().unwrap();
            for [x, y] in steps {
                assert_same(&x.to_vec().unwrap(), &numbers(2, COUNT));
                assert_same(
                    &y.to_vec().unwrap(),
                    &if *rank == 1 { numbers(0, COUNT) } else { vec![GUARD; COUNT] },
                );
            }
        }
    }
}

pub fn a_send_and_a_receive_in_one_call_do_not_wait_for_each_other() {
    // More than the stages hold, and than a link's budget.
    for (route, count) in [(Route::TwoGpus, 400_000), (Route::Network, 3_300_000)] {
        let ranks = ranks(2, route);
        for sends_first in [false, true] {
            let [[x, mut y], [z, mut w]] = [0, 1].map(|rank| ends(&ranks[rank], count));
            ranks[0].ordered.send_recv(&x, 1, &mut y, 1).unwrap();
            for sends in [sends_first, !sends_first] {
                if sends { ranks[1].ordered.send(&z, 0) } else { ranks[1].ordered.recv(&mut w, 0) }.unwrap();
            }
            ranks.iter().for_each(|rank| rank.outcome().unwrap());
            assert_same(&y.to_vec().unwrap(), &numbers(1, count));
            assert_same(&w.to_vec().unwrap(), &numbers(0, count));
        }
    }
}

pub fn a_pipeline_goes_on_when_its_first_stage_has_closed() {
    for route in ROUTES {
        let ranks = ranks(3, route);
        let [[x, _], [_, mut y], [_, mut z]] = [0, 1, 2].map(|rank| ends(&ranks[rank], 100));
        ranks[0].ordered.send(&x, 1).unwrap();
        ranks[1].ordered.recv(&mut y, 0).unwrap();
        run(ranks[0].ordered.close()).unwrap();
        // Long enough for the others to hear of it.
        std::thread::sleep(Duration::from_millis(150));
        ranks[1].ordered.send(&y, 2).unwrap();
        ranks[2].ordered.recv(&mut z, 1).unwrap();
        ranks[1..].iter().for_each(|rank| rank.outcome().unwrap());
        assert_same(&z.to_vec().unwrap(), &numbers(0, 100));
        assert_fails(ranks[1].ordered.recv(&mut y, 0).and_then(|()| ranks[1].outcome()), "rank 0");
    }
}

pub fn ends_of_a_message_that_disagree_are_told_so() {
    for route in [Route::TwoGpus, Route::Network] {
        for (sent, wanted) in [(10, 11), (50_000, 10), (10, 50_000), (0, 1)] {
            let ranks = ranks(2, route);
            let (x, mut y) = (ranks[1].buffer(&numbers(1, sent)), ranks[0].buffer(&vec![GUARD; wanted]));
            ranks[1].ordered.send(&x, 0).unwrap();
            ranks[0].ordered.recv(&mut y, 1).unwrap();
            let words = format!("rank 1 sent {sent} x u32, but rank 0 asked for {wanted} x u32");
            assert_fails(ranks[0].outcome(), &words);
            assert_fails(Err::<(), _>(run(ranks[1].ordered.failure())), &words);
            assert_spoiled(&y);
        }
        let ranks = ranks(2, route);
        let (x, mut y) = (ranks[0].buffer(&[1f32; 3]), ranks[1].buffer(&[GUARD; 3]));
        ranks[0].ordered.send(&x, 1).and_then(|()| ranks[1].ordered.recv(&mut y, 0)).unwrap();
        assert_fails(ranks[1].outcome(), "rank 0 sent 3 x f32, but rank 1 asked for 3 x u32");
    }
}

pub fn a_receive_ends_when_its_sender_gives_up_or_never_calls() {
    for route in [Route::TwoGpus, Route::Network] {
        for ending in ["abort", "drop", "no such rank", "itself", "unlike itself"] {
            let mut ranks = ranks(2, route);
            let [[_, mut y], [x, mut z]] = [0, 1].map(|rank| ends(&ranks[rank], 50_000));
            ranks[0].ordered.recv(&mut y, 1).unwrap();
            let sender = &ranks[1].ordered;
            match ending {
                "abort" => sender.abort(),
                "drop" => drop(ranks.pop()),
                "no such rank" => _ = assert_fails(sender.send(&x, 2), "rank 2 is outside a world of 2"),
                "itself" => _ = assert_fails(sender.send(&x, 1), "rank 1 would wait for itself"),
                _ => {
                    _ = assert_fails(
                        sender.send_recv(&x, 1, &mut z.range_mut(..5).unwrap(), 1),
                        "asked for 5 x u32",
                    )
                }
            }
            assert_fails(ranks[0].outcome(), "rank 1");
            assert_spoiled(&y);
        }
        let ranks = ranks_within(2, route, Duration::from_secs(1));
        let [_, mut y] = ends(&ranks[0], 10);
        ranks[0].ordered.recv(&mut y, 1).unwrap();
        assert_fails(ranks[0].outcome(), "timed out after 1s");
        assert_spoiled(&y);
    }
}

pub fn parts_of_any_lengths_on_a_stream_match_the_model() {
    const COUNTS: [usize; 3] = [5, 0, 9001];
    const TOTAL: usize = 9006;
    let part = |all: Vec<u32>, rank: usize| all[COUNTS[..rank].iter().sum()..][..COUNTS[rank]].to_vec();
    // Each rank sends the parts in another order.
    let sent = |rank: usize| [0, 1, 2].map(|to| COUNTS[(rank + to) % 3]);
    for route in ROUTES {
        let ranks = ranks(3, route);
        let upload = |rank: usize| {
            let (own, at_root) = (COUNTS[rank], if rank == 2 { TOTAL } else { 0 });
            [(own, TOTAL), (own, at_root), (at_root, own), (TOTAL, own), (TOTAL, TOTAL)].map(
                |(input, output)| {
                    (ranks[rank].buffer(&numbers(rank, input)), ranks[rank].buffer(&vec![GUARD; output]))
                },
            )
        };
        let mut buffers = [0, 1, 2].map(upload);
        for (rank, [a, b, c, d, e]) in buffers.iter_mut().enumerate() {
            let ordered = &ranks[rank].ordered;
            ordered.all_gather_v(&a.0, &mut a.1, &COUNTS).unwrap();
            ordered.gather_v(&b.0, &mut b.1, &COUNTS, 2).unwrap();
            ordered.scatter_v(&c.0, &mut c.1, &COUNTS, 2).unwrap();
            ordered.reduce_scatter_v(&d.0, &mut d.1, &COUNTS, ReduceOp::Sum).unwrap();
            ordered.all_to_all_v(&e.0, &sent(rank), &mut e.1, &sent(rank)).unwrap();
        }
        for (rank, buffers) in buffers.iter().enumerate() {
            ranks[rank].outcome().unwrap();
            let gathered = [0, 1, 2].map(|of| numbers(of, COUNTS[of])).concat();
            let dealt =
                |of: usize| numbers(of, TOTAL)[sent(of)[..rank].iter().sum()..][..sent(of)[rank]].to_vec();
            let expected = [
                gathered.clone(),
                if rank == 2 { gathered } else { Vec::new() },
                part(numbers(2, TOTAL), rank),
                part(sum_of_numbers(0..3, TOTAL), rank),
                [0, 1, 2].map(dealt).concat(),
            ];
            buffers
                .iter()
                .zip(expected)
                .for_each(|((_, y), expected)| assert_same(&y.to_vec().unwrap(), &expected));
        }
    }
}

pub fn a_collective_does_not_take_an_earlier_message_for_a_part() {
    let ranks = ranks(2, Route::Network);
    let (message, mut received) = (ranks[0].buffer(&[7u32; 4]), ranks[1].buffer(&[GUARD; 4]));
    let mut buffers = [0, 1].map(|rank| [4, 8].map(|count| ranks[rank].buffer(&numbers(rank, count))));
    ranks[0].ordered.send(&message, 1).unwrap();
    for (rank, [part, all]) in ranks.iter().zip(&mut buffers) {
        rank.ordered.all_gather_v(part, all, &[4, 4]).unwrap();
    }
    ranks[1].ordered.recv(&mut received, 0).and_then(|()| ranks[1].outcome()).unwrap();
    assert_same(&received.to_vec().unwrap(), &[7; 4]);
    assert_same(&buffers[1][1].to_vec().unwrap(), &[numbers(0, 4), numbers(1, 4)].concat());
}

pub fn ranks_that_disagree_on_parts_on_a_stream_are_told_so() {
    for route in ROUTES {
        let ranks = ranks(2, route);
        let mut buffers = [0, 1].map(|rank| [3, 6].map(|count| ranks[rank].buffer(&numbers(rank, count))));
        let enqueued = [0, 1].map(|rank| {
            let [x, y] = &mut buffers[rank];
            ranks[rank].ordered.gather_v(x, y, &[3, 3], 1 - rank)
        });
        for (rank, enqueued) in ranks.iter().zip(enqueued) {
            let outcome = enqueued.and_then(|()| rank.outcome());
            let Err(Error::Mismatch { calls, .. }) = outcome else { panic!("{outcome:?}") };
            assert_eq!(calls.map(|call| call.root), [1, 0]);
        }
    }
    let ranks = ranks(1, Route::OneGpu);
    let [x, mut y] = ends(&ranks[0], 4);
    let outcome = ranks[0].ordered.all_to_all_v(&x, &[4], &mut y, &[usize::MAX]);
    assert_fails(outcome, "rank 0 passed 4 elements as `incoming` of all_to_all_v");
}
