//! What [`Link`] promises, checked on every transport.

mod cards;
mod ends;
mod one_sided;
mod rails;

use std::io::ErrorKind;
use std::time::Duration;

use fanfold_transports::{Interest, Link, MOST_LENT_BYTES};
use tokio::join;

use self::ends::{End, header, in_heap, payload};

/// How long a bell must stay silent to count as silent.
const SILENCE: Duration = Duration::from_millis(30);
/// More than any link holds.
const FLOOD_BYTES: usize = 256 << 20;

macro_rules! suite {
    ($($(#[$attribute:meta])? $transport:ident: $($case:ident)*;)*) => {$(
        mod $transport {
            suite!(@cases [$($attribute)?] $transport
                frames_of_every_size_arrive_in_order
                a_payload_is_consumed_in_parts
                read_into_moves_what_fits
                a_whole_frame_is_peeked_and_taken
                the_bell_rings_once_for_each_arming
                a_hang_up_comes_after_the_last_frame
                $($case)*
            );
        }
    )*};
    (@cases $attribute:tt $transport:ident $($case:ident)*) => {$(
        suite!(@case $attribute $transport $case);
    )*};
    (@case [$($attribute:meta)?] $transport:ident $case:ident) => {
        #[test]
        $(#[$attribute])?
        fn $case() {
            crate::ends::$transport(crate::$case);
        }
    };
}

macro_rules! suite_for_two_ends {
    ($($(#[$attribute:meta])? $transport:ident: $($case:ident)*;)*) => {
        suite! {$($(#[$attribute])? $transport:
            a_full_link_refuses_and_rings_when_there_is_room
            no_wake_up_is_lost_in_a_long_exchange
            flushed_frames_outlive_their_sender
            an_end_that_has_hung_up_still_reads
            $($case)*;
        )*}
    };
}

suite! { loopback:; }
suite_for_two_ends! {
    shm: lent_frames_keep_their_place_and_are_counted_when_taken a_loan_outside_the_heap_is_an_error
        a_frame_goes_back_with_what_was_written_over_it;
    tcp: a_frame_that_was_read_ahead_rings;
    tls: a_frame_that_was_read_ahead_rings;
    sim:;
    #[ignore = "needs Soft-RoCE: tests/rdma/run"]
    rdma: lent_frames_keep_their_place_and_are_counted_when_taken;
    #[ignore = "needs Soft-RoCE: tests/rdma/run"]
    sealed_rdma:;
}

/// The sizes around each power of two, where links change their method, and the largest.
fn sizes(end: &End) -> Vec<usize> {
    let most = end.link().max_payload();
    let around = (0..=most.ilog2()).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
    around.filter(|&len| len < most).chain([most, 0, most]).collect()
}

async fn send_all(end: &End, sizes: &[usize]) {
    for (number, &len) in sizes.iter().enumerate() {
        end.send(number, len).await;
    }
}

async fn receive_all(end: &End, sizes: &[usize]) {
    for (number, &len) in sizes.iter().enumerate() {
        end.receive(number, len).await;
    }
}

async fn expect_end(end: &End) {
    for _ in 0..2 {
        assert_eq!(end.peek().await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}

async fn frames_of_every_size_arrive_in_order(a: End, b: End) {
    let sizes = sizes(&a);
    for (from, to) in [(&a, &b), (&b, &a)] {
        assert_eq!(to.link().peek().unwrap(), None);
        join!(send_all(from, &sizes), receive_all(to, &sizes));
    }
}

async fn a_payload_is_consumed_in_parts(a: End, b: End) {
    let sizes = [9, 1000, a.link().max_payload(), 2];
    join!(send_all(&a, &sizes), async {
        for (number, len) in sizes.into_iter().enumerate() {
            let (whole, mut read) = (payload(number, len), 0);
            while read < len {
                assert_eq!(b.peek().await.unwrap(), (header(number), len - read));
                assert!(b.fill().await == whole[read..]);
                let part = (2 * read + 1).min(len - read);
                b.link().consume(part);
                read += part;
            }
        }
    });
    assert_eq!(b.link().peek().unwrap(), None);
}

async fn a_frame_goes_back_with_what_was_written_over_it(a: End, b: End) {
    // More than a link has slots, so none may get lost.
    for number in (0..200).step_by(2) {
        a.send(number, 1000).await;
        b.peek().await.unwrap();
        b.link().returnable().unwrap().write(payload(number + 1, 1000)[..].into());
        b.link().send_back(&header(number + 1));
        b.link().flush().unwrap();
        a.receive(number + 1, 1000).await;
    }
    a.send(0, 1000).await;
    b.peek().await.unwrap();
    b.link().consume(1);
    assert!(b.link().returnable().is_none());
}

async fn read_into_moves_what_fits(a: End, b: End) {
    let sizes: Vec<_> = sizes(&a).into_iter().filter(|&len| len > 0).collect();
    let mut random = fastrand::Rng::with_seed(1);
    join!(send_all(&a, &sizes), async {
        for (number, &len) in sizes.iter().enumerate() {
            let mut read = Vec::new();
            while read.len() < len {
                assert_eq!(b.peek().await.unwrap(), (header(number), len - read.len()));
                if random.u8(..8) == 0 {
                    read.push(b.fill().await[0]);
                    b.link().consume(1);
                    continue;
                }
                let mut target = vec![0xAA; random.usize(1..=len + 3)];
                let attempt = |link: &mut dyn Link| {
                    Ok(Some(link.read_into((&mut target[..]).into())?).filter(|&bytes| bytes > 0))
                };
                let moved = b.until(Interest::Frames, attempt).await.unwrap();
                read.extend_from_slice(&target[..moved]);
                assert!(target[moved..].iter().take(64).all(|&byte| byte == 0xAA));
            }
            assert!(read == payload(number, len), "frame {number} has the wrong payload");
        }
    });
}

async fn a_whole_frame_is_peeked_and_taken(a: End, b: End) {
    const LONGEST: usize = 1 << 10;
    let sizes = sizes(&a);
    join!(send_all(&a, &sizes), async {
        for (number, &len) in sizes.iter().enumerate() {
            let peek =
                |link: &mut dyn Link| Ok(link.peek_whole(LONGEST)?.map(|(header, len)| (*header, len)));
            assert_eq!(b.until(Interest::Frames, peek).await.unwrap(), (header(number), len));
            if len > LONGEST {
                b.receive(number, len).await;
                continue;
            }
            let mut bytes = Vec::new();
            b.link().payload().append_to(&mut bytes);
            assert_eq!((bytes, b.link().take_whole()), (payload(number, len), header(number)));
        }
    });
}

async fn the_bell_rings_once_for_each_arming(a: End, b: End) {
    let send = |number| {
        assert!(a.link().send(&header(number), payload(number, 8)[..].into()).unwrap());
        a.link().flush().unwrap();
    };
    b.link().arm(Interest::Frames).unwrap();
    assert!(!b.rings_within(SILENCE).await, "it rang for nothing");
    send(0);
    assert!(!b.answer().await);
    if a.link().flush().unwrap() {
        send(1);
    }
    assert!(!b.rings_within(SILENCE).await, "it rang unarmed");
    join!(a.flush(), b.receive(0, 8));
}

/// With the longer frame, an encrypted link holds the next one as ciphertext only.
async fn a_frame_that_was_read_ahead_rings(a: End, b: End) {
    for len in [8, 40 << 10] {
        b.link().arm(Interest::Frames).unwrap();
        send_all(&a, &[len, 8]).await;
        b.receive(0, len).await;
        assert!(!b.answer().await);
        b.receive(1, 8).await;
    }
}

async fn a_hang_up_comes_after_the_last_frame(a: End, b: End) {
    let sizes = [0, a.link().max_payload(), 5];
    let send = async {
        send_all(&a, &sizes).await;
        a.link().hang_up();
        a.link().hang_up();
    };
    join!(send, receive_all(&b, &sizes));
    expect_end(&b).await;
    assert!(b.link().answer().unwrap());
}

async fn a_full_link_refuses_and_rings_when_there_is_room(a: End, b: End) {
    let most = a.link().max_payload();
    for len in [most, 2000, 0] {
        let bytes = payload(0, len);
        let fits = |&number: &usize| a.link().send(&header(number), bytes[..].into()).unwrap();
        let flood = FLOOD_BYTES / (len + 64);
        let taken = (0..flood).take_while(fits).count();
        assert!((1..flood).contains(&taken), "it took {taken} frames of {len} bytes");
        let one_more = async {
            a.until(Interest::FramesAndRoom, |link| {
                Ok(link.send(&header(taken), bytes[..].into())?.then_some(()))
            })
            .await
            .unwrap();
            a.flush().await;
        };
        join!(one_more, async {
            for number in 0..=taken {
                assert_eq!(b.peek().await.unwrap(), (header(number), len));
                assert!(b.fill().await == bytes);
                b.link().consume(len);
            }
        });
        assert_eq!(b.link().peek().unwrap(), None, "a refused frame was sent");
    }
}

async fn no_wake_up_is_lost_in_a_long_exchange(a: End, b: End) {
    // Enough for the shared-memory ring to wrap twice.
    let frames = || (0..600).map(|number| (number, number % 40));
    let ping = async {
        for (number, len) in frames() {
            a.send(number, len).await;
            a.receive(number + 1, len).await;
        }
    };
    join!(ping, async {
        for (number, len) in frames() {
            b.receive(number, len).await;
            b.send(number + 1, len).await;
        }
    });
}

async fn flushed_frames_outlive_their_sender(a: End, b: End) {
    let sizes = [a.link().max_payload(); 40];
    join!(async move { send_all(&a, &sizes).await }, receive_all(&b, &sizes));
    expect_end(&b).await;
}

async fn an_end_that_has_hung_up_still_reads(a: End, b: End) {
    a.link().hang_up();
    assert!(b.answer().await, "a hang-up rings an unarmed link");
    assert!(b.link().send(&header(0), payload(0, 100)[..].into()).unwrap());
    // A link whose peer has hung up may ring without end, so this end does not wait for its bell.
    let flush = async {
        while !b.link().flush().unwrap() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    join!(flush, a.receive(0, 100));
    expect_end(&b).await;
}

async fn lent_frames_keep_their_place_and_are_counted_when_taken(a: End, b: End) {
    let len = (3 * a.link().max_payload() + 1).min(MOST_LENT_BYTES);
    let (_memory, offset) = in_heap(&payload(1, len));
    let taken = || a.link().shared_heap().unwrap().taken();
    // Over RDMA a small frame that was copied counts only with the next credit.
    let copied = u64::from(a.link().peer_heap().is_some());

    a.send(0, 100).await;
    a.lend(1, offset, len);
    a.send(2, 100).await;
    b.receive(0, 100).await;
    b.peek().await.unwrap();
    assert_eq!(taken(), copied, "a frame is on loan until it is consumed");
    join!(a.until_taken(2), b.receive(1, len));
    b.receive(2, 100).await;
    assert_eq!(taken(), 2 + copied);
}

async fn a_loan_outside_the_heap_is_an_error(a: End, b: End) {
    a.lend(0, 1 << 60, 100);
    let problem = b.peek().await.unwrap_err().to_string();
    assert!(problem.contains("outside the shared memory"), "{problem}");
}
