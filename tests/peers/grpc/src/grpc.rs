//! The service over tonic, written out as its code generator would, and tuned for loopback.

use std::convert::Infallible;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::NamedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;

use crate::{Caller, Own, Work, rewrite, sample, tensor};

/// Flow control and framing never hold a tensor up.
const WINDOW_BYTES: u32 = 256 << 20;
const FRAME_BYTES: u32 = 4 << 20;

/// A request asks for `number` bytes back. A reply gives the sample of what came.
#[derive(Clone, prost::Message)]
struct Tensor {
    #[prost(bytes = "bytes", tag = "1")]
    data: Bytes,
    #[prost(uint64, tag = "2")]
    number: u64,
}

#[derive(Clone)]
struct Bench {
    tensor: Bytes,
}

impl NamedService for Bench {
    const NAME: &'static str = "Bench";
}

impl Service<Request<Tensor>> for Bench {
    type Response = Response<Tensor>;
    type Error = Status;
    type Future = std::future::Ready<Result<Response<Tensor>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Tensor>) -> Self::Future {
        let Tensor { data, number } = request.into_inner();
        let reply = Tensor { data: self.tensor.slice(..number as usize), number: sample(&data) };
        std::future::ready(Ok(Response::new(reply)))
    }
}

impl Service<http::Request<tonic::body::Body>> for Bench {
    type Response = http::Response<tonic::body::Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        let mut grpc = tonic::server::Grpc::new(ProstCodec::default()).max_decoding_message_size(usize::MAX);
        let bench = self.clone();
        Box::pin(async move { Ok(grpc.unary(bench, request).await) })
    }
}

pub async fn serve(tensor_bytes: usize) {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
    println!("{}", incoming.local_addr().unwrap());
    Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .serve_with_incoming(Bench { tensor: tensor(tensor_bytes).into() }, incoming)
        .await
        .unwrap();
}

#[derive(Clone)]
pub struct Client {
    grpc: tonic::client::Grpc<Channel>,
    tensor: Bytes,
    own: Own<Bytes>,
    sampled: u64,
}

impl Caller for Client {
    async fn connect(address: &str, tensor_bytes: usize) -> Self {
        let endpoint = Channel::from_shared(format!("http://{address}")).unwrap().tcp_nodelay(true);
        let endpoint =
            endpoint.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES);
        let channel = endpoint.max_frame_size(FRAME_BYTES).connect().await.unwrap();
        let tensor = Bytes::from(tensor(tensor_bytes));
        Self {
            grpc: tonic::client::Grpc::new(channel).max_decoding_message_size(usize::MAX),
            sampled: sample(&tensor),
            tensor,
            own: Own::default(),
        }
    }

    async fn call(&mut self, work: Work) {
        let mut sampled = if work == Work::Empty { 0 } else { self.sampled };
        let request = match work {
            Work::Empty => Tensor::default(),
            Work::Push => Tensor { data: self.tensor.clone(), number: 0 },
            Work::PushFresh => {
                // This copies only the first time, while the tensor is shared.
                let mut kept = self.own.lock().unwrap();
                let mut own = BytesMut::from(kept.take().unwrap_or_else(|| self.tensor.clone()));
                sampled = rewrite(&mut own);
                Tensor { data: kept.insert(own.freeze()).clone(), number: 0 }
            }
            Work::Pull => Tensor { data: Bytes::new(), number: self.tensor.len() as u64 },
        };
        self.grpc.ready().await.unwrap();
        let path = http::uri::PathAndQuery::from_static("/Bench/Call");
        let reply = self.grpc.unary(Request::new(request), path, ProstCodec::default()).await;
        let Tensor { data, number } = reply.unwrap().into_inner();
        assert_eq!(number + sample(&data), sampled);
    }
}
