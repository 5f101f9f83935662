//! Copies a rank's output, whole lines at a time, with the rank in front of each.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};

/// A longer line is broken, which bounds memory. This is room for a large JSON record.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// One lock for both streams, since they are often one pipe or terminal.
static WRITING: Mutex<()> = Mutex::new(());

/// Copies on a thread of its own, so that a slow reader holds up the rank and not the supervisor.
///
/// If `sink` is a pipe that closes, so does `source`: the rank then meets the broken pipe just as it
/// would without a launcher.
pub fn start(
    prefix: String,
    source: impl Read + Send + 'static,
    sink: impl AsFd,
) -> io::Result<JoinHandle<io::Result<()>>> {
    let sink = File::from(sink.as_fd().try_clone_to_owned()?);
    thread::Builder::new().spawn(move || match copy(&prefix, BufReader::new(source), sink) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    })
}

fn copy(prefix: &str, mut source: BufReader<impl Read>, mut sink: File) -> io::Result<()> {
    let mut lines = Vec::new();
    while !source.fill_buf()?.is_empty() {
        lines.extend(prefix.as_bytes());
        source.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut lines)?;
        if !lines.ends_with(b"\n") {
            lines.push(b'\n');
            // A line of exactly the limit must not be followed by an empty one.
            if source.fill_buf()?.starts_with(b"\n") {
                source.consume(1);
            }
        }
        // Lines that have already arrived share one write.
        if !source.buffer().contains(&b'\n') || lines.len() as u64 >= MAX_LINE_BYTES {
            let _turn = WRITING.lock();
            sink.write_all(&lines)?;
            lines.clear();
        }
    }
    Ok(())
}
