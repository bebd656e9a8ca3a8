use quantize_graph::{Activation, Binary, Op, Padding, Pool, Reduction, Resize, Tensor, Unary, Window};

use super::{Random, run_fast, run_plain};
use crate::Kernels;

/// The fast kernel agrees with the plain one, also on where a NaN in the first operand ends up.
#[track_caller]
fn check(random: &mut Random, op: &Op, inputs: &[Tensor], tolerance: f32) {
    let mut spoiled = inputs[0].to_f32().into_owned();
    let at = random.below(spoiled.len());
    spoiled[at] = f32::NAN;
    for x in [inputs[0].clone(), Tensor::new(inputs[0].shape(), spoiled)] {
        let inputs: Vec<_> = [&x].into_iter().chain(&inputs[1..]).collect();
        let expected = run_plain(op, &inputs).unwrap().remove(0);
        for actual in run_fast(op, &inputs, expected.ty(), Kernels::Reference) {
            for (at, (a, e)) in actual.to_f32().iter().zip(expected.to_f32().iter()).enumerate() {
                let agrees = a == e || (a - e).abs() <= tolerance * (1.0 + e.abs()) || (a.is_nan() && e.is_nan());
                assert!(agrees, "{op:?} of {inputs:?}: element {at} is {a}, not {e}");
            }
        }
    }
}

#[test]
fn products_match_the_plain_kernel() {
    let random = &mut Random(1);
    for _ in 0..500 {
        let (op, shapes) = random.product();
        let inputs: Vec<_> = shapes.iter().map(|shape| random.floats(shape, 1.0)).collect();
        check(random, &op, &inputs, 1e-4);
    }
}

#[test]
fn weights_larger_than_the_cache_match_the_plain_kernel() {
    let random = &mut Random(2);
    let inputs = [&[7, 1500][..], &[203, 1500], &[203]].map(|shape| random.floats(shape, 1.0));
    check(random, &Op::FullyConnected { activation: Activation::Relu6 }, &inputs, 1e-4);
}

#[test]
fn large_three_by_three_convolutions_match_the_plain_kernel() {
    let random = &mut Random(7);
    for _ in 0..12 {
        let window = Window::new([1, 1], random.pick(&[Padding::Same, Padding::Valid]));
        let op = Op::Conv2d { window, activation: random.pick(&[Activation::None, Activation::Relu6]) };
        let (depth, units) = random.pick(&[(32, 32), (17, 65), (70, 16), (40, 33)]);
        let x = [random.pick(&[1, 2]), 15 + random.below(12), 15 + random.below(12), depth];
        let inputs = [&x[..], &[units, 3, 3, depth], &[units]].map(|shape| random.floats(shape, 1.0));
        let expected = run_plain(&op, &inputs.each_ref()).unwrap().remove(0);
        for actual in run_fast(&op, &inputs.each_ref(), expected.ty(), Kernels::Reference) {
            let errors =
                actual.to_f32().iter().zip(&*expected.to_f32()).map(|(a, e)| (a - e).abs()).collect::<Vec<_>>();
            assert!(errors.iter().all(|&error| error < 1e-4), "{op:?} of {x:?}");
        }
    }
}

#[test]
fn pools_and_resizes_match_the_plain_kernel() {
    let random = &mut Random(3);
    for _ in 0..200 {
        let window = random.window(&[1]);
        let (size, [height, width]) = random.kernel_and_image(&window);
        let shape = [2, height, width, random.channels()];
        let x = [random.floats(&shape, 2.0)];
        let (kind, activation) =
            (random.pick(&[Pool::Max, Pool::Average]), random.pick(&[Activation::None, Activation::Relu]));
        check(random, &Op::Pool { kind, size, window, activation }, &x, 1e-6);
        let (align_corners, half_pixel_centers) = random.pick(&[(false, false), (true, false), (false, true)]);
        let size = [1 + random.below(15), 1 + random.below(15)];
        check(random, &Op::Resize { kind: Resize::Bilinear, size, align_corners, half_pixel_centers }, &x, 1e-6);
    }
}

#[test]
fn reductions_match_the_plain_kernel() {
    let random = &mut Random(4);
    for _ in 0..100 {
        let kind = random.pick(&[Reduction::Mean, Reduction::Sum, Reduction::Max, Reduction::Min]);
        let axes = random.pick(&[vec![1, 2], vec![3], vec![0], vec![2, 3], vec![0, 1, 2, 3]]);
        let shape = [2, 3, 4, random.channels()];
        let x = [random.floats(&shape, 1.0)];
        check(random, &Op::Reduce { kind, axes, keep_dims: false }, &x, 1e-5);
    }
}

#[test]
fn activations_match_the_plain_kernel() {
    use Unary::*;
    let random = &mut Random(5);
    let kinds =
        [Abs, Neg, Square, Sqrt, Rsqrt, Exp, Log, Logistic, Tanh, Elu, HardSwish, Gelu, GeluTanh, LeakyRelu(0.1)];
    let others = [Op::Clamp { min: -1.0, max: 2.0 }, Op::Softmax { beta: 1.0 }, Op::Softmax { beta: 0.5 }];
    for op in kinds.map(Op::Unary).into_iter().chain(others) {
        for (length, spread) in [(1, 1.0), (7, 5.0), (1001, 5.0), (50, 200.0)] {
            let x = [random.floats(&[3, length], spread)];
            check(random, &op, &x, 2e-6);
        }
    }
}

#[test]
fn arithmetic_broadcasts_as_the_plain_kernel_does() {
    use Binary::*;
    let random = &mut Random(6);
    for _ in 0..300 {
        let op = Op::binary(random.pick(&[Add, Sub, Mul, Div, Maximum, Minimum, SquaredDifference, PRelu, FloorMod]));
        let op = op.with_activation(random.pick(&[Activation::None, Activation::Relu6])).unwrap_or(op);
        let inputs = random.broadcasting().map(|shape| random.floats(&shape, 5.0));
        check(random, &op, &inputs, 0.0);
    }
}
