//! Rank 0's output: rows on standard output, and progress on standard error if that is a terminal.

use std::io::{self, Write};

use anyhow::{Context, Result};
use indicatif::{BinaryBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::buffers::Allocator;
use super::options::{Options, name_of};
use super::plot;

pub struct Report<'a> {
    options: &'a Options,
    world: usize,
    /// What is still to be printed before the first row.
    heading: String,
    title: String,
    /// The bytes and seconds of each row so far.
    figures: Vec<(usize, f64)>,
    /// Drawn only between sizes: a ticking thread would take time from a pinned rank.
    progress: ProgressBar,
}

impl<'a> Report<'a> {
    pub fn new(options: &'a Options, world: usize, allocator: &Allocator, sizes: usize) -> Self {
        let style =
            ProgressStyle::with_template("{bar:24} {pos}/{len}  timing {msg}").expect("a valid template");
        let progress = ProgressBar::new(sizes as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        let title = title(options, world, allocator);
        Self { options, world, heading: heading(&title), title, figures: Vec::new(), progress }
    }

    pub fn begin(&self, bytes: usize) {
        self.progress.set_message(BinaryBytes(bytes as u64).to_string());
    }

    /// Prints one size's figures, and returns whether anybody still reads them.
    pub fn row(&mut self, bytes: usize, seconds: f64) -> Result<bool> {
        let Options { operation, dtype, csv, .. } = *self.options;
        let micros = seconds * 1e6;
        let text = if csv {
            format!("{},{},{bytes},{micros:.3}\n", name_of(operation), self.world)
        } else {
            let count = bytes / dtype.size();
            let algorithm = bytes as f64 / seconds / 1e9;
            let bus = algorithm * operation.bus_factor(self.world);
            let heading = std::mem::take(&mut self.heading);
            format!("{heading}{bytes:>13} {count:>13} {micros:>13.3} {algorithm:>13.3} {bus:>13.3}\n")
        };
        self.progress.inc(1);
        let has_reader = match self.progress.suspend(|| io::stdout().write_all(text.as_bytes())) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => false,
            written => written.map(|()| true).context("could not write the results")?,
        };
        self.figures.push((bytes, seconds));
        let is_last = !has_reader || self.progress.length() == Some(self.progress.position());
        if let Some(path) = self.options.plot.as_ref().filter(|_| is_last) {
            plot::draw(path, &self.title, &self.figures)?;
        }
        Ok(has_reader)
    }
}

fn title(options: &Options, world: usize, allocator: &Allocator) -> String {
    let (operation, dtype) = (name_of(options.operation), options.dtype);
    let memory = match allocator {
        Allocator::Device(gpu) => format!("device ({})", gpu.name()),
        _ => name_of(options.memory),
    };
    let transport = options.transport.map_or("automatic".into(), name_of);
    let ending = if options.wait { ".wait()" } else { ".await" };
    format!("{operation}{ending}  ranks: {world}  dtype: {dtype}  memory: {memory}  transport: {transport}")
}

fn heading(title: &str) -> String {
    let warning = if cfg!(debug_assertions) {
        "# This is a debug build: build with --release for real times.\n"
    } else {
        ""
    };
    format!(
        "# {title}\n\
         # Each result is checked. Times are the slowest rank's, in the median batch.\n\
         {warning}#{:>12} {:>13} {:>13} {:>13} {:>13}\n",
        "size (B)", "count", "time (us)", "algbw (GB/s)", "busbw (GB/s)"
    )
}
