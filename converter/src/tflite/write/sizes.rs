//! Operands that follow from open sizes. The graph is at hand at several sizes, and what differs between those is
//! computed from the shapes of tensors as the model runs.

use itertools::Itertools;
use quantize_graph::{DType, Error, Graph, Op, Result, Tensor, TensorType, Trace, ValueId, cannot_stay_open};
use quantize_schemas::tflite::{self, BuiltinOptions};
use quantize_targets::Requirement;

use super::form::{Form, table};
use super::formula::{Formula, Series};
use super::{Operator, Writer};

/// A shape, or the pairs of a padding.
const MAX_COMPUTED_ELEMENTS: usize = 2 * TensorType::MAX_RANK;

/// An open size of a tensor that the subgraph has.
#[derive(Clone)]
pub(super) struct KnownSize {
    series: Series,
    tensor: i32,
    rank: usize,
    axis: usize,
}

/// Those of one subgraph.
#[derive(Default)]
pub(super) struct Sizes {
    /// Each series once, with the first tensor that has it.
    known: Vec<KnownSize>,
    /// The tensors that have been computed, by their types and their elements.
    computed: Vec<(TensorType, Vec<Series>, i32)>,
    /// The results of SHAPE, by its operands.
    shapes: Vec<(i32, i32)>,
}

impl Sizes {
    fn tensor_with(&self, ty: &TensorType, elements: &[Series]) -> Option<i32> {
        self.computed.iter().find(|(own_ty, own, _)| own_ty == ty && own == elements).map(|&(.., tensor)| tensor)
    }
}

impl<'g> Writer<'g> {
    pub(super) fn at_each_size(&self) -> impl Iterator<Item = &'g Graph> + use<'g> {
        [self.graph].into_iter().chain(self.at_other_sizes.clone())
    }

    fn sizes_of(&self, value: ValueId) -> Vec<Series> {
        let along = |axis: usize| self.at_each_size().map(|graph| graph.shape(value)[axis] as i64).collect();
        (0..self.graph.shape(value).len()).map(along).collect()
    }

    /// The shape with −1 for each open size, if it has any.
    pub(super) fn shape_signature(&self, value: ValueId) -> Option<Vec<i32>> {
        let signature = self
            .sizes_of(value)
            .iter()
            .map(|series| series.iter().all_equal_value().map_or(-1, |&size| size as i32))
            .collect_vec();
        signature.contains(&-1).then_some(signature)
    }

    /// From now on, formulas may take the sizes of `values`, which the subgraph has computed or was given.
    pub(super) fn offer_sizes(&mut self, values: &[ValueId]) {
        for &value in values.iter().filter(|_| !self.at_other_sizes.is_empty()) {
            let (Some(&tensor), sizes) = (self.subgraph.written.get(&value), self.sizes_of(value)) else { continue };
            let rank = sizes.len();
            for (axis, series) in sizes.into_iter().enumerate() {
                if !series.iter().all_equal() && self.subgraph.sizes.known.iter().all(|known| known.series != series) {
                    self.subgraph.sizes.known.push(KnownSize { series, tensor, rank, axis });
                }
            }
        }
    }

    /// The tensor for the attribute at `position` of `op`, which has one of `forms` at each size. `x` is the op's data.
    pub(super) fn attribute(&mut self, op: &Op, position: usize, x: ValueId, forms: &[Form]) -> Result<i32> {
        let attributes = |position| forms.iter().filter_map(|form| form.attribute(position).cloned()).collect_vec();
        let tensors = &attributes(position);
        let name = format!("{}/argument", op.name().to_lowercase());
        if tensors.iter().all_equal() {
            return self.extra_constant(&name, &tensors[0]);
        }
        let (mut elements, own_sizes) = (elements_of(tensors)?, self.sizes_of(x));
        let always = |number: i64| vec![number; tensors.len()];
        let open = elements.iter().positions(|series| !series.iter().all_equal()).collect_vec();
        match (op, position) {
            // The runtime works out one size by itself: best one that no tensor has.
            (Op::Reshape { .. }, _) => {
                let is_known =
                    |&&axis: &&usize| self.subgraph.sizes.known.iter().any(|known| known.series == elements[axis]);
                let inferred = *open.iter().find(|axis| !is_known(axis)).unwrap_or(&open[0]);
                elements[inferred] = always(-1);
            }
            // A slice can go on to the end by itself.
            (Op::Slice { step, .. }, 2) => {
                let is_strided = op.name() == "STRIDED_SLICE";
                let begins = elements_of(&attributes(1))?;
                for axis in open {
                    let end = |at: usize| {
                        elements[axis][at] + if is_strided { step[axis] as i64 - 1 } else { begins[axis][at] }
                    };
                    if (0..tensors.len()).all(|at| end(at) >= own_sizes[axis][at]) {
                        elements[axis] = always(if is_strided { i32::MAX.into() } else { -1 });
                    }
                }
            }
            _ => {}
        }
        self.computed(&name, tensors[0].ty(), elements, &own_sizes)
    }

    /// The tensor for a constant of the graph that differs from size to size.
    pub(super) fn varying_constant(&mut self, value: ValueId) -> Result<Option<i32>> {
        let tensors = self.at_each_size().filter_map(|graph| graph.constant(value)).collect_vec();
        let is_same = |other: &&Tensor| other.bytes().as_ptr() == tensors[0].bytes().as_ptr() || *other == tensors[0];
        if tensors.iter().all(is_same) {
            return Ok(None);
        }
        let elements = elements_of(&tensors.iter().copied().cloned().collect_vec())?;
        self.computed("size", tensors[0].ty(), elements, &[]).map(Some)
    }

    fn computed(&mut self, name: &str, ty: &TensorType, elements: Vec<Series>, own_sizes: &[Series]) -> Result<i32> {
        if elements.iter().all(|series| series.iter().all_equal()) {
            return self.extra_constant(name, &Tensor::from_i64(ty.clone(), elements.iter().map(|series| series[0])));
        }
        if let Some(tensor) = self.subgraph.sizes.tensor_with(ty, &elements) {
            return Ok(tensor);
        }
        let (mut known, others): (Vec<_>, Vec<_>) =
            self.subgraph.sizes.known.iter().cloned().partition(|known| own_sizes.contains(&known.series));
        let own = known.len();
        known.extend(others);
        let sizes = known.iter().map(|known| known.series.clone()).collect_vec();
        let mut parts = Vec::new();
        for series in &elements {
            let formula = Formula::fit(series, &sizes, own)
                .ok_or_else(|| varies("one of its operands, by no formula that we can write"))?;
            parts.push(self.work_out(&formula, &known)?);
        }
        let mut tensor = parts[0];
        if parts.len() > 1 {
            tensor = self.size_op(&Op::Concat { axis: 0 }, parts, &TensorType::new(DType::I32, [elements.len()]))?;
        }
        if ty.rank() != 1 {
            tensor = self.size_op(
                &Op::Reshape { shape: ty.shape.clone() },
                vec![tensor],
                &TensorType::new(DType::I32, ty.shape.clone()),
            )?;
        }
        if ty.dtype != DType::I32 {
            tensor = self.size_op(&Op::Cast(ty.dtype), vec![tensor], ty)?;
        }
        self.subgraph.sizes.computed.push((ty.clone(), elements, tensor));
        Ok(tensor)
    }

    /// As a vector of one element.
    fn work_out(&mut self, formula: &Formula, known: &[KnownSize]) -> Result<i32> {
        let ty = TensorType::new(DType::I32, [1]);
        match formula {
            &Formula::Number(number) => self.extra_constant("size/number", &Tensor::from_i64(ty, [number])),
            &Formula::Size(size) => {
                let KnownSize { series, tensor, rank, axis } = &known[size];
                let elements = vec![series.clone()];
                if let Some(made) = self.subgraph.sizes.tensor_with(&ty, &elements) {
                    return Ok(made);
                }
                let made = self.shape(*tensor, *rank).and_then(|shape| self.element(shape, *axis))?;
                self.subgraph.sizes.computed.push((ty, elements, made));
                Ok(made)
            }
            Formula::Binary(kind, a, b) => {
                let operands = vec![self.work_out(a, known)?, self.work_out(b, known)?];
                self.size_op(&Op::binary(*kind), operands, &ty)
            }
        }
    }

    fn shape(&mut self, tensor: i32, rank: usize) -> Result<i32> {
        if let Some(&(_, shape)) = self.subgraph.sizes.shapes.iter().find(|(of, _)| *of == tensor) {
            return Ok(shape);
        }
        let options = Some(table!(ShapeOptions { out_type: tflite::TensorType::Int32 }));
        let shape = self.size_operator(
            Operator { name: "SHAPE", inputs: vec![tensor], options, ..Operator::default() },
            &TensorType::new(DType::I32, [rank]),
            1,
        );
        self.subgraph.sizes.shapes.push((tensor, shape));
        Ok(shape)
    }

    /// LiteRT works out a STRIDED_SLICE of a shape before it plans its memory, and a SLICE only as the model runs.
    fn element(&mut self, vector: i32, place: usize) -> Result<i32> {
        let mut inputs = vec![vector];
        for bound in [place, place + 1, 1] {
            inputs.push(self.extra_constant("size/number", &Tensor::vector(vec![bound as i32]))?);
        }
        let options = Some(BuiltinOptions::StridedSliceOptions(Box::default()));
        Ok(self.size_operator(
            Operator { name: "STRIDED_SLICE", inputs, options, ..Operator::default() },
            &TensorType::new(DType::I32, [1]),
            1,
        ))
    }

    /// `op` on int32 tensors that are no values of the graph.
    fn size_op(&mut self, op: &Op, operands: Vec<i32>, result: &TensorType) -> Result<i32> {
        let operand_type = TensorType::new(DType::I32, [1]);
        let types = vec![&operand_type; operands.len()];
        let (form, needed) = (crate::tflite::ops::written(op, &types, result), Requirement::of(op, &types, result));
        let mut inputs = operands;
        for attribute in (0..form.operands.len()).filter_map(|position| form.attribute(position)) {
            inputs.push(self.extra_constant("size/shape", attribute)?);
        }
        self.runtime = self.runtime.max(needed.runtime);
        Ok(self.size_operator(
            Operator { name: op.name(), inputs, options: form.options, ..Operator::default() },
            result,
            needed.version,
        ))
    }

    fn size_operator(&mut self, operator: Operator, result: &TensorType, version: i32) -> i32 {
        let tensor = self.subgraph.tensors.computed(&mut self.builder, &self.names.of_extra("size"), result, None);
        self.push(Operator { outputs: vec![tensor], ..operator }, version, &Trace::default());
        tensor
    }
}

/// The error of an op that has something size-dependent which a file cannot compute.
pub(super) fn varies(what: &str) -> Error {
    cannot_stay_open(&format!("that changes {what}"), &Trace::default())
}

/// The series of each element of a few integers.
fn elements_of(tensors: &[Tensor]) -> Result<Vec<Series>> {
    let ty = tensors[0].ty();
    let is_short =
        matches!(ty.dtype, DType::I32 | DType::I64) && !ty.is_quantized() && ty.elements() <= MAX_COMPUTED_ELEMENTS;
    if !is_short || tensors.iter().any(|tensor| tensor.ty() != ty) {
        return Err(varies("one of its constants"));
    }
    let values = tensors.iter().map(Tensor::to_i64).collect_vec();
    if values.iter().flatten().any(|&value| i32::try_from(value).is_err()) {
        return Err(varies("one of its constants"));
    }
    Ok((0..ty.elements()).map(|element| values.iter().map(|values| values[element]).collect()).collect())
}
