//! Runs a graph once, with our IR's values in place of numbers.
//!
//! Constants fold as they are met, so shapes and constant conditions are known by the time they matter.
//! A node that cannot be converted does not stop the run: it gives a [`Datum::Failed`], which spreads
//! to its readers. Only failures that reach an output count, and they are reported together.

mod complex;
mod constants;
mod control_flow;
mod ends;
mod failures;
mod lists;
mod norms;
mod rules;
mod spectra;
mod switches;
mod tables;
mod variables;

use std::collections::HashMap;
use std::rc::Rc;

use bytes::Bytes;
pub(super) use ends::{End, Interface};
use itertools::Itertools;
use quantize_graph::{Build, Error, Result, Trace, ValueId};
use quantize_schemas::tensorflow::{GraphDef, NodeDef};
#[cfg(test)]
pub(crate) use rules::supported_ops;

use self::constants::Constants;
use self::ends::Cuts;
use self::failures::{FailureId, Failures, Site};
use self::norms::Norms;
use self::rules::Rule;
use self::switches::Guard;
use self::variables::{Saved, Variables};
use super::attributes::{Attributes, TypeCode};
use super::body::{Body, Edge, Library, Step, library, tensor_name};
use super::debug_info::DebugInfo;
use super::ops::{Node, Translate};
use super::tensor::is_other_float;
use crate::import::ImportOptions;
use crate::import::builder::Builder;

/// How many nodes may run inside functions and loops, all calls and iterations together.
const MAX_EXPANDED_NODES: usize = 1 << 20;

/// What flows along an edge.
#[derive(Clone)]
pub(super) enum Datum<'m> {
    Tensor(ValueId),
    /// A constant; strings only serve to address the checkpoint.
    Strings(&'m [Bytes]),
    /// A variable, by the name of its node.
    Variable(&'m str),
    /// A tensor that is still in the checkpoint.
    Saved(Saved<'m>),
    List(Rc<lists::List>),
    /// Real and imaginary parts.
    Complex([ValueId; 2]),
    /// The side of a `Switch` that was not taken.
    Dead,
    Failed(FailureId),
}

impl Datum<'_> {
    fn tensor(&self) -> Result<ValueId> {
        let what = match self {
            Self::Tensor(value) => return Ok(*value),
            Self::Strings(_) => "strings",
            Self::Complex(_) => "complex numbers",
            Self::List(_) => "a tensor list",
            Self::Dead => "a branch that never runs",
            Self::Variable(_) | Self::Saved(_) | Self::Failed(_) => "something that is not a tensor",
        };
        Err(Error::unsupported(format!("it takes {what}")))
    }

    fn failure(&self) -> Option<FailureId> {
        if let Self::Failed(failure) = self { Some(*failure) } else { None }
    }
}

/// All that a node gives.
#[derive(Clone, Default)]
struct Outputs<'m> {
    listed: Vec<Datum<'m>>,
    /// What every other output is, when the node failed or never ran.
    rest: Option<Datum<'m>>,
    /// What must hold for the node to run.
    guards: Vec<Guard>,
    /// Of a `Switch`: the condition that says which of its outputs exists.
    condition: Option<ValueId>,
}

impl<'m> Outputs<'m> {
    fn all(datum: Datum<'m>) -> Self {
        Self { rest: Some(datum), ..Self::default() }
    }

    fn guards_of(&self, index: usize) -> Vec<Guard> {
        self.guards
            .iter()
            .copied()
            .chain(self.condition.map(|condition| Guard { condition, side: index == 1 }))
            .collect()
    }

    fn get(&self, index: usize) -> Option<&Datum<'m>> {
        self.listed.get(index).or(self.rest.as_ref())
    }
}

/// One run of one node.
struct Call<'m, 'c> {
    def: &'m NodeDef,
    operands: Vec<Datum<'m>>,
    /// Those of each operand, then of each node that it waits for.
    guards: &'c [Vec<Guard>],
    /// What the names of the nodes around it start with.
    scope: &'c str,
    trace: &'c Trace,
}

impl<'m> Call<'m, '_> {
    fn operand(&self, index: usize) -> Result<&Datum<'m>> {
        self.operands.get(index).ok_or_else(|| Error::model(format!("it has only {} inputs", self.operands.len())))
    }

    fn tensor(&self, index: usize) -> Result<ValueId> {
        self.operand(index)?.tensor()
    }
}

pub(super) struct Interpreter<'m> {
    graph: &'m GraphDef,
    options: &'m ImportOptions<'m>,
    debug_info: DebugInfo,
    library: Library<'m>,
    functions: HashMap<&'m str, Rc<Body<'m>>>,
    builder: Builder,
    constants: Constants,
    variables: Variables<'m>,
    /// The keys and the values of each, by the name of its node.
    tables: HashMap<&'m str, [ValueId; 2]>,
    cuts: Cuts<'m>,
    failures: Failures,
    norms: Norms,
    depth: usize,
    expanded_nodes: usize,
    /// A limit that was passed, which ends the run.
    fatal: Option<Error>,
    computes_in_other_floats: bool,
}

impl<'m> Interpreter<'m> {
    pub fn new(graph: &'m GraphDef, debug_info: DebugInfo, options: &'m ImportOptions<'m>) -> Self {
        Self {
            graph,
            options,
            debug_info,
            library: library(graph),
            functions: HashMap::new(),
            builder: Builder::new(options),
            constants: Constants::default(),
            variables: Variables::default(),
            tables: HashMap::new(),
            cuts: Cuts::default(),
            failures: Failures::default(),
            norms: Norms::default(),
            depth: 0,
            expanded_nodes: 0,
            fatal: None,
            computes_in_other_floats: false,
        }
    }

    fn run(&mut self, body: &Body<'m>, arguments: &[Datum<'m>], scope: &str) -> Result<Vec<Datum<'m>>> {
        let outputs = vec![Outputs::all(Datum::Dead); body.nodes.len()];
        let mut frame = Frame { body, arguments, scope, outputs };
        for step in &body.steps {
            frame.outputs[step.node] = self.step(step, &frame);
            self.fatal.clone().map_or(Ok(()), Err)?;
        }
        body.results.iter().map(|&edge| frame.read(edge)).collect()
    }

    fn step(&mut self, step: &Step<'m>, frame: &Frame<'m, '_>) -> Outputs<'m> {
        let def = &frame.body.nodes[step.node];
        let name = format!("{}{}", frame.scope, def.name);
        let trace = Trace::new(&name, &def.op, self.debug_info.frames(def, frame.body.function));
        let guards = &frame.guards(step);
        let mut call = Call { def, operands: Vec::new(), guards, scope: frame.scope, trace: &trace };
        let read = step.inputs.iter().try_for_each(|&edge| frame.read(edge).map(|datum| call.operands.push(datum)));
        self.charge(&call, &name);
        if frame.is_dead(step, &call) {
            return Outputs::all(Datum::Dead);
        }
        let rule = rules::find(&def.op).or_else(|| self.library.contains_key(&*def.op).then_some(rules::CALL_BY_NAME));
        let result = read.and_then(|()| self.apply(rule.ok_or_else(|| rules::refusal(&def.op))?, &call));
        let mut outputs = match result {
            Ok(listed) => Outputs { listed, ..Outputs::default() },
            Err(error) => {
                let causes: Vec<_> = call.operands.iter().filter_map(Datum::failure).collect();
                // An op that we know is not to blame for operands that failed.
                let own = (causes.is_empty() || rule.is_none()).then_some(error);
                let site = Site { computed_operands: self.computed_operands(step, frame), ..Site::of(def, &trace) };
                let failure = self.failures.add(site, own, causes);
                if !matches!(rule, Some(Rule::Tensors(_))) {
                    self.variables.may_be_changed(&call.operands, failure);
                }
                Outputs::all(Datum::Failed(failure))
            }
        };
        // Where the two sides of a condition meet, both drop out.
        let all = guards.concat();
        outputs.guards = all.iter().copied().filter(|guard| !all.contains(&guard.opposite())).unique().collect();
        outputs.condition = switches::open_condition(self, &call);
        self.note_norm(&name, &call);
        self.apply_cuts(&name, &call, &mut outputs);
        outputs
    }

    fn apply(&mut self, rule: Rule, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
        let translate = match rule {
            Rule::Structure(run) => return run(self, call),
            Rule::Data(run) => {
                let call = Call { operands: self.load_all(&call.operands)?, ..*call };
                return self.within(call.trace, |builder| run(builder, &call));
            }
            Rule::Tensors(translate) => translate,
        };
        let operands = self.load_all(&call.operands)?;
        if let Some(result) =
            self.within(call.trace, |builder| complex::apply(builder, call.def, &operands, translate))?
        {
            return Ok(vec![result]);
        }
        let operands = operands.iter().map(Datum::tensor).collect::<Result<_>>()?;
        let node = Node::new(call.def, operands);
        let values = self.within(call.trace, |builder| match translate {
            Translate::One(translate) => translate(builder, &node).map(|value| vec![value]),
            Translate::Many(translate) => translate(builder, &node),
        })?;
        if node.optional("DstT")?.is_some_and(|TypeCode(code)| is_other_float(code)) {
            self.computes_in_other_floats |= values.iter().any(|&value| self.builder.constant_of(value).is_none());
        }
        Ok(values.into_iter().map(Datum::Tensor).collect())
    }

    /// Adds ops on behalf of a node. Errors cite nothing yet: they do when they are reported.
    fn within<T>(&mut self, trace: &Trace, add: impl FnOnce(&mut Builder) -> Result<T>) -> Result<T> {
        self.builder.within(trace, |builder| Ok(add(builder)))?
    }

    /// The names of the operands at which a user could end the model.
    fn computed_operands(&self, step: &Step<'m>, frame: &Frame<'m, '_>) -> Vec<String> {
        let name = |&edge: &Edge<'m>| match (edge, frame.read(edge).ok()?) {
            (Edge::Output { node, index }, Datum::Tensor(value)) if self.is_computed(value) => {
                Some(format!("{}{}", frame.scope, tensor_name(&frame.body.nodes[node].name, index)))
            }
            _ => None,
        };
        step.inputs.iter().filter_map(name).collect()
    }

    /// Counts a node inside a function towards the limit. One that is costly to copy counts as several.
    fn charge(&mut self, call: &Call<'m, '_>, name: &str) {
        let items = |datum: &Datum<'m>| if let Datum::List(list) = datum { list.cost() } else { 16 };
        if self.depth > 0 {
            self.spend(1 + (name.len() + call.operands.iter().map(items).sum::<usize>()) / 512);
        }
    }

    fn spend(&mut self, nodes: usize) {
        self.expanded_nodes += nodes;
        if self.expanded_nodes > MAX_EXPANDED_NODES {
            self.fatal.get_or_insert_with(|| {
                Error::unsupported(format!("the model's functions and loops expand to over {MAX_EXPANDED_NODES} nodes"))
                    .help("convert it for a shorter sequence, and carry the state from call to call")
            });
        }
    }
}

/// One run of a [`Body`].
struct Frame<'m, 'f> {
    body: &'f Body<'m>,
    arguments: &'f [Datum<'m>],
    scope: &'f str,
    outputs: Vec<Outputs<'m>>,
}

impl<'m> Frame<'m, '_> {
    fn read(&self, edge: Edge<'m>) -> Result<Datum<'m>> {
        match edge {
            Edge::Argument(index) => {
                let too_few = || Error::model(format!("{} is called with too few arguments", self.body.function));
                self.arguments.get(index).cloned().ok_or_else(too_few)
            }
            Edge::Output { node, index } => self.outputs[node].get(index).cloned().ok_or_else(|| {
                let NodeDef { name, op, .. } = &self.body.nodes[node];
                Error::unsupported(format!("it reads output {index} of {name}, which our {op} does not have"))
            }),
            Edge::Dangling(name) => Err(Error::model(format!("its input {name} is not in the graph"))),
        }
    }

    fn guards(&self, step: &Step<'m>) -> Vec<Vec<Guard>> {
        let of_operand = |edge: &Edge<'m>| match *edge {
            Edge::Output { node, index } => self.outputs[node].guards_of(index),
            Edge::Argument(_) | Edge::Dangling(_) => Vec::new(),
        };
        step.inputs
            .iter()
            .map(of_operand)
            .chain(step.after.iter().map(|&node| self.outputs[node].guards.clone()))
            .collect()
    }

    /// Whether the node lies in a branch that was not taken. `Merge` is where such branches end.
    fn is_dead(&self, step: &Step<'m>, call: &Call<'m, '_>) -> bool {
        let is_dead = |datum: &Datum<'m>| matches!(datum, Datum::Dead);
        if matches!(&*call.def.op, "Merge" | "RefMerge") {
            return !call.operands.is_empty() && call.operands.iter().all(is_dead);
        }
        let awaited = step.after.iter().filter_map(|&node| self.outputs[node].rest.as_ref());
        call.operands.iter().chain(awaited).any(is_dead)
    }
}
