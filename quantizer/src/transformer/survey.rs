//! The mean and the extremes of each channel that goes into a layer or comes out of one.

use std::collections::HashMap;

use itertools::{Itertools, izip};
use quantize_engine::vector::channel_min_max;
use quantize_engine::{Kernels, Program, Session};
use quantize_graph::{Graph, Identity, Node, Result, ValueId};
use rayon::prelude::*;

use crate::Samples;
use crate::calibration::{Observed, is_activation};

/// By identity, so a tensor that a transform adds has none. A layer has the same in all signatures.
pub(super) struct Survey(HashMap<Identity, Channels>);

#[derive(Clone)]
pub(super) struct Channels {
    pub means: Vec<f32>,
    pub min: Vec<f32>,
    pub max: Vec<f32>,
}

impl Survey {
    pub fn new(graph: &Graph, samples: &dyn Samples, indices: &[usize]) -> Result<Self> {
        let mut is_wanted = vec![false; graph.value_count()];
        for layer in graph.nodes().filter(|node| node.op.weight_axis().is_some()) {
            for value in [layer.input(0), layer.output()] {
                is_wanted[value.index()] = is_activation(graph, value) && graph.ty(value).elements() > 0;
            }
        }
        let look = |session: &mut Session<'_>, &index: &usize| {
            let mut found = Vec::new();
            session.run_observed(&samples.get(index)?, &mut |value, data| {
                if is_wanted[value.index()] {
                    let width = graph.shape(value).last().copied().unwrap_or(1);
                    found.push((value, Channels::of(bytemuck::cast_slice(data), width)));
                }
            })?;
            Ok(found)
        };
        let program = Program::new(graph, Kernels::Reference)?;
        let runs: Vec<_> = indices.par_iter().map_init(|| program.session(), look).collect::<Result<_>>()?;
        let by_value = runs.into_iter().flatten().into_group_map();
        let mut survey = HashMap::new();
        for layer in graph.nodes().filter(|node| node.op.weight_axis().is_some()) {
            let same = graph.same_layer_in_each_signature(layer).unwrap_or_else(|| vec![layer]);
            for end in [|layer: &Node| layer.input(0), Node::output] {
                let runs = same.iter().filter_map(|layer| by_value.get(&end(layer))).flatten().cloned().collect();
                survey.extend(graph.identity(end(layer)).cloned().zip(Channels::pooled(runs)));
            }
        }
        Ok(Self(survey))
    }

    /// The extremes that calibration saw of each layer's input, on more samples than a survey takes.
    pub fn from_calibration(graph: &Graph, observed: &Observed) -> Self {
        let mut survey = HashMap::new();
        for layer in graph.nodes().filter(|node| node.op.weight_axis().is_some()) {
            let same = graph.same_layer_in_each_signature(layer).unwrap_or_else(|| vec![layer]);
            let extremes = |layer: &&Node| {
                let seen = observed.of(layer.input(0))?;
                Some(Channels { means: Vec::new(), min: seen.min.clone(), max: seen.max.clone() })
            };
            survey.extend(
                graph.identity(layer.input(0)).cloned().zip(Channels::pooled(same.iter().map(extremes).collect())),
            );
        }
        Self(survey)
    }

    /// Absent too if it held a value that is not finite.
    pub fn of(&self, graph: &Graph, value: ValueId) -> Option<&Channels> {
        self.0.get(graph.identity(value)?)
    }
}

impl Channels {
    fn of(values: &[f32], width: usize) -> Option<Self> {
        let mut channels = Self { means: vec![0.0; width], min: vec![f32::MAX; width], max: vec![f32::MIN; width] };
        let share = width as f32 / values.len() as f32;
        for row in values.chunks_exact(width) {
            channels.means.iter_mut().zip(row).for_each(|(mean, value)| *mean += share * value);
        }
        channel_min_max(values, &mut channels.min, &mut channels.max).then_some(channels)
    }

    fn pooled(runs: Vec<Option<Self>>) -> Option<Self> {
        let count = runs.len() as f32;
        let mut runs = runs.into_iter();
        let mut all = runs.next()??;
        for run in runs {
            let run = run?;
            izip!(&mut all.means, run.means).for_each(|(sum, mean)| *sum += mean);
            izip!(&mut all.min, run.min).for_each(|(least, min)| *least = least.min(min));
            izip!(&mut all.max, run.max).for_each(|(greatest, max)| *greatest = greatest.max(max));
        }
        all.means.iter_mut().for_each(|sum| *sum /= count);
        Some(all)
    }

    /// How far a channel strays from `centre`.
    pub fn reach(&self, channel: usize, centre: f32) -> f32 {
        (self.max[channel] - centre).max(centre - self.min[channel])
    }
}
