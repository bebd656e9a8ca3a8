//! The check meets rules that are wrong on purpose, and right ones on graphs that magnify their rounding.

use quantize_graph::{
    Binary, Build, DType, Graph, Node, Op, Result, Rewrite, Rule, Tensor, TensorType, Unary, ValueId, rewrite,
};
use quantize_quantizer::{Samples, Silent};

use super::{Mismatch, Reference, Replay, check};

type Matcher = fn(&Graph, &Node) -> Rewrite;

fn graph_of(ty: TensorType, build: impl FnOnce(&mut Graph, ValueId) -> Result<ValueId>) -> Graph {
    let mut graph = Graph::new();
    let x = graph.add_input("x", ty).unwrap();
    let y = build(&mut graph, x).unwrap();
    graph.add_output("y", y);
    graph
}

/// Checks `rule`, whose patches come between those of two right rules.
fn checked(literal: &Graph, sample: Option<Vec<f32>>, rule: Matcher) -> Option<Mismatch> {
    let passes = |graph: &mut Graph| {
        rewrite(graph, "before", &[Rule::new(multiply_for_negation)])?;
        rewrite(graph, "tested", &[Rule::new(rule)])?;
        rewrite(graph, "after", &[Rule::new(multiply_for_square)]).map(drop)
    };
    let samples = sample.map(|values| vec![vec![Tensor::vector(values)]]);
    let mut warnings = Vec::new();
    let mut reference =
        Reference::of(literal, samples.as_ref().map(|samples| samples as &dyn Samples), &mut warnings).unwrap();
    assert_eq!(warnings, []);
    let mut graph = literal.clone();
    passes(&mut graph).unwrap();
    assert!(graph.patch_count() > 0);
    check(&mut reference, &graph, &Replay { import: &|| Ok(literal.clone()), rewrite: &passes }, &Silent).unwrap()
}

fn multiply_for_negation(graph: &Graph, node: &Node) -> Rewrite {
    (node.op == Op::Unary(Unary::Neg)).then_some(())?;
    graph.replace(&[node], |patch| patch.binary_number(Binary::Mul, node.input(0), -1.0))
}

fn multiply_for_square(graph: &Graph, node: &Node) -> Rewrite {
    (node.op == Op::Unary(Unary::Square)).then_some(())?;
    graph.replace(&[node], |patch| patch.binary(Binary::Mul, node.input(0), node.input(0)))
}

fn multiply_for_division(graph: &Graph, node: &Node, error: f32) -> Rewrite {
    (node.op == Op::binary(Binary::Div)).then_some(())?;
    let factor = graph.constant(node.input(1))?.splat()?.recip() * (1.0 + error);
    graph.replace(&[node], |patch| patch.binary_number(Binary::Mul, node.input(0), factor.into()))
}

fn reciprocal(graph: &Graph, node: &Node) -> Rewrite {
    multiply_for_division(graph, node, 0.0)
}

/// Wrong at 50 dB.
fn rough_reciprocal(graph: &Graph, node: &Node) -> Rewrite {
    multiply_for_division(graph, node, 3e-3)
}

fn assert_blames_the_division(mismatch: Option<Mismatch>) {
    let error = mismatch.expect("a mismatch").into_error().to_string();
    assert!(error.starts_with("the rule tested/") && error.contains("div_"), "{error}");
}

#[test]
fn a_slightly_wrong_rule_is_named_without_samples() {
    let literal = graph_of(TensorType::f32([16]), |graph, x| {
        let x = (0..5).try_fold(x, |x, _| graph.unary(Unary::Neg, x))?;
        let x = graph.binary_number(Binary::Div, x, 3.0)?;
        graph.unary(Unary::Square, x)
    });
    assert!(checked(&literal, None, reciprocal).is_none());
    assert_blames_the_division(checked(&literal, None, rough_reciprocal));
}

#[test]
fn large_neighbours_hide_no_fault() {
    let literal = graph_of(TensorType::f32([16]), |graph, x| {
        let scores = graph.binary_number(Binary::Div, x, 3.0)?;
        let corners = graph.narrow(x, 0, 0, 4).and_then(|x| graph.binary_number(Binary::Mul, x, 1e5))?;
        graph.concat(&[corners, scores], 0)
    });
    assert_blames_the_division(checked(&literal, None, rough_reciprocal));
}

#[test]
fn seeded_integers_serve_as_indices_and_as_divisors() {
    let literal = graph_of(TensorType::new(DType::I32, [16]), |graph, ids| {
        let (table, one) = (graph.literal(Tensor::vector(vec![0.3_f32, 0.7])), graph.number(1.0, ids));
        let ids = graph.binary(Binary::FloorDiv, one, ids)?;
        let rows = graph.add(Op::Gather { axis: 0, batch_dims: 0 }, &[table, ids])?;
        graph.binary_number(Binary::Div, rows, 3.0)
    });
    assert_blames_the_division(checked(&literal, None, rough_reciprocal));
}

#[test]
fn a_floor_of_an_exact_quotient_is_no_tie() {
    let literal = graph_of(TensorType::f32([4]), |graph, x| {
        graph.binary_number(Binary::Div, x, 41.0).and_then(|quotient| graph.unary(Unary::Floor, quotient))
    });
    assert_blames_the_division(checked(&literal, Some(vec![41.0, 82.0, 123.0, 164.0]), reciprocal));
}

#[test]
fn ties_that_rounding_decides_are_no_fault() {
    let there_and_back = |graph: &mut Graph, x| {
        graph.binary_number(Binary::Mul, x, 0.41).and_then(|x| graph.binary_number(Binary::Div, x, 0.41))
    };
    let floor =
        graph_of(TensorType::f32([64]), |graph, x| there_and_back(graph, x).and_then(|x| graph.unary(Unary::Floor, x)));
    let arg_max = graph_of(TensorType::f32([64]), |graph, x| {
        let y = there_and_back(graph, x)?;
        let rows = [graph.reshape(x, &[1, 64])?, graph.reshape(y, &[1, 64])?];
        graph.concat(&rows, 0).and_then(|both| graph.add(Op::ArgMax { axis: 0, dtype: DType::I32 }, &[both]))
    });
    let cancellation = graph_of(TensorType::f32([64]), |graph, x| {
        there_and_back(graph, x).and_then(|y| graph.binary(Binary::Sub, y, x))
    });
    let last_bit_up: Matcher = |graph, node| multiply_for_division(graph, node, 2.0 * f32::EPSILON);
    let last_bit_down: Matcher = |graph, node| multiply_for_division(graph, node, -2.0 * f32::EPSILON);
    for literal in [floor, arg_max, cancellation] {
        for rule in [last_bit_up, last_bit_down] {
            let mismatch = checked(&literal, Some((1..=64_u8).map(f32::from).collect()), rule);
            assert!(mismatch.is_none(), "{mismatch:?} in\n{literal}");
        }
    }
}
