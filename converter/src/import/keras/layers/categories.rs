//! Layers that turn numbers into categories, and categories into vectors.

use itertools::Itertools;
use quantize_graph::{Binary, Build, DType, Error, Reduction, Result, Tensor, ValueId};

use crate::import::compose::{bucketize, expand_dims, look_up, one_hot, squeeze};
use crate::import::keras::call::{Call, INPUT, Signal};
use crate::import::keras::kind::Kind;

pub(super) const KINDS: &[Kind] = &[
    Kind::many(&["CategoryEncoding"], encoding),
    Kind::many(&["Discretization"], discretization),
    Kind::many(&["IntegerLookup"], lookup),
];

fn encoding(call: &mut Call) -> Result<Vec<Signal>> {
    let (x, depth) = (call.held(INPUT)?.value, call.size("num_tokens")?);
    encoded(call, x, depth, "multi_hot")
}

/// `categories`, of which there are `depth`, as the layer's `output_mode` gives them.
fn encoded(call: &mut Call, categories: ValueId, depth: usize, usual_mode: &'static str) -> Result<Vec<Signal>> {
    let dtype = call.integer_dtype()?;
    let pool = match call.text("output_mode", usual_mode)? {
        "int" => return Ok(vec![Signal { seen_as: dtype.or(Some(DType::I64)), ..Signal::unmasked(categories) }]),
        "one_hot" => None,
        "multi_hot" => Some(Reduction::Max),
        "count" => Some(Reduction::Sum),
        _ => return Err(call.refusal("output_mode")),
    };
    let categories = match (&call.shape_of(categories)[..], pool) {
        ([_, .., 1], None) => squeeze(call, categories, &[-1])?,
        ([], _) => expand_dims(call, categories, 0)?,
        _ => categories,
    };
    let (last, vectors) = (call.rank_of(categories) - 1, one_hot(call.builder, categories, depth)?);
    let value = pool.map_or(Ok(vectors), |kind| call.reduce(kind, vectors, &[last], false))?;
    Ok(vec![Signal { seen_as: dtype, ..Signal::unmasked(value) }])
}

fn discretization(call: &mut Call) -> Result<Vec<Signal>> {
    call.ignore("num_bins|epsilon");
    let given = call.option("bin_boundaries");
    let boundaries: Option<Vec<_>> = given.leaves().iter().map(|leaf| Some(leaf.number()? as f32)).collect();
    let boundaries = boundaries.ok_or_else(|| not_in_file("boundaries"))?;
    // Its own dtype is that of its result, and nothing is cast to it.
    let x = given_as_it_is(call)?;
    let bins = bucketize(call.builder, x, &boundaries)?;
    encoded(call, bins, boundaries.len() + 1, "int")
}

fn given_as_it_is(call: &mut Call) -> Result<ValueId> {
    let edge = call.option(INPUT).edges().next().ok_or_else(|| call.refusal(INPUT))?;
    Ok(call.context.results.get(edge)?.value)
}

fn not_in_file(what: &str) -> Error {
    Error::unsupported(format!("its {what} are not in its config; give them to the layer's constructor"))
}

/// The mask comes first, then the places for unknown tokens, and then the vocabulary.
fn lookup(call: &mut Call) -> Result<Vec<Signal>> {
    call.ignore("vocabulary_dtype|vocabulary_size|idf_weights|has_input_vocabulary");
    if call.flag("invert", false)? {
        return Err(call.refusal("invert"));
    }
    if call.text("oov_method", "floormod")? != "floormod" {
        return Err(call.refusal("oov_method"));
    }
    call.ignore("max_tokens");
    let mask = call.has("mask_token").then(|| call.integer_or("mask_token", 0)).transpose()?;
    let (unknown, unknown_count) = (call.integer_or("oov_token", -1)?, call.integer_or("num_oov_indices", 1)?);
    let tokens = match &call.layer.vocabulary {
        Some(stored) => stored.clone(),
        None if call.has("vocabulary") => call.integers("vocabulary")?,
        None => return Err(not_in_file("tokens")),
    };
    let is_special = |token: &i64| Some(*token) == mask || (*token == unknown && unknown_count > 0);
    let mut keys = tokens.into_iter().skip_while(is_special).collect_vec();
    let has_mask_place = mask.is_some() && call.text("output_mode", "int")? == "int";
    let first = i64::from(has_mask_place) + unknown_count.clamp(0, i16::MAX.into());
    let (depth, mut places) = (first as usize + keys.len(), (first as i32..).take(keys.len()).collect_vec());
    let depth = if call.flag("pad_to_max_tokens", false)? { call.size("max_tokens")? } else { depth };
    keys.extend(mask);
    places.extend(mask.map(|_| i32::from(has_mask_place) - 1));

    let x = given_as_it_is(call).and_then(|x| call.cast(x, DType::I64))?;
    let fallback = match unknown_count {
        ..=1 => call.literal(Tensor::scalar(first as i32 - 1)),
        count => {
            let bucket =
                call.binary_number(Binary::FloorMod, x, count as f64).and_then(|it| call.cast(it, DType::I32))?;
            call.binary_number(Binary::Add, bucket, has_mask_place.into())?
        }
    };
    let places = call.literal(Tensor::vector(places));
    let found = look_up(call.builder, x, &keys, places, fallback)?;
    encoded(call, found, depth, "int")
}
