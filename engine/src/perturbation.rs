//! Monte Carlo arithmetic: a run in which every op that rounds is given random errors.
//!
//! How far its outputs move tells how well the graph is conditioned on those inputs. Cancellation, and ties before an
//! arg-max or a floor, show as large movements.

use quantize_graph::{Binary, Graph, Node, Op, Tensor, Unary, ValueId};

/// The largest relative error of one op: 64 roundings of a float32, so that a tie which one rounding breaks is broken.
const AMPLITUDE: f32 = 32.0 * f32::EPSILON;

/// One choice of errors.
#[derive(Clone, Copy, Debug)]
pub struct Perturbation {
    seed: u64,
    sign: f32,
}

impl Perturbation {
    /// Numbers `2n` and `2n + 1` are antithetic: their errors are opposite, so one of them crosses any tie.
    pub fn numbered(number: u64) -> Self {
        Self { seed: number / 2, sign: if number.is_multiple_of(2) { 1.0 } else { -1.0 } }
    }

    /// The errors of one node on one sample, or `None` if it computes exactly.
    pub(crate) fn of(self, node: &Node, sample: usize) -> Option<Errors> {
        let seed = self.seed << 48 ^ (sample as u64) << 32 ^ node.id.index() as u64;
        let is_exact = node.op.only_picks()
            || is_step(&node.op)
            || matches!(node.op, Op::Clamp { .. } | Op::EmbeddingLookup | Op::Unary(Unary::Abs | Unary::Neg));
        (!is_exact).then(|| Errors { rng: fastrand::Rng::with_seed(seed), amplitude: self.sign * AMPLITUDE })
    }
}

fn is_step(op: &Op) -> bool {
    op.rounds_to_whole()
        || matches!(op, Op::Compare(_) | Op::ArgMax { .. } | Op::ArgMin { .. } | Op::Unary(Unary::Sign))
}

pub(crate) struct Errors {
    rng: fastrand::Rng,
    amplitude: f32,
}

impl Errors {
    /// The operands of `node` as it reads them. Erring here shows what a sum loses where its terms cancel.
    pub fn in_operands(&mut self, graph: &Graph, node: &Node, operands: &[&Tensor]) -> Vec<Tensor> {
        let keeps_whole_numbers = keeps_whole_numbers(&node.op, operands);
        let subtracts =
            matches!(node.op, Op::Binary { kind: Binary::Add | Binary::Sub | Binary::SquaredDifference, .. });
        let read = |(&value, &tensor): (&ValueId, &&Tensor)| {
            // An input has no error yet, and its difference from a number near it has none either.
            let is_exact = graph.constant(value).is_some() || (subtracts && graph.is_moved_input(value));
            if is_exact || keeps_whole_numbers { tensor.clone() } else { self.moved(tensor, 0.0, false) }
        };
        node.inputs.iter().zip(operands).map(read).collect()
    }

    /// What `op` made of `operands`, as it writes it.
    pub fn in_result(&mut self, op: &Op, operands: &[&Tensor], result: &Tensor) -> Tensor {
        let least_magnitude = match op {
            // The error of these does not shrink with the result.
            Op::Unary(Unary::Erf | Unary::Gelu | Unary::GeluTanh) => 2.0,
            _ if op.weight_axis().is_some() => root_mean_square(result),
            // Its levels are exact.
            Op::FakeQuant(_) => return result.clone(),
            _ => 0.0,
        };
        self.moved(result, least_magnitude, keeps_whole_numbers(op, operands))
    }

    fn moved(&mut self, tensor: &Tensor, least_magnitude: f32, spares_whole_numbers: bool) -> Tensor {
        let Some(values) = tensor.values::<f32>() else { return tensor.clone() };
        let moved = values.iter().map(|&value| {
            let error = self.amplitude * (2.0 * self.rng.f32() - 1.0) * value.abs().max(least_magnitude);
            let is_spared = spares_whole_numbers && is_whole(value);
            if is_spared || !(value + error).is_finite() { value } else { value + error }
        });
        Tensor::new(tensor.shape(), moved.collect())
    }
}

/// Whether this is arithmetic on whole numbers, which is exact wherever its result is whole too.
fn keeps_whole_numbers(op: &Op, operands: &[&Tensor]) -> bool {
    matches!(op, Op::Binary { kind: Binary::Add | Binary::Sub | Binary::Mul | Binary::Div, .. })
        && operands.iter().all(|tensor| tensor.to_f32().iter().copied().all(is_whole))
}

/// Far enough below 2²⁴ that a sum of two is exact.
fn is_whole(value: f32) -> bool {
    value.fract() == 0.0 && value.abs() < 4e6
}

fn root_mean_square(tensor: &Tensor) -> f32 {
    let values = tensor.to_f32();
    let squares: f64 = values.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value).powi(2)).sum();
    (squares / values.len().max(1) as f64).sqrt() as f32
}
