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
        let mut slices: Vec<_> = of("X").map(slice).collect();
        slices.sort_by_key(|slice| slice.start);
        let mut ends = HashMap::new();
        for slice in &slices {
            assert!(
                ends.insert(slice.event["tid"].as_u64(), slice.end) < Some(slice.start),
                "{slice:?} overlaps"
            );
        }

        let around = |event: &Value| {
            let is_around = |slice: &&Slice| (slice.start..slice.end).contains(&nanos(&event["ts"]));
            slices.iter().filter(|slice| slice.event["tid"] == event["tid"]).find(is_around).unwrap().clone()
        };
        let starts: HashMap<_, _> = of("s").map(|start| (start["id"].as_u64(), start)).collect();
        let mut arrows: Vec<_> =
            of("f").filter_map(|end| Some((around(starts.get(&end["id"].as_u64())?), around(end)))).collect();
        for to in slices.iter().filter(|slice| slice.event["flow_in"] == true) {
            let is_from = |from: &&Slice| {
                from.event["flow_out"] == true && from.event["bind_id"] == to.event["bind_id"]
            };
            arrows.push((slices.iter().find(is_from).unwrap().clone(), to.clone()));
        }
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
