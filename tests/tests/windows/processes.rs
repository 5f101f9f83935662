//! Holders and owners that are processes of their own, and are killed or stopped.

use std::time::Duration;

use fanfold::{Access, Communicator, Ending, Error, Grant, HostBuffer, Ticket, Window, WindowError};
use fanfold_tests::polling::{Polled, until};
use fanfold_tests::processes::{Process, SECRET, place};
use fanfold_tests::ranks::Rendezvous;
use fanfold_tests::rerun::this_test;
use rustix::process::Signal;

use crate::{Host, builder, refusal, transports};

const CHILD_TRANSPORT: &str = "FANFOLD_TEST_CHILD_TRANSPORT";
const LEN: usize = 1 << 20;

/// Runs `parent` as rank 0 on each transport, with `child` as rank 1 in a process of its own.
pub fn with_child(child: impl FnOnce(&Communicator), parent: impl Fn(&str, &Communicator, Process)) {
    if let Ok(transport) = std::env::var(CHILD_TRANSPORT) {
        child(&builder(&transport).connect().wait().unwrap());
        std::process::exit(0);
    }
    for transport in transports() {
        let (rendezvous, mut command) = (Rendezvous::reserve(), this_test());
        command.env(CHILD_TRANSPORT, &transport);
        let process = Process::start(&mut place(command, 1, 2, &rendezvous.address()));
        let joining = builder(&transport).rank(0).world_size(2).rendezvous(rendezvous.address());
        parent(&transport, &joining.secret(SECRET).connect().wait().unwrap(), process);
    }
}

pub fn send_ticket(comm: &Communicator, grant: &Grant<u32>) {
    let holder = 1 - comm.rank();
    comm.send(&postcard::to_stdvec(&comm.ticket(grant, holder).unwrap()).unwrap(), holder).wait().unwrap();
}

pub fn receive_ticket(comm: &Communicator) -> Option<Ticket<u32>> {
    Some(postcard::from_bytes(&comm.recv_vec(1 - comm.rank()).wait().ok()?.data).unwrap())
}

/// For each ticket, puts until it is refused, and then says so.
fn put_until_refused(comm: &Communicator) {
    let data = HostBuffer::from_slice(&vec![7; LEN]).unwrap();
    while let Some(ticket) = receive_ticket(comm) {
        let remote = comm.open(&ticket).wait().unwrap();
        let failure = std::iter::repeat_with(|| remote.put(&data, 0).wait()).find(Result::is_err);
        assert_eq!(refusal(failure.unwrap()), WindowError::Revoked);
        comm.send(&[0u8], 0).wait().unwrap();
    }
}

/// Grants all of a window of zeros, and stops the holder once it is busy putting.
fn stop_while_putting(comm: &Communicator, window: &Host<u32>, holder: &Process) -> Grant<u32> {
    let grant = window.grant(.., Access::Write).unwrap();
    send_ticket(&comm.with_timeout(Duration::from_millis(200)), &grant);
    let (own, mut last) = (grant.open().unwrap(), [0]);
    until(|| own.get(&mut last, LEN - 1).wait().is_ok() && last == [7]);
    holder.stop();
    grant
}

fn zeros() -> Host<u32> {
    Window::new(HostBuffer::zeroed(LEN).unwrap()).unwrap()
}

/// Stops the holder in a put and revokes, until a stop has caught it where it could still write. Returns
/// that grant, or `None` on a transport where it never can.
fn catch_inside(
    transport: &str,
    comm: &Communicator,
    window: &Host<u32>,
    holder: &Process,
) -> Option<Grant<u32>> {
    for _ in 0..if transport == "shm" { 100 } else { 3 } {
        let grant = stop_while_putting(comm, window, holder);
        if let Err(cause) = grant.revoke().wait() {
            assert!(matches!(cause, Error::Timeout { rank: 1, .. }) && transport == "shm", "{cause}");
            assert!(matches!(refusal(window.read(..)), WindowError::InUse { .. }));
            return Some(grant);
        }
        window.write(..).unwrap().fill(0);
        holder.signal(Signal::CONT);
        comm.recv(&mut [0u8], 1).wait().unwrap();
        assert!(window.read(..).unwrap()[..] == vec![0; LEN]);
    }
    assert_ne!(transport, "shm", "no stop came during a copy");
    None
}

/// Its short timeout is for the holder that is stopped, and a loaded machine may outlast it.
fn returned(grant: &Grant<u32>) -> Ending {
    until(|| grant.returned().wait().is_ok());
    grant.returned().wait().unwrap()
}

#[test]
fn a_stopped_holder_keeps_pages_only_while_it_could_still_write() {
    with_child(put_until_refused, |transport, comm, holder| {
        let window = zeros();
        if let Some(grant) = catch_inside(transport, comm, &window, &holder) {
            holder.signal(Signal::CONT);
            assert_eq!(returned(&grant), Ending::Revoked);
            window.write(..).unwrap().fill(0);
            comm.recv(&mut [0u8], 1).wait().unwrap();
            assert!(window.read(..).unwrap()[..] == vec![0; LEN]);
        }
    });
}

#[test]
fn the_end_of_the_link_frees_no_pages_but_the_death_of_the_holder_does() {
    with_child(put_until_refused, |transport, comm, holder| {
        let window = zeros();
        if let Some(grant) = catch_inside(transport, comm, &window, &holder) {
            comm.abort();
            assert!(matches!(grant.returned().wait(), Err(Error::Timeout { rank: 1, .. })));
            holder.signal(Signal::KILL);
            assert_eq!(returned(&grant), Ending::Revoked);
            assert!(window.write(..).is_ok());
        }
    });
}

#[test]
fn the_pages_of_a_holder_that_is_killed_in_a_put_come_back() {
    with_child(put_until_refused, |_, comm, holder| {
        let window = zeros();
        let grant = stop_while_putting(comm, &window, &holder);
        holder.signal(Signal::KILL);
        assert!(matches!(grant.notified().wait(), Err(Error::PeerGone { rank: 1, .. })));
        assert!(matches!(returned(&grant), Ending::HolderGone(Error::PeerGone { rank: 1, .. })));
        assert!(window.write(..).is_ok());
    });
}

#[test]
fn a_put_to_an_owner_that_has_died_raises_no_signal() {
    let put_until_it_fails = |comm: &Communicator| {
        // SAFETY: this only undoes what Rust's start-up did.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let data = HostBuffer::zeroed(4 * LEN).unwrap();
        let remote = comm.open(&receive_ticket(comm).unwrap()).wait().unwrap();
        assert!(std::iter::repeat_with(|| remote.put(&data, 0).wait()).any(|outcome| outcome.is_err()));
    };
    with_child(put_until_it_fails, |_, comm, holder| {
        let window = Window::new(HostBuffer::from_slice(&vec![1; 4 * LEN]).unwrap()).unwrap();
        let grant = window.grant(.., Access::Write).unwrap();
        send_ticket(comm, &grant);
        let (own, mut first) = (grant.open().unwrap(), [1]);
        until(|| own.get(&mut first, 0).wait().is_ok() && first == [0]);
        comm.abort();
        let (status, output) = holder.finish();
        assert!(status.success(), "{status}: {output}");
    });
}

#[test]
fn a_holder_hears_of_an_owner_that_is_stopped_or_killed() {
    let grant_and_sleep = |comm: &Communicator| {
        let window = zeros();
        let grant = window.grant(.., Access::Write).unwrap();
        send_ticket(comm, &grant);
        std::thread::sleep(fanfold_tests::ranks::TIMEOUT);
    };
    with_child(grant_and_sleep, |transport, comm, owner| {
        let (ticket, mut seen) = (receive_ticket(comm).unwrap(), HostBuffer::zeroed(1).unwrap());
        let remote = comm.open(&ticket).wait().unwrap();
        remote.put(&[7], 5).wait().unwrap();
        owner.stop();
        let hurried = comm.with_timeout(Duration::from_millis(50));
        assert!(matches!(hurried.open(&ticket).wait(), Err(Error::Timeout { rank: 1, .. })));
        if transport == "rdma" {
            // The first access of a buffer needs the owner, to connect a queue pair.
            owner.signal(Signal::CONT);
            remote.get(&mut HostBuffer::zeroed(1).unwrap(), 0).wait().unwrap();
            owner.stop();
        } else if transport != "shm" {
            owner.signal(Signal::CONT);
        }
        remote.get(&mut seen, 5).wait().unwrap();
        assert_eq!(seen[..], [7]);
        owner.signal(Signal::KILL);
        until(|| matches!(remote.get(&mut seen, 5).wait(), Err(Error::PeerGone { rank: 1, .. })));
    });
}

#[test]
fn a_put_that_is_closed_under_never_delivers_what_its_memory_holds_later() {
    // More than two sockets hold, and little enough that the heap would reuse its pages.
    const LEN: usize = 3 << 20;
    let own = |comm: &Communicator| {
        let window = Window::new(HostBuffer::zeroed(LEN).unwrap()).unwrap();
        let grant = window.grant(.., Access::Write).unwrap();
        send_ticket(comm, &grant);
        returned(&grant);
        assert!(!window.read(..).unwrap().contains(&!0));
    };
    with_child(own, |transport, comm, owner| {
        if transport != "tcp" {
            return;
        }
        let remote = comm.open(&receive_ticket(comm).unwrap()).wait().unwrap();
        let mut data = HostBuffer::from_slice(&vec![7; LEN]).unwrap();
        owner.stop();
        let mut put = Polled::new(remote.put(&data, 0));
        assert!(!put.poll());
        // The owner asks for the data before it answers this.
        owner.signal(Signal::CONT);
        (0..2).for_each(|_| remote.get(&mut [0], 0).wait().unwrap());
        owner.stop();
        (0..100).for_each(|_| assert!(!put.poll()));
        let _closed = comm.close();
        until(|| put.poll());
        assert_eq!(put.output.take(), Some(Err(Error::Closed)));
        drop(put);
        // Time for the put to give up on an answer.
        std::thread::sleep(Duration::from_millis(100));
        data.fill(!0);
        let _next = HostBuffer::from_slice(&data).unwrap();
        owner.signal(Signal::CONT);
        owner.succeeds();
    });
}
