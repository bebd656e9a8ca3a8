//! What LiteRT-LM needs beside the model, to chat with it.

mod container;
mod rehearsal;
mod template;

use std::io::Write;

use container::Kind;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use itertools::{Itertools, izip};
use prost::Message;
use quantize_graph::{Error, Result, Warning};
use quantize_schemas::litert_lm::{self as proto, SamplerParameters, sampler_parameters, state_buffer};
use serde_json::Value;
use template::{Adapted, PLAIN, adapt};

use crate::folder::{Folder, Object};
use crate::network::{SEQUENCE_AXES, cache_names};
use crate::{LanguageModel, Tokenizer};

const SPECIAL_TOKENS: [&str; 4] = ["bos_token", "eos_token", "pad_token", "unk_token"];

/// The sections of a bundle, but for its model.
pub struct Chat(Vec<(Kind, Vec<u8>)>);

impl Chat {
    pub fn of(model: &LanguageModel, warnings: &mut Vec<Warning>) -> Result<Self> {
        let tokenizer = Tokenizer::of(model)?;
        Ok(Self(vec![
            (Kind::LlmMetadata, llm_metadata(model, &tokenizer, warnings)?.encode_to_vec()),
            (Kind::ExecutorMetadata, executor_metadata(model).encode_to_vec()),
            (Kind::Tokenizer, compressed(&tokenizer.json).map_err(|error| Error::internal(error.to_string()))?),
        ]))
    }

    /// What comes before a model of so many bytes, in its bundle.
    pub fn opening(&self, model_bytes: usize) -> Vec<u8> {
        container::opening(&self.0, model_bytes)
    }
}

fn compressed(text: &str) -> std::io::Result<Vec<u8>> {
    let mut encoder = ZlibEncoder::new((text.len() as u64).to_le_bytes().to_vec(), Compression::default());
    encoder.write_all(text.as_bytes())?;
    encoder.finish()
}

fn llm_metadata(
    model: &LanguageModel,
    tokenizer: &Tokenizer,
    warnings: &mut Vec<Warning>,
) -> Result<proto::LlmMetadata> {
    let folder = &model.folder;
    let (config, generation) = (folder.json("config.json")?, folder.json("generation_config.json")?);
    let mut of_tokenizer = folder.json("special_tokens_map.json")?;
    of_tokenizer.extend(folder.json("tokenizer_config.json")?);
    let text_of = |name: &str| of_tokenizer.get(name).and_then(|token| token.get("content").unwrap_or(token).as_str());
    let id_of = |name: &str| text_of(name).map_or(Ok(None), |text| tokenizer.id_of(text));

    let own_template = own_template(folder, &of_tokenizer)?;
    if own_template.is_none() {
        let warning = Warning::new("the model has no chat template, so a conversation is just its texts in a row");
        warnings.push(warning.help("for a chat, convert the model's instruction-tuned version"));
    }
    let (start, bos) = (tokenizer.start_token()?, id_of("bos_token")?);
    let start_text = text_of("bos_token").filter(|_| start.is_some() && start == bos);
    let named = SPECIAL_TOKENS.into_iter().filter_map(|name| Some((name, text_of(name)?))).collect_vec();
    let Adapted { template, had_start } = adapt(own_template.as_deref().unwrap_or(PLAIN), &named, start_text)?;
    // In `transformers`, a chat gets only the start token that its template has.
    let start = start.filter(|_| had_start || own_template.is_none());

    let listed = generation.get("eos_token_id").filter(|ids| !ids.is_null()).or(config.get("eos_token_id"));
    let listed = listed.into_iter().flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    let mut stops: Vec<_> = listed.filter_map(Value::as_u64).map(|id| tokenizer.checked(id)).try_collect()?;
    stops.extend(id_of("eos_token")?);
    if stops.is_empty() {
        return Err(Error::model("the model has no token that ends an answer")
            .help("give eos_token_id in its generation_config.json"));
    }
    let token = |id: i32| proto::Token { token_ids: Some(proto::TokenIds { ids: vec![id] }) };
    let thinks = template.contains("<think>").then(|| proto::Channel {
        channel_name: "thought".to_owned(),
        start: "<think>".to_owned(),
        end: "</think>".to_owned(),
    });
    Ok(proto::LlmMetadata {
        start_token: start.map(token),
        stop_tokens: stops.into_iter().unique().map(token).collect(),
        sampler_params: sampler(&generation, model.decoder.vocabulary, warnings),
        max_num_tokens: model.context as i32,
        llm_model_type: Some(proto::ModelType { generic_model: Some(proto::GenericModel {}) }),
        jinja_prompt_template: template,
        channels: Vec::from_iter(thinks),
    })
}

fn own_template(folder: &Folder, of_tokenizer: &Object) -> Result<Option<String>> {
    if let Some(template) = folder.text("chat_template.jinja")? {
        return Ok(Some(template.replace("\r\n", "\n")));
    }
    let template = match of_tokenizer.get("chat_template") {
        Some(Value::Array(named)) => named.iter().find(|it| it["name"] == "default").map(|it| &it["template"]),
        other => other,
    };
    Ok(template.and_then(Value::as_str).map(str::to_owned))
}

/// Absent where the most probable token is taken.
fn sampler(generation: &Object, vocabulary: usize, warnings: &mut Vec<Warning>) -> Option<SamplerParameters> {
    const USUAL_TOP_K: f64 = 50.0;
    /// With the values at which they do nothing.
    const NOT_IN_BUNDLES: [(&str, f64); 4] =
        [("min_p", 0.0), ("no_repeat_ngram_size", 0.0), ("repetition_penalty", 1.0), ("typical_p", 1.0)];
    let number = |key: &str, usual: f64| generation.get(key).and_then(Value::as_f64).unwrap_or(usual);
    let dropped =
        NOT_IN_BUNDLES.iter().filter(|(key, idle)| number(key, *idle) != *idle).map(|(key, _)| key).join(", ");
    if !dropped.is_empty() {
        let warning = Warning::new(format!("a bundle has no place for this of generation_config.json: {dropped}"));
        warnings.push(warning.help("the app can set penalties for each message"));
    }
    let top_k = number("top_k", USUAL_TOP_K) as usize;
    (generation.get("do_sample") == Some(&Value::Bool(true))).then(|| SamplerParameters {
        r#type: sampler_parameters::Type::TopP.into(),
        k: if top_k == 0 { vocabulary } else { top_k.min(vocabulary) } as i32,
        p: number("top_p", 1.0) as f32,
        temperature: number("temperature", 1.0) as f32,
    })
}

fn executor_metadata(model: &LanguageModel) -> proto::ExecutorMetadata {
    const TYPES: [state_buffer::Type; 2] = [state_buffer::Type::GlobalKeyCache, state_buffer::Type::GlobalValueCache];
    let buffer = |(name, kind, axis): (String, state_buffer::Type, usize)| proto::StateBuffer {
        prefill_input_name: name.clone(),
        prefill_output_name: name.clone(),
        decode_input_name: name.clone(),
        decode_output_name: name,
        r#type: kind.into(),
        sequence_axis: axis as i32,
        maximum_sequence_length: model.context as i32,
    };
    let caches = (0..model.decoder.blocks.len()).flat_map(|block| izip!(cache_names(block), TYPES, SEQUENCE_AXES));
    let of_llm = proto::LlmExecutorMetadata {
        max_history_size: model.context as i32,
        state_buffers: caches.map(buffer).collect(),
    };
    proto::ExecutorMetadata { llm_executor_metadata: Some(of_llm) }
}
