//! Softmax and the normalizations.

use quantize_graph::{Op, Tensor};

use crate::walk::around;

pub(super) fn batch_norm(inputs: &[&Tensor], axis: usize, epsilon: f32) -> Vec<f32> {
    let [x, scale, offset, mean, variance] = [0, 1, 2, 3, 4].map(|operand| inputs[operand].to_f32());
    let [_, channels, inner] = around(inputs[0].shape(), axis);
    let mut values = Vec::with_capacity(x.len());
    for (run, channel) in x.chunks_exact(inner).zip((0..channels).cycle()) {
        let factor = scale[channel] / (variance[channel] + epsilon).sqrt();
        values.extend(run.iter().map(|value| (value - mean[channel]) * factor + offset[channel]));
    }
    values
}

/// The ops that work along the last axis.
pub(super) fn rows(op: &Op, x: &Tensor) -> Vec<f32> {
    let squares = |values: &[f32]| values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    let mut values = Vec::with_capacity(x.elements());
    for row in x.to_f32().chunks_exact(x.shape()[x.shape().len() - 1]) {
        match *op {
            Op::Softmax { beta } => values.extend(log_softmax(row, beta).map(|value| value.exp() as f32)),
            Op::LogSoftmax => values.extend(log_softmax(row, 1.0).map(|value| value as f32)),
            Op::LocalResponseNorm { radius, bias, alpha, beta } => {
                values.extend(row.iter().enumerate().map(|(at, value)| {
                    let neighbours = &row[at.saturating_sub(radius)..=at.saturating_add(radius).min(row.len() - 1)];
                    value / (bias + alpha * squares(neighbours) as f32).powf(beta)
                }));
            }
            _ => {
                let norm = super::clamp(squares(row).sqrt() as f32, (1e-6, f32::INFINITY));
                values.extend(row.iter().map(|value| value / norm));
            }
        }
    }
    values
}

fn log_softmax(row: &[f32], beta: f32) -> impl Iterator<Item = f64> {
    let logits = row.iter().map(move |&value| f64::from(value) * f64::from(beta));
    let max = logits.clone().fold(f64::NEG_INFINITY, f64::max);
    let log_sum = logits.clone().map(|logit| (logit - max).exp()).sum::<f64>().ln();
    logits.map(move |logit| logit - max - log_sum)
}
