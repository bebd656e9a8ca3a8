//! Flattens nested models and wrappers into one list of calls.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use quantize_graph::{Error, Result, Trace};

use super::EXPORT_ADVICE;
use super::argument::{Argument, Arguments, Edge};
use super::kind::Kind;
use super::layers::FOLD_TIME;
use super::network::{Body, Layer, LayerId, Network};
use super::output_order::{self, Use};
use super::recorded::{self, CONSTANT, History, Recorded, history};
use super::version::Habit;

/// A model that calls a nested model twice, at each of many levels, would never end.
const MAX_STEPS: usize = 1_000_000;

/// One call of a layer. The call of a nested model only collects what the steps inside it gave.
#[derive(Default)]
pub(super) struct Step {
    /// The layer's name, after those of the models around it: `backbone/conv1`.
    pub name: String,
    pub layer: LayerId,
    pub kind: Option<&'static Kind>,
    /// Positional arguments are named `0`, `1` and so on.
    pub arguments: Arguments,
    pub recorded: Recorded,
}

impl Step {
    pub fn trace(&self, network: &Network) -> Trace {
        Trace::new(&self.name, &network.layers[self.layer].class, Vec::new())
    }

    pub fn operands(&self) -> impl Iterator<Item = Edge> {
        self.arguments.values().flat_map(Argument::edges)
    }
}

/// The steps are in no particular order, and a damaged file may give them a cycle.
#[derive(Default)]
pub(super) struct Plan {
    pub steps: Vec<Step>,
    pub inputs: Vec<Edge>,
    pub outputs: Vec<Edge>,
}

impl Plan {
    pub fn of(network: &Network) -> Result<Self> {
        let (mut planner, model) = (Planner { network, steps: Vec::new(), uses: HashMap::new() }, &network.layers[0]);
        if !matches!(model.body, Body::Sequential | Body::Functional { .. }) {
            let class = &model.class;
            return Err(Error::unsupported(format!(
                "the model is of the class {class}, whose code is not in the file"
            ))
            .help(EXPORT_ADVICE));
        }
        let (inputs, outputs) = planner.expand(model, "", None, &[])?;
        if inputs.is_empty() || outputs.is_empty() {
            return Err(Error::model("the model has no inputs or no outputs"));
        }
        Ok(Self { steps: planner.steps, inputs, outputs })
    }

    /// The steps that must run before `step`.
    pub fn ancestors(&self, step: usize) -> HashSet<usize> {
        let (mut found, mut unseen) = (HashSet::new(), vec![step]);
        while let Some(step) = unseen.pop() {
            unseen.extend(self.steps[step].operands().map(|edge| edge.step).filter(|&step| found.insert(step)));
        }
        found
    }
}

struct Planner<'a> {
    network: &'a Network,
    steps: Vec<Step>,
    /// What is taken from each step that is not yet placed.
    uses: HashMap<usize, Vec<Use>>,
}

impl Planner<'_> {
    fn reserve(&mut self) -> Result<Edge> {
        if self.steps.len() == MAX_STEPS {
            return Err(Error::unsupported(format!("the model calls layers more than the limit of {MAX_STEPS} times"))
                .help(EXPORT_ADVICE));
        }
        self.steps.push(Step::default());
        Ok(Edge { step: self.steps.len() - 1, output: None })
    }

    /// Makes the reserved step `at` a call of the layer `id`.
    fn place(&mut self, at: usize, id: LayerId, prefix: &str, mut arguments: Arguments) -> Result<()> {
        let layer = &self.network.layers[id];
        let name = format!("{prefix}{}", layer.name);
        let uses = self.uses.remove(&at).unwrap_or_default();
        let mut operand = || arguments.remove("0").or_else(|| arguments.remove("inputs")).unwrap_or_default();
        match layer.body {
            Body::Leaf => {}
            Body::Sequential | Body::Functional { .. } => {
                let given = Given { tensors: operand(), masks: arguments.remove("mask").unwrap_or_default() };
                let (_, outputs) = self.expand(layer, &format!("{name}/"), Some(given), &uses)?;
                arguments.insert("0".into(), Argument::List(outputs.into_iter().map(Argument::Tensor).collect()));
            }
            Body::TimeDistributed => {
                let (sequence, folded, inner) = (operand(), self.reserve()?, self.reserve()?);
                self.steps[folded.step] = Step {
                    name: name.clone(),
                    layer: id,
                    kind: Some(&FOLD_TIME),
                    arguments: only(sequence.clone()),
                    recorded: Recorded::default(),
                };
                // The wrapper runs the inner layer's code directly, so nothing is cast on the way in.
                let mut inner_arguments = only(Argument::Tensor(folded));
                inner_arguments.insert("autocast".into(), Argument::Bool(false));
                self.place(inner.step, layer.children[0].1, &format!("{name}/"), inner_arguments)?;
                arguments.extend([("0".into(), sequence), ("1".into(), Argument::Tensor(inner))]);
            }
        }
        let output = uses.into_iter().filter(|used| used.output == 0).find_map(|used| used.shape);
        let recorded = Recorded { input: layer.built_for.clone(), output };
        self.steps[at] = Step { name, layer: id, kind: layer.kind, arguments, recorded };
        Ok(())
    }

    /// Adds the steps inside a model, and returns its inputs and outputs. `uses` is what is taken from those.
    fn expand(
        &mut self,
        model: &Layer,
        prefix: &str,
        given: Option<Given>,
        uses: &[Use],
    ) -> Result<(Vec<Edge>, Vec<Edge>)> {
        let Body::Functional { inputs, outputs } = &model.body else {
            return self.expand_sequential(model, prefix, given, uses);
        };
        let network = self.network;
        let mut scope = Scope { calls: HashMap::new() };
        for layer in model.child_ids().map(|id| &network.layers[id]) {
            let count = if layer.class == "InputLayer" { 1 } else { layer.calls.items().len() };
            let steps = (0..count).map(|_| Ok(self.reserve()?.step)).collect::<Result<_>>()?;
            if scope.calls.insert(&layer.name, Calls { steps, first: [0, 0] }).is_some() {
                return Err(Error::model(format!("the model has two layers named {}", layer.name)));
            }
        }
        scope.find_first_numbers(network, model, outputs);
        let outputs = output_order::in_order(network, model, outputs, uses).ok_or_else(|| unknown_order(model))?;
        let outputs = Argument::List(outputs.into_iter().cloned().collect());
        let outputs = scope.resolve(&outputs, Mention::End)?.edges().collect_vec();
        self.note_uses(model, &scope, &outputs, given.is_some().then_some(uses));

        for id in model.child_ids() {
            let layer = &network.layers[id];
            let steps = &scope.calls[&layer.name[..]].steps;
            if layer.class == "InputLayer" {
                self.place(steps[0], id, prefix, Arguments::new())?;
                continue;
            }
            for (call, &step) in layer.calls.items().iter().zip(steps) {
                let arguments = scope.arguments(call).map_err(|error| error.context(&layer.name))?;
                self.place(step, id, prefix, arguments)?;
                if let Some((_, shape @ Some(_))) = recorded::mentions(call.get("args")).into_iter().next() {
                    self.steps[step].recorded.input = shape;
                }
            }
        }
        let is_called_in_order = given.as_ref().is_some_and(|given| !matches!(given.tensors, Argument::Dict(_)));
        if is_called_in_order && output_order::depends_on_key_type(inputs) {
            let name = &model.name;
            return Err(Error::unsupported(format!("the file does not say in which order {name} takes its inputs"))
                .help("its inputs are a dict with numbers as keys: call it with such a dict"));
        }
        let inputs = scope.resolve(inputs, Mention::End)?;
        if let Some(given) = given {
            self.connect(&inputs, given).map_err(|error| error.context(&model.name))?;
        }
        Ok((inputs.edges().collect(), outputs))
    }

    /// Notes what the layers of `model` take from each other, and what leaves it: all `outputs` of the outermost
    /// model, and those of a nested one that are among its `outer_uses`.
    fn note_uses(&mut self, model: &Layer, scope: &Scope, outputs: &[Edge], outer_uses: Option<&[Use]>) {
        let operands = model.child_ids().flat_map(|id| recorded::mentions(&self.network.layers[id].calls));
        // A tensor that does not exist is reported with the layer that names it.
        let operands = operands.filter_map(|(tensor, shape)| Some((scope.edge(tensor, Mention::Operand).ok()?, shape)));
        let leaving = match outer_uses {
            None => outputs.iter().map(|&edge| (edge, None)).collect_vec(),
            Some(uses) => {
                uses.iter().filter_map(|used| Some((*outputs.get(used.output)?, used.shape.clone()))).collect()
            }
        };
        for (edge, shape) in operands.chain(leaving) {
            let (step, output) = edge.place();
            self.uses.entry(step).or_default().push(Use { output, shape });
        }
    }

    fn expand_sequential(
        &mut self,
        model: &Layer,
        prefix: &str,
        given: Option<Given>,
        uses: &[Use],
    ) -> Result<(Vec<Edge>, Vec<Edge>)> {
        let (mut arguments, mut steps) = (given.map(Given::into_arguments).unwrap_or_default(), Vec::new());
        for (position, id) in model.child_ids().enumerate() {
            let result = self.reserve()?;
            let taken = match model.children.get(position + 1) {
                Some(&(_, next)) => vec![Use { output: 0, shape: self.network.layers[next].built_for.clone() }],
                None => uses.to_vec(),
            };
            self.uses.insert(result.step, taken);
            self.place(result.step, id, prefix, arguments)?;
            arguments = only(Argument::Tensor(result));
            steps.push(result);
        }
        Ok((steps.first().copied().into_iter().collect(), steps.last().copied().into_iter().collect()))
    }

    /// Feeds the InputLayers of a nested model. A dict binds by key, or else by the layers' names.
    fn connect(&mut self, inputs: &Argument, given: Given) -> Result<()> {
        let keys: Vec<&str> = match inputs {
            Argument::Dict(inputs) => inputs.keys().map(String::as_str).collect(),
            _ => inputs.edges().map(|edge| &self.network.layers[self.steps[edge.step].layer].name[..]).collect(),
        };
        let in_order = |values: &Argument| -> Vec<Argument> {
            match values {
                Argument::Dict(_) => keys.iter().flat_map(|key| values.get(key).leaves()).cloned().collect(),
                _ => values.leaves().into_iter().cloned().collect(),
            }
        };
        let (tensors, mut masks) = (in_order(&given.tensors), in_order(&given.masks).into_iter());
        if tensors.len() != inputs.edges().count() || tensors.iter().any(Argument::is_none) {
            return Err(Error::model("it is not called with one tensor for each of its inputs"));
        }
        for (input, tensors) in inputs.edges().zip(tensors) {
            self.steps[input.step].arguments =
                Given { tensors, masks: masks.next().unwrap_or_default() }.into_arguments();
        }
        Ok(())
    }
}

fn unknown_order(model: &Layer) -> Error {
    Error::unsupported(format!("the file does not say in which order {} gives its outputs", model.name))
        .detail("they are in an OrderedDict, or in a dict whose keys may be integers or text, which sort differently")
        .help(format!("have it return a list; or {EXPORT_ADVICE}"))
}

/// What a nested model is called with.
struct Given {
    tensors: Argument,
    masks: Argument,
}

impl Given {
    fn into_arguments(self) -> Arguments {
        [("0".into(), self.tensors), ("mask".into(), self.masks)].into()
    }
}

fn only(operand: Argument) -> Arguments {
    [("0".into(), operand)].into()
}

/// Where a config mentions a tensor.
#[derive(Clone, Copy)]
enum Mention {
    Operand,
    /// Among the model's inputs and outputs.
    End,
}

struct Calls {
    steps: Vec<usize>,
    /// The number of the first call, for each kind of [`Mention`].
    first: [i64; 2],
}

/// The calls of one Functional model, by layer name.
struct Scope<'a> {
    calls: HashMap<&'a str, Calls>,
}

impl<'a> Scope<'a> {
    /// Calls of a nested model count from 1 in some places, which vary with the version of Keras.
    fn find_first_numbers(&mut self, network: &'a Network, model: &Layer, outputs: &Argument) {
        let layers = model.child_ids().map(|id| &network.layers[id]);
        // In Keras 2 one count holds everywhere, and every call is mentioned.
        let mentions = layers.clone().map(|layer| &layer.calls).chain([outputs]).flat_map(recorded::mentions);
        let counted_from_0: HashSet<_> =
            mentions.filter(|(tensor, _)| tensor.call == 0).map(|(tensor, _)| tensor.layer).collect();
        for layer in layers {
            let first = match layer.body {
                Body::Functional { .. } if network.version.has(Habit::CountsNestedCallsTwoWays) => [0, 1],
                Body::Functional { .. } | Body::Sequential if !counted_from_0.contains(&layer.name[..]) => [1, 1],
                _ => [0, 0],
            };
            self.calls.entry(&layer.name).and_modify(|calls| calls.first = first);
        }
    }

    fn arguments(&self, call: &Argument) -> Result<Arguments> {
        let (positional, named) = match call.get("args") {
            Argument::List(positional) => (
                positional.iter().map(|item| self.resolve(item, Mention::Operand)).collect::<Result<_>>()?,
                call.get("kwargs"),
            ),
            _ => (vec![self.resolve(call, Mention::Operand)?], old_keywords(call)),
        };
        let mut arguments = match self.resolve(named, Mention::Operand)? {
            Argument::Dict(named) => named,
            _ => Arguments::new(),
        };
        arguments.extend(positional.into_iter().enumerate().map(|(position, item)| (position.to_string(), item)));
        Ok(arguments)
    }

    fn edge(&self, History { layer, call, output }: History, mention: Mention) -> Result<Edge> {
        let step = self
            .calls
            .get(layer)
            .and_then(|calls| calls.steps.get(usize::try_from(call.checked_sub(calls.first[mention as usize])?).ok()?));
        match (step, usize::try_from(output)) {
            (Some(&step), Ok(output)) => Ok(Edge { step, output: Some(output) }),
            _ => Err(Error::model(format!("the model has no output {output} of call {call} of a layer {layer}"))),
        }
    }

    /// `argument`, with each mention of a tensor turned into an edge.
    fn resolve(&self, argument: &Argument, mention: Mention) -> Result<Argument> {
        if let Some(tensor) = history(argument) {
            return self.edge(tensor, mention).map(Argument::Tensor);
        }
        Ok(match argument {
            Argument::List(items) => match &items[..] {
                [Argument::Text(tag), _, constant, ..] if tag == CONSTANT => constant.clone(),
                _ => Argument::List(items.iter().map(|item| self.resolve(item, mention)).collect::<Result<_>>()?),
            },
            Argument::Dict(fields) => {
                let field = |(key, value): (&String, _)| Ok((key.clone(), self.resolve(value, mention)?));
                Argument::Dict(fields.iter().map(field).collect::<Result<_>>()?)
            }
            plain => plain.clone(),
        })
    }
}

/// Keras 2 repeats a call's other arguments after each tensor of the first.
fn old_keywords(call: &Argument) -> &Argument {
    match call {
        Argument::List(items) => match &items[..] {
            [Argument::Text(_), _, _, keywords] => keywords,
            [first, ..] => old_keywords(first),
            [] => &Argument::None,
        },
        Argument::Dict(fields) => fields.values().next().map_or(&Argument::None, old_keywords),
        _ => &Argument::None,
    }
}
