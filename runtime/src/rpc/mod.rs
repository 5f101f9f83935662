//! Typed remote calls, between [peers](crate::Peer) and between ranks.
//!
//! Declare a method as a constant that both ends share, [route](Router::route) it to a handler, and
//! [call](Client::call) it:
//!
//! ```
//! use fanfold::rpc::{Method, Router};
//! use fanfold::{Builder, HostBuffer};
//!
//! const SUM: Method<HostBuffer<f32>, f32> = Method::new("sum");
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> fanfold::Result<()> {
//! let settings = Builder::default().secret("an example");
//! let endpoint = settings.clone().bind("127.0.0.1:0").await?;
//! let router = Router::new().route(SUM, |values, _| async move { Ok(values.iter().sum()) });
//! tokio::spawn(router.serve(&endpoint));
//!
//! let client = settings.dial(endpoint.address()).await?.client();
//! assert_eq!(client.call(SUM, &HostBuffer::from_slice(&[1.0; 5000])?).await?, 5000.0);
//! # Ok(())
//! # }
//! ```
//!
//! Arguments and replies are any serde values. The [`HostBuffer`](crate::HostBuffer)s and
//! [`DeviceBuffer`](crate::DeviceBuffer)s among their fields travel beside them, unserialised. A handler
//! replies with a buffer that it keeps by returning an `Arc` of it, which takes serde's feature `rc`.

// Calls, small replies, cancellations and credit are **letters**, which go ahead of bulk data. A value is a
// **parcel**: its encoded body, and its buffers. What does not fit in the letter is leased through shared
// memory, or follows as ordinary messages in a lane of the call's own.

mod account;
mod budget;
mod buffers;
mod client;
pub(crate) mod codec;
mod connection;
mod exchange;
mod handler;
mod job;
mod lender;
mod letter;
mod line;
mod ongoing;
mod pace;
mod parcel;
mod party;
mod router;
mod serve;
mod warmth;
mod yielding;

use std::fmt;
use std::marker::PhantomData;

pub use self::client::{Call, Client, MethodService, ReplyStream};
pub use self::handler::{Context, Replies};
pub use self::router::Router;
pub use self::serve::{Callers, Serve};

/// What a handler may fail with. `?` converts any error to it, and `.into()` any text.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The calls that one client may have in flight to one server. Further ones wait their turn.
pub const MAX_CALLS: usize = 1024;

/// The most bytes in one argument or reply, buffers included, unless its receiver sets another limit.
pub const DEFAULT_LIMIT_BYTES: u64 = 4 << 30;

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        pub struct $name<A, R> {
            name: &'static str,
            types: PhantomData<fn(A) -> R>,
        }

        impl<A, R> $name<A, R> {
            /// Declares the method. Only its name crosses the connection, and calls fail if that is over 4 KiB.
            pub const fn new(name: &'static str) -> Self {
                Self { name, types: PhantomData }
            }

            /// The name that it was declared with.
            pub const fn name(self) -> &'static str {
                self.name
            }
        }

        impl<A, R> Clone for $name<A, R> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<A, R> Copy for $name<A, R> {}

        impl<A, R> fmt::Debug for $name<A, R> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.name).finish()
            }
        }
    )*};
}

methods! {
    /// A method that takes an `A` and has one reply, an `R`.
    Method,
    /// A method that takes an `A` and has any number of replies, each an `R`.
    Streaming,
}
