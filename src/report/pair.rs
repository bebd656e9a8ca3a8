//! A source graph and a converted one, and how their inputs and outputs correspond.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use itertools::{Itertools, izip};
use quantize_engine::{Kernels, Program, run_by_node};
use quantize_graph::{Error, Graph, Keeper, Port, Result, State, Tensor, Warning, shape};
use quantize_quantizer::{Measure, Progress, Samples, given_picks};
use rayon::prelude::*;

use crate::Options;
use crate::samples::{SampleSet, Trajectory, convert, names, same_name, same_order, transpose};

/// How many runs are held at once, per thread.
const RUNS_PER_THREAD: usize = 8;

pub(crate) struct Pair<'a> {
    pub source: &'a Graph,
    pub converted: &'a Graph,
    pub kernels: Kernels,
    /// Gives the source's outputs in place of our engine.
    pub oracle: Option<Box<Oracle>>,
    /// The source's outputs for the runs that it need not make again.
    known: Option<&'a HashMap<usize, Vec<Tensor>>>,
    /// For each input of the converted graph, the source's.
    pub(super) inputs: Vec<Link>,
    /// For each output of the source, the converted graph's.
    pub(super) outputs: Vec<Link>,
    /// Set if the graphs are probed ones, so that the converted graph goes on from the source's picks.
    measure: Option<&'a Measure>,
    own_states: Arc<OwnStates<'a>>,
}

/// The converted model is fed its own state, so that errors pile up as they will in the app.
struct OwnStates<'a> {
    /// The converted graph, never a probed form of it.
    graph: &'a Graph,
    /// The source's inputs and outputs that the app joins.
    of_app: Vec<(usize, usize)>,
    /// The last one that was asked for.
    trajectory: Mutex<Option<Arc<Trajectory>>>,
}

/// Gives the converted graph its states on any run.
pub(super) struct Feeder<'p> {
    samples: &'p SampleSet,
    trajectory: Option<Arc<Trajectory>>,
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
        let of_app = source
            .states()
            .iter()
            .filter(|state| state.keeper == Keeper::App)
            .map(|state| (state.input, state.output))
            .collect();
        Self {
            source,
            converted,
            kernels,
            oracle: None,
            known: None,
            inputs: links(source.visible_inputs()),
            outputs: links(source.visible_outputs()),
            measure: None,
            own_states: Arc::new(OwnStates { graph: converted, of_app, trajectory: Mutex::default() }),
        }
    }

    pub fn knowing(self, outputs_of_source: &'a HashMap<usize, Vec<Tensor>>) -> Self {
        Self { known: Some(outputs_of_source), ..self }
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
        let (wanted, given) = (shaped(converted, converted.visible_inputs()), shaped(source, source.visible_inputs()));
        let inputs = link("input", &wanted, &given, options.is_channels_last(), to_channels_last, warnings)?;

        let is_transposed = options.is_channels_last() || inputs.iter().any(|link| link.permutation.is_some());
        let (wanted, given) =
            (shaped(source, source.visible_outputs()), shaped(converted, converted.visible_outputs()));
        let outputs =
            link("output", &wanted, &given, is_transposed, |rank| shape::inverse(&to_channels_last(rank)), warnings)?;
        if source.kept_states().next().is_none() && converted.kept_states().next().is_some() {
            let warning = Warning::new("the converted model keeps state between calls, and its source does not");
            warnings.push(
                warning.help("these figures hold only if the app resets that state before each stream or sample"),
            );
        }
        Ok(Self { inputs, outputs, ..Self::in_order(source, converted, options) })
    }

    /// The same pair, in the forms that `measure` made of its graphs.
    pub(super) fn probed<'p>(&self, source: &'p Graph, converted: &'p Graph, measure: &'p Measure) -> Pair<'p>
    where
        'a: 'p,
    {
        let taps = self.converted.visible_outputs().len()..converted.outputs().len();
        let outputs = self.outputs.iter().cloned().chain(taps.map(|port| Link { port, permutation: None })).collect();
        let (kernels, inputs) = (self.kernels, self.inputs.clone());
        Pair {
            source,
            converted,
            kernels,
            oracle: None,
            known: None,
            inputs,
            outputs,
            measure: Some(measure),
            own_states: self.own_states.clone(),
        }
    }

    pub(super) fn feeder<'p>(&self, samples: &'p SampleSet) -> Result<Feeder<'p>> {
        let (graph, mut known) =
            (self.own_states.graph, self.own_states.trajectory.lock().unwrap_or_else(PoisonError::into_inner));
        let of_app = self.own_states.of_app.iter().filter_map(|&(input, output)| {
            Some(State::of_app(
                graph,
                self.inputs.iter().position(|link| link.port == input)?,
                self.outputs[output].port,
            ))
        });
        let states = of_app.chain(graph.kept_states().cloned()).collect_vec();
        let Some(streams) = samples.streams().filter(|_| !states.is_empty()) else {
            return Ok(Feeder { samples, trajectory: None });
        };
        if known.as_ref().is_none_or(|known| known.kernels != self.kernels) {
            let frame = |number| self.first_inputs(&samples.inputs_for(&[number])?);
            *known = Some(Arc::new(Trajectory::record(graph, &states, self.kernels, streams, frame)?));
        }
        Ok(Feeder { samples, trajectory: known.clone() })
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
        samples: &SampleSet,
        runs: &[usize],
        progress: &dyn Progress,
        digest: impl Fn(usize, &[Tensor], &[Tensor]) -> T + Sync,
    ) -> Result<Vec<T>> {
        let finish = |run: usize, wanted: &[Tensor], got: &[Tensor]| {
            progress.advance()?;
            Ok(digest(run, &wanted[..self.outputs.len()], &self.source_outputs(got)?))
        };
        let feeder = &self.feeder(samples)?;
        if self.source.is_large() && self.oracle.is_none() {
            return self.run_by_node(feeder, runs, finish);
        }
        let known = |run: &usize| self.known?.get(run);
        let (source, converted) = match runs.iter().all(|run| known(run).is_some()) {
            true => (None, Program::new(self.converted, self.kernels)?),
            false => self.programs().map(|(source, converted)| (Some(source), converted))?,
        };
        let share = runs.len().div_ceil(rayon::current_num_threads()).clamp(1, RUNS_PER_THREAD);
        let sessions = || (source.as_ref().map(Program::session), converted.session());
        let digests = runs.par_iter().with_min_len(share).map_init(sessions, |(source, converted), &run| {
            let inputs = samples.get(run)?;
            let wanted = match (&self.oracle, known(&run), source) {
                (Some(oracle), ..) => oracle(&inputs)?,
                (_, Some(known), _) => known.clone(),
                (.., Some(source)) => source.run(&inputs)?,
                _ => unreachable!("the source has a program unless every run is known"),
            };
            finish(run, &wanted, &converted.run(&self.inputs_after(feeder, run, &inputs, &wanted)?)?)
        });
        digests.collect()
    }

    /// Takes little memory.
    fn run_by_node<T>(
        &self,
        feeder: &Feeder<'_>,
        runs: &[usize],
        finish: impl Fn(usize, &[Tensor], &[Tensor]) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut digests = Vec::new();
        for runs in runs.chunks(RUNS_PER_THREAD * rayon::current_num_threads()) {
            let inputs: Vec<_> = runs.iter().map(|&run| feeder.samples.get(run)).try_collect()?;
            let wanted = run_by_node(self.source, self.kernels, &inputs)?;
            let inputs: Vec<_> = izip!(runs, &inputs, &wanted)
                .map(|(&run, inputs, wanted)| self.inputs_after(feeder, run, inputs, wanted))
                .try_collect()?;
            let got = run_by_node(self.converted, self.kernels, &inputs)?;
            for (&run, wanted, got) in izip!(runs, wanted, got) {
                digests.push(finish(run, &wanted, &got)?);
            }
        }
        Ok(digests)
    }

    /// The converted graph's inputs, once the source has given its `results`.
    fn inputs_after(
        &self,
        feeder: &Feeder<'_>,
        run: usize,
        inputs: &[Tensor],
        results: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        let mut inputs = self.converted_inputs(feeder, run, inputs)?;
        if let Some(measure) = self.measure {
            inputs.extend(given_picks(self.converted, &measure.picks_among(results)));
        }
        Ok(inputs)
    }

    /// The source's `inputs` in the converted graph's order and shapes, but not yet rounded. Its own states are `converted`.
    pub(super) fn real_inputs(&self, inputs: &[Tensor], converted: &[Tensor]) -> Result<Vec<Tensor>> {
        let real = |(link, port): (&Link, &Port)| match self.converted.ty(port.value) {
            ty if ty.is_quantized() || ty.dtype.is_float() => {
                Ok(Tensor::new(ty.shape.clone(), link.follow(inputs)?.to_f32().into_owned()))
            }
            ty => convert(&link.follow(inputs)?, ty),
        };
        let unrounded = |state: &Tensor| {
            if state.ty().is_quantized() {
                Tensor::new(state.shape(), state.to_f32().into_owned())
            } else {
                state.clone()
            }
        };
        let kept = converted[self.inputs.len()..].iter().map(unrounded).map(Ok);
        self.inputs.iter().zip(self.converted.inputs()).map(real).chain(kept).collect()
    }

    /// The converted graph's inputs for a run, from the source's.
    pub(super) fn converted_inputs(&self, feeder: &Feeder<'_>, run: usize, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut inputs = self.first_inputs(inputs)?;
        if let Some(trajectory) = &feeder.trajectory {
            trajectory.fill_in(feeder.samples.numbers(&[run])[0], &mut inputs)?;
        }
        Ok(inputs)
    }

    /// Likewise, with the states that it keeps as they are before the first call.
    fn first_inputs(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let graph = self.own_states.graph;
        let given = self
            .inputs
            .iter()
            .zip(graph.inputs())
            .map(|(link, port)| convert(&link.follow(inputs)?, graph.ty(port.value)));
        given.chain(graph.kept_states().map(|state| Ok(graph.initial_value(state)))).collect()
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
