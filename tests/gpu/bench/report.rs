//! The rows that measurements print, and the figures that come of them.

use std::collections::BTreeMap;

use fanfold::DataType;

use crate::{RANKS, SMALL_BYTES};

/// Stands in a row for a time that says nothing about a GPU.
const UNREAL: &str = "untimed";

/// A size and a type.
type Point = (usize, String);
/// The verdict, and the reason why there is no figure.
type Unusable = (&'static str, String);
/// Whether a target is met, and the figure.
type Figure = Result<(bool, String), Unusable>;

pub struct Rows<'a> {
    /// The microseconds of each series and number of ranks.
    times: BTreeMap<(&'a str, usize), BTreeMap<Point, Option<f64>>>,
    /// Why a series ended early.
    problems: BTreeMap<(&'a str, usize), &'a str>,
}

/// A time is printed only if it is real, so no other can reach a table.
pub fn print_time(series: &str, ranks: usize, dtype: DataType, bytes: usize, seconds: Option<f64>) {
    let micros = seconds.map_or(UNREAL.into(), |seconds| format!("{:.3}", seconds * 1e6));
    println!("{series},{ranks},{dtype},{bytes},{micros}");
}

pub fn print_problem(series: &str, ranks: usize, problem: &str) {
    println!("{series},{ranks},problem,0,{}", problem.replace(['\n', '\t'], " "));
}

impl<'a> Rows<'a> {
    /// Skips the lines that a driver or NCCL has printed.
    pub fn parse(text: &'a str) -> Self {
        let mut rows = Self { times: BTreeMap::new(), problems: BTreeMap::new() };
        for line in text.lines() {
            let [series, ranks, dtype, bytes, rest] = line.splitn(5, ',').collect::<Vec<_>>()[..] else {
                continue;
            };
            let (Ok(ranks), Ok(bytes)) = (ranks.parse(), bytes.parse()) else { continue };
            match dtype {
                "problem" => drop(rows.problems.entry((series, ranks)).or_insert(rest)),
                _ => drop(
                    rows.times
                        .entry((series, ranks))
                        .or_default()
                        .insert((bytes, dtype.into()), rest.parse().ok()),
                ),
            }
        }
        rows
    }

    /// All the times of a series.
    fn series(&self, name: &'a str, ranks: usize) -> Result<BTreeMap<&Point, f64>, Unusable> {
        if let Some(problem) = self.problems.get(&(name, ranks)) {
            let is_absent = problem.contains("NCCL does not load") || problem.contains("older than 2.30");
            return Err((if is_absent { "not run" } else { "FAILED" }, format!("{name}: {problem}")));
        }
        let times = self.times.get(&(name, ranks)).ok_or(("FAILED", format!("{name}: no times")))?;
        let real = times.iter().map(|(point, micros)| Some((point, (*micros)?))).collect::<Option<_>>();
        real.ok_or(("untimed", "results are right; a stand-in driver or a debug build gives no times".into()))
    }

    /// The geometric mean of the peer's times over ours, and the least of those ratios with its place.
    fn speedup(&self, [ours, peers]: [&'a str; 2], ranks: usize, target: f64, least: f64) -> Figure {
        let (ours, peers) = worst_of(self.series(ours, ranks), self.series(peers, ranks))?;
        let ratio = |(point, own): (&&Point, &f64)| Some((peers.get(point)? / own, (*point).clone()));
        let ratios: Vec<_> = ours
            .iter()
            .map(ratio)
            .collect::<Option<_>>()
            .filter(|_| ours.len() == peers.len())
            .ok_or(("FAILED", "the two libraries were not timed at the same sizes".into()))?;
        let mean = (ratios.iter().map(|(ratio, _)| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let (worst, (bytes, dtype)) =
            ratios.iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("a series has a time");
        Ok((
            mean >= target && *worst >= least,
            format!("{mean:.2}x; least {worst:.2}x, at {bytes} bytes of {dtype}"),
        ))
    }

    /// Each input read once and each output written once at the largest size, against a plain copy.
    fn bandwidth(&self, series: &'a str, ranks: usize) -> Figure {
        let (ours, copy) = worst_of(self.series(series, ranks), self.series("copy", 1))?;
        let rate = |times: &BTreeMap<&Point, f64>, buffers: usize| {
            let largest = times.keys().map(|point| point.0).max().unwrap_or(0);
            let slowest = times
                .iter()
                .filter(|(point, _)| point.0 == largest)
                .map(|(_, &micros)| micros)
                .fold(0.0, f64::max);
            (buffers * largest) as f64 / slowest / 1e3
        };
        let (ours, copy) = (rate(&ours, 2 * ranks), rate(&copy, 2));
        Ok((ours >= 0.8 * copy, format!("{:.0}%: {ours:.0} of {copy:.0} GB/s", 100.0 * ours / copy)))
    }

    fn latency(&self, series: &'a str, target: f64) -> Figure {
        let times = self.series(series, 2)?;
        let micros =
            times.get(&(SMALL_BYTES, "f32".into())).ok_or(("FAILED", format!("{series}: no time")))?;
        Ok((*micros <= target, format!("{micros:.2} us")))
    }

    /// Prints what was measured, its target, the verdict and the figure, with tabs between them.
    pub fn print_figures(&self) {
        let print = |what: &str, target: &str, figure: Figure| {
            let (verdict, text) = figure.map_or_else(
                |unusable| unusable,
                |(is_met, text)| (if is_met { "met" } else { "missed" }, text),
            );
            println!("{what}\t{target}\t{verdict}\t{text}");
        };
        for ranks in RANKS {
            let figure = self.speedup(["stream", "nccl"], ranks, 2.0, 1.0);
            print(&format!("{ranks} streams against NCCL"), "2x, none below 1x", figure);
        }
        for (series, how) in [("stream", "on streams"), ("await", "awaited")] {
            for ranks in RANKS {
                print(
                    &format!("256 MiB, {ranks} ranks {how}"),
                    "80% of a copy",
                    self.bandwidth(series, ranks),
                );
            }
        }
        print("16 KiB, 2 ranks in a graph", "4 us", self.latency("graph", 4.0));
        print("16 KiB, 2 ranks awaited", "15 us", self.latency("await", 15.0));
        print("2 processes on TCP against NCCL", "1.5x", self.speedup(["tcp", "nccl-tcp"], 2, 1.5, 0.0));
    }
}

/// Both series, or a failure of either before any other reason.
fn worst_of<T>(first: Result<T, Unusable>, second: Result<T, Unusable>) -> Result<(T, T), Unusable> {
    match (first, second) {
        (Err(first), Err(second)) if first.0 == "untimed" || second.0 == "FAILED" => Err(second),
        (first, second) => Ok((first?, second?)),
    }
}
