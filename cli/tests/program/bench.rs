//! `fanfold bench`. It checks its own results, so a run that succeeds has reduced correctly.

use std::fs::{self, File};
use std::io::{self, Read};

use fanfold::{DataType, Gpu};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::thread::sched_getaffinity;

use crate::{FANFOLD, Finished, Running, eventually, fanfold, finish, script};

fn bench(arguments: &str) -> Finished {
    finish(fanfold(&["bench"]).args(arguments.split(' ')))
}

/// Asserts a clean run whose CSV rows start as given and end in a time.
#[track_caller]
fn assert_rows(run: &Finished, starts: &[&str]) {
    assert_eq!((run.status, run.stderr.as_str()), (Some(0), ""));
    let (found, times): (Vec<_>, Vec<_>) =
        run.lines().iter().map(|row| row.rsplit_once(',').unwrap()).unzip();
    assert_eq!(found, starts);
    assert!(times.iter().all(|time| time.parse::<f64>().unwrap() > 0.0), "{times:?}");
}

#[test]
fn csv_has_one_row_for_each_size() {
    let run = bench("--csv All-Reduce 8 64KiB 0");
    assert_rows(&run, &["all_reduce,2,8", "all_reduce,2,65536", "all_reduce,2,0"]);
    assert_rows(&bench("barrier -n 3 --csv"), &["barrier,3,0"]);
    assert_rows(&bench("barrier -n 1 --csv --wait"), &["barrier,1,0"]);
}

#[test]
fn every_transport_memory_and_ending_works() {
    for (operation, choices) in [
        ("all_reduce", "--transport shm --memory host"),
        ("all_reduce", "--transport TCP --wait"),
        ("all_reduce_into", "--transport shm --wait"),
        ("all_reduce_into", "--transport tcp --memory Host"),
    ] {
        let run = bench(&format!("{operation} 100k -n 3 --csv {choices}"));
        assert_rows(&run, &[&format!("{operation},3,102400")]);
    }
}

#[test]
fn every_element_type_sums_as_expected() {
    // With five ranks the sums wrap in i8, and round in bf16 and both fp8 formats.
    for dtype in DataType::ALL {
        let run = bench(&format!("all_reduce 64k -n 5 --csv --dtype {}", dtype.name().to_uppercase()));
        assert_rows(&run, &["all_reduce,5,65536"]);
    }
}

#[test]
fn the_table_has_both_bandwidths() {
    let run = bench("all_reduce 256k -n 4 --dtype f64");
    let rows: Vec<_> = run.lines().into_iter().filter(|line| !line.starts_with('#')).collect();
    let figures: Vec<f64> = rows.concat().split_whitespace().map(|word| word.parse().unwrap()).collect();
    let [bytes, count, micros, algorithm, bus] = figures[..] else { panic!("{run:?}") };
    assert_eq!((bytes, count), (262_144.0, 32_768.0));
    let gigabytes_per_second = bytes / micros / 1e3;
    assert!((algorithm - gigabytes_per_second).abs() < 0.002, "{figures:?}");
    assert!((bus - 1.5 * gigabytes_per_second).abs() < 0.002, "{figures:?}");
}

#[test]
fn it_joins_a_launchers_ranks() {
    let under_launcher = |more: &str| {
        finish(
            script(3, &format!("CUDA_VISIBLE_DEVICES= exec \"$0\" bench barrier --csv {more}")).arg(FANFOLD),
        )
    };
    assert_rows(&under_launcher(""), &["[0] barrier,3,0"]);
    under_launcher("-n 2").assert_fails(1, "-n is 2, but the launcher's world size is 3");
    under_launcher("--memory device").assert_fails(1, "GPU 0: ");

    let under_mpirun = |more| {
        finish(
            fanfold(&["bench", "barrier", "--csv"]).args(more).envs([("PMI_RANK", "1"), ("PMI_SIZE", "4")]),
        )
    };
    under_mpirun(&[][..]).assert_fails(1, "FANFOLD_RENDEZVOUS: not set");
    assert_rows(&under_mpirun(&["-n", "2"]), &["barrier,2,0"]);
}

#[test]
fn a_limit_on_the_size_of_files_is_named_and_kills_no_rank() {
    let text = "ulimit -f 1000; exec \"$0\" bench all_reduce 4M --memory host --transport tcp";
    finish(script(2, text).arg(FANFOLD)).assert_fails(1, "raise `ulimit -f`");
}

#[test]
fn a_rank_pins_all_its_threads_only_if_cores_suffice() {
    let cores = sched_getaffinity(None).unwrap().count() as usize;
    let cpus_of_threads = |world: usize| {
        // Rank 0 of a world whose other ranks never come, or of one, with more work than it will finish.
        let text = format!(
            "echo $$; FANFOLD_WORLD_SIZE={world} exec \"$0\" bench all_reduce $(yes 1M | head -9999)"
        );
        let mut job = Running::start(script(1, &text).arg(FANFOLD));
        let line =
            io::BufRead::lines(io::BufReader::new(job.0.stdout.as_mut().unwrap())).next().unwrap().unwrap();
        let tasks = format!("/proc/{}/task", line.strip_prefix("[0] ").unwrap());
        eventually("the rank starts a thread", || {
            let ids =
                fs::read_dir(&tasks).unwrap().map(|task| task.unwrap().file_name().to_str()?.parse().ok());
            let cpus =
                |id| Some(sched_getaffinity(rustix::process::Pid::from_raw(id?)).ok()?.count() as usize);
            Some(ids.filter_map(cpus).collect::<Vec<_>>()).filter(|threads| threads.len() > 1)
        })
    };
    assert!(cpus_of_threads(cores).iter().all(|&cpus| cpus == 1));
    assert!(cpus_of_threads(cores + 1).iter().all(|&cpus| cpus == cores));
}

#[test]
fn progress_shows_on_a_terminal_and_stays_out_of_the_rows() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut screen = File::from(openpt(flags).unwrap());
    unlockpt(&screen).unwrap();
    let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
    let run = finish(fanfold(&["bench", "all_reduce", "64k", "--csv"]).env("TERM", "xterm").stderr(terminal));
    assert_rows(&run, &["all_reduce,2,65536"]);
    let mut shown = Vec::new();
    screen.read_to_end(&mut shown).expect_err("a closed terminal reads as an error");
    assert!(String::from_utf8_lossy(&shown).contains("timing 64.00 KiB"));
}

#[test]
fn a_closed_reader_stops_every_rank_quietly() {
    let (_, closed) = io::pipe().unwrap();
    let run = finish(fanfold(&["bench", "all_reduce"]).args(["64k"; 9999]).stdout(closed));
    assert_eq!((run.status, run.stderr.as_str()), (Some(0), ""));
}

#[test]
fn bad_requests_name_their_cause() {
    bench("all_reduce 4X").assert_fails(2, "such as 4194304, 4M or 4MiB");
    bench("all_reduce -4").assert_fails(2, "such as 4194304, 4M or 4MiB");
    bench("all_reduce 8 6").assert_fails(1, "6 bytes is not a whole number of f32");
    bench("all_reduce 999999G").assert_fails(1, "of memory");
    bench("barrier 8").assert_fails(1, "a barrier carries no data");
    bench("all_reduce --dtype f128").assert_fails(2, "bf16");
    bench("all_reduce --transport udp").assert_fails(2, "shm, tcp");
    bench("all_reduce -n 0").assert_fails(2, "from 1 to 1024");
    bench("sum").assert_fails(2, "all_reduce, all_reduce_into, barrier");
    let hidden = finish(fanfold(&["bench", "barrier", "--memory", "device"]).env("CUDA_VISIBLE_DEVICES", ""));
    hidden.assert_fails(1, "GPU 0: ");
}

#[test]
#[ignore = "needs a GPU"]
fn device_memory_is_timed_on_threads() {
    assert!(Gpu::count() > 0);
    for operation in ["all_reduce", "all_reduce_into", "broadcast", "ping_pong"] {
        let run = finish(
            fanfold(&["bench", operation, "8", "1M", "-n3", "--memory=device", "--csv"])
                .envs(std::env::vars_os()),
        );
        assert_rows(&run, &[&format!("{operation},3,8"), &format!("{operation},3,1048576")]);
    }
}

#[test]
fn a_plot_has_a_point_for_each_size_in_each_panel() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a <plot>.SVG");
    for sizes in [&["4"][..], &["64k", "12", "1000"]] {
        let run = finish(fanfold(&["bench", "broadcast", "--csv", "--plot"]).arg(&path).args(sizes));
        assert_eq!((run.status, run.lines().len()), (Some(0), sizes.len()), "{run:?}");
        let svg = fs::read_to_string(&path).unwrap();
        assert_eq!(svg.matches("<circle").count(), 2 * sizes.len());
        assert!(
            svg.contains("broadcast.await") && svg.contains("time (µs)") && svg.contains("GB/s"),
            "{svg}"
        );
    }
}

#[test]
fn a_plot_that_cannot_be_drawn_is_refused_before_the_timing() {
    bench("all_reduce --plot results.csv").assert_fails(2, "ends in .svg");
    bench("all_reduce --plot /no/such/plot.svg").assert_fails(2, "there is no folder /no/such");
    bench("barrier --plot plot.svg").assert_fails(1, "sizes above 0");
}
