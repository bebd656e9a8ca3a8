//! Einstein sums, as transposes, reductions and matrix products.

use itertools::Itertools;
use quantize_graph::{Binary, Build, Error, Op, Reduction, Result, TensorType, ValueId};

/// A tensor with a label for each axis. The axes under an ellipsis are labelled from its right, from 0.
struct Term {
    value: ValueId,
    labels: Vec<u8>,
}

pub(crate) fn einsum(b: &mut impl Build, equation: &str, operands: &[ValueId]) -> Result<ValueId> {
    let refused =
        || Error::unsupported(format!("the equation {equation:?} has a repeated index, or does not fit its operands"));
    let compact = equation.replace(' ', "").replace("...", ".");
    let (left, right) = compact.split_once("->").map_or((&compact[..], None), |(left, right)| (left, Some(right)));
    let specs = left.split(',').collect_vec();
    if specs.len() != operands.len() {
        return Err(refused());
    }
    let term = |(spec, &value): (&&str, &ValueId)| {
        let rank = b.rank_of(value);
        let labels = labels(spec, (rank + 1).saturating_sub(spec.len())).filter(|labels| labels.len() == rank)?;
        Some(Term { value, labels })
    };
    let terms: Vec<_> = specs.iter().zip(operands).map(term).collect::<Option<_>>().ok_or_else(refused)?;

    let all = terms.iter().flat_map(|term| &term.labels).copied().collect_vec();
    let unnamed = all.iter().filter(|&&label| usize::from(label) < TensorType::MAX_RANK).unique().count();
    let once = all
        .iter()
        .filter(|label| label.is_ascii_alphabetic() && all.iter().filter(|other| other == label).count() == 1);
    let implicit: String = std::iter::once('.').chain(once.sorted().map(|&label| char::from(label))).collect();
    let result =
        labels(right.unwrap_or(&implicit), unnamed).filter(|result| result.iter().all(|label| all.contains(label)));
    let result = result.ok_or_else(refused)?;

    let mut terms = terms.into_iter();
    let mut product = terms.next().ok_or_else(refused)?;
    while let Some(next) = terms.next() {
        let needed = terms.as_slice().iter().flat_map(|term| &term.labels).chain(&result).copied().collect_vec();
        product = contract(b, product, next, &needed)?;
    }
    product.sum_except(b, &result)?.arranged(b, &result)
}

fn labels(spec: &str, unnamed: usize) -> Option<Vec<u8>> {
    let mut labels = Vec::new();
    for letter in spec.bytes() {
        match letter {
            b'.' => labels.extend((0..unnamed as u8).rev()),
            _ if letter.is_ascii_alphabetic() => labels.push(letter),
            _ => return None,
        }
    }
    labels.iter().all_unique().then_some(labels)
}

/// Multiplies two terms, and sums over the labels that are not `needed` later.
fn contract(b: &mut impl Build, left: Term, right: Term, needed: &[u8]) -> Result<Term> {
    let left = left.sum_except(b, &[needed, &right.labels].concat())?;
    let right = right.sum_except(b, &[needed, &left.labels].concat())?;
    let (shared, rows): (Vec<u8>, Vec<u8>) = left.labels.iter().partition(|label| right.labels.contains(label));
    let (batch, summed): (Vec<u8>, Vec<u8>) = shared.iter().partition(|label| needed.contains(label));
    let columns = right.labels.iter().copied().filter(|label| !shared.contains(label)).collect_vec();

    let (row_sizes, column_sizes) = (left.sizes(b, &rows), right.sizes(b, &columns));
    let left = left.as_matrices(b, &batch, &rows, &summed)?;
    let right = right.as_matrices(b, &batch, &summed, &columns)?;
    let product = match summed[..] {
        [] => b.binary(Binary::Mul, left, right)?,
        _ => b.add(Op::BatchMatMul { transpose_a: false, transpose_b: false }, &[left, right])?,
    };
    let shape = [&b.shape_of(product)[..batch.len()], &row_sizes, &column_sizes].concat();
    Ok(Term { value: b.reshape(product, &shape)?, labels: [batch, rows, columns].concat() })
}

impl Term {
    fn axes(&self, labels: &[u8]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn sizes(&self, b: &impl Build, labels: &[u8]) -> Vec<usize> {
        self.axes(labels).into_iter().map(|axis| b.type_of(self.value).shape[axis]).collect()
    }

    fn arranged(&self, b: &mut impl Build, labels: &[u8]) -> Result<ValueId> {
        b.transpose(self.value, &self.axes(labels))
    }

    fn sum_except(self, b: &mut impl Build, kept: &[u8]) -> Result<Self> {
        let (labels, summed): (Vec<u8>, Vec<u8>) = self.labels.iter().partition(|label| kept.contains(label));
        Ok(Self { value: b.reduce(Reduction::Sum, self.value, &self.axes(&summed), false)?, labels })
    }

    fn as_matrices(&self, b: &mut impl Build, batch: &[u8], rows: &[u8], columns: &[u8]) -> Result<ValueId> {
        let mut shape = self.sizes(b, batch);
        shape.extend([rows, columns].map(|labels| self.sizes(b, labels).iter().product::<usize>()));
        let arranged = self.arranged(b, &[batch, rows, columns].concat())?;
        b.reshape(arranged, &shape)
    }
}
