//! A rank that is stopped or busy is not dead: it is named at the deadline, and may be left out.

use super::*;

const LEFT_OUT: &str = "was left out";

/// In a larger world the answer has to be passed on in time, so `sim` tests that, on a virtual clock.
#[test]
fn a_stopped_rank_is_named_at_the_deadline_and_its_late_call_is_refused() {
    let script = |rank| if rank == 2 { "names stop sum:1" } else { "names within:1000 sum:1 await:0 sum:1" };
    for world in [3, 8] {
        jobs(world, script, |job| {
            let named = job.all_say(all_but(world, [2]), "sum", "rank 2 never entered the call");
            assert_soon("a deadline of 1 s", job.step(2, "stop:now").at, named);
            job.processes[2].resume();
            job.step(2, "sum").says("rank 2 never entered the call");
            job.tell(0);
            all_but(world, [2]).for_each(|rank| drop(job.nth(rank, "sum", 1).says("rank 2 never entered")));
        });
    }
}

#[test]
fn a_rank_whose_thread_is_blocked_is_waited_for() {
    jobs(
        3,
        |rank| if rank == 0 { "sleep:1500 sum:500000" } else { "sum:500000" },
        |job| {
            job.all_say(0..3, "sum", "ok");
        },
    );
}

#[test]
fn a_stopped_rank_is_left_out_and_told_so_when_it_resumes() {
    for stopped in [0, 2] {
        let script = |rank| match rank == stopped {
            true => "names stop send:1:5 shrink",
            false => "names within:1000 shrink await:0 sum:1 within:100 recv await:1",
        };
        jobs(3, script, |job| {
            let shrunk = job.all_say(all_but(3, [stopped]), "shrink", &format!("without [{stopped}]"));
            assert_soon(&format!("without rank {stopped}, in 1 s"), job.step(stopped, "stop:now").at, shrunk);
            job.processes[stopped].resume();
            job.step(stopped, "shrink").says(LEFT_OUT);
            job.tell(0);
            job.all_say(all_but(3, [stopped]), "sum", "ok");
            job.all_say(all_but(3, [stopped]), "recv", "no message came");
        });
    }
}

#[test]
fn a_stopped_rank_does_not_go_on_alone_after_the_others_have_finished() {
    jobs(
        3,
        |rank| if rank == 0 { "names stop shrink" } else { "names within:1000 shrink" },
        |job| {
            job.processes.drain(1..).for_each(|process| assert!(process.succeeds().contains("without [0]")));
            job.processes[0].resume();
            job.step(0, "shrink").says(LEFT_OUT);
        },
    );
}

/// The others' links to it are full, so they end with neither the decision nor a goodbye.
#[test]
fn a_stopped_rank_does_not_take_the_ends_of_its_links_for_deaths() {
    let script = |rank| match rank {
        // The floods end at different times, and rank 1 must not miss the deadline.
        0 => "names sleep:100 flood:2 recv:1 within:1000 shrink grow:1 sleep:11000 await:0",
        1 => "names sleep:100 flood:2 send:0:1 shrink grow:1 sleep:11000 await:0",
        _ => "names stop shrink",
    };
    let mut jobs = Vec::from_iter(transports().into_iter().map(Job::new));
    for job in &mut jobs {
        job.start(3, |rank| (program(), script(rank)));
        job.add_newcomer(program(), "await:0");
    }
    for job in jobs {
        job.all_say(0..2, "grow", "of 3");
        (0..2).for_each(|rank| drop(job.nth(rank, "sleep", 1)));
        job.processes[2].resume();
        job.step(2, "shrink").says(LEFT_OUT);
    }
}

#[test]
fn half_of_the_ranks_do_not_go_on_while_the_rest_may_be_alive() {
    jobs(
        4,
        |rank| if rank < 2 { "names within:500 shrink" } else { "names stop" },
        |job| {
            job.all_say(
                0..2,
                "shrink",
                "no majority of the 4 ranks answered, and rank 2 may still be running",
            );
        },
    );
}
