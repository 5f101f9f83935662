//! The `redis://` rendezvous, against redis-server.

use fanfold_tests::processes::SECRET;
use fanfold_tests::script::Job;

use super::*;

/// A server on the first of two hosts. Its password needs encoding in a URL.
struct Redis {
    server: Process,
    hosts: Vec<Host>,
    _switch: Switch,
}

impl Redis {
    fn start() -> Self {
        let switch = Switch::new();
        let hosts = switch.hosts(2);
        let options = ["--bind", "127.0.0.1", "10.1.0.1", "--save", "", "--requirepass", "p@ss"];
        let server = Process::start(hosts[0].command("redis-server").args(options));
        wait_until("Redis was ready", || server.output().contains("Ready to accept connections"));
        Self { server, hosts, _switch: switch }
    }

    fn rank(&self, job: &str, host: usize, rank: usize, world: usize) -> Command {
        let rendezvous = format!("redis://:p%40ss@10.1.0.1:6379/{job}");
        let mut command = place(self.hosts[host].command(RANK), rank, world, &rendezvous);
        command.env("TEST_JOB", job);
        command
    }

    fn ask(&self, command: &str) -> String {
        self.hosts[0].run(&format!("REDISCLI_AUTH=p@ss redis-cli {command}")).trim().into()
    }

    fn wait_for_keys(&self, count: usize) {
        wait_until("the keys were there", || self.ask("dbsize") == count.to_string());
    }
}

#[test]
#[ignore = "run by tests/system/run"]
fn two_jobs_meet_side_by_side_and_redis_never_sees_the_secret() {
    let redis = Redis::start();
    let monitor =
        Process::start(redis.hosts[0].command("redis-cli").arg("monitor").env("REDISCLI_AUTH", "p@ss"));
    wait_until("the monitor ran", || monitor.output().contains("OK"));
    let early = start_all([redis.rank("a", 0, 0, 3), redis.rank("b", 1, 1, 2)]);
    redis.wait_for_keys(1);
    let late = start_all([redis.rank("b", 0, 0, 2), redis.rank("a", 1, 1, 3), redis.rank("a", 0, 2, 3)]);
    all_succeed(early.into_iter().chain(late));
    assert_eq!(redis.ask("keys '*-card'"), "");
    assert!(monitor.output().contains(r#""SET" "a:fanfold-"#) && !monitor.output().contains(SECRET));
}

#[test]
#[ignore = "run by tests/system/run"]
fn what_a_killed_job_left_expires_and_does_no_harm() {
    let redis = Redis::start();
    let killed = start_all([redis.rank("job", 0, 0, 3), redis.rank("job", 1, 1, 3)]);
    redis.wait_for_keys(2);
    drop(killed);
    assert!(redis.ask("info keyspace").contains("keys=2,expires=2"));
    all_succeed(start_all([redis.rank("job", 0, 1, 2), redis.rank("job", 1, 0, 2)]));
}

#[test]
#[ignore = "run by tests/system/run"]
fn missing_and_duplicate_ranks_are_named() {
    let redis = Redis::start();
    let missing =
        [0, 1].map(|host| Process::start(redis.rank("a", host, host * 2, 4).env("TEST_TIMEOUT", "3")));
    let duplicates = [0, 1].map(|host| Process::start(&mut redis.rank("b", host, 0, 2)));
    for rank in missing {
        rank.fails_saying("waiting for rank 1, rank 3 in a world of 4");
    }
    for rank in duplicates {
        rank.fails_saying("two processes joined as rank 0");
    }
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_wrong_password_or_a_lost_server_is_named() {
    let redis = Redis::start();
    let blame = "could not use the rendezvous redis://10.1.0.1:6379/job";
    let mut rank = redis.rank("job", 1, 1, 2);
    let output =
        Process::start(rank.env("FANFOLD_RENDEZVOUS", "redis://:hunter2@10.1.0.1/job")).fails_saying(blame);
    assert!(output.contains("WRONGPASS") && !output.contains("hunter2"), "{output}");

    let waiting = Process::start(&mut redis.rank("job", 1, 0, 2));
    redis.wait_for_keys(1);
    drop(redis.server);
    waiting.fails_saying(blame);
    Process::start(&mut rank).fails_saying("Connection refused");
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_job_replaces_its_rank_0_twice_and_from_either_host() {
    let (redis, mut job) = (Redis::start(), Job::new("shm,tcp"));
    job.rendezvous = "redis://:p%40ss@10.1.0.1:6379/elastic".into();
    let on = |name: usize| redis.hosts[name % 2].command(faults::SCRIPTED);
    let scripts = ["names die", "names shrink grow:1 names die", "names shrink grow:1 names", "names"];
    job.start(2, |rank| (on(rank), scripts[rank]));
    for name in [2, 3] {
        job.step(name - 1, "shrink").says("without [0]");
        job.add_newcomer(on(name), scripts[name]);
        job.step(name, "names").says(&format!("[{}, {name}]", name - 1));
    }
}
