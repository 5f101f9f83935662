//! Every collective against the scalar model.

use std::collections::BTreeMap;

use fanfold::custom::{Cut, Expected, Goal, Span};
use fanfold_tests::assert_fails;
use fanfold_tests::held::Memory::{Buffer, Slice};
use fanfold_tests::model::{Case, FORMS, Form};
use fanfold_tests::ranks::{assert_works, in_worlds, world, worlds};
use fanfold_tests::trials;
use serde::{Deserialize, Serialize};

fn check_drawn_cases(sizes: impl IntoIterator<Item = usize>, cases_of_each_form: usize) {
    trials::check_drawn_cases(sizes, cases_of_each_form, 1 << 19, trials::host_memory());
}

#[test]
fn drawn_cases_match_the_model_in_small_worlds() {
    check_drawn_cases(1..=8, 4);
}

#[test]
fn drawn_cases_match_the_model_where_not_all_ranks_are_neighbours() {
    check_drawn_cases([9, 11, 16, 20], 2);
}

/// These take the plans for large calls, several chunks and more than the links' budgets.
#[test]
fn large_calls_match_the_model() {
    for comms in worlds([2, 3, 10]) {
        let world = comms.len();
        for (turn, &form) in FORMS.iter().enumerate() {
            let has_parts =
                !matches!(form, Form::AllReduce | Form::Reduce | Form::Broadcast | Form::CustomShift);
            let count = if has_parts { 1_200_007 / world.pow(2) } else { 2_400_007 / world };
            let case = Case::new(form, world, count, [Slice(1), Buffer][(turn + world) % 2]);
            Case { root: turn % world, scaled: turn % 3 == 0, ..case }.check(&comms);
        }
    }
}

#[test]
fn all_parts_may_be_empty_or_all_but_one() {
    for comms in worlds([1, 3, 9]) {
        for &form in FORMS {
            let mut case = Case::new(form, comms.len(), 0, Buffer);
            case.check(&comms);
            case.counts[comms.len() / 2] = 40_000;
            case.check(&comms);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Setting {
    Unset,
    Table {
        entries: BTreeMap<String, Vec<f64>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<String>,
    },
}

fn setting(rank: usize) -> Setting {
    let entries = (0..rank).map(|key| ("é".repeat(key), vec![0.1; key * 10])).collect();
    if rank == 1 { Setting::Unset } else { Setting::Table { entries, note: (rank > 2).then(|| "hi".into()) } }
}

#[test]
fn any_serde_value_can_be_broadcast_and_gathered() {
    in_worlds([1, 4, 9], async |comm| {
        let all: Vec<_> = (0..comm.world_size()).map(setting).collect();
        assert_eq!(comm.all_gather_value(&all[comm.rank()]).await.unwrap(), all);
        for (root, value) in all.iter().enumerate() {
            assert_eq!(comm.broadcast_value(Some(&all[comm.rank()]), root).await.as_ref(), Ok(value));
        }
        assert_eq!(comm.all_gather_value(&()).await.unwrap().len(), all.len());
    });
}

#[test]
fn a_value_of_another_type_is_an_error_on_the_rank_that_reads_it() {
    in_worlds([2], async |comm| {
        match comm.rank() {
            0 => assert_eq!(comm.broadcast_value(Some(&7u32), 0).await, Ok(7)),
            _ => drop(assert_fails(
                comm.broadcast_value::<Setting>(None, 0).await,
                "rank 0's value could not be read",
            )),
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_custom_collective_may_work_on_parts() {
    in_worlds([2, 5, 10], async |comm| {
        let (rank, world) = (comm.rank(), comm.world_size());
        let goal = Goal::new(|rank, block| Expected::Copy { rank: block, block: rank });
        let transpose = comm.compose(Cut::Parts, &goal, |plan| {
            for peer in 0..world {
                if peer == plan.rank() {
                    plan.copy(0, Span::input(peer), Span::output(peer));
                } else {
                    plan.send(0, peer, Span::input(peer));
                    plan.receive(0, peer, Span::output(peer));
                }
            }
        });
        let (transpose, mut output) = (transpose.unwrap(), vec![0; 2 * world]);
        let input: Vec<_> = (0..2 * world).map(|at| (100 * rank + at) as u16).collect();
        transpose.run(&comm, &input, &mut output).await.unwrap();
        assert!(
            output.iter().enumerate().all(|(at, &got)| usize::from(got) == at / 2 * 100 + 2 * rank + at % 2)
        );
        assert_fails(
            transpose.run(&comm, &input[1..], &mut output[1..]).await,
            "a multiple of the world size",
        );
    });
}

#[test]
fn a_wrong_custom_collective_is_refused() {
    let (comms, strangers) = (world(2, "shm"), world(1, "shm"));
    let goal = Goal::new(|rank, block| Expected::Copy { rank, block });
    let unanswered =
        comms[0].compose(Cut::Even(1), &goal, |plan| plan.send(0, 1 - plan.rank(), Span::input(0)));
    assert_fails(unanswered, "the plan is wrong at rank");
    assert_fails(
        comms[0].compose(Cut::Even(1), &goal, |plan| plan.send(0, 7, Span::input(0))),
        "the plan is wrong",
    );
    assert_works(&comms);

    let copy =
        comms[0].compose(Cut::Even(1), &goal, |plan| plan.copy(0, Span::input(0), Span::output(0))).unwrap();
    assert_fails(copy.run(&strangers[0], &[1u8], &mut [0]).wait(), "another communicator");
}
