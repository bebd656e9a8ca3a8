//! Nodes, the values between them, and the model's interface.

use crate::history::History;
use crate::{Identity, Op, Quantization, Result, State, Tensor, TensorType, Trace, Work, infer};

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
    pub(crate) identity: Option<Identity>,
    /// One entry for each operand that reads it.
    pub(crate) users: Vec<Use>,
    /// The positions of the outputs that it is.
    pub(crate) ports: Vec<u32>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Use {
    pub node: NodeId,
    pub operand: u32,
}

impl Value {
    pub(crate) fn new(ty: TensorType, origin: Origin) -> Self {
        Self { ty, origin, identity: None, users: Vec::new(), ports: Vec::new() }
    }

    pub(crate) fn is_unused(&self) -> bool {
        self.users.is_empty() && self.ports.is_empty()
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
    /// Where each operand lists it among its users, so that leaving a long list takes no search.
    pub(crate) user_positions: Vec<u32>,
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
    /// How pixels become this input, where the source's metadata says so.
    pub normalization: Option<Normalization>,
}

/// `(pixel − mean) / std`, for pixels in 0..255. Each list has one value, or one for each channel.
#[derive(Clone, Debug, PartialEq)]
pub struct Normalization {
    pub mean: Vec<f32>,
    pub std: Vec<f32>,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// In execution order and without holes, except in the middle of a rewrite.
    pub(crate) nodes: Vec<Option<Node>>,
    pub(crate) values: Vec<Value>,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    pub(crate) states: Vec<State>,
    /// Whether nothing has changed since it was last pruned. Most passes change nothing.
    pub(crate) is_pruned: bool,
    pub(crate) history: History,
}

impl Graph {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn add_input(&mut self, name: &str, ty: TensorType) -> Result<ValueId> {
        ty.check().map_err(|error| error.context(format!("input {name}")))?;
        let value = self.push_value(Value::new(ty, Origin::Input));
        self.inputs.push(Port { name: name.to_owned(), alias: None, value, normalization: None });
        Ok(value)
    }

    pub fn add_output(&mut self, name: &str, value: ValueId) {
        self.push_output(Port { name: name.to_owned(), alias: None, value, normalization: None });
    }

    /// Sets the signature names of the inputs and of the outputs, in order.
    pub fn set_aliases(&mut self, inputs: Vec<Option<String>>, outputs: Vec<Option<String>>) {
        for (port, alias) in self.inputs.iter_mut().zip(inputs).chain(self.outputs.iter_mut().zip(outputs)) {
            port.alias = alias;
        }
    }

    /// Says how pixels become the input `value`.
    pub fn set_normalization(&mut self, value: ValueId, normalization: Normalization) {
        if let Some(port) = self.inputs.iter_mut().find(|port| port.value == value) {
            port.normalization = Some(normalization);
        }
    }

    /// Gives this graph the signature names and the states of `other`, which has the same interface.
    pub fn copy_interface(&mut self, other: &Graph) {
        self.states.clone_from(&other.states);
        let aliases = |ports: &[Port]| ports.iter().map(|port| port.alias.clone()).collect();
        self.set_aliases(aliases(&other.inputs), aliases(&other.outputs));
    }

    /// Says what the integers of an input stand for. Its readers must then be made to suit.
    pub fn quantize_input(&mut self, input: ValueId, quantization: Quantization) {
        let ty = &mut self.values[input.index()].ty;
        *ty = TensorType::quantized(ty.dtype, ty.shape.clone(), quantization);
    }

    pub fn add_constant(&mut self, tensor: Tensor) -> ValueId {
        self.push_value(Value::new(tensor.ty().clone(), Origin::Constant(tensor)))
    }

    /// Gives one operand of a node other constant data. Ids hold, and other readers keep the old data.
    pub fn set_constant(&mut self, node: NodeId, operand: usize, tensor: Tensor) {
        let old = self.node(node).input(operand);
        self.is_pruned = false;
        if self.users(old).len() == 1 && !self.is_output(old) {
            return self.replace_constant(old, tensor);
        }
        let new = self.add_constant(tensor);
        self.detach(node, operand);
        self.attach(Use { node, operand: operand as u32 }, new);
    }

    /// Gives a constant other data, for all its readers.
    pub fn replace_constant(&mut self, constant: ValueId, tensor: Tensor) {
        let value = &mut self.values[constant.index()];
        (value.ty, value.origin) = (tensor.ty().clone(), Origin::Constant(tensor));
    }

    /// Lets each of `nodes` stand for the sources of them all, as if they were one fused op.
    pub fn share_traces(&mut self, nodes: &[NodeId]) {
        let merged = Trace::merged(nodes.iter().map(|&node| &self.node(node).trace));
        nodes.iter().for_each(|&node| self.node_mut(node).trace = merged.clone());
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

    pub fn work(&self, node: &Node) -> Work {
        node.op.work(&self.types(&node.inputs), self.ty(node.output()))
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
        self.value(id).users.iter().map(|user| self.node(user.node))
    }

    pub fn is_output(&self, id: ValueId) -> bool {
        !self.value(id).ports.is_empty()
    }

    /// The one node that reads `id`, if nothing else does and it is no output.
    pub fn sole_user(&self, id: ValueId) -> Option<&Node> {
        let Value { users, ports, .. } = self.value(id);
        let first = users.first()?.node;
        (ports.is_empty() && users.iter().all(|user| user.node == first)).then(|| self.node(first))
    }

    /// The node that makes `id`, if just one node reads it: the two can be merged.
    pub fn sole_producer(&self, id: ValueId) -> Option<&Node> {
        self.sole_user(id).and(self.producer(id))
    }

    /// Whether `id` holds the numbers of an input as they were given, which no arithmetic has rounded yet.
    pub fn is_moved_input(&self, id: ValueId) -> bool {
        const MAX_VISITS: usize = 64;
        let mut pending = vec![id];
        for _ in 0..MAX_VISITS {
            let Some(value) = pending.pop() else { break };
            match self.producer(value) {
                Some(node) if node.op.only_moves() || matches!(node.op, Op::Cast(_)) => pending.extend(&node.inputs),
                Some(_) => return false,
                None => {}
            }
        }
        pending.is_empty()
    }

    /// Whether its constants are so large that no step should hold another copy of them all.
    pub fn is_large(&self) -> bool {
        const LARGE_BYTES: usize = 1 << 30;
        self.value_ids().filter_map(|id| self.constant(id)).map(|tensor| tensor.ty().bytes()).sum::<usize>()
            > LARGE_BYTES
    }

    /// What to call `id` in a message: its port's name, or its producer's source and line.
    pub fn label(&self, id: ValueId) -> String {
        let input = self.inputs.iter().take_while(|_| self.producer(id).is_none()).find(|port| port.value == id);
        let output = self.value(id).ports.iter().min().map(|&position| &self.outputs[position as usize]);
        match (self.producer(id), input.or(output)) {
            (Some(node), _) if !node.trace.is_empty() => node.trace.label(),
            (_, Some(port)) => port.name.clone(),
            (Some(node), None) => node.op.name().to_owned(),
            (None, None) => "a constant".to_owned(),
        }
    }

    pub(crate) fn push_value(&mut self, value: Value) -> ValueId {
        self.is_pruned = false;
        self.values.push(value);
        ValueId(self.values.len() as u32 - 1)
    }

    fn push_node(&mut self, op: Op, inputs: Vec<ValueId>, types: Vec<TensorType>, trace: Trace) -> Vec<ValueId> {
        let id = NodeId(self.nodes.len() as u32);
        let outputs: Vec<_> = types.into_iter().map(|ty| self.push_value(Value::new(ty, Origin::Node(id)))).collect();
        self.link(Node { id, op, inputs, outputs: outputs.clone(), trace, place: id.0, user_positions: Vec::new() });
        outputs
    }

    pub(crate) fn push_output(&mut self, port: Port) {
        self.is_pruned = false;
        self.values[port.value.index()].ports.push(self.outputs.len() as u32);
        self.outputs.push(port);
    }

    pub(crate) fn link(&mut self, mut node: Node) {
        node.user_positions.clear();
        for (operand, input) in (0..).zip(&node.inputs) {
            let users = &mut self.values[input.index()].users;
            node.user_positions.push(users.len() as u32);
            users.push(Use { node: node.id, operand });
        }
        self.nodes.push(Some(node));
    }

    /// Makes an operand that is on no list of users read `value`.
    pub(crate) fn attach(&mut self, user: Use, value: ValueId) {
        let position = self.values[value.index()].users.len() as u32;
        self.values[value.index()].users.push(user);
        let (node, operand) = (self.node_mut(user.node), user.operand as usize);
        (node.inputs[operand], node.user_positions[operand]) = (value, position);
    }

    /// Takes an operand off its value's list of users.
    pub(crate) fn detach(&mut self, node: NodeId, operand: usize) {
        let (value, position) = (self.node(node).input(operand), self.node(node).user_positions[operand]);
        let users = &mut self.values[value.index()].users;
        users.swap_remove(position as usize);
        if let Some(&moved) = users.get(position as usize) {
            self.node_mut(moved.node).user_positions[moved.operand as usize] = position;
        }
    }

    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        self.nodes[id.index()].as_mut().expect("ids of removed nodes are not kept")
    }
}
