//! Visits the nodes of a graph in order, and keeps track of what each name stands for.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use itertools::Itertools;
use quantize_graph::{Build, Error, ErrorKind, Result, Trace, ValueId};

use super::call::{Call, Number, Operand};
use super::expression::Symbols;
use super::memory::{Causes, Handle, Memory};
use super::ops::{self, Given, Translation};
use super::schema::{Argument, Graph, Node, Size, TensorMeta};
use super::trace::{op_name, trace};
use super::view::follow;
use crate::import::ImportOptions;
use crate::import::builder::Builder;
use crate::import::compose::Rounded;

/// How many nodes may be visited, those of a loop's body several times.
const MAX_VISITS: usize = 1 << 22;
/// How many refused nodes are remembered as the causes of one tensor, and so can be listed.
const MAX_CAUSES: usize = 500;

/// What a name in the graph stands for.
#[derive(Clone)]
pub(super) enum Item {
    Tensor(Handle),
    Number(Number),
    Lost(Causes),
}

pub(super) type Scope<'p> = HashMap<&'p str, Item>;

/// A node that we cannot translate. It is only reported if an output depends on it.
pub(super) struct Refusal {
    pub trace: Trace,
    /// Empty for an op that we do not know at all.
    pub reason: String,
    /// The first tensor that it reads.
    pub operand: Option<String>,
}

pub(super) struct Walker<'p> {
    pub builder: Builder,
    pub memory: Memory,
    symbols: &'p Symbols,
    pub refusals: Vec<Refusal>,
    /// The integers that stand for real numbers.
    pub rounded: HashMap<ValueId, Rounded>,
    /// The nodes that compute in float16, bfloat16 or float64.
    pub in_other_floats: Vec<String>,
    visits: usize,
}

/// Why a node gives nothing.
pub(super) enum Failure {
    Error(Error),
    Lost(Causes),
}

impl Failure {
    /// For callers that cannot go on without the value.
    pub fn into_error(self) -> Error {
        match self {
            Self::Error(error) => error,
            Self::Lost(_) => Error::unsupported("it depends on an operator that has no TFLite form"),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl<'p> Walker<'p> {
    pub fn new(options: &ImportOptions<'_>, symbols: &'p Symbols) -> Self {
        let (memory, refusals, rounded, in_other_floats) = Default::default();
        Self { builder: Builder::new(options), memory, symbols, refusals, rounded, in_other_floats, visits: 0 }
    }

    /// Runs a graph that a node calls, and gives its results.
    pub fn subgraph(&mut self, graph: &'p Graph, arguments: Vec<Item>, caller: &Trace) -> Result<Vec<Item>> {
        if arguments.len() != graph.inputs.len() {
            return Err(Error::model(format!(
                "its graph takes {} values, not {}",
                graph.inputs.len(),
                arguments.len()
            )));
        }
        let mut scope =
            graph.inputs.iter().zip(arguments).filter_map(|(input, item)| Some((input.name()?, item))).collect();
        graph.nodes.iter().try_for_each(|node| self.node(graph, node, &mut scope, caller))?;
        graph.outputs.iter().flat_map(Argument::flattened).map(|output| item(output, &scope)).collect()
    }

    pub fn node(&mut self, graph: &'p Graph, node: &'p Node, scope: &mut Scope<'p>, caller: &Trace) -> Result<()> {
        self.visits += 1;
        if self.visits > MAX_VISITS {
            return Err(
                Error::unsupported(format!("the model has more than {MAX_VISITS} nodes")).help("convert it in parts")
            );
        }
        let trace = trace(node, caller);
        let outer = self.builder.set_trace(trace.clone());
        let results = self.results(graph, node, scope, &trace);
        self.builder.set_trace(outer);
        let (results, rest) = match results {
            Ok(results) if results.len() >= node.results().count() => (results, Causes::default()),
            Ok(results) => {
                let reason = format!("its result {} is not supported", results.len());
                (results, self.refuse(node, &trace, reason, Causes::default()))
            }
            Err(Failure::Lost(causes)) => (Vec::new(), self.lose_what_it_writes(node, scope, causes)),
            Err(Failure::Error(error)) if error.kind == ErrorKind::Unsupported && error.details.is_empty() => {
                let causes = self.refuse(node, &trace, error.message, Causes::default());
                (Vec::new(), self.lose_what_it_writes(node, scope, causes))
            }
            // An error in a subgraph already cites the node that it arose in.
            Err(Failure::Error(error)) => return Err(if error.details.is_empty() { error.at(&trace) } else { error }),
        };
        let results = results.into_iter().chain(std::iter::repeat(Item::Lost(rest)));
        scope.extend(node.results().zip(results).filter_map(|(output, item)| Some((output.name()?, item))));
        Ok(())
    }

    fn results(
        &mut self,
        graph: &'p Graph,
        node: &'p Node,
        scope: &Scope<'p>,
        trace: &Trace,
    ) -> Result<Vec<Item>, Failure> {
        let causes = self.causes_among(named_items(node, scope));
        let Some((translation, effect)) = ops::translation(op_name(node)) else {
            return Err(Failure::Lost(self.refuse(node, trace, String::new(), causes)));
        };
        if !causes.is_empty() && !matches!(translation, Translation::Inline) {
            return Err(Failure::Lost(causes));
        }
        let operand = |walker: &mut Self, argument| Ok((walker.operand(argument, scope)?, Cell::new(false)));
        let operands = node.inputs.iter().map(|input| operand(self, &input.arg)).collect::<Result<_>>()?;
        let call = Call { node, graph, symbols: self.symbols, trace: trace.clone(), operands };
        let given = translation.apply(self, &call, scope)?;
        call.check_all_read()?;
        let first = node.inputs.first().and_then(|input| scope.get(input.arg.name()?));
        let first = if let Some(&Item::Tensor(handle)) = first { Some(handle) } else { None };
        let mut results = Vec::new();
        for (output, given) in node.results().zip(given) {
            let meta = output.name().and_then(|name| graph.tensor_values.get(name));
            results.push(self.item_for(given, effect, first, meta, trace)?);
        }
        Ok(results)
    }

    /// `first` is the node's first argument, which views look at and writes go to.
    fn item_for(
        &mut self,
        given: Given,
        effect: ops::Effect,
        first: Option<Handle>,
        meta: Option<&TensorMeta>,
        trace: &Trace,
    ) -> Result<Item> {
        let first = first.ok_or_else(|| Error::model("its first argument is not a tensor"));
        let (b, memory) = (&mut self.builder, &mut self.memory);
        let handle = match (given, effect) {
            (Given::Item(item), _) => return Ok(item),
            (Given::View(steps), ops::Effect::Copies) => {
                let value = memory.read(b, first?).and_then(|x| follow(b, x, &steps))?;
                memory.own(value)
            }
            (Given::View(steps), _) => memory.view(b, first?, steps, trace)?,
            (Given::Tensor(value), ops::Effect::Writes) => {
                let target = first?;
                let ty = memory.read(b, target).map(|old| b.type_of(old).clone())?;
                let value = b.cast(value, ty.dtype).and_then(|value| b.broadcast_to(value, &ty.shape))?;
                memory.write(b, target, value).map(|()| target)?
            }
            (Given::Tensor(value), _) => memory.own(value),
        };
        if let Some(meta) = meta {
            let value = memory.read(b, handle)?;
            check_against(b, value, meta)?;
            if meta.dtype.is_other_float() && b.constant_of(value).is_none() {
                self.in_other_floats.push(trace.label());
            }
        }
        Ok(Item::Tensor(handle))
    }

    fn operand(&mut self, argument: &'p Argument, scope: &Scope<'p>) -> Result<Operand<'p>> {
        Ok(match argument {
            Argument::None => Operand::None,
            Argument::Named(_) | Argument::Int(_) | Argument::Float(_) | Argument::Bool(_) => {
                match item(argument, scope)? {
                    Item::Tensor(handle) => Operand::Tensor(self.memory.read(&mut self.builder, handle)?),
                    Item::Number(number) => Operand::Number(number),
                    Item::Lost(_) => Operand::Other,
                }
            }
            Argument::Text(text) => Operand::Text(text),
            Argument::Graph(graph) => Operand::Graph(graph),
            Argument::List(items) => Operand::List(items.iter().map(|item| self.operand(item, scope)).try_collect()?),
            Argument::Other => Operand::Other,
        })
    }

    /// The tensor that `item` is now. A number becomes a scalar.
    pub fn value(&mut self, item: &Item) -> Result<ValueId, Failure> {
        let causes = self.causes_among([item]);
        match *item {
            Item::Tensor(handle) if causes.is_empty() => Ok(self.memory.read(&mut self.builder, handle)?),
            Item::Number(number) => Ok(self.builder.literal(number.own_tensor())),
            _ => Err(Failure::Lost(causes)),
        }
    }

    pub fn causes_among<'i>(&self, items: impl IntoIterator<Item = &'i Item>) -> Causes {
        let lost = items.into_iter().filter_map(|item| match item {
            Item::Tensor(handle) => self.memory.lost(*handle),
            Item::Number(_) => None,
            Item::Lost(causes) => Some(causes),
        });
        lost.cloned().reduce(|all, more| joined(all, &more)).unwrap_or_default()
    }

    /// Notes a refusal, and gives it with the `earlier` ones that the node depends on.
    fn refuse(&mut self, node: &Node, trace: &Trace, reason: String, earlier: Causes) -> Causes {
        let operand =
            node.inputs.iter().flat_map(|input| input.arg.flattened()).find_map(Argument::name).map(str::to_owned);
        joined(earlier, &self.note(Refusal { trace: trace.clone(), reason, operand }))
    }

    pub fn note(&mut self, refusal: Refusal) -> Causes {
        self.refusals.push(refusal);
        Rc::new(BTreeSet::from([self.refusals.len() - 1]))
    }

    /// Nothing says which arguments another library's op writes to.
    fn lose_what_it_writes(&mut self, node: &Node, scope: &Scope<'p>, causes: Causes) -> Causes {
        let name = op_name(node);
        let is_foreign =
            node.target.starts_with("torch.ops.") && name.contains('.') && ops::translation(name).is_none();
        let writes_all =
            is_foreign || name.starts_with("_foreach") || node.inputs.iter().any(|input| input.name == "out");
        let count = if writes_all { usize::MAX } else { usize::from(ops::in_place_form_of(name).is_some()) };
        for item in named_items(node, scope).take(count) {
            if let &Item::Tensor(handle) = item {
                self.memory.lose(handle, causes.clone());
            }
        }
        causes
    }
}

fn named_items<'s>(node: &'s Node, scope: &'s Scope<'_>) -> impl Iterator<Item = &'s Item> {
    node.inputs.iter().flat_map(|input| input.arg.flattened()).filter_map(|argument| scope.get(argument.name()?))
}

pub(super) fn item(argument: &Argument, scope: &Scope<'_>) -> Result<Item> {
    match argument {
        Argument::Named(name) => {
            scope.get(&**name).cloned().ok_or_else(|| Error::model(format!("{name} is read before it is made")))
        }
        &Argument::Int(whole) => Ok(Item::Number(Number::Int(whole))),
        &Argument::Float(real) => Ok(Item::Number(Number::Float(real))),
        &Argument::Bool(truth) => Ok(Item::Number(Number::Bool(truth))),
        _ => Err(Error::unsupported("it hands on something that is neither a tensor nor a number")),
    }
}

fn joined(all: Causes, more: &Causes) -> Causes {
    if all.len() >= MAX_CAUSES || Rc::ptr_eq(&all, more) || more.is_subset(&all) {
        return all;
    }
    Rc::new(all.union(more).copied().collect())
}

/// A translation that disagrees with PyTorch's record has met a form of the op that it does not know.
fn check_against(b: &Builder, value: ValueId, meta: &TensorMeta) -> Result<()> {
    let (ty, dtype) = (b.type_of(value), meta.dtype.dtype()?);
    let agrees = |(size, recorded): (&usize, &Size)| recorded.fixed().is_none_or(|recorded| recorded == *size);
    if ty.dtype == dtype && ty.rank() == meta.sizes.len() && ty.shape.iter().zip(&meta.sizes).all(agrees) {
        return Ok(());
    }
    let sizes = meta.sizes.iter().map(|size| size.fixed().map_or("?".to_owned(), |size| size.to_string())).join(", ");
    Err(Error::unsupported(format!("it gives {dtype}[{sizes}] in PyTorch, and {ty} here")))
}
