//! Runs a program over the chunks of a call on the host, in the order of a [`Cursor`].

use arrayvec::ArrayVec;
use fanfold_core::memory::{Buffers, Loan, Side};
use fanfold_core::plan::{MAX_OPERANDS, Place, Span};
use fanfold_core::reduce::{Kernel, Source};
use fanfold_core::{DataType, ReduceOp, View, ViewMut, Width};
use parking_lot::Mutex;

use super::cursor::{Cursor, Places};
use super::layout::{Layout, Runs, Shape};
use super::program::{Op, Operand, Program};
use super::ticket::Ticket;
use super::turns::Turns;
use super::wait::Step;
use crate::nic::Payload;

/// The work after which the caller gets to look at the clock.
pub const QUOTA_BYTES: usize = 256 << 10;
const KEPT_SCRATCH_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct CacheLine([u8; 64]);

/// The scratch of finished calls.
#[derive(Default)]
pub struct ScratchPool(Mutex<Vec<Vec<CacheLine>>>);

impl ScratchPool {
    fn take(&self, bytes: usize) -> Vec<CacheLine> {
        let lines = bytes.div_ceil(size_of::<CacheLine>());
        let spare = self.0.lock().pop().filter(|spare| spare.len() >= lines);
        spare.unwrap_or_else(|| bytemuck::zeroed_vec(lines))
    }

    fn keep(&self, scratch: Vec<CacheLine>) {
        let mut spares = self.0.lock();
        let bytes = |lines: &Vec<CacheLine>| size_of_val(&lines[..]);
        if spares.is_empty()
            || spares.len() < 16
                && spares.iter().chain([&scratch]).map(bytes).sum::<usize>() <= KEPT_SCRATCH_BYTES
        {
            spares.push(scratch);
        }
    }
}

/// What a call computes with.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub dtype: DataType,
    pub kernel: Kernel,
    /// The rank's scale factor, repeated to fill the word.
    pub factor: u64,
}

pub struct Stepper<'a> {
    places: Places<'a>,
    arithmetic: Arithmetic,
    cursor: Cursor,
    /// The bytes of the stage's span that are done.
    done: usize,
    /// Those of the next stage, which a reduction has sent back in the frames that brought its operand.
    answered: usize,
    scratch: Vec<CacheLine>,
}

/// The call's memory during one poll.
#[derive(Clone, Copy)]
struct Views<'a> {
    input: View<'a>,
    output: ViewMut<'a>,
    scratch: ViewMut<'a>,
}

/// One stage at work on one chunk.
struct Visit<'v, 'a> {
    places: &'v Places<'a>,
    views: Views<'v>,
    chunk: usize,
}

impl<'a> Stepper<'a> {
    /// Starts `program` at `stage` on the ticket's conversations, which must be those of its ports.
    pub fn start(
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        (program, stage): (&'a Program, usize),
        shape: Shape<'a>,
        arithmetic: Arithmetic,
    ) -> Self {
        let dtype = arithmetic.dtype;
        let places =
            Places { program, layout: Layout::new(program.cut, shape, program.longest_block(dtype)), dtype };
        for ((port, seat), traffic) in ticket.seats().zip(&program.traffic) {
            places.expect(&mut turns[port], seat, traffic);
        }
        let scratch = match places.scratch_bytes() {
            0 => Vec::new(),
            bytes => ticket.lane.node.scratch.take(bytes),
        };
        Self { places, arithmetic, cursor: Cursor::new(program, stage), done: 0, answered: 0, scratch }
    }

    /// `loans` gets the loan of each side of `buffers` that peers are told to read in place.
    pub fn advance(
        &mut self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        buffers: &mut Buffers<'_>,
        loans: &mut [Option<Loan>; 2],
    ) -> Step<()> {
        let mut moved = 0;
        while let Some(current) = self.cursor.current(&self.places, turns, ticket) {
            if !self.visit(turns, ticket, buffers, loans, current, &mut moved) {
                ticket.flush(turns);
                return Step::after(moved);
            }
            self.cursor.pass(&self.places, current.1);
            self.done = std::mem::take(&mut self.answered);
        }
        if !ticket.is_delivered(turns) {
            ticket.flush(turns);
            return Step::after(moved);
        }
        if !self.scratch.is_empty() {
            ticket.lane.node.scratch.keep(std::mem::take(&mut self.scratch));
        }
        Step::Done(())
    }

    /// Works on a stage until it is done, which it returns, or is stuck or has used up the quota.
    #[inline]
    fn visit(
        &mut self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        buffers: &mut Buffers<'_>,
        loans: &mut [Option<Loan>; 2],
        (op, chunk): (&Op, usize),
        moved: &mut usize,
    ) -> bool {
        let (span, Arithmetic { dtype, kernel, factor }) = (op.span(), self.arithmetic);
        let runs = self.places.layout.runs(span, chunk);
        let bytes = self.places.bytes_of(span, runs);
        if bytes == 0 {
            return chunk != 0 || self.signal(turns, ticket, op, moved);
        }
        let lendable = match *op {
            Op::Send { stable, .. }
                if bytes >= Payload::LEAST_LENT_BYTES && stable[usize::from(buffers.is_in_place())] =>
            {
                let side = if span.place == Place::Input { Side::Input } else { Side::Output };
                let loan = &mut loans[side as usize];
                *loan = loan.take().or_else(|| buffers.lend(side, false));
                buffers.heap_offset(side)
            }
            _ => None,
        };
        let (input, output) = buffers.views();
        let views = Views { input, output, scratch: (&mut self.scratch[..]).into() };
        let visit = Visit { places: &self.places, views, chunk };
        // Other programs pass on what they have received, and want it in the cache.
        let total = if self.places.program.is_one_exchange { output.len() } else { 0 };
        while self.done < bytes {
            let more = match *op {
                _ if *moved >= QUOTA_BYTES => 0,
                Op::Send { seat, .. } => {
                    let ((port, seat), (offset, len)) =
                        (ticket.seat(seat), self.places.locate(span, chunk, runs, self.done));
                    let heap_offset = lendable.map(|start| start + offset as u64);
                    turns[port].send(seat, Payload { bytes: views.of(span).part(offset, len), heap_offset })
                }
                Op::Receive { seat, .. } => {
                    let (port, seat) = ticket.seat(seat);
                    turns[port].read_into(seat, visit.target(span, runs, self.done), total)
                }
                Op::Copy { from, .. } => {
                    let (source, target) =
                        (visit.source(from, self.done), visit.target(span, runs, self.done));
                    let len = source.len().min(target.len());
                    target.write_part_of(total, source.part(0, len));
                    len
                }
                Op::Scale { from, .. } => {
                    scale(dtype, factor, visit.source(from, self.done), visit.target(span, runs, self.done))
                }
                Op::Reduce { ref operands, answers, .. } => {
                    let answers = answers.filter(|_| self.answered == self.done);
                    let (more, is_answered) =
                        visit.reduce(turns, ticket, kernel, (operands, answers), (span, runs), self.done);
                    self.answered += if is_answered { more } else { 0 };
                    more
                }
            };
            if more == 0 {
                return false;
            }
            self.done += more;
            *moved += more;
        }
        true
    }

    /// A stage without data still exchanges a byte with each peer. `done` counts its operands.
    fn signal(&mut self, turns: &mut Turns<'_>, ticket: &Ticket<'_>, op: &Op, moved: &mut usize) -> bool {
        let receive = |turns: &mut Turns<'_>, seat: usize| {
            let (port, seat) = ticket.seat(seat);
            turns[port].read_into(seat, (&mut [0u8][..]).into(), 0) == 1
        };
        let is_done = match *op {
            Op::Send { seat, .. } => {
                let (port, seat) = ticket.seat(seat);
                turns[port].send(seat, Payload::signal()) == 1
            }
            Op::Receive { seat, .. } => receive(turns, seat),
            Op::Copy { .. } | Op::Scale { .. } => true,
            Op::Reduce { ref operands, .. } => operands[self.done..].iter().all(|operand| {
                let is_done = !matches!(*operand, Operand::Incoming { seat, .. } if !receive(turns, seat));
                self.done += usize::from(is_done);
                *moved += usize::from(is_done);
                is_done
            }),
        };
        *moved += usize::from(is_done);
        is_done
    }
}

/// Multiplies the start of `source` into `target`, and returns how many bytes.
#[inline(never)]
pub fn scale(dtype: DataType, factor: u64, source: View<'_>, target: ViewMut<'_>) -> usize {
    let Ok(product) = Kernel::new(dtype, ReduceOp::Prod, 1) else { return 0 };
    let (factors, len) = ([factor; 512], source.len().min(target.len()));
    for start in (0..len).step_by(size_of_val(&factors)) {
        let sources =
            [source.skip(start), factors[..].into()].map(|bytes| Source { bytes, width: Width::Element });
        let count = size_of_val(&factors).min(len - start) / dtype.size();
        product.reduce(count, &sources, &[target.skip(start)], Width::Element);
    }
    len
}

impl<'a> Views<'a> {
    #[inline]
    fn of(&self, span: Span) -> View<'a> {
        match span.place {
            Place::Input => self.input,
            Place::Output => *self.output,
            Place::Scratch(_) => *self.scratch,
        }
    }
}

impl<'v> Visit<'v, '_> {
    #[inline]
    fn source(&self, span: Span, done: usize) -> View<'v> {
        let (offset, len) =
            self.places.locate(span, self.chunk, self.places.layout.runs(span, self.chunk), done);
        self.views.of(span).part(offset, len)
    }

    #[inline]
    fn target(&self, span: Span, runs: Runs, done: usize) -> ViewMut<'v> {
        let (offset, len) = self.places.locate(span, self.chunk, runs, done);
        if let Place::Scratch(_) = span.place { self.views.scratch } else { self.views.output }
            .part(offset, len)
    }

    /// Reduces as many elements as every operand has ready, and returns the bytes written, and whether they
    /// have also been sent to the seat that it `answers`. That spares copying them to its link.
    #[inline]
    fn reduce(
        &self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        kernel: Kernel,
        (operands, answers): (&[Operand], Option<usize>),
        (into, runs): (Span, Runs),
        done: usize,
    ) -> (usize, bool) {
        let shift = |width| self.places.dtype.size_at(width).ilog2();
        let incoming = || {
            operands.iter().filter_map(|operand| match *operand {
                Operand::Incoming { seat, width } => Some((ticket.seat(seat), width)),
                Operand::Local(_) => None,
            })
        };
        if incoming().any(|((port, seat), _)| turns[port].readable(seat) == 0) {
            return (0, false);
        }
        let (width, target) = (self.places.program.width(into), self.target(into, runs, done));
        let mut count = target.len() >> shift(width);
        let mut sources = ArrayVec::<Source<'_>, MAX_OPERANDS>::new();
        for operand in operands {
            let source = match *operand {
                Operand::Local(span) => {
                    let own = self.places.program.width(span);
                    Source { bytes: self.source(span, done >> shift(width) << shift(own)), width: own }
                }
                Operand::Incoming { seat, width } => {
                    let (port, seat) = ticket.seat(seat);
                    Source { bytes: turns[port].bytes(seat), width }
                }
            };
            count = count.min(source.bytes.len() >> shift(source.width));
            sources.push(source);
        }
        if count == 0 {
            return (0, false);
        }
        let (bytes, asker) = (count << shift(width), answers.map(|seat| ticket.seat(seat)));
        let frame = asker.and_then(|(port, seat)| turns[port].returnable(seat));
        let frame = frame.filter(|frame| frame.len() == bytes);
        match frame {
            Some(frame) => kernel.reduce(count, &sources, &[target, frame], width),
            None => kernel.reduce(count, &sources, &[target], width),
        }
        drop(sources);
        let answered = frame.and(asker);
        for ((port, seat), width) in incoming() {
            if answered == Some((port, seat)) {
                turns[port].send_back(seat);
            } else {
                turns[port].consume(seat, count << shift(width));
            }
        }
        (bytes, answered.is_some())
    }
}
