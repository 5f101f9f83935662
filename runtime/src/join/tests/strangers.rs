use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::*;
use crate::join::door::SPARE_HANDSHAKES;
use crate::join::handshake::VERSION;

#[tokio::test]
async fn strangers_neither_fail_nor_delay_a_join() {
    let port = Port::new();
    let host = tokio::spawn(join(port.rank(0, 2)));
    let mut silent = Vec::new();
    for _ in 0..SPARE_HANDSHAKES + 10 {
        silent.push(port.connect().await);
    }
    assert_eq!(silent[0].read(&mut [0]).await.unwrap(), 0, "the oldest should have been dropped");

    port.connect().await.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").await.unwrap();
    let newer = Identity { version: VERSION + 1, ..Identity::new(Key::random().unwrap(), 1) };
    assert!(matches!(newer.call(&mut port.connect().await, 0).await, Err(Refusal::WrongSecret)));
    let errors = errors([port.rank(1, 2).secret("a guess")]).await;
    assert!(matches!(errors[0], Error::WrongSecret { .. }), "{errors:?}");

    assert_eq!(join(port.rank(1, 2)).await.unwrap().rank, 1);
    assert_eq!(host.await.unwrap().unwrap().rank, 0);
}

#[tokio::test]
async fn a_flood_of_silent_callers_does_not_crowd_out_a_slow_rank() {
    let port = Port::new();
    let _host = tokio::spawn(join(port.rank(0, 2)));
    let ((mut caller, mut near), mut far) = (duplex(256), port.connect().await);
    let slow_network = async {
        let mut greeting = [0; GREETING_BYTES];
        near.read_exact(&mut greeting).await.unwrap();
        far.write_all(&greeting).await.unwrap();
        far.readable().await.unwrap();
        let mut silent = Vec::new();
        for _ in 0..2 * SPARE_HANDSHAKES {
            silent.push(port.connect().await);
        }
        assert_eq!(silent[0].read(&mut [0]).await.unwrap(), 0, "the oldest should have been dropped");
        tokio::io::copy_bidirectional(&mut near, &mut far).await
    };
    let rank = identity(1).await;
    tokio::select! {
        outcome = rank.call(&mut caller, 0) => drop(outcome.unwrap()),
        ended = slow_network => panic!("rank 0 hung up: {ended:?}"),
    }
}

#[tokio::test]
async fn callers_that_greet_and_prove_nothing_are_bounded_and_delay_no_join() {
    let port = Port::new();
    let host = tokio::spawn(join(port.rank(0, 2)));
    let (greeting, _) = record(&Key::random().unwrap()).await;
    let mut stalled = Vec::new();
    for _ in 0..SPARE_HANDSHAKES + 10 {
        let mut stream = port.connect().await;
        stream.write_all(&greeting[..GREETING_BYTES]).await.unwrap();
        stream.read_exact(&mut [0; GREETING_BYTES]).await.unwrap();
        stalled.push(stream);
    }
    assert_eq!(stalled[0].read(&mut [0]).await.unwrap(), 0, "the oldest should have been dropped");
    join(port.rank(1, 2)).await.unwrap();
    host.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_timeout_mentions_a_refused_secret() {
    discount_stalls();
    let port = Port::new();
    let errors = errors([port.rank(0, 2).timeout(Duration::from_secs(1)), port.rank(1, 2).secret("x")]).await;
    assert_says(&errors[0], "waiting for rank 1");
    assert_says(&errors[0], "refused 1 connection(s) with a different secret");
}

/// Everything that each end of a good handshake sent: the caller's bytes, then the listener's.
async fn record(key: &Key) -> (Vec<u8>, Vec<u8>) {
    let (mut caller, mut near) = duplex(256);
    let (mut far, mut listener) = duplex(256);
    let relay = pass_handshake(&mut near, &mut far);
    let (one, zero) = (Identity::new(key.clone(), 1), Identity::new(key.clone(), 0));
    let (called, answered, sent) =
        tokio::join!(one.call(&mut caller, 0), answer(&zero, &mut listener), relay);
    called.unwrap();
    assert_eq!(answered.unwrap().0, 1);
    sent
}

#[tokio::test]
async fn a_recorded_handshake_is_no_use_again() {
    let key = Key::random().unwrap();
    let (up, down) = record(&key).await;
    assert_ne!(up[GREETING_BYTES..], down[GREETING_BYTES..], "each role needs its own proof");

    let (mut ours, mut theirs) = duplex(256);
    theirs.write_all(&up).await.unwrap();
    assert!(matches!(answer(&Identity::new(key.clone(), 0), &mut ours).await, Err(Refusal::WrongSecret)));
    let mut reply = [1; GREETING_BYTES + PROOF_BYTES];
    theirs.read_exact(&mut reply).await.unwrap();
    assert_eq!(reply[GREETING_BYTES..], [0; PROOF_BYTES], "a stranger should be shown no proof");

    theirs.write_all(&down).await.unwrap();
    assert!(matches!(Identity::new(key, 1).call(&mut ours, 0).await, Err(Refusal::WrongSecret)));
}

#[tokio::test]
async fn a_handshake_is_bound_to_its_member_and_ranks() {
    let secret = Key::random().unwrap();
    let shake = async |member, wanted| {
        let (mut near, mut far) = duplex(256);
        let caller = Identity::new(secret.for_member(member), 1);
        let listener = Identity::new(secret.for_member(7), 2);
        tokio::join!(caller.call(&mut near, wanted), answer(&listener, &mut far))
    };
    assert!(matches!(shake(7, 2).await, (Ok(_), Ok((1, _)))));
    assert!(matches!(shake(7, 3).await, (Err(Refusal::WrongRank), Err(Refusal::WrongRank))));
    assert!(matches!(shake(8, 2).await, (Err(Refusal::WrongSecret), Err(Refusal::WrongSecret))));
}
