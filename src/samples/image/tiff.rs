//! The TIFFs that the `image` crate refuses: those with a palette, grey ones with alpha, and grey ones of few bits,
//! of signed or wide integers, or of floats.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer, Rgba};
use quantize_graph::Result;
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::{ByteOrder, PhotometricInterpretation, SampleFormat, Tag};

use super::decode::{Header, damaged};

pub(super) struct OtherTiff<'b> {
    bytes: &'b [u8],
    decoder: Decoder<Cursor<&'b [u8]>>,
    width: u32,
    height: u32,
    /// A grey level or an index, and perhaps alpha.
    samples: usize,
    bits: usize,
    is_deep: bool,
    /// All the reds, then the greens, then the blues.
    palette: Option<Vec<u16>>,
}

impl<'b> OtherTiff<'b> {
    /// Unless it is any other kind of file.
    pub fn open(bytes: &'b [u8]) -> Option<Self> {
        use PhotometricInterpretation::{BlackIsZero, RGBPalette, WhiteIsZero};
        let mut decoder = Decoder::new(Cursor::new(bytes)).ok()?;
        let mut first = |tag: Tag| decoder.find_tag_unsigned_vec::<u16>(tag).ok()??.first().copied();
        let colours = PhotometricInterpretation::from_u16(first(Tag::PhotometricInterpretation)?)?;
        let (samples, bits) = (first(Tag::SamplesPerPixel).unwrap_or(1), first(Tag::BitsPerSample).unwrap_or(1));
        let is_unsigned = first(Tag::SampleFormat).is_none_or(|format| format == SampleFormat::Uint.to_u16());
        let is_usual_grey = samples == 1 && is_unsigned && [1, 8, 16].contains(&bits);
        let is_interleaved =
            samples == 1 || (samples == 2 && first(Tag::PlanarConfiguration).is_none_or(|planes| planes == 1));
        let palette = match colours {
            _ if !is_interleaved || !bits.is_power_of_two() => return None,
            RGBPalette if is_unsigned && bits <= 8 => Some(decoder.get_tag_u16_vec(Tag::ColorMap).ok()?),
            BlackIsZero | WhiteIsZero if !is_usual_grey => None,
            _ => return None,
        };
        let (width, height) = decoder.dimensions().ok()?;
        let is_deep = bits > 8 || !is_unsigned;
        Some(Self { bytes, decoder, width, height, samples: samples.into(), bits: bits.into(), is_deep, palette })
    }

    pub fn header(&mut self) -> Header {
        let pixel_bytes = if self.is_deep { size_of::<Rgba<f32>>() } else { size_of::<Rgba<u8>>() };
        let turn = self.decoder.find_tag_unsigned(Tag::Orientation).ok().flatten();
        Header {
            width: self.width,
            height: self.height,
            is_deep: self.is_deep,
            decoded_bytes: (u64::from(self.width) * u64::from(self.height)).saturating_mul(pixel_bytes as u64),
            orientation: turn.and_then(Orientation::from_exif).unwrap_or(Orientation::NoTransforms),
        }
    }

    pub fn decode(mut self) -> Result<DynamicImage> {
        let relabelled =
            self.palette.is_some().then(|| self.relabelled_as_grey().ok_or_else(|| damaged("its tags make no sense")));
        let relabelled = relabelled.transpose()?;
        let decoder = Decoder::new(Cursor::new(relabelled.as_deref().unwrap_or(self.bytes))).map_err(damaged)?;
        // Its size has been checked.
        let values = decoder.with_limits(Limits::unlimited()).read_image().map_err(damaged)?;
        let image = match values {
            DecodingResult::U8(packed) => self.of_levels(&packed).map(DynamicImage::ImageRgba8),
            DecodingResult::I8(values) => self.of_measurements(&values, f32::from),
            DecodingResult::U16(values) => self.of_measurements(&values, f32::from),
            DecodingResult::I16(values) => self.of_measurements(&values, f32::from),
            DecodingResult::U32(values) => self.of_measurements(&values, |value| value as f32),
            DecodingResult::I32(values) => self.of_measurements(&values, |value| value as f32),
            DecodingResult::U64(values) => self.of_measurements(&values, |value| value as f32),
            DecodingResult::I64(values) => self.of_measurements(&values, |value| value as f32),
            DecodingResult::F16(values) => self.of_measurements(&values, f32::from),
            DecodingResult::F32(values) => self.of_measurements(&values, f32::from),
            DecodingResult::F64(values) => self.of_measurements(&values, |value| value as f32),
        };
        image.ok_or_else(|| damaged("its pixels do not fit its size or its palette"))
    }

    /// The `tiff` crate decodes no palette, but gives its indices if they pass for grey levels.
    fn relabelled_as_grey(&mut self) -> Option<Vec<u8>> {
        const BIG_TIFF: u8 = 43;
        let encode = match self.decoder.byte_order() {
            ByteOrder::LittleEndian => u16::to_le_bytes,
            ByteOrder::BigEndian => u16::to_be_bytes,
        };
        let (count_bytes, entry_bytes, value_at) =
            if self.bytes[2..4].contains(&BIG_TIFF) { (8, 20, 12) } else { (2, 12, 8) };
        let first_entry = usize::try_from(self.decoder.ifd_pointer()?.0).ok()? + count_bytes;
        let mut bytes = self.bytes.to_vec();
        let mut entries = bytes.get_mut(first_entry..)?.chunks_exact_mut(entry_bytes);
        let entry = entries.find(|entry| entry.starts_with(&encode(Tag::PhotometricInterpretation.to_u16())))?;
        entry[value_at..][..2].copy_from_slice(&encode(PhotometricInterpretation::BlackIsZero.to_u16()));
        Some(bytes)
    }

    /// From samples of up to 8 bits, of which each row starts on a byte.
    fn of_levels(&self, packed: &[u8]) -> Option<image::RgbaImage> {
        let (width, greatest) = (self.width as usize, u8::MAX >> (8 - self.bits));
        let mut pixels = Vec::with_capacity(4 * width * self.height as usize);
        for row in packed.chunks_exact((width * self.samples * self.bits).div_ceil(8).max(1)) {
            let sample =
                |place: usize| (row[place * self.bits / 8] >> (8 - self.bits - place * self.bits % 8)) & greatest;
            for first in (0..width * self.samples).step_by(self.samples) {
                for colour in 0..3 {
                    pixels.push(match &self.palette {
                        Some(palette) => {
                            (palette.get(colour * palette.len() / 3 + usize::from(sample(first)))? >> 8) as u8
                        }
                        None => sample(first) * (u8::MAX / greatest),
                    });
                }
                pixels.push(if self.samples == 2 { sample(first + 1) * (u8::MAX / greatest) } else { u8::MAX });
            }
        }
        ImageBuffer::from_raw(self.width, self.height, pixels)
    }

    /// Keeps their values.
    fn of_measurements<T: Copy>(&self, values: &[T], real: fn(T) -> f32) -> Option<DynamicImage> {
        let pixels = values.chunks_exact(self.samples).flat_map(|pixel| {
            let grey = real(pixel[0]);
            [grey, grey, grey, pixel.get(1).copied().map_or(1.0, real)]
        });
        ImageBuffer::from_raw(self.width, self.height, pixels.collect()).map(DynamicImage::ImageRgba32F)
    }
}
