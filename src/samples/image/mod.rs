//! Makes an image a model's input.

mod cache;
mod decode;
mod resize;
mod tiff;

use std::path::PathBuf;

use cache::{Cache, Slot};
pub(super) use decode::{Header, is_deep, is_image};
use quantize_graph::{DType, Error, Graph, Port, Result, Tensor, TensorType};

use super::element::convert;
use super::scaling::{Authority, Channels, Scaling};
use crate::{Options, Resize};

/// The shares of red, green and blue in grey, by Rec. 601.
pub(crate) const LUMA: [f32; 3] = [0.299, 0.587, 0.114];

/// An image file, which is decoded once.
#[derive(Debug)]
pub(super) struct Image {
    pub path: PathBuf,
    slot: Slot,
}

impl Image {
    pub fn new(path: PathBuf) -> Self {
        Self { path, slot: Slot::default() }
    }
}

/// How the pixels of any image become one input.
#[derive(Debug)]
pub(super) struct Preprocessing {
    layout: Layout,
    resize: Resize,
    pub scaling: Scaling,
    cache: Cache,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    pub channels_first: bool,
}

impl Layout {
    /// How a tensor of `shape` holds one image, if it can.
    pub fn of(mut shape: &[usize]) -> Option<Self> {
        while let [1, rest @ ..] = shape
            && rest.len() >= 3
        {
            shape = rest;
        }
        let (height, width, channels, channels_first) = match *shape {
            [height, width, channels @ (1 | 3)] => (height, width, channels, false),
            [channels @ (1 | 3), height, width] => (height, width, channels, true),
            [height, width, 4] => (height, width, 4, false),
            [4, height, width] => (height, width, 4, true),
            [height, width] => (height, width, 1, false),
            _ => return None,
        };
        (height > 1 && width > 1).then_some(Self { height, width, channels, channels_first })
    }

    /// Likewise for a model's input, which may hold a batch of them.
    pub fn of_input(shape: &[usize]) -> Option<Self> {
        match shape.len() {
            ..3 => None,
            3 => Self::of(shape),
            _ => Self::of(&shape[1..]),
        }
    }

    pub(super) fn channels(self) -> Channels {
        let run = if self.channels_first { self.height * self.width } else { 1 };
        Channels { count: self.channels, run, are_colours: self.channels >= 3 }
    }
}

impl Preprocessing {
    pub fn new(layout: Layout, graph: &Graph, port: &Port, options: &Options) -> Result<Self> {
        let scaling = Scaling::for_images(layout.channels(), graph, port, options)?;
        Ok(Self { layout, resize: options.resize.unwrap_or(Resize::Stretch), scaling, cache: Cache::default() })
    }

    pub fn tensor(&self, image: &Image, ty: &TensorType) -> Result<Tensor> {
        let mut pixels = self.pixels(image)?;
        if self.layout.channels_first {
            let channels = self.layout.channels;
            pixels = (0..channels).flat_map(|channel| pixels[channel..].iter().step_by(channels)).copied().collect();
        }
        if ty.dtype != DType::U8 || self.scaling.authority == Authority::Options {
            return convert(&Tensor::new(ty.shape.clone(), self.scaling.apply(&pixels)), ty);
        }
        // A uint8 input takes pixels as they are, whatever its scale.
        let pixels = self.scaling.unscaled().apply(&pixels);
        if pixels.iter().any(|pixel| pixel.fract() != 0.0 || !(0.0..=255.0).contains(pixel)) {
            return Err(Error::data("the image has 16 or more bits a channel, which a uint8 input cannot take")
                .help("save it with 8 bits"));
        }
        Ok(Tensor::from_i64(ty.clone(), pixels.into_iter().map(|pixel| pixel as i64)))
    }

    /// Decodes it now, unless there is no room to keep it.
    pub fn preload(&self, image: &Image) -> Result<()> {
        if self.cache.is_full() { Ok(()) } else { self.pixels(image).map(drop) }
    }

    /// Interleaved, with the file's own values, at the input's size and with its number of channels.
    fn pixels(&self, image: &Image) -> Result<Vec<f32>> {
        let shrink = |decoded, orientation| resize::fit(decoded, orientation, self.layout, self.resize);
        self.cache.pixels(&image.slot, || decode::with_image(&image.path, shrink))
    }
}
