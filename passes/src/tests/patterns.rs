use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use quantize_graph::Binary::{Add, Div, Maximum, Mul, Pow, SquaredDifference, Sub};
use quantize_graph::{Build, Comparison, Op, Reduction, Result, Unary, ValueId};

use super::net::{Net, SAME};
use super::{Case, PassOptions, check_cases};

/// `x · (1 + erf(x / divisor)) / 2`.
fn erf_gate(net: &mut Net, divisor: f64) -> Result<ValueId> {
    let x = net.image();
    let erf = net.chain(x, &[(Div, divisor)]).and_then(|y| net.unary(Unary::Erf, y))?;
    let y = net.chain(erf, &[(Add, 1.0)]).and_then(|gate| net.binary(Mul, x, gate))?;
    net.chain(y, &[(Mul, 0.5)])
}

fn hard_sigmoid(net: &mut Net, x: ValueId, slope: f64) -> Result<ValueId> {
    net.chain(x, &[(Mul, slope), (Add, 0.5)]).and_then(|y| net.clamp(y, 0.0, 1.0))
}

const ACTIVATIONS: &[Case] = &[
    ("GELU with erf", "GELU", |net| erf_gate(net, SQRT_2)),
    ("GELU with erfc", "GELU", |net| {
        let x = net.image();
        let erf = net.chain(x, &[(Mul, -FRAC_1_SQRT_2)]).and_then(|y| net.unary(Unary::Erf, y))?;
        let (one, half) = (net.number(1.0, x), net.chain(x, &[(Mul, 0.5)])?);
        net.binary(Sub, one, erf).and_then(|erfc| net.binary(Mul, half, erfc))
    }),
    ("GELU with tanh", "GELU", |net| {
        let x = net.image();
        let sum = net.chain(x, &[(Pow, 3.0), (Mul, 0.044715)]).and_then(|cube| net.binary(Add, x, cube))?;
        let tanh = net.chain(sum, &[(Mul, 0.797_884_56)]).and_then(|y| net.unary(Unary::Tanh, y))?;
        net.chain(tanh, &[(Add, 1.0), (Mul, 0.5)]).and_then(|gate| net.binary(Mul, gate, x))
    }),
    ("another width is no GELU", "MUL MUL MUL MUL ADD MUL ADD MUL ADD MUL ADD MUL ADD MUL TANH ADD MUL MUL", |net| {
        erf_gate(net, 1.4)
    }),
    ("hard-swish with relu6", "HARD_SWISH", |net| {
        let x = net.image();
        let gate = net.chain(x, &[(Add, 3.0)]).and_then(|y| net.clamp(y, 0.0, 6.0))?;
        net.binary(Mul, x, gate).and_then(|y| net.chain(y, &[(Div, 6.0)]))
    }),
    ("hard-swish with a hard-sigmoid", "HARD_SWISH", |net| {
        let x = net.image();
        hard_sigmoid(net, x, 1.0 / 6.0).and_then(|gate| net.binary(Mul, x, gate))
    }),
    ("a hard-sigmoid gate enters the layers around it", "CONV_2D MUL CONV_2D", |net| {
        let (gate, x) = (net.features().and_then(|y| hard_sigmoid(net, y, 0.25))?, net.image());
        net.binary(Mul, x, gate).and_then(|y| net.conv(y, 3, SAME))
    }),
    ("PReLU with abs", "PRELU", |net| {
        let x = net.image();
        let below = net.unary(Unary::Abs, x).and_then(|abs| net.binary(Sub, x, abs))?;
        let below = net.with_constant(Mul, below, &[4]).and_then(|y| net.chain(y, &[(Mul, 0.5)]))?;
        net.relu(x).and_then(|above| net.binary(Add, above, below))
    }),
    ("PReLU with two relus", "PRELU", |net| {
        let x = net.image();
        let below =
            net.unary(Unary::Neg, x).and_then(|y| net.relu(y)).and_then(|y| net.with_constant(Mul, y, &[4, 4, 4]))?;
        net.relu(x).and_then(|above| net.binary(Sub, above, below))
    }),
    ("leaky ReLU with a maximum", "LEAKY_RELU", |net| {
        let x = net.image();
        net.chain(x, &[(Mul, 0.25)]).and_then(|y| net.binary(Maximum, y, x))
    }),
    ("a slope above 1 makes it none", "MUL MAXIMUM", |net| {
        let x = net.image();
        net.chain(x, &[(Mul, 2.0)]).and_then(|y| net.binary(Maximum, y, x))
    }),
    ("leaky ReLU with a select", "LEAKY_RELU", |net| {
        let x = net.image();
        let (zero, leak) = (net.number(0.0, x), net.chain(x, &[(Mul, 0.25)])?);
        net.add(Op::Compare(Comparison::Less), &[x, zero]).and_then(|below| net.add(Op::Select, &[below, leak, x]))
    }),
];

fn focus(net: &mut Net, corners: [[usize; 2]; 4]) -> Result<ValueId> {
    let x = net.input(&[1, 8, 8, 2]);
    let part = |[row, column]: [usize; 2]| {
        net.add(Op::Slice { begin: vec![0, row, column, 0], size: vec![1, 4, 4, 2], step: vec![1, 2, 2, 1] }, &[x])
    };
    let parts = corners.into_iter().map(part).collect::<Result<Vec<_>>>()?;
    net.concat(&parts, 3)
}

fn mean(net: &mut Net, x: ValueId) -> Result<ValueId> {
    net.reduce(Reduction::Mean, x, &[3], true)
}

const LAYER_NORM: &str = "MEAN SUB MUL MEAN ADD RSQRT MUL FULLY_CONNECTED";

const COMPOSITES: &[Case] = &[
    ("layer norm as PyTorch spells it", LAYER_NORM, |net| {
        let x = net.image();
        let centred = mean(net, x).and_then(|mean| net.binary(Sub, x, mean))?;
        let variance = net.chain(centred, &[(Pow, 2.0)]).and_then(|squares| mean(net, squares))?;
        let y = net.chain(variance, &[(Add, 1e-5), (Pow, 0.5)]).and_then(|root| net.binary(Div, centred, root))?;
        let y = net.with_constant(Mul, y, &[4]).and_then(|y| net.with_constant(Add, y, &[4]))?;
        net.dense(y, 2)
    }),
    ("layer norm as TensorFlow spells it", LAYER_NORM, |net| {
        let (x, offset) = (net.image(), net.weights(&[4]));
        let centre = mean(net, x)?;
        let variance = net.binary(SquaredDifference, x, centre).and_then(|squares| mean(net, squares))?;
        let factor = net.chain(variance, &[(Add, 1e-5), (Pow, -0.5)]).and_then(|y| net.with_constant(Mul, y, &[4]))?;
        let shift = net.binary(Mul, centre, factor).and_then(|product| net.binary(Sub, offset, product))?;
        let y = net.binary(Mul, x, factor).and_then(|y| net.binary(Add, y, shift))?;
        net.dense(y, 2)
    }),
    ("layer norm as Keras spells it", LAYER_NORM, |net| {
        let (x, offset) = (net.image(), net.weights(&[4]));
        let centre = mean(net, x)?;
        let mean_square = net.unary(Unary::Square, x).and_then(|squares| mean(net, squares))?;
        let variance = net.unary(Unary::Square, centre).and_then(|square| net.binary(Sub, mean_square, square))?;
        let factor = net.chain(variance, &[(Add, 1e-3), (Pow, -0.5)]).and_then(|y| net.with_constant(Mul, y, &[4]))?;
        let shift = net.unary(Unary::Neg, centre).and_then(|y| net.binary(Mul, y, factor))?;
        let (scaled, shift) = (net.binary(Mul, x, factor)?, net.binary(Add, shift, offset)?);
        net.binary(Add, scaled, shift).and_then(|y| net.dense(y, 2))
    }),
    ("upsampling as Keras spells it", "RESIZE_NEAREST_NEIGHBOR", |net| {
        let x = net.image();
        let y = net
            .reshape(x, &[1, 4, 1, 4, 4])
            .and_then(|y| net.add(Op::Tile { multiples: vec![1, 1, 3, 1, 1] }, &[y]))?;
        let y = net
            .reshape(y, &[1, 12, 4, 1, 4])
            .and_then(|y| net.add(Op::Tile { multiples: vec![1, 1, 1, 2, 1] }, &[y]))?;
        net.reshape(y, &[1, 12, 8, 4])
    }),
    ("a squared difference", "SQUARED_DIFFERENCE", |net| {
        let (a, b) = (net.image(), net.image());
        net.binary(Sub, a, b).and_then(|y| net.unary(Unary::Square, y))
    }),
    ("L2 normalization", "L2_NORMALIZATION", |net| {
        let x = net.image();
        let sum = net.binary(Mul, x, x).and_then(|squares| net.reduce(Reduction::Sum, squares, &[3], true))?;
        net.chain(sum, &[(Pow, 0.5), (Maximum, 1e-6)]).and_then(|norm| net.binary(Div, x, norm))
    }),
    ("softmax", "SOFTMAX", |net| {
        let x = net.image();
        let shifted = net.reduce(Reduction::Max, x, &[3], true).and_then(|max| net.binary(Sub, x, max))?;
        let powers = net.unary(Unary::Exp, shifted)?;
        net.reduce(Reduction::Sum, powers, &[3], true).and_then(|sum| net.binary(Div, powers, sum))
    }),
    ("a focus enters its convolution", "CONV_2D", |net| {
        focus(net, [[0, 0], [1, 0], [0, 1], [1, 1]]).and_then(|y| net.conv(y, 3, SAME))
    }),
    ("or is SpaceToDepth", "SPACE_TO_DEPTH", |net| focus(net, [[0, 0], [0, 1], [1, 0], [1, 1]])),
];

#[test]
fn activations() {
    insta::assert_snapshot!(check_cases(ACTIVATIONS, &PassOptions::default()));
}

#[test]
fn composites() {
    insta::assert_snapshot!(check_cases(COMPOSITES, &PassOptions::default()));
}
