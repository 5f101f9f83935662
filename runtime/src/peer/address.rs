//! Where a service is.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use fanfold_core::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::join::{HostPort, without_scheme};

/// As many as an endpoint announces, twice over.
const MOST_PLACES: usize = 64;

/// Where an [`Endpoint`](super::Endpoint) listens: `HOST:PORT`, or several with commas between.
///
/// It prints, parses and serialises as that text. It holds no secret, and stays good when the service
/// restarts on the same port.
#[derive(Clone, PartialEq, Eq)]
pub struct Address(pub(super) Vec<HostPort>);

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |problem: String| Error::Setting { name: "address".into(), problem };
        let parse = |place: &str| {
            let place = without_scheme(place.trim());
            place.parse().map_err(|problem| refuse(format!("{place:?} {problem}: write HOST:PORT")))
        };
        if text.split(',').nth(MOST_PLACES).is_some() {
            return Err(refuse(format!("it lists more than {MOST_PLACES} places")));
        }
        text.split(',').map(parse).collect::<Result<_>>().map(Self)
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self(vec![address.into()])
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.iter().map(HostPort::to_string).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
