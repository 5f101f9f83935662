//! The ranks' parent: starts them, watches them and ends them.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, getppid, kill_process_group, setsid, wait, waitpid};
use rustix::rand::{GetRandomFlags, getrandom};
use socket2::{Domain, Socket, Type};

use super::children::{self, Exit};
use super::system::{Signals, signal_at_death_of};
use super::{Job, RANK, RENDEZVOUS, SECRET, SECRET_FILE, WORLD_SIZE, relay};

/// After a failure, the time that the other ranks get to report it, and then again to obey SIGTERM.
/// They learn of a dead peer in milliseconds; the rest is for a loaded host.
const GRACE: Duration = Duration::from_secs(2);

/// The statuses that a shell gives to a program that it cannot run, and to one that it cannot find.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Runs the job and returns its status.
pub fn run(job: &Job, launcher: Pid, signals: &Signals) -> u8 {
    let mut supervisor =
        Supervisor { launcher, signals, running: HashMap::new(), relays: Vec::new(), failure: None };
    let supervised = supervisor.supervise(job);
    let killed = children::kill_all_but(Vec::new());
    // Nobody is left to forward to, and a signal must be able to end a wait for a stalled reader.
    signals.release();
    if getppid() != Some(launcher) {
        return 1;
    }
    let relayed =
        supervisor.relays.into_iter().filter_map(|relay| relay.join().ok()).fold(Ok(()), Result::and);

    let outcome = supervised.and(killed).and(relayed.context("could not write the ranks' output"));
    if let Err(error) = &outcome {
        report(&format!("{error:#}"));
    }
    match supervisor.failure {
        Some(Failure { status, message }) => {
            message.inspect(|message| report(message));
            status
        }
        None => outcome.is_err().into(),
    }
}

fn report(message: &str) {
    // There is nowhere to report that standard error is closed.
    let _ = io::stderr().write_all(format!("fanfold: {message}\n").as_bytes());
}

struct Failure {
    status: u8,
    message: Option<String>,
}

struct Supervisor<'a> {
    launcher: Pid,
    signals: &'a Signals,
    /// The rank of each process that has not been reaped. Each leads a process group.
    running: HashMap<Pid, usize>,
    relays: Vec<JoinHandle<io::Result<()>>>,
    failure: Option<Failure>,
}

impl Supervisor<'_> {
    fn supervise(&mut self, job: &Job) -> Result<()> {
        setsid().context("could not start a session")?;
        children::adopt_orphans()?;
        signal_at_death_of(self.launcher, Signal::TERM).context("the launcher is gone")?;
        let (_reservation, address) = reserve_port().context("could not reserve a port on 127.0.0.1")?;
        // The user's own lets the ranks reach services outside the job.
        let has_secret = [SECRET, SECRET_FILE].iter().any(|name| std::env::var_os(name).is_some());
        let secret = (!has_secret).then(fresh_secret).transpose().context("could not make a secret")?;

        for rank in 0..job.world {
            let mut command = Command::new(&job.program);
            command.args(&job.arguments).process_group(0);
            command.env(RANK, rank.to_string()).env(WORLD_SIZE, job.world.to_string());
            command
                .env(RENDEZVOUS, format!("tcp://{address}"))
                .envs(secret.iter().map(|secret| (SECRET, secret)));
            if rank > 0 {
                command.stdin(Stdio::null());
            }
            if job.prefixed {
                command.stdout(Stdio::piped()).stderr(Stdio::piped());
            }
            self.signals.prepare(&mut command);
            let mut child = match command.spawn() {
                Ok(child) => child,
                Err(cause) => {
                    let status = if cause.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
                    let message = Some(format!("could not start {:?} as rank {rank}: {cause}", job.program));
                    self.failure = Some(Failure { status, message });
                    return Ok(());
                }
            };
            self.running.insert(Pid::from_child(&child), rank);
            if let Some((stdout, stderr)) = child.stdout.take().zip(child.stderr.take()) {
                let prefix = format!("[{rank}] ");
                let failed = || format!("could not relay the output of rank {rank}");
                self.relays.push(relay::start(prefix.clone(), stdout, io::stdout()).with_context(failed)?);
                self.relays.push(relay::start(prefix, stderr, io::stderr()).with_context(failed)?);
            }
        }

        self.watch(None, |supervisor| supervisor.failure.is_some());
        self.watch(Some(Instant::now() + GRACE), |_| false);
        self.signal_ranks(Signal::TERM);
        self.watch(Some(Instant::now() + GRACE), |_| false);
        Ok(())
    }

    /// Forwards signals and reaps ranks, for as long as any runs and the launcher lives.
    fn watch(&mut self, deadline: Option<Instant>, is_done: impl Fn(&Self) -> bool) {
        while !self.running.is_empty()
            && getppid() == Some(self.launcher)
            && deadline.is_none_or(|deadline| Instant::now() < deadline)
            && !is_done(self)
        {
            match self.signals.next(deadline) {
                Some((Signal::CHILD, earliest)) => self.reap(earliest),
                Some((signal, _)) => self.signal_ranks(signal),
                None => {}
            }
        }
    }

    /// Exits that come close together share one SIGCHLD, which names the earliest of them.
    fn reap(&mut self, earliest: Option<Pid>) {
        let earliest = earliest.and_then(|pid| waitpid(Some(pid), WaitOptions::NOHANG).ok()?);
        let others = std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok()?);
        for (pid, status) in earliest.into_iter().chain(others) {
            let exit = Exit::from(status);
            if let Some(rank) = self.running.remove(&pid)
                && exit != Exit::Code(0)
                && self.failure.is_none()
            {
                // As in a shell, Ctrl-C and `| head` need no explaining.
                let is_expected = matches!(exit, Exit::Signal(libc::SIGINT | libc::SIGPIPE));
                let message = (!is_expected).then(|| format!("rank {rank} failed first: it {exit}"));
                self.failure = Some(Failure { status: exit.status(), message });
            }
        }
    }

    /// Signals whole groups, as a terminal does, so that a program behind a script hears too.
    fn signal_ranks(&self, signal: Signal) {
        for &leader in self.running.keys() {
            // A rank that has just exited, or changed its user, is no reason to skip the others.
            let _ = kill_process_group(leader, signal);
        }
    }
}

/// While this socket is bound, the kernel gives its port to nobody who asks for any free one. It
/// does not listen, so rank 0 can bind the port too, with `SO_REUSEADDR`.
fn reserve_port() -> Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    let address = socket.local_addr()?.as_socket().context("the socket has no address")?;
    Ok((socket, address))
}

fn fresh_secret() -> io::Result<String> {
    let mut bytes = [0u8; 32];
    // A request of up to 256 bytes is never cut short.
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes.map(|byte| format!("{byte:02x}")).concat())
}
