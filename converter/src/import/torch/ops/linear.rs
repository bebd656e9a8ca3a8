//! Matrix products.

use quantize_graph::{Binary, Build, Error, Reduction, Result, ValueId};

use super::Translation::One;
use super::{Table, plus, times};
use crate::import::builder::Builder;
use crate::import::compose::{dense, einsum, expand_dims, matmul};
use crate::import::torch::call::{Call, axes, required};

pub(super) const OPS: Table = &[
    ("_trilinear", One(trilinear)),
    ("addmm", One(add_product)),
    ("addmv", One(add_product)),
    ("baddbmm", One(add_product)),
    ("bilinear", One(bilinear)),
    ("bmm", One(product)),
    ("dot", One(product)),
    ("einsum", One(|b, call| einsum(b, required(call.text("equation")?, "equation")?, &call.tensors("tensors")?))),
    ("linalg_matmul", One(product)),
    ("linear", One(linear)),
    ("matmul", One(product)),
    ("mm", One(product)),
    ("mv", One(product)),
    ("outer", One(outer)),
    ("tensordot", One(tensordot)),
];

fn linear(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, weights, bias) = (call.x()?, call.tensor("weight")?, call.optional_tensor("bias")?);
    if b.rank_of(weights) == 1 {
        return matmul(b, x, weights).and_then(|y| plus(b, y, bias));
    }
    let own_bias =
        bias.filter(|&bias| b.shape_of(weights).first().is_some_and(|&outputs| b.shape_of(bias) == [outputs]));
    dense(b, x, weights, own_bias).and_then(|y| plus(b, y, bias.filter(|_| own_bias.is_none())))
}

fn product(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (left, right) = (call.tensor_at(0)?, call.tensor_at(1)?);
    if b.dtype_of(left).is_float() {
        return matmul(b, left, right);
    }
    // TFLite has no product of integer matrices.
    if b.rank_of(left) < 2 || b.rank_of(right) < 2 {
        return Err(Error::unsupported("it multiplies vectors of integers"));
    }
    let (rows, columns) = (expand_dims(b, left, -1)?, expand_dims(b, right, -3)?);
    let terms = b.binary(Binary::Mul, rows, columns)?;
    b.reduce(Reduction::Sum, terms, &[b.rank_of(terms) - 2], false)
}

fn add_product(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let product = matmul(b, call.tensor_at(1)?, call.tensor_at(2)?)?;
    let (product, term) = (times(b, product, call.float_or("alpha", 1.0)?)?, call.x()?);
    match call.float_or("beta", 1.0)? {
        // Whatever the term holds, even NaN.
        0.0 => Ok(product),
        beta => times(b, term, beta).and_then(|term| b.binary(Binary::Add, product, term)),
    }
}

fn outer(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (column, row) = (call.promoted(b, 0).and_then(|x| expand_dims(b, x, 1))?, call.promoted(b, 1)?);
    b.binary(Binary::Mul, column, row)
}

fn bilinear(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let y = einsum(b, "...i,oij,...j->...o", &[call.x()?, call.tensor("weight")?, call.tensor("input2")?])?;
    plus(b, y, call.optional_tensor("bias")?)
}

/// A product of three tensors, each of which lacks the axes that its `expand` lists, summed over `sumdim`.
fn trilinear(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    call.named("unroll_dim");
    let factors = [call.tensor_at(0)?, call.tensor_at(1)?, call.tensor_at(2)?];
    let rank = b.rank_of(factors[0]) + call.required_ints("expand1")?.len();
    let labels_without = |name| -> Result<String> {
        let lacking = axes(&call.required_ints(name)?, rank)?;
        Ok(('a'..='z')
            .take(rank)
            .enumerate()
            .filter(|(axis, _)| !lacking.contains(axis))
            .map(|(_, label)| label)
            .collect())
    };
    let [first, second, third, result] = ["expand1", "expand2", "expand3", "sumdim"].map(labels_without);
    einsum(b, &format!("{},{},{}->{}", first?, second?, third?, result?), &factors)
}

fn tensordot(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (left, right) = (call.x()?, call.tensor("other")?);
    let (left_labels, mut right_labels): (String, Vec<_>) =
        (('A'..).take(b.rank_of(left)).collect(), ('a'..).take(b.rank_of(right)).collect());
    let summed = axes(&call.required_ints("dims_self")?, b.rank_of(left))?;
    for (own, other) in summed.into_iter().zip(axes(&call.required_ints("dims_other")?, b.rank_of(right))?) {
        right_labels[other] = char::from(left_labels.as_bytes()[own]);
    }
    // With no result stated, it has the labels that occur once, in the order of the alphabet.
    einsum(b, &format!("{left_labels},{}", String::from_iter(right_labels)), &[left, right])
}
