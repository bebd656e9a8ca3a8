//! Where the model starts and ends, given the user's `--input` and `--output`.

use itertools::Itertools;
use quantize_graph::{Error, Result, TensorType};

use super::file::{File, StoredOperator};
use super::tensors;
use crate::import::options::{no_such_tensor, plain_name};
use crate::import::{DeclaredAxis, DeclaredInput, ImportOptions};

pub(super) struct Interface {
    pub inputs: Vec<End>,
    pub outputs: Vec<End>,
    /// For each operator, whether the outputs depend on it.
    pub needed: Vec<bool>,
    /// Whether these are other tensors than the model's own inputs and outputs.
    pub is_cut: bool,
}

pub(super) struct End {
    pub tensor: usize,
    pub name: String,
    pub alias: Option<String>,
    /// What `--input` called it.
    option_name: Option<String>,
}

impl Interface {
    pub fn choose(file: &File<'_>, options: &ImportOptions<'_>) -> Result<Self> {
        let named = options.inputs.iter().map(|spec| Ok((find(file, "--input", &spec.name)?, &spec.name)));
        let named: Vec<_> = named.collect::<Result<_>>()?;
        let outputs = match &options.outputs[..] {
            [] => file.outputs.clone(),
            names => names.iter().map(|name| find(file, "--output", name)).collect::<Result<_>>()?,
        };
        if outputs.is_empty() {
            return Err(Error::model("the model has no outputs").help("name one with --output"));
        }

        let mut is_given = vec![false; file.tensors.len()];
        let mut inputs: Vec<_> = file.inputs.iter().chain(named.iter().map(|(tensor, _)| tensor)).copied().collect();
        inputs.retain(|&tensor| !std::mem::replace(&mut is_given[tensor], true));
        let is_cut = inputs != file.inputs || outputs != file.outputs;

        let (mut is_read, mut needed) = trace_back(file, &outputs, &is_given, |_| false);
        // What a call assigns, the next one reads.
        let is_named = |operator: &StoredOperator<'_>, names: &[&str]| names.contains(&&*operator.name);
        let has_variables = file.operators.iter().any(|operator| is_named(operator, &["VAR_HANDLE", "CALL_ONCE"]));
        let mut needed_operators = file.operators.iter().zip(&needed).filter(|(_, needed)| **needed);
        if has_variables && needed_operators.any(|(operator, _)| is_named(operator, &["READ_VARIABLE", "WHILE", "IF"]))
        {
            let may_assign =
                |operator: &StoredOperator<'_>| is_named(operator, &["ASSIGN_VARIABLE", "CALL_ONCE", "WHILE", "IF"]);
            (is_read, needed) = trace_back(file, &outputs, &is_given, may_assign);
        }

        let option_name = |tensor| named.iter().find(|(named, _)| *named == tensor).map(|(_, name)| name.to_string());
        inputs.retain(|&tensor| !is_cut || is_read[tensor] || option_name(tensor).is_some());
        let mut inputs = ends(file, &inputs, &file.signature.inputs, "input");
        inputs.iter_mut().for_each(|input| input.option_name = option_name(input.tensor));
        Ok(Self { inputs, outputs: ends(file, &outputs, &file.signature.outputs, "output"), needed, is_cut })
    }
}

/// Which tensors are read and which operators are needed for `outputs`, and for the operators that `have_effects`.
fn trace_back(
    file: &File<'_>,
    outputs: &[usize],
    is_given: &[bool],
    have_effects: impl Fn(&StoredOperator<'_>) -> bool,
) -> (Vec<bool>, Vec<bool>) {
    let mut is_read = vec![false; file.tensors.len()];
    outputs.iter().for_each(|&tensor| is_read[tensor] = true);
    let mut needed = vec![false; file.operators.len()];
    for (operator, needed) in file.operators.iter().zip(&mut needed).rev() {
        *needed = have_effects(operator)
            || operator.outputs.iter().flatten().any(|&tensor| is_read[tensor] && !is_given[tensor]);
        if *needed {
            operator.inputs.iter().flatten().for_each(|&tensor| is_read[tensor] = true);
        }
    }
    (is_read, needed)
}

impl End {
    /// The shape of an open axis is 1 where the file's writer had no example.
    pub fn declared(&self, file: &File<'_>) -> Option<DeclaredInput> {
        let stored = &file.tensors[self.tensor];
        let (sizes, shape) = (tensors::declared_sizes(stored).ok()?, tensors::type_of(file, stored).ok()?.shape);
        let axis =
            |(size, example)| DeclaredAxis { size, name: None, example: Some(example).filter(|&example| example > 1) };
        let axes = sizes.into_iter().zip(shape).map(axis).collect();
        Some(DeclaredInput { alias: self.alias.clone(), ..DeclaredInput::new(&self.name, axes) })
    }

    pub fn open_axes(&self, file: &File<'_>) -> Vec<usize> {
        tensors::declared_sizes(&file.tensors[self.tensor])
            .unwrap_or_default()
            .iter()
            .positions(Option::is_none)
            .collect()
    }

    /// The type of an input.
    pub fn ty(&self, file: &File<'_>, options: &ImportOptions<'_>) -> Result<TensorType> {
        let stored = &file.tensors[self.tensor];
        let ty = tensors::type_of(file, stored).map_err(|fault| fault.0.context(format!("input {}", self.name)))?;
        let declared = tensors::declared_sizes(stored)?;
        let is_shaped = |name: &&str| options.input(name).is_some_and(|spec| spec.shape.is_some());
        let name = self.option_name.as_deref().filter(is_shaped);
        // Old files do not tell a scalar from an unknown rank.
        let declared = (!declared.is_empty() || name.is_none()).then_some(&declared[..]);
        let by_alias = |error| {
            options.input_shape(self.alias.as_deref().ok_or(&error).map_err(Error::clone)?, declared).or(Err(error))
        };
        let shape = options.input_shape(name.unwrap_or(&self.name), declared);
        Ok(ty.with_shape(if name.is_some() { shape } else { shape.or_else(by_alias) }?))
    }
}

fn ends(file: &File<'_>, tensors: &[usize], signature: &[(String, usize)], role: &str) -> Vec<End> {
    // A tensor that is returned twice has two names in the signature.
    let mut aliases = std::collections::HashMap::<_, Vec<_>>::new();
    signature.iter().rev().for_each(|(alias, tensor)| aliases.entry(*tensor).or_default().push(alias));
    let end = |(position, &tensor): (usize, &usize)| {
        let alias = aliases.get_mut(&tensor).and_then(Vec::pop);
        let name = match file.tensors[tensor].name {
            "" => alias.cloned().unwrap_or_else(|| format!("{role}_{position}")),
            name => name.to_owned(),
        };
        End { tensor, alias: alias.filter(|alias| **alias != name).cloned(), name, option_name: None }
    };
    tensors.iter().enumerate().map(end).collect()
}

/// The tensor that has `name`, as its own or in the signature.
fn find(file: &File<'_>, option: &str, name: &str) -> Result<usize> {
    let matches = |candidate: &str| plain_name(candidate) == plain_name(name);
    let signature = || file.signature.inputs.iter().chain(&file.signature.outputs);
    let aliased = || signature().find(|(alias, tensor)| matches(alias) && *tensor < file.tensors.len());
    let is_fused =
        |tensor: &super::file::StoredTensor<'_>| tensor.data.is_empty() && tensor.name.split(';').any(matches);
    let own = file.tensors.iter().position(|tensor| matches(tensor.name));
    own.or_else(|| Some(aliased()?.1)).ok_or_else(|| match file.tensors.iter().find(|tensor| is_fused(tensor)) {
        Some(fused) => Error::options(format!("{option} names {name}, which is fused with other layers"))
            .help(format!("name their result: {option} '{}'", fused.name)),
        None => {
            let names = file.tensors.iter().map(|tensor| tensor.name).chain(signature().map(|(alias, _)| &alias[..]));
            no_such_tensor(option, name, names)
        }
    })
}
