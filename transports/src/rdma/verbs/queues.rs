//! Completion queues, and reliably connected queue pairs.

use std::ffi::{c_int, c_uint};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::sys::*;
use super::{Device, Domain, Owned, check};

/// Cards do not say how much they can inline, and refuse a queue pair that asks for more. The first
/// fills four 64-byte blocks of a ConnectX send queue.
const INLINE_BYTES: [u32; 3] = [220, 96, 0];
/// 4.096 µs × 2¹⁶ = 268 ms for each try, so a dead rail is given up after about two seconds.
const ACK_TIMEOUT: u8 = 16;
/// Soft-RoCE takes 7 to mean for ever.
const RETRIES: u8 = 6;
/// Credits rule out an unready receiver, so meeting one is a fault of the rail.
const UNREADY_RETRIES: u8 = 0;
/// Enough for any routed RoCE network.
const HOP_LIMIT: u8 = 64;

/// A completion queue, and the channel on which it reports that it is no longer empty.
pub struct Completions {
    queue: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    device: Arc<Device>,
}

impl Completions {
    pub fn new(device: Arc<Device>, entries: usize) -> io::Result<Arc<Self>> {
        let (library, context) = (device.library, device.context.raw());
        // SAFETY: the context is open.
        let channel = unsafe { (library.ibv_create_comp_channel)(context) };
        let channel = Owned::new(channel, library.ibv_destroy_comp_channel, "make a completion channel")?;
        // SAFETY: so is the channel, and every device has vector 0.
        let queue = unsafe { (library.ibv_create_cq)(context, entries as _, null_mut(), channel.raw(), 0) };
        let queue = Owned::new(queue, library.ibv_destroy_cq, "make a completion queue")?;
        let completions = Self { queue, channel, device };
        rustix::io::ioctl_fionbio(&completions, true)?;
        Ok(Arc::new(completions))
    }

    pub fn resize(&self, entries: usize) -> io::Result<()> {
        // SAFETY: the queue exists.
        let code = unsafe { (self.device.library.ibv_resize_cq)(self.queue.raw(), entries as _) };
        check(code, "enlarge the completion queue")
    }

    /// Takes as many completions as there are and fit.
    #[inline]
    pub fn poll<'a>(&self, room: &'a mut [MaybeUninit<ibv_wc>]) -> io::Result<&'a [ibv_wc]> {
        let poll = self.device.operations().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        room.fill(MaybeUninit::zeroed());
        // SAFETY: it writes at most that many entries.
        let count = unsafe { poll(self.queue.raw(), room.len() as _, room.as_mut_ptr().cast()) };
        check(count.min(0), "poll the completion queue")?;
        // SAFETY: all of them are initialised.
        Ok(unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), count as usize) })
    }

    /// Asks for one event, at the next completion.
    pub fn arm(&self) -> io::Result<()> {
        let request = self.device.operations().req_notify_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue exists.
        check(unsafe { request(self.queue.raw(), 0) }, "arm the completion queue")
    }

    /// Reads and acknowledges the channel's events, and returns whether there were any.
    pub fn take_events(&self) -> bool {
        let (library, mut queue, mut context, mut count) = (self.device.library, null_mut(), null_mut(), 0);
        // SAFETY: the channel does not block, and has events of this queue only.
        unsafe {
            while (library.ibv_get_cq_event)(self.channel.raw(), &mut queue, &mut context) == 0 {
                count += 1;
            }
            (library.ibv_ack_cq_events)(self.queue.raw(), count);
        }
        count > 0
    }
}

impl AsFd for Completions {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open, and never changes it.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) }
    }
}

/// What the other end must know of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    number: u32,
    /// Random, so that packets for an earlier queue pair with this number are not taken for its own.
    first_packet: u32,
}

/// The way from a local port to a remote one.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub port: u8,
    /// The index of the local GID, unless the LID alone finds the remote port.
    pub gid_index: Option<u8>,
    pub remote_gid: [u8; 16],
    pub remote_lid: u16,
    pub mtu: c_uint,
    /// How many reads may be under way, which both ends must agree on.
    pub reads: u8,
}

/// A queue pair. Once it has been dropped, the card neither sends nor receives for it.
pub struct QueuePair {
    pair: Owned<ibv_qp>,
    domain: Arc<Domain>,
    _completions: Arc<Completions>,
    pub address: Address,
    pub inline_bytes: usize,
}

impl QueuePair {
    /// Makes one that has room for so many requests, and lets the other end use `access`.
    pub fn new(
        domain: &Arc<Domain>,
        completions: &Arc<Completions>,
        port: u8,
        [sends, receives]: [usize; 2],
        access: c_uint,
    ) -> io::Result<Self> {
        let (library, queue) = (domain.device.library, completions.queue.raw());
        let create = |max_inline_data| {
            let (max_send_wr, max_recv_wr) = (sends.max(1) as u32, receives.max(1) as u32);
            let cap =
                ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge: 2, max_recv_sge: 1, max_inline_data };
            let mut wanted = ibv_qp_init_attr {
                send_cq: queue,
                recv_cq: queue,
                cap,
                qp_type: IBV_QPT_RC,
                ..<_>::default()
            };
            // SAFETY: the domain and the queue exist, and the result keeps them.
            let pair = unsafe { (library.ibv_create_qp)(domain.domain.raw(), &mut wanted) };
            Ok((Owned::new(pair, library.ibv_destroy_qp, "make a queue pair")?, max_inline_data as usize))
        };
        let [most, less, none] = INLINE_BYTES;
        let (pair, inline_bytes) =
            create(most).or_else(|_: io::Error| create(less)).or_else(|_| create(none))?;
        // SAFETY: the library has just made it.
        let number = unsafe { (*pair.raw()).qp_num };
        let address = Address { number, first_packet: u32::from_le_bytes(crate::rdma::random()?) >> 8 };
        let pair =
            Self { pair, domain: domain.clone(), _completions: completions.clone(), address, inline_bytes };
        let init =
            ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num: port, qp_access_flags: access, ..<_>::default() };
        pair.modify(init, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)?;
        Ok(pair)
    }

    /// On RoCE this blocks until the next hop has been found, for up to a second.
    pub fn connect(&self, route: &Route, remote: Address) -> io::Result<()> {
        let grh = ibv_global_route {
            dgid: bytemuck::cast(route.remote_gid),
            sgid_index: route.gid_index.unwrap_or(0),
            hop_limit: HOP_LIMIT,
            ..<_>::default()
        };
        let (dlid, is_global) = (route.remote_lid, route.gid_index.is_some().into());
        let receiving = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: ibv_ah_attr { grh, dlid, is_global, port_num: route.port, ..<_>::default() },
            path_mtu: route.mtu,
            dest_qp_num: remote.number,
            rq_psn: remote.first_packet,
            max_dest_rd_atomic: route.reads,
            min_rnr_timer: 1,
            ..<_>::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        self.modify(receiving, path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)?;
        let sending = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            sq_psn: self.address.first_packet,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: UNREADY_RETRIES,
            max_rd_atomic: route.reads,
            ..<_>::default()
        };
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(sending, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Has it accept nothing more. What it has accepted is then in the completion queue.
    pub fn stop(&self) -> io::Result<()> {
        self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..<_>::default() }, 0)
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        let modify = self.domain.device.library.ibv_modify_qp;
        // SAFETY: both pointers are valid.
        check(
            unsafe { modify(self.pair.raw(), &mut attributes, mask | IBV_QP_STATE) },
            "connect a queue pair",
        )
    }

    /// Posts all the requests with one doorbell.
    ///
    /// # Safety
    /// Their lists must be valid, and the card free to use that memory until they complete.
    #[inline]
    pub unsafe fn send(&self, requests: &mut [ibv_send_wr]) -> io::Result<()> {
        let post = self.domain.device.operations().post_send.ok_or(io::ErrorKind::Unsupported)?;
        let first = chain(requests, |request| &mut request.next);
        // SAFETY: the chain lies in the slice, and the caller vouches for the rest.
        check(unsafe { post(self.pair.raw(), first, &mut null_mut()) }, "post a request")
    }

    /// Posts `COUNT` receives that take only the immediate value of a write.
    pub fn receive<const COUNT: usize>(&self, id: u64) -> io::Result<()> {
        let post = self.domain.device.operations().post_recv.ok_or(io::ErrorKind::Unsupported)?;
        let mut requests =
            [ibv_recv_wr { wr_id: id, sg_list: std::ptr::dangling(), ..<_>::default() }; COUNT];
        let first = chain(&mut requests, |request| &mut request.next);
        // SAFETY: the chain lies in the array, and names no memory.
        check(unsafe { post(self.pair.raw(), first, &mut null_mut()) }, "post a receive")
    }
}

/// Links the requests in order, and returns the first.
#[inline]
fn chain<T>(requests: &mut [T], next: impl Fn(&mut T) -> &mut *mut T) -> *mut T {
    requests.iter_mut().rfold(null_mut(), |following, request| {
        *next(request) = following;
        request
    })
}
