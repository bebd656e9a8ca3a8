//! Several signatures of a model as one graph, in which they have only their weights in common.
//!
//! So they are calibrated, equalized and fitted together, and each weight comes out the same for all of them.

use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;

use crate::{Graph, Identity, Node, Origin, Port, Result, Tensor, ValueId};

/// Which of a model's signatures a graph is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SignatureId {
    pub place: usize,
    /// Absent if the source has none.
    pub key: Option<String>,
}

impl SignatureId {
    /// What tells a port or a tensor of this signature from those of the others. The first one's keep their own names.
    pub fn qualified(&self, name: &str) -> String {
        match &self.key {
            Some(key) if self.place > 0 => format!("{key}:{name}"),
            _ => name.to_owned(),
        }
    }
}

impl Graph {
    /// The inputs and outputs are those of each signature in turn. Only a lone signature may have states.
    pub fn joined(signatures: &[(&SignatureId, &Graph)]) -> Result<Graph> {
        if let [(SignatureId { place: 0, .. }, only)] = signatures {
            return Ok(Graph::clone(only));
        }
        let (mut joined, mut known) = (Graph::new(), HashMap::<_, Vec<ValueId>>::new());
        for &(id, graph) in signatures {
            let mut constant = |joined: &mut Graph, tensor: &Tensor| {
                const SAMPLED_BYTES: usize = 256;
                let start = tensor.bytes().slice(..tensor.bytes().len().min(SAMPLED_BYTES));
                let alike = known.entry((tensor.shape().to_vec(), start)).or_default();
                let same = alike
                    .iter()
                    .copied()
                    .find(|&value| tensor.dtype().is_float() && joined.constant(value) == Some(tensor));
                same.unwrap_or_else(|| {
                    let added = joined.add_constant(tensor.clone());
                    alike.push(added);
                    added
                })
            };
            // A rule that names an input means it in every signature.
            let port = |port: &Port| Port {
                name: id.qualified(&port.name),
                alias: port.alias.clone().or(Some(port.name.clone())),
                ..port.clone()
            };
            let [inputs, outputs] = [&graph.inputs, &graph.outputs].map(|ports| ports.iter().map(port).collect());
            for (value, copy) in joined.append(graph, inputs, outputs, &mut constant)? {
                joined.values[copy.index()].identity = graph.identity(value).map(|identity| identity.in_signature(id));
            }
        }
        joined.prune().map(|()| joined)
    }

    /// The signature of a joined graph that has these inputs and outputs, under the names that they have in `own`.
    pub fn signature(&self, inputs: Range<usize>, outputs: Range<usize>, own: &Graph) -> Result<Graph> {
        if (inputs.len(), outputs.len()) == (self.inputs.len(), self.outputs.len())
            && self.outputs[0].name == own.outputs[0].name
        {
            return Ok(self.clone());
        }
        let ends = self.outputs[outputs].iter().map(|port| (port.name.clone(), port.value)).collect_vec();
        let cut = self.cut_at(&ends)?;
        let renamed = |ports: &[Port], names: &[Port]| {
            ports.iter().zip(names).map(|(port, name)| Port { value: port.value, ..name.clone() }).collect()
        };
        let (inputs, outputs) = (renamed(&cut.inputs[inputs], &own.inputs), renamed(&cut.outputs, &own.outputs));
        let mut signature = Graph::new();
        signature.append(&cut, inputs, outputs, &mut |graph, tensor| graph.add_constant(tensor.clone()))?;
        signature.prune().map(|()| signature)
    }

    /// Adds the nodes of `other` between these ports of it. Gives each of its computed values with its copy.
    fn append(
        &mut self,
        other: &Graph,
        inputs: Vec<Port>,
        outputs: Vec<Port>,
        constant: &mut dyn FnMut(&mut Graph, &Tensor) -> ValueId,
    ) -> Result<HashMap<ValueId, ValueId>> {
        let mut copies = HashMap::new();
        for port in inputs {
            let value = self.add_input(&port.name, other.ty(port.value).clone())?;
            copies.insert(port.value, value);
            *self.inputs.last_mut().expect("it was just added") = Port { value, ..port };
        }
        for value in other.value_ids() {
            if let Origin::Constant(tensor) = &other.value(value).origin {
                copies.insert(value, constant(self, tensor));
            }
        }
        for node in other.nodes() {
            let operands = node.inputs.iter().map(|input| copies[input]).collect_vec();
            let types = other.types(&node.outputs).into_iter().cloned().collect();
            copies.extend(node.outputs.iter().copied().zip(self.add_typed_node(
                node.op.clone(),
                &operands,
                types,
                node.trace.clone(),
            )?));
        }
        outputs.into_iter().for_each(|port| self.push_output(Port { value: copies[&port.value], ..port }));
        copies.retain(|&value, _| other.constant(value).is_none());
        Ok(copies)
    }

    /// Says that other signatures, which are not in this graph, read the weights of the layers with these names.
    pub fn share_layers(&mut self, names: &[String]) {
        self.history.shared_layers = names.to_vec();
    }

    pub fn is_shared_layer(&self, layer: &Node) -> bool {
        layer.trace.names().any(|name| self.history.shared_layers.iter().any(|shared| shared == name))
    }

    /// The place of the signature that computes `value`, in a graph that joins several.
    pub fn signature_of(&self, value: ValueId) -> usize {
        self.identity(value).map_or(0, Identity::signature)
    }

    /// The layers that read the weights of `layer`, in order and with itself among them, if each is that same layer in
    /// another signature.
    pub fn same_layer_in_each_signature<'g>(&'g self, layer: &'g Node) -> Option<Vec<&'g Node>> {
        let (weights, mut signatures) = (layer.input(1), Vec::new());
        let is_same = |other: &Node| {
            let signature = self.signature_of(other.output());
            let is_new = !signatures.contains(&signature);
            signatures.push(signature);
            is_new
                && other.op.name() == layer.op.name()
                && other.input(1) == weights
                && self.shape(other.input(0)).last() == self.shape(layer.input(0)).last()
        };
        self.users(weights).all(is_same).then(|| self.users(weights).sorted_by_key(|user| user.id).collect())
    }
}
