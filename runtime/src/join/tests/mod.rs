//! Joining, over real loopback sockets.

mod encryption;
mod garbage;
mod links;
mod meeting;
mod processes;
mod roster;
mod settings;
mod strangers;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use fanfold_core::{Error, Result};
use fanfold_transports::{Side, TlsKey, TlsStream};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use super::handshake::{Greeting, Identity, Refusal};
use super::secret::{Key, PROOF_BYTES};
use super::settings::Environment;
use super::socket::Stream;
use super::{Builder, Membership};

/// Ends a test that would otherwise hang. It is below the handshake's deadline, so that a join which
/// waits for a silent caller fails.
const PATIENCE: Duration = Duration::from_secs(8);

const GREETING_BYTES: usize = 56;

/// A loopback port, reserved as a launcher does it.
struct Port {
    address: SocketAddr,
    _reservation: TcpSocket,
}

impl Port {
    fn new() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        Self { address: socket.local_addr().unwrap(), _reservation: socket }
    }

    fn rank(&self, rank: usize, world: usize) -> Builder {
        let builder = Builder::default().rank(rank).world_size(world).secret("the secret").timeout(PATIENCE);
        builder.rendezvous(format!("tcp://{}", self.address))
    }

    /// Connects as soon as rank 0 listens.
    async fn connect(&self) -> TcpStream {
        let retry = async {
            loop {
                match TcpStream::connect(self.address).await {
                    Ok(stream) => return stream,
                    Err(_) => tokio::time::sleep(Duration::from_millis(1)).await,
                }
            }
        };
        tokio::time::timeout(PATIENCE, retry).await.unwrap()
    }

    /// Goes through the handshake with rank 0, and says no more.
    async fn call_as(&self, rank: usize) -> TlsStream<TcpStream> {
        let mut stream = self.connect().await;
        let key = identity(rank).await.call(&mut stream, 0).await.unwrap();
        key.unwrap().start(stream, Side::Caller).await.unwrap()
    }
}

/// Makes this runtime's clock tick only while its thread runs, so that a stalled machine uses up no
/// deadline. For tests in which ranks must meet within a short one.
fn discount_stalls() {
    const TICK: Duration = Duration::from_millis(5);
    let (tick, mut ticks) = tokio::sync::mpsc::channel(1);
    tokio::time::pause();
    // While a blocking task lasts, a paused clock does not leap to the next timer.
    tokio::task::spawn_blocking(move || {
        while tick.blocking_send(()).is_ok() {
            std::thread::sleep(TICK);
        }
    });
    tokio::spawn(async move {
        while ticks.recv().await.is_some() {
            tokio::time::advance(TICK).await;
        }
    });
}

async fn identity(rank: usize) -> Identity {
    let key = Key::load(None, Environment::of(&[("FANFOLD_SECRET", "the secret")]), PATIENCE).await;
    Identity::new(key.unwrap(), rank)
}

/// The listener's side of a handshake, up to TLS.
async fn answer(identity: &Identity, stream: &mut dyn Stream) -> Result<(usize, Option<TlsKey>), Refusal> {
    let greeting = Greeting::read(stream).await?;
    identity.answer(stream, greeting).await
}

/// Takes one call as rank 0, and goes through its handshake.
async fn take_call(listener: &tokio::net::TcpListener) -> TlsStream<TcpStream> {
    let mut stream = listener.accept().await.unwrap().0;
    let (_, key) = answer(&identity(0).await, &mut stream).await.unwrap();
    key.unwrap().start(stream, Side::Listener).await.unwrap()
}

/// Passes a handshake on between a caller and a listener, and returns what each sent.
async fn pass_handshake(near: &mut dyn Stream, far: &mut dyn Stream) -> (Vec<u8>, Vec<u8>) {
    let (mut up, mut down) = (Vec::new(), Vec::new());
    for len in [GREETING_BYTES, PROOF_BYTES] {
        let mut message = vec![0; len];
        near.read_exact(&mut message).await.unwrap();
        far.write_all(&message).await.unwrap();
        up.extend(&message);
        far.read_exact(&mut message).await.unwrap();
        near.write_all(&message).await.unwrap();
        down.extend(&message);
    }
    (up, down)
}

async fn join(builder: Builder) -> Result<Membership> {
    tokio::spawn(builder.join_in(Environment::of(&[]))).await.unwrap()
}

async fn join_together(builders: impl IntoIterator<Item = Builder>) -> Vec<Membership> {
    join_all(builders.into_iter().map(join)).await.into_iter().map(Result::unwrap).collect()
}

async fn errors(builders: impl IntoIterator<Item = Builder>) -> Vec<Error> {
    let outcomes = join_all(builders.into_iter().map(join)).await;
    outcomes.into_iter().map(|outcome| outcome.err().expect("the join should fail")).collect()
}

#[track_caller]
fn assert_says(error: &Error, words: &str) {
    assert!(error.to_string().contains(words), "{error:?} does not say {words:?}");
}
