//! Messages on a stream.

use fanfold_core::{Description, Element, Error, Result};
use fanfold_gpu::kernel::Message;

use super::{StreamCommunicator, StreamData, StreamDataMut};

/// The other rank of a message, and the address and count of this rank's elements.
pub(super) type End = (usize, u64, usize);

/// Where a send may finish before its receive, a collective must not take it for one of its parts.
#[derive(Clone, Copy)]
pub(super) enum Sequence {
    Messages,
    Parts,
}

impl StreamCommunicator {
    /// Sends `data` to rank `to`, whose next receive from this rank must be of the same type and length.
    ///
    /// The stream may wait here for that receive, so two ranks that swap data need [`Self::send_recv`].
    pub fn send<T: Element>(&self, data: &impl StreamData<T>, to: usize) -> Result<()> {
        self.with_peers(&[to], |target| {
            let data = data.place(target)?;
            // SAFETY: dropping `data` makes whatever frees the memory wait.
            unsafe { self.pass::<T>(Sequence::Messages, Some((to, data.address, data.len)), None) }
        })
    }

    /// Fills `data` with the next message from rank `from`.
    pub fn recv<T: Element>(&self, data: &mut impl StreamDataMut<T>, from: usize) -> Result<()> {
        self.with_peers(&[from], |target| {
            let data = data.place_mut(target)?;
            // SAFETY: dropping `data` makes whatever frees the memory wait.
            unsafe { self.pass::<T>(Sequence::Messages, None, Some((from, data.address, data.len))) }
        })
    }

    /// A [`Self::send`] and a [`Self::recv`], neither of which waits for the other. Only so can a rank
    /// send to itself.
    pub fn send_recv<T: Element>(
        &self,
        outgoing: &impl StreamData<T>,
        to: usize,
        incoming: &mut impl StreamDataMut<T>,
        from: usize,
    ) -> Result<()> {
        self.with_peers(&[to, from], |target| {
            let (outgoing, incoming) = (outgoing.place(target)?, incoming.place_mut(target)?);
            let ends = [(to, outgoing.address, outgoing.len), (from, incoming.address, incoming.len)];
            // SAFETY: dropping the two makes whatever frees their memory wait.
            unsafe { self.pass::<T>(Sequence::Messages, Some(ends[0]), Some(ends[1])) }
        })
    }

    /// Enqueues a send, a receive, or both.
    ///
    /// # Safety
    /// The elements must be on this GPU until the stream has passed the call.
    pub(super) unsafe fn pass<T: Element>(
        &self,
        sequence: Sequence,
        send: Option<End>,
        receive: Option<End>,
    ) -> Result<()> {
        let (rank, dtype) = (self.rank(), T::TYPE);
        let send = send.map(|(to, address, count)| Message { from: rank, to, dtype, count, address });
        let receive = receive.map(|(from, address, count)| Message { from, to: rank, dtype, count, address });
        match [send, receive].map(|message| message.filter(|message| message.from == message.to)) {
            [None, None] => {}
            [Some(sent), Some(wanted)] if sent.count == wanted.count => {}
            [Some(sent), Some(wanted)] => {
                return Err(disagreement(rank, [sent, wanted].map(|end| end.description())));
            }
            _ => {
                let problem = format!(
                    "rank {rank} would wait for itself: use `send_recv` with both ends of the message"
                );
                return Err(Error::Unsupported { problem });
            }
        }
        let Some(Message { from, to, .. }) = send.or(receive) else { return Ok(()) };
        let count = [send, receive].iter().flatten().map(|message| message.count).sum::<usize>();
        let detail = format_args!("message from rank {from} to rank {to}");
        // SAFETY: the caller answers for the elements.
        self.traced(detail, count * size_of::<T>(), || unsafe {
            self.0.enqueue_messages(sequence, send, receive)
        })
    }
}

/// The error for a message to rank `to`, given the [descriptions](Message::description) of its two ends.
pub(super) fn disagreement(to: usize, [sent, wanted]: [Description; 2]) -> Error {
    let (counts, dtypes) =
        ([sent.count, wanted.count].map(|count| count as usize), [sent.dtype, wanted.dtype]);
    Error::MessageEnds { from: sent.root as usize, to, counts, dtypes }
}
