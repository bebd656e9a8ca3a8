//! The signatures that LiteRT-LM calls: `prefill_N` fills the caches from N tokens, and `decode` gives one token's logits.

use std::collections::HashMap;

use quantize_converter::Module;
use quantize_engine::{Kernels, run_by_node};
use quantize_graph::{Build, Error, Graph, Port, Result, Tensor, ValueId};

use super::Network;
use crate::{LanguageModel, Weights};

/// A call must fit in what is left of the cache, so the short one also serves near its end.
const PREFILL_LENGTHS: [usize; 2] = [16, 128];

/// Of a block's keys and of its values, as inputs and as outputs.
pub(crate) fn cache_names(block: usize) -> [String; 2] {
    ['k', 'v'].map(|kind| format!("kv_cache_{kind}_{block}"))
}

/// From the shortest on.
pub(crate) fn prefill_lengths(context: usize) -> Vec<usize> {
    let fitting: Vec<_> = PREFILL_LENGTHS.into_iter().filter(|length| 2 * length <= context).collect();
    if fitting.is_empty() { vec![context.div_ceil(2)] } else { fitting }
}

pub(crate) fn signatures(model: &LanguageModel, weights: &Weights) -> Result<Vec<Module>> {
    let prefill = |length: usize| {
        let (network, _) = up_to_head(model, weights, length)?;
        Ok(Module { signature_key: Some(format!("prefill_{length}")), ..Module::new(network.finish([])?) })
    };
    [decode(model, weights)].into_iter().chain(prefill_lengths(model.context).into_iter().map(prefill)).collect()
}

pub(crate) fn decode(model: &LanguageModel, weights: &Weights) -> Result<Module> {
    let (mut network, input) = up_to_head(model, weights, 1)?;
    let logits = network.logits(&weights.groups[weights.groups.len() - 1], input)?;
    let logits = network.reshape(logits, &[1, 1, model.decoder.vocabulary])?;
    Ok(Module { signature_key: Some("decode".to_owned()), ..Module::new(network.finish([("logits", logits)])?) })
}

fn up_to_head<'m>(model: &'m LanguageModel, weights: &Weights, rows: usize) -> Result<(Network<'m>, ValueId)> {
    let mut network = Network::new(model, rows);
    let mut flow = network.embed(&weights.embeddings)?;
    network.use_caches()?;
    for (stage, group) in model.decoder.stages().into_iter().zip(&weights.groups[..weights.groups.len() - 1]) {
        let results = network.layers(group, flow.input)?;
        flow = network.advance(stage, flow.stream, &results)?;
    }
    Ok((network, flow.input))
}

/// Runs the shortest prefill on the first of `tokens`, and decodes the next one. `read` gives a signature by its key.
pub(crate) fn first_logits(context: usize, tokens: &[i32], read: impl Fn(&str) -> Result<Graph>) -> Result<Tensor> {
    let (length, mut held) = (prefill_lengths(context)[0], HashMap::new());
    let name_of = |port: &Port| port.alias.clone().unwrap_or_else(|| port.name.clone());
    for (key, positions) in [(format!("prefill_{length}"), 0..length), ("decode".to_owned(), length..length + 1)] {
        let (graph, rows) = (read(&key)?, positions.len());
        let row_of_mask = |query: usize| (0..context).map(move |key| if key > query { f32::MIN } else { 0.0 });
        let mask = Tensor::new([1, 1, rows, context], positions.clone().flat_map(row_of_mask).collect());
        held.insert("tokens".to_owned(), Tensor::new([1, rows], tokens[positions.clone()].to_vec()));
        held.insert("input_pos".to_owned(), Tensor::vector(positions.map(|position| position as i32).collect()));
        held.insert("mask".to_owned(), mask);
        let given =
            |port: &Port| held.remove(&name_of(port)).unwrap_or_else(|| Tensor::zeros(graph.ty(port.value).clone()));
        let outputs = run_by_node(&graph, Kernels::Reference, &[graph.inputs().iter().map(given).collect()])?;
        held.extend(graph.outputs().iter().map(name_of).zip(outputs.into_iter().flatten()));
    }
    held.remove("logits").ok_or_else(|| Error::internal("the written model has no logits"))
}
