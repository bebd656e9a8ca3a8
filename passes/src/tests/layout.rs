use quantize_graph::Binary::{Add, Mul};
use quantize_graph::{Build, DType, Op, Reduction, Unary};

use super::net::{Net, TO_NCHW, TO_NHWC};
use super::{Case, PassOptions, check_cases, op_names, simplified};

fn channels_last() -> PassOptions {
    PassOptions { channels_last: true, ..PassOptions::default() }
}

const CASES: &[Case] = &[
    ("a residual block, joined and flattened", "CONV_2D CONV_2D ADD CONCATENATION RESHAPE FULLY_CONNECTED", |net| {
        let a = net.features_nchw().and_then(|y| net.batch_norm(y, 1)).and_then(|y| net.relu(y))?;
        let sum = net.conv_nchw(a).and_then(|b| net.binary(Add, a, b))?;
        let y = net.concat(&[a, sum], 1).and_then(|y| net.reshape(y, &[1, 128]))?;
        net.dense(y, 3)
    }),
    ("squeeze and excite", "CONV_2D MEAN CONV_2D LOGISTIC MUL", |net| {
        let y = net.features_nchw()?;
        let gate = net.reduce(Reduction::Mean, y, &[2, 3], true).and_then(|mean| net.conv_nchw(mean))?;
        net.unary(Unary::Logistic, gate).and_then(|gate| net.binary(Mul, y, gate))
    }),
    ("an operand of lower rank", "CONV_2D RESHAPE MUL", |net| {
        let (y, mask) = (net.features_nchw()?, net.input(&[4, 4]));
        net.binary(Mul, y, mask)
    }),
    ("a softmax over the channels", "CONV_2D SOFTMAX", |net| {
        let y = net.features_nchw().and_then(|y| net.transpose(y, TO_NHWC))?;
        net.add(Op::Softmax { beta: 1.0 }, &[y]).and_then(|y| net.transpose(y, TO_NCHW))
    }),
    ("an arg-max over the channels", "CONV_2D ARG_MAX", |net| {
        net.features_nchw().and_then(|y| net.add(Op::ArgMax { axis: 1, dtype: DType::I64 }, &[y]))
    }),
    ("a channel shuffle is one transpose", "CONV_2D RESHAPE TRANSPOSE RESHAPE CONV_2D", |net| {
        let y = net.features_nchw().and_then(|y| net.reshape(y, &[1, 2, 2, 4, 4]))?;
        let y = net.transpose(y, &[0, 2, 1, 3, 4]).and_then(|y| net.reshape(y, &[1, 4, 4, 4]))?;
        net.conv_nchw(y)
    }),
    ("detection heads", "CONV_2D RESHAPE CONV_2D RESHAPE CONCATENATION", |net| {
        let mut head = || net.features_nchw().and_then(|y| net.reshape(y, &[1, 4, 16]));
        let heads = [head()?, head()?];
        net.concat(&heads, 2).and_then(|y| net.transpose(y, &[0, 2, 1]))
    }),
    ("a dense layer that makes an image", "FULLY_CONNECTED RESHAPE CONV_2D", |net| {
        let x = net.input(&[2, 3]);
        let y = net.dense(x, 64).and_then(|y| net.reshape(y, &[2, 4, 4, 4]))?;
        net.conv_nchw(y)
    }),
    ("a matrix product takes a flag", "BATCH_MATMUL", |net| {
        let (a, b) = (net.image(), net.image());
        net.transpose(b, &[0, 1, 3, 2]).and_then(|b| net.matmul(a, b))
    }),
    ("a tensor plus its own transpose", "TANH TRANSPOSE ADD", |net| {
        let x = net.input(&[4, 4]);
        let y = net.unary(Unary::Tanh, x)?;
        net.transpose(y, &[1, 0]).and_then(|turned| net.binary(Add, y, turned))
    }),
];

#[test]
fn transposes() {
    insta::assert_snapshot!(check_cases(CASES, &channels_last()));
}

#[test]
fn a_shuffle_net_keeps_one_transpose_for_each_shuffle() {
    let source = Net::build(0, |net| {
        let mut y = net.features_nchw()?;
        for _ in 0..3 {
            let halves = net.split(y, 1, &[2, 2])?;
            y = net.conv_nchw(halves[1]).and_then(|branch| net.concat(&[halves[0], branch], 1))?;
            y = net.reshape(y, &[1, 2, 2, 4, 4]).and_then(|y| net.transpose(y, &[0, 2, 1, 3, 4]))?;
            y = net.reshape(y, &[1, 4, 4, 4])?;
        }
        net.conv_nchw(y)
    });
    let (graph, _) = simplified(&source, &channels_last()).unwrap();
    assert_eq!(op_names(&graph).matches("TRANSPOSE").count(), 3, "{graph}");
}

#[test]
fn the_interface_stays_unless_asked() {
    let (graph, done) = simplified(&Net::build(0, Net::features_nchw), &PassOptions::default()).unwrap();
    assert_eq!(op_names(&graph), "TRANSPOSE CONV_2D TRANSPOSE");
    assert_eq!((done.input_permutations, done.output_permutations), (vec![None], vec![None]));
}

#[test]
fn only_channels_first_images_turn() {
    let source = Net::build(0, |net| {
        let (already_last, no_image) = (net.image(), net.image());
        let y = net.transpose(already_last, TO_NCHW).and_then(|x| net.conv_nchw(x))?;
        let turned = net.transpose(no_image, TO_NHWC)?;
        net.output(turned);
        let residual = net.image();
        net.binary(Add, y, residual)
    });
    let (_, done) = simplified(&source, &channels_last()).unwrap();
    assert_eq!(done.input_permutations, [None, None, Some(TO_NHWC.to_vec())]);
    assert_eq!(done.output_permutations, [None, Some(TO_NHWC.to_vec())]);
}

#[test]
fn the_result_of_a_pixel_shuffle_is_an_image() {
    let source = Net::build(0, |net| {
        let y = net.features_nchw().and_then(|y| net.reshape(y, &[1, 1, 2, 2, 4, 4]))?;
        net.transpose(y, &[0, 1, 4, 2, 5, 3]).and_then(|y| net.reshape(y, &[1, 1, 8, 8]))
    });
    let (graph, _) = simplified(&source, &channels_last()).unwrap();
    assert_eq!(graph.shape(graph.outputs()[0].value), [1, 8, 8, 1]);
}
