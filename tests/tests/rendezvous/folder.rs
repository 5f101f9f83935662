use std::fs;
use std::path::PathBuf;

use fanfold_tests::processes::{SECRET, wait_until};

use super::*;

impl Folder {
    fn cards(&self) -> Vec<PathBuf> {
        let entries = self.0.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        entries.filter(|path| path.to_string_lossy().ends_with("-card")).collect()
    }

    /// Starts a rank 0, and waits until there are that many `cards`.
    fn host(&self, command: &mut Command, cards: usize) -> Process {
        let host = Process::start(command);
        wait_until("rank 0 posted its card", || self.cards().len() == cards);
        host
    }
}

#[test]
fn ranks_start_in_any_order_and_leave_nothing() {
    let folder = Folder::new();
    let early = Process::start(&mut folder.rank(2, 3));
    let host = folder.host(&mut folder.rank(0, 3), 1);
    let card = fs::read(&folder.cards()[0]).unwrap();
    assert!(!card.windows(SECRET.len()).any(|bytes| bytes == SECRET.as_bytes()));
    let outputs = all_succeed([host, Process::start(&mut folder.rank(1, 3)), early]);
    assert_eq!(outputs[2], "rank 2 of 3, local 2, listening on []\n");
    assert_eq!(folder.0.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_stale_or_damaged_card_does_no_harm() {
    for damage in [None, Some(&[][..]), Some(&[7; 100_000])] {
        let folder = Folder::new();
        drop(folder.host(&mut folder.rank(0, 3), 1));
        if let Some(bytes) = damage {
            fs::write(&folder.cards()[0], bytes).unwrap();
        }
        let patient = Process::start(&mut folder.rank(1, 2));
        Process::start(folder.rank(1, 2).env("TEST_TIMEOUT", "0.3"))
            .fails_saying("waiting for rank 0 at file://");
        all_succeed([Process::start(&mut folder.rank(0, 2)), patient]);
    }
}

#[test]
fn a_card_that_is_removed_is_posted_again() {
    let folder = Folder::new();
    let host = folder.host(&mut folder.rank(0, 2), 1);
    fs::remove_file(&folder.cards()[0]).unwrap();
    all_succeed([host, Process::start(&mut folder.rank(1, 2))]);
}

#[test]
fn jobs_with_their_own_secret_or_launcher_share_a_folder() {
    for variable in ["FANFOLD_SECRET", "SLURM_JOB_ID"] {
        let folder = Folder::new();
        let rank = |job: &str, rank: usize| {
            let mut command = folder.rank(rank, 2);
            command.env("SLURM_PROCID", rank.to_string()).env("SLURM_STEP_NUM_TASKS", "2");
            command.env(variable, job).env("TEST_JOB", job);
            command
        };
        let hosts = [folder.host(&mut rank("1", 0), 1), folder.host(&mut rank("2", 0), 2)];
        all_succeed(start_all([rank("1", 1), rank("2", 1)]).into_iter().chain(hosts));
    }
}

#[test]
fn what_went_wrong_is_named() {
    let cases: [(&[(usize, usize)], &str); 4] = [
        (&[(0, 3), (0, 3)], "two processes joined as rank 0"),
        (&[(0, 3), (1, 3), (1, 3)], "two processes joined as rank 1"),
        (&[(0, 2), (1, 3)], "rank 1 has world size 3, but rank 0 has 2"),
        (&[(0, 4), (2, 4)], "waiting for rank 1, rank 3 in a world of 4"),
    ];
    let folders = cases.map(|_| Folder::new());
    // Only the last case ends at a deadline, and one rank's is enough.
    let start = |folder: &Folder, &(rank, world)| {
        Process::start(folder.rank(rank, world).envs((rank == 2).then_some(("TEST_TIMEOUT", "3"))))
    };
    let jobs = folders.iter().zip(cases).map(|(folder, (places, words))| {
        (places.iter().map(|place| start(folder, place)).collect::<Vec<_>>(), words)
    });
    for (ranks, words) in jobs.collect::<Vec<_>>() {
        ranks.into_iter().for_each(|rank| drop(rank.fails_saying(words)));
    }
}

#[test]
fn a_second_rank_0_is_named_though_the_first_has_left() {
    let folder = Folder::new();
    let first = folder.host(&mut folder.rank(0, 2), 1);
    first.stop();
    let card = || fs::read(&folder.cards()[0]).unwrap();
    let (firsts, second) = (card(), Process::start(&mut folder.rank(0, 2)));
    wait_until("the card was replaced", || card() != firsts);
    second.stop();
    for rank in [first, second] {
        rank.resume();
        rank.fails_saying("two processes joined as rank 0");
    }
}

#[test]
fn another_secret_finds_no_card() {
    let folder = Folder::new();
    let _host = folder.host(&mut folder.rank(0, 2), 1);
    Process::start(folder.rank(1, 2).env("FANFOLD_SECRET", "another").env("TEST_TIMEOUT", "0.5"))
        .fails_saying("posted nothing under this rank's secret");
}

#[test]
fn a_folder_is_made_or_else_named() {
    let folder = Folder::new();
    let at = |path: &str| format!("file://{}/{path}", folder.0.path().display());
    all_succeed(folder.start(2, |_, rank| rank.env("FANFOLD_RENDEZVOUS", at("new/job"))));
    fs::write(folder.0.path().join("file"), "").unwrap();
    for rank in folder.start(2, |_, rank| rank.env("FANFOLD_RENDEZVOUS", at("file/job"))) {
        rank.fails_saying(&format!("could not use the rendezvous {}: Not a directory", at("file/job")));
    }
}
