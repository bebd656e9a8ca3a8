//! Moves between the channels of a channels-first image and blocks of its pixels.

use quantize_graph::{Build, Op, Result, ValueId};

use super::{dimensions, with_channels_last};
use crate::import::builder::Builder;

/// Reads each pixel's depth as a matrix of `rows` rows, and transposes that.
fn transpose_depth(b: &mut Builder, x: ValueId, rows: usize) -> Result<ValueId> {
    let [batch, height, width, depth] = dimensions(b, x)?;
    if rows <= 1 || rows == depth {
        return Ok(x);
    }
    let matrices = b.reshape(x, &[batch, height * width, rows, depth / rows])?;
    b.transpose(matrices, &[0, 1, 3, 2]).and_then(|x| b.reshape(x, &[batch, height, width, depth]))
}

/// `is_channel_major` says that the pixels of a block are neighbours in the depth, as in PyTorch, rather than the channels.
pub(crate) fn depth_to_space(b: &mut Builder, x: ValueId, block: usize, is_channel_major: bool) -> Result<ValueId> {
    let [_, depth, _, _] = dimensions(b, x)?;
    with_channels_last(b, x, |b, x| {
        let x = if is_channel_major { transpose_depth(b, x, depth / (block * block))? } else { x };
        b.add(Op::DepthToSpace { block }, &[x])
    })
}

pub(crate) fn space_to_depth(b: &mut Builder, x: ValueId, block: usize, is_channel_major: bool) -> Result<ValueId> {
    with_channels_last(b, x, |b, x| {
        let deep = b.add(Op::SpaceToDepth { block }, &[x])?;
        if is_channel_major { transpose_depth(b, deep, block * block) } else { Ok(deep) }
    })
}
