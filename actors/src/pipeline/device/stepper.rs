//! Runs a program on a GPU, in the order and on the chunks of the host's [`Stepper`](super::super::stepper).
//!
//! A stage only submits its work, and the next one begins at once unless it touches the same memory. So
//! one chunk is downloaded while an earlier one is on the network and a third is being reduced.

use arrayvec::ArrayVec;
use fanfold_core::memory::Side;
use fanfold_core::plan::{MAX_OPERANDS, Place, Span};
use fanfold_core::{ReduceOp, Result, View, ViewMut, Width};
use smallvec::{SmallVec, smallvec};

use super::buffers::DeviceBuffers;
use super::conduit::{Conduit, Mapped};
use super::launches::{Footprint, Launches, Mark};
use super::paths::{Path, Paths, Worst};
use super::staged::{Staged, idle_bytes};
use crate::gpu::{self, DeviceRegion, PinnedChunk, Reduce};
use crate::pipeline::call::Job;
use crate::pipeline::cursor::{Cursor, Places, STEPS_IN_FLIGHT};
use crate::pipeline::layout::Layout;
use crate::pipeline::program::{Op, Operand, Program};
use crate::pipeline::stepper::QUOTA_BYTES;
use crate::pipeline::ticket::Ticket;
use crate::pipeline::turns::Turns;

/// The bytes of all blocks in one chunk when no data leaves the GPUs. A launch costs as much as moving a
/// few MiB between them, and no cache is there to stay in.
const MAPPED_CHUNK_BYTES: usize = 16 << 20;
/// The same when some of it crosses PCIe, where a launch costs as much as a few hundred KiB.
const STAGED_CHUNK_BYTES: usize = 4 << 20;

/// The contiguous pieces of a span, in order.
type Pieces = SmallVec<[DeviceRegion; 1]>;

pub struct DeviceStepper<'a> {
    cursor: Cursor,
    stages: Stages<'a>,
}

struct Stages<'a> {
    places: Places<'a>,
    op: ReduceOp,
    factor: Option<u64>,
    /// One for each seat.
    conduits: Vec<Conduit>,
    scratch: Option<DeviceRegion>,
    /// How many of the stage's operands have signalled.
    signalled: usize,
    /// The stage's result, if that is on its way to an output on the host.
    landing: Option<(PinnedChunk, Mark)>,
}

/// What a stage works with during one poll.
struct Tools<'t, 'n, 'a> {
    turns: &'t mut Turns<'n>,
    ticket: &'t Ticket<'t>,
    buffers: &'t mut DeviceBuffers<'a>,
    launches: &'t mut Launches,
    moved: &'t mut usize,
}

impl<'a> DeviceStepper<'a> {
    pub fn start(
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        program: &'a Program,
        job: &Job<'a>,
        paths: &Paths,
    ) -> Self {
        let (dtype, blocks) = (job.dtype, program.cut.blocks(ticket.lane.node.world));
        let chunk_bytes = match paths.worst {
            Worst::Unknown => 0,
            Worst::Staged => STAGED_CHUNK_BYTES,
            Worst::Mapped => MAPPED_CHUNK_BYTES,
        };
        let block_len = chunk_bytes / blocks.next_power_of_two() / dtype.size_at(Width::Partial);
        let longest_block = program.longest_block(dtype).max(block_len);
        let places = Places { program, layout: Layout::new(program.cut, job.shape, longest_block), dtype };
        let conduit = |(index, path): (usize, &Path)| {
            let (port, seat) = ticket.seat(index);
            if path.offer.is_some() {
                return Conduit::Mapped(Mapped::new(&mut turns[port], seat, path.is_abroad));
            }
            places.expect(&mut turns[port], seat, &program.traffic[index]);
            Conduit::Staged(Staged::default())
        };
        let conduits = paths.paths.iter().enumerate().map(conduit).collect();
        let (op, factor) = (job.description.op, job.factor);
        let stages = Stages { places, op, factor, conduits, scratch: None, signalled: 0, landing: None };
        Self { cursor: Cursor::new(program, 0), stages }
    }

    /// Returns whether the call has finished.
    pub fn advance(
        &mut self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        buffers: &mut DeviceBuffers<'_>,
        launches: &mut Launches,
        moved: &mut usize,
    ) -> Result<bool> {
        let Self { cursor, stages } = self;
        for (conduit, (port, seat)) in stages.conduits.iter_mut().zip(ticket.seats()) {
            *moved += conduit.pump(&mut turns[port], seat, launches);
        }
        // Sending must not use up the quota, or a fast link would keep this rank from receiving.
        let mut worked = 0;
        let mut tools = Tools { turns, ticket, buffers, launches, moved: &mut worked };
        while let Some((op, chunk)) = cursor.current(&stages.places, tools.turns, ticket)
            && *tools.moved < QUOTA_BYTES
            && stages.visit(&mut tools, op, chunk)?
        {
            cursor.pass(&stages.places, chunk);
            *tools.moved += 1;
        }
        *moved += worked;
        if cursor.current(&stages.places, turns, ticket).is_some() || !launches.is_idle() {
            return Ok(false);
        }
        let mut is_over = true;
        for (conduit, (port, seat)) in stages.conduits.iter_mut().zip(ticket.seats()) {
            is_over &= conduit.finish(&mut turns[port], seat, moved);
        }
        Ok(is_over && ticket.is_delivered(turns))
    }
}

impl Stages<'_> {
    /// Submits a stage's work on one chunk, and returns false if that has to wait.
    fn visit(&mut self, tools: &mut Tools<'_, '_, '_>, op: &Op, chunk: usize) -> Result<bool> {
        let (program, span) = (self.places.program, op.span());
        if self.places.bytes(span, chunk) == 0 {
            return Ok(chunk != 0 || self.signal(tools, op));
        }
        match *op {
            Op::Send { seat, stable, .. } => {
                let has_room =
                    self.conduits[seat].held() < STEPS_IN_FLIGHT * program.traffic[seat].outgoing.len();
                Ok(has_room
                    && self.send(tools, seat, span, stable[usize::from(tools.buffers.in_place)], chunk)?)
            }
            _ if self.landing.is_some() => Ok(self.land(tools, span, chunk)),
            Op::Receive { seat, .. } => {
                self.store(tools, op, &[Operand::Incoming { seat, width: program.width(span) }], chunk)
            }
            Op::Copy { from, .. } | Op::Scale { from, .. } => {
                self.store(tools, op, &[Operand::Local(from)], chunk)
            }
            Op::Reduce { ref operands, .. } => self.store(tools, op, operands, chunk),
        }
    }

    fn signal(&mut self, tools: &mut Tools<'_, '_, '_>, op: &Op) -> bool {
        let mut receive = |conduits: &mut [Conduit], index: usize| {
            let (port, seat) = tools.ticket.seat(index);
            let has_arrived = conduits[index].receive_signal(&mut tools.turns[port], seat);
            *tools.moved += usize::from(has_arrived);
            has_arrived
        };
        match *op {
            Op::Send { seat, .. } => self.conduits[seat].send_signal(),
            Op::Receive { seat, .. } => return receive(&mut self.conduits, seat),
            Op::Copy { .. } | Op::Scale { .. } => {}
            Op::Reduce { ref operands, .. } => {
                for operand in &operands[self.signalled..] {
                    if matches!(*operand, Operand::Incoming { seat, .. } if !receive(&mut self.conduits, seat))
                    {
                        return false;
                    }
                    self.signalled += 1;
                }
                self.signalled = 0;
            }
        }
        true
    }

    fn send(
        &mut self,
        tools: &mut Tools<'_, '_, '_>,
        seat: usize,
        span: Span,
        is_stable: bool,
        chunk: usize,
    ) -> Result<bool> {
        let (on_device, mut footprint) = (self.pieces(tools.buffers, span, chunk)?, Footprint::default());
        on_device.iter().for_each(|pieces| footprint.add(pieces, false));
        if !tools.launches.admits(&footprint) {
            return Ok(false);
        }
        let (gpu, bytes) = (tools.buffers.gpu.clone(), self.places.bytes(span, chunk));
        let pack = |launches: &mut Launches, pieces: Pieces, packed: DeviceRegion| -> Result<Mark> {
            Ok(launches.push(gpu.copy(&pairs(&pieces, &[packed])?)?, footprint))
        };
        match (on_device, &mut self.conduits[seat]) {
            (None, Conduit::Staged(staged)) => {
                staged.push(Some(gather(&self.places, tools, span, chunk)?), Mark::default());
            }
            (Some(pieces), Conduit::Staged(staged)) => {
                let block = gpu.pinned(bytes)?;
                let filled = pack(tools.launches, pieces, block.whole())?;
                staged.push(Some(block), filled);
            }
            (Some(pieces), Conduit::Mapped(mapped)) if is_stable && pieces.len() == 1 => {
                mapped.lend(pieces[0].clone(), Mark::default())
            }
            (Some(pieces), Conduit::Mapped(mapped)) => {
                let block = gpu.scratch(bytes)?;
                mapped.lend(block.clone(), pack(tools.launches, pieces, block)?);
            }
            (None, Conduit::Mapped(_)) => unreachable!("a rank with a buffer on the host makes no offer"),
        }
        Ok(true)
    }

    /// Submits a stage that writes, once all its operands are there.
    fn store(
        &mut self,
        tools: &mut Tools<'_, '_, '_>,
        op: &Op,
        operands: &[Operand],
        chunk: usize,
    ) -> Result<bool> {
        let (Places { program, dtype, .. }, into) = (self.places, op.span());
        let (bytes, width) = (self.places.bytes(into, chunk), program.width(into));
        let (mut sources, mut footprint) =
            (ArrayVec::<Option<Pieces>, MAX_OPERANDS>::new(), Footprint::default());
        let mut have_arrived = true;
        for operand in operands {
            sources.push(match *operand {
                Operand::Local(span) => {
                    self.pieces(tools.buffers, span, chunk)?.inspect(|pieces| footprint.add(pieces, false))
                }
                Operand::Incoming { seat: index, width: sent } => {
                    let ((port, seat), gpu) = (tools.ticket.seat(index), &tools.buffers.gpu);
                    let len = bytes / dtype.size_at(width) * dtype.size_at(sent);
                    let block =
                        self.conduits[index].peek((&mut tools.turns[port], seat), gpu, len, tools.moved)?;
                    have_arrived &= block.is_some();
                    block.map(|block| smallvec![block])
                }
            });
        }
        let target = self.pieces(tools.buffers, into, chunk)?.inspect(|pieces| footprint.add(pieces, true));
        if let (Op::Copy { .. }, [Some(source)], Some(target)) = (op, &sources[..], &target)
            && source[0].address() == target[0].address()
        {
            return Ok(true);
        }
        if !(have_arrived && tools.launches.admits(&footprint)) {
            return Ok(false);
        }

        let mut found = ArrayVec::<(Pieces, Width), MAX_OPERANDS>::new();
        for (source, operand) in sources.into_iter().zip(operands) {
            found.push(match (source, *operand) {
                (source, Operand::Incoming { width, .. }) => (source.unwrap_or_default(), width),
                (Some(pieces), Operand::Local(span)) => (pieces, program.width(span)),
                (None, Operand::Local(span)) => {
                    (smallvec![gather(&self.places, tools, span, chunk)?.whole()], Width::Element)
                }
            });
        }
        let (target, landing) = match target {
            Some(pieces) => (pieces, None),
            None => tools.buffers.gpu.pinned(bytes).map(|block| (smallvec![block.whole()], Some(block)))?,
        };
        let completion = match op {
            Op::Reduce { .. } | Op::Scale { .. } => self.reduce(tools, op, &found, (&target, width))?,
            _ => tools.buffers.gpu.copy(&pairs(&found[0].0, &target)?)?,
        };
        let mark = tools.launches.push(completion, footprint);
        for operand in operands {
            if let Operand::Incoming { seat, .. } = *operand {
                self.conduits[seat].used(mark);
            }
        }
        self.landing = landing.map(|block| (block, mark));
        *tools.moved += 1;
        Ok(self.landing.is_none())
    }

    fn reduce(
        &self,
        tools: &Tools<'_, '_, '_>,
        op: &Op,
        sources: &[(Pieces, Width)],
        (target, width): (&[DeviceRegion], Width),
    ) -> Result<gpu::Completion> {
        let dtype = self.places.dtype;
        let (op, factor) =
            if let Op::Scale { .. } = op { (ReduceOp::Sum, self.factor) } else { (self.op, None) };
        let bytes = target.iter().map(DeviceRegion::len_bytes).sum::<usize>();
        let most_pieces = sources.iter().map(|(pieces, _)| pieces.len()).fold(target.len(), usize::max);
        let count = bytes / dtype.size_at(width) / most_pieces;
        let mut batch = tools.buffers.gpu.batch(bytes)?;
        for index in 0..most_pieces {
            let source = |(pieces, width): &(Pieces, Width)| {
                Ok(gpu::Operand { region: piece(pieces, index, most_pieces)?, width: *width, factor })
            };
            let sources: ArrayVec<_, MAX_OPERANDS> = sources.iter().map(source).collect::<Result<_>>()?;
            let (world, targets) = (tools.ticket.lane.node.world, &[piece(target, index, most_pieces)?]);
            batch.reduce(&Reduce { dtype, op, world, count, sources: &sources, targets, width })?;
        }
        Ok(batch.submit())
    }

    /// Copies the stage's result to the output on the host, once it is there.
    fn land(&mut self, tools: &mut Tools<'_, '_, '_>, span: Span, chunk: usize) -> bool {
        let Some((mut block, _)) = self.landing.take_if(|(_, mark)| tools.launches.has_passed(*mark)) else {
            return false;
        };
        let (mut rest, (_, output)) = (View::from(&*idle_bytes(&mut block)), tools.buffers.host.views());
        *tools.moved += rest.len();
        for (offset, len) in self.places.pieces(span, chunk) {
            output.part(offset, len).write(rest.part(0, len));
            rest = rest.skip(len);
        }
        true
    }

    /// Where a span lies in a chunk, unless that is on the host.
    fn pieces(&mut self, buffers: &DeviceBuffers<'_>, span: Span, chunk: usize) -> Result<Option<Pieces>> {
        let region = match span.place {
            Place::Input => &buffers.regions[Side::Input as usize],
            Place::Output => &buffers.regions[Side::Output as usize],
            Place::Scratch(_) => {
                if self.scratch.is_none() {
                    self.scratch = Some(buffers.gpu.scratch(self.places.scratch_bytes())?);
                }
                &self.scratch
            }
        };
        let cut = |region: &DeviceRegion| {
            self.places.pieces(span, chunk).map(|(offset, len)| region.part(offset..offset + len)).collect()
        };
        region.as_ref().map(cut).transpose()
    }
}

/// Copies a span that is on the host into a pinned chunk.
fn gather(
    places: &Places<'_>,
    tools: &mut Tools<'_, '_, '_>,
    span: Span,
    chunk: usize,
) -> Result<PinnedChunk> {
    let mut block = tools.buffers.gpu.pinned(places.bytes(span, chunk))?;
    let (input, output) = tools.buffers.host.views();
    let (source, mut rest) =
        (if span.place == Place::Input { input } else { *output }, ViewMut::from(idle_bytes(&mut block)));
    *tools.moved += rest.len();
    for (offset, len) in places.pieces(span, chunk) {
        rest.write(source.part(offset, len));
        rest = rest.skip(len);
    }
    Ok(block)
}

/// Piece `index` of a span that is cut into `count` equal ones. A span is either cut so already, or whole.
fn piece(pieces: &[DeviceRegion], index: usize, count: usize) -> Result<DeviceRegion> {
    match pieces {
        [whole] => whole.part(whole.len_bytes() / count * index..whole.len_bytes() / count * (index + 1)),
        _ => Ok(pieces[index].clone()),
    }
}

/// The copies that take one span to another.
fn pairs(from: &[DeviceRegion], to: &[DeviceRegion]) -> Result<SmallVec<[(DeviceRegion, DeviceRegion); 1]>> {
    let count = from.len().max(to.len());
    (0..count).map(|index| Ok((piece(from, index, count)?, piece(to, index, count)?))).collect()
}
