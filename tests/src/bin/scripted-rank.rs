//! A rank for the tests of faults. It joins from its environment, and each argument is a step to take.
//!
//! After each step it prints the step, the time and the outcome, and goes on whatever that was. Its name is
//! its first rank, or `TEST_NEWCOMER`, which also makes it a newcomer.

use std::path::Path;
use std::time::Duration;
use std::{env, fs, thread};

use fanfold::{Communicator, Error, HostBuffer, ReduceOp, Result};
use fanfold_tests::processes::wait_until;
use fanfold_tests::script::now;
use rustix::process::{Signal, getpid, kill_process};

/// Over the minute for which a test blocks a rank.
const TIMEOUT: Duration = Duration::from_secs(90);

struct Rank {
    comm: Communicator,
    name: usize,
    /// That of the next call.
    timeout: Option<Duration>,
}

fn main() {
    let newcomer = env::var("TEST_NEWCOMER").ok().map(|name| name.parse().unwrap());
    let comm = connect(newcomer.is_some());
    report("join", comm.as_ref().map(place).map_err(Error::clone));
    let Ok(comm) = comm else { return };
    let mut rank = Rank { name: newcomer.unwrap_or(comm.rank()), comm, timeout: None };
    for step in env::args().skip(1) {
        let mut words = step.split(':');
        let (verb, numbers) = (words.next().unwrap(), words.map(|word| word.parse().unwrap()));
        report(verb, rank.take(verb, &numbers.collect::<Vec<_>>()));
    }
}

fn report(step: &str, outcome: Result<String>) {
    println!("{step} {} {}", now().as_micros(), outcome.unwrap_or_else(|error| format!("error: {error}")));
}

fn connect(is_newcomer: bool) -> Result<Communicator> {
    let builder = Communicator::builder().timeout(TIMEOUT);
    if is_newcomer { builder.newcomer() } else { builder }.connect().wait()
}

fn place(comm: &Communicator) -> String {
    let (rank, world, local) = (comm.rank(), comm.world_size(), comm.local_rank());
    format!("rank {rank} of {world}, local {local}, without {:?}", comm.dropped_ranks())
}

impl Rank {
    fn take(&mut self, verb: &str, numbers: &[usize]) -> Result<String> {
        let comm =
            self.timeout.take().map_or_else(|| self.comm.clone(), |after| self.comm.with_timeout(after));
        let millis = |count: usize| Duration::from_millis(count as u64);
        match (verb, numbers) {
            ("within", &[count]) => self.timeout = Some(millis(count)),
            ("sleep", &[count]) => thread::sleep(millis(count)),
            ("await", &[number]) => wait_until("it was told to go on", || is_told(number)),
            ("die", []) => raise(verb, Signal::KILL),
            ("stop", []) => raise(verb, Signal::STOP),
            ("fork", []) => return Ok(fork().to_string()),
            ("names", []) => return Ok(format!("{:?}", comm.all_gather_value(&self.name).wait()?)),
            ("path", []) => return Ok(comm.path(comm.rank() ^ 1).wait()?.to_string()),
            ("sum", &[count]) => sum(&comm, count)?,
            ("sums", &[count]) => loop {
                sum(&comm, count)?;
            },
            ("send", &[to, count]) => comm.send(&vec![self.name as u8; count], to).wait()?,
            // Fills the link and the budget, and leaves them so.
            ("flood", &[to]) => loop {
                comm.lane(1).with_timeout(millis(200)).send(&vec![0u8; 30_000], to).wait()?;
            },
            ("recv", [] | [_]) => {
                let message = comm.recv_vec::<u8>(numbers.first().copied()).wait()?;
                assert!(message.data.iter().all(|&byte| byte == message.data[0]));
                return Ok(format!("{} of {}", message.data.len(), message.data[0]));
            }
            ("shrink", []) => return Ok(self.succeed(comm.shrink().wait()?)),
            ("grow", &[count]) => return Ok(self.succeed(comm.grow(count).wait()?)),
            ("recover", []) => return self.recover(),
            ("close", []) => comm.close().wait()?,
            ("churn", &[count]) => return self.churn(count),
            ("soak", &[world]) => self.soak(world)?,
            _ => panic!("no such step: {verb} {numbers:?}"),
        }
        Ok("ok".into())
    }

    fn succeed(&mut self, comm: Communicator) -> String {
        self.comm = comm;
        place(&self.comm)
    }

    /// Shrinks until a call succeeds.
    fn recover(&mut self) -> Result<String> {
        loop {
            self.comm = self.comm.shrink().wait()?;
            if let Ok(names) = self.take("names", &[]) {
                return Ok(names);
            }
        }
    }

    /// Joins, shrinks and closes again and again, and fails unless the process ends as it began.
    /// Reports each hundred joins.
    fn churn(&mut self, count: usize) -> Result<String> {
        let mut rejoin = |times| {
            for done in 1..=times {
                self.comm = connect(false)?.shrink().wait()?;
                sum(&self.comm, 1)?;
                self.comm.close().wait()?;
                if done % 100 == 0 {
                    report("hundred", Ok(done.to_string()));
                }
            }
            Ok::<_, Error>(())
        };
        let entries = |folder| fs::read_dir(folder).unwrap().count();
        let mappings = || fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        let held = || [entries("/proc/self/task"), entries("/proc/self/fd"), mappings()];
        rejoin(10)?;
        thread::sleep(Duration::from_millis(200));
        let before = held();
        rejoin(count)?;
        wait_until("it held no more than before", || {
            held().into_iter().zip(before).all(|(now, then)| now <= then)
        });
        Ok(format!("threads, descriptors and mappings: {before:?}, then {:?}", held()))
    }

    /// Sums, and keeps the world at its size, until it is told to end. Reports each world that it is in.
    fn soak(&mut self, world: usize) -> Result<()> {
        // A newcomer learns the count from the others.
        let mut successions = env::var("TEST_NEWCOMER").is_err().then_some(0);
        loop {
            let comm = self.comm.clone();
            let mut work = || {
                let (names, counts): (Vec<usize>, Vec<_>) =
                    comm.all_gather_value(&(self.name, successions)).wait()?.into_iter().unzip();
                successions = counts.into_iter().max().flatten();
                report("world", Ok(format!("{successions:?}={names:?}")));
                if comm.world_size() < world {
                    return comm.grow(1).wait().map(Some);
                }
                for count in [1, 100_000].into_iter().cycle() {
                    sum(&comm, count)?;
                    let mut ends = [u8::from(is_told(0))];
                    comm.all_reduce(&mut ends).op(ReduceOp::Max).wait()?;
                    if ends == [1] {
                        break;
                    }
                }
                Ok(None)
            };
            self.comm = match work() {
                Ok(None) => return Ok(()),
                Ok(Some(grown)) => grown,
                Err(_) => comm.shrink().wait()?,
            };
            successions = successions.map(|count: u64| count + 1);
        }
    }
}

fn is_told(number: usize) -> bool {
    Path::new(&env::var_os("TEST_FOLDER").unwrap()).join(number.to_string()).exists()
}

/// Checks an all-reduce of a slice, and then of a buffer that peers may map.
fn sum(comm: &Communicator, count: usize) -> Result<()> {
    let (rank, world) = (comm.rank(), comm.world_size());
    let mut slice: Vec<_> = (0..count).map(|index| (rank + world + index) as u64).collect();
    let mut buffer = HostBuffer::from_slice(&slice)?;
    let expected = || (0..count).map(|index| (world * (world - 1) / 2 + world * (world + index)) as u64);
    comm.all_reduce(&mut slice).wait()?;
    assert!(expected().eq(slice), "a wrong sum");
    comm.all_reduce(&mut buffer).wait()?;
    assert!(expected().eq(buffer.iter().copied()), "a wrong sum");
    Ok(())
}

fn raise(step: &str, signal: Signal) {
    report(&format!("{step}:now"), Ok(String::new()));
    kill_process(getpid(), signal).unwrap();
}

/// Leaves a child that never calls `exec`, and returns its id. The test kills it.
fn fork() -> libc::pid_t {
    // SAFETY: the child calls only async-signal-safe functions.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(TIMEOUT.as_secs() as u32);
            libc::_exit(0);
        }
        child
    }
}
