//! The service over Fanfold.

use std::sync::Arc;

use fanfold::rpc::{self, Method, Router};
use fanfold::{Endpoint, HostBuffer, Peer};

use crate::{Caller, Own, Work, rewrite, sample, tensor};

const EMPTY: Method<(), ()> = Method::new("empty");
const PUSH: Method<HostBuffer<u8>, u64> = Method::new("push");
const PULL: Method<(), Arc<HostBuffer<u8>>> = Method::new("pull");

pub fn router(tensor_bytes: usize) -> (Router, Endpoint) {
    let endpoint = Endpoint::bind("127.0.0.1:0").wait().unwrap();
    println!("{}", endpoint.address());
    let tensor = Arc::new(HostBuffer::from_slice(&tensor(tensor_bytes)).unwrap());
    let router = Router::new()
        .route(EMPTY, async |(), _| Ok(()))
        .route(PUSH, async |tensor, _| Ok(sample(&tensor)))
        .route(PULL, |(), _| async { Ok(tensor) });
    (router, endpoint)
}

#[derive(Clone)]
pub struct Client {
    client: rpc::Client,
    tensor: Arc<HostBuffer<u8>>,
    own: Own<HostBuffer<u8>>,
    sampled: u64,
}

impl Client {
    /// Makes a call from synchronous code.
    pub fn wait(&self, work: Work) {
        match work {
            Work::Empty => self.client.call(EMPTY, &()).wait().unwrap(),
            Work::Pull => assert_eq!(sample(&self.client.call(PULL, &()).wait().unwrap()), self.sampled),
            _ => {
                let (call, sampled) = self.push(work);
                assert_eq!(call.wait().unwrap(), sampled);
            }
        }
    }

    fn push(&self, work: Work) -> (rpc::Call<u64>, u64) {
        if work == Work::Push {
            return (self.client.call(PUSH, &self.tensor), self.sampled);
        }
        let mut own = self.own.lock().unwrap();
        let own = own.get_or_insert_with(|| HostBuffer::from_slice(&self.tensor).unwrap());
        let sampled = rewrite(own);
        (self.client.call(PUSH, own), sampled)
    }
}

impl Caller for Client {
    async fn connect(address: &str, tensor_bytes: usize) -> Self {
        let tensor = Arc::new(HostBuffer::from_slice(&tensor(tensor_bytes)).unwrap());
        let client = Peer::connect(address).await.unwrap().client();
        Self { client, sampled: sample(&tensor), tensor, own: Own::default() }
    }

    async fn call(&mut self, work: Work) {
        match work {
            Work::Empty => self.client.call(EMPTY, &()).await.unwrap(),
            Work::Pull => assert_eq!(sample(&self.client.call(PULL, &()).await.unwrap()), self.sampled),
            _ => {
                let (call, sampled) = self.push(work);
                assert_eq!(call.await.unwrap(), sampled);
            }
        }
    }
}
