//! Collectives on serde values. The lengths go first, and then the values in the [`codec`] of
//! remote calls.

use fanfold_actors::pipeline::{Blocks, Memory, Shape};
use fanfold_core::memory::Buffers;
use fanfold_core::{Collective, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::describe;
use crate::rpc::codec;
use crate::{Communicator, Steps};

impl Communicator {
    /// Gives every rank the root's `value`. Away from the root, `value` is ignored and may be `None`.
    pub fn broadcast_value<'a, V>(&'a self, value: Option<&V>, root: usize) -> Steps<'a, V>
    where
        V: Serialize + DeserializeOwned,
    {
        let encoded = self.node().check_rank(root).and_then(|()| match value {
            _ if self.rank() != root => Ok(Vec::new()),
            Some(value) => self.encode(value),
            None => {
                Err(Error::Value { rank: root, problem: "broadcast: it is the root, and passed None".into() })
            }
        });
        let mut bytes = match encoded {
            Ok(bytes) => bytes,
            Err(cause) => return self.refused(cause),
        };
        let (first, mut second) = (self.reserve(Collective::Broadcast), self.reserve(Collective::Broadcast));
        Steps::new(async move {
            let description = describe::<u8>(Collective::BroadcastValue, root, 0);
            let mut len = [bytes.len() as u64];
            let memory = Memory::Host(Buffers::in_place((&mut len[..]).into()));
            self.step::<u64>(first, (description, Collective::Broadcast), Shape::whole(1), memory).await?;

            let len = len[0] as usize;
            grow(&mut bytes, len).map_err(|cause| second.abandon(cause))?;
            let memory = Memory::Host(Buffers::in_place((&mut bytes[..]).into()));
            self.step::<u8>(second, (description, Collective::Broadcast), Shape::whole(len), memory).await?;
            decode(root, &bytes)
        })
    }

    /// Gives every rank the `value` of each rank, in rank order.
    pub fn all_gather_value<'a, V>(&'a self, value: &V) -> Steps<'a, Vec<V>>
    where
        V: Serialize + DeserializeOwned,
    {
        self.gather_encoded(Collective::AllGatherValue, self.encode(value))
    }

    pub(crate) fn gather_encoded<V: DeserializeOwned>(
        &self,
        kind: Collective,
        own: Result<Vec<u8>>,
    ) -> Steps<'_, Vec<V>> {
        let own = match own {
            Ok(own) => own,
            Err(cause) => return self.refused(cause),
        };
        let (first, mut second) = (self.reserve(Collective::AllGather), self.reserve(Collective::AllGatherV));
        Steps::new(async move {
            let description = describe::<u8>(kind, 0, 0);
            let (len, mut lens) = ([own.len() as u64], vec![0u64; self.world_size()]);
            let memory = Memory::Host(Buffers::apart(len[..].into(), (&mut lens[..]).into()));
            let shape = Shape { input: Blocks::Own(1), ..Shape::whole(1) };
            self.step::<u64>(first, (description, Collective::AllGather), shape, memory).await?;

            let lens: Vec<usize> = lens.into_iter().map(|len| len as usize).collect();
            let (offsets, count) = (self.offsets(&lens)?, lens.iter().copied().max().unwrap_or(0));
            let mut all = Vec::new();
            grow(&mut all, offsets[lens.len()]).map_err(|cause| second.abandon(cause))?;
            let memory = Memory::Host(Buffers::apart(own[..].into(), (&mut all[..]).into()));
            let shape = Shape { count, input: Blocks::Own(own.len()), output: Blocks::Varied(&offsets) };
            self.step::<u8>(second, (description, Collective::AllGatherV), shape, memory).await?;
            offsets.windows(2).enumerate().map(|(rank, ends)| decode(rank, &all[ends[0]..ends[1]])).collect()
        })
    }

    pub(crate) fn encode(&self, value: &impl Serialize) -> Result<Vec<u8>> {
        let failed = |cause| Error::Value { rank: self.rank(), problem: format!("serialised: {cause}") };
        codec::encode(value).map_err(failed)
    }
}

fn decode<V: DeserializeOwned>(rank: usize, bytes: &[u8]) -> Result<V> {
    let name = std::any::type_name::<V>();
    codec::decode(bytes).map_err(|cause| Error::Value { rank, problem: format!("read as a {name}: {cause}") })
}

fn grow(bytes: &mut Vec<u8>, len: usize) -> Result<()> {
    let more = len.saturating_sub(bytes.len());
    bytes
        .try_reserve_exact(more)
        .map_err(|cause| Error::OutOfMemory { bytes: len as u128, cause: cause.to_string() })?;
    bytes.resize(len, 0);
    Ok(())
}
