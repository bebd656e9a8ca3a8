//! Chooses the inputs' shapes, among those that the export holds for.
//!
//! An export has built in whatever `forward` worked out from a fixed size, and whichever way it branched on an open one.
//! At another size it would compute something else in silence, so such a size is refused.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{Error, Result, TensorType};

use super::expression::{Symbols, evaluate, lone_symbol, symbols_in};
use super::schema::{Argument, InputSpec, Program, Size, TensorMeta};
use super::tree;
use crate::import::{DeclaredAxis, DeclaredInput, Dimension, ImportOptions, InputAxis};

/// An export takes an open size to be at least this, but holds for 1 too.
const LEAST_TRACED_SIZE: i64 = 2;
/// How far a symbol is looked for that an input has only in a formula, such as `2 · k`.
const MAX_SOLVED_SIZE: usize = 1 << 20;

pub(super) struct Input<'p> {
    pub name: String,
    /// Its name in the graph.
    pub tensor: &'p str,
    pub meta: &'p TensorMeta,
    pub shape: Vec<usize>,
    /// What the export's conditions call it.
    in_python: String,
}

pub(super) struct Inputs<'p> {
    pub list: Vec<Input<'p>>,
    pub symbols: Symbols,
}

impl<'p> Inputs<'p> {
    pub fn choose(program: &'p Program, options: &ImportOptions<'_>) -> Result<Self> {
        let mut inputs = Self { list: tensor_arguments(program)?, symbols: Symbols::new() };
        let declared = inputs.declared(program);
        options.seen.declare(declared.clone());
        let Err(error) = inputs.settle(program, options) else { return Ok(inputs) };
        // A batch is 1 by default, unless the export does not hold for that.
        let first_size = inputs.list.first().and_then(|input| input.meta.sizes.first()?.example());
        let is_stated = options.inputs.iter().any(|spec| spec.shape.is_some());
        let Some(batch) = first_size.filter(|_| !is_stated && declared[0].axes[0].size.is_none()) else {
            return Err(error);
        };
        let sizes = [(Dimension::from("batch"), batch)].into_iter().chain(options.sizes.clone()).collect();
        inputs.settle(program, &ImportOptions { sizes, ..options.clone() }).or(Err(error)).map(|()| inputs)
    }

    /// Axes that a condition makes equal get one name.
    fn declared(&self, program: &Program) -> Vec<DeclaredInput> {
        let axis = |size: &Size| match size {
            Size::Fixed(_) => DeclaredAxis::unnamed(size.fixed()),
            Size::Open { expr_str, .. } => {
                DeclaredAxis { size: None, name: lone_symbol(expr_str).map(str::to_owned), example: size.example() }
            }
        };
        let declare = |input: &Input<'_>| DeclaredInput::new(&input.name, input.meta.sizes.iter().map(axis).collect());
        let mut declared = self.list.iter().map(declare).collect_vec();
        let places: HashMap<_, _> = self.axes().map(|at| (self.in_python(at), at)).collect();
        for (left, right) in program.guards_code.iter().filter_map(|guard| guard.split_once(" == ")) {
            let [old, new] =
                [left, right].map(|side| places.get(side).and_then(|at| declared[at.input].axes[at.axis].name.clone()));
            let renamed =
                declared.iter_mut().flat_map(|input| &mut input.axes).filter(|axis| old.is_some() && axis.name == old);
            renamed.filter(|_| new.is_some()).for_each(|axis| axis.name.clone_from(&new));
        }
        declared
    }

    fn axes(&self) -> impl Iterator<Item = InputAxis> {
        let of_input =
            |(input, it): (usize, &Input<'_>)| (0..it.meta.sizes.len()).map(move |axis| InputAxis { input, axis });
        self.list.iter().enumerate().flat_map(of_input)
    }

    fn in_python(&self, at: InputAxis) -> String {
        format!("{}.size()[{}]", self.list[at.input].in_python, at.axis)
    }

    fn settle(&mut self, program: &Program, options: &ImportOptions<'_>) -> Result<()> {
        self.symbols.clear();
        for (place, input) in self.list.iter_mut().enumerate() {
            for (axis, size) in input.meta.sizes.iter().enumerate() {
                if let Size::Open { expr_str, .. } = size
                    && let Some(size) = evaluate(expr_str, &self.symbols)
                {
                    options.seen.set_example(InputAxis { input: place, axis }, size as usize);
                }
            }
            let declared = input.meta.sizes.iter().map(Size::fixed).collect_vec();
            input.shape = options.input_shape(&input.name, Some(&declared))?;
            TensorType::f32(input.shape.clone()).check()?;
            (0..declared.len()).try_for_each(|axis| bind(input, axis, &mut self.symbols))?;
        }
        self.check_bounds(program)?;
        self.check_guards(program)
    }

    fn check_bounds(&self, program: &Program) -> Result<()> {
        for at in self.axes() {
            let input = &self.list[at.input];
            let Size::Open { expr_str, .. } = &input.meta.sizes[at.axis] else { continue };
            for symbol in symbols_in(expr_str) {
                let Some((bounds, &size)) = program.range_constraints.get(symbol).zip(self.symbols.get(symbol)) else {
                    continue;
                };
                let least = bounds.min_val.filter(|&least| least > LEAST_TRACED_SIZE).unwrap_or(0);
                if !(least..=bounds.max_val.unwrap_or(i64::MAX)).contains(&(size as i64)) {
                    let most = bounds.max_val.map_or(" on".to_owned(), |most| format!(" to {most}"));
                    return Err(outside_export(
                        input,
                        at.axis,
                        &format!("holds only for {symbol} from {}{most}", least.max(1)),
                    ));
                }
            }
        }
        Ok(())
    }

    fn check_guards(&self, program: &Program) -> Result<()> {
        let size = |at: InputAxis| self.list[at.input].shape[at.axis];
        if self.axes().all(|at| self.list[at.input].meta.sizes[at.axis].example() == Some(size(at))) {
            return Ok(());
        }
        let sizes = self.axes().map(|at| (self.in_python(at), size(at).to_string())).collect_vec();
        let is_about_sizes = |guard: &&String| {
            guard.contains(".size()") && !guard.contains(".stride()") && !guard.contains(".storage_offset()")
        };
        for guard in program.guards_code.iter().filter(is_about_sizes) {
            let numeric = sizes.iter().fold(guard.clone(), |text, (name, size)| text.replace(name, size));
            let why = match evaluate(&numeric, &self.symbols) {
                Some(0.0) => "the export does not hold for these shapes",
                Some(_) => continue,
                None => "the export has a condition that cannot be checked for these shapes",
            };
            let shapes = self.list.iter().map(|input| format!("{} {:?}", input.name, input.shape)).join(", ");
            let error = Error::options(format!("{why}: {shapes}")).detail(format!("it needs {guard}"));
            return Err(error.help("export the model again, with an example of the shapes that you want"));
        }
        Ok(())
    }
}

/// The arguments of `forward` that are tensors.
fn tensor_arguments(program: &Program) -> Result<Vec<Input<'_>>> {
    let module = &program.graph_module;
    let given = module.signature.input_specs.iter().filter_map(|spec| match spec {
        InputSpec::UserInput { arg } => Some(arg),
        InputSpec::ConstantInput(_) => Some(&Argument::None),
        _ => None,
    });
    let (given, paths) = (given.collect_vec(), tree::of_arguments(module)?);
    if given.len() != paths.len() {
        return Err(tree::damaged());
    }
    let mut inputs = Vec::new();
    for (tensor, path) in given.into_iter().zip(paths).filter_map(|(argument, path)| Some((argument.name()?, path))) {
        let not_tensor = || {
            Error::unsupported(format!("input {} is an open number", path.name()))
                .help("pass it to forward as a tensor")
        };
        let meta = module.graph.tensor_values.get(tensor).ok_or_else(not_tensor)?;
        inputs.push(Input { name: path.name(), tensor, meta, shape: Vec::new(), in_python: path.in_python() });
    }
    Ok(inputs)
}

/// Gives a value to the symbol that one axis brings in, or checks the axis against those that are known.
fn bind(input: &Input<'_>, axis: usize, symbols: &mut Symbols) -> Result<()> {
    let size = input.shape[axis];
    let formula = match &input.meta.sizes[axis] {
        Size::Fixed(fixed) if *fixed == size as i64 => return Ok(()),
        Size::Fixed(fixed) => return Err(outside_export(input, axis, &format!("has {fixed} built in"))),
        Size::Open { expr_str, .. } => expr_str,
    };
    let Some(unknown) = symbols_in(formula).find(|&symbol| !symbols.contains_key(symbol)) else {
        let wanted = evaluate(formula, symbols).unwrap_or(f64::NAN);
        let tie = format!("ties it to other sizes, which make it {wanted}");
        return if wanted == size as f64 { Ok(()) } else { Err(outside_export(input, axis, &tie)) };
    };
    for candidate in [size].into_iter().chain(0..=(2 * size).min(MAX_SOLVED_SIZE)) {
        symbols.insert(unknown.to_owned(), candidate);
        match evaluate(formula, symbols) {
            Some(value) if value == size as f64 => return Ok(()),
            Some(_) => {}
            None => break,
        }
    }
    Err(outside_export(input, axis, &format!("has it as {formula}")))
}

fn outside_export(input: &Input<'_>, axis: usize, why: &str) -> Error {
    let Input { name, shape, .. } = input;
    Error::options(format!("axis {axis} of input {name} cannot be {}: the export {why}", shape[axis])).help(format!(
        "export the model again at that size, or with an example of 2 or more there and dynamic_shapes={{\"{name}\": {{{axis}: torch.export.Dim.AUTO}}}}"
    ))
}
