//! Which ports this host has, and the address and MTU to use on each.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::verbs::sys::*;
use super::verbs::{Device, Route};

/// What ConnectX cards allow, and enough to fill a link with reads of a page each.
const MOST_READS: i32 = 16;

/// A port of an RDMA device of this host.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RdmaDevice {
    /// The device's name, such as `mlx5_0`, with `:PORT` if it has several ports.
    pub name: String,
    /// How Fanfold would use it, such as "RoCE v2, 192.0.2.1, MTU 4096, 100 Gb/s", or why it cannot.
    pub state: Result<String, String>,
}

/// The RDMA ports of this host, or why there are none.
pub fn rdma_devices() -> Result<Vec<RdmaDevice>, String> {
    let list = |(name, port): Found| RdmaDevice { name, state: port.map(|port| port.profile.describe()) };
    Ok(survey()?.into_iter().map(list).collect())
}

/// A port that is up and has an address.
pub struct Port {
    pub device: Arc<Device>,
    pub limits: ibv_device_attr,
    pub number: u8,
    gid_index: u8,
    pub profile: Profile,
}

/// What a peer is told about a port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    pub is_roce: bool,
    pub gid: [u8; 16],
    pub lid: u16,
    pub needs_gid: bool,
    pub mtu: u32,
    pub reads: u8,
    pub megabits: u32,
}

impl Profile {
    fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.gid).to_canonical()
    }

    /// Whether the two speak the same protocol.
    pub fn suits(&self, other: &Self) -> bool {
        (self.is_roce, self.ip().is_ipv4()) == (other.is_roce, other.ip().is_ipv4())
    }

    /// Whether they have the same subnet prefix, taken to be 24 bits in IPv4.
    pub fn shares_subnet(&self, other: &Self) -> bool {
        let bytes = if self.ip().is_ipv4() { 15 } else { 8 };
        self.gid[..bytes] == other.gid[..bytes]
    }

    fn describe(&self) -> String {
        let place = match self.is_roce {
            true => format!("RoCE v2, {}", self.ip()),
            false => format!("InfiniBand, LID {}", self.lid),
        };
        let mtu_bytes = 256 << self.mtu.saturating_sub(IBV_MTU_256);
        format!("{place}, MTU {mtu_bytes}, {} Gb/s", f64::from(self.megabits) / 1e3)
    }
}

impl Port {
    pub fn route_to(&self, remote: &Profile) -> Route {
        let own = &self.profile;
        let is_global = own.needs_gid || remote.needs_gid || !own.shares_subnet(remote);
        Route {
            port: self.number,
            gid_index: is_global.then_some(self.gid_index),
            remote_gid: remote.gid,
            remote_lid: remote.lid,
            mtu: own.mtu.min(remote.mtu),
            reads: own.reads.min(remote.reads),
        }
    }
}

/// A name, and its port or why that cannot be used.
pub type Found = (String, Result<Port, String>);

/// Never empty, and in the order of the names.
pub fn survey() -> Result<Vec<Found>, String> {
    let mut found = Vec::new();
    for (name, device) in Device::open_all().map_err(|cause| cause.to_string())? {
        match device.and_then(|device| ports_of(&name, Arc::new(device))) {
            Ok(ports) => found.extend(ports),
            Err(cause) => found.push((name, Err(cause.to_string()))),
        }
    }
    found.sort_by(|(a, _), (b, _)| a.cmp(b));
    if found.is_empty() { Err("libibverbs finds no device".into()) } else { Ok(found) }
}

fn ports_of(name: &str, device: Arc<Device>) -> io::Result<Vec<Found>> {
    let limits = device.limits()?;
    let ports =
        (1..=limits.phys_port_cnt).map(|number| device.port(number)).collect::<io::Result<Vec<_>>>()?;
    let gids = device.gids(ports.iter().map(|port| port.gid_tbl_len as usize).sum())?;
    let examine = |(number, port): (u8, &ibv_port_attr)| {
        let name = if ports.len() == 1 { name.to_owned() } else { format!("{name}:{number}") };
        let gid = match best_gid(&gids, number) {
            _ if port.state != IBV_PORT_ACTIVE => return (name, Err("its link is down".into())),
            None => return (name, Err("it has no RoCE v2 address".into())),
            Some(gid) => gid,
        };
        let is_roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
        let profile = Profile {
            name: name.clone(),
            is_roce,
            gid: bytemuck::cast(gid.gid),
            lid: port.lid,
            needs_gid: is_roce || port.flags & IBV_QPF_GRH_REQUIRED != 0,
            mtu: port.active_mtu,
            reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(0, MOST_READS) as u8,
            megabits: megabits(port),
        };
        (name, Ok(Port { device: device.clone(), limits, number, gid_index: gid.gid_index as u8, profile }))
    };
    Ok((1..).zip(&ports).map(examine).collect())
}

/// RoCE v1 cannot be routed, and nor can the link-local address that every interface has.
fn best_gid(gids: &[ibv_gid_entry], port: u8) -> Option<&ibv_gid_entry> {
    let is_usable = |gid: &&ibv_gid_entry| {
        gid.port_num == port.into() && gid.gid_type != IBV_GID_TYPE_ROCE_V1 && gid.gid_index <= u8::MAX.into()
    };
    gids.iter().filter(is_usable).min_by_key(|gid| {
        match Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(gid.gid)).to_canonical() {
            IpAddr::V4(ip) => (ip.is_link_local(), false, gid.gid_index),
            IpAddr::V6(ip) => (ip.is_unicast_link_local(), true, gid.gid_index),
        }
    })
}

/// Width and speed are each one bit of a set.
fn megabits(port: &ibv_port_attr) -> u32 {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const LANE_MEGABITS: [u32; 8] = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let look_up = |table: &[u32], bit: u8| table.get(bit.trailing_zeros() as usize).copied().unwrap_or(0);
    look_up(&LANES, port.active_width) * look_up(&LANE_MEGABITS, port.active_speed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_routable_roce_v2_address_of_the_port_is_chosen() {
        let table = [
            (1, 1, "fe80::1"),
            (1, 2, "fe80::1"),
            (1, 2, "2001:db8::1"),
            (2, 2, "::ffff:192.0.2.9"),
            (1, 1, "::ffff:192.0.2.1"),
            (1, 2, "::ffff:192.0.2.1"),
        ];
        let entry = |(gid_index, (port_num, gid_type, ip)): (u32, (u32, u32, &str))| {
            let gid = bytemuck::cast(ip.parse::<Ipv6Addr>().unwrap().octets());
            ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex: 0 }
        };
        let gids: Vec<_> = (0..).zip(table).map(entry).collect();
        let chosen = [1, 2, 5, 6].map(|count| best_gid(&gids[..count], 1).map(|gid| gid.gid_index));
        assert_eq!(chosen, [None, Some(1), Some(2), Some(5)]);
    }
}
