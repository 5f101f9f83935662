use super::*;
use crate::join::member::{Member, Place};
use crate::join::roster::Roster;

fn member(kernel: u128, network: u64, cores: u64) -> Member {
    let place = Place { kernel, network, cores: vec![0, cores], cgroup: 0, quota: None };
    Member { id: 0, without_shm: None, without_rdma: None, allows_tcp: true, contact: None, place }
}

#[test]
fn shared_memory_needs_one_kernel_and_one_network_namespace() {
    let mut members = vec![member(1, 1, 1), member(2, 1, 1), member(1, 2, 1), member(1, 1, 1)];
    let roster = Roster::new(members.clone()).unwrap();
    assert_eq!(roster.memory_domains(), [0, 1, 2, 0]);
    assert_eq!([1, 2, 3].map(|peer| roster.shares_memory(0, peer)), [false, false, true]);
    assert_eq!([0, 1, 2, 3].map(|rank| roster.local_rank(rank)), [0, 0, 1, 2]);
    assert_eq!(roster.obstacle_to_shm(0, 2).unwrap(), "they are in different network namespaces");

    members[3].allows_tcp = false;
    assert!(Roster::new(members.clone()).is_ok(), "they may yet find a rail");
    members[1].without_rdma = Some("does not allow rdma".into());
    let error = Roster::new(members).unwrap_err();
    assert_says(
        &error,
        "rank 1 and rank 3: they are on different hosts, rank 1 does not allow rdma, and rank 3",
    );
}

#[test]
fn a_roster_is_refused_exactly_if_some_pair_has_no_transport() {
    let kind = |bits: u32| Member {
        without_shm: (bits & 1 != 0).then(String::new),
        without_rdma: (bits & 2 != 0).then(String::new),
        allows_tcp: bits & 4 != 0,
        ..member((bits >> 3 & 1).into(), 1, 1)
    };
    let is_stranded = |a: &Member, b: &Member| {
        let shares_memory = a.memory_domain().is_some() && a.memory_domain() == b.memory_domain();
        !(shares_memory
            || a.allows_tcp && b.allows_tcp
            || a.without_rdma.is_none() && b.without_rdma.is_none())
    };
    for world in 0..1 << 16 {
        let members = [0, 4, 8, 12].map(|shift| kind(world >> shift));
        let expected = (0..4).any(|a| (0..a).any(|b| is_stranded(&members[a], &members[b])));
        assert_eq!(Roster::new(members.to_vec()).is_err(), expected, "{world:04x}");
    }
}

#[test]
fn ranks_are_crowded_by_their_masks_or_their_quota() {
    let crowded = |members: &[Member]| Roster::new(members.to_vec()).unwrap().is_crowded(0);
    assert!(!crowded(&[member(1, 1, 0b01), member(1, 2, 0b10), member(2, 1, 0b01)]));
    assert!(crowded(&[member(1, 1, 0b01), member(1, 2, 0b01), member(2, 1, 0b10)]));

    let mut pods = [member(1, 1, 0xff), member(1, 1, 0xff)];
    pods[0].place.quota = Some(1);
    assert!(crowded(&pods));
    pods[1].place.cgroup = 1;
    assert!(!crowded(&pods));
}
