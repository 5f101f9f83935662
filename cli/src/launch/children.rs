//! Finding, killing and describing this process's children.

use std::{fmt, fs};

use anyhow::{Context, Result};
use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, set_child_subreaper, waitpid,
};

/// How a process ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Code(u8),
    Signal(i32),
}

impl Exit {
    /// The status that a shell would report.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(number) => 128 + number as u8,
        }
    }
}

impl From<WaitStatus> for Exit {
    fn from(status: WaitStatus) -> Self {
        match status.terminating_signal() {
            Some(number) => Self::Signal(number),
            None => Self::Code(status.exit_status().unwrap_or(1) as u8),
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(number) => write!(f, "was killed by signal {number}"),
        }
    }
}

/// Makes any descendant whose parent dies a child of this process, whatever its group or session.
pub fn adopt_orphans() -> Result<()> {
    set_child_subreaper(Some(getpid())).context("could not become a subreaper")
}

pub fn list() -> Result<Vec<Pid>> {
    let processes = fs::read_dir("/proc").context("could not read /proc")?;
    let pids = processes.filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?));
    Ok(pids.filter(|&pid| parent_of(pid) == Some(getpid())).collect())
}

fn parent_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The line reads "PID (NAME) STATE PARENT ...", and a name may hold any byte.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    Pid::from_raw(str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok()?)
}

/// Kills every descendant, a generation at a time as each is adopted. Only children are signalled,
/// because a child's number cannot pass to another process until it is reaped here.
pub fn kill_all_but(mut spared: Vec<Pid>) -> Result<()> {
    loop {
        let children = list()?.into_iter().filter(|child| !spared.contains(child));
        let (killed, of_other_users): (Vec<_>, Vec<_>) =
            children.partition(|&child| kill_process(child, Signal::KILL).is_ok());
        if killed.is_empty() {
            return Ok(());
        }
        spared.extend(of_other_users);
        for child in killed {
            waitpid(Some(child), WaitOptions::empty())?;
        }
    }
}
