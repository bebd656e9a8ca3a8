//! The one way in: expand, calibrate, search, insert quantize and dequantize pairs, lower.

use std::cell::OnceCell;
use std::collections::HashMap;

use quantize_graph::{Graph, Result, Tensor, Warning};

use crate::lower::lower;
use crate::plan::float_warning;
use crate::qdq::insert_qdq;
use crate::recovery::{Candidate, Found, Recovery, made_once};
use crate::{Partition, Progress, Quantized, Raised, Raising, Samples, Settings, Statistics, mixed};

static NO_SAMPLES: Vec<Vec<Tensor>> = Vec::new();

/// A calibrated model, which can be quantized for one aim after another. They share its calibration and its first search.
///
/// Work is spread over the current rayon pool, whose size changes no result.
pub struct Quantizer<'a> {
    settings: &'a Settings,
    recovery: Recovery<'a>,
    /// The best model with nothing raised.
    unraised: OnceCell<Found>,
    /// Those that hold whatever the aim.
    warnings: Vec<Warning>,
}

impl<'a> Quantizer<'a> {
    /// Ranges come from `statistics` if there are any, and otherwise from `samples`.
    pub fn new(
        simplified: &'a Graph,
        samples: Option<&'a dyn Samples>,
        statistics: Option<&Statistics>,
        settings: &'a Settings,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let mut warnings = Vec::new();
        let recovery =
            Recovery::new(simplified, samples.unwrap_or(&NO_SAMPLES), statistics, settings, progress, &mut warnings)?;
        if samples.is_some() {
            warnings.extend(recovery.partition.shortage(recovery.graph(), settings));
            if settings.wants_recovery() && !settings.recovers(recovery.graph()) {
                let warning = Warning::new("the model is so large that no accuracy recovery was tried");
                warnings.push(warning.help("--effort best tries it, in several times the model's size of memory"));
            }
        }
        Ok(Self { settings, recovery, unraised: OnceCell::new(), warnings })
    }

    /// The role of each sample, if there are any.
    pub fn partition(&self) -> Option<&Partition<'a>> {
        Some(&self.recovery.partition).filter(|partition| partition.samples.count() > 0)
    }

    /// The outputs of the float `graph` that calibration has already computed, by the index of their sample.
    pub fn take_outputs(&mut self, graph: &Graph) -> HashMap<usize, Vec<Tensor>> {
        self.recovery.take_outputs(graph)
    }

    /// `accepts` is the caller's own test, which a model that is raised must pass as well.
    pub fn quantize(
        &self,
        raising: Option<&Raising<'a>>,
        accepts: Option<&dyn Fn(Quantized) -> Result<bool>>,
    ) -> Result<Quantized> {
        let Self { settings, recovery, .. } = self;
        let unraised = made_once(&self.unraised, || recovery.search(settings))?;
        let Some(raising) = raising else { return self.lowered(unraised.candidate.clone(), Vec::new(), unraised) };
        let test = accepts.map(|accepts| {
            move |candidate: &Candidate, raised| accepts(self.lowered(candidate.clone(), raised, unraised)?)
        });
        let test = test.as_ref().map(|test| test as mixed::Test<'_>);
        let (candidate, raised) = mixed::raise(recovery, unraised.clone(), raising, test, settings)?;
        self.lowered(candidate, raised, unraised)
    }

    fn lowered(
        &self,
        Candidate { choices, plan }: Candidate,
        raised: Vec<Raised>,
        unraised: &Found,
    ) -> Result<Quantized> {
        let Self { settings, recovery, .. } = self;
        let qdq = insert_qdq(&choices.graph, &plan, &[])?;
        let stuck = float_warning(&choices.graph, &choices.assignment, settings);
        Ok(Quantized {
            graph: if settings.keep_qdq { qdq.into_runnable()? } else { lower(&qdq)? },
            float_graph: Graph::clone(&choices.graph),
            settled_after: recovery.has_settled_early().then_some(recovery.calibrating.len()),
            clipped_outliers: if recovery.clips_outliers { recovery.partition.outliers.clone() } else { Vec::new() },
            minmax_sqnr: unraised.score_of_minmax.as_ref().map(|score| score.outputs.clone()),
            steps: choices.steps,
            raised,
            warnings: plan.warnings.into_iter().chain(stuck).chain(self.warnings.iter().cloned()).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use quantize_graph::{Binary, Build, Graph, Tensor, TensorType};

    use super::Quantizer;
    use crate::{Settings, Silent};

    fn scaling(factor: f64) -> Graph {
        let mut graph = Graph::new();
        let x = graph.add_input("x", TensorType::f32([1, 2])).unwrap();
        let y = graph.binary_number(Binary::Mul, x, factor).unwrap();
        graph.add_output("y", y);
        graph.identify_tensors();
        graph
    }

    #[test]
    fn calibration_gives_up_the_outputs_of_the_held_out_samples_for_the_same_graph_alone() {
        let sample = |index: usize, factor: f32| vec![Tensor::new([1, 2], vec![factor * index as f32, factor])];
        let samples = Vec::from_iter((0..40).map(|index| sample(index, 1.0)));
        let (graph, settings) = (scaling(3.0), Settings::default());
        let calibrated = || Quantizer::new(&graph, Some(&samples), None, &settings, &Silent).unwrap();

        let held_out = calibrated().partition().unwrap().checked();
        assert_eq!(held_out.len(), 8);
        let expected = held_out.into_iter().map(|index| (index, sample(index, 3.0))).collect();
        assert_eq!(calibrated().take_outputs(&graph), expected);
        assert!(calibrated().take_outputs(&scaling(4.0)).is_empty());
    }
}
