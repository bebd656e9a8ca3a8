//! One call of a layer: its options, operands and weights, and the graph that it adds ops to.

mod options;
mod signal;
mod types;

use std::cell::RefCell;

use quantize_graph::{Build, DType, Error, Op, Result, Tensor, TensorType, ValueId, shape};

use super::argument::{Argument, Arguments};
use super::kind::{Import, Kind, Masking};
use super::lora;
use super::network::{Layer, LayerId, Network};
use super::recorded::Recorded;
use super::results::Results;
use super::version::Habit;
use crate::import::ImportOptions;
use crate::import::builder::Builder;
pub(super) use signal::{Mask, Signal};

/// The first argument, by position or by any of its names.
pub(super) const INPUT: &str = "0|inputs|x|sequences|query";

#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub network: &'a Network,
    pub options: &'a ImportOptions<'a>,
    pub results: &'a Results,
}

pub(super) struct Call<'a> {
    pub builder: &'a mut Builder,
    pub context: Context<'a>,
    pub layer: &'a Layer,
    arguments: &'a Arguments,
    recorded: &'a Recorded,
    asked: RefCell<Vec<&'static str>>,
    weights_taken: usize,
    /// The result's type in Keras, where the layer has said so.
    result_dtype: Option<DType>,
}

impl<'a> Call<'a> {
    pub fn new(
        builder: &'a mut Builder,
        context: Context<'a>,
        layer: &'a Layer,
        arguments: &'a Arguments,
        recorded: &'a Recorded,
    ) -> Self {
        Self {
            builder,
            context,
            layer,
            arguments,
            recorded,
            asked: RefCell::default(),
            weights_taken: 0,
            result_dtype: None,
        }
    }

    pub fn import(self, kind: &Kind) -> Result<Vec<Signal>> {
        self.checked(|call| {
            let results = match kind.import {
                Import::Many(import) => import(call)?,
                Import::One(import, masking) => {
                    let (mask, value) = (call.mask_after(masking)?, import(call)?);
                    vec![Signal { value, mask, seen_as: call.result_dtype }]
                }
            };
            call.check_result_types(&results)?;
            Ok(results)
        })
    }

    /// Runs `import` with the options and weights of a layer that this one wraps.
    pub fn inside<T>(&mut self, inner: LayerId, import: impl FnOnce(&mut Call) -> Result<T>) -> Result<T> {
        let (layer, arguments, recorded) = (&self.context.network.layers[inner], Arguments::new(), Recorded::default());
        Call::new(self.builder, self.context, layer, &arguments, &recorded)
            .checked(|call| if call.entry_dtype()?.is_some() { Err(call.dtype_refusal()) } else { import(call) })
    }

    /// Runs `import`, and refuses whatever it left unused.
    fn checked<T>(mut self, import: impl FnOnce(&mut Call) -> Result<T>) -> Result<T> {
        self.check_common_options()?;
        let imported = import(&mut self)?;
        self.check_all_options_were_used()?;
        if self.weights_taken < self.layer.weights.len() {
            let (stored, taken) = (self.layer.weights.len(), self.weights_taken);
            return Err(Error::model(format!("the file holds {stored} weights for a layer that has {taken}")));
        }
        Ok(imported)
    }

    /// Whether the release that saved the file has this habit.
    pub fn follows(&self, habit: Habit) -> bool {
        self.context.network.version.has(habit)
    }

    /// Whether this is a function of TensorFlow, whose rules may not be those of its namesake in `keras.ops`.
    pub fn is_tensorflow_function(&self) -> bool {
        self.layer.class.starts_with("tf.")
    }

    /// Tells it from the layers of other models that have the same name.
    pub fn layer_number(&self) -> usize {
        self.context.network.layers.iter().position(|layer| std::ptr::eq(layer, self.layer)).unwrap_or(0)
    }

    pub fn recorded(&self) -> &'a Recorded {
        self.recorded
    }

    fn mask_after(&mut self, masking: Masking) -> Result<Mask> {
        let is_certain = match masking {
            Masking::Dropped => return Ok(Mask::None),
            Masking::Kept => true,
            Masking::Uncertain => false,
            Masking::KeptBy(habit) => self.follows(habit),
            Masking::KeptUnless(habit) => !self.follows(habit),
        };
        let mask = self.mask()?;
        Ok(if is_certain { mask } else { mask.obscured() })
    }

    /// The mask that a recurrent or TimeDistributed layer passes on.
    pub fn mask_after_sequence(&mut self) -> Result<Mask> {
        let mask = if self.follows(Habit::GivenMasksEnd) { self.own_mask()? } else { self.mask()? };
        if self.follows(Habit::SequencesKeepMasks) {
            return Ok(mask);
        }
        Ok(if self.follows(Habit::SequencesEndMasks) { Mask::None } else { mask.obscured() })
    }

    /// A tensor in any type that holds its numbers, or numbers made into a constant of the widest type among them.
    pub fn held_of(&mut self, value: &Argument, names: &'static str) -> Result<Signal> {
        if let [Argument::Tensor(edge)] = value.items() {
            return self.entering(*edge);
        }
        let (leaves, mut shape, mut level) = (value.leaves(), Vec::new(), value);
        while let Argument::List(items) = level {
            shape.push(items.len());
            level = items.first().unwrap_or(&Argument::None);
        }
        let dtype = match &leaves {
            all if all.iter().all(|leaf| matches!(leaf, Argument::Bool(_))) => DType::Bool,
            all if all.iter().any(|leaf| matches!(leaf, Argument::Float(_))) => DType::F32,
            all if all.iter().all(|leaf| leaf.number().is_some_and(|number| number.abs() <= i32::MAX.into())) => {
                DType::I32
            }
            _ => DType::I64,
        };
        let ty = TensorType::new(dtype, shape);
        ty.check()?;
        let numbers: Option<Vec<_>> = leaves.iter().map(|leaf| leaf.number()).collect();
        let numbers = numbers.filter(|numbers| numbers.len() == ty.elements()).ok_or_else(|| self.refusal(names))?;
        Ok(Signal::unmasked(self.literal(Tensor::from_f64(dtype, ty.shape, numbers))))
    }

    pub fn held(&mut self, names: &'static str) -> Result<Signal> {
        self.held_of(self.option(names), names)
    }

    /// Like [`Self::held_of`], in the type that it has in Keras.
    fn signal_of(&mut self, value: &Argument, names: &'static str) -> Result<Signal> {
        let held = self.held_of(value, names)?;
        Ok(Signal::new(held.typed(self)?, held.mask))
    }

    pub fn signal(&mut self, names: &'static str) -> Result<Signal> {
        self.signal_of(self.option(names), names)
    }

    pub fn signals(&mut self, names: &'static str) -> Result<Vec<Signal>> {
        self.option(names).items().iter().map(|item| self.signal_of(item, names)).collect()
    }

    pub fn tensor(&mut self, names: &'static str) -> Result<ValueId> {
        Ok(self.signal(names)?.value)
    }

    pub fn floats(&mut self, names: &'static str) -> Result<ValueId> {
        let held = self.held(names)?;
        self.cast(held.value, DType::F32)
    }

    /// The first argument as floats, which is what most layers work on.
    pub fn input(&mut self) -> Result<ValueId> {
        self.floats(INPUT)
    }

    /// The mask given as `name`, or else the one that came with `signal`.
    pub fn mask_or(&mut self, name: &'static str, signal: Signal) -> Result<Mask> {
        self.mask_in(self.option(name), name, signal)
    }

    /// The mask in `given`, which is all or part of the option `name`, or else the one that came with `signal`.
    pub fn mask_in(&mut self, given: &Argument, name: &'static str, signal: Signal) -> Result<Mask> {
        let Some(edge) = given.edges().next() else {
            let is_absent = given.leaves().iter().all(|leaf| leaf.is_none());
            return if is_absent { Ok(signal.mask) } else { Err(self.refusal(name)) };
        };
        let mask = self.context.results.get(edge)?.value;
        self.cast(mask, DType::Bool).map(Mask::Known)
    }

    /// The mask for the first argument.
    pub fn mask(&mut self) -> Result<Mask> {
        self.first_operand()?.map_or(Ok(Mask::None), |first| self.mask_or("mask", first))
    }

    /// The mask that came with the first argument, whatever the call gives as `mask`.
    fn own_mask(&self) -> Result<Mask> {
        Ok(self.first_operand()?.map_or(Mask::None, |first| first.mask))
    }

    fn first_operand(&self) -> Result<Option<Signal>> {
        self.option(INPUT).edges().next().map(|edge| self.context.results.get(edge)).transpose()
    }

    /// The length of an axis of `x`, which may count from the end.
    pub fn length(&self, x: ValueId, axis: i64) -> Result<usize> {
        Ok(self.type_of(x).shape[shape::axis(axis, self.rank_of(x))?])
    }

    /// The layer's next variable, whatever its shape.
    pub fn any_weight(&mut self) -> Result<ValueId> {
        let missing = || Error::model("the file does not hold the weights that its config describes");
        let mut tensor = self.layer.weights.get(self.weights_taken).ok_or_else(missing)?.read()?;
        if let (0, Some([down, up])) = (self.weights_taken, &self.layer.adapters) {
            let rank = self.number_or("lora_rank", 1.0)?;
            let scale = self.number_or("lora_alpha", rank)? / rank;
            tensor = lora::merged(&tensor, &down.read()?, &up.read()?, scale as f32)?;
        }
        self.weights_taken += 1;
        Ok(self.literal(tensor))
    }

    pub fn weight(&mut self, shape: &[usize]) -> Result<ValueId> {
        let weight = self.any_weight()?;
        match self.shape_of(weight) {
            stored if stored == shape => Ok(weight),
            stored => Err(Error::model(format!("a weight has the shape {stored:?}, but its input needs {shape:?}"))
                .help("check the shapes given with --input, and that the model loads in Keras")),
        }
    }

    /// The next variable, unless the option `switch` is off.
    pub fn weight_if(&mut self, switch: &'static str, shape: &[usize]) -> Result<Option<ValueId>> {
        self.flag(switch, true)?.then(|| self.weight(shape)).transpose()
    }

    /// The next variable, a kernel of `[in, out]`, as FULLY_CONNECTED wants it.
    pub fn matrix(&mut self, inputs: usize, outputs: usize) -> Result<ValueId> {
        let kernel = self.weight(&[inputs, outputs])?;
        self.transpose(kernel, &[1, 0])
    }
}

impl Build for Call<'_> {
    fn has_open_sizes(&self) -> bool {
        self.builder.has_open_sizes()
    }

    fn type_of(&self, value: ValueId) -> &TensorType {
        self.builder.type_of(value)
    }

    fn constant_of(&self, value: ValueId) -> Option<&Tensor> {
        self.builder.constant_of(value)
    }

    fn literal(&mut self, tensor: Tensor) -> ValueId {
        self.builder.literal(tensor)
    }

    fn add_multi(&mut self, op: Op, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        self.builder.add_multi(op, inputs)
    }
}
