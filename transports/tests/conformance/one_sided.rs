//! Reading and writing a peer's memory beside an RDMA link.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use fanfold_core::memory::{HostBytes, sealed_file};
use fanfold_transports::rdma::{DeviceMemory, Direction, Exposure, Key, Memory, Span};

use crate::cards::{Fault, Wires};
use crate::ends::{End, in_heap, payload};
use crate::rails::posted;

const BYTES: usize = 3 << 20;

/// Each test keeps its buffers until its transfers have ended.
struct Buffer {
    bytes: HostBytes,
    memory: Memory,
    start: u64,
}

impl Buffer {
    fn new(seed: usize) -> Self {
        let (bytes, start) = in_heap(&payload(seed, BYTES));
        Self { bytes, memory: Memory::of_heap(start).unwrap(), start }
    }

    /// Host memory passed off as a GPU's, whose dmabuf is refused. Its address works as nvidia-peermem's would.
    fn posing_as_device(seed: usize) -> Self {
        let Self { bytes, .. } = Self::new(seed);
        let (address, dmabuf) =
            (bytes.as_slice().as_ptr() as u64, Some((sealed_file("no-dmabuf", 0).unwrap(), 0)));
        // SAFETY: `bytes` stays with it.
        let memory = unsafe { Memory::of_device(DeviceMemory { address, len: BYTES, dmabuf, pci: None }) };
        Self { bytes, memory, start: address }
    }

    fn expose(&self, offset: usize, len: usize, writable: bool) -> Exposure {
        let start = self.start + offset as u64;
        // SAFETY: the bytes are read only between transfers.
        unsafe { self.memory.expose(start..start + len as u64, writable) }.unwrap()
    }

    /// Each span is a local offset, a remote one and a length.
    async fn transfer(
        &self,
        ends: [&End; 2],
        direction: Direction,
        key: &Key,
        spans: &[(usize, usize, usize)],
    ) -> io::Result<()> {
        let span =
            |&(local, remote, len)| Span { local: self.start + local as u64, remote: remote as u64, len };
        let remote = ends[0].link().remote().unwrap();
        // SAFETY: the transfer is awaited here.
        let transfer = unsafe { remote.transfer(direction, &self.memory, key, spans.iter().map(span), ()) };
        beside_actors(ends, transfer).await
    }
}

/// Answers the bells meanwhile, as the ends' actors would.
async fn beside_actors<T>([a, b]: [&End; 2], work: impl Future<Output = T>) -> T {
    let serve = async |end: &End| loop {
        end.answer().await;
    };
    tokio::select! {
        outcome = work => outcome,
        never = serve(a) => never,
        never = serve(b) => never,
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn scattered_writes_and_reads_stripe_and_touch_nothing_else() {
    Wires::BOTH.test(async |a, b, _| {
        for make in [Buffer::new, Buffer::posing_as_device] {
            let (local, target, mut expected) = (make(1), make(2), payload(2, BYTES));
            let exposure = target.expose(1001, BYTES - 2000, true);
            // More than a send queue holds, and one that is cut up.
            let mut spans: Vec<_> =
                (0..300).map(|block| (block * 700, (299 - block) * 1000, block)).collect();
            spans.push((1 << 20, 1 << 20, (1 << 20) + 5));
            let before = ["rxe0", "rxe2"].map(posted);
            local.transfer([&a, &b], Direction::Write, exposure.key(), &spans).await.unwrap();
            for &(from, to, len) in &spans {
                expected[1001 + to..][..len].copy_from_slice(&local.bytes.as_slice()[from..][..len]);
            }
            assert!(target.bytes.as_slice() == expected);
            for (before, after) in before.into_iter().zip(["rxe0", "rxe2"].map(posted)) {
                assert!(after.bytes - before.bytes >= 512 << 10);
                assert!(after.doorbells - before.doorbells <= 8, "{before:?} {after:?}");
            }
            local.transfer([&a, &b], Direction::Read, exposure.key(), &[(7, 0, 1_500_000)]).await.unwrap();
            assert!(local.bytes.as_slice()[7..][..1_500_000] == expected[1001..][..1_500_000]);
        }
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn the_card_refuses_what_was_not_granted_and_the_link_goes_on() {
    Wires::FIRST.test(async |a, b, rails| {
        let (local, target, ends) = (Buffer::new(1), Buffer::new(2), [&a, &b]);
        let (read_only, writable) = (target.expose(0, 100, false), target.expose(100, 100, true));
        let revoked = *target.expose(200, 100, true).key();
        // A key that claims 127 bytes gets past the caller's own check.
        let mut bytes = postcard::to_stdvec(writable.key()).unwrap();
        let len = bytes.iter().position(|byte| byte & 0x80 == 0).unwrap() + 1;
        assert_eq!(std::mem::replace(&mut bytes[len], 127), 100);
        let stretched: Key = postcard::from_bytes(&bytes).unwrap();
        for (key, len) in [(read_only.key(), 8), (&revoked, 8), (&stretched, 101), (writable.key(), 101)] {
            local.transfer(ends, Direction::Write, key, &[(0, 0, len)]).await.unwrap_err();
            local.transfer(ends, Direction::Read, read_only.key(), &[(1000, 0, 100)]).await.unwrap();
        }
        assert!(target.bytes.as_slice() == payload(2, BYTES));
        tokio::join!(a.send(0, 8), b.receive(0, 8));
        assert_eq!(rails.lock()[0].failure, None);
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn after_a_rail_fails_a_transfer_the_next_takes_the_other() {
    Wires::BOTH.test(async |a, b, _| {
        let (local, target, all) = (Buffer::new(1), Buffer::new(2), [(0, 0, BYTES)]);
        let exposure = target.expose(0, BYTES, true);
        local.transfer([&a, &b], Direction::Write, exposure.key(), &[(0, 0, 1 << 20)]).await.unwrap();
        let _fault = Fault::on(0, "silent");
        local.transfer([&a, &b], Direction::Write, exposure.key(), &all).await.unwrap_err();
        local.transfer([&a, &b], Direction::Write, exposure.key(), &all).await.unwrap();
        assert!(target.bytes.as_slice() == local.bytes.as_slice());
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn a_dropped_transfer_keeps_its_memory_until_it_has_ended() {
    Wires::FIRST.test(async |a, b, _| {
        let (local, target, keep) = (Buffer::new(1), Buffer::new(2), Arc::new(()));
        let (exposure, remote) = (target.expose(0, BYTES, false), a.link().remote().unwrap());
        let span = Span { local: local.start, remote: 0, len: BYTES };
        // SAFETY: `local` is left alone until `keep` has been let go.
        drop(unsafe {
            remote.transfer(Direction::Read, &local.memory, exposure.key(), [span], keep.clone())
        });
        assert_eq!(Arc::strong_count(&keep), 2);
        let let_go = async {
            while Arc::strong_count(&keep) > 1 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        beside_actors([&a, &b], let_go).await;
        assert!(local.bytes.as_slice() == payload(2, BYTES));
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn device_memory_that_no_card_takes_is_refused_with_both_reasons() {
    Wires::FIRST.test(async |a, _b, _| {
        let (address, len, dmabuf) = (4096, 4096, Some((sealed_file("no-dmabuf", 0).unwrap(), 0)));
        let (target, span) = (Buffer::new(2), Span { local: address, remote: 0, len });
        let (exposure, remote) = (target.expose(0, len, true), a.link().remote().unwrap());
        // SAFETY: nothing is mapped there, so no card can pin it.
        let transfer = unsafe {
            let memory = Memory::of_device(DeviceMemory { address, len, dmabuf, pci: None });
            assert!(memory.expose(address..2 * address, true).is_none());
            remote.transfer(Direction::Write, &memory, exposure.key(), [span], ())
        };
        let why = transfer.await.unwrap_err().to_string();
        assert!(why.contains("dmabuf: cannot register") && why.contains("nvidia-peermem: cannot"), "{why}");
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn an_encrypted_link_moves_nothing_in_place() {
    Wires { is_encrypted: true, ..Wires::FIRST }.test(async |a, _, _| {
        let link = a.link();
        assert!(link.remote().is_none() && !link.takes_lent_frames());
    });
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn a_link_runs_no_waker_within_its_actors_turn() {
    struct Witness(OnceLock<ThreadId>);
    impl Wake for Witness {
        fn wake(self: Arc<Self>) {
            self.0.get_or_init(|| thread::current().id());
        }
    }
    Wires::FIRST.test(async |a, b, _| {
        let (local, target, witness) = (Buffer::new(1), Buffer::new(2), Arc::new(Witness(OnceLock::new())));
        let (exposure, remote) = (target.expose(0, BYTES, true), a.link().remote().unwrap());
        let span = Span { local: local.start, remote: 0, len: 8 };
        // SAFETY: the transfer is awaited here.
        let mut transfer =
            unsafe { remote.transfer(Direction::Write, &local.memory, exposure.key(), [span], ()) };
        // By now it sleeps when polled, and its gate is still not connected.
        thread::sleep(Duration::from_millis(1));
        let (waker, started) = (Waker::from(witness.clone()), Instant::now());
        assert!(Pin::new(&mut transfer).poll(&mut Context::from_waker(&waker)).is_pending());
        while witness.0.get().is_none() {
            assert!(started.elapsed() < Duration::from_secs(20), "it was never woken");
            [&a, &b].into_iter().for_each(|end| _ = end.link().answer().unwrap());
        }
        assert_ne!(witness.0.get(), Some(&thread::current().id()));
        transfer.await.unwrap();
    });
}
