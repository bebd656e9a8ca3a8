//! What a chain of reshapes and transposes does to the order of elements.

use std::cmp::Reverse;

use itertools::Itertools;
use quantize_graph::shape::{inverse, permuted};

use crate::matching::require;

/// `size` steps through the source tensor, `stride` elements each.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Loop {
    size: usize,
    stride: usize,
}

/// The fewest nested loops, outermost first, that visit the source's elements in their new order.
/// A reshape changes nothing here.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Shuffle(Vec<Loop>);

impl Shuffle {
    fn new(loops: impl IntoIterator<Item = Loop>) -> Self {
        let join = |outer: Loop, inner: Loop| {
            let are_one = outer.stride == inner.stride * inner.size;
            if are_one { Ok(Loop { size: outer.size * inner.size, ..inner }) } else { Err((outer, inner)) }
        };
        Self(loops.into_iter().filter(|each| each.size != 1).coalesce(join).collect())
    }

    /// What a transpose does to a tensor of `shape`.
    pub fn of(shape: &[usize], permutation: &[usize]) -> Option<Self> {
        require!(!shape.contains(&0));
        Self::new([Loop { size: shape.iter().product(), stride: 1 }]).then(shape, permutation)
    }

    /// This, then a reshape to `shape`, then a transpose.
    pub fn then(&self, shape: &[usize], permutation: &[usize]) -> Option<Self> {
        Some(Self::new(permuted(&self.along(shape)?, permutation).into_iter().flat_map(|axis| axis.0)))
    }

    /// The loops that make up each axis of `shape`, if the axes begin and end where loops can be cut.
    pub fn along(&self, shape: &[usize]) -> Option<Vec<Self>> {
        let mut unused = self.0.iter().rev().copied().collect_vec();
        let mut take = |mut wanted: usize| {
            let mut taken = Vec::new();
            while wanted > 1 {
                let mut next = unused.pop()?;
                if !wanted.is_multiple_of(next.size) {
                    require!(next.size.is_multiple_of(wanted));
                    let rest = next.size / wanted;
                    unused.push(Loop { size: rest, ..next });
                    next = Loop { size: wanted, stride: next.stride * rest };
                }
                wanted /= next.size;
                taken.push(next);
            }
            Some(Self(taken))
        };
        shape.iter().map(|&size| take(size)).collect()
    }

    /// How many axes the smallest transpose that does the same has.
    pub fn rank(&self) -> usize {
        self.0.len()
    }

    /// The distance in the source between steps of the outermost loop.
    pub fn stride(&self) -> Option<usize> {
        self.0.first().map(|outermost| outermost.stride)
    }

    /// What happens within each row of `length` elements, if no element leaves its row.
    pub fn within_rows(&self, length: usize) -> Option<Self> {
        let elements: usize = self.0.iter().map(|each| each.size).product();
        let [rows, row] = <[Self; 2]>::try_from(self.along(&[elements / length, length])?).ok()?;
        (rows.rank() == 0 || (rows.rank() == 1 && rows.stride() == Some(length))).then_some(row)
    }

    /// The shape to give the source, and the transpose of it that does the same.
    pub fn as_transpose(&self) -> (Vec<usize>, Vec<usize>) {
        let in_source = (0..self.rank()).sorted_by_key(|&index| Reverse(self.0[index].stride)).collect_vec();
        (in_source.iter().map(|&index| self.0[index].size).collect(), inverse(&in_source))
    }
}
