//! The two ends of a link on each transport, and how a test waits at one.

use std::cell::{RefCell, RefMut};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fanfold_core::memory::{self, Buffers, HostBytes};
use fanfold_transports::sim::{Layout, Network, Path};
use fanfold_transports::{Bell, Header, Interest, Link, LoopLink, Ringer, ShmLink, Side, TcpLink, TlsKey};
use tokio::net::{TcpListener, TcpStream};

use crate::cards::Wires;

/// Long enough for a loaded machine. A wait that takes longer has lost its wake-up.
const PATIENCE: Duration = Duration::from_secs(20);
/// What the bell calls the other end.
pub const PEER: usize = 5;

#[derive(Clone)]
pub struct End {
    link: Rc<RefCell<dyn Link>>,
    bell: Arc<Bell>,
}

pub fn header(number: usize) -> Header {
    std::array::from_fn(|word| {
        (number as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(word as u32)
    })
}

pub fn payload(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number as u64).fill(&mut bytes);
    bytes
}

/// A copy of `bytes` in the heap, and its offset there.
pub fn in_heap(bytes: &[u8]) -> (HostBytes, u64) {
    let mut copy = HostBytes::unspecified(bytes.len()).unwrap();
    copy.as_mut_slice().copy_from_slice(bytes);
    let offset = Buffers::input(copy.borrow(0..bytes.len())).heap_offset(memory::Side::Input).unwrap();
    (copy, offset)
}

impl End {
    pub fn new(link: impl Link + 'static, bell: Arc<Bell>) -> Self {
        Self { link: Rc::new(RefCell::new(link)), bell }
    }

    pub fn link(&self) -> RefMut<'_, dyn Link> {
        self.link.borrow_mut()
    }

    pub async fn rings_within(&self, patience: Duration) -> bool {
        let mut rung = Vec::new();
        // A bell may return with nothing that is new.
        let ring = async {
            while rung.is_empty() {
                self.bell.wait(&mut rung).await.unwrap();
            }
        };
        let rang = tokio::time::timeout(patience, ring).await.is_ok();
        assert!(rung.iter().all(|&peer| peer == PEER));
        rang
    }

    /// Waits for the bell, answers it, and returns whether the peer has hung up.
    pub async fn answer(&self) -> bool {
        assert!(self.rings_within(PATIENCE).await, "the bell never rang");
        self.link().answer().unwrap()
    }

    /// Waits as the NIC actor does, so only the bell gets it to look again.
    pub async fn until<T>(
        &self,
        interest: Interest,
        mut look: impl FnMut(&mut dyn Link) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        let mut armed = false;
        loop {
            let found = look(&mut *self.link())?;
            self.link().flush()?;
            match found {
                Some(found) => return Ok(found),
                None if armed => _ = self.answer().await,
                None => self.link().arm(interest)?,
            }
            armed = !armed;
        }
    }

    pub async fn flush(&self) {
        self.until(Interest::FramesAndRoom, |link| Ok(link.flush()?.then_some(()))).await.unwrap();
    }

    /// Sends the frame with this number, and overwrites its payload as soon as the link has taken it.
    pub async fn send(&self, number: usize, len: usize) {
        let mut bytes = payload(number, len);
        let send = |link: &mut dyn Link| Ok(link.send(&header(number), bytes[..].into())?.then_some(()));
        self.until(Interest::FramesAndRoom, send).await.unwrap();
        bytes.fill(0);
        self.flush().await;
    }

    /// Lends the frame with this number, whose payload is at `offset` of the heap.
    pub fn lend(&self, number: usize, offset: u64, len: usize) {
        assert!(self.link().shared_heap().unwrap().send_lent(&header(number), offset, len));
    }

    pub async fn until_taken(&self, frames: u64) {
        let look = |link: &mut dyn Link| Ok((link.shared_heap().unwrap().taken() == frames).then_some(()));
        self.until(Interest::FramesAndRoom, look).await.unwrap();
    }

    pub async fn peek(&self) -> io::Result<(Header, usize)> {
        self.until(Interest::Frames, |link| Ok(link.peek()?.map(|(header, len)| (*header, len)))).await
    }

    /// The unconsumed payload of the frame that was peeked.
    pub async fn fill(&self) -> Vec<u8> {
        self.until(Interest::Frames, |link| Ok(link.fill()?.then_some(()))).await.unwrap();
        let mut bytes = Vec::new();
        self.link().payload().append_to(&mut bytes);
        bytes
    }

    pub async fn receive(&self, number: usize, len: usize) {
        assert_eq!(self.peek().await.unwrap(), (header(number), len));
        assert!(self.fill().await == payload(number, len), "frame {number} has the wrong payload");
        self.link().consume(len);
        self.link().flush().unwrap();
    }
}

pub fn bells() -> [Arc<Bell>; 2] {
    [(); 2].map(|()| Bell::new().unwrap())
}

pub fn in_real_time(test: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test);
}

pub async fn connected() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let ours = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    (ours, listener.accept().await.unwrap().0)
}

pub fn shm(case: impl AsyncFn(End, End)) {
    in_real_time(async {
        let ([first, second], (ours, theirs)) = (bells(), tokio::net::UnixStream::pair().unwrap());
        let (ours, theirs) = tokio::join!(
            ShmLink::open(ours, true, first.ringer(PEER)),
            ShmLink::open(theirs, false, second.ringer(PEER))
        );
        case(End::new(ours.unwrap(), first), End::new(theirs.unwrap(), second)).await;
    });
}

pub fn tcp(case: impl AsyncFn(End, End)) {
    over_tcp(case, async |socket, _, ringer| TcpLink::new(socket.into_std()?, ringer));
}

pub fn tls(case: impl AsyncFn(End, End)) {
    over_tcp(case, async |socket, side, ringer| {
        TcpLink::encrypted(TlsKey::new(&[7; 32])?.start(socket, side).await?, ringer)
    });
}

fn over_tcp(
    case: impl AsyncFn(End, End),
    open: impl AsyncFn(TcpStream, Side, Ringer) -> io::Result<TcpLink>,
) {
    in_real_time(async {
        let ([first, second], (ours, theirs)) = (bells(), connected().await);
        let (ours, theirs) = tokio::join!(
            open(ours, Side::Caller, first.ringer(PEER)),
            open(theirs, Side::Listener, second.ringer(PEER))
        );
        case(End::new(ours.unwrap(), first), End::new(theirs.unwrap(), second)).await;
    });
}

pub fn rdma(case: impl AsyncFn(End, End)) {
    Wires::BOTH.test(async |a, b, _| case(a, b).await);
}

pub fn sealed_rdma(case: impl AsyncFn(End, End)) {
    Wires { is_encrypted: true, ..Wires::BOTH }.test(async |a, b, _| case(a, b).await);
}

/// Both ends are the same link.
pub fn loopback(case: impl AsyncFn(End, End)) {
    in_real_time(async {
        let bell = Bell::new().unwrap();
        let end = End::new(LoopLink::new(bell.ringer(PEER)), bell);
        case(end.clone(), end).await;
    });
}

/// Once with the usual figures, and once with less room than a frame's header and packets of odd size.
pub fn sim(case: impl AsyncFn(End, End)) {
    let jitter = Duration::from_micros(40);
    let tight = Path { jitter, packet_bytes: 13, room_bytes: 50, max_payload: 3000, ..Path::NETWORK };
    for between in [Path::NETWORK, tight] {
        Network::run(Layout { between, ..Layout::new(vec![0, 1]) }, async |network| {
            let [first, second] = bells();
            let ours = End::new(network.link(0, 1, first.ringer(PEER)), first);
            case(ours, End::new(network.link(1, 0, second.ringer(PEER)), second)).await;
        });
    }
}
