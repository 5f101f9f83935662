//! Endpoints, addresses, and the life of a connection.

use std::time::Duration;

use fanfold::{Address, Error};
use fanfold_tests::assert_fails;
use fanfold_tests::ranks::{Rendezvous, TIMEOUT, run};
use futures::future::{try_join, try_join_all};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::service::{ADD, router};
use crate::stage::{Server, links, play_role, settings};

#[test]
fn both_ends_send_serve_and_see_the_other_go() {
    for link in links() {
        run(async {
            let endpoint = settings(link).bind("127.0.0.1:0").await.unwrap();
            let (near, far) =
                try_join(settings(link).dial(endpoint.address()), endpoint.accept()).await.unwrap();
            drop(endpoint);
            let serving = tokio::spawn(router().serve(&near));
            assert_eq!(far.client().call(ADD, &(1, 2)).await, Ok(3));

            far.lane(7).send(&[1u8, 2, 3]).await.unwrap();
            far.send(&[4u8]).await.unwrap();
            assert_fails(near.recv(&mut [0f32]).await, "the service at 127.0.0.1");
            assert_eq!(near.recv_vec::<u8>().await, Ok(vec![4]));
            let late = far.with_timeout(Duration::from_millis(5)).recv_vec::<u8>().await;
            assert_fails(late, &format!("process id {}", std::process::id()));

            far.close().await.unwrap();
            assert_eq!(far.gone().await, Ok(Error::Closed));
            assert!(matches!(near.gone().await, Ok(Error::Disconnected { .. })));
            assert_eq!(near.lane(7).recv_vec::<u8>().await, Ok(vec![1, 2, 3]));
            assert_eq!(serving.await.unwrap(), Ok(()));
        });
    }
}

#[test]
fn a_service_starts_late_dies_and_restarts_at_its_address() {
    play_role();
    for link in links() {
        let port = Rendezvous::reserve();
        assert_fails(settings(link).dial(port.address()).wait(), "could not connect to 127.0.0.1");
        for _ in 0..2 {
            let dialling = settings(link).dial_within(port.address(), TIMEOUT);
            let dialling = std::thread::spawn(|| dialling.wait().unwrap());
            let server = Server::start(link, "thread", &port.address());
            let peer = dialling.join().unwrap();
            assert_eq!(peer.client().call(ADD, &(1, 2)).wait(), Ok(3));
            drop(server);
            assert!(matches!(run(peer.gone()), Ok(Error::Disconnected { .. })));
        }
    }
}

#[test]
fn a_crowd_connects_at_once_and_leaves_nothing_behind() {
    play_role();
    for link in ["shm", "tcp"] {
        let server = Server::start(link, "threads", "127.0.0.1:0");
        let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", server.process.id())).unwrap().count();
        let visit = async |number| {
            let sum = settings(link).dial(&server.address).await?.client().call(ADD, &(number, 1)).await;
            sum.map(|sum| assert_eq!(sum, number + 1))
        };
        run(visit(0)).unwrap();
        let before = descriptors();
        run(try_join_all((0..100).map(visit))).unwrap();
        fanfold_tests::processes::wait_until("its descriptors were closed", || descriptors() <= before);
    }
}

#[test]
fn strangers_are_never_accepted() {
    run(async {
        let endpoint = settings("tcp").bind("localhost:0").await.unwrap();
        let address = endpoint.address();
        let mut probe = TcpStream::connect(address.to_string()).await.unwrap();
        probe.write_all(&b"GET / HTTP/1.1\r\n".repeat(8)).await.unwrap();
        let guess = settings("tcp").secret("a guess").dial_within(address, TIMEOUT).await;
        assert!(matches!(guess, Err(Error::WrongSecret { .. })), "{guess:?}");
        assert_fails(settings("shm").dial(address).await, "does not allow");

        settings("tcp").dial(address).await.unwrap().send(&[7u8]).await.unwrap();
        assert_eq!(endpoint.accept().await.unwrap().recv_vec::<u8>().await, Ok(vec![7]));
    });
}

#[test]
fn addresses_are_text_as_people_write_it() {
    let address: Address = " TCP://head:7411/ , [::1]:80\r\n".parse().unwrap();
    assert_eq!(address.to_string(), "head:7411,[::1]:80");
    assert_eq!(serde_json::from_str::<Address>(&serde_json::to_string(&address).unwrap()).unwrap(), address);
    for text in ["", "head", "head:port", "head:70000", "a:1,,b:2"] {
        assert_fails(text.parse::<Address>(), "HOST:PORT");
    }
    assert_fails(settings("tcp").bind("7411").wait(), "HOST:PORT");
    let taken = settings("tcp").bind("127.0.0.1:0").wait().unwrap();
    assert_fails(settings("tcp").bind(taken.address()).wait(), "in use");
}
