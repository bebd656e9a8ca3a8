use quantize_graph::Binary::{Add, Div, Maximum, Minimum, Mul, Sub};
use quantize_graph::{Activation, Build, Grid, Op, Pool, Quantization, Reduction, Result, Tensor, Unary, ValueId};

use super::net::{Net, SAME, VALID, VALID_BY_2, conv, depthwise};
use super::{Case, PassOptions, check_cases, simplified};

fn eighths() -> Grid {
    Grid { quantization: Quantization::per_tensor(0.125, 0), levels: (-127, 127) }
}

const SCALES: &[Case] = &[
    ("batch norm and relu6 enter a convolution", "CONV_2D", |net| {
        let y = net.features().and_then(|y| net.batch_norm(y, 3))?;
        net.clamp(y, 0.0, 6.0)
    }),
    ("and a depthwise one with a multiplier", "DEPTHWISE_CONV_2D", |net| {
        let x = net.image();
        net.layer(depthwise(SAME), x, &[1, 3, 3, 8]).and_then(|y| net.batch_norm(y, 3))
    }),
    ("and a transposed one", "TRANSPOSE_CONV", |net| {
        let (x, op) =
            (net.image(), Op::TransposeConv { window: VALID_BY_2, size: [8, 8], activation: Activation::None });
        net.layer(op, x, &[4, 2, 2, 4]).and_then(|y| net.batch_norm(y, 3)).and_then(|y| net.relu(y))
    }),
    ("and a one-dimensional one, through its reshape", "CONV_2D RESHAPE", |net| {
        let x = net.input(&[1, 1, 4, 4]);
        let y = net.conv(x, 3, SAME).and_then(|y| net.reshape(y, &[1, 4, 4]))?;
        net.batch_norm(y, 2).and_then(|y| net.relu(y))
    }),
    ("a product with a constant is a dense layer", "FULLY_CONNECTED", |net| {
        let (x, matrix) = (net.input(&[1, 4, 4]), net.weights(&[4, 4]));
        net.matmul(x, matrix).and_then(|y| net.with_constant(Add, y, &[4]))
    }),
    ("a scale along the height stays", "CONV_2D MUL", |net| {
        net.features().and_then(|y| net.with_constant(Mul, y, &[4, 1, 1]))
    }),
    ("a result that is also an output keeps its layer", "CONV_2D MUL", |net| {
        let y = net.features()?;
        net.output(y);
        net.with_constant(Mul, y, &[4])
    }),
    ("nothing crosses a learned rounding", "FAKE_QUANT MUL FAKE_QUANT CONV_2D", |net| {
        let x = net.image();
        let y = net.add(Op::FakeQuant(eighths()), &[x]).and_then(|y| net.chain(y, &[(Mul, 3.0)]))?;
        net.add(Op::FakeQuant(eighths()), &[y]).and_then(|y| net.conv(y, 1, VALID))
    }),
    ("a chain of constants is two ops", "MUL ADD", |net| {
        let x = net.image();
        net.chain(x, &[(Sub, 1.0), (Div, 4.0), (Add, 2.0), (Mul, 3.0), (Sub, 0.5)])
    }),
    ("a quotient that is rounded stays exact", "DIV FLOOR", |net| {
        let x = net.image();
        net.chain(x, &[(Div, 41.0)]).and_then(|y| net.unary(Unary::Floor, y))
    }),
    ("a batch norm before a grouped convolution enters it", "CONV_2D", |net| {
        let x = net.image();
        net.batch_norm(x, 3).and_then(|y| net.layer(conv(VALID), y, &[6, 1, 1, 2]))
    }),
    ("but not one whose many weights share a few values", "MUL ADD CONV_2D", |net| {
        let x = net.image();
        net.batch_norm(x, 3).and_then(|y| net.layer(conv(VALID), y, &[6, 3, 3, 2]))
    }),
    ("a shift before padding stays", "ADD CONV_2D", |net| {
        let x = net.image();
        net.chain(x, &[(Mul, 0.5), (Sub, 1.0)]).and_then(|y| net.conv(y, 3, SAME))
    }),
    ("very uneven scales stay out of the next weights", "MUL FULLY_CONNECTED", |net| {
        let (x, scales) = (net.input(&[1, 2]), net.literal(Tensor::vector(vec![1.0f32, 1e-3])));
        net.binary(Mul, x, scales).and_then(|y| net.dense(y, 2))
    }),
    ("a batch norm crosses a mean into a dense layer", "MEAN FULLY_CONNECTED", |net| {
        let x = net.image();
        let y = net.batch_norm(x, 3).and_then(|y| net.reduce(Reduction::Mean, y, &[1, 2], false))?;
        net.dense(y, 2)
    }),
    ("a batch norm and relu after a concatenation enter its parts", "CONV_2D CONV_2D CONCATENATION", |net| {
        let parts = [net.features()?, net.features()?];
        net.concat(&parts, 3).and_then(|y| net.batch_norm(y, 3)).and_then(|y| net.relu(y))
    }),
    ("a bias for each head enters the projection", "FULLY_CONNECTED RESHAPE", |net| {
        let x = net.input(&[1, 4, 4]);
        let y = net.reshape(x, &[4, 4]).and_then(|y| net.dense(y, 16)).and_then(|y| net.reshape(y, &[1, 4, 4, 4]))?;
        net.with_constant(Add, y, &[4, 4])
    }),
    ("attention's scale enters the query", "FULLY_CONNECTED BATCH_MATMUL", |net| {
        let x = net.input(&[1, 4, 4]);
        net.dense(x, 4).and_then(|query| net.matmul(query, x)).and_then(|y| net.chain(y, &[(Div, 2.0)]))
    }),
];

const CLAMPS: &[Case] = &[
    ("a maximum and a minimum are relu6", "CONV_2D", |net| {
        net.features().and_then(|y| net.chain(y, &[(Maximum, 0.0), (Minimum, 6.0)]))
    }),
    ("a residual sum takes its relu", "ADD", |net| {
        let (a, b) = (net.image(), net.image());
        net.binary(Add, a, b).and_then(|y| net.relu(y))
    }),
    ("a relu moves ahead of a max pool", "CONV_2D MAX_POOL_2D", |net| {
        net.features().and_then(|y| net.pool(Pool::Max, y, 2, VALID_BY_2)).and_then(|y| net.relu(y))
    }),
    ("but not of an average pool", "CONV_2D AVERAGE_POOL_2D", |net| {
        net.features().and_then(|y| net.pool(Pool::Average, y, 2, VALID_BY_2)).and_then(|y| net.relu(y))
    }),
    ("nor of a concatenation with a part that cannot take it", "CONV_2D CONCATENATION RELU", |net| {
        let parts = [net.features()?, net.image()];
        net.concat(&parts, 3).and_then(|y| net.relu(y))
    }),
    ("a relu of a sigmoid goes", "LOGISTIC", |net| {
        let x = net.image();
        net.unary(Unary::Logistic, x).and_then(|y| net.relu(y))
    }),
];

fn padded_conv(net: &mut Net, size: usize, sides: [usize; 2]) -> Result<ValueId> {
    let x = net.input(&[1, size, size, 2]);
    net.border(x, sides, 0.0).and_then(|y| net.conv(y, 3, VALID_BY_2))
}

const WINDOWS: &[Case] = &[
    ("padding 1 of an odd size is SAME", "CONV_2D", |net| padded_conv(net, 7, [1, 1])),
    ("padding 1 of an even size is not", "PAD CONV_2D", |net| padded_conv(net, 8, [1, 1])),
    ("padding after an even size is", "CONV_2D", |net| padded_conv(net, 8, [0, 1])),
    ("a max pool ignores minus infinity", "MAX_POOL_2D", |net| {
        let x = net.image();
        net.border(x, [1, 1], f32::NEG_INFINITY).and_then(|y| net.pool(Pool::Max, y, 3, VALID))
    }),
    ("zeros may win a max pool", "PAD MAX_POOL_2D", |net| {
        let x = net.image();
        net.border(x, [1, 1], 0.0).and_then(|y| net.pool(Pool::Max, y, 3, VALID))
    }),
    ("but not after a relu", "CONV_2D MAX_POOL_2D", |net| {
        let y = net.features().and_then(|y| net.relu(y))?;
        net.border(y, [1, 1], 0.0).and_then(|y| net.pool(Pool::Max, y, 3, VALID))
    }),
    ("where they stand in for minus infinity", "CONV_2D PAD MAX_POOL_2D", |net| {
        let y = net.features().and_then(|y| net.relu(y))?;
        net.border(y, [1, 1], f32::NEG_INFINITY).and_then(|y| net.pool(Pool::Max, y, 3, VALID_BY_2))
    }),
    ("zeros count towards an average", "PAD AVERAGE_POOL_2D", |net| {
        let x = net.image();
        net.border(x, [1, 1], 0.0).and_then(|y| net.pool(Pool::Average, y, 3, VALID))
    }),
    ("a global average pool is a mean", "MEAN", |net| {
        let x = net.image();
        net.pool(Pool::Average, x, 4, VALID).and_then(|y| net.reshape(y, &[1, 4]))
    }),
    ("a group for each channel is depthwise", "DEPTHWISE_CONV_2D", |net| {
        let x = net.image();
        net.layer(conv(SAME), x, &[8, 3, 3, 1])
    }),
    ("space to batch around an odd size is dilation", "CONV_2D", |net| {
        let x = net.input(&[1, 7, 7, 2]);
        let y = net.add(Op::SpaceToBatch { block: vec![2, 2], padding: vec![[2, 3]; 2] }, &[x])?;
        let y = net.conv(y, 3, VALID).and_then(|y| net.batch_norm(y, 3))?;
        net.add(Op::BatchToSpace { block: vec![2, 2], crops: vec![[0, 1]; 2] }, &[y]).and_then(|y| net.relu(y))
    }),
    ("also when causal and one-dimensional", "RESHAPE PAD CONV_2D RESHAPE", |net| {
        let x = net.input(&[1, 7, 2]);
        let y = net.add(Op::SpaceToBatch { block: vec![2], padding: vec![[4, 1]] }, &[x])?;
        let y = net.reshape(y, &[2, 1, 6, 2]).and_then(|y| net.layer(conv(VALID), y, &[2, 1, 3, 2]))?;
        let y = net.reshape(y, &[2, 4, 2]).and_then(|y| net.with_constant(Add, y, &[2]))?;
        net.add(Op::BatchToSpace { block: vec![2], crops: vec![[0, 1]] }, &[y])
    }),
];

#[test]
fn scales() {
    insta::assert_snapshot!(check_cases(SCALES, &PassOptions::default()));
}

#[test]
fn clamps() {
    insta::assert_snapshot!(check_cases(CLAMPS, &PassOptions::default()));
}

#[test]
fn windows() {
    insta::assert_snapshot!(check_cases(WINDOWS, &PassOptions::default()));
}

#[test]
fn a_learned_grid_scales_with_its_weights() {
    let source = Net::build(0, |net| {
        let (x, weights, scales) =
            (net.input(&[1, 3]), net.weights(&[3, 2]), net.literal(Tensor::vector(vec![2.0f32, -4.0])));
        let weights = net.add(Op::FakeQuant(eighths()), &[weights])?;
        net.matmul(x, weights).and_then(|y| net.binary(Mul, y, scales))
    });
    let (graph, _) = simplified(&source, &PassOptions::default()).unwrap();
    let weights = graph.constant(graph.nodes().next().unwrap().input(1)).unwrap();
    assert_eq!(weights.grid().unwrap().quantization.scales, [0.25, 0.5]);
}
