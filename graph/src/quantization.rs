//! How integers stand for real numbers: `real = scale · (integer − zero_point)`.

use std::fmt;

use crate::{Error, Result};

/// Which elements share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Granularity {
    Tensor,
    /// One scale for each index along this axis.
    Channel(usize),
    /// One scale for each run of this many elements along the last axis.
    Block(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Quantization {
    pub scales: Vec<f32>,
    /// As many as `scales`.
    pub zero_points: Vec<i32>,
    pub granularity: Granularity,
}

impl Quantization {
    pub fn per_tensor(scale: f32, zero_point: i32) -> Self {
        Self { scales: vec![scale], zero_points: vec![zero_point], granularity: Granularity::Tensor }
    }

    pub fn symmetric(scales: Vec<f32>, granularity: Granularity) -> Self {
        Self { zero_points: vec![0; scales.len()], scales, granularity }
    }

    /// How many consecutive elements of a tensor of `shape` share a scale. Scales take turns.
    pub fn run_length(&self, shape: &[usize]) -> usize {
        let length: usize = match self.granularity {
            Granularity::Tensor => shape.iter().product(),
            Granularity::Channel(axis) => shape[axis + 1..].iter().product(),
            Granularity::Block(size) => size,
        };
        length.max(1)
    }

    /// The scale and zero point of each element of a tensor of `shape`, in row-major order.
    pub fn by_element(&self, shape: &[usize]) -> impl Iterator<Item = (f32, i32)> {
        let run = self.run_length(shape);
        let pairs = self.scales.iter().copied().zip(self.zero_points.iter().copied());
        pairs.cycle().flat_map(move |pair| std::iter::repeat_n(pair, run)).take(shape.iter().product())
    }

    /// Refuses parameters that do not fit a tensor of `shape`.
    pub fn check(&self, shape: &[usize]) -> Result<()> {
        let wanted = match self.granularity {
            Granularity::Tensor => Some(1),
            Granularity::Channel(axis) => shape.get(axis).copied(),
            Granularity::Block(size) => (size > 0 && shape.last().is_some_and(|last| last % size == 0))
                .then(|| shape.iter().product::<usize>() / size),
        };
        if wanted != Some(self.scales.len()) || wanted != Some(self.zero_points.len()) {
            let (scales, zeros) = (self.scales.len(), self.zero_points.len());
            return Err(Error::model(format!(
                "{scales} scales and {zeros} zero points do not fit a tensor of shape {shape:?}"
            )));
        }
        match self.scales.iter().find(|scale| !(scale.is_finite() && **scale > 0.0)) {
            Some(scale) => Err(Error::model(format!("a quantization scale is {scale}, not a positive number"))),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.granularity {
            Granularity::Tensor => write!(f, "scale {} zero {}", self.scales[0], self.zero_points[0]),
            Granularity::Channel(axis) => write!(f, "per channel on axis {axis}"),
            Granularity::Block(size) => write!(f, "in blocks of {size}"),
        }
    }
}

/// The levels that a source model learned to round a float tensor to.
///
/// Levels are signed: importers shift unsigned ones, and their zero points, down by half the range.
#[derive(Clone, Debug, PartialEq)]
pub struct Grid {
    pub quantization: Quantization,
    /// The least and greatest integer.
    pub levels: (i32, i32),
}

impl Grid {
    /// The same grid on a tensor whose axes were permuted.
    pub fn transposed(&self, permutation: &[usize]) -> Option<Self> {
        self.on_axis(|axis| permutation.iter().position(|&from| from == axis))
    }

    /// The same grid on a reshaped tensor, if the channel axis survives whole.
    pub fn reshaped(&self, from: &[usize], to: &[usize]) -> Option<Self> {
        let before = |shape: &[usize], axis: usize| shape[..axis].iter().product::<usize>();
        self.on_axis(|axis| {
            (0..to.len()).rfind(|&moved| to[moved] == from[axis] && before(to, moved) == before(from, axis))
        })
    }

    /// The grid of a symmetric tensor after each index along `axis` is multiplied by its factor.
    pub fn scaled(&self, axis: usize, factors: &[f32]) -> Option<Self> {
        let Quantization { scales, zero_points, granularity } = &self.quantization;
        let fits = [Granularity::Tensor, Granularity::Channel(axis)].contains(granularity);
        if !fits || zero_points.iter().any(|&zero| zero != 0) {
            return None;
        }
        // A factor of zero leaves zeros, which lie on any grid.
        let scale =
            |(factor, scale): (&f32, &f32)| Some(factor.abs() * scale).filter(|s| s.is_normal()).unwrap_or(*scale);
        let scales = factors.iter().zip(scales.iter().cycle()).map(scale).collect();
        Some(Self { quantization: Quantization::symmetric(scales, Granularity::Channel(axis)), levels: self.levels })
    }

    fn on_axis(&self, moved: impl FnOnce(usize) -> Option<usize>) -> Option<Self> {
        let mut grid = self.clone();
        grid.quantization.granularity = match self.quantization.granularity {
            Granularity::Tensor => Granularity::Tensor,
            Granularity::Channel(axis) => Granularity::Channel(moved(axis)?),
            Granularity::Block(_) => return None,
        };
        Some(grid)
    }
}
