//! Whole numbers that are held in floats: token ids on their way to a table, and indices that an arg-max gave.
//! One that is off by a step is another word, or another place.

use quantize_graph::{Binary, Comparison, DType, Graph, Node, Op, Reduction, Tensor, Unary, ValueId};

use super::{Sparing, activations_of, is_float_constant, scales_channels};
use crate::ranges::Ranges;

pub(super) fn spare_indices(sparing: &mut Sparing<'_>) {
    let graph = sparing.graph;
    let (is_exact, contents, is_foreign) = (exact_values(graph), contents(graph), foreign_values(graph));
    for node in graph.nodes() {
        if is_foreign[node.output().index()] {
            sparing.keep_in_float(node);
        }
        if is_step_function(graph, node) {
            for operand in activations_of(graph, node).filter(|operand| is_exact[operand.index()]) {
                sparing.keep_upstream_in_float(operand);
            }
        }
        if is_arithmetic(graph, node) && data_of(node).iter().any(|input| contents[input.index()] != Content::Data) {
            sparing.keep_in_float(node);
        }
    }
}

/// The float inputs and outputs that hold indices, and so cannot become integers of `dtype` with a scale.
pub(in crate::plan) fn index_ports(graph: &Graph, ranges: &Ranges, dtype: DType) -> Vec<ValueId> {
    let (becomes_integer, contents) = (values_that_become_integers(graph), contents(graph));
    let (least, greatest) = dtype.limits();
    // Where every whole number has a level of its own, rounding the output gives the index back.
    let levels = if dtype == DType::I16 { greatest } else { greatest - least } as f32;
    let is_long_index = |output: &ValueId| {
        contents[output.index()] == Content::Indices
            && ranges.observed(*output).is_some_and(|seen| seen.width() > levels)
    };
    let inputs = graph.inputs().iter().map(|port| port.value).filter(|input| becomes_integer[input.index()]);
    let is_foreign = foreign_values(graph);
    let outputs =
        graph.outputs().iter().map(|port| port.value).filter(|it| is_long_index(it) || is_foreign[it.index()]);
    inputs.chain(outputs).filter(|&port| graph.ty(port).dtype == DType::F32).collect()
}

/// By value index: whether it follows from an SSD's post-processing, which gives classes and a count, or from a custom op,
/// whose range is not known.
fn foreign_values(graph: &Graph) -> Vec<bool> {
    let mut is_foreign = vec![false; graph.value_count()];
    for node in graph.nodes() {
        let follows =
            matches!(node.op, Op::Detect(_) | Op::Custom(_)) || node.inputs.iter().any(|it| is_foreign[it.index()]);
        node.outputs.iter().for_each(|output| is_foreign[output.index()] = follows);
    }
    is_foreign
}

/// Whether the least error in an operand can change the result by a whole step.
fn is_step_function(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Cast(to) => !to.is_float() && to != DType::Bool,
        Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round) => true,
        Op::Binary { kind: Binary::FloorDiv | Binary::FloorMod, .. } => true,
        // The thresholds of a decision tree, each in the unit of another feature.
        Op::Compare(_) if node.inputs.iter().any(|&input| comes_from_table(graph, input)) => true,
        // Every scale holds zero exactly.
        Op::Compare(Comparison::Equal | Comparison::NotEqual) => {
            node.inputs.iter().all(|&input| graph.constant(input).and_then(Tensor::splat) != Some(0.0))
        }
        _ => false,
    }
}

fn comes_from_table(graph: &Graph, value: ValueId) -> bool {
    let looks_up = |maker: &Node| matches!(maker.op, Op::Gather { .. }) && is_float_constant(graph, maker.input(0));
    graph.producer(value).is_some_and(looks_up)
}

/// The ops that indices are worked out with.
fn is_arithmetic(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Binary { kind: Binary::Add | Binary::Sub | Binary::Mul | Binary::Div, .. } => true,
        Op::Binary { kind: Binary::FloorDiv | Binary::FloorMod, .. } => true,
        Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round | Unary::Abs) => true,
        Op::Reduce { kind: Reduction::Sum, .. } | Op::Cumsum { .. } | Op::Clamp { .. } | Op::Cast(_) => true,
        _ => node.op.only_picks() || scales_channels(graph, node),
    }
}

/// The operands whose values reach the result, and do not only say which others do.
fn data_of(node: &Node) -> &[ValueId] {
    &node.inputs[node.op.data_operands(node.inputs.len())]
}

/// By value index: whether it comes from inputs, integers and constants by arithmetic alone, and so need have no error.
fn exact_values(graph: &Graph) -> Vec<bool> {
    let mut is_exact = vec![true; graph.value_count()];
    for node in graph.nodes() {
        let mut operands = activations_of(graph, node).peekable();
        let reads_no_floats = operands.peek().is_none();
        let keeps = (reads_no_floats || is_arithmetic(graph, node)) && operands.all(|input| is_exact[input.index()]);
        node.outputs.iter().for_each(|output| is_exact[output.index()] = keeps);
    }
    is_exact
}

#[derive(Clone, Copy, PartialEq)]
enum Content {
    Data,
    /// Places that an arg-max or top-k gave, or what is worked out from them alone.
    Indices,
    /// Those beside other data, as after a concatenation.
    Both,
}

/// By value index.
fn contents(graph: &Graph) -> Vec<Content> {
    let mut contents = vec![Content::Data; graph.value_count()];
    for node in graph.nodes() {
        let variables = data_of(node).iter().filter(|&&input| graph.constant(input).is_none());
        let read: Vec<_> = variables.map(|input| contents[input.index()]).collect();
        let content = match node.op {
            Op::ArgMax { .. } | Op::ArgMin { .. } => Content::Indices,
            _ if !is_arithmetic(graph, node) || read.iter().all(|&content| content == Content::Data) => Content::Data,
            _ if read.iter().all(|&content| content == Content::Indices) => Content::Indices,
            _ if node.op.only_moves() => Content::Both,
            _ => Content::Data,
        };
        node.outputs.iter().for_each(|output| contents[output.index()] = content);
        if let (Op::TopK { .. }, Some(places)) = (&node.op, node.outputs.get(1)) {
            contents[places.index()] = Content::Indices;
        }
    }
    contents
}

/// By value index: whether some of its elements are cast to wide integers, after only such arithmetic as suits whole
/// numbers. A FLOOR, or a fraction as a factor, shows a continuous quantity instead.
fn values_that_become_integers(graph: &Graph) -> Vec<bool> {
    let is_whole = |&input: &ValueId| {
        graph.constant(input).is_some_and(|constant| constant.to_f32().iter().all(|value| value.fract() == 0.0))
    };
    let mut becomes_integer = vec![false; graph.value_count()];
    for node in graph.nodes().rev() {
        let leads_there = node.outputs.iter().any(|output| becomes_integer[output.index()]);
        let passes = match node.op {
            Op::Cast(DType::I16 | DType::I32 | DType::I64) => true,
            _ if !leads_there || graph.ty(node.output()).dtype != DType::F32 => false,
            Op::Binary { kind: Binary::Add | Binary::Sub, .. } | Op::Clamp { .. } | Op::Unary(Unary::Round) => true,
            Op::Binary { kind: Binary::Mul | Binary::FloorDiv | Binary::FloorMod, .. } => {
                node.inputs.iter().any(is_whole)
            }
            _ => node.op.only_picks() || (scales_channels(graph, node) && is_whole(&node.input(1))),
        };
        if passes {
            data_of(node).iter().for_each(|input| becomes_integer[input.index()] = true);
        }
    }
    becomes_integer
}
