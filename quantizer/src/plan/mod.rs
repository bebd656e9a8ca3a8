//! Decides, once, the type of every operand and result. Everything after that is mechanical.

mod groups;
mod limits;
mod precision;
mod scales;
mod weights;

use std::collections::HashMap;

pub(crate) use precision::{assign_precisions, float_warning, joined_parts};
use quantize_graph::{DType, Graph, Node, Op, Result, Tensor, TensorType, ValueId, Warning};
use rayon::prelude::*;
pub(crate) use weights::{WORTH_SHRINKING, WeightFormat, nearest, quantize_bias};

use crate::ranges::Ranges;
use crate::{Precision, Settings};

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
pub(crate) struct Step {
    pub precision: Precision,
    pub operands: Vec<Operand>,
    pub results: Vec<TensorType>,
    /// How its weights were rounded, if it has weights and we chose their scales.
    pub weight_format: Option<WeightFormat>,
}

#[derive(Clone)]
pub(crate) struct Plan {
    /// By node index.
    pub steps: Vec<Step>,
    /// The types of the model's inputs and outputs.
    pub inputs: Vec<TensorType>,
    pub outputs: Vec<TensorType>,
    pub warnings: Vec<Warning>,
}

impl Plan {
    /// `precisions` is by node index.
    pub fn new(graph: &Graph, precisions: &[Precision], ranges: &Ranges, settings: &Settings) -> Result<Self> {
        let solved = scales::solve(graph, precisions, ranges, settings)?;
        let mut plan =
            Self { steps: Vec::new(), inputs: solved.inputs, outputs: solved.outputs, warnings: solved.warnings };
        for (node, (operands, results)) in graph.nodes().zip(solved.nodes) {
            let operand = |(&input, ty): (&ValueId, TensorType)| match graph.constant(input) {
                Some(constant) if ty.is_quantized() => Operand::Constant(weights::round_to(ty, &constant.to_f32())),
                Some(constant) => Operand::Constant(constant.clone()),
                None => Operand::Activation(ty),
            };
            let operands = node.inputs.iter().zip(operands).map(operand).collect();
            plan.steps.push(Step { precision: precisions[node.id.index()], operands, results, weight_format: None });
        }
        plan.shrink_weights(graph, settings);
        Ok(plan)
    }

    fn shrink_weights(&mut self, graph: &Graph, settings: &Settings) {
        let nodes: Vec<_> = graph.nodes().collect();
        let formats: Vec<_> =
            nodes.iter().zip(&self.steps).map(|(node, step)| WeightFormat::of(graph, node, step, settings)).collect();
        let layers = || nodes.iter().zip(&formats).filter_map(|(node, format)| Some((*node, format.as_ref()?)));
        let float = |node: &Node| graph.constant(node.input(1)).expect("only constant weights have a format");

        // Unrolled layers share weights, which are rounded once unless a bias forces a wider scale.
        let first_users: HashMap<_, _> =
            layers().rev().map(|(node, format)| ((node.input(1), format.key()), (node, format))).collect();
        let shared: HashMap<_, _> = first_users
            .into_par_iter()
            .map(|(key, (node, format))| (key, format.without_floors().round(float(node))))
            .collect();
        let mut regridded = Vec::new();
        for (node, format) in layers() {
            let weights = &shared[&(node.input(1), format.key())];
            let weights = if format.admits(weights.ty()) { weights.clone() } else { format.round(float(node)) };
            let is_learned = float(node).grid().is_some();
            if is_learned && format.learned_scales(float(node)).is_none() {
                regridded.push(node.trace.label());
            }
            let step = &mut self.steps[node.id.index()];
            step.weight_format = (!is_learned).then(|| format.clone());
            step.set_weights(
                weights,
                node.inputs.get(2).and_then(|&bias| graph.constant(bias)).map(Tensor::to_f32).as_deref(),
            );
        }
        if !regridded.is_empty() {
            let warning =
                Warning::new("learned weight scales could not be kept: TFLite needs symmetric ones, by output channel");
            self.warnings
                .push(warning.listing(regridded).help("train with symmetric weight quantization to keep them"));
        }
        for (node, step) in nodes.iter().zip(&mut self.steps).filter(|(_, step)| step.precision == Precision::Float16) {
            for (index, operand) in step.operands.iter_mut().enumerate() {
                if let Operand::Constant(constant) = operand
                    && node.op != Op::EmbeddingLookup
                    && (constant.elements() >= WORTH_SHRINKING || (index == 1 && node.op.weight_axis().is_some()))
                {
                    *constant = weights::halved(constant);
                }
            }
        }
    }
}

impl Step {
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
