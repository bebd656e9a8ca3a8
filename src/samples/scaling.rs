//! How pixels become a model's input, and who says so: the options or the model.

use quantize_graph::{DType, Error, Graph, Normalization, Port, Result};

use super::rescaling::takes_raw_pixels;
use crate::Options;

/// Who says how an input's pixels are scaled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Authority {
    /// `--mean` or `--std`.
    Options,
    /// Its metadata, or layers of its own that scale raw pixels.
    Model,
    Nobody,
}

/// How the channels of a sample lie in memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Channels {
    pub count: usize,
    /// How many neighbouring elements belong to one channel.
    pub run: usize,
    /// Whether the first three are red, green and blue.
    pub are_colours: bool,
}

/// `(value − mean) / std` for each channel, after red and blue may have changed places.
#[derive(Clone, Debug)]
pub(super) struct Scaling {
    pub authority: Authority,
    channels: Channels,
    bgr: bool,
    mean: Vec<f32>,
    std: Vec<f32>,
}

impl Scaling {
    /// As the options say.
    pub fn given(channels: Channels, options: &Options) -> Result<Self> {
        Ok(Self {
            authority: if options.states_scaling() { Authority::Options } else { Authority::Nobody },
            channels,
            bgr: options.bgr && channels.are_colours,
            mean: for_each_channel("--mean", &options.mean, 0.0, channels.count)?,
            std: for_each_channel("--std", &options.std, 1.0, channels.count)?,
        })
    }

    /// As the options say, or else as the model does for its input `port`.
    pub fn for_images(channels: Channels, graph: &Graph, port: &Port, options: &Options) -> Result<Self> {
        if options.takes_raw_input() && graph.ty(port.value).dtype == DType::U8 {
            return Ok(Self { authority: Authority::Model, ..Self::given(channels, &Options::default())? });
        }
        let given = Self::given(channels, options)?;
        if given.authority == Authority::Options {
            return Ok(given);
        }
        if let Some(Normalization { mean, std }) = &port.normalization
            && let Ok(mean) = for_each_channel("the mean", mean, 0.0, channels.count)
            && let Ok(std) = for_each_channel("the deviation", std, 1.0, channels.count)
            && (graph.ty(port.value).dtype.is_float() || graph.ty(port.value).is_quantized())
        {
            return Ok(Self { authority: Authority::Model, mean, std, ..given });
        }
        Ok(if takes_raw_pixels(graph, port.value) { Self { authority: Authority::Model, ..given } } else { given })
    }

    /// The same order of channels, with values left as they are.
    pub fn unscaled(&self) -> Self {
        let count = self.channels.count;
        Self { mean: vec![0.0; count], std: vec![1.0; count], ..self.clone() }
    }

    pub fn changes_values(&self) -> bool {
        self.mean.iter().any(|&mean| mean != 0.0) || self.std.iter().any(|&std| std != 1.0)
    }

    /// Whether its figures are of the kind that is used for pixels in 0..255.
    pub fn is_for_bytes(&self) -> bool {
        self.mean.iter().zip(&self.std).all(|(&mean, &std)| is_for_bytes(mean, std))
    }

    /// The pixels that gave `values`, to the nearest whole number.
    pub fn undo(&self, values: &[f32]) -> Vec<f32> {
        let Channels { count, run, .. } = self.channels;
        let pixel = |at: usize| {
            let channel = at / run % count;
            let from = if self.bgr && channel < 3 { 2 - channel } else { channel };
            (values[at - channel * run + from * run] * self.std[from] + self.mean[from]).round()
        };
        (0..values.len()).map(pixel).collect()
    }

    pub fn apply(&self, values: &[f32]) -> Vec<f32> {
        let Channels { count, run, .. } = self.channels;
        let mut scaled = Vec::with_capacity(values.len());
        for all_channels in values.chunks_exact(count * run) {
            for (channel, (mean, std)) in self.mean.iter().zip(&self.std).enumerate() {
                let from = if self.bgr && channel < 3 { 2 - channel } else { channel };
                scaled.extend(all_channels[from * run..][..run].iter().map(|value| (value - mean) / std));
            }
        }
        scaled
    }
}

/// Whether `(x − mean) / std` shrinks 0..255 to about unit size, or only centres it, as Caffe's models do.
pub(crate) fn is_for_bytes(mean: f32, std: f32) -> bool {
    let shrinks = (40.0..=256.5).contains(&std) && (-0.5..=255.0).contains(&mean);
    let centres = std == 1.0 && (90.0..=160.0).contains(&mean);
    shrinks || centres
}

pub(crate) fn for_each_channel(name: &str, values: &[f32], default: f32, count: usize) -> Result<Vec<f32>> {
    match values {
        [] => Ok(vec![default; count]),
        [value] => Ok(vec![*value; count]),
        _ if values.len() == count => Ok(values.to_vec()),
        _ => Err(Error::options(format!("{name} has {} values, for {count} channels", values.len()))
            .help("give one value, or one for each channel")),
    }
}
