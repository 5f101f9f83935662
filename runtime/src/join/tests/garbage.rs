//! Real conversations, garbled on the way by a seeded relay.

use fastrand::Rng;
use futures::StreamExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex, split};
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::*;
use crate::join::Encryption;

const HANDSHAKE_BYTES: usize = GREETING_BYTES + PROOF_BYTES;

fn seeds() -> std::ops::Range<u64> {
    let range = std::env::var("FUZZ_SEEDS").unwrap_or("0..100".into());
    let (first, end) = range.split_once("..").expect("FUZZ_SEEDS is a range, such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Passes bytes on, and from the one that `start` counts to, changes one, adds some, or ends the stream.
async fn garble(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut start: usize,
    mut random: Rng,
) {
    let mut bytes = Vec::with_capacity(4096);
    while from.read_buf(&mut bytes).await.is_ok_and(|len| len > 0) {
        let (len, mut is_last) = (bytes.len(), false);
        if start < len {
            match random.u8(..8) {
                0 => (is_last, _) = (true, bytes.truncate(start)),
                1 => drop(bytes.splice(start..start, vec![!bytes[start]; random.usize(1..2000)])),
                2 => bytes[start] = if bytes[start] == 0 { 1 } else { 0 },
                3 | 4 => bytes[start] ^= random.u8(1..),
                _ => bytes[start] ^= 1 << random.u8(..8),
            }
        }
        if to.write_all(&bytes).await.is_err() || is_last {
            break;
        }
        start = start.wrapping_sub(len);
        bytes.clear();
    }
    let _ = to.shutdown().await;
}

/// Garbles one of the two directions.
async fn relay(near: impl Stream, far: impl Stream, start: usize, upwards: bool, mut random: Rng) {
    let ((from_near, to_near), (from_far, to_far)) = (split(near), split(far));
    let [up, down] = if upwards { [start, usize::MAX] } else { [usize::MAX, start] };
    tokio::join!(garble(from_near, to_far, up, random.fork()), garble(from_far, to_near, down, random));
}

/// This covers the bytes that say whether to encrypt, and then those of TLS.
#[tokio::test(start_paused = true)]
async fn a_garbled_handshake_admits_nobody_to_a_plain_or_altered_stream() {
    let (one, zero) = (identity(1).await, identity(0).await);
    for seed in seeds().chain(1 << 32..(1 << 32) + 2 * HANDSHAKE_BYTES as u64) {
        let mut random = Rng::with_seed(seed);
        let (upwards, start) =
            (seed % 2 == 0, if seed < 1 << 32 { random.usize(..600) } else { seed as u32 as usize / 2 });
        let ((mut caller, near), (far, mut listener)) = (duplex(8192), duplex(8192));
        let talk = async |key: Option<TlsKey>, stream, side| {
            let mut stream = key.expect("it should be encrypted").start(stream, side).await?;
            stream.write_u64(seed).await?;
            assert_eq!(stream.read_u64().await?, seed);
            Ok::<_, Refusal>(())
        };
        let call = async { talk(one.call(&mut caller, 0).await?, caller, Side::Caller).await };
        let listen = async { talk(answer(&zero, &mut listener).await?.1, listener, Side::Listener).await };
        let (called, answered, _) = tokio::join!(
            timeout(PATIENCE, call),
            timeout(PATIENCE, listen),
            timeout(PATIENCE, relay(near, far, start, upwards, random))
        );
        let victim = if upwards { answered } else { called };
        assert!(start >= HANDSHAKE_BYTES || matches!(victim, Ok(Err(_))), "seed {seed}: {victim:?}");
    }
}

/// With encryption off, so that the garbage reaches the parsers. No rank calls an address that it hears.
#[tokio::test]
async fn a_garbled_rendezvous_ends_in_time() {
    const TIMEOUT: Duration = Duration::from_millis(300);
    let meet = async |seed| {
        let (port, listener) = (Port::new(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let rank = |rank| port.rank(rank, 2).transports("tcp").encryption(Encryption::Off).timeout(TIMEOUT);
        let guest = rank(1).rendezvous(format!("tcp://{}", listener.local_addr().unwrap()));
        let mut random = Rng::with_seed(seed);
        let (start, upwards) = (HANDSHAKE_BYTES + random.usize(..220), random.bool());
        let pass_on = async {
            relay(listener.accept().await.unwrap().0, port.connect().await, start, upwards, random).await;
            std::future::pending().await
        };
        let outcomes = tokio::select! {
            outcomes = timeout(PATIENCE, join_all([join(rank(0)), join(guest)])) => outcomes,
            () = pass_on => unreachable!(),
        };
        outcomes.unwrap_or_else(|_| panic!("seed {seed} hangs")).iter().any(Result::is_err)
    };
    let failures = futures::stream::iter(seeds()).map(meet).buffer_unordered(16);
    assert!(failures.filter(|&failed| std::future::ready(failed)).count().await > 0);
}
