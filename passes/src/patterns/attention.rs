//! Attention, and above all its guard, which gives zeros where a softmax of a wholly masked row would give NaN.
//!
//! PyTorch's tests every probability, in ops that XNNPACK lacks and that have no integer form.

use quantize_graph::{Binary, Build, Comparison, Graph, Node, Op, Reduction, Rewrite, Tensor, Unary, ValueId};

use crate::Rules;
use crate::infinities::{carries_infinities, is_near_constant, makers, may_be_infinite};
use crate::matching::{either_order, keeps_shape, number, operands, require};

pub(super) fn rules() -> Rules {
    rules![remove_nan_guard, zero_rows_after_weighing, see_through_finite_mask, swap_factors_of_scores]
}

/// The guard goes if no row can be wholly masked. Where a condition decides that, it is asked instead.
fn remove_nan_guard(graph: &Graph, select: &Node) -> Rewrite {
    let (Op::Select, &[test, filler, shares]) = (&select.op, &select.inputs[..]) else { return None };
    let softmax = graph.producer(shares).filter(|maker| matches!(maker.op, Op::Softmax { .. }))?;
    let scores = softmax.input(0);
    require!(number(graph, filler) == Some(0.0) && keeps_shape(graph, select, shares));
    require!(tests_for_nan(graph, test, shares) || tests_for_masked_rows(graph, test, scores));
    if is_finite(graph, scores) || has_harmless_constant_mask(graph, scores) {
        return graph.replace(&[select], |_| Ok(shares));
    }

    let Masking { sum, choice, masked_side } = Masking::of(graph, scores)?;
    let condition = choice.input(0);
    let last_axis = graph.shape(condition).len().checked_sub(1)?;
    graph.replace(&[select], |patch| {
        let mut choices = choice.inputs.clone();
        choices[masked_side] = patch.number(f32::MIN.into(), scores);
        let mut finite = patch.tracing(&choice.trace).add(Op::Select, &choices)?;
        if let Some((sum, other)) = sum {
            finite = patch.tracing(&sum.trace).binary(Binary::Add, other, finite)?;
        }
        let shares = patch.tracing(&softmax.trace).add(softmax.op.clone(), &[finite])?;
        let [if_true, if_false] = [1, 2].map(|side| patch.number(f64::from(side != masked_side), scores));
        let is_open = patch.tracing(&select.trace).add(Op::Select, &[condition, if_true, if_false])?;
        let has_open = patch.reduce(Reduction::Max, is_open, &[last_axis], true)?;
        patch.binary(Binary::Mul, shares, has_open)
    })
}

/// A factor for each row comes after the probabilities have weighed the values. That rounds them once less.
fn zero_rows_after_weighing(graph: &Graph, weighing: &Node) -> Rewrite {
    require!(matches!(weighing.op, Op::BatchMatMul { transpose_a: false, .. }));
    let zeroing = graph.sole_producer(weighing.input(0)).filter(|_| weighing.input(0) != weighing.input(1))?;
    let [shares, factors] = operands(zeroing, Binary::Mul)?;
    require!(matches!(graph.producer(shares)?.op, Op::Softmax { .. }) && keeps_shape(graph, zeroing, shares));
    require!(graph.constant(factors).is_none() && graph.shape(factors).last() == Some(&1));
    graph.replace(&[zeroing, weighing], |patch| {
        let weighted = patch.tracing(&weighing.trace).add(weighing.op.clone(), &[shares, weighing.input(1)])?;
        patch.tracing(&zeroing.trace).binary(Binary::Mul, weighted, factors)
    })
}

/// `mask > −∞` always holds for a mask that is chosen from finite constants.
fn see_through_finite_mask(graph: &Graph, test: &Node) -> Rewrite {
    require!(test.op == Op::Compare(Comparison::Greater) && number(graph, test.input(1)) == Some(f32::NEG_INFINITY));
    let choice = graph.producer(test.input(0)).filter(|maker| maker.op == Op::Select && !graph.has_open_sizes())?;
    require!(choice.inputs[1..].iter().all(|&side| graph.constant(side).is_some_and(Tensor::is_finite)));
    let ty = graph.ty(test.output());
    graph.replace(&[test], |patch| Ok(patch.literal(Tensor::from_i64(ty.clone(), vec![1; ty.elements()]))))
}

/// `(a · b)ᵀ` is `bᵀ · aᵀ`. Keras scores keys against queries, and turns the result round for the softmax.
fn swap_factors_of_scores(graph: &Graph, transpose: &Node) -> Rewrite {
    let Op::Transpose { permutation } = &transpose.op else { return None };
    let product = graph.sole_producer(transpose.input(0))?;
    let Op::BatchMatMul { transpose_a, transpose_b } = product.op else { return None };
    let last = permutation.len() - 1;
    require!(permutation.iter().copied().eq((0..last - 1).chain([last, last - 1])));
    let mut readers = std::iter::successors(Some(transpose), |node| graph.sole_user(node.output())).take(4);
    require!(readers.any(|reader| matches!(reader.op, Op::Softmax { .. })));
    let swapped = Op::BatchMatMul { transpose_a: !transpose_b, transpose_b: !transpose_a };
    graph.replace(&[product, transpose], |patch| patch.add(swapped, &[product.input(1), product.input(0)]))
}

fn tests_for_nan(graph: &Graph, test: ValueId, shares: ValueId) -> bool {
    graph.producer(test).is_some_and(|it| it.op == Op::Compare(Comparison::NotEqual) && it.inputs == [shares, shares])
}

/// Whether `test` is `all(scores == −∞)` along the last axis, however it is negated on the way.
fn tests_for_masked_rows(graph: &Graph, test: ValueId, scores: ValueId) -> bool {
    const LONGEST: usize = 8;
    let last_axis = graph.shape(scores).len() - 1;
    let (mut is_negated, mut is_reduced) = (false, false);
    for node in std::iter::successors(graph.producer(test), |node| graph.producer(node.input(0))).take(LONGEST) {
        match &node.op {
            Op::Unary(Unary::LogicalNot) => is_negated = !is_negated,
            Op::Reduce { kind, axes, keep_dims: true } if !is_reduced && *axes == [last_axis] => {
                is_reduced = *kind == if is_negated { Reduction::Any } else { Reduction::All };
                if !is_reduced {
                    return false;
                }
            }
            Op::Compare(kind) => {
                let wanted = if is_negated { Comparison::NotEqual } else { Comparison::Equal };
                let is_of_masks = node.input(0) == scores && number(graph, node.input(1)) == Some(f32::NEG_INFINITY);
                return is_reduced && *kind == wanted && is_of_masks;
            }
            _ => return false,
        }
    }
    false
}

/// Whether nothing near `scores` makes infinities, and no input is joined to them as a mask, which may hold some.
fn is_finite(graph: &Graph, scores: ValueId) -> bool {
    let joins_input = |node: &&Node| {
        let is_varying = |&operand: &ValueId| graph.constant(operand).is_none() && graph.ty(operand).dtype.is_float();
        let varying = || node.inputs.iter().copied().filter(is_varying);
        carries_infinities(&node.op) && varying().count() > 1 && varying().any(|it| carries_input(graph, it))
    };
    !may_be_infinite(graph, scores) && !makers(graph, scores).iter().any(joins_input)
}

/// Whether the least float, in the place of −∞, is sure to be far under all of `scores`. Another mask would tie with it.
fn is_moderate(graph: &Graph, scores: ValueId) -> bool {
    let is_huge = |number: f32| number.abs() > 1e30;
    match graph.constant(scores) {
        Some(constant) => constant.is_finite() && !constant.to_f32().iter().copied().any(is_huge),
        None => is_finite(graph, scores) && !is_near_constant(graph, scores, is_huge),
    }
}

/// Whether an infinity in a float input could reach `value`.
fn carries_input(graph: &Graph, value: ValueId) -> bool {
    let is_input = |&value: &ValueId| {
        graph.ty(value).dtype.is_float() && graph.constant(value).is_none() && graph.producer(value).is_none()
    };
    let reads_input = |node: &&Node| carries_infinities(&node.op) && node.inputs.iter().any(is_input);
    is_input(&value) || makers(graph, value).iter().any(reads_input)
}

/// As a causal mask is.
fn has_harmless_constant_mask(graph: &Graph, scores: ValueId) -> bool {
    let leaves_each_row_open = |mask: ValueId| {
        graph.constant(mask).is_some_and(|mask| {
            let length = mask.shape().last().map_or(1, |&length| length.max(1));
            mask.to_f32().chunks(length).all(|row| row.iter().any(|term| term.is_finite()))
        })
    };
    let terms = graph.producer(scores).and_then(|sum| operands(sum, Binary::Add));
    terms.into_iter().flat_map(either_order).any(|[rest, mask]| leaves_each_row_open(mask) && is_finite(graph, rest))
}

/// Scores that are `where(condition, x, −∞)`, or that have that added.
struct Masking<'g> {
    /// The addition, and its other term.
    sum: Option<(&'g Node, ValueId)>,
    choice: &'g Node,
    /// The operand of `choice` that is −∞.
    masked_side: usize,
}

impl<'g> Masking<'g> {
    fn of(graph: &'g Graph, scores: ValueId) -> Option<Self> {
        let maker = graph.producer(scores)?;
        let Some(terms) = operands(maker, Binary::Add) else { return Self::by_choice(graph, scores) };
        either_order(terms).into_iter().find_map(|[rest, mask]| {
            require!(is_moderate(graph, rest) && !carries_input(graph, scores));
            Some(Self { sum: Some((maker, rest)), ..Self::by_choice(graph, mask)? })
        })
    }

    fn by_choice(graph: &'g Graph, value: ValueId) -> Option<Self> {
        let choice = graph.producer(value).filter(|maker| maker.op == Op::Select)?;
        let masked_side =
            [1, 2].into_iter().find(|&side| number(graph, choice.input(side)) == Some(f32::NEG_INFINITY))?;
        let open = choice.input(3 - masked_side);
        require!(is_moderate(graph, open));
        require!(graph.ty(choice.input(masked_side)).elements() == 1);
        Some(Self { sum: None, choice, masked_side })
    }
}
