//! Tells a model's format from its content.

use std::fmt;

use prost::encoding::{WireType, decode_key, decode_varint};
use quantize_graph::{Error, Result};

use super::{ModelSource, torch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    TfLite,
    GraphDef,
    TextGraphDef,
    SavedModel,
    Keras,
    Onnx,
    PyTorch,
    /// A Hugging Face folder. It becomes no graph, and has a crate of its own.
    LanguageModel,
}

const FORMATS: &str =
    "give a SavedModel or Hugging Face folder, a frozen graph, or a .pt2, .tflite, .keras, .h5 or .onnx file";

impl Format {
    pub fn of(source: &ModelSource) -> Result<Self> {
        let (bytes, name) = (&source.bytes[..], source.name());
        let refuse = |what: &str, help: &str| Err(Error::model(format!("{name} is {what}")).help(help));
        if let Some(folder) = source.path.as_ref().filter(|path| path.is_dir()) {
            let has = |file| folder.join(file).is_file();
            return if has("saved_model.pb") || has("saved_model.pbtxt") {
                Ok(Self::SavedModel)
            } else if has("config.json") && has("model.weights.h5") {
                Ok(Self::Keras)
            } else if has("config.json") {
                Ok(Self::LanguageModel)
            } else if has("adapter_config.json") {
                refuse("an adapter, not a whole model", "merge it with merge_and_unload, and save the result")
            } else {
                refuse("a folder with no saved_model.pb or config.json in it", FORMATS)
            };
        }
        let head = &bytes[..bytes.len().min(4096)];
        let text = text_of(head).map(|text| text.trim_start_matches('\u{feff}').trim_start());
        match (head, text) {
            ([], _) => refuse("empty", "copy or download the model again"),
            ([_, _, _, _, b'T', b'F', b'L', b'3', ..], _) => Ok(Self::TfLite),
            ([0x80, 2..=5, ..], _) => Err(torch::needs_export(&name, "a PyTorch checkpoint or a Python pickle")),
            ([b'P', b'K', 3, 4, ..], _) if torch::is_own_archive(source)? => Ok(Self::PyTorch),
            ([b'P', b'K', 3, 4, ..] | [0x89, b'H', b'D', b'F', ..], _) => Ok(Self::Keras),
            ([0x1f, 0x8b, ..], _) => refuse("a gzip archive", "unpack it, and give the model inside"),
            _ if head.starts_with(b"LITERTLM") => {
                refuse("a LiteRT-LM bundle", "give the model alone, which an output named .tflite is")
            }
            ([_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] | [b'{', ..], _) if is_beside_config(source) => {
                refuse("one file of a Hugging Face model", "give the folder that it is in")
            }
            ([_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..], _) => Err(torch::needs_export(&name, "a safetensors file")),
            (_, Some(text)) if text.starts_with("version https://git-lfs") => {
                refuse("a Git LFS pointer, not the model itself", "fetch the model with `git lfs pull`")
            }
            (_, Some(text)) if text.starts_with('<') => {
                refuse("an HTML page, not a model", "download the file itself, from the page's raw or download link")
            }
            (_, Some(text)) if text.contains("saved_model_schema_version") => Ok(Self::SavedModel),
            (_, Some(text)) if text.lines().any(opens_text_graph) => Ok(Self::TextGraphDef),
            (_, Some(_)) => refuse("text, but not a TensorFlow graph", FORMATS),
            (_, None) => protobuf_format(bytes).map_or_else(|| refuse("not a model in a known format", FORMATS), Ok),
        }
    }
}

fn is_beside_config(source: &ModelSource) -> bool {
    source
        .folder()
        .is_some_and(|folder| folder.join("config.json").is_file() && !folder.join("model.weights.h5").exists())
}

/// `head` as text, allowing for a character that was cut short at its end.
fn text_of(head: &[u8]) -> Option<&str> {
    let text = head.utf8_chunks().next()?.valid();
    let is_plain = |c: char| !c.is_control() || c.is_ascii_whitespace();
    (text.len() + 3 >= head.len() && text.chars().all(is_plain)).then_some(text)
}

fn opens_text_graph(line: &str) -> bool {
    let rest = ["node", "library", "versions"].iter().find_map(|field| line.trim_start().strip_prefix(field));
    rest.is_some_and(|rest| rest.trim_start().starts_with(['{', ':', '<']))
}

/// The three protobuf formats have no magic number, but their top-level fields tell them apart.
fn protobuf_format(mut bytes: &[u8]) -> Option<Format> {
    let mut has_version = false;
    loop {
        let (field, wire_type) = decode_key(&mut bytes).ok()?;
        let number = usize::try_from(decode_varint(&mut bytes).ok()?).ok()?;
        match (field, wire_type) {
            (1, WireType::Varint) => has_version = true,
            (1, WireType::LengthDelimited) => return Some(Format::GraphDef),
            // A MetaGraphDef opens with a message, and an ONNX producer's name with a letter.
            (2, WireType::LengthDelimited) if has_version && matches!(bytes.first(), Some(0x0a | 0x12)) => {
                return Some(Format::SavedModel);
            }
            (7 | 8, WireType::LengthDelimited) => return Some(Format::Onnx),
            (_, WireType::LengthDelimited) => bytes = bytes.get(number..)?,
            (_, WireType::Varint) => {}
            _ => return None,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::TfLite => "TFLite",
            Self::GraphDef | Self::TextGraphDef => "GraphDef",
            Self::SavedModel => "SavedModel",
            Self::Keras => "Keras",
            Self::Onnx => "ONNX",
            Self::PyTorch => "PyTorch",
            Self::LanguageModel => "Hugging Face",
        })
    }
}
