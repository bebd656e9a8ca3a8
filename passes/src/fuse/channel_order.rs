//! Folds a reversal of the channels, as from RGB to BGR, into the convolution after it.

use quantize_graph::{Build, Graph, Node, Op, Rewrite};

use crate::matching::{reapply, require};

pub(super) fn reverse_weights(graph: &Graph, layer: &Node) -> Rewrite {
    require!(matches!(layer.op, Op::Conv2d { .. }));
    let (mut x, weights) = (layer.input(0), layer.input(1));
    require!(graph.constant(weights)?.grid().is_none() && graph.shape(weights)[3] == graph.shape(x)[3]);
    let (mut channels, mut moves) = (3, Vec::new());
    let reversal = loop {
        let maker = graph.sole_producer(x)?;
        match &maker.op {
            Op::Reverse { axis } if *axis == channels => break maker,
            Op::Transpose { permutation } => channels = permutation[channels],
            Op::Pad { amounts, .. } if amounts[channels] == [0, 0] => {}
            _ => return None,
        }
        moves.push(maker);
        x = maker.input(0);
    };
    graph.replace(&[reversal, layer], |patch| {
        let reversed = patch.add(Op::Reverse { axis: 3 }, &[weights])?;
        let x = moves.iter().rev().try_fold(reversal.input(0), |x, step| reapply(patch, step, x))?;
        patch.add(layer.op.clone(), &[x, reversed, layer.input(2)])
    })
}
