//! A turn of each of a rank's NIC actors at once.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;

use crate::actor::{Actor, Turn};
use crate::nic::{Nic, Port, Woken};

/// Shared memory, and the network.
pub const NICS: usize = 2;

pub type Nics = [Option<Arc<Actor<Nic>>>; NICS];

/// Where the port of a peer is. It lasts as long as the node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortId {
    pub nic: u32,
    pub index: u32,
}

/// Turns are always taken in the same order, so two holders cannot wait for each other.
pub struct Turns<'a> {
    turns: [Option<Turn<'a, Nic>>; NICS],
    /// Another thread has been waiting, and gets the next turn.
    pub hand_over: bool,
}

impl<'a> Turns<'a> {
    #[inline(always)]
    pub fn take([first, second]: &'a Nics) -> Self {
        Self {
            turns: [first.as_ref().map(|nic| nic.turn()), second.as_ref().map(|nic| nic.turn())],
            hand_over: false,
        }
    }

    #[inline]
    pub fn nic(&mut self, nic: u32) -> &mut Nic {
        self.turns[nic as usize].as_mut().expect("a node has the NICs that its peers are on")
    }

    /// The node's NIC, if it has just one.
    #[inline(always)]
    pub fn only_nic(&mut self) -> Option<&mut Nic> {
        match &mut self.turns {
            [Some(nic), None] | [None, Some(nic)] => Some(nic),
            _ => None,
        }
    }

    /// The NIC that keeps what concerns them all.
    pub fn first_nic(&mut self) -> &mut Nic {
        self.nic(self.turns[0].is_none().into())
    }

    /// Each NIC that the node has, with its number.
    #[inline]
    pub fn nics(&mut self) -> impl Iterator<Item = (usize, &mut Turn<'a, Nic>)> {
        self.turns.iter_mut().enumerate().filter_map(|(number, turn)| Some((number, turn.as_mut()?)))
    }

    #[inline]
    pub fn flush(&mut self, port: PortId) {
        self.nic(port.nic).flush(port.index as usize);
    }

    /// Whether a call is to be woken when the turns end.
    #[inline]
    pub fn have_woken(&self) -> bool {
        self.turns.iter().flatten().any(|nic| !nic.sleepers.woken.is_empty())
    }

    #[cold]
    fn end_slowly(&mut self) {
        let mut woken = Woken::new();
        for mut turn in self.turns.iter_mut().filter_map(Option::take) {
            woken.extend(turn.sleepers.woken.drain(..));
            if self.hand_over {
                turn.hand_over();
            }
        }
        woken.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Turns<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.hand_over || self.have_woken() {
            self.end_slowly();
        }
    }
}

impl Index<PortId> for Turns<'_> {
    type Output = Port;

    #[inline]
    fn index(&self, port: PortId) -> &Port {
        let nic = self.turns[port.nic as usize].as_ref().expect("a node has the NICs that its peers are on");
        &nic.ports[port.index as usize]
    }
}

impl IndexMut<PortId> for Turns<'_> {
    #[inline]
    fn index_mut(&mut self, port: PortId) -> &mut Port {
        &mut self.nic(port.nic).ports[port.index as usize]
    }
}
