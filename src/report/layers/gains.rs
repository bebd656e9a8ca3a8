//! Error that allows for channel equalization, which multiplies each channel of an inner tensor by a
//! positive factor. That is no error, so it is fitted away.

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
