//! Float constants that broadcast against a tensor.

use quantize_graph::shape::{inverse, permuted, strides, with_rank};
use quantize_graph::{Graph, Tensor, ValueId};

use super::matching::{long_axes, require};

/// One number, or an array with the rank of the tensor that it meets.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Coefficient {
    /// Empty for one number.
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl From<f32> for Coefficient {
    fn from(number: f32) -> Self {
        Self { shape: Vec::new(), values: vec![number] }
    }
}

impl Coefficient {
    fn new(shape: Vec<usize>, values: Vec<f32>) -> Self {
        if values.iter().all(|&value| value == values[0]) { values[0].into() } else { Self { shape, values } }
    }

    /// The constant `value`, as it meets a tensor with `rank` axes.
    pub fn of(graph: &Graph, value: ValueId, rank: usize) -> Option<Self> {
        let values = graph.constant(value)?.values::<f32>().filter(|values| !values.is_empty())?;
        Some(Self::new(with_rank(graph.shape(value), rank), values.to_vec()))
    }

    pub fn number(&self) -> Option<f32> {
        self.shape.is_empty().then(|| self.values[0])
    }

    pub fn is(&self, number: f32) -> bool {
        self.number() == Some(number)
    }

    pub fn all(&self, holds: impl Fn(f32) -> bool) -> bool {
        self.values.iter().all(|&value| holds(value))
    }

    /// The largest magnitude over the smallest.
    pub fn spread(&self) -> f32 {
        let magnitudes = || self.values.iter().map(|value| value.abs());
        magnitudes().fold(0.0, f32::max) / magnitudes().fold(f32::INFINITY, f32::min)
    }

    pub fn map(&self, function: impl Fn(f32) -> f32) -> Self {
        Self::new(self.shape.clone(), self.values.iter().map(|&value| function(value)).collect())
    }

    /// Combines two coefficients, unless they vary along different axes.
    pub fn zip(&self, other: &Self, function: impl Fn(f32, f32) -> f32) -> Option<Self> {
        match (self.number(), other.number()) {
            (Some(a), _) => Some(other.map(|b| function(a, b))),
            (_, Some(b)) => Some(self.map(|a| function(a, b))),
            _ => (self.shape == other.shape).then(|| {
                let values = self.values.iter().zip(&other.values).map(|(&a, &b)| function(a, b));
                Self::new(self.shape.clone(), values.collect())
            }),
        }
    }

    /// Whether it broadcasts to `shape`.
    pub fn fits(&self, shape: &[usize]) -> bool {
        let each_fits = || self.shape.iter().zip(shape).all(|(own, size)| *own == 1 || own == size);
        self.shape.is_empty() || (self.shape.len() == shape.len() && each_fits())
    }

    /// Whether it varies along the last axis alone.
    pub fn is_per_channel(&self) -> bool {
        self.shape.iter().rev().skip(1).all(|&size| size == 1)
    }

    /// Its value for each of `count` channels, if it varies along no other axis.
    pub fn per_channel(&self, count: usize) -> Option<Vec<f32>> {
        self.is_per_channel().then(|| self.values.iter().copied().cycle().take(count).collect())
    }

    /// The part that meets `length` elements from `first` on along `axis`.
    pub fn narrowed(&self, axis: usize, first: usize, length: usize) -> Self {
        let Some(&size) = self.shape.get(axis).filter(|&&size| size > 1 && length > 0) else { return self.clone() };
        let (mut shape, run) = (self.shape.clone(), strides(&self.shape)[axis]);
        shape[axis] = length;
        let rows = self.values.chunks(size * run).flat_map(|row| &row[first * run..(first + length) * run]);
        Self::new(shape, rows.copied().collect())
    }

    /// The coefficient that meets the same elements before a transpose, if its own values keep their order.
    pub fn before_transpose(&self, permutation: &[usize]) -> Option<Self> {
        if self.shape.is_empty() {
            return Some(self.clone());
        }
        require!(long_axes(&self.shape).iter().map(|&axis| permutation[axis]).is_sorted());
        Some(Self { shape: permuted(&self.shape, &inverse(permutation)), values: self.values.clone() })
    }

    /// The coefficient that meets the same elements after a reshape, if it then varies along one axis at most.
    pub fn reshaped(&self, from: &[usize], to: &[usize]) -> Option<Self> {
        let long = long_axes(&self.shape);
        let (Some(&first), Some(&last)) = (long.first(), long.last()) else { return Some(self.clone()) };
        require!(self.shape[first..=last] == from[first..=last] && !from.contains(&0));
        // Each value holds for `run` elements in a row, and the pattern repeats every `period`.
        let run = strides(from)[last];
        let period = run * self.values.len();
        let steps = strides(to);
        let holds_pattern =
            |&axis: &usize| run.is_multiple_of(steps[axis]) && (steps[axis] * to[axis]).is_multiple_of(period);
        let moved = (0..to.len()).find(holds_pattern)?;
        require!(to[moved] <= self.values.len().max(MAX_REPEATED_VALUES));
        let mut shape = vec![1; to.len()];
        shape[moved] = to[moved];
        Some(Self::new(shape, (0..to[moved]).map(|index| self.values[index * steps[moved] % period / run]).collect()))
    }

    /// Without leading axes of size one, which broadcasting supplies.
    pub fn tensor(&self) -> Tensor {
        let shape: Vec<_> = self.shape.iter().copied().skip_while(|&size| size == 1).collect();
        Tensor::new(shape, self.values.clone())
    }
}

/// How long a reshape may make a coefficient by repeating its values.
const MAX_REPEATED_VALUES: usize = 1 << 20;
