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
    pub event: Value,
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
        let slice = |event: &Value| Slice {
            rank: ranks[&event["pid"].as_u64()].clone(),
            track: tracks[&event["tid"].as_u64()].clone(),
            name: text(&event["name"]),
            start: nanos(&event["ts"]),
            end: nanos(&event["ts"]) + nanos(&event["dur"]),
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
            assert!(from.start < end.start, "an arrow leads back in time, from {from:?} to {end:?}");
            (from.clone(), if end.name == "arrival" { around(end) } else { end }.clone())
        };
        let arrows =
            marks.iter().chain(&slices).filter(|end| end.event["flow_in"] == true).map(arrow).collect();
        Self { slices, arrows, dropped: of("i").map(|note| note["args"]["count"].as_u64().unwrap()).sum() }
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
