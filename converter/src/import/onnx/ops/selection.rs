//! Operators whose results are as long as the running model decides.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use quantize_graph::{Binary, Build, DType, Error, Result, Tensor, TensorType, ValueId, shape};
use quantize_schemas::onnx::NodeProto;

use super::Translation::{Any, One};
use super::{Table, one, shape_of, tabulate};
use crate::MaskTrial;
use crate::import::builder::Builder;
use crate::import::compose::{
    Survivors, check_parts, corners_of, entry, indices_of_truths, range_between, select, take, unravel,
};
use crate::import::onnx::call::Call;
use crate::import::onnx::walk::Walker;

pub(super) const OPS: Table = &[
    ("NonMaxSuppression", One(suppress)),
    ("NonZero", Any(|walker, call, _| one(non_zero(walker, call)))),
    ("Range", One(|b, call| range_between(b, [call.input(0)?, call.input(1)?, call.input(2)?], None))),
];

/// What is known of a model that computes `y[mask] = f(x[mask])`. A mask often selects nothing, and LiteRT's kernels fail
/// on empty tensors, so its indices are padded to a fixed number. See [`MaskTrial`].
pub(in crate::import::onnx) struct MaskedAssignments {
    trial: Option<MaskTrial>,
    /// For each tensor of such indices, whether any of them is meant.
    are_any: HashMap<ValueId, ValueId>,
    pub results: Vec<ValueId>,
}

impl MaskedAssignments {
    pub fn among(nodes: &[NodeProto], trial: Option<MaskTrial>) -> Option<Self> {
        let of_type = |op_type: &'static str| nodes.iter().filter(move |node| node.op_type() == op_type);
        let found: HashSet<_> = of_type("NonZero").flat_map(|node| &node.output).collect();
        let transposes = of_type("Transpose").filter(|node| node.input.iter().any(|input| found.contains(input)));
        let tuples: HashSet<_> = transposes.flat_map(|node| &node.output).collect();
        let assigns = of_type("ScatterND").filter_map(|node| node.input.get(1)).any(|it| tuples.contains(it));
        assigns.then(|| Self { trial, are_any: HashMap::new(), results: Vec::new() })
    }

    pub fn follow_move(&mut self, indices: ValueId, moved: ValueId) {
        if let Some(&are_any) = self.are_any.get(&indices) {
            self.are_any.insert(moved, are_any);
        }
    }

    /// `assigned`, or `original` where the mask of `indices` selects nothing.
    pub fn guard(&mut self, b: &mut Builder, indices: ValueId, [assigned, original]: [ValueId; 2]) -> Result<ValueId> {
        let Some(&are_any) = self.are_any.get(&indices) else { return Ok(assigned) };
        let result = select(b, are_any, assigned, original)?;
        self.results.push(result);
        Ok(result)
    }

    fn indices(&mut self, b: &mut Builder, mask: ValueId) -> Result<ValueId> {
        let shape = b.shape_of(mask);
        let alternating =
            |b: &mut Builder| tabulate(b, TensorType::new(DType::I32, shape.clone()), |at| 1 - at as i64 % 2);
        let mask = if self.trial.is_some() { alternating(b)? } else { mask };
        let selected = Survivors::of_mask(b, mask)?;
        let places = match self.trial {
            Some(MaskTrial::Exact) => b.narrow(selected.places, 0, 0, b.type_of(mask).elements().div_ceil(2))?,
            _ => selected.padded_with_first(b)?,
        };
        let indices = unravel(b, places, &shape).and_then(|tuples| b.transpose(tuples, &[1, 0]))?;
        self.are_any.insert(indices, selected.are_any(b)?);
        Ok(indices)
    }
}

fn non_zero(Walker { builder: b, masked_assignments, .. }: &mut Walker<'_>, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    match (b.constant_of(x).cloned(), masked_assignments) {
        (Some(known), _) => known_non_zero(b, &known),
        (None, Some(assignments)) => assignments.indices(b, x),
        (None, None) => indices_of_truths(b, x).and_then(|tuples| b.transpose(tuples, &[1, 0])),
    }
}

fn known_non_zero(b: &mut Builder, x: &Tensor) -> Result<ValueId> {
    let (found, strides) =
        (x.to_f32().iter().positions(|&value| value != 0.0).collect_vec(), shape::strides(x.shape()));
    tabulate(b, TensorType::new(DType::I64, [strides.len(), found.len()]), |at| {
        let axis = at / found.len();
        (found[at % found.len()] / strides[axis] % x.shape()[axis]) as i64
    })
}

/// A row of image, class and box for each survivor.
fn suppress(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (boxes, scores) = (call.input(0)?, call.input(1)?);
    let [batch, classes, count] = shape_of(b, scores, "scores")?;
    let most = call.known_scalar(b, 2, "count")?.unwrap_or(0).clamp(0, count as i64) as usize;
    if shape_of(b, boxes, "boxes")? != [batch, count, 4] || most * batch * classes == 0 {
        return Err(Error::model("its boxes and scores do not fit each other, or it may keep none"));
    }
    check_parts(batch * classes)?;
    let boxes = if call.flag("center_point_box", false)? { corners_of(b, boxes)? } else { boxes };
    let [no_overlap, any_score] = [0.0, f32::MIN].map(|number| b.literal(Tensor::scalar(number)));
    let limits = [call.optional(3)?.unwrap_or(no_overlap), call.optional(4)?.unwrap_or(any_score)];
    let mut groups = Vec::new();
    for image in 0..batch {
        let (boxes, scores) = (entry(b, boxes, image)?, entry(b, scores, image)?);
        for class in 0..classes {
            groups.push(
                entry(b, scores, class).and_then(|scores| Survivors::of_boxes(b, [boxes, scores], most, limits))?,
            );
        }
    }
    let rows = match groups[..] {
        [only] => only.exactly(b, only.count).and_then(|places| rows_of_groups(b, &[places], classes))?,
        _ => {
            let all = rows_of_groups(b, &groups.iter().map(|group| group.places).collect_vec(), classes)?;
            let are_meant: Vec<_> = groups.iter().map(|group| group.are_meant(b)).try_collect()?;
            let meant = b.concat(&are_meant, 0).and_then(|mask| Survivors::of_mask(b, mask))?;
            meant.exactly(b, meant.count).and_then(|rows| take(b, all, 0, rows))?
        }
    };
    b.cast(rows, DType::I64)
}

/// Image, class and box for each of the `places`, which are listed by image and class. The number of boxes may be open.
fn rows_of_groups(b: &mut Builder, places: &[ValueId], classes: usize) -> Result<ValueId> {
    let (groups, each) = (places.len(), b.type_of(places[0]).elements());
    let places = b.concat(places, 0).and_then(|places| b.reshape(places, &[groups, each, 1]))?;
    let starts = tabulate(b, TensorType::new(DType::I32, [groups, 1, 3]), |at| {
        [at / 3 / classes, at / 3 % classes, 0][at % 3] as i64
    })?;
    let last_column = b.literal(Tensor::vector(vec![0i32, 0, 1]));
    let rows = b.binary(Binary::Mul, places, last_column).and_then(|boxes| b.binary(Binary::Add, boxes, starts))?;
    b.reshape(rows, &[groups * each, 3])
}
