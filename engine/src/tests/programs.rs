use quantize_graph::{
    Activation, Binary, DType, Granularity, Graph, Op, Quantization, Tensor, TensorType, Trace, ValueId,
};

use super::{Random, run_plain};
use crate::{Kernels, Program, inexact_nodes};

fn add(graph: &mut Graph, op: Op, inputs: &[ValueId]) -> ValueId {
    graph.add_node(op, inputs, Trace::default()).unwrap()[0]
}

#[test]
fn reused_buffers_never_overwrite_a_live_value() {
    let random = &mut Random(1);
    for _ in 0..50 {
        let (mut graph, x) = (Graph::new(), random.floats(&[6, 6], 1.0));
        let mut values = vec![(graph.add_input("x", x.ty().clone()).unwrap(), x.clone())];
        for _ in 0..30 {
            let (op, operands) = random.pick(&[
                (Op::binary(Binary::Sub), 2),
                (Op::Reshape { shape: vec![6, 6] }, 1),
                (Op::Transpose { permutation: vec![1, 0] }, 1),
            ]);
            let (ids, tensors): (Vec<_>, Vec<_>) = (0..operands).map(|_| random.pick(&values)).unzip();
            let expected = run_plain(&op, &tensors.iter().collect::<Vec<_>>()).unwrap().remove(0);
            values.push((add(&mut graph, op, &ids), expected));
        }
        let (outputs, expected): (Vec<_>, Vec<_>) = (0..3).map(|_| random.pick(&values)).unzip();
        outputs.iter().for_each(|&output| graph.add_output("y", output));

        let program = Program::new(&graph, Kernels::Reference).unwrap();
        let mut session = program.session();
        for _ in 0..2 {
            let mut seen = Vec::new();
            let mut observe = |value, data: &[u8]| seen.push((value, data.to_vec()));
            assert_eq!(session.run_observed(std::slice::from_ref(&x), &mut observe).unwrap(), expected);
            assert_eq!(seen, Vec::from_iter(values.iter().map(|(value, tensor)| (*value, tensor.bytes().to_vec()))));
        }
    }
}

/// A dense layer of `x`, and whether it is listed as inexact. `weights` makes its second operand.
fn dense(x: &Tensor, weights: impl FnOnce(&mut Graph) -> ValueId) -> (Vec<f32>, bool) {
    let mut graph = Graph::new();
    let input = graph.add_input("x", x.ty().clone()).unwrap();
    let operands = [input, weights(&mut graph), graph.add_constant(Tensor::vector(vec![0.5_f32]))];
    let output = add(&mut graph, Op::FullyConnected { activation: Activation::None }, &operands);
    graph.add_output("y", output);
    let outputs = Program::new(&graph, Kernels::Reference).unwrap().session().run(std::slice::from_ref(x)).unwrap();
    (outputs[0].to_f32().into_owned(), !inexact_nodes(&graph, Kernels::Reference).is_empty())
}

#[test]
fn weights_may_be_dequantized_hybrid_or_computed() {
    let x = Tensor::new([1, 4], vec![255.0_f32, 1.25, 2.0, 0.0]);
    let blocks = Quantization::symmetric(vec![1.0, 10.0], Granularity::Block(2));
    let levels = Tensor::from_i64(TensorType::quantized(DType::I4, [1, 4], blocks), [0, 4, -1, 7]);
    let dequantized = dense(&x, |graph| {
        let constant = graph.add_constant(levels.clone());
        add(graph, Op::Dequantize, &[constant])
    });
    assert_eq!(dequantized, (vec![-14.5], false));
    // A dynamic-range kernel rounds its input, here to whole numbers.
    assert_eq!(dense(&x, |graph| graph.add_constant(levels.clone())), (vec![-15.5], true));
    assert_eq!(dense(&Tensor::new([1, 2], vec![1.0_f32, 2.0]), |graph| graph.inputs()[0].value), (vec![5.5], false));
}
