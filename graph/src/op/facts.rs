//! The words of the table of facts, and the questions that it answers.

use std::ops::Range;

use crate::{DType, Op};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScaleRule {
    /// The kernel rescales, so the output may have any scale.
    Free,
    /// The kernel copies or compares raw integers: all real operands and outputs share one scale.
    Shared,
    /// The kernel assumes this output scale and zero point.
    Fixed(f32, i32),
}

pub(super) struct Facts {
    pub operands: Operands,
    pub values: Values,
    /// For int8. What is fixed there is fixed in int16 too, to span −1..1.
    pub scale: ScaleRule,
    pub arithmetic: Arithmetic,
    pub layout: Layout,
}

/// A condition counts as indices: it says where data goes.
#[derive(Clone, Copy)]
pub(super) enum Operands {
    Data(usize),
    OneOrMore,
    /// One of each.
    DataThenIndices,
    /// With this many operands of data.
    IndicesThenData(usize),
    /// `(x, weights, bias)`, with the axis of the weights that counts output channels.
    Weighted(usize),
}

#[derive(Clone, Copy)]
pub(super) enum Arithmetic {
    /// Moving data counts as none.
    Nothing,
    /// So many operations for each element of the result.
    PerResult(u64),
    /// One for each element of the first operand.
    PerOperand,
    ScaleAndShift,
    /// Each element of the result meets one channel's weights.
    Layer,
    /// Each element that is read meets the kernel, not each that is made.
    TransposedLayer,
    /// Each unit has four gates, which meet the input and the state.
    Gates,
    Fourier,
    MatrixProduct {
        transpose_a: bool,
    },
}

impl Arithmetic {
    pub fn window([height, width]: [usize; 2]) -> Self {
        Self::PerResult((height as u64).saturating_mul(width as u64))
    }
}

/// Whether a transpose can cross the op. [`Layout::Own`] is always right, and at worst costs a transpose.
#[derive(Clone, Copy)]
pub(super) enum Layout {
    /// It treats all axes alike.
    Any,
    /// Its attributes name axes, and [`Op::permuted`] renumbers them.
    Axes,
    Own,
}

/// Where the real elements of a result come from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Values {
    /// They are copies, or padding, whatever their values.
    Moved,
    /// They are copies, chosen by their values.
    Picked,
    /// They are real numbers cut into whole ones, so the result jumps.
    Rounded,
    Computed,
}

impl Op {
    /// How many operands it takes, where it is `given` so many.
    pub(super) fn operand_count(&self, given: usize) -> usize {
        match self.facts().operands {
            Operands::Data(count) => count,
            Operands::OneOrMore => given.max(1),
            Operands::DataThenIndices => 2,
            Operands::IndicesThenData(count) => 1 + count,
            Operands::Weighted(_) => 3,
        }
    }

    /// The positions, among `count` operands, of those that are neither indices nor weights. The first picks the kernel.
    pub fn data_operands(&self, count: usize) -> Range<usize> {
        match self.facts().operands {
            Operands::Data(_) | Operands::OneOrMore => 0..count,
            Operands::DataThenIndices | Operands::Weighted(_) => 0..1,
            Operands::IndicesThenData(_) => 1..count,
        }
    }

    /// What it demands of the scales around it, for activations of `dtype`, which is int8 or int16.
    pub fn scale_rule(&self, dtype: DType) -> ScaleRule {
        match self.facts().scale {
            ScaleRule::Fixed(..) if dtype == DType::I16 => ScaleRule::Fixed(1.0 / 32768.0, 0),
            rule => rule,
        }
    }

    /// For an op that takes `(x, weights, bias)`, the axis of the weights that counts output channels.
    pub fn weight_axis(&self) -> Option<usize> {
        match self.facts().operands {
            Operands::Weighted(axis) => Some(axis),
            _ => None,
        }
    }

    /// Whether it is a loop's end or start, or a branch. Those have no kernel: they say when others run.
    pub fn steers(&self) -> bool {
        matches!(self, Self::LoopStart | Self::LoopEnd { .. } | Self::If)
    }

    /// Whether the op copies real elements without looking at them.
    pub fn only_moves(&self) -> bool {
        self.facts().values == Values::Moved
    }

    /// Whether each real output element is a copy of an operand's element, or padding.
    pub fn only_picks(&self) -> bool {
        matches!(self.facts().values, Values::Moved | Values::Picked)
    }

    /// Whether it cuts real numbers into whole ones, so that its result jumps.
    pub fn rounds_to_whole(&self) -> bool {
        self.facts().values == Values::Rounded
    }
}
