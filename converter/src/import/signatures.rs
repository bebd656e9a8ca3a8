//! Tells the signatures that only repeat the one that was read, as Keras's `serve` does, from those that would be lost.

use itertools::Itertools;
use quantize_graph::{Graph, Node, Op, Port, Result, ValueId, Warning};

use crate::Module;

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
        let repeats = position < MOST_COMPARED && import(key).is_ok_and(|other| is_same(&model.graph, &other.graph));
        if !repeats {
            differing.push(key.to_owned());
        }
    }
    differing
}

/// Says which signatures were left out, if any were.
pub(super) fn unread_warning(model: &Module) -> Option<Warning> {
    let read = model.signature_key.as_deref().unwrap_or("its main subgraph");
    let keys = model.signature_key.iter().chain(&model.unread_signatures).join(", ");
    let warning = Warning::new(format!("the model has the signatures {keys}; only {read} is read"));
    (!model.unread_signatures.is_empty()).then(|| warning.help("choose one with --signature"))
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
