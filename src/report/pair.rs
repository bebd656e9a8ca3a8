//! A source graph and a converted one, and how their inputs and outputs correspond.

use itertools::{Itertools, izip};
use quantize_engine::{Kernels, Program, run_by_node};
use quantize_graph::{Error, Graph, Port, Result, Tensor, Warning, shape};
use quantize_quantizer::{Measure, Progress, Samples, given_picks};
use rayon::prelude::*;

use crate::Options;
use crate::samples::{convert, names, same_name, same_order, transpose};

/// How many runs are held at once, per thread.
const RUNS_PER_THREAD: usize = 8;

pub(crate) struct Pair<'a> {
    pub source: &'a Graph,
    pub converted: &'a Graph,
    pub kernels: Kernels,
    /// Gives the source's outputs in place of our engine.
    pub oracle: Option<Box<Oracle>>,
    /// For each input of the converted graph, the source's.
    pub(super) inputs: Vec<Link>,
    /// For each output of the source, the converted graph's.
    pub(super) outputs: Vec<Link>,
    /// Set if the graphs are probed ones, so that the converted graph goes on from the source's picks.
    measure: Option<&'a Measure>,
}

pub(crate) type Oracle = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Sync;

/// A port of the other graph, and the transpose that brings its tensor into this graph's layout.
#[derive(Clone)]
pub(super) struct Link {
    pub port: usize,
    pub permutation: Option<Vec<usize>>,
}

/// Some ports with their shapes.
type Ports<'a> = Vec<(&'a Port, &'a [usize])>;

impl<'a> Pair<'a> {
    /// For graphs with the same interface, types apart.
    pub fn in_order(source: &'a Graph, converted: &'a Graph, options: &Options) -> Self {
        let links = |ports: &[Port]| (0..ports.len()).map(|port| Link { port, permutation: None }).collect();
        let kernels = options.target().rounding;
        Self {
            source,
            converted,
            kernels,
            oracle: None,
            inputs: links(source.inputs()),
            outputs: links(source.outputs()),
            measure: None,
        }
    }

    /// For the work of any converter, which may have renamed, reordered or transposed the interface.
    pub fn by_name(
        source: &'a Graph,
        converted: &'a Graph,
        options: &Options,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let shaped =
            |graph: &'a Graph, ports: &'a [Port]| ports.iter().map(|port| (port, graph.shape(port.value))).collect();
        let (wanted, given) = (shaped(converted, converted.inputs()), shaped(source, source.inputs()));
        let inputs = link("input", &wanted, &given, options.channels_last, to_channels_last, warnings)?;

        let is_transposed = options.channels_last || inputs.iter().any(|link| link.permutation.is_some());
        let (wanted, given) = (shaped(source, source.outputs()), shaped(converted, converted.outputs()));
        let outputs =
            link("output", &wanted, &given, is_transposed, |rank| shape::inverse(&to_channels_last(rank)), warnings)?;
        Ok(Self { inputs, outputs, ..Self::in_order(source, converted, options) })
    }

    /// The same pair, in the forms that `measure` made of its graphs.
    pub(super) fn probed<'p>(&self, source: &'p Graph, converted: &'p Graph, measure: &'p Measure) -> Pair<'p> {
        let taps = self.converted.outputs().len()..converted.outputs().len();
        let outputs = self.outputs.iter().cloned().chain(taps.map(|port| Link { port, permutation: None })).collect();
        let (kernels, inputs) = (self.kernels, self.inputs.clone());
        Pair { source, converted, kernels, oracle: None, inputs, outputs, measure: Some(measure) }
    }

    /// The source's program and the converted graph's.
    pub(super) fn programs(&self) -> Result<(Program, Program)> {
        let (source, converted) =
            rayon::join(|| Program::new(self.source, self.kernels), || Program::new(self.converted, self.kernels));
        Ok((source?, converted?))
    }

    /// What `digest` makes of each run's number, the source's outputs, and the converted graph's in the same form.
    pub(super) fn run<T: Send>(
        &self,
        samples: &dyn Samples,
        runs: &[usize],
        progress: &dyn Progress,
        digest: impl Fn(usize, &[Tensor], &[Tensor]) -> T + Sync,
    ) -> Result<Vec<T>> {
        let finish = |run: usize, wanted: &[Tensor], got: &[Tensor]| {
            progress.advance()?;
            Ok(digest(run, wanted, &self.source_outputs(got)?))
        };
        if self.source.is_large() && self.oracle.is_none() {
            return self.run_by_node(samples, runs, finish);
        }
        let (source, converted) = self.programs()?;
        let share = runs.len().div_ceil(rayon::current_num_threads()).clamp(1, RUNS_PER_THREAD);
        let sessions = || (source.session(), converted.session());
        let digests = runs.par_iter().with_min_len(share).map_init(sessions, |(source, converted), &run| {
            let inputs = samples.get(run)?;
            let wanted = self.oracle.as_ref().map_or_else(|| source.run(&inputs), |oracle| oracle(&inputs))?;
            finish(run, &wanted, &converted.run(&self.inputs_after(&inputs, &wanted)?)?)
        });
        digests.collect()
    }

    /// Takes little memory.
    fn run_by_node<T>(
        &self,
        samples: &dyn Samples,
        runs: &[usize],
        finish: impl Fn(usize, &[Tensor], &[Tensor]) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut digests = Vec::new();
        for runs in runs.chunks(RUNS_PER_THREAD * rayon::current_num_threads()) {
            let inputs: Vec<_> = runs.iter().map(|&run| samples.get(run)).try_collect()?;
            let wanted = run_by_node(self.source, self.kernels, &inputs)?;
            let inputs: Vec<_> =
                inputs.iter().zip(&wanted).map(|(inputs, wanted)| self.inputs_after(inputs, wanted)).try_collect()?;
            let got = run_by_node(self.converted, self.kernels, &inputs)?;
            for (&run, wanted, got) in izip!(runs, wanted, got) {
                digests.push(finish(run, &wanted, &got)?);
            }
        }
        Ok(digests)
    }

    /// The converted graph's inputs, once the source has given its `results`.
    fn inputs_after(&self, inputs: &[Tensor], results: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut inputs = self.converted_inputs(inputs)?;
        if let Some(measure) = self.measure {
            inputs.extend(given_picks(self.converted, &measure.picks_among(results)));
        }
        Ok(inputs)
    }

    /// The source's `inputs` in the converted graph's order and shapes, but not yet rounded.
    pub(super) fn real_inputs(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let real = |(link, port): (&Link, &Port)| match self.converted.ty(port.value) {
            ty if ty.is_quantized() || ty.dtype.is_float() => {
                Ok(Tensor::new(ty.shape.clone(), link.follow(inputs)?.to_f32().into_owned()))
            }
            ty => convert(&link.follow(inputs)?, ty),
        };
        self.inputs.iter().zip(self.converted.inputs()).map(real).collect()
    }

    /// The converted graph's inputs, from the source's.
    pub(super) fn converted_inputs(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let links = self.inputs.iter().zip(self.converted.inputs());
        links.map(|(link, port)| convert(&link.follow(inputs)?, self.converted.ty(port.value))).collect()
    }

    /// The converted graph's `outputs`, in the source's order and layout.
    fn source_outputs(&self, outputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.outputs.iter().map(|link| link.follow(outputs)).collect()
    }
}

impl Link {
    fn follow(&self, tensors: &[Tensor]) -> Result<Tensor> {
        transpose(tensors[self.port].clone(), self.permutation.as_deref())
    }
}

fn to_channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// Finds each of `wanted` among `given`: by name, or else by shape. `is_transposed` decides where both
/// layouts have the same shape.
fn link(
    side: &str,
    wanted: &Ports<'_>,
    given: &Ports<'_>,
    is_transposed: bool,
    transpose: fn(usize) -> Vec<usize>,
    warnings: &mut Vec<Warning>,
) -> Result<Vec<Link>> {
    let fit = |port: usize, shape: &[usize]| {
        let from = given[port].1;
        let permutation =
            (from.len() >= 3).then(|| transpose(from.len())).filter(|axes| shape::permuted(from, axes) == shape);
        match permutation {
            Some(_) if from != shape || (is_transposed && from.len() == 4) => Some(Link { port, permutation }),
            _ => same_order(from, shape).then_some(Link { port, permutation: None }),
        }
    };
    let namesake = |port: &Port| {
        let shares_name =
            |other: &Port| names(port).into_iter().cartesian_product(names(other)).any(|(a, b)| same_name(a, b));
        given.iter().position(|(other, _)| shares_name(other))
    };
    let named = wanted.iter().map(|(port, _)| namesake(port)).collect_vec();
    let mut spare = (0..given.len()).filter(|port| !named.contains(&Some(*port))).collect_vec();
    let (mut links, mut guesses) = (Vec::new(), Vec::new());
    for (&(port, shape), named) in wanted.iter().zip(named) {
        let mut fitting =
            named.map_or(spare.clone(), |port| vec![port]).into_iter().filter_map(|port| fit(port, shape));
        let Some(link) = fitting.next() else {
            let error =
                Error::model(format!("{side} {} of shape {shape:?} has no counterpart in the other model", port.name))
                    .help("give the source the same --input and --output as when it was converted");
            return Err(given
                .iter()
                .map(|(port, shape)| format!("it has {} {shape:?}", port.name))
                .fold(error, Error::detail));
        };
        if fitting.next().is_some() {
            guesses.push(format!("{} and {}", port.name, given[link.port].0.name));
        }
        spare.retain(|&port| port != link.port);
        links.push(link);
    }
    if !guesses.is_empty() {
        let warning = Warning::new(format!(
            "the models name their {side}s differently, so those of one shape were paired in order"
        ));
        warnings.push(warning.listing(guesses).help("if these pairs are wrong, so are the figures"));
    }
    Ok(links)
}
