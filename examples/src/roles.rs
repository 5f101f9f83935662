//! Stands in for a scheduler. Unlike a launcher's ranks, its processes start and fail independently.

use std::env;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use fanfold::Builder;
use rustix::process::{Signal, getpid, kill_process, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

const ROLE: &str = "FANFOLD_EXAMPLE_ROLE";

/// What a [`Scheduler`] told this process to be, if one started it. The process then ends with it.
pub fn role<R: DeserializeOwned>() -> Result<Option<R>> {
    let Ok(role) = env::var(ROLE) else { return Ok(None) };
    set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(Some(serde_json::from_str(&role)?))
}

/// Dies as if the kernel had killed it: no destructor runs, and no peer is told.
pub fn crash() -> ! {
    kill_process(getpid(), Signal::KILL).expect("a process may signal itself");
    unreachable!("it has been killed")
}

/// Starts copies of the running program, with its arguments and with a secret that only they hold.
pub struct Scheduler {
    secret: u128,
}

impl Scheduler {
    /// Makes up the secret.
    pub fn new() -> Result<Self> {
        let mut secret = [0; 16];
        rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
        Ok(Self { secret: u128::from_le_bytes(secret) })
    }

    /// The settings with which this process can connect to those that it has started.
    pub fn settings(&self) -> Builder {
        Builder::default().secret(self.secret.to_string())
    }

    /// The command for a process whose [`role`] this is.
    pub fn command(&self, role: &impl Serialize) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env(ROLE, serde_json::to_string(role)?);
        command.env("FANFOLD_SECRET", self.secret.to_string()).env_remove("FANFOLD_SECRET_FILE");
        Ok(command)
    }

    /// Starts a process.
    pub fn start(&self, role: &impl Serialize) -> Result<Process> {
        Process::start(&mut self.command(role)?)
    }

    /// Starts a process, and waits for the first line that it prints, such as its address.
    pub fn start_and_listen(&self, role: &impl Serialize) -> Result<(Process, String)> {
        let mut process = Process::start(self.command(role)?.stdout(Stdio::piped()))?;
        let mut output = BufReader::new(process.0.stdout.take().context("no output")?);
        let mut line = String::new();
        ensure!(output.read_line(&mut line)? > 0, "a process failed to start");
        std::thread::spawn(move || std::io::copy(output.by_ref(), &mut std::io::stdout()));
        Ok((process, line.trim_end().into()))
    }
}

/// A process that is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    /// Runs a [`Scheduler::command`].
    pub fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn()?))
    }

    /// Waits for it to succeed.
    pub fn finish(mut self) -> Result<()> {
        let status = self.0.wait()?;
        ensure!(status.success(), "a process failed: {status}");
        Ok(())
    }

    /// Waits for it to [`crash`].
    pub fn killed(mut self) -> Result<()> {
        let status = self.0.wait()?;
        ensure!(status.signal() == Some(Signal::KILL.as_raw()), "a process ended too soon: {status}");
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
