//! Runs the float graph on samples, and notes what each tensor holds.

mod bounds;
mod completion;
mod histogram;
mod input_scale;
mod migration;
mod statistics;

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

pub(crate) use completion::Fallback;
pub use histogram::Histogram;
pub use input_scale::check_input_scale;
use itertools::Itertools;
use quantize_engine::{Kernels, Program};
use quantize_graph::{DType, Error, Graph, Op, Result, Tensor, ValueId};
use rayon::prelude::*;
pub use statistics::{Statistics, TensorStatistics};

use crate::{Progress, Samples, Settings};
use quantize_targets::masks::{TAMED_MASK, pads_maximum};

/// Statistics of a simplified graph, to save, merge and quantize from.
pub fn calibrate(
    simplified: &Graph,
    samples: &dyn Samples,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<Statistics> {
    let graph = &settings.expanded_for_calibration(simplified)?;
    Ok(Statistics::new(graph, &observe_all(graph, samples, progress)?, samples.count()))
}

fn observe_all(graph: &Graph, samples: &dyn Samples, progress: &dyn Progress) -> Result<Observed> {
    let all: Vec<_> = (0..samples.count()).collect();
    progress.begin("calibrating", all.len());
    Observer::new(graph, Detail::Histograms)?.observe(samples, &all, progress)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    Extremes,
    /// Costs more than the extremes do, so is only asked for when needed.
    Histograms,
}

/// Statistics of the float activations, by value index.
#[derive(Clone, Default)]
pub(crate) struct Observed(pub Vec<Option<TensorStatistics>>);

impl Observed {
    pub fn of(&self, value: ValueId) -> Option<&TensorStatistics> {
        self.0.get(value.index())?.as_ref()
    }

    /// Merged with `other`, which may lack some of its tensors.
    pub fn merged(mut self, other: &Self) -> Self {
        for (mine, theirs) in self.0.iter_mut().zip(&other.0) {
            mine.iter_mut().zip(theirs).for_each(|(mine, theirs)| mine.merge(theirs));
        }
        self
    }
}

pub(crate) struct Observer<'g> {
    graph: &'g Graph,
    program: Program,
    detail: Detail,
    nothing_seen: Observed,
    /// By value index: whether a select may yet drop a NaN of it.
    is_discardable: Vec<bool>,
}

impl<'g> Observer<'g> {
    pub fn new(graph: &'g Graph, detail: Detail) -> Result<Self> {
        let blank = |value| {
            let feeds_softmax = graph.users(value).any(|user| matches!(user.op, Op::Softmax { .. }));
            is_activation(graph, value).then(|| TensorStatistics::new(graph.shape(value), feeds_softmax))
        };
        let nothing_seen = Observed(graph.value_ids().map(blank).collect());
        Ok(Self {
            graph,
            program: Program::new(graph, Kernels::Reference)?,
            detail,
            nothing_seen,
            is_discardable: discardable_values(graph),
        })
    }

    /// Extremes and counts merge exactly, so neither the threads nor the order change the result.
    pub fn observe(&self, samples: &dyn Samples, indices: &[usize], progress: &dyn Progress) -> Result<Observed> {
        Ok(self.observe_and_read(samples, indices, &[], |_| (), progress)?.0)
    }

    /// Also gives what `read` makes of the `taps` of each sample, so that those take no run of their own.
    pub fn observe_and_read<T: Send>(
        &self,
        samples: &dyn Samples,
        indices: &[usize],
        taps: &[ValueId],
        read: impl Fn(&[Tensor]) -> T + Sync,
        progress: &dyn Progress,
    ) -> Result<(Observed, Vec<T>)> {
        let next = AtomicUsize::new(0);
        let mut is_tapped = vec![false; self.graph.value_count()];
        taps.iter().for_each(|tap| is_tapped[tap.index()] = true);
        // Histograms take more room than extremes do, so the threads share them.
        let histogram_count = if self.detail == Detail::Histograms { self.graph.value_count() } else { 0 };
        let histograms: Vec<Mutex<Histogram>> = std::iter::repeat_with(Mutex::default).take(histogram_count).collect();
        let work = |_thread| {
            let (mut session, mut observed) = (self.program.session(), self.nothing_seen.clone());
            let mut readings = Vec::new();
            while let place = next.fetch_add(1, Ordering::Relaxed)
                && let Some(&index) = indices.get(place)
            {
                let mut tapped = HashMap::new();
                let (mut first_not_finite, mut is_spoilt) = (None, false);
                let mut note = |value: ValueId, data: &[u8]| {
                    if is_tapped[value.index()] {
                        tapped.insert(value, Tensor::from_bytes(self.graph.ty(value).clone(), data.to_vec().into()));
                    }
                    let Some(statistics) = observed.0[value.index()].as_mut().filter(|_| !data.is_empty()) else {
                        return;
                    };
                    let data = without_padding(self.graph, value, bytemuck::cast_slice(data));
                    if let Some(histogram) = histograms.get(value.index()) {
                        histogram.lock().unwrap_or_else(PoisonError::into_inner).add(&data);
                    }
                    if statistics.add(&data) {
                        return;
                    }
                    // −∞ is the logarithm of zero, or a mask, and so a fair result.
                    let has_nan = data.iter().any(|value| value.is_nan());
                    if has_nan || data.contains(&f32::INFINITY) {
                        first_not_finite.get_or_insert(value);
                        is_spoilt |= self.graph.is_output(value) || (has_nan && !self.is_discardable[value.index()]);
                    }
                };
                let ran = samples.get(index).and_then(|sample| session.run_observed(&sample, &mut note));
                let checked = ran.and_then(|_| match first_not_finite {
                    Some(value) if is_spoilt => Err(self.not_finite(value, index)),
                    _ => Ok(()),
                });
                checked
                    .and_then(|()| progress.advance())
                    .inspect_err(|_| next.store(indices.len(), Ordering::Relaxed))?;
                let tensor = |&tap: &ValueId| match (tapped.get(&tap), self.graph.constant(tap)) {
                    (Some(tensor), _) => tensor.clone(),
                    (None, constant) => {
                        Ok(constant.cloned().unwrap_or_else(|| Tensor::zeros(self.graph.ty(tap).clone())))
                    }
                };
                readings.push((place, read(&taps.iter().map(tensor).collect::<Result<Vec<_>>>()?)));
            }
            Ok((observed, readings))
        };
        let threads = rayon::current_num_threads().clamp(1, indices.len().max(1));
        let (parts, readings): (Vec<Observed>, Vec<Vec<_>>) =
            (0..threads).into_par_iter().map(work).collect::<Result<_>>()?;
        let mut observed = parts.into_iter().reduce(|all, part| all.merged(&part)).unwrap_or_default();
        for (statistics, histogram) in observed.0.iter_mut().zip(histograms) {
            if let Some(statistics) = statistics {
                statistics.histogram = Some(histogram.into_inner().unwrap_or_else(PoisonError::into_inner).settled());
            }
        }
        let readings = readings.into_iter().flatten().sorted_by_key(|(place, _)| *place);
        Ok((observed, readings.map(|(_, reading)| reading).collect()))
    }

    fn not_finite(&self, value: ValueId, sample: usize) -> Error {
        let error = Error::data(format!("the float model gives NaN or infinity on sample {sample}")).help(
            "check that the samples are scaled as in training, and that the model runs on them in its own framework",
        );
        match self.graph.producer(value) {
            Some(node) => error.at(&node.trace),
            None => error.detail(format!("in input {}", self.graph.label(value))),
        }
    }
}

/// Padding that a maximum never picks belongs in no range, so the least real element stands in for it.
fn without_padding<'d>(graph: &Graph, value: ValueId, data: &'d [f32]) -> Cow<'d, [f32]> {
    if !graph.producer(value).is_some_and(|maker| pads_maximum(graph, maker)) {
        return Cow::Borrowed(data);
    }
    let least = data.iter().copied().filter(|&element| element > TAMED_MASK).fold(0.0, f32::min);
    data.iter().map(|&element| if element <= TAMED_MASK { least } else { element }).collect()
}

/// By value index: whether every way from it to an output leads through a select or a comparison.
fn discardable_values(graph: &Graph) -> Vec<bool> {
    let mut is_discardable: Vec<_> = graph.value_ids().map(|value| !graph.is_output(value)).collect();
    for node in graph.nodes().rev() {
        let discards = matches!(node.op, Op::Select | Op::Compare(_));
        if !discards && node.outputs.iter().any(|output| !is_discardable[output.index()]) {
            node.inputs.iter().for_each(|input| is_discardable[input.index()] = false);
        }
    }
    is_discardable
}

/// Whether `value` is a float tensor that changes from sample to sample.
pub(crate) fn is_activation(graph: &Graph, value: ValueId) -> bool {
    graph.ty(value).dtype == DType::F32 && graph.constant(value).is_none()
}
