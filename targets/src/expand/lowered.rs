//! Rewrites that depend on the types that the quantizer chose. No value changes.

use crate::{Place, Profile};
use quantize_graph::{
    Binary, Build, DType, Graph, Node, Op, Padding, Patch, Quantization, Result, Rewrite, Rule, Tensor, TensorType,
    ValueId, Window, rewrite,
};

use quantize_passes::matching::{is_reshape, require, with_operand};

pub(super) fn run(graph: &mut Graph, target: Profile) -> Result<()> {
    let is_missing = move |graph: &Graph, node: &Node| matches!(target.place(graph, node), Place::Missing(_));
    let mut rules =
        vec![Rule::new(convolve_for_dense).only_if(is_missing), Rule::new(quantize_by_way_of_int8).only_if(is_missing)];
    if target.release.is_none() && !target.gpu {
        rules.push(Rule::new(requantize_flags));
    }
    if target.has_all_index_types() {
        rules.push(Rule::new(flatten_int16_rows));
    } else if quantize_byte_inputs(graph) {
        rules.extend([Rule::new(dequantize_for_cast), Rule::new(requantize_bytes)]);
    }
    if rewrite(graph, "lowered", &rules)? {
        rewrite(graph, "lowered", &[Rule::new(merge_reshapes)])?;
    }
    if target.needs_arena() {
        rewrite(graph, "lowered", &[Rule::new(gather_step_of_lstm)])?;
    }
    Ok(())
}

/// One op takes less of the arena than a slice and a reshape.
fn gather_step_of_lstm(graph: &Graph, reshape: &Node) -> Rewrite {
    let slice = graph.sole_producer(reshape.input(0)).filter(|_| is_reshape(reshape))?;
    let lstm = graph.producer(slice.input(0)).filter(|lstm| lstm.output() == slice.input(0))?;
    let (Op::Slice { begin, size, .. }, &Op::Lstm { time_major, .. }) = (&slice.op, &lstm.op) else { return None };
    let (axis, whole, wanted) = (usize::from(!time_major), graph.shape(lstm.output()), graph.shape(reshape.output()));
    let step_of_rank = |rank: usize| [&whole[..axis], &vec![1; rank], &whole[axis + 1..]].concat();
    let rank = wanted.len().checked_sub(2)?;
    require!(
        *size == step_of_rank(1)
            && wanted == step_of_rank(rank)
            && graph.ty(lstm.output()).with_shape(wanted) == *graph.ty(reshape.output())
    );
    graph.replace(&[slice, reshape], |patch| {
        let index = patch.literal(Tensor::new(vec![1; rank], vec![begin[axis] as i32]));
        patch.add(Op::Gather { axis, batch_dims: 0 }, &[lstm.output(), index])
    })
}

/// A dense layer is a 1×1 convolution of a row of pixels, and that may have a scale for each channel on every board.
fn convolve_for_dense(graph: &Graph, dense: &Node) -> Rewrite {
    let Op::FullyConnected { activation } = dense.op else { return None };
    let weights = graph.constant(dense.input(1)).filter(|_| graph.ty(dense.input(0)).is_quantized())?;
    let &[units, depth] = weights.shape() else { return None };
    let result = graph.ty(dense.output());
    let rows = result.elements() / units;
    graph.replace(&[dense], |patch| {
        let pixels = patch.reshape(dense.input(0), &[1, 1, rows, depth])?;
        let kernels = patch.literal(weights.reshaped([units, 1, 1, depth]));
        let op = Op::Conv2d { window: Window::new([1, 1], Padding::Valid), activation };
        let made =
            patch.add_typed(op, &[pixels, kernels, dense.input(2)], vec![result.with_shape([1, 1, rows, units])])?;
        patch.reshape(made[0], &result.shape)
    })
}

/// A mask of zeros and ones need not pass through floats: as int8 with a scale of 1, it is quantized already. A cast wraps
/// where QUANTIZE saturates, so integers are clamped first.
fn requantize_flags(graph: &Graph, quantize: &Node) -> Rewrite {
    const WIDEST: f32 = 4.5;
    let ty = graph.ty(quantize.output());
    let ((scale, _), (least, greatest)) =
        (ty.scale_and_zero().filter(|_| quantize.op == Op::Quantize)?, ty.dtype.limits());
    let cast = graph.producer(quantize.input(0)).filter(|cast| cast.op == Op::Cast(DType::F32))?;
    let holds_flags = match graph.ty(cast.input(0)).dtype {
        DType::I32 | DType::I64 => scale * (greatest - least) as f32 <= WIDEST,
        dtype => dtype == DType::Bool,
    };
    require!(holds_flags && matches!(ty.dtype, DType::I8 | DType::I16));
    graph.replace(&[cast, quantize], |patch| {
        let bytes = TensorType::quantized(DType::I8, ty.shape.clone(), Quantization::per_tensor(1.0, 0));
        let mut flags = cast.input(0);
        if graph.ty(flags).dtype != DType::Bool {
            flags = patch.tracing(&cast.trace).binary_number(Binary::Maximum, flags, i8::MIN.into())?;
            flags = patch.binary_number(Binary::Minimum, flags, i8::MAX.into())?;
        }
        let flags = patch.tracing(&cast.trace).add_typed(Op::Cast(DType::I8), &[flags], vec![bytes])?;
        Ok(patch.tracing(&quantize.trace).add_typed(Op::Quantize, &flags, vec![ty.clone()])?[0])
    })
}

/// Micro makes uint8 only of int8, whose levels are the same less 128.
fn quantize_by_way_of_int8(graph: &Graph, quantize: &Node) -> Rewrite {
    let unsigned = graph.ty(quantize.output());
    let (scale, zero) =
        unsigned.scale_and_zero().filter(|_| quantize.op == Op::Quantize && unsigned.dtype == DType::U8)?;
    let signed = TensorType::quantized(DType::I8, unsigned.shape.clone(), Quantization::per_tensor(scale, zero - 128));
    graph.replace(&[quantize], |patch| {
        let levels = patch.add_typed(Op::Quantize, &quantize.inputs, vec![signed])?;
        Ok(patch.add_typed(Op::Quantize, &levels, vec![unsigned.clone()])?[0])
    })
}

/// Older releases take an int16 dense layer with a scale for each channel only as a matrix, and compute garbage
/// otherwise. They take no int16 softmax of over four axes.
fn flatten_int16_rows(graph: &Graph, node: &Node) -> Rewrite {
    let x = graph.ty(node.input(0));
    let has_other_rank = match node.op {
        Op::FullyConnected { .. } => x.rank() != 2 && graph.ty(node.input(1)).scale_and_zero().is_none(),
        Op::Softmax { .. } => x.rank() > 4,
        _ => false,
    };
    require!(has_other_rank && x.dtype == DType::I16 && x.is_quantized());
    graph.replace(&[node], |patch| on_matrix(patch, graph, node))
}

fn on_matrix(patch: &mut Patch<'_>, graph: &Graph, node: &Node) -> Result<ValueId> {
    let (shape, result) = (graph.shape(node.input(0)), graph.ty(node.output()));
    let (rows, last) = (shape[..shape.len() - 1].iter().product(), shape.len() - 1);
    let matrix = patch.reshape(node.input(0), &[rows, shape[last]])?;
    let ty = result.with_shape([rows, result.shape[last]]);
    let made = patch.add_typed(node.op.clone(), &with_operand(node, 0, matrix), vec![ty])?;
    patch.reshape(made[0], &result.shape)
}

/// Micro casts no uint8, but dequantizes it. With a scale of 1, an input of bytes still takes them as they are.
fn quantize_byte_inputs(graph: &mut Graph) -> bool {
    let is_cast_to_float = |&input: &ValueId| {
        let is_raw = graph.ty(input).dtype == DType::U8 && !graph.ty(input).is_quantized() && !graph.is_output(input);
        is_raw && graph.users(input).len() > 0 && graph.users(input).all(|user| user.op == Op::Cast(DType::F32))
    };
    let inputs: Vec<_> = graph.inputs().iter().map(|port| port.value).filter(is_cast_to_float).collect();
    for &input in &inputs {
        graph.quantize_input(input, Quantization::per_tensor(1.0, 0));
    }
    !inputs.is_empty()
}

fn dequantize_for_cast(graph: &Graph, cast: &Node) -> Rewrite {
    require!(cast.op == Op::Cast(DType::F32) && is_byte_input(graph, cast.input(0)));
    graph.replace(&[cast], |patch| patch.add(Op::Dequantize, &cast.inputs))
}

/// Saves a float copy of the input, which is often the largest tensor in the arena.
fn requantize_bytes(graph: &Graph, quantize: &Node) -> Rewrite {
    let ty = graph.ty(quantize.output());
    require!(quantize.op == Op::Quantize && ty.dtype == DType::I8);
    let widening = graph
        .producer(quantize.input(0))
        .filter(|maker| maker.op != Op::Quantize && is_byte_input(graph, maker.input(0)))?;
    graph.replace(&[quantize], |patch| Ok(patch.add_typed(Op::Quantize, &widening.inputs, vec![ty.clone()])?[0]))
}

fn is_byte_input(graph: &Graph, value: ValueId) -> bool {
    let ty = graph.ty(value);
    ty.dtype == DType::U8 && ty.scale_and_zero() == Some((1.0, 0)) && graph.producer(value).is_none()
}

pub(super) fn merge_reshapes(graph: &Graph, outer: &Node) -> Rewrite {
    let inner = graph.producer(outer.input(0)).filter(|inner| is_reshape(outer) && is_reshape(inner))?;
    graph.replace(&[outer], |patch| patch.reshape(inner.input(0), graph.shape(outer.output())))
}
