//! Each case builds a small graph, simplifies it, and checks the ops that are left and the values that they give.
//! The text of the results is kept in `snapshots/`.

mod fuse;
mod layout;
mod legalize;
mod net;
mod patterns;
mod random;
mod tidy;

use itertools::Itertools;
use net::Net;
use quantize_engine::{Kernels, Program, evaluate};
use quantize_graph::{DType, Graph, Op, Result, Tensor, ValueId, infer};

use super::{PassOptions, Simplified, simplify};

/// A name, the ops that must be left, and what builds the graph and returns its last output.
type Case = (&'static str, &'static str, fn(&mut Net) -> Result<ValueId>);

/// Checks every case, and returns the simplified graphs as text.
fn check_cases(cases: &[Case], options: &PassOptions) -> String {
    let mut failures = Vec::new();
    let texts = cases.iter().map(|&(name, wanted, build)| {
        let source = Net::build(0, build);
        let (graph, _) = simplified(&source, options).unwrap_or_else(|failure| panic!("{name}: {failure}"));
        if op_names(&graph) != wanted {
            failures.push(format!("{name}: wanted {wanted}, but got\n{graph}"));
        }
        format!("== {name}\n{graph}")
    });
    let text = texts.collect_vec().join("\n");
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    text
}

fn op_names(graph: &Graph) -> String {
    graph.nodes().map(|node| node.op.name()).join(" ")
}

/// Simplifies `source`, and fails unless the result has the same interface and gives the same values.
fn simplified(source: &Graph, options: &PassOptions) -> Result<(Graph, Simplified), String> {
    changed(source, |graph| simplify(graph, options))
}

/// Likewise for any `change`.
fn changed(
    source: &Graph,
    change: impl FnOnce(&mut Graph) -> Result<Simplified>,
) -> Result<(Graph, Simplified), String> {
    let mut graph = source.clone();
    let done = change(&mut graph).map_err(|error| format!("{error}\n{source}"))?;
    let names =
        |graph: &Graph| graph.inputs().iter().chain(graph.outputs()).map(|port| port.name.clone()).collect_vec();
    assert_eq!(names(source), names(&graph));

    let mut rng = fastrand::Rng::with_seed(1);
    let inputs = source.inputs().iter().map(|port| {
        let ty = source.ty(port.value);
        let least = if ty.dtype == DType::U8 { 0.0 } else { -4.0 };
        Tensor::from_f64(ty.dtype, ty.shape.clone(), (0..ty.elements()).map(|_| least + 8.0 * rng.f64()))
    });
    let inputs = inputs.collect_vec();
    let wanted = transposed(run(source, &inputs), &done.output_permutations);
    let actual = run(&graph, &transposed(inputs, &done.input_permutations));
    for (wanted, actual) in wanted.iter().zip_eq(&actual) {
        let tolerance = 2e-5 * wanted.to_f32().iter().fold(1.0, |most: f32, value| most.max(value.abs()));
        let is_close = |(wanted, actual): (&f32, &f32)| {
            (wanted - actual).abs() <= tolerance || (wanted.is_nan() && actual.is_nan())
        };
        if wanted.ty() != actual.ty() || !wanted.to_f32().iter().zip(actual.to_f32().iter()).all(is_close) {
            return Err(format!("the values differ between\n{source}and\n{graph}"));
        }
    }
    Ok((graph, done))
}

fn run(graph: &Graph, inputs: &[Tensor]) -> Vec<Tensor> {
    Program::new(graph, Kernels::Reference).unwrap().session().run(inputs).unwrap()
}

fn transposed(tensors: Vec<Tensor>, permutations: &[Option<Vec<usize>>]) -> Vec<Tensor> {
    let transpose = |(tensor, permutation): (Tensor, &Option<Vec<usize>>)| {
        let Some(permutation) = permutation.clone() else { return tensor };
        let op = Op::Transpose { permutation };
        evaluate(&op, &[&tensor], &[&infer(&op, &[tensor.ty()]).unwrap()[0]]).unwrap().remove(0)
    };
    tensors.into_iter().zip_eq(permutations).map(transpose).collect()
}
