//! Gradients of a float graph with respect to its activations.
//!
//! They only weigh errors against each other, so a rough one will do, and an op without an adjoint passes none on.

mod moves;
mod pointwise;
mod products;
#[cfg(test)]
mod tests;
mod windows;

use quantize_engine::{Kernel, Kernels, Operand, Session};
use quantize_graph::{Graph, Node, Op, Result, Tensor, TensorType, ValueId};
use rayon::prelude::*;

use crate::calibration::is_activation;

/// Gradients outside these count as zero: subnormal numbers are slow, and infinite ones would spoil every sum.
const SLOPES: std::ops::Range<f32> = 1e-15..1e12;

/// The elements of each activation in one run, by value index.
pub(super) struct Activations<'g> {
    graph: &'g Graph,
    values: Vec<Vec<f32>>,
}

impl<'g> Activations<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        Self { graph, values: vec![Vec::new(); graph.value_count()] }
    }

    /// Runs `session`. A tensor in a loop is left as its last step had it, and one in a branch that is not taken is empty.
    pub fn record_run(&mut self, session: &mut Session<'_>, inputs: &[Tensor]) -> Result<()> {
        self.values.iter_mut().for_each(Vec::clear);
        session.run_observed(inputs, &mut |value, data| self.record(value, data)).map(drop)
    }

    pub fn record(&mut self, value: ValueId, data: &[u8]) {
        if is_activation(self.graph, value) && !data.is_empty() {
            self.values[value.index()].clear();
            self.values[value.index()].extend_from_slice(bytemuck::cast_slice(data));
        }
    }

    /// Of a float constant too.
    pub fn of(&self, value: ValueId) -> &[f32] {
        self.graph.constant(value).and_then(|constant| constant.values()).unwrap_or(&self.values[value.index()])
    }
}

/// From the gradient of one result, adds to that of one operand.
type Adjoint = Box<dyn Fn(&Activations<'_>, &[f32], &mut [f32]) -> Result<()> + Send + Sync>;

fn adjoint(
    add: impl Fn(&Activations<'_>, &[f32], &mut [f32]) -> Result<()> + Send + Sync + 'static,
) -> Option<Adjoint> {
    Some(Box::new(add))
}

/// One operand of a node, and one of its results.
#[derive(Clone, Copy)]
struct Edge<'g> {
    graph: &'g Graph,
    node: &'g Node,
    operand: usize,
    x: ValueId,
    y: ValueId,
}

impl Edge<'_> {
    fn adjoint(self) -> Option<Adjoint> {
        match self.node.op {
            Op::Pool { .. } => windows::pool(self),
            Op::BatchMatMul { .. } => products::matrices(self),
            Op::Reduce { .. } => moves::reduce(self),
            Op::Unary(_) | Op::Clamp { .. } => pointwise::curve(self),
            Op::Binary { kind, .. } => pointwise::arithmetic(self, kind),
            Op::Softmax { .. } | Op::LogSoftmax | Op::L2Normalize => pointwise::rows(self),
            Op::Reshape { .. } | Op::FakeQuant(_) => moves::copy(),
            ref op if op.weight_axis().is_some() && self.operand == 0 => windows::layer(self),
            ref op if op.only_moves() || matches!(op, Op::Resize { .. }) => moves::follow(self),
            _ => None,
        }
    }
}

pub(super) struct Backward<'g> {
    graph: &'g Graph,
    /// By value index: the operands that it passes its gradient to.
    adjoints: Vec<Vec<(ValueId, Adjoint)>>,
}

impl<'g> Backward<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        let flows = |value| is_activation(graph, value) && graph.ty(value).elements() > 0;
        let adjoints_of = |y: ValueId| {
            let Some(node) = graph.producer(y).filter(|_| flows(y)) else { return Vec::new() };
            let operands = node.inputs.iter().copied().enumerate().filter(|&(_, x)| flows(x));
            operands.filter_map(|(operand, x)| Some((x, Edge { graph, node, operand, x, y }.adjoint()?))).collect()
        };
        Self { graph, adjoints: Vec::from_iter(graph.value_ids()).into_par_iter().map(adjoints_of).collect() }
    }

    /// The activations that an op reads and hands no gradient back to.
    pub fn dead_ends(&self) -> impl Iterator<Item = ValueId> {
        let graph = self.graph;
        let passes =
            |node: &Node, x| node.outputs.iter().flat_map(|y| &self.adjoints[y.index()]).any(|(to, _)| *to == x);
        let is_blocked = move |&x: &ValueId| is_activation(graph, x) && graph.users(x).any(|user| !passes(user, x));
        graph.value_ids().filter(is_blocked)
    }

    /// Starts from `seeds`, and shows `visit` each gradient once it is complete.
    pub fn run(
        &self,
        activations: &Activations<'_>,
        seeds: Vec<(ValueId, Vec<f32>)>,
        mut visit: impl FnMut(ValueId, &[f32]),
    ) -> Result<()> {
        let graph = self.graph;
        let mut gradients = vec![Vec::new(); graph.value_count()];
        seeds.into_iter().for_each(|(value, seed)| gradients[value.index()] = seed);
        let results = graph.nodes().rev().flat_map(|node| node.outputs.iter().copied());
        for y in results.chain(graph.inputs().iter().map(|port| port.value)) {
            let mut gradient = std::mem::take(&mut gradients[y.index()]);
            if gradient.is_empty() || activations.of(y).is_empty() {
                continue;
            }
            gradient.iter_mut().for_each(|slope| {
                *slope = if (slope.abs() > SLOPES.start) & (slope.abs() < SLOPES.end) { *slope } else { 0.0 }
            });
            visit(y, &gradient);
            if let Some((min, max)) = graph.producer(y).and_then(|node| node.op.activation()).map(|kind| kind.bounds())
            {
                let pairs = gradient.iter_mut().zip(activations.of(y));
                pairs.for_each(|(slope, &value)| *slope = if value > min && value < max { *slope } else { 0.0 });
            }
            for (x, adjoint) in &self.adjoints[y.index()] {
                gradients[x.index()].resize(graph.ty(*x).elements(), 0.0);
                adjoint(activations, &gradient, &mut gradients[x.index()])?;
            }
        }
        Ok(())
    }
}

/// A kernel of float operands and one float result.
struct FloatKernel {
    kernel: Kernel,
    elements: usize,
}

impl FloatKernel {
    fn new(op: &Op, operands: &[Operand<'_>], result: &TensorType) -> Option<Self> {
        let kernel = Kernel::new(op, operands, &[result], Kernels::Reference).ok()?;
        Some(Self { kernel, elements: result.elements() })
    }

    fn run(&self, variables: &[&[f32]]) -> Result<Vec<f32>> {
        let mut result = vec![0.0; self.elements];
        let variables: Vec<&[u8]> = variables.iter().map(|values| bytemuck::cast_slice(values)).collect();
        self.kernel.run(&variables, &mut [bytemuck::cast_slice_mut(&mut result)])?;
        Ok(result)
    }
}

fn add_to(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}
