//! The parts of `<infiniband/verbs.h>` that are used, under their C names.
//!
//! A field whose name starts with `_` only takes up room. A test compares all the others, and every
//! constant, with the header.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_uint, c_void};

/// A field after `=` is called that in C, where it lies in a union or an inner struct.
macro_rules! structs {
    ($($name:ident { $($field:ident $(= $path:literal)?: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// Each struct's name and size, and each field's name, offset and size.
        #[cfg(test)]
        pub const STRUCTS: &[(&str, usize, &[(&str, usize, usize)])] = &[$((
            stringify!($name),
            size_of::<$name>(),
            &[$((
                [$($path,)? stringify!($field)][0],
                std::mem::offset_of!($name, $field),
                size_of::<$type>(),
            )),*],
        )),*];
    };
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

pub type ibv_pd = c_void;
pub type ibv_cq = c_void;

type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
type ReqNotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
type Post<Request> = unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int;

/// The structs that only the library allocates, of which only the start is declared.
#[cfg(test)]
pub const PARTIAL: [&str; 3] = ["ibv_device", "ibv_context", "ibv_qp"];

structs! {
    ibv_device {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [u8; 64],
    }
    ibv_context {
        device: *mut ibv_device,
        _before_poll: [usize; 11],
        poll_cq = "ops.poll_cq": Option<PollCq>,
        req_notify_cq = "ops.req_notify_cq": Option<ReqNotifyCq>,
        _before_post: [usize; 12],
        post_send = "ops.post_send": Option<Post<ibv_send_wr>>,
        post_recv = "ops.post_recv": Option<Post<ibv_recv_wr>>,
        _after_post: [usize; 5],
        cmd_fd: c_int,
        async_fd: c_int,
    }
    ibv_async_event {
        element: usize,
        event_type: c_uint,
    }
    ibv_qp {
        _owners: [usize; 6],
        handle: u32,
        qp_num: u32,
    }
    ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }
    ibv_mr {
        _owners_and_range: [usize; 4],
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    ibv_device_attr {
        _identity: [u64; 12],
        _model: [u32; 4],
        max_qp_wr: c_int,
        _before_cqe: [c_int; 4],
        max_cqe: c_int,
        _before_reads: [c_int; 2],
        max_qp_rd_atom: c_int,
        _between_reads: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _other_limits: [c_int; 16],
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    ibv_port_attr {
        state: c_uint,
        max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        _flags_and_counters: [u32; 4],
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        _subnet: [u8; 5],
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
        // Newer libraries write one more field.
        _newer: [u32; 3],
    }
    ibv_gid_entry {
        gid: [u64; 2],
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }
    ibv_global_route {
        dgid: [u64; 2],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    ibv_qp_attr {
        qp_state: c_uint,
        cur_qp_state: c_uint,
        path_mtu: c_uint,
        path_mig_state: c_uint,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }
    ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *const ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        imm_data: u32,
        remote_addr = "wr.rdma.remote_addr": u64,
        rkey = "wr.rdma.rkey": u32,
        _other_operations: [u64; 9],
    }
    ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *const ibv_sge,
        num_sge: c_int,
    }
    ibv_wc {
        wr_id: u64,
        status: c_uint,
        opcode: c_uint,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        _sender: [u32; 5],
    }
}

constants! {
    IBV_TRANSPORT_IB: c_int = 0;
    IBV_PORT_ACTIVE: c_uint = 4;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_QPF_GRH_REQUIRED: u8 = 1;
    IBV_GID_TYPE_ROCE_V1: u32 = 1;
    IBV_MTU_256: c_uint = 1;
    IBV_QPT_RC: c_uint = 2;

    IBV_QPS_INIT: c_uint = 1;
    IBV_QPS_RTR: c_uint = 2;
    IBV_QPS_RTS: c_uint = 3;
    IBV_QPS_ERR: c_uint = 6;

    IBV_QP_STATE: c_int = 1;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_QP_AV: c_int = 1 << 7;
    IBV_QP_PATH_MTU: c_int = 1 << 8;
    IBV_QP_TIMEOUT: c_int = 1 << 9;
    IBV_QP_RETRY_CNT: c_int = 1 << 10;
    IBV_QP_RNR_RETRY: c_int = 1 << 11;
    IBV_QP_RQ_PSN: c_int = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    IBV_QP_DEST_QPN: c_int = 1 << 20;

    IBV_ACCESS_LOCAL_WRITE: c_uint = 1;
    IBV_ACCESS_REMOTE_WRITE: c_uint = 1 << 1;
    IBV_ACCESS_REMOTE_READ: c_uint = 1 << 2;
    IBV_ACCESS_RELAXED_ORDERING: c_uint = 1 << 20;

    IBV_WR_RDMA_WRITE: c_uint = 0;
    IBV_WR_RDMA_WRITE_WITH_IMM: c_uint = 1;
    IBV_WR_RDMA_READ: c_uint = 4;
    IBV_SEND_SIGNALED: c_uint = 1 << 1;
    IBV_SEND_INLINE: c_uint = 1 << 3;

    IBV_EVENT_CQ_ERR: c_uint = 0;
    IBV_EVENT_DEVICE_FATAL: c_uint = 8;

    IBV_WC_SUCCESS: c_uint = 0;
    IBV_WC_RETRY_EXC_ERR: c_uint = 12;
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;
    use std::process::Command;

    use super::*;

    #[test]
    #[ignore = "needs the header of libibverbs-dev: tests/rdma/run"]
    fn the_layouts_and_constants_are_the_headers() {
        let mut source = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
        let mut check = |claim: String| writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
        for &(name, size, fields) in STRUCTS {
            let relation = match name {
                "ibv_port_attr" => "<=",
                _ if PARTIAL.contains(&name) => ">=",
                _ => "==",
            };
            check(format!("sizeof(struct {name}) {relation} {size}"));
            for (field, offset, size) in fields.iter().filter(|(field, ..)| !field.starts_with('_')) {
                check(format!("offsetof(struct {name}, {field}) == {offset}"));
                check(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
            }
        }
        CONSTANTS.iter().for_each(|(name, value)| check(format!("{name} == {value}")));

        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("layouts.c");
        std::fs::write(&file, source).unwrap();
        let compiled = Command::new("cc").arg("-fsyntax-only").arg(&file).output().unwrap();
        assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
    }
}
