//! A network with one hidden layer, which learns whether a point lies inside a circle.

use fastrand::Rng;

const HIDDEN: usize = 16;
/// A hidden unit's weights: for x, for y, its bias, and that of its output. The output's bias comes last.
const UNIT: usize = 4;
/// The points of one step, which the ranks share out.
const BATCH: usize = 96;
const LEARNING_RATE: f32 = 0.5;

pub struct Model {
    pub step: u64,
    pub weights: Vec<f32>,
}

pub struct Score {
    pub loss: f32,
    pub accuracy: f32,
}

struct Point {
    x: f32,
    y: f32,
    is_inside: bool,
}

/// The same endless points on every rank. The circle holds half of them.
fn points(seed: u64) -> impl Iterator<Item = Point> {
    let mut random = Rng::with_seed(seed);
    std::iter::repeat_with(move || {
        let [x, y] = [(); 2].map(|()| 4.0 * random.f32() - 2.0);
        Point { x, y, is_inside: x * x + y * y < 8.0 / std::f32::consts::PI }
    })
}

impl Model {
    pub fn new() -> Self {
        let mut random = Rng::with_seed(0);
        Self { step: 0, weights: (0..=HIDDEN * UNIT).map(|_| random.f32() - 0.5).collect() }
    }

    /// The hidden units' outputs, and how likely the point is to be inside.
    fn forward(&self, point: &Point) -> ([f32; HIDDEN], f32) {
        let (mut hidden, mut logit) = ([0.0; HIDDEN], self.weights[HIDDEN * UNIT]);
        for (output, unit) in hidden.iter_mut().zip(self.weights.chunks_exact(UNIT)) {
            *output = (unit[0] * point.x + unit[1] * point.y + unit[2]).tanh();
            logit += unit[3] * *output;
        }
        (hidden, 1.0 / (1.0 + (-logit).exp()))
    }

    /// The gradient of the cross-entropy, over one rank's share of this step's points.
    pub fn gradient(&self, rank: usize, world: usize) -> Vec<f32> {
        let mut gradient = vec![0.0; self.weights.len()];
        for point in points(self.step).take(BATCH).skip(rank).step_by(world) {
            let (hidden, likelihood) = self.forward(&point);
            let error = (likelihood - f32::from(point.is_inside)) * world as f32 / BATCH as f32;
            let units = gradient.chunks_exact_mut(UNIT).zip(self.weights.chunks_exact(UNIT));
            for ((sums, unit), output) in units.zip(hidden) {
                let inner = error * unit[3] * (1.0 - output * output);
                let terms = [inner * point.x, inner * point.y, inner, error * output];
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
            gradient[HIDDEN * UNIT] += error;
        }
        gradient
    }

    pub fn descend(&mut self, gradient: &[f32]) {
        self.weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= LEARNING_RATE * slope);
        self.step += 1;
    }

    /// On points that no step trains on.
    pub fn evaluate(&self) -> Score {
        const COUNT: usize = 1000;
        let mut score = Score { loss: 0.0, accuracy: 0.0 };
        for point in points(u64::MAX).take(COUNT) {
            let likelihood = self.forward(&point).1;
            let of_truth = if point.is_inside { likelihood } else { 1.0 - likelihood };
            score.loss -= of_truth.ln() / COUNT as f32;
            score.accuracy += f32::from(of_truth > 0.5) / COUNT as f32;
        }
        score
    }
}
