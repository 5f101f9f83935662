//! The job's ranks, and what follows from where they run. Every rank computes the same answers.

use std::collections::{HashMap, HashSet};

use fanfold_core::{Error, Result};

use super::contact::Contact;
use super::member::Member;

/// A world in which some transport connects every pair. Its methods take ranks of that world.
#[derive(Debug)]
pub(crate) struct Roster {
    members: Vec<Member>,
}

impl Roster {
    pub(super) fn new(members: Vec<Member>) -> Result<Self> {
        let roster = Self { members };
        // If any pair is stranded, then so is one with the first rank that lacks TCP, RDMA or both.
        let lacks = |tcp: bool, rdma: bool| {
            (roster.members.iter())
                .position(|member| (!tcp || !member.allows_tcp) && (!rdma || member.without_rdma.is_some()))
        };
        for rank in [lacks(true, true), lacks(true, false), lacks(false, true)].into_iter().flatten() {
            for peer in
                (0..roster.world()).filter(|&peer| peer != rank && roster.without_tcp(rank, peer).is_some())
            {
                roster
                    .obstacle_to_rdma(rank, peer)
                    .map_or(Ok(()), |why| roster.require_tcp(rank, peer, &why))?;
            }
        }
        Ok(roster)
    }

    /// One of two ranks that does not allow TCP.
    pub(super) fn without_tcp(&self, a: usize, b: usize) -> Option<usize> {
        [a, b].into_iter().find(|&rank| !self.members[rank].allows_tcp)
    }

    /// Fails if two ranks that cannot use RDMA have no other transport either.
    pub(super) fn require_tcp(&self, a: usize, b: usize, why_not_rdma: &str) -> Result<()> {
        let Some((rank, why_not_shm)) = self.without_tcp(a, b).zip(self.obstacle_to_shm(a, b)) else {
            return Ok(());
        };
        let problem = format!(
            "{why_not_shm}, {why_not_rdma}, and rank {rank} does not allow tcp: allow a transport that can \
             connect them, in FANFOLD_TRANSPORTS or wherever the transports were given"
        );
        Err(Error::NoTransport { rank: a.min(b), peer: a.max(b), problem })
    }

    /// Why two ranks will not even try RDMA, if they will not.
    pub(super) fn obstacle_to_rdma(&self, a: usize, b: usize) -> Option<String> {
        [a, b]
            .into_iter()
            .find_map(|rank| Some(format!("rank {rank} {}", self.members[rank].without_rdma.as_ref()?)))
    }

    /// Whether some pair uses TCP. Every rank is then in such a pair.
    pub(super) fn needs_tcp(&self) -> bool {
        (1..self.world()).any(|rank| !self.shares_memory(0, rank))
    }

    /// `contacts` is in rank order.
    pub(super) fn set_contacts(&mut self, contacts: Vec<Contact>) {
        self.members.iter_mut().zip(contacts).for_each(|(member, contact)| member.contact = Some(contact));
    }

    pub(super) fn shares_network(&self, a: usize, b: usize) -> bool {
        self.members[a].place.shares_network(&self.members[b].place)
    }

    pub fn world(&self) -> usize {
        self.members.len()
    }

    pub fn member(&self, rank: usize) -> &Member {
        &self.members[rank]
    }

    /// Otherwise they connect by TCP, which may then be upgraded to RDMA.
    pub fn shares_memory(&self, a: usize, b: usize) -> bool {
        self.members[a].memory_domain().is_some_and(|domain| Some(domain) == self.members[b].memory_domain())
    }

    /// Why two ranks do not use shared memory, if they do not.
    pub(super) fn obstacle_to_shm(&self, a: usize, b: usize) -> Option<String> {
        let without_shm =
            |rank: usize| Some(format!("rank {rank} {}", self.members[rank].without_shm.as_ref()?));
        if self.shares_memory(a, b) {
            None
        } else if self.members[a].place.kernel != self.members[b].place.kernel {
            Some("they are on different hosts".into())
        } else if let Some(why) = [a, b].into_iter().find_map(without_shm) {
            Some(why)
        } else {
            Some("they are in different network namespaces".into())
        }
    }

    /// For each rank, the lowest rank that it uses shared memory with, or else itself.
    pub fn memory_domains(&self) -> Vec<u32> {
        let mut lowest = HashMap::new();
        let domain = |(rank, member): (u32, &Member)| {
            member.memory_domain().map_or(rank, |domain| *lowest.entry(domain).or_insert(rank))
        };
        (0..).zip(&self.members).map(domain).collect()
    }

    /// Whether the ranks on this rank's kernel outnumber the cores that they may use between them, or
    /// those in its cgroup outnumber the cores of its quota. Takes time in proportion to the world.
    pub fn is_crowded(&self, rank: usize) -> bool {
        let own = &self.members[rank].place;
        let places = self.members.iter().map(|member| &member.place);
        let neighbours: Vec<_> = places.filter(|place| place.kernel == own.kernel).collect();
        let union = |word| neighbours.iter().filter_map(|place| place.cores.get(word)).fold(0, |a, b| a | b);
        let cores: u32 = (0..own.cores.len()).map(|word: usize| u64::count_ones(union(word))).sum();
        let sharing_quota = neighbours.iter().filter(|place| place.cgroup == own.cgroup).count();
        neighbours.len() > cores as usize || own.quota.is_some_and(|quota| sharing_quota > quota)
    }

    /// Whether the first rank of some host is crowded.
    pub fn any_host_is_crowded(&self) -> bool {
        let mut kernels = HashSet::new();
        (0..self.world()).any(|rank| kernels.insert(self.members[rank].place.kernel) && self.is_crowded(rank))
    }

    /// The number of lower ranks on this rank's kernel.
    pub(super) fn local_rank(&self, rank: usize) -> usize {
        let kernel = self.members[rank].place.kernel;
        self.members[..rank].iter().filter(|member| member.place.kernel == kernel).count()
    }
}
