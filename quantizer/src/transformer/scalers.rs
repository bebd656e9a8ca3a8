//! Where the int16 stream meets an int8 layer.
//!
//! The stream has its own units, so equalization cannot scale the channels that are rounded to int8 there. A 1×1 depthwise
//! convolution on the int16 side can undo any gain. It also takes each channel's mean off, which is most of an outlier.

use std::collections::HashSet;

use itertools::Itertools;
use quantize_graph::{Activation, Build, Graph, Identity, Node, Rewrite, Tensor, Trace, ValueId};
use quantize_passes::matching::{is_reshape, require, with_operand};
use quantize_targets::scale_channels;

use super::IsFree;
use super::dense::Dense;
use super::stream::wide_nodes;
use super::survey::Survey;
use crate::plan::scales_channels;

pub(super) struct Borders<'s> {
    survey: &'s Survey,
    /// The tensors of the stream that int8 layers read.
    read: HashSet<Identity>,
    /// The results of int8 layers that join it.
    written: HashSet<Identity>,
}

impl<'s> Borders<'s> {
    pub fn of(graph: &Graph, survey: &'s Survey) -> Self {
        let is_wide = wide_nodes(graph);
        let is_wide = |node: &Node| is_wide[node.id.index()];
        let layers = || graph.nodes().filter(|node| node.op.weight_axis().is_some() && !is_wide(node));
        let read = layers().map(|layer| layer.input(0)).filter(|&x| graph.producer(x).is_some_and(is_wide));
        let written = layers().map(Node::output).filter(|&y| graph.users(y).any(is_wide));
        let identity = |value| graph.identity(value).cloned();
        Self { survey, read: read.filter_map(identity).collect(), written: written.filter_map(identity).collect() }
    }

    /// One scaler serves all the layers that read the same tensor as `layer`.
    pub fn scale_before(&self, graph: &Graph, layer: &Node, is_free: IsFree<'_>) -> Rewrite {
        let x = layer.op.weight_axis().map(|_| layer.input(0))?;
        require!(self.read.contains(graph.identity(x)?));
        let is_reader = |user: &&Node| user.op.weight_axis().is_some() && user.input(0) == x && is_free(graph, user);
        let readers = graph.users(x).filter(is_reader).filter(|user| !scales_channels(graph, user)).collect_vec();
        require!(readers.iter().any(|reader| reader.id == layer.id));
        // A convolution's padding would no longer be zero.
        let dense: Option<Vec<_>> = readers.iter().map(|reader| Dense::of(graph, reader)).collect();
        let means = &self.survey.of(graph, x)?.means;
        let centres = if dense.is_some() { means.clone() } else { vec![0.0; means.len()] };
        let is_theirs_alone = !graph.is_output(x) && graph.users(x).len() == readers.len();
        let scaler = Scaler::making(graph, x).filter(|_| is_theirs_alone).unwrap_or_else(|| Scaler {
            x,
            factors: vec![1.0; means.len()],
            shifts: vec![0.0; means.len()],
            trace: graph.producer(x).map(|maker| maker.trace.clone()).unwrap_or_default(),
        });

        graph.replace_many(&[], |patch| {
            let shifts = scaler.shifts.iter().zip(&centres).map(|(shift, centre)| shift - centre).collect();
            let scaled =
                scale_channels(patch.tracing(&scaler.trace), scaler.x, scaler.factors, shifts, Activation::None)?;
            let scaled = patch.reshape(scaled, graph.shape(x))?;
            for (place, reader) in readers.iter().enumerate() {
                let mut operands = with_operand(reader, 0, scaled);
                if let Some(dense) = &dense {
                    operands[2] = patch.literal(Tensor::vector(dense[place].bias_for_shifted(&centres)));
                }
                let result = patch.tracing(&reader.trace).add(reader.op.clone(), &operands)?;
                patch.replace(reader.output(), result);
            }
            Ok(())
        })
    }

    pub fn scale_after(&self, graph: &Graph, layer: &Node) -> Rewrite {
        require!(layer.op.weight_axis().is_some() && !scales_channels(graph, layer));
        require!(self.written.contains(graph.identity(layer.output())?));
        let means = &self.survey.of(graph, layer.output())?.means;
        let centres = if layer.op.activation()? == Activation::None { means.clone() } else { vec![0.0; means.len()] };
        let bias =
            graph.constant(layer.input(2))?.values::<f32>()?.iter().zip(&centres).map(|(bias, centre)| bias - centre);
        let bias = Tensor::vector(bias.collect());
        graph.replace(&[layer], |patch| {
            let operands = with_operand(layer, 2, patch.literal(bias));
            let centred = patch.add(layer.op.clone(), &operands)?;
            scale_channels(patch, centred, vec![1.0; centres.len()], centres, Activation::None)
        })
    }
}

/// `x · factors + shifts`.
struct Scaler {
    x: ValueId,
    factors: Vec<f32>,
    shifts: Vec<f32>,
    trace: Trace,
}

impl Scaler {
    /// A norm's own gain and bias, if those make `value` and nothing else.
    fn making(graph: &Graph, value: ValueId) -> Option<Self> {
        let maker = graph.producer(value)?;
        let layer = if is_reshape(maker) { graph.sole_producer(maker.input(0))? } else { maker };
        require!(scales_channels(graph, layer) && layer.op.activation() == Some(Activation::None));
        require!(graph.ty(layer.input(0)) == graph.ty(layer.output()));
        require!(graph.shape(layer.output()).last() == graph.shape(value).last());
        let [factors, shifts] = [1, 2].map(|operand| Some(graph.constant(layer.input(operand))?.to_f32().into_owned()));
        Some(Self { x: layer.input(0), factors: factors?, shifts: shifts?, trace: layer.trace.clone() })
    }
}
