//! Visits the nodes of a graph, inlining functions and subgraphs, and gathers what is refused.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use prost::Message;
use quantize_graph::{Build, Error, ErrorKind, Result, Trace, ValueId};
use quantize_schemas::onnx::tensor_proto::DataType;
use quantize_schemas::onnx::{
    AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto,
};

use super::call::{Call, Item};
use super::external::ExternalData;
use super::ops::{self, MaskedAssignments};
use super::schedule::{Schedule, schedule};
use super::{tensor, trace};
use crate::import::builder::Builder;
use crate::import::compose::Rounded;
use crate::import::unsupported::Unsupported;
use crate::import::{ImportOptions, ModelSource};

const OPSETS: std::ops::RangeInclusive<i64> = 7..=29;
/// Function calls, branches and loops inside one another. It bounds our recursion.
const MAX_NESTING: usize = 32;
/// Nodes that inlining and unrolling may add. Each kilobyte of a node, or of a loop's constants, counts as one more.
const MAX_EXPANSION: usize = 1 << 20;

/// The names that a graph or function body can see.
#[derive(Default)]
pub(super) struct Scope<'m, 'p> {
    items: HashMap<&'m str, Item>,
    outer: Option<&'p Scope<'m, 'p>>,
    /// Those of the enclosing function call.
    attributes: Rc<HashMap<&'m str, &'m AttributeProto>>,
    opset: i64,
    caller: Trace,
    depth: usize,
    /// Whether its nodes may be imported more than once.
    repeats: bool,
}

impl<'m> Scope<'m, '_> {
    /// The scope of a subgraph of the node that `caller` names.
    pub fn inner<'p>(&'p self, caller: Trace, repeats: bool) -> Scope<'m, 'p> {
        Scope {
            items: HashMap::new(),
            outer: Some(self),
            attributes: self.attributes.clone(),
            opset: self.opset,
            caller,
            depth: self.depth + 1,
            repeats: self.repeats || repeats,
        }
    }

    pub fn bind(&mut self, name: &'m str, item: Item) {
        self.items.insert(name, item);
    }

    fn get(&self, name: &str) -> Result<Item> {
        if name.is_empty() {
            return Ok(Item::Absent);
        }
        let found = std::iter::successors(Some(self), |scope| scope.outer).find_map(|scope| scope.items.get(name));
        found.cloned().ok_or_else(|| Error::model(format!("nothing in the model gives the tensor {name}")))
    }
}

pub(super) struct Walker<'m> {
    pub builder: Builder,
    pub unrolls_loops: bool,
    pub external: ExternalData<'m>,
    /// The element type of each integer tensor that we hold in a wider one.
    pub widened: HashMap<ValueId, DataType>,
    /// The real numbers that each quantized tensor stands for.
    pub rounded: HashMap<ValueId, Rounded>,
    /// The casts whose results we compute in float32 all the same.
    pub other_float_casts: Vec<String>,
    pub masked_assignments: Option<MaskedAssignments>,
    pub unsupported: Unsupported,
    /// The refused nodes of the main graph.
    pub refused: Vec<&'m NodeProto>,
    functions: HashMap<[&'m str; 3], &'m FunctionProto>,
    expansion: usize,
}

impl<'m> Walker<'m> {
    /// A walker, and the empty scope of the main graph.
    pub fn new(
        model: &'m ModelProto,
        source: &'m ModelSource,
        options: &ImportOptions<'_>,
    ) -> Result<(Self, Scope<'m, 'm>)> {
        let key = |function: &'m FunctionProto| [function.domain(), function.name(), function.overload()];
        let walker = Self {
            builder: Builder::new(options),
            unrolls_loops: options.unrolls_loops,
            external: ExternalData::new(source),
            widened: HashMap::new(),
            rounded: HashMap::new(),
            other_float_casts: Vec::new(),
            masked_assignments: model
                .graph
                .as_ref()
                .and_then(|graph| MaskedAssignments::among(&graph.node, options.mask_trial)),
            unsupported: Unsupported::default(),
            refused: Vec::new(),
            functions: model.functions.iter().map(|function| (key(function), function)).collect(),
            expansion: 0,
        };
        if model.opset_import.is_empty() {
            return Err(Error::model("the model names no opset, so it is truncated or older than opset 7"));
        }
        let opset = standard_opset(&model.opset_import)?.unwrap_or(*OPSETS.end());
        Ok((walker, Scope { opset, ..Scope::default() }))
    }

    pub fn constant(&mut self, proto: &TensorProto) -> Result<ValueId> {
        let value = self.builder.literal(tensor::read(proto, &mut self.external)?);
        let stored = tensor::data_type(proto.data_type().into())?;
        if tensor::run_time_type(stored).is_err() {
            self.widened.insert(value, stored);
        }
        Ok(value)
    }

    /// Imports a branch or a loop's body with `inputs`, and returns its outputs.
    pub fn subgraph(&mut self, graph: &'m GraphProto, mut scope: Scope<'m, '_>, inputs: &[Item]) -> Result<Vec<Item>> {
        if graph.input.len() < inputs.len() {
            return Err(Error::model(format!("its body takes {} inputs, not {}", graph.input.len(), inputs.len())));
        }
        scope.items.extend(graph.input.iter().map(|input| input.name()).zip(inputs.iter().cloned()));
        self.expand(&scope, graph.node.len() + graph.input.len() + graph.output.len() + graph.initializer.len())?;
        let outputs: Vec<_> = graph.output.iter().map(|output| output.name()).collect();
        self.graph(graph, &schedule(&graph.node, &outputs, &HashSet::new())?, &outputs, scope)
    }

    /// Imports the scheduled part of `graph`, whose inputs `scope` already holds.
    pub fn graph(
        &mut self,
        graph: &'m GraphProto,
        schedule: &Schedule<'m>,
        outputs: &[&str],
        mut scope: Scope<'m, '_>,
    ) -> Result<Vec<Item>> {
        for proto in graph.initializer.iter().filter(|proto| schedule.names.contains(proto.name())) {
            self.expand(&scope, proto.encoded_len() / 1024)?;
            let item = match self.constant(proto) {
                Err(error) if error.kind == ErrorKind::Unsupported => Item::Unusable(Rc::new(error)),
                loaded => Item::Tensor(loaded?),
            };
            scope.items.entry(proto.name()).or_insert(item);
        }
        for proto in &graph.sparse_initializer {
            if let Some(name) = proto.values.as_ref().map(TensorProto::name).filter(|n| schedule.names.contains(n)) {
                let value = self.builder.literal(tensor::read_sparse(proto, &mut self.external)?);
                scope.items.entry(name).or_insert(Item::Tensor(value));
            }
        }
        self.nodes(&schedule.nodes, outputs, scope)
    }

    fn nodes(&mut self, nodes: &[&'m NodeProto], outputs: &[&str], mut scope: Scope<'m, '_>) -> Result<Vec<Item>> {
        if scope.depth > MAX_NESTING {
            return Err(Error::model(format!("functions and subgraphs recurse, or nest more than {MAX_NESTING} deep")));
        }
        for &node in nodes {
            let trace = trace::trace(node, &scope.caller);
            if scope.repeats {
                self.expand(&scope, (node.encoded_len() + trace.joined_names().len()) / 1024)?;
            }
            let results = match self.node(node, &trace, &scope) {
                Err(error) if error.kind == ErrorKind::Unsupported => {
                    self.unsupported.add(&trace, &error.message);
                    self.refused.extend((scope.depth == 0).then_some(node));
                    None
                }
                imported => imported?,
            };
            for (index, name) in node.output.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
                let missing =
                    || Rc::new(Error::unsupported(format!("output {index} of {} is not supported", node.op_type())));
                let item = match &results {
                    Some(results) => results.get(index).cloned().unwrap_or_else(|| Item::Unusable(missing())),
                    None => Item::Refused,
                };
                // A tensor that the model was cut at is already there.
                scope.items.entry(name).or_insert(item);
            }
        }
        outputs.iter().map(|name| scope.get(name)).collect()
    }

    /// The results of `node`, or `None` if it follows a refused one.
    fn node(&mut self, node: &'m NodeProto, trace: &Trace, scope: &Scope<'m, '_>) -> Result<Option<Vec<Item>>> {
        let items = node.input.iter().map(|name| scope.get(name)).collect::<Result<Vec<_>>>();
        let attributes = node.attribute.iter().filter_map(|attribute| match attribute.ref_attr_name() {
            "" => Some((attribute.name(), attribute)),
            outer => Some((attribute.name(), *scope.attributes.get(outer)?)),
        });
        let call = Call::new(node, trace.clone(), scope.opset, items.map_err(|error| error.at(trace))?, attributes);
        if let Some(function) = self.functions.get(&[node.domain(), node.op_type(), node.overload()]) {
            return self.inline(function, &call, scope).map(Some);
        }
        let Some(translation) = ops::translation(node.domain(), node.op_type()) else {
            let domain = Some(node.domain()).filter(|domain| !is_standard(domain));
            return Err(Error::unsupported(domain.map_or(String::new(), |domain| format!("of the domain {domain}"))));
        };
        if call.items.iter().any(|item| matches!(item, Item::Refused)) {
            return Ok(None);
        }
        let results = translation.apply(self, &call, scope)?;
        call.check_all_read().map(|()| Some(results))
    }

    fn inline(&mut self, function: &'m FunctionProto, call: &Call<'m>, outer: &Scope<'m, '_>) -> Result<Vec<Item>> {
        let defaults = function.attribute_proto.iter().map(|attribute| (attribute.name(), attribute));
        let arguments = call.items.iter().cloned().chain(std::iter::repeat(Item::Absent));
        let scope = Scope {
            items: function.input.iter().map(String::as_str).zip(arguments).collect(),
            outer: None,
            attributes: Rc::new(defaults.chain(call.attributes()).collect()),
            opset: standard_opset(&function.opset_import)?.unwrap_or(outer.opset),
            ..outer.inner(call.trace.clone(), true)
        };
        self.expand(&scope, function.node.len() + function.input.len() + function.output.len())?;
        let outputs: Vec<_> = function.output.iter().map(String::as_str).collect();
        self.nodes(&schedule(&function.node, &outputs, &HashSet::new())?.nodes, &outputs, scope)
    }

    fn expand(&mut self, scope: &Scope<'m, '_>, nodes: usize) -> Result<()> {
        self.spend(if scope.repeats { nodes } else { 0 })
    }

    pub fn spend(&mut self, nodes: usize) -> Result<()> {
        self.expansion += nodes;
        if self.expansion > MAX_EXPANSION {
            return Err(Error::model(format!("its functions and loops expand to more than {MAX_EXPANSION} nodes"))
                .help("export one step of the loop, with its state as inputs and outputs"));
        }
        Ok(())
    }
}

pub(super) fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn standard_opset(imports: &[OperatorSetIdProto]) -> Result<Option<i64>> {
    match imports.iter().find(|import| is_standard(import.domain())).map(OperatorSetIdProto::version) {
        Some(version) if !OPSETS.contains(&version) => {
            let (first, last) = OPSETS.into_inner();
            Err(Error::unsupported(format!("the model uses opset {version}, but only {first} to {last} are supported"))
                .help("export it with one of those, or convert it with onnx.version_converter"))
        }
        version => Ok(version),
    }
}
