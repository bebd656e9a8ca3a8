//! The nesting of `forward`'s arguments and results, which the graph has as flat lists.

use itertools::Itertools;
use quantize_graph::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use super::package::EXPORT_AGAIN;
use super::schema::{CallSignature, GraphModule};

#[derive(Deserialize)]
struct Tree {
    /// Absent for a leaf.
    r#type: Option<String>,
    context: Value,
    children_spec: Vec<Tree>,
}

#[derive(Clone)]
enum Key {
    Name(String),
    Place(usize),
}

/// The keys that lead to a leaf.
pub(super) struct Path(Vec<Key>);

impl Path {
    /// `logits`, `hidden_states_2` or `output_1_scores`.
    pub fn name(&self) -> String {
        let word = |key: &Key| match key {
            Key::Name(name) => name.clone(),
            Key::Place(place) => place.to_string(),
        };
        match self.0.first() {
            None => "output_0".to_owned(),
            Some(Key::Name(_)) => self.0.iter().map(word).join("_"),
            Some(Key::Place(_)) => format!("output_{}", self.0.iter().map(word).join("_")),
        }
    }

    pub fn has_names(&self) -> bool {
        self.0.iter().any(|key| matches!(key, Key::Name(_)))
    }

    /// What the export's conditions call an argument: `L['cache'][0]`.
    pub fn in_python(&self) -> String {
        let index = |key: &Key| match key {
            Key::Name(name) => format!("['{name}']"),
            Key::Place(place) => format!("[{place}]"),
        };
        format!("L{}", self.0.iter().map(index).join(""))
    }
}

pub(super) fn of_arguments(module: &GraphModule) -> Result<Vec<Path>> {
    let signature = signature(module)?;
    let (tree, mut paths) = (parse(&signature.in_spec)?, Vec::new());
    let [positional, by_keyword] = &tree.children_spec[..] else { return Err(damaged()) };
    for (place, argument) in positional.children_spec.iter().enumerate() {
        let name = signature.forward_arg_names.as_ref().and_then(|names| names.get(place)).cloned();
        argument.gather(module, vec![Key::Name(name.unwrap_or(format!("input_{place}")))], &mut paths);
    }
    by_keyword.gather(module, Vec::new(), &mut paths);
    Ok(paths)
}

pub(super) fn of_results(module: &GraphModule) -> Result<Vec<Path>> {
    let mut paths = Vec::new();
    parse(&signature(module)?.out_spec)?.gather(module, Vec::new(), &mut paths);
    Ok(paths)
}

fn signature(module: &GraphModule) -> Result<&CallSignature> {
    module.module_call_graph.first().and_then(|root| root.signature.as_ref()).ok_or_else(damaged)
}

fn parse(text: &str) -> Result<Tree> {
    serde_json::from_str(text)
        .map(|(_version, tree): (u64, Tree)| tree)
        .map_err(|error| damaged().detail(error.to_string()))
}

pub(super) fn damaged() -> Error {
    Error::model("the archive does not say what forward takes and gives").help(EXPORT_AGAIN)
}

impl Tree {
    fn gather(&self, module: &GraphModule, keys: Vec<Key>, paths: &mut Vec<Path>) {
        if self.r#type.is_none() {
            return paths.push(Path(keys));
        }
        let names = self.names(module).filter(|names| names.len() == self.children_spec.len());
        for (place, child) in self.children_spec.iter().enumerate() {
            let key = names.as_ref().map_or(Key::Place(place), |names| Key::Name(names[place].clone()));
            child.gather(module, [&keys[..], &[key]].concat(), paths);
        }
    }

    /// The keys of a dict, or the fields of a named tuple or a dataclass.
    fn names(&self, module: &GraphModule) -> Option<Vec<String>> {
        let context = self.context.as_str()?;
        if let Some(tuple) = module.treespec_namedtuple_fields.get(context) {
            return Some(tuple.field_names.clone());
        }
        let keys: Vec<Value> = serde_json::from_str(context).ok()?;
        // A dataclass lists the fields that have values, and then those that are None.
        let keys = if let [Value::Array(fields), Value::Array(_)] = &keys[..] { fields } else { &keys };
        Some(keys.iter().map(|key| key.as_str().map_or_else(|| key.to_string(), str::to_owned)).collect())
    }
}
