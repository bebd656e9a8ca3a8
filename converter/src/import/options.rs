//! How the user shapes and cuts a model, and the rules for it that all importers share.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;

use itertools::Itertools;
use quantize_graph::{Error, Result, Tensor, TensorType, nearest_name};

use super::interface::{DeclaredAxis, DeclaredInput, DeclaredInputs, Dimension, InputAxis};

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

pub type DecidedSizes = dyn Fn(usize, usize) -> usize;

/// Where a model assigns under a mask, the rows that it selects are padded to a fixed number. That is right only if no row
/// depends on another. For a trial of that, each mask is true at every other place, and each assignment is an output.
#[derive(Clone, Copy, PartialEq)]
pub enum MaskTrial {
    Exact,
    Padded,
}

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
    /// Sizes to fix in every input that has them. They overrule `inputs`, and later ones overrule earlier ones.
    pub sizes: Vec<(Dimension, usize)>,
    /// Whether the model is also imported at other sizes, and all those graphs are to have the same ops.
    pub has_open_sizes: bool,
    /// The length to import each size at that the running model decides, from its place among those and its usual length.
    pub decided_sizes: Option<Rc<DecidedSizes>>,
    pub mask_trial: Option<MaskTrial>,
    pub signature: Option<String>,
    pub debug_info: Option<PathBuf>,
    pub shape_hint: Option<&'a ShapeHint<'a>>,
    pub seen: SeenInputs,
}

/// What one import has learned of the inputs.
#[derive(Clone, Default)]
pub struct SeenInputs(Rc<RefCell<Seen>>);

#[derive(Default)]
struct Seen {
    declared: DeclaredInputs,
    /// The sizes that were chosen for named axes.
    chosen: HashMap<String, usize>,
}

impl SeenInputs {
    /// An importer that names sizes declares all its inputs before it asks for any shape.
    pub(crate) fn declare(&self, inputs: impl IntoIterator<Item = DeclaredInput>) {
        self.0.borrow_mut().declared.0.extend(inputs);
    }

    /// What a size was when the model was saved may follow from the inputs before it.
    pub(crate) fn set_example(&self, at: InputAxis, example: usize) {
        self.0.borrow_mut().declared.0[at.input].axes[at.axis].example = Some(example);
    }

    pub(crate) fn declared(&self) -> DeclaredInputs {
        self.0.borrow().declared.clone()
    }

    /// The place of an input, which is declared with unnamed axes if it is new.
    fn place_of(&self, name: &str, sizes: &[Option<usize>]) -> usize {
        let inputs = &mut self.0.borrow_mut().declared;
        inputs.position(name).filter(|&place| inputs.0[place].axes.len() == sizes.len()).unwrap_or_else(|| {
            inputs.0.push(DeclaredInput::new(name, sizes.iter().copied().map(DeclaredAxis::unnamed).collect()));
            inputs.0.len() - 1
        })
    }
}

impl ImportOptions<'_> {
    /// The same options, for another import.
    pub(crate) fn afresh(&self) -> Self {
        Self { seen: SeenInputs::default(), ..self.clone() }
    }

    /// The `--input` that names `name`, if any does.
    pub(crate) fn input(&self, name: &str) -> Option<&InputSpec> {
        self.inputs.iter().find(|spec| plain_name(&spec.name) == plain_name(name))
    }

    /// The shape of an input. Each size is the first that there is of these: what the user gave for it, what is `declared`,
    /// what the user gave for a size that is tied to it, 1 for a batch, what the samples have, what a tied size came to,
    /// and what it was when the model was saved.
    pub(crate) fn input_shape(&self, name: &str, declared: Option<&[Option<usize>]>) -> Result<Vec<usize>> {
        let mut given = self.input(name).and_then(|spec| spec.shape.clone());
        let declared = match (declared, &given) {
            (Some(declared), Some(shape)) if declared.len() != shape.len() => {
                let message = format!("input {name} has {} axes, but --input gives it {}", declared.len(), shape.len());
                return Err(Error::options(message).help(format!("give a shape like {}", spelled(declared))));
            }
            (Some(declared), _) => declared.to_vec(),
            (None, Some(shape)) => vec![None; shape.len()],
            (None, None) => {
                given = self.shape_hint.and_then(|hint| hint(name, None));
                vec![None; given.as_ref().ok_or_else(|| unknown_shape(name, "1,224,224,3"))?.len()]
            }
        };
        let input = self.seen.place_of(name, &declared);
        let Seen { declared: inputs, chosen } = &mut *self.seen.0.borrow_mut();
        let axes = (0..declared.len()).map(|axis| InputAxis { input, axis }).collect_vec();
        let stated = |&at: &InputAxis| {
            let own = given.as_ref().map(|shape| shape[at.axis]);
            let size = self.fixed_size(inputs, at).or(own).or(declared[at.axis]);
            size.or_else(|| self.size_of_tied_input(inputs, at)).or(inputs.is_batch(at).then_some(1))
        };
        let stated = axes.iter().map(stated).collect_vec();
        let follows = |&at: &InputAxis| {
            let DeclaredAxis { name, example, .. } = inputs.axis(at);
            stated[at.axis].or_else(|| chosen.get(name.as_ref()?).copied()).or(*example)
        };
        let shape: Option<Vec<_>> = stated.iter().copied().collect();
        let shape =
            shape.or_else(|| self.shape_hint?(name, Some(&stated))).or_else(|| axes.iter().map(follows).collect());
        let shape = shape.ok_or_else(|| unknown_shape(name, &spelled(&stated)))?;
        chosen.extend(axes.iter().zip(&shape).filter_map(|(&at, &size)| Some((inputs.axis(at).name.clone()?, size))));
        inputs.0[input].shape = Some(shape.clone());
        Ok(shape)
    }

    fn fixed_size(&self, inputs: &DeclaredInputs, at: InputAxis) -> Option<usize> {
        self.sizes.iter().rev().find(|(dimension, _)| inputs.means(dimension, at)).map(|&(_, size)| size)
    }

    fn size_of_tied_input(&self, inputs: &DeclaredInputs, at: InputAxis) -> Option<usize> {
        inputs
            .tied_to(at)
            .find_map(|tied| self.input(&inputs.0[tied.input].name)?.shape.as_ref()?.get(tied.axis).copied())
    }
}

fn spelled(sizes: &[Option<usize>]) -> String {
    sizes.iter().map(|size| size.map_or("?".into(), |size| size.to_string())).join(",")
}

fn unknown_shape(name: &str, example: &str) -> Error {
    Error::options(format!("the shape of input {name} is not fully known"))
        .help(format!("state it, as in --input {name}={example}, or give samples with --data"))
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
