//! `--input NAME[=SHAPE]`, and the looser forms that lists take in JSON.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use quantize_graph::Error;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// An input to fix the shape of, or a tensor to start the model at. As text, `NAME` or `NAME=1,224,224,3`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Input {
    /// The tensor's name. `NAME` and `NAME:0` are the same.
    pub name: String,
    /// Its whole shape, batch included.
    pub shape: Option<Vec<usize>>,
}

impl FromStr for Input {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let Some((name, sizes)) = text.rsplit_once('=') else {
            return Ok(Self { name: text.to_owned(), shape: None });
        };
        let sizes = sizes.trim().trim_start_matches(['[', '(']).trim_end_matches([']', ')', ',']);
        let shape = sizes.split_terminator([',', 'x']).map(|size| size.trim().parse().ok().filter(|&size| size > 0));
        match shape.collect() {
            Some(shape) => Ok(Self { name: name.to_owned(), shape: Some(shape) }),
            None => Err(crate::Error(
                Error::options(format!("{sizes} is not a shape"))
                    .help(format!("give positive sizes, as in {name}=1,224,224,3")),
            )),
        }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.shape.as_ref().map_or(Ok(()), |shape| write!(f, "={}", shape.iter().join(",")))
    }
}

impl Serialize for Input {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Input {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(|error: crate::Error| D::Error::custom(error.0.message))
    }
}

/// Reads a list, of which one item may stand alone. `{"x": [1, 3]}` is `["x=1,3"]`.
pub(super) fn one_or_many<'de, D: Deserializer<'de>, T: DeserializeOwned>(from: D) -> Result<Vec<T>, D::Error> {
    let spelled = |(name, value): (String, Value)| match value {
        Value::Null => name,
        Value::String(text) => format!("{name}={text}"),
        value => format!("{name}={value}"),
    };
    let items = match Value::deserialize(from)? {
        Value::Null => Vec::new(),
        Value::Array(items) => items,
        Value::Object(shapes) => shapes.into_iter().map(spelled).map(Value::String).collect(),
        item => vec![item],
    };
    items.into_iter().map(|item| T::deserialize(item).map_err(D::Error::custom)).collect()
}

/// Reads a list of headings and numbers, or one text that lists them as the command line does.
pub(super) fn column_names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let name = |item: Value| match item {
        Value::Number(number) => Ok(number.to_string()),
        item => String::deserialize(item).map_err(D::Error::custom),
    };
    match Value::deserialize(from)? {
        Value::String(list) => Ok(list.split(',').map(str::to_owned).collect()),
        list => one_or_many(list).map_err(D::Error::custom)?.into_iter().map(name).collect(),
    }
}
