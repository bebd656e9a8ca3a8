//! The samples of one input.

use std::path::Path;

use bytes::Bytes;
use itertools::Itertools;
use quantize_graph::{DType, Error, Graph, Port, Result, Tensor, TensorType};

use super::array::StoredArray;
use super::chunk::{Chunk, Content};
use super::element::{Element, convert};
use super::image::{Image, Layout, Preprocessing};
use super::npy::Spools;
use super::origin::{Origin, SampleFile};
use super::scaling::{Channels, Scaling};
use super::sound::Clip;
use crate::Options;

pub(super) struct Column {
    input: TensorType,
    /// The type of one sample: the input's, less the batch axis where samples are gathered into batches.
    sample: TensorType,
    parts: Vec<Part>,
    pub count: usize,
    preprocessing: Option<Preprocessing>,
    /// What the options do to its arrays, if they apply to them.
    array_scaling: Option<Scaling>,
    /// What they do inside a model that takes raw pixels. It is undone in arrays that are scaled already.
    inner_scaling: Option<Scaling>,
    /// Whether the job has images, which explain those options. Then only arrays of uint8 count as pixels.
    is_beside_images: bool,
}

struct Part {
    /// The number of its first sample in the column.
    first: usize,
    title: String,
    origin: Origin,
    content: Loaded,
}

enum Loaded {
    Array(StoredArray),
    /// With the columns that make a sample.
    Table(StoredArray, Vec<usize>),
    Image(Image),
    Sound(Clip),
}

impl Loaded {
    fn is_bytes(&self) -> bool {
        matches!(self, Self::Array(array) if array.element == Element::of(DType::U8))
    }
}

/// Hands `--mean`, `--std` and `--bgr` to the arrays that they are meant for, so that they are never ignored.
/// `is_beside_images` says that the job's other samples, for fitting or for validation, have images.
pub(super) fn share_out_scaling(columns: &mut [Column], options: &Options, is_beside_images: bool) -> Result<()> {
    if options.mean.is_empty() && options.std.is_empty() && !options.bgr {
        return Ok(());
    }
    if options.takes_raw_input() {
        for column in columns.iter_mut().filter(|column| column.input.dtype == DType::U8) {
            let channels = Layout::of_input(&column.input.shape).map(Layout::channels);
            column.inner_scaling = channels.map(|channels| Scaling::given(channels, options)).transpose()?;
        }
        return Ok(());
    }
    let is_meant: fn(&Column) -> bool = if columns.iter().any(Column::has_images) {
        Column::has_images
    } else if columns.len() <= 1 {
        |_| true
    } else if columns.iter().filter(|column| column.is_real()).count() == 1 {
        Column::is_real
    } else if columns.iter().any(|column| column.is_real() && column.has_bytes()) {
        |column| column.is_real() && column.has_bytes()
    } else if is_beside_images {
        |_| false
    } else {
        return Err(Error::options(
            "--mean, --std and --bgr are for pixels, but no input is given images or uint8 arrays",
        )
        .help("leave those options out, and give arrays that hold what the model takes"));
    };
    columns
        .iter_mut()
        .filter(|column| is_meant(column))
        .try_for_each(|column| column.scale_arrays(options, is_beside_images))
}

impl Column {
    pub fn new(
        graph: &Graph,
        port: &Port,
        batch: usize,
        chunks: &[&Chunk],
        options: &Options,
        spools: &Spools,
    ) -> Result<Self> {
        let (name, input) = (&port.name, graph.ty(port.value));
        let sample = input.with_shape(&input.shape[usize::from(batch > 1)..]);
        let (mut parts, mut count, mut preprocessing) = (Vec::new(), 0, None);
        for chunk in chunks {
            let held = chunk.count(&sample.shape, false)?.filter(|_| sample.elements() > 0);
            let held = held.ok_or_else(|| chunk.misfit(name, &input.shape, sample.elements()))?;
            let content = match chunk.content()? {
                Content::Array(array) => Loaded::Array(array.clone()),
                Content::Npy(file) => Loaded::Array(file.load(spools).map_err(|error| error.context(&chunk.title))?),
                Content::Table(table) => {
                    let reading = table.reading(sample.elements()).unwrap_or_default();
                    table.check(&reading).map_err(|error| error.context(&chunk.title))?;
                    Loaded::Table(table.array.clone(), reading)
                }
                Content::Sound(clip) => Loaded::Sound(clip.clone()),
                Content::Image(path) => {
                    if preprocessing.is_none() {
                        preprocessing = Layout::of(&sample.shape)
                            .map(|layout| Preprocessing::new(layout, graph, port, options))
                            .transpose()?;
                    }
                    Loaded::Image(Image::new(path.clone()))
                }
            };
            parts.push(Part { first: count, title: chunk.title.clone(), origin: chunk.origin.clone(), content });
            count += held;
        }
        Ok(Self {
            input: input.clone(),
            sample,
            parts,
            count,
            preprocessing,
            array_scaling: None,
            inner_scaling: None,
            is_beside_images: false,
        })
    }

    pub fn has_images(&self) -> bool {
        self.preprocessing.is_some()
    }

    /// Whether some of its arrays are of uint8, as pixels are.
    fn has_bytes(&self) -> bool {
        self.parts.iter().any(|part| part.content.is_bytes())
    }

    /// Whether the input takes real numbers, rather than ids or flags.
    fn is_real(&self) -> bool {
        self.input.dtype.is_float() || self.input.is_quantized()
    }

    pub fn image_scaling(&self) -> Option<&Scaling> {
        self.preprocessing.as_ref().map(|preprocessing| &preprocessing.scaling)
    }

    /// Applies `--mean`, `--std` and `--bgr` to its arrays.
    fn scale_arrays(&mut self, options: &Options, is_beside_images: bool) -> Result<()> {
        self.is_beside_images = is_beside_images || self.has_images();
        let last_axis = Channels { count: self.sample.shape.last().copied().unwrap_or(1), run: 1, are_colours: false };
        let colours = Layout::of(&self.sample.shape).map(Layout::channels).filter(|channels| channels.are_colours);
        self.array_scaling = Some(Scaling::given(colours.unwrap_or(last_axis), options)?);
        Ok(())
    }

    /// The file of a sample that is an image.
    pub fn image(&self, number: usize) -> Option<&Path> {
        if let Loaded::Image(image) = &self.part(number).content { Some(&image.path) } else { None }
    }

    /// Decodes a sample ahead of its use, if it is an image.
    pub fn preload(&self, number: usize) -> Result<()> {
        match (self.part(number), &self.preprocessing) {
            (Part { content: Loaded::Image(image), title, .. }, Some(preprocessing)) => {
                preprocessing.preload(image).map_err(|error| error.context(title))
            }
            _ => Ok(()),
        }
    }

    /// A sample as its array holds it, if the options will scale it.
    pub fn values_to_scale(&self, number: usize) -> Result<Option<Vec<f32>>> {
        let is_pixels = !self.is_beside_images || self.part(number).content.is_bytes();
        (self.array_scaling.is_some() && is_pixels).then(|| self.stored_values(number)).transpose()
    }

    /// A sample as its array holds it, if the options change the images beside it and pass it over.
    pub fn values_passed_over(&self, number: usize) -> Result<Option<Vec<f32>>> {
        let changes_images = self.is_beside_images && self.array_scaling.as_ref().is_some_and(Scaling::changes_values);
        let is_passed_over = self.image(number).is_none() && !self.part(number).content.is_bytes();
        (changes_images && is_passed_over).then(|| self.stored_values(number)).transpose()
    }

    fn stored_values(&self, number: usize) -> Result<Vec<f32>> {
        Ok(self.read(number, &TensorType::f32(self.sample.shape.clone()))?.to_f32().into_owned())
    }

    pub fn files(&self) -> Vec<SampleFile<'_>> {
        let ends = self.parts.iter().skip(1).map(|part| part.first).chain([self.count]);
        let parts = self
            .parts
            .iter()
            .zip(ends)
            .map(|(part, end)| SampleFile { origin: &part.origin, samples: part.first..end });
        let files = parts.coalesce(|first, next| {
            if first.origin == next.origin {
                Ok(SampleFile { samples: first.samples.start..next.samples.end, ..first })
            } else {
                Err((first, next))
            }
        });
        files.filter(|file| !file.samples.is_empty()).collect()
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

    /// Whole numbers beyond 1 are pixels already.
    fn pixels_behind(&self, number: usize, scaling: &Scaling) -> Result<Tensor> {
        const LEEWAY: f32 = 2.0;
        let values = self.stored_values(number)?;
        let are_pixels =
            values.iter().all(|value| value.fract() == 0.0 && *value >= 0.0) && values.iter().any(|&value| value > 1.0);
        let pixels = if are_pixels { values } else { scaling.undo(&values) };
        if let Some(pixel) = pixels.iter().find(|pixel| !(-LEEWAY..=255.0 + LEEWAY).contains(*pixel)) {
            let Part { first, title, .. } = self.part(number);
            return Err(Error::data(format!("sample {} of {title} stands for a pixel of {pixel}", number - first))
                .help("give pixels in 0..255, or what --mean and --std make of them"));
        }
        Ok(Tensor::from_i64(self.sample.clone(), pixels.iter().map(|pixel| pixel.clamp(0.0, 255.0) as i64)))
    }

    pub fn sample(&self, number: usize) -> Result<Tensor> {
        if let Some(scaling) = &self.inner_scaling
            && self.image(number).is_none()
            && !self.part(number).content.is_bytes()
        {
            return self.pixels_behind(number, scaling);
        }
        let Some((scaling, values)) = self.array_scaling.as_ref().zip(self.values_to_scale(number)?) else {
            return self.read(number, &self.sample);
        };
        let Part { first, title, .. } = self.part(number);
        convert(&Tensor::new(self.sample.shape.clone(), scaling.apply(&values)), &self.sample)
            .map_err(|error| error.context(format!("sample {} of {title}, once scaled", number - first)))
    }

    fn part(&self, number: usize) -> &Part {
        &self.parts[self.parts.partition_point(|part| part.first <= number) - 1]
    }

    fn read(&self, number: usize, ty: &TensorType) -> Result<Tensor> {
        let Part { first, title, content, .. } = self.part(number);
        match content {
            Loaded::Array(array) => {
                let (index, length) = (number - first, self.sample.elements());
                let tensor = array.element.tensor(array.bytes(index * length, length)?, ty);
                tensor.map_err(|error| error.context(format!("sample {index} of {title}")))
            }
            Loaded::Table(array, columns) => {
                let (index, size) = (number - first, array.element.size);
                let row = array.bytes(index * array.shape[1], array.shape[1])?;
                let cells: Bytes = columns.iter().flat_map(|column| &row[column * size..][..size]).copied().collect();
                array.element.tensor(cells, ty).map_err(|error| error.context(format!("sample {index} of {title}")))
            }
            Loaded::Sound(clip) => clip.window(number - first, ty).map_err(|error| error.context(title)),
            Loaded::Image(image) => {
                let preprocessing = self.preprocessing.as_ref().expect("made with the first image");
                preprocessing.tensor(image, ty).map_err(|error| error.context(title))
            }
        }
    }
}
