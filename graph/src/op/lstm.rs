//! The positions of the operands of [`Op::Lstm`](crate::Op::Lstm). The sequence comes first.

use std::ops::Range;

pub const GATES: usize = 4;
pub const INPUT_WEIGHTS: Range<usize> = 1..5;
pub const STATE_WEIGHTS: Range<usize> = 5..9;
pub const BIASES: Range<usize> = 9..13;
pub const HIDDEN: usize = 13;
pub const CELL: usize = 14;
pub const OPERANDS: usize = 15;
