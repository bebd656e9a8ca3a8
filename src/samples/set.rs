//! Samples bound to a graph's inputs, each read when it is asked for.

use std::path::PathBuf;

use itertools::Itertools;
use quantize_graph::{Error, Graph, Op, Result, Tensor, TensorType, Warning, shape};
use quantize_quantizer::Samples;

use super::array::StoredArray;
use super::chunk::{Chunk, Content};
use super::image::{Layout, Preprocessing};
use super::npy::Spools;
use crate::Options;

/// As [`Samples`], it counts runs of the model: one for each `batch` samples.
pub(crate) struct SampleSet {
    columns: Vec<Column>,
    /// The samples in use, by their numbers among all that were given.
    chosen: Vec<usize>,
    batch: usize,
}

/// The samples of one input.
struct Column {
    input: TensorType,
    /// The type of one sample: the input's, less the batch axis where samples are gathered into batches.
    sample: TensorType,
    parts: Vec<Part>,
    count: usize,
    preprocessing: Option<Preprocessing>,
    permutation: Option<Vec<usize>>,
}

struct Part {
    /// The number of its first sample in the column.
    first: usize,
    title: String,
    content: Loaded,
}

enum Loaded {
    Array(StoredArray),
    Image(PathBuf),
}

impl SampleSet {
    /// `chunks` has those of each input of `graph`.
    pub(super) fn new(
        graph: &Graph,
        chunks: &[Vec<&Chunk>],
        options: &Options,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let batch = batch_size(graph, chunks)?;
        let spools = Spools::default();
        let columns = graph
            .inputs()
            .iter()
            .zip(chunks)
            .map(|(port, chunks)| Column::new(&port.name, graph.ty(port.value), batch, chunks, options, &spools));
        let columns: Vec<Column> = columns.try_collect()?;
        let count = match columns.iter().map(|column| column.count).all_equal_value() {
            Ok(0) => return Err(Error::data("there are no samples: the data is empty").help("give at least one")),
            Ok(count) => count,
            Err(_) if columns.is_empty() => 1,
            Err(_) => {
                let counts = graph
                    .inputs()
                    .iter()
                    .zip(&columns)
                    .map(|(port, column)| format!("{}: {}", port.name, column.count));
                let error = Error::data("the inputs have different numbers of samples").help("give each input as many");
                return Err(counts.fold(error, Error::detail));
            }
        };
        let is_for_images =
            !options.mean.is_empty() || !options.std.is_empty() || options.bgr || options.resize.is_some();
        if is_for_images && columns.iter().all(|column| column.preprocessing.is_none()) {
            warnings.push(
                Warning::new("--mean, --std, --resize and --bgr were not applied: they are for images, and these samples are arrays")
                    .help("arrays must hold exactly what the model takes"),
            );
        }
        Ok(Self { columns, chosen: spread(count, options.samples.unwrap_or(count)), batch })
    }

    /// The same samples for a graph whose inputs were transposed.
    pub fn transposed(mut self, permutations: Vec<Option<Vec<usize>>>) -> Self {
        self.columns.iter_mut().zip(permutations).for_each(|(column, permutation)| column.permutation = permutation);
        self
    }

    /// The number of samples in use.
    pub fn len(&self) -> usize {
        self.chosen.len()
    }

    pub fn batch(&self) -> usize {
        self.batch
    }

    /// How many samples of a run are its own. The last run is filled up with the first samples.
    pub fn len_of_run(&self, run: usize) -> usize {
        self.batch.min(self.len() - run * self.batch)
    }
}

impl Samples for SampleSet {
    fn count(&self) -> usize {
        self.len().div_ceil(self.batch)
    }

    fn get(&self, run: usize) -> Result<Vec<Tensor>> {
        let numbers = (0..self.batch).map(|place| self.chosen[(run * self.batch + place) % self.len()]);
        let input = |column: &Column| {
            let samples: Vec<Tensor> = numbers.clone().map(|number| column.sample(number)).try_collect()?;
            let tensor = match &samples[..] {
                [only] => only.clone(),
                _ => Tensor::from_bytes(
                    column.input.clone(),
                    samples.iter().map(|sample| &sample.bytes()[..]).collect_vec().concat().into(),
                )?,
            };
            transpose(tensor, column.permutation.as_deref())
        };
        self.columns.iter().map(input).collect()
    }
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

impl Column {
    fn new(
        name: &str,
        input: &TensorType,
        batch: usize,
        chunks: &[&Chunk],
        options: &Options,
        spools: &Spools,
    ) -> Result<Self> {
        let sample = input.with_shape(&input.shape[usize::from(batch > 1)..]);
        let (mut parts, mut count, mut preprocessing) = (Vec::new(), 0, None);
        for chunk in chunks {
            let held = chunk.count(&sample.shape, false)?.filter(|_| sample.elements() > 0);
            let held = held.ok_or_else(|| chunk.misfit(name, &input.shape))?;
            let content = match chunk.content()? {
                Content::Array(array) => Loaded::Array(array.clone()),
                Content::Npy(file) => Loaded::Array(file.load(spools).map_err(|error| error.context(&chunk.title))?),
                Content::Image(path) => {
                    if preprocessing.is_none() {
                        preprocessing =
                            Layout::of(&sample.shape).map(|layout| Preprocessing::new(layout, options)).transpose()?;
                    }
                    Loaded::Image(path.clone())
                }
            };
            parts.push(Part { first: count, title: chunk.title.clone(), content });
            count += held;
        }
        Ok(Self { input: input.clone(), sample, parts, count, preprocessing, permutation: None })
    }

    fn sample(&self, number: usize) -> Result<Tensor> {
        let Part { first, title, content } = &self.parts[self.parts.partition_point(|part| part.first <= number) - 1];
        match content {
            Loaded::Array(array) => {
                let (index, length) = (number - first, self.sample.elements() * array.element.size);
                let tensor = array.element.tensor(array.storage.read(index * length, length)?, &self.sample);
                tensor.map_err(|error| error.context(format!("sample {index} of {title}")))
            }
            Loaded::Image(path) => {
                let preprocessing = self.preprocessing.as_ref().expect("made with the first image");
                preprocessing.tensor(path, &self.sample).map_err(|error| error.context(title))
            }
        }
    }
}

pub(crate) fn transpose(tensor: Tensor, permutation: Option<&[usize]>) -> Result<Tensor> {
    let Some(permutation) = permutation else { return Ok(tensor) };
    let ty = tensor.ty().with_shape(shape::permuted(tensor.shape(), permutation));
    let op = Op::Transpose { permutation: permutation.to_vec() };
    Ok(quantize_engine::evaluate(&op, &[&tensor], &[&ty])?.swap_remove(0))
}

/// At most `wanted` of the numbers below `count`, evenly spaced.
pub(crate) fn spread(count: usize, wanted: usize) -> Vec<usize> {
    let taken = wanted.min(count);
    (0..taken).map(|place| (place as u128 * count as u128 / taken as u128) as usize).collect()
}
