//! Decodes an image, and makes it a model's input.

use std::io::Cursor;
use std::path::Path;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{F32, U8, U8x3, U8x4};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use image::{ColorType, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};
use quantize_graph::{DType, Error, Graph, Port, Result, Tensor, TensorType};

use super::element::convert;
use super::scaling::{Authority, Channels, Scaling};
use crate::error::cannot_read;
use crate::{Options, Resize};

/// How the pixels of any image become one input.
#[derive(Clone, Debug)]
pub(super) struct Preprocessing {
    layout: Layout,
    resize: Resize,
    pub scaling: Scaling,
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

    pub fn channels(self) -> Channels {
        let run = if self.channels_first { self.height * self.width } else { 1 };
        Channels { count: self.channels, run, are_colours: self.channels >= 3 }
    }
}

impl Preprocessing {
    pub fn new(layout: Layout, graph: &Graph, port: &Port, options: &Options) -> Result<Self> {
        let scaling = Scaling::for_images(layout.channels(), graph, port, options)?;
        Ok(Self { layout, resize: options.resize.unwrap_or(Resize::Stretch), scaling })
    }

    pub fn tensor(&self, path: &Path, ty: &TensorType) -> Result<Tensor> {
        let mut pixels = self.resized(decode(path)?)?;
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

    /// Interleaved pixels with the file's own values, at the input's size and with its number of channels.
    fn resized(&self, image: DynamicImage) -> Result<Vec<f32>> {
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
        let inner = if is_deep_colour(image.color()) {
            resize_deep(image, channels, sizes, &options)?
        } else {
            resize_bytes(image, channels, sizes, &options)?
        };

        let mut whole = vec![0.0; height * width * channels];
        let rows = whole.chunks_exact_mut(width * channels).skip((height - inner_height) / 2);
        for (row, pixels) in rows.zip(inner.chunks_exact(inner_width * channels)) {
            row[(width - inner_width) / 2 * channels..][..pixels.len()].copy_from_slice(pixels);
        }
        Ok(whole)
    }
}

/// The width and height that an image has, then those that it is to have.
type Sizes = [[u32; 2]; 2];

fn resize_bytes(image: DynamicImage, channels: usize, sizes: Sizes, options: &ResizeOptions) -> Result<Vec<f32>> {
    let resized = match channels {
        1 => resize::<U8, u8>(&Vec::from_iter(image.into_rgb8().pixels().map(|pixel| luma(pixel.0))), sizes, options),
        3 => resize::<U8x3, u8>(&image.into_rgb8(), sizes, options),
        _ => resize::<U8x4, u8>(&image.into_rgba8(), sizes, options),
    }?;
    Ok(resized.into_iter().map(f32::from).collect())
}

/// Keeps the values of 16-bit and float images, which are often measurements, such as millimetres of depth.
fn resize_deep(image: DynamicImage, channels: usize, sizes: Sizes, options: &ResizeOptions) -> Result<Vec<f32>> {
    let (is_float, is_grey) =
        (matches!(image.color(), ColorType::Rgb32F | ColorType::Rgba32F), !image.color().has_color());
    let pixels: Vec<[f32; 4]> = if is_float {
        image.into_rgba32f().pixels().map(|pixel| pixel.0).collect()
    } else {
        image.into_rgba16().pixels().map(|pixel| pixel.0.map(f32::from)).collect()
    };
    let mut interleaved = vec![0.0; sizes[1][0] as usize * sizes[1][1] as usize * channels];
    for channel in 0..channels {
        let plane: Vec<f32> = if channels == 1 && !is_grey {
            pixels.iter().map(|[red, green, blue, _]| 0.299 * red + 0.587 * green + 0.114 * blue).collect()
        } else {
            pixels.iter().map(|pixel| pixel[channel]).collect()
        };
        let slots = interleaved[channel..].iter_mut().step_by(channels);
        for (slot, value) in slots.zip(resize::<F32, f32>(&plane, sizes, options)?) {
            *slot = if is_float { value } else { value.round() };
        }
    }
    Ok(interleaved)
}

/// Pixels of type `P`, which are made of `T`s. Naming the pixel type keeps megabytes of other kernels out of the binary.
fn resize<P: PixelTrait, T: bytemuck::Pod>(pixels: &[T], [from, to]: Sizes, options: &ResizeOptions) -> Result<Vec<T>> {
    let mut resized = vec![T::zeroed(); to[0] as usize * to[1] as usize * size_of::<P>() / size_of::<T>()];
    let source = TypedImageRef::<P>::from_buffer(from[0], from[1], bytemuck::cast_slice(pixels)).map_err(damaged)?;
    let target = TypedImage::<P>::from_buffer(to[0], to[1], bytemuck::cast_slice_mut(&mut resized));
    Resizer::new().resize_typed(&source, &mut target.map_err(damaged)?, options).map_err(damaged)?;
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

/// Whether its header says that it has more than 8 bits a channel. A fault is reported when it is decoded.
pub(super) fn is_deep(path: &Path) -> bool {
    let Ok(reader) = ImageReader::open(path).and_then(ImageReader::with_guessed_format) else { return false };
    // The other formats have 8 bits, and their decoders may read the whole file.
    matches!(reader.format(), Some(ImageFormat::Png | ImageFormat::Tiff))
        && reader.into_decoder().is_ok_and(|decoder| is_deep_colour(decoder.color_type()))
}

fn is_deep_colour(colour: ColorType) -> bool {
    colour.bytes_per_pixel() > colour.channel_count()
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
