//! The real launchers.

use super::*;

const TORCHRUN: &str = "torchrun --no-python --nproc-per-node 2";
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n 2";
const MPICH: &str = "mpiexec.mpich -n 2";
const SRUN: &str = "srun -n 2";

/// Has `launcher` run `script`, in which `$0` is the rank's program, with a new home and no setting.
fn launch(mut shell: Command, launcher: &str, script: &str, home: &TempDir) -> Command {
    shell.args(["-c", &format!(r#"exec {launcher} sh -ec "$1" "$0""#), RANK, script]);
    shell.env("HOME", home.path()).env("TMPDIR", home.path()).env_remove("XDG_CONFIG_HOME");
    shell
}

fn here(launcher: &str, script: &str, home: &TempDir) -> Command {
    launch(Command::new("sh"), launcher, script, home)
}

#[track_caller]
fn assert_places(output: &str, world: usize, places: &[(usize, usize)]) {
    for (rank, local) in places {
        assert!(output.contains(&format!("rank {rank} of {world}, local {local},")), "{output}");
    }
}

/// Two jobs run at once, and rank 0 of one waits alone with rank 1 of the other. Neither may open a
/// network socket. The script stays between the launcher and the rank, as users' scripts do.
fn two_jobs_need_no_setting_and_stay_apart(launcher: &str, rank_variable: &str) {
    let home = TempDir::new().unwrap();
    let script = format!(
        r#"touch ~/started-$TEST_JOB-${rank_variable}
        until [ $(ls ~/started-* | wc -l) = 4 ]; do sleep 0.05; done
        [ ${rank_variable} = $TEST_JOB ] || sleep 0.5
        "$0" inet; true"#
    );
    let start = |job: &str| {
        let process = Process::start(here(launcher, &script, &home).env("TEST_JOB", job));
        // Two mpiruns that start together race to make their shared folder.
        wait_until("the job started", || home.path().join(format!("started-{job}-0")).exists());
        process
    };
    for output in all_succeed(["0", "1"].map(start)) {
        assert_places(&output, 2, &[(0, 0), (1, 1)]);
    }
}

#[test]
#[ignore = "run by tests/system/run"]
fn torchrun() {
    two_jobs_need_no_setting_and_stay_apart(TORCHRUN, "RANK");
}

#[test]
#[ignore = "run by tests/system/run"]
fn open_mpi() {
    two_jobs_need_no_setting_and_stay_apart(OPEN_MPI, "OMPI_COMM_WORLD_RANK");
}

#[test]
#[ignore = "run by tests/system/run"]
fn mpich() {
    two_jobs_need_no_setting_and_stay_apart(MPICH, "PMI_RANK");
}

#[test]
#[ignore = "run by tests/system/run"]
fn srun() {
    two_jobs_need_no_setting_and_stay_apart(SRUN, "SLURM_PROCID");
    two_jobs_need_no_setting_and_stay_apart("srun --mpi=pmi2 -n 2", "PMI_RANK");
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_batch_script_is_alone_and_the_innermost_launcher_counts() {
    let home = TempDir::new().unwrap();
    let batch = format!(r#"sbatch --wait -n 2 -D ~ -o log --wrap '{RANK}; srun {RANK}'; cat ~/log"#);
    let output = Process::start(&mut here("", &batch, &home)).succeeds();
    assert_places(&output, 1, &[(0, 0)]);
    assert_places(&output, 2, &[(0, 0), (1, 1)]);
    let nested = Process::start(&mut here(&format!("srun -n 1 {TORCHRUN}"), r#""$0""#, &home));
    assert_places(&nested.succeeds(), 2, &[(0, 0), (1, 1)]);
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_job_that_torchrun_restarts_meets_afresh() {
    let (home, folder) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let script = format!(
        r#"[ $RANK$TORCHELASTIC_RESTART_COUNT = 10 ] || exec "$0"
        until ls {}/*-card; do sleep 0.05; done; exit 1"#,
        folder.path().display()
    );
    let mut job = here(&format!("{TORCHRUN} --max-restarts 1"), &script, &home);
    assert_places(
        &Process::start(job.env("FANFOLD_RENDEZVOUS", url_of(&folder))).succeeds(),
        2,
        &[(0, 0), (1, 1)],
    );
}

#[test]
#[ignore = "run by tests/system/run"]
fn torchrun_on_two_hosts_needs_only_the_rendezvous() {
    let (switch, home, folder) = (Switch::new(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let hosts = switch.hosts(2);
    let start = |node: usize| {
        hosts[node].set_names("10.1.0.1 first\n10.1.0.2 second");
        let launcher = format!("{TORCHRUN} --nnodes 2 --node-rank {node} --master-addr first");
        let script =
            r#""$0" || true; FANFOLD_RENDEZVOUS=tcp://first:7411 "$0"; FANFOLD_RENDEZVOUS=$FOLDER "$0""#;
        Process::start(
            launch(hosts[node].command("sh"), &launcher, script, &home).env("FOLDER", url_of(&folder)),
        )
    };
    let outputs = all_succeed([0, 1].map(start));
    assert!(outputs[1].contains("FANFOLD_RENDEZVOUS: not set, but this is rank 3 of 4"), "{outputs:?}");
    assert_eq!(outputs[1].matches("rank 3 of 4, local 1,").count(), 2, "{outputs:?}");
}
