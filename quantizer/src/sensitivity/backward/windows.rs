//! Layers and pools: each output pixel hands its gradient back to the pixels under its taps.

use itertools::{Itertools, iproduct, izip};
use quantize_engine::Operand;
use quantize_graph::{Activation, Op, Padding, Pool, Tensor, TensorType};

use super::{Adjoint, Edge, FloatKernel, add_to, adjoint};
use crate::layout::{WeightLayout, tap_source};

/// The most that is listed for one op.
const MOST_TAPS: usize = 1 << 25;

/// For each output pixel and tap, the input pixel.
struct Taps {
    sources: Vec<u32>,
    per_pixel: usize,
}

impl Taps {
    const PADDING: u32 = u32::MAX;

    fn new(Edge { graph, node, y, .. }: Edge<'_>, per_pixel: usize) -> Option<Self> {
        let (source, pixels) = (tap_source(graph, node), graph.ty(y).elements() / graph.shape(y).last()?);
        (pixels.saturating_mul(per_pixel) <= MOST_TAPS).then_some(())?;
        let sources = iproduct!(0..pixels, 0..per_pixel).map(|(pixel, tap)| source(pixel, tap));
        Some(Self {
            sources: sources.map(|pixel| pixel.map_or(Self::PADDING, |pixel| pixel as u32)).collect(),
            per_pixel,
        })
    }

    /// For each output pixel, the taps that are not padding, each with its input pixel.
    fn by_pixel(&self) -> impl Iterator<Item = impl Iterator<Item = (usize, usize)> + Clone> {
        self.sources.chunks_exact(self.per_pixel).map(|sources| {
            let inside = sources.iter().enumerate().filter(|(_, source)| **source != Self::PADDING);
            inside.map(|(tap, &source)| (tap, source as usize))
        })
    }
}

pub(super) fn layer(edge @ Edge { graph, node, y, .. }: Edge<'_>) -> Option<Adjoint> {
    let (layout, weights) = (WeightLayout::of(graph, node), graph.constant(node.input(1))?.to_f32().into_owned());
    let WeightLayout { outputs, inputs, groups, .. } = layout;
    let (dense, pixels) = (Op::FullyConnected { activation: Activation::None }, graph.ty(y).elements() / outputs);
    if let Op::Conv2d { window, .. } | Op::DepthwiseConv2d { window, .. } = node.op
        && let &[_, rows, columns, _] = graph.shape(node.input(1))
        && (window.stride, window.padding, rows * columns % 2) == ([1, 1], Padding::Same, 1)
        && (groups == 1 || (inputs, outputs) == (1, groups))
    {
        return mirrored(edge, &layout, &weights);
    }
    let taps = Taps::new(edge, layout.taps)?;
    if groups > 1 {
        return adjoint(move |_, dy, dx| {
            spread_by_group(&layout, &weights, &taps, dy, dx);
            Ok(())
        });
    }
    let width = layout.taps * inputs;
    (pixels.saturating_mul(width) <= MOST_TAPS).then_some(())?;
    let transposed = iproduct!(0..layout.taps, 0..inputs, 0..outputs);
    let transposed = transposed.map(|(tap, input, output)| weights[layout.index(output, tap, input)]).collect();
    let (weights, bias) = (Tensor::new([width, outputs], transposed), Tensor::vector(vec![0.0f32; width]));
    let operands =
        [Operand::Variable(&TensorType::f32([pixels, outputs])), Operand::Constant(&weights), Operand::Constant(&bias)];
    let kernel = FloatKernel::new(&dense, &operands, &TensorType::f32([pixels, width]))?;
    adjoint(move |_, dy, dx| {
        for (patch, taps) in kernel.run(&[dy])?.chunks_exact(width).zip(taps.by_pixel()) {
            taps.for_each(|(tap, source)| add_to(&mut dx[source * inputs..][..inputs], &patch[tap * inputs..]));
        }
        Ok(())
    })
}

/// The gradient of a centred convolution without stride is the same convolution with its kernel turned round.
fn mirrored(Edge { graph, node, x, y, .. }: Edge<'_>, layout: &WeightLayout, weights: &[f32]) -> Option<Adjoint> {
    let mut shape = graph.shape(node.input(1)).to_vec();
    if let Op::Conv2d { .. } = node.op {
        (shape[0], shape[3]) = (layout.inputs * layout.groups, layout.outputs_per_group());
    }
    let turned = match node.op {
        Op::Conv2d { .. } if layout.groups > 1 => iproduct!(0..layout.outputs, (0..layout.taps).rev())
            .map(|(output, tap)| weights[layout.index(output, tap, 0)])
            .collect_vec(),
        Op::DepthwiseConv2d { .. } if layout.outputs > layout.groups => return None,
        _ => iproduct!(0..layout.inputs, (0..layout.taps).rev(), 0..layout.outputs)
            .map(|(input, tap, output)| weights[layout.index(output, tap, input)])
            .collect_vec(),
    };
    let (weights, bias) = (Tensor::new(shape, turned), Tensor::vector(vec![0.0f32; graph.shape(x)[3]]));
    let operands = [Operand::Variable(graph.ty(y)), Operand::Constant(&weights), Operand::Constant(&bias)];
    let kernel = FloatKernel::new(&node.op.with_activation(Activation::None)?, &operands, graph.ty(x))?;
    adjoint(move |_, dy, dx| {
        add_to(dx, &kernel.run(&[dy])?);
        Ok(())
    })
}

fn spread_by_group(layout: &WeightLayout, weights: &[f32], taps: &Taps, dy: &[f32], dx: &mut [f32]) {
    let channels = layout.inputs * layout.groups;
    for (dy, taps) in dy.chunks_exact(layout.outputs).zip(taps.by_pixel()) {
        for (tap, source) in taps {
            let (sums, weights) = (&mut dx[source * channels..][..channels], &weights[layout.index(0, tap, 0)..]);
            if layout.outputs == channels && layout.index(1, 0, 0) == 1 {
                izip!(sums, dy, weights).for_each(|(sum, slope, weight)| *sum += slope * weight);
                continue;
            }
            for (output, slope) in dy.iter().enumerate() {
                let sums = &mut sums[layout.first_input(output)..][..layout.inputs];
                sums.iter_mut()
                    .zip(&weights[layout.index(output, 0, 0)..])
                    .for_each(|(sum, weight)| *sum += slope * weight);
            }
        }
    }
}

pub(super) fn pool(edge @ Edge { graph, node, x, y, .. }: Edge<'_>) -> Option<Adjoint> {
    let Op::Pool { kind, size, .. } = node.op else { return None };
    let (taps, channels) = (Taps::new(edge, size[0].saturating_mul(size[1]))?, graph.shape(x)[3]);
    adjoint(move |activations, dy, dx| {
        let mut left = vec![0.0; channels];
        for (dy, results, taps) in
            izip!(dy.chunks_exact(channels), activations.of(y).chunks_exact(channels), taps.by_pixel())
        {
            let share = if kind == Pool::Average { 1.0 / taps.clone().count() as f32 } else { 1.0 };
            left.iter_mut().zip(dy).for_each(|(left, slope)| *left = slope * share);
            for (_, source) in taps {
                let (sums, values) =
                    (&mut dx[source * channels..][..channels], &activations.of(x)[source * channels..]);
                if kind == Pool::Average {
                    add_to(sums, &left);
                    continue;
                }
                // The first of equal maxima takes it all.
                for (sum, left, value, result) in izip!(sums, &mut left, values, results) {
                    let taken = if value == result { *left } else { 0.0 };
                    (*sum, *left) = (*sum + taken, *left - taken);
                }
            }
        }
        Ok(())
    })
}
