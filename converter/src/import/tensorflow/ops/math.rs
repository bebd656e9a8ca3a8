//! Elementwise ops, activations and reductions.

use quantize_graph::{Binary, Build, Comparison, DType, Error, Op, Reduction, Result, Unary, ValueId};

use super::Translate::{Many, One};
use super::{Node, Ops, known_axes, known_axis};
use crate::import::builder::Builder;
use crate::import::compose::{Nonlinearity, acos, add_n, asin, cosh, cumulative_product, floor_divide, remainder, tan};
use crate::import::tensorflow::attributes::{Attributes, TypeCode};
use crate::import::tensorflow::tensor::dtype;

pub(super) const OPS: Ops = &[
    ("Abs", One(|b, n| b.unary(Unary::Abs, n.x()?))),
    ("Neg", One(|b, n| b.unary(Unary::Neg, n.x()?))),
    ("Sign", One(|b, n| b.unary(Unary::Sign, n.x()?))),
    ("Square", One(|b, n| b.unary(Unary::Square, n.x()?))),
    ("Sqrt", One(|b, n| b.unary(Unary::Sqrt, n.x()?))),
    ("Rsqrt", One(|b, n| b.unary(Unary::Rsqrt, n.x()?))),
    ("Exp", One(|b, n| b.unary(Unary::Exp, n.x()?))),
    ("Log", One(|b, n| b.unary(Unary::Log, n.x()?))),
    ("Sin", One(|b, n| b.unary(Unary::Sin, n.x()?))),
    ("Cos", One(|b, n| b.unary(Unary::Cos, n.x()?))),
    ("Erf", One(|b, n| b.unary(Unary::Erf, n.x()?))),
    ("LogicalNot", One(|b, n| b.unary(Unary::LogicalNot, n.x()?))),
    ("Floor", One(|b, n| round(b, n.x()?, Unary::Floor))),
    ("Ceil", One(|b, n| round(b, n.x()?, Unary::Ceil))),
    ("Round Rint", One(|b, n| round(b, n.x()?, Unary::Round))),
    ("Reciprocal Inv", One(|b, n| reciprocal(b, n.x()?))),
    ("Erfc", One(|b, n| b.unary(Unary::Erfc, n.x()?))),
    ("Expm1", One(|b, n| b.unary(Unary::Expm1, n.x()?))),
    ("Log1p", One(|b, n| b.unary(Unary::Log1p, n.x()?))),
    ("Sinh", One(|b, n| b.unary(Unary::Sinh, n.x()?))),
    ("Asinh", One(|b, n| b.unary(Unary::Asinh, n.x()?))),
    ("Acosh", One(|b, n| b.unary(Unary::Acosh, n.x()?))),
    ("Atanh", One(|b, n| b.unary(Unary::Atanh, n.x()?))),
    ("Cosh", One(|b, n| cosh(b, n.x()?))),
    ("Tan", One(|b, n| tan(b, n.x()?))),
    ("Asin", One(|b, n| asin(b, n.x()?))),
    ("Acos", One(|b, n| acos(b, n.x()?))),
    ("Atan", One(|b, n| b.binary_number(Binary::Atan2, n.x()?, 1.0))),
    ("IsNan", One(|b, n| b.add(Op::Compare(Comparison::NotEqual), &[n.x()?; 2]))),
    ("IsInf", One(|b, n| beside_infinity(b, n.x()?, Comparison::Equal))),
    ("IsFinite", One(|b, n| beside_infinity(b, n.x()?, Comparison::Less))),
    ("Cast", One(|b, n| b.cast(n.x()?, dtype(n.required::<TypeCode>("DstT")?.0)?))),
    // Activations.
    ("Relu", One(|b, n| Nonlinearity::RELU.apply(b, n.x()?))),
    ("Relu6", One(|b, n| b.clamp(n.x()?, 0.0, 6.0))),
    ("LeakyRelu", One(|b, n| b.unary(Unary::LeakyRelu(n.or("alpha", 0.2)?), n.x()?))),
    ("Sigmoid", One(|b, n| b.unary(Unary::Logistic, n.x()?))),
    ("Tanh", One(|b, n| b.unary(Unary::Tanh, n.x()?))),
    ("Elu", One(|b, n| b.unary(Unary::Elu, n.x()?))),
    ("Selu", One(|b, n| Nonlinearity::SELU.apply(b, n.x()?))),
    ("Softplus", One(|b, n| b.unary(Unary::Softplus, n.x()?))),
    ("Softsign", One(|b, n| Nonlinearity::Softsign.apply(b, n.x()?))),
    ("Softmax", One(|b, n| b.add(Op::Softmax { beta: 1.0 }, &n.operands))),
    ("LogSoftmax", One(|b, n| b.add(Op::LogSoftmax, &n.operands))),
    // Several operands.
    ("Add AddV2", One(|b, n| binary(b, n, Binary::Add))),
    ("Sub", One(|b, n| binary(b, n, Binary::Sub))),
    ("Mul", One(|b, n| binary(b, n, Binary::Mul))),
    ("Div RealDiv", One(|b, n| binary(b, n, Binary::Div))),
    ("Maximum", One(|b, n| binary(b, n, Binary::Maximum))),
    ("Minimum", One(|b, n| binary(b, n, Binary::Minimum))),
    ("Pow", One(|b, n| binary(b, n, Binary::Pow))),
    ("SquaredDifference", One(|b, n| binary(b, n, Binary::SquaredDifference))),
    ("FloorDiv", One(|b, n| n.operands().and_then(|[x, y]| floor_divide(b, x, y)))),
    ("FloorMod", One(|b, n| binary(b, n, Binary::FloorMod))),
    ("Atan2", One(|b, n| binary(b, n, Binary::Atan2))),
    ("LogicalAnd", One(|b, n| binary(b, n, Binary::LogicalAnd))),
    ("LogicalOr", One(|b, n| binary(b, n, Binary::LogicalOr))),
    ("Mod TruncateMod", One(|b, n| n.operands().and_then(|[x, y]| remainder(b, x, y)))),
    ("DivNoNan", One(divide_or_zero)),
    ("Xlogy", One(|b, n| product_with_log(b, n, Unary::Log))),
    ("Xlog1py", One(|b, n| product_with_log(b, n, Unary::Log1p))),
    ("AddN AccumulateNV2", One(|b, n| add_n(b, &n.operands))),
    ("ClipByValue", One(clip)),
    ("Equal", One(|b, n| b.add(Op::Compare(Comparison::Equal), &n.operands))),
    ("NotEqual", One(|b, n| b.add(Op::Compare(Comparison::NotEqual), &n.operands))),
    ("Less", One(|b, n| b.add(Op::Compare(Comparison::Less), &n.operands))),
    ("LessEqual", One(|b, n| b.add(Op::Compare(Comparison::LessEqual), &n.operands))),
    ("Greater", One(|b, n| b.add(Op::Compare(Comparison::Greater), &n.operands))),
    ("GreaterEqual", One(|b, n| b.add(Op::Compare(Comparison::GreaterEqual), &n.operands))),
    ("Select", One(select_rows)),
    ("SelectV2", One(|b, n| b.add(Op::Select, &n.operands))),
    // Along axes.
    ("Mean", One(|b, n| reduce(b, n, Reduction::Mean))),
    ("Sum", One(|b, n| reduce(b, n, Reduction::Sum))),
    ("Max", One(|b, n| reduce(b, n, Reduction::Max))),
    ("Min", One(|b, n| reduce(b, n, Reduction::Min))),
    ("Prod", One(|b, n| reduce(b, n, Reduction::Product))),
    ("Any", One(|b, n| reduce(b, n, Reduction::Any))),
    ("All", One(|b, n| reduce(b, n, Reduction::All))),
    ("ArgMax", One(|b, n| extreme_index(b, n, |axis, dtype| Op::ArgMax { axis, dtype }))),
    ("ArgMin", One(|b, n| extreme_index(b, n, |axis, dtype| Op::ArgMin { axis, dtype }))),
    ("Cumsum", One(cumsum)),
    ("Cumprod", One(cumprod)),
    ("RandomStandardNormal StatelessRandomNormal StatelessRandomNormalV2", One(|b, node| noise(b, node, true))),
    ("RandomUniform StatelessRandomUniform StatelessRandomUniformV2", One(|b, node| noise(b, node, false))),
    ("StatelessRandomGetKeyCounter", Many(|_, node| Ok(vec![node.x()?; 2]))),
    ("StatelessRandomGetAlg", One(|b, _| Ok(super::int32(b, 0)))),
];

fn round(b: &mut Builder, x: ValueId, kind: Unary) -> Result<ValueId> {
    if b.dtype_of(x).is_integer() { Ok(x) } else { b.unary(kind, x) }
}

fn reciprocal(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let one = b.number(1.0, x);
    b.binary(Binary::Div, one, x)
}

fn beside_infinity(b: &mut Builder, x: ValueId, comparison: Comparison) -> Result<ValueId> {
    let (magnitude, infinity) = (b.unary(Unary::Abs, x)?, b.number(f64::INFINITY, x));
    b.add(Op::Compare(comparison), &[magnitude, infinity])
}

fn binary(b: &mut Builder, node: &Node<'_>, kind: Binary) -> Result<ValueId> {
    b.add(Op::binary(kind), &node.operands)
}

/// It never divides by zero, so that no infinity enters a range.
fn divide_or_zero(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, y] = node.operands()?;
    let (zero, one) = (b.number(0.0, y), b.number(1.0, y));
    let is_zero = b.add(Op::Compare(Comparison::Equal), &[y, zero])?;
    let divisor = b.add(Op::Select, &[is_zero, one, y])?;
    let quotient = b.binary(Binary::Div, x, divisor)?;
    b.add(Op::Select, &[is_zero, zero, quotient])
}

/// `x · log(y)`, which is zero wherever `x` is. The logarithm is not taken there, so no infinity enters a range.
fn product_with_log(b: &mut Builder, node: &Node<'_>, log: Unary) -> Result<ValueId> {
    let [x, y] = node.operands()?;
    let (zero, one) = (b.number(0.0, x), b.number(1.0, y));
    let is_zero = b.add(Op::Compare(Comparison::Equal), &[x, zero])?;
    let operand = b.add(Op::Select, &[is_zero, one, y])?;
    let log = b.unary(log, operand)?;
    b.binary(Binary::Mul, x, log)
}

fn clip(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, least, greatest] = node.operands()?;
    let capped = b.binary(Binary::Minimum, x, greatest)?;
    b.binary(Binary::Maximum, capped, least)
}

/// Unlike `SelectV2`, it applies a vector of conditions along the first axis.
fn select_rows(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [condition, if_true, if_false] = node.operands()?;
    let mut shape = b.shape_of(condition);
    if shape.len() == 1 {
        shape.resize(b.rank_of(if_true).max(1), 1);
    }
    let condition = b.reshape(condition, &shape)?;
    b.add(Op::Select, &[condition, if_true, if_false])
}

fn reduce(b: &mut Builder, node: &Node<'_>, kind: Reduction) -> Result<ValueId> {
    let [x, axes] = node.operands()?;
    b.reduce(kind, x, &known_axes(b, axes, x)?, node.flag("keep_dims")?)
}

fn extreme_index(b: &mut Builder, node: &Node<'_>, op: fn(usize, DType) -> Op) -> Result<ValueId> {
    let [x, axis] = node.operands()?;
    b.add(op(known_axis(b, axis, x)?, node.dtype_or("output_type", DType::I64)?), &[x])
}

fn cumsum(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let ([x, axis], exclusive, reverse) = (node.operands()?, node.flag("exclusive")?, node.flag("reverse")?);
    b.add(Op::Cumsum { axis: known_axis(b, axis, x)?, exclusive, reverse }, &[x])
}

fn cumprod(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let ([x, axis], exclusive, reverse) = (node.operands()?, node.flag("exclusive")?, node.flag("reverse")?);
    cumulative_product(b, x, known_axis(b, axis, x)?, exclusive, reverse)
}

/// A seed that changes from call to call, as Keras's does, asks for fresh noise.
fn noise(b: &mut Builder, node: &Node<'_>, is_normal: bool) -> Result<ValueId> {
    if node.operands.get(1).is_some_and(|&seed| b.constant_of(seed).is_some()) {
        return Err(Error::unsupported("its seed fixes its numbers, which only TensorFlow can draw"));
    }
    // TensorFlow and Keras put each dropout in a scope of that name.
    if node.name.split('/').any(|scope| scope.starts_with("dropout") || scope == "stateless_dropout") {
        return Err(Error::unsupported("it is a dropout in training mode")
            .help("export the model for inference, with training=False"));
    }
    b.noise(is_normal, super::known_sizes(b, node.x()?, "shape")?)
}
