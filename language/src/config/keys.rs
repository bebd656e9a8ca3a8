//! Reads the keys of `config.json`, and knows which are left unread.

use quantize_graph::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::folder::Object;

/// They are about training, generating or bookkeeping.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "attention_dropout", "begin_suppress_tokens", "bos_token_id", "cache_implementation", "chunk_size_feed_forward",
    "do_sample", "dtype", "eos_token_id", "finetuning_task", "gradient_checkpointing", "id2label", "initializer_range",
    "is_decoder", "is_llama_config", "label2id", "length_penalty", "max_length", "min_length", "num_beam_groups",
    "num_beams", "num_return_sequences", "output_attentions", "output_hidden_states", "pad_token_id", "pretraining_tp",
    "problem_type", "repetition_penalty", "return_dict", "sep_token_id", "suppress_tokens", "task_specific_params",
    "temperature", "tokenizer_class", "top_k", "top_p", "torch_dtype", "transformers.js_config", "transformers_version",
    "typical_p", "unsloth_fixed", "unsloth_version", "use_cache",
];

pub(super) struct Keys {
    /// What an error calls their owner.
    owner: String,
    unread: Object,
    defaults: Object,
}

impl Keys {
    pub fn new(owner: &str, given: Object, defaults: Object) -> Self {
        Self { owner: owner.to_owned(), unread: given, defaults }
    }

    /// Absent if it is null, or has neither a value nor a default.
    pub fn optional<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.unread.shift_remove(key).or_else(|| self.defaults.get(key).cloned()).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| self.wrong(key, error))
    }

    pub fn required<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.wrong(key, "it is missing"))
    }

    /// Absent, and left unread, unless the family has a default for it.
    pub fn of_family<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        if self.defaults.contains_key(key) { self.optional(key) } else { Ok(None) }
    }

    pub fn size(&mut self, key: &str, most: usize) -> Result<Option<usize>> {
        match self.optional(key)? {
            Some(size) if !(1..=most).contains(&size) => {
                Err(self.wrong(key, format!("{size} is not from 1 to {most}")))
            }
            size => Ok(size),
        }
    }

    pub fn required_size(&mut self, key: &str, most: usize) -> Result<usize> {
        self.size(key, most)?.ok_or_else(|| self.wrong(key, "it is missing"))
    }

    pub fn positive(&mut self, key: &str) -> Result<Option<f64>> {
        match self.optional(key)? {
            Some(number) if !(number > 0.0 && (number as f32).is_normal()) => {
                Err(self.wrong(key, format!("{number} is not a positive number that float32 holds")))
            }
            number => Ok(number),
        }
    }

    pub fn required_positive(&mut self, key: &str) -> Result<f64> {
        self.positive(key)?.ok_or_else(|| self.wrong(key, "it is missing"))
    }

    pub fn wrong(&self, key: &str, cause: impl std::fmt::Display) -> Error {
        Error::model(format!("{key} in {} cannot be right: {cause}", self.owner))
            .help("save the model again with save_pretrained")
    }

    pub fn unsupported(&self, key: &str, value: impl std::fmt::Display) -> Error {
        Error::unsupported(format!(
            "{} has {key}: {value}, which is not understood and may change the result",
            self.owner
        ))
    }

    /// Refuses any key that is left, unless it is known to be harmless or turns nothing on.
    pub fn finish(self) -> Result<()> {
        let is_off = |value: &Value| match value {
            Value::Null | Value::Bool(false) => true,
            Value::Number(number) => number.as_f64() == Some(0.0),
            Value::Object(object) => object.is_empty(),
            _ => false,
        };
        let matters = |(key, value): &(&String, &Value)| {
            !(key.starts_with('_') || HARMLESS.contains(&key.as_str()) || is_off(value))
        };
        let Some((key, value)) = self.unread.iter().find(matters) else { return Ok(()) };
        let help = match key.as_str() {
            "quantization_config" => "give the model that it was quantized from",
            "auto_map" => "no code of the folder is run; if the model needs none, delete that key",
            _ => "if it has no effect on the logits, delete that key",
        };
        Err(self.unsupported(key, format!("{:.80}", value.to_string())).help(help))
    }
}
