//! The domain `ai.onnx.ml`, which scikit-learn's exporter writes.

mod trees;

use std::rc::Rc;

use quantize_graph::{Binary, Build, Comparison, DType, Error, Op, Reduction, Result, Tensor, Unary, ValueId};

use super::Translation::{Any, One};
use super::{Table, number_binary};
use crate::import::builder::Builder;
use crate::import::compose::{
    compare_number, dense, flattened, l2_normalize, look_up, one_hot, reshape_inferring, select, take,
};
use crate::import::onnx::call::{Call, Item, required, unsupported_mode};

pub(super) const OPS: Table = &[
    ("ai.onnx.ml.ArrayFeatureExtractor", One(extract)),
    ("ai.onnx.ml.Binarizer", One(binarize)),
    ("ai.onnx.ml.Imputer", One(impute)),
    ("ai.onnx.ml.LabelEncoder", One(encode_labels)),
    ("ai.onnx.ml.LinearClassifier", Any(|walker, call, _| classify_linearly(&mut walker.builder, call))),
    ("ai.onnx.ml.LinearRegressor", One(regress_linearly)),
    ("ai.onnx.ml.Normalizer", One(normalize)),
    ("ai.onnx.ml.OneHotEncoder", One(encode_one_hot)),
    ("ai.onnx.ml.Scaler", One(scale)),
    ("ai.onnx.ml.TreeEnsembleClassifier", Any(|walker, call, _| trees::classify(&mut walker.builder, call))),
    ("ai.onnx.ml.TreeEnsembleRegressor", One(trees::regress)),
    // The scores stay a tensor, with a column for each class.
    (
        "ai.onnx.ml.ZipMap",
        One(|_, call| call.ints("classlabels_int64s").and(call.texts("classlabels_strings")).and(call.input(0))),
    ),
];

fn floats(b: &mut Builder, call: &Call<'_>, name: &str) -> Result<ValueId> {
    Ok(b.literal(Tensor::vector(call.floats(name)?.to_vec())))
}

/// The input as floats, with a row for each sample.
fn features(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = b.cast(call.input(0)?, DType::F32)?;
    let width = b.shape_of(x).last().map_or(1, |&width| width as i64);
    reshape_inferring(b, x, &[-1, width])
}

fn extract(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, places) = (call.input(0)?, flattened(b, call.input(1)?)?);
    let x = if b.rank_of(x) < 2 { reshape_inferring(b, x, &[1, -1])? } else { x };
    take(b, x, b.rank_of(x) - 1, places)
}

fn binarize(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    let is_above = compare_number(b, Comparison::Greater, x, call.float("threshold", 0.0)?.into())?;
    b.cast(is_above, b.dtype_of(x))
}

fn impute(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, missing, fillers) =
        (call.input(0)?, call.float("replaced_value_float", 0.0)?, floats(b, call, "imputed_value_floats")?);
    let is_missing = match missing.is_nan() {
        true => b.add(Op::Compare(Comparison::NotEqual), &[x, x])?,
        false => compare_number(b, Comparison::Equal, x, missing.into())?,
    };
    select(b, is_missing, fillers, x)
}

fn scale(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, offset, scale) =
        (b.cast(call.input(0)?, DType::F32)?, floats(b, call, "offset")?, floats(b, call, "scale")?);
    b.binary(Binary::Sub, x, offset).and_then(|centred| b.binary(Binary::Mul, centred, scale))
}

/// A row whose norm is zero stays as it is.
fn normalize(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = b.cast(call.input(0)?, DType::F32)?;
    let last = [b.rank_of(x).saturating_sub(1)];
    let norm = match call.text("norm", "MAX")? {
        "L2" => return l2_normalize(b, x, &last, 0.0),
        "L1" => b.unary(Unary::Abs, x).and_then(|x| b.reduce(Reduction::Sum, x, &last, true))?,
        "MAX" => b.reduce(Reduction::Max, x, &last, true)?,
        other => return Err(unsupported_mode("norm", other)),
    };
    let (is_zero, one) = (compare_number(b, Comparison::Equal, norm, 0.0)?, b.number(1.0, norm));
    select(b, is_zero, one, norm).and_then(|divisor| b.binary(Binary::Div, x, divisor))
}

fn integer_keys<'m>(call: &Call<'m>, name: &str) -> Result<&'m [i64]> {
    call.ints(name)?.ok_or_else(|| Error::unsupported("only integers as its categories are supported"))
}

fn encode_labels(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let keys = integer_keys(call, "keys_int64s")?;
    let (values, fallback) = match call.ints("values_int64s")? {
        Some(values) => (Tensor::vector(values.to_vec()), Tensor::scalar(call.int("default_int64")?.unwrap_or(-1))),
        None => {
            (Tensor::vector(call.floats("values_floats")?.to_vec()), Tensor::scalar(call.float("default_float", 0.0)?))
        }
    };
    if values.elements() != keys.len() {
        return Err(Error::unsupported("it needs a number for each of its keys"));
    }
    let [values, fallback] = [values, fallback].map(|tensor| b.literal(tensor));
    look_up(b, call.input(0)?, keys, values, fallback)
}

fn encode_one_hot(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let keys = integer_keys(call, "cats_int64s")?;
    // Without it, the source stops on an unknown category.
    call.int("zeros")?;
    let (places, unknown) =
        (b.literal(Tensor::vector((0..keys.len() as i32).collect())), b.literal(Tensor::scalar(-1i32)));
    look_up(b, call.input(0)?, keys, places, unknown).and_then(|places| one_hot(b, places, keys.len()))
}

fn linear_scores(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, coefficients, intercepts) =
        (features(b, call)?, floats(b, call, "coefficients")?, floats(b, call, "intercepts")?);
    let weights = reshape_inferring(b, coefficients, &[-1, b.shape_of(x)[1] as i64])?;
    dense(b, x, weights, Some(intercepts).filter(|&it| b.type_of(it).elements() > 0))
}

fn regress_linearly(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    call.int("targets")?;
    linear_scores(b, call).and_then(|scores| transformed(b, call, scores))
}

fn classify_linearly(b: &mut Builder, call: &Call<'_>) -> Result<Vec<Item>> {
    call.int("multi_class")?;
    let scores = linear_scores(b, call)?;
    let scores = if b.shape_of(scores)[1] == 1 { for_both_classes(b, scores, 0.0)? } else { scores };
    labels_and_scores(b, call, scores, "classlabels_ints")
}

/// The scores of the second of two classes, after those of the first, with which they make `total`.
fn for_both_classes(b: &mut Builder, scores: ValueId, total: f64) -> Result<ValueId> {
    number_binary(b, Binary::Sub, total, scores).and_then(|others| b.concat(&[others, scores], 1))
}

fn transformed(b: &mut Builder, call: &Call<'_>, scores: ValueId) -> Result<ValueId> {
    match call.text("post_transform", "NONE")? {
        "NONE" => Ok(scores),
        "SOFTMAX" => b.add(Op::Softmax { beta: 1.0 }, &[scores]),
        "LOGISTIC" => b.unary(Unary::Logistic, scores),
        other => Err(unsupported_mode("post_transform", other)),
    }
}

fn labels_and_scores(b: &mut Builder, call: &Call<'_>, scores: ValueId, labels: &str) -> Result<Vec<Item>> {
    let label = if call.texts("classlabels_strings")?.is_empty() {
        let labels = b.literal(Tensor::vector(required(call.ints(labels)?, labels)?.to_vec()));
        let best = b.add(Op::ArgMax { axis: 1, dtype: DType::I32 }, &[scores])?;
        Item::Tensor(take(b, labels, 0, best)?)
    } else {
        let help = "name only the scores with --output, or train the model on numbered classes";
        Item::Unusable(Rc::new(Error::unsupported("its labels are text").help(help)))
    };
    Ok(vec![label, Item::Tensor(transformed(b, call, scores)?)])
}
