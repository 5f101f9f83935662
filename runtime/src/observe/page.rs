//! A rank's events as JSON, in the Trace Event format.
//!
//! A rank is a process there, and a track is a thread. Slices of a thread must nest, and concurrent calls
//! do not, so a track has as many **rows** as it needs for its slices never to overlap.

use std::io::{self, Write};
use std::sync::Arc;

use fanfold_actors::observe::{Event, Kind, Tape, gpu, now};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::clock::Alignment;
use super::file::SEPARATOR;

/// Tids must differ between ranks, and fit 31 bits. An event that finds no row counts as dropped.
const MOST_ROWS: u32 = (1 << 31) / Tape::NUMBERS;
/// Readers round times, so slices keep this many nanoseconds from each other, and marks from their ends.
const MARGIN: u64 = 2;

/// One rank's part of the trace.
pub struct Page {
    pub tape: Arc<Tape>,
    title: String,
    layout: Mutex<Layout>,
}

#[derive(Default)]
struct Layout {
    /// The rows of each track. Those of actors are told apart by name.
    tracks: FxHashMap<(Kind, &'static str), Vec<Row>>,
    rows: u32,
    /// The present writer has been told the page's title.
    is_titled: bool,
    /// The last one that the present writer was given a mark for.
    marked: Alignment,
}

struct Row {
    tid: u32,
    free_from: u64,
    is_titled: bool,
}

/// Some events, ready to append.
pub struct Batch {
    pub json: Vec<u8>,
    pub dropped: u64,
}

impl Page {
    pub fn new(number: u32, title: String) -> Self {
        Self { tape: Tape::new(number), title, layout: Mutex::default() }
    }

    /// Has the titles said again, since a new writer may have a new file.
    pub fn retitle(&self) {
        let mut layout = self.layout.lock();
        (layout.is_titled, layout.marked) = Default::default();
        layout.tracks.values_mut().flatten().for_each(|row| row.is_titled = false);
    }

    /// Takes up to `most` events off the tape.
    pub fn take(&self, most: usize, alignment: Alignment) -> Batch {
        let (events, dropped) = self.tape.take(most);
        let mut batch = Batch { json: Vec::with_capacity(events.len() * 160), dropped };
        self.format(&mut batch, &events, alignment).expect("a `Vec` takes every write");
        batch
    }

    fn format(
        &self,
        Batch { json, dropped, .. }: &mut Batch,
        events: &[Event],
        alignment: Alignment,
    ) -> io::Result<()> {
        let (layout, pid) = (&mut *self.layout.lock(), self.tape.number());
        if !std::mem::replace(&mut layout.is_titled, true) {
            title(json, "process", (pid, 0), &self.title, pid)?;
        }
        for event in events {
            let start = alignment.apply(event.start);
            let end = alignment.apply(event.end).max(start + 2 * MARGIN);
            match layout.place(json, pid, event, (start, end))? {
                Some(tid) => slice(json, (pid, tid), event, (start, end))?,
                None => *dropped += 1,
            }
        }
        let mut note = |name: &str, key: &str, value: u64| {
            begin(json, 'i', (pid, 0), alignment.apply(now()))?;
            write!(json, r#","s":"p","name":"{name}","args":{{"{key}":{value}}}}}"#)
        };
        if *dropped > 0 {
            note("dropped events", "count", *dropped)?;
        }
        let holds = if alignment.offset == layout.marked.offset { layout.marked.error } else { 0 };
        if alignment.error > holds {
            layout.marked = alignment;
            note("clock set", "within_ns", alignment.error)?;
        }
        Ok(())
    }
}

impl Layout {
    /// The tid of the first row that is free for the event.
    fn place(
        &mut self,
        json: &mut Vec<u8>,
        pid: u32,
        event: &Event,
        (start, end): (u64, u64),
    ) -> io::Result<Option<u32>> {
        let actor = if event.kind == Kind::Actor { event.name } else { "" };
        let rows = self.tracks.entry((event.kind, actor)).or_default();
        let index = rows.iter().position(|row| row.free_from <= start).unwrap_or(rows.len());
        if index == rows.len() && self.rows + 1 < MOST_ROWS {
            self.rows += 1;
            rows.push(Row { tid: pid * MOST_ROWS + self.rows, free_from: 0, is_titled: false });
        }
        let Some(row) = rows.get_mut(index) else { return Ok(None) };
        row.free_from = end + MARGIN;
        if !std::mem::replace(&mut row.is_titled, true) {
            let (order, track) = match event.kind {
                Kind::Call => (0, "calls".into()),
                Kind::Stage => (1, "stages".into()),
                Kind::Actor => (2, format!("{actor} actor")),
                Kind::Gpu { device, stream } => (3, format!("GPU {device}, stream {stream}")),
            };
            let track = if index == 0 { track } else { format!("{track} ({})", index + 1) };
            title(json, "thread", (pid, row.tid), &track, order * MOST_ROWS + row.tid % MOST_ROWS)?;
        }
        Ok(Some(row.tid))
    }
}

fn title(json: &mut Vec<u8>, sort: &str, (pid, tid): (u32, u32), name: &str, order: u32) -> io::Result<()> {
    let name = serde_json::Value::from(name);
    let start = format!(r#"{SEPARATOR}{{"ph":"M","pid":{pid},"tid":{tid},"name":"{sort}"#);
    write!(json, r#"{start}_name","args":{{"name":{name}}}}}"#)?;
    write!(json, r#"{start}_sort_index","args":{{"sort_index":{order}}}}}"#)
}

/// Adds `,"key":value`. This is several times as fast as `write!`.
fn field(json: &mut Vec<u8>, key: &str, value: impl serde::Serialize) -> io::Result<()> {
    for part in [",\"", key, "\":"] {
        json.extend_from_slice(part.as_bytes());
    }
    Ok(serde_json::to_writer(json, &value)?)
}

fn micros(json: &mut Vec<u8>, key: &str, nanos: u64) -> io::Result<()> {
    field(json, key, nanos / 1000)?;
    let digit = |unit: u64| b'0' + (nanos / unit % 10) as u8;
    json.write_all(&[b'.', digit(100), digit(10), digit(1)])
}

fn begin(json: &mut Vec<u8>, phase: char, (pid, tid): (u32, u32), time: u64) -> io::Result<()> {
    for part in [SEPARATOR.as_bytes(), b"{\"ph\":\"", &[phase as u8, b'"']] {
        json.extend_from_slice(part);
    }
    field(json, "pid", pid)?;
    field(json, "tid", tid)?;
    micros(json, "ts", time)
}

fn slice(json: &mut Vec<u8>, row: (u32, u32), event: &Event, (start, end): (u64, u64)) -> io::Result<()> {
    let &Event { kind, name, id, cause, is_cause, awaits_cause, peer, lane, bytes, ref text, .. } = event;
    let is_gpu = matches!(kind, Kind::Gpu { .. });
    begin(json, 'X', row, start)?;
    micros(json, "dur", end - start)?;
    field(json, "name", name)?;
    if is_gpu && cause != 0 {
        arrow(json, cause, "flow_in")?;
    } else if is_cause || matches!(kind, Kind::Call | Kind::Actor) && gpu::is_recording() {
        arrow(json, id, "flow_out")?;
    }
    json.extend_from_slice(br#","args":{"#);
    let first_comma = json.len();
    if kind != Kind::Stage {
        field(json, "bytes", bytes)?;
    }
    peer.map_or(Ok(()), |peer| field(json, "peer", peer))?;
    // Readers would round a number of 64 bits.
    lane.map_or(Ok(()), |lane| field(json, "lane", lane.to_string()))?;
    for (key, text) in ["detail", "error"].into_iter().zip(text.as_deref().into_iter().flatten()) {
        if !text.is_empty() {
            field(json, key, text)?;
        }
    }
    if let Some(comma) = json.get_mut(first_comma) {
        *comma = b' ';
    }
    json.extend_from_slice(b"}}");
    // Perfetto points an arrow from the slice that began first, and a receive may begin before its send. So
    // the arrow leads to a mark inside the slice.
    if cause != 0 && !is_gpu {
        begin(json, 'X', row, if awaits_cause { end - MARGIN } else { start + MARGIN })?;
        json.extend_from_slice(br#","dur":0.001,"name":"arrival""#);
        arrow(json, cause, "flow_in")?;
        json.push(b'}');
    }
    Ok(())
}

/// Makes the slice one `end` of the arrows from the span `id`.
fn arrow(json: &mut Vec<u8>, id: u64, end: &str) -> io::Result<()> {
    write!(json, r#","bind_id":"{id:#x}""#)?;
    field(json, end, true)
}
