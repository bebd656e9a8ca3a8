//! Channel equalization.
//!
//! All channels of a tensor share one scale, so a narrow channel gets few levels. Multiplying it up in
//! the layer that makes it, and down again in the layers that read it, leaves the float function as it
//! was and gives the channel more of the range.

mod classes;
mod dead_channels;

use classes::absorbs_scales;
pub(super) use classes::{Classes, LOCKED};
pub(super) use dead_channels::{Rounding, reuse_dead_channels};
use quantize_graph::{Binary, Graph, Node, Op, Tensor, ValueId, shape};
use rayon::prelude::*;

use crate::calibration::Observed;
use crate::layout::WeightLayout;

/// `graph` with the channels of each class multiplied by its gain, and its extremes. It keeps its ids.
pub(super) fn equalize(graph: &Graph, observed: &Observed, classes: &Classes, gains: &[f32]) -> (Graph, Observed) {
    let gains_of = |value| classes.of(value).iter().map(|&class| gains[class]).collect::<Vec<_>>();
    let nodes: Vec<_> = graph.nodes().collect();
    let constants: Vec<_> = nodes.par_iter().map(|node| rescaled_constants(graph, node, gains_of)).collect();
    let (mut equalized, mut observed) = (graph.clone(), observed.clone());
    for (node, constants) in nodes.iter().zip(constants) {
        for (operand, tensor) in constants {
            if operand == 1 && node.op.weight_axis().is_some() {
                equalized.replace_constant(node.input(1), tensor);
            } else {
                equalized.set_constant(node.id, operand, tensor);
            }
        }
    }
    for value in graph.value_ids() {
        observed.0[value.index()].iter_mut().for_each(|seen| seen.scale_channels(&gains_of(value)));
    }
    (equalized, observed)
}

/// The constants that `node` needs in place of its own, by operand.
fn rescaled_constants(graph: &Graph, node: &Node, gains_of: impl Fn(ValueId) -> Vec<f32>) -> Vec<(usize, Tensor)> {
    let (before, after) = (gains_of(node.input(0)), gains_of(node.output()));
    let scaled = |operand: usize| {
        let constant = graph.constant(node.input(operand))?;
        let shape = shape::broadcast(constant.shape(), &[after.len()]).ok()?;
        let repeats = shape.iter().product::<usize>() / constant.elements().max(1);
        let values = constant.values::<f32>()?.iter().flat_map(|value| std::iter::repeat_n(value, repeats));
        Some((
            operand,
            Tensor::new(shape, values.zip(after.iter().cycle()).map(|(value, gain)| value * gain).collect()),
        ))
    };
    match node.op {
        _ if before.iter().chain(&after).all(|&gain| gain == 1.0) => Vec::new(),
        Op::Binary { kind: Binary::Add | Binary::Sub, .. } => (0..2).filter_map(scaled).collect(),
        _ if absorbs_scales(graph, node) => {
            let Some(weights) = graph.constant(node.input(1)) else { return Vec::new() };
            let mut values = weights.to_f32().into_owned();
            let layout = WeightLayout::of(graph, node);
            let undo: Vec<_> = before.iter().map(|gain| gain.recip()).collect();
            for (output, gain) in after.iter().enumerate() {
                let undo = &undo[layout.first_input(output)..][..layout.inputs];
                for tap in 0..layout.taps {
                    let row = &mut values[layout.index(output, tap, 0)..][..layout.inputs];
                    row.iter_mut().zip(undo).for_each(|(weight, undo)| *weight *= gain * undo);
                }
            }
            [(1, Tensor::new(weights.shape(), values))].into_iter().chain(scaled(2)).collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use quantize_engine::{Kernels, Program};
    use quantize_graph::{Activation, Build, PadMode, Padding, Pool, Reduction, Result, TensorType, Unary, Window};

    use super::*;
    use crate::Silent;
    use crate::calibration::{Detail, Observer};
    use crate::recovery::balance::{Caution, Problem};
    use crate::sensitivity::{Goal, Sensitivity};

    fn noise(shape: &[usize], seed: usize) -> Tensor {
        let values =
            (0..shape.iter().product()).map(|index: usize| ((index * index + 97 * seed * (index + 1)) as f32).sin());
        Tensor::new(shape, values.collect())
    }

    /// A layer whose output channels differ widely in range.
    fn layer(graph: &mut Graph, op: Op, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        let axis = op.weight_axis().unwrap();
        let run: usize = shape[axis + 1..].iter().product();
        let mut values = noise(shape, graph.node_count() + 1).to_f32().into_owned();
        values
            .iter_mut()
            .enumerate()
            .for_each(|(index, value)| *value *= 0.4f32.powi((index / run % shape[axis] % 4) as i32));
        let weights = graph.literal(Tensor::new(shape, values));
        let bias = graph.literal(Tensor::vector(vec![0.01; shape[axis]]));
        graph.add(op, &[x, weights, bias])
    }

    /// Every kind of op that scales pass through, and some that they do not.
    fn network() -> Result<Graph> {
        let window = Window::new([1, 1], Padding::Same);
        let conv = |activation| Op::Conv2d { window, activation };
        let mut graph = Graph::new();
        let x = graph.add_input("x", TensorType::f32([1, 4, 4, 4]))?;
        let capped = layer(&mut graph, conv(Activation::Relu6), x, &[4, 3, 3, 4])?;
        let doubled =
            layer(&mut graph, Op::DepthwiseConv2d { window, activation: Activation::Relu }, capped, &[1, 3, 3, 8])?;
        let halves = graph.split(doubled, 3, &[4, 4])?;
        let grouped = layer(&mut graph, conv(Activation::None), halves[0], &[8, 1, 1, 2])?;
        let widened = graph.pad(halves[1], &[[0, 0], [0, 0], [0, 0], [4, 0]], PadMode::Constant(0.0))?;
        let sum = graph.binary(Binary::Add, grouped, widened)?;
        let shifted = graph.binary_number(Binary::Sub, sum, 0.002)?;
        let squeezed = graph.reduce(Reduction::Mean, shifted, &[1, 2], true)?;
        let excited = layer(&mut graph, conv(Activation::None), squeezed, &[8, 1, 1, 8])?;
        let gate = graph.unary(Unary::Logistic, excited)?;
        let gated = graph.binary(Binary::Mul, gate, shifted)?;
        let bent = graph.unary(Unary::LeakyRelu(0.2), gated)?;
        let side = layer(&mut graph, conv(Activation::Relu), x, &[4, 1, 1, 4])?;
        let joined = graph.concat(&[bent, side], 3)?;
        let pool = Op::Pool {
            kind: Pool::Max,
            size: [2, 2],
            window: Window::new([2, 2], Padding::Valid),
            activation: Activation::None,
        };
        let pooled = graph.add(pool, &[joined])?;
        let flat = graph.reshape(pooled, &[1, 48])?;
        let y = layer(&mut graph, Op::FullyConnected { activation: Activation::None }, flat, &[3, 48])?;
        graph.add_output("y", y);
        Ok(graph)
    }

    #[test]
    fn the_float_function_stays_the_same() -> Result<()> {
        let graph = network()?;
        let samples: Vec<_> = (0..64).map(|seed| vec![noise(&[1, 4, 4, 4], 100 + seed)]).collect();
        let all = Vec::from_iter(0..64);
        let observed = Observer::new(&graph, Detail::Extremes)?.observe(&samples, &all, &Silent)?;
        let goals = vec![Goal { value: graph.outputs()[0].value, signal: None, is_logits: false }];
        let sensitivity = &Sensitivity::measure(&graph, goals, (&observed, 64), (&samples, &all), &Silent)?.unwrap();
        let (classes, caution) = (&Classes::new(&graph, |_| true), Caution { clipping: 1.0, weights: 1.0 });
        let gains = Problem { graph: &graph, classes, sensitivity, is_int8: &|_| true, caution }.solve(true).gains;
        let (equalized, _) = equalize(&graph, &observed, classes, &gains);

        let weights = |graph: &Graph| {
            graph.nodes().filter_map(|node| graph.constant(node.inputs.get(1).copied()?).cloned()).collect::<Vec<_>>()
        };
        let changed = weights(&graph).iter().zip(weights(&equalized)).filter(|(old, new)| *old != new).count();
        assert!(changed >= 6, "only {changed} constants changed");
        let (before, after) =
            (Program::new(&graph, Kernels::Reference)?, Program::new(&equalized, Kernels::Reference)?);
        for sample in &samples {
            let (expected, got) = (before.session().run(sample)?.remove(0), after.session().run(sample)?.remove(0));
            assert!(
                expected.to_f32().iter().zip(got.to_f32().iter()).all(|(a, b)| (a - b).abs() < 1e-4),
                "{expected:?} became {got:?}"
            );
        }
        Ok(())
    }
}
