//! Arithmetic, comparisons, reductions and products.

use quantize_graph::{Binary, Build, Comparison, DType, Op, Reduction, Result, Tensor, Unary, ValueId};

use crate::import::compose::{self, expand_dims};
use crate::import::keras::call::{Call, INPUT};
use crate::import::keras::kind::{Kind, Masking};
use crate::import::keras::layers::merging::{factors, promoted};
use crate::import::keras::version::Habit;

const SECOND: &str = "1|y|x2|b";
const KEEP_DIMS: &str = "keepdims|keep_dims";

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["ops.Add", "tf.__operators__.add", "tf.math.add"], |call| binary(call, Binary::Add)),
    Kind::new(&["ops.Subtract", "tf.math.subtract"], |call| binary(call, Binary::Sub)),
    Kind::new(&["ops.Multiply", "tf.math.multiply"], |call| binary(call, Binary::Mul)),
    Kind::new(&["ops.Divide", "ops.TrueDivide", "tf.math.divide", "tf.math.truediv", "tf.realdiv"], divide),
    Kind::new(&["ops.FloorDivide", "tf.compat.v1.floor_div", "tf.math.floordiv"], floor_divide),
    Kind::new(&["ops.Mod", "tf.math.floormod"], |call| binary(call, Binary::FloorMod)),
    Kind::new(&["ops.Power", "tf.math.pow"], |call| binary(call, Binary::Pow)),
    Kind::new(&["ops.Maximum", "tf.math.maximum"], |call| binary(call, Binary::Maximum)),
    Kind::new(&["ops.Minimum", "tf.math.minimum"], |call| binary(call, Binary::Minimum)),
    Kind::new(&["tf.math.squared_difference"], |call| binary(call, Binary::SquaredDifference)),
    Kind::new(&["ops.LogicalAnd", "tf.math.logical_and"], |call| binary(call, Binary::LogicalAnd)),
    Kind::new(&["ops.LogicalOr", "tf.math.logical_or"], |call| binary(call, Binary::LogicalOr)),
    Kind::new(&["ops.Equal", "tf.math.equal", "tf.__operators__.eq"], |call| compare(call, Comparison::Equal)),
    Kind::new(&["ops.NotEqual", "tf.math.not_equal", "tf.__operators__.ne"], |call| {
        compare(call, Comparison::NotEqual)
    }),
    Kind::new(&["ops.Less", "tf.math.less"], |call| compare(call, Comparison::Less)),
    Kind::new(&["ops.LessEqual", "tf.math.less_equal"], |call| compare(call, Comparison::LessEqual)),
    Kind::new(&["ops.Greater", "tf.math.greater"], |call| compare(call, Comparison::Greater)),
    Kind::new(&["ops.GreaterEqual", "tf.math.greater_equal"], |call| compare(call, Comparison::GreaterEqual)),
    Kind::new(&["ops.Where", "tf.where"], select),
    Kind::new(&["ops.Abs", "ops.Absolute", "tf.math.abs"], |call| keeping_type(call, Unary::Abs)),
    Kind::new(&["ops.Negative", "tf.math.negative"], |call| keeping_type(call, Unary::Neg)),
    Kind::new(&["ops.Sign", "tf.math.sign"], |call| keeping_type(call, Unary::Sign)),
    Kind::new(&["ops.Square", "tf.math.square"], |call| keeping_type(call, Unary::Square)),
    Kind::new(&["ops.LogicalNot", "tf.math.logical_not"], |call| keeping_type(call, Unary::LogicalNot)),
    Kind::new(&["ops.Sqrt", "tf.math.sqrt"], |call| unary(call, Unary::Sqrt)),
    Kind::new(&["ops.Rsqrt", "tf.math.rsqrt"], |call| unary(call, Unary::Rsqrt)),
    Kind::new(&["ops.Exp", "tf.math.exp"], |call| unary(call, Unary::Exp)),
    Kind::new(&["ops.Log", "tf.math.log"], |call| unary(call, Unary::Log)),
    Kind::new(&["ops.Sin", "tf.math.sin"], |call| unary(call, Unary::Sin)),
    Kind::new(&["ops.Cos", "tf.math.cos"], |call| unary(call, Unary::Cos)),
    Kind::new(&["ops.Tanh", "tf.math.tanh"], |call| unary(call, Unary::Tanh)),
    Kind::new(&["ops.Erf", "tf.math.erf"], |call| unary(call, Unary::Erf)),
    Kind::new(&["ops.Erfc", "tf.math.erfc"], |call| unary(call, Unary::Erfc)),
    Kind::new(&["ops.Log1p", "tf.math.log1p"], |call| unary(call, Unary::Log1p)),
    Kind::new(&["ops.Expm1", "tf.math.expm1"], |call| unary(call, Unary::Expm1)),
    Kind::new(&["ops.Sinh", "tf.math.sinh"], |call| unary(call, Unary::Sinh)),
    Kind::new(&["ops.Arcsinh", "tf.math.asinh"], |call| unary(call, Unary::Asinh)),
    Kind::new(&["ops.Arccosh", "tf.math.acosh"], |call| unary(call, Unary::Acosh)),
    Kind::new(&["ops.Arctanh", "tf.math.atanh"], |call| unary(call, Unary::Atanh)),
    Kind::new(&["ops.Cosh", "tf.math.cosh"], |call| call.input().and_then(|x| compose::cosh(call, x))),
    Kind::new(&["ops.Logaddexp"], log_add_exp),
    Kind::new(&["ops.Logsumexp", "tf.math.reduce_logsumexp"], log_sum_exp),
    Kind::new(&["ops.Floor", "tf.math.floor"], |call| unary(call, Unary::Floor)),
    Kind::new(&["ops.Ceil", "tf.math.ceil"], |call| unary(call, Unary::Ceil)),
    Kind::new(&["ops.Round", "tf.math.round"], round),
    Kind::new(&["ops.Clip", "tf.clip_by_value"], clip),
    Kind::new(&["ops.Cast", "tf.cast"], cast).mask(Masking::Uncertain),
    Kind::new(&["ops.ConvertToTensor"], |call| if call.has("dtype") { cast(call) } else { call.elements() })
        .mask(Masking::Uncertain),
    Kind::new(&["ops.ZerosLike", "tf.zeros_like"], |call| filled_like(call, 0.0)),
    Kind::new(&["ops.OnesLike", "tf.ones_like"], |call| filled_like(call, 1.0)),
    Kind::new(&["ops.Mean", "tf.math.reduce_mean"], |call| reduce(call, Reduction::Mean)),
    Kind::new(&["ops.Sum", "tf.math.reduce_sum"], |call| reduce(call, Reduction::Sum)),
    Kind::new(&["ops.Max", "ops.Amax", "tf.math.reduce_max"], |call| reduce(call, Reduction::Max)),
    Kind::new(&["ops.Min", "ops.Amin", "tf.math.reduce_min"], |call| reduce(call, Reduction::Min)),
    Kind::new(&["ops.Any", "tf.math.reduce_any"], |call| reduce(call, Reduction::Any)),
    Kind::new(&["ops.All", "tf.math.reduce_all"], |call| reduce(call, Reduction::All)),
    Kind::new(&["ops.Var", "tf.math.reduce_variance"], variance),
    Kind::new(&["ops.Std", "tf.math.reduce_std"], |call| variance(call).and_then(|x| call.unary(Unary::Sqrt, x))),
    Kind::new(&["ops.Argmax", "tf.math.argmax"], |call| extreme_index(call, |axis, dtype| Op::ArgMax { axis, dtype })),
    Kind::new(&["ops.Argmin", "tf.math.argmin"], |call| extreme_index(call, |axis, dtype| Op::ArgMin { axis, dtype })),
    Kind::new(&["ops.Matmul", "tf.linalg.matmul"], matmul),
    Kind::new(&["ops.Einsum"], einsum),
];

fn operands(call: &mut Call) -> Result<Vec<ValueId>> {
    let operands = [call.tensor(INPUT)?, call.tensor(SECOND)?];
    promoted(call, &operands)
}

fn binary(call: &mut Call, kind: Binary) -> Result<ValueId> {
    let operands = operands(call)?;
    call.add(Op::binary(kind), &operands)
}

fn floor_divide(call: &mut Call) -> Result<ValueId> {
    if call.follows(Habit::FloorsExactQuotient) {
        return binary(call, Binary::FloorDiv);
    }
    let operands = operands(call)?;
    compose::floor_divide(call, operands[0], operands[1])
}

fn divide(call: &mut Call) -> Result<ValueId> {
    let (dividend, divisor) = (call.input()?, call.floats(SECOND)?);
    call.binary(Binary::Div, dividend, divisor)
}

fn compare(call: &mut Call, kind: Comparison) -> Result<ValueId> {
    let operands = [call.tensor("0|self")?, call.tensor("1|y|x2|other")?];
    let operands = promoted(call, &operands)?;
    call.add(Op::Compare(kind), &operands)
}

fn select(call: &mut Call) -> Result<ValueId> {
    let (condition, choices) = (call.tensor("0")?, [call.tensor("1|x|x1")?, call.tensor("2|y|x2")?]);
    let (condition, choices) = (call.cast(condition, DType::Bool)?, promoted(call, &choices)?);
    call.add(Op::Select, &[condition, choices[0], choices[1]])
}

fn unary(call: &mut Call, kind: Unary) -> Result<ValueId> {
    let x = call.input()?;
    call.unary(kind, x)
}

fn keeping_type(call: &mut Call, kind: Unary) -> Result<ValueId> {
    let x = call.tensor(INPUT)?;
    call.unary(kind, x)
}

fn round(call: &mut Call) -> Result<ValueId> {
    if call.integer_or("decimals", 0)? == 0 { keeping_type(call, Unary::Round) } else { Err(call.refusal("decimals")) }
}

fn clip(call: &mut Call) -> Result<ValueId> {
    let x = call.tensor(INPUT)?;
    let min = call.number_or("x_min|clip_value_min", f64::NEG_INFINITY)?;
    let max = call.number_or("x_max|clip_value_max", f64::INFINITY)?;
    let has_fraction = [min, max].iter().any(|bound| bound.is_finite() && bound.fract() != 0.0);
    let x = if has_fraction { call.cast(x, DType::F32)? } else { x };
    call.clamp(x, min as f32, max as f32)
}

fn cast(call: &mut Call) -> Result<ValueId> {
    let dtype = call.dtype_or("dtype", "")?;
    if dtype.is_float() { call.input() } else { call.tensor(INPUT).and_then(|x| call.cast(x, dtype)) }
}

fn filled_like(call: &mut Call, number: f64) -> Result<ValueId> {
    let x = call.tensor(INPUT)?;
    // Keras 2 gives every op's config a `dtype`, which is not the argument of that name.
    let is_stated = if call.is_tensorflow_function() { call.has_argument("dtype") } else { call.has("dtype") };
    let dtype = if is_stated { call.dtype_or("dtype", "")? } else { call.dtype_of(x) };
    let number = call.literal(Tensor::from_f64(dtype, [], [number]));
    call.broadcast_to(number, &call.shape_of(x))
}

fn reduced_axes(call: &Call, x: ValueId) -> Result<Vec<usize>> {
    if call.has("axis") { call.axes("axis", x) } else { Ok((0..call.rank_of(x)).collect()) }
}

fn reduce(call: &mut Call, kind: Reduction) -> Result<ValueId> {
    let x = call.tensor(INPUT)?;
    let dtype = match (kind, call.dtype_of(x)) {
        (Reduction::Any | Reduction::All, _) => DType::Bool,
        (Reduction::Mean, _) if !call.is_tensorflow_function() => DType::F32,
        (Reduction::Sum, DType::Bool | DType::U8 | DType::I8 | DType::I16) if !call.is_tensorflow_function() => {
            DType::I32
        }
        (_, dtype) => dtype,
    };
    let x = call.cast(x, dtype)?;
    call.reduce(kind, x, &reduced_axes(call, x)?, call.flag(KEEP_DIMS, false)?)
}

fn log_add_exp(call: &mut Call) -> Result<ValueId> {
    let (x, y) = (call.input()?, call.floats(SECOND)?);
    compose::log_add_exp(call, x, y)
}

fn log_sum_exp(call: &mut Call) -> Result<ValueId> {
    let x = call.input()?;
    let (axes, keep_dims) = (reduced_axes(call, x)?, call.flag(KEEP_DIMS, false)?);
    compose::log_sum_exp(call, x, &axes, keep_dims)
}

fn variance(call: &mut Call) -> Result<ValueId> {
    let x = call.input()?;
    let axes = reduced_axes(call, x)?;
    let mean = call.reduce(Reduction::Mean, x, &axes, true)?;
    let centred = call.binary(Binary::Sub, x, mean)?;
    let squares = call.binary(Binary::Mul, centred, centred)?;
    call.reduce(Reduction::Mean, squares, &axes, call.flag(KEEP_DIMS, false)?)
}

fn extreme_index(call: &mut Call, op: fn(usize, DType) -> Op) -> Result<ValueId> {
    // Without an axis, Keras 3 searches the whole tensor, and TensorFlow its first axis.
    if !call.has("axis") && !call.is_tensorflow_function() {
        return Err(call.refusal("axis"));
    }
    let x = call.tensor(INPUT)?;
    let dtype = call.dtype_or("output_type", if call.is_tensorflow_function() { "int64" } else { "int32" })?;
    let axis = call.axis_or("axis", 0, x)?;
    let index = call.add(op(axis, dtype), &[x])?;
    if call.flag(KEEP_DIMS, false)? { expand_dims(call, index, axis as i64) } else { Ok(index) }
}

fn matmul(call: &mut Call) -> Result<ValueId> {
    let operands = operands(call)?;
    match (call.flag("transpose_a", false)?, call.flag("transpose_b", false)?) {
        (false, false) => compose::matmul(call, operands[0], operands[1]),
        (transpose_a, transpose_b) => call.add(Op::BatchMatMul { transpose_a, transpose_b }, &operands),
    }
}

fn einsum(call: &mut Call) -> Result<ValueId> {
    let given = ["0", "1", "2", "3"].into_iter().filter(|position| call.has(position)).collect::<Vec<_>>();
    let operands = given.into_iter().map(|position| call.tensor(position)).collect::<Result<Vec<_>>>()?;
    let operands = factors(call, &operands)?;
    let equation = call.text("subscripts", "")?;
    compose::einsum(call, equation, &operands)
}
