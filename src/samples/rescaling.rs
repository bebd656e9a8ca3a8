//! Finds the layers with which a model scales raw pixels itself, such as Keras's `Rescaling` and `Normalization`.

use quantize_graph::{Activation, Binary, Graph, Node, Op, ValueId};

use super::scaling::is_for_bytes;

/// `gain · x + offset`, as it is for the average channel.
#[derive(Clone, Copy)]
struct Affine {
    gain: f32,
    offset: f32,
}

impl Affine {
    const IDENTITY: Self = Self { gain: 1.0, offset: 0.0 };

    fn then(self, next: Self) -> Self {
        Self { gain: next.gain * self.gain, offset: next.gain * self.offset + next.offset }
    }
}

/// Whether the first arithmetic on `input` is one of the usual scalings of pixels in 0..255.
pub(crate) fn takes_raw_pixels(graph: &Graph, input: ValueId) -> bool {
    let (mut value, mut whole) = (input, Affine::IDENTITY);
    while let Some(node) = graph.sole_user(value)
        && let Some(step) = affine_step(graph, node, value)
    {
        (value, whole) = (node.output(), whole.then(step));
        if is_for_bytes(-whole.offset / whole.gain, 1.0 / whole.gain) {
            return true;
        }
    }
    false
}

/// What `node` does to the values of its operand `x`, if that is affine.
fn affine_step(graph: &Graph, node: &Node, x: ValueId) -> Option<Affine> {
    let constant = |position: usize| average(graph, node.input(position));
    match node.op {
        Op::Binary { kind, activation: Activation::None } => {
            let is_first = node.input(0) == x;
            let other = constant(usize::from(is_first))?;
            match kind {
                Binary::Add => Some(Affine { gain: 1.0, offset: other }),
                Binary::Mul => Some(Affine { gain: other, offset: 0.0 }),
                Binary::Sub if is_first => Some(Affine { gain: 1.0, offset: -other }),
                Binary::Div if is_first => Some(Affine { gain: 1.0 / other, offset: 0.0 }),
                _ => None,
            }
        }
        // Its own scale and offset are learned, and say nothing about the input.
        Op::BatchNorm { .. } => {
            let gain = 1.0 / constant(4)?.sqrt();
            Some(Affine { gain, offset: -constant(3)? * gain })
        }
        Op::Resize { .. } => Some(Affine::IDENTITY),
        Op::Cast(dtype) if dtype.is_float() => Some(Affine::IDENTITY),
        ref op if op.only_moves() && node.inputs[0] == x => Some(Affine::IDENTITY),
        _ => None,
    }
}

fn average(graph: &Graph, value: ValueId) -> Option<f32> {
    let values = graph.constant(value)?.to_f32();
    Some((values.iter().copied().map(f64::from).sum::<f64>() / values.len() as f64) as f32)
}
