//! Error that allows for channel equalization, which multiplies each channel of an inner tensor by a
//! positive factor, and divides the next layer's weights to match. That is no error, so it is fitted away.

use quantize_graph::{Node, Op};

use super::stored_constant;
use crate::report::Pair;
use crate::report::noise::Noise;

/// With fewer values than this in a channel, a fitted gain would explain away real error.
const MIN_VALUES: usize = 8;

/// The sums of products that a least-squares gain needs.
#[derive(Clone, Copy, Default)]
struct Products {
    wanted: f64,
    both: f64,
    got: f64,
}

impl Products {
    fn add(&mut self, wanted: f64, got: f64) {
        self.wanted += wanted * wanted;
        self.both += wanted * got;
        self.got += got * got;
    }

    /// The factor that brings `got` nearest to `wanted`.
    fn gain(&self) -> f64 {
        if self.both > 0.0 { self.both / self.got } else { 0.0 }
    }

    fn noise(&self, gain: f64) -> Noise {
        let error = self.wanted - 2.0 * gain * self.both + gain * gain * self.got;
        Noise { signal: self.wanted, error: error.max(0.0), max_error: 0.0 }
    }
}

fn total_sqnr(channels: &[Products], gain: impl Fn(&Products) -> f64) -> f64 {
    let mut total = Noise::default();
    channels.iter().for_each(|channel| total.add(channel.noise(gain(channel))));
    total.sqnr()
}

/// Compares two tensors channel by channel, along their last axis.
pub(super) struct ChannelSums {
    channels: Vec<Products>,
    positions: usize,
}

impl ChannelSums {
    pub fn new(channels: usize) -> Self {
        Self { channels: vec![Products::default(); channels], positions: 0 }
    }

    pub fn add(&mut self, wanted: &[f32], got: &[f32]) {
        let width = self.channels.len();
        for (wanted, got) in wanted.chunks_exact(width).zip(got.chunks_exact(width)) {
            self.positions += 1;
            for ((channel, &wanted), &got) in self.channels.iter_mut().zip(wanted).zip(got) {
                if wanted.is_finite() {
                    channel.add(wanted.into(), if got.is_finite() { got.into() } else { 0.0 });
                }
            }
        }
    }

    pub fn sqnr(&self) -> f64 {
        /// On few positions, fitting gains about this much by chance.
        const BY_CHANCE: f64 = 3.0;
        let (plain, fitted) = (self.plain_sqnr(), total_sqnr(&self.channels, Products::gain));
        let is_telling =
            self.positions >= MIN_VALUES * MIN_VALUES || (self.positions >= MIN_VALUES && fitted > plain + BY_CHANCE);
        if is_telling { fitted } else { plain }
    }

    pub fn plain_sqnr(&self) -> f64 {
        total_sqnr(&self.channels, |_| 1.0)
    }
}

/// The SQNR of a weighted op's rounded weights, with a gain fitted to each channel in and out.
pub(super) fn weight_sqnr(pair: &Pair<'_>, source: &Node, converted: &Node) -> Option<f64> {
    const ROUNDS: usize = 3;
    converted.op.weight_axis().filter(|_| source.op.name() == converted.op.name())?;
    let (wanted, got) =
        (stored_constant(pair.source, source.input(1))?, stored_constant(pair.converted, converted.input(1))?);
    if wanted.shape() != got.shape() || wanted.dtype() == got.dtype() || wanted.elements() == 0 {
        return None;
    }
    // A depthwise filter has one row, and its channels along the last axis.
    let (rows, columns) = (wanted.shape()[0], *wanted.shape().last()?);
    let groups = match converted.op {
        Op::Conv2d { .. } => pair.converted.shape(converted.input(0))[3] / columns,
        _ => 1,
    };
    let (row_length, count) = (wanted.elements() / rows, wanted.elements());
    let (wanted, got) = (wanted.to_f32(), got.to_f32());
    let mut gains = [vec![1.0; rows], vec![1.0; groups * columns]];
    let mut sqnr = Noise::between(&wanted, &got).sqnr();
    // Each round fits the rows' gains, then the columns'.
    for side in [0, 1].repeat(ROUNDS) {
        if count / gains[side].len() < MIN_VALUES {
            continue;
        }
        let mut sums = vec![Products::default(); gains[side].len()];
        for (line, (wanted, got)) in wanted.chunks_exact(columns).zip(got.chunks_exact(columns)).enumerate() {
            let row = line * columns / row_length;
            for (column, (&wanted, &got)) in (row * groups / rows * columns..).zip(wanted.iter().zip(got)) {
                let place = [row, column];
                sums[place[side]].add(wanted.into(), f64::from(got) * gains[1 - side][place[1 - side]]);
            }
        }
        gains[side] = sums.iter().map(Products::gain).collect();
        sqnr = total_sqnr(&sums, Products::gain);
    }
    Some(sqnr)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gain_on_each_channel_is_no_error_but_noise_is() {
        let wanted: Vec<f32> = (0..32).map(|index| if index % 4 < 2 { 1.0 } else { -1.0 }).collect();
        let got: Vec<f32> =
            wanted.iter().zip([4.0, 0.5].repeat(16)).map(|(value, gain)| (value + 0.01) * gain).collect();
        let mut sums = ChannelSums::new(2);
        sums.add(&wanted, &got);
        assert!((sums.sqnr() - 40.0).abs() < 0.01 && sums.plain_sqnr() < 0.0);
    }
}
