//! `--size DIM=N[,N…]`, `--resizable DIM` and `--signature KEY`.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use quantize_graph::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize};

use super::input::one_or_many;
use super::{Options, Target};

const MAX_SIZES: usize = 64;

/// A size to fix in every input that shares it. As text, `DIM=64`, or `DIM=16,32,64` for a signature each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub struct Size {
    /// `batch`, a name that the source gives, or `INPUT:AXIS` in the source's layout.
    pub dimension: String,
    /// One for each signature, or one for all.
    pub values: Vec<usize>,
}

impl FromStr for Size {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.rsplit_once('=').and_then(|(dimension, list)| {
            let words = list.trim().trim_matches(['[', ']', '(', ')']).split_terminator(',');
            let values: Vec<_> =
                words.map(|word| word.trim().parse().ok().filter(|&size| size > 0)).collect::<Option<_>>()?;
            (!values.is_empty()).then(|| Self { dimension: dimension.trim().to_owned(), values })
        });
        parsed.ok_or_else(|| {
            crate::Error(
                Error::options(format!("{text} is not DIM=N"))
                    .help("give positive sizes, as in batch=4 or input_ids:1=32,64"),
            )
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.dimension, self.values.iter().join(","))
    }
}

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map_err(|error: crate::Error| error.0.message)
    }
}

impl From<Size> for String {
    fn from(size: Size) -> Self {
        size.to_string()
    }
}

impl Options {
    /// How many signatures `--size` makes of each of the source's.
    pub(crate) fn size_count(&self) -> usize {
        self.size.iter().map(|size| size.values.len()).max().unwrap_or(1)
    }

    /// `--size` with the values of just one of those.
    pub(crate) fn sizes_at(&self, place: usize) -> Vec<Size> {
        let single = |size: &Size| Size { values: vec![size.values[place.min(size.values.len() - 1)]], ..size.clone() };
        self.size.iter().map(single).collect()
    }

    /// `size_N`, or `size_NxM` where several lists differ. Absent if there is no list.
    pub(crate) fn size_key(&self, place: usize) -> Option<String> {
        let mut values =
            self.size.iter().filter(|size| size.values.len() > 1).map(|size| size.values[place]).collect_vec();
        if values.iter().all_equal() {
            values.truncate(1);
        }
        (!values.is_empty()).then(|| format!("size_{}", values.iter().join("x")))
    }

    pub(super) fn check_sizes(&self) -> Result<()> {
        let count = self.size_count();
        let (message, help) = if self.size.iter().any(|size| size.values.is_empty() || size.values.contains(&0)) {
            ("--size has no value, or one of 0".to_owned(), "give positive sizes")
        } else if self.size.iter().any(|size| ![1, count].contains(&size.values.len())) {
            ("the lists of --size differ in length".to_owned(), "give each one value, or one for each signature")
        } else if let Some(twice) = self.size.iter().map(|size| &size.dimension).duplicates().next() {
            (format!("--size names {twice} twice"), "list its values in one option, with commas")
        } else if count > MAX_SIZES {
            (format!("--size lists {count} values, and the limit is {MAX_SIZES}"), "list fewer, or use --resizable")
        } else if !(0..count).map(|place| self.size_key(place)).all_unique() {
            ("--size lists a value twice".to_owned(), "leave one out")
        } else if !self.resizable.is_empty() && self.is_for_microcontroller() {
            (
                "a microcontroller plans its memory once, so no size can stay open for --resizable".to_owned(),
                "fix the size with --size or --input, or use --target litert",
            )
        } else if !self.resizable.is_empty() && self.target == Some(Target::Gpu) {
            (
                "the GPU compiles a model for fixed sizes, so none can stay open for --resizable".to_owned(),
                "list the sizes that you need with --size, or use --target litert",
            )
        } else {
            return Ok(());
        };
        Err(Error::options(message).help(help))
    }

    pub(crate) fn is_for_microcontroller(&self) -> bool {
        !matches!(self.target, None | Some(Target::LiteRt | Target::Gpu))
    }
}

/// Reads one key or a list of them, and joins those with commas.
pub(super) fn signature_keys<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let keys: Vec<String> = one_or_many(from)?;
    Ok((!keys.is_empty()).then(|| keys.join(",")))
}
