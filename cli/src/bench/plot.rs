//! Latency and bandwidth against size, as a picture.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

const SIZE_IN_PIXELS: (u32, u32) = (1100, 440);
const INK: RGBColor = RGBColor(31, 94, 168);
const GRID: RGBColor = RGBColor(224, 224, 224);
/// More labels than this run into each other.
const MOST_SIZE_LABELS: usize = 6;

/// Writes an SVG file of `(bytes, seconds)` figures.
pub fn draw(path: &Path, title: &str, figures: &[(usize, f64)]) -> Result<()> {
    let mut figures = figures.to_vec();
    figures.sort_by_key(|&(bytes, _)| bytes);
    let curve = |height: fn(f64, f64) -> f64| -> Vec<_> {
        figures.iter().map(|&(bytes, seconds)| (bytes as f64, height(bytes as f64, seconds))).collect()
    };
    let (latency, bandwidth) =
        (curve(|_, seconds| seconds * 1e6), curve(|bytes, seconds| bytes / seconds / 1e9));

    // SVG would show the wide gaps between its parts as single spaces.
    let title = &title.replace("  ", ", ");
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, SIZE_IN_PIXELS).into_drawing_area();
        page.fill(&WHITE)?;
        let halves = page.margin(10, 0, 0, 0).titled(title, ("sans-serif", 20))?.split_evenly((1, 2));
        let Range { start, end } = span(latency.iter().map(|point| point.1.log10()));
        let decades = (start.floor() as i32..=end.floor() as i32 + 1).map(|power| 10f64.powi(power));
        let decades: Vec<_> = decades.collect();
        let axis = (decades[0]..decades[decades.len() - 1]).log_scale().with_key_points(decades);
        panel(&halves[0], "time (µs)", axis, &latency)?;
        let highest = span(bandwidth.iter().map(|point| point.1)).end;
        panel(&halves[1], "size over time (GB/s)", 0.0..highest * 1.1, &bandwidth)?;
        page.present()?;
    }
    std::fs::write(path, svg).with_context(|| format!("could not write {}", path.display()))
}

fn panel<Y>(area: &DrawingArea<SVGBackend, Shift>, name: &str, axis: Y, points: &[(f64, f64)]) -> Result<()>
where
    Y: AsRangedCoord<Value = f64>,
    Y::CoordDescType: ValueFormatter<f64>,
{
    let Range { start, end } = span(points.iter().map(|point| point.0.log2()));
    let powers = start.floor() as i32..end.ceil() as i32 + 1;
    let stride = powers.len().div_ceil(MOST_SIZE_LABELS);
    let sizes = (f64::from(powers.start) - 0.5).exp2()..(f64::from(powers.end) - 0.5).exp2();
    let labelled = powers.rev().step_by(stride).map(|power| f64::from(power).exp2()).collect();
    let mut chart = ChartBuilder::on(area)
        .margin(18)
        .margin_right(30)
        .x_label_area_size(44)
        .y_label_area_size(72)
        .build_cartesian_2d(sizes.log_scale().with_key_points(labelled), axis)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .label_style(("sans-serif", 15))
        .x_desc("size")
        .x_label_formatter(&|&bytes| size_label(bytes))
        .y_desc(name)
        .y_labels(8)
        .y_label_formatter(&|&height| (height as f32).to_string())
        .draw()?;
    chart.draw_series(LineSeries::new(points.iter().copied(), INK.filled().stroke_width(2)).point_size(3))?;
    Ok(())
}

fn span(values: impl Iterator<Item = f64>) -> Range<f64> {
    let hull = |a: Range<f64>, b: Range<f64>| a.start.min(b.start)..a.end.max(b.end);
    values.map(|value| value..value).reduce(hull).unwrap_or(0.0..1.0)
}

/// `bytes` is a power of two.
fn size_label(bytes: f64) -> String {
    indicatif::BinaryBytes(bytes as u64).to_string().replace(".00", "")
}
