use quantize_graph::Binary::{Add, Div, Mul, Sub};
use quantize_graph::{Build, DType, Op, Tensor, TensorType, Unary};

use super::net::{Net, SAME, conv};
use super::{Case, PassOptions, check_cases, op_names, simplified, simplify};

const CASES: &[Case] = &[
    ("constants fold", "ADD", |net| {
        let (x, constant) = (net.input(&[2]), net.weights(&[2]));
        net.unary(Unary::Abs, constant).and_then(|folded| net.binary(Add, x, folded))
    }),
    ("neutral operands go", "TANH", |net| {
        let x = net.input(&[2]);
        net.unary(Unary::Tanh, x).and_then(|y| net.chain(y, &[(Add, 0.0), (Sub, 0.0), (Mul, 1.0), (Div, 1.0)]))
    }),
    ("zeros that broadcast stay", "ADD", |net| {
        let (x, zeros) = (net.input(&[1, 2]), net.literal(Tensor::zeros(TensorType::f32([2, 2]))));
        net.binary(Add, x, zeros)
    }),
    ("equal expressions are computed once", "TANH MUL", |net| {
        let x = net.input(&[2]);
        let (a, b) = (net.unary(Unary::Tanh, x)?, net.unary(Unary::Tanh, x)?);
        net.binary(Mul, a, b)
    }),
    ("slices, pads and reshapes stack", "STRIDED_SLICE PAD RESHAPE", |net| {
        let x = net.input(&[1, 8, 8, 2]);
        let y = net.add(Op::Slice { begin: vec![0, 1, 0, 0], size: vec![1, 4, 8, 2], step: vec![1, 2, 1, 1] }, &[x])?;
        let y = net.slice(y, &[0, 1, 2, 0], &[1, 2, 2, 2])?;
        let y = net.border(y, [1, 0], 0.0).and_then(|y| net.border(y, [0, 1], 0.0))?;
        net.reshape(y, &[32]).and_then(|y| net.reshape(y, &[4, 8]))
    }),
    ("empty tensors go", "TANH", |net| {
        let x = net.input(&[2, 3]);
        let (y, nothing) = (net.unary(Unary::Tanh, x)?, net.narrow(x, 1, 0, 0)?);
        net.concat(&[nothing, y], 1)
    }),
    ("a slice of one part reads that part", "SLICE", |net| {
        let parts = [net.input(&[2, 3]), net.input(&[2, 3])];
        net.concat(&parts, 1).and_then(|whole| net.narrow(whole, 1, 4, 2))
    }),
    ("a widening cast goes and a truncating one stays", "CAST CAST", |net| {
        let x = net.input(&[4]);
        [DType::I32, DType::I64, DType::F32].into_iter().try_fold(x, |x, dtype| net.cast(x, dtype))
    }),
];

#[test]
fn tidying() {
    insta::assert_snapshot!(check_cases(CASES, &PassOptions::default()));
}

#[test]
fn a_constant_tiled_to_a_gigabyte_is_not_folded() {
    let mut graph = Net::build(0, |net| {
        let constant = net.weights(&[4, 4]);
        net.add(Op::Tile { multiples: vec![4096, 4096] }, &[constant])
    });
    simplify(&mut graph, &PassOptions::default()).unwrap();
    assert_eq!(op_names(&graph), "TILE");
}

#[test]
fn shared_weights_part_only_once_they_differ() {
    for (kind, copies) in [(Add, 1), (Mul, 2)] {
        let source = Net::build(0, |net| {
            let (weights, bias) = (net.weights(&[4, 3, 3, 4]), net.weights(&[4]));
            let mut branch = || {
                let x = net.image();
                net.add(conv(SAME), &[x, weights, bias]).and_then(|y| net.with_constant(kind, y, &[4]))
            };
            let parts = [branch()?, branch()?];
            net.concat(&parts, 0)
        });
        let (graph, _) = simplified(&source, &PassOptions::default()).unwrap();
        assert_eq!(op_names(&graph), "CONV_2D CONV_2D CONCATENATION");
        let kernels =
            graph.value_ids().filter_map(|value| graph.constant(value)).filter(|tensor| tensor.shape().len() == 4);
        assert_eq!(kernels.count(), copies);
    }
}
