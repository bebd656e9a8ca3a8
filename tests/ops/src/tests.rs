//! Each failure names the file that lacks something.

use quantize_engine::{Kernels, Program, evaluate};
use quantize_graph::shape::with_rank;
use quantize_graph::{Binary, Comparison, DType, Op, PadMode, Pool, Reduction, Resize, Tensor, Unary, infer};
use quantize_targets::{Place, Profile};
use strum::VariantNames;

use crate::{described, examples, read_back};

/// These are more than one operator of a file, so `tests/test_recurrent.py` and its neighbours try them in whole models.
const COMPOUND: [&str; 4] = ["Lstm", "LoopStart", "LoopEnd", "If"];
/// These take operands of their own kinds or give no fixed values, so `tests/test_detectors.py` and its neighbours do too.
const PARTICULAR: [&str; 5] = ["Random", "Count", "NonMaxSuppression", "Detect", "Custom"];
/// No file holds these.
const TRANSIENT: [&str; 11] =
    ["BatchNorm", "FakeQuant", "Erf", "Erfc", "Softplus", "Log1p", "Expm1", "Sinh", "Asinh", "Acosh", "Atanh"];

#[test]
fn every_builtin_has_an_example() {
    let families = [
        ("", Op::VARIANTS),
        ("Unary(", Unary::VARIANTS),
        ("Binary { kind: ", Binary::VARIANTS),
        ("Compare(", Comparison::VARIANTS),
        ("Reduce { kind: ", Reduction::VARIANTS),
        ("Pool { kind: ", Pool::VARIANTS),
        ("Resize { kind: ", Resize::VARIANTS),
        ("Pad { mode: ", PadMode::VARIANTS),
    ];
    let text = |op: &Op| match op {
        Op::Pad { mode, .. } => format!("Pad {{ mode: {mode:?}"),
        op => format!("{op:?}"),
    };
    let shown: Vec<_> = examples().iter().map(|example| text(&example.op)).collect();
    for (family, members) in families {
        for member in
            members.iter().filter(|member| ![&TRANSIENT[..], &COMPOUND, &PARTICULAR].concat().contains(member))
        {
            let mut rests = shown.iter().filter_map(|op| op.strip_prefix(family)?.strip_prefix(member));
            assert!(
                rests.any(|rest| !rest.starts_with(char::is_alphanumeric)),
                "tests/ops/src/examples.rs lacks {member}"
            );
        }
    }
    for example in examples() {
        assert!(example.cases().count() > 0, "graph/src/op/infer.rs takes no type for {example:?}");
    }
}

#[test]
fn every_op_reads_back_as_it_was_written() {
    for example in examples() {
        for (dtype, case) in example.cases() {
            let again = read_back(&case.graph).map(|graph| described(&graph)).map_err(|error| error.to_string());
            assert_eq!(
                again,
                Ok(described(&case.graph)),
                "converter/src/tflite/ops.rs misreads {:?} of {dtype}",
                example.op
            );
        }
    }
}

#[test]
fn every_op_has_a_plain_kernel_and_the_chosen_kernel_is_near_it() {
    for example in examples() {
        let (op, home) = (&example.op, if example.op.only_moves() { "movement" } else { "plain" });
        for (dtype, case) in example.cases() {
            let node = case.graph.nodes().next().unwrap();
            if dtype != DType::F32 && matches!(Profile::LITERT.place(&case.graph, node), Place::Missing(_)) {
                continue;
            }
            let plain = evaluate(op, &case.operands.iter().collect::<Vec<_>>(), &case.graph.types(&node.outputs));
            let plain = plain.unwrap_or_else(|error| panic!("engine/src/{home}/ lacks a kernel: {error}"));
            let chosen = Program::new(&case.graph, Kernels::Reference).unwrap().session().run(&case.inputs).unwrap();
            for (plain, chosen) in plain.iter().zip(&chosen) {
                assert_near(plain, chosen, &format!("the engine's two kernels for {op:?} of {dtype}"));
            }
        }
    }
}

#[test]
fn an_op_that_follows_a_transpose_computes_the_same() {
    const ORDER: [usize; 4] = [2, 0, 3, 1];
    let run = |op: &Op, operands: &[Tensor]| {
        let types = infer(op, &operands.iter().map(Tensor::ty).collect::<Vec<_>>()).unwrap();
        evaluate(op, &operands.iter().collect::<Vec<_>>(), &types.iter().collect::<Vec<_>>()).unwrap()
    };
    let transposed = |tensor: &Tensor| {
        let image = tensor.reshaped(with_rank(tensor.shape(), ORDER.len()));
        run(&Op::Transpose { permutation: ORDER.to_vec() }, &[image]).remove(0)
    };
    let mut followers = 0;
    for example in examples() {
        let Some((_, case)) = example.cases().next() else { continue };
        let is_image = case.graph.shape(case.graph.outputs()[0].value).len() == ORDER.len();
        let Some(permuted) = is_image.then(|| example.op.permuted(&ORDER)).flatten() else { continue };
        let results = run(&example.op, &case.operands);
        // Indices and lengths that follow the data are no images.
        let (images, rest) = case.operands.split_at(example.op.data_operands(case.operands.len()).end);
        let others = run(&permuted, &images.iter().map(transposed).chain(rest.iter().cloned()).collect::<Vec<_>>());
        for (result, other) in results.iter().zip(&others) {
            assert_near(
                &transposed(result),
                other,
                &format!("by graph/src/op/layout.rs, {:?} and {permuted:?}", example.op),
            );
        }
        followers += 1;
    }
    assert!(followers > 50);
}

#[track_caller]
fn assert_near(wanted: &Tensor, got: &Tensor, what: &str) {
    assert_eq!(wanted.ty(), got.ty(), "{what} differ in type");
    // An integer kernel rounds on the way. In int16 that is to the steps of a table.
    let steps = if wanted.dtype() == DType::I16 { 64.0 } else { 2.01 };
    let tolerance = wanted.ty().scale_and_zero().map_or(1e-4, |(scale, _)| steps * scale);
    for (wanted, got) in wanted.to_f32().iter().zip(got.to_f32().iter()) {
        assert!((wanted - got).abs() <= tolerance, "{what} differ: {wanted} against {got}");
    }
}
