//! How the user's serde values are encoded: each value is a [`Tag`] and then its contents.
//!
//! The two ends are built apart, so an encoding must describe itself, or a value of the wrong type would
//! decode as nonsense. Postcard does not, so it could not match fields by name either, or take `flatten` and
//! tagged enums. CBOR and MessagePack do, but deliver `Some(None)` and `Some(())` as `None`.
//!
//! Numbers are little-endian. A struct is a map from its fields' names. A variant is its name, or a map from
//! that to its contents.

mod read;
#[cfg(test)]
mod tests;
mod write;

use std::fmt::Display;

pub use self::read::decode;
pub use self::write::encode;

macro_rules! tags {
    ($($name:ident)*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        enum Tag { $($name),* }

        const TAGS: &[Tag] = &[$(Tag::$name),*];
    };
}

// `Text` and `Bytes` start with their length as a `u64`. `Seq` and `Map` run to an `End`.
tags!(Unit None Some False True U8 U16 U32 U64 U128 I8 I16 I32 I64 I128 F32 F64 Text Bytes Seq Map End);

/// Why a value could not be encoded or decoded.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Problem(Box<str>);

impl serde::ser::Error for Problem {
    fn custom<T: Display>(message: T) -> Self {
        Self(message.to_string().into())
    }
}

impl serde::de::Error for Problem {
    fn custom<T: Display>(message: T) -> Self {
        Self(message.to_string().into())
    }
}

type Result<T = (), E = Problem> = std::result::Result<T, E>;
