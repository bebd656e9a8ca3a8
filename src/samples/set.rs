//! Samples bound to a graph's inputs, each read when it is asked for.

use std::ops::Range;

use itertools::Itertools;
use quantize_engine::Kernels;
use quantize_graph::{Error, Graph, Op, Port, Result, Tensor, TensorType, Warning, shape};
use quantize_quantizer::{Progress, Samples, spread};
use rayon::prelude::*;

use super::array::StoredArray;
use super::chunk::Chunk;
use super::column::{Column, share_out_scaling};
use super::doubts;
use super::labels::{Labels, numbered_subfolders_notice};
use super::npy::Spools;
use super::order::PADDING_HELP;
use super::origin;
use super::sound::check_clips;
use super::trajectory::Trajectory;
use crate::Options;

/// The largest batch that a few samples are repeated to fill.
const MAX_FILLED_BATCH: usize = 1024;

const LABELS_HELP: &str = "give --labels a file with each sample's class number, counted from 0";

/// As [`Samples`], it counts runs of the model: one for each `batch` samples.
pub(crate) struct SampleSet {
    columns: Vec<Column>,
    /// The samples in use, by their numbers among all that were given.
    chosen: Vec<usize>,
    batch: usize,
    /// For each input, the transpose from the source's layout to the graph's.
    permutations: Vec<Option<Vec<usize>>>,
    labels: Option<Labels>,
    /// What a data set gave beside the samples, which may be their labels.
    companions: Vec<StoredArray>,
    /// Signs that the samples are wrongly scaled. They were given as warnings too.
    doubts: Vec<Error>,
    /// Present if the model has state. The samples are then frames.
    streams: Option<Streams>,
    /// Those of the further signatures of a joined graph. A set with fewer runs than another repeats each.
    others: Vec<SampleSet>,
}

struct Streams {
    /// The numbers of the frames of each.
    spans: Vec<Range<usize>>,
    /// The place of each state among the inputs, ascending, and its first value.
    initial: Vec<(usize, Tensor)>,
    /// Absent only while it is recorded.
    trajectory: Option<Trajectory>,
}

/// The inputs that samples are for, with their places: all but the states.
pub(super) fn fed_inputs(graph: &Graph) -> Vec<(usize, &Port)> {
    let is_fed = |(place, _): &(usize, &Port)| graph.states().iter().all(|state| state.input != *place);
    graph.inputs().iter().enumerate().filter(is_fed).collect()
}

impl SampleSet {
    /// `chunks` has those of each of the [`fed_inputs`] of `graph`.
    pub(super) fn new(
        graph: &Graph,
        chunks: &[Vec<&Chunk>],
        is_beside_images: bool,
        options: &Options,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        // The rows of a batch would each be a stream of their own, so frames are never gathered into one.
        let batch = if graph.states().is_empty() { batch_size(graph, chunks)? } else { 1 };
        let (spools, ports) = (Spools::default(), fed_inputs(graph).into_iter().map(|(_, port)| port).collect_vec());
        let columns =
            ports.iter().zip(chunks).map(|(port, chunks)| Column::new(graph, port, batch, chunks, options, &spools));
        let mut columns: Vec<Column> = columns.try_collect()?;
        for (port, chunks) in ports.iter().zip(chunks) {
            warnings.extend(check_clips(chunks, graph.ty(port.value).elements() / batch)?);
        }
        share_out_scaling(&mut columns, options, is_beside_images)?;
        let count = match columns.iter().map(|column| column.count).all_equal_value() {
            Ok(0) => return Err(Error::data("there are no samples: the data is empty").help("give at least one")),
            Ok(count) => count,
            Err(_) if columns.is_empty() => 1,
            Err(_) => {
                let counts =
                    ports.iter().zip(&columns).map(|(port, column)| format!("{}: {}", port.name, column.count));
                let error = Error::data("the inputs have different numbers of samples").help("give each input as many");
                return Err(counts.fold(error, Error::detail));
            }
        };
        check_pairing(&columns)?;
        if batch > count.max(MAX_FILLED_BATCH) {
            return Err(Error::data(format!("the model takes batches of {batch}, but there are only {count} samples"))
                .detail(format!("samples are repeated to fill a batch of up to {MAX_FILLED_BATCH}"))
                .help("give a whole batch, or set a smaller one with --input"));
        }
        if options.resize.is_some() && !columns.iter().any(Column::has_images) {
            warnings.push(Warning::new("--resize was not applied: it is for images, and these samples are arrays"));
        }
        let (chosen, permutations) =
            (spread(count, options.samples.unwrap_or(count)), vec![None; graph.inputs().len()]);
        let mut doubts = Vec::new();
        for (column, port) in columns.iter().zip(ports) {
            doubts.extend(doubts::about(column, &chosen, graph, port)?);
        }
        warnings.extend(doubts.iter().cloned().map(Warning::from));
        let streams = (!graph.states().is_empty()).then(|| {
            let initial = graph
                .states()
                .iter()
                .map(|state| (state.input, graph.initial_value(state)))
                .sorted_by_key(|(place, _)| *place);
            let spans = columns.first().map_or(vec![0..count; 1], |column| origin::streams(&column.files()));
            Streams { spans, initial: initial.collect(), trajectory: None }
        });
        let mut set = Self {
            columns,
            chosen,
            batch,
            permutations,
            labels: None,
            companions: Vec::new(),
            doubts,
            streams,
            others: Vec::new(),
        };
        set.carry_states(graph, Kernels::Reference).map(|()| set)
    }

    /// Gives each frame the states that `graph` comes to with these kernels. It takes them in the source's layout.
    pub fn carry_states(&mut self, graph: &Graph, kernels: Kernels) -> Result<()> {
        let is_stale = |streams: &&Streams| streams.trajectory.as_ref().is_none_or(|known| known.kernels != kernels);
        let Some(Streams { spans, .. }) = self.streams.as_ref().filter(is_stale) else { return Ok(()) };
        let trajectory = Trajectory::record(graph, graph.states(), kernels, spans, |number| self.gather(&[number]))?;
        if let Some(streams) = &mut self.streams {
            streams.trajectory = Some(trajectory);
        }
        Ok(())
    }

    /// The numbers of the frames of each stream, if the model has state.
    pub fn streams(&self) -> Option<&[Range<usize>]> {
        self.streams.as_ref().map(|streams| &streams.spans[..])
    }

    /// The inputs for the samples of these numbers, which fill the batch, in the source's layout.
    fn gather(&self, numbers: &[usize]) -> Result<Vec<Tensor>> {
        let mut inputs: Vec<_> =
            self.columns.iter().map(|column| column.input(numbers.iter().copied())).try_collect()?;
        if let Some(Streams { initial, trajectory, .. }) = &self.streams {
            initial.iter().for_each(|(place, state)| inputs.insert(*place, state.clone()));
            trajectory.iter().try_for_each(|trajectory| trajectory.fill_in(numbers[0], &mut inputs))?;
        }
        Ok(inputs)
    }

    /// Likewise, in the graph's layout.
    pub fn inputs_for(&self, numbers: &[usize]) -> Result<Vec<Tensor>> {
        let inputs = self.gather(numbers)?.into_iter().zip(&self.permutations);
        inputs.map(|(input, permutation)| transpose(input, permutation.as_deref())).collect()
    }

    /// All of the model's inputs, with the sample in use at `place` throughout their batch.
    pub fn in_source_layout(&self, place: usize) -> Result<Vec<Tensor>> {
        self.gather(&vec![self.chosen[place]; self.batch])
    }

    /// The samples for a graph that joins the signatures of `sets`. Numbers and labels are those of the first.
    pub fn joined(sets: impl IntoIterator<Item = Self>) -> Option<Self> {
        let mut sets = sets.into_iter();
        sets.next().map(|first| Self { others: sets.collect(), ..first })
    }

    /// Whether some signature's samples serve in several runs, so that none of them can be held out.
    pub fn repeats_runs(&self) -> bool {
        self.others.iter().any(|other| other.count() != self.own_count())
    }

    fn own_count(&self) -> usize {
        self.len().div_ceil(self.batch)
    }

    fn own_run(&self, run: usize) -> usize {
        run * self.own_count() / self.count()
    }

    pub(super) fn with_companions(self, companions: Vec<StoredArray>) -> Self {
        Self { companions, ..self }
    }

    /// Decodes all the images in use, on every thread. Otherwise each is decoded when it is first asked for.
    pub fn preload(&self, progress: &dyn Progress) -> Result<()> {
        self.others.iter().try_for_each(|other| other.preload(progress))?;
        if !self.columns.iter().any(Column::has_images) {
            return Ok(());
        }
        progress.begin("decoding images", self.len());
        let preload = |&number: &usize| {
            self.columns.iter().try_for_each(|column| column.preload(number)).and_then(|()| progress.advance())
        };
        self.chosen.par_iter().map(preload).find_first(Result::is_err).unwrap_or(Ok(()))
    }

    /// Says in which order the samples are, where the numbers in their files' names would give another.
    pub fn order_notice(&self) -> Option<Warning> {
        let swap = origin::first_swap(&self.columns.first()?.files())?;
        let warning = Warning::new(format!("the results are in the order of the files' names, and {swap}"));
        Some(warning.help(format!("to have them in the order of their numbers, {PADDING_HELP}")))
    }

    pub fn doubts(&self) -> &[Error] {
        &self.doubts
    }

    /// One tensor for each input: the sample in use at `place`, in the source's layout and in no batch.
    pub fn single(&self, place: usize) -> Result<Vec<Tensor>> {
        self.columns.iter().map(|column| column.sample(self.chosen[place])).collect()
    }

    /// The same samples for a graph whose inputs were transposed.
    pub fn transposed(mut self, permutations: Vec<Option<Vec<usize>>>) -> Self {
        self.permutations.iter_mut().zip(permutations).for_each(|(slot, permutation)| *slot = permutation);
        self
    }

    /// Finds each sample's class: in the file that the options name, or else as a data set gave it. Labels that were
    /// asked for must fit an output; of others that do not, it warns.
    pub fn label(&mut self, graph: &Graph, options: &Options) -> Result<Option<Warning>> {
        let counts = self.class_counts(graph);
        let Some(path) = &options.labels else {
            let most = counts.iter().copied().max().unwrap_or(0);
            let given =
                self.columns.first().and_then(|column| Labels::of_data_set(&self.companions, column.count, most));
            return Ok(given.and_then(|labels| self.try_labels(labels, &counts, "the data set's labels")));
        };
        let labels = Labels::read(path, &self.columns.first().map(Column::files).unwrap_or_default())?;
        if let Some(fault) = misfit(&labels, &counts) {
            return Err(Error::data(format!("the labels in {} {fault}", path.display())).help(LABELS_HELP));
        }
        self.labels = Some(labels);
        Ok(None)
    }

    /// Takes the names of subfolders for classes, unless there are labels already.
    pub fn label_by_subfolders(&mut self, graph: &Graph) -> Option<Warning> {
        let files = self.columns.first().filter(|_| !self.has_labels())?.files();
        let (labels, notice) = (Labels::of_subfolders(&files)?, numbered_subfolders_notice(&files));
        let warning = self.try_labels(labels, &self.class_counts(graph), "the subfolders");
        if self.has_labels() { notice } else { warning }
    }

    fn try_labels(&mut self, labels: Labels, counts: &[usize], source: &str) -> Option<Warning> {
        let Some(fault) = misfit(&labels, counts) else {
            self.labels = Some(labels);
            return None;
        };
        let warning = Warning::new(format!("accuracy was not measured: {source} {fault}")).help(LABELS_HELP);
        (!counts.is_empty()).then_some(warning)
    }

    fn class_counts(&self, graph: &Graph) -> Vec<usize> {
        graph.visible_outputs().iter().filter_map(|port| class_count(graph.ty(port.value), self.batch)).collect()
    }

    /// The subfolders' names in the order of their classes, if they are names and there is one for each of `count` classes.
    pub fn class_names(&self, count: usize) -> Option<Vec<String>> {
        Labels::names_of_subfolders(self.labels.as_ref(), &self.columns.first()?.files(), count)
    }

    /// The name of the file of the sample `number`, if it is an image. It names no folder, since it may end up in a report.
    pub fn image_name(&self, number: usize) -> Option<String> {
        Some(self.columns.first()?.image(number)?.file_name()?.display().to_string())
    }

    pub fn has_labels(&self) -> bool {
        self.labels.is_some()
    }

    /// The classes of the samples of some runs, if they are known for an output that scores `classes`.
    pub fn labels(&self, runs: &[usize], classes: usize) -> Option<Vec<usize>> {
        let labels = self.labels.as_ref().filter(|labels| labels.fit(classes))?;
        Some(self.numbers(runs).into_iter().map(|number| labels.classes[number]).collect())
    }

    /// The places of the samples of some runs, among all that were given.
    pub fn numbers(&self, runs: &[usize]) -> Vec<usize> {
        runs.iter()
            .flat_map(|&run| &self.chosen[self.own_run(run) * self.batch..][..self.len_of_run(run)])
            .copied()
            .collect()
    }

    /// The number of samples in use.
    pub fn len(&self) -> usize {
        self.chosen.len()
    }

    /// How many samples of a run are its own. The last run is filled up with the first samples.
    pub fn len_of_run(&self, run: usize) -> usize {
        self.batch.min(self.len() - self.own_run(run) * self.batch)
    }
}

impl Samples for SampleSet {
    fn count(&self) -> usize {
        self.others.iter().map(Self::count).fold(self.own_count(), usize::max)
    }

    fn batch(&self) -> usize {
        self.batch
    }

    fn get(&self, run: usize) -> Result<Vec<Tensor>> {
        let numbers = (0..self.batch).map(|place| self.chosen[(self.own_run(run) * self.batch + place) % self.len()]);
        let mut inputs = self.inputs_for(&numbers.collect_vec())?;
        for other in &self.others {
            inputs.extend(other.get(run * other.count() / self.count())?);
        }
        Ok(inputs)
    }

    fn lead_in(&self, run: usize, most: usize) -> Result<Vec<Vec<Tensor>>> {
        let Some(streams) = self.streams() else { return Ok(Vec::new()) };
        let number = self.chosen[run];
        let first = streams[streams.partition_point(|stream| stream.end <= number)].start;
        (first.max(number.saturating_sub(most))..number).map(|earlier| self.inputs_for(&[earlier])).collect()
    }
}

/// Why `labels` fit none of the outputs, which score `counts` classes.
fn misfit(labels: &Labels, counts: &[usize]) -> Option<String> {
    let scored = match counts {
        [] => "has no vector of class scores".to_owned(),
        _ => format!("scores {} classes", counts.iter().join(" and ")),
    };
    (!counts.iter().any(|&count| labels.fit(count))).then(|| format!("{}, but the model {scored}", labels.describe()))
}

/// The samples of several inputs go together by their places, which must not depend on how numbered files are sorted.
fn check_pairing(columns: &[Column]) -> Result<()> {
    if columns.len() < 2 || columns.iter().map(|column| origin::in_numeric_order(&column.files())).all_equal() {
        return Ok(());
    }
    let swap = columns.iter().find_map(|column| origin::first_swap(&column.files()));
    let error = Error::data("the samples of the inputs could be paired in either of two orders").help(PADDING_HELP);
    Err(swap.iter().map(ToString::to_string).fold(error, Error::detail))
}

/// The batch that the model has fixed, if the samples come singly and must be gathered to fill it; else 1.
fn batch_size(graph: &Graph, chunks: &[Vec<&Chunk>]) -> Result<usize> {
    let shapes = graph.inputs().iter().map(|port| graph.shape(port.value));
    let Ok(Some(&batch @ 2..)) = shapes.clone().map(<[usize]>::first).all_equal_value() else { return Ok(1) };
    for (shape, chunks) in shapes.zip(chunks) {
        for chunk in chunks {
            // A vector has no batch axis.
            if shape.len() > 1 && chunk.count(shape, true)?.is_none() {
                return Ok(batch);
            }
        }
    }
    Ok(1)
}

pub(crate) fn transpose(tensor: Tensor, permutation: Option<&[usize]>) -> Result<Tensor> {
    let Some(permutation) = permutation else { return Ok(tensor) };
    let ty = tensor.ty().with_shape(shape::permuted(tensor.shape(), permutation));
    let op = Op::Transpose { permutation: permutation.to_vec() };
    Ok(quantize_engine::evaluate(&op, &[&tensor], &[&ty])?.swap_remove(0))
}

/// How many classes an output of `shape` scores, if it is one vector for each sample of the batch.
pub(crate) fn class_count(ty: &TensorType, batch: usize) -> Option<usize> {
    let sample = match &ty.shape[..] {
        [first, rest @ ..] if *first == batch => rest,
        whole if batch == 1 => whole,
        _ => return None,
    };
    let classes = sample.iter().copied().filter(|&size| size != 1).exactly_one().ok();
    classes.filter(|&classes| classes > 1 && (ty.dtype.is_float() || ty.is_quantized()))
}
