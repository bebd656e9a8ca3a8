//! Runs the float graph on samples, and notes what each tensor holds.

mod histogram;
mod input_scale;
mod statistics;

use std::sync::atomic::{AtomicUsize, Ordering};

pub use histogram::Histogram;
pub use input_scale::check_input_scale;
use quantize_engine::{Kernels, Program};
use quantize_graph::{DType, Error, Graph, Op, Result, ValueId};
use rayon::prelude::*;
pub use statistics::{Statistics, TensorStatistics};

use crate::ranges::Clipping;
use crate::{Progress, Samples};

/// Statistics of a [prepared](crate::prepare) graph, to save, merge and quantize from.
pub fn calibrate(graph: &Graph, samples: &dyn Samples, progress: &dyn Progress) -> Result<Statistics> {
    let all: Vec<_> = (0..samples.count()).collect();
    progress.begin("calibrating", all.len());
    let observed = Observer::new(graph, Detail::Histograms)?.observe(samples, &all, progress)?;
    Ok(Statistics::new(graph, observed, all.len()))
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    Extremes,
    /// Costs more than the extremes do, so is only asked for when needed.
    Histograms,
}

impl Detail {
    pub fn needed_for(clipping: Option<Clipping>) -> Self {
        if clipping.is_some() { Self::Histograms } else { Self::Extremes }
    }
}

/// Statistics of the float activations, by value index.
#[derive(Clone, Default)]
pub(crate) struct Observed(pub Vec<Option<TensorStatistics>>);

impl Observed {
    pub fn of(&self, value: ValueId) -> Option<&TensorStatistics> {
        self.0.get(value.index())?.as_ref()
    }

    pub fn merged(mut self, other: &Self) -> Self {
        self.0.iter_mut().flatten().zip(other.0.iter().flatten()).for_each(|(mine, theirs)| mine.merge(theirs));
        self
    }
}

pub(crate) struct Observer<'g> {
    graph: &'g Graph,
    program: Program,
    nothing_seen: Observed,
}

impl<'g> Observer<'g> {
    pub fn new(graph: &'g Graph, detail: Detail) -> Result<Self> {
        let blank = |value| {
            let feeds_softmax = graph.users(value).any(|user| matches!(user.op, Op::Softmax { .. }));
            is_activation(graph, value).then(|| TensorStatistics::new(graph.shape(value), feeds_softmax, detail))
        };
        let nothing_seen = Observed(graph.value_ids().map(blank).collect());
        Ok(Self { graph, program: Program::new(graph, Kernels::Reference)?, nothing_seen })
    }

    /// Extremes and counts merge exactly, so neither the threads nor the order change the result.
    pub fn observe(&self, samples: &dyn Samples, indices: &[usize], progress: &dyn Progress) -> Result<Observed> {
        let next = AtomicUsize::new(0);
        let work = |_thread| {
            let (mut session, mut observed) = (self.program.session(), self.nothing_seen.clone());
            while let Some(&index) = indices.get(next.fetch_add(1, Ordering::Relaxed)) {
                let mut not_finite = None;
                let mut note = |value: ValueId, data: &[u8]| {
                    let statistics = observed.0[value.index()].as_mut().filter(|_| !data.is_empty());
                    if statistics.is_some_and(|statistics| !statistics.add(bytemuck::cast_slice(data))) {
                        not_finite.get_or_insert(value);
                    }
                };
                let ran = samples.get(index).and_then(|sample| session.run_observed(&sample, &mut note));
                let checked = ran.and_then(|_| not_finite.map_or(Ok(()), |value| Err(self.not_finite(value, index))));
                checked
                    .and_then(|()| progress.advance())
                    .inspect_err(|_| next.store(indices.len(), Ordering::Relaxed))?;
            }
            Ok(observed)
        };
        let threads = rayon::current_num_threads().clamp(1, indices.len().max(1));
        let parts: Vec<Observed> = (0..threads).into_par_iter().map(work).collect::<Result<_>>()?;
        Ok(parts.into_iter().reduce(|all, part| all.merged(&part)).unwrap_or_default())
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

/// Whether `value` is a float tensor that changes from sample to sample.
pub(crate) fn is_activation(graph: &Graph, value: ValueId) -> bool {
    graph.ty(value).dtype == DType::F32 && graph.constant(value).is_none()
}
