//! A link that sends arbitrary and nearly valid frames among the real ones.

use std::io;
use std::iter::Peekable;

use fanfold_core::{View, ViewMut};
use fanfold_transports::{Header, Interest, Link};
use fastrand::Rng;

type Frame = (Header, Vec<u8>);
type Frames = Box<dyn Iterator<Item = Frame> + Send>;

/// A header's fields as word, shift and width: kind, queue, realm, charge, released, ticket, step, lane
/// and label.
const FIELDS: [(usize, u32, u32); 10] = [
    (0, 0, 4),
    (0, 8, 2),
    (0, 12, 2),
    (0, 16, 16),
    (0, 32, 32),
    (1, 0, 32),
    (1, 32, 32),
    (2, 0, 64),
    (3, 0, 64),
    (4, 0, 64),
];

/// Makes the frames that are sent in place of one.
pub type Garble = Box<dyn FnMut(Frame) -> Frames + Send>;

pub struct Garbler<L> {
    link: L,
    garble: Garble,
    waiting: Option<Peekable<Frames>>,
}

/// Drops, alters or adds to one frame in `rarity`.
pub fn at_random(mut random: Rng, rarity: u32) -> Garble {
    let mut seen: Vec<Frame> = Vec::new();
    Box::new(move |frame| {
        if seen.len() < 32 {
            seen.push(frame.clone());
        }
        let mut frames = vec![frame];
        while random.u32(..rarity) == 0 && frames.len() < 8 {
            let old = seen[random.usize(..seen.len())].clone();
            let at = random.usize(..=frames.len());
            match random.u8(..8) {
                0 => drop(frames.pop()),
                1 => frames.insert(at, old),
                2 => frames.insert(at, (0..6).fold(old, |frame, _| mutate(frame, &mut random))),
                3 | 4 => frames.insert(at, mutate(old, &mut random)),
                _ => frames = frames.into_iter().map(|frame| mutate(frame, &mut random)).collect(),
            }
        }
        Box::new(frames.into_iter())
    })
}

fn mutate((mut header, mut payload): Frame, random: &mut Rng) -> Frame {
    let (word, shift, bits) = FIELDS[random.usize(..FIELDS.len())];
    let (word, shift, bits) = if random.u8(..4) == 0 { FIELDS[0] } else { (word, shift, bits) };
    let (mask, old) = (u64::MAX >> (64 - bits), header[word] >> shift);
    let small = random.u64(..) >> random.u32(..64);
    let values = [0, mask, old.wrapping_add(1), old.wrapping_sub(1), old ^ 1 << random.u32(..bits), small];
    match random.u8(..40) {
        0 => header = std::array::from_fn(|_| random.u64(..)),
        1..4 => payload.truncate(random.usize(..=payload.len())),
        4..6 => payload.resize(payload.len() + random.usize(1..10), 0),
        6..9 => payload = (0..[0, 2, 8, 16, 1000][random.usize(..5)]).map(|_| random.u8(..32)).collect(),
        9 => random.fill(&mut payload),
        _ => header[word] ^= ((old ^ values[random.usize(..values.len())]) & mask) << shift,
    }
    (header, payload)
}

impl<L: Link> Garbler<L> {
    pub fn new(link: L, garble: Garble) -> Self {
        Self { link, garble, waiting: None }
    }
}

impl<L: Link> Link for Garbler<L> {
    fn send(&mut self, header: &Header, payload: View<'_>) -> io::Result<bool> {
        if !self.flush()? {
            return Ok(false);
        }
        let mut bytes = Vec::new();
        payload.append_to(&mut bytes);
        self.waiting = Some((self.garble)((*header, bytes)).peekable());
        self.flush().map(|_| true)
    }

    fn flush(&mut self) -> io::Result<bool> {
        if let Some(frames) = &mut self.waiting {
            while let Some((header, payload)) = frames.peek() {
                let payload = &payload[..payload.len().min(self.link.max_payload())];
                if !self.link.send(header, payload.into())? {
                    return Ok(false);
                }
                frames.next();
            }
        }
        self.link.flush()
    }

    fn max_payload(&self) -> usize {
        self.link.max_payload()
    }

    fn peek(&mut self) -> io::Result<Option<(&Header, usize)>> {
        self.link.peek()
    }

    fn fill(&mut self) -> io::Result<bool> {
        self.link.fill()
    }

    fn payload(&self) -> View<'_> {
        self.link.payload()
    }

    fn consume(&mut self, bytes: usize) {
        self.link.consume(bytes);
    }

    fn read_into(&mut self, target: ViewMut<'_>) -> io::Result<usize> {
        self.link.read_into(target)
    }

    fn arm(&mut self, interest: Interest) -> io::Result<()> {
        self.link.arm(interest)
    }

    fn answer(&mut self) -> io::Result<bool> {
        self.link.answer()
    }

    fn hang_up(&mut self) {
        self.link.hang_up();
    }
}
