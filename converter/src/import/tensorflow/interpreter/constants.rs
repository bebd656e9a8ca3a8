//! `Const` nodes, and the ops that only pass on what they are given.

use std::collections::HashMap;

use quantize_graph::{Build, Error, Result, ValueId};
use quantize_schemas::tensorflow::{DataType, TensorProto};

use super::rules::Rule::Structure;
use super::rules::Rules;
use super::{Call, Datum, Interpreter};
use crate::import::builder::Builder;
use crate::import::tensorflow::attributes::Attributes;
use crate::import::tensorflow::tensor::{complex_parts, filled, from_raw, listed, stored_type};

/// A short list of values stands for a tensor of any size. This much is spelled out, in all.
const MAX_FILLED_BYTES: usize = 1 << 29;
/// A larger tensor of one value stays a broadcast, so that the converted model stays small too.
const MAX_SPLAT_BYTES: usize = 1 << 24;

pub(super) const RULES: Rules = &[
    ("Const", Structure(constant)),
    (
        "Identity RefIdentity Snapshot StopGradient PreventGradient CheckNumerics EnsureShape GuaranteeConst Print \
         PlaceholderWithDefault LoopCond",
        Structure(|_, call| Ok(vec![call.operand(0)?.clone()])),
    ),
    ("IdentityN", Structure(|_, call| Ok(call.operands.clone()))),
    ("NoOp Assert PrintV2 DisableCopyOnRead", Structure(|_, _| Ok(Vec::new()))),
    // One that the interface feeds is replaced, like any tensor at which the model is cut.
    (
        "Placeholder PlaceholderV2",
        Structure(|_, call| {
            Err(Error::options("the outputs need a placeholder that is not an input of the signature")
                .help(format!("make it an input with --input {}", call.def.name)))
        }),
    ),
];

#[derive(Default)]
pub(super) struct Constants {
    /// Each is made once, however often its function runs.
    made: HashMap<*const TensorProto, ValueId>,
    filled_bytes: usize,
}

fn constant<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    let proto: &TensorProto = call.def.required("value")?;
    if proto.dtype() == DataType::DtString {
        return Ok(vec![Datum::Strings(&proto.string_val)]);
    }
    if proto.dtype() == DataType::DtComplex64 {
        return Ok(vec![Datum::Complex(complex_parts(proto)?.map(|part| run.builder.literal(part)))]);
    }
    let Interpreter { builder, constants, .. } = run;
    let value = match constants.made.get(&std::ptr::from_ref(proto)) {
        Some(value) => *value,
        None => builder.within(call.trace, |builder| Ok(constants.make(builder, proto)))??,
    };
    constants.made.insert(proto, value);
    Ok(vec![Datum::Tensor(value)])
}

impl Constants {
    fn make(&mut self, b: &mut Builder, proto: &TensorProto) -> Result<ValueId> {
        let ty = stored_type(proto.dtype, proto.tensor_shape.as_ref())?;
        if !proto.tensor_content.is_empty() {
            return Ok(b.literal(from_raw(proto.dtype, ty, proto.tensor_content.clone())?));
        }
        let values = listed(proto)?;
        if values.elements() == 1 && ty.bytes() > MAX_SPLAT_BYTES {
            let value = b.literal(values.reshaped([]));
            return b.broadcast_to(value, &ty.shape);
        }
        self.filled_bytes += ty.bytes().saturating_sub(values.ty().bytes());
        if self.filled_bytes > MAX_FILLED_BYTES {
            let (filled, limit) = (self.filled_bytes.div_ceil(1 << 20), MAX_FILLED_BYTES >> 20);
            return Err(Error::model(format!(
                "the graph's constants repeat values to fill {filled} MiB; the limit is {limit} MiB"
            )));
        }
        Ok(b.literal(filled(&values, ty)?))
    }
}
