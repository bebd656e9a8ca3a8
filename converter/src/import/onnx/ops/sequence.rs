//! Sequences and optionals, which PyTorch exports for Python lists. They leave no ops of their own.

use quantize_graph::{Build, DType, Error, Result, Tensor, TensorType, ValueId, shape};

use super::Table;
use super::Translation::{Any, One};
use crate::import::builder::Builder;
use crate::import::compose::{MAX_UNROLLED_STEPS, chunks, concat, sizes, stack, unstack};
use crate::import::onnx::call::{Call, Item, required};

pub(super) const OPS: Table = &[
    ("ConcatFromSequence", One(concat_from_sequence)),
    ("Identity", Any(|_, call, _| first(call))),
    ("OptionalGetElement", Any(|_, call, _| first(call))),
    ("OptionalHasElement", One(has_element)),
    ("SequenceAt", One(|b, call| Ok(call.sequence(0)?[position(b, call, 1, 0)?]))),
    ("SequenceConstruct", Any(|_, call, _| sequence(call.inputs()?))),
    ("SequenceEmpty", Any(|_, call, _| call.int("dtype").and(sequence(Vec::new())))),
    ("SequenceErase", Any(|walker, call, _| erase(&walker.builder, call))),
    ("SequenceInsert", Any(|walker, call, _| insert(&walker.builder, call))),
    ("SequenceLength", One(|b, call| Ok(b.literal(Tensor::scalar(call.sequence(0)?.len() as i64))))),
    ("SplitToSequence", Any(|walker, call, _| sequence(split_to_sequence(&mut walker.builder, call)?))),
];

/// Each edit copies the sequence. A loop may add a tensor in every step.
const MAX_LENGTH: usize = MAX_UNROLLED_STEPS;

fn sequence(values: Vec<ValueId>) -> Result<Vec<Item>> {
    if values.len() > MAX_LENGTH {
        let length = values.len();
        return Err(Error::unsupported(format!("its sequence has {length} tensors; the limit is {MAX_LENGTH}")));
    }
    Ok(vec![Item::Sequence(values.into())])
}

fn first(call: &Call<'_>) -> Result<Vec<Item>> {
    Ok(vec![required(call.items.first(), "input")?.clone()])
}

fn has_element(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let present = call.items.first().is_some_and(|item| !matches!(item, Item::Absent));
    Ok(b.literal(Tensor::from_i64(TensorType::new(DType::Bool, []), [present.into()])))
}

/// The place that operand `index` names, by default the last. There are `extra` places past the end.
fn position(b: &Builder, call: &Call<'_>, index: usize, extra: i64) -> Result<usize> {
    let length = call.sequence(0)?.len() as i64;
    let given = call.known_scalar(b, index, "position")?.unwrap_or(length + extra - 1);
    match if given < 0 { given + length } else { given } {
        position if (0..length + extra).contains(&position) => Ok(position as usize),
        _ => Err(Error::model(format!("a sequence of {length} has no position {given}"))),
    }
}

fn insert(b: &Builder, call: &Call<'_>) -> Result<Vec<Item>> {
    let mut values = call.sequence(0)?.to_vec();
    values.insert(position(b, call, 2, 1)?, call.input(1)?);
    sequence(values)
}

fn erase(b: &Builder, call: &Call<'_>) -> Result<Vec<Item>> {
    let mut values = call.sequence(0)?.to_vec();
    values.remove(position(b, call, 1, 0)?);
    sequence(values)
}

fn concat_from_sequence(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (parts, axis) = (call.sequence(0)?, required(call.int("axis")?, "axis")?);
    if call.flag("new_axis", false)? {
        return stack(b, parts, axis);
    }
    let first = *required(parts.first(), "first tensor")?;
    concat(b, parts, shape::axis(axis, b.rank_of(first))?)
}

fn split_to_sequence(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    let (x, axis, keeps_axis) = (call.input(0)?, call.axis(b, 0)?, call.flag("keepdims", true)?);
    let length = b.shape_of(x)[axis];
    let lengths = match call.optional(1)? {
        None if !keeps_axis => return unstack(b, x, axis as i64),
        None => chunks(length, 1)?,
        Some(split) => match sizes(&b.known_integers(split, "split")?, "split")? {
            chunk if b.rank_of(split) == 0 => chunks(length, chunk[0])?,
            lengths => lengths,
        },
    };
    b.split(x, axis, &lengths)
}
