//! A decoder as a row of stages, and the names that a checkpoint has for their tensors.

use crate::config::Decoder;

pub(crate) const EMBEDDINGS: &str = "model.embed_tokens";
pub(crate) const HEAD: &str = "lm_head";
pub(crate) const LAST_NORM: &str = "model.norm";

/// The dense layers that read the same input, after the float ops that make it. Each has the number of its block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    /// A norm, and the layers that make queries, keys and values.
    Project(usize),
    /// Attention, and the layer that joins its heads.
    Attend(usize),
    /// A norm, and the gate and the layer that go up.
    Up(usize),
    /// Their product, and the layer that goes down.
    Down(usize),
    /// A norm, and the layer that makes logits.
    Head,
}

pub(crate) struct LayerShape {
    pub name: String,
    pub outputs: usize,
    pub inputs: usize,
    pub has_bias: bool,
}

impl Stage {
    /// Whether its layer's result joins the stream.
    pub fn writes(self) -> bool {
        matches!(self, Self::Attend(_) | Self::Down(_))
    }
}

pub(crate) fn name_in(block: usize, part: &str) -> String {
    format!("model.layers.{block}.{part}")
}

impl Decoder {
    pub fn stages(&self) -> Vec<Stage> {
        let of_block = |block| [Stage::Project(block), Stage::Attend(block), Stage::Up(block), Stage::Down(block)];
        (0..self.blocks.len()).flat_map(of_block).chain([Stage::Head]).collect()
    }

    pub fn layers(&self, stage: Stage) -> Vec<LayerShape> {
        let Self { width, neurons, biases_attention, biases_feed_forward, .. } = *self;
        let (queries, keys) = (self.heads * self.head_width, self.key_heads * self.head_width);
        let (block, inputs, has_bias, parts) = match stage {
            Stage::Project(block) => {
                let parts = vec![("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
                (block, width, biases_attention || self.family.always_biases_attention, parts)
            }
            Stage::Attend(block) => (block, queries, biases_attention, vec![("self_attn.o_proj", width)]),
            Stage::Up(block) => {
                (block, width, biases_feed_forward, vec![("mlp.gate_proj", neurons), ("mlp.up_proj", neurons)])
            }
            Stage::Down(block) => (block, neurons, biases_feed_forward, vec![("mlp.down_proj", width)]),
            Stage::Head => return vec![LayerShape { name: HEAD.to_owned(), ..self.embeddings() }],
        };
        let layer = |(part, outputs)| LayerShape { name: name_in(block, part), outputs, inputs, has_bias };
        parts.into_iter().map(layer).collect()
    }

    pub fn embeddings(&self) -> LayerShape {
        LayerShape { name: EMBEDDINGS.to_owned(), outputs: self.vocabulary, inputs: self.width, has_bias: false }
    }

    /// The norm through which a stage reads the stream or, in some families, writes to it.
    pub fn norm(&self, stage: Stage) -> Option<String> {
        let (block, part) = match (stage, self.family.normalizes_results) {
            (Stage::Head, _) => return Some(LAST_NORM.to_owned()),
            (Stage::Project(block), _) => (block, "input_layernorm"),
            (Stage::Attend(block), true) | (Stage::Up(block), false) => (block, "post_attention_layernorm"),
            (Stage::Up(block), true) => (block, "pre_feedforward_layernorm"),
            (Stage::Down(block), true) => (block, "post_feedforward_layernorm"),
            (Stage::Attend(_) | Stage::Down(_), false) => return None,
        };
        Some(name_in(block, part))
    }

    /// Those of a block's queries and keys, in the families that have them.
    pub fn head_norms(&self, block: usize) -> [Option<String>; 2] {
        ["self_attn.q_norm", "self_attn.k_norm"].map(|part| self.family.normalizes_heads.then(|| name_in(block, part)))
    }

    /// Every tensor's name and shape.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let stages = self.stages();
        let mut tensors = Vec::new();
        for layer in stages.iter().flat_map(|&stage| self.layers(stage)).chain([self.embeddings()]) {
            tensors.push((format!("{}.weight", layer.name), vec![layer.outputs, layer.inputs]));
            tensors.extend(layer.has_bias.then(|| (format!("{}.bias", layer.name), vec![layer.outputs])));
        }
        let of_stream = stages.iter().filter_map(|&stage| self.norm(stage)).map(|norm| (norm, self.width));
        let of_heads = (0..self.blocks.len()).flat_map(|block| self.head_norms(block)).flatten();
        let norms = of_stream.chain(of_heads.map(|norm| (norm, self.head_width)));
        tensors.extend(norms.map(|(norm, width)| (format!("{norm}.weight"), vec![width])));
        tensors
    }
}
