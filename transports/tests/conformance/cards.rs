//! RDMA links in the guest of `tests/rdma/run`, and faults on its wires.
//!
//! Wire 0 joins `rxe0` to `rxe1`, and wire 1 `rxe2` to `rxe3`. These tests must run one at a time.

use std::sync::LazyLock;

use fanfold_transports::rdma::{RailWatch, RdmaLink, Terms, negotiate};
use fanfold_transports::{Ringer, TcpLink};
use tokio::net::TcpStream;
use tokio::runtime::Handle;

use crate::ends::{End, PEER, bells, connected, in_real_time};

/// Where the cards' tasks run, as they do on a process's control thread.
static CONTROL: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    handle
});

/// How to make a link.
#[derive(Clone, Copy)]
pub struct Wires {
    pub count: usize,
    pub is_encrypted: bool,
    pub allows_tcp: bool,
}

impl Wires {
    pub const BOTH: Self = Self { count: 2, is_encrypted: false, allows_tcp: true };
    pub const FIRST: Self = Self { count: 1, ..Self::BOTH };

    /// Gives `case` the two ends of a link, and the first one's view of its rails.
    pub fn test(self, case: impl AsyncFnOnce(End, End, RailWatch)) {
        in_real_time(async {
            let (a, b, rails) = self.open().await.unwrap();
            assert_eq!(rails.lock().len(), self.count);
            case(a, b, rails).await;
        });
    }

    pub async fn open(self) -> Result<(End, End, RailWatch), String> {
        let [first, second] = bells();
        let ringers = (first.ringer(PEER), second.ringer(PEER));
        let links = CONTROL.spawn(async move {
            let (ours, theirs) = connected().await;
            tokio::join!(self.end(0, ours, ringers.0), self.end(1, theirs, ringers.1))
        });
        let (ours, theirs) = links.await.unwrap();
        assert_eq!(ours.is_ok(), theirs.is_ok(), "the ends disagree");
        let (ours, theirs) = (ours?, theirs?);
        let rails = ours.watch();
        Ok((End::new(ours, first), End::new(theirs, second), rails))
    }

    async fn end(self, side: usize, mut socket: TcpStream, ringer: Ringer) -> Result<RdmaLink, String> {
        let Self { count, is_encrypted, allows_tcp } = self;
        let devices = Some((0..count).map(|wire| format!("rxe{}", 2 * wire + side)).collect());
        let terms = Terms { name: format!("end {side}"), allows_tcp, devices, local_rank: 0, is_encrypted };
        socket.set_nodelay(true).unwrap();
        let rails = negotiate(&mut socket, terms).await.unwrap()?;
        let tcp = TcpLink::new(socket.into_std().unwrap(), ringer.clone()).unwrap();
        Ok(rails.into_link(tcp, ringer).unwrap())
    }
}

/// A fault that lasts until it is dropped.
pub struct Fault(usize);

impl Fault {
    /// `kind` is one of those that `tests/rdma/wire` takes.
    pub fn on(wire: usize, kind: &str) -> Self {
        set(wire, kind);
        Self(wire)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        set(self.0, "sound");
    }
}

fn set(wire: usize, state: &str) {
    let mut command = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rdma/wire"));
    assert!(command.args([&wire.to_string(), state]).status().unwrap().success());
}
