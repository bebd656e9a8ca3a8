//! How the user shapes and cuts a model, and the rules for it that all importers share.

use std::path::PathBuf;

use itertools::Itertools;
use quantize_graph::{Error, Result, Tensor, TensorType, nearest_name};

/// One `--input NAME[=SHAPE]`.
#[derive(Clone, Debug, PartialEq)]
pub struct InputSpec {
    pub name: String,
    pub shape: Option<Vec<usize>>,
}

/// One `--value NAME=V`.
#[derive(Clone, Debug, PartialEq)]
pub struct InputValue {
    pub name: String,
    /// One for all elements, or one for each.
    pub numbers: Vec<f64>,
}

impl InputValue {
    pub(crate) fn tensor(&self, ty: &TensorType) -> Result<Tensor> {
        let Self { name, numbers } = self;
        ty.check()?;
        if ![1, ty.elements()].contains(&numbers.len()) {
            return Err(Error::options(format!(
                "--value gives {} numbers for input {name}, which is {ty}",
                numbers.len()
            ))
            .help("give one number for all its elements, or one for each"));
        }
        let elements = numbers.iter().copied().cycle().take(ty.elements());
        if ty.is_quantized() {
            return Ok(Tensor::quantize(ty.clone(), &elements.map(|number| number as f32).collect_vec()));
        }
        let tensor = Tensor::from_f64(ty.dtype, ty.shape.clone(), elements.clone());
        if !ty.dtype.is_float() && !tensor.to_i64().into_iter().map(|whole| whole as f64).eq(elements) {
            return Err(Error::options(format!(
                "--value gives a number that input {name}, which is {}, cannot hold",
                ty.dtype
            ))
            .help("give whole numbers within its range"));
        }
        Ok(tensor)
    }
}

/// Gives the shape that the samples suggest for an input, from its name and the sizes that the model
/// declares, if it declares a rank.
pub type ShapeHint<'a> = dyn Fn(&str, Option<&[Option<usize>]>) -> Option<Vec<usize>> + 'a;

#[derive(Clone, Default)]
pub struct ImportOptions<'a> {
    /// Inputs to fix the shape of, or tensors to start the model at.
    pub inputs: Vec<InputSpec>,
    /// Tensors to end the model at; its own outputs when empty.
    pub outputs: Vec<String>,
    /// Inputs to replace with constants.
    pub values: Vec<InputValue>,
    /// Whether a loop is followed step by step where it can be, so that all that its counters decide is constant.
    pub unrolls_loops: bool,
    pub signature: Option<String>,
    pub debug_info: Option<PathBuf>,
    pub shape_hint: Option<&'a ShapeHint<'a>>,
}

impl ImportOptions<'_> {
    /// The `--input` that names `name`, if any does.
    pub(crate) fn input(&self, name: &str) -> Option<&InputSpec> {
        self.inputs.iter().find(|spec| plain_name(&spec.name) == plain_name(name))
    }

    /// The shape of an input: as the user gave it, else as `declared`, with an unknown batch as 1 and
    /// other unknown sizes from the samples.
    pub(crate) fn input_shape(&self, name: &str, declared: Option<&[Option<usize>]>) -> Result<Vec<usize>> {
        let show = |sizes: &[Option<usize>]| {
            sizes.iter().map(|size| size.map_or("?".into(), |size| size.to_string())).join(",")
        };
        if let Some(shape) = self.input(name).and_then(|spec| spec.shape.as_ref()) {
            return match declared {
                Some(declared) if declared.len() != shape.len() => Err(Error::options(format!(
                    "input {name} has {} axes, but --input gives it {}",
                    declared.len(),
                    shape.len()
                ))
                .help(format!("give a shape like {}", show(declared)))),
                _ => Ok(shape.clone()),
            };
        }
        let batched = declared
            .map(|sizes| sizes.iter().enumerate().map(|(axis, size)| size.or((axis == 0).then_some(1))).collect_vec());
        let known = batched.as_ref().and_then(|sizes| sizes.iter().copied().collect());
        known.or_else(|| self.shape_hint?(name, batched.as_deref())).ok_or_else(|| {
            let example = batched.as_deref().map_or("1,224,224,3".into(), show);
            Error::options(format!("the shape of input {name} is not fully known"))
                .help(format!("state it, as in --input {name}={example}, or give samples with --data"))
        })
    }
}

/// `NAME` and `NAME:0` are the same tensor.
pub(crate) fn plain_name(name: &str) -> &str {
    name.strip_suffix(":0").unwrap_or(name)
}

/// The error for an option, such as `--output`, that names no tensor of the model.
pub(crate) fn no_such_tensor<'a>(option: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    let error = Error::options(format!("{option} names {name}, but the model has no such tensor"));
    match nearest_name(name, known) {
        Some(nearest) => error.help(format!("did you mean {nearest}?")),
        None => error,
    }
}
