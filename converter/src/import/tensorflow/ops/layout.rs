//! The attributes that say how a kernel slides over `N` spatial axes.

use quantize_graph::{Error, Padding, Result, TensorType, ValueId, Window, shape};

use super::Node;
use crate::import::builder::Builder;
use crate::import::compose::{Margins, Sliding, sizes};
use crate::import::tensorflow::attributes::Attributes;

#[derive(Clone, Copy)]
pub(super) struct Layout<const N: usize> {
    is_channels_first: bool,
}

impl<const N: usize> Layout<N> {
    pub fn of(node: &Node<'_>) -> Result<Self> {
        let [last, first] = if N == 2 { ["NHWC", "NCHW"] } else { ["NDHWC", "NCDHW"] };
        Ok(Self { is_channels_first: node.choice("data_format", &[(last, false), (first, true)])? })
    }

    /// Runs `apply` on `x` with its channels last, and gives the result in the node's own layout.
    pub fn around(
        self,
        b: &mut Builder,
        x: ValueId,
        apply: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        if !self.is_channels_first {
            return apply(b, x);
        }
        let x = b.relayout(x, &self.order())?;
        let result = apply(b, x)?;
        b.relayout(result, &shape::inverse(&self.order()))
    }

    /// Takes one item an axis apart, into those of the spatial axes and those of the batch and the channels.
    pub fn split<T: Copy>(self, items: &[T], what: &str) -> Result<([T; N], [T; 2])> {
        if items.len() != N + 2 {
            return Err(Error::model(format!("its {what} has {} entries, not {}", items.len(), N + 2)));
        }
        let items = shape::permuted(items, &self.order());
        Ok((std::array::from_fn(|axis| items[axis + 1]), [items[0], items[N + 1]]))
    }

    /// The spatial part of strides, dilations or a kernel's size.
    pub fn steps(self, steps: &[usize], what: &str) -> Result<[usize; N]> {
        if !steps.iter().all(|step| (1..=TensorType::MAX_ELEMENTS).contains(step)) {
            return Err(Error::model(format!("attribute {what} is {steps:?}, which is out of range")));
        }
        match self.split(steps, what)? {
            (spatial, [1, 1]) => Ok(spatial),
            _ => Err(Error::unsupported(format!("its {what} {steps:?} reach across the batch or the channels"))),
        }
    }

    /// The same of an attribute, which is all ones when it is absent.
    pub fn attribute(self, node: &Node<'_>, name: &str) -> Result<[usize; N]> {
        self.steps(&node.or(name, vec![1; N + 2])?, name)
    }

    fn order(self) -> Vec<usize> {
        if self.is_channels_first { [0].into_iter().chain(2..N + 2).chain([1]).collect() } else { (0..N + 2).collect() }
    }
}

impl Layout<2> {
    pub fn sliding(self, node: &Node<'_>) -> Result<Sliding> {
        let (stride, dilation) = (self.attribute(node, "strides")?, self.attribute(node, "dilations")?);
        Ok(Sliding { stride, dilation, margins: self.margins(node)? })
    }

    fn margins(self, node: &Node<'_>) -> Result<Margins> {
        if node.required::<&str>("padding")? != "EXPLICIT" {
            return implicit_margins(node);
        }
        let amounts = sizes(&node.required::<Vec<i64>>("explicit_paddings")?, "padding")?;
        match self.split(amounts.as_chunks().0, "explicit_paddings")? {
            (spatial, [[0, 0], [0, 0]]) => Ok(Margins::Explicit(spatial)),
            _ => Err(Error::unsupported("it pads the batch or the channels")),
        }
    }
}

pub(super) fn implicit_margins(node: &Node<'_>) -> Result<Margins> {
    node.choice("padding", &[("VALID", Margins::VALID), ("SAME", Margins::Same)])
}

/// The pixels that `sliding` adds before and after the rows and the columns of an image.
pub(super) fn amounts(sliding: Sliding, image: [usize; 2], kernel: [usize; 2]) -> Result<[[usize; 2]; 2]> {
    let Sliding { stride, dilation, margins } = sliding;
    match margins {
        _ if kernel.contains(&0) => Err(Error::model("its kernel is empty")),
        Margins::Explicit(amounts) => Ok(amounts),
        Margins::Same => Ok(Window { stride, dilation, padding: Padding::Same }.amounts(image, kernel)),
    }
}
