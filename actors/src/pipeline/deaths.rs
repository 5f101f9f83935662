//! Spreads the news of a rank's death to the ranks that have no link to it.

use std::sync::Weak;

use tokio::sync::mpsc;

use super::node::Node;

/// Each NIC reports the deaths that it sees or hears of, and this tells all the node's neighbours once.
pub async fn spread(node: Weak<Node>, mut reported: mpsc::UnboundedReceiver<usize>) {
    while let (Some(dead), Some(node)) = (reported.recv().await, node.upgrade()) {
        let mut turns = node.turns();
        if dead >= node.world || dead == node.rank || turns.first_nic().deaths.contains(&dead) {
            continue;
        }
        turns.first_nic().deaths.push(dead);
        node.bury(&mut turns, dead);
        for &port in &node.neighbours {
            turns[port].announce_death(dead);
            turns.flush(port);
        }
        turns.nics().for_each(|(_, nic)| nic.sleepers.wake_all());
    }
}
