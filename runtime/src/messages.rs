//! Messages between two ranks. A lane is their tag.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use fanfold_actors::pipeline::{self, Destination, Inbox, Receive};
use fanfold_core::memory::{Buffers, Loan, Side};
use fanfold_core::{Element, Error, Result, ViewMut};
use futures::Stream;

use crate::data::private::Located;
use crate::futures::{call_future, cooperate};
use crate::{Communicator, Data, DataMut};

/// A message that was received into a new `Vec`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message<T> {
    /// The rank that sent it.
    pub from: usize,
    /// Its elements.
    pub data: Vec<T>,
}

impl Communicator {
    /// Sends `data` to rank `to`, which may be this one. Messages to one rank arrive in the order their
    /// sends were called.
    ///
    /// A small message is on its way at once. One that the link's budget does not cover, which is a few
    /// MiB in a small world, waits for its receive.
    #[inline(always)]
    pub fn send<'a, T: Element>(&'a self, data: &'a (impl Data<T> + ?Sized), to: usize) -> Transmit<'a> {
        Transmit(match data.locate().1 {
            Located::Host(bytes) => pipeline::Transmit::new(&self.lane, to, T::TYPE, Ok(bytes), self.timeout),
            Located::Device(region) => {
                pipeline::Transmit::from_device(&self.lane, to, T::TYPE, region, self.timeout)
            }
        })
    }

    /// Receives the next message from rank `from` into the start of `data`, and resolves to its count.
    ///
    /// A message that is too long, or of another type, is an error and stays to be received. Receives
    /// get messages in the order they were first polled.
    #[inline(always)]
    pub fn recv<'a, T: Element>(&'a self, data: &'a mut (impl DataMut<T> + ?Sized), from: usize) -> Recv<'a> {
        Recv(self.receive_into(data, Some(from)))
    }

    /// Like [`Self::recv`] from whichever rank has a message, and resolves to that rank and the count.
    ///
    /// It fails if a rank that this one has a link to dies, once, or if all the others have gone.
    #[inline]
    pub fn recv_any<'a, T: Element>(&'a self, data: &'a mut (impl DataMut<T> + ?Sized)) -> RecvAny<'a> {
        RecvAny(self.receive_into(data, None))
    }

    /// Receives a message of any length from a rank, or from any rank if `from` is `None`.
    pub fn recv_vec<T: Element>(&self, from: impl Into<Option<usize>>) -> RecvVec<'_, T> {
        RecvVec(Receive::new(&self.lane, from.into(), T::TYPE, Fresh(Vec::new()), self.recv_timeout))
    }

    /// The lane's messages from all ranks. It ends when this rank closes, or knows that all the others
    /// have gone. In a world above 8 it knows that only of ranks that it has a link to, or that died.
    pub fn messages<T: Element>(&self) -> Messages<'_, T> {
        Messages { comm: self, next: Some(self.recv_vec(None)) }
    }

    #[inline(always)]
    fn receive_into<'a, T: Element>(
        &'a self,
        data: &'a mut (impl DataMut<T> + ?Sized),
        from: Option<usize>,
    ) -> Receive<'a, Given<'a>> {
        let (capacity, data) = data.locate_mut();
        let room = match data {
            Located::Host(bytes) => Room::Host(Buffers::in_place(bytes)),
            Located::Device(Ok(region)) => Room::Device(Inbox::new(region)),
            Located::Device(Err(cause)) => Room::Invalid(Box::new(cause)),
        };
        Receive::new(&self.lane, from, T::TYPE, Given { capacity, room }, self.recv_timeout)
    }
}

/// The caller's buffer.
struct Given<'a> {
    capacity: usize,
    room: Room<'a>,
}

enum Room<'a> {
    Host(Buffers<'a>),
    Device(Box<Inbox>),
    Invalid(Box<Error>),
}

impl Destination for Given<'_> {
    #[inline]
    fn check(&self) -> Result<()> {
        if let Room::Invalid(cause) = &self.room { Err(Error::clone(cause)) } else { Ok(()) }
    }

    #[inline]
    fn prepare(&mut self, from: usize, count: usize) -> Result<()> {
        let capacity = self.capacity;
        if count <= capacity { Ok(()) } else { Err(Error::MessageTooLong { from, count, capacity }) }
    }

    #[inline]
    fn view(&mut self) -> ViewMut<'_> {
        if let Room::Host(buffers) = &mut self.room {
            buffers.views().1
        } else {
            <&mut [u8]>::default().into()
        }
    }

    fn lend(&self) -> Option<(u64, Loan)> {
        let Room::Host(buffers) = &self.room else { return None };
        buffers.heap_offset(Side::Output).zip(buffers.lend(Side::Output, true))
    }

    #[inline]
    fn inbox(&mut self) -> Option<&mut Inbox> {
        if let Room::Device(inbox) = &mut self.room { Some(inbox) } else { None }
    }
}

/// A `Vec` made to fit.
struct Fresh<T>(Vec<T>);

impl<T> Unpin for Fresh<T> {}

impl<T: Element> Destination for Fresh<T> {
    fn prepare(&mut self, _: usize, count: usize) -> Result<()> {
        let bytes = count as u128 * size_of::<T>() as u128;
        let refused = |()| Error::OutOfMemory { bytes, cause: "the message stays to be received".into() };
        bytemuck::try_zeroed_vec(count).map(|data| self.0 = data).map_err(refused)
    }

    fn view(&mut self) -> ViewMut<'_> {
        (&mut self.0[..]).into()
    }
}

/// The future of [`Communicator::send`].
///
/// # Cancel safety
///
/// If it is dropped, the receiver gets all of the message or none of it, and later messages still
/// arrive. A small one may be on its way before the first poll. If it is leaked unfinished, it holds up
/// later messages for ever.
#[must_use = "a send may do nothing until it is awaited, or `wait` is called"]
pub struct Transmit<'a>(pipeline::Transmit<'a>);

impl Transmit<'_> {
    #[inline(always)]
    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll(cx)
    }
}

call_future!([] Transmit<'_> => ());

/// The future of [`Communicator::recv`].
///
/// # Cancel safety
///
/// If it is dropped, no message is lost, however large: the next receive gets it. If it is leaked after
/// being polled, it holds up later receives from that rank for ever.
#[must_use = "a call does nothing until it is awaited, or `wait` is called"]
pub struct Recv<'a>(Receive<'a, Given<'a>>);

impl Recv<'_> {
    #[inline(always)]
    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize>> {
        Pin::new(&mut self.0).poll(cx).map_ok(|(_, count)| count)
    }
}

call_future!([] Recv<'_> => usize);

/// The future of [`Communicator::recv_any`].
///
/// # Cancel safety
///
/// As for [`Recv`].
#[must_use = "a call does nothing until it is awaited, or `wait` is called"]
pub struct RecvAny<'a>(Receive<'a, Given<'a>>);

impl RecvAny<'_> {
    #[inline(always)]
    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<Result<(usize, usize)>> {
        Pin::new(&mut self.0).poll(cx)
    }
}

call_future!([] RecvAny<'_> => (usize, usize));

/// The future of [`Communicator::recv_vec`].
///
/// # Cancel safety
///
/// As for [`Recv`].
#[must_use = "a call does nothing until it is awaited, or `wait` is called"]
pub struct RecvVec<'a, T: Element>(Receive<'a, Fresh<T>>);

impl<T: Element> RecvVec<'_, T> {
    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<Result<Message<T>>> {
        let (from, _) = ready!(Pin::new(&mut self.0).poll(cx))?;
        Poll::Ready(Ok(Message { from, data: std::mem::take(&mut self.0.destination().0) }))
    }
}

call_future!([T: Element] RecvVec<'_, T> => Message<T>);

/// The stream of [`Communicator::messages`].
///
/// # Cancel safety
///
/// As for [`Recv`].
#[must_use = "a stream does nothing until it is polled"]
pub struct Messages<'a, T: Element> {
    comm: &'a Communicator,
    next: Option<RecvVec<'a, T>>,
}

impl<T: Element> Stream for Messages<'_, T> {
    type Item = Result<Message<T>>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let Some(next) = &mut this.next else { return Poll::Ready(None) };
        let item = ready!(cooperate(cx, |cx| next.drive(cx)));
        // These would recur for ever.
        let is_last = matches!(
            item,
            Err(Error::MessageType { .. } | Error::OutOfMemory { .. } | Error::ActorFailed { .. })
        );
        let has_ended = matches!(item, Err(Error::Closed | Error::AllGone));
        this.next = (!is_last && !has_ended).then(|| this.comm.recv_vec(None));
        Poll::Ready((!has_ended).then_some(item))
    }
}
