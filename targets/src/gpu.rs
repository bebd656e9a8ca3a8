//! What LiteRT's GPU accelerator rejects, or takes and computes wrongly. Versions are those of the older GPU delegate.

use itertools::Itertools;
use quantize_graph::{Activation, Binary, DType, Graph, Node, Op, PadMode, Reduction, Unary, ValueId};

use crate::Requirement;
use crate::boards::has_many_scales;

/// Its tensors are images. It takes fewer axes too, but then broadcasts, pads and sums along the wrong ones.
pub(crate) const AXES: usize = 4;
/// It holds channels in vectors of this many, and a top-k counts the zeros that fill the last one up.
pub(crate) const LANES: usize = 4;

/// Of a node in its final form.
pub(crate) fn fault(graph: &Graph, node: &Node) -> Option<String> {
    let newest = match node.op {
        Op::FullyConnected { .. } => 9,
        Op::Dequantize | Op::TransposeConv { .. } => 3,
        _ => i32::MAX,
    };
    let mut values = node.inputs.iter().chain(&node.outputs);
    if let Some(reason) = form_fault(graph, node) {
        Some(reason.to_owned())
    } else if values.clone().any(|&value| graph.shape(value).len() > AXES) || has_other_axes(graph, node) {
        Some(format!("it takes at most {AXES} axes"))
    } else if values.any(|&value| graph.ty(value).dtype == DType::I64) {
        Some("it takes no int64".to_owned())
    } else if read_twice(graph, node).is_some() {
        Some("it cannot read one tensor twice".to_owned())
    } else if pools_padding(graph, node) {
        Some("it takes all padding for a pool's own".to_owned())
    } else if node.op == Op::EmbeddingLookup
        && graph.ty(node.input(1)).is_quantized()
        && !has_many_scales(graph.ty(node.input(1)))
    {
        Some("its table needs a scale for each row".to_owned())
    } else {
        (Requirement::of_node(graph, node).version > newest)
            .then(|| format!("it has only its forms up to version {newest}"))
    }
}

/// Whether `node` computes on tensors that are not yet images.
pub(crate) fn has_other_axes(graph: &Graph, node: &Node) -> bool {
    let is_exempt = matches!(node.op, Op::Reshape { .. } | Op::EmbeddingLookup)
        || node.inputs.iter().all(|&it| graph.constant(it).is_some());
    let is_image = |&operand: &ValueId| graph.shape(operand).len() == AXES;
    let is_number = |operand: ValueId| {
        graph.constant(operand).is_some_and(|it| it.shape().is_empty()) && !matches!(node.op, Op::Concat { .. })
    };
    let has_flat_indices = !matches!(node.op, Op::Gather { .. }) || graph.shape(node.input(1)).len() == 1;
    !(is_exempt || (has_flat_indices && images(node).iter().all(|it| is_image(it) || is_number(*it))))
}

/// The operands that must be images.
pub(crate) fn images(node: &Node) -> &[ValueId] {
    match node.op {
        Op::Gather { .. } | Op::Binary { kind: Binary::PRelu, .. } => &node.inputs[..1],
        _ if node.op.weight_axis().is_some() => &node.inputs[..1],
        _ => &node.inputs,
    }
}

/// The place of an operand that an earlier one is too.
pub(crate) fn read_twice(graph: &Graph, node: &Node) -> Option<usize> {
    let twice = node.inputs.iter().filter(|&&input| graph.constant(input).is_none()).duplicates().next()?;
    node.inputs.iter().rposition(|input| input == twice)
}

/// The GPU takes a concatenation with constant zeros for padding too, and leaves either out of a pool's windows.
pub(crate) fn pools_padding(graph: &Graph, node: &Node) -> bool {
    let pads = |maker: &Node| match maker.op {
        Op::Concat { .. } => maker.inputs.iter().any(|&input| graph.constant(input).is_some()),
        _ => matches!(maker.op, Op::Pad { .. }),
    };
    matches!(node.op, Op::Pool { .. }) && graph.producer(node.input(0)).is_some_and(pads)
}

/// What is wrong with a node whatever its axes and its precision.
pub(crate) fn form_fault(graph: &Graph, node: &Node) -> Option<&'static str> {
    let x = graph.ty(node.input(0));
    let is_real = x.dtype.is_float() || x.is_quantized();
    let is_constant = |operand: usize| graph.constant(node.input(operand)).is_some();
    Some(match node.op {
        Op::Softmax { beta } if beta != 1.0 => "it has no beta",
        Op::Cumsum { exclusive, reverse, .. } if exclusive || reverse => "it sums only forwards and inclusively",
        Op::TopK { .. } if !x.shape.last()?.is_multiple_of(LANES) => "its rows must be a multiple of 4 long",
        Op::Pad { mode: PadMode::Symmetric, .. } => "it does not pad symmetrically",
        Op::Pad { ref amounts, .. } if amounts.iter().rev().skip(AXES - 1).any(|&amount| amount != [0, 0]) => {
            "it pads no batch"
        }
        // It would merge the padding into the window after it, whatever that padding holds.
        Op::Pad { mode: PadMode::Constant(filler), .. } if filler != 0.0 => "it takes all padding for a window's own",
        Op::Unary(Unary::LeakyRelu(slope)) if !(0.0..=1.0).contains(&slope) => "its slope must be from 0 to 1",
        Op::DepthwiseConv2d { .. } if x.shape[3] != graph.shape(node.output())[3] => "it takes no depth multiplier",
        Op::Split { axis, .. } if !is_real || axis + AXES <= x.rank() => "it splits only real numbers, within a batch",
        Op::TransposeConv { activation, .. } if activation != Activation::None => "it takes no activation",
        Op::BatchMatMul { .. } if is_constant(0) => "its first operand cannot be constant",
        Op::FullyConnected { .. } if graph.producer(node.input(1)).is_some_and(|it| it.op != Op::Dequantize) => {
            "its weights must be constant"
        }
        Op::Gather { batch_dims, .. } if x.shape[..batch_dims].iter().any(|&size| size > 1) => {
            "it takes no batch of indices"
        }
        Op::Binary { kind: Binary::PRelu, .. } if !is_constant(1) || !has_slope_for_each_channel(graph, node) => {
            "it needs a constant slope for each channel"
        }
        Op::Binary { activation, .. } if !is_real && activation != Activation::None => {
            "on integers it ignores its activation"
        }
        Op::Slice { ref step, .. } if x.dtype == DType::Bool && step.iter().any(|&step| step > 1) => {
            "it takes only real numbers"
        }
        Op::Pad { .. }
        | Op::Cumsum { .. }
        | Op::TopK { .. }
        | Op::Resize { .. }
        | Op::DepthToSpace { .. }
        | Op::SpaceToDepth { .. }
        | Op::Reduce { kind: Reduction::Mean, .. }
        | Op::Binary { kind: Binary::Pow | Binary::SquaredDifference, .. }
            if !is_real =>
        {
            "it takes only real numbers"
        }
        Op::LogSoftmax
        | Op::L2Normalize
        | Op::LocalResponseNorm { .. }
        | Op::ArgMin { .. }
        | Op::Reverse { .. }
        | Op::ReverseSequence { .. }
        | Op::GatherNd
        | Op::ScatterNd { .. }
        | Op::OneHot { .. }
        | Op::SpaceToBatch { .. }
        | Op::BatchToSpace { .. }
        | Op::UpdateSlice
        | Op::Rfft
        | Op::Random { .. }
        | Op::Count { .. }
        | Op::NonMaxSuppression { .. }
        | Op::Detect(_)
        | Op::Custom(_)
        | Op::Lstm { .. }
        | Op::LoopStart
        | Op::LoopEnd { .. }
        | Op::If => "it has no such op",
        _ => return None,
    })
}

fn has_slope_for_each_channel(graph: &Graph, node: &Node) -> bool {
    let (channels, slopes) = (graph.shape(node.input(0)).last(), graph.ty(node.input(1)));
    slopes.rank() < AXES && channels == Some(&slopes.elements()) && channels == slopes.shape.last()
}
