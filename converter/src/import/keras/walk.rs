//! Imports the steps between the chosen inputs and outputs.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use quantize_graph::{Build, Error, ErrorKind, Graph, Result, TensorType};

use super::EXPORT_ADVICE;
use super::argument::{Argument, Edge};
use super::call::{Call, Context, Mask, Signal};
use super::network::{Layer, Network};
use super::plan::Plan;
use super::results::Results;
use super::version::Habit;
use crate::import::builder::Builder;
use crate::import::options::{no_such_tensor, plain_name};
use crate::import::unsupported::Unsupported;
use crate::import::{DeclaredAxis, DeclaredInput, ImportOptions};

pub(super) fn import(network: &Network, plan: &Plan, options: &ImportOptions<'_>) -> Result<Graph> {
    let mut walk = Walk::new(network, plan, options);
    let own_outputs = walk.own_outputs();
    let find = |option, name: &str| {
        let own = own_outputs.iter().find(|(own, _)| own == plain_name(name));
        Ok((plain_name(name).to_owned(), own.map_or_else(|| walk.find(option, name), |&(_, edge)| Ok(edge))?))
    };
    let mut cuts: Vec<_> = options.inputs.iter().map(|input| find("--input", &input.name)).collect::<Result<_>>()?;
    cuts.retain(|(_, edge)| plan.inputs.iter().all(|input| input.step != edge.step));
    let chosen: Vec<_> = options.outputs.iter().map(|name| find("--output", name)).collect::<Result<_>>()?;
    let is_whole = cuts.is_empty() && chosen.is_empty();
    let outputs = if chosen.is_empty() { own_outputs } else { chosen };

    let needed = walk.schedule(outputs.iter().map(|&(_, edge)| edge), &cuts)?;
    let is_needed: HashSet<_> = needed.iter().collect();
    let inputs = plan.inputs.iter().map(|edge| edge.step).filter(|step| is_whole || is_needed.contains(step));
    let inputs = inputs.collect_vec();
    options.seen.declare(inputs.iter().filter_map(|&step| walk.declared_input(step)));
    walk.run(&inputs)?;
    for (name, edge) in &cuts {
        walk.start_at(name, *edge)?;
    }
    walk.run(&needed)?;
    for (name, edge) in outputs {
        let signal = walk.results.get(edge).map_err(|error| error.context(format!("output {name}")))?;
        let trace = plan.steps[edge.step].trace(network);
        let value = walk.builder.within(&trace, |builder| signal.typed(builder))?;
        walk.builder.output(&name, value);
    }
    walk.builder.finish()
}

/// Whether a SavedModel might have ops that we convert in the place of a layer that was refused for this `reason`.
fn may_convert_once_exported(layer: &Layer, reason: &str) -> bool {
    const HOPELESS: [&str; 5] = ["HashedCrossing", "Hashing", "RandomCrop", "StringLookup", "TextVectorization"];
    const LASTING_REASONS: [&str; 4] = ["already quantized", "'string'", "'tf_idf'", "groups="];
    !HOPELESS.contains(&&layer.class[..]) && !LASTING_REASONS.iter().any(|lasting| reason.contains(lasting))
}

struct Walk<'a> {
    network: &'a Network,
    plan: &'a Plan,
    options: &'a ImportOptions<'a>,
    builder: Builder,
    results: Results,
}

impl<'a> Walk<'a> {
    fn new(network: &'a Network, plan: &'a Plan, options: &'a ImportOptions<'a>) -> Self {
        Self { network, plan, options, builder: Builder::new(options), results: Results::default() }
    }

    /// Keras has one batch for all inputs.
    fn declared_input(&self, step: usize) -> Option<DeclaredInput> {
        let layer = &self.network.layers[self.plan.steps[step].layer];
        let shape = ["batch_shape", "batch_input_shape"]
            .map(|key| layer.config.get(key))
            .into_iter()
            .find(|shape| !shape.is_none())?;
        let axis = |(axis, size): (usize, &Argument)| {
            let name = (axis == 0 && size.is_none()).then(|| "batch".to_owned());
            DeclaredAxis { size: size.number().map(|size| size as usize), name, example: None }
        };
        Some(DeclaredInput::new(&layer.name, shape.items().iter().enumerate().map(axis).collect()))
    }

    /// The outputs are named after their layers. A layer's further outputs get a number, as in Keras 2.
    fn own_outputs(&self) -> Vec<(String, Edge)> {
        let layer_name = |edge: &Edge| &self.plan.steps[edge.step].name;
        let reserved: HashSet<_> = self.plan.steps.iter().map(|step| &step.name).collect();
        let mut numbers: HashMap<&String, usize> = HashMap::new();
        let mut unique = |name| {
            let is_first = !numbers.contains_key(name);
            let number = numbers.entry(name).or_default();
            let mut numbered = std::iter::repeat_with(|| {
                *number += 1;
                format!("{name}_{number}")
            });
            if is_first { None } else { numbered.find(|name| !reserved.contains(name)) }.unwrap_or_else(|| name.clone())
        };
        self.plan.outputs.iter().map(|edge| (unique(layer_name(edge)), *edge)).collect()
    }

    /// The result of the layer `name`, or its second as `name:1`. The models around it may be left out.
    fn find(&self, option: &str, name: &str) -> Result<Edge> {
        let numbered = name.rsplit_once(':').and_then(|(layer, output)| Some((layer, output.parse().ok()?)));
        let (layer, output) = numbered.unwrap_or((name, 0));
        let steps =
            self.plan.steps.iter().enumerate().filter(|(_, step)| step.kind.is_none_or(|kind| !kind.names.is_empty()));
        let (exact, inner): (Vec<_>, Vec<_>) = steps
            .clone()
            .filter(|(_, step)| {
                step.name.strip_suffix(layer).is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
            })
            .partition(|(_, step)| step.name == layer);
        match &(if exact.is_empty() { inner } else { exact })[..] {
            [] => Err(no_such_tensor(option, name, steps.map(|(_, step)| &step.name[..]))),
            [(step, _)] => Ok(Edge { step: *step, output: Some(output) }),
            several => {
                let names = several.iter().map(|(_, step)| &step.name).unique().take(4).join(", ");
                Err(Error::options(format!("{option} names {name}, which is called {} times: {names}", several.len()))
                    .help("name a layer that is called once, with the models around it as in outer/inner"))
            }
        }
    }

    /// The steps that `outputs` need, short of the `cuts`, each after its operands.
    fn schedule(&self, outputs: impl Iterator<Item = Edge>, cuts: &[(String, Edge)]) -> Result<Vec<usize>> {
        let is_cut = |edge: &Edge| cuts.iter().any(|(_, cut)| cut.place() == edge.place());
        let to_visit =
            |edges: Vec<Edge>| edges.into_iter().rev().filter(|edge| !is_cut(edge)).map(|edge| (edge.step, false));
        let mut stack = to_visit(outputs.collect()).collect_vec();
        let (mut order, mut is_done) = (Vec::new(), vec![None; self.plan.steps.len()]);
        while let Some((step, has_operands)) = stack.pop() {
            match is_done[step] {
                _ if has_operands => {
                    is_done[step] = Some(true);
                    order.push(step);
                }
                Some(true) => {}
                Some(false) => {
                    return Err(Error::model(format!(
                        "the layers form a cycle through {}",
                        self.plan.steps[step].name
                    )));
                }
                None => {
                    is_done[step] = Some(false);
                    stack.push((step, true));
                    stack.extend(to_visit(self.plan.steps[step].operands().collect()));
                }
            }
        }
        Ok(order)
    }

    /// Makes an input of the tensor at `edge`. A trial import of what comes before it gives its type.
    fn start_at(&mut self, name: &str, edge: Edge) -> Result<()> {
        let mut trial = Walk::new(self.network, self.plan, self.options);
        let original = trial.schedule([edge].into_iter(), &[]).and_then(|steps| trial.run(&steps));
        let (ty, mask) = match original.and_then(|()| trial.results.get(edge)) {
            Ok(signal) => {
                let declared = trial.builder.shape_of(signal.value).into_iter().map(Some).collect_vec();
                let shape = self.options.input_shape(name, Some(&declared))?;
                (TensorType::new(signal.dtype(&trial.builder), shape), signal.mask.obscured())
            }
            Err(_) => (TensorType::f32(self.options.input_shape(name, None)?), Mask::None),
        };
        let value = self.builder.input(name, ty)?;
        self.results.replace(edge, Signal::new(value, mask));
        Ok(())
    }

    /// Imports `steps`, going on past refusals so as to report them together.
    fn run(&mut self, steps: &[usize]) -> Result<()> {
        let (mut unsupported, mut refused, mut fault) = (Unsupported::default(), HashSet::new(), None);
        let mut may_export = true;
        for &index in steps {
            let step = &self.plan.steps[index];
            let (trace, layer) = (step.trace(self.network), &self.network.layers[step.layer]);
            let is_ready = fault.is_none() && step.operands().all(|edge| self.results.has(edge));
            self.results.prepare(self.network, self.plan, index);
            let imported = match step.kind {
                None if layer.class == "Lambda" => Err(Error::unsupported("it is Python code, which is never run")),
                None => Err(Error::unsupported("")),
                Some(_) if !is_ready || self.results.has_run(index) => continue,
                Some(kind) => self.builder.within(&trace, |builder| {
                    let context = Context { network: self.network, options: self.options, results: &self.results };
                    Call::new(builder, context, layer, &step.arguments, &step.recorded).import(kind)
                }),
            };
            let strips_masks =
                layer.class == "MultiHeadAttention" && self.network.version.has(Habit::AttentionStripsMasks);
            match imported.and_then(|results| self.results.record(self.plan, index, results, strips_masks)) {
                Ok(()) => {}
                Err(error) if error.kind != ErrorKind::Unsupported => fault = Some(error),
                Err(error) if refused.insert(step.layer) => {
                    unsupported.add(&trace, &error.message);
                    may_export &= may_convert_once_exported(layer, &error.message);
                }
                Err(_) => {}
            }
        }
        // A custom layer can make the weights of its neighbours seem missing, so refusals come first.
        let ways = [
            may_export.then_some(EXPORT_ADVICE),
            Some("if they are at the model's ends, cut these layers off with --input or --output"),
        ];
        unsupported.check(|| ways.into_iter().flatten().join("; or, "))?;
        fault.map_or(Ok(()), Err)
    }
}
