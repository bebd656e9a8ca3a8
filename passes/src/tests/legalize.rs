use quantize_graph::Binary::{Add, FloorDiv, Maximum};
use quantize_graph::{Build, DType, Op, PadMode, Tensor, Unary};

use super::net::Net;
use super::{Case, PassOptions, check_cases, op_names, simplified};

const CASES: &[Case] = &[
    ("any clamp", "MAXIMUM MINIMUM", |net| {
        let x = net.image();
        net.clamp(x, -2.0, 3.0)
    }),
    ("a clamp from zero", "CONV_2D MINIMUM", |net| net.features().and_then(|y| net.clamp(y, 0.0, 2.0))),
    ("a relu of integers", "MAXIMUM", |net| {
        let x = net.typed_input(DType::I32, &[8]);
        net.relu(x)
    }),
    ("a square and a negation", "MUL MUL", |net| {
        let x = net.image();
        net.unary(Unary::Square, x).and_then(|y| net.unary(Unary::Neg, y))
    }),
    ("arithmetic on bytes", "CAST ADD CAST", |net| {
        let x = net.typed_input(DType::U8, &[8]);
        net.chain(x, &[(Add, 3.0)])
    }),
    ("the magnitude of int64", "NEG MAXIMUM", |net| {
        let x = net.typed_input(DType::I64, &[8]);
        net.unary(Unary::Abs, x)
    }),
    ("an uneven split", "SLICE", |net| {
        let x = net.image();
        Ok(net.split(x, 3, &[1, 3])?[1])
    }),
    ("a gather of one row", "SLICE RESHAPE", |net| {
        let (x, index) = (net.image(), net.literal(Tensor::scalar(2i64)));
        net.add(Op::Gather { axis: 1, batch_dims: 0 }, &[x, index])
    }),
    ("a broadcast over six axes", "RESHAPE RESHAPE MAXIMUM RESHAPE", |net| {
        let (a, b) = (net.input(&[2; 6]), net.input(&[2, 2, 1, 1, 2]));
        net.binary(Maximum, a, b)
    }),
    ("a pad of six axes", "RESHAPE MIRROR_PAD RESHAPE MIRROR_PAD RESHAPE", |net| {
        let x = net.input(&[2; 6]);
        net.pad(x, &[[0, 0], [1, 0], [0, 0], [0, 0], [1, 1], [0, 0]], PadMode::Reflect)
    }),
];

#[test]
fn legalizing() {
    insta::assert_snapshot!(check_cases(CASES, &PassOptions::default()));
}

#[test]
fn a_transpose_of_eight_axes_needs_no_more_than_six_at_once() {
    let source = Net::build(0, |net| {
        let x = net.input(&[2; 8]);
        net.transpose(x, &[7, 5, 3, 1, 6, 4, 2, 0])
    });
    let (graph, _) = simplified(&source, &PassOptions::default()).unwrap();
    assert!(graph.nodes().all(|node| node.op.name() == "RESHAPE" || graph.shape(node.output()).len() <= 6), "{graph}");
}

#[test]
fn erf_is_accurate_over_its_whole_range() {
    let source = Net::build(0, |net| {
        let x = net.input(&[2000]);
        net.unary(Unary::Erf, x)
    });
    let (graph, _) = simplified(&source, &PassOptions::default()).unwrap();
    assert!(!op_names(&graph).contains("ERF"));
    let ramp = [Tensor::vector((-1000..1000i16).map(|step| f32::from(step) / 150.0).collect())];
    let [exact, approximate] = [&source, &graph].map(|graph| super::run(graph, &ramp).remove(0).to_f32().into_owned());
    assert!(exact.iter().zip(approximate).all(|(exact, approximate)| (exact - approximate).abs() < 2e-6));
}

#[test]
fn int64_is_narrowed_only_where_it_is_known_to_fit() {
    let divided = |dtype| {
        let source = Net::build(0, |net| {
            let x = net.typed_input(dtype, &[8]);
            net.cast(x, DType::I64).and_then(|x| net.chain(x, &[(FloorDiv, 3.0)]))
        });
        op_names(&simplified(&source, &PassOptions::default()).unwrap().0)
    };
    assert_eq!(divided(DType::I32), "FLOOR_DIV CAST");
    assert!(!divided(DType::I64).contains("DIV"));
}
