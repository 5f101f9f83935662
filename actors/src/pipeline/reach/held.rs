//! A grant, as its holder has it.

use std::sync::Arc;

use fanfold_core::memory::{Buffers, Side};
use fanfold_core::{DataType, Error, Result, ViewMut, WindowError};

use super::granted::{Granted, HolderId};
use super::place::{Place, copy};
use super::request::{Atomic, Verb, Voucher};
use super::runs::{Pages, Runs};
use super::staging::OnDevice;
use super::there::There;
use super::visit::Doorway;
use super::{Party, Reach, WORD};
use crate::gpu::DeviceRegion;
use crate::pipeline::Node;
use crate::pipeline::stepper::QUOTA_BYTES;

/// The caller's end of a put or a get.
pub enum Local<'a> {
    /// The input for a put, and the output for a get.
    Host(Buffers<'a>),
    /// Memory of a GPU.
    Device(DeviceRegion),
}

/// Which way data moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the window.
    Put,
    /// From it.
    Get,
}

impl Direction {
    /// The source and the target.
    fn order<T>(self, local: T, window: T) -> (T, T) {
        if self == Self::Put { (local, window) } else { (window, local) }
    }

    pub(super) fn side(self) -> Side {
        self.order(Side::Input, Side::Output).0
    }
}

impl Local<'_> {
    /// Its size.
    pub fn len_bytes(&self, direction: Direction) -> usize {
        match self {
            Self::Host(buffers) => buffers.len(direction.side()),
            Self::Device(region) => region.len_bytes(),
        }
    }

    pub(super) fn place(&mut self, direction: Direction) -> Place<'_> {
        match self {
            Self::Host(buffers) => {
                let (input, output) = buffers.views();
                Place::Host(direction.order(input.into(), output.into()).0)
            }
            Self::Device(region) => Place::Device(OnDevice::new(region.clone(), None)),
        }
    }
}

enum Owner {
    /// This rank, or this process through no node at all.
    Here(Arc<Granted>, Option<HolderId>),
    There(Box<There>),
}

/// A holder's side of a grant.
pub struct Held {
    /// Present if the window is mapped here.
    mapped: Option<(Doorway, Pages)>,
    len_bytes: usize,
    is_writable: bool,
    owner: Owner,
}

impl Held {
    /// Opens the grant that `voucher` names, whose owner is `party`.
    pub async fn open(node: &Arc<Node>, party: Party, voucher: Voucher, dtype: DataType) -> Result<Self> {
        let reach = Reach::of(node);
        node.check_rank(voucher.owner).map_err(|_| WindowError::Foreign)?;
        if voucher.owner == node.rank() {
            let granted = reach.find(node.rank(), voucher)?;
            granted.claim(None)?.pool.check_type(dtype)?;
            return Self::here(granted, Some((reach.issuer, node.rank())));
        }
        let mut there = There::new(node, party, voucher);
        let (len_bytes, is_writable, mapped) =
            there.open(dtype).await.map_err(|cause| there.party.blame(cause))?;
        Ok(Self { mapped, len_bytes, is_writable, owner: Owner::There(there.into()) })
    }

    /// The owner's own way to a grant.
    pub fn own(granted: Arc<Granted>) -> Result<Self> {
        Self::here(granted, None)
    }

    fn here(granted: Arc<Granted>, holder: Option<HolderId>) -> Result<Self> {
        let mapped = granted.doorway(holder)?.map(|doorway| (doorway, granted.pages.clone()));
        let (len_bytes, is_writable) = (granted.len_bytes(), granted.is_writable);
        Ok(Self { mapped, len_bytes, is_writable, owner: Owner::Here(granted, holder) })
    }

    /// The size of the grant.
    #[inline]
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// The owner's node and rank, unless it is this one.
    pub fn owner(&self) -> Option<(&Node, usize)> {
        let Owner::There(there) = &self.owner else { return None };
        Some((&there.node, there.party.rank))
    }

    /// The `len` bytes at `at` and the way to them, if they are few, mapped and on one page.
    #[inline(always)]
    fn at_hand(&self, at: usize, len: usize) -> Option<(&Doorway, ViewMut<'_>)> {
        let (doorway, pages) = self.mapped.as_ref()?;
        let (_, rest) = pages.find(at).filter(|(_, rest)| len <= rest.len.min(QUOTA_BYTES))?;
        Some((doorway, doorway.window.view_mut().part(rest.offset, len)))
    }

    /// Does a put or a get of all of `buffers` if that takes one short copy, and returns whether it did.
    #[inline(always)]
    pub fn transfer_at_once(&self, direction: Direction, buffers: &mut Buffers<'_>, at: usize) -> bool {
        let Some((doorway, window)) = self.at_hand(at, buffers.len(direction.side())) else { return false };
        let (input, output) = buffers.views();
        let done = match direction {
            Direction::Put if self.is_writable => doorway.try_enter().map(|_pass| window.write(input)),
            Direction::Put => None,
            Direction::Get => doorway.try_read(|| output.write(*window)),
        };
        done.is_some()
    }

    /// Moves data between `local_runs` of `local` and `runs` of the grant, which lie inside and are as long.
    pub async fn transfer(
        &self,
        direction: Direction,
        mut local: Local<'_>,
        local_runs: Runs,
        runs: Runs,
    ) -> Result<()> {
        if direction == Direction::Put && !self.is_writable {
            return Err(WindowError::ReadOnly.into());
        }
        let mut copy_with = async |window: Place<'_>, runs: Runs, doorway: Option<&Doorway>| {
            let place = local.place(direction);
            let (source, target) = direction.order((&place, local_runs.cursor()), (&window, runs.cursor()));
            copy(source, target, runs.bytes(), || doorway.map(Doorway::enter).transpose()).await
        };
        match (&self.mapped, &self.owner) {
            (Some((doorway, pages)), _) => {
                copy_with(Place::Host(doorway.window), pages.translate(runs), Some(doorway)).await
            }
            (None, Owner::Here(granted, holder)) => {
                let (claim, runs) = granted.locate(*holder, runs, direction == Direction::Put)?;
                let window = claim.on_device().expect("host memory is mapped");
                // Or the future would keep the pages if it were leaked.
                drop(claim);
                copy_with(Place::Device(window), runs, None).await
            }
            (None, Owner::There(there)) => there.transfer(direction, local, local_runs, runs).await,
        }
        .map_err(|cause| self.blame(cause))
    }

    /// Applies `atomic` to the word at `at` if it is mapped and still granted.
    #[inline(always)]
    pub fn change_at_once(&self, at: usize, atomic: Atomic) -> Option<u64> {
        let (doorway, pages) = self.mapped.as_ref().filter(|_| self.is_writable)?;
        let (_, rest) = pages.find(at).filter(|(_, rest)| rest.len >= WORD)?;
        let _pass = doorway.try_enter()?;
        doorway.window.word(rest.offset).map(|word| atomic.apply(word))
    }

    /// Applies `atomic` to the word at `at`, or has the owner do so.
    pub async fn change(&self, at: usize, atomic: Atomic) -> Result<u64> {
        if let Some(before) = self.change_at_once(at, atomic) {
            return Ok(before);
        }
        match &self.owner {
            Owner::Here(granted, holder) => granted.change(*holder, at, atomic).await,
            Owner::There(there) => {
                there.ask_for_word(Verb::Atomic(at, atomic)).await.map_err(|cause| self.blame(cause))
            }
        }
    }

    /// Gives the owner a notice.
    pub async fn notify(&self, value: u64) -> Result<()> {
        match &self.owner {
            Owner::Here(granted, holder) => granted.notify(holder.ok_or_else(no_holder)?, value, || ()),
            Owner::There(there) => {
                there.ask_for_word(Verb::Notify(value)).await.map(drop).map_err(|cause| self.blame(cause))
            }
        }
    }

    /// Gives the grant up.
    pub async fn finish(&self) -> Result<()> {
        match &self.owner {
            Owner::Here(granted, holder) => granted.dismiss(holder.ok_or_else(no_holder)?, None, || ()),
            Owner::There(there) => {
                there.ask_for_word(Verb::Finish).await.map(drop).map_err(|cause| self.blame(cause))
            }
        }
    }

    fn blame(&self, cause: Error) -> Error {
        match &self.owner {
            Owner::Here(..) => cause,
            Owner::There(there) => there.party.blame(cause),
        }
    }
}

fn no_holder() -> Error {
    Error::Unsupported {
        problem: "only the holder of a ticket can notify or finish, not the grant's owner".into(),
    }
}
