//! Folds a reversal of the channels, as from RGB to BGR, into the convolution after it.

use quantize_graph::{Build, Graph, Node, Op, Rewrite};

use crate::matching::{reapply, require};

pub(super) fn reverse_weights(graph: &Graph, layer: &Node) -> Rewrite {
    const REVERSAL: Op = Op::Reverse { axis: 3 };
    require!(matches!(layer.op, Op::Conv2d { .. }));
    let (x, weights) = (layer.input(0), layer.input(1));
    require!(graph.constant(weights)?.grid().is_none() && graph.shape(weights)[3] == graph.shape(x)[3]);
    let pad = graph.sole_producer(x).filter(|it| matches!(&it.op, Op::Pad { amounts, .. } if amounts[3] == [0, 0]));
    let reversal = graph.sole_producer(pad.map_or(x, |pad| pad.input(0))).filter(|it| it.op == REVERSAL)?;
    graph.replace(&[reversal, layer], |patch| {
        let reversed = patch.add(REVERSAL, &[weights])?;
        let x = pad.map_or(Ok(reversal.input(0)), |pad| reapply(patch, pad, reversal.input(0)))?;
        patch.add(layer.op.clone(), &[x, reversed, layer.input(2)])
    })
}
