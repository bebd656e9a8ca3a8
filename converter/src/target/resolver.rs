//! The calls that register a model's kernels with TFLite Micro.

use itertools::Itertools;
use quantize_graph::{Graph, Target};

use super::check::runs_on_npu;

/// The methods of `MicroMutableOpResolver` to call; for an NPU, once Vela has compiled the model.
pub fn op_resolver(graph: &Graph, target: Target) -> Vec<String> {
    let on_cpu = graph.nodes().filter(|node| !runs_on_npu(graph, node, target)).map(|node| node.op.name());
    // The exporter copies outputs that have no tensor of their own.
    let outputs = || graph.outputs().iter().map(|port| port.value);
    let copies = !outputs().all_unique() || outputs().any(|output| graph.producer(output).is_none());
    let builtins = on_cpu.chain(copies.then_some("RESHAPE")).chain(target.is_npu().then_some("ETHOS_U"));
    builtins.unique().map(method).sorted().collect()
}

fn method(builtin: &str) -> String {
    let word = |word: &str| match word {
        "2D" => "2D".to_owned(),
        "MATMUL" => "MatMul".to_owned(),
        "CUMSUM" => "CumSum".to_owned(),
        "PADV2" => "PadV2".to_owned(),
        _ => word[..1].to_owned() + &word[1..].to_lowercase(),
    };
    format!("Add{}", builtin.split('_').map(word).join(""))
}

#[test]
fn methods_are_spelled_as_micro_does() {
    let builtins =
        ["DEPTHWISE_CONV_2D", "BATCH_MATMUL", "L2_NORMALIZATION", "SPACE_TO_BATCH_ND", "SELECT_V2", "ETHOS_U"];
    let methods =
        ["AddDepthwiseConv2D", "AddBatchMatMul", "AddL2Normalization", "AddSpaceToBatchNd", "AddSelectV2", "AddEthosU"];
    assert_eq!(builtins.map(method), methods);
}
