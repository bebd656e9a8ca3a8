//! Ops that copy elements. Running one on the elements' own numbers shows where each goes.

use std::borrow::Cow;

use itertools::Itertools;
use quantize_engine::evaluate;
use quantize_graph::shape::with_rank;
use quantize_graph::{DType, Op, PadMode, Reduction, Resize, Tensor, TensorType};

use super::{Adjoint, Edge, add_to, adjoint};
use crate::lanes::sum;

/// Up to here a float counts exactly.
const MOST_ELEMENTS: usize = 1 << 24;

/// For each element of a result, which element of an operand it is, counted from 1; 0 for none.
pub(super) enum Origins {
    Same,
    /// Each element of the operand is there so many times in a row, as a token's statistic is.
    Runs(usize),
    Listed(Vec<u32>),
}

impl Origins {
    pub fn of_broadcast(from: &[usize], to: &[usize]) -> Option<Self> {
        let [read, made] = [from, to].map(|shape| shape.iter().product::<usize>());
        let is_in_runs =
            with_rank(from, to.len()).iter().zip(to).skip_while(|(from, to)| from == to).all(|(&from, _)| from == 1);
        if read == made {
            return Some(Self::Same);
        }
        if is_in_runs && made > 0 {
            return Some(Self::Runs(made / read));
        }
        let op = Op::BroadcastTo { shape: to.to_vec() };
        Some(Self::read(evaluate(&op, &[&numbered(from)?], &[&TensorType::f32(to)]).ok()?.first()?))
    }

    fn read(numbers: &Tensor) -> Self {
        Self::Listed(numbers.to_f32().iter().map(|&number| number as u32).collect())
    }

    /// The result, from the operand.
    pub fn forward<'a>(&self, operand: &'a [f32]) -> Cow<'a, [f32]> {
        let pick = |&origin: &u32| operand.get((origin as usize).wrapping_sub(1)).copied().unwrap_or(0.0);
        match self {
            Self::Same => operand.into(),
            &Self::Runs(length) => {
                let mut result = Vec::with_capacity(operand.len() * length);
                operand.iter().for_each(|&element| result.resize(result.len() + length, element));
                result.into()
            }
            Self::Listed(origins) => origins.iter().map(pick).collect(),
        }
    }

    /// Adds each of `terms` to the sum at its origin.
    pub fn back(&self, terms: &[f32], sums: &mut [f32]) {
        match self {
            Self::Same => add_to(sums, terms),
            &Self::Runs(length) => {
                sums.iter_mut().zip(terms.chunks(length)).for_each(|(total, run)| *total += sum(run))
            }
            Self::Listed(origins) => {
                for (&origin, term) in origins.iter().zip(terms) {
                    sums.get_mut((origin as usize).wrapping_sub(1)).into_iter().for_each(|sum| *sum += term);
                }
            }
        }
    }
}

fn numbered(shape: &[usize]) -> Option<Tensor> {
    let count = Some(shape.iter().product::<usize>()).filter(|&count| count <= MOST_ELEMENTS)?;
    Some(Tensor::new(shape, (1..=count).map(|number| number as f32).collect()))
}

pub(super) fn copy() -> Option<Adjoint> {
    adjoint(|_, dy, dx| {
        add_to(dx, dy);
        Ok(())
    })
}

pub(super) fn follow(Edge { graph, node, operand, x, y }: Edge<'_>) -> Option<Adjoint> {
    /// Each operand and result takes a run of the whole op.
    const MOST_EDGES: usize = 256;
    (node.inputs.len() * node.outputs.len() <= MOST_EDGES).then_some(())?;
    let mut op = node.op.clone();
    match &mut op {
        Op::Pad { mode: PadMode::Constant(filler), .. } => *filler = 0.0,
        Op::Resize { kind, .. } => *kind = Resize::Nearest,
        _ => {}
    }
    let stand_in = |(index, &input)| match graph.ty(input) {
        _ if index == operand => numbered(graph.shape(x)),
        ty if ty.dtype == DType::F32 => Some(Tensor::zeros(ty.clone())),
        _ => graph.constant(input).cloned(),
    };
    let operands: Vec<_> = node.inputs.iter().enumerate().map(stand_in).collect::<Option<_>>()?;
    let results = evaluate(&op, &operands.iter().collect_vec(), &graph.types(&node.outputs)).ok()?;
    let origins = Origins::read(&results[node.outputs.iter().position(|&output| output == y)?]);
    adjoint(move |_, dy, dx| {
        origins.back(dy, dx);
        Ok(())
    })
}

/// A reduction's gradient is a broadcast.
pub(super) fn reduce(Edge { graph, node, x, y, .. }: Edge<'_>) -> Option<Adjoint> {
    let Op::Reduce { kind, ref axes, .. } = node.op else { return None };
    let mut kept = graph.shape(x).to_vec();
    axes.iter().for_each(|&axis| kept[axis] = 1);
    let origins = Origins::of_broadcast(&kept, graph.shape(x))?;
    let share = match kind {
        Reduction::Sum => 1.0,
        Reduction::Mean => graph.ty(y).elements() as f32 / graph.ty(x).elements() as f32,
        Reduction::Max | Reduction::Min => {
            return adjoint(move |activations, dy, dx| {
                let (extremes, dy) = (origins.forward(activations.of(y)), origins.forward(dy));
                for (sum, value, extreme, slope) in itertools::izip!(dx, activations.of(x), &*extremes, &*dy) {
                    *sum += if value == extreme { *slope } else { 0.0 };
                }
                Ok(())
            });
        }
        _ => return None,
    };
    adjoint(move |_, dy, dx| {
        add_to(dx, &origins.forward(&dy.iter().map(|slope| slope * share).collect_vec()));
        Ok(())
    })
}
