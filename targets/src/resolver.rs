//! The calls that register a model's kernels with TFLite Micro.

use itertools::Itertools;
use quantize_graph::{Graph, Op, Result, ValueId};

use crate::builtins::builtin;
use crate::stored::variable_ops;
use crate::{Place, Profile, lstm_reset, stored_form};

/// The methods of `MicroMutableOpResolver` to call; for an NPU, once Vela has compiled the model.
pub fn op_resolver(graph: &Graph, target: Profile) -> Result<Vec<String>> {
    let graph = &*stored_form(graph)?;
    let on_cpu = graph.nodes().filter(|node| target.place(graph, node) != Place::Accelerator).map(|node| &node.op);
    let copy = makes_copies(graph).then_some(Op::Reshape { shape: Vec::new() });
    let restarting = graph.nodes().find(|node| matches!(node.op, Op::Lstm { keeps_state: false, .. }));
    let reset = restarting.map(|lstm| lstm_reset(graph.ty(lstm.output())));
    let methods =
        on_cpu.chain(&copy).chain(&reset).map(|op| builtin(op).micro_method).chain(target.npu.map(|_| "AddEthosU"));
    Ok(methods.chain(variable_ops(graph).map(|(_, method)| method)).unique().sorted().map(str::to_owned).collect())
}

/// The exporter copies results that have no tensor of their own, and a loop's condition.
fn makes_copies(graph: &Graph) -> bool {
    let lacks_tensors = |results: &[ValueId]| {
        !results.iter().all_unique() || results.iter().any(|&result| graph.producer(result).is_none())
    };
    lacks_tensors(&graph.visible_outputs().iter().map(|port| port.value).collect_vec())
        || graph.nodes().any(|node| node.op.steers())
}
