//! Notices samples that are scaled unlike the training data, whose mean and variance a batch norm remembers.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_engine::{Kernels, Program};
use quantize_graph::{Error, Graph, Node, Op, Result, SpelledOutNorm, Structure, ValueId};

use crate::Samples;
use crate::samples::spread;

/// How many samples are looked at, and how many must then confirm a suspicion.
const SAMPLE_COUNTS: [usize; 2] = [8, 64];

/// Real data strays from a batch norm's statistics by a factor of two or three; 0..255 for −1..1 by 100.
const SUSPICIOUS_FACTOR: f64 = 10.0;

/// Faint samples vary less than the training data did. The mildest mix-up of scalings makes that 58 times less.
const SUSPICIOUS_FAINTNESS: f64 = 30.0;

/// What varies less than this is constant, as a state of zeros is, and has no scale.
const LEAST_DEVIATION: f64 = 1e-6;

/// Fewer values of a channel may lie close together by chance.
const LEAST_VALUES: usize = 8;

/// A channel with less variance was dead in training.
const LEAST_VARIANCE: f32 = 1e-10;

/// Compares what reaches the first batch norm after each input with what it saw in training, and describes a
/// mismatch. `graph` is as imported, since simplifying folds the statistics away.
pub fn check_input_scale(
    graph: &Graph,
    spelled_out: &[SpelledOutNorm],
    samples: &dyn Samples,
) -> Result<Option<Error>> {
    let spelled_out = spelled_out.iter().map(|norm| (norm.product.as_str(), norm)).collect();
    let structure = Structure::of(graph)?;
    let norms = graph.visible_inputs().iter().filter_map(|port| first_norm(graph, port.value, &spelled_out));
    let norms = norms.filter(|(node, _)| !structure.is_in_body(node));
    for (node, norm) in norms.unique_by(|(node, _)| node.id).filter(|(_, norm)| norm.is_trained()) {
        let program = Program::new(&graph.cut_at(&[(String::new(), node.input(0))])?, Kernels::Reference)?;
        let [few, many] = SAMPLE_COUNTS;
        if norm.mismatch(&program, samples, few)?.is_some()
            && let Some(how) = norm.mismatch(&program, samples, many)?
        {
            let message = format!(
                "the samples are wrongly scaled: the first batch norm sees values about {how} than in training"
            );
            let error = Error::data(message).detail(node.trace.label());
            return Ok(Some(error.help("preprocess the samples as in training; for images, set --mean and --std")));
        }
    }
    Ok(None)
}

/// By the source names of their products.
type SpelledOut<'n> = HashMap<&'n str, &'n SpelledOutNorm>;

fn first_norm<'g>(graph: &'g Graph, input: ValueId, spelled_out: &SpelledOut<'_>) -> Option<(&'g Node, Norm)> {
    let mut is_reached = vec![false; graph.value_count()];
    is_reached[input.index()] = true;
    for node in graph.nodes() {
        if node.inputs.iter().any(|operand| is_reached[operand.index()]) {
            if let Some(norm) = Norm::of(graph, node, spelled_out) {
                return Some((node, norm));
            }
            node.outputs.iter().for_each(|output| is_reached[output.index()] = true);
        }
    }
    None
}

struct Norm {
    means: Vec<f32>,
    variances: Vec<f32>,
    /// How many neighbouring elements belong to one channel.
    run: usize,
}

/// Of one channel's values, in standard deviations from their mean in training.
#[derive(Clone, Copy, Default)]
struct Moments {
    count: usize,
    sum: f64,
    squares: f64,
}

impl Norm {
    fn of(graph: &Graph, node: &Node, spelled_out: &SpelledOut<'_>) -> Option<Self> {
        let sizes = graph.shape(node.input(0));
        let (means, variances, inner_axes) = if let Op::BatchNorm { axis, .. } = node.op {
            (graph.constant(node.input(3))?, graph.constant(node.input(4))?, sizes.len() - 1 - axis)
        } else {
            let SpelledOutNorm { mean, variance, .. } = spelled_out.get(node.trace.names().next()?)?;
            (mean, variance, variance.shape().iter().rev().take_while(|&&size| size == 1).count())
        };
        let (outer, inner) = sizes.split_at(sizes.len().checked_sub(inner_axes)?);
        let channels = means.elements();
        let is_per_channel = variances.elements() == channels && (channels == 1 || outer.last() == Some(&channels));
        is_per_channel.then(|| Self {
            means: means.to_f32().into_owned(),
            variances: variances.to_f32().into_owned(),
            run: inner.iter().product::<usize>().max(1),
        })
    }

    /// Whether the variances have moved from the one value that they started from.
    fn is_trained(&self) -> bool {
        match self.variances[..] {
            [only] => only != 1.0,
            _ => !self.variances.iter().all_equal(),
        }
    }

    /// How far off up to `most` samples are, in words, if they are far off. `program` computes what the norm reads.
    fn mismatch(&self, program: &Program, samples: &dyn Samples, most: usize) -> Result<Option<String>> {
        let mut session = program.session();
        let mut pooled = vec![Moments::default(); self.means.len()];
        let mut distances = Vec::new();
        for index in spread(samples.count(), most) {
            let channels = self.moments(&session.run(&samples.get(index)?)?.remove(0).to_f32());
            distances.extend(median_channel(&channels, Moments::distance));
            pooled.iter_mut().zip(&channels).for_each(|(pooled, channel)| pooled.add(channel));
        }
        // The median, so that an outlier does not condemn the other samples.
        if let Some(distance) = median(distances).filter(|&distance| distance > SUSPICIOUS_FACTOR) {
            return Ok(Some(format!("{distance:.0} times larger")));
        }
        pooled.retain(|channel| channel.count >= LEAST_VALUES);
        let (Some(distance), Some(deviation)) =
            (median_channel(&pooled, Moments::distance), median_channel(&pooled, Moments::deviation))
        else {
            return Ok(None);
        };
        let is_faint = distance < 1.0 / SUSPICIOUS_FACTOR || deviation < 1.0 / SUSPICIOUS_FAINTNESS;
        Ok((is_faint && deviation > LEAST_DEVIATION).then(|| format!("{:.0} times smaller", 1.0 / deviation)))
    }

    /// By channel. Dead ones count no values.
    fn moments(&self, values: &[f32]) -> Vec<Moments> {
        let mut channels = vec![Moments::default(); self.means.len()];
        for (values, channel) in values.chunks(self.run).zip((0..self.means.len()).cycle()) {
            let (mean, variance) = (self.means[channel], self.variances[channel]);
            if variance > LEAST_VARIANCE {
                for value in values {
                    let score = f64::from((value - mean) / variance.sqrt());
                    channels[channel].add(&Moments { count: 1, sum: score, squares: score * score });
                }
            }
        }
        channels
    }
}

impl Moments {
    fn add(&mut self, other: &Self) {
        self.count += other.count;
        self.sum += other.sum;
        self.squares += other.squares;
    }

    /// The root mean square about the mean in training. It is 1 for the training data.
    fn distance(&self) -> f64 {
        (self.squares / self.count as f64).sqrt()
    }

    /// The standard deviation about their own mean. It is 1 for the training data too.
    fn deviation(&self) -> f64 {
        (self.distance().powi(2) - (self.sum / self.count as f64).powi(2)).max(0.0).sqrt()
    }
}

fn median_channel(channels: &[Moments], measure: fn(&Moments) -> f64) -> Option<f64> {
    median(channels.iter().filter(|channel| channel.count > 0).map(measure).collect())
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
