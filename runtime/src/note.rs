//! What the library's ranks tell each other in lanes of its own.

use fanfold_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Communicator;

pub(crate) fn encode(note: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(note).map_err(|cause| Error::system("encode a note", cause))
}

/// `rank` is the one that sent it.
pub(crate) fn decode<T: DeserializeOwned>(rank: usize, bytes: &[u8]) -> Result<T> {
    let name = std::any::type_name::<T>();
    postcard::from_bytes(bytes)
        .map_err(|cause| Error::Value { rank, problem: format!("read as a {name}: {cause}") })
}

pub(crate) async fn say(comm: &Communicator, to: usize, note: &impl Serialize) -> Result<()> {
    comm.send(&encode(note)?, to).await
}

pub(crate) async fn hear<T: DeserializeOwned>(comm: &Communicator, from: usize) -> Result<T> {
    decode(from, &comm.recv_vec(from).await?.data)
}
