//! The floor for a tensor over TCP: two spinning processes and a bare socket.

use std::io::{ErrorKind, Read, Result, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use crate::{Caller, Work, sample, tensor};

fn tuned(socket: TcpStream) -> TcpStream {
    socket.set_nodelay(true).unwrap();
    socket.set_nonblocking(true).unwrap();
    rustix::net::sockopt::set_tcp_congestion(&socket, "reno").unwrap();
    socket
}

/// Moves `len` bytes by `step`, which is told how many have moved. Returns false once the peer has gone.
fn spin(len: usize, mut step: impl FnMut(usize) -> Result<usize>) -> bool {
    let mut moved = 0;
    while moved < len {
        match step(moved) {
            Ok(bytes @ 1..) => moved += bytes,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            _ => return false,
        }
    }
    true
}

pub fn serve(tensor_bytes: usize) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    println!("{}", listener.local_addr().unwrap());
    let (mut socket, mut tensor) = (tuned(listener.accept().unwrap().0), tensor(tensor_bytes));
    while spin(tensor_bytes, |moved| socket.read(&mut tensor[moved..])) {
        socket.write_all(&sample(&tensor).to_le_bytes()).unwrap();
    }
}

/// It only pushes.
#[derive(Clone)]
pub struct Client {
    socket: Arc<TcpStream>,
    tensor: Arc<[u8]>,
    sampled: u64,
}

impl Caller for Client {
    async fn connect(address: &str, tensor_bytes: usize) -> Self {
        let (socket, tensor) = (tuned(TcpStream::connect(address).unwrap()), tensor(tensor_bytes));
        Self { socket: socket.into(), sampled: sample(&tensor), tensor: tensor.into() }
    }

    async fn call(&mut self, _: Work) {
        let (mut socket, mut reply) = (&*self.socket, [0; 8]);
        assert!(spin(self.tensor.len(), |moved| socket.write(&self.tensor[moved..])));
        assert!(spin(reply.len(), |moved| socket.read(&mut reply[moved..])));
        assert_eq!(u64::from_le_bytes(reply), self.sampled);
    }
}
