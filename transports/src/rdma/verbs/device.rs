//! Devices, their protection domains, and the memory registered in those.

use std::ffi::{CStr, c_uint};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::sys::*;
use super::{Library, Owned, check, failure, library};

/// An open device.
pub struct Device {
    pub(super) library: &'static Library,
    pub(super) context: Owned<ibv_context>,
}

impl Device {
    /// Every device's name, and the device or why it cannot be used.
    pub fn open_all() -> io::Result<Vec<(String, io::Result<Self>)>> {
        let (library, mut count) = (library()?, 0);
        // SAFETY: the pointer is valid.
        let list = unsafe { (library.ibv_get_device_list)(&mut count) };
        if list.is_null() {
            let cause = io::Error::last_os_error();
            return Err(match cause.raw_os_error() {
                Some(libc::ENOSYS) => io::Error::other("the kernel has no RDMA support loaded"),
                _ => failure("list the RDMA devices", cause),
            });
        }
        let open = |index| {
            // SAFETY: the list has `count` devices, which last until it is freed.
            let (raw, device) = unsafe { (*list.add(index), **list.add(index)) };
            let name = CStr::from_bytes_until_nul(&device.name).unwrap_or_default().to_string_lossy();
            let context = match device.transport_type {
                IBV_TRANSPORT_IB => {
                    // SAFETY: as above, and a device that has been opened outlives the list.
                    Owned::new(unsafe { (library.ibv_open_device)(raw) }, library.ibv_close_device, "open it")
                }
                _ => Err(io::Error::other("it is neither InfiniBand nor RoCE")),
            };
            (name.into_owned(), context.map(|context| Self { library, context }))
        };
        let devices = (0..count as usize).map(open).collect();
        // SAFETY: the list is the library's, and is not used again.
        unsafe { (library.ibv_free_device_list)(list) };
        Ok(devices)
    }

    pub fn limits(&self) -> io::Result<ibv_device_attr> {
        let mut limits = ibv_device_attr::default();
        // SAFETY: both pointers are valid.
        check(unsafe { (self.library.ibv_query_device)(self.context.raw(), &mut limits) }, "query it")?;
        Ok(limits)
    }

    pub fn port(&self, number: u8) -> io::Result<ibv_port_attr> {
        let mut port = ibv_port_attr::default();
        // SAFETY: both pointers are valid.
        check(unsafe { (self.library.ibv_query_port)(self.context.raw(), number, &mut port) }, "query it")?;
        Ok(port)
    }

    /// The addresses of all ports, whose tables have `room` entries in all.
    pub fn gids(&self, room: usize) -> io::Result<Vec<ibv_gid_entry>> {
        let (mut gids, size) = (vec![ibv_gid_entry::default(); room], size_of::<ibv_gid_entry>());
        // SAFETY: it writes at most `room` entries of that size.
        let count = unsafe {
            (self.library._ibv_query_gid_table)(self.context.raw(), gids.as_mut_ptr(), room, 0, size)
        };
        check(count.min(0) as _, "read its addresses")?;
        gids.truncate(count as usize);
        Ok(gids)
    }

    /// A descriptor that is readable when there are events to [take](Self::take_events).
    pub fn events(&self) -> io::Result<OwnedFd> {
        // SAFETY: the context keeps its descriptor open.
        let events = unsafe { BorrowedFd::borrow_raw(self.operations().async_fd) };
        rustix::io::ioctl_fionbio(events, true)?;
        events.try_clone_to_owned()
    }

    /// Reads and acknowledges the events, and returns whether one says that no more completions will come.
    /// Any other trouble fails the requests that it concerns.
    pub fn take_events(&self) -> bool {
        let (mut event, mut is_fatal) = (ibv_async_event::default(), false);
        // SAFETY: both pointers are valid, and each event is acknowledged once.
        unsafe {
            while (self.library.ibv_get_async_event)(self.context.raw(), &mut event) == 0 {
                is_fatal |= matches!(event.event_type, IBV_EVENT_CQ_ERR | IBV_EVENT_DEVICE_FATAL);
                (self.library.ibv_ack_async_event)(&mut event);
            }
        }
        is_fatal
    }

    /// The table of the functions that the header defines inline.
    pub(super) fn operations(&self) -> &ibv_context {
        // SAFETY: the declared part of a context never changes.
        unsafe { self.context.object.as_ref() }
    }
}

/// A protection domain.
pub struct Domain {
    pub(super) domain: Owned<ibv_pd>,
    pub(super) device: Arc<Device>,
}

/// Memory to register.
#[derive(Clone, Copy)]
pub enum Pages<'a> {
    /// At an address of this process. With nvidia-peermem loaded, that may be a GPU's.
    At(u64),
    /// At an offset of a dmabuf.
    In(BorrowedFd<'a>, u64),
}

/// Registered memory. Once it has been dropped, the card no longer touches it under its keys.
pub struct Region {
    _region: Owned<ibv_mr>,
    _domain: Arc<Domain>,
    pub local_key: u32,
    pub remote_key: u32,
}

impl Domain {
    pub fn new(device: Arc<Device>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let domain = unsafe { (device.library.ibv_alloc_pd)(device.context.raw()) };
        let domain = Owned::new(domain, device.library.ibv_dealloc_pd, "make a protection domain")?;
        Ok(Arc::new(Self { domain, device }))
    }

    /// Pins `len` bytes, which work requests then find from the address `base` on.
    ///
    /// # Safety
    /// If `access` has remote rights, peers must be free to use them until the region is dropped.
    pub unsafe fn register(
        self: &Arc<Self>,
        pages: Pages<'_>,
        len: usize,
        base: u64,
        access: c_uint,
    ) -> io::Result<Region> {
        let (library, domain) = (self.device.library, self.domain.raw());
        let action = format!("register {len} bytes");
        // SAFETY: the kernel checks the range, and the caller vouches for the rights.
        let region = unsafe {
            match (pages, library.ibv_reg_dmabuf_mr) {
                (Pages::At(address), _) => {
                    (library.ibv_reg_mr_iova2)(domain, address as _, len, base, access)
                }
                (Pages::In(file, offset), Some(register)) => {
                    register(domain, offset, len, base, file.as_raw_fd(), access as _)
                }
                (Pages::In(..), None) => return Err(io::Error::other("it takes rdma-core 34 or later")),
            }
        };
        let region = Owned::new(region, library.ibv_dereg_mr, &action)?;
        // SAFETY: the library has just made it.
        let ibv_mr { lkey, rkey, .. } = unsafe { *region.raw() };
        Ok(Region { _region: region, _domain: self.clone(), local_key: lkey, remote_key: rkey })
    }
}
