//! Where the model starts and ends: its own inputs and outputs, or the tensors that the user cuts at.

use std::collections::{BTreeSet, HashMap, HashSet};

use itertools::Itertools;
use quantize_graph::{Build, Error, ErrorKind, Result, TensorType, Trace, ValueId, Warning};

use super::memory::Handle;
use super::schema::{Argument, Graph, InputSpec, Node, OutputSpec, Program, Stored};
use super::sizes::Inputs;
use super::trace::{module, trace};
use super::tree;
use super::walk::{Failure, Item, Refusal, Scope, Walker, item};
use super::weights::Weights;
use crate::Module;
use crate::import::ImportOptions;
use crate::import::options::no_such_tensor;
use crate::import::unsupported::{Unsupported, UsefulCuts};

pub(super) enum Outcome {
    Imported(Box<Module>),
    /// The keys of buffers that were taken for constants, and that the model writes to.
    Writes(Vec<String>),
}

/// `states` are the keys of the buffers that are to be state.
pub(super) fn import(
    program: &Program,
    weights: &mut Weights<'_>,
    inputs: &Inputs<'_>,
    states: &BTreeSet<String>,
    options: &ImportOptions<'_>,
) -> Result<Outcome> {
    let ends = Ends::choose(program, inputs, options)?;
    let mut run =
        Run { program, walker: Walker::new(options, &inputs.symbols), scope: Scope::new(), stored: Vec::new() };
    let handles = run.bind_inputs(inputs)?;
    run.bind_weights(weights, states)?;
    let results = run.between(&ends, options)?;
    run.apply_stated_writes()?;
    let written =
        run.stored.iter().filter(|(key, handle)| run.walker.memory.is_written(*handle) && !states.contains(*key));
    let written = written
        .filter(|(_, handle)| run.walker.memory.lost(*handle).is_none())
        .map(|(key, _)| key.to_string())
        .collect_vec();
    if !written.is_empty() {
        return Ok(Outcome::Writes(written));
    }
    run.give_outputs(&ends, &results, states)?;

    let stated = program.graph_module.signature.output_specs.iter().filter_map(|spec| match spec {
        OutputSpec::UserInputMutation { user_input_name } => Some(&**user_input_name),
        _ => None,
    });
    let stated: HashSet<_> = stated.collect();
    let overwritten = inputs
        .list
        .iter()
        .zip(handles)
        .filter(|(input, handle)| run.walker.memory.is_written(*handle) || stated.contains(input.tensor));
    let overwritten = Warning::new("the model writes to these inputs, and the converted one leaves them as they are")
        .listing(overwritten.map(|(input, _)| input.name.clone()))
        .help("if the caller needs their new values, return those from forward");
    let retyped = inputs
        .list
        .iter()
        .filter(|input| input.meta.dtype.is_other_float())
        .map(|input| format!("input {}", input.name));
    let recast = Warning::new("the model computes in float16, bfloat16 or float64, and the converted one in float32")
        .listing(retyped.chain(run.walker.in_other_floats))
        .help("compare the two on your own samples");
    let warnings = [overwritten, recast].into_iter().filter(|warning| !warning.details.is_empty()).collect();

    let mut graph = run.walker.builder.finish()?;
    if !ends.is_whole {
        let used = graph
            .visible_inputs()
            .iter()
            .filter(|port| graph.users(port.value).len() > 0 || graph.is_output(port.value));
        graph.keep_inputs(used.map(|port| port.name.clone()).collect_vec().iter().map(String::as_str))?;
    }
    Ok(Outcome::Imported(Box::new(Module { warnings, ..Module::new(graph) })))
}

struct Ends<'p> {
    /// The inner tensors that become inputs, with the names that the user gave.
    cuts: HashMap<&'p str, String>,
    outputs: Vec<End<'p>>,
    is_whole: bool,
}

#[derive(Clone)]
struct End<'p> {
    name: String,
    tensor: &'p Argument,
    /// An inner tensor is taken as its node gives it, whatever is written to it later.
    is_inner: bool,
}

impl<'p> Ends<'p> {
    fn choose(program: &'p Program, inputs: &Inputs<'_>, options: &ImportOptions<'_>) -> Result<Self> {
        let (graph, own) = (&program.graph_module.graph, own_outputs(program)?);
        let known = || own.iter().map(|end| &*end.name).chain(inputs.list.iter().map(|input| &*input.name));
        let find = |option: &str, name: &str| {
            inner_tensor(graph, name).ok_or_else(|| {
                let inner =
                    graph.nodes.iter().flat_map(|node| node.results().filter_map(Argument::name).chain(module(node)));
                no_such_tensor(option, name, known().chain(inner))
            })
        };
        let mut cuts = HashMap::new();
        for spec in options.inputs.iter().filter(|spec| inputs.list.iter().all(|input| input.name != spec.name)) {
            cuts.extend(find("--input", &spec.name)?.name().map(|tensor| (tensor, spec.name.clone())));
        }
        let chosen = options.outputs.iter().map(|name| match own.iter().find(|end| end.name == *name) {
            Some(end) => Ok(end.clone()),
            None => Ok(End { name: name.clone(), tensor: find("--output", name)?, is_inner: true }),
        });
        let chosen: Vec<_> = chosen.collect::<Result<_>>()?;
        let is_whole = cuts.is_empty() && chosen.is_empty();
        let outputs = if chosen.is_empty() { own } else { chosen };
        if outputs.is_empty() {
            return Err(Error::model("the model has no outputs").help("name one with --output"));
        }
        Ok(Self { cuts, outputs, is_whole })
    }
}

/// Results that are `None` are left out. Those without a key are numbered in order, however they are nested.
fn own_outputs(program: &Program) -> Result<Vec<End<'_>>> {
    let specs = program.graph_module.signature.output_specs.iter();
    let results =
        specs.filter_map(|spec| if let OutputSpec::UserOutput { arg } = spec { Some(arg) } else { None }).collect_vec();
    let paths = tree::of_results(&program.graph_module)?;
    if results.len() != paths.len() {
        return Err(tree::damaged());
    }
    let given =
        results.into_iter().zip(paths).filter(|(result, _)| !matches!(result, Argument::None | Argument::Text(_)));
    let mut taken = HashSet::new();
    let end = |(place, (tensor, path)): (usize, (_, tree::Path))| {
        let mut name = if path.has_names() { path.name() } else { format!("output_{place}") };
        while !taken.insert(name.clone()) {
            name = format!("{name}_{place}");
        }
        End { name, tensor, is_inner: false }
    };
    Ok(given.enumerate().map(end).collect())
}

/// The result of a node, by its own name or as traces have it, or else the last result of the module at the path `name`.
fn inner_tensor<'p>(graph: &'p Graph, name: &str) -> Option<&'p Argument> {
    let by_own_name = graph.nodes.iter().flat_map(Node::results).find(|result| result.name() == Some(name));
    let is_inside = |path: &str| path.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    let is_meant =
        |node: &&Node| module(node).is_some_and(is_inside) || trace(node, &Trace::default()).joined_names() == name;
    let is_tensor = |result: &&Argument| result.name().is_some_and(|name| graph.tensor_values.contains_key(name));
    by_own_name.or_else(|| graph.nodes.iter().rev().filter(is_meant).find_map(|node| node.results().find(is_tensor)))
}

struct Run<'p> {
    program: &'p Program,
    walker: Walker<'p>,
    scope: Scope<'p>,
    /// The parameters, buffers and constants, by key.
    stored: Vec<(&'p str, Handle)>,
}

impl<'p> Run<'p> {
    fn bind_inputs(&mut self, inputs: &Inputs<'p>) -> Result<Vec<Handle>> {
        let mut handles = Vec::new();
        for input in &inputs.list {
            let dtype = input.meta.dtype.dtype().map_err(|error| error.context(format!("input {}", input.name)))?;
            let value = self.walker.builder.input(&input.name, TensorType::new(dtype, input.shape.clone()))?;
            handles.push(self.bind(input.tensor, value));
        }
        Ok(handles)
    }

    fn bind(&mut self, name: &'p str, value: ValueId) -> Handle {
        let handle = self.walker.memory.own(value);
        self.scope.insert(name, Item::Tensor(handle));
        handle
    }

    fn bind_weights(&mut self, weights: &mut Weights<'_>, states: &BTreeSet<String>) -> Result<()> {
        let mut by_data = HashMap::new();
        for spec in &self.program.graph_module.signature.input_specs {
            let (InputSpec::Parameter(stored) | InputSpec::Buffer(stored) | InputSpec::TensorConstant(stored)) = spec
            else {
                continue;
            };
            let (key, name, b) = (&*stored.key, &*stored.arg.name, &mut self.walker.builder);
            let value = match weights.tensor(key) {
                Ok(_) if states.contains(key) && weights.shares_storage(key) => {
                    let error = Error::unsupported(format!(
                        "the model writes to {key}, which shares its storage with another tensor"
                    ));
                    return Err(error.help("give it a storage of its own, with clone()"));
                }
                Ok(tensor) if states.contains(key) => b.recall(key, &tensor.ty().clone(), tensor)?,
                // Tied weights are one value, and so are transposed and stored once.
                Ok(tensor) => *by_data
                    .entry((tensor.bytes().as_ptr(), tensor.ty().to_string()))
                    .or_insert_with(|| b.literal(tensor)),
                Err(error) if error.kind == ErrorKind::Unsupported && error.help.is_none() => {
                    let refusal =
                        Refusal { trace: Trace::new(name, "weight", Vec::new()), reason: error.message, operand: None };
                    self.scope.insert(name, Item::Lost(self.walker.note(refusal)));
                    continue;
                }
                Err(error) => return Err(error),
            };
            let handle = self.bind(name, value);
            self.stored.push((key, handle));
        }
        Ok(())
    }

    /// Visits every node, and gives an item for each output.
    fn between(&mut self, ends: &Ends<'p>, options: &ImportOptions<'_>) -> Result<Vec<Item>> {
        let graph = &self.program.graph_module.graph;
        let wanted: HashSet<_> =
            ends.outputs.iter().filter(|end| end.is_inner).filter_map(|end| end.tensor.name()).collect();
        let mut inner = Scope::new();
        for node in &graph.nodes {
            self.walker.node(graph, node, &mut self.scope, &Trace::default())?;
            for name in node.results().filter_map(Argument::name) {
                if let Some(given) = ends.cuts.get(name) {
                    self.start_at(name, given, options)?;
                }
                if wanted.contains(name) {
                    let item = match self.walker.value(&self.scope[name]) {
                        Ok(value) => Item::Tensor(self.walker.memory.own(value)),
                        Err(Failure::Lost(causes)) => Item::Lost(causes),
                        Err(Failure::Error(error)) => return Err(error),
                    };
                    inner.insert(name, item);
                }
            }
        }
        ends.outputs.iter().map(|end| item(end.tensor, if end.is_inner { &inner } else { &self.scope })).collect()
    }

    fn start_at(&mut self, tensor: &'p str, name: &str, options: &ImportOptions<'_>) -> Result<()> {
        let not_tensor =
            || Error::options(format!("--input names {name}, which is not a tensor")).help("name a tensor");
        let meta = self.program.graph_module.graph.tensor_values.get(tensor).ok_or_else(not_tensor)?;
        let computed = self.walker.value(&self.scope[tensor]).ok().map(|value| self.walker.builder.shape_of(value));
        let declared = computed.map_or(meta.sizes.iter().map(|size| size.example()).collect_vec(), |shape| {
            shape.into_iter().map(Some).collect()
        });
        let ty = TensorType::new(meta.dtype.dtype()?, options.input_shape(name, Some(&declared))?);
        let value = self.walker.builder.input(name, ty)?;
        self.bind(tensor, value);
        Ok(())
    }

    /// A decomposed export writes nothing in place. It gives the new values of its buffers as further results.
    fn apply_stated_writes(&mut self) -> Result<()> {
        let handles: HashMap<_, _> = self.stored.iter().copied().collect();
        let mut writes = Vec::new();
        for spec in &self.program.graph_module.signature.output_specs {
            let (OutputSpec::BufferMutation(Stored { arg, key }) | OutputSpec::ParameterMutation(Stored { arg, key })) =
                spec
            else {
                continue;
            };
            let (target, new) = handles.get(&**key).zip(self.scope.get(&*arg.name)).ok_or_else(tree::damaged)?;
            writes.push((*target, self.walker.value(new)));
        }
        let Walker { builder, memory, .. } = &mut self.walker;
        for (target, new) in writes {
            match new {
                Ok(value) => memory.write(builder, target, value)?,
                Err(Failure::Lost(causes)) => memory.lose(target, causes),
                Err(Failure::Error(error)) => return Err(error),
            }
        }
        Ok(())
    }

    /// Fails with all the refused nodes that the outputs depend on, in this call or a later one.
    fn give_outputs(&mut self, ends: &Ends<'p>, results: &[Item], states: &BTreeSet<String>) -> Result<()> {
        let stored =
            self.stored.iter().filter(|_| ends.is_whole || !states.is_empty()).map(|&(_, handle)| Item::Tensor(handle));
        let causes = self.walker.causes_among(results.iter().chain(&stored.collect_vec()));
        let refusals = causes.iter().map(|&cause| &self.walker.refusals[cause]).collect_vec();
        let mut unsupported = Unsupported::default();
        refusals.iter().for_each(|refusal| unsupported.add(&refusal.trace, &refusal.reason));
        unsupported
            .check(|| way_around(&self.program.graph_module.graph, &refusals, self.walker.builder.useful_cuts()))?;
        let Walker { builder, memory, .. } = &mut self.walker;
        for &(key, handle) in self.stored.iter().filter(|(key, _)| states.contains(*key)) {
            memory.read(builder, handle).and_then(|value| builder.remember(key, value))?;
        }
        for (end, result) in ends.outputs.iter().zip(results) {
            let value = self.walker.value(result).map_err(Failure::into_error)?;
            self.walker.builder.output(&end.name, value);
        }
        Ok(())
    }
}

/// Advice on doing without the `refused` nodes.
fn way_around(graph: &Graph, refused: &[&Refusal], useful: UsefulCuts) -> String {
    let is_inner =
        |name: &&String| graph.nodes.iter().flat_map(Node::results).any(|result| result.name() == Some(name));
    let before = refused
        .first()
        .and_then(|refusal| refusal.operand.as_ref())
        .filter(|name| useful.ends_before && is_inner(name));
    let is_unknown = |refusal: &&Refusal| {
        refusal.reason.is_empty() && refusal.trace.sources().all(|source| !source.kind.contains('.'))
    };
    let ways = [
        refused
            .iter()
            .any(is_unknown)
            .then(|| "try saving program.run_decompositions(), which spells many ops with simpler ones".to_owned()),
        before.map(|name| format!("end the model before them with --output {name}")),
        Some("export it without them".to_owned()),
    ];
    ways.into_iter().flatten().join(", or ")
}
