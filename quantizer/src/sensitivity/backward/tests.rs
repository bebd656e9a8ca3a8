//! Each adjoint against the difference that a small step of the input makes.

use quantize_engine::{Kernels, Program};
use quantize_graph::{
    Activation, Binary, Build, DType, Graph, Op, Padding, Reduction, Resize, Result, Tensor, TensorType, Unary,
    ValueId, Window,
};

use super::{Activations, Backward};

const SHAPE: [usize; 4] = [1, 6, 6, 4];

fn random(shape: &[usize]) -> Tensor {
    let mut random = fastrand::Rng::with_seed(shape.iter().product::<usize>() as u64);
    Tensor::new(shape, (0..shape.iter().product()).map(|_| random.f32() * 2.0 - 1.0).collect())
}

#[track_caller]
fn check(build: impl FnOnce(&mut Graph, ValueId) -> Result<ValueId>) {
    let mut graph = Graph::new();
    let x = graph.add_input("x", TensorType::f32(SHAPE)).unwrap();
    let y = build(&mut graph, x).unwrap();
    graph.add_output("y", y);
    check_at(&graph, &random(&SHAPE));
}

#[track_caller]
fn check_at(graph: &Graph, input: &Tensor) {
    let (program, y) = (Program::new(graph, Kernels::Reference).unwrap(), graph.outputs()[0].value);
    let seed: Vec<_> = random(graph.shape(y)).to_f32().iter().rev().copied().collect();

    let (mut activations, mut gradient) = (Activations::new(graph), Vec::new());
    program
        .session()
        .run_observed(std::slice::from_ref(input), &mut |value, data| activations.record(value, data))
        .unwrap();
    // The input's is the last.
    Backward::new(graph).run(&activations, vec![(y, seed.clone())], |_, found| gradient = found.to_vec()).unwrap();

    let sum_with = |at: usize, step: f32| {
        let mut values = input.to_f32().into_owned();
        values[at] += step;
        let output = program.session().run(&[Tensor::new(input.shape(), values)]).unwrap().remove(0);
        output.to_f32().iter().zip(&seed).map(|(value, seed)| f64::from(value * seed)).sum::<f64>()
    };
    let expected: Vec<_> = (0..input.elements()).map(|at| (sum_with(at, 2e-4) - sum_with(at, -2e-4)) / 4e-4).collect();
    let error: f64 = expected.iter().zip(&gradient).map(|(expected, &got)| (expected - f64::from(got)).powi(2)).sum();
    let signal: f64 = expected.iter().map(|slope| slope * slope).sum();
    assert!(gradient.len() == expected.len() && error < 1e-3 * signal, "an error of {error} in {signal}, for\n{graph}");
}

#[test]
fn layers() {
    let (activation, same) = (Activation::Relu, Window::new([1, 1], Padding::Same));
    let windows = [
        same,
        Window { dilation: [2, 1], ..same },
        Window::new([2, 1], Padding::Same),
        Window::new([1, 1], Padding::Valid),
    ];
    let mut layers = vec![
        (Op::FullyConnected { activation }, vec![3, 4]),
        (
            Op::TransposeConv { window: Window::new([2, 2], Padding::Same), size: [12, 12], activation },
            vec![3, 3, 3, 4],
        ),
    ];
    for window in windows {
        let shapes = [[5, 3, 3, 4], [5, 1, 1, 4], [5, 2, 3, 4], [6, 3, 3, 2], [4, 3, 3, 1], [4, 1, 1, 1]];
        layers.extend(shapes.map(|shape| (Op::Conv2d { window, activation }, shape.to_vec())));
        layers.extend([4, 8].map(|outputs| (Op::DepthwiseConv2d { window, activation }, vec![1, 3, 3, outputs])));
    }
    for (op, shape) in layers {
        check(|graph, x| {
            let constants =
                [random(&shape), random(&[shape[op.weight_axis().unwrap()]])].map(|tensor| graph.literal(tensor));
            graph.add(op, &[x, constants[0], constants[1]])
        });
    }
}

/// A curve's adjoint is a secant over 1% of its operand, and curves have their kinks at whole numbers.
fn away_from_kinks(x: &Tensor) -> Tensor {
    let moved = |&value: &f32| if (value - value.round()).abs() < 0.05 { value.round() + 0.1 } else { value };
    Tensor::new(x.shape(), x.to_f32().iter().map(moved).collect())
}

/// An op without an adjoint passes no gradient on, and is left out here.
#[test]
fn the_example_of_each_op() {
    let mut checked = 0;
    for example in quantize_op_examples::examples() {
        let Ok(case) = example.case(DType::F32) else { continue };
        // A step function has no slope, and a bilinear resize takes the nearest pixel's.
        let is_rough = example.op.rounds_to_whole()
            || matches!(example.op, Op::Unary(Unary::Sign) | Op::Resize { kind: Resize::Bilinear, .. });
        let position = example.op.data_operands(case.operands.len()).start;
        let mut graph = Graph::new();
        let x = graph.add_input("x", case.operands[position].ty().clone()).unwrap();
        let mut operands: Vec<_> = case.operands.iter().map(|tensor| graph.literal(tensor.clone())).collect();
        operands[position] = x;
        let y = graph.add(example.op.clone(), &operands).unwrap();
        graph.add_output("y", y);
        if !is_rough && Backward::new(&graph).dead_ends().next().is_none() {
            let is_curve = matches!(example.op, Op::Unary(_) | Op::Clamp { .. });
            check_at(
                &graph,
                &if is_curve { away_from_kinks(&case.operands[position]) } else { case.operands[position].clone() },
            );
            checked += 1;
        }
    }
    assert!(checked > 55, "{checked}");
}

#[test]
fn ops_of_two_operands() {
    for kind in [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Maximum, Binary::SquaredDifference] {
        check(|graph, x| {
            let mean = graph.reduce(Reduction::Mean, x, &[1, 2], true)?;
            let other = graph.binary_number(Binary::Add, mean, 0.7)?;
            graph.binary(kind, x, other)
        });
    }
    check(|graph, x| {
        let parts = graph.split(x, 3, &[1, 3])?;
        graph.concat(&[parts[1], x, parts[0]], 3)
    });
    for (transpose_a, transpose_b) in [(false, false), (false, true), (true, false), (true, true)] {
        check(|graph, x| {
            let (stack, one) = (graph.reshape(x, &[4, 6, 6])?, graph.reshape(x, &[2, 2, 6, 6])?);
            let one = graph.reduce(Reduction::Sum, one, &[0, 1], false)?;
            graph.add(Op::BatchMatMul { transpose_a, transpose_b }, &[stack, one])
        });
    }
}
