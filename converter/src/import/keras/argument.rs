//! The Python values that Keras writes as JSON.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use quantize_graph::{Error, Result};
use serde_json::Value;

use super::EXPORT_ADVICE;

/// `serde_json`'s own limit. Each nested model takes three levels.
const MAX_DEPTH: usize = 128;

pub(super) type Arguments = BTreeMap<String, Argument>;

/// A result of a step of the plan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Edge {
    pub step: usize,
    /// Absent where the step must have just one.
    pub output: Option<usize>,
}

impl Edge {
    pub fn place(self) -> (usize, usize) {
        (self.step, self.output.unwrap_or(0))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Argument {
    #[default]
    None,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    /// Also a tuple or an array.
    List(Vec<Argument>),
    Dict(Arguments),
    Ellipsis,
    Tensor(Edge),
}

impl Argument {
    /// `serde_json` bounds the nesting, and with it every recursion over a config.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let value = serde_json::from_slice(json).or_else(|_| serde_json::from_slice(&with_finite_numbers(json)));
        value.map(Self::from_json).map_err(|error| {
            if error.to_string().starts_with("recursion limit") {
                return Error::unsupported(format!(
                    "the model's config nests deeper than the limit of {MAX_DEPTH} levels"
                ))
                .help(EXPORT_ADVICE);
            }
            Error::model(format!("the model's config is damaged: {error}"))
        })
    }

    fn from_json(value: Value) -> Self {
        match value {
            Value::Null => Self::None,
            Value::Bool(flag) => Self::Bool(flag),
            Value::Number(number) => {
                number.as_i64().map_or_else(|| Self::Float(number.as_f64().unwrap_or(f64::NAN)), Self::Integer)
            }
            Value::String(text) => Self::Text(text),
            Value::Array(items) => Self::List(items.into_iter().map(Self::from_json).collect()),
            Value::Object(fields) => {
                Self::Dict(fields.into_iter().map(|(key, value)| (key, Self::from_json(value))).collect()).untagged()
            }
        }
    }

    /// Unwraps the Python types that JSON lacks.
    fn untagged(mut self) -> Self {
        match self.get("class_name").text() {
            Some("__ellipsis__") => Self::Ellipsis,
            Some("__slice__") => self.take("config"),
            Some("__tuple__" | "__numpy__" | "__tensor__" | "TensorShape") => match self.take("config") {
                Self::None => self.take("items"),
                mut config @ Self::Dict(_) => config.take("value"),
                items => items,
            },
            _ => self,
        }
    }

    pub fn get(&self, key: &str) -> &Self {
        match self {
            Self::Dict(fields) => fields.get(key).unwrap_or(&Self::None),
            _ => &Self::None,
        }
    }

    pub fn take(&mut self, key: &str) -> Self {
        match self {
            Self::Dict(fields) => fields.remove(key).unwrap_or_default(),
            _ => Self::None,
        }
    }

    pub fn set(&mut self, key: &str, value: Self) {
        if let Self::Dict(fields) = self {
            fields.insert(key.to_owned(), value);
        }
    }

    pub fn is_none(&self) -> bool {
        *self == Self::None
    }

    /// Whether the option `key` is set, as `default` says when it is absent.
    pub fn is_set(&self, key: &str, default: bool) -> bool {
        match self.get(key) {
            Self::None => default,
            value => !matches!(value, Self::Bool(false) | Self::Integer(0)),
        }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Integer(integer) => Some(integer as f64),
            Self::Float(float) => Some(float),
            _ => None,
        }
    }

    /// The items of a list. Anything else is one item, but for `None`.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::None => &[],
            Self::List(items) => items,
            one => std::slice::from_ref(one),
        }
    }

    /// All that is in nested lists and dicts, in Keras's order: a dict goes by sorted key.
    pub fn leaves(&self) -> Vec<&Self> {
        match self {
            Self::List(items) => items.iter().flat_map(Self::leaves).collect(),
            Self::Dict(fields) => fields.values().flat_map(Self::leaves).collect(),
            leaf => vec![leaf],
        }
    }

    pub fn edges(&self) -> impl Iterator<Item = Edge> {
        self.leaves().into_iter().filter_map(|leaf| if let Self::Tensor(edge) = leaf { Some(*edge) } else { None })
    }
}

/// Python writes `Infinity` and `NaN`, which JSON lacks. 1e308 is infinite as a float32.
fn with_finite_numbers(json: &[u8]) -> Vec<u8> {
    let (mut plain, mut rest, mut in_string) = (Vec::with_capacity(json.len()), json, false);
    while !rest.is_empty() {
        let (length, spelling): (usize, &[u8]) = match rest {
            [b'\\', _, ..] if in_string => (2, &rest[..2]),
            _ if !in_string && rest.starts_with(b"Infinity") => (8, b"1e308"),
            _ if !in_string && rest.starts_with(b"NaN") => (3, b"\"NaN\""),
            _ => (1, &rest[..1]),
        };
        in_string ^= spelling == b"\"";
        plain.extend(spelling);
        rest = &rest[length..];
    }
    plain
}

/// As Python shows it, but short.
impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        match self {
            Self::None => f.write_str("None"),
            Self::Bool(flag) => f.write_str(if *flag { "True" } else { "False" }),
            Self::Integer(integer) => write!(f, "{integer}"),
            Self::Float(float) => write!(f, "{float:?}"),
            Self::Text(text) => write!(f, "'{text:.60}'"),
            Self::List(items) if items.len() <= SHOWN => write!(f, "[{}]", items.iter().join(", ")),
            Self::List(_) => f.write_str("[...]"),
            Self::Dict(_) => match self.get("config").text().or(self.get("class_name").text()) {
                Some(name) => write!(f, "{name:.60}"),
                None => f.write_str("{...}"),
            },
            Self::Ellipsis => f.write_str("..."),
            Self::Tensor(_) => f.write_str("<tensor>"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn python_values_are_unwrapped() {
        let json = br#"[{"class_name": "__tuple__", "items": [1, null]}, "Infinity \" NaN", -Infinity,
            {"class_name": "__numpy__", "config": {"value": [0.5], "dtype": "float32"}}]"#;
        assert_eq!(Argument::parse(json).unwrap().to_string(), "[[1, None], 'Infinity \" NaN', -1e308, [0.5]]");
    }

    #[test]
    fn endless_nesting_is_refused() {
        assert!(Argument::parse(&[b'['; 100_000]).unwrap_err().message.contains("limit of 128 levels"));
    }
}
