//! Turns text into passages of tokens, some to fit on and some to judge by.

use itertools::Itertools;
use quantize_graph::{Error, Result};
use quantize_quantizer::{Effort, some_of};
use tokenizers::{EncodeOptions, Override};

use crate::LanguageModel;

pub(crate) const FILE: &str = "tokenizer.json";

const LONGEST_PASSAGE: usize = 512;
/// One passage in so many is held out.
const HELD_OUT_SHARE: usize = 5;
/// With fewer, a passage would be too short for the check of the written file.
const FEWEST_TOKENS: usize = 100;
/// These two are in tokens.
const USUALLY_FITTED: usize = 16384;
const MOST_HELD_OUT: usize = 4096;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pub(crate) json: String,
    vocabulary: usize,
}

impl Tokenizer {
    pub fn of(model: &LanguageModel) -> Result<Self> {
        let folder = &model.folder;
        let json = folder.text(FILE)?.ok_or_else(|| {
            Error::model(format!("{} has no {FILE}", folder.0.display()))
                .help("download it, or save it with AutoTokenizer.from_pretrained(…).save_pretrained(…)")
        })?;
        let inner = tokenizers::from_str(&json).map_err(|error| folder.damaged(FILE, error))?;
        Ok(Self { inner, json, vocabulary: model.decoder.vocabulary })
    }

    fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<i32>> {
        let mut options = EncodeOptions::default();
        (options.add_special_tokens, options.padding, options.truncation) =
            (add_special_tokens, Override::Off, Override::Off);
        let encodings = self.inner.encode(text, &options).wait();
        let encodings = encodings.map_err(|error| Error::data(format!("the text cannot be tokenized: {error}")))?;
        encodings.iter().flat_map(|encoding| encoding.ids()).map(|&id| self.checked(id.into())).collect()
    }

    pub(crate) fn checked(&self, id: u64) -> Result<i32> {
        if id >= self.vocabulary as u64 {
            let message = format!("the tokenizer has the token {id}, but the model has only {}", self.vocabulary);
            return Err(Error::model(message).help("check that the tokenizer and the weights are of the same model"));
        }
        Ok(id as i32)
    }

    pub(crate) fn id_of(&self, token: &str) -> Result<Option<i32>> {
        self.inner.token_to_id(token).map(|id| self.checked(id.into())).transpose()
    }

    /// The token that it puts before every text, if it does.
    pub(crate) fn start_token(&self) -> Result<Option<i32>> {
        let (plain, whole) = (self.encode("a", false)?, self.encode("a", true)?);
        Ok(whole.first().copied().filter(|first| plain.first() != Some(first)))
    }
}

/// Runs of tokens of one length. Each starts as a text does.
#[derive(Default)]
pub struct Passages {
    pub fitted: Vec<Vec<i32>>,
    pub held_out: Vec<Vec<i32>>,
}

impl Passages {
    /// Without `validation`, some of `data` is held out. One of the two has text. `most` passages are taken of each.
    pub fn new(
        model: &LanguageModel,
        data: Option<&str>,
        validation: Option<&str>,
        effort: Effort,
        most: Option<usize>,
    ) -> Result<Self> {
        let tokenizer = Tokenizer::of(model)?;
        let tokens_of = |text: &str| match tokenizer.encode(text, false)? {
            tokens if tokens.len() >= FEWEST_TOKENS => Ok(tokens),
            tokens => Err(Error::data(format!("the text has only {} tokens", tokens.len()))
                .help(format!("give at least {FEWEST_TOKENS}, and better {}", USUALLY_FITTED + MOST_HELD_OUT))),
        };
        let (data, validation) = (data.map(tokens_of).transpose()?, validation.map(tokens_of).transpose()?);
        let fewest = data.iter().chain(&validation).map(Vec::len).min().unwrap_or(FEWEST_TOKENS);
        let length = (fewest / HELD_OUT_SHARE).min(LONGEST_PASSAGE).min(model.context);
        let start = Vec::from_iter(tokenizer.start_token()?);
        let cut = |tokens: Vec<i32>| {
            let passages = tokens.chunks_exact(length - start.len()).unique().map(|run| [&start, run].concat());
            spread(&passages.collect_vec(), most.unwrap_or(usize::MAX))
        };
        let mut fitted = data.map(cut).unwrap_or_default();
        let held_out = match validation {
            Some(tokens) => spread(&cut(tokens), 4 * MOST_HELD_OUT / length),
            None => spread(&fitted, fitted.len().div_ceil(HELD_OUT_SHARE).min(MOST_HELD_OUT / length)),
        };
        fitted.retain(|passage| !held_out.contains(passage));
        let tokens = match effort {
            Effort::Fast => 0,
            Effort::Balanced => USUALLY_FITTED,
            Effort::Best => 4 * USUALLY_FITTED,
        };
        Ok(Self { fitted: spread(&fitted, tokens / length), held_out })
    }

    pub(crate) fn length(&self) -> usize {
        self.held_out.first().map_or(0, Vec::len)
    }

    pub fn fitted_tokens(&self) -> usize {
        self.fitted.len() * self.length()
    }
}

fn spread(passages: &[Vec<i32>], most: usize) -> Vec<Vec<i32>> {
    some_of(&Vec::from_iter(0..passages.len()), most).into_iter().map(|place| passages[place].clone()).collect()
}
