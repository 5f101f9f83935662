//! Where a rank's finished spans wait to be written to the trace.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::{Mutex, RwLock};
use rustix::time::{ClockId, clock_gettime};

use super::TIMELINES;

/// About 50 MiB, which is touched only by a burst: seconds of back-to-back calls.
const MOST_EVENTS: usize = 1 << 19;
/// An error or a path is cut here, so that text cannot outgrow the events.
const LONGEST_TEXT_BYTES: usize = 1 << 10;
const MOST_TEXT_BYTES: usize = 8 << 20;

/// A span's id is its tape's number above a count. It fits 48 bits, to ride in a message's label.
const COUNT_BITS: u32 = 30;

/// The tapes that are recording. The first also gets what belongs to no rank.
static RECORDING: RwLock<Vec<Arc<Tape>>> = RwLock::new(Vec::new());

/// Nanoseconds on the monotonic clock, which the processes of a host share.
#[inline]
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// What a span stands for, which decides its track.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Something that the application asked for.
    Call,
    /// A stage of a call's plan.
    Stage,
    /// Work that an actor does in its own task.
    Actor,
    /// A kernel or a copy.
    Gpu {
        /// The GPU's number.
        device: u16,
        /// The driver's number for the stream.
        stream: u32,
    },
}

/// A span that has ended.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the rest are as in `Activity`")]
pub struct Event {
    pub kind: Kind,
    pub name: &'static str,
    /// As [`now`] gives it.
    pub start: u64,
    pub end: u64,
    pub id: u64,
    /// The id of the span that led to this one, or 0.
    pub cause: u64,
    /// Another span may name this one as its cause.
    pub is_cause: bool,
    /// Its cause is what ended it, and not what began it.
    pub awaits_cause: bool,
    pub peer: Option<u32>,
    pub lane: Option<u64>,
    pub bytes: u64,
    /// The detail and the error, where either is not empty.
    pub text: Option<Box<[String; 2]>>,
}

impl Event {
    #[inline]
    pub(super) fn new(kind: Kind, name: &'static str) -> Self {
        let (start, end, id, cause, bytes) = Default::default();
        let (is_cause, awaits_cause, peer, lane, text) = Default::default();
        Self { kind, name, start, end, id, cause, is_cause, awaits_cause, peer, lane, bytes, text }
    }

    fn text_bytes(&self) -> usize {
        self.text.as_deref().map_or(0, |text| size_of_val(text) + text[0].len() + text[1].len())
    }
}

/// One rank's events, oldest first. When it is full, new ones are counted and dropped.
#[derive(Debug)]
pub struct Tape {
    number: u32,
    spans: AtomicU32,
    queue: Mutex<Queue>,
}

#[derive(Debug, Default)]
struct Queue {
    events: VecDeque<Event>,
    text_bytes: usize,
    dropped: u64,
    /// How many have started it and not stopped it.
    users: usize,
}

impl Tape {
    /// The numbers of tapes are above 0 and below this.
    pub const NUMBERS: u32 = 1 << (48 - COUNT_BITS);

    /// A tape that is not recording. No other rank of the job has this `number`.
    pub fn new(number: u32) -> Arc<Self> {
        Arc::new(Self { number, spans: AtomicU32::new(0), queue: Mutex::default() })
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Records until [`Self::stop`] has been called as often as this.
    pub fn start(self: &Arc<Self>) {
        let mut queue = self.queue.lock();
        queue.users += 1;
        // Growing would copy it all in the middle of a call.
        let room = MOST_EVENTS - queue.events.len();
        queue.events.reserve_exact(room);
        drop(queue);
        RECORDING.write().push(self.clone());
        TIMELINES.fetch_add(1, Ordering::Relaxed);
    }

    /// Undoes a [`Self::start`].
    pub fn stop(&self) {
        TIMELINES.fetch_sub(1, Ordering::Relaxed);
        let mut recording = RECORDING.write();
        if let Some(position) = recording.iter().position(|tape| tape.number == self.number) {
            recording.remove(position);
        }
        drop(recording);
        let mut queue = self.queue.lock();
        queue.users -= 1;
        if queue.users == 0 {
            *queue = Queue::default();
        }
    }

    /// The tape of the span `id` if that is in this process, or else the first, if any is recording.
    pub(super) fn nearest_to(id: u64) -> Option<Arc<Self>> {
        let recording = RECORDING.read();
        let own = recording.iter().find(|tape| u64::from(tape.number) == id >> COUNT_BITS);
        own.or(recording.first()).cloned()
    }

    pub(super) fn next_id(&self) -> u64 {
        u64::from(self.number) << COUNT_BITS
            | u64::from(self.spans.fetch_add(1, Ordering::Relaxed) % (1 << COUNT_BITS))
    }

    /// Adds an event, if it is recording.
    pub(super) fn push(&self, mut event: Event) {
        for text in event.text.iter_mut().flat_map(|text| text.iter_mut()) {
            let end = (0..=LONGEST_TEXT_BYTES).rfind(|&end| text.is_char_boundary(end));
            text.truncate(end.unwrap_or(0));
            text.shrink_to_fit();
        }
        self.extend([event]);
    }

    /// Adds events whose text is short, if it is recording.
    pub(super) fn extend(&self, events: impl IntoIterator<Item = Event>) {
        let mut queue = self.queue.lock();
        for event in events {
            let text_bytes = queue.text_bytes + event.text_bytes();
            if queue.events.len() >= MOST_EVENTS || text_bytes > MOST_TEXT_BYTES {
                queue.dropped += 1;
            } else if queue.users > 0 {
                queue.text_bytes = text_bytes;
                queue.events.push_back(event);
            }
        }
    }

    /// Counts events that were lost before they got here.
    pub(super) fn count_dropped(&self, events: u64) {
        self.queue.lock().dropped += events;
    }

    /// How many events are waiting.
    pub fn waiting(&self) -> usize {
        self.queue.lock().events.len()
    }

    /// Takes up to `most` events, and the count of those dropped since the last time.
    pub fn take(&self, most: usize) -> (Vec<Event>, u64) {
        let mut queue = self.queue.lock();
        let count = most.min(queue.events.len());
        let events: Vec<_> = queue.events.drain(..count).collect();
        queue.text_bytes -= events.iter().map(Event::text_bytes).sum::<usize>();
        (events, std::mem::take(&mut queue.dropped))
    }
}
