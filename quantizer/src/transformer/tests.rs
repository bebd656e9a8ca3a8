//! Each transform changes a block, and keeps its float function.

use fastrand::Rng;
use quantize_engine::{Kernels, Program};
use quantize_graph::{Activation, Binary, Build, Graph, Op, Reduction, Result, Tensor, TensorType, Unary, ValueId};

use super::Respelling;
use crate::calibration::{Detail, Observer};
use crate::{Settings, Silent, Technique};

const WIDTH: usize = 16;
const HEADS: usize = 2;

fn noise(rng: &mut Rng, count: usize, size: f32) -> Vec<f32> {
    (0..count).map(|_| size * (2.0 * rng.f32() - 1.0)).collect()
}

struct Block {
    graph: Graph,
    rng: Rng,
    tokens: usize,
}

impl Block {
    /// Every thirteenth output is far larger than the others.
    fn dense(&mut self, x: ValueId, outputs: usize) -> Result<ValueId> {
        let inputs = self.graph.shape(x)[2];
        let mut weights = noise(&mut self.rng, outputs * inputs, (inputs as f32).sqrt().recip());
        weights.chunks_mut(inputs).step_by(13).flatten().for_each(|weight| *weight *= 4.0);
        let weights = self.graph.literal(Tensor::new([outputs, inputs], weights));
        let bias = self.graph.literal(Tensor::vector(noise(&mut self.rng, outputs, 1.0)));
        self.graph.add(Op::FullyConnected { activation: Activation::None }, &[x, weights, bias])
    }

    /// Its epsilon is large enough to matter.
    fn norm(&mut self, x: ValueId) -> Result<ValueId> {
        let graph = &mut self.graph;
        let mean = graph.reduce(Reduction::Mean, x, &[2], true)?;
        let centred = graph.binary(Binary::Sub, x, mean)?;
        let squares = graph.binary(Binary::Mul, centred, centred)?;
        let variance = graph.reduce(Reduction::Mean, squares, &[2], true)?;
        let factor = graph.binary_number(Binary::Add, variance, 0.05).and_then(|it| graph.unary(Unary::Rsqrt, it))?;
        graph.binary(Binary::Mul, centred, factor)
    }

    fn attention(&mut self, x: ValueId) -> Result<ValueId> {
        let (joint, tokens) = (self.dense(x, 3 * WIDTH)?, self.tokens);
        let graph = &mut self.graph;
        let mut parts = Vec::new();
        for part in graph.split(joint, 2, &[WIDTH; 3])? {
            let heads = graph.reshape(part, &[1, tokens, HEADS, WIDTH / HEADS])?;
            parts.push(graph.transpose(heads, &[0, 2, 1, 3])?);
        }
        let queries = graph.binary_number(Binary::Mul, parts[0], 0.35)?;
        let scores = graph.add(Op::BatchMatMul { transpose_a: false, transpose_b: true }, &[queries, parts[1]])?;
        let shares = graph.add(Op::Softmax { beta: 1.0 }, &[scores])?;
        let weighted = graph.add(Op::BatchMatMul { transpose_a: false, transpose_b: false }, &[shares, parts[2]])?;
        let joined = graph.transpose(weighted, &[0, 2, 1, 3]).and_then(|it| graph.reshape(it, &[1, tokens, WIDTH]))?;
        self.dense(joined, WIDTH)
    }

    fn build(tokens: usize) -> Result<Graph> {
        let mut block = Self { graph: Graph::new(), rng: Rng::with_seed(0), tokens };
        let x = block.graph.add_input("x", TensorType::f32([1, tokens, WIDTH]))?;
        let attended = block.norm(x).and_then(|it| block.attention(it))?;
        let x = block.graph.binary(Binary::Add, x, attended)?;
        let hidden = block.norm(x).and_then(|it| block.dense(it, 6 * WIDTH))?;
        let fed = block.graph.unary(Unary::Gelu, hidden).and_then(|it| block.dense(it, WIDTH))?;
        let y = block.graph.binary(Binary::Add, x, fed).and_then(|it| block.norm(it))?;
        block.graph.add_output("y", y);
        block.graph.identify_tensors();
        Ok(block.graph)
    }
}

/// The first token is `ratio` times the others.
fn samples(tokens: usize, ratio: f32, seed: u64) -> Vec<Vec<Tensor>> {
    let mut rng = Rng::with_seed(seed);
    let sample = |_| {
        let values = [noise(&mut rng, WIDTH, ratio), noise(&mut rng, (tokens - 1) * WIDTH, 1.0)].concat();
        vec![Tensor::new([1, tokens, WIDTH], values)]
    };
    (0..4).map(sample).collect()
}

/// Respells a block with only those `techniques`, and compares the two on other samples. Gives how often each has `op`.
fn counts_of(op: &str, techniques: &[Technique], tokens: usize, ratio: f32) -> [usize; 2] {
    let (graph, fitting, indices) = (&Block::build(tokens).unwrap(), &samples(tokens, ratio, 1), &[0, 1, 2, 3]);
    let optional = [Technique::HotNeurons, Technique::AttentionBalance, Technique::Equalization];
    let without = optional.into_iter().filter(|it| !techniques.contains(it)).collect();
    let observed = &Observer::new(graph, Detail::Extremes).unwrap().observe(fitting, indices, &Silent).unwrap();
    let settings = &Settings { without, ..Settings::default() };
    let (respelled, steps) =
        Respelling { graph, observed, samples: fitting, indices, settings, is_free: &|_, _| true }.run().unwrap();
    assert_eq!(steps[1..], *techniques);

    for sample in samples(tokens, ratio, 2) {
        let run = |graph| Program::new(graph, Kernels::Reference).unwrap().session().run(&sample).unwrap().remove(0);
        let (wanted, got) = (run(graph), run(&respelled));
        for (wanted, got) in wanted.to_f32().iter().zip(got.to_f32().iter()) {
            assert!((wanted - got).abs() < 2e-4, "{got} is not {wanted}");
        }
    }
    [graph, &respelled].map(|graph| graph.nodes().filter(|node| node.op.name() == op).count())
}

#[test]
fn norms_get_as_many_stages_as_their_tokens_need() {
    assert_eq!(counts_of("RSQRT", &[], 8, 1.0), [3, 3]);
    let [some, more] = [20.0, 300.0].map(|ratio| counts_of("RSQRT", &[], 8, ratio)[1]);
    assert!(3 < some && some < more, "{some} and {more} stages");
}

#[test]
fn hot_neurons_get_two_layers_of_their_own() {
    assert_eq!(counts_of("FULLY_CONNECTED", &[Technique::HotNeurons], 8, 1.0), [4, 6]);
}

#[test]
fn balanced_attention_has_a_layer_for_each_operand() {
    assert_eq!(counts_of("FULLY_CONNECTED", &[Technique::AttentionBalance], 8, 1.0), [4, 6]);
}

#[test]
fn long_rows_are_weighed_twice() {
    assert_eq!(counts_of("BATCH_MATMUL", &[], 130, 1.0), [2, 3]);
}

#[test]
fn each_border_of_the_stream_gets_a_scaler() {
    assert_eq!(counts_of("DEPTHWISE_CONV_2D", &[Technique::Equalization], 8, 1.0), [0, 4]);
}

#[test]
fn the_transforms_hold_together() {
    let all = [Technique::HotNeurons, Technique::AttentionBalance, Technique::Equalization];
    assert_eq!(counts_of("FULLY_CONNECTED", &all, 130, 20.0), [4, 8]);
}
