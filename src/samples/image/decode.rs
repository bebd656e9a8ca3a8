//! Reads an image file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Seek};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, ImageResult, Limits};
use quantize_graph::{Error, Result};

use super::tiff::OtherTiff;
use crate::error::cannot_read;

/// Room for 200 megapixels, in 16 bits and with alpha.
pub(super) const MAX_DECODED_BYTES: u64 = 2 << 30;
/// Images past this size take turns, so that memory does not grow with the number of threads.
const HUGE_BYTES: u64 = 128 << 20;
static TURN: Mutex<()> = Mutex::new(());

/// What an image's header says.
pub(in crate::samples) struct Header {
    pub width: u32,
    pub height: u32,
    /// Whether it has more than 8 bits a channel.
    pub is_deep: bool,
    pub(super) decoded_bytes: u64,
    pub(super) orientation: Orientation,
}

impl Header {
    /// With the sides as they are once it is turned.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|error| cannot_read(path, error))?;
        let mut header = Decoder::new(&bytes).map_err(explain)?.header();
        if is_sideways(header.orientation) {
            std::mem::swap(&mut header.width, &mut header.height);
        }
        Ok(header)
    }
}

enum Decoder<'b> {
    Usual(Box<dyn ImageDecoder + 'b>),
    Tiff(Box<OtherTiff<'b>>),
}

impl<'b> Decoder<'b> {
    fn new(bytes: &'b [u8]) -> ImageResult<Self> {
        if let Some(tiff) = OtherTiff::open(bytes) {
            return Ok(Self::Tiff(Box::new(tiff)));
        }
        let mut reader = identified(Cursor::new(bytes))?;
        let mut limits = Limits::default();
        // Beside the image, a decoder may need as much again.
        limits.max_alloc = Some(2 * MAX_DECODED_BYTES);
        reader.limits(limits);
        Ok(Self::Usual(Box::new(reader.into_decoder()?)))
    }

    fn header(&mut self) -> Header {
        match self {
            Self::Usual(decoder) => Header {
                width: decoder.dimensions().0,
                height: decoder.dimensions().1,
                is_deep: is_deep_colour(decoder.color_type()),
                decoded_bytes: decoder.total_bytes(),
                orientation: decoder.orientation().unwrap_or(Orientation::NoTransforms),
            },
            Self::Tiff(tiff) => tiff.header(),
        }
    }
}

/// Decodes the image, and hands it to `shrink` with the turn that its EXIF data asks for.
pub(super) fn with_image<T>(path: &Path, shrink: impl FnOnce(DynamicImage, Orientation) -> Result<T>) -> Result<T> {
    let bytes = std::fs::read(path).map_err(|error| cannot_read(path, error))?;
    if is_truncated_jpeg(&bytes) {
        return Err(damaged("it is cut short"));
    }
    let mut decoder = Decoder::new(&bytes).map_err(explain)?;
    let Header { width, height, decoded_bytes, orientation, .. } = decoder.header();
    if decoded_bytes > MAX_DECODED_BYTES {
        let (needed, limit) = (decoded_bytes.div_ceil(1 << 20), MAX_DECODED_BYTES >> 20);
        let message =
            format!("the image of {width} × {height} takes {needed} MiB decoded, and the limit is {limit} MiB");
        return Err(Error::data(message).help("scale it down"));
    }
    let _turn = (decoded_bytes > HUGE_BYTES).then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner));
    let image = match decoder {
        Decoder::Usual(decoder) => DynamicImage::from_decoder(decoder).map_err(explain)?,
        Decoder::Tiff(tiff) => tiff.decode()?,
    };
    shrink(image, orientation)
}

/// Whether its header says that it has more than 8 bits a channel. A fault is reported when it is decoded.
pub(in crate::samples) fn is_deep(path: &Path) -> bool {
    let Ok(reader) = open(path) else { return false };
    match reader.format() {
        Some(ImageFormat::Png) => reader.into_decoder().is_ok_and(|decoder| is_deep_colour(decoder.color_type())),
        Some(ImageFormat::Tiff) => Header::read(path).is_ok_and(|header| header.is_deep),
        // The other formats have 8 bits.
        _ => false,
    }
}

/// By its content. Text may start as an image does, so the whole header must be sound.
pub(in crate::samples) fn is_image(path: &Path) -> bool {
    let format = open(path).ok().and_then(|reader| reader.format());
    format.is_some_and(|format| format.reading_enabled()) && Header::read(path).is_ok()
}

fn open(path: &Path) -> io::Result<ImageReader<BufReader<File>>> {
    identified(BufReader::new(File::open(path)?))
}

/// The `image` crate reads a BigTIFF, but does not know it by its first bytes.
fn identified<R: BufRead + Seek>(mut file: R) -> io::Result<ImageReader<R>> {
    if matches!(file.fill_buf()?, [b'I', b'I', b'+', 0, ..] | [b'M', b'M', 0, b'+', ..]) {
        return Ok(ImageReader::with_format(file, ImageFormat::Tiff));
    }
    ImageReader::new(file).with_guessed_format()
}

pub(super) fn is_deep_colour(colour: ColorType) -> bool {
    colour.bytes_per_pixel() > colour.channel_count()
}

pub(super) fn is_sideways(orientation: Orientation) -> bool {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH)
}

pub(super) fn damaged(fault: impl std::fmt::Display) -> Error {
    Error::data(format!("the image is damaged: {fault}")).help("remove or replace it")
}

fn explain(error: ImageError) -> Error {
    match error {
        ImageError::Limits(_) => {
            Error::data(format!("the image takes more than the limit of {} MiB decoded", MAX_DECODED_BYTES >> 20))
                .help("scale it down")
        }
        ImageError::Unsupported(fault) => {
            Error::data(format!("the image is damaged, or of a kind that cannot be read: {fault}"))
                .help("remove it, or save it as JPEG or PNG")
        }
        error => damaged(error),
    }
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
