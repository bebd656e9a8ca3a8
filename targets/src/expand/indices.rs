//! TFLite Micro and the GPU have no int64 indices, which no tensor is long enough to need, and they move no uint8.

use quantize_graph::{
    Build, DType, Ends, Graph, Node, Op, Port, Result, Rewrite, Tensor, TensorType, ValueId, Warning, rewrite,
};

use quantize_passes::matching::{is_reshape, require, with_operand};
use quantize_passes::{Rules, rules};

use crate::Profile;

pub(super) fn rules() -> Rules {
    rules![gather_by_int32, search_in_int32, widen_indices_last, widen_bytes_first]
}

/// The int32 form of an op that gives int64 positions.
fn narrowed(op: &Op) -> Option<Op> {
    match *op {
        Op::ArgMax { axis, dtype: DType::I64 } => Some(Op::ArgMax { axis, dtype: DType::I32 }),
        Op::ArgMin { axis, dtype: DType::I64 } => Some(Op::ArgMin { axis, dtype: DType::I32 }),
        _ => None,
    }
}

/// A gather takes int32 indices, where they are constant or were int32 before a cast.
fn gather_by_int32(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::Gather { .. } | Op::GatherNd) && graph.ty(node.input(1)).dtype == DType::I64);
    let indices = node.input(1);
    let source = graph.producer(indices).filter(|cast| cast.op == Op::Cast(DType::I64)).map(|cast| cast.input(0));
    let constant = graph.constant(indices);
    require!(source.is_some() || constant.is_some());
    graph.replace(&[node], |patch| {
        let narrow = match constant {
            Some(wide) => patch.literal(Tensor::from_i64(TensorType::new(DType::I32, wide.shape()), wide.to_i64())),
            None => patch.cast(source.unwrap_or(indices), DType::I32)?,
        };
        patch.add(node.op.clone(), &with_operand(node, 1, narrow))
    })
}

/// ARG_MAX gives int32. The cast back to int64 then merges with whatever reads it.
fn search_in_int32(graph: &Graph, node: &Node) -> Rewrite {
    let op = narrowed(&node.op)?;
    graph.replace(&[node], |patch| patch.add(op, &node.inputs).and_then(|found| patch.cast(found, DType::I64)))
}

/// A cast to int64 comes after a reshape, a slice or a transpose, so that it meets its reader.
fn widen_indices_last(graph: &Graph, reshape: &Node) -> Rewrite {
    let cast = graph.producer(*reshape.inputs.first()?).filter(|cast| cast.op == Op::Cast(DType::I64))?;
    let moves_ids = matches!(reshape.op, Op::Slice { .. } | Op::Transpose { .. })
        && before_widening(graph, cast.output()).is_some();
    require!(is_reshape(reshape) || moves_ids);
    graph.replace(&[reshape], |patch| {
        let reshaped = patch.add(reshape.op.clone(), &cast.inputs)?;
        patch.tracing(&cast.trace).cast(reshaped, DType::I64)
    })
}

/// Bytes become floats before they are moved.
fn widen_bytes_first(graph: &Graph, cast: &Node) -> Rewrite {
    require!(cast.op == Op::Cast(DType::F32) && graph.ty(cast.input(0)).dtype == DType::U8);
    let mover = graph.producer(cast.input(0)).filter(|mover| mover.op.only_moves() && mover.outputs.len() == 1)?;
    require!(mover.inputs[1..].iter().all(|&indices| graph.ty(indices).dtype != DType::U8));
    graph.replace(&[cast], |patch| {
        let widened = patch.cast(mover.input(0), DType::F32)?;
        patch.tracing(&mover.trace).add(mover.op.clone(), &with_operand(mover, 0, widened))
    })
}

/// Token ids and masks are often int64. Where Micro only looks them up, moves them or casts them, they become int32, which
/// is a change of the interface.
pub fn narrow_inputs(graph: &mut Graph, target: Profile) -> Result<Option<Warning>> {
    let is_wide = |port: &&Port| graph.ty(port.value).dtype == DType::I64;
    let names: Vec<_> = graph.visible_inputs().iter().filter(is_wide).map(|port| port.name.clone()).collect();
    if names.is_empty() || !target.needs_arena() {
        return Ok(None);
    }
    let enter = |ends: &mut Ends, _, port: &Port| {
        let ty = graph.ty(port.value);
        if !names.contains(&port.name) {
            return ends.input(port, ty.clone());
        }
        ends.trace = graph.users(port.value).next().map(|user| user.trace.clone()).unwrap_or_default();
        ends.input(port, TensorType::new(DType::I32, ty.shape.clone())).and_then(|narrow| ends.cast(narrow, DType::I64))
    };
    *graph = graph.with_ends(enter, |_, _, output| Ok(output))?;
    let rules = rules![gather_by_int32, widen_indices_last, cast_from_int32, compare_in_int32];
    rewrite(graph, "narrow inputs", &rules)?;
    Ok(Some(Warning::new(format!("{} has no int64, so these inputs are int32", target.runtime_name())).listing(names)))
}

/// What `value` was, if it is an int32 cast to int64.
fn before_widening(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let cast = graph.producer(value).filter(|cast| cast.op == Op::Cast(DType::I64))?;
    Some(cast.input(0)).filter(|&source| graph.ty(source).dtype == DType::I32)
}

fn cast_from_int32(graph: &Graph, cast: &Node) -> Rewrite {
    let Op::Cast(dtype) = cast.op else { return None };
    let narrow = before_widening(graph, cast.input(0))?;
    graph.replace(&[cast], |patch| patch.cast(narrow, dtype))
}

/// Such as ids with that of the padding.
fn compare_in_int32(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::Compare(_)));
    let (narrow, wide) = (before_widening(graph, node.input(0))?, graph.constant(node.input(1))?);
    require!(wide.to_i64().into_iter().all(|value| i32::try_from(value).is_ok()));
    graph.replace(&[node], |patch| {
        let other = patch.literal(Tensor::from_i64(TensorType::new(DType::I32, wide.shape()), wide.to_i64()));
        patch.add(node.op.clone(), &[narrow, other])
    })
}

/// An output that is an int32 cast to int64 stays int32, which is a change of the interface.
pub(super) fn narrow_outputs(graph: &mut Graph, target: Profile) -> Result<Option<Warning>> {
    let (mut outputs, mut changed) = (Vec::new(), Vec::new());
    for port in graph.outputs() {
        let narrow = before_widening(graph, port.value);
        changed.extend(narrow.map(|_| port.name.clone()));
        outputs.push((port.name.clone(), narrow.unwrap_or(port.value)));
    }
    if changed.is_empty() {
        return Ok(None);
    }
    let mut narrowed = graph.cut_at(&outputs)?;
    narrowed.copy_interface(graph);
    *graph = narrowed;
    Ok(Some(
        Warning::new(format!("{} cannot compute int64, so these outputs are int32", target.runtime_name()))
            .listing(changed),
    ))
}
