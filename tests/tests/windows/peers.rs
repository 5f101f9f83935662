//! Windows between processes that share no world.

use std::sync::Arc;

use fanfold::rpc::{Method, Router};
use fanfold::{Access, Ending, Error, HostBuffer, Peer, Ticket, WindowError};
use fanfold_tests::polling::until;
use fanfold_tests::processes::SECRET;
use fanfold_tests::ranks::run;

use crate::{builder, count, counting, refusal, transports};

/// A connection as its listening end has it, and as the other does.
fn connect(transport: &str) -> (Peer, Peer) {
    let settings = builder(transport).secret(SECRET);
    let endpoint = settings.clone().bind("127.0.0.1:0").wait().unwrap();
    let dialled = settings.dial(endpoint.address()).wait().unwrap();
    (endpoint.accept().wait().unwrap(), dialled)
}

#[test]
fn a_ticket_travels_in_a_call_and_its_handler_fills_the_pages() {
    const FILL: Method<(u32, Ticket<u32>), ()> = Method::new("fill");
    for transport in transports() {
        let settings = builder(&transport).secret(SECRET);
        run(async {
            let endpoint = settings.clone().bind("127.0.0.1:0").await.unwrap();
            let router = Router::new().route(FILL, |(value, ticket), context| async move {
                let remote = context.peer().expect("a peer calls").open(&ticket).await?;
                remote.put(&HostBuffer::from_slice(&vec![value; ticket.len()])?, 0).await?;
                Ok(remote.finish().await?)
            });
            let server = tokio::spawn(router.serve(&endpoint));
            let (peer, window) = (settings.dial(endpoint.address()).await.unwrap(), Arc::new(counting(8)));
            let grant = window.grant_pages([6..8, 1..2], Access::Write).unwrap();
            let ticket = peer.ticket(&grant).unwrap();
            let returned = tokio::spawn(async move { grant.returned().await });
            peer.client().call(FILL, &(9, ticket)).await.unwrap();
            assert_eq!(returned.await.unwrap(), Ok(Ending::Finished));
            assert_eq!(window.read(..).unwrap().to_vec().unwrap(), [0, 9, 2, 3, 4, 5, 9, 9]);
            server.abort();
        });
    }
}

#[test]
fn either_end_can_own_and_a_ticket_is_for_its_connection_alone() {
    for transport in transports() {
        let (ends, others, window) = (connect(&transport), connect(&transport), counting(50));
        for (owner, holder) in [(&ends.0, &ends.1), (&ends.1, &ends.0)] {
            let grant = window.grant(10.., Access::Read).unwrap();
            let (ticket, mut seen) = (owner.ticket(&grant).unwrap(), HostBuffer::zeroed(40).unwrap());
            holder.open(&ticket).wait().unwrap().get(&mut seen, 0).wait().unwrap();
            assert_eq!(seen[..], count(10..50));
            for stranger in [owner, &others.0, &others.1] {
                assert_eq!(refusal(stranger.open(&ticket).wait()), WindowError::Foreign);
            }
        }
    }
}

#[test]
fn a_grant_keeps_no_connection_open_and_errors_name_the_peer() {
    for transport in transports() {
        let ((owner, holder), window) = (connect(&transport), counting(4));
        let (grant, name) = (window.grant(.., Access::Write).unwrap(), holder.to_string());
        let remote = holder.open(&owner.ticket(&grant).unwrap()).wait().unwrap();
        drop(owner);
        assert_eq!(grant.returned().wait(), Ok(Ending::Revoked));
        until(|| matches!(remote.put(&[1], 0).wait(), Err(Error::Disconnected { peer, .. }) if peer == name));

        let (owner, holder) = connect(&transport);
        let grant = window.grant(.., Access::Write).unwrap();
        owner.ticket(&grant).unwrap();
        drop(holder);
        let ending = grant.returned().wait().unwrap();
        assert!(ending.to_string().starts_with(&format!("{owner} is gone")), "{ending}");
    }
}
