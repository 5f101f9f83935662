//! Messages: their order, their flow control, and what becomes of them at the end.

use std::time::Duration;

use fanfold::{DataType, Error, HostBuffer};
use fanfold_tests::assert_fails;
use fanfold_tests::held::Memory::{Buffer, Range, Slice};
use fanfold_tests::held::{Held, junk};
use fanfold_tests::polling::Polled;
use fanfold_tests::ranks::{assert_works, in_worlds, run, together, world, worlds};
use fanfold_tests::values::{assert_same, numbers};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};

/// More elements than any link's budget covers.
const BULK: usize = 2_500_000;

#[test]
fn messages_of_every_size_arrive_in_order_from_others_and_from_oneself() {
    in_worlds([1, 2, 3], async |comm| {
        let (rank, world) = (comm.rank(), comm.world_size());
        let counts = [0, 1, 4, 5, 511, 4096, 8191, 8192, 16_385, 0, 131_073, 1_048_577, 2];
        for (turn, count) in counts.into_iter().enumerate() {
            for (shift, memories) in
                [(1, [Slice(1), Range(3)]), (1, [Buffer, Slice(0)]), (0, [Range(1), Buffer])]
            {
                let (to, from) = ((rank + shift) % world, (rank + world - shift) % world);
                let mut outgoing = Held::new(memories[0], &numbers(turn + rank, count));
                let mut incoming = Held::<u32>::new(memories[1], &junk(count + 3));
                let (data, mut room) = (outgoing.data(), incoming.data());
                assert_eq!(
                    futures::try_join!(comm.send(&data, to), comm.recv(&mut room, from)),
                    Ok(((), count))
                );
                drop(room);
                assert_same(incoming.values(), &[numbers(turn + from, count), junk(3)].concat());
            }
        }
    });
}

#[test]
fn messages_arrive_in_the_order_their_sends_were_called() {
    in_worlds([2], async |comm| {
        let all: Vec<_> =
            [BULK, 1, 0, 50_000, 2].into_iter().enumerate().map(|(seed, len)| numbers(seed, len)).collect();
        if comm.rank() == 0 {
            let sends: Vec<_> = all.iter().map(|data| comm.send(data, 1)).collect();
            try_join_all(sends.into_iter().rev()).await.unwrap();
        } else {
            let received = try_join_all(all.iter().map(|_| comm.recv_vec::<u32>(0))).await.unwrap();
            received.iter().zip(&all).for_each(|(message, sent)| assert_same(&message.data, sent));
        }
    });
}

#[test]
fn lanes_are_tags_and_collectives_pass_unreceived_messages() {
    in_worlds([2], async |comm| {
        let peer = 1 - comm.rank();
        for id in 0..100 {
            comm.lane(id).send(&[id], peer).await.unwrap();
        }
        comm.lane(5).barrier().await.unwrap();
        for id in (0..100).rev() {
            assert_eq!(comm.lane(id).recv_vec::<u64>(peer).await.unwrap().data, [id]);
        }
    });
}

#[test]
fn a_stream_takes_messages_from_every_rank_until_all_have_gone() {
    in_worlds([2, 4, 12], async |comm| {
        if comm.rank() != 0 {
            for turn in 0..20 {
                comm.send(&numbers(comm.rank(), turn * 1000), 0).await.unwrap();
            }
            return comm.close().await.unwrap();
        }
        let messages: Vec<_> = comm.messages::<u32>().try_collect().await.unwrap();
        for from in 1..comm.world_size() {
            let got = messages.iter().filter(|message| message.from == from).map(|message| &message.data);
            assert!(got.cloned().eq((0..20).map(|turn| numbers(from, turn * 1000))), "from rank {from}");
        }
        assert_eq!(comm.recv_any(&mut [0u32]).await, Err(Error::AllGone));
    });
}

#[test]
fn all_have_not_gone_while_a_message_waits_behind_another_receive() {
    for comms in worlds([2]) {
        let mut first = Polled::new(comms[0].recv_vec::<u8>(None));
        assert!(!first.poll());
        for value in [1u8, 2] {
            comms[1].send(&[value], 0).wait().unwrap();
        }
        comms[1].close().wait().unwrap();
        let mut later = [(); 2].map(|()| comms[0].recv_vec::<u8>(None));
        let [second, third] = run(async {
            let mut both = futures::future::join_all(&mut later);
            tokio::time::timeout(Duration::from_millis(20), &mut both).await.unwrap_err();
            assert!(first.poll());
            both.await.try_into().unwrap()
        });
        assert_eq!([first.output.unwrap(), second].map(|message| message.unwrap().data), [[1], [2]]);
        assert_eq!(third, Err(Error::AllGone));
    }
}

#[test]
fn receiving_from_any_rank_starves_none() {
    in_worlds([4], async |comm| {
        for _ in 0..if comm.rank() == 0 { 0 } else { 30 } {
            comm.send(&[comm.rank() as u8], 0).await.unwrap();
        }
        comm.barrier().await.unwrap();
        if comm.rank() == 0 {
            let (mut x, mut senders) = ([0u8; 2], Vec::new());
            for _ in 0..90 {
                let (from, count) = comm.recv_any(&mut x).await.unwrap();
                assert_eq!((count, usize::from(x[0])), (1, from));
                senders.push(from);
            }
            assert!(senders.windows(6).all(|some| (1..4).all(|rank| some.contains(&rank))), "{senders:?}");
        }
    });
}

#[test]
fn a_message_that_is_too_long_or_of_another_type_stays() {
    in_worlds([2], async |comm| {
        for count in [3, BULK] {
            if comm.rank() == 0 {
                comm.send(&numbers(1, count), 1).await.unwrap();
                continue;
            }
            let (mut short, too_long) =
                (junk::<u32>(2), Error::MessageTooLong { from: 0, count, capacity: 2 });
            let other_type = Error::MessageType { from: 0, sent: DataType::U32, wanted: DataType::F32 };
            assert_eq!(comm.recv(&mut short, 0).await, Err(too_long.clone()));
            assert_eq!(comm.recv_any(&mut short).await, Err(too_long));
            assert_eq!(short, junk::<u32>(2));
            assert_eq!(comm.recv_vec::<f32>(0).await, Err(other_type.clone()));
            assert_eq!(comm.messages::<f32>().collect::<Vec<_>>().await, [Err(other_type)]);
            assert_same(&comm.recv_vec(None).await.unwrap().data, &numbers(1, count));
        }
    });
}

#[test]
fn a_rank_outside_the_world_is_an_error() {
    in_worlds([2], async |comm| {
        for rank in [2, usize::MAX] {
            let outside = Error::RankOutsideWorld { rank, world: 2 };
            assert_eq!(comm.send(&[1u8], rank).await, Err(outside.clone()));
            assert_eq!(comm.recv(&mut [0u8], rank).await, Err(outside));
        }
    });
}

#[test]
fn a_one_way_flood_past_the_budget_arrives_whole() {
    // In the larger world, the last rank is no neighbour of rank 1.
    in_worlds([2, 11], async |comm| {
        let last = if comm.world_size() == 2 { 0 } else { 10 };
        let floods = if last == 0 { [(40_000, 1), (300, 20_000)] } else { [(5000, 1), (50, 20_000)] };
        for (messages, count) in floods {
            let mut x = numbers(0, count);
            for turn in 0..messages {
                if comm.rank() == 1 {
                    x[count - 1] = turn;
                    comm.send(&x, last).await.unwrap();
                } else if comm.rank() == last {
                    assert_eq!((comm.recv(&mut x, 1).await, x[count - 1]), (Ok(count), turn));
                }
            }
        }
        comm.barrier().await.unwrap();
    });
}

/// Slots move with the frames, so the direction turns with them spread in every way.
#[test]
fn traffic_may_turn_round_after_any_number_of_slots() {
    for slots in 12..36 {
        let comms = world(2, "shm");
        for (from, to, slots) in [(0, 1, slots), (1, 0, 40), (0, 1, 40)] {
            let data = numbers(from, slots << 14);
            let both = async { futures::try_join!(comms[from].send(&data, to), comms[to].recv_vec(from)) };
            assert_same(&run(both).unwrap().1.data, &data);
        }
    }
}

#[test]
fn a_fast_sender_waits_and_blocks_no_other_lane() {
    const COUNT: usize = 4000;
    for comms in worlds([2]) {
        let mut sent = 0;
        run(async {
            let hurried = comms[0].with_timeout(Duration::from_millis(200));
            let error = loop {
                assert!(sent * COUNT * 4 < 64 << 20, "nothing holds the sender back");
                match hurried.send(&numbers(sent, COUNT), 1).await {
                    Ok(()) => sent += 1,
                    Err(error) => break error,
                }
            };
            assert!(matches!(error, Error::SendTimeout { rank: 1, .. }), "{error}");
            // Its questions and answers would otherwise cross the messages below.
            comms[0].timeout_report().await.unwrap().expect("a timeout is reported");
        });
        assert_works(&comms);
        run(async {
            let lanes = [comms[0].lane(1), comms[1].lane(1)];
            let (_, message) =
                futures::try_join!(lanes[0].send(&[7u8], 1), lanes[1].recv_vec::<u8>(0)).unwrap();
            assert_eq!(message.data, [7]);
            for seed in 0..sent {
                assert_same(&comms[1].recv_vec(0).await.unwrap().data, &numbers(seed, COUNT));
            }
            // The budget is back, so this needs no receive.
            comms[0].send(&numbers(0, COUNT), 1).await.unwrap();
        });
    }
}

#[test]
fn two_ranks_may_both_send_before_they_receive() {
    in_worlds([2], async |comm| {
        let (peer, own) = (1 - comm.rank(), HostBuffer::from_slice(&numbers(comm.rank(), 250_000)).unwrap());
        for _ in 0..10 {
            comm.send(&own, peer).await.unwrap();
            comm.send(&own[..], peer).await.unwrap();
            for _ in 0..2 {
                assert_same(&comm.recv_vec(peer).await.unwrap().data, &numbers(peer, own.len()));
            }
            comm.barrier().await.unwrap();
        }
    });
}

#[test]
fn a_receive_times_out_only_if_told_to_and_loses_nothing() {
    let after = Duration::from_millis(30);
    for comms in worlds([2]) {
        let hurried = comms[1].with_timeout(after);
        assert_eq!(hurried.recv(&mut [0u8], 0).wait(), Err(Error::RecvTimeout { rank: Some(0), after }));
        assert_eq!(hurried.recv_any(&mut [0u8]).wait(), Err(Error::RecvTimeout { rank: None, after }));

        // This one times out with part of the message read, since the sender has stopped.
        let data = numbers(0, BULK);
        let mut send = comms[0].send(&data, 1);
        assert!(!Polled::new(&mut send).poll());
        assert_fails(hurried.recv_vec::<u32>(0).wait(), "no message came from rank 0");
        let ((), message) = run(async { futures::try_join!(send, comms[1].recv_vec(0)) }).unwrap();
        assert_same(&message.data, &data);
    }
    let alone = fanfold::Communicator::builder().timeout(after * 10).local(1).wait().unwrap();
    run(async { tokio::time::timeout(after * 15, alone[0].recv_vec::<u8>(0)).await }).unwrap_err();
}

#[test]
fn what_was_sent_before_closing_or_dropping_arrives() {
    for (is_closed, mut comms) in
        [true, false].into_iter().flat_map(|way| worlds([2, 11]).map(move |comms| (way, comms)))
    {
        let (sender, counts) = (comms.pop().unwrap(), [1, 0, 20_000, 30_000]);
        for count in counts {
            sender.send(&HostBuffer::from_slice(&numbers(count, count)).unwrap(), 0).wait().unwrap();
        }
        if is_closed {
            sender.close().wait().unwrap();
        }
        drop(sender);
        let from = comms.len();
        together(&comms[..1], async |comm| {
            assert_fails(comm.lane(1).recv_vec::<u32>(from).await, &format!("rank {from} is gone"));
            for count in counts {
                assert_same(&comm.recv_vec(from).await.unwrap().data, &numbers(count, count));
            }
            assert_fails(comm.recv_vec::<u32>(from).await, "it closed its communicator");
            assert_fails(comm.send(&[1u8], from).await, &format!("rank {from} is gone"));
        });
    }
}
