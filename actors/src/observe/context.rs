//! What ties the spans of a request together across processes.

use std::fmt;
use std::str::FromStr;

use fanfold_core::Error;
use serde::{Deserialize, Serialize};

/// A place in a distributed trace. As text it is a W3C `traceparent`, which OpenTelemetry uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TraceContext {
    trace_id: u128,
    span_id: u64,
    flags: u8,
}

const SAMPLED: u8 = 1;

fn random() -> u64 {
    fanfold_core::random_bits() | 1 << 63
}

impl TraceContext {
    /// The id that all the spans of the request share.
    pub fn trace_id(&self) -> u128 {
        self.trace_id
    }

    /// The id of the span that made the call.
    pub fn span_id(&self) -> u64 {
        self.span_id
    }

    /// The context of a span below `parent`, or of a new trace. `id` is 0 if no tape has given it one.
    pub(super) fn below(parent: Option<Self>, id: u64) -> Self {
        let span_id = if id == 0 { random() } else { id };
        match parent {
            Some(parent) => Self { span_id, ..parent },
            None => {
                Self { trace_id: u128::from(random()) << 64 | u128::from(random()), span_id, flags: SAMPLED }
            }
        }
    }

    /// The span's id if a tape gave it, or else 0.
    pub(super) fn stamp(&self) -> u64 {
        if self.span_id >> 48 == 0 { self.span_id } else { 0 }
    }
}

impl fmt::Display for TraceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace_id, self.span_id, self.flags)
    }
}

impl FromStr for TraceContext {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut fields = text.trim().split('-');
        let mut hex = |digits| {
            let is_valid =
                |field: &&str| field.len() == digits && field.bytes().all(|b| b.is_ascii_hexdigit());
            u128::from_str_radix(fields.next().filter(is_valid)?, 16).ok()
        };
        match (hex(2), hex(32), hex(16), hex(2)) {
            // Later versions may add fields.
            (Some(version @ ..0xff), Some(trace_id @ 1..), Some(span_id @ 1..), Some(flags))
                if version > 0 || fields.next().is_none() =>
            {
                Ok(Self { trace_id, span_id: span_id as u64, flags: flags as u8 })
            }
            _ => Err(Error::Setting {
                name: "traceparent".into(),
                problem: "write 00-TRACE-SPAN-FLAGS, with 32, 16 and 2 hex digits, and ids above zero".into(),
            }),
        }
    }
}
