//! The bytes between two TCP links, as a relay on loopback sees and changes them.

use std::io::{self, ErrorKind};
use std::time::Duration;

use fanfold_transports::{Bell, Header, Link, Side, TcpLink, TlsKey};
use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::yield_now;

const PATIENCE: Duration = Duration::from_secs(20);
const PREFIX_BYTES: usize = 64;

type Frame = (Header, Vec<u8>);

async fn pair(listener: &TcpListener) -> (TcpStream, TcpStream) {
    let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    near.set_nodelay(true).unwrap();
    (near, listener.accept().await.unwrap().0)
}

/// Sends `frames` through a relay that may `meddle` with all that follows the handshake. Returns the
/// whole frames that came out, and the error that ended the link.
async fn relay(
    encrypted: bool,
    frames: &[Frame],
    mut random: Rng,
    meddle: impl FnOnce(&mut Vec<u8>),
) -> (Vec<Frame>, io::Error) {
    let (listener, bell) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Bell::new().unwrap());
    let ((sender, mut from), (mut to, receiver)) = (pair(&listener).await, pair(&listener).await);
    let open = async |socket: TcpStream, side| match encrypted {
        true => TcpLink::encrypted(TlsKey::new(&[7; 32])?.start(socket, side).await?, bell.ringer(0)),
        false => TcpLink::new(socket.into_std()?, bell.ringer(0)),
    };
    let (mut sender, mut receiver) = tokio::select! {
        links = async { tokio::try_join!(open(sender, Side::Caller), open(receiver, Side::Listener)) } => links.unwrap(),
        ended = tokio::io::copy_bidirectional(&mut from, &mut to) => panic!("{ended:?}"),
    };
    let send = async {
        for (header, payload) in frames {
            while !sender.send(header, payload[..].into()).unwrap() {
                yield_now().await;
            }
        }
        while !sender.flush().unwrap() {
            yield_now().await;
        }
        sender.hang_up();
    };
    let mut cuts = random.fork();
    let pass_on = async move {
        let mut wire = Vec::new();
        from.read_to_end(&mut wire).await.unwrap();
        meddle(&mut wire);
        let mut rest = &wire[..];
        while let Some(piece) =
            rest.split_off(..size(&mut cuts, 18).max(1).min(rest.len())).filter(|piece| !piece.is_empty())
            && to.write_all(piece).await.is_ok()
        {
            yield_now().await;
        }
    };
    let receive = async move {
        let mut frames = Vec::new();
        loop {
            match receive(&mut receiver, &mut random).await {
                Ok(frame) => frames.push(frame),
                Err(error) => return (frames, error),
            }
        }
    };
    tokio::time::timeout(PATIENCE, async { tokio::join!(send, pass_on, receive).2 }).await.expect("it hangs")
}

/// Takes the next frame by a random mix of the ways that there are.
async fn receive(link: &mut TcpLink, random: &mut Rng) -> io::Result<Frame> {
    let mut payload = Vec::new();
    loop {
        yield_now().await;
        let Some((header, left)) = link.peek()?.map(|(header, left)| (*header, left)) else { continue };
        assert!(left <= link.max_payload());
        let mut part = vec![0; size(random, 20).max(1).min(left)];
        if left > 0 && random.bool() {
            let bytes = link.read_into((&mut part[..]).into())?;
            part.truncate(bytes);
        } else if link.fill()? {
            let bytes = link.payload().part(0, part.len());
            fanfold_core::ViewMut::from(&mut part[..]).write(bytes);
            link.consume(part.len());
        } else {
            continue;
        }
        payload.extend_from_slice(&part);
        if part.len() == left {
            return Ok((header, payload));
        }
    }
}

/// Up to `1 << bits`, with each order of magnitude as likely as another.
fn size(random: &mut Rng, bits: u32) -> usize {
    let bits = random.u32(..=bits);
    random.usize(..=1 << bits)
}

fn frames(random: &mut Rng) -> Vec<Frame> {
    let frame = |_| {
        let mut payload = vec![0; size(random, 19)];
        random.clone().fill(&mut payload);
        (std::array::from_fn(|_| random.u64(..)), payload)
    };
    (0..6).map(frame).collect()
}

/// Flips a bit, or cuts, repeats or overwrites a run of bytes, often near the start.
fn garble(wire: &mut Vec<u8>, random: &mut Rng) {
    let start = if random.bool() { size(random, 8) % wire.len() } else { random.usize(..wire.len()) };
    let run = start..wire.len().min(start + 1 + size(random, 15));
    match random.u8(..5) {
        0 => wire.truncate(start),
        1 => drop(wire.drain(run)),
        2 => drop(wire.splice(start..start, wire[run].to_vec())),
        3 => random.fill(&mut wire[run]),
        _ => wire[start] ^= 1 << random.u8(..8),
    }
}

fn seeds() -> std::ops::Range<u64> {
    let range = std::env::var("FUZZ_SEEDS").unwrap_or("0..100".into());
    let (first, end) = range.split_once("..").expect("FUZZ_SEEDS is a range, such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

#[tokio::test]
async fn a_payload_shows_on_a_plain_wire_and_never_on_an_encrypted_one() {
    const WORDS: &[u8] = b"the weights of the model";
    let sent = [1, 20_000].map(|times| (bytemuck::cast([b'h'; 40]), WORDS.repeat(times)));
    for encrypted in [false, true] {
        let look = |wire: &mut Vec<u8>| {
            for telltale in [&WORDS[..8], b"hhhhhhhh"] {
                assert_eq!(wire.windows(8).any(|bytes| bytes == telltale), !encrypted);
            }
        };
        let (received, end) = relay(encrypted, &sent, Rng::with_seed(0), look).await;
        assert!(received == sent && end.kind() == ErrorKind::UnexpectedEof, "{end}");
    }
}

#[tokio::test]
async fn a_flipped_bit_in_any_byte_of_a_record_is_an_error() {
    // What follows is long, so that a larger length in the record's header does not just run off the end.
    let sent = [([1; 5], vec![2; 3]), ([3; 5], vec![4; 40_000])];
    // The first three bytes are a type and a version that mean nothing in TLS 1.3.
    for byte in 3..5 + PREFIX_BYTES + 3 + 17 {
        let (received, error) =
            relay(true, &sent, Rng::with_seed(0), |wire| wire[byte] ^= 1 << (byte % 8)).await;
        assert!(received.is_empty() && error.to_string().contains("altered on the way"), "{byte}: {error}");
    }
}

#[tokio::test]
async fn a_garbled_encrypted_stream_gives_only_frames_that_were_sent() {
    for seed in seeds() {
        let mut random = Rng::with_seed(seed);
        let sent = frames(&mut random);
        let (received, _) = relay(true, &sent, random.fork(), |wire| garble(wire, &mut random)).await;
        assert!(sent.starts_with(&received), "seed {seed}");
    }
}

#[tokio::test]
async fn a_garbled_plain_stream_is_read_as_its_lengths_say() {
    for seed in seeds() {
        let (mut random, mut seen) = (Rng::with_seed(seed), Vec::new());
        let (received, error) = relay(false, &frames(&mut random), random.fork(), |wire| {
            garble(wire, &mut random);
            seen = wire.clone();
        })
        .await;
        let (mut rest, mut expected, mut end) = (&seen[..], Vec::new(), ErrorKind::UnexpectedEof);
        while let Some(prefix) = rest.split_off(..PREFIX_BYTES) {
            let len = bytemuck::pod_read_unaligned::<usize>(&prefix[40..48]);
            if len > 512 << 10 {
                end = ErrorKind::Other;
                break;
            }
            let Some(payload) = rest.split_off(..len) else { break };
            expected.push((bytemuck::pod_read_unaligned(&prefix[..40]), payload.to_vec()));
        }
        assert!(received == expected && error.kind() == end, "seed {seed}: {error}");
    }
}
