//! Messages on a connection that is not yet a link.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Writes and flushes: TLS keeps what the socket had no room for until it is flushed.
pub(super) async fn say(stream: &mut (impl AsyncWrite + Unpin + ?Sized), bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

/// A message behind its length, as four little-endian bytes.
pub(super) fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    Ok([&(body.len() as u32).to_le_bytes(), body.as_slice()].concat())
}

pub(super) async fn write_frame(
    stream: &mut (impl AsyncWrite + Unpin + ?Sized),
    message: &impl Serialize,
) -> io::Result<()> {
    say(stream, &frame(message)?).await
}

pub(super) async fn read_frame<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin + ?Sized),
    limit_bytes: usize,
) -> io::Result<T> {
    let malformed = |problem: String| io::Error::new(io::ErrorKind::InvalidData, problem);
    let len = stream.read_u32_le().await? as usize;
    if len > limit_bytes {
        return Err(malformed(format!("it sent a message of {len} bytes, over the limit of {limit_bytes}")));
    }
    let mut body = vec![0; len];
    stream.read_exact(&mut body).await?;
    postcard::from_bytes(&body).map_err(|cause| malformed(format!("it sent a malformed message: {cause}")))
}
