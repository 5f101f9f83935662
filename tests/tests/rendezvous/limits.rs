use super::*;

/// A rank under one of the shell's `ulimit`s.
fn limited(limit: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", &format!(r#"ulimit {limit}; exec "$0""#), RANK]);
    command
}

#[test]
fn io_uring_and_locked_memory_are_not_needed() {
    all_succeed(Folder::new().start(2, |_, rank| rank.arg("io_uring")));
    let folder = Folder::new();
    all_succeed(start_all((0..2).map(|rank| folder.place(limited("-l 0"), rank, 2))));
}

#[test]
fn a_rank_without_memfd_uses_tcp_or_says_why_it_cannot() {
    let folder = Folder::new();
    let outputs = all_succeed(folder.start(3, |rank, command| command.args((rank == 1).then_some("memfd"))));
    assert!(outputs[1].contains("[127.0.0.1:"), "{outputs:?}");
    for rank in folder.start(2, |_, rank| rank.arg("memfd").env("FANFOLD_TRANSPORTS", "shm")) {
        rank.fails_saying("cannot share memory, since memfd_create failed: Operation not permitted");
    }
}

#[test]
fn a_rank_whose_files_are_too_small_for_a_link_uses_tcp_or_says_why_it_cannot() {
    let start = |folder: &Folder, transports| {
        let mut ranks = [folder.place(limited("-f 1000"), 0, 2), folder.rank(1, 2)];
        ranks.each_mut().map(|rank| Process::start(rank.env("FANFOLD_TRANSPORTS", transports)))
    };
    let outputs = all_succeed(start(&Folder::new(), "shm,tcp"));
    assert!(outputs[0].contains("[127.0.0.1:"), "{outputs:?}");
    for rank in start(&Folder::new(), "shm") {
        rank.fails_saying("cannot share memory, since shared memory needs");
    }
}

#[test]
fn with_no_writable_home_a_secret_must_be_given() {
    let folder = Folder::new();
    all_succeed(folder.start(2, |_, rank| rank.env("HOME", "/dev/null").env_remove("XDG_CONFIG_HOME")));
    let mut rank = folder.rank(0, 2);
    Process::start(rank.env("HOME", "/dev/null").env_remove("XDG_CONFIG_HOME").env_remove("FANFOLD_SECRET"))
        .fails_saying(
            "FANFOLD_SECRET: not set, and the key file \"/dev/null/.config/fanfold/key\" cannot be used",
        );
}

#[test]
fn every_descriptor_limit_is_enough_or_is_named() {
    for (transport, short) in [("shm", 0), ("shm", 2), ("tcp", 0), ("tcp", 2)] {
        let is_enough = |limit: &usize| {
            let folder = Folder::new();
            let rank = |rank| {
                let command =
                    if rank == short { limited(&format!("-n {limit}")) } else { Command::new(RANK) };
                Process::start(folder.place(command, rank, 3).env("FANFOLD_TRANSPORTS", transport))
            };
            let mut ranks: Vec<_> = (0..3).map(rank).collect();
            let (status, output) = ranks.remove(short).finish();
            assert!(status.success() || output.contains("ulimit -n"), "{transport}, {limit}: {output}");
            status.success()
        };
        // Below five, the program cannot be loaded.
        assert!((5..40).find(is_enough).is_some_and(|limit| limit > 5));
    }
}
