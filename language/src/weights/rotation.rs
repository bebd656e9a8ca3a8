//! Spreads a layer's outliers over many channels, before its input and its weights are rounded.
//!
//! The input becomes `H · (factors ∘ x)` and each row of weights `H · (w / factors)`, for a Hadamard matrix `H` on each block
//! of channels. `H` is its own inverse, so their product stays. It runs as a small dense layer, which needs no change of
//! the residual stream and leaves tied embeddings tied.

use quantize_graph::Tensor;

/// Of a block. Its matrix then stays in the first cache.
const WIDTHS: std::ops::RangeInclusive<usize> = 16..=64;
/// No channel is scaled further from the usual one, since a quiet channel may wake.
const MOST_GAIN: f32 = 4.0;

#[derive(Clone)]
pub(crate) struct Rotation {
    pub factors: Vec<f32>,
    pub block: usize,
}

impl Rotation {
    /// Absent if no block of a useful width divides the `channels`.
    pub fn new(channels: usize) -> Option<Self> {
        let block = Some((1 << channels.trailing_zeros()).min(*WIDTHS.end())).filter(|it| WIDTHS.contains(it))?;
        // Without random signs, a common offset would gather in one channel.
        let mut random = fastrand::Rng::with_seed(0);
        Some(Self { factors: (0..channels).map(|_| if random.bool() { 1.0 } else { -1.0 }).collect(), block })
    }

    /// Both roundings cost the energy of the input times that of the weights. That is least if each channel has the same
    /// share of both.
    pub fn equalized(mut self, of_input: &[f32], of_weights: &[f32]) -> Self {
        const LEAST_ENERGY: f32 = 1e-20;
        let log_gain = |(x, w): (&f32, &f32)| (w.max(LEAST_ENERGY).ln() - x.max(LEAST_ENERGY).ln()) / 4.0;
        let logs: Vec<_> = of_input.iter().zip(of_weights).map(log_gain).collect();
        let mut sorted = logs.clone();
        let median = *sorted.select_nth_unstable_by(logs.len() / 2, f32::total_cmp).1;
        for (factor, log) in self.factors.iter_mut().zip(logs) {
            *factor *= (log - median).exp().clamp(MOST_GAIN.recip(), MOST_GAIN);
        }
        self
    }

    pub fn turn_inputs(&self, rows: &mut [f32]) {
        self.turn(rows, |value, factor| value * factor);
    }

    pub fn turn_weights(&self, rows: &mut [f32]) {
        self.turn(rows, |value, factor| value / factor);
    }

    fn turn(&self, rows: &mut [f32], scaled: impl Fn(f32, f32) -> f32) {
        for row in rows.chunks_exact_mut(self.factors.len()) {
            row.iter_mut().zip(&self.factors).for_each(|(value, &factor)| *value = scaled(*value, factor));
            row.chunks_exact_mut(self.block).for_each(walsh_hadamard);
        }
    }

    /// `H`.
    pub fn matrix(&self) -> Tensor {
        let mut matrix = vec![0.0; self.block * self.block];
        for (index, row) in matrix.chunks_exact_mut(self.block).enumerate() {
            row[index] = 1.0;
            walsh_hadamard(row);
        }
        Tensor::new([self.block, self.block], matrix)
    }
}

/// The fast transform, scaled to keep lengths.
fn walsh_hadamard(values: &mut [f32]) {
    let scale = (values.len() as f32).sqrt().recip();
    for [a, b, c, d] in values.as_chunks_mut().0 {
        let [sum, difference, next_sum, next_difference] = [*a + *b, *a - *b, *c + *d, *c - *d].map(|it| it * scale);
        [*a, *b, *c, *d] = [sum + next_sum, difference + next_difference, sum - next_sum, difference - next_difference];
    }
    for half in (2..values.len().ilog2()).map(|level| 1 << level) {
        for pair in values.chunks_exact_mut(2 * half) {
            let (first, second) = pair.split_at_mut(half);
            first.iter_mut().zip(second).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}
