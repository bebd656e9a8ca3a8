//! How much arithmetic each op does.

use super::{Arithmetic, lstm};
use crate::{Op, TensorType};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    pub multiply_adds: u64,
    /// One for a bias, or for any other arithmetic on an element.
    pub others: u64,
}

impl Work {
    /// A multiply-add counts as two.
    pub fn operations(self) -> u64 {
        self.multiply_adds.saturating_mul(2).saturating_add(self.others)
    }
}

impl Op {
    /// `output` is the type of its first result.
    pub fn work(&self, inputs: &[&TensorType], output: &TensorType) -> Work {
        let (read, made) = (inputs[0].elements() as u64, output.elements() as u64);
        let weights_along = |axis: usize| (inputs[1].elements() / inputs[1].shape[axis].max(1)) as u64;
        let (multiply_adds, others) = match self.facts().arithmetic {
            Arithmetic::Nothing => (0, 0),
            Arithmetic::PerResult(count) => (0, made.saturating_mul(count)),
            Arithmetic::PerOperand => (0, read),
            Arithmetic::ScaleAndShift => (made, 0),
            Arithmetic::Layer => (made * weights_along(self.weight_axis().unwrap_or(0)), made),
            Arithmetic::TransposedLayer => (read * weights_along(3), made),
            Arithmetic::Gates => {
                let depth = inputs[0].shape[2] + output.shape[2];
                (made * (lstm::GATES * depth) as u64, made * 3 * lstm::GATES as u64)
            }
            Arithmetic::Fourier => (read * u64::from(inputs[0].shape[inputs[0].rank() - 1].ilog2()), 0),
            Arithmetic::MatrixProduct { transpose_a } => {
                let depth = inputs[0].shape[inputs[0].rank() - 1 - usize::from(transpose_a)];
                (made * depth as u64, 0)
            }
        };
        Work { multiply_adds, others }
    }
}

#[test]
fn products_are_counted_by_what_they_multiply() {
    let count = |op: Op, shapes: &[&[usize]]| {
        let inputs: Vec<_> = shapes.iter().map(|&shape| TensorType::f32(shape)).collect();
        let inputs: Vec<_> = inputs.iter().collect();
        op.work(&inputs, &crate::infer(&op, &inputs).unwrap()[0]).multiply_adds
    };
    assert_eq!(count(Op::BatchMatMul { transpose_a: true, transpose_b: false }, &[&[2, 5, 3], &[5, 7]]), 2 * 3 * 5 * 7);
    let window = crate::Window::new([2, 2], crate::Padding::Same);
    let transposed = Op::TransposeConv { window, size: [8, 8], activation: crate::Activation::None };
    assert_eq!(count(transposed, &[&[1, 4, 4, 3], &[5, 2, 2, 3], &[5]]), 4 * 4 * 3 * 2 * 2 * 5);
}
