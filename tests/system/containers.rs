//! What containers take away.

use super::*;

#[test]
#[ignore = "run by tests/system/run"]
fn two_containers_on_one_kernel_use_tcp_or_say_why_they_cannot() {
    let switch = Switch::new();
    let hosts = switch.hosts(2);
    let outputs = all_succeed(start_all(ranks_on(&hosts, "tcp://10.1.0.1:7411")));
    assert!(outputs[1].starts_with("rank 1 of 2, local 1, listening on [[::]:"), "{outputs:?}");
    let mut ranks = ranks_on(&hosts, "tcp://10.1.0.1:7411");
    let ranks: Vec<_> =
        ranks.iter_mut().map(|rank| Process::start(rank.env("FANFOLD_TRANSPORTS", "shm"))).collect();
    ranks.into_iter().for_each(|rank| drop(rank.fails_saying("they are in different network namespaces")));
}

/// Each rank has its own processes, IPC and mounts, as in two containers of one pod.
#[test]
#[ignore = "run by tests/system/run"]
fn shared_memory_needs_nothing_of_dev_shm() {
    for options in ["size=1m", "ro"] {
        let folder = TempDir::new().unwrap();
        let rank = |rank| {
            let mut command = Command::new("unshare");
            command.args(["--mount", "--ipc", "--pid", "--kill-child", "--mount-proc", "sh", "-ec"]);
            command.args([&format!(r#"mount -t tmpfs -o {options} none /dev/shm; exec "$0" inet"#), RANK]);
            place(command, rank, 2, &url_of(&folder))
        };
        all_succeed(start_all((0..2).map(rank)));
    }
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_read_only_home_is_named() {
    let home = TempDir::new().unwrap();
    let mut command = place(Command::new("unshare"), 0, 2, "tcp://127.0.0.1:7411");
    command.args(["--mount", "sh", "-ec", r#"mount -t tmpfs -o ro none "$HOME"; exec "$0""#, RANK]);
    command.env("HOME", home.path()).env_remove("XDG_CONFIG_HOME").env_remove("FANFOLD_SECRET");
    let output = Process::start(&mut command).fails_saying("Read-only file system");
    assert!(output.contains("set it or FANFOLD_SECRET_FILE"), "{output}");
}
