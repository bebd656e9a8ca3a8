//! Decodes an image, and makes it a model's input.

use std::io::Cursor;
use std::path::Path;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3, U8x4};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits};
use quantize_graph::{DType, Error, Result, Tensor, TensorType};

use super::element::convert;
use crate::error::cannot_read;
use crate::{Options, Resize};

/// How the pixels of any image become one input.
#[derive(Clone, Debug)]
pub(super) struct Preprocessing {
    layout: Layout,
    resize: Resize,
    bgr: bool,
    /// For each channel, the value of each pixel level.
    levels: Vec<[f32; 256]>,
    is_normalized: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    height: usize,
    width: usize,
    channels: usize,
    channels_first: bool,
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
}

impl Preprocessing {
    pub fn new(layout: Layout, options: &Options) -> Result<Self> {
        let by_channel = |flag: &str, values: &[f32], default: f32| match values {
            [] => Ok(vec![default; layout.channels]),
            [value] => Ok(vec![*value; layout.channels]),
            _ if values.len() == layout.channels => Ok(values.to_vec()),
            _ => Err(Error::options(format!("{flag} has {} values, for {} channels", values.len(), layout.channels))
                .help("give one value, or one for each channel")),
        };
        let pairs = by_channel("--mean", &options.mean, 0.0)?.into_iter().zip(by_channel("--std", &options.std, 1.0)?);
        Ok(Self {
            layout,
            resize: options.resize.unwrap_or(Resize::Stretch),
            bgr: options.bgr && layout.channels >= 3,
            levels: pairs.map(|(mean, std)| std::array::from_fn(|level| (level as f32 - mean) / std)).collect(),
            is_normalized: !(options.mean.is_empty() && options.std.is_empty()),
        })
    }

    pub fn tensor(&self, path: &Path, ty: &TensorType) -> Result<Tensor> {
        let Layout { height, width, channels, channels_first } = self.layout;
        let pixels = self.resized(decode(path)?)?;
        let mut values = vec![0.0; pixels.len()];
        for (channel, levels) in self.levels.iter().enumerate() {
            let from = if self.bgr && channel < 3 { 2 - channel } else { channel };
            let (first, step) = if channels_first { (channel * height * width, 1) } else { (channel, channels) };
            for (value, pixel) in values[first..].iter_mut().step_by(step).zip(pixels.chunks_exact(channels)) {
                *value = levels[usize::from(pixel[from])];
            }
        }
        if ty.dtype == DType::U8 && !self.is_normalized {
            return Ok(Tensor::from_i64(ty.clone(), values.into_iter().map(|value| value as i64)));
        }
        convert(&Tensor::new(ty.shape.clone(), values), ty)
    }

    /// Interleaved 8-bit pixels, at the input's size and with its number of channels.
    fn resized(&self, image: DynamicImage) -> Result<Vec<u8>> {
        let Layout { height, width, channels, .. } = self.layout;
        let (from_width, from_height) = (image.width(), image.height());
        let scale = (width as f64 / f64::from(from_width)).min(height as f64 / f64::from(from_height));
        let fitted = |from: u32, to: usize| match self.resize {
            Resize::Letterbox => ((f64::from(from) * scale).round() as usize).clamp(1, to),
            _ => to,
        };
        let (inner_width, inner_height) = (fitted(from_width, width), fitted(from_height, height));

        let mut options =
            ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear)).use_alpha(false);
        if self.resize == Resize::Crop {
            options = options.fit_into_destination(None);
        }
        let sizes = [[from_width, from_height], [inner_width as u32, inner_height as u32]];
        let inner = match channels {
            1 => resize::<U8>(&Vec::from_iter(image.into_rgb8().pixels().map(|pixel| luma(pixel.0))), sizes, &options),
            3 => resize::<U8x3>(&image.into_rgb8(), sizes, &options),
            _ => resize::<U8x4>(&image.into_rgba8(), sizes, &options),
        }?;

        let mut whole = vec![0; height * width * channels];
        let rows = whole.chunks_exact_mut(width * channels).skip((height - inner_height) / 2);
        for (row, pixels) in rows.zip(inner.chunks_exact(inner_width * channels)) {
            row[(width - inner_width) / 2 * channels..][..pixels.len()].copy_from_slice(pixels);
        }
        Ok(whole)
    }
}

/// From the first width and height to the second. Naming the pixel type keeps megabytes of other kernels out of the binary.
fn resize<P: PixelTrait>(pixels: &[u8], [from, to]: [[u32; 2]; 2], options: &ResizeOptions) -> Result<Vec<u8>> {
    let mut resized = vec![0; to[0] as usize * to[1] as usize * size_of::<P>()];
    let source = TypedImageRef::<P>::from_buffer(from[0], from[1], pixels).map_err(damaged)?;
    let mut target = TypedImage::<P>::from_buffer(to[0], to[1], &mut resized).map_err(damaged)?;
    Resizer::new().resize_typed(&source, &mut target, options).map_err(damaged)?;
    Ok(resized)
}

/// Rec. 601, as in Pillow, OpenCV and TensorFlow. The `image` crate weighs the colours otherwise.
fn luma([red, green, blue]: [u8; 3]) -> u8 {
    ((299 * u32::from(red) + 587 * u32::from(green) + 114 * u32::from(blue) + 500) / 1000) as u8
}

fn damaged(fault: impl std::fmt::Display) -> Error {
    Error::data(format!("the image is damaged: {fault}")).help("remove or replace it")
}

/// The image, turned as its EXIF data asks.
pub(super) fn decode(path: &Path) -> Result<DynamicImage> {
    let bytes = std::fs::read(path).map_err(|error| cannot_read(path, error))?;
    if is_truncated_jpeg(&bytes) {
        return Err(damaged("it is cut short"));
    }
    let decode = || {
        let mut decoder = ImageReader::new(Cursor::new(&bytes)).with_guessed_format()?.into_decoder()?;
        Limits::default().reserve(decoder.total_bytes())?;
        let orientation = decoder.orientation();
        let mut image = DynamicImage::from_decoder(decoder)?;
        orientation.into_iter().for_each(|orientation| image.apply_orientation(orientation));
        Ok(image)
    };
    decode().map_err(|error| match error {
        ImageError::Limits(_) => Error::data("the image takes more than 512 MiB when decoded").help("scale it down"),
        ImageError::Unsupported(fault) => {
            Error::data(format!("the image is damaged, or of a kind that cannot be read: {fault}"))
                .help("remove it, or save it as JPEG or PNG")
        }
        error => damaged(error),
    })
}

pub(super) fn has_header(path: &Path) -> bool {
    ImageReader::open(path)
        .and_then(ImageReader::with_guessed_format)
        .is_ok_and(|reader| reader.into_dimensions().is_ok())
}

/// The decoder would fill the missing part with grey, and say nothing.
fn is_truncated_jpeg(bytes: &[u8]) -> bool {
    let Some(mut rest) = bytes.strip_prefix(b"\xff\xd8") else { return false };
    // Steps over the segments before the first scan: a thumbnail in them has an end marker of its own.
    while let [0xff, marker, high, low, ..] = *rest
        && !matches!(marker, 0xda | 0xff)
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).rev().any(|pair| pair == b"\xff\xd9")
}
