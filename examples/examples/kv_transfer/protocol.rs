//! What the services and their client say to each other.

use fanfold::Ticket;
use fanfold::rpc::{Method, Streaming};
use serde::{Deserialize, Serialize};

use crate::model::{Choice, Token};

/// Asks the decode service for so many tokens after a prompt.
pub const GENERATE: Streaming<(Vec<Token>, usize), Choice> = Streaming::new("generate");

/// Asks the prefill service for the cache of a prompt. It waits until enough pages are free.
pub const PREFILL: Method<Vec<Token>, Handover> = Method::new("prefill");

/// Asks the prefill service to tell of each handover from now on whose pages come back.
pub const RETURNS: Streaming<(), Return> = Streaming::new("returns");

#[derive(Serialize, Deserialize)]
pub struct Handover {
    /// For whole pages, in the prompt's order. Where they lie in the prefill service's pool does not show.
    pub ticket: Ticket<f32>,
    /// The token that follows the prompt.
    pub next: Choice,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Return {
    pub pages: Vec<usize>,
    /// Unless the decoder finished with them.
    pub trouble: Option<String>,
    /// The pages of the pool that are free now.
    pub free: usize,
}
