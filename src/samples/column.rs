//! The samples of one input.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use itertools::Itertools;
use quantize_graph::{Result, Tensor, TensorType};

use super::array::StoredArray;
use super::chunk::{Chunk, Content};
use super::image::{Layout, Preprocessing};
use super::npy::Spools;
use crate::Options;

pub(super) struct Column {
    input: TensorType,
    /// The type of one sample: the input's, less the batch axis where samples are gathered into batches.
    sample: TensorType,
    parts: Vec<Part>,
    pub count: usize,
    preprocessing: Option<Preprocessing>,
}

struct Part {
    /// The number of its first sample in the column.
    first: usize,
    title: String,
    file: PathBuf,
    content: Loaded,
}

enum Loaded {
    Array(StoredArray),
    /// With the columns that make a sample.
    Table(StoredArray, Vec<usize>),
    Image(PathBuf),
}

impl Column {
    pub fn new(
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
                Content::Table(table) => {
                    Loaded::Table(table.array.clone(), table.columns(sample.elements()).unwrap_or_default())
                }
                Content::Image(path) => {
                    if preprocessing.is_none() {
                        preprocessing =
                            Layout::of(&sample.shape).map(|layout| Preprocessing::new(layout, options)).transpose()?;
                    }
                    Loaded::Image(path.clone())
                }
            };
            parts.push(Part { first: count, title: chunk.title.clone(), file: chunk.file.clone(), content });
            count += held;
        }
        Ok(Self { input: input.clone(), sample, parts, count, preprocessing })
    }

    pub fn has_images(&self) -> bool {
        self.preprocessing.is_some()
    }

    /// The file of each sample, within the folder that was given.
    pub fn files(&self) -> Vec<&Path> {
        let ends = self.parts.iter().skip(1).map(|part| part.first).chain([self.count]);
        self.parts
            .iter()
            .zip(ends)
            .flat_map(|(part, end)| std::iter::repeat_n(part.file.as_path(), end - part.first))
            .collect()
    }

    /// The input that holds these samples, which fill its batch.
    pub fn input(&self, numbers: impl Iterator<Item = usize>) -> Result<Tensor> {
        let samples: Vec<Tensor> = numbers.map(|number| self.sample(number)).try_collect()?;
        if let [only] = &samples[..] {
            return Ok(only.clone());
        }
        let bytes = samples.iter().map(|sample| &sample.bytes()[..]).collect_vec().concat();
        Tensor::from_bytes(self.input.clone(), bytes.into())
    }

    fn sample(&self, number: usize) -> Result<Tensor> {
        let Part { first, title, content, .. } =
            &self.parts[self.parts.partition_point(|part| part.first <= number) - 1];
        match content {
            Loaded::Array(array) => {
                let (index, length) = (number - first, self.sample.elements() * array.element.size);
                let tensor = array.element.tensor(array.storage.read(index * length, length)?, &self.sample);
                tensor.map_err(|error| error.context(format!("sample {index} of {title}")))
            }
            Loaded::Table(array, columns) => {
                let (index, size) = (number - first, array.element.size);
                let row = array.storage.read(index * array.shape[1] * size, array.shape[1] * size)?;
                let cells: Bytes = columns.iter().flat_map(|column| &row[column * size..][..size]).copied().collect();
                array
                    .element
                    .tensor(cells, &self.sample)
                    .map_err(|error| error.context(format!("sample {index} of {title}")))
            }
            Loaded::Image(path) => {
                let preprocessing = self.preprocessing.as_ref().expect("made with the first image");
                preprocessing.tensor(path, &self.sample).map_err(|error| error.context(title))
            }
        }
    }
}
