//! One description of a decoder, read from the `config.json` of any family.

mod families;
mod keys;
mod rotary;

use std::sync::Arc;

use families::{FAMILIES, Family, Pattern};
use itertools::Itertools;
use keys::Keys;
use quantize_graph::{Error, Result, Unary};
pub(crate) use rotary::Rotary;

use crate::folder::{Folder, Object};

const FILE: &str = "config.json";
const MOST_BLOCKS: usize = 1024;
const MOST_HEADS: usize = 1024;
const MOST_HEAD_WIDTH: usize = 4096;
const MOST_WIDTH: usize = 1 << 20;
const MOST_TOKENS: usize = 1 << 24;

pub(crate) struct Decoder {
    pub family: &'static Family,
    pub vocabulary: usize,
    /// Of the residual stream.
    pub width: usize,
    /// Of a feed-forward block.
    pub neurons: usize,
    pub heads: usize,
    /// Each serves a group of `heads`.
    pub key_heads: usize,
    pub head_width: usize,
    pub longest_context: usize,
    pub epsilon: f64,
    /// What the gate goes through. Absent for SiLU, which is no builtin.
    pub activation: Option<Unary>,
    pub query_scale: f64,
    /// Logits are `cap · tanh(x / cap)`.
    pub logit_cap: Option<f64>,
    pub biases_attention: bool,
    pub biases_feed_forward: bool,
    /// Whether the head's weights are the embeddings.
    pub is_tied: bool,
    pub blocks: Vec<Block>,
}

#[derive(Clone)]
pub(crate) struct Block {
    /// How many tokens each one sees, itself among them. Absent if it sees all before it.
    pub window: Option<usize>,
    pub rotary: Option<Arc<Rotary>>,
}

impl Decoder {
    pub fn read(folder: &Folder) -> Result<Self> {
        let mut given = folder.json(FILE)?;
        let family = family_of(&mut given).map_err(|error| error.context(folder.path(FILE).display()))?;
        let defaults = serde_json::from_str(family.defaults).expect("the defaults are JSON");
        let mut keys = Keys::new(&folder.path(FILE).display().to_string(), given, defaults);

        if keys.optional("is_causal")? == Some(false) {
            return Err(keys
                .unsupported("is_causal", false)
                .help("export such an encoder with torch.export, as a .pt2"));
        }
        let width = keys.required_size("hidden_size", MOST_WIDTH)?;
        let heads = keys.required_size("num_attention_heads", MOST_HEADS)?;
        let key_heads = keys.size("num_key_value_heads", MOST_HEADS)?.unwrap_or(heads);
        if !heads.is_multiple_of(key_heads) {
            return Err(keys.wrong("num_key_value_heads", format!("{key_heads} does not divide {heads} heads")));
        }
        let head_width = keys.size("head_dim", MOST_HEAD_WIDTH)?.unwrap_or(width / heads);
        if head_width == 0 || head_width % 2 == 1 {
            return Err(keys.wrong("head_dim", format!("{head_width} channels cannot be rotated in pairs")));
        }
        let mut longest_context = keys.required_size("max_position_embeddings", MOST_TOKENS)?;
        let query_scalar = keys.of_family("query_pre_attn_scalar")?.unwrap_or(head_width as f64);
        let decoder = Self {
            blocks: blocks(&mut keys, family.pattern, head_width, &mut longest_context)?,
            vocabulary: keys.required_size("vocab_size", MOST_TOKENS)?,
            neurons: keys.required_size("intermediate_size", MOST_WIDTH)?,
            epsilon: keys.positive("rms_norm_eps")?.unwrap_or(1e-6),
            activation: activation(&mut keys)?,
            query_scale: query_scalar.sqrt().recip(),
            logit_cap: keys.of_family("final_logit_softcapping")?,
            biases_attention: keys.of_family("attention_bias")?.unwrap_or(false),
            biases_feed_forward: keys.of_family("mlp_bias")?.unwrap_or(false),
            is_tied: keys.required("tie_word_embeddings")?,
            family,
            width,
            heads,
            key_heads,
            head_width,
            longest_context,
        };
        if !decoder.query_scale.is_normal() || decoder.logit_cap.is_some_and(|cap| !cap.is_normal()) {
            return Err(keys.wrong("query_pre_attn_scalar or final_logit_softcapping", "it is not positive"));
        }
        keys.finish().map(|()| decoder)
    }
}

fn family_of(given: &mut Object) -> Result<&'static Family> {
    let known = format!("language models of these types convert: {}", FAMILIES.iter().map(|it| it.name).join(", "));
    let kind = given
        .shift_remove("model_type")
        .ok_or_else(|| Error::model("it has no model_type").help("a Keras folder also needs its model.weights.h5"))?;
    let Some(family) = FAMILIES.iter().find(|family| kind == family.name) else {
        let help = match given.contains_key("text_config") {
            true => format!("save its text model alone; {known}"),
            false => format!("{known}; export any other model with torch.export, as a .pt2"),
        };
        return Err(Error::unsupported(format!("the architecture {kind} is unknown")).help(help));
    };
    match given.shift_remove("architectures").as_ref().and_then(|classes| classes.get(0)?.as_str()) {
        Some(class) if !class.eq_ignore_ascii_case(family.architecture) => {
            let message = format!("the architecture {class} is not {}, which generates text", family.architecture);
            Err(Error::unsupported(message).help("export it with torch.export, as a .pt2"))
        }
        _ => Ok(family),
    }
}

fn activation(keys: &mut Keys) -> Result<Option<Unary>> {
    let (key, name) = match keys.of_family::<String>("hidden_activation")? {
        // Such files may have the other key too, to no effect.
        Some(name) => keys.optional::<String>("hidden_act").map(|_| ("hidden_activation", name))?,
        None => ("hidden_act", keys.required("hidden_act")?),
    };
    match name.as_str() {
        "silu" | "swish" => Ok(None),
        "gelu" => Ok(Some(Unary::Gelu)),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(Some(Unary::GeluTanh)),
        _ => Err(keys.unsupported(key, name).help("silu, gelu and gelu_pytorch_tanh are")),
    }
}

fn blocks(keys: &mut Keys, pattern: Pattern, head_width: usize, longest_context: &mut usize) -> Result<Vec<Block>> {
    let count = keys.required_size("num_hidden_layers", MOST_BLOCKS)?;
    let windows = windows(keys, pattern, count)?;
    let [global, local] = rotaries(keys, pattern, head_width, longest_context)?;
    let mut is_rotated = vec![true; count];
    if pattern == Pattern::SomeUnrotated {
        let interval = keys.required_size("no_rope_layer_interval", usize::MAX)?;
        // Despite its name, it lists those that have one.
        let listed: Option<Vec<u8>> = keys.optional("no_rope_layers")?;
        let has_rotary = |block: usize| match &listed {
            Some(listed) => listed.get(block).map(|&flag| flag != 0),
            None => Some(!(block + 1).is_multiple_of(interval)),
        };
        let flags: Option<Vec<_>> = (0..count).map(has_rotary).collect();
        is_rotated = flags.ok_or_else(|| keys.wrong("no_rope_layers", "it is too short"))?;
    }
    let block = |(window, is_rotated): (Option<usize>, bool)| Block {
        window,
        rotary: is_rotated.then(|| if window.is_some() { local.clone() } else { global.clone() }),
    };
    Ok(windows.into_iter().zip(is_rotated).map(block).collect())
}

fn windows(keys: &mut Keys, pattern: Pattern, count: usize) -> Result<Vec<Option<usize>>> {
    let (window, usual) = match pattern {
        Pattern::Uniform => (None, vec![false; count]),
        Pattern::SomeUnrotated => {
            // Neither counts without `use_sliding_window`, which is left unread.
            keys.optional::<usize>("sliding_window")?;
            keys.optional::<usize>("max_window_layers").map(|_| (None, vec![false; count]))?
        }
        Pattern::WindowsLast => {
            let (window, first) = (keys.optional("sliding_window")?, keys.required::<usize>("max_window_layers")?);
            let window = if keys.optional("use_sliding_window")?.unwrap_or(false) { window } else { None };
            (window, (0..count).map(|block| window.is_some() && block >= first).collect())
        }
        Pattern::WindowsBetween => {
            let period = keys.required_size("sliding_window_pattern", usize::MAX)?;
            (keys.optional("sliding_window")?, (1..=count).map(|block| !block.is_multiple_of(period)).collect())
        }
    };
    let slides = match keys.optional::<Vec<String>>("layer_types")? {
        Some(types) if types.len() != count => return Err(keys.wrong("layer_types", "it has not one for each layer")),
        Some(types) => {
            match types.iter().find(|kind| !["full_attention", "sliding_attention"].contains(&kind.as_str())) {
                Some(kind) => return Err(keys.unsupported("layer_types", kind).help("full and sliding attention are")),
                None => types.iter().map(|kind| kind == "sliding_attention").collect(),
            }
        }
        None => usual,
    };
    if slides.contains(&true) && window.is_none_or(|window| window == 0) {
        return Err(keys.wrong("layer_types", "some layers slide, but no sliding_window is in use"));
    }
    Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// For blocks that see all tokens, and for those with a window. Version 5 of `transformers` writes `rope_parameters`, and
/// earlier ones `rope_theta` and `rope_scaling`.
fn rotaries(keys: &mut Keys, pattern: Pattern, head_width: usize, longest: &mut usize) -> Result<[Arc<Rotary>; 2]> {
    let mut parameters: Object = keys.optional("rope_parameters")?.unwrap_or_default();
    let scaling: Option<Object> = keys.optional("rope_scaling")?;
    let of_all_tokens = parameters.get("full_attention").and_then(|it| it.as_object()).unwrap_or(&parameters);
    if !parameters.is_empty() && scaling.iter().flatten().any(|(key, value)| of_all_tokens.get(key) != Some(value)) {
        return Err(Error::model("config.json has both rope_parameters and a rope_scaling that differs from them")
            .help("move its keys into rope_parameters, with rope_type in the place of type"));
    }
    if keys.optional::<f64>("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
        return Err(keys.unsupported("partial_rotary_factor", "under 1").help("only whole heads are rotated"));
    }
    let mut read = |keys: &mut Keys, base: &str, mut given: Object| {
        let defaults = Object::from_iter([("rope_theta".to_owned(), keys.required(base)?)]);
        given.retain(|key, value| key != "partial_rotary_factor" || value.as_f64() != Some(1.0));
        Rotary::read(Keys::new("the rotary embedding", given, defaults), head_width, longest).map(Arc::new)
    };
    if pattern != Pattern::WindowsBetween {
        parameters.extend(scaling.into_iter().flatten());
        return read(keys, "rope_theta", parameters).map(|rotary| [rotary.clone(), rotary]);
    }
    let mut by_type = Keys::new("rope_parameters", parameters, Object::new());
    let mut global: Object = by_type.optional("full_attention")?.unwrap_or_default();
    let local = by_type.optional("sliding_attention")?.unwrap_or_default();
    by_type.finish()?;
    global.extend(scaling.into_iter().flatten());
    Ok([read(keys, "rope_theta", global)?, read(keys, "rope_local_base_freq", local)?])
}
