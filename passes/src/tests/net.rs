//! Shorthands for building graphs with random weights.

use std::ops::{Deref, DerefMut};

use fastrand::Rng;
use quantize_graph::{
    Activation, Binary, Build, DType, Graph, Op, PadMode, Padding, Pool, Result, Tensor, TensorType, ValueId, Window,
};

pub const SAME: Window = Window { stride: [1, 1], dilation: [1, 1], padding: Padding::Same };
pub const VALID: Window = Window { padding: Padding::Valid, ..SAME };
pub const VALID_BY_2: Window = Window { stride: [2, 2], ..VALID };
pub const TO_NHWC: &[usize] = &[0, 2, 3, 1];
pub const TO_NCHW: &[usize] = &[0, 3, 1, 2];

pub struct Net {
    graph: Graph,
    pub rng: Rng,
}

impl Deref for Net {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl DerefMut for Net {
    fn deref_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }
}

impl Net {
    /// The graph whose last output is what `build` returns.
    pub fn build(seed: u64, build: impl FnOnce(&mut Self) -> Result<ValueId>) -> Graph {
        let mut net = Self { graph: Graph::new(), rng: Rng::with_seed(seed) };
        let y = build(&mut net).unwrap();
        net.output(y);
        net.graph
    }

    pub fn typed_input(&mut self, dtype: DType, shape: &[usize]) -> ValueId {
        let name = format!("x{}", self.inputs().len());
        self.add_input(&name, TensorType::new(dtype, shape)).unwrap()
    }

    pub fn input(&mut self, shape: &[usize]) -> ValueId {
        self.typed_input(DType::F32, shape)
    }

    /// An input whose equal sizes would hide a mix-up of axes from shape checks.
    pub fn image(&mut self) -> ValueId {
        self.input(&[1, 4, 4, 4])
    }

    pub fn output(&mut self, value: ValueId) {
        let name = format!("y{}", self.outputs().len());
        self.add_output(&name, value);
    }

    /// Eighths between `least` and 1 more, which keep snapshots short.
    pub fn constant_from(&mut self, least: f32, shape: &[usize]) -> ValueId {
        let values = (0..shape.iter().product()).map(|_| least + f32::from(self.rng.u8(..=8)) / 8.0).collect();
        self.literal(Tensor::new(shape, values))
    }

    pub fn weights(&mut self, shape: &[usize]) -> ValueId {
        self.constant_from(-0.5, shape)
    }

    pub fn channels(&self, x: ValueId) -> usize {
        self.shape(x).last().copied().unwrap_or(1)
    }

    pub fn layer(&mut self, op: Op, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        let (weights, bias) = (self.weights(shape), self.weights(&[shape[op.weight_axis().unwrap()]]));
        self.add(op, &[x, weights, bias])
    }

    /// A square convolution that keeps the number of channels.
    pub fn conv(&mut self, x: ValueId, size: usize, window: Window) -> Result<ValueId> {
        self.layer(conv(window), x, &[self.channels(x), size, size, self.channels(x)])
    }

    /// A new input, convolved.
    pub fn features(&mut self) -> Result<ValueId> {
        let x = self.image();
        self.conv(x, 3, SAME)
    }

    /// A convolution as importers spell it for a channels-first image.
    pub fn conv_nchw(&mut self, x: ValueId) -> Result<ValueId> {
        let x = self.transpose(x, TO_NHWC)?;
        self.conv(x, 3, SAME).and_then(|y| self.transpose(y, TO_NCHW))
    }

    pub fn features_nchw(&mut self) -> Result<ValueId> {
        let x = self.image();
        self.conv_nchw(x)
    }

    pub fn dense(&mut self, x: ValueId, outputs: usize) -> Result<ValueId> {
        self.layer(Op::FullyConnected { activation: Activation::None }, x, &[outputs, self.channels(x)])
    }

    pub fn pool(&mut self, kind: Pool, x: ValueId, size: usize, window: Window) -> Result<ValueId> {
        self.add(Op::Pool { kind, size: [size; 2], window, activation: Activation::None }, &[x])
    }

    pub fn matmul(&mut self, a: ValueId, b: ValueId) -> Result<ValueId> {
        self.add(Op::BatchMatMul { transpose_a: false, transpose_b: false }, &[a, b])
    }

    pub fn batch_norm(&mut self, x: ValueId, axis: usize) -> Result<ValueId> {
        let shape = [self.shape(x)[axis]];
        let [scale, offset, mean] = [0.5, -0.5, -0.5].map(|least| self.constant_from(least, &shape));
        let variance = self.literal(Tensor::new(shape, vec![3.75f32; shape[0]]));
        self.add(Op::BatchNorm { axis, epsilon: 0.25 }, &[x, scale, offset, mean, variance])
    }

    pub fn relu(&mut self, x: ValueId) -> Result<ValueId> {
        self.clamp(x, 0.0, f32::INFINITY)
    }

    /// Pads the height and the width alike.
    pub fn border(&mut self, x: ValueId, sides: [usize; 2], fill: f32) -> Result<ValueId> {
        self.pad(x, &[[0, 0], sides, sides, [0, 0]], PadMode::Constant(fill))
    }

    /// `x` with one number after another on its right.
    pub fn chain(&mut self, x: ValueId, steps: &[(Binary, f64)]) -> Result<ValueId> {
        steps.iter().try_fold(x, |x, &(kind, number)| self.binary_number(kind, x, number))
    }

    /// `x` with a positive constant of `shape` on its right.
    pub fn with_constant(&mut self, kind: Binary, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        let constant = self.constant_from(0.5, shape);
        self.binary(kind, x, constant)
    }
}

pub fn conv(window: Window) -> Op {
    Op::Conv2d { window, activation: Activation::None }
}

pub fn depthwise(window: Window) -> Op {
    Op::DepthwiseConv2d { window, activation: Activation::None }
}
