//! What the model as imported gives for a few inputs.

use itertools::{Itertools, izip};
use quantize_engine::{Kernels, Perturbation, run_by_node, run_perturbed};
use quantize_graph::{DType, Graph, Result, Tensor, Warning, shape};
use quantize_passes::Simplified;
use quantize_quantizer::Samples;

use super::distance::{NEGLIGIBLE, distance};
use super::inputs::{self, Integers, Sample};
use crate::OutputError;
use crate::samples::transpose;

/// Made-up inputs are not worth running out of memory for.
const MAX_SEEDED_TENSOR_BYTES: usize = 1 << 28;
/// The bounds of a report's figures.
const MAX_SQNR: f64 = 140.0;

/// The outputs for each sample, in the source's layout.
pub(super) type Runs = Vec<Vec<Tensor>>;

/// A few inputs, and the outputs of the literal import. It is empty where there is nothing to check.
#[derive(Default)]
pub(crate) struct Reference {
    inputs: Vec<Sample>,
    outputs: Runs,
    /// For each port of a rewritten graph, the transpose that leads to it from the source's layout.
    input_permutations: Vec<Option<Vec<usize>>>,
    output_permutations: Vec<Option<Vec<usize>>>,
    /// For each output, how near the checked graph came.
    rewritten: Vec<Deviation>,
    /// Whether that is further than rounding explains.
    has_mismatch: bool,
}

#[derive(Clone, Copy)]
struct Deviation {
    sqnr: f64,
    max_error: f64,
}

impl Reference {
    /// Runs `literal` on a few of `samples`, or on seeded inputs. It warns if the graph runs on none.
    pub fn of(literal: &Graph, samples: Option<&dyn Samples>, warnings: &mut Vec<Warning>) -> Result<Self> {
        let reference = match samples {
            Some(samples) => Self::on(literal, inputs::chosen(literal, samples)?),
            None => Self::on_seeded_inputs(literal),
        };
        if reference.is_empty() {
            let inputs = if samples.is_some() { "these samples" } else { "made-up inputs" };
            let message = format!("the rewritten model was not checked: the source could not be run on {inputs}");
            warnings.push(Warning::new(message).help("give --data a few samples that the model takes"));
        }
        Ok(reference)
    }

    fn on_seeded_inputs(literal: &Graph) -> Self {
        let mut activations = literal.value_ids().filter(|&value| literal.constant(value).is_none());
        if activations.any(|value| literal.ty(value).bytes() > MAX_SEEDED_TENSOR_BYTES) {
            return Self::default();
        }
        let mut tried = Integers::ALL.into_iter().map(|integers| Self::on(literal, inputs::seeded(literal, integers)));
        tried.find(|reference| !reference.is_empty()).unwrap_or_default()
    }

    /// Leaves out the samples that the graph stops on, as for an index that is out of range.
    fn on(literal: &Graph, inputs: Vec<Sample>) -> Self {
        let run_alone = |sample: Sample| {
            let outputs = run_by_node(literal, Kernels::Reference, std::slice::from_ref(&sample)).ok()?.pop()?;
            Some((sample, outputs))
        };
        let (inputs, outputs) = match run_by_node(literal, Kernels::Reference, &inputs) {
            Ok(outputs) => (inputs, outputs),
            Err(_) => inputs.into_iter().filter_map(run_alone).unzip(),
        };
        Self {
            inputs,
            outputs,
            input_permutations: vec![None; literal.inputs().len()],
            output_permutations: vec![None; literal.outputs().len()],
            rewritten: Vec::new(),
            has_mismatch: false,
        }
    }

    /// Says that the graphs to come have the interface that `simplified` describes.
    pub fn follow_layout(&mut self, simplified: &Simplified) {
        self.input_permutations.clone_from(&simplified.input_permutations);
        self.output_permutations.clone_from(&simplified.output_permutations);
    }

    /// A report measures against the rewritten graph. No figure of it may be better than that graph's own, but a
    /// tie that fell the other way is no cause for a verdict.
    pub fn bound_figures(&self, outputs: &mut [OutputError]) {
        for (output, deviation) in outputs.iter_mut().zip(&self.rewritten) {
            output.sqnr = output.sqnr.min(deviation.sqnr);
            if self.has_mismatch {
                output.judged_sqnr = output.judged_sqnr.min(deviation.sqnr);
            }
            output.max_error = output.max_error.max(deviation.max_error);
        }
    }

    /// Whether there is anything to check, and `graph` passes.
    pub fn is_met_by(&self, graph: &Graph) -> bool {
        let is_near = |runs: Runs| {
            let is_alike = izip!(&runs[0], &self.outputs[0]).all(|(got, wanted)| got.shape() == wanted.shape());
            is_alike && (0..self.output_count()).all(|output| self.distance(&runs, output) <= NEGLIGIBLE)
        };
        !self.is_empty() && graph.outputs().len() == self.output_count() && self.run(graph).is_ok_and(is_near)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.inputs.is_empty()
    }

    pub(super) fn output_count(&self) -> usize {
        self.output_permutations.len()
    }

    /// What a rewritten float graph gives for the same inputs.
    pub(super) fn run(&self, graph: &Graph) -> Result<Runs> {
        let inputs: Vec<_> =
            self.inputs.iter().map(|sample| transposed(sample.clone(), &self.input_permutations)).try_collect()?;
        let back = self.output_permutations.iter().map(|axes| axes.as_deref().map(shape::inverse)).collect_vec();
        run_by_node(graph, Kernels::Reference, &inputs)?.into_iter().map(|run| transposed(run, &back)).collect()
    }

    pub(super) fn run_perturbed(&self, literal: &Graph, number: u64) -> Result<Runs> {
        run_perturbed(literal, Perturbation::numbered(number), &self.inputs)
    }

    pub(super) fn distance(&self, runs: &Runs, output: usize) -> f64 {
        distance(&numbers(&self.outputs, output), &numbers(runs, output))
    }

    /// Notes how near the `runs` of the checked graph are. It has none if it stopped.
    pub(super) fn note_rewritten(&mut self, runs: Option<&Runs>) {
        let deviation = |output| match runs {
            Some(runs) => Deviation::between(&numbers(&self.outputs, output), &numbers(runs, output)),
            None => Deviation { sqnr: -MAX_SQNR, max_error: f32::MAX.into() },
        };
        self.rewritten = (0..self.output_count()).map(deviation).collect();
        self.has_mismatch = false;
    }

    pub(super) fn note_mismatch(&mut self) {
        self.has_mismatch = true;
    }

    pub(super) fn rewritten_sqnr(&self, output: usize) -> f64 {
        self.rewritten[output].sqnr
    }
}

impl Deviation {
    fn between(wanted: &[f64], got: &[f64]) -> Self {
        let (mut signal, mut noise, mut max_error) = (0.0, 0.0, 0.0_f64);
        for (&wanted, &got) in izip!(wanted, got).filter(|(wanted, _)| !wanted.is_nan()) {
            let error = if wanted == got { 0.0 } else { (wanted - got).abs().min(f32::MAX.into()) };
            signal += if wanted.is_finite() { wanted * wanted } else { 0.0 };
            noise += error * error;
            max_error = max_error.max(error);
        }
        let sqnr = if noise == 0.0 { MAX_SQNR } else { 10.0 * f64::log10(signal / noise) };
        Self { sqnr: sqnr.clamp(-MAX_SQNR, MAX_SQNR), max_error }
    }
}

/// Whether `got` is as near to `wanted` as always passes.
pub(crate) fn is_negligible(wanted: &Tensor, got: &Tensor) -> bool {
    let [wanted, got] = [wanted, got].map(|tensor| numbers(&vec![vec![tensor.clone()]], 0));
    distance(&wanted, &got) <= NEGLIGIBLE
}

fn transposed(tensors: Vec<Tensor>, permutations: &[Option<Vec<usize>>]) -> Result<Vec<Tensor>> {
    izip!(tensors, permutations).map(|(tensor, axes)| transpose(tensor, axes.as_deref())).collect()
}

/// The elements of one output in all runs. A float32 would lose the last digits of an integer.
fn numbers(runs: &Runs, output: usize) -> Vec<f64> {
    let mut numbers = Vec::new();
    for tensor in runs.iter().map(|run| &run[output]) {
        if matches!(tensor.dtype(), DType::I32 | DType::I64) && !tensor.ty().is_quantized() {
            numbers.extend(tensor.to_i64().into_iter().map(|value| value as f64));
        } else {
            numbers.extend(tensor.to_f32().iter().map(|&value| f64::from(value)));
        }
    }
    numbers
}
