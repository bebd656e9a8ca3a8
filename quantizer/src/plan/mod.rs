//! Decides, once, the type of every operand and result. Everything after that is mechanical.

mod fragile;
mod groups;
mod limits;
mod precision;
mod scales;
mod sequences;
pub(crate) mod states;
mod weights;

use std::collections::HashMap;

pub(crate) use fragile::{LONGEST_INT8_ROW, scales_channels};
pub(crate) use precision::{Assignment, float_warning};
use quantize_engine::Kernels;
use quantize_graph::{DType, Graph, Node, Op, Result, Tensor, TensorType, ValueId, Warning, lstm};
use quantize_targets::WORTH_SHRINKING;
use rayon::prelude::*;
pub(crate) use weights::WeightFormat;
use weights::quantize_bias;
pub use weights::{largest_magnitude, nearest};

use crate::ranges::Ranges;
use crate::{Precision, Settings};

pub(crate) type Fitted<'a> = dyn Fn(&Node) -> Option<(&'a Tensor, &'a [f32])> + 'a;

#[derive(Clone)]
pub(crate) enum Operand {
    /// Converted to this type, if it is made in another.
    Activation(TensorType),
    Constant(Tensor),
}

impl Operand {
    pub fn ty(&self) -> &TensorType {
        match self {
            Self::Activation(ty) => ty,
            Self::Constant(tensor) => tensor.ty(),
        }
    }
}

/// How one node of the float graph will run.
#[derive(Clone)]
pub(crate) struct NodePlan {
    pub precision: Precision,
    pub operands: Vec<Operand>,
    pub results: Vec<TensorType>,
    /// How its weights were rounded, if it has weights and we chose their scales.
    pub weight_format: Option<WeightFormat>,
}

#[derive(Clone)]
pub(crate) struct Plan {
    /// By node index.
    pub nodes: Vec<NodePlan>,
    /// The types of the model's inputs and outputs.
    pub inputs: Vec<TensorType>,
    pub outputs: Vec<TensorType>,
    pub warnings: Vec<Warning>,
    /// Whose rounding to expect.
    pub kernels: Kernels,
}

impl Plan {
    /// `fitted` gives the weights and bias that recovery found for a layer.
    pub fn new(
        graph: &Graph,
        assignment: &Assignment,
        ranges: &Ranges,
        settings: &Settings,
        fitted: &Fitted<'_>,
    ) -> Result<Self> {
        let unseen = sequences::unseen_branch_warning(graph, ranges, settings)?;
        let solved = scales::solve(graph, assignment, ranges, settings)?;
        let mut plan = Self {
            nodes: Vec::new(),
            inputs: solved.inputs,
            outputs: solved.outputs,
            warnings: unseen.into_iter().chain(solved.warnings).collect(),
            kernels: settings.target.rounding,
        };
        for (node, (operands, results)) in graph.nodes().zip(solved.nodes) {
            let operand = |(&input, ty): (&ValueId, TensorType)| match graph.constant(input) {
                Some(constant) if ty.is_quantized() => Operand::Constant(weights::round_to(ty, &constant.to_f32())),
                Some(constant) => Operand::Constant(constant.clone()),
                None => Operand::Activation(ty),
            };
            let operands = node.inputs.iter().zip(operands).map(operand).collect();
            plan.nodes.push(NodePlan {
                precision: assignment.precisions[node.id.index()],
                operands,
                results,
                weight_format: None,
            });
        }
        plan.round_weights(graph, assignment, settings, fitted);
        for (node, step) in graph.nodes().zip(&mut plan.nodes).filter(|(node, _)| matches!(node.op, Op::Lstm { .. })) {
            sequences::round_lstm_weights(graph, node, step)?;
        }
        plan.avoid_dynamic_overflow(graph);
        plan.halve_constants(graph, settings);
        for (node, step) in graph.nodes().zip(&plan.nodes) {
            limits::check_finite(node, step)?;
            limits::check_gain(node, step)?;
        }
        Ok(plan)
    }

    fn round_weights(&mut self, graph: &Graph, assignment: &Assignment, settings: &Settings, fitted: &Fitted<'_>) {
        let mut unfitted = Vec::new();
        for (node, step) in graph.nodes().zip(&mut self.nodes) {
            let (Some(format), Some(float)) = (
                WeightFormat::of(graph, node, step, assignment.has_four_bits[node.id.index()], settings),
                node.inputs.get(1).and_then(|&input| graph.constant(input)),
            ) else {
                continue;
            };
            match fitted(node).filter(|(weights, _)| format.admits(weights.ty())) {
                Some((weights, bias)) => step.set_weights(weights.clone(), Some(bias)),
                None => unfitted.push((node, format.clone(), float)),
            }
            step.weight_format = Some(format).filter(|_| float.grid().is_none() && node.op != Op::EmbeddingLookup);
        }

        // Unrolled layers share weights, which are rounded once unless a bias forces a wider scale.
        let key = |node: &Node, format: &WeightFormat| (node.input(1), format.key());
        let distinct: HashMap<_, _> =
            unfitted.iter().map(|(node, format, float)| (key(node, format), (format, *float))).collect();
        let shared: HashMap<_, _> = distinct
            .into_par_iter()
            .map(|(key, (format, float))| (key, format.without_floors().round(float)))
            .collect();
        let mut regridded = Vec::new();
        for (node, format, float) in &unfitted {
            let weights = Some(&shared[&key(node, format)]).filter(|weights| format.admits(weights.ty()));
            let bias = node.inputs.get(2).and_then(|&bias| graph.constant(bias)).map(Tensor::to_f32);
            self.nodes[node.id.index()]
                .set_weights(weights.cloned().unwrap_or_else(|| format.round(float)), bias.as_deref());
            if float.grid().is_some() && format.learned_scales(float).is_none() {
                regridded.push(node.trace.label());
            }
        }
        if !regridded.is_empty() {
            let warning =
                Warning::new("learned weight scales could not be kept: TFLite needs symmetric ones, by output channel");
            self.warnings
                .push(warning.listing(regridded).help("train with symmetric weight quantization to keep them"));
        }
    }

    /// Such a layer computes in float, on the same stored weights.
    fn avoid_dynamic_overflow(&mut self, graph: &Graph) {
        for (node, step) in graph.nodes().zip(&mut self.nodes) {
            if let Some(Operand::Constant(weights)) = step.operands.get(1)
                && step.precision == Precision::Dynamic
                && weights::runs_hybrid(node, step.precision, weights.ty())
                && limits::overflows_dynamic_sums(weights)
            {
                step.precision = Precision::WeightOnly;
            }
        }
    }

    fn halve_constants(&mut self, graph: &Graph, settings: &Settings) {
        // A GPU widens only the weights of layers.
        let least = if settings.target.is_gpu() { usize::MAX } else { WORTH_SHRINKING };
        let mut halves = HashMap::new();
        let steps = graph.nodes().zip(&mut self.nodes);
        for (node, step) in steps.filter(|(node, step)| {
            step.precision == Precision::Float16 && node.op != Op::EmbeddingLookup && !node.op.steers()
        }) {
            for (index, operand) in step.operands.iter_mut().enumerate() {
                if let Operand::Constant(constant) = operand
                    && (constant.elements() >= least || is_weights(node, index))
                {
                    *constant = halves.entry(node.input(index)).or_insert_with(|| weights::halved(constant)).clone();
                }
            }
        }
    }
}

fn is_weights(node: &Node, operand: usize) -> bool {
    match node.op {
        Op::Lstm { .. } => (lstm::INPUT_WEIGHTS.start..lstm::STATE_WEIGHTS.end).contains(&operand),
        _ => operand == 1 && node.op.weight_axis().is_some(),
    }
}

impl NodePlan {
    /// Sets the weights of a layer, and its bias, whose scales follow from theirs.
    pub fn set_weights(&mut self, weights: Tensor, bias: Option<&[f32]>) {
        if let Some(bias) = bias {
            self.operands[2] = Operand::Constant(quantize_bias(bias, self.operands[0].ty(), weights.ty()));
        }
        self.operands[1] = Operand::Constant(weights);
    }

    /// Whether the kernel reads `constant` as it is stored. If not, a DEQUANTIZE comes first.
    pub fn reads_directly(&self, node: &Node, constant: &Tensor) -> bool {
        let is_compressed = constant.ty().is_quantized() || constant.dtype() == DType::F16;
        !is_compressed
            || self.precision.integer_type().is_some()
            || node.op == Op::EmbeddingLookup
            || weights::runs_hybrid(node, self.precision, constant.ty())
    }
}
