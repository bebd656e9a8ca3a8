//! Operators that make a tensor from numbers.

use quantize_graph::{Binary, Build, DType, Error, Result, Tensor, ValueId};

use super::Translation::One;
use super::{Table, times};
use crate::import::builder::Builder;
use crate::import::compose::{band_mask, range, sizes, table_size};
use crate::import::torch::call::{Call, Number, Operand, required};

pub(super) const OPS: Table = &[
    ("arange", One(arange)),
    ("empty", One(|b, call| filled(b, call, &ZERO))),
    ("empty_like", One(|b, call| filled(b, call, &ZERO))),
    ("empty_permuted", One(|b, call| filled(b, call, &ZERO))),
    ("empty_strided", One(|b, call| filled(b, call, &ZERO))),
    ("eye", One(eye)),
    ("fill", One(|b, call| filled(b, call, call.named("value")))),
    ("full", One(|b, call| filled(b, call, call.named("fill_value")))),
    ("full_like", One(|b, call| filled(b, call, call.named("fill_value")))),
    ("linspace", One(linspace)),
    ("new_empty", One(|b, call| filled(b, call, &ZERO))),
    ("new_full", One(|b, call| filled(b, call, call.named("fill_value")))),
    ("new_ones", One(|b, call| filled(b, call, &ONE))),
    ("new_zeros", One(|b, call| filled(b, call, &ZERO))),
    ("ones", One(|b, call| filled(b, call, &ONE))),
    ("ones_like", One(|b, call| filled(b, call, &ONE))),
    ("rand", One(|b, call| wanted_shape(b, call).and_then(|shape| b.noise(false, shape)))),
    ("rand_like", One(|b, call| wanted_shape(b, call).and_then(|shape| b.noise(false, shape)))),
    ("randn", One(|b, call| wanted_shape(b, call).and_then(|shape| b.noise(true, shape)))),
    ("randn_like", One(|b, call| wanted_shape(b, call).and_then(|shape| b.noise(true, shape)))),
    ("scalar_tensor", One(|b, call| call.promoted(b, 0))),
    ("zero", One(|b, call| filled(b, call, &ZERO))),
    ("zeros", One(|b, call| filled(b, call, &ZERO))),
    ("zeros_like", One(|b, call| filled(b, call, &ZERO))),
];

const ZERO: Operand<'static> = Operand::Number(Number::Int(0));
const ONE: Operand<'static> = Operand::Number(Number::Int(1));

/// `size`, or else that of the first argument.
fn wanted_shape(b: &Builder, call: &Call<'_>) -> Result<Vec<usize>> {
    let like = call.optional_tensor("self")?;
    call.named("stride|physical_layout");
    call.ints("size")?.map_or_else(|| Ok(b.shape_of(required(like, "size")?)), |size| sizes(&size, "size"))
}

fn filled(b: &mut Builder, call: &Call<'_>, filler: &Operand<'_>) -> Result<ValueId> {
    let shape = wanted_shape(b, call)?;
    let element = filler.as_type(b, call.dtype()?)?;
    b.broadcast_to(element, &shape)
}

fn arange(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let bound = |name, default| match call.named(name) {
        Operand::None => required(default, name),
        given => given.number().ok_or_else(|| Error::unsupported(format!("its {name} is computed at run time"))),
    };
    let bounds = [bound("start", Some(Number::Int(0)))?, bound("end", None)?, bound("step", Some(Number::Int(1)))?];
    if bounds.iter().all(|bound| matches!(bound, Number::Int(_))) {
        let [start, end, step] = bounds.map(|bound| bound.tensor(DType::I64));
        return range(b, &start, &end, &step).and_then(|numbers| b.cast(numbers, call.dtype()?));
    }
    // In float32, a bound such as 0.3 could gain or lose an element.
    let [start, end, step] = bounds.map(Number::real);
    let count = Tensor::from_f64(DType::I64, [], [((end - start) / step).ceil()]);
    let places =
        range(b, &Tensor::scalar(0i64), &count, &Tensor::scalar(1i64)).and_then(|places| b.cast(places, DType::F32))?;
    let numbers = times(b, places, step).and_then(|steps| b.binary_number(Binary::Add, steps, start))?;
    b.cast(numbers, call.dtype()?)
}

fn linspace(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (start, end) = (required(call.float("start")?, "start")?, required(call.float("end")?, "end")?);
    let count = table_size(&[call.count("steps", None)?])?;
    let numbers = (0..count).map(|place| start + (end - start) * place as f64 / (count - 1).max(1) as f64);
    Ok(b.literal(Tensor::from_f64(call.dtype()?, [count], numbers)))
}

fn eye(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let rows = call.count("n", None)?;
    band_mask(b, [rows, call.count("m", Some(rows))?], [Some(0); 2])
        .and_then(|diagonal| b.cast(diagonal, call.dtype()?))
}
