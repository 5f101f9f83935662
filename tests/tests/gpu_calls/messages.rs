//! Messages from and to device memory.

use fanfold::Error;
use fanfold_tests::held::Memory::{Buffer, Slice};
use fanfold_tests::held::{Held, junk};
use fanfold_tests::ranks::{in_worlds, run, worlds};
use fanfold_tests::values::{assert_same, numbers};

use crate::device;

pub fn messages_of_every_size_go_between_all_kinds_of_memory() {
    in_worlds([1, 2], async |comm| {
        let (rank, peer) = (comm.rank(), comm.world_size() - 1 - comm.rank());
        let pairs = [
            [device(0, 0), device(1, 0)],
            [device(0, 1), device(0, 2)],
            [device(0, 0), Slice(1)],
            [device(0, 3), Buffer],
            [Slice(0), device(0, 0)],
            [Buffer, device(1, 1)],
        ];
        for (turn, count) in [0, 1, 5, 8192, 131_072, 131_073, 0, 1_200_001].into_iter().enumerate() {
            for [from, into] in pairs {
                let mut outgoing = Held::new(from, &numbers(turn + rank, count));
                let mut incoming = Held::<u32>::new(into, &junk(count + 3));
                let (data, mut room) = (outgoing.data(), incoming.data());
                assert_eq!(
                    futures::try_join!(comm.send(&data, peer), comm.recv(&mut room, peer)),
                    Ok(((), count))
                );
                drop(room);
                assert_same(incoming.values(), &[numbers(turn + peer, count), junk(3)].concat());
            }
        }
    });
}

pub fn a_small_send_needs_no_receive_and_frees_its_buffer() {
    for comms in worlds([2]) {
        let counts = [3, 0, 200_000];
        for count in counts {
            let mut outgoing = Held::new(device(0, 0), &numbers(count, count));
            run(comms[0].send(&outgoing.data(), 1)).unwrap();
            outgoing.scribble();
        }
        for count in counts {
            let mut incoming = Held::<u32>::new(device(0, 0), &junk(count));
            assert_eq!(run(comms[1].recv_any(&mut incoming.data())), Ok((0, count)));
            assert_same(incoming.values(), &numbers(count, count));
        }
    }
}

pub fn a_message_that_does_not_fit_stays_to_be_received() {
    in_worlds([2], async |comm| {
        let mut x = Held::new(device(0, 0), &numbers(comm.rank(), 100));
        if comm.rank() == 0 {
            return comm.send(&x.data(), 1).await.unwrap();
        }
        let short = comm.recv(&mut Held::<u32>::new(device(0, 0), &junk(99)).data(), 0).await;
        assert_eq!(short, Err(Error::MessageTooLong { from: 0, count: 100, capacity: 99 }));
        let signed = comm.recv(&mut Held::<i32>::new(device(0, 0), &junk(100)).data(), 0).await;
        assert!(matches!(signed, Err(Error::MessageType { .. })), "{signed:?}");
        assert_eq!(comm.recv(&mut x.data(), 0).await, Ok(100));
        assert_same(x.values(), &numbers(0, 100));
    });
}
