//! Grants, and the tickets that name them.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use fanfold_actors::pipeline::reach::{Ending, Granted, Held, Notice, Party, Voucher};
use fanfold_core::{Element, Result};
use futures::TryFutureExt;
use serde::{Deserialize, Serialize};

use super::Remote;
use crate::{Communicator, Peer, Steps, peer};

/// What the holders of a grant may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Access {
    /// Get. The owner can read the elements meanwhile, and grant them for reading again.
    Read,
    /// Get, put and use atomics. The elements are the grant's alone.
    Write,
}

/// Part of a [`Window`](super::Window) that is given to peers.
///
/// It ends when it is revoked or dropped, when it expires, or when every holder has finished or gone. Its
/// elements come back to the window as soon as nothing can touch them any more, whether or not anybody
/// awaits that. If it is leaked and none of those things happens, they never do.
#[must_use = "dropping a grant revokes it"]
pub struct Grant<T>(Arc<Granted>, PhantomData<fn(T) -> T>);

/// Lets its holder [open](Communicator::open) a grant, any number of times. It is a few dozen bytes in any
/// serde format, and is of no use to anybody else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Ticket<T> {
    voucher: Voucher,
    len: usize,
    #[serde(skip)]
    element: PhantomData<fn(T) -> T>,
}

impl<T> Ticket<T> {
    /// The number of elements that are granted.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether none is.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<T: Element> Grant<T> {
    pub(super) fn new(granted: Arc<Granted>) -> Self {
        Self(granted, PhantomData)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len_bytes() / size_of::<T>()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Ends the grant `after` so long from now, by the owner's clock. Calling it again moves that time.
    /// It fails if the grant has already ended.
    pub fn expire_after(&self, after: Duration) -> Result<()> {
        self.0.expire_after(after)
    }

    /// The owner's own way to get, put and use atomics while the elements are granted.
    pub fn open(&self) -> Result<Remote<T>> {
        Held::own(self.0.clone()).map(Remote::new)
    }

    /// The next notice that a holder has [sent](Remote::notify). Its earlier puts are in place.
    ///
    /// It fails once for each holder that goes away, and for good once the grant has ended and its notices
    /// have been read. Dropping the future loses none.
    pub fn notified(&self) -> Steps<'_, Notice> {
        Steps::new(self.0.notified())
    }

    /// Resolves when the grant has ended and its elements are back in the window.
    ///
    /// A holder that is stopped while it copies over shared memory could still finish that copy, so this
    /// waits until it goes on or dies. After the timeout of the handle that made its ticket, this fails
    /// with an error that names it, and can be called again. Dropping the future changes nothing.
    pub fn returned(&self) -> Steps<'_, Ending> {
        Steps::new(self.0.returned())
    }

    /// Ends the grant at once, unless it has ended, and resolves like [`Self::returned`].
    ///
    /// An access that is under way fails, and what it was to write is unspecified. The grant has ended
    /// even if the future is dropped.
    pub fn revoke(&self) -> Steps<'_, Ending> {
        self.0.end(Ending::Revoked);
        self.returned()
    }

    fn ticket(&self, comm: &Communicator, holder: Party) -> Result<Ticket<T>> {
        let voucher = self.0.issue(comm.lane.node(), holder)?;
        Ok(Ticket { voucher, len: self.len(), element: PhantomData })
    }
}

impl<T> Drop for Grant<T> {
    fn drop(&mut self) {
        self.0.end(Ending::Revoked);
    }
}

impl<T: Element> fmt::Debug for Grant<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Grant<{}>({})", T::TYPE, self.len())
    }
}

impl Communicator {
    /// Makes rank `holder` a holder of `grant`, and returns the ticket to send it.
    ///
    /// A grant can have any number of holders, on any communicators and connections. Make all their
    /// tickets before sending one, since the grant ends when all the holders so far have finished.
    pub fn ticket<T: Element>(&self, grant: &Grant<T>, holder: usize) -> Result<Ticket<T>> {
        grant.ticket(self, self.party(holder))
    }

    /// Opens a ticket that a rank of this communicator made for this one. It takes one round trip.
    ///
    /// If the future is dropped, the ticket can still be opened.
    pub fn open<T: Element>(&self, ticket: &Ticket<T>) -> Steps<'_, Remote<T>> {
        self.open_from(self.party(ticket.voucher.owner), ticket)
    }

    fn open_from<T: Element>(&self, owner: Party, ticket: &Ticket<T>) -> Steps<'_, Remote<T>> {
        Steps::new(Held::open(self.lane.node(), owner, ticket.voucher, T::TYPE).map_ok(Remote::new))
    }

    fn party(&self, rank: usize) -> Party {
        Party { rank, timeout: self.timeout, reword: None }
    }
}

impl Peer {
    /// Makes this peer a holder of `grant`, and returns the ticket to send it. See [`Communicator::ticket`].
    pub fn ticket<T: Element>(&self, grant: &Grant<T>) -> Result<Ticket<T>> {
        grant.ticket(&self.comm, self.party(self.other()))
    }

    /// Opens a ticket that this peer made on this connection, as [`Communicator::open`] does.
    pub fn open<T: Element>(&self, ticket: &Ticket<T>) -> Steps<'_, Remote<T>> {
        self.comm.open_from(self.party(ticket.voucher.owner), ticket)
    }

    fn party(&self, rank: usize) -> Party {
        let (own, name) = (self.comm.rank(), self.name.clone());
        Party { reword: Some(Arc::new(move |error| peer::blame(error, own, &name))), ..self.comm.party(rank) }
    }
}
