//! The order of a model's outputs, where they are in a dict.
//!
//! The layers around a nested model name its outputs by number. Keras numbers a dict by sorted key, and later releases
//! an `OrderedDict` as it was filled. JSON tells neither those two apart, nor the key 10 from the key "10", which sorts
//! before "2". Two things in a file still give the order away: the shapes beside the numbers, and the list of layers,
//! where those that feed no other come in the order of their outputs.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::argument::Argument;
use super::network::{Layer, Network};
use super::recorded::{self, History, Shape};
use super::version::Habit;

/// What the model around a nested one takes from a call of it.
#[derive(Clone)]
pub(super) struct Use {
    pub output: usize,
    pub shape: Option<Shape>,
}

/// The mentions of `model`'s `outputs`, in order; `None` if the file leaves open which ones `uses` means.
pub(super) fn in_order<'a>(
    network: &'a Network,
    model: &Layer,
    outputs: &'a Argument,
    uses: &[Use],
) -> Option<Vec<&'a Argument>> {
    let by_text = flattened(outputs, Keys::Text);
    if by_text.len() < 2 || !has_dict(outputs) {
        return Some(by_text);
    }
    let evidence = Evidence::of(network, model);
    let sorted = [by_text.clone(), flattened(outputs, Keys::Integers)];
    let mut possible = sorted.into_iter().filter(|order| evidence.allows(order, uses));
    match (possible.next(), possible.next()) {
        (Some(only), None) => Some(only),
        (Some(a), Some(b)) => uses.iter().all(|used| a.get(used.output) == b.get(used.output)).then_some(a),
        (None, _) if uses.is_empty() => Some(by_text),
        (None, _) if !network.version.has(Habit::KeepsOrderedDicts) => None,
        (None, _) => {
            let places: Vec<_> = by_text.iter().map(|output| evidence.place(output)).collect::<Option<_>>()?;
            let as_listed = places.into_iter().zip(by_text).sorted_by_key(|&(place, _)| place);
            let as_listed = as_listed.map(|(_, output)| output).collect_vec();
            evidence.allows(&as_listed, uses).then_some(as_listed)
        }
    }
}

/// Whether the order of the tensors in `structure` depends on the type of its keys.
pub(super) fn depends_on_key_type(structure: &Argument) -> bool {
    flattened(structure, Keys::Text) != flattened(structure, Keys::Integers)
}

#[derive(Clone, Copy, PartialEq)]
enum Keys {
    Text,
    /// Wherever all keys of a dict could be integers.
    Integers,
}

fn flattened(structure: &Argument, keys: Keys) -> Vec<&Argument> {
    if recorded::history(structure).is_some() {
        return vec![structure];
    }
    let items = match structure {
        Argument::List(items) => items.iter().collect(),
        Argument::Dict(fields) if keys == Keys::Integers && fields.keys().all(|key| integer(key).is_some()) => {
            fields.iter().sorted_by_key(|(key, _)| integer(key)).map(|(_, item)| item).collect()
        }
        Argument::Dict(fields) => fields.values().collect(),
        _ => Vec::new(),
    };
    items.into_iter().flat_map(|item| flattened(item, keys)).collect()
}

/// The integer that Python would write as `key`.
fn integer(key: &str) -> Option<i64> {
    key.parse().ok().filter(|integer: &i64| integer.to_string() == key)
}

fn has_dict(structure: &Argument) -> bool {
    match structure {
        Argument::List(items) => items.iter().any(has_dict),
        other => matches!(other, Argument::Dict(_)),
    }
}

struct Evidence<'a> {
    /// Where each layer that is called once, and feeds no other, stands in the model's list.
    last_layers: HashMap<&'a str, usize>,
    /// Of the tensors that do feed a layer.
    shapes: HashMap<History<'a>, Shape>,
}

impl<'a> Evidence<'a> {
    fn of(network: &'a Network, model: &Layer) -> Self {
        let layers = model.child_ids().map(|id| &network.layers[id]);
        let operands = layers.clone().flat_map(|layer| recorded::mentions(&layer.calls)).collect_vec();
        let feeding: HashSet<_> = operands.iter().map(|(tensor, _)| tensor.layer).collect();
        let is_last = |layer: &Layer| layer.calls.items().len() == 1 && !feeding.contains(&layer.name[..]);
        let last_layers = layers.filter(|layer| is_last(layer)).map(|layer| &layer.name[..]).zip(0..).collect();
        let shapes = operands.into_iter().filter_map(|(tensor, shape)| Some((tensor, shape?))).collect();
        Self { last_layers, shapes }
    }

    fn place(&self, output: &Argument) -> Option<usize> {
        self.last_layers.get(recorded::history(output)?.layer).copied()
    }

    fn allows(&self, order: &[&Argument], uses: &[Use]) -> bool {
        let fits = |used: &Use| {
            let tensor = order.get(used.output).and_then(|output| recorded::history(output));
            match (tensor.and_then(|tensor| self.shapes.get(&tensor)), &used.shape) {
                (Some(inside), Some(outside)) => recorded::agree(inside, outside),
                _ => true,
            }
        };
        order.iter().filter_map(|output| self.place(output)).unique().is_sorted() && uses.iter().all(fits)
    }
}
