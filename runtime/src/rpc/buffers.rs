//! Buffers as serde values.
//!
//! A buffer is its element type and its bytes. While a remote call's value is encoded or decoded, a large
//! one is a number instead, which names it in a list that the thread keeps beside the encoding.

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::thread::LocalKey;

use fanfold_actors::gpu::{DeviceRegion, SettlingLoan};
use fanfold_core::memory::{Borrowed, HostBytes, Snapshot};
use fanfold_core::{DataType, Element, Result};
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use crate::data::private::Located;
use crate::{Data, DeviceBuffer, Gpu, HostBuffer};

/// Up to this, copying a host buffer through the encoding is faster than moving it on its own.
const MOST_ENCODED_BYTES: usize = 4 << 10;
/// Bounds a letter's head. A value's further buffers are encoded with it.
const MOST_ATTACHED: usize = 4096;

/// A buffer to be sent, as it was when its value was encoded.
pub enum Departing {
    Host(Snapshot),
    /// The loan makes a write to the buffer move it. A send that is abandoned leaves a loan of its own.
    Device(DeviceRegion, #[expect(dead_code, reason = "it is held for its effect")] SettlingLoan),
}

impl Data<u8> for Departing {
    fn locate(&self) -> (usize, Located<Borrowed<'_>>) {
        match self {
            Self::Host(bytes) => (bytes.len_bytes(), Located::Host(bytes.borrow())),
            Self::Device(region, _) => (region.len_bytes(), Located::Device(Ok(region.clone()))),
        }
    }
}

/// A buffer that has been received.
pub enum Arrived {
    Host(HostBytes),
    Device(DeviceBuffer<u8>),
}

struct Unpacking {
    buffers: Vec<Option<Arrived>>,
    gpu: Option<Gpu>,
}

thread_local! {
    static PACKING: RefCell<Option<Vec<Departing>>> = const { RefCell::new(None) };
    static UNPACKING: RefCell<Option<Unpacking>> = const { RefCell::new(None) };
}

/// Runs `encode`, and returns the buffers that it has numbered.
pub fn packing<T>(encode: impl FnOnce() -> T) -> (T, Vec<Departing>) {
    let (encoded, buffers) = with(&PACKING, Vec::new(), encode);
    (encoded, buffers.unwrap_or_default())
}

/// Runs `decode`, whose numbers name these buffers.
pub fn unpacking<T>(buffers: Vec<Option<Arrived>>, gpu: Option<Gpu>, decode: impl FnOnce() -> T) -> T {
    with(&UNPACKING, Unpacking { buffers, gpu }, decode).0
}

type Key<V> = &'static LocalKey<RefCell<Option<V>>>;

fn with<V, T>(key: Key<V>, value: V, work: impl FnOnce() -> T) -> (T, Option<V>) {
    /// The user's serde code may panic, or make a call of its own.
    struct Restore<V: 'static>(Key<V>, Option<V>);

    impl<V> Drop for Restore<V> {
        fn drop(&mut self) {
            self.0.replace(self.1.take());
        }
    }

    let _outer = Restore(key, key.replace(Some(value)));
    (work(), key.take())
}

/// The buffer's number, if it goes beside the encoding.
fn attach(buffer: impl FnOnce() -> Result<Departing>) -> Result<Option<u32>> {
    PACKING.with_borrow_mut(|packing| {
        let Some(buffers) = packing.as_mut().filter(|buffers| buffers.len() < MOST_ATTACHED) else {
            return Ok(None);
        };
        buffers.push(buffer()?);
        Ok(Some(buffers.len() as u32 - 1))
    })
}

struct Bytes<'a>(&'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// In a [remote call](crate::rpc) it is not serialised, but moved or shared. Otherwise it is its element
/// type and its bytes.
impl<T: Element> Serialize for HostBuffer<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_large = self.storage.len() > MOST_ENCODED_BYTES;
        match is_large.then(|| attach(|| Ok(Departing::Host(self.storage.snapshot())))) {
            Some(Ok(Some(number))) => (T::TYPE, number).serialize(serializer),
            _ => (T::TYPE, Bytes(self.storage.as_slice())).serialize(serializer),
        }
    }
}

/// As a [`HostBuffer`], which the other end may take it as.
impl<T: Element> Serialize for DeviceBuffer<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let held = |region: DeviceRegion| Departing::Device(region.clone(), region.lend(false).settling());
        match attach(|| self.region().map(held)).map_err(ser::Error::custom)? {
            Some(number) => (T::TYPE, number).serialize(serializer),
            None => {
                let values = self.to_vec().map_err(ser::Error::custom)?;
                (T::TYPE, Bytes(bytemuck::cast_slice(&values))).serialize(serializer)
            }
        }
    }
}

impl<'de, T: Element> Deserialize<'de> for HostBuffer<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let storage = match elements::<T, D>(deserializer)? {
            Arrived::Host(bytes) => Ok(bytes),
            Arrived::Device(buffer) => HostBytes::unspecified(buffer.len())
                .and_then(|mut bytes| buffer.copy_to_slice(bytes.as_mut_slice()).map(|()| bytes)),
        };
        Ok(Self { storage: storage.map_err(de::Error::custom)?, element: PhantomData })
    }
}

/// Only in a [remote call](crate::rpc) whose receiver has named a GPU.
impl<'de, T: Element> Deserialize<'de> for DeviceBuffer<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = match elements::<T, D>(deserializer)? {
            Arrived::Device(buffer) => return Ok(buffer.cast()),
            Arrived::Host(bytes) => bytes,
        };
        let problem =
            "a DeviceBuffer needs a GPU to land on: name one with `Router::gpu` or `Client::with_gpu`";
        let gpu = UNPACKING.with_borrow(|unpacking| unpacking.as_ref()?.gpu.clone());
        Self::from_slice(
            &gpu.ok_or_else(|| de::Error::custom(problem))?,
            bytemuck::cast_slice(bytes.as_slice()),
        )
        .map_err(de::Error::custom)
    }
}

/// A buffer that holds whole elements of `T`.
fn elements<'de, T: Element, D: Deserializer<'de>>(deserializer: D) -> Result<Arrived, D::Error> {
    let (dtype, Contents(buffer)) = <(DataType, Contents)>::deserialize(deserializer)?;
    let len = match &buffer {
        Arrived::Host(bytes) => bytes.len(),
        Arrived::Device(buffer) => buffer.len(),
    };
    if dtype != T::TYPE || !len.is_multiple_of(size_of::<T>()) {
        let wanted = T::TYPE;
        return Err(de::Error::custom(format!(
            "a buffer of {wanted} was expected, not {len} bytes of {dtype}"
        )));
    }
    Ok(buffer)
}

struct Contents(Arrived);

impl<'de> Deserialize<'de> for Contents {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match UNPACKING.with_borrow(Option::is_some) {
            true => deserializer.deserialize_any(ContentsVisitor),
            false => deserializer.deserialize_byte_buf(ContentsVisitor),
        }
    }
}

struct ContentsVisitor;

impl<'de> Visitor<'de> for ContentsVisitor {
    type Value = Contents;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the bytes of a buffer")
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Contents, E> {
        let buffer = UNPACKING
            .with_borrow_mut(|unpacking| unpacking.as_mut()?.buffers.get_mut(number as usize)?.take());
        buffer.map(Contents).ok_or_else(|| E::custom(format!("buffer {number} did not come with it")))
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Contents, E> {
        let mut storage = HostBytes::unspecified(bytes.len()).map_err(E::custom)?;
        storage.as_mut_slice().copy_from_slice(bytes);
        Ok(Contents(Arrived::Host(storage)))
    }

    /// For formats that have no bytes, such as JSON.
    fn visit_seq<A: SeqAccess<'de>>(self, bytes: A) -> Result<Contents, A::Error> {
        self.visit_bytes(&Vec::<u8>::deserialize(de::value::SeqAccessDeserializer::new(bytes))?)
    }
}
