//! The checker accepts a user's sound plans, and names the fault in each kind of broken one.

use fanfold_core::Collective::{self, AllGatherV, AllReduce, AllToAll, AllToAllV, Barrier, ReduceScatterV};
use fanfold_core::Width;
use fanfold_core::plan::{
    Action, Algorithm, Cut, Expected, Goal, Operand, Place, Plan, PlanBuilder, Planner, Span, Stage,
    Topology, check,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn built_in(algorithm: Algorithm, world: usize) -> Vec<Plan> {
    let planner = Planner::new(Topology::new(vec![0; world]));
    (0..world).map(|rank| planner.plan(algorithm, rank, 0)).collect()
}

fn compose(world: usize, cut: Cut, stages: impl Fn(&mut PlanBuilder, usize)) -> Vec<Plan> {
    let plan = |rank| {
        let mut plan = PlanBuilder::new(rank, world, cut);
        stages(&mut plan, rank);
        plan.finish()
    };
    (0..world).map(plan).collect()
}

#[track_caller]
fn assert_flaw(plans: &[Plan], goal: &Goal, expected: &str) {
    let message = check(plans, goal).expect_err("the plans are broken").to_string();
    assert!(message.contains(expected), "`{expected}` is not in `{message}`");
}

#[track_caller]
fn assert_fails_as(kind: Collective, plans: &[Plan], expected: &str) {
    assert_flaw(plans, &Goal::of(kind, plans.len(), 0).unwrap(), expected);
}

/// Damages rank 1's part of an exchange among 4 ranks, which is three sends and then a reduce.
#[track_caller]
fn assert_damage(expected: &str, damage: impl FnOnce(&mut Plan)) {
    let mut plans = built_in(Algorithm::AllReduceExchange, 4);
    damage(&mut plans[1]);
    assert_fails_as(AllReduce, &plans, expected);
}

fn operands(plan: &mut Plan) -> &mut Vec<Operand> {
    let Action::Reduce { operands, .. } = &mut plan.stages[3].action else { panic!("not a reduce") };
    operands
}

fn append(plan: &mut Plan, action: Action) {
    plan.stages.push(Stage { round: 1, action });
}

#[test]
fn a_users_prefix_sum_passes_in_any_world() {
    for world in [1, 2, 5, 8] {
        let plans = compose(world, Cut::Even(1), |plan, rank| {
            (rank + 1..world).for_each(|to| plan.send(0, to, Span::input(0)));
            let earlier = (0..rank).map(|from| Operand::Incoming { from, width: Width::Element });
            plan.reduce(0, earlier.chain([Operand::Local(Span::input(0))]), Span::output(0));
        });
        let goal = Goal::new(|rank, block| Expected::Reduced { ranks: 0..rank + 1, block });
        assert_eq!(check(&plans, &goal.in_place(true)), Ok(()));
    }
}

#[test]
fn a_users_ring_shift_gets_the_signals_it_lacks() {
    for world in [2, 3, 9, 20, 64] {
        let previous = |rank| (rank + world - 1) % world;
        let plans = compose(world, Cut::Even(1), |plan, rank| {
            plan.send(0, (rank + 1) % world, Span::input(0));
            plan.receive(0, previous(rank), Span::output(0));
        });
        assert_eq!(
            check(&plans, &Goal::new(|rank, block| Expected::Copy { rank: previous(rank), block })),
            Ok(())
        );
        assert_flaw(
            &plans,
            &Goal::new(|rank, block| Expected::Copy { rank, block }),
            "should hold block 0 of rank 0",
        );
    }
}

#[test]
fn malformed_plans_are_named() {
    let send = |to, span| move |plan: &mut Plan| plan.stages[0].action = Action::Send { to, span };
    assert_fails_as(AllReduce, &[], "there are 0 plans");
    assert_fails_as(AllReduce, &compose(1, Cut::Even(0), |_, _| ()), "it has 0 blocks");
    assert_damage("rank 1: its cut is Parts", |plan| plan.cut = Cut::Parts);
    assert_damage("rank 1, stage 1: it is out of order", |plan| plan.stages.swap(0, 3));
    assert_damage("stage 3: it is in round", |plan| plan.stages[3].round = usize::MAX);
    assert_damage("stage 0: rank 4 is outside a world of 4", send(4, Span::input(0)));
    assert_damage("its own rank", send(1, Span::input(0)));
    assert_damage("are outside Input", send(2, Span::input(usize::MAX)));
    assert_damage("no register 7", send(2, Span::new(Place::Scratch(7), 0..1)));
    assert_damage("an empty span", send(2, Span::new(Place::Input, 0..0)));
    assert_damage("it has 0 operands", |plan| operands(plan).clear());
    assert_damage("it has 9 operands", |plan| operands(plan).resize(9, Operand::Local(Span::input(0))));
    assert_damage("from rank 2 more than once", |plan| operands(plan)[3] = operands(plan)[2]);
    assert_damage("writes to the input", |plan| {
        append(plan, Action::Copy { from: Span::output(0), into: Span::input(0) })
    });
    assert_damage("1 blocks out of 0", |plan| operands(plan)[1] = Operand::Local(Span::SIGNAL));
    assert_damage("never sends to rank 2", |plan| drop(plan.stages.remove(0)));
    assert_damage("never receives from rank 3", |plan| operands(plan).truncate(3));

    let widen = compose(1, Cut::Even(1), |plan, _| {
        let wide = plan.scratch(0..1, Width::Partial);
        plan.copy(0, Span::input(0), wide);
    });
    assert_fails_as(AllReduce, &widen, "from width Element to width Partial");
    let oversized = compose(1, Cut::Even(1), |plan, _| _ = plan.scratch(0..usize::MAX, Width::Partial));
    assert_fails_as(AllReduce, &oversized, "there are only 1");
    let slide = compose(3, Cut::Parts, |plan, _| {
        plan.copy(0, Span::new(Place::Output, 0..2), Span::new(Place::Output, 1..3))
    });
    assert_fails_as(AllToAll, &slide, "of the same memory");
    assert_fails_as(
        Collective::Reduce,
        &built_in(Algorithm::AllReduceExchange, 2),
        "rank 1, stage 1: it touches block 0",
    );
}

#[test]
fn unmatched_messages_are_named() {
    assert_damage("rank 1, stage 4: rank 2 never receives", |plan| {
        append(plan, Action::Send { to: 2, span: Span::SIGNAL })
    });
    assert_damage("rank 2 has not sent", |plan| {
        append(plan, Action::Receive { from: 2, span: Span::SIGNAL })
    });
    assert_damage("it receives in round 1 what stage 0 of rank 0 sent in round 0", |plan| {
        plan.stages[3].round = 1
    });
    assert_damage("of width Partial, but", |plan| {
        operands(plan)[0] = Operand::Incoming { from: 0, width: Width::Partial }
    });
    assert_damage("sends 0", |plan| plan.stages[0].action = Action::Send { to: 2, span: Span::SIGNAL });
}

#[test]
fn wrong_arithmetic_is_named() {
    let again = |span| Action::Reduce { operands: vec![Operand::Local(span)], into: Span::output(0) };
    assert_damage("rank 1, stage 3: it combines block 0 of rank 1 with block 0 of rank 0", |plan| {
        operands(plan).swap(0, 1)
    });
    assert_damage("not the promised order", |plan| operands(plan).push(Operand::Local(Span::input(0))));
    assert_damage("already rounded", |plan| append(plan, again(Span::output(0))));
    assert_damage("which nothing has written", |plan| operands(plan)[1] = Operand::Local(Span::output(0)));
    assert_damage("a call in place has overwritten", |plan| append(plan, again(Span::input(0))));
    assert_fails_as(AllReduce, &compose(2, Cut::Even(1), |_, _| ()), "is never written");

    // Each contribution once and in rank order, but as ((r0 + r1) + r2) + r3.
    let ring = compose(4, Cut::Even(1), |plan, rank| {
        let sum = plan.scratch(0..1, Width::Partial);
        let earlier = rank.checked_sub(1).map(|from| Operand::Incoming { from, width: Width::Partial });
        plan.reduce(rank, earlier.into_iter().chain([Operand::Local(Span::input(0))]), sum);
        if rank < 3 {
            plan.send(rank + 1, rank + 1, sum);
        }
    });
    assert_fails_as(AllReduce, &ring, "ranks 0..3 with block 0 of rank 3, which is not the promised order");
    let mixed = compose(1, Cut::Even(2), |plan, _| {
        plan.reduce(0, [0, 1].map(Span::input).map(Operand::Local), Span::output(0))
    });
    assert_fails_as(AllReduce, &mixed, "combines different blocks");
}

#[test]
fn blocks_of_unequal_length_stay_apart() {
    let renumber = |cut| compose(2, cut, |plan, _| plan.copy(0, Span::input(0), Span::output(1)));
    assert_fails_as(AllReduce, &renumber(Cut::Even(2)), "may differ in length");
    assert_fails_as(AllToAllV, &renumber(Cut::Parts), "may differ in length");
    assert_fails_as(AllToAllV, &renumber(Cut::Even(2)), "need Cut::Parts");
    assert_fails_as(AllGatherV, &built_in(Algorithm::AllGatherDoubling, 16), "a span is one block");
    assert_fails_as(ReduceScatterV, &built_in(Algorithm::ReduceScatterHalving, 4), "only the rank's own");
}

#[test]
fn a_rank_that_can_finish_early_is_named() {
    let mut plans = built_in(Algorithm::Barrier, 16);
    for plan in &mut plans {
        plan.stages.iter_mut().for_each(|stage| stage.round = 0);
        plan.stages.sort_by_key(|stage| stage.action.destination().is_none());
    }
    assert_fails_as(Barrier, &plans, "rank 0: it can finish before rank 9 has begun");
}

#[test]
fn a_deadlock_on_shallow_links_is_named() {
    // In place, taking block 0 overwrites what the rank's second send has not yet had room for.
    let swap = compose(2, Cut::Even(2), |plan, rank| {
        for block in [rank, 1 - rank] {
            plan.send(0, 1 - rank, Span::input(block));
            plan.receive(0, 1 - rank, Span::output(1 - block));
        }
    });
    let goal = || Goal::new(|rank, block| Expected::Copy { rank: 1 - rank, block });
    assert_eq!(check(&swap, &goal()), Ok(()));
    assert_flaw(&swap, &goal().in_place(true), "rank 0, stage 1: it deadlocks");
}

fn number() -> impl Strategy<Value = usize> {
    prop_oneof![8 => 0..4usize, 1 => Just(usize::MAX), 1 => Just(usize::MAX / 2)]
}

fn span() -> impl Strategy<Value = Span> {
    let place = prop_oneof![Just(Place::Input), Just(Place::Output), number().prop_map(Place::Scratch)];
    (place, number(), number()).prop_map(|(place, first, blocks)| Span { place, first, blocks })
}

fn action() -> impl Strategy<Value = Action> {
    let incoming = number().prop_map(|from| Operand::Incoming { from, width: Width::Element });
    let operands = prop::collection::vec(prop_oneof![span().prop_map(Operand::Local), incoming], 0..4);
    prop_oneof![
        (number(), span()).prop_map(|(to, span)| Action::Send { to, span }),
        (number(), span()).prop_map(|(from, span)| Action::Receive { from, span }),
        (span(), span()).prop_map(|(from, into)| Action::Copy { from, into }),
        (operands, span()).prop_map(|(operands, into)| Action::Reduce { operands, into }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Every stage of these plans is needed, so another in its place must be refused, without a panic.
    #[test]
    fn any_replaced_stage_is_refused(rank in 0..10usize, index in 0..64usize, action in action()) {
        let mut plans = built_in(Algorithm::AllReduceHalving, 10);
        let stages = &mut plans[rank].stages;
        let index = index % stages.len();
        let original = std::mem::replace(&mut stages[index].action, action.clone());
        prop_assert_eq!(check(&plans, &Goal::of(AllReduce, 10, 0).unwrap()).is_ok(), original == action);
    }
}
