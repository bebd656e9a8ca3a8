//! `.wav` files, as samples for an input that takes a waveform.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;
use quantize_graph::{DType, Error, Result, Tensor, TensorType, Warning};
use symphonia::core::audio::SampleBuffer;
use symphonia::core::codecs::{CodecParameters, Decoder};
use symphonia::core::formats::{FormatReader, SeekMode, SeekTo};
use symphonia::core::io::MediaSourceStream;
use symphonia::default::codecs::PcmDecoder;
use symphonia::default::formats::WavReader;

use super::chunk::{Chunk, Content};
use super::element::convert;
use crate::error::counted;

/// What a file's header says.
#[derive(Clone, Debug)]
pub(super) struct Clip {
    path: Arc<Path>,
    rate: u32,
    /// In each channel.
    pub length: usize,
}

impl Clip {
    pub fn open(path: &Path) -> Result<Self> {
        /// A writer that streams cannot go back to its header, and leaves a size of about this or more.
        const UNKNOWN_BYTES: u64 = 0x7fff_0000;
        let (mut reader, stated) = reader(path)?;
        let channels = stated.channels.map_or(1, |channels| channels.count() as u64);
        let mut length = stated.n_frames.unwrap_or(0);
        let bytes = length.saturating_mul(channels * u64::from(stated.bits_per_sample.unwrap_or(8) / 8));
        if path.metadata().is_ok_and(|file| file.len() < bytes) {
            if bytes < UNKNOWN_BYTES {
                return Err(unreadable("it is shorter than its header says"));
            }
            let (mut decoder, packets) = (decoder(&stated)?, std::iter::from_fn(|| reader.next_packet().ok()));
            length = packets.map_while(|packet| Some(decoder.decode(&packet).ok()?.frames() as u64)).sum();
        }
        let rate = stated.sample_rate.filter(|_| length > 0).ok_or_else(|| unreadable("it is empty"))?;
        Ok(Self { path: path.into(), rate, length: length as usize })
    }

    /// How many samples it gives an input of `shape`: one for each whole window, or one if it is shorter than that.
    pub fn windows(&self, shape: &[usize]) -> Option<usize> {
        window_length(shape).map(|window| (self.length / window).max(1))
    }

    /// Filled up with silence. An input of plain int16 gets its own full scale.
    pub fn window(&self, index: usize, ty: &TensorType) -> Result<Tensor> {
        let (length, is_pcm) = (ty.elements(), ty.dtype == DType::I16 && !ty.is_quantized());
        let scaled = |mean: f64| if is_pcm { (mean * 32768.0).round().clamp(-32768.0, 32767.0) } else { mean };
        let values = self.mono(index * length, length.min(self.length))?.into_iter().map(scaled);
        convert(&Tensor::from_f64(DType::F32, ty.shape.clone(), values.pad_using(length, |_| 0.0)), ty)
    }

    /// The mean of its channels, from −1 to 1, at `count` instants from `first` on.
    fn mono(&self, first: usize, count: usize) -> Result<Vec<f64>> {
        let (mut reader, stated) = reader(&self.path)?;
        let found =
            reader.seek(SeekMode::Accurate, SeekTo::TimeStamp { ts: first as u64, track_id: 0 }).map_err(unreadable)?;
        let (mut decoder, early, mut means) = (decoder(&stated)?, first - found.actual_ts as usize, Vec::new());
        while means.len() < early + count {
            let decoded = reader.next_packet().and_then(|packet| decoder.decode(&packet)).map_err(unreadable)?;
            let (channels, mut values) =
                (decoded.spec().channels.count(), SampleBuffer::<f64>::new(decoded.capacity() as u64, *decoded.spec()));
            values.copy_interleaved_ref(decoded);
            means
                .extend(values.samples().chunks(channels).map(|instant| instant.iter().sum::<f64>() / channels as f64));
        }
        Ok(means[early..early + count].to_vec())
    }
}

fn reader(path: &Path) -> Result<(WavReader, CodecParameters)> {
    let stream = MediaSourceStream::new(Box::new(File::open(path).map_err(unreadable)?), Default::default());
    let reader = WavReader::try_new(stream, &Default::default()).map_err(unreadable)?;
    let stated = reader.default_track().ok_or_else(|| unreadable("it has no sound"))?.codec_params.clone();
    Ok((reader, stated))
}

fn decoder(stated: &CodecParameters) -> Result<PcmDecoder> {
    PcmDecoder::try_new(stated, &Default::default()).map_err(unreadable)
}

fn unreadable(cause: impl ToString) -> Error {
    Error::data("it is no .wav file that can be read")
        .detail(cause.to_string())
        .help("save it as uncompressed PCM of 8 to 32 bits, or as 32-bit floats")
}

/// The length of the waveform that an input of `shape` takes, if it has one long axis.
pub(super) fn window_length(shape: &[usize]) -> Option<usize> {
    shape.iter().copied().filter(|&size| size != 1).exactly_one().ok().filter(|&length| length > 0)
}

/// Refuses clips of several rates, and says what became of those whose length is not `window`.
pub(super) fn check_clips(chunks: &[&Chunk], window: usize) -> Result<Vec<Warning>> {
    let clips = chunks
        .iter()
        .filter_map(|chunk| if let Ok(Content::Sound(clip)) = &chunk.content { Some((chunk, clip)) } else { None });
    if let Err(Some((first, second))) = clips.clone().map(|(_, clip)| clip.rate).all_equal_value() {
        let example = |rate| {
            clips.clone().find(|(_, clip)| clip.rate == rate).map(|(chunk, _)| format!("{} has {rate} Hz", chunk.title))
        };
        let error = Error::data("the clips have different sample rates")
            .help("resample them all to the rate that the model was trained on");
        return Err([first, second].into_iter().filter_map(example).fold(error, Error::detail));
    }
    let notice = |is_meant: &dyn Fn(usize) -> bool, treatment: &str| {
        let names = clips
            .clone()
            .filter(|(_, clip)| is_meant(clip.length))
            .map(|(chunk, _)| chunk.origin.file.display().to_string())
            .collect_vec();
        let warning = Warning::new(format!(
            "the input takes {window} samples of sound: {} {treatment}",
            counted(names.len(), "clip")
        ));
        (!names.is_empty()).then(|| warning.listing(names))
    };
    let short = notice(&|length| length < window, "with fewer had silence added at the end");
    let long = notice(&|length| length > window, "with more gave one sample for each whole window");
    Ok(short.into_iter().chain(long).collect())
}
