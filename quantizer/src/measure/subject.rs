//! One tensor that is judged, and the elements of it that are read.

use std::ops::Range;

use itertools::Itertools;
use quantize_graph::{Graph, Result, Tensor, ValueId};

use super::parts::{self, is_probability, joined_parts};
use super::picks::Pick;
use crate::samples::{some_of, spread};

pub(super) struct Subject {
    /// How many samples the tensor of one run holds.
    samples_per_run: usize,
    /// The elements that are read of each sample. A place in this list is a *column*.
    pub positions: Vec<usize>,
    pub parts: Vec<Part>,
    /// The length of the last axis, if its channels may be in different units.
    pub channels: Option<usize>,
}

pub(super) struct Part {
    /// What to call it, unless it is the whole.
    pub name: Option<String>,
    pub is_probability: bool,
    pub columns: Range<usize>,
}

/// The elements that were read of one run's tensor.
#[derive(Clone)]
pub(super) struct Excerpt {
    values: Vec<f32>,
    /// In the whole tensor.
    nans: usize,
}

/// The source's values and the converted model's, as a row of columns for each sample.
pub(super) struct Comparison<'a> {
    pub subject: &'a Subject,
    pub wanted: Vec<&'a [f32]>,
    pub got: Vec<&'a [f32]>,
    pub has_new_nan: bool,
}

impl Subject {
    /// Reads about `most` elements of each sample.
    pub fn output(graph: &Graph, output: ValueId, batch: usize, most: usize) -> Result<Self> {
        let samples_per_run = if graph.shape(output).first() == Some(&batch) { batch } else { 1 };
        let length = graph.ty(output).elements() / samples_per_run;
        let joined = joined_parts(graph, output);
        let mut subject = Self { samples_per_run, positions: Vec::new(), parts: Vec::new(), channels: None };
        for (&part, mut positions) in joined.iter().zip(parts::positions(graph, output, &joined)?) {
            positions.retain(|&position| position < length);
            let first = subject.positions.len();
            subject.positions.extend(some_of(&positions, most.div_ceil(joined.len())));
            subject.parts.push(Part {
                name: (joined.len() > 1).then(|| graph.label(part)),
                is_probability: is_probability(graph, part),
                columns: first..subject.positions.len(),
            });
        }
        subject.parts.retain(|part| !part.columns.is_empty());
        subject.channels = graph.shape(output).last().copied().filter(|&channels| channels > 1 && channels <= length);
        Ok(subject)
    }

    /// Both are read in whole lines: all the scores that compete, and all that is picked from them.
    pub fn scores_and_picks(graph: &Graph, pick: &Pick, batch: usize, most: usize) -> [Self; 2] {
        let shape = graph.shape(pick.scores);
        let has_batch_axis = shape.first() == Some(&batch) && pick.axis() != Some(0);
        let samples_per_run = if has_batch_axis { batch } else { 1 };
        let (rivals, picked) = (pick.rivals().max(1), pick.picked());
        let stride: usize = pick.axis().map_or(1, |axis| shape[axis + 1..].iter().product());
        let lines = graph.ty(pick.scores).elements() / samples_per_run / rivals;
        let lines = spread(lines, most.div_ceil(rivals));
        let of_lines = |length: usize, is_probability| {
            let line = |line: &usize| {
                let start = line / stride * length * stride + line % stride;
                (0..length).map(move |place| start + place * stride)
            };
            let positions = lines.iter().flat_map(line).collect_vec();
            let name = Some(format!("the scores of {}", graph.label(pick.result)));
            let parts = vec![Part { name, is_probability, columns: 0..positions.len() }];
            Self { samples_per_run, positions, parts, channels: None }
        };
        [of_lines(rivals, is_probability(graph, pick.scores)), of_lines(picked, false)]
    }

    pub fn excerpt(&self, tensor: &Tensor) -> Excerpt {
        let all = tensor.to_f32();
        let samples = all.chunks((all.len() / self.samples_per_run).max(1));
        let values = samples.flat_map(|sample| self.positions.iter().map(|&position| sample[position])).collect();
        Excerpt { values, nans: all.iter().filter(|value| value.is_nan()).count() }
    }

    pub fn compare<'a, Runs>(&'a self, wanted: Runs, got: Runs) -> Comparison<'a>
    where
        Runs: Iterator<Item = &'a Excerpt> + Clone,
    {
        let rows = |runs: Runs| runs.flat_map(|run| run.values.chunks(self.positions.len().max(1))).collect();
        let has_new_nan = wanted.clone().zip(got.clone()).any(|(wanted, got)| got.nans > wanted.nans);
        Comparison { subject: self, wanted: rows(wanted), got: rows(got), has_new_nan }
    }
}
