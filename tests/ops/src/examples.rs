//! Every op that a file can hold, with attributes that differ from each other and from their defaults.

use quantize_graph::{
    Activation, Binary, Comparison, DType, Op, PadMode, Padding, Pool, Reduction, Resize, Unary, Window,
};

use crate::{Example, Operand};

const SAME: Window = Window { stride: [2, 1], dilation: [1, 1], padding: Padding::Same };
const DILATED: Window = Window { stride: [1, 1], dilation: [2, 1], padding: Padding::Valid };

pub fn examples() -> Vec<Example> {
    use {Binary::*, Comparison::*, Reduction::*, Unary::*};
    let data = |shape: &[usize]| Operand::Data(shape.to_vec());
    let weights = |shape: &[usize]| Operand::Constant(shape.to_vec());
    let indices = |shape: &[usize]| Operand::Indices { shape: shape.to_vec(), below: 2 };
    let (image, activation) = (data(&[2, 6, 4, 8]), Activation::Relu6);
    let amounts = vec![[0, 0], [1, 2], [3, 0], [0, 1]];
    let mut single = vec![
        Op::Pool { kind: Pool::Max, size: [3, 2], window: SAME, activation },
        Op::Pool { kind: Pool::Average, size: [3, 2], window: SAME, activation },
        Op::Clamp { min: 0.0, max: f32::INFINITY },
        Op::Clamp { min: 0.0, max: 6.0 },
        Op::Clamp { min: -1.0, max: 1.0 },
        Op::Cast(DType::I32),
        Op::Softmax { beta: 0.5 },
        Op::LogSoftmax,
        Op::L2Normalize,
        Op::LocalResponseNorm { radius: 2, bias: 1.5, alpha: 0.25, beta: 0.75 },
        Op::ArgMax { axis: 1, dtype: DType::I64 },
        Op::ArgMin { axis: 3, dtype: DType::I32 },
        Op::Cumsum { axis: 2, exclusive: true, reverse: false },
        Op::TopK { k: 3 },
        Op::Reshape { shape: vec![12, 32] },
        Op::Transpose { permutation: vec![0, 3, 1, 2] },
        Op::Slice { begin: vec![0, 1, 2, 3], size: vec![1, 2, 2, 4], step: vec![1; 4] },
        Op::Slice { begin: vec![0, 1, 0, 1], size: vec![2, 2, 4, 3], step: vec![1, 3, 1, 2] },
        Op::Reverse { axis: 2 },
        Op::Split { axis: 3, sizes: vec![4, 4] },
        Op::Split { axis: 1, sizes: vec![1, 2, 3] },
        Op::Tile { multiples: vec![1, 2, 1, 3] },
        Op::DepthToSpace { block: 2 },
        Op::SpaceToDepth { block: 2 },
        Op::SpaceToBatch { block: vec![2, 3], padding: vec![[1, 1], [0, 2]] },
        Op::BatchToSpace { block: vec![2, 1], crops: vec![[1, 0], [0, 2]] },
        Op::Resize { kind: Resize::Bilinear, size: [11, 7], align_corners: true, half_pixel_centers: false },
        Op::Resize { kind: Resize::Nearest, size: [7, 9], align_corners: false, half_pixel_centers: true },
        Op::Quantize,
        Op::Dequantize,
    ];
    let modes = [PadMode::Constant(0.0), PadMode::Constant(1.0), PadMode::Reflect, PadMode::Symmetric];
    single.extend(modes.map(|mode| Op::Pad { amounts: amounts.clone(), mode }));
    single.extend([Abs, Neg, Sign, Square, Sqrt, Rsqrt, Exp, Log, Sin, Cos, Floor, Ceil, Round].map(Op::Unary));
    single.extend([Logistic, Tanh, Elu, HardSwish, Gelu, GeluTanh, LeakyRelu(0.3), LogicalNot].map(Op::Unary));
    let reductions = [Mean, Sum, Max, Min, Product, Any, All];
    single.extend(reductions.map(|kind| Op::Reduce { kind, axes: vec![1, 3], keep_dims: kind == Sum }));

    let mut paired = Vec::from([Add, Sub, Mul, Div].map(|kind| Op::Binary { kind, activation }));
    paired.extend([Maximum, Minimum, Pow, SquaredDifference, FloorDiv, FloorMod, Atan2, PRelu].map(Op::binary));
    paired.extend([LogicalAnd, LogicalOr].map(Op::binary));
    paired.extend([Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual].map(Op::Compare));
    paired.push(Op::Concat { axis: 2 });

    let mut cases: Vec<_> = single.into_iter().map(|op| (op, vec![image.clone()])).collect();
    cases.extend(paired.into_iter().map(|op| (op, vec![image.clone(); 2])));
    cases.extend([
        (Op::Conv2d { window: DILATED, activation }, vec![image.clone(), weights(&[6, 3, 2, 4]), weights(&[6])]),
        (Op::Conv2d { window: SAME, activation }, vec![image.clone(), weights(&[6, 3, 2, 8]), weights(&[6])]),
        (
            Op::DepthwiseConv2d { window: DILATED, activation },
            vec![image.clone(), weights(&[1, 3, 2, 16]), weights(&[16])],
        ),
        (
            Op::TransposeConv { window: SAME, size: [11, 4], activation },
            vec![image.clone(), weights(&[5, 3, 2, 8]), weights(&[5])],
        ),
        (Op::FullyConnected { activation }, vec![data(&[2, 8]), weights(&[3, 8]), weights(&[3])]),
        (Op::FullyConnected { activation }, vec![image.clone(), weights(&[3, 8]), weights(&[3])]),
        (Op::BatchMatMul { transpose_a: false, transpose_b: true }, vec![image.clone(), data(&[6, 5, 8])]),
        (Op::Reshape { shape: vec![] }, vec![data(&[1, 1])]),
        (Op::BroadcastTo { shape: vec![3, 2, 4] }, vec![data(&[2, 1])]),
        (Op::Select, vec![Operand::Condition(vec![4, 1]), image.clone(), data(&[8])]),
        // Lengths below 2 would reverse nothing.
        (
            Op::ReverseSequence { axis: 1, batch_axis: 3 },
            vec![image.clone(), Operand::Indices { shape: vec![8], below: 7 }],
        ),
        (Op::Gather { axis: 2, batch_dims: 1 }, vec![image.clone(), indices(&[2, 5])]),
        (Op::UpdateSlice, vec![indices(&[4]), image.clone(), data(&[1, 2, 3, 4])]),
        (Op::Rfft, vec![data(&[3, 1, 16])]),
        (Op::GatherNd, vec![image.clone(), indices(&[5, 2])]),
        (Op::EmbeddingLookup, vec![indices(&[5]), weights(&[7, 4])]),
        (Op::ScatterNd { shape: vec![5, 4] }, vec![indices(&[3, 1]), data(&[3, 4])]),
        (Op::OneHot { depth: 5, axis: 1 }, vec![indices(&[2, 3]), data(&[]), data(&[])]),
    ]);
    cases.into_iter().map(|(op, operands)| Example { op, operands }).collect()
}
