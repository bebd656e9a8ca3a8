//! Python's numbers: the sizes of tensors, arithmetic on them, and the export's assertions.

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Result};

use super::Translation::{Mixed, Nothing};
use super::{Given, Table, number};
use crate::import::builder::Builder;
use crate::import::torch::call::{Call, Number, Operand};
use crate::import::torch::expression::apply;

pub(super) const OPS: Table = &[
    ("_assert_async", Nothing),
    ("_assert_scalar", Mixed(assert_scalar)),
    ("_assert_tensor_metadata", Nothing),
    ("_local_scalar_dense", Mixed(item)),
    ("_print", Nothing),
    ("item", Mixed(item)),
    ("sym_constrain_range", Nothing),
    ("sym_constrain_range_for_size", Nothing),
    ("sym_numel", Mixed(|b, call| Ok(vec![size(b.type_of(call.x()?).elements())]))),
    ("sym_size", Mixed(|b, call| Ok(vec![size(b.shape_of(call.x()?)[call.axis(b, 0)?])]))),
];

const GIVE_TRUTH: [&str; 10] = ["eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "not_", "sym_not"];
const GIVE_FLOATS: [&str; 5] = ["truediv", "sym_float", "sqrt", "_sym_sqrt", "sym_sqrt"];
const GIVE_INTEGERS: [&str; 5] = ["trunc", "floor", "ceil", "round", "sym_int"];

fn size(size: usize) -> Given {
    number(Number::Int(size as i64))
}

pub(super) fn is_python_function(name: &str) -> bool {
    ["_operator.", "math.", "builtins.", "torch."].iter().any(|module| name.starts_with(module))
}

pub(super) fn python_function(call: &Call<'_>) -> Result<Given> {
    let name = call.node.target.rsplit('.').next().unwrap_or_default();
    let operands = (0..call.operands.len()).flat_map(|place| call.at(place).items()).map(Operand::number);
    let operands: Option<Vec<_>> = operands.collect();
    let operands = operands.ok_or_else(|| Error::unsupported("it computes in Python on a number from a tensor"))?;
    let result = apply(name, &operands.iter().map(|operand| operand.real()).collect_vec())
        .ok_or_else(|| Error::unsupported(""))?;
    let has_float = operands.iter().any(|operand| matches!(operand, Number::Float(_))) || result.fract() != 0.0;
    Ok(number(match name {
        _ if GIVE_TRUTH.contains(&name) => Number::Bool(result != 0.0),
        _ if GIVE_FLOATS.contains(&name) || (has_float && !GIVE_INTEGERS.contains(&name)) => Number::Float(result),
        _ => Number::Int(result as i64),
    }))
}

/// A number that only the running model knows stays a tensor.
fn item(b: &mut Builder, call: &Call<'_>) -> Result<Vec<Given>> {
    let scalar = b.reshape(call.x()?, &[])?;
    Ok(vec![match b.constant_of(scalar) {
        None => Given::Tensor(scalar),
        Some(known) if known.dtype().is_float() => number(Number::Float(known.to_f32()[0].into())),
        Some(known) if known.dtype() == DType::Bool => number(Number::Bool(known.to_i64()[0] != 0)),
        Some(known) => number(Number::Int(known.to_i64()[0])),
    }])
}

fn assert_scalar(_: &mut Builder, call: &Call<'_>) -> Result<Vec<Given>> {
    let message = call.text("assert_msg")?.unwrap_or_default();
    match call.at(0).number() {
        Some(truth) if truth.real() == 0.0 => {
            Err(Error::options(format!("the export does not hold for these shapes: {message}"))
                .help("export the model again, with an example of the shapes that you want"))
        }
        _ => Ok(Vec::new()),
    }
}
