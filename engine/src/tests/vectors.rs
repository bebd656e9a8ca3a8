use quantize_graph::{DType, Grid, Op, Quantization, Tensor, TensorType};

use super::{Random, processors, run_fast, run_plain};
use crate::Kernels;
use crate::simd::Processor;
use crate::vector::{dequantize, extremes, fake_quantize, quantize};

#[test]
fn extremes_are_found_for_any_number_of_channels() {
    let random = &mut Random(1);
    for (channels, rows) in itertools::iproduct!([1, 3, 8, 21, 63, 64, 65, 200], [0, 1, 9, 700]) {
        let data = random.floats(&[rows, channels], 1.0).to_f32().into_owned();
        let column = |channel| data.iter().copied().skip(channel).step_by(channels);
        let expected: (Vec<_>, Vec<_>) =
            (0..channels).map(|at| (column(at).fold(-0.9, f32::min), column(at).fold(0.1, f32::max))).unzip();
        for processor in processors() {
            let (mut min, mut max) = (vec![-0.9; channels], vec![0.1; channels]);
            assert!(extremes(processor, &data, &mut min, &mut max));
            assert_eq!((&min, &max), (&expected.0, &expected.1));
            for flaw in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().filter(|_| rows > 0) {
                let mut flawed = data.clone();
                flawed[random.below(data.len())] = flaw;
                assert!(!extremes(processor, &flawed, &mut min, &mut max));
            }
        }
    }
}

#[test]
fn ties_round_away_from_zero_and_extremes_saturate() {
    let mut data = [0.25, -0.25, 0.75, 0.249_999_99, 1e30, f32::NEG_INFINITY].repeat(9);
    let (mut levels, mut real) = (vec![0; data.len()], vec![0.0; data.len()]);
    quantize::<i8>(Processor::best(), &data, (0.5, 3), &mut levels);
    assert_eq!(levels, [4, 2, 5, 3, 127, -128].repeat(9));
    dequantize(Processor::best(), &levels, (0.5, 3), &mut real);
    assert_eq!(real, [0.5, -0.5, 1.0, 0.0, 62.0, -65.5].repeat(9));
    fake_quantize(&mut data, 0.5, 3, (-128, 127));
    assert_eq!(data, real);
}

#[test]
fn rounding_ops_match_the_plain_kernel() {
    let x = Random(2).floats(&[999], 3.0);
    for (dtype, scale, zero) in [(DType::I8, 0.02, -7), (DType::U8, 0.01, 200), (DType::I16, 7e-5, 0)] {
        let quantization = Quantization::per_tensor(scale, zero);
        let levels = Tensor::quantize(TensorType::quantized(dtype, [999], quantization.clone()), &x.to_f32());
        assert!(run_fast(&Op::Quantize, &[&x], levels.ty(), Kernels::Reference).iter().all(|actual| *actual == levels));
        for (op, input) in [(Op::Dequantize, &levels), (Op::FakeQuant(Grid { quantization, levels: (-127, 127) }), &x)]
        {
            let expected = run_plain(&op, &[input]).unwrap().remove(0);
            assert!(run_fast(&op, &[input], x.ty(), Kernels::Reference).iter().all(|actual| *actual == expected));
        }
    }
}
