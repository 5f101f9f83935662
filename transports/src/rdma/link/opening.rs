//! How two ends of a connection agree on rails, or on why there are none.
//!
//! Both send the same four messages: their cards, their queue pairs, whether those connected, and whether
//! a write got through. A rail that fails a step at either end is left out by both.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{fmt, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::RdmaLink;
use super::backstop::Backstop;
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::rail::{FRAMES, Rail, RdmaRail, State};
use super::ring::{MAPPED_BYTES, Ring};
use super::seal::{Cipher, Secret};
use crate::rdma::alarm::Alarm;
use crate::rdma::memory::fresh_base;
use crate::rdma::pair::Pair;
use crate::rdma::pairing::{self, Offer, Track};
use crate::rdma::queue::{Operation, Request};
use crate::rdma::verbs::sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_RELAXED_ORDERING, IBV_ACCESS_REMOTE_WRITE};
use crate::rdma::verbs::{Address, Pages};
use crate::rdma::{Remote, random};
use crate::{Ringer, TcpLink};

/// Far more than the offers of the most cards that a process opens.
const LONGEST_MESSAGE_BYTES: u32 = 64 << 10;

/// What one end brings to [`negotiate`].
#[derive(Clone, Debug, Default)]
pub struct Terms {
    /// What to call this end in a reason, such as "rank 3".
    pub name: String,
    /// Whether frames may go over TCP once no rail is left. Both ends must say the same.
    pub allows_tcp: bool,
    /// The devices to use, instead of those nearest the GPU.
    pub devices: Option<Vec<String>>,
    /// Which of the host's GPUs is this end's.
    pub local_rank: usize,
    /// Whether the connection is encrypted. The rails' frames then are too.
    pub is_encrypted: bool,
}

#[derive(Serialize, Deserialize)]
struct Hello {
    name: String,
    offers: Result<Vec<Offer>, String>,
    /// The end with the greater leads.
    draw: [u8; 16],
    /// What this end's frames are sealed with.
    secret: Option<Secret>,
}

/// What an end must know of the other's part of a rail.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Berth {
    pair: Address,
    ring: (u64, u32),
}

/// The rails that two ends have agreed on, of which there is at least one.
pub struct Rails {
    rails: Vec<Rail>,
    /// For this end's frames and for the peer's.
    secrets: Option<(Secret, Secret)>,
    allows_tcp: bool,
}

/// Agrees on rails, or on why there are none, with the other end of an authenticated connection.
///
/// The cards' tasks run on the runtime that first calls this, which must last as long as the process.
pub async fn negotiate(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    Terms { name, allows_tcp, devices, local_rank, is_encrypted }: Terms,
) -> io::Result<Result<Rails, String>> {
    let (offers, secret) =
        (pairing::offers(devices.as_deref(), local_rank), is_encrypted.then(random).transpose()?);
    let ours = Hello { name, offers, draw: random()?, secret };
    let theirs = exchange(stream, &ours).await?;
    if secret.is_some() != theirs.secret.is_some() {
        return Err(io::Error::other("it disagrees about encryption"));
    }
    let tracks = match [&ours, &theirs].map(|end| end.offers.as_ref().map_err(|why| unable(&end.name, why))) {
        [Ok(own), Ok(others)] => pairing::tracks(own, others, ours.draw > theirs.draw),
        [Err(why), _] | [_, Err(why)] => return Ok(Err(why)),
    };
    if tracks.is_empty() {
        return Ok(Err("their RDMA devices are on different kinds of network".into()));
    }
    let mut trial = Trial { stream, names: [&ours.name, &theirs.name], problems: Vec::new() };
    let (rails, why) = (trial.run(tracks).await?, trial.problems.join("; "));
    if !why.is_empty() {
        tracing::warn!(why, usable = rails.len(), "RDMA rails are left out");
    }
    Ok(if rails.is_empty() {
        Err(why)
    } else {
        Ok(Rails { rails, secrets: secret.zip(theirs.secret), allows_tcp })
    })
}

fn unable(end: &str, why: &str) -> String {
    format!("{end} has no usable RDMA device: {why}")
}

async fn exchange<T: Serialize + DeserializeOwned>(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ours: &T,
) -> io::Result<T> {
    let bytes = postcard::to_stdvec(ours).map_err(io::Error::other)?;
    stream.write_all(&[&(bytes.len() as u32).to_le_bytes(), &bytes[..]].concat()).await?;
    stream.flush().await?;
    let len = stream.read_u32_le().await?;
    if len > LONGEST_MESSAGE_BYTES {
        return Err(io::Error::other(format!(
            "it sent a message of more than {LONGEST_MESSAGE_BYTES} bytes"
        )));
    }
    let mut bytes = vec![0; len as usize];
    stream.read_exact(&mut bytes).await?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

struct Trial<'a, S> {
    stream: &'a mut S,
    names: [&'a str; 2],
    problems: Vec<String>,
}

/// A step's outcome for one rail: this end's part, and what to tell the other.
type Outcome<Told> = Result<(Rail, Told), String>;

impl<S: AsyncRead + AsyncWrite + Unpin> Trial<'_, S> {
    async fn run(&mut self, tracks: Vec<(Track, String)>) -> io::Result<Vec<Rail>> {
        // Pinning memory and finding a route both block.
        let made = tokio::task::spawn_blocking(move || {
            let rings = Ring::new().and_then(|outgoing| Ok([outgoing, Ring::new()?].map(Arc::new)));
            let make = |(track, name): (Track, String)| {
                let rings =
                    rings.as_ref().map_err(|cause| io::Error::other(format!("cannot map a ring: {cause}")));
                rings.and_then(|rings| make_rail(track, name, rings)).map_err(|cause| blame(&track, cause))
            };
            tracks.into_iter().map(make).collect()
        });
        let made = self.agree(made.await?).await?;
        let connect = |(mut rail, berth): (Rail, Berth)| {
            rail.target = berth.ring;
            rail.pair.connect(&rail.track.route, berth.pair).map_err(|cause| blame(&rail.track, cause))?;
            Ok((rail, ()))
        };
        let connected = tokio::task::spawn_blocking(move || made.into_iter().map(connect).collect()).await?;
        let connected = self.agree(connected).await?;
        let probe = |(rail, ()): (Rail, ())| {
            // SAFETY: it names no memory.
            (unsafe { rail.pair.submit([Request::empty(Operation::Write, true)]) }, rail)
        };
        let mut probed = Vec::new();
        for (count, rail) in connected.into_iter().map(probe).collect::<Vec<_>>() {
            probed.push(match poll_fn(|cx| rail.pair.poll_finished(count, Some(cx.waker()))).await {
                Ok(()) => Ok((rail, ())),
                Err(failure) => {
                    Err(blame(&rail.track, format!("cannot reach {}: {}", rail.remote_name, failure.cause)))
                }
            });
        }
        Ok(self.agree(probed).await?.into_iter().map(|(rail, ())| rail).collect())
    }

    /// Keeps the rails that passed a step at both ends, each with what the peer told.
    async fn agree<Told: Copy + Serialize + DeserializeOwned>(
        &mut self,
        outcomes: Vec<Outcome<Told>>,
    ) -> io::Result<Vec<(Rail, Told)>> {
        let tell = |outcome: &Outcome<Told>| outcome.as_ref().map(|(_, told)| *told).map_err(String::clone);
        let theirs = exchange(self.stream, &outcomes.iter().map(tell).collect::<Vec<_>>()).await?;
        let mut kept = Vec::new();
        for outcomes in outcomes.into_iter().zip(theirs) {
            match outcomes {
                (Ok((rail, _)), Ok(told)) => kept.push((rail, told)),
                (Err(why), _) => self.problems.push(format!("{}'s {why}", self.names[0])),
                (_, Err(why)) => self.problems.push(format!("{}'s {why}", self.names[1])),
            }
        }
        Ok(kept)
    }
}

fn blame(track: &Track, cause: impl fmt::Display) -> String {
    format!("{} {cause}", track.card.name())
}

fn make_rail(
    track: Track,
    remote_name: String,
    [outgoing, incoming]: &[Arc<Ring>; 2],
) -> io::Result<(Rail, Berth)> {
    let register = |ring: &Arc<Ring>, base, access| {
        // SAFETY: the incoming ring is for the peer to write, and each region goes before its ring.
        let region =
            unsafe { track.card.domain.register(Pages::At(ring.address()), MAPPED_BYTES, base, access) };
        region.map(|region| (region, ring.clone()))
    };
    // A frame is read only after its completion, so its bytes may land in any order.
    let writable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING;
    let base = fresh_base(incoming.address())?;
    let rail = Rail {
        outgoing: register(outgoing, outgoing.address(), IBV_ACCESS_LOCAL_WRITE)?,
        incoming: register(incoming, base, writable)?,
        pair: Pair::new(track.card, FRAMES)?,
        accessed: None,
        track,
        remote_name,
        target: (0, 0),
        state: State::Up,
        sent: 0,
        received: 0,
        unconfirmed_bytes: 0,
        batch: Vec::new(),
    };
    let berth = Berth { pair: rail.pair.address, ring: (base, rail.incoming.0.remote_key) };
    Ok((rail, berth))
}

impl Rails {
    /// Makes the link. `tcp` is the same connection, and has the same `ringer`.
    pub fn into_link(self, tcp: TcpLink, ringer: Ringer) -> io::Result<RdmaLink> {
        let Self { rails, secrets, allows_tcp } = self;
        let (outgoing, incoming) = (rails[0].outgoing.1.clone(), rails[0].incoming.1.clone());
        let cipher = |secret: Option<Secret>| secret.as_ref().map(Cipher::new).transpose();
        let (ours, theirs) = secrets.unzip();
        let alarm = Arc::new(Alarm::new(ringer.clone()));
        for rail in &rails {
            rail.pair.set_alarm(Some(alarm.clone()));
            rail.track.card.serves_windows.fetch_or(secrets.is_none(), Ordering::Relaxed);
        }
        let report = |rail: &Rail| RdmaRail {
            local: rail.track.card.name().into(),
            remote: rail.remote_name.clone(),
            failure: None,
        };
        let mut link = RdmaLink {
            remote: Remote::new(rails.iter().map(|rail| rail.track), ringer),
            watch: Arc::new(rails.iter().map(report).collect::<Vec<_>>().into()),
            rails,
            backstop: Backstop::new(tcp, outgoing.clone()),
            inbox: Inbox::new(incoming, cipher(theirs)?),
            outbox: Outbox::new(outgoing, cipher(ours)?),
            alarm,
            may_use_tcp: allows_tcp,
            told: Vec::new(),
            has_hung_up: false,
            peers_end: None,
            ended: None,
        };
        link.attend_to_tcp();
        Ok(link)
    }
}

impl fmt::Debug for Rails {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rails").field("count", &self.rails.len()).finish_non_exhaustive()
    }
}
