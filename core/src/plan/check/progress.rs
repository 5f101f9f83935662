//! Shows that the plans finish even if each link holds a single message.
//!
//! A rank makes its sends in order, and its other stages in order. A send waits for all earlier stages
//! and for room on its link. Another stage waits for its messages, and goes ahead of a send that has
//! no room unless it would overwrite that send's data. Without that, two ranks could not even exchange
//! two chunks.
//!
//! One chunk proves any number. The pipeline sends and takes messages in one order, by step and then
//! by round, so the earliest round left unfinished has its links to itself, as it does here.

use rustc_hash::FxHashSet;

use super::{Flaw, Goal};
use crate::plan::Plan;

/// The stages that a rank has yet to run, last first.
struct Backlog {
    sends: Vec<usize>,
    others: Vec<usize>,
}

pub(super) fn check(plans: &[Plan], goal: &Goal<'_>) -> Result<(), Flaw> {
    let backlog = |plan: &Plan| {
        let is_send = |&index: &usize| plan.stages[index].action.destination().is_some();
        let (sends, others) = (0..plan.stages.len()).rev().partition(is_send);
        Backlog { sends, others }
    };
    let mut backlogs: Vec<_> = plans.iter().map(backlog).collect();
    let mut full_links = FxHashSet::default();
    let mut awake: Vec<_> = (0..plans.len()).collect();
    while let Some(rank) = awake.pop() {
        let Backlog { sends, others } = &mut backlogs[rank];
        let action = |index: usize| &plans[rank].stages[index].action;
        loop {
            if let Some(&send) = sends.last()
                && others.last().is_none_or(|&other| other > send)
                && let Some(to) = action(send).destination()
                && full_links.insert((rank, to))
            {
                sends.pop();
                awake.push(to);
            } else if let Some(&other) = others.last()
                && action(other).sources().all(|from| full_links.contains(&(from, rank)))
                && let Some(into) = action(other).writes()
                && let unsent = sends.iter().rev().take_while(|&&send| send < other)
                && !unsent
                    .flat_map(|&send| action(send).reads())
                    .any(|span| span.overlaps(into, goal.in_place))
            {
                others.pop();
                for from in action(other).sources() {
                    full_links.remove(&(from, rank));
                    awake.push(from);
                }
            } else {
                break;
            }
        }
    }
    // Every message was shown to be sent, so a rank can be stuck only behind some send.
    for (rank, backlog) in backlogs.iter().enumerate() {
        if let Some(&send) = backlog.sends.last()
            && backlog.others.last().is_none_or(|&other| other > send)
        {
            let problem = "it deadlocks if a link holds one message: move it to a round of its own";
            return Err(Flaw::in_stage(rank, send, problem.into()));
        }
    }
    Ok(())
}
