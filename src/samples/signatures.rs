//! Picks out the sources that are meant for one of a model's signatures.

use quantize_graph::{Error, Result};

use super::{Binding, Data};

impl Data {
    /// The sources that name one of the `own` keys, if any does. `keys` are all that the model's signatures go by.
    pub(crate) fn named_for(&self, own: &[String], keys: &[String]) -> Result<Option<Data>> {
        let mut data = Data::new();
        for (binding, source) in &self.sources {
            if let Some((_, binding)) = without_key(binding, keys).filter(|(key, _)| own.contains(key)) {
                data.sources.push((binding, source.clone()));
            }
        }
        for (key, samples) in &self.of_signatures {
            // A lone signature cannot be mistaken.
            if own.contains(key) || keys.len() == 1 {
                data.sources.extend(samples.sources.iter().cloned());
            } else if !keys.contains(key) {
                return Err(Error::data(format!(
                    "there are samples for signature {key}, but the model has none of that name"
                ))
                .help(format!("its signatures are {}", keys.join(", "))));
            }
        }
        Ok((!data.is_empty()).then_some(data))
    }

    /// The sources that name none of the `keys`, nor an input that `is_foreign`.
    pub(crate) fn for_any_signature(&self, keys: &[String], is_foreign: impl Fn(&str) -> bool) -> Data {
        let is_general = |binding: &Binding| {
            without_key(binding, keys).is_none() && !matches!(binding, Binding::Name(name) if is_foreign(name))
        };
        Data {
            sources: self.sources.iter().filter(|(binding, _)| is_general(binding)).cloned().collect(),
            ..Data::new()
        }
    }
}

/// Splits `KEY:NAME`, where the name may be left out. `NAME:0` is a tensor.
fn without_key<'k>(binding: &Binding, keys: &'k [String]) -> Option<(&'k String, Binding)> {
    let Binding::Name(name) = binding else { return None };
    keys.iter().find_map(|key| match name.strip_prefix(key.as_str())?.strip_prefix(':')? {
        "0" => None,
        "" => Some((key, Binding::Auto)),
        input => Some((key, Binding::Name(input.to_owned()))),
    })
}
