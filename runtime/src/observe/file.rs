//! The trace's file. It is whole JSON after every append, so it can be opened at any time.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Every event begins with this, which JSON text cannot contain.
pub const SEPARATOR: &str = ",\n";
const TRAILER: &str = "\n]}\n";

/// Perfetto loads about this much into a browser's tab.
const MOST_BYTES: u64 = 1 << 30;
const FULL: &str =
    r#"{"ph":"i","s":"g","pid":1,"ts":0,"name":"the file is full: later events were dropped"}"#;
/// The last event is looked for in pieces of this size.
const SCAN_BYTES: u64 = 64 << 10;

fn header(id: u64) -> String {
    let first = r#"{"ph":"M","pid":1,"name":"process_sort_index","args":{"sort_index":1}}"#;
    format!(r#"{{"displayTimeUnit":"ns","otherData":{{"fanfold":"{id:016x}"}},"traceEvents":[{first}"#)
}

fn begins_trace(file: &File, id: u64) -> bool {
    let mut start = vec![0; header(id).len()];
    file.read_exact_at(&mut start, 0).is_ok() && start == header(id).as_bytes()
}

/// Whether this host sees the trace `id` at `path`.
pub fn is_here(path: &Path, id: u64) -> bool {
    path.is_file() && File::open(path).is_ok_and(|file| begins_trace(&file, id))
}

pub fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

/// Opens the trace `id`, in place of whatever else is at `path`.
pub fn adopt(path: &Path, id: u64) -> io::Result<File> {
    let file = open(path)?;
    if !begins_trace(&file, id) {
        file.set_len(0)?;
        file.write_all_at((header(id) + TRAILER).as_bytes(), 0)?;
    }
    Ok(file)
}

/// Adds `events`, or fails and leaves the file whole.
pub fn append(file: &File, events: &[u8]) -> io::Result<()> {
    // A job that has grown has two writers for a while. Where there are no locks, that is the only risk.
    let _ = file.lock();
    let outcome = end_of_events(file).and_then(|end| {
        // In one piece, so that a kill seldom comes between the events and the trailer.
        let write = |bytes: &[u8]| file.write_all_at(&[bytes, TRAILER.as_bytes()].concat(), end);
        if end < MOST_BYTES {
            let undo = |_: &_| drop(file.set_len(end).and_then(|()| write(&[])));
            let is_last = end + events.len() as u64 >= MOST_BYTES;
            match is_last {
                true => write(&[events, SEPARATOR.as_bytes(), FULL.as_bytes()].concat()).inspect_err(undo),
                false => write(events).inspect_err(undo),
            }
        } else {
            Err(io::Error::other(format!("it has reached {MOST_BYTES} bytes")))
        }
    });
    let _ = file.unlock();
    outcome
}

/// Where the trailer is. If a writer died before it had put that back, its last event is cut off.
fn end_of_events(file: &File) -> io::Result<u64> {
    let tail = |end: u64, bytes: u64| {
        let mut tail = vec![0; bytes.min(end) as usize];
        file.read_exact_at(&mut tail, end.saturating_sub(bytes)).map(|()| tail)
    };
    let mut end = file.metadata()?.len();
    if tail(end, TRAILER.len() as u64)? == TRAILER.as_bytes() {
        return Ok(end - TRAILER.len() as u64);
    }
    while end >= SEPARATOR.len() as u64 {
        let start = end.saturating_sub(SCAN_BYTES);
        if let Some(offset) = tail(end, SCAN_BYTES)?.windows(2).rposition(|pair| pair == SEPARATOR.as_bytes())
        {
            return file.set_len(start + offset as u64).map(|()| start + offset as u64);
        }
        end = start + 1;
    }
    Err(io::Error::other("something else has written to it"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_append_mends_what_a_dying_writer_left() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.json");
        for lost_bytes in 0..=TRAILER.len() as u64 + 6 {
            let file = adopt(&path, lost_bytes + 1).unwrap();
            append(&file, b",\n{\"n\":1},\n{\"n\":2}").unwrap();
            file.set_len(file.metadata().unwrap().len() - lost_bytes).unwrap();
            append(&adopt(&path, lost_bytes + 1).unwrap(), b",\n{\"n\":3}").unwrap();
            let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
            let events = trace["traceEvents"].as_array().unwrap();
            assert_eq!((&events[1]["n"], &events.last().unwrap()["n"]), (&1.into(), &3.into()));
        }
    }

    #[test]
    fn a_full_file_says_so_and_takes_no_more() {
        let folder = tempfile::tempdir().unwrap();
        let file = adopt(&folder.path().join("trace.json"), 1).unwrap();
        file.write_all_at(TRAILER.as_bytes(), MOST_BYTES - 1).unwrap();
        append(&file, b",\n{}").unwrap();
        let (len, mut last) = (file.metadata().unwrap().len(), vec![0; FULL.len() + TRAILER.len()]);
        let start = len - last.len() as u64;
        file.read_exact_at(&mut last, start).unwrap();
        assert_eq!(last, [FULL, TRAILER].concat().as_bytes());
        assert!(append(&file, b",\n{}").is_err());
        assert_eq!(file.metadata().unwrap().len(), len);
    }
}
