//! The handshake that opens every connection: each end proves the secret without revealing it.
//!
//! ```text
//! caller -> listener   greeting: magic, version, own rank, the other's rank, encryption, route, fresh nonce
//! caller <- listener   greeting
//! caller -> listener   HMAC(key, "caller", both greetings)
//! caller <- listener   HMAC(key, "listener", both greetings), or zeros if the caller's was wrong
//! caller <> listener   TLS 1.3 under HMAC(key, "session", both greetings), if either greeting asks for it
//! ```
//!
//! The proofs cover the greetings, so nobody in between can talk the ends out of encrypting. A relay can
//! pass the proofs on, but it cannot compute the secret of the TLS session.
//!
//! The caller proves first, so that a stranger who calls gets nothing to test guesses against. Every
//! message before TLS has a fixed size. This layout must be the same in all versions of the protocol: that is
//! how a rank of the wrong version, which fails the job, is told from a stranger, who cannot.

use std::io;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use fanfold_core::Error;
use fanfold_transports::TlsKey;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::encryption::{Route, is_encrypted};
use super::secret::{Key, PROOF_BYTES, random};
use super::socket::Stream;

/// Raise this with any change to what ranks send each other after the handshake.
pub(super) const VERSION: u32 = 3;

/// The line ending makes a line-based server on a mistaken port answer at once.
const MAGIC: [u8; 8] = *b"FANFOLD\n";

/// What a rank's listeners answer as, once it has joined: it has another rank in each communicator.
pub(super) const ANY_RANK: usize = u32::MAX as usize;

/// What a newcomer gives as its rank.
pub(super) const NEWCOMER: usize = ANY_RANK - 1;

const CALLER: &[u8] = b"caller";
const LISTENER: &[u8] = b"listener";
const SESSION: &[u8] = b"session";

/// Why a handshake did not succeed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("another program, not Fanfold, is at that address")]
    NotFanfold,
    #[error("the other end holds a different secret")]
    WrongSecret,
    #[error("the other end holds the secret, but is or wanted another rank")]
    WrongRank,
    /// A port that is fixed may serve a rendezvous first and links later.
    #[error("another Fanfold job, or another stage of this one, has that port")]
    PortReused,
    /// The other end has proved the secret.
    #[error("rank {rank} speaks protocol version {theirs}")]
    Version { rank: usize, theirs: u32 },
}

pub(super) fn version_error(rank: usize, theirs: u32) -> Error {
    let peer = if rank == NEWCOMER { "a newcomer".into() } else { format!("rank {rank}") };
    Error::ProtocolVersion { peer, theirs, ours: VERSION }
}

/// Numbers are little-endian.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Greeting {
    magic: [u8; 8],
    version: u32,
    from: u32,
    to: u32,
    encryption: u16,
    /// Only the caller's counts.
    route: u16,
    nonce: [u8; 32],
}

impl Greeting {
    pub async fn read(stream: &mut dyn Stream) -> Result<Self, Refusal> {
        let mut greeting = Self::zeroed();
        stream.read_exact(&mut greeting.magic).await?;
        if greeting.magic != MAGIC {
            return Err(Refusal::NotFanfold);
        }
        stream.read_exact(&mut bytes_of_mut(&mut greeting)[MAGIC.len()..]).await?;
        Ok(greeting)
    }

    fn sender(&self) -> usize {
        u32::from_le(self.from) as usize
    }
}

fn statement(role: &[u8], caller: &Greeting, listener: &Greeting) -> Vec<u8> {
    [role, bytes_of(caller), bytes_of(listener)].concat()
}

/// What one end brings to its handshakes.
#[derive(Clone)]
pub(super) struct Identity {
    pub key: Key,
    pub rank: usize,
    pub version: u32,
    /// The way that its calls take.
    pub route: Route,
}

impl Identity {
    pub fn new(key: Key, rank: usize) -> Self {
        Self { key, rank, version: VERSION, route: Route::Exposed }
    }

    /// The caller's side. Returns the key for TLS, if that must follow.
    pub async fn call(&self, stream: &mut dyn Stream, peer: usize) -> Result<Option<TlsKey>, Refusal> {
        let ours = self.greet(stream, peer).await?;
        let theirs = Greeting::read(stream).await?;
        if (theirs.sender() == ANY_RANK) != (peer == ANY_RANK) {
            return Err(Refusal::PortReused);
        }
        stream.write_all(&self.key.prove(&statement(CALLER, &ours, &theirs))).await?;
        let mut proof = [0; PROOF_BYTES];
        stream.read_exact(&mut proof).await?;
        if !self.key.verifies(&statement(LISTENER, &ours, &theirs), &proof) {
            return Err(Refusal::WrongSecret);
        }
        agree(&ours, &theirs)?;
        Ok(self.tls_key(&ours, &theirs)?)
    }

    /// The listener's side, after the caller's greeting. Returns the caller's rank, and the key for TLS
    /// if that must follow.
    pub async fn answer(
        &self,
        stream: &mut dyn Stream,
        theirs: Greeting,
    ) -> Result<(usize, Option<TlsKey>), Refusal> {
        let ours = self.greet(stream, theirs.sender()).await?;
        let mut proof = [0; PROOF_BYTES];
        stream.read_exact(&mut proof).await?;
        if !self.key.verifies(&statement(CALLER, &theirs, &ours), &proof) {
            stream.write_all(&[0; PROOF_BYTES]).await?;
            return Err(Refusal::WrongSecret);
        }
        stream.write_all(&self.key.prove(&statement(LISTENER, &theirs, &ours))).await?;
        agree(&ours, &theirs)?;
        Ok((theirs.sender(), self.tls_key(&theirs, &ours)?))
    }

    fn tls_key(&self, caller: &Greeting, listener: &Greeting) -> io::Result<Option<TlsKey>> {
        let route = u16::from_le(caller.route);
        if !is_encrypted(route, u16::from_le(caller.encryption).max(u16::from_le(listener.encryption))) {
            return Ok(None);
        }
        if !is_encrypted(route, self.key.encryption as u16) {
            tracing::info!(
                "encrypting a connection, because the other rank's FANFOLD_ENCRYPTION asks for it"
            );
        }
        TlsKey::new(&self.key.prove(&statement(SESSION, caller, listener))).map(Some)
    }

    async fn greet(&self, stream: &mut dyn Stream, peer: usize) -> io::Result<Greeting> {
        let greeting = Greeting {
            magic: MAGIC,
            version: self.version.to_le(),
            from: (self.rank as u32).to_le(),
            to: (peer as u32).to_le(),
            encryption: (self.key.encryption as u16).to_le(),
            route: (self.route as u16).to_le(),
            nonce: random().map_err(io::Error::other)?,
        };
        stream.write_all(bytes_of(&greeting)).await?;
        Ok(greeting)
    }
}

fn agree(ours: &Greeting, theirs: &Greeting) -> Result<(), Refusal> {
    if theirs.version != ours.version {
        Err(Refusal::Version { rank: theirs.sender(), theirs: u32::from_le(theirs.version) })
    } else if (theirs.from, theirs.to) != (ours.to, ours.from) {
        Err(Refusal::WrongRank)
    } else {
        Ok(())
    }
}
