//! Tells the signatures that only repeat the one that was read, as Keras's `serve` does, from those that differ.

use quantize_graph::{Graph, Node, Op, Port, Result, ValueId};

use crate::Module;

/// What is known of a signature without importing it.
#[derive(Clone, Debug)]
pub struct SignatureOutline {
    pub key: String,
    /// Every name that one of its inputs goes by.
    pub inputs: Vec<String>,
}

/// Each costs an import. Any more are taken to differ.
const MOST_COMPARED: usize = 16;

/// Those of `keys` that compute something else than `model`, or that `import` cannot read.
pub(crate) fn differing<'k>(
    model: &Module,
    keys: impl Iterator<Item = &'k str>,
    import: impl Fn(&str) -> Result<Module>,
) -> Vec<String> {
    let mut differing = Vec::new();
    for (position, key) in keys.enumerate() {
        let repeats = position < MOST_COMPARED
            && import(key).is_ok_and(|other| {
                is_same(&model.graph, &other.graph) && other.assigns_variables == model.assigns_variables
            });
        if !repeats {
            differing.push(key.to_owned());
        }
    }
    differing
}

/// Whether the graphs differ in names alone. Pruning has numbered their values in the same way.
fn is_same(a: &Graph, b: &Graph) -> bool {
    a.value_count() == b.value_count()
        && a.nodes().map(wiring).eq(b.nodes().map(wiring))
        && values(a.inputs()).eq(values(b.inputs()))
        && values(a.outputs()).eq(values(b.outputs()))
        && a.value_ids().all(|value| a.ty(value) == b.ty(value) && data(a, value) == data(b, value))
}

fn wiring(node: &Node) -> (&Op, &[ValueId], &[ValueId]) {
    (&node.op, &node.inputs, &node.outputs)
}

fn values(ports: &[Port]) -> impl Iterator<Item = ValueId> {
    ports.iter().map(|port| port.value)
}

fn data(graph: &Graph, value: ValueId) -> Option<&[u8]> {
    graph.constant(value).map(|tensor| &tensor.bytes()[..])
}
