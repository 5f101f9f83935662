//! Which connections are encrypted.

use std::str::FromStr;

/// Which TCP and RDMA links a rank insists on encrypting. Of two ranks, the stricter has its way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encryption {
    /// None, nor the rendezvous: for a network on which nobody can read or alter packets.
    Off,
    /// Those between ranks that do not share a kernel and a network namespace.
    #[default]
    Auto,
    /// All of them, on loopback too. Shared memory is never encrypted.
    Always,
}

impl FromStr for Encryption {
    type Err = &'static str;

    /// "On" is refused, since it could mean either of two.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "off" => Ok(Self::Off),
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            _ => Err("is not a choice of encryption"),
        }
    }
}

/// What a caller knows about the way that its call takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// A link over the network, or any call at a rendezvous: until there is a roster, even a local
    /// socket may be a stranger's relay.
    Exposed,
    /// A link over loopback, to a rank that the roster puts in the same network namespace.
    Loopback,
    /// A link whose socket only passes shared memory.
    Memory,
}

/// Whether to encrypt, given the caller's [`Route`] and the stricter [`Encryption`] as the greetings
/// number them. A number that is not known counts as the most cautious.
pub(super) fn is_encrypted(route: u16, strictest: u16) -> bool {
    match route {
        _ if route == Route::Memory as u16 => false,
        _ if route == Route::Loopback as u16 => strictest > Encryption::Auto as u16,
        _ => strictest > Encryption::Off as u16,
    }
}
