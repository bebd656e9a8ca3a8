//! Wires stages as a graph. Each op has the checkpoint's name for the module that it is part of.

mod attention;
mod signatures;

pub(crate) use attention::SEQUENCE_AXES;
use attention::Tokens;
use quantize_graph::{
    Activation, Binary, Build, DType, Graph, Op, Reduction, Result, Tensor, TensorType, Trace, Unary, ValueId,
};
pub(crate) use signatures::{cache_names, decode, first_logits, prefill_lengths, signatures};

use crate::stages::{EMBEDDINGS, Stage, name_in};
use crate::weights::{Group, Layer, Rotation, not_finite};
use crate::{Form, LanguageModel};

/// What passes from one stage's float ops to its layers, with a row for each token.
#[derive(Clone, Copy)]
pub(crate) struct Flow<T> {
    pub stream: T,
    pub input: T,
}

pub(crate) struct Network<'m> {
    pub graph: Graph,
    model: &'m LanguageModel,
    rows: usize,
    tokens: Tokens,
    /// What new ops get.
    trace: Trace,
}

impl Build for Network<'_> {
    fn type_of(&self, value: ValueId) -> &TensorType {
        self.graph.ty(value)
    }

    fn constant_of(&self, value: ValueId) -> Option<&Tensor> {
        self.graph.constant(value)
    }

    fn literal(&mut self, tensor: Tensor) -> ValueId {
        self.graph.add_constant(tensor)
    }

    fn add_multi(&mut self, op: Op, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        self.graph.add_node(op, inputs, self.trace.clone())
    }
}

impl<'m> Network<'m> {
    /// For the first `rows` tokens of a text, with no cache.
    pub fn new(model: &'m LanguageModel, rows: usize) -> Self {
        Self { graph: Graph::new(), model, rows, tokens: Tokens::default(), trace: Trace::default() }
    }

    pub fn add_input(&mut self, name: &str, width: usize) -> Result<ValueId> {
        self.graph.add_input(name, TensorType::f32([self.rows, width]))
    }

    /// Adds `outputs`, and drops what none needs.
    pub fn finish<'n>(mut self, outputs: impl IntoIterator<Item = (&'n str, ValueId)>) -> Result<Graph> {
        outputs.into_iter().for_each(|(name, value)| self.graph.add_output(name, value));
        self.graph.prune().map(|()| self.graph)
    }

    fn within(&mut self, name: &str, kind: &str) {
        self.trace = Trace::new(name, kind, Vec::new());
    }

    /// From the input `tokens` to the first stage's layers.
    pub fn embed(&mut self, embeddings: &Group) -> Result<Flow<ValueId>> {
        let tokens = self.graph.add_input("tokens", TensorType::new(DType::I32, [1, self.rows]))?;
        self.within(EMBEDDINGS, "Embedding");
        let table = &embeddings.layers[0];
        let (ids, rows) = (self.first_of(tokens)?, self.literal(table.weights.clone()));
        // XNNPACK would widen the whole table, and has no use for it.
        let mut stream = match table.form {
            Form::Float16 => {
                let halves = self.look_up(rows, ids)?;
                self.add(Op::Dequantize, &[halves])?
            }
            _ => self.add(Op::EmbeddingLookup, &[ids, rows])?,
        };
        if let Some(rotation) = &embeddings.rotation {
            stream = self.hadamard(stream, rotation)?;
            stream = self.scale(stream, rotation.factors.clone())?;
        }
        self.open(stream)
    }

    /// From the embeddings to the first stage's layers.
    pub fn open(&mut self, mut stream: ValueId) -> Result<Flow<ValueId>> {
        if self.model.decoder.family.scales_embeddings {
            stream = self.binary_number(Binary::Mul, stream, (self.model.decoder.width as f64).sqrt())?;
        }
        self.read(Stage::Project(0), stream)
    }

    /// The results of a stage's layers.
    pub fn layers(&mut self, group: &Group, mut input: ValueId) -> Result<Vec<ValueId>> {
        if let Some(rotation) = &group.rotation {
            self.within(&format!("{}.rotation", group.layers[0].name), "Rotation");
            input = self.scale(input, rotation.factors.clone())?;
            input = self.hadamard(input, rotation)?;
        }
        group.layers.iter().map(|layer| self.dense(layer, input)).collect()
    }

    /// From the `results` of the layers of `stage` to those of the next one. The head has no next.
    pub fn advance(&mut self, stage: Stage, stream: ValueId, results: &[ValueId]) -> Result<Flow<ValueId>> {
        let blocks = self.model.decoder.blocks.len();
        match stage {
            Stage::Project(block) => {
                Ok(Flow { stream, input: self.attend(block, [results[0], results[1], results[2]])? })
            }
            Stage::Up(block) => Ok(Flow { stream, input: self.gate(block, results[0], results[1])? }),
            Stage::Attend(block) => self.write(stage, stream, results[0], Stage::Up(block)),
            Stage::Down(block) if block + 1 < blocks => {
                self.write(stage, stream, results[0], Stage::Project(block + 1))
            }
            Stage::Down(_) | Stage::Head => self.write(stage, stream, results[0], Stage::Head),
        }
    }

    pub fn logits(&mut self, head: &Group, input: ValueId) -> Result<ValueId> {
        let logits = self.layers(head, input)?[0];
        let Some(cap) = self.model.decoder.logit_cap else { return Ok(logits) };
        let shrunk = self.binary_number(Binary::Mul, logits, cap.recip())?;
        let bounded = self.unary(Unary::Tanh, shrunk)?;
        self.binary_number(Binary::Mul, bounded, cap)
    }

    fn write(&mut self, stage: Stage, stream: ValueId, result: ValueId, next: Stage) -> Result<Flow<ValueId>> {
        let result = self.normalize(self.model.decoder.norm(stage), result)?;
        self.within("model.residual", "Residual");
        let stream = self.binary(Binary::Add, stream, result)?;
        self.read(next, stream)
    }

    fn read(&mut self, stage: Stage, stream: ValueId) -> Result<Flow<ValueId>> {
        Ok(Flow { stream, input: self.normalize(self.model.decoder.norm(stage), stream)? })
    }

    /// The RMS norm of that name, if there is one, along the last axis.
    fn normalize(&mut self, norm: Option<String>, x: ValueId) -> Result<ValueId> {
        let (Some(norm), decoder) = (norm, &self.model.decoder) else { return Ok(x) };
        let gains: Vec<_> = self.model.checkpoint.weights(&norm).to_vec();
        if !gains.iter().all(|gain| gain.is_finite()) {
            return Err(not_finite(&norm));
        }
        self.within(&norm, "RMSNorm");
        let squares = self.binary(Binary::Mul, x, x)?;
        let mean = self.reduce(Reduction::Mean, squares, &[self.rank_of(x) - 1], true)?;
        let radicand = self.binary_number(Binary::Add, mean, decoder.epsilon)?;
        let factor = self.unary(Unary::Rsqrt, radicand)?;
        let normalized = self.binary(Binary::Mul, x, factor)?;
        self.scale(normalized, gains.into_iter().map(|gain| gain + decoder.family.gain_offset).collect())
    }

    fn gate(&mut self, block: usize, gate: ValueId, up: ValueId) -> Result<ValueId> {
        self.within(&name_in(block, "mlp.act_fn"), "Activation");
        let opened = match self.model.decoder.activation {
            Some(activation) => self.unary(activation, gate)?,
            None => {
                let share = self.unary(Unary::Logistic, gate)?;
                self.binary(Binary::Mul, gate, share)?
            }
        };
        self.binary(Binary::Mul, opened, up)
    }

    fn dense(&mut self, layer: &Layer, x: ValueId) -> Result<ValueId> {
        self.within(&layer.name, "Linear");
        let mut weights = self.literal(layer.weights.clone());
        if matches!(layer.form, Form::Float16 | Form::WeightOnly) {
            weights = self.add(Op::Dequantize, &[weights])?;
        }
        let bias = match &layer.bias {
            Some(bias) => self.literal(bias.clone()),
            None => self.zero_bias(layer.weights.shape()[0]),
        };
        self.add(Op::FullyConnected { activation: Activation::None }, &[x, weights, bias])
    }

    fn hadamard(&mut self, x: ValueId, rotation: &Rotation) -> Result<ValueId> {
        let (shape, elements) = (self.shape_of(x), self.type_of(x).elements());
        let blocks = self.reshape(x, &[elements / rotation.block, rotation.block])?;
        let (matrix, bias) = (self.literal(rotation.matrix()), self.zero_bias(rotation.block));
        let turned = self.add(Op::FullyConnected { activation: Activation::None }, &[blocks, matrix, bias])?;
        self.reshape(turned, &shape)
    }

    fn look_up(&mut self, table: ValueId, indices: ValueId) -> Result<ValueId> {
        self.add(Op::Gather { axis: 0, batch_dims: 0 }, &[table, indices])
    }

    fn first_of(&mut self, rows: ValueId) -> Result<ValueId> {
        let zero = self.literal(Tensor::scalar(0));
        self.look_up(rows, zero)
    }

    fn scale(&mut self, x: ValueId, factors: Vec<f32>) -> Result<ValueId> {
        let factors = self.literal(Tensor::vector(factors));
        self.binary(Binary::Mul, x, factors)
    }
}
