//! The `redis://` rendezvous against a mock. The system tests have a real server.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use fanfold_tests::processes::wait_until;
use rustix::process::Signal;

use super::*;

static WRITES: AtomicUsize = AtomicUsize::new(0);

/// Leaves the first write unanswered, and refuses the others.
fn serve(stream: TcpStream) {
    for line in BufReader::new(&stream).split(b'\n').map_while(Result::ok) {
        let reply = match line.trim_ascii_end() {
            b"CLIENT" => "+OK\r\n",
            b"DEL" => ":0\r\n",
            b"SET" if WRITES.fetch_add(1, SeqCst) > 0 => "-ERR it was asked again\r\n",
            _ => "",
        };
        let _ = (&stream).write_all(reply.as_bytes());
    }
}

#[test]
fn a_request_that_a_signal_interrupts_is_made_again() {
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let rendezvous = format!("redis://{}/job", server.local_addr().unwrap());
    thread::spawn(move || {
        server.incoming().flatten().for_each(|stream| drop(thread::spawn(|| serve(stream))))
    });
    let rank = Process::start(&mut place(Command::new(RANK), 0, 2, &rendezvous));
    wait_until("the rank wrote", || WRITES.load(SeqCst) > 0);
    // The first stop may come before it has begun to read.
    wait_until("the rank wrote again", || {
        rank.signal(Signal::STOP);
        thread::sleep(Duration::from_millis(20));
        rank.signal(Signal::CONT);
        thread::sleep(Duration::from_millis(100));
        WRITES.load(SeqCst) > 1 || rank.output().contains("could not")
    });
    rank.fails_saying("it was asked again");
}
