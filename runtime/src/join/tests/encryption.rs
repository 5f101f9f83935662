use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::net::TcpListener;

use super::*;
use crate::join::Encryption::{self, Always, Auto, Off};
use crate::join::contact::{Callers, Contact};
use crate::join::settings::{Allowed, Settings};
use crate::join::{Connection, Member, Roster};

/// Whether the link is encrypted between two ranks whose roster says that they are `apart`.
async fn link_is_encrypted(settings: [Encryption; 2], shm: bool, apart: bool) -> bool {
    let (allowed, key) = (Allowed { shm, rdma: false, tcp: true }, Key::random().unwrap());
    let local = |rank| Settings::local(rank, 2, allowed, PATIENCE);
    let open = |rank| {
        let (mut listeners, mut member) = Member::open(allowed).unwrap();
        let mut contact = Contact::open_in(&mut listeners, &local(rank), Callers::Local).unwrap();
        contact.addresses = vec![contact.loopback().into()];
        member.contact = Some(contact);
        member.place.network += u64::from(apart && rank == 1);
        (listeners, member)
    };
    let (listeners, members): (Vec<_>, _) = (0..2).map(open).unzip();
    let roster = Arc::new(Roster::new(members).unwrap());
    let seat = |(rank, listeners)| {
        Membership::first(local(rank), &key.clone().insisting_on(settings[rank]), roster.clone(), listeners)
    };
    let mut ranks: Vec<_> = listeners.into_iter().enumerate().map(seat).collect();
    ranks[0].switchboard.want(1);
    let ends = join_all(ranks.iter_mut().map(|own| own.switchboard.next())).await;
    let ends: Vec<_> = ends.into_iter().map(|(_, end)| matches!(end.unwrap(), Connection::Tls(_))).collect();
    assert_eq!(ends[0], ends[1]);
    ends[0]
}

#[tokio::test]
async fn a_link_is_encrypted_if_either_rank_asks() {
    for caller in [Off, Auto, Always] {
        for both in [Off, Auto, Always].map(|listener| [caller, listener]) {
            assert_eq!(link_is_encrypted(both, true, true).await, both != [Off, Off], "{both:?}");
            assert_eq!(link_is_encrypted(both, false, false).await, both.contains(&Always), "{both:?}");
            assert!(!link_is_encrypted(both, true, false).await, "{both:?}");
        }
    }
}

/// Rank 1 joins through a relay, which flips a bit in the byte from rank 0 that `flip` counts to. Returns
/// rank 1's outcome and the bytes that it sent and received.
async fn join_by_relay(settings: [Encryption; 2], flip: Option<usize>) -> (Result<Membership>, [Vec<u8>; 2]) {
    let (port, relay) = (Port::new(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let rendezvous = format!("tcp://{}", relay.local_addr().unwrap());
    let guest = port.rank(1, 2).rendezvous(rendezvous).encryption(settings[1]);
    let pass_on = async {
        let (near, far) = (relay.accept().await.unwrap().0.into_split(), port.connect().await.into_split());
        join_all([(near.0, far.1, None), (far.0, near.1, flip)].map(async |(mut from, mut to, flip)| {
            let mut seen = Vec::new();
            while let Ok(byte) = from.read_u8().await {
                let _ = to.write_u8(byte ^ u8::from(flip == Some(seen.len()))).await;
                seen.push(byte);
            }
            seen
        }))
        .await
    };
    let (_, guest, seen) = tokio::join!(join(port.rank(0, 2).encryption(settings[0])), join(guest), pass_on);
    (guest, seen.try_into().unwrap())
}

#[tokio::test]
async fn the_roster_shows_only_if_both_ranks_turn_encryption_off_and_the_secret_never() {
    for settings in [[Auto, Auto], [Auto, Off], [Off, Auto], [Off, Off]] {
        let (guest, seen) = join_by_relay(settings, None).await;
        let id = postcard::to_stdvec(&guest.unwrap().station.id).unwrap();
        for seen in seen {
            let shows = |bytes: &[u8]| seen.windows(bytes.len()).any(|window| window == bytes);
            assert_eq!((shows(&id), shows(b"the secret")), (settings == [Off, Off], false), "{settings:?}");
        }
    }
}

#[tokio::test]
async fn an_altered_roster_is_refused() {
    let (_, [_, received]) = join_by_relay([Auto; 2], None).await;
    let error = join_by_relay([Auto; 2], Some(received.len() - 100)).await.0.err().unwrap();
    assert_says(&error, "cannot decrypt");
}

#[tokio::test]
async fn a_relay_that_passes_the_proofs_on_cannot_end_tls_at_itself() {
    let ((mut caller, mut near), (mut far, mut listener)) = (duplex(4096), duplex(4096));
    let (one, zero) = (identity(1).await, identity(0).await);
    let relay = async {
        let (_, down) = pass_handshake(&mut near, &mut far).await;
        // The nearest thing to the session's secret that it has seen.
        let key = || TlsKey::new(down.last_chunk().unwrap()).unwrap();
        tokio::join!(key().start(near, Side::Listener), key().start(far, Side::Caller))
    };
    let (called, answered, _) = tokio::join!(
        async { one.call(&mut caller, 0).await.unwrap().unwrap().start(caller, Side::Caller).await },
        async {
            answer(&zero, &mut listener).await.unwrap().1.unwrap().start(listener, Side::Listener).await
        },
        relay
    );
    assert!(called.is_err() && answered.is_err());
}
