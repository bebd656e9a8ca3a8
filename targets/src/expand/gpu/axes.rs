//! Has every op compute on four axes, between reshapes. Those of neighbouring ops then cancel.

use itertools::Itertools;
use quantize_graph::shape::{inverse, with_rank};
use quantize_graph::{Binary, Build, Graph, Node, Op, Patch, Result, Rewrite, ValueId, infer};
use quantize_passes::matching::{is_reshape, replace_outputs, require};

use crate::gpu::{AXES, has_other_axes, images};

/// For each of the four new axes, the old ones that it joins.
struct View {
    groups: Vec<Vec<usize>>,
    rank: usize,
}

impl View {
    /// Absent if the op treats more than four axes differently.
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let rank = images(node).iter().map(|&operand| graph.shape(operand).len()).max()?;
        let shapes = images(node).iter().map(|&operand| with_rank(graph.shape(operand), rank)).collect_vec();
        let own = own_axes(&node.op, &shapes[0]);
        let mut groups = (0..rank).map(|axis| vec![axis]).collect_vec();
        if rank > AXES {
            groups.retain(|axes| own.contains(&axes[0]) || shapes.iter().any(|shape| shape[axes[0]] != 1));
            let left = groups.concat();
            let are_alike = |before: usize, after: usize| match &node.op {
                Op::Transpose { permutation } => permutation
                    .iter()
                    .filter(|axis| left.contains(axis))
                    .tuple_windows()
                    .any(|(&a, &b)| [a, b] == [before, after]),
                _ => {
                    !own.contains(&before)
                        && !own.contains(&after)
                        && shapes.iter().all(|it| (it[before] == 1) == (it[after] == 1))
                }
            };
            let join = |first: Vec<usize>, next: Vec<usize>| {
                if are_alike(first[first.len() - 1], next[0]) { Ok([first, next].concat()) } else { Err((first, next)) }
            };
            groups = groups.into_iter().coalesce(join).collect();
        }
        let added = vec![Vec::new(); AXES.checked_sub(groups.len())?];
        Some(Self { groups: [added, groups].concat(), rank })
    }

    fn shape(&self, shape: &[usize]) -> Vec<usize> {
        let shape = with_rank(shape, self.rank);
        self.groups.iter().map(|axes| axes.iter().map(|&axis| shape[axis]).product()).collect()
    }

    fn axis(&self, old: usize) -> usize {
        self.groups.iter().position(|axes| axes.contains(&old)).expect("an op's own axes are kept")
    }

    /// Axes that were joined or added all had the `idle` value.
    fn per_axis<T: Copy>(&self, values: &[T], idle: T) -> Vec<T> {
        self.groups.iter().map(|axes| axes.first().map_or(idle, |&axis| values[axis])).collect()
    }

    fn op(&self, old: &Op) -> Op {
        let mut op = old.clone();
        match &mut op {
            Op::Reduce { axes, keep_dims, .. } => {
                (*axes, *keep_dims) = (axes.iter().map(|&axis| self.axis(axis)).collect(), true)
            }
            Op::Gather { axis, batch_dims } => (*axis, *batch_dims) = (self.axis(*axis), 0),
            Op::Concat { axis } | Op::Split { axis, .. } | Op::Cumsum { axis, .. } | Op::ArgMax { axis, .. } => {
                *axis = self.axis(*axis)
            }
            Op::Slice { begin, size, step } => {
                (*begin, *size, *step) = (self.per_axis(begin, 0), self.shape(size), self.per_axis(step, 1))
            }
            Op::Pad { amounts, .. } => *amounts = self.per_axis(amounts, [0, 0]),
            Op::Tile { multiples } => *multiples = self.per_axis(multiples, 1),
            Op::Transpose { permutation } => {
                let places = inverse(permutation);
                *permutation =
                    (0..AXES).sorted_by_key(|&axis| self.groups[axis].first().map(|&old| places[old])).collect();
            }
            _ => {}
        }
        op
    }
}

/// The axes that `op` works along, on data of `shape`.
fn own_axes(op: &Op, shape: &[usize]) -> Vec<usize> {
    let last = |count: usize| (shape.len().saturating_sub(count)..shape.len()).collect();
    match op {
        Op::Reduce { axes, .. } => axes.clone(),
        Op::Gather { axis, .. }
        | Op::Concat { axis }
        | Op::Split { axis, .. }
        | Op::Cumsum { axis, .. }
        | Op::ArgMax { axis, .. } => vec![*axis],
        Op::Slice { size, .. } => size.iter().zip(shape).positions(|(size, whole)| size != whole).collect(),
        Op::Pad { amounts, .. } => amounts.iter().positions(|&amount| amount != [0, 0]).collect(),
        Op::Tile { multiples } => multiples.iter().positions(|&times| times != 1).collect(),
        Op::BatchMatMul { .. } => last(2),
        Op::Transpose { .. } | Op::Binary { .. } if *op != Op::binary(Binary::PRelu) => Vec::new(),
        Op::Unary(_) | Op::Compare(_) | Op::Select | Op::Clamp { .. } | Op::Cast(_) | Op::Quantize | Op::Dequantize => {
            Vec::new()
        }
        _ => last(1),
    }
}

pub(super) fn needs_several_steps(graph: &Graph, node: &Node) -> bool {
    !is_reshape(node) && View::of(graph, node).is_none()
}

pub(super) fn in_four_axes(graph: &Graph, node: &Node) -> Rewrite {
    require!(has_other_axes(graph, node));
    let view = View::of(graph, node)?;
    graph.replace_many(&[node], |patch| {
        let mut operands = node.inputs.clone();
        for operand in &mut operands[..images(node).len()] {
            let is_number = matches!(node.op, Op::Binary { .. } | Op::Compare(_) | Op::Select)
                && graph.constant(*operand).is_some_and(|it| it.elements() == 1);
            *operand =
                reshaped(patch, *operand, &if is_number { Vec::new() } else { view.shape(graph.shape(*operand)) })?;
        }
        if let Op::Gather { .. } = node.op {
            operands[1] = reshaped(patch, operands[1], &[graph.ty(operands[1]).elements()])?;
        }
        let op = view.op(&node.op);
        let inferred = infer(&op, &operands.iter().map(|&operand| patch.type_of(operand)).collect_vec())?;
        let types = node.outputs.iter().zip(inferred).map(|(&old, new)| graph.ty(old).with_shape(new.shape)).collect();
        let results = patch.add_typed(op, &operands, types)?;
        let results =
            results.iter().zip(&node.outputs).map(|(&new, &old)| patch.reshape(new, graph.shape(old))).try_collect()?;
        replace_outputs(patch, node, results);
        Ok(())
    })
}

/// The GPU runs no op on constants alone.
pub(super) fn reshaped(patch: &mut Patch<'_>, x: ValueId, shape: &[usize]) -> Result<ValueId> {
    match patch.constant_of(x).map(|constant| constant.reshaped(shape)) {
        Some(constant) => Ok(patch.literal(constant)),
        None => patch.reshape(x, shape),
    }
}

pub(super) fn remove_idle_reshape(graph: &Graph, node: &Node) -> Rewrite {
    require!(is_reshape(node) && graph.ty(node.input(0)) == graph.ty(node.output()));
    graph.replace(&[node], |_| Ok(node.input(0)))
}
