//! A network with two hidden layers, which learns on which of three spiral arms a point lies.

use std::f32::consts::TAU;

use fastrand::Rng;

use crate::protocol::Step;

const ARMS: usize = 3;
const HIDDEN: usize = 24;
/// Each layer's inputs and outputs. An output has a weight for each input, and then a bias.
const LAYERS: [(usize, usize); 3] = [(2, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, ARMS)];
pub const WEIGHTS: usize = (2 + 1) * HIDDEN + (HIDDEN + 1) * HIDDEN + (HIDDEN + 1) * ARMS;
/// The points of one step.
const BATCH: usize = 16;

/// Endless points, each with its arm. An arm winds three quarters of the way round.
fn points(seed: u64) -> impl Iterator<Item = ([f32; 2], usize)> {
    let mut random = Rng::with_seed(seed);
    std::iter::repeat_with(move || {
        let (arm, along, noise) = (random.usize(..ARMS), random.f32(), 0.12 * random.f32());
        let (sine, cosine) = (TAU * (0.75 * along + noise + arm as f32 / ARMS as f32)).sin_cos();
        let radius = 0.3 + 2.0 * along;
        ([radius * cosine, radius * sine], arm)
    })
}

pub fn initial_weights() -> Vec<f32> {
    let mut random = Rng::with_seed(0);
    let scales = LAYERS.iter().flat_map(|&(inputs, outputs)| {
        std::iter::repeat_n(3.0 / (inputs as f32).sqrt(), (inputs + 1) * outputs)
    });
    scales.map(|scale| scale * (2.0 * random.f32() - 1.0)).collect()
}

/// The input of each layer, and the arms' logits.
fn forward(mut weights: &[f32], point: [f32; 2]) -> (Vec<Vec<f32>>, Vec<f32>) {
    let (mut seen, mut values) = (Vec::new(), point.to_vec());
    for (index, (inputs, outputs)) in LAYERS.into_iter().enumerate() {
        let layer;
        (layer, weights) = weights.split_at((inputs + 1) * outputs);
        let input: Vec<f32> = if index == 0 { values } else { values.into_iter().map(f32::tanh).collect() };
        let output = |unit: &[f32]| unit.iter().zip(&input).fold(unit[inputs], |sum, (w, x)| sum + w * x);
        values = layer.chunks_exact(inputs + 1).map(output).collect();
        seen.push(input);
    }
    (seen, values)
}

/// The gradient of the cross-entropy on this step's points.
pub fn gradient(weights: &[f32], step: Step) -> Vec<f32> {
    let mut gradient = vec![0.0; WEIGHTS];
    for (point, arm) in points(u64::from(step.worker) << 32 | u64::from(step.number)).take(BATCH) {
        let (seen, logits) = forward(weights, point);
        let likelihood = |logit: f32| 1.0 / logits.iter().map(|other| (other - logit).exp()).sum::<f32>();
        let mut errors: Vec<f32> = logits.iter().copied().map(likelihood).collect();
        errors[arm] -= 1.0;

        let mut end = WEIGHTS;
        for input in seen.iter().rev() {
            let mut earlier = vec![0.0; input.len()];
            for error in errors.iter().rev() {
                let start = end - input.len() - 1;
                for (index, x) in input.iter().enumerate() {
                    gradient[start + index] += error * x;
                    earlier[index] += error * weights[start + index] * (1.0 - x * x);
                }
                gradient[end - 1] += error;
                end = start;
            }
            errors = earlier;
        }
    }
    gradient.into_iter().map(|sum| sum / BATCH as f32).collect()
}

/// On points that no step trains on.
pub fn accuracy(weights: &[f32]) -> f32 {
    const COUNT: usize = 1000;
    let is_right = |&(point, arm): &([f32; 2], usize)| {
        let logits = forward(weights, point).1;
        (0..ARMS).all(|other| other == arm || logits[other] < logits[arm])
    };
    points(u64::MAX).take(COUNT).filter(is_right).count() as f32 / COUNT as f32
}

/// The Adam optimiser. It treats each weight on its own, so sharding does not change its results.
pub struct Adam {
    steps: i32,
    /// The running means of each weight's slope, and of its square.
    moments: Vec<(f32, f32)>,
}

impl Adam {
    pub fn new(len: usize) -> Self {
        Self { steps: 0, moments: vec![(0.0, 0.0); len] }
    }

    pub fn descend(&mut self, weights: &mut [f32], gradient: &[f32]) {
        // Stale gradients act as momentum already, so there is less of it than usual.
        const DECAYS: (f32, f32) = (0.3, 0.95);
        self.steps += 1;
        let rate = 0.02 / (1.0 + (self.steps as f32 / 300.0).powi(2));
        let rate = rate * (1.0 - DECAYS.1.powi(self.steps)).sqrt() / (1.0 - DECAYS.0.powi(self.steps));
        for ((weight, slope), (mean, square)) in weights.iter_mut().zip(gradient).zip(&mut self.moments) {
            *mean += (1.0 - DECAYS.0) * (slope - *mean);
            *square += (1.0 - DECAYS.1) * (slope * slope - *square);
            *weight -= rate * *mean / (square.sqrt() + 1e-8);
        }
    }
}
