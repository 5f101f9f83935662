//! The paths and figures of the pairs, for people: matrices in a small world, and the extremes in a large one.

use std::collections::{HashMap, HashSet};

use super::Findings;
use super::page::{MOST_LISTED, Page, count, list};
use super::pairs::{BULK_BYTES, MOST_RANKS_IN_FULL, Pair, Spread, by_path};

const SLOWEST_LISTED: usize = 5;

pub fn show(page: &mut Page, Findings { pairs, ranks, error, .. }: &Findings) {
    if pairs.is_empty() {
        return;
    }
    let (world, paths) = (ranks.len(), by_path(pairs));
    page.heading(match world * (world - 1) {
        all if all > pairs.len() => format!("Paths of {} of the {} pairs", pairs.len() / 2, all / 2),
        _ => "Paths".into(),
    });
    let named: Vec<_> = paths.iter().zip(('A'..='Z').chain(std::iter::repeat('?'))).collect();
    page.some(&named, "path", |page, (alike, letter)| show_path(page, *letter, alike));
    let failed: Vec<_> = pairs.iter().filter_map(|pair| Some((pair, pair.error.as_ref()?))).collect();
    page.some(&failed, "failure", |page, (pair, why)| page.line(format!("  {} failed: {why}", name(pair))));

    if world <= MOST_RANKS_IN_FULL && error.is_none() {
        if (2..=MOST_LISTED).contains(&paths.len()) {
            let letters =
                named.iter().flat_map(|(alike, letter)| alike.iter().map(|&pair| (pair, letter.to_string())));
            matrix(page, "Path, from the row's rank to the column's", world, letters);
        }
        let cells = |of: fn(&Pair) -> Option<f64>| {
            pairs.iter().filter_map(move |pair| Some((pair, figure(of(pair)?))))
        };
        matrix(page, "Latency in µs: half a round trip of 8 bytes", world, cells(|pair| pair.latency_us));
        let title =
            format!("Bandwidth in GB/s: {} MiB from the row's rank to the column's", BULK_BYTES >> 20);
        matrix(page, &title, world, cells(|pair| pair.gigabytes_per_second));
    } else {
        page.heading("The slowest pairs");
        slowest(page, pairs, "µs", |pair| pair.latency_us, 1.0);
        slowest(page, pairs, "GB/s", |pair| pair.gigabytes_per_second, -1.0);
    }
}

fn name(pair: &Pair) -> String {
    format!("{} to {}", pair.from, pair.to)
}

fn show_path(page: &mut Page, letter: char, alike: &[&Pair]) {
    let first = alike[0];
    let (transport, secrecy) =
        (first.transport.as_deref().unwrap_or(""), if first.is_encrypted { ", encrypted" } else { "" });
    let ends: HashSet<_> =
        alike.iter().map(|pair| (pair.from.min(pair.to), pair.from.max(pair.to))).collect();
    let pairs = count(ends.len(), "pair");
    page.line(format!(
        "  {letter}  {transport}{secrecy}: {pairs}, such as ranks {} and {}",
        first.from, first.to
    ));
    if !first.rails.is_empty() {
        page.line(format!(
            "     rails: {}",
            list(first.rails.iter().map(|rail| format!("{} to {}", rail.local, rail.remote)))
        ));
    }
    for (faster, why) in first.passed_over.iter().rev() {
        page.line(format!("     not {faster}: {why}"));
    }
    let spread = |of: fn(&Pair) -> Option<f64>, unit| {
        let Spread { least, median, most } = Spread::of(alike.iter().filter_map(|pair| of(pair)))?;
        Some(format!("{} {unit} ({} to {})", figure(median), figure(least), figure(most)))
    };
    if let Some((latency, speed)) =
        spread(|pair| pair.latency_us, "µs").zip(spread(|pair| pair.gigabytes_per_second, "GB/s"))
    {
        page.line(format!("     median {latency}, {speed}"));
    }
}

fn matrix<'a>(page: &mut Page, title: &str, world: usize, cells: impl Iterator<Item = (&'a Pair, String)>) {
    let cells: HashMap<_, _> = cells.map(|(pair, cell)| ((pair.from, pair.to), cell)).collect();
    let width = 1 + cells.values().map(String::len).max().unwrap_or(0).max(2);
    let row = |cell: &dyn Fn(usize) -> String| {
        String::from_iter((0..world).map(|to| format!("{:>width$}", cell(to))))
    };
    page.heading(title);
    page.line(format!("    {}", row(&|to| to.to_string())));
    for from in 0..world {
        let cell =
            |to| cells.get(&(from, to)).map_or(if from == to { "." } else { "!" }, String::as_str).into();
        page.line(format!("{from:>4}{}", row(&cell)));
    }
}

/// `sign` is 1 if more is slower, and -1 if less is.
fn slowest(page: &mut Page, pairs: &[Pair], unit: &str, of: fn(&Pair) -> Option<f64>, sign: f64) {
    let mut values: Vec<_> = pairs.iter().filter_map(|pair| Some((of(pair)?, pair))).collect();
    values.sort_by(|(one, _), (other, _)| (sign * other).total_cmp(&(sign * one)));
    let worst = values
        .iter()
        .take(SLOWEST_LISTED)
        .map(|&(value, pair)| format!("{} ({})", figure(value), name(pair)));
    page.line(format!("  {unit:5}{}", list(worst)));
}

/// Three digits, or more before the point.
fn figure(value: f64) -> String {
    let decimals = [99.95, 9.995].into_iter().filter(|&bound| value < bound).count();
    format!("{value:.decimals$}")
}
