//! One stored operator being translated: its operands, its options and its results.

use std::collections::HashMap;

use quantize_graph::{Activation, Build, DType, Error, Op, Result, Tensor, TensorType, ValueId, infer, shape};
use quantize_schemas::tflite::{ActivationFunctionType, BuiltinOptions};

use super::file::{Fault, File, StoredOperator};
use super::subgraphs::Shared;
use super::tensors;
use crate::import::builder::Builder;
use crate::import::compose;
use crate::tflite::ACTIVATIONS;

/// The value of each tensor that has been read or computed.
pub(in crate::tflite) struct Values<'f> {
    pub file: &'f File<'f>,
    pub shared: &'f Shared<'f>,
    /// How many subgraphs lie around it.
    pub depth: usize,
    known: Vec<Option<ValueId>>,
    /// The tensors that are no values of the graph.
    pub others: HashMap<usize, Other>,
    /// The results of DEQUANTIZE on constants, and those constants.
    widened: HashMap<ValueId, Tensor>,
}

#[derive(Clone, Copy)]
pub(in crate::tflite) enum Other {
    /// Real and imaginary parts.
    Complex([ValueId; 2]),
    /// A SLICE of `whole` that has a computed start or size.
    Part { whole: ValueId, begin: ValueId, size: ValueId },
}

impl<'f> Values<'f> {
    pub fn new(file: &'f File<'f>, shared: &'f Shared<'f>, depth: usize) -> Self {
        Self {
            file,
            shared,
            depth,
            known: vec![None; file.tensors.len()],
            others: HashMap::new(),
            widened: HashMap::new(),
        }
    }

    pub fn is_known(&self, tensor: usize) -> bool {
        self.known[tensor].is_some()
    }

    /// A tensor that `--input` cut the model at keeps its value.
    pub fn set(&mut self, tensor: usize, value: ValueId) {
        self.known[tensor].get_or_insert(value);
    }

    pub fn get(&mut self, builder: &mut Builder, tensor: usize) -> Result<ValueId> {
        if let Some(value) = self.known[tensor] {
            return Ok(value);
        }
        match self.others.get(&tensor) {
            Some(Other::Complex(_)) => return Err(Error::unsupported("it takes complex numbers")),
            Some(Other::Part { .. }) => {
                return Err(Error::unsupported("it takes a SLICE whose bounds are computed at run time"));
            }
            None => {}
        }
        let stored = &self.file.tensors[tensor];
        let missing = || Error::model(format!("tensor {} is read before any operator computes it", stored.name));
        let constant = tensors::constant(self.file, stored)?.ok_or_else(missing)?;
        Ok(*self.known[tensor].insert(builder.literal(constant)))
    }
}

pub(in crate::tflite) struct Operator<'a, 'f> {
    pub builder: &'a mut Builder,
    pub values: &'a mut Values<'f>,
    pub stored: &'f StoredOperator<'f>,
}

/// The operator's options table of this name. Where it has none, runtimes use the defaults.
macro_rules! options {
    ($operator:expr, $name:ident) => {
        match $operator.options()? {
            Some(quantize_schemas::tflite::BuiltinOptions::$name(table)) => *table,
            _ => Default::default(),
        }
    };
}
pub(in crate::tflite) use options;

impl Operator<'_, '_> {
    /// Adds the operator to the graph, and returns whether it is one that we know.
    pub fn translate(mut self) -> Result<bool> {
        if !self.stored.is_custom && (self.steering()? || self.on_spectrum()? || self.on_list()?) {
            return Ok(true);
        }
        let Some(results) = self.results()? else { return Ok(false) };
        let stated = results.into_iter().enumerate().map(|(position, result)| self.as_stated(result, position));
        let results = stated.collect::<Result<Vec<_>>>()?;
        self.give(&results).map(|()| true)
    }

    /// Gives its first output a tensor that is no value of the graph.
    pub fn give_other(&mut self, other: Other) {
        self.values.others.extend(self.stored.outputs.iter().flatten().next().map(|&tensor| (tensor, other)));
    }

    pub fn other(&self, position: usize) -> Option<Other> {
        self.values.others.get(&self.stored.inputs.get(position).copied()??).copied()
    }

    /// Gives its outputs these values, whatever types the file states.
    pub fn give(&mut self, results: &[ValueId]) -> Result<()> {
        if results.len() != self.stored.outputs.len() {
            return Err(Error::model(format!("it has {} outputs, not {}", self.stored.outputs.len(), results.len())));
        }
        let outputs = self.stored.outputs.iter().zip(results);
        outputs.for_each(|(tensor, &result)| tensor.iter().for_each(|&tensor| self.values.set(tensor, result)));
        Ok(())
    }

    /// `value` with the scale that the file gives to the tensor that it is copied into.
    pub fn relabelled(&mut self, value: ValueId, stated: &TensorType) -> Result<ValueId> {
        let own = self.builder.type_of(value).clone();
        let stated = stated.with_shape(own.shape.clone());
        if !own.is_quantized() || !stated.is_quantized() || own == stated || own.dtype != stated.dtype {
            return Ok(value);
        }
        Ok(self.builder.add_typed(Op::Reshape { shape: own.shape }, &[value], vec![stated])?[0])
    }

    /// Checks a result's type against the file's. Ops that move integers leave them as they are, even
    /// where the file gives the result another scale.
    fn as_stated(&mut self, result: ValueId, position: usize) -> Result<ValueId> {
        let computed = self.builder.type_of(result).clone();
        let stated = self.output_type(position)?.with_shape(computed.shape.clone());
        if stated.dtype != computed.dtype {
            return Err(Error::unsupported(format!(
                "its result is stored as {}, not {}",
                stated.dtype, computed.dtype
            )));
        }
        self.relabelled(result, &stated)
    }

    /// Adds `op` as the whole of this operator, so with the file's quantization of its results.
    pub fn emit(&mut self, op: Op, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let types: Vec<_> = inputs.iter().map(|&input| self.builder.type_of(input)).collect();
        let casts_to_levels = op == Op::Cast(DType::I8) && self.output_type(0)?.scale_and_zero() == Some((1.0, 0));
        let makes_levels = op == Op::Quantize || casts_to_levels;
        if !makes_levels && op != Op::Dequantize && !types.iter().any(|ty| ty.is_quantized()) {
            return self.builder.add_multi(op, inputs);
        }
        let mut outputs = infer(&op, &types)?;
        for (position, output) in outputs.iter_mut().enumerate().filter(|(_, ty)| ty.is_quantized() || makes_levels) {
            *output = self.output_type(position)?.with_shape(output.shape.clone());
        }
        let constant = self.builder.constant_of(inputs[0]).filter(|_| op == Op::Dequantize).cloned();
        let results = self.builder.add_typed(op, inputs, outputs)?;
        self.values.widened.extend(constant.map(|constant| (results[0], constant)));
        Ok(results)
    }

    /// Like [`Self::emit`], on the first `count` operands.
    pub fn apply(&mut self, op: Op, count: usize) -> Result<Vec<ValueId>> {
        let inputs = (0..count).map(|position| self.input(position)).collect::<Result<Vec<_>>>()?;
        self.emit(op, &inputs)
    }

    pub fn options(&self) -> Result<Option<BuiltinOptions>> {
        let read = || self.stored.table.builtin_options()?.map(BuiltinOptions::try_from).transpose();
        Ok(read().map_err(Fault::from)?)
    }

    /// An operand that may be left out, and may have a scale for each channel.
    pub fn parameter(&mut self, position: usize) -> Result<Option<ValueId>> {
        let tensor = self.stored.inputs.get(position).copied().flatten();
        tensor.map(|tensor| self.values.get(self.builder, tensor)).transpose()
    }

    /// An operand that may have a scale for each channel.
    pub fn weights(&mut self, position: usize) -> Result<ValueId> {
        self.parameter(position)?.ok_or_else(|| Error::model(format!("its operand {position} is missing")))
    }

    pub fn input(&mut self, position: usize) -> Result<ValueId> {
        let value = self.weights(position)?;
        let ty = self.builder.type_of(value);
        if ty.is_quantized() && ty.scale_and_zero().is_none() {
            return Err(Error::unsupported(format!("its operand {position} has more than one scale")));
        }
        Ok(value)
    }

    pub fn inputs(&mut self) -> Result<Vec<ValueId>> {
        (0..self.stored.inputs.len()).map(|position| self.input(position)).collect()
    }

    pub fn rank(&mut self, position: usize) -> Result<usize> {
        self.input(position).map(|value| self.builder.rank_of(value))
    }

    /// An operand that must be constant, though it may be stored narrower; `what` names it in the error.
    pub fn known(&mut self, position: usize, what: &str) -> Result<Tensor> {
        let value = self.input(position)?;
        match self.values.widened.get(&value) {
            Some(narrow) => Ok(Tensor::new(narrow.shape(), narrow.to_f32().into_owned())),
            None => self.builder.known(value, what),
        }
    }

    pub fn integers(&mut self, position: usize, what: &str) -> Result<Vec<i64>> {
        Ok(self.known(position, what)?.to_i64())
    }

    pub fn integer(&mut self, position: usize, what: &str) -> Result<i64> {
        match self.integers(position, what)?[..] {
            [only] => Ok(only),
            _ => Err(Error::model(format!("its {what} must be one number"))),
        }
    }

    pub fn sizes(&mut self, position: usize, what: &str) -> Result<Vec<usize>> {
        compose::sizes(&self.integers(position, what)?, what)
    }

    pub fn pairs(&mut self, position: usize, what: &str) -> Result<Vec<[usize; 2]>> {
        Ok(self.sizes(position, what)?.as_chunks().0.to_vec())
    }

    /// The axis of the operand `data` that the operand at `position` names.
    pub fn axis(&mut self, position: usize, data: usize) -> Result<usize> {
        shape::axis(self.integer(position, "axis")?, self.rank(data)?)
    }

    /// The axes of the first operand that the second names, ascending and distinct.
    pub fn axes(&mut self) -> Result<Vec<usize>> {
        let rank = self.rank(0)?;
        let axes = self.integers(1, "axes")?.into_iter().map(|axis| shape::axis(axis, rank));
        Ok(axes.collect::<Result<std::collections::BTreeSet<_>>>()?.into_iter().collect())
    }

    /// A result's type in the file. Its shape may be out of date.
    pub fn output_type(&self, position: usize) -> Result<TensorType> {
        let tensor = self.stored.outputs.get(position).copied().flatten();
        let tensor = tensor.ok_or_else(|| Error::model(format!("its output {position} is missing")))?;
        Ok(tensors::type_of(self.values.file, &self.values.file.tensors[tensor])?)
    }

    pub fn output_dtype(&self) -> Result<DType> {
        Ok(self.output_type(0)?.dtype)
    }
}

pub(in crate::tflite) fn activation(stored: ActivationFunctionType) -> Result<Activation> {
    ACTIVATIONS.read(stored).ok_or_else(|| Error::unsupported(format!("it has the fused activation {stored:?}")))
}

/// An option that must not be negative; `what` names it in the error.
pub(in crate::tflite) fn size(value: i32, what: &str) -> Result<usize> {
    Ok(compose::sizes(&[value.into()], what)?[0])
}
