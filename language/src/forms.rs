//! How each layer's weights are to be stored, by the scheme and the rules.

use std::collections::BTreeMap;

use itertools::Itertools;
use quantize_graph::{Error, Op, Result, Warning};
use quantize_quantizer::{Precision, Settings};

use crate::LanguageModel;
use crate::stages::{EMBEDDINGS, HEAD};

/// XNNPACK takes multiples of it.
const LEAST_BLOCK: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Float32,
    Float16,
    /// Eight bits with a scale for each row, which are widened as the model loads.
    WeightOnly,
    /// The same, for a layer that quantizes its input as it runs.
    Dynamic,
    /// Four bits with a scale for each `block` of a row. The layer quantizes its input too.
    FourBits {
        block: usize,
    },
}

impl Form {
    pub fn precision(self) -> Precision {
        match self {
            Self::Float32 => Precision::Float32,
            Self::Float16 => Precision::Float16,
            Self::WeightOnly => Precision::WeightOnly,
            Self::Dynamic | Self::FourBits { .. } => Precision::Dynamic,
        }
    }

    pub(crate) fn is_integer(self) -> bool {
        self.precision() < Precision::Float16
    }
}

#[derive(Clone)]
pub(crate) struct Forms {
    by_layer: BTreeMap<String, Form>,
    /// Those that have four bits by the scheme alone, and may get eight.
    pub open: Vec<String>,
    /// How many weights the blocks have, and how many of those a rule has spared the scheme's four bits.
    pub weights: usize,
    pub spared: usize,
    /// What the scheme gives a layer of a block, if the layer's width allows it.
    usual: Form,
}

impl Forms {
    pub fn new(model: &LanguageModel, settings: &Settings, warnings: &mut Vec<Warning>) -> Result<Self> {
        let block = settings.block_size.unwrap_or(LEAST_BLOCK);
        if !block.is_multiple_of(LEAST_BLOCK) {
            return Err(Error::options(format!(
                "--block-size {block} is no multiple of {LEAST_BLOCK}, as XNNPACK needs"
            ))
            .help("leave it out"));
        }
        let form_of = |precision: Precision, has_four_bits: bool| match precision {
            Precision::Float32 => Ok(Form::Float32),
            Precision::Float16 => Ok(Form::Float16),
            Precision::Dynamic | Precision::WeightOnly if has_four_bits => Ok(Form::FourBits { block }),
            Precision::Dynamic => Ok(Form::Dynamic),
            Precision::WeightOnly => Ok(Form::WeightOnly),
            Precision::Int8 | Precision::Int16 => Err(Error::options("a language model has float activations")
                .help("use dynamic, weight-only, float16 or float32, in --scheme and in rules")),
        };
        let usual = form_of(settings.scheme.precision(), settings.four_bit_weights)?;
        let mut forms = Self { by_layer: BTreeMap::new(), open: Vec::new(), weights: 0, spared: 0, usual };

        let (outline, mut uneven) = (model.outline()?.graph, Vec::new());
        let mut rulings = BTreeMap::new();
        for (node, ruling) in outline.nodes().zip(settings.rulings(&outline)?) {
            if matches!(node.op, Op::FullyConnected { .. } | Op::EmbeddingLookup) {
                rulings.insert(node.trace.joined_names(), (outline.ty(node.input(1)), ruling));
            }
        }
        if model.decoder.is_tied {
            let ((ty, of_head), (_, of_table)) = (rulings[HEAD], rulings[EMBEDDINGS]);
            let ruling = of_head.or(of_table);
            if ruling != of_table.or(of_head) {
                warnings.push(Warning::new(format!("{EMBEDDINGS} is tied to {HEAD}, whose rules overrule its own")));
            }
            rulings.extend([HEAD, EMBEDDINGS].map(|name| (name.to_owned(), (ty, ruling))));
        }
        for (name, (ty, ruling)) in rulings {
            let is_in_block = ![HEAD, EMBEDDINGS].contains(&name.as_str());
            // Every logit depends on the head alone, so nothing after it can average its errors away.
            let is_head = name == HEAD || (name == EMBEDDINGS && model.decoder.is_tied);
            // Four bits would make it dynamic again.
            let keeps_floats = ruling.precision == Some(Precision::WeightOnly);
            let wants_four_bits =
                ruling.four_bit_weights.unwrap_or(settings.four_bit_weights && !is_head && !keeps_floats);
            let takes_blocks = ty.shape[1].is_multiple_of(block) && ty.shape[0] >= 4;
            let precision = ruling.precision.unwrap_or(settings.scheme.precision());
            let form = form_of(precision, wants_four_bits && takes_blocks)?;
            if wants_four_bits && !takes_blocks && form.is_integer() {
                uneven.push(name.clone());
            }
            if is_in_block {
                forms.weights += ty.elements();
                match (form, ruling.four_bit_weights) {
                    (Form::FourBits { .. }, None) => forms.open.push(name.clone()),
                    (Form::FourBits { .. }, Some(_)) => {}
                    _ => forms.spared += if takes_blocks { ty.elements() } else { 0 },
                }
            }
            forms.by_layer.insert(name, form);
        }
        if !uneven.is_empty() {
            let message = format!("these layers keep 8 bits, since blocks of {block} do not divide their inputs");
            warnings.push(Warning::new(message).listing(uneven.into_iter().sorted()));
        }
        Ok(forms)
    }

    pub fn of(&self, layer: &str) -> Form {
        self.by_layer[layer]
    }

    /// What the scheme gives a layer of so many `inputs`, whatever the rules say.
    pub fn usual(&self, inputs: usize) -> Form {
        match self.usual {
            Form::FourBits { block } if inputs.is_multiple_of(block) => self.usual,
            Form::WeightOnly => self.usual,
            _ => Form::Dynamic,
        }
    }

    pub fn widen(&mut self, layer: &str) {
        self.by_layer.insert(layer.to_owned(), Form::Dynamic);
    }
}
