//! A proposed edit: new nodes, and the values that they replace.

use crate::graph::{Node, NodeId, Origin, Value};
use crate::{Build, Graph, Op, Result, Tensor, TensorType, Trace, ValueId, infer};

/// Built against a read-only graph, so a rule can give up at any point and leave no mark.
///
/// New nodes carry the merged traces of the nodes being replaced. Those go once nothing reads them,
/// so a replaced node that is also an output, or has another user, stays for them.
pub struct Patch<'g> {
    graph: &'g Graph,
    trace: Trace,
    edit: Edit,
}

/// A patch without its borrow of the graph.
#[derive(Default)]
pub struct Edit {
    pub(crate) values: Vec<Value>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) replacements: Vec<(ValueId, ValueId)>,
    /// The merged traces of the replaced nodes.
    pub(crate) replaced: Trace,
}

impl<'g> Patch<'g> {
    pub(crate) fn new(graph: &'g Graph, replaced: &[&Node]) -> Self {
        let trace = Trace::merged(replaced.iter().map(|node| &node.trace));
        Self { graph, trace: trace.clone(), edit: Edit { replaced: trace, ..Edit::default() } }
    }

    /// Makes the nodes added from now on stand for `trace` alone, as when two ops swap places.
    pub fn tracing(&mut self, trace: &Trace) -> &mut Self {
        self.trace = trace.clone();
        self
    }

    /// Adds a node with stated output types, as quantized ops need.
    pub fn add_typed(&mut self, op: Op, inputs: &[ValueId], types: Vec<TensorType>) -> Result<Vec<ValueId>> {
        crate::verify::check_types(&op, &self.types(inputs), &types.iter().collect::<Vec<_>>())?;
        Ok(self.push_node(op, inputs, types))
    }

    /// Makes every reader of `old`, outputs included, read `new`, which has the same type.
    /// The patch's own nodes keep reading `old`.
    pub fn replace(&mut self, old: ValueId, new: ValueId) {
        self.edit.replacements.push((old, new));
    }

    pub(crate) fn into_edit(self) -> Edit {
        self.edit
    }

    fn value(&self, id: ValueId) -> &Value {
        match id.index().checked_sub(self.graph.value_count()) {
            Some(new) => &self.edit.values[new],
            None => self.graph.value(id),
        }
    }

    fn types(&self, ids: &[ValueId]) -> Vec<&TensorType> {
        ids.iter().map(|&id| self.type_of(id)).collect()
    }

    fn push_value(&mut self, value: Value) -> ValueId {
        self.edit.values.push(value);
        ValueId((self.graph.value_count() + self.edit.values.len() - 1) as u32)
    }

    fn push_node(&mut self, op: Op, inputs: &[ValueId], types: Vec<TensorType>) -> Vec<ValueId> {
        let id = NodeId((self.graph.node_count() + self.edit.nodes.len()) as u32);
        let outputs: Vec<_> = types.into_iter().map(|ty| self.push_value(Value::new(ty, Origin::Node(id)))).collect();
        let trace = self.trace.clone();
        self.edit.nodes.push(Node {
            id,
            op,
            inputs: inputs.to_vec(),
            outputs: outputs.clone(),
            trace,
            place: 0,
            user_positions: Vec::new(),
        });
        outputs
    }
}

impl Build for Patch<'_> {
    fn type_of(&self, value: ValueId) -> &TensorType {
        &self.value(value).ty
    }

    fn constant_of(&self, value: ValueId) -> Option<&Tensor> {
        match &self.value(value).origin {
            Origin::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    fn literal(&mut self, tensor: Tensor) -> ValueId {
        self.push_value(Value::new(tensor.ty().clone(), Origin::Constant(tensor)))
    }

    fn add_multi(&mut self, op: Op, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let types = infer(&op, &self.types(inputs))?;
        Ok(self.push_node(op, inputs, types))
    }
}
