//! The plain and the data-moving kernels, on cases small enough to work out by hand.

use quantize_graph::{
    Activation, Binary, DType, ErrorKind, Granularity, Op, PadMode, Padding, Pool, Quantization, Reduction, Resize,
    Tensor, TensorType, Window,
};

use super::run_plain;

fn integers(shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::new(shape, values.to_vec())
}

/// 1, 2, 3 and so on.
fn ramp(shape: &[usize]) -> Tensor {
    Tensor::new(shape, (1..=shape.iter().product()).map(|value| value as f32).collect())
}

#[track_caller]
fn gives(op: Op, inputs: &[&Tensor], expected: &[i64]) {
    let outputs = run_plain(&op, inputs).unwrap();
    assert_eq!(outputs.iter().flat_map(Tensor::to_i64).collect::<Vec<_>>(), expected, "{op:?}");
}

#[test]
fn strided_views_are_copied() {
    let x = &ramp(&[2, 3]);
    gives(Op::Transpose { permutation: vec![1, 0] }, &[x], &[1, 4, 2, 5, 3, 6]);
    gives(Op::Slice { begin: vec![1, 0], size: vec![1, 2], step: vec![1, 2] }, &[x], &[4, 6]);
    gives(Op::Reverse { axis: 1 }, &[x], &[3, 2, 1, 6, 5, 4]);
    gives(Op::Tile { multiples: vec![1, 2] }, &[x], &[1, 2, 3, 1, 2, 3, 4, 5, 6, 4, 5, 6]);
    gives(Op::BroadcastTo { shape: vec![2, 2, 2] }, &[&ramp(&[2, 1])], &[1, 1, 2, 2, 1, 1, 2, 2]);
    gives(Op::Concat { axis: 1 }, &[x, &ramp(&[2, 0]), &ramp(&[2, 1])], &[1, 2, 3, 1, 4, 5, 6, 2]);
    gives(Op::Split { axis: 1, sizes: vec![0, 1, 2] }, &[x], &[1, 4, 2, 3, 5, 6]);
    gives(Op::DepthToSpace { block: 2 }, &[&ramp(&[1, 1, 2, 4])], &[1, 2, 5, 6, 3, 4, 7, 8]);
    gives(Op::SpaceToDepth { block: 2 }, &[&ramp(&[1, 2, 4, 1])], &[1, 2, 5, 6, 3, 4, 7, 8]);
}

#[test]
fn a_transposition_larger_than_a_tile_moves_every_element() {
    let expected = itertools::iproduct!(0..70, 0..3, 0..45).map(|(c, b, a)| 1 + (a * 3 + b) * 70 + c);
    gives(Op::Transpose { permutation: vec![2, 1, 0] }, &[&ramp(&[45, 3, 70])], &expected.collect::<Vec<_>>());
}

#[test]
fn padding_fills_or_mirrors() {
    let pad = |mode| Op::Pad { amounts: vec![[0, 0], [2, 1]], mode };
    gives(pad(PadMode::Constant(9.0)), &[&ramp(&[1, 3])], &[9, 9, 1, 2, 3, 9]);
    gives(pad(PadMode::Reflect), &[&ramp(&[1, 3])], &[3, 2, 1, 2, 3, 2]);
    gives(pad(PadMode::Symmetric), &[&ramp(&[1, 3])], &[2, 1, 1, 2, 3, 3]);
    let levels = Tensor::quantize(TensorType::quantized(DType::I8, [1, 1], Quantization::per_tensor(0.5, -3)), &[1.0]);
    gives(pad(PadMode::Constant(0.0)), &[&levels], &[-3, -3, -1, -3]);
}

#[test]
fn blocks_move_between_space_and_batch() {
    let (block, margins) = (vec![2, 2], vec![[0, 0], [1, 0]]);
    let to_batch = Op::SpaceToBatch { block: block.clone(), padding: margins.clone() };
    let batched = [0, 2, 0, 8, 1, 3, 7, 9, 0, 5, 0, 11, 4, 6, 10, 12];
    gives(to_batch, &[&ramp(&[2, 2, 3, 1])], &batched);
    gives(Op::BatchToSpace { block, crops: margins }, &[&integers(&[8, 1, 2, 1], &batched)], &Vec::from_iter(1..=12));
}

#[test]
fn indices_pick_and_place() {
    let (x, at) = (&ramp(&[2, 3]), &integers(&[2, 1], &[1, 0]));
    gives(Op::Gather { axis: 1, batch_dims: 0 }, &[x, at], &[2, 1, 5, 4]);
    gives(Op::Gather { axis: 1, batch_dims: 1 }, &[x, at], &[2, 4]);
    gives(Op::GatherNd, &[x, at], &[4, 5, 6, 1, 2, 3]);
    gives(Op::ScatterNd { shape: vec![2, 3] }, &[&integers(&[2, 1], &[1, 1]), x], &[0, 0, 0, 5, 7, 9]);
    let (on, off) = (&Tensor::scalar(7), &Tensor::scalar(1));
    gives(Op::OneHot { depth: 2, axis: 0 }, &[&integers(&[3], &[1, -1, 0]), on, off], &[1, 1, 7, 7, 1, 1]);
    let condition = Tensor::from_i64(TensorType::new(DType::Bool, [3]), [1, 0, 1]);
    gives(Op::Select, &[&condition, x, &Tensor::scalar(0.0_f32)], &[1, 0, 3, 4, 0, 6]);
    let rows = Quantization::symmetric(vec![1.0, 10.0], Granularity::Channel(0));
    let table = Tensor::from_i64(TensorType::quantized(DType::I4, [2, 2], rows), [1, 2, -3, 4]);
    gives(Op::EmbeddingLookup, &[&Tensor::vector(vec![1, 0]), &table], &[-30, 40, 1, 2]);
}

#[test]
fn integers_are_exact_and_round_as_the_frameworks_do() {
    let (a, b) = (&integers(&[3], &[-7, 7, (1 << 60) + 1]), &integers(&[3], &[2, -2, 1]));
    gives(Op::binary(Binary::Div), &[a, b], &[-3, -3, (1 << 60) + 1]);
    gives(Op::binary(Binary::FloorDiv), &[a, b], &[-4, -4, (1 << 60) + 1]);
    gives(Op::binary(Binary::FloorMod), &[a, b], &[1, -1, 0]);
    gives(Op::Cast(DType::U8), &[a], &[249, 7, 1]);
    gives(Op::Cast(DType::I32), &[&Tensor::vector(vec![-1.7_f32, 2.9])], &[-1, 2]);
}

#[test]
fn bad_indices_and_divisors_are_errors() {
    let x = &integers(&[2], &[5, 6]);
    let gather = Op::Gather { axis: 0, batch_dims: 0 };
    for (op, second) in
        [(&gather, 2), (&gather, -1), (&Op::binary(Binary::FloorMod), 0), (&Op::binary(Binary::Pow), -1)]
    {
        assert_eq!(run_plain(op, &[x, &integers(&[], &[second])]).unwrap_err().kind, ErrorKind::Data);
    }
}

#[test]
fn axes_are_reduced_and_ranked() {
    let reduce = |kind, axes: &[usize]| Op::Reduce { kind, axes: axes.to_vec(), keep_dims: false };
    gives(reduce(Reduction::Sum, &[0, 2]), &[&ramp(&[2, 2, 2])], &[14, 22]);
    gives(reduce(Reduction::Product, &[1]), &[&ramp(&[2, 0])], &[1, 1]);
    let x = &integers(&[4], &[3, 9, 9, 1]);
    gives(Op::ArgMax { axis: 0, dtype: DType::I32 }, &[x], &[1]);
    gives(Op::TopK { k: 3 }, &[x], &[9, 9, 3, 1, 2, 0]);
    gives(Op::Cumsum { axis: 0, exclusive: true, reverse: true }, &[x], &[19, 10, 1, 0]);
}

#[test]
fn windows_slide_as_in_tensorflow() {
    let (row, zero, activation) = (&ramp(&[1, 1, 4, 1]), &Tensor::vector(vec![0.0_f32]), Activation::None);
    let (taps, window) = (&Tensor::new([1, 1, 3, 1], vec![1.0_f32, 10.0, 100.0]), Window::new([1, 2], Padding::Same));
    gives(Op::Conv2d { window, activation }, &[row, taps, zero], &[321, 43]);
    gives(
        Op::TransposeConv { window, size: [1, 4], activation },
        &[&ramp(&[1, 1, 2, 1]), taps, zero],
        &[1, 10, 102, 20],
    );
    let even = &Tensor::new([1, 1, 4, 1], vec![2.0_f32, 4.0, 6.0, 8.0]);
    gives(Op::Pool { kind: Pool::Average, size: [1, 3], window, activation }, &[even], &[4, 7]);
    let resize = |kind, size| Op::Resize { kind, size: [1, size], align_corners: false, half_pixel_centers: true };
    gives(resize(Resize::Bilinear, 2), &[even], &[3, 7]);
    gives(resize(Resize::Nearest, 3), &[even], &[2, 6, 8]);
}
