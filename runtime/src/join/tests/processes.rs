//! Ranks as processes: each is this test program again, running only the test that started it.

use std::process::{Child, Command, Stdio};

use rustix::process::{Resource, Rlimit, setrlimit};

use super::*;

fn is_rank() -> bool {
    std::env::var_os("FANFOLD_TEST_IS_RANK").is_some()
}

struct Job {
    ranks: Vec<Child>,
    _port: Port,
    _home: tempfile::TempDir,
}

impl Job {
    /// Starts rank 0 last. No secret is set, so the ranks race to make the key file.
    fn start(world: usize, transports: &str) -> Self {
        let (port, home) = (Port::new(), tempfile::tempdir().unwrap());
        let start = |rank: usize| {
            Command::new(std::env::current_exe().unwrap())
                .args(["--exact", std::thread::current().name().unwrap()])
                .env_clear()
                .envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)))
                .env("FANFOLD_TEST_IS_RANK", "1")
                .env("HOME", home.path())
                .env("FANFOLD_RANK", rank.to_string())
                .env("FANFOLD_WORLD_SIZE", world.to_string())
                .env("FANFOLD_RENDEZVOUS", format!("tcp://{}", port.address))
                .env("FANFOLD_TRANSPORTS", transports)
                .stdout(Stdio::piped())
                .spawn()
                .unwrap()
        };
        Self { ranks: (0..world).rev().map(start).collect(), _port: port, _home: home }
    }

    /// Waits for the lowest rank that is left.
    fn assert_next_passes(&mut self) {
        let output = String::from_utf8(self.ranks.pop().unwrap().wait_with_output().unwrap().stdout).unwrap();
        assert!(output.contains("ok. 1 passed"), "{output}");
    }

    fn assert_passes(mut self) {
        while !self.ranks.is_empty() {
            self.assert_next_passes();
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for rank in &mut self.ranks {
            let _ = rank.kill().and_then(|()| rank.wait());
        }
    }
}

#[tokio::test]
async fn sixty_four_processes_join_from_their_environment() {
    if !is_rank() {
        return Job::start(64, "shm,tcp").assert_passes();
    }
    let own = Builder::default().timeout(PATIENCE * 4).join().await.unwrap();
    let next = (own.rank + 1) % 64;
    assert_eq!(own.roster.memory_domains(), [0; 64]);
    assert!(own.roster.shares_memory(own.rank, next));
    assert_eq!(own.roster.is_crowded(own.rank), std::thread::available_parallelism().unwrap().get() < 64);
}

#[tokio::test]
async fn processes_connect_in_every_pair() {
    if !is_rank() {
        return ["shm", "tcp"].into_iter().for_each(|list| Job::start(8, list).assert_passes());
    }
    let own = Builder::default().timeout(PATIENCE).join().await.unwrap();
    super::links::connect_all(own, |_, _| true).await;
}

#[tokio::test]
async fn too_few_descriptors_on_rank_0_is_an_error_that_names_the_limit() {
    if !is_rank() {
        return Job::start(16, "shm").assert_next_passes();
    }
    if std::env::var("FANFOLD_RANK").unwrap() != "0" {
        return assert!(Builder::default().timeout(PATIENCE * 4).join().await.is_err());
    }
    fanfold_actors::control::runtime().unwrap();
    let open = std::fs::read_dir("/proc/self/fd").unwrap().count() as u64;
    setrlimit(Resource::Nofile, Rlimit { current: Some(open + 4), maximum: Some(open + 4) }).unwrap();
    assert_says(&Builder::default().timeout(PATIENCE).connect().await.unwrap_err(), "ulimit -n");
}
