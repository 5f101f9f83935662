//! The `fanfold` program, run as its users run it.

mod bench;
mod doctor;
mod ending;
mod run;

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

const FANFOLD: &str = env!("CARGO_BIN_EXE_fanfold");

/// Only a hang takes this long, even on a loaded host.
const PATIENCE: Duration = Duration::from_secs(60);

/// The program, with no variable of whatever launched the tests.
fn fanfold(arguments: &[&str]) -> Command {
    let mut command = Command::new(FANFOLD);
    command.args(arguments).env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "PATH"));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// `fanfold run` on a shell script, in which `$R` is the rank.
fn script(world: usize, text: &str) -> Command {
    fanfold(&["run", "-n", &world.to_string(), "--", "sh", "-c", &format!("R=$FANFOLD_RANK; {text}")])
}

#[track_caller]
fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A process that does not outlive its test.
struct Running(Child);

#[derive(Debug)]
struct Finished {
    status: Option<i32>,
    stdout: Vec<u8>,
    stderr: String,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    fn finish(mut self) -> Finished {
        fn drain(stream: Option<impl Read + Send + 'static>) -> thread::JoinHandle<Vec<u8>> {
            thread::spawn(|| {
                let mut bytes = Vec::new();
                if let Some(mut stream) = stream {
                    stream.read_to_end(&mut bytes).unwrap();
                }
                bytes
            })
        }
        let (stdout, stderr) = (drain(self.0.stdout.take()), drain(self.0.stderr.take()));
        let status = eventually("the program exits", || self.0.try_wait().unwrap()).code();
        eventually("its output closes", || (stdout.is_finished() && stderr.is_finished()).then_some(()));
        let stderr = String::from_utf8(stderr.join().unwrap()).unwrap();
        Finished { status, stdout: stdout.join().unwrap(), stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn finish(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

impl Finished {
    fn lines(&self) -> Vec<&str> {
        str::from_utf8(&self.stdout).unwrap().lines().collect()
    }

    fn sorted_lines(&self) -> Vec<&str> {
        let mut lines = self.lines();
        lines.sort_unstable();
        lines
    }

    #[track_caller]
    fn assert_fails(&self, status: i32, message: &str) {
        assert!(self.status == Some(status) && self.stderr.contains(message), "no {message:?} in {self:?}");
    }
}
