//! `--value NAME=V` and `--state IN=OUT`.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use quantize_graph::Error;
use serde::{Deserialize, Serialize};

/// An input to replace with a constant. As text, `NAME=16000`, or `NAME=1,2,3` with a number for each element.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub struct Value {
    /// The input's name.
    pub name: String,
    /// One number for all its elements, or one for each. `true` is 1, and `false` 0.
    pub numbers: Vec<f64>,
}

/// An output that the app feeds back as an input of the next call. As text, `IN=OUT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub struct State {
    /// The input's name.
    pub input: String,
    /// The output's name.
    pub output: String,
}

impl FromStr for Value {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |word: &str| match word.trim_matches([' ', '[', ']']).to_ascii_lowercase().as_str() {
            "true" => Some(1.0),
            "false" => Some(0.0),
            word => word.parse().ok().filter(|number: &f64| number.is_finite()),
        };
        let parse = |(name, list): (&str, &str)| {
            Some(Self { name: name.to_owned(), numbers: list.split(',').map(number).collect::<Option<_>>()? })
        };
        text.rsplit_once('=').and_then(parse).ok_or_else(|| misspelt(text, "an input and its numbers", "sr=16000"))
    }
}

impl FromStr for State {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('=') {
            Some((input, output)) if !input.is_empty() && !output.is_empty() => {
                Ok(Self { input: input.to_owned(), output: output.to_owned() })
            }
            _ => Err(misspelt(text, "an input and an output", "h=next_h")),
        }
    }
}

fn misspelt(text: &str, wanted: &str, example: &str) -> crate::Error {
    crate::Error(Error::options(format!("{text} is not {wanted}")).help(format!("join them with =, as in {example}")))
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.numbers.iter().join(","))
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.input, self.output)
    }
}

macro_rules! stored_as_text {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse().map_err(|error: crate::Error| error.0.message)
            }
        }

        impl From<$name> for String {
            fn from(option: $name) -> Self {
                option.to_string()
            }
        }
    )*};
}
stored_as_text!(Value, State);
