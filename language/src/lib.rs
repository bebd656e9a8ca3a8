//! Language models, from a Hugging Face folder to what LiteRT-LM runs.
//!
//! A decoder is a row of [`stages`], each a few float ops and then the dense layers that read their result. So no graph
//! of the whole float model is ever held:
//!
//! | Module | Job |
//! |---|---|
//! | `folder`, `config`, `checkpoint` | Read the files into one description of a decoder, and its mapped weights |
//! | `network` | Wires any run of stages as a graph, and all of them as the signatures |
//! | `weights` | Rotates and rounds a stage's layers |
//! | `fit` | Takes text through the float and the quantized stages side by side, fits each, and scores the result |
//! | `text`, `bundle` | The tokenizer, and what LiteRT-LM needs beside the model |
//!
//! Internal to `quantize`: this API changes without notice.

mod bundle;
mod checkpoint;
mod config;
mod fit;
mod folder;
mod forms;
mod network;
mod stages;
mod text;
mod weights;

use std::path::Path;

pub use bundle::Chat;
use checkpoint::Checkpoint;
use config::Decoder;
pub use fit::{Quantized, Quantizer, Score, Widened};
use folder::Folder;
pub use forms::Form;
use quantize_converter::Module;
use quantize_graph::{Error, Result};
pub use text::{Passages, Tokenizer};
pub use weights::{Layer, Weights};

/// Each token attends to the whole cache, however little of it is filled, so a longer one is slower from the start.
const USUAL_CONTEXT: usize = 2048;

/// A decoder and its weights, which stay in their files.
pub struct LanguageModel {
    folder: Folder,
    decoder: Decoder,
    checkpoint: Checkpoint,
    context: usize,
}

impl LanguageModel {
    /// `context` is the length of its cache.
    pub fn open(path: &Path, context: Option<usize>) -> Result<Self> {
        let folder = Folder(path.to_owned());
        let decoder = Decoder::read(&folder)?;
        let longest = decoder.longest_context;
        let context = context.unwrap_or(USUAL_CONTEXT.min(longest));
        if context > longest {
            let message = format!("--context {context} is past the {longest} tokens that the model was made for");
            return Err(Error::options(message).help(format!("give --context {longest} or less")));
        }
        let checkpoint = Checkpoint::open(&folder, &decoder)?;
        Ok(Self { folder, decoder, checkpoint, context })
    }

    pub fn context(&self) -> usize {
        self.context
    }

    pub fn parameters(&self) -> usize {
        self.checkpoint.parameters()
    }

    /// Of its shards.
    pub fn bytes(&self) -> usize {
        self.checkpoint.bytes
    }

    /// The float model's `decode` with zeros for its weights, which take no memory. It has every layer's name and shape.
    pub fn outline(&self) -> Result<Module> {
        network::decode(self, &Weights::zeros(&self.decoder)?)
    }

    /// `decode`, and then each `prefill_N` from the shortest on.
    pub fn signatures(&self, weights: &Weights) -> Result<Vec<Module>> {
        network::signatures(self, weights)
    }
}
