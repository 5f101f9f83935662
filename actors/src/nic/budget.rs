//! How much a link may carry that no call has asked for.
//!
//! A conversation's first bytes are paid from the sender's budget, and the receiver releases them when
//! its call has ended. Every frame reports what has been released. Anything more needs a grant.

/// Budgets count in these, so the smallest message is also charged for its bookkeeping.
pub const UNIT_BYTES: u64 = 256;

#[derive(Debug)]
pub struct Budget {
    capacity: u32,
    /// Wrapping totals of this end's budget.
    spent: u32,
    refunded: u32,
    /// Wrapping totals of the peer's.
    released: u32,
    reported: u32,
    /// The units of the peer's that conversations hold.
    held: u32,
    /// The peer found its budget short, and has not been told of a release since.
    peer_is_short: bool,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let capacity = (bytes as u64 / UNIT_BYTES).min(u16::MAX.into()) as u32;
        Self { capacity, spent: 0, refunded: 0, released: 0, reported: 0, held: 0, peer_is_short: false }
    }

    /// The most that one conversation may take, which leaves room for others.
    #[inline]
    pub fn share_bytes(&self) -> u64 {
        u64::from(self.capacity / 2) * UNIT_BYTES
    }

    /// The units to charge for a conversation of `bytes`, or none if the budget is short.
    #[inline]
    pub fn quote(&self, bytes: u64) -> u16 {
        let units = bytes.min(self.share_bytes()).div_ceil(UNIT_BYTES) as u32;
        let left = self.capacity.saturating_sub(self.spent.wrapping_sub(self.refunded));
        if units <= left { units as u16 } else { 0 }
    }

    /// Records that a frame went out with this charge and with [`Self::released`].
    #[inline]
    pub fn sent(&mut self, charge: u16) {
        self.spent = self.spent.wrapping_add(charge.into());
        self.reported = self.released;
    }

    /// Returns whether that is news.
    #[inline]
    pub fn refund(&mut self, released_by_peer: u32) -> bool {
        std::mem::replace(&mut self.refunded, released_by_peer) != released_by_peer
    }

    #[inline]
    pub fn release(&mut self, units: u32) {
        self.released = self.released.wrapping_add(units);
    }

    /// Counts a charge to a conversation, and returns whether any budget could have paid it.
    #[inline]
    pub fn hold(&mut self, charge: u16) -> bool {
        self.held += u32::from(charge);
        self.held <= u16::MAX.into()
    }

    #[inline]
    pub fn release_held(&mut self, units: u32) {
        self.held -= units;
        self.release(units);
    }

    #[inline]
    pub fn released(&self) -> u32 {
        self.released
    }

    pub fn note_peer_is_short(&mut self) {
        self.peer_is_short = true;
    }

    /// Whether to send a frame only to report releases. Never unasked: a frame that reaches a process
    /// that has exited makes its kernel discard the TCP data that it had yet to send.
    #[inline]
    pub fn take_credit_due(&mut self) -> bool {
        let due = self.peer_is_short && self.released != self.reported;
        self.peer_is_short &= !due;
        due
    }
}
