//! What an RDMA link does with several rails, and when they fail.

use fanfold_transports::rdma::{RailWatch, Traffic, traffic};
use fanfold_transports::{Interest, Link};
use tokio::join;

use crate::cards::{Fault, Wires};
use crate::ends::{End, header, in_heap, in_real_time, payload};
use crate::{receive_all, send_all};

/// Frames that stay on the first rail between ones that stripe, enough to go round the ring.
fn mixed_sizes() -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(6);
    (0..90)
        .map(|number| if number % 3 == 0 { random.usize(16 << 10..200 << 10) } else { random.usize(..300) })
        .collect()
}

/// Sends both ways at once, and calls `midway` with frames in flight. Nothing may come twice.
async fn exchange<T>(a: &End, b: &End, midway: impl FnOnce() -> T) -> T {
    let (sizes, mut midway, mut outcome) = (mixed_sizes(), Some(midway), None);
    // An end has one bell, so one task does its sending and its receiving.
    let run = async |end: &End, sent_one: &mut dyn FnMut(usize)| {
        let (mut sent, mut received) = (0, 0);
        let step = |link: &mut dyn Link| {
            loop {
                let before = (sent, received);
                if sent < sizes.len() && link.send(&header(sent), payload(sent, sizes[sent])[..].into())? {
                    sent += 1;
                    sent_one(sent);
                }
                if let Some((&found, len)) = link.peek()? {
                    let mut bytes = Vec::new();
                    link.payload().append_to(&mut bytes);
                    assert!(found == header(received) && bytes == payload(received, sizes[received]));
                    link.consume(len);
                    received += 1;
                }
                link.flush()?;
                if (sent, received) == before {
                    return Ok((sent.min(received) == sizes.len()).then_some(()));
                }
            }
        };
        end.until(Interest::FramesAndRoom, step).await.unwrap();
    };
    let done = std::cell::Cell::new(0);
    let serve = async |end: &End, sent_one: &mut dyn FnMut(usize)| {
        run(end, sent_one).await;
        done.set(done.get() + 1);
        // The other end may yet need frames sent again.
        while done.get() < 2 {
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
            end.link().answer().unwrap();
        }
        assert_eq!(end.link().peek().unwrap(), None);
    };
    let mut interrupt = |sent| {
        if sent == 20 {
            outcome = midway.take().map(|midway| midway());
        }
    };
    let mut carry_on = |_| ();
    join!(serve(a, &mut interrupt), serve(b, &mut carry_on));
    outcome.unwrap()
}

fn failed(rails: &RailWatch) -> Vec<String> {
    let rails = rails.lock();
    let mut names: Vec<_> =
        rails.iter().filter(|rail| rail.failure.is_some()).map(|rail| rail.local.clone()).collect();
    names.sort();
    names
}

pub fn posted(card: &str) -> Traffic {
    traffic().into_iter().find(|(name, _)| *name == card).unwrap().1
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn large_frames_stripe_and_share_doorbells() {
    Wires::BOTH.test(async |a, b, _| {
        let before = ["rxe0", "rxe2"].map(posted);
        (0..8).for_each(|number| {
            assert!(a.link().send(&header(number), payload(number, 64 << 10)[..].into()).unwrap())
        });
        join!(a.flush(), receive_all(&b, &[64 << 10; 8]));
        for (before, after) in before.into_iter().zip(["rxe0", "rxe2"].map(posted)) {
            assert_eq!(
                (after.work_requests - before.work_requests, after.doorbells - before.doorbells),
                (4, 1)
            );
        }
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn frames_that_are_lent_together_earn_one_credit() {
    Wires::BOTH.test(async |a, b, _| {
        let len = 40_000;
        let (_memory, start) = in_heap(&[0, 1, 2].map(|number| payload(number, len)).concat());
        (0..3).for_each(|number| a.lend(number, start + (number * len) as u64, len));
        let credits = || posted("rxe1").work_requests + posted("rxe3").work_requests;
        let (before, sizes) = (credits(), [len; 3]);
        join!(a.until_taken(3), receive_all(&b, &sizes));
        assert_eq!(credits() - before, 1);
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn lost_packets_cost_no_frame_and_no_rail() {
    Wires::BOTH.test(async |a, b, rails| {
        let _faults = [0, 1].map(|wire| Fault::on(wire, "lossy"));
        exchange(&a, &b, || ()).await;
        assert_eq!(failed(&rails), [""; 0]);
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn frames_move_to_the_other_rail_and_then_to_tcp() {
    for (is_encrypted, [first, second], kind) in [(false, [0, 1], "down"), (true, [1, 0], "silent")] {
        Wires { is_encrypted, ..Wires::BOTH }.test(async |a, b, rails| {
            let _first = exchange(&a, &b, || Fault::on(first, kind)).await;
            assert_eq!(failed(&rails), [format!("rxe{}", 2 * first)]);
            let _second = exchange(&a, &b, || Fault::on(second, kind)).await;
            assert_eq!(failed(&rails), ["rxe0", "rxe2"]);
        });
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn frames_that_arrived_unacknowledged_are_not_sent_again() {
    Wires::FIRST.test(async |a, b, rails| {
        let _fault = exchange(&a, &b, || Fault::on(0, "one-way")).await;
        assert_eq!(failed(&rails), ["rxe0"]);
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn a_lent_frame_is_copied_to_tcp_when_its_rail_fails() {
    Wires::FIRST.test(async |a, b, _| {
        let (len, _fault) = (100_000, Fault::on(0, "silent"));
        let (_memory, offset) = in_heap(&payload(0, len));
        a.lend(0, offset, len);
        join!(a.until_taken(1), b.receive(0, len));
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn without_tcp_the_last_rail_ends_the_link_at_both_ends() {
    Wires { allows_tcp: false, ..Wires::FIRST }.test(async |a, b, _| {
        let _fault = Fault::on(0, "silent");
        assert!(a.link().send(&header(0), payload(0, 8)[..].into()).unwrap());
        for outcome in <[_; 2]>::from(join!(a.peek(), b.peek())) {
            let problem = outcome.unwrap_err().to_string();
            assert!(problem.contains("its last RDMA rail failed, and tcp is not allowed"), "{problem}");
        }
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn a_rail_that_leads_nowhere_is_left_out() {
    let _fault = Fault::on(0, "silent");
    in_real_time(async {
        let (both, first) = join!(Wires::BOTH.open(), Wires::FIRST.open());
        let (a, b, rails) = both.unwrap();
        assert_eq!(rails.lock().iter().map(|rail| &*rail.remote).collect::<Vec<_>>(), ["rxe3"]);
        join!(send_all(&a, &[8, 50_000]), receive_all(&b, &[8, 50_000]));
        let why = first.err().unwrap();
        assert!(why.contains("rxe0 cannot"), "{why}");
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn a_card_makes_room_for_more_links_under_traffic() {
    in_real_time(async {
        let mut links = Vec::new();
        for number in 0..16 {
            let (a, b, _) = Wires::FIRST.open().await.unwrap();
            a.send(number, 100).await;
            links.push((a, b));
        }
        for (number, (_, b)) in links.iter().enumerate() {
            b.receive(number, 100).await;
        }
    });
}
