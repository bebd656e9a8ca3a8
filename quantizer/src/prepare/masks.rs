//! Attention masks: constants such as −1e9, whose only job is to make a softmax give zero.

use quantize_graph::{Binary, Build, Graph, Node, Op, Rewrite, Tensor, ValueId};

/// As good as −∞ to a softmax, yet near enough to the scores for an integer ADD to keep them.
pub(crate) const MASKED: f32 = -1000.0;

/// A hugely negative constant that only ends up in softmaxes becomes a moderately negative one. If it
/// also holds a position bias, that is added apart, since steps that span the mask would lose it.
pub(super) fn tame_mask_constant(graph: &Graph, node: &Node, masks: &Masks) -> Rewrite {
    let is_huge = |value: &f32| *value <= 9.0 * MASKED;
    let mask = |operand: usize| {
        let constant = graph.constant(node.input(operand))?;
        constant.values()?.iter().any(is_huge).then_some((operand, constant))
    };
    let (operand, constant) =
        (0..node.inputs.len()).filter(|_| carries_mask(&node.op) || is(&node.op, Binary::Mul)).find_map(mask)?;
    if node.outputs.len() != 1 || !masks.only_reaches_softmaxes(graph, node.output(), !is(&node.op, Binary::Mul)) {
        return None;
    }
    let values = constant.to_f32();
    let has_bias = is(&node.op, Binary::Add) && values.iter().any(|value| !is_huge(value) && *value != 0.0);
    let with = |huge: f32, others: f32| {
        let replaced = values.iter().map(|value| if is_huge(value) { huge } else { value * others });
        Tensor::new(constant.shape(), replaced.collect())
    };
    graph.replace(&[node], |patch| {
        let mut inputs = node.inputs.clone();
        if has_bias {
            let bias = patch.literal(with(0.0, 1.0));
            inputs[1 - operand] = patch.binary(Binary::Add, inputs[1 - operand], bias)?;
        }
        inputs[operand] = patch.literal(with(MASKED, if has_bias { 0.0 } else { 1.0 }));
        patch.add(node.op.clone(), &inputs)
    })
}

fn is(op: &Op, wanted: Binary) -> bool {
    matches!(op, Op::Binary { kind, .. } if *kind == wanted)
}

pub(crate) fn carries_mask(op: &Op) -> bool {
    op.only_moves() || is(op, Binary::Add) || is(op, Binary::Maximum)
}

/// By value index: whether it only ends up in softmaxes, if it has not been added to scores yet, and if it has.
pub(super) struct Masks(Vec<[bool; 2]>);

impl Masks {
    pub fn of(graph: &Graph) -> Self {
        let mut masks = Self(vec![[false; 2]; graph.value_count()]);
        for &value in graph.nodes().rev().flat_map(|node| &node.outputs) {
            masks.0[value.index()] = [false, true].map(|applied| masks.only_reaches_softmaxes(graph, value, applied));
        }
        masks
    }

    /// A product is a mask only once it is added to scores. Before that it may be the scores themselves.
    fn only_reaches_softmaxes(&self, graph: &Graph, value: ValueId, is_applied: bool) -> bool {
        let masks = |user: &Node| {
            let is_applied = is_applied || is(&user.op, Binary::Add);
            let goes_on = |output: &ValueId| self.0.get(output.index()).is_some_and(|by| by[usize::from(is_applied)]);
            match user.op {
                Op::Softmax { beta } => beta >= 0.1 && is_applied,
                _ => carries_mask(&user.op) && user.outputs.iter().all(goes_on),
            }
        };
        !graph.is_output(value) && graph.users(value).all(masks)
    }
}
