//! The options of a call: the entries of the layer's config, and the call's arguments.
//!
//! Each is asked for by all of its spellings, as in `"1|y"`, where a number is a position. One that
//! nothing asked for is refused.

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Result, ValueId, shape};

use super::Call;
use super::types::dtype_named;
use crate::import::compose;
use crate::import::keras::argument::Argument;

/// Options that only steer training or speed, or that repeat what the weights and operands say.
const WITHOUT_EFFECT: &str = "name|trainable|dtype|autocast|seed|function|batch_input_shape|build_input_shape|mask|\
    dropout|recurrent_dropout|momentum|lora_rank|lora_alpha|renorm_momentum|renorm_clipping|synchronized|\
    unit_forget_bias|unroll|implementation|use_cudnn|flash_attention";
const TRAINING_SUFFIXES: [&str; 3] = ["_initializer", "_regularizer", "_constraint"];

/// Switches that are implemented only when off.
const OFF_ONLY: &str = "sparse|ragged|optional|time_major|rms_scaling|use_gate|conjugate|\
    adjoint_a|adjoint_b";

impl<'a> Call<'a> {
    /// Refuses the options that no layer implements.
    pub(super) fn check_common_options(&self) -> Result<()> {
        for switch in OFF_ONLY.split('|') {
            if self.flag(switch, false)? {
                return Err(self.refusal(switch));
            }
        }
        let is_plain = |name: &str| !name.contains("_from_") && !name.contains("map_");
        if !self.layer.config.get("dtype").is_none() && !self.layer.policy().is_some_and(is_plain) {
            return Err(Error::unsupported("Keras has already quantized it; convert the float model"));
        }
        Ok(())
    }

    pub(super) fn check_all_options_were_used(&self) -> Result<()> {
        self.ignore(WITHOUT_EFFECT);
        let heeds_training = !self.asked.borrow().contains(&"training");
        if self.flag("training", false)? && heeds_training {
            return Err(self.refusal("training"));
        }
        if let Some((name, value)) = self.unasked() {
            return Err(Error::unsupported(format!("{name}={value} is not supported")));
        }
        Ok(())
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

    /// Accepts options that change nothing here; `*` is all of them but `training`.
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
        dtype_named(self.text(names, default)?).ok_or_else(|| self.refusal(names))
    }
}
