//! The calls that register a model's kernels with TFLite Micro.

use itertools::Itertools;
use quantize_graph::{Graph, Op};

use crate::builtins::builtin;
use crate::{Place, Profile};

/// The methods of `MicroMutableOpResolver` to call; for an NPU, once Vela has compiled the model.
pub fn op_resolver(graph: &Graph, target: Profile) -> Vec<String> {
    let on_cpu = graph.nodes().filter(|node| target.place(graph, node) != Place::Accelerator).map(|node| &node.op);
    // The exporter copies outputs that have no tensor of their own.
    let outputs = || graph.outputs().iter().map(|port| port.value);
    let copies = !outputs().all_unique() || outputs().any(|output| graph.producer(output).is_none());
    let copy = copies.then_some(Op::Reshape { shape: Vec::new() });
    let methods = on_cpu.chain(&copy).map(|op| builtin(op).micro_method).chain(target.npu.map(|_| "AddEthosU"));
    methods.unique().sorted().map(str::to_owned).collect()
}
