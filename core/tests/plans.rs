//! Every built-in plan passes the checker, and the chosen ones move as little as they should.

use std::collections::BTreeSet;

use fanfold_core::plan::{Action, Algorithm, Goal, Plan, Planner, Topology, check, neighbours};
use fanfold_core::{Collective, DataType, Description};

fn hosts_of(size: usize, world: usize) -> Planner {
    Planner::new(Topology::new((0..world).map(|rank| (rank / size) as u32).collect()))
}

fn plans(planner: &Planner, algorithm: Algorithm, root: usize) -> Vec<Plan> {
    (0..planner.topology().world()).map(|rank| planner.plan(algorithm, rank, root)).collect()
}

fn chosen(planner: &Planner, kind: Collective, bytes: usize) -> Algorithm {
    planner.choose(&Description::new(kind, DataType::F32, bytes / 4))
}

fn peers(plan: &Plan) -> BTreeSet<usize> {
    plan.stages.iter().filter_map(|stage| stage.action.destination()).collect()
}

/// Checks each algorithm against the strictest kind it serves, once for each distinct set of plans.
fn check_all(planners: &[Planner], roots: &[usize], algorithms: impl IntoIterator<Item = Algorithm>) {
    let world = planners[0].topology().world();
    for algorithm in algorithms {
        let kind =
            *Collective::ALL.iter().rfind(|&&kind| Algorithm::serving(kind).contains(&algorithm)).unwrap();
        for &root in if kind.is_rooted() { roots } else { &[0] } {
            let mut checked = Vec::new();
            for planner in planners {
                let plans = plans(planner, algorithm, root);
                if checked.contains(&plans) {
                    continue;
                }
                if let Err(flaw) = check(&plans, &Goal::of(kind, world, root).unwrap()) {
                    panic!("{algorithm:?} with root {root} on {:?}: {flaw}", planner.topology());
                }
                checked.push(plans);
            }
        }
    }
}

fn check_worlds(worlds: impl Iterator<Item = usize>) {
    for world in worlds {
        let dealt = Planner::new(Topology::new((0..world).map(|rank| (rank * rank % 5) as u32).collect()));
        let planners: Vec<_> =
            [2, 4, 16].map(|size| hosts_of(size, world)).into_iter().chain([dealt]).collect();
        let roots = if world <= 16 { (0..world).collect() } else { vec![world / 3, world - 1] };
        check_all(&planners, &roots, Algorithm::ALL.iter().copied());
    }
}

#[test]
fn odd_worlds_up_to_65_pass_the_checker() {
    check_worlds((1..=65).step_by(2));
}

#[test]
fn even_worlds_up_to_64_pass_the_checker() {
    check_worlds((2..=64).step_by(2));
}

#[test]
fn every_algorithm_passes_the_checker_on_200_ranks() {
    check_all(&[hosts_of(8, 200)], &[197], Algorithm::ALL.iter().copied());
}

#[test]
fn logarithmic_algorithms_pass_the_checker_up_to_1024_ranks() {
    use Algorithm::*;
    // These have a stage for every pair of ranks, which is millions.
    let quadratic =
        [ReduceScatterDirect, ReduceScatterHalving, AllGatherDirect, AllToAllDirect, AllToAllRelay];
    for world in [513, 1023, 1024] {
        let algorithms = Algorithm::ALL.iter().copied().filter(|algorithm| !quadratic.contains(algorithm));
        check_all(&[hosts_of(8, world)], &[world - 1], algorithms);
    }
}

#[test]
fn algorithms_keep_to_the_fixed_graph_unless_they_say_otherwise() {
    assert!(Algorithm::serving(Collective::AllReduce).iter().all(|algorithm| !algorithm.leaves_graph(1000)));
    for world in (1..=40).chain([64, 255]) {
        for planner in [1, 2, 4].map(|size| hosts_of(size, world)) {
            for &algorithm in Algorithm::ALL.iter().filter(|algorithm| !algorithm.leaves_graph(world)) {
                for (rank, plan) in plans(&planner, algorithm, world - 1).iter().enumerate() {
                    assert_eq!(
                        peers(plan),
                        neighbours(rank, world).collect(),
                        "{algorithm:?}, {rank} of {world}"
                    );
                }
            }
        }
    }
    assert_eq!(neighbours(1000, 1024).count(), 7 + 7);
}

#[test]
fn two_ranks_take_one_round_and_one_message_each_way() {
    for planner in [hosts_of(1, 2), hosts_of(2, 2)] {
        for &kind in Collective::ALL.iter().filter(|&&kind| kind != Collective::Custom) {
            for (bytes, root) in [(0, 0), (8, 1), (1 << 17, 0), (1 << 34, 1)] {
                for plan in plans(&planner, chosen(&planner, kind, bytes), root) {
                    assert!(plan.stages.iter().all(|stage| stage.round == 0), "{kind:?}: {plan:?}");
                    assert_eq!(plan.stages.iter().filter_map(|stage| stage.action.destination()).count(), 1);
                }
            }
        }
    }
}

#[test]
fn two_ranks_halve_a_middling_all_reduce_only_on_shared_memory() {
    let choice = |host_size| chosen(&hosts_of(host_size, 2), Collective::AllReduce, 1 << 20);
    assert_eq!([choice(2), choice(1)], [Algorithm::AllReduceHalving, Algorithm::AllReduceExchange]);
}

/// The most that any host sends to the others in a large call, in whole buffers.
fn busiest_nic(kind: Collective, hosts: usize, size: usize) -> f64 {
    let world = hosts * size;
    let planner = hosts_of(size, world);
    let mut sent = vec![0.0; hosts];
    for (rank, plan) in plans(&planner, chosen(&planner, kind, 64 << 20), 1).iter().enumerate() {
        for stage in &plan.stages {
            if let Action::Send { to, span } = stage.action
                && to / size != rank / size
            {
                sent[rank / size] += span.blocks as f64 / plan.cut.blocks(world) as f64;
            }
        }
    }
    sent.into_iter().fold(0.0, f64::max)
}

#[test]
fn large_calls_send_the_least_possible_between_hosts() {
    for (hosts, size) in [(2, 2), (4, 1), (2, 8), (4, 4), (16, 8)] {
        let others = (hosts - 1) as f64 / hosts as f64;
        for (kind, least) in [
            (Collective::AllReduce, 2.0 * others),
            (Collective::ReduceScatter, others),
            (Collective::AllGather, others),
            (Collective::Broadcast, 1.0),
        ] {
            assert_eq!(busiest_nic(kind, hosts, size), least, "{kind:?} on {hosts} hosts of {size}");
        }
    }
    assert_eq!(busiest_nic(Collective::AllReduce, 128, 8), 2.0 * 127.0 / 128.0);
    // The figure that the book gives for a world that is not a power of two.
    assert_eq!(busiest_nic(Collective::AllReduce, 3, 8), 2.5);
}

#[test]
fn small_calls_on_a_cluster_take_few_messages() {
    let planner = hosts_of(8, 1024);
    assert_eq!(chosen(&planner, Collective::AllReduce, 1024), Algorithm::AllReduceHierarchy);
    for &kind in Collective::ALL.iter().filter(|kind| !kind.is_variable() && **kind != Collective::Custom) {
        let plan = planner.plan(chosen(&planner, kind, 8), 0, 0);
        assert_eq!(peers(&plan), neighbours(0, 1024).collect(), "{kind:?}");
    }
}

#[test]
fn the_choice_ignores_a_digest_of_counts() {
    let planner = hosts_of(8, 64);
    for &kind in Collective::ALL.iter().filter(|kind| kind.is_variable()) {
        for digest in [0, 1, usize::MAX] {
            assert_eq!(
                [planner.choose(&Description::new(kind, DataType::F64, digest))],
                Algorithm::serving(kind)
            );
        }
    }
}

#[test]
fn descriptions_travel_and_print() {
    let mut lines = Vec::new();
    for &kind in Collective::ALL {
        let mut call = Description::new(kind, DataType::Bf16, 255);
        call.root = 3;
        assert_eq!(Description::from_words(call.to_words()), Some(call));
        lines.push(call.to_string());
    }
    for line in [
        "barrier",
        "all_reduce(255 x bf16, Sum)",
        "reduce(255 x bf16, Sum, root 3)",
        "all_gather(255 x bf16)",
        "gather_v(bf16, counts with digest 00000000000000ff, root 3)",
    ] {
        assert!(lines.iter().any(|printed| printed == line), "{line} is not in {lines:?}");
    }
}
