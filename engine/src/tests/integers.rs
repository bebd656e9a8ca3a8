//! That the arithmetic is the runtimes' own is shown end to end, against the runtimes.

use quantize_graph::{Binary, DType, Granularity, Op, Quantization, Tensor, TensorType, Unary};

use super::{Random, output_types, run_fast, run_plain};
use crate::integer::Products;
use crate::kernel::{Task, run_once};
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

#[test]
fn products_equal_the_plain_sums_and_are_near_the_real_ones() {
    let random = &mut Random(1);
    for _ in 0..400 {
        let ((op, shapes), dtype) = (random.product(), random.pick(&[DType::I8, DType::I8, DType::I16]));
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
        let output =
            TensorType::quantized(dtype, output_types(&op, &inputs).remove(0).shape, random.affine(dtype, 6.0));

        let kernels = random.pick(&[Kernels::Reference, Kernels::Micro]);
        let (operands, outputs): (Vec<_>, _) =
            (inputs.iter().map(|&input| Operand::Constant(input)).collect(), [&output]);
        let task = Task::new(&op, &operands, &outputs, kernels);
        let expected = run_once(&Products::of(&task).unwrap().plan_plain(&task), &inputs, &outputs).unwrap().remove(0);
        assert!(
            run_fast(&op, &inputs, &output, kernels).iter().all(|actual| *actual == expected),
            "{op:?} of {inputs:?}"
        );

        // The multiplier of int16 has 15 bits, which is worth one more step.
        let real = crate::plain::evaluate(&op, &inputs, &outputs).unwrap().remove(0).to_i64();
        let error = real.iter().zip(expected.to_i64()).map(|(real, level)| (real - level).abs()).max();
        assert!(error <= Some(dtype.size() as i64), "{op:?} of {inputs:?} is {error:?} steps off");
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
