//! Brings a decoded image to an input's size and number of channels.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{F32, U8, U8x3, U8x4};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use image::metadata::Orientation;
use image::{ColorType, DynamicImage};
use quantize_graph::Result;

use super::Layout;
use super::decode::{damaged, is_deep_colour, is_sideways};
use crate::Resize;

#[derive(Clone, Copy)]
struct Size {
    width: usize,
    height: usize,
}

impl Size {
    /// Before an image is turned, or after.
    fn turned(self, orientation: Orientation) -> Self {
        if is_sideways(orientation) { Self { width: self.height, height: self.width } } else { self }
    }
}

struct Resampling {
    from: Size,
    to: Size,
    options: ResizeOptions,
}

/// Interleaved pixels with the file's own values. The image is turned once it is small, which is much quicker.
pub(super) fn fit(image: DynamicImage, orientation: Orientation, layout: Layout, way: Resize) -> Result<Vec<f32>> {
    let Layout { height, width, channels, .. } = layout;
    let stored = Size { width: image.width() as usize, height: image.height() as usize };
    let inner = match way {
        Resize::Letterbox => within(stored.turned(orientation), Size { width, height }),
        _ => Size { width, height },
    };
    let mut options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear)).use_alpha(false);
    if way == Resize::Crop {
        options = options.fit_into_destination(None);
    }
    let resampling = Resampling { from: stored, to: inner.turned(orientation), options };
    let small = if is_deep_colour(image.color()) {
        resampling.of_deep(image, channels)?
    } else {
        resampling.of_bytes(image, channels)?
    };

    let mut whole = vec![0.0; height * width * channels];
    let (top, left) = ((height - inner.height) / 2, (width - inner.width) / 2);
    for (y, row) in whole.chunks_exact_mut(width * channels).skip(top).take(inner.height).enumerate() {
        for (x, pixel) in row.chunks_exact_mut(channels).skip(left).take(inner.width).enumerate() {
            pixel.copy_from_slice(&small[stored_place(x, y, resampling.to, orientation) * channels..][..channels]);
        }
    }
    Ok(whole)
}

/// The largest size of the same proportions that fits into `frame`.
fn within(size: Size, frame: Size) -> Size {
    let scale = (frame.width as f64 / size.width as f64).min(frame.height as f64 / size.height as f64);
    let scaled = |side: usize, most: usize| ((side as f64 * scale).round() as usize).clamp(1, most);
    Size { width: scaled(size.width, frame.width), height: scaled(size.height, frame.height) }
}

/// Which pixel of an image that is `stored` at some size shows at `x` and `y` once it is turned.
fn stored_place(x: usize, y: usize, stored: Size, orientation: Orientation) -> usize {
    let (right, bottom) = (stored.width - 1, stored.height - 1);
    let (column, row) = match orientation {
        Orientation::NoTransforms => (x, y),
        Orientation::FlipHorizontal => (right - x, y),
        Orientation::Rotate180 => (right - x, bottom - y),
        Orientation::FlipVertical => (x, bottom - y),
        Orientation::Rotate90FlipH => (y, x),
        Orientation::Rotate90 => (y, bottom - x),
        Orientation::Rotate270FlipH => (right - y, bottom - x),
        Orientation::Rotate270 => (right - y, x),
    };
    row * stored.width + column
}

impl Resampling {
    fn of_bytes(&self, image: DynamicImage, channels: usize) -> Result<Vec<f32>> {
        let resized = match channels {
            1 if !image.color().has_color() => self.apply::<U8, u8>(&image.into_luma8()),
            // Both steps are linear, and there are far fewer pixels afterwards.
            1 => self
                .apply::<U8x3, u8>(&image.into_rgb8())
                .map(|small| small.as_chunks().0.iter().copied().map(luma).collect()),
            3 => self.apply::<U8x3, u8>(&image.into_rgb8()),
            _ => self.apply::<U8x4, u8>(&image.into_rgba8()),
        }?;
        Ok(resized.into_iter().map(f32::from).collect())
    }

    /// Keeps the values of 16-bit and float images, which are often measurements, such as millimetres of depth.
    fn of_deep(&self, image: DynamicImage, channels: usize) -> Result<Vec<f32>> {
        if matches!(image.color(), ColorType::Rgb32F | ColorType::Rgba32F) {
            return self.by_plane(&image.into_rgba32f(), channels);
        }
        Ok(self.by_plane(&image.into_rgba16(), channels)?.into_iter().map(f32::round).collect())
    }

    fn by_plane<T: Copy + Into<f32>>(&self, rgba: &[T], channels: usize) -> Result<Vec<f32>> {
        let mut interleaved = vec![0.0; self.to.width * self.to.height * channels];
        for channel in 0..channels {
            let pixels = rgba.as_chunks::<4>().0.iter().map(|pixel| pixel.map(Into::into));
            let plane: Vec<f32> =
                pixels.map(|pixel| if channels == 1 { deep_luma(pixel) } else { pixel[channel] }).collect();
            let slots = interleaved[channel..].iter_mut().step_by(channels);
            slots.zip(self.apply::<F32, f32>(&plane)?).for_each(|(slot, value)| *slot = value);
        }
        Ok(interleaved)
    }

    /// To pixels of type `P`, which are made of `T`s. Naming it keeps megabytes of other kernels out of the binary.
    fn apply<P: PixelTrait, T: bytemuck::Pod>(&self, pixels: &[T]) -> Result<Vec<T>> {
        let Self { from, to, options } = self;
        let mut resized = vec![T::zeroed(); to.width * to.height * size_of::<P>() / size_of::<T>()];
        let source =
            TypedImageRef::<P>::from_buffer(from.width as u32, from.height as u32, bytemuck::cast_slice(pixels));
        let target =
            TypedImage::<P>::from_buffer(to.width as u32, to.height as u32, bytemuck::cast_slice_mut(&mut resized));
        Resizer::new()
            .resize_typed(&source.map_err(damaged)?, &mut target.map_err(damaged)?, options)
            .map_err(damaged)?;
        Ok(resized)
    }
}

/// Rec. 601, as in Pillow, OpenCV and TensorFlow. The `image` crate weighs the colours otherwise.
fn luma([red, green, blue]: [u8; 3]) -> u8 {
    ((299 * u32::from(red) + 587 * u32::from(green) + 114 * u32::from(blue) + 500) / 1000) as u8
}

/// The same weights, in a form that leaves a grey pixel exactly as it is.
fn deep_luma([red, green, blue, _]: [f32; 4]) -> f32 {
    green + super::LUMA[0] * (red - green) + super::LUMA[2] * (blue - green)
}
