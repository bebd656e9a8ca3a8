//! One call of a layer: its options, operands and weights, and the graph that it adds ops to.
//!
//! An option is an entry of the layer's config, or an argument of the call. Each is asked for by all of
//! its spellings, as in `"1|y"`, where a number is a position. One that nothing asked for is refused.

use std::cell::RefCell;

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Op, Result, Tensor, TensorType, ValueId, shape};

use super::argument::{Argument, Arguments};
use super::kind::{Import, Kind, Masking};
use super::network::{Layer, LayerId, Network};
use super::walk::Results;
use crate::import::builder::Builder;
use crate::import::{ImportOptions, compose};

/// The first argument, by position or by any of its names.
pub(super) const INPUT: &str = "0|inputs|x|sequences|query";

/// Options that only steer training or speed, or that repeat what the weights and operands say.
const WITHOUT_EFFECT: &str = "name|trainable|dtype|autocast|seed|function|batch_input_shape|build_input_shape|mask|\
    dropout|recurrent_dropout|momentum|renorm_momentum|renorm_clipping|synchronized|unit_forget_bias|unroll|\
    implementation|use_cudnn|flash_attention";
const TRAINING_SUFFIXES: [&str; 3] = ["_initializer", "_regularizer", "_constraint"];

/// Switches that are implemented only when off.
const OFF_ONLY: &str = "training|sparse|ragged|optional|stateful|time_major|renorm|rms_scaling|use_gate|antialias|\
    crop_to_aspect_ratio|pad_to_aspect_ratio|preserve_aspect_ratio";

/// A tensor as it passes between layers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Signal {
    pub value: ValueId,
    pub mask: Mask,
}

impl Signal {
    pub fn unmasked(value: ValueId) -> Self {
        Self { value, mask: Mask::None }
    }
}

/// Which steps of a sequence count, as Embedding and Masking layers say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mask {
    None,
    Known(ValueId),
    /// There may be one. A layer that would use it is refused.
    Unknown,
}

impl Mask {
    pub fn obscured(self) -> Self {
        if self == Self::None { self } else { Self::Unknown }
    }

    pub fn known(self) -> Result<Option<ValueId>> {
        match self {
            Self::None => Ok(None),
            Self::Known(mask) => Ok(Some(mask)),
            Self::Unknown => Err(Error::unsupported("its mask cannot be followed through the layers before it")),
        }
    }

    pub fn refuse(self) -> Result<()> {
        if self == Self::None { Ok(()) } else { Err(Error::unsupported("a masked input is not supported")) }
    }
}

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
    asked: RefCell<Vec<&'static str>>,
    weights_taken: usize,
}

impl<'a> Call<'a> {
    pub fn new(builder: &'a mut Builder, context: Context<'a>, layer: &'a Layer, arguments: &'a Arguments) -> Self {
        Self { builder, context, layer, arguments, asked: RefCell::default(), weights_taken: 0 }
    }

    pub fn import(self, kind: &Kind) -> Result<Vec<Signal>> {
        self.checked(|call| match kind.import {
            Import::Many(import) => import(call),
            Import::One(import, masking) => {
                let mask = match masking {
                    Masking::Dropped => Mask::None,
                    Masking::Kept => call.mask()?,
                    Masking::Uncertain => call.mask()?.obscured(),
                };
                Ok(vec![Signal { value: import(call)?, mask }])
            }
        })
    }

    /// Runs `import` with the options and weights of a layer that this one wraps.
    pub fn inside<T>(&mut self, inner: LayerId, import: impl FnOnce(&mut Call) -> Result<T>) -> Result<T> {
        Call::new(self.builder, self.context, &self.context.network.layers[inner], &Arguments::new()).checked(import)
    }

    /// Runs `import`, and refuses whatever it left unused.
    fn checked<T>(mut self, import: impl FnOnce(&mut Call) -> Result<T>) -> Result<T> {
        for switch in OFF_ONLY.split('|') {
            if self.flag(switch, false)? {
                return Err(self.refusal(switch));
            }
        }
        let policy = self.layer.config.get("dtype");
        let is_plain = |name: &str| !name.contains("_from_") && !name.contains("map_");
        if !policy.is_none() && !policy.text().or(policy.get("config").get("name").text()).is_some_and(is_plain) {
            return Err(Error::unsupported("Keras has already quantized it; convert the float model"));
        }
        let imported = import(&mut self)?;
        self.ignore(WITHOUT_EFFECT);
        if let Some((name, value)) = self.unasked() {
            return Err(Error::unsupported(format!("{name}={value} is not supported")));
        }
        if self.weights_taken < self.layer.weights.len() {
            let (stored, taken) = (self.layer.weights.len(), self.weights_taken);
            return Err(Error::model(format!("the file holds {stored} weights for a layer that has {taken}")));
        }
        Ok(imported)
    }

    fn unasked(&self) -> Option<(&'a String, &'a Argument)> {
        let asked = self.asked.borrow();
        let config = if let Argument::Dict(config) = &self.layer.config { Some(config) } else { None };
        let matters = |name: &str| {
            !TRAINING_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
                && !asked.contains(&name)
                && !asked.contains(&"*")
        };
        self.arguments
            .iter()
            .chain(config.into_iter().flatten())
            .find(|(name, value)| !value.is_none() && matters(name))
    }

    pub fn is_keras_2(&self) -> bool {
        self.context.network.is_keras_2
    }

    /// Accepts options that change nothing here; `*` is all of them.
    pub fn ignore(&self, names: &'static str) {
        self.asked.borrow_mut().extend(names.split('|'));
    }

    pub fn option(&self, names: &'static str) -> &'a Argument {
        self.ignore(names);
        let lookup = |name| self.arguments.get(name).unwrap_or_else(|| self.layer.config.get(name));
        names.split('|').map(lookup).find(|value| !value.is_none()).unwrap_or(&Argument::None)
    }

    pub fn has(&self, names: &'static str) -> bool {
        !self.option(names).is_none()
    }

    pub fn has_argument(&self, name: &str) -> bool {
        self.arguments.get(name).is_some_and(|value| !value.is_none())
    }

    /// The error for a value of an option that we do not implement.
    pub fn refusal(&self, names: &'static str) -> Error {
        let name = names.split('|').find(|name| name.parse::<usize>().is_err()).unwrap_or(names);
        Error::unsupported(format!("{name}={} is not supported", self.option(names)))
    }

    pub fn number_or(&self, names: &'static str, default: f64) -> Result<f64> {
        if self.has(names) { self.option(names).number().ok_or_else(|| self.refusal(names)) } else { Ok(default) }
    }

    pub fn flag(&self, names: &'static str, default: bool) -> Result<bool> {
        Ok(self.number_or(names, default.into())? != 0.0)
    }

    pub fn text(&self, names: &'static str, default: &'static str) -> Result<&'a str> {
        if self.has(names) { self.option(names).text().ok_or_else(|| self.refusal(names)) } else { Ok(default) }
    }

    /// The integers in `value`, however they are nested. Tensors among them must be constant.
    pub fn integers_in(&self, value: &Argument, names: &'static str) -> Result<Vec<i64>> {
        let integers = |leaf: &Argument| match *leaf {
            Argument::Integer(integer) => Ok(vec![integer]),
            Argument::Float(float) if float.fract() == 0.0 => Ok(vec![float as i64]),
            Argument::Tensor(edge) => {
                let name = names.rsplit('|').next().unwrap_or(names);
                self.builder.known_integers(self.context.results.get(edge)?.value, name)
            }
            _ => Err(self.refusal(names)),
        };
        value.leaves().into_iter().map(integers).flatten_ok().collect()
    }

    pub fn integers(&self, names: &'static str) -> Result<Vec<i64>> {
        self.integers_in(self.option(names), names)
    }

    pub fn integer_or(&self, names: &'static str, default: i64) -> Result<i64> {
        if self.has(names) {
            self.integers(names)?.into_iter().exactly_one().map_err(|_| self.refusal(names))
        } else {
            Ok(default)
        }
    }

    pub fn sizes(&self, names: &'static str) -> Result<Vec<usize>> {
        compose::sizes(&self.integers(names)?, names)
    }

    /// One positive size for each of `count` axes; a single one stands for them all.
    pub fn sizes_or(&self, names: &'static str, count: usize, default: Option<&[usize]>) -> Result<Vec<usize>> {
        let sizes =
            default.filter(|_| !self.has(names)).map_or_else(|| self.sizes(names), |default| Ok(default.to_vec()))?;
        match sizes[..] {
            _ if sizes.contains(&0) => Err(self.refusal(names)),
            [size] => Ok(vec![size; count]),
            _ if sizes.len() == count => Ok(sizes),
            _ => Err(self.refusal(names)),
        }
    }

    pub fn size(&self, names: &'static str) -> Result<usize> {
        Ok(self.sizes_or(names, 1, None)?[0])
    }

    pub fn axis_or(&self, names: &'static str, default: i64, x: ValueId) -> Result<usize> {
        shape::axis(self.integer_or(names, default)?, self.rank_of(x))
    }

    /// Distinct axes of `x`, in the order given; none if the option is absent.
    pub fn axes(&self, names: &'static str, x: ValueId) -> Result<Vec<usize>> {
        let axes = if self.has(names) { self.integers(names)? } else { Vec::new() };
        let axes: Vec<_> = axes.into_iter().map(|axis| shape::axis(axis, self.rank_of(x))).try_collect()?;
        if axes.iter().all_unique() { Ok(axes) } else { Err(self.refusal(names)) }
    }

    pub fn is_channels_first(&self) -> Result<bool> {
        match self.text("data_format", "channels_last")? {
            "channels_last" | "NHWC" => Ok(false),
            "channels_first" | "NCHW" => Ok(true),
            _ => Err(self.refusal("data_format")),
        }
    }

    /// Floats of every width are computed as float32.
    pub fn dtype_or(&self, names: &'static str, default: &'static str) -> Result<DType> {
        let others = [DType::I64, DType::I32, DType::I16, DType::I8, DType::U8, DType::Bool];
        match self.text(names, default)? {
            "float32" | "float64" | "float16" | "bfloat16" => Ok(DType::F32),
            name => others.into_iter().find(|dtype| dtype.name() == name).ok_or_else(|| self.refusal(names)),
        }
    }

    /// A tensor, or numbers made into a constant of the widest type among them.
    pub fn signal_of(&mut self, value: &Argument, names: &'static str) -> Result<Signal> {
        if let [Argument::Tensor(edge)] = value.items() {
            return self.context.results.get(*edge);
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
        let tensor = self.tensor(names)?;
        self.cast(tensor, DType::F32)
    }

    /// The first argument as floats, which is what most layers work on.
    pub fn input(&mut self) -> Result<ValueId> {
        self.floats(INPUT)
    }

    /// The mask given as `name`, or else the one that came with `signal`.
    pub fn mask_or(&mut self, name: &'static str, signal: Signal) -> Result<Mask> {
        let Some(edge) = self.option(name).edges().next() else {
            let is_absent = self.option(name).leaves().iter().all(|leaf| leaf.is_none());
            return if is_absent { Ok(signal.mask) } else { Err(self.refusal(name)) };
        };
        let mask = self.context.results.get(edge)?.value;
        self.cast(mask, DType::Bool).map(Mask::Known)
    }

    /// The mask of the first argument.
    pub fn mask(&mut self) -> Result<Mask> {
        let first = self.option(INPUT).edges().next().map(|edge| self.context.results.get(edge)).transpose()?;
        first.map_or(Ok(Mask::None), |first| self.mask_or("mask", first))
    }

    /// The length of an axis of `x`, which may count from the end.
    pub fn length(&self, x: ValueId, axis: i64) -> Result<usize> {
        Ok(self.type_of(x).shape[shape::axis(axis, self.rank_of(x))?])
    }

    /// The layer's next variable, whatever its shape.
    pub fn any_weight(&mut self) -> Result<ValueId> {
        let missing = || Error::model("the file does not hold the weights that its config describes");
        let tensor = self.layer.weights.get(self.weights_taken).ok_or_else(missing)?.read()?;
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
