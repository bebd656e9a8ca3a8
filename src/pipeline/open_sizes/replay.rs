//! Gives a quantized graph the shapes that its float form has at another size. Its scales and weights stay.

use std::collections::{HashMap, VecDeque};

use itertools::{Itertools, izip};
use quantize_graph::{Graph, Node, Op, Result, Tensor, TensorType, cannot_stay_open, infer};

/// What tells ops with sizes apart: the op in the example, and the shape of its data in the example and at the other size.
type Key = (String, Vec<usize>, Vec<usize>);

/// `lowered` was made from `example`, and `other` is that at another size.
pub(super) fn resized(lowered: &Graph, example: &Graph, other: &Graph) -> Result<Graph> {
    example.check_in_step(other)?;
    let (mut ops, constants) = (ops_with_sizes(example, other), varying_constants(example, other));
    let (mut graph, mut made) = (Graph::new(), HashMap::new());
    for (place, (port, sized)) in izip!(lowered.inputs(), other.inputs()).enumerate() {
        let ty = lowered.ty(port.value).with_shape(other.shape(sized.value));
        if place >= lowered.visible_inputs().len() && ty.shape != lowered.shape(port.value) {
            let reader = lowered.users(port.value).next().map(|node| node.trace.clone());
            return Err(cannot_stay_open("the state that it keeps has one shape", &reader.unwrap_or_default()));
        }
        made.insert(port.value, graph.add_input(&port.name, ty)?);
    }
    for value in lowered.value_ids() {
        if let Some(tensor) = lowered.constant(value) {
            let sized = constants.get(&tensor.bytes().as_ptr()).copied().unwrap_or(tensor);
            made.insert(value, graph.add_constant(sized.clone()));
        }
    }
    for node in lowered.nodes() {
        let operands = node.inputs.iter().map(|input| made[input]).collect_vec();
        let refusal = |why: &str| cannot_stay_open(why, &node.trace);
        let op = match node.op.without_sizes() {
            Some(_) => sized_op(&mut ops, node, lowered.shape(node.input(0)), graph.shape(operands[0]))
                .ok_or_else(|| refusal("its quantized form is made for one size"))?,
            None => node.op.clone(),
        };
        let shapes = infer(&op, &graph.types(&operands)).map_err(|error| refusal(&error.message))?;
        let types: Vec<TensorType> =
            izip!(lowered.types(&node.outputs), shapes).map(|(ty, inferred)| ty.with_shape(inferred.shape)).collect();
        made.extend(node.outputs.iter().copied().zip(graph.add_typed_node(
            op,
            &operands,
            types,
            node.trace.clone(),
        )?));
    }
    lowered.outputs().iter().for_each(|port| graph.add_output(&port.name, made[&port.value]));
    graph.copy_interface(lowered);
    graph.prune().map(|()| graph)
}

/// In execution order, which quantizing keeps.
fn ops_with_sizes<'g>(example: &Graph, other: &'g Graph) -> HashMap<Key, VecDeque<&'g Op>> {
    let mut ops: HashMap<Key, VecDeque<_>> = HashMap::new();
    for (own, theirs) in izip!(example.nodes(), other.nodes()).filter(|(own, _)| own.op.without_sizes().is_some()) {
        ops.entry(key(own, example.shape(own.input(0)), other.shape(theirs.input(0))))
            .or_default()
            .push_back(&theirs.op);
    }
    ops
}

fn key(node: &Node, shape: &[usize], other_shape: &[usize]) -> Key {
    (format!("{:?}", node.op), shape.to_vec(), other_shape.to_vec())
}

/// An op that the quantizer added can stay as it is only where its data does.
fn sized_op(ops: &mut HashMap<Key, VecDeque<&Op>>, node: &Node, shape: &[usize], other_shape: &[usize]) -> Option<Op> {
    match ops.get_mut(&key(node, shape, other_shape)) {
        Some(queue) if queue.len() > 1 => queue.pop_front().cloned(),
        Some(queue) => queue.front().copied().cloned(),
        None => (shape == other_shape).then(|| node.op.clone()),
    }
}

/// By the address of the example's data. They are integers, which quantizing hands on as they are.
fn varying_constants<'g>(example: &Graph, other: &'g Graph) -> HashMap<*const u8, &'g Tensor> {
    let pairs = example.value_ids().filter_map(|value| example.constant(value).zip(other.constant(value)));
    let varying = pairs.filter(|(own, theirs)| !own.dtype().is_float() && own != theirs);
    varying.map(|(own, theirs)| (own.bytes().as_ptr(), theirs)).collect()
}
