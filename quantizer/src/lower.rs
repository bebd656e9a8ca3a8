//! Turns `quantize(op(dequantize(x)))` into `op(x)` on integers.

use quantize_graph::{DType, Error, Graph, Node, Op, Result, ValueId};

use crate::qdq::QdqGraph;

pub(crate) fn lower(QdqGraph { graph: qdq, is_integer }: &QdqGraph) -> Result<Graph> {
    let mut lowered = Graph::new();
    let mut made: Vec<Option<ValueId>> = qdq
        .value_ids()
        .map(|value| qdq.constant(value).map(|constant| lowered.add_constant(constant.clone())))
        .collect();
    let find = |made: &[Option<ValueId>], value: ValueId| {
        made[value.index()].ok_or_else(|| Error::internal("an operand was lowered away"))
    };
    for port in qdq.inputs() {
        made[port.value.index()] = Some(lowered.add_input(&port.name, qdq.ty(port.value).clone())?);
    }
    for node in qdq.nodes() {
        let (inputs, outputs) = if is_integer[node.id.index()] {
            (
                node.inputs.iter().map(|&input| before_dequantize(qdq, input)).collect(),
                node.outputs.iter().map(|&output| after_quantize(qdq, output)).collect(),
            )
        } else if made[node.output().index()].is_some() {
            continue;
        } else if can_requantize(qdq, node) {
            (vec![before_dequantize(qdq, node.input(0))], node.outputs.clone())
        } else {
            (node.inputs.clone(), node.outputs.clone())
        };
        let inputs: Vec<_> = inputs.into_iter().map(|input| find(&made, input)).collect::<Result<_>>()?;
        let types = qdq.types(&outputs).into_iter().cloned().collect();
        let results = lowered
            .add_typed_node(node.op.clone(), &inputs, types, node.trace.clone())
            .map_err(|error| error.at(&node.trace))?;
        outputs.iter().zip(results).for_each(|(output, result)| made[output.index()] = Some(result));
    }
    for port in qdq.outputs() {
        lowered.add_output(&port.name, find(&made, port.value)?);
    }
    lowered.copy_interface(qdq);
    lowered.prune().map(|()| lowered)
}

fn before_dequantize(graph: &Graph, value: ValueId) -> ValueId {
    graph.producer(value).filter(|maker| maker.op == Op::Dequantize).map_or(value, |maker| maker.input(0))
}

fn after_quantize(graph: &Graph, value: ValueId) -> ValueId {
    graph.sole_user(value).filter(|user| user.op == Op::Quantize).map_or(value, Node::output)
}

/// QUANTIZE goes straight from one integer type to another, except between uint8 and int16.
fn can_requantize(graph: &Graph, node: &Node) -> bool {
    let types = [before_dequantize(graph, node.input(0)), node.output()].map(|value| graph.ty(value).dtype);
    node.op == Op::Quantize && !(types.contains(&DType::U8) && types.contains(&DType::I16))
}
