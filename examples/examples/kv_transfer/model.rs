//! A small transformer with random weights. Its tokens mean nothing, but its logits depend on all of its cache.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

pub type Token = u8;

/// The likeliest next token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub token: Token,
    pub logit: f32,
}

const VOCABULARY: usize = 256;
const WIDTH: usize = 16;
const LAYERS: usize = 2;
/// The elements of a cache for one token: a key and a value for each layer.
pub const ENTRY: usize = LAYERS * 2 * WIDTH;

type Vector = [f32; WIDTH];
type Matrix = [Vector; WIDTH];

pub struct Model {
    embeddings: Vec<Vector>,
    /// What makes each layer's queries, keys, values and outputs.
    layers: [[Matrix; 4]; LAYERS],
    unembeddings: Vec<Vector>,
}

impl Model {
    /// The same in every process.
    pub fn new() -> Self {
        let mut random = Rng::with_seed(0);
        let mut vector = || -> Vector { std::array::from_fn(|_| random.f32() - 0.5) };
        Self {
            embeddings: (0..VOCABULARY).map(|_| vector()).collect(),
            layers: [[(); 4]; LAYERS].map(|layer| layer.map(|()| std::array::from_fn(|_| vector()))),
            unembeddings: (0..VOCABULARY).map(|_| vector()).collect(),
        }
    }

    /// The cache of a prompt, and what follows it.
    pub fn prefill(&self, prompt: &[Token]) -> (Vec<f32>, Choice) {
        let mut cache = Vec::new();
        let next = prompt.iter().fold(Choice::default(), |_, &token| self.advance(&mut cache, token));
        (cache, next)
    }

    /// Adds `token` to the cache, and gives what follows it.
    pub fn advance(&self, cache: &mut Vec<f32>, token: Token) -> Choice {
        let start = cache.len();
        cache.resize(start + ENTRY, 0.0);
        let mut state = self.embeddings[usize::from(token)];
        for (layer, [queries, keys, values, outputs]) in self.layers.iter().enumerate() {
            let (input, offset) = (normalised(state), layer * 2 * WIDTH);
            let entry = [times(keys, &input), times(values, &input)];
            cache[start + offset..][..2 * WIDTH].copy_from_slice(entry.as_flattened());
            let entries = cache.chunks_exact(ENTRY).map(|entry| entry[offset..][..2 * WIDTH].split_at(WIDTH));
            let output = times(outputs, &normalised(attend(&times(queries, &input), entries)));
            state = std::array::from_fn(|index| state[index] + output[index]);
        }
        let choice = |(token, row): (Token, &Vector)| Choice { token, logit: dot(row, &state) };
        let choices = (0..=Token::MAX).zip(&self.unembeddings).map(choice);
        choices.max_by(|one, other| one.logit.total_cmp(&other.logit)).unwrap_or_default()
    }
}

/// The values, each weighted by how well its key fits the query and by how recent it is.
fn attend<'a>(query: &Vector, entries: impl DoubleEndedIterator<Item = (&'a [f32], &'a [f32])>) -> Vector {
    let mut sum = [0.0; WIDTH];
    for (age, (key, value)) in entries.rev().enumerate() {
        let weight = (dot(query, key) / (WIDTH as f32).sqrt() - age as f32 / 64.0).exp();
        sum.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
    }
    sum
}

fn dot(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(one, other)| one * other).sum()
}

fn times(matrix: &Matrix, vector: &Vector) -> Vector {
    matrix.map(|row| dot(&row, vector))
}

fn normalised(vector: Vector) -> Vector {
    let scale = (dot(&vector, &vector) / WIDTH as f32).sqrt();
    vector.map(|element| element / scale)
}
