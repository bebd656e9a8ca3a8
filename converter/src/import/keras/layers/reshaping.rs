//! Layers that move data.

use quantize_graph::{Build, Error, Op, PadMode, Result, ValueId};

use super::image::{channels_last_order, spatial_axes};
use crate::import::compose::{expand_dims, reshape_inferring};
use crate::import::keras::call::Call;
use crate::import::keras::kind::Kind;

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["Reshape"], reshape),
    Kind::new(&["Flatten"], flatten),
    Kind::new(&["Permute"], permute),
    Kind::new(&["RepeatVector"], repeat_vector),
    Kind::new(&["ZeroPadding1D", "ZeroPadding2D", "ZeroPadding3D"], zero_padding),
    Kind::new(&["Cropping1D", "Cropping2D", "Cropping3D"], cropping),
];

fn reshape(call: &mut Call) -> Result<ValueId> {
    let x = call.elements()?;
    let shape = [vec![call.length(x, 0)? as i64], call.integers("target_shape")?].concat();
    reshape_inferring(call, x, &shape)
}

fn flatten(call: &mut Call) -> Result<ValueId> {
    let x = call.elements()?;
    let (batch, ordered) = (call.length(x, 0)?, call.transpose(x, &channels_last_order(call, x)?)?);
    reshape_inferring(call, ordered, &[batch as i64, -1])
}

fn permute(call: &mut Call) -> Result<ValueId> {
    let x = call.elements()?;
    call.transpose(x, &[vec![0], call.sizes("dims")?].concat())
}

fn repeat_vector(call: &mut Call) -> Result<ValueId> {
    let x = call.elements()?;
    let once = expand_dims(call, x, 1)?;
    call.add(Op::Tile { multiples: vec![1, call.size("n")?, 1] }, &[once])
}

fn zero_padding(call: &mut Call) -> Result<ValueId> {
    let x = call.elements()?;
    call.pad(x, &amounts(call, "padding", x)?, PadMode::Constant(0.0))
}

fn cropping(call: &mut Call) -> Result<ValueId> {
    let x = call.elements()?;
    let (amounts, shape) = (amounts(call, "cropping", x)?, call.shape_of(x));
    let left =
        |(size, [before, after]): (&usize, &[usize; 2])| size.checked_sub(before + after).filter(|&left| left > 0);
    let size: Option<Vec<_>> = shape.iter().zip(&amounts).map(left).collect();
    let size = size.ok_or_else(|| Error::model(format!("it crops away all of a tensor of shape {shape:?}")))?;
    call.slice(x, &amounts.iter().map(|[before, _]| *before).collect::<Vec<_>>(), &size)
}

/// Elements before and after each axis of `x`, from an option that gives them for the spatial axes.
fn amounts(call: &Call, option: &'static str, x: ValueId) -> Result<Vec<[usize; 2]>> {
    let (axes, sizes) = (spatial_axes(call, x)?, call.sizes(option)?);
    if sizes.len() != 2 * axes.len() {
        return Err(call.refusal(option));
    }
    let mut amounts = vec![[0, 0]; call.rank_of(x)];
    for (axis, &pair) in axes.into_iter().zip(sizes.as_chunks().0) {
        amounts[axis] = pair;
    }
    Ok(amounts)
}
