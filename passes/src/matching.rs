//! The words that rules use to look at a graph.

use quantize_graph::{Binary, Build, DType, Graph, Node, Op, Patch, Result, Unary, ValueId};

/// Ends a rule with "no match" unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr) => {
        let holds: bool = $condition;
        if !holds {
            return None;
        }
    };
}
pub use require;

/// The operands of `node`, if it is a `kind` without a fused activation.
pub fn operands(node: &Node, kind: Binary) -> Option<[ValueId; 2]> {
    (node.op == Op::binary(kind)).then(|| [node.input(0), node.input(1)])
}

/// The operand of `node`, if it is a `kind`.
pub fn operand(node: &Node, kind: Unary) -> Option<ValueId> {
    (node.op == Op::Unary(kind)).then(|| node.input(0))
}

pub fn either_order([a, b]: [ValueId; 2]) -> [[ValueId; 2]; 2] {
    [[a, b], [b, a]]
}

/// The one number that fills a float constant.
pub fn number(graph: &Graph, value: ValueId) -> Option<f32> {
    graph.constant(value).filter(|tensor| tensor.dtype() == DType::F32)?.splat()
}

pub fn is_float(graph: &Graph, node: &Node) -> bool {
    graph.ty(node.output()).dtype == DType::F32
}

/// Whether `node` gives the shape of its operand `x`, and so does not broadcast it.
pub fn keeps_shape(graph: &Graph, node: &Node, x: ValueId) -> bool {
    graph.shape(x) == graph.shape(node.output())
}

/// The height and width of an image, or of a convolution's weights.
pub fn extent(graph: &Graph, image: ValueId) -> [usize; 2] {
    [graph.shape(image)[1], graph.shape(image)[2]]
}

/// The axes of `shape` that hold more than one element.
pub fn long_axes(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).filter(|&axis| shape[axis] != 1).collect()
}

/// Whether `node` is a reshape that only adds or drops axes of size one.
pub fn only_changes_unit_axes(graph: &Graph, node: &Node) -> bool {
    let sizes = |value| graph.shape(value).iter().filter(|&&size| size != 1);
    is_reshape(node) && sizes(node.input(0)).eq(sizes(node.output()))
}

/// Whether `op` treats each row along the last axis of its first operand by itself.
pub fn works_on_rows(op: &Op) -> bool {
    matches!(op, Op::Softmax { .. } | Op::LogSoftmax | Op::L2Normalize | Op::FullyConnected { .. })
}

pub fn is_reshape(node: &Node) -> bool {
    matches!(node.op, Op::Reshape { .. })
}

/// Adds `node` again, under its own trace, with `x` for its first operand.
pub fn reapply(patch: &mut Patch<'_>, node: &Node, x: ValueId) -> Result<ValueId> {
    patch.tracing(&node.trace).add(node.op.clone(), &with_operand(node, 0, x))
}

/// The operands of `node`, with one exchanged.
pub fn with_operand(node: &Node, index: usize, value: ValueId) -> Vec<ValueId> {
    let mut inputs = node.inputs.clone();
    inputs[index] = value;
    inputs
}

/// Makes the readers of each output of `node` read the corresponding one of `results`.
pub fn replace_outputs(patch: &mut Patch<'_>, node: &Node, results: Vec<ValueId>) {
    node.outputs.iter().zip(results).for_each(|(&old, new)| patch.replace(old, new));
}

/// `value`, the first computed operand of its producer, that of the next, and so on.
pub fn ancestors(graph: &Graph, value: ValueId) -> impl Iterator<Item = ValueId> {
    std::iter::successors(Some(value), |&value| {
        graph.producer(value)?.inputs.iter().copied().find(|&input| graph.constant(input).is_none())
    })
}

/// The nodes that a match has passed on its way upstream. Their number is limited, and so is its recursion.
#[derive(Default)]
pub struct Upstream<'g>(Vec<&'g Node>);

impl<'g> Upstream<'g> {
    pub fn producer(&mut self, graph: &'g Graph, value: ValueId) -> Option<&'g Node> {
        const MAX_NODES: usize = 24;
        require!(self.0.len() < MAX_NODES);
        graph.producer(value).inspect(|&node| self.0.push(node))
    }

    /// The nodes passed, earliest first, and then `last`.
    pub fn ending_in(self, last: &'g Node) -> Vec<&'g Node> {
        self.0.into_iter().rev().chain([last]).collect()
    }
}
