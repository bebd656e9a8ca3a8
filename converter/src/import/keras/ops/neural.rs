//! Activation functions and image ops.

use quantize_graph::{Build, Op, Pool, Result, Unary, ValueId};

use crate::import::keras::call::Call;
use crate::import::keras::kind::Kind;
use crate::import::keras::layers::activation::{elu, leaky_relu, nonlinearity, rectify, softmax};
use crate::import::keras::layers::image::{Image, pool};
use crate::import::keras::layers::normalization::unit_norm_with_floor;

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["ops.Relu", "ops.ReLU", "tf.nn.relu"], rectify),
    Kind::new(&["ops.LeakyRelu", "tf.nn.leaky_relu"], |call| call.input().and_then(|x| leaky_relu(call, x, 0.2))),
    Kind::new(&["ops.Elu", "tf.nn.elu"], |call| call.input().and_then(|x| elu(call, x))),
    Kind::new(&["ops.Relu6", "tf.nn.relu6"], |call| named(call, "relu6")),
    Kind::new(&["ops.Sigmoid", "tf.math.sigmoid"], |call| named(call, "sigmoid")),
    Kind::new(&["ops.Silu", "tf.nn.silu"], silu),
    Kind::new(&["ops.Selu", "tf.nn.selu"], |call| named(call, "selu")),
    Kind::new(&["ops.Softplus", "tf.math.softplus"], |call| named(call, "softplus")),
    Kind::new(&["ops.LogSigmoid", "tf.math.log_sigmoid"], |call| named(call, "log_sigmoid")),
    Kind::new(&["ops.Softsign", "tf.nn.softsign"], |call| named(call, "softsign")),
    Kind::new(&["ops.HardSigmoid"], |call| named(call, "hard_sigmoid")),
    Kind::new(&["ops.HardSilu"], |call| named(call, "hard_silu")),
    Kind::new(&["ops.HardTanh"], |call| named(call, "hard_tanh")),
    Kind::new(&["ops.Gelu", "tf.nn.gelu"], gelu),
    Kind::new(&["ops.Softmax", "tf.nn.softmax"], |call| {
        call.input().and_then(|x| softmax(call, x, Op::Softmax { beta: 1.0 }))
    }),
    Kind::new(&["ops.LogSoftmax", "tf.nn.log_softmax"], |call| {
        call.input().and_then(|x| softmax(call, x, Op::LogSoftmax))
    }),
    Kind::new(&["ops.Normalize", "tf.math.l2_normalize"], normalize),
    Kind::new(&["ops.MaxPool"], |call| pool(call, Pool::Max)),
    Kind::new(&["ops.AveragePool"], |call| pool(call, Pool::Average)),
    Kind::new(&["ops.DepthToSpace", "tf.nn.depth_to_space"], |call| blocks(call, |block| Op::DepthToSpace { block })),
    Kind::new(&["ops.SpaceToDepth", "tf.nn.space_to_depth"], |call| blocks(call, |block| Op::SpaceToDepth { block })),
];

fn named(call: &mut Call, name: &str) -> Result<ValueId> {
    let x = call.input()?;
    nonlinearity(call, name).expect("the table names known functions").apply(call, x)
}

fn silu(call: &mut Call) -> Result<ValueId> {
    if call.number_or("beta", 1.0)? == 1.0 { named(call, "silu") } else { Err(call.refusal("beta")) }
}

fn gelu(call: &mut Call) -> Result<ValueId> {
    let x = call.input()?;
    call.unary(if call.flag("approximate", !call.is_tensorflow_function())? { Unary::GeluTanh } else { Unary::Gelu }, x)
}

fn normalize(call: &mut Call) -> Result<ValueId> {
    if call.integer_or("order", 2)? != 2 {
        return Err(call.refusal("order"));
    }
    // TensorFlow's epsilon bounds the sum of squares, and that of Keras 3 the norm.
    let least_norm = if call.is_tensorflow_function() {
        call.number_or("epsilon", 1e-12)?.sqrt()
    } else {
        call.number_or("epsilon", 1e-7)?
    };
    unit_norm_with_floor(call, least_norm as f32)
}

fn blocks(call: &mut Call, op: fn(usize) -> Op) -> Result<ValueId> {
    // Frameworks disagree on the order of the depth when the channels come first.
    if call.is_channels_first()? {
        return Err(call.refusal("data_format"));
    }
    call.keep_type()?;
    Image::apply(call, |call, image| call.add(op(call.size("block_size")?), &[image.value]))
}
