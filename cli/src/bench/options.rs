//! What `fanfold bench` is asked to time.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use fanfold::DataType;

use super::operation::Operation;

/// 8 B, then 16 B to 64 MiB in steps of four.
fn default_sizes() -> Vec<usize> {
    [8].into_iter().chain((2..=13).map(|power| 4usize.pow(power))).collect()
}

#[derive(Args)]
pub struct Options {
    /// The call to time
    #[arg(value_name = "OP", ignore_case = true)]
    pub operation: Operation,

    /// Sizes such as 4194304, 4M or 4MiB; every unit is a power of 1024 [default: 8 to 64M]
    #[arg(value_name = "BYTES", value_parser = parse_size, allow_negative_numbers = true)]
    sizes: Vec<usize>,

    /// The number of ranks [default: the launcher's, or else 2]
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::parse_ranks, allow_negative_numbers = true)]
    pub ranks: Option<usize>,

    /// The only transport to allow [default: the best for each pair of ranks]
    #[arg(long, ignore_case = true)]
    pub transport: Option<Transport>,

    /// Where the data lies
    #[arg(long, ignore_case = true, default_value = "slice")]
    pub memory: Memory,

    /// The element type
    #[arg(long, ignore_case = true, default_value = "f32", value_parser = dtype_parser())]
    pub dtype: DataType,

    /// Time `.wait()` in place of `.await`
    #[arg(long)]
    pub wait: bool,

    /// Print only rows of OP,RANKS,BYTES,MEDIAN_MICROSECONDS
    #[arg(long)]
    pub csv: bool,

    /// Also draw latency and bandwidth against size
    #[arg(long, value_name = "FILE.svg", value_parser = parse_plot)]
    pub plot: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Transport {
    Shm,
    Tcp,
    Rdma,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Memory {
    /// A Vec
    Slice,
    /// A HostBuffer
    Host,
    /// A DeviceBuffer; without a launcher, the ranks are threads of one process
    Device,
}

/// A choice as it is typed.
pub fn name_of(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

impl Options {
    /// The sizes to time, each a whole number of elements.
    pub fn sizes(&self) -> Result<Vec<usize>> {
        let has_sizes = self.operation != Operation::Barrier && self.sizes.iter().all(|&bytes| bytes > 0);
        ensure!(self.plot.is_none() || has_sizes, "a plot is drawn against size, so it needs sizes above 0");
        if self.operation == Operation::Barrier {
            ensure!(self.sizes.iter().all(|&bytes| bytes == 0), "a barrier carries no data: give no size");
            return Ok(vec![0]);
        }
        let (dtype, size) = (self.dtype, self.dtype.size());
        for bytes in &self.sizes {
            ensure!(
                bytes % size == 0,
                "{bytes} bytes is not a whole number of {dtype}: give a multiple of {size}"
            );
        }
        Ok(if self.sizes.is_empty() { default_sizes() } else { self.sizes.clone() })
    }
}

fn dtype_parser() -> impl TypedValueParser<Value = DataType> {
    PossibleValuesParser::new(DataType::ALL.iter().map(|dtype| dtype.name())).try_map(|name| {
        DataType::ALL
            .iter()
            .copied()
            .find(|dtype| dtype.name().eq_ignore_ascii_case(&name))
            .ok_or("no such type")
    })
}

/// Catches a slip before the timing, and keeps a picture from replacing some other kind of file.
fn parse_plot(text: &str) -> Result<PathBuf, String> {
    let path = Path::new(text);
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
        return Err("give a name that ends in .svg".into());
    }
    match path.parent().filter(|folder| !folder.as_os_str().is_empty() && !folder.is_dir()) {
        Some(folder) => Err(format!("there is no folder {}", folder.display())),
        None => Ok(path.into()),
    }
}

/// MB means MiB, as in nccl-tests: nobody wants a million bytes from a benchmark of buffers.
fn parse_size(text: &str) -> Result<usize, &'static str> {
    const MALFORMED: &str = "give a whole number of bytes, or of K, M or G, such as 4194304, 4M or 4MiB";
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim_start() {
        _ if digits.is_empty() => return Err(MALFORMED),
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        _ => return Err(MALFORMED),
    };
    let bytes = digits.parse().ok().and_then(|number: usize| number.checked_mul(1 << shift));
    bytes.ok_or("that is more than any memory holds")
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["4194304", "4194304B", "4M", "4m", "4MiB", "4mb", "4Mi", " 4 MB\r", "4096k", "04M"] {
            assert_eq!(parse_size(text), Ok(4 << 20), "{text:?}");
        }
        assert_eq!((parse_size("0"), parse_size("5G")), (Ok(0), Ok(5 << 30)));
    }

    #[test]
    fn other_sizes_are_refused() {
        for text in ["", "M", "-4", "1.5M", "4,096", "4e6", "0x10", "4MM", "4 4", "4Mbit", "４"] {
            assert!(parse_size(text).unwrap_err().contains("such as"), "{text:?}");
        }
        for text in ["18446744073709551616", "17179869184G"] {
            assert!(parse_size(text).unwrap_err().contains("more than"), "{text:?}");
        }
    }
}
