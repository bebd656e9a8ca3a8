//! Nodes, the values between them, and the model's interface.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::{Error, Op, Result, Tensor, TensorType, Trace, infer};

/// Ids are dense indices, and hold until the graph is next rewritten or pruned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub(crate) u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub(crate) u32);

impl ValueId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl NodeId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug)]
pub enum Origin {
    Input,
    Constant(Tensor),
    Node(NodeId),
}

#[derive(Clone, Debug)]
pub struct Value {
    pub ty: TensorType,
    pub origin: Origin,
    /// One entry for each operand that reads it.
    pub(crate) users: Vec<NodeId>,
    pub(crate) is_output: bool,
}

impl Value {
    pub(crate) fn new(ty: TensorType, origin: Origin) -> Self {
        Self { ty, origin, users: Vec::new(), is_output: false }
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub id: NodeId,
    pub op: Op,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    pub trace: Trace,
    /// Where it runs among its peers: a replacement takes the place of what it replaces.
    pub(crate) place: u32,
}

impl Node {
    pub fn input(&self, index: usize) -> ValueId {
        self.inputs[index]
    }

    /// The first, and usually the only, output.
    pub fn output(&self) -> ValueId {
        self.outputs[0]
    }
}

/// A named input or output of the model. An output may be any value, and several may share one.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    /// Its name in the signature, where the source used another one there.
    pub alias: Option<String>,
    pub value: ValueId,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// In execution order and without holes, except in the middle of a rewrite.
    pub(crate) nodes: Vec<Option<Node>>,
    pub(crate) values: Vec<Value>,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
}

impl Graph {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn add_input(&mut self, name: &str, ty: TensorType) -> Result<ValueId> {
        ty.check().map_err(|error| error.context(format!("input {name}")))?;
        let value = self.push_value(Value::new(ty, Origin::Input));
        self.inputs.push(Port { name: name.to_owned(), alias: None, value });
        Ok(value)
    }

    pub fn add_output(&mut self, name: &str, value: ValueId) {
        self.values[value.index()].is_output = true;
        self.outputs.push(Port { name: name.to_owned(), alias: None, value });
    }

    /// Sets the signature names of the inputs and of the outputs, in order.
    pub fn set_aliases(&mut self, inputs: Vec<Option<String>>, outputs: Vec<Option<String>>) {
        for (port, alias) in self.inputs.iter_mut().zip(inputs).chain(self.outputs.iter_mut().zip(outputs)) {
            port.alias = alias;
        }
    }

    /// Gives this graph the signature names of `other`, which has the same interface.
    pub fn copy_aliases(&mut self, other: &Graph) {
        let aliases = |ports: &[Port]| ports.iter().map(|port| port.alias.clone()).collect();
        self.set_aliases(aliases(&other.inputs), aliases(&other.outputs));
    }

    pub fn add_constant(&mut self, tensor: Tensor) -> ValueId {
        self.push_value(Value::new(tensor.ty().clone(), Origin::Constant(tensor)))
    }

    /// Gives one operand of a node other constant data. Ids hold, and other readers keep the old data.
    pub fn set_constant(&mut self, node: NodeId, operand: usize, tensor: Tensor) {
        let old = self.node(node).input(operand);
        let Value { users, is_output, .. } = &mut self.values[old.index()];
        if users.len() == 1 && !*is_output {
            self.values[old.index()] =
                Value { users: vec![node], ..Value::new(tensor.ty().clone(), Origin::Constant(tensor)) };
            return;
        }
        users.iter().position(|&user| user == node).map(|position| users.swap_remove(position));
        let new = self.add_constant(tensor);
        self.values[new.index()].users.push(node);
        self.nodes[node.index()].iter_mut().for_each(|node| node.inputs[operand] = new);
    }

    /// Appends a node whose output types follow from its operands.
    pub fn add_node(&mut self, op: Op, inputs: &[ValueId], trace: Trace) -> Result<Vec<ValueId>> {
        let types = infer(&op, &self.types(inputs))?;
        Ok(self.push_node(op, inputs.to_vec(), types, trace))
    }

    /// Appends a node with stated output types, as quantized ops need.
    pub fn add_typed_node(
        &mut self,
        op: Op,
        inputs: &[ValueId],
        types: Vec<TensorType>,
        trace: Trace,
    ) -> Result<Vec<ValueId>> {
        crate::verify::check_types(&op, &self.types(inputs), &types.iter().collect::<Vec<_>>())?;
        Ok(self.push_node(op, inputs.to_vec(), types, trace))
    }

    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// In execution order.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = &Node> + Clone {
        self.nodes.iter().flatten()
    }

    /// One more than the greatest node index.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn node(&self, id: NodeId) -> &Node {
        self.nodes[id.index()].as_ref().expect("ids of removed nodes are not kept")
    }

    pub fn value_ids(&self) -> impl DoubleEndedIterator<Item = ValueId> + ExactSizeIterator + Clone + use<> {
        (0..self.values.len() as u32).map(ValueId)
    }

    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    pub fn value(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }

    pub fn ty(&self, id: ValueId) -> &TensorType {
        &self.value(id).ty
    }

    pub fn types(&self, ids: &[ValueId]) -> Vec<&TensorType> {
        ids.iter().map(|&id| self.ty(id)).collect()
    }

    pub fn shape(&self, id: ValueId) -> &[usize] {
        &self.ty(id).shape
    }

    pub fn constant(&self, id: ValueId) -> Option<&Tensor> {
        match &self.value(id).origin {
            Origin::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub fn producer(&self, id: ValueId) -> Option<&Node> {
        match self.value(id).origin {
            Origin::Node(node) => Some(self.node(node)),
            _ => None,
        }
    }

    /// The nodes that read `id`, once for each operand that does.
    pub fn users(&self, id: ValueId) -> impl ExactSizeIterator<Item = &Node> + Clone {
        self.value(id).users.iter().map(|&user| self.node(user))
    }

    pub fn is_output(&self, id: ValueId) -> bool {
        self.value(id).is_output
    }

    /// The one node that reads `id`, if nothing else does and it is no output.
    pub fn sole_user(&self, id: ValueId) -> Option<&Node> {
        let Value { users, is_output, .. } = self.value(id);
        let first = *users.first()?;
        (!is_output && users.iter().all(|&user| user == first)).then(|| self.node(first))
    }

    /// The node that makes `id`, if just one node reads it: the two can be merged.
    pub fn sole_producer(&self, id: ValueId) -> Option<&Node> {
        self.sole_user(id).and(self.producer(id))
    }

    /// What to call `id` in a message: its port's name, or its producer's source and line.
    pub fn label(&self, id: ValueId) -> String {
        match (self.producer(id), self.inputs.iter().chain(&self.outputs).find(|port| port.value == id)) {
            (Some(node), _) if !node.trace.is_empty() => node.trace.label(),
            (_, Some(port)) => port.name.clone(),
            (Some(node), None) => node.op.name().to_owned(),
            (None, None) => "a constant".to_owned(),
        }
    }

    /// The part of the graph that computes `outputs`, with the same inputs.
    pub fn cut_at(&self, outputs: &[(String, ValueId)]) -> Result<Graph> {
        let mut cut = self.clone();
        for port in std::mem::take(&mut cut.outputs) {
            cut.values[port.value.index()].is_output = false;
        }
        for (name, value) in outputs {
            cut.add_output(name, *value);
        }
        cut.prune().map(|()| cut)
    }

    /// Keeps only the inputs with these `names`, in this order. Nothing may read the others.
    pub fn keep_inputs<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let mut ports: HashMap<_, _> = self.inputs.drain(..).map(|port| (port.name.clone(), port)).collect();
        self.inputs.extend(names.into_iter().filter_map(|name| ports.remove(name)));
        self.prune()
    }

    /// Drops whatever no output depends on, and renumbers the rest in execution order.
    pub fn prune(&mut self) -> Result<()> {
        let order = self.schedule()?;
        let mut old = std::mem::take(self);
        let mut renamed: Vec<Option<ValueId>> = vec![None; old.values.len()];
        let mut rename = |graph: &mut Graph, id: ValueId, made: Option<ValueId>| {
            let Value { ty, origin, .. } = &old.values[id.index()];
            let copy = || made.unwrap_or_else(|| graph.push_value(Value::new(ty.clone(), origin.clone())));
            *renamed[id.index()].get_or_insert_with(copy)
        };
        for port in std::mem::take(&mut old.inputs) {
            let value = rename(self, port.value, None);
            self.inputs.push(Port { value, ..port });
        }
        for node in order.into_iter().filter_map(|id| old.nodes[id.index()].take()) {
            let inputs = node.inputs.iter().map(|&input| rename(self, input, None)).collect();
            let types = node.outputs.iter().map(|output| old.values[output.index()].ty.clone()).collect();
            for (made, output) in self.push_node(node.op, inputs, types, node.trace).into_iter().zip(node.outputs) {
                rename(self, output, Some(made));
            }
        }
        for port in std::mem::take(&mut old.outputs) {
            let value = rename(self, port.value, None);
            self.values[value.index()].is_output = true;
            self.outputs.push(Port { value, ..port });
        }
        Ok(())
    }

    /// The nodes that the outputs need, each after its operands and otherwise in its place.
    fn schedule(&self) -> Result<Vec<NodeId>> {
        let mut waiting_for: Vec<Option<usize>> = vec![None; self.nodes.len()];
        let mut ready = BinaryHeap::new();
        let mut needed: Vec<&Node> = self.outputs.iter().filter_map(|port| self.producer(port.value)).collect();
        while let Some(node) = needed.pop() {
            if waiting_for[node.id.index()].is_none() {
                let before = needed.len();
                needed.extend(node.inputs.iter().filter_map(|&input| self.producer(input)));
                waiting_for[node.id.index()] = Some(needed.len() - before);
                if needed.len() == before {
                    ready.push(Reverse((node.place, node.id)));
                }
            }
        }
        let mut order = Vec::new();
        while let Some(Reverse((_, id))) = ready.pop() {
            order.push(id);
            for user in self.node(id).outputs.iter().flat_map(|&output| self.users(output)) {
                if let Some(count) = &mut waiting_for[user.id.index()] {
                    *count -= 1;
                    if *count == 0 {
                        ready.push(Reverse((user.place, user.id)));
                    }
                }
            }
        }
        if order.len() != waiting_for.iter().flatten().count() {
            return Err(Error::internal("the graph has a cycle"));
        }
        Ok(order)
    }

    pub(crate) fn push_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        ValueId(self.values.len() as u32 - 1)
    }

    fn push_node(&mut self, op: Op, inputs: Vec<ValueId>, types: Vec<TensorType>, trace: Trace) -> Vec<ValueId> {
        let id = NodeId(self.nodes.len() as u32);
        let outputs: Vec<_> = types.into_iter().map(|ty| self.push_value(Value::new(ty, Origin::Node(id)))).collect();
        self.link(Node { id, op, inputs, outputs: outputs.clone(), trace, place: id.0 });
        outputs
    }

    pub(crate) fn link(&mut self, node: Node) {
        for input in &node.inputs {
            self.values[input.index()].users.push(node.id);
        }
        self.nodes.push(Some(node));
    }
}
