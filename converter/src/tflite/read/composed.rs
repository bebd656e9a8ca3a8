//! Builtins that are several ops of ours, or none, or that take more than a line to read.

use itertools::Itertools;
use quantize_graph::{
    Binary, Build, Custom, DType, Detection, Error, Op, PadMode, Reduction, Resize, Result, Tensor, TensorType,
    ValueId, shape,
};

use super::file::StoredOperator;
use super::operator::{Operator, options};
use super::sequences::LSTM;
use crate::import::compose::{self, StridedSlice};
use crate::tflite::detection::DetectionOptions;

pub(super) const MEDIAPIPE_TRANSPOSED_CONVOLUTION: &str = "Convolution2DTransposeBias";

impl Operator<'_, '_> {
    /// The operator's results, unless we do not know it.
    pub fn results(&mut self) -> Result<Option<Vec<ValueId>>> {
        let name = &*self.stored.name;
        if self.stored.is_custom {
            return self.custom().map(Some);
        }
        if let Some((op, count)) = self.direct(name)? {
            return self.apply(op, count).map(Some);
        }
        if let Some(result) = self.composed(name)? {
            return Ok(Some(vec![result]));
        }
        Ok(Some(match name {
            "CONV_2D" => self.convolution()?,
            "DEPTHWISE_CONV_2D" => self.depthwise()?,
            "TRANSPOSE_CONV" => self.transposed_convolution()?,
            "FULLY_CONNECTED" => self.fully_connected()?,
            "BATCH_MATMUL" => {
                let (it, inputs) = (options!(self, BatchMatMulOptions), [self.input(0)?, self.weights(1)?]);
                self.emit(Op::BatchMatMul { transpose_a: it.adj_x, transpose_b: it.adj_y }, &inputs)?
            }
            "DEQUANTIZE" => self.weights(0).and_then(|x| self.emit(Op::Dequantize, &[x]))?,
            "EMBEDDING_LOOKUP" if self.output_dtype()? == DType::F32 => {
                let inputs = [self.input(0)?, self.weights(1)?];
                self.emit(Op::EmbeddingLookup, &inputs)?
            }
            "EMBEDDING_LOOKUP" => {
                let inputs = [self.input(1)?, self.input(0)?];
                self.emit(Op::Gather { axis: 0, batch_dims: 0 }, &inputs)?
            }
            "MEAN" => self.reduce(Reduction::Mean)?,
            "SUM" => self.reduce(Reduction::Sum)?,
            "REDUCE_MAX" => self.reduce(Reduction::Max)?,
            "REDUCE_MIN" => self.reduce(Reduction::Min)?,
            "REDUCE_PROD" => self.reduce(Reduction::Product)?,
            "REDUCE_ANY" => self.reduce(Reduction::Any)?,
            "REDUCE_ALL" => self.reduce(Reduction::All)?,
            "SPLIT" => {
                let (axis, x, count) = (self.axis(0, 1)?, self.input(1)?, self.stored.outputs.len());
                let sizes = vec![self.builder.shape_of(x)[axis] / count.max(1); count];
                self.emit(Op::Split { axis, sizes }, &[x])?
            }
            "NON_MAX_SUPPRESSION_V4" | "NON_MAX_SUPPRESSION_V5" => self.non_max_suppression(name.ends_with('5'))?,
            "UNPACK" => {
                let (x, axis) = (self.input(0)?, options!(self, UnpackOptions).axis);
                compose::unstack(self.builder, x, axis.into())?
            }
            _ => return Ok(None),
        }))
    }

    fn custom(&mut self) -> Result<Vec<ValueId>> {
        if self.stored.name == MEDIAPIPE_TRANSPOSED_CONVOLUTION {
            return self.mediapipe_transposed_convolution();
        }
        if self.stored.name == Detection::NAME {
            let detection = DetectionOptions::read(&self.stored.custom_options)?.meaning()?;
            let inputs = self.inputs()?;
            let real = |x| match self.builder.type_of(x).is_quantized() {
                true => self
                    .builder
                    .add_typed(Op::Dequantize, &[x], vec![TensorType::f32(self.builder.shape_of(x))])
                    .map(|y| y[0]),
                false => Ok(x),
            };
            let operands: Vec<_> = inputs.into_iter().map(real).try_collect()?;
            return self.builder.add_multi(Op::Detect(detection), &operands);
        }
        let results: Vec<_> = (0..self.stored.outputs.len()).map(|place| self.output_type(place)).try_collect()?;
        let (inputs, StoredOperator { name, version, custom_options, .. }) = (self.inputs()?, self.stored);
        if self.builder.has_open_sizes() {
            return Err(Error::unsupported("a custom operator cannot follow an open size"));
        }
        let custom = Custom { name: name.to_string(), version: *version, options: custom_options.clone(), results };
        self.builder.add_multi(Op::Custom(Box::new(custom)), &inputs)
    }

    fn non_max_suppression(&mut self, gives_scores: bool) -> Result<Vec<ValueId>> {
        if gives_scores && self.known(5, "sigma")?.splat() != Some(0.0) {
            return Err(Error::unsupported("soft suppression is not supported"));
        }
        let count = compose::sizes(&[self.integer(2, "count")?], "count")?[0];
        let operands = [self.input(0)?, self.input(1)?, self.input(3)?, self.input(4)?];
        let mut results = self.builder.add_multi(Op::NonMaxSuppression { count }, &operands)?;
        if gives_scores {
            let kept = compose::Survivors { places: results[0], count: results[1] };
            results.insert(1, kept.rows_of(self.builder, operands[1])?);
        }
        Ok(results)
    }

    /// Builtins with one result that are several ops of ours, or none.
    fn composed(&mut self, name: &str) -> Result<Option<ValueId>> {
        let result = match name {
            "RESHAPE" | "SQUEEZE" => self.input(0).and_then(|x| self.reshaped(x)),
            "DYNAMIC_UPDATE_SLICE" => {
                let (x, update, starts) = (self.input(0)?, self.input(1)?, self.input(2)?);
                let starts = self.builder.cast(starts, DType::I32)?;
                Ok(self.emit(Op::UpdateSlice, &[starts, x, update])?[0])
            }
            "EXPAND_DIMS" => {
                let (x, axis) = (self.input(0)?, self.integer(1, "axis")?);
                compose::expand_dims(self.builder, x, axis)
            }
            "PACK" => {
                let (parts, axis) = (self.inputs()?, options!(self, PackOptions).axis);
                compose::stack(self.builder, &parts, axis.into())
            }
            "STRIDED_SLICE" => self.strided_slice(),
            "REVERSE_V2" => {
                let (x, axes) = (self.input(0)?, self.axes()?);
                axes.into_iter().try_fold(x, |x, axis| self.builder.add(Op::Reverse { axis }, &[x]))
            }
            "SELECT" => self.select_rows(),
            "ONE_HOT" => self.one_hot(),
            "ADD_N" => {
                let terms = self.inputs()?;
                if terms.iter().any(|&term| self.builder.type_of(term).is_quantized()) {
                    return Err(Error::unsupported("it is quantized"));
                }
                compose::add_n(self.builder, &terms)
            }
            "L2_POOL_2D" => self.l2_pool(),
            LSTM => self.lstm(),
            // Sparse constants are expanded as they are read.
            "DENSIFY" => self.weights(0),
            "SHAPE" => {
                let (x, dtype) = (self.weights(0)?, self.output_dtype()?);
                Ok(compose::shape_tensor(self.builder, x, dtype))
            }
            "RANK" => self.rank(0).map(|rank| self.builder.literal(Tensor::scalar(rank as i32))),
            "BROADCAST_ARGS" => {
                let sizes = shape::broadcast(&self.sizes(0, "shape")?, &self.sizes(1, "shape")?)?;
                let tensor =
                    Tensor::from_f64(self.output_dtype()?, [sizes.len()], sizes.iter().map(|&size| size as f64));
                Ok(self.builder.literal(tensor))
            }
            "FILL" => {
                let (shape, value) = (self.sizes(0, "shape")?, self.input(1)?);
                self.builder.broadcast_to(value, &shape)
            }
            "ZEROS_LIKE" => {
                let x = self.input(0)?;
                let zero = self.builder.number(0.0, x);
                self.builder.broadcast_to(zero, &self.builder.shape_of(x))
            }
            "RANGE" => {
                let bounds = [self.input(0)?, self.input(1)?, self.input(2)?];
                let usual = self.output_type(0)?.elements();
                compose::range_between(self.builder, bounds, Some(usual).filter(|&length| length > 1))
            }
            "RANDOM_STANDARD_NORMAL" | "RANDOM_UNIFORM" => {
                let shape = self.sizes(0, "shape")?;
                self.builder.noise(name == "RANDOM_STANDARD_NORMAL", shape)
            }
            "BUCKETIZE" => {
                let boundaries = options!(self, BucketizeOptions).boundaries.unwrap_or_default();
                self.input(0).and_then(|x| compose::bucketize(self.builder, x, &boundaries))
            }
            _ => return Ok(None),
        };
        result.map(Some)
    }

    fn reduce(&mut self, kind: Reduction) -> Result<Vec<ValueId>> {
        let (x, axes, keep_dims) = (self.input(0)?, self.axes()?, options!(self, ReducerOptions).keep_dims);
        let does_nothing = axes.is_empty() && !self.builder.type_of(x).is_quantized();
        if does_nothing { Ok(vec![x]) } else { self.emit(Op::Reduce { kind, axes, keep_dims }, &[x]) }
    }

    /// What a SQUEEZE or a RESHAPE makes of `x`. The shape is the second operand if that is a vector, and otherwise in the options.
    pub fn reshaped(&mut self, x: ValueId) -> Result<ValueId> {
        if self.stored.name == "SQUEEZE" {
            let axes = widened(options!(self, SqueezeOptions).squeeze_dims);
            return compose::squeeze(self.builder, x, &axes);
        }
        let wanted = match self.parameter(1)? {
            Some(shape) if self.builder.rank_of(shape) == 1 => self.integers(1, "shape")?,
            // Old converters wrote a scalar's shape as one zero.
            _ => widened(options!(self, ReshapeOptions).new_shape.filter(|shape| *shape != [0])),
        };
        compose::reshape_inferring(self.builder, x, &wanted)
    }

    /// A size of −1 takes the rest of its axis.
    pub fn slice(&mut self) -> Result<Op> {
        let (x, begin, mut sizes) = (self.input(0)?, self.sizes(1, "start")?, self.integers(2, "size")?);
        for ((size, &first), whole) in sizes.iter_mut().zip(&begin).zip(self.builder.shape_of(x)) {
            if *size == -1 {
                *size = whole as i64 - first as i64;
            }
        }
        Ok(Op::Slice { step: vec![1; begin.len()], begin, size: compose::sizes(&sizes, "size")? })
    }

    fn strided_slice(&mut self) -> Result<ValueId> {
        let (x, it) = (self.input(0)?, options!(self, StridedSliceOptions));
        let (begin, end) = (self.input(1)?, self.input(2)?);
        let end = if it.offset { self.builder.binary(Binary::Add, end, begin)? } else { end };
        let slice = StridedSlice {
            begin: Vec::new(),
            end: Vec::new(),
            strides: self.integers(3, "strides")?,
            begin_mask: it.begin_mask.into(),
            end_mask: it.end_mask.into(),
            ellipsis_mask: it.ellipsis_mask.into(),
            new_axis_mask: it.new_axis_mask.into(),
            shrink_axis_mask: it.shrink_axis_mask.into(),
        };
        compose::slice_between(self.builder, x, [begin, end], slice)
    }

    /// One size may be −1, and takes what the others leave.
    pub fn uneven_split(&mut self) -> Result<Op> {
        let (x, axis, mut sizes) = (self.input(0)?, self.axis(2, 0)?, self.integers(1, "sizes")?);
        if sizes.len() != self.stored.outputs.len() {
            return Err(Error::model(format!(
                "it has {} sizes for {} outputs",
                sizes.len(),
                self.stored.outputs.len()
            )));
        }
        if let Some(open) = sizes.iter().position(|&size| size == -1) {
            let whole = self.builder.shape_of(x)[axis] as i64;
            sizes[open] = sizes.iter().fold(whole - 1, |rest, &size| rest.saturating_sub(size));
        }
        Ok(Op::Split { axis, sizes: compose::sizes(&sizes, "sizes")? })
    }

    pub fn pad_value(&mut self) -> Result<PadMode> {
        if self.parameter(2)?.is_none() {
            return Ok(PadMode::Constant(0.0));
        }
        let value = self.known(2, "padding value")?;
        let is_plain_integer = value.dtype().is_integer() && !value.ty().is_quantized();
        match value.to_f32()[..] {
            [number]
                if !is_plain_integer || Tensor::from_f64(value.dtype(), value.shape(), [number.into()]) == value =>
            {
                Ok(PadMode::Constant(number))
            }
            _ => Err(Error::unsupported("its padding value is not one number that a float32 can hold")),
        }
    }

    pub fn resize(&mut self, kind: Resize, align_corners: bool, half_pixel_centers: bool) -> Result<Op> {
        let size = self.sizes(1, "size")?.try_into().map_err(|_| Error::model("its size must be two numbers"))?;
        Ok(Op::Resize { kind, size, align_corners, half_pixel_centers })
    }

    /// The first SELECT, where a vector of conditions chooses along the first axis.
    fn select_rows(&mut self) -> Result<ValueId> {
        let (condition, if_true, if_false) = (self.input(0)?, self.input(1)?, self.input(2)?);
        let mut shape = self.builder.shape_of(condition);
        if shape.len() == 1 {
            shape.resize(self.builder.rank_of(if_true).max(1), 1);
        }
        let condition = self.builder.reshape(condition, &shape)?;
        Ok(self.emit(Op::Select, &[condition, if_true, if_false])?[0])
    }

    fn one_hot(&mut self) -> Result<ValueId> {
        let (indices, on, off) = (self.input(0)?, self.input(2)?, self.input(3)?);
        let axis = shape::axis(options!(self, OneHotOptions).axis.into(), self.builder.rank_of(indices) + 1)?;
        let depth = compose::sizes(&[self.integer(1, "depth")?], "depth")?[0];
        let inputs = [indices, self.builder.reshape(on, &[])?, self.builder.reshape(off, &[])?];
        Ok(self.emit(Op::OneHot { depth, axis }, &inputs)?[0])
    }
}

fn widened(values: Option<Vec<i32>>) -> Vec<i64> {
    values.into_iter().flatten().map(i64::from).collect()
}
