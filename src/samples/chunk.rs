//! One array, image or sound: some samples of one input.

use std::path::PathBuf;

use quantize_graph::{Error, Result};

use super::Binding;
use super::array::StoredArray;
use super::element::Element;
use super::image::{self, Layout};
use super::npy::NpyFile;
use super::origin::Origin;
use super::sound::Clip;
use super::table::Table;

#[derive(Clone, Debug)]
pub(super) struct Chunk {
    pub binding: Binding,
    /// What to call it in a message.
    pub title: String,
    pub origin: Origin,
    /// Whether its folder has both arrays and images, of which only one kind are samples.
    pub has_rivals: bool,
    /// A fault counts only if an input needs this chunk.
    pub content: Result<Content>,
}

#[derive(Clone, Debug)]
pub(super) enum Content {
    Array(StoredArray),
    Npy(NpyFile),
    Table(Table),
    Image(PathBuf),
    Sound(Clip),
}

impl Chunk {
    pub fn content(&self) -> Result<&Content> {
        let content = self.content.as_ref().map_err(|error| error.clone().context(&self.title))?;
        if content.is_text() { Err(Element::not_numbers("text").context(&self.title)) } else { Ok(content) }
    }

    pub fn is_image(&self) -> bool {
        matches!(self.content, Ok(Content::Image(_)))
    }

    pub fn is_sound(&self) -> bool {
        super::folder::is_sound_name(&self.origin.file)
    }

    /// Of an array that can be read.
    pub fn shape(&self) -> Option<&[usize]> {
        self.content.as_ref().ok()?.shape()
    }

    /// Input shapes that this chunk could be meant for, the likeliest first.
    pub fn suggested_shapes(&self) -> Vec<Vec<usize>> {
        match self.content.as_ref().map(|content| (content, content.shape())) {
            Ok((Content::Image(path), _)) => {
                let Ok(image) = image::Header::read(path) else { return Vec::new() };
                let (height, width) = (image.height as usize, image.width as usize);
                let layouts = [3, 1, 4].into_iter().flat_map(|depth| [[height, width, depth], [depth, height, width]]);
                let batched = layouts.flat_map(|shape| [[&[1], &shape[..]].concat(), shape.to_vec()]);
                batched.chain([vec![1, height, width]]).collect()
            }
            Ok((&Content::Sound(Clip { length, .. }), _)) => {
                vec![vec![1, length], vec![length], vec![1, length, 1], vec![1, 1, length]]
            }
            Ok((_, Some(whole @ [_, sample @ ..]))) => {
                let batched = [&[1], sample].concat();
                let mut shapes = vec![batched.clone(), sample.to_vec()];
                if matches!(sample, [1, _, _, _]) {
                    shapes.reverse();
                }
                shapes.extend([[&[1], whole].concat(), [&batched[..], &[1]].concat(), [&[1], &batched[..]].concat()]);
                // So that the mistake is named when the samples are bound.
                shapes.extend(other_channel_orders(sample).map(|(shape, _)| [&[1], &shape[..]].concat()));
                shapes
            }
            _ => Vec::new(),
        }
    }

    /// How many samples of `shape` it holds. With `counted`, an array must have an axis that counts them.
    pub fn count(&self, shape: &[usize], counted: bool) -> Result<Option<usize>> {
        match self.content()? {
            Content::Table(table) => return Ok(table.reading(shape.iter().product()).map(|_| table.shape[0])),
            Content::Sound(clip) => return Ok(clip.windows(shape)),
            Content::Array(_) | Content::Npy(_) | Content::Image(_) => {}
        }
        Ok(match self.content()?.shape() {
            None => Layout::of(shape).map(|_| 1),
            Some([count, sample @ ..]) if same_order(sample, shape) => Some(*count),
            Some(whole) => (!counted && same_order(whole, shape)).then_some(1),
        })
    }

    /// Why it does not fit the input `name` of `shape`, whose samples have `elements`.
    pub fn misfit(&self, name: &str, shape: &[usize], elements: usize) -> Error {
        let title = &self.title;
        if self.is_sound() {
            return Error::data(format!("{title} is a sound, but input {name} has shape {shape:?}"))
                .help("sounds fit an input that takes one waveform; for one that takes features, compute them as in training, and give arrays");
        }
        let Some(whole) = self.shape() else {
            return Error::data(format!("{title} is an image, but input {name} has shape {shape:?}"))
                .help("images fit an input with a height, a width and 1, 3 or 4 channels; give arrays for any other");
        };
        if let Ok(Content::Table(table)) = &self.content {
            return table.misfit(title, name, elements);
        }
        let error =
            Error::data(format!("{title} has shape {whole:?}, which does not fit input {name} of shape {shape:?}"));
        let sample = if let [1, rest @ ..] = shape { rest } else { shape };
        let image = &whole[whole.len().saturating_sub(3)..];
        match other_channel_orders(image).find(|(other, _)| shape.ends_with(other)) {
            Some((_, [given, wanted, axes])) => error
                .detail(format!("the samples are {given}, but the model's channel order is {wanted}"))
                .help(format!("give them in the source model's layout, as with samples.transpose({axes})")),
            None => {
                let sizes: String = sample.iter().map(|size| format!(", {size}")).collect();
                error.help(format!("give an array of shape [N{sizes}], where N counts the samples"))
            }
        }
    }
}

impl Content {
    fn is_text(&self) -> bool {
        match self {
            Self::Array(array) => array.element.is_text(),
            Self::Npy(file) => file.element().is_text(),
            Self::Table(_) | Self::Image(_) | Self::Sound(_) => false,
        }
    }

    /// Of an array.
    fn shape(&self) -> Option<&[usize]> {
        match self {
            Self::Array(array) => Some(&array.shape),
            Self::Npy(file) => Some(file.shape()),
            Self::Table(table) => Some(&table.shape),
            Self::Image(_) | Self::Sound(_) => None,
        }
    }
}

/// Whether two shapes differ only in axes of size 1, which move no element.
pub(crate) fn same_order(a: &[usize], b: &[usize]) -> bool {
    a.iter().filter(|&&size| size != 1).eq(b.iter().filter(|&&size| size != 1))
}

/// An image's shape with its channels at the other end, then both layouts' names and the transpose between them.
fn other_channel_orders(image: &[usize]) -> impl Iterator<Item = ([usize; 3], [&'static str; 3])> {
    const FIRST: &str = "channels-first (NCHW)";
    const LAST: &str = "channels-last (NHWC)";
    let orders =
        |[a, b, c]: [usize; 3]| [([c, a, b], [LAST, FIRST, "0, 3, 1, 2"]), ([b, c, a], [FIRST, LAST, "0, 2, 3, 1"])];
    <[usize; 3]>::try_from(image).into_iter().flat_map(orders)
}
