//! The two sides of working straight on another process's heap.
//!
//! A **visitor** maps the owner's heap, and passes a [`Gate`] there for each copy. The owner must know
//! when a visitor that is inside a gate has died. The end of their link does not show that, since a
//! process can close it while another of its threads is copying. So the visitor holds a lock on one
//! byte of the heap's file, its **token**, which the kernel lets go of only after the last thread.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use fanfold_core::memory::{Buffers, Gate, HostBytes, MappedFile, Pass, Side, heap_file};
use fanfold_core::{Error, Result, WindowError};
use fanfold_transports::Unforked;
use parking_lot::Mutex;

use super::place::Bytes;
use super::runs::Run;

/// Gates are allocated a page at a time.
const GATES_PER_PAGE: usize = 4096 / size_of::<Gate>();

/// Sets or tests the lock on byte `token`, and returns its type as the kernel left it.
fn lock(file: BorrowedFd<'_>, command: libc::c_int, token: u64) -> io::Result<libc::c_int> {
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    let mut lock = libc::flock { l_type, l_whence, l_start: token as _, l_len: 1, l_pid: 0 };
    // SAFETY: both commands take a pointer to this structure.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}

/// A peer's heap, as its visitor has it.
pub struct Visit {
    heap: Mutex<MappedFile>,
    _lock: Unforked<File>,
    pub token: u64,
    /// Why the owner is no longer there.
    pub gone: OnceLock<Error>,
}

impl Visit {
    pub fn new(heap: OwnedFd) -> io::Result<Self> {
        // A lock belongs to an opening of the file, and all the owner's peers share the one it sent.
        let file = File::options().write(true).open(format!("/proc/self/fd/{}", heap.as_raw_fd()))?;
        let (file, token) = (Unforked::new(file), fanfold_core::random_id() >> 2);
        lock(file.as_fd(), libc::F_OFD_SETLK, token)?;
        Ok(Self { heap: Mutex::new(MappedFile::new(heap)?), _lock: file, token, gone: OnceLock::new() })
    }

    /// The way to the owner's `window`, through its gate at offset `gate` of the heap.
    pub fn doorway(self: Arc<Self>, window: Run, gate: u64, key: u64) -> io::Result<Doorway> {
        let mut heap = self.heap.lock();
        let gate = heap.address(gate, size_of::<Gate>())?.cast::<Gate>();
        let start = heap.address(window.offset as u64, window.len)?;
        drop(heap);
        if !gate.is_aligned() {
            return Err(io::Error::other("its gate is not aligned"));
        }
        // SAFETY: the mapping lasts as long as the visit, and the bytes are written only inside the gate.
        // A read outside it counts only if the gate was still open afterwards.
        let window = unsafe { Bytes::from_raw(start, window.len) };
        Ok(Doorway { gate: GatePointer(gate), key, window, visit: Some(self) })
    }
}

#[derive(Clone, Copy)]
struct GatePointer(NonNull<Gate>);

// SAFETY: a gate is all atomics.
unsafe impl Send for GatePointer {}
// SAFETY: as for `Send`.
unsafe impl Sync for GatePointer {}

impl GatePointer {
    #[inline(always)]
    fn get(&self) -> &Gate {
        // SAFETY: any bytes are a gate, and its page is not freed while its visitor holds the token.
        unsafe { self.0.as_ref() }
    }
}

/// A holder's way to a window that it has mapped.
pub struct Doorway {
    gate: GatePointer,
    key: u64,
    /// The grant's pages of it may be touched during [`Self::enter`], and read in [`Self::try_read`].
    pub window: Bytes<'static>,
    /// `None` for this process's own heap.
    visit: Option<Arc<Visit>>,
}

impl Doorway {
    #[inline(always)]
    fn gone(&self) -> Option<&Error> {
        self.visit.as_ref()?.gone.get()
    }

    #[cold]
    fn refusal(&self) -> Error {
        self.gone().cloned().unwrap_or(WindowError::Revoked.into())
    }

    #[inline(always)]
    pub fn try_enter(&self) -> Option<Pass<'_>> {
        self.gone().is_none().then(|| self.gate.get().enter(self.key)).flatten()
    }

    pub fn enter(&self) -> Result<Pass<'_>> {
        self.try_enter().ok_or_else(|| self.refusal())
    }

    /// Runs `read`, and says whether the grant was open throughout. That spares the exchange of entering.
    #[inline(always)]
    pub fn try_read(&self, read: impl FnOnce()) -> Option<()> {
        // This process's own references may be in use on pages that are back.
        let Some(visit) = &self.visit else { return self.try_enter().map(|_pass| read()) };
        let gate = self.gate.get();
        (gate.is_open(self.key) && visit.gone.get().is_none()).then(read).filter(|()| gate.is_open(self.key))
    }

    /// Fails unless the grant has been open all along.
    pub fn check(&self) -> Result<()> {
        self.try_read(|| ()).ok_or_else(|| self.refusal())
    }
}

/// One visitor's gates, as the owner has them. It may try a gate long after its grant has ended, so they
/// are used again for it alone.
#[derive(Default)]
pub struct Visitor {
    /// `None` for this process.
    token: Option<u64>,
    gates: Mutex<Gates>,
}

#[derive(Default)]
struct Gates {
    pages: Vec<HostBytes>,
    /// Each with its offset in the heap.
    free: Vec<(GatePointer, u64)>,
}

/// Every visitor that may still hold its token.
static VISITORS: Mutex<Vec<Arc<Visitor>>> = Mutex::new(Vec::new());

impl Visitor {
    /// The visitor with this token, or this process itself.
    pub fn find(token: Option<u64>) -> Arc<Self> {
        let mut visitors = VISITORS.lock();
        if let Some(known) = visitors.iter().find(|visitor| visitor.token == token) {
            return known.clone();
        }
        // Looking only when the list is full keeps the cost of it constant for each visitor.
        if visitors.len() == visitors.capacity() {
            visitors.retain(|visitor| !visitor.has_left());
        }
        let visitor = Arc::new(Self { token, ..Self::default() });
        visitors.push(visitor.clone());
        visitor
    }

    fn has_left(&self) -> bool {
        let test = |token| heap_file().and_then(|heap| lock(heap.as_fd(), libc::F_OFD_GETLK, token));
        self.token.is_some_and(|token| test(token).is_ok_and(|held| held == libc::F_UNLCK))
    }

    /// Opens a gate for `key`.
    pub fn admit(self: Arc<Self>, key: u64) -> Result<Entrance> {
        let mut gates = self.gates.lock();
        let Gates { pages, free } = &mut *gates;
        if free.is_empty() {
            let mut page = HostBytes::zeroed(GATES_PER_PAGE, size_of::<Gate>())?;
            let mut bytes = Buffers::in_place(page.borrow_mut(0..page.len()));
            let offset = bytes.heap_offset(Side::Output).expect("fresh bytes are in the heap");
            let page_view = bytes.views().1;
            free.extend((0..page_view.len()).step_by(size_of::<Gate>()).filter_map(|at| {
                Some((GatePointer(NonNull::new(page_view.skip(at).as_mut_ptr())?.cast()), offset + at as u64))
            }));
            pages.push(page);
        }
        let (gate, offset) = free.pop().expect("a page has gates");
        drop(gates);
        gate.get().open(key);
        Ok(Entrance { gate, offset, key, visitor: self })
    }
}

/// The owner's side of the gate of one grant. It is dropped only once it is [clear](Self::is_clear).
pub struct Entrance {
    gate: GatePointer,
    pub offset: u64,
    key: u64,
    visitor: Arc<Visitor>,
}

impl Entrance {
    pub fn shut(&self) {
        self.gate.get().shut();
    }

    /// Whether the visitor can no longer be inside, now that the gate is shut.
    pub fn is_clear(&self) -> bool {
        self.gate.get().is_empty() || self.visitor.has_left()
    }

    pub fn is_for(&self, token: Option<u64>) -> bool {
        self.visitor.token == token
    }

    /// This process's own way in.
    ///
    /// # Safety
    /// The grant's pages of `window` must stay claimed until this entrance is clear.
    pub unsafe fn doorway(&self, window: Bytes<'_>) -> Doorway {
        assert!(self.is_for(None), "only this process's gates last as long as it does");
        // SAFETY: the bytes are touched only inside the gate, and the caller keeps them that long.
        let window = unsafe { std::mem::transmute::<Bytes<'_>, Bytes<'static>>(window) };
        Doorway { gate: self.gate, key: self.key, window, visit: None }
    }
}

impl Drop for Entrance {
    fn drop(&mut self) {
        self.visitor.gates.lock().free.push((self.gate, self.offset));
    }
}
