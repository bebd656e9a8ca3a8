//! The shapes that Keras 3 writes beside the tensors of a config. They settle what the options leave open.

use super::argument::Argument;

/// An open size is `None`.
pub(super) type Shape = Vec<Option<usize>>;

/// The shapes of a call's first operand and first result as the model was built, where the file states them.
#[derive(Clone, Default)]
pub(super) struct Recorded {
    pub input: Option<Shape>,
    pub output: Option<Shape>,
}

/// Reads a list of sizes.
pub(super) fn shape(sizes: &Argument) -> Option<Shape> {
    let Argument::List(sizes) = sizes else { return None };
    let size = |size: &Argument| match *size {
        Argument::None => Some(None),
        Argument::Integer(size) => usize::try_from(size).ok().map(Some),
        _ => None,
    };
    sizes.iter().map(size).collect()
}

/// Whether one tensor could have both shapes.
pub(super) fn agree(a: &[Option<usize>], b: &[Option<usize>]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.is_none() || b.is_none() || a == b)
}

/// What Keras 2 writes in place of a layer's name, for a first argument that is no tensor.
pub(super) const CONSTANT: &str = "_CONSTANT_VALUE";

/// A tensor as a config names it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct History<'a> {
    pub layer: &'a str,
    pub call: i64,
    pub output: i64,
}

/// The tensor that `argument` names, if it is one.
pub(super) fn history(argument: &Argument) -> Option<History<'_>> {
    let is_tagged = argument.get("class_name").text() == Some("__keras_tensor__");
    match if is_tagged { argument.get("config").get("keras_history") } else { argument }.items() {
        [Argument::Text(layer), Argument::Integer(call), Argument::Integer(output), ..] if layer != CONSTANT => {
            Some(History { layer, call: *call, output: *output })
        }
        _ => None,
    }
}

/// Every tensor that `argument` names, in order, each with its shape if that is stated.
pub(super) fn mentions(argument: &Argument) -> Vec<(History<'_>, Option<Shape>)> {
    let (mut found, mut unseen) = (Vec::new(), vec![argument]);
    while let Some(argument) = unseen.pop() {
        if let Some(tensor) = history(argument) {
            found.push((tensor, shape(argument.get("config").get("shape"))));
        }
        // Keras 2 lists a call's other tensors inside the mention of its first.
        match argument {
            Argument::List(items) => unseen.extend(items.iter().rev()),
            Argument::Dict(_) if history(argument).is_some() => {}
            Argument::Dict(fields) => unseen.extend(fields.values().rev()),
            _ => {}
        }
    }
    found
}
