//! Where the model starts and ends: at its own interface, or wherever `--input` and `--output` cut it.

use std::collections::{BTreeSet, HashMap, HashSet};

use itertools::Itertools;
use quantize_graph::{Build, Error, Result, TensorType, ValueId, Warning};
use quantize_schemas::tensorflow::attr_value::ListValue;
use quantize_schemas::tensorflow::{DataType, NodeDef};

use super::failures::Site;
use super::{Call, Datum, Interpreter, Outputs};
use crate::Module;
use crate::import::options::{no_such_tensor, plain_name};
use crate::import::tensorflow::attributes::{Attributes, TypeCode};
use crate::import::tensorflow::body::{Body, split_name, tensor_name};
use crate::import::tensorflow::tensor::{Declared, declared, dtype, is_other_float};

/// Before this version of the format, a placeholder of unknown shape looked like a scalar.
const FIRST_VERSION_WITH_SCALARS: i32 = 22;

/// An input or an output.
#[derive(Clone)]
pub(in crate::import::tensorflow) struct End {
    pub name: String,
    pub tensor: String,
    pub dtype: Option<i32>,
    pub shape: Option<Declared>,
}

impl End {
    pub fn named(tensor: &str) -> Self {
        Self { name: plain_name(tensor).to_owned(), tensor: tensor.to_owned(), dtype: None, shape: None }
    }

    fn node(&self) -> &str {
        split_name(&self.tensor).0
    }
}

#[derive(Default)]
pub(in crate::import::tensorflow) struct Interface {
    pub inputs: Vec<End>,
    pub outputs: Vec<End>,
    /// Whether a signature states these ends. If they were only found, unused inputs are dropped, and
    /// an output stands for all that its node gives.
    pub is_stated: bool,
}

struct Cut<'m> {
    end: End,
    is_input: bool,
    /// How the user spelled it, if they did.
    option: Option<&'m str>,
    /// Whether it is a node of the graph itself, rather than of a function.
    is_outermost: bool,
    /// What its node gave, each time that it ran.
    runs: Vec<Outputs<'m>>,
}

impl<'m> Cut<'m> {
    fn new(end: End, is_input: bool, option: Option<&'m str>) -> Self {
        Self { end, is_input, option, is_outermost: true, runs: Vec::new() }
    }

    fn datum(&self) -> Option<&Datum<'m>> {
        self.runs.first()?.get(split_name(&self.end.tensor).1)
    }
}

#[derive(Default)]
pub(super) struct Cuts<'m> {
    /// Inputs, then outputs.
    all: Vec<Cut<'m>>,
    by_node: HashMap<String, Vec<usize>>,
    inputs: HashSet<ValueId>,
    /// The nodes that ran inside functions, when a cut has to be looked for there.
    inner_names: Option<BTreeSet<String>>,
}

impl<'m> Interpreter<'m> {
    /// Returns the variables that the model assigns. Unless they were [expected](Self::expect_assignments), it must run again.
    pub fn follow(&mut self, interface: &Interface) -> Result<&BTreeSet<&'m str>> {
        self.choose_cuts(interface);
        let searches = self.cuts.inner_names.is_some();
        let needed = self.cuts.all.iter().filter(|cut| !cut.is_input || cut.option.is_some() || interface.is_stated);
        let targets = needed.map(|cut| &cut.end).chain(interface.outputs.iter().filter(|_| searches)).map(End::node);
        self.run(&Body::of_graph(self.graph, targets)?, &[], "")?;
        Ok(&self.variables.assigned)
    }

    /// The model that was [followed](Self::follow).
    pub fn finish(mut self, interface: &Interface) -> Result<Module> {
        let cuts = std::mem::take(&mut self.cuts);
        cuts.all.iter().try_for_each(|cut| self.check_cut(cut, &cuts, interface))?;
        self.add_outputs(&cuts, interface)?;
        let mut graph = self.builder.finish()?;
        let is_cut = cuts.all.iter().any(|cut| cut.option.is_some() && (!cut.is_input || cut.end.dtype.is_none()));
        let inputs = cuts.all.iter().filter(|cut| cut.is_input);
        let used =
            graph.inputs().iter().filter(|port| graph.users(port.value).len() > 0 || graph.is_output(port.value));
        let used: HashSet<_> = used.map(|port| port.name.clone()).collect();
        let stays =
            |cut: &&Cut<'m>| cut.option.is_some() || (interface.is_stated && !is_cut) || used.contains(&cut.end.name);
        graph.keep_inputs(inputs.filter(stays).map(|cut| cut.end.name.as_str()))?;
        if graph.inputs().is_empty() {
            return Err(Error::options("the model's outputs depend on no input").help("name its input with --input"));
        }
        let other_floats = "the model computes in float16, bfloat16 or float64; the converted model uses float32 there";
        let other_floats = self.computes_in_other_floats.then(|| Warning::new(other_floats));
        let warnings = self.debug_info.warning.into_iter().chain(other_floats).collect();
        Ok(Module { spelled_out_norms: self.norms.finish(), warnings, ..Module::new(graph) })
    }

    fn choose_cuts(&mut self, interface: &Interface) {
        let mut all = interface.inputs.iter().map(|end| Cut::new(end.clone(), true, None)).collect_vec();
        for name in self.options.inputs.iter().map(|spec| spec.name.as_str()) {
            let by_name = all.iter().position(|cut| cut.end.name == plain_name(name));
            match by_name.or_else(|| all.iter().position(|cut| split_name(&cut.end.tensor) == split_name(name))) {
                Some(own) => all[own].option = Some(name),
                None => all.push(Cut::new(End::named(name), true, Some(name))),
            }
        }
        for name in &self.options.outputs {
            let own = interface.outputs.iter().find(|end| end.name == plain_name(name));
            all.push(Cut::new(own.cloned().unwrap_or_else(|| End::named(name)), false, Some(name)));
        }
        if self.options.outputs.is_empty() {
            all.extend(interface.outputs.iter().map(|end| Cut::new(end.clone(), false, None)));
        }
        let outermost: HashSet<_> = self.graph.node.iter().map(|node| node.name.as_str()).collect();
        all.iter_mut().for_each(|cut| cut.is_outermost = outermost.contains(cut.end.node()));
        self.cuts = Cuts {
            by_node: all.iter().enumerate().map(|(index, cut)| (cut.end.node().to_owned(), index)).into_group_map(),
            inner_names: all.iter().any(|cut| !cut.is_outermost).then(BTreeSet::new),
            inputs: HashSet::new(),
            all,
        };
    }

    /// Replaces the `outputs` of the node `name` that are inputs of the model, and notes those that are outputs.
    pub(super) fn apply_cuts(&mut self, name: &str, call: &Call<'m, '_>, outputs: &mut Outputs<'m>) {
        if let Some(names) = self.cuts.inner_names.as_mut().filter(|_| self.depth > 0) {
            names.insert(name.to_owned());
        }
        for index in self.cuts.by_node.get(name).cloned().unwrap_or_default() {
            let cut = &self.cuts.all[index];
            if cut.is_outermost != (self.depth == 0) {
                continue;
            }
            let (end, output) = (cut.end.clone(), split_name(&cut.end.tensor).1);
            if let Some(upstream) = outputs.get(output).filter(|_| cut.is_input).cloned() {
                let input = self.add_input(&end, cut.option, call.def, &upstream).map_or_else(
                    |error| Datum::Failed(self.failures.add(Site::of(call.def, call.trace), Some(error), Vec::new())),
                    Datum::Tensor,
                );
                outputs.listed.resize(outputs.listed.len().max(output + 1), upstream);
                outputs.listed[output] = input;
            }
            self.cuts.all[index].runs.push(outputs.clone());
        }
    }

    /// Its type is as declared, else that of the tensor `upstream` that it replaces.
    fn add_input(&mut self, end: &End, option: Option<&str>, def: &NodeDef, upstream: &Datum<'m>) -> Result<ValueId> {
        let output = split_name(&end.tensor).1;
        let upstream = upstream.tensor().ok().map(|value| self.builder.type_of(value).clone());
        let code = end.dtype.or_else(|| recorded_type(def, output));
        let dtype = match &upstream {
            Some(ty) => ty.dtype,
            None => dtype(code.unwrap_or(DataType::DtFloat.into()))?,
        };
        self.computes_in_other_floats |= code.is_some_and(is_other_float);

        let is_placeholder = def.op.starts_with("Placeholder");
        let own = def.optional("shape")?.and_then(declared).filter(|_| is_placeholder);
        let computed = upstream.map(|ty| ty.shape.into_iter().map(Some).collect());
        let sizes = end.shape.clone().or(own).or(computed).or_else(|| recorded_shape(def, output));
        let name = option.map_or(end.name.as_str(), plain_name);
        let version = self.graph.versions.map_or(0, |versions| versions.producer);
        let shape = match sizes.as_deref() {
            Some([]) if is_placeholder && version < FIRST_VERSION_WITH_SCALARS => {
                self.options.input_shape(name, None).unwrap_or_default()
            }
            sizes => self.options.input_shape(name, sizes)?,
        };
        let input = self.builder.input(&end.name, TensorType::new(dtype, shape))?;
        self.cuts.inputs.insert(input);
        Ok(input)
    }

    pub(super) fn is_computed(&self, value: ValueId) -> bool {
        self.builder.constant_of(value).is_none() && !self.cuts.inputs.contains(&value)
    }

    fn check_cut(&self, cut: &Cut<'m>, cuts: &Cuts<'m>, interface: &Interface) -> Result<()> {
        let (flag, name) = (if cut.is_input { "--input" } else { "--output" }, &cut.end.name);
        match (cut.datum(), cut.option) {
            (Some(_), _) if cut.runs.len() > 1 => {
                Err(Error::options(format!("{flag} names {name}, which is computed {} times", cut.runs.len()))
                    .help("cut the model outside its loops and shared layers"))
            }
            (None, Some(option)) => {
                let own = interface.inputs.iter().chain(&interface.outputs).map(|end| &end.name);
                let nodes = self.graph.node.iter().map(|node| &node.name).chain(cuts.inner_names.iter().flatten());
                Err(no_such_tensor(flag, option, own.chain(nodes).map(String::as_str)))
            }
            (None, None) if interface.is_stated => {
                Err(Error::model(format!("the signature's {name} is {}, which is not in the graph", cut.end.tensor)))
            }
            _ => Ok(()),
        }
    }

    fn add_outputs(&mut self, cuts: &Cuts<'m>, interface: &Interface) -> Result<()> {
        let mut outputs = Vec::new();
        for cut in cuts.all.iter().filter(|cut| !cut.is_input) {
            match cut.runs.first().filter(|run| run.rest.is_none() && cut.option.is_none() && !interface.is_stated) {
                Some(run) => {
                    outputs.extend(
                        run.listed.iter().enumerate().map(|(at, datum)| (tensor_name(&cut.end.name, at), datum)),
                    );
                }
                None => outputs.extend(cut.datum().map(|datum| (cut.end.name.clone(), datum))),
            }
        }
        let outputs =
            outputs.into_iter().map(|(name, datum)| Ok((name, self.load(datum)?))).collect::<Result<Vec<_>>>()?;
        if outputs.is_empty() {
            return Err(Error::options("the model has no evident output").help("name one with --output"));
        }
        let asked = cuts.all.iter().filter(|cut| cut.is_input && cut.option.is_some()).filter_map(Cut::datum);
        let failed = outputs.iter().map(|(_, datum)| datum).chain(asked).filter_map(Datum::failure);
        self.failures.check(failed.chain(self.variables.changes()), || self.builder.useful_cuts())?;
        for (name, datum) in outputs {
            let refused = |error: Error| error.context(format!("output {name}")).help("choose others with --output");
            self.builder.output(&name, datum.tensor().map_err(refused)?);
        }
        Ok(())
    }
}

/// The shape that the exporter noted for an output of a node, if it did.
pub(super) fn recorded_shape(def: &NodeDef, output: usize) -> Option<Declared> {
    let recorded = |name| declared(def.optional::<&ListValue>(name).ok()??.shape.get(output)?);
    recorded("_output_shapes").or_else(|| recorded("output_shapes"))
}

/// The type of an output of a node that we could not run, going by the usual attributes.
fn recorded_type(def: &NodeDef, output: usize) -> Option<i32> {
    let listed = |name| def.optional::<&ListValue>(name).ok()??.r#type.get(output).copied();
    let single = |name| def.optional(name).ok()?.map(|TypeCode(code)| code);
    let of_lists = ["output_types", "component_types", "Tout"].into_iter().find_map(listed);
    // Resizing gives floats, whatever it takes.
    let same_as_operand = ["Tparams", "T"].into_iter().filter(|_| !def.op.starts_with("Resize"));
    of_lists.or_else(|| {
        ["dtype", "DstT", "out_type", "output_type", "Tout"].into_iter().chain(same_as_operand).find_map(single)
    })
}
