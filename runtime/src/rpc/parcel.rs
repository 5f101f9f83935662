//! A value on its way: its encoded body, and the buffers among its fields.

use fanfold_actors::pipeline::{LaneId, Letterbox};
use fanfold_core::memory::{Deed, HostBytes, LenderHeap};
use fanfold_core::{Error, Result, RpcError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::buffers::{self, Arrived, Departing};
use super::codec;
use super::lender::Lender;
use super::letter::WINDOW_BYTES;
use super::party::Party;
use crate::{Data, DeviceBuffer, Gpu, HostBuffer};

/// A larger body follows as a message, so that it holds up no other letter.
pub const MOST_INLINE_BYTES: usize = 16 << 10;
/// What a letter costs its reader besides its body.
const LETTER_BYTES: usize = 128;

/// What a letter says of its parcel.
#[derive(Default, Serialize, Deserialize)]
pub struct Label {
    /// The length of a body that is not in the letter, but is the first message.
    body_follows: Option<u64>,
    buffers: Vec<(u64, Route)>,
}

/// How a buffer of so many bytes travels.
#[derive(Serialize, Deserialize)]
enum Route {
    FromHost,
    FromDevice,
    Leased(Deed),
}

impl Label {
    pub fn has_leases(&self) -> bool {
        self.buffers.iter().any(|(_, route)| matches!(route, Route::Leased(_)))
    }

    /// Whether messages follow the letter.
    pub fn has_messages(&self) -> bool {
        self.body_follows.is_some()
            || self.buffers.iter().any(|(_, route)| !matches!(route, Route::Leased(_)))
    }
}

/// How much of a stream's window a parcel takes. Two large ones fill it.
fn cost(body_bytes: usize, buffers: usize) -> u32 {
    if body_bytes > MOST_INLINE_BYTES || buffers > 0 {
        WINDOW_BYTES / 2
    } else {
        (body_bytes + LETTER_BYTES) as u32
    }
}

/// A parcel to send.
pub struct Outgoing {
    body: Vec<u8>,
    buffers: Vec<Departing>,
}

impl Outgoing {
    /// The error completes "its argument" or "its reply".
    pub fn encode(value: &(impl Serialize + ?Sized)) -> Result<Self, String> {
        match buffers::packing(|| codec::encode(value)) {
            (Ok(body), buffers) => Ok(Self { body, buffers }),
            (Err(cause), _) => Err(shortened(format!("could not be serialised: {cause}"))),
        }
    }

    pub fn len_bytes(&self) -> usize {
        self.body.len() + self.buffers.iter().map(|buffer| buffer.locate().0).sum::<usize>()
    }

    pub fn cost(&self) -> u32 {
        cost(self.body.len(), self.buffers.len())
    }

    /// Leases the buffers that can be, and keeps the others to [send](Self::send).
    pub fn label(&mut self, letterbox: &Letterbox, lender: &Lender) -> Label {
        let body_follows = (self.body.len() > MOST_INLINE_BYTES).then_some(self.body.len() as u64);
        let mut label = Label { body_follows, buffers: Vec::with_capacity(self.buffers.len()) };
        let may_lease = !self.buffers.is_empty() && letterbox.shares_memory() && lender.has_room();
        self.buffers.retain(|buffer| {
            let route = match buffer {
                Departing::Host(bytes) if may_lease => {
                    lender.lease(bytes).map_or(Route::FromHost, Route::Leased)
                }
                Departing::Host(_) => Route::FromHost,
                Departing::Device(..) => Route::FromDevice,
            };
            let is_kept = !matches!(route, Route::Leased(_));
            label.buffers.push((buffer.locate().0 as u64, route));
            is_kept
        });
        label
    }

    /// What goes in the letter.
    pub fn inline(&self) -> &[u8] {
        if self.body.len() > MOST_INLINE_BYTES { &[] } else { &self.body }
    }

    /// Sends the messages that its label announced.
    pub async fn send(self, to: &Party, lane: LaneId) -> Result<()> {
        let lane = to.lane(lane);
        if self.body.len() > MOST_INLINE_BYTES {
            lane.send(&self.body, to.rank).await?;
        }
        for buffer in &self.buffers {
            lane.send(buffer, to.rank).await?;
        }
        Ok(())
    }
}

/// A parcel whose letter has come. Dropping it ends its leases.
pub struct Incoming {
    body: Vec<u8>,
    label: Label,
    buffers: Vec<Option<Arrived>>,
    /// Why a lease could not be claimed.
    refusal: Option<Error>,
}

impl Incoming {
    /// Claims its leases at once, also if nobody wants it: only a tenant can end a lease.
    pub fn new(label: Label, body: &[u8], heap: Option<&LenderHeap>) -> Self {
        let mut refusal = None;
        let claim = |(len, route): &(u64, Route)| {
            let Route::Leased(deed) = route else { return None };
            let heap =
                heap.ok_or_else(|| Error::system("map a leased buffer", "its heap could not be opened"));
            let claimed = heap.and_then(|heap| heap.claim(*deed, *len as usize));
            claimed.map(Arrived::Host).map_err(|cause| refusal = Some(cause)).ok()
        };
        let buffers = label.buffers.iter().map(claim).collect();
        Self { body: body.into(), label, buffers, refusal }
    }

    pub fn has_messages(&self) -> bool {
        self.label.has_messages()
    }

    /// As [`Outgoing::cost`].
    pub fn cost(&self) -> u32 {
        cost(self.body_bytes() as usize, self.buffers.len())
    }

    fn body_bytes(&self) -> u64 {
        self.label.body_follows.unwrap_or(self.body.len() as u64)
    }

    pub fn len_bytes(&self) -> u64 {
        self.label.buffers.iter().fold(self.body_bytes(), |sum, (len, _)| sum.saturating_add(*len))
    }

    /// Fails if it is not to be received.
    pub fn check(&self, limit: u64) -> Result<(), RpcError> {
        match (self.len_bytes(), &self.refusal) {
            (bytes, _) if bytes > limit => Err(RpcError::TooLarge { bytes, limit }),
            (_, Some(cause)) => Err(RpcError::Transfer(cause.to_string())),
            _ => Ok(()),
        }
    }

    /// Receives the messages that its label announced. Those from a device land on `gpu`, if there is one.
    pub async fn receive(&mut self, from: &Party, lane: LaneId, gpu: Option<&Gpu>) -> Result<()> {
        let lane = from.lane(lane);
        let whole = |count: usize, len: u64| match count as u64 == len {
            true => Ok(()),
            false => Err(Error::Failed { rank: from.rank, cause: format!("it sent {count} bytes of {len}") }),
        };
        if let Some(len) = self.label.body_follows {
            let refused =
                |()| Error::OutOfMemory { bytes: len.into(), cause: "the allocator refused".into() };
            self.body = bytemuck::try_zeroed_vec(len as usize).map_err(refused)?;
            whole(lane.recv(&mut self.body, from.rank).await?, len)?;
        }
        for (&(len, ref route), place) in self.label.buffers.iter().zip(&mut self.buffers) {
            *place = Some(match (route, gpu) {
                (Route::Leased(_), _) => continue,
                (Route::FromDevice, Some(gpu)) => {
                    let mut buffer = DeviceBuffer::<u8>::zeroed(gpu, len as usize)?;
                    whole(lane.recv(&mut buffer, from.rank).await?, len)?;
                    Arrived::Device(buffer)
                }
                _ => {
                    let storage = HostBytes::unspecified(len as usize)?;
                    let mut buffer = HostBuffer::<u8> { storage, element: std::marker::PhantomData };
                    whole(lane.recv(&mut buffer, from.rank).await?, len)?;
                    Arrived::Host(buffer.storage)
                }
            });
        }
        Ok(())
    }

    /// The error completes "its argument" or "its reply".
    pub fn decode<V: DeserializeOwned>(self, gpu: Option<Gpu>) -> Result<V, String> {
        buffers::unpacking(self.buffers, gpu, || codec::decode(&self.body))
            .map_err(|cause| shortened(format!("does not decode as {}: {cause}", std::any::type_name::<V>())))
    }
}

/// The start of a message that is to travel in a letter.
pub fn shortened(mut text: String) -> String {
    if let Some((end, _)) = text.char_indices().nth(MOST_INLINE_BYTES / 4) {
        text.replace_range(end.., "...");
    }
    text
}
