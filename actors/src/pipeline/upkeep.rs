//! A node's task, for what concerns all its NICs: deaths, and closed lanes that nobody comes back to.

use std::sync::Weak;
use std::time::Duration;

use tokio::sync::mpsc;

use super::node::Node;
use crate::nic::News;
use crate::observe;

/// A closed lane is remembered for a rank that has yet to make its call. One that has had no handle at
/// two sweeps in a row is forgotten: by default, every call that could pair with it has timed out.
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

/// `reported` has what the NICs see or hear of.
pub async fn run(node: Weak<Node>, mut reported: mpsc::UnboundedReceiver<News>) {
    let mut sweeps = tokio::time::interval_at(tokio::time::Instant::now() + SWEEP_INTERVAL, SWEEP_INTERVAL);
    loop {
        let news = tokio::select! {
            biased;
            news = reported.recv() => news,
            _ = sweeps.tick() => None,
        };
        let Some(node) = node.upgrade() else { return };
        match news {
            Some(News::Death(dead)) => spread_death(&node, dead),
            Some(News::Inquiry(peer)) => drop(tokio::spawn(observe::hear(node, peer))),
            None => sweep(&node),
        }
    }
}

/// Tells the neighbours once, for the sake of ranks that have no link to the dead one.
fn spread_death(node: &Node, dead: usize) {
    let mut turns = node.turns();
    if !node.graph_is_sparse()
        || dead >= node.world
        || dead == node.rank
        || turns.first_nic().deaths.contains(&dead)
    {
        return;
    }
    turns.first_nic().deaths.push(dead);
    node.bury(&mut turns, dead);
    for &port in &node.neighbours {
        turns[port].announce_death(dead);
        turns.flush(port);
    }
    turns.nics().for_each(|(_, nic)| nic.sleepers.wake_all());
}

fn sweep(node: &Node) {
    let lanes = node.lanes.lock();
    let mut turns = node.turns();
    for (_, nic) in turns.nics() {
        nic.ports.iter_mut().for_each(|port| port.channels.sweep(|lane| lanes.contains_key(&lane)));
    }
    drop(lanes);
}
