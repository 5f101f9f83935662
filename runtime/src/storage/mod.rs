//! Files and safetensors checkpoints, into and out of slices, host buffers and device buffers.
//!
//! ```
//! use fanfold::storage::{Checkpoint, Save, Shard};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> fanfold::Result<()> {
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("model.safetensors");
//! let weights = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
//! let mut save = Save::new();
//! save.tensor("w", &[2, 3], &weights);
//! save.write(&path).await?;
//!
//! let mut last_column = [0.0f32; 2];
//! Checkpoint::open(&path).await?.load_shard("w", Shard::even(1, 2, 3), &mut last_column).await?;
//! assert_eq!(last_column, [3.0, 6.0]);
//! # Ok(())
//! # }
//! ```

mod checkpoint;
mod draft;
mod file;
mod header;
mod index;
mod layout;
mod load;
mod probe;
mod rounds;
mod save;
mod slabs;
mod target;
mod tensor;
mod together;

use std::pin::Pin;
use std::task::{Context, Poll};

use fanfold_actors::observe::{self, Activity};
pub use fanfold_actors::storage::{Choice, Route};
use fanfold_actors::storage::{Place, blocking};
use fanfold_core::{Element, Error, Result};
pub use safetensors::Dtype;

pub use self::checkpoint::Checkpoint;
pub use self::file::{Batch, File, Options};
pub use self::load::Load;
pub use self::probe::{Probe, probe};
pub use self::save::Save;
pub use self::tensor::{Shard, Tensor};
use crate::data::private::Located;
use crate::futures::call_future;
use crate::{Data, DataMut};

/// A call on files, which resolves to a `T`. It starts when it is first polled.
///
/// # Cancel safety
///
/// It may be dropped or leaked at any point, and holds up no other call by going unpolled. What it was
/// reading into is then unspecified, and nothing writes to it afterwards: a slice is touched only inside
/// `poll`, and a buffer moves out of the way when it is next used.
///
/// A dropped write may have written any part of its bytes, and later calls on the same [`File`] wait
/// for that part. A dropped save leaves the old checkpoint or the new one. Dropping a call that ranks
/// make together fails it on the others, and if it is leaked they time out.
#[must_use = "a call does nothing until it is awaited, or `wait` is called"]
pub struct Transfer<'a, T = ()>(Option<Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>>);

impl<'a, T> Transfer<'a, T> {
    /// `name` and `bytes` describe it in a trace.
    fn new(name: &'static str, bytes: usize, steps: impl Future<Output = Result<T>> + Send + 'a) -> Self
    where
        T: 'a,
    {
        let watched = observe::watch(move || Activity::call(name).bytes(bytes), steps);
        // The budget is charged once, outside. Inside, an exhausted one would stall `wait` for ever.
        Self(Some(Box::pin(tokio::task::unconstrained(watched))))
    }

    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let polled = self.0.as_mut().ok_or(Error::Finished)?.as_mut().poll(cx);
        if polled.is_ready() {
            self.0 = None;
        }
        polled
    }
}

impl<T: Send + 'static> Transfer<'static, T> {
    /// A call that is all done on a thread that may block.
    fn blocking(name: &'static str, work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self::new(name, 0, async { blocking(work).await })
    }
}

call_future!([T] Transfer<'_, T> => T);

fn source<T: Element>(data: &(impl Data<T> + ?Sized)) -> Result<Place<'_>> {
    place(data.locate().1)
}

fn target<T: Element>(data: &mut (impl DataMut<T> + ?Sized)) -> Result<Place<'_>> {
    place(data.locate_mut().1)
}

fn place<'a>(located: Located<impl Into<Place<'a>>>) -> Result<Place<'a>> {
    match located {
        Located::Host(bytes) => Ok(bytes.into()),
        Located::Device(region) => region.map(Place::from),
    }
}

/// Adds `item` to a batch, which keeps its first error for when it is run.
fn add<T>(batch: &mut Result<Vec<T>>, item: Result<T>) {
    match (&mut *batch, item) {
        (Ok(items), Ok(item)) => items.push(item),
        (Ok(_), Err(cause)) => *batch = Err(cause),
        (Err(_), _) => {}
    }
}
