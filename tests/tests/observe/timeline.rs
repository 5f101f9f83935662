//! Reads a trace, and checks what every trace must hold to.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Slice {
    pub rank: String,
    pub track: String,
    pub name: String,
    pub start: u64,
    pub end: u64,
    /// By how much its rank says that these may be wrong.
    pub clock_error: u64,
    pub event: Value,
}

impl Slice {
    /// Whether it began before `time` on the clock of `other`, as far as the two clocks can tell.
    pub fn began_before(&self, time: u64, other: &Self) -> bool {
        self.start < time + self.clock_error + other.clock_error
    }
}

pub struct Timeline {
    pub slices: Vec<Slice>,
    /// From one slice to another.
    pub arrows: Vec<(Slice, Slice)>,
    pub dropped: u64,
}

fn nanos(micros: &Value) -> u64 {
    (micros.as_f64().unwrap() * 1e3).round() as u64
}

impl Timeline {
    pub fn read(path: &Path) -> Self {
        let trace: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let events = trace["traceEvents"].as_array().unwrap();
        let of = |phase: &'static str| events.iter().filter(move |event| event["ph"] == phase);
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let titles = |name: &str, key: &str| -> HashMap<_, _> {
            let named = of("M").filter(|event| event["name"] == name);
            named.map(|event| (event[key].as_u64(), text(&event["args"]["name"]))).collect()
        };
        let (ranks, tracks) = (titles("process_name", "pid"), titles("thread_name", "tid"));
        let notes = |name: &'static str, key: &'static str| {
            let named = of("i").filter(move |note| note["name"] == name);
            named.map(move |note| (&note["pid"], note["args"][key].as_u64().unwrap()))
        };
        let clock_errors: Vec<_> = notes("clock set", "within_ns").collect();
        let clock_error = |pid| clock_errors.iter().filter(|note| *note.0 == pid).map(|note| note.1).max();
        let slice = |event: &Value| Slice {
            rank: ranks[&event["pid"].as_u64()].clone(),
            track: tracks[&event["tid"].as_u64()].clone(),
            name: text(&event["name"]),
            start: nanos(&event["ts"]),
            end: nanos(&event["ts"]) + nanos(&event["dur"]),
            clock_error: clock_error(event["pid"].clone()).unwrap_or(0),
            event: event.clone(),
        };
        let (marks, mut slices): (Vec<_>, Vec<_>) =
            of("X").map(slice).partition(|slice| slice.name == "arrival");
        slices.sort_by_key(|slice| slice.start);
        let mut ends = HashMap::new();
        for slice in &slices {
            assert!(
                ends.insert(slice.event["tid"].as_u64(), slice.end) < Some(slice.start),
                "{slice:?} overlaps"
            );
        }

        let around = |mark: &Slice| {
            let is_around = |slice: &&Slice| slice.start < mark.start && mark.end < slice.end;
            slices.iter().filter(|slice| slice.event["tid"] == mark.event["tid"]).find(is_around).unwrap()
        };
        let sources = slices.iter().filter(|slice| slice.event["flow_out"] == true);
        let sources: HashMap<_, _> = sources.map(|slice| (slice.event["bind_id"].as_str(), slice)).collect();
        let arrow = |end: &Slice| {
            let from = sources[&end.event["bind_id"].as_str()];
            assert!(
                from.began_before(end.start, end),
                "an arrow leads back in time, from {from:?} to {end:?}"
            );
            (from.clone(), if end.name == "arrival" { around(end) } else { end }.clone())
        };
        let arrows =
            marks.iter().chain(&slices).filter(|end| end.event["flow_in"] == true).map(arrow).collect();
        Self { slices, arrows, dropped: notes("dropped events", "count").map(|note| note.1).sum() }
    }

    /// The slices of a rank of the first world that have this name, in order.
    pub fn of(&self, rank: usize, name: &str) -> Vec<&Slice> {
        self.slices
            .iter()
            .filter(|slice| slice.rank == format!("rank {rank}") && slice.name == name)
            .collect()
    }

    /// How many of those each rank has.
    pub fn counts<const WORLD: usize>(&self, name: &str) -> [usize; WORLD] {
        std::array::from_fn(|rank| self.of(rank, name).len())
    }
}
