//! `fanfold doctor`, on this host.

use std::process::Command;

use serde_json::{Value, json};

use crate::{FANFOLD, Finished, fanfold, finish, script};

fn doctor(arguments: &str) -> Command {
    let mut command = fanfold(&["doctor"]);
    command.args(arguments.split_whitespace());
    command
}

#[track_caller]
fn text(run: &Finished, status: i32) -> &str {
    let text = str::from_utf8(&run.stdout).unwrap();
    assert_eq!((run.status, &*run.stderr), (Some(status), ""), "{text}");
    text
}

fn ranks_told_to(findings: &Value, change: &str) -> Value {
    let is_it = |advice: &&Value| advice["change"].as_str().unwrap().contains(change);
    findings["advice"].as_array().unwrap().iter().find(is_it).map_or(Value::Null, |it| it["ranks"].clone())
}

#[test]
fn alone_it_examines_two_ranks_of_its_own_and_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let run = finish(doctor("").current_dir(&folder));
    let text = text(&run, 0);
    for part in [
        ": ranks 0-1\n  CPU ",
        "\n  GPUs ",
        "\n  RDMA ",
        "to memory: ",
        "A  shm: 1 pair",
        "Latency",
        "Bandwidth",
    ] {
        assert_eq!(text.matches(part).count(), 1, "{part:?} in {text}");
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn under_a_launcher_it_finds_the_rank_whose_setting_and_limit_hold_it_back() {
    let spoil = "[ $R != 2 ] || export FANFOLD_TRANSPORTS=TCP; [ $R != 1 ] || ulimit -n 100";
    let run = finish(&mut script(3, &format!("{spoil}; exec {FANFOLD} doctor --json")));
    let findings: Value = serde_json::from_str(text(&run, 0).strip_prefix("[0] ").unwrap()).unwrap();
    let pairs = findings["pairs"].as_array().unwrap();
    let ends: Vec<_> =
        pairs.iter().map(|pair| json!([pair["from"], pair["to"], pair["transport"]])).collect();
    let expected = [(0, 1, "shm"), (0, 2, "tcp"), (1, 0, "shm"), (1, 2, "tcp"), (2, 0, "tcp"), (2, 1, "tcp")];
    assert_eq!(json!(ends), json!(expected));
    assert_eq!(pairs[1]["passed_over"]["shm"], "rank 2 does not allow shm");
    for pair in pairs {
        assert!(pair["latency_us"].as_f64() > Some(0.0) && pair["gigabytes_per_second"].as_f64() > Some(0.0));
    }
    assert_eq!(findings["hosts"][0]["ranks"], json!([0, 1, 2]));
    assert_eq!(ranks_told_to(&findings, "add shm to FANFOLD_TRANSPORTS"), json!([2]));
    assert_eq!(ranks_told_to(&findings, "ulimit -n"), json!([1]));
}

#[test]
fn a_large_world_gets_a_short_report() {
    let run = finish(&mut doctor("-n 17"));
    let text = text(&run, 0);
    assert!(text.contains("Paths of 33 of the 136 pairs") && text.contains("The slowest pairs"), "{text}");
    assert!(text.lines().count() < 50, "{text}");
}

#[test]
fn a_rank_that_cannot_join_still_reports_its_host_and_no_secret() {
    let folder = tempfile::tempdir().unwrap();
    let lonely = |arguments| {
        let mut command = doctor(arguments);
        command.env("FANFOLD_RENDEZVOUS", format!("file://{}", folder.path().display()));
        command.envs([
            ("FANFOLD_RANK", "1"),
            ("FANFOLD_WORLD_SIZE", "2"),
            ("FANFOLD_SECRET", "not to be shown"),
            ("fanfold_secret", "not to be shown"),
        ]);
        finish(command.env("CUDA_VISIBLE_DEVICES", "\x1b[2J\nx"))
    };
    let run = lonely("--timeout 0.1 --folder /no/such/folder");
    let shown = text(&run, 1);
    for part in [
        "\n  CPU ",
        "could not join: ",
        "not tried: /no/such/folder",
        "no such folder",
        "fanfold_secret",
        "=\\u{1b}[2J\\nx",
    ] {
        assert!(shown.contains(part) && !shown.contains("not to be shown"), "{part:?} in {shown}");
    }
    let findings: Value = serde_json::from_str(text(&lonely("--timeout 0.1 --json"), 1)).unwrap();
    assert!(findings["error"].is_string() && findings["hosts"][0]["memory_bytes"].as_u64() > Some(0));
}

#[test]
fn bad_settings_and_options_are_named() {
    let run = finish(doctor("").env("FANFOLD_TRANSPORTS", "pigeon"));
    let shown = String::from_utf8_lossy(&run.stdout);
    assert!(run.status == Some(1) && shown.contains("\"pigeon\" is not a transport"), "{run:?}");
    assert_eq!(shown.matches("\n  CPU ").count(), 1);
    for seconds in ["0", "-1", "NaN", "1e99", "soon"] {
        finish(&mut doctor(&format!("--timeout {seconds}"))).assert_fails(2, "give a number of seconds");
    }
}
