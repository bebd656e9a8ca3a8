//! What a chain of reshapes, transposes and slices does to a tensor, as one strided view of it.

use itertools::Itertools;
use quantize_graph::shape::{inverse, permuted, strides};
use quantize_graph::{Build, Node, Op, Result, ValueId};

use crate::matching::require;

/// Element `[i, j, …]` is the viewed tensor's element number `offset + i · stride₀ + j · stride₁ + …`.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub offset: usize,
    pub axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis {
    pub size: usize,
    /// It means nothing where the size is one.
    pub stride: usize,
}

/// A view as a reshape, a slice and a transpose, none with more axes than the view.
pub struct Spelling {
    shape: Vec<usize>,
    begin: Vec<usize>,
    size: Vec<usize>,
    permutation: Vec<usize>,
}

impl View {
    pub fn whole(shape: &[usize]) -> Self {
        let axes = shape.iter().zip(strides(shape)).map(|(&size, stride)| Axis { size, stride });
        Self { offset: 0, axes: axes.collect() }
    }

    /// Whether a view can follow `node`.
    pub fn can_follow(node: &Node) -> bool {
        matches!(node.op, Op::Reshape { .. } | Op::Transpose { .. } | Op::Slice { .. } | Op::Split { .. })
    }

    /// The view that `result` of `node` is, if this is that of its operand.
    pub fn through(&self, node: &Node, result: ValueId) -> Option<Self> {
        let mut view = self.clone();
        match &node.op {
            Op::Reshape { shape } => return self.reshaped(shape),
            Op::Transpose { permutation } => return Some(self.transposed(permutation)),
            Op::Slice { begin, size, step } => {
                (0..begin.len()).for_each(|axis| view.narrow(axis, begin[axis], size[axis], step[axis]));
            }
            Op::Split { axis, sizes } => {
                let part = node.outputs.iter().position(|&output| output == result)?;
                view.narrow(*axis, sizes[..part].iter().sum(), sizes[part], 1);
            }
            _ => return None,
        }
        Some(view)
    }

    fn narrow(&mut self, axis: usize, first: usize, size: usize, step: usize) {
        let stride = self.axes[axis].stride;
        self.offset += first * stride;
        self.axes[axis] = Axis { size, stride: stride * step };
    }

    pub fn transposed(&self, permutation: &[usize]) -> Self {
        Self { offset: self.offset, axes: permuted(&self.axes, permutation) }
    }

    /// Absent if it joins axes that are not neighbours in the viewed tensor.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        require!(!shape.contains(&0));
        let join = |outer: Axis, inner: Axis| match outer.stride == inner.size * inner.stride {
            true => Ok(Axis { size: outer.size * inner.size, stride: inner.stride }),
            false => Err((outer, inner)),
        };
        let mut runs = self.axes.iter().copied().filter(|axis| axis.size > 1).coalesce(join);
        let mut left = Axis { size: 1, stride: 0 };
        let mut axes = Vec::new();
        for &size in shape {
            if left.size == 1 && size > 1 {
                left = runs.next()?;
            }
            require!(left.size.is_multiple_of(size));
            left.size /= size;
            axes.push(Axis { size, stride: left.size * left.stride });
        }
        Some(Self { offset: self.offset, axes })
    }

    /// For a viewed tensor of so many `elements`. Absent if the view skips elements along its innermost axis.
    pub fn spelling(&self, elements: usize) -> Option<Spelling> {
        let stride_of = |&axis: &usize| if self.axes[axis].size > 1 { self.axes[axis].stride } else { elements };
        let order = (0..self.axes.len()).sorted_by_key(|axis| std::cmp::Reverse(stride_of(axis))).collect_vec();
        let mut spelling =
            Spelling { shape: Vec::new(), begin: Vec::new(), size: Vec::new(), permutation: inverse(&order) };
        let mut span = elements;
        for axis in &order {
            let (stride, size) = (stride_of(axis), self.axes[*axis].size);
            require!(stride > 0 && span.is_multiple_of(stride));
            let first = self.offset % span / stride;
            require!(first + size <= span / stride);
            spelling.shape.push(span / stride);
            spelling.begin.push(first);
            spelling.size.push(size);
            span = stride;
        }
        (span == 1).then_some(spelling)
    }
}

impl Spelling {
    pub fn add(&self, builder: &mut impl Build, x: ValueId) -> Result<ValueId> {
        let whole = builder.reshape(x, &self.shape)?;
        let part = builder.slice(whole, &self.begin, &self.size)?;
        builder.transpose(part, &self.permutation)
    }
}
