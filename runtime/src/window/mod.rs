//! Windows: memory that peers read and write without its owner's help.

mod access;
mod grant;
mod guard;
mod interop;
mod remote;

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

pub use fanfold_actors::pipeline::reach::{Ending, Notice};
use fanfold_actors::pipeline::reach::{Granted, Guard, Pool, Run, Runs};
use fanfold_core::{Element, Result};

pub use self::access::{Fetch, Transfer};
pub use self::grant::{Access, Grant, Ticket};
pub use self::guard::{WindowRead, WindowWrite};
pub use self::remote::{Remote, Span};
use crate::range::{bytes, within};
use crate::{DeviceBuffer, HostBuffer};

/// A buffer that a [`Window`] can be made of: a [`HostBuffer`] or a [`DeviceBuffer`].
pub trait Exposable {
    /// The type of its elements.
    type Element: Element;

    /// The number of elements, and their memory.
    #[doc(hidden)]
    fn expose(&mut self) -> Result<(usize, Arc<Pool>)>;
}

impl<T: Element> Exposable for HostBuffer<T> {
    type Element = T;

    fn expose(&mut self) -> Result<(usize, Arc<Pool>)> {
        Ok((self.elements().end, Pool::host(self.borrowed_mut(), T::TYPE)?))
    }
}

impl<T: Element> Exposable for DeviceBuffer<T> {
    type Element = T;

    fn expose(&mut self) -> Result<(usize, Arc<Pool>)> {
        Ok((self.len(), Pool::device(self.region_mut()?, T::TYPE)))
    }
}

/// A buffer whose parts can be granted to peers while its owner goes on using the rest.
///
/// Each element has any number of readers or one writer, be they [grants](Self::grant) or the owner's own
/// [guards](Self::read). Asking for more fails with [`WindowError::InUse`](crate::WindowError::InUse).
/// A window belongs to no communicator, so one can serve many. If it is dropped, its memory stays until
/// the last grant has come back.
///
/// ```
/// use fanfold::{Access, Communicator, HostBuffer, Window};
///
/// let comms = Communicator::local(2).wait()?;
/// let window = Window::new(HostBuffer::<u32>::zeroed(8)?)?;
/// let grant = window.grant(2..6, Access::Write)?;
/// let ticket = comms[0].ticket(&grant, 1)?;
///
/// let remote = comms[1].open(&ticket).wait()?;
/// remote.put(&[7, 8], 1).wait()?;
///
/// grant.revoke().wait()?;
/// assert_eq!(window.read(..)?[..], [0, 0, 0, 7, 8, 0, 0, 0]);
/// # Ok::<(), fanfold::Error>(())
/// ```
pub struct Window<B> {
    /// Never touched while the pool has its memory.
    buffer: B,
    pool: Arc<Pool>,
    len: usize,
}

impl<B: Exposable> Window<B> {
    /// Exposes `buffer`. This involves no peer and copies nothing.
    pub fn new(mut buffer: B) -> Result<Self> {
        let (len, pool) = buffer.expose()?;
        Ok(Self { buffer, pool, len })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Grants the elements in `range`. Nobody can reach them until a ticket is made for it.
    pub fn grant(&self, range: impl RangeBounds<usize>, access: Access) -> Result<Grant<B::Element>> {
        self.grant_pages([within(&(0..self.len), range)?], access)
    }

    /// Grants scattered ranges as one. Holders see them end to end, in this order, counted from 0.
    ///
    /// There may be up to 1,048,576, which for [`Access::Write`] must not overlap.
    pub fn grant_pages(
        &self,
        pages: impl IntoIterator<Item = Range<usize>>,
        access: Access,
    ) -> Result<Grant<B::Element>> {
        let mut runs = Runs::default();
        for (index, page) in pages.into_iter().enumerate() {
            Runs::check_count(index + 1)?;
            runs.push(self.run(page)?);
        }
        Granted::new(&self.pool, runs, access == Access::Write).map(Grant::new)
    }

    /// The elements in `range`, to read, unless some are granted or held for writing.
    pub fn read(&self, range: impl RangeBounds<usize>) -> Result<WindowRead<'_, B>> {
        self.guard(range, false).map(|guard| WindowRead(guard, self))
    }

    /// The elements in `range`, to write, unless some are granted or held.
    pub fn write(&self, range: impl RangeBounds<usize>) -> Result<WindowWrite<'_, B>> {
        self.guard(range, true).map(|guard| WindowWrite(guard, self))
    }

    /// The buffer, or the window again if a grant has yet to come back.
    pub fn into_inner(self) -> Result<B, Self> {
        match Arc::try_unwrap(self.pool) {
            Ok(_) => Ok(self.buffer),
            Err(pool) => Err(Self { pool, ..self }),
        }
    }

    fn guard(&self, range: impl RangeBounds<usize>, is_writable: bool) -> Result<Guard> {
        Guard::new(&self.pool, self.run(range)?, is_writable)
    }

    fn run(&self, range: impl RangeBounds<usize>) -> Result<Run> {
        let bytes = bytes::<B::Element>(&within(&(0..self.len), range)?);
        Ok(Run { offset: bytes.start, len: bytes.len() })
    }
}

impl<B: Exposable> fmt::Debug for Window<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window<{}>({})", B::Element::TYPE, self.len)
    }
}
