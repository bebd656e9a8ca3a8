use quantize_graph::{Activation, Build, Graph, Op, Padding, Tensor, TensorType, Window};

use super::{Budget, Problem, Rows, as_tensor, by_output};

const CHANNELS: usize = 11;
const IMAGE: [usize; 4] = [1, 12, 12, CHANNELS];
const BUDGET: Budget = Budget {
    samples: 24,
    activation_bytes: usize::MAX,
    rows: (4096, 4096),
    rows_per_unknown: 1,
    patch_elements: usize::MAX,
    block: None,
};

/// The largest error that regression leaves in weights that start as a `share` of the true ones, given what those make.
fn error_of_regression(op: Op, shape: [usize; 4], outputs: usize, share: f32, budget: &Budget) -> f32 {
    let mut random = fastrand::Rng::with_seed(1);
    let mut noise =
        |shape: [usize; 4]| Tensor::new(shape, (0..shape.iter().product()).map(|_| random.f32() - 0.3).collect());
    let (weights, bias) = (noise(shape), Tensor::vector(vec![0.0f32; outputs]));
    let inputs: Vec<_> = (0..budget.samples).map(|_| noise(IMAGE)).collect();
    let mut graph = Graph::new();
    let x = graph.add_input("x", TensorType::f32(IMAGE)).unwrap();
    let operands = [x, graph.add_constant(weights.clone()), graph.add_constant(bias.clone())];
    let y = graph.add(op.clone(), &operands).unwrap();

    let rows = Rows::choose(&graph, graph.producer(y).unwrap(), inputs.len(), budget);
    let targets = |(sample, input)| {
        let results = quantize_engine::evaluate(&op, &[input, &weights, &bias], &[graph.ty(y)]).unwrap();
        rows.outputs_of(sample, &results[0].to_f32())
    };
    let start = by_output(&rows.layout, &Vec::from_iter(weights.to_f32().iter().map(|weight| share * weight)));
    let problem =
        Problem::new(&rows, &inputs, inputs.iter().enumerate().flat_map(targets).collect(), start, &bias.to_f32());
    let blocks = problem.regress(384);
    let found = as_tensor(&rows.layout, blocks.iter().map(|block| (block, block.weights.as_ref())), |weight| weight);
    found.iter().zip(&*weights.to_f32()).map(|(found, weight)| (found - weight).abs()).fold(0.0, f32::max)
}

#[test]
fn regression_finds_the_weights_that_made_the_targets() {
    let (window, activation) = (Window::new([1, 1], Padding::Same), Activation::None);
    let (dense, depthwise) = (Op::Conv2d { window, activation }, Op::DepthwiseConv2d { window, activation });
    for (op, shape, outputs) in [
        (&dense, [70, 3, 3, CHANNELS], 70),
        (&depthwise, [1, 3, 3, CHANNELS], CHANNELS),
        (&depthwise, [1, 5, 2, CHANNELS], CHANNELS),
        (&depthwise, [1, 3, 3, 2 * CHANNELS], 2 * CHANNELS),
    ] {
        let error = error_of_regression(op.clone(), shape, outputs, 0.0, &BUDGET);
        assert!(error < 0.01, "{op:?} with weights of {shape:?} is {error} off");
    }
}

#[test]
fn the_slope_is_restored_from_fewer_rows_than_unknowns() {
    let op = Op::Conv2d { window: Window::new([1, 1], Padding::Same), activation: Activation::None };
    let error = error_of_regression(op, [8, 3, 3, CHANNELS], 8, 0.9, &Budget { rows: (24, 24), ..BUDGET });
    assert!(error < 1e-4, "{error}");
}
