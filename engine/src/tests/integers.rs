//! That the arithmetic is the runtimes' own is shown end to end, against the runtimes.

use quantize_graph::{
    Activation, Binary, DType, Granularity, Op, Padding, Quantization, Tensor, TensorType, Unary, Window,
};

use super::{Random, output_types, run_fast, run_plain};
use crate::integer::Products;
use crate::kernel::{Task, run_once};
use crate::linear::IntegerWinograd;
use crate::{Kernels, Operand};

impl Random {
    fn levels(&mut self, dtype: DType, shape: &[usize], quantization: Quantization) -> Tensor {
        let (ty, (least, greatest)) = (TensorType::quantized(dtype, shape, quantization), dtype.limits());
        let (least, greatest) = (least.max(-40_000), greatest.min(40_000));
        let count = ty.elements();
        Tensor::from_i64(ty, (0..count).map(|_| least + self.below((greatest - least + 1) as usize) as i64))
    }

    /// Parameters under which the levels span about `spread` on each side of zero.
    fn affine(&mut self, dtype: DType, spread: f32) -> Quantization {
        let zero = if dtype == DType::I8 { self.below(100) as i32 - 50 } else { 0 };
        Quantization::per_tensor(spread * (1.5 + self.float() / 2.0) / dtype.limits().1 as f32, zero)
    }

    fn activations(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        let quantization = self.affine(dtype, 1.0);
        self.levels(dtype, shape, quantization)
    }
}

/// What every fast kernel of a product gives, which must be what the plain sums do.
fn exact_product(op: &Op, inputs: &[&Tensor], output: &TensorType, kernels: Kernels) -> Tensor {
    let (operands, outputs): (Vec<_>, _) = (inputs.iter().map(|&input| Operand::Constant(input)).collect(), [output]);
    let task = Task::new(op, &operands, &outputs, kernels);
    let expected = run_once(&Products::of(&task).unwrap().plan_plain(&task), inputs, &outputs).unwrap().remove(0);
    assert!(run_fast(op, inputs, output, kernels).iter().all(|actual| *actual == expected), "{op:?} of {inputs:?}");
    expected
}

fn check_random_product(random: &mut Random, op: Op, shapes: &[Vec<usize>]) {
    let dtype = random.pick(&[DType::I8, DType::I8, DType::I16]);
    let mut inputs = vec![random.activations(dtype, &shapes[0])];
    if let Some(axis) = op.weight_axis() {
        let stored = random.pick(&[DType::I8, DType::I8, DType::I4]);
        let scales = (0..shapes[2][0]).map(|_| random.affine(stored, 0.3).scales[0]).collect();
        inputs.push(random.levels(stored, &shapes[1], Quantization::symmetric(scales, Granularity::Channel(axis))));
        let bias = if dtype == DType::I8 { DType::I32 } else { DType::I64 };
        inputs.push(random.levels(bias, &shapes[2], Quantization::per_tensor(1.0, 0)));
    } else {
        inputs.push(random.activations(dtype, &shapes[1]));
    }
    let inputs: Vec<_> = inputs.iter().collect();
    let output = TensorType::quantized(dtype, output_types(&op, &inputs).remove(0).shape, random.affine(dtype, 6.0));

    let expected = exact_product(&op, &inputs, &output, random.pick(&[Kernels::Reference, Kernels::Micro]));

    // The multiplier of int16 has 15 bits, which is worth one more step.
    let real = crate::plain::evaluate(&op, &inputs, &[&output]).unwrap().remove(0).to_i64();
    let error = real.iter().zip(expected.to_i64()).map(|(real, level)| (real - level).abs()).max();
    assert!(error <= Some(dtype.size() as i64), "{op:?} of {inputs:?} is {error:?} steps off");
}

#[test]
fn products_equal_the_plain_sums_and_are_near_the_real_ones() {
    let random = &mut Random(1);
    for _ in 0..400 {
        let (op, shapes) = random.product();
        check_random_product(random, op, &shapes);
    }
}

fn convolution(padding: Padding) -> Op {
    Op::Conv2d { window: Window::new([1, 1], padding), activation: Activation::None }
}

#[test]
fn so_do_convolutions_that_are_large_enough_for_winograd() {
    let random = &mut Random(4);
    for _ in 0..16 {
        let [depth, units] = [(); 2].map(|()| random.pick(&[32, 34, 41, 48]));
        let x = vec![random.pick(&[1, 2]), 9 + random.below(9), 9 + random.below(9), depth];
        let op = convolution(random.pick(&[Padding::Same, Padding::Valid]));
        check_random_product(random, op, &[x, vec![units, 3, 3, depth], vec![units]]);
    }
}

#[test]
fn the_largest_sums_do_not_overflow_in_winograd() {
    let filled = |dtype, shape: &[usize], zero, level| {
        let ty = TensorType::quantized(dtype, shape, Quantization::per_tensor(1.0, zero));
        Tensor::from_i64(ty, std::iter::repeat_n(level, shape.iter().product()))
    };
    // Four times the sum just fits in 32 bits at the first depth, and does not at the second.
    for (depth, fits) in [(916, true), (918, false)] {
        let (op, x) = (convolution(Padding::Same), filled(DType::I8, &[1, 7, 7, depth], -128, 127));
        let (weights, bias) = (filled(DType::I8, &[16, 3, 3, depth], -128, 127), filled(DType::I32, &[16], 0, 0));
        let output = TensorType::quantized(DType::I8, [1, 7, 7, 16], Quantization::per_tensor(1e7, 0));
        let levels = exact_product(&op, &[&x, &weights, &bias], &output, Kernels::Reference);
        assert_eq!(levels.to_i64().into_iter().max(), Some(54));

        let (operands, outputs) = ([&x, &weights, &bias].map(Operand::Constant), [&output]);
        let task = Task::new(&op, &operands, &outputs, Kernels::Reference);
        assert_eq!(IntegerWinograd::new(&task, &vec![255; weights.elements()], &[0; 16]).unwrap().is_some(), fits);
    }
}

#[test]
fn arithmetic_is_the_same_on_every_instruction_set_and_near_the_real_result() {
    let random = &mut Random(3);
    for _ in 0..200 {
        let (op, dtype) =
            (Op::binary(random.pick(&[Binary::Add, Binary::Sub, Binary::Mul])), random.pick(&[DType::I8, DType::I16]));
        let inputs = random.broadcasting().map(|shape| random.activations(dtype, &shape));
        let inputs = inputs.each_ref();
        let output =
            TensorType::quantized(dtype, output_types(&op, &inputs).remove(0).shape, random.affine(dtype, 2.0));
        let results = run_fast(&op, &inputs, &output, Kernels::Reference);
        assert!(results.iter().all(|result| *result == results[0]), "{op:?} of {inputs:?}");
        let real = crate::plain::evaluate(&op, &inputs, &[&output]).unwrap().remove(0).to_i64();
        assert!(
            real.iter().zip(results[0].to_i64()).all(|(real, level)| (real - level).abs() <= 1),
            "{op:?} of {inputs:?}"
        );
    }
}

#[test]
fn an_op_with_no_exact_kernel_computes_on_real_numbers() {
    let (x, op) = (Random(2).activations(DType::I8, &[300]), Op::Unary(Unary::Sin));
    let expected = Tensor::quantize(x.ty().clone(), &x.to_f32().iter().map(|x| x.sin()).collect::<Vec<_>>());
    assert_eq!(run_plain(&op, &[&x]).unwrap()[0], expected);
    assert!(run_fast(&op, &[&x], x.ty(), Kernels::Reference).iter().all(|actual| *actual == expected));
}
