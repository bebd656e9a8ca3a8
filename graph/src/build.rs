//! The vocabulary for adding ops, shared by importers, rewrite rules and tests.

use crate::{Binary, DType, Graph, Op, PadMode, Reduction, Result, Tensor, TensorType, Trace, Unary, ValueId};

/// Something that ops can be added to. The shorthands add nothing where the op would do nothing.
pub trait Build {
    fn type_of(&self, value: ValueId) -> &TensorType;

    fn constant_of(&self, value: ValueId) -> Option<&Tensor>;

    fn literal(&mut self, tensor: Tensor) -> ValueId;

    /// Adds `op`, and returns all of its outputs.
    fn add_multi(&mut self, op: Op, inputs: &[ValueId]) -> Result<Vec<ValueId>>;

    /// Whether the same ops are wanted at other sizes too. One that does nothing at this size is then added all the same.
    fn has_open_sizes(&self) -> bool {
        false
    }

    fn add(&mut self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        Ok(self.add_multi(op, inputs)?[0])
    }

    fn shape_of(&self, value: ValueId) -> Vec<usize> {
        self.type_of(value).shape.clone()
    }

    fn rank_of(&self, value: ValueId) -> usize {
        self.type_of(value).rank()
    }

    fn dtype_of(&self, value: ValueId) -> DType {
        self.type_of(value).dtype
    }

    /// A scalar constant with the element type of `like`.
    fn number(&mut self, number: f64, like: ValueId) -> ValueId {
        self.literal(Tensor::from_f64(self.dtype_of(like), [], [number]))
    }

    /// A float bias that changes nothing.
    fn zero_bias(&mut self, channels: usize) -> ValueId {
        self.literal(Tensor::zeros(TensorType::f32([channels])))
    }

    fn unary(&mut self, kind: Unary, x: ValueId) -> Result<ValueId> {
        self.add(Op::Unary(kind), &[x])
    }

    fn binary(&mut self, kind: Binary, a: ValueId, b: ValueId) -> Result<ValueId> {
        self.add(Op::binary(kind), &[a, b])
    }

    /// `x` with a number on its right.
    fn binary_number(&mut self, kind: Binary, x: ValueId, number: f64) -> Result<ValueId> {
        let number = self.number(number, x);
        self.binary(kind, x, number)
    }

    fn clamp(&mut self, x: ValueId, min: f32, max: f32) -> Result<ValueId> {
        if (min, max) == (f32::NEG_INFINITY, f32::INFINITY) {
            return Ok(x);
        }
        self.add(Op::Clamp { min, max }, &[x])
    }

    fn cast(&mut self, x: ValueId, dtype: DType) -> Result<ValueId> {
        if self.dtype_of(x) == dtype { Ok(x) } else { self.add(Op::Cast(dtype), &[x]) }
    }

    /// `axes` may come in any order, and repeat.
    fn reduce(&mut self, kind: Reduction, x: ValueId, axes: &[usize], keep_dims: bool) -> Result<ValueId> {
        let mut axes = axes.to_vec();
        axes.sort_unstable();
        axes.dedup();
        if axes.is_empty() { Ok(x) } else { self.add(Op::Reduce { kind, axes, keep_dims }, &[x]) }
    }

    fn reshape(&mut self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        if self.type_of(x).shape == shape && !self.has_open_sizes() {
            return Ok(x);
        }
        self.add(Op::Reshape { shape: shape.to_vec() }, &[x])
    }

    fn transpose(&mut self, x: ValueId, permutation: &[usize]) -> Result<ValueId> {
        if permutation.iter().copied().eq(0..self.rank_of(x)) {
            return Ok(x);
        }
        self.add(Op::Transpose { permutation: permutation.to_vec() }, &[x])
    }

    /// Applies an op that works along the last axis, such as softmax, along `axis`.
    fn along_axis(&mut self, op: Op, x: ValueId, axis: i64) -> Result<ValueId> {
        let rank = self.rank_of(x);
        let axis = crate::shape::axis(axis, rank)?;
        let order: Vec<_> = (0..rank).filter(|&other| other != axis).chain([axis]).collect();
        let moved = self.transpose(x, &order)?;
        let result = self.add(op, &[moved])?;
        self.transpose(result, &crate::shape::inverse(&order))
    }

    fn slice(&mut self, x: ValueId, begin: &[usize], size: &[usize]) -> Result<ValueId> {
        if self.type_of(x).shape == size && begin.iter().all(|&first| first == 0) && !self.has_open_sizes() {
            return Ok(x);
        }
        self.add(Op::Slice { begin: begin.to_vec(), size: size.to_vec(), step: vec![1; size.len()] }, &[x])
    }

    /// `length` elements from `first` on along `axis`, and all of every other axis.
    fn narrow(&mut self, x: ValueId, axis: usize, first: usize, length: usize) -> Result<ValueId> {
        let mut size = self.shape_of(x);
        let axis = crate::shape::axis(axis as i64, size.len())?;
        let mut begin = vec![0; size.len()];
        (begin[axis], size[axis]) = (first, length);
        self.slice(x, &begin, &size)
    }

    /// `stack` with `row` at the int32 `index` of its first axis.
    fn set_row(&mut self, stack: ValueId, index: ValueId, row: ValueId) -> Result<ValueId> {
        let first_axis = (0..self.rank_of(stack)).map(|axis| i32::from(axis == 0));
        let first_axis = self.literal(Tensor::vector(first_axis.collect()));
        let starts = self.binary(Binary::Mul, index, first_axis)?;
        let row = self.reshape(row, &[&[1], &self.shape_of(row)[..]].concat())?;
        self.add(Op::UpdateSlice, &[starts, stack, row])
    }

    fn concat(&mut self, parts: &[ValueId], axis: usize) -> Result<ValueId> {
        if let [only] = parts { Ok(*only) } else { self.add(Op::Concat { axis }, parts) }
    }

    fn split(&mut self, x: ValueId, axis: usize, sizes: &[usize]) -> Result<Vec<ValueId>> {
        if self.type_of(x).shape.get(axis).is_some_and(|&whole| sizes == [whole]) {
            return Ok(vec![x]);
        }
        self.add_multi(Op::Split { axis, sizes: sizes.to_vec() }, &[x])
    }

    fn pad(&mut self, x: ValueId, amounts: &[[usize; 2]], mode: PadMode) -> Result<ValueId> {
        if amounts.iter().all(|&amount| amount == [0, 0]) && !self.has_open_sizes() {
            return Ok(x);
        }
        self.add(Op::Pad { amounts: amounts.to_vec(), mode }, &[x])
    }

    fn broadcast_to(&mut self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        if self.type_of(x).shape == shape && !self.has_open_sizes() {
            return Ok(x);
        }
        self.add(Op::BroadcastTo { shape: shape.to_vec() }, &[x])
    }
}

/// Nodes added this way are named after their op and position, which suits graphs made in code.
impl Build for Graph {
    fn type_of(&self, value: ValueId) -> &TensorType {
        self.ty(value)
    }

    fn constant_of(&self, value: ValueId) -> Option<&Tensor> {
        self.constant(value)
    }

    fn literal(&mut self, tensor: Tensor) -> ValueId {
        self.add_constant(tensor)
    }

    fn add_multi(&mut self, op: Op, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let name = format!("{}_{}", op.name().to_lowercase(), self.node_count());
        self.add_node(op, inputs, Trace::new(&name, "", Vec::new()))
    }
}
