//! The table of what can be imported, and how.

use std::collections::HashMap;
use std::sync::LazyLock;

use quantize_graph::{Result, ValueId};

use super::argument::Argument;
use super::call::{Call, Signal};
use super::version::Habit;
use super::{layers, ops};

pub(super) struct Kind {
    /// The classes that it stands for.
    pub names: &'static [&'static str],
    pub import: Import,
    /// From a config, the number of variables that can be trained, and the number that cannot.
    pub variables: fn(&Argument) -> [usize; 2],
}

#[derive(Clone, Copy)]
pub(super) enum Import {
    One(fn(&mut Call) -> Result<ValueId>, Masking),
    /// Gives any number of results, and their masks.
    Many(fn(&mut Call) -> Result<Vec<Signal>>),
}

/// What becomes of the mask of a layer's input.
#[derive(Clone, Copy)]
pub(super) enum Masking {
    Dropped,
    Kept,
    /// It depends on more than the file says.
    Uncertain,
    /// Kept by the releases with this habit, and uncertain in the others.
    KeptBy(Habit),
    /// Uncertain in the releases with this habit, and kept by the others.
    KeptUnless(Habit),
}

impl Kind {
    pub const fn new(names: &'static [&'static str], import: fn(&mut Call) -> Result<ValueId>) -> Self {
        Self { names, import: Import::One(import, Masking::Dropped), variables: |_| [0, 0] }
    }

    pub const fn many(names: &'static [&'static str], import: fn(&mut Call) -> Result<Vec<Signal>>) -> Self {
        Self { names, import: Import::Many(import), variables: |_| [0, 0] }
    }

    pub const fn mask(self, masking: Masking) -> Self {
        match self.import {
            Import::One(import, _) => Self { import: Import::One(import, masking), ..self },
            Import::Many(_) => panic!("it gives its own masks"),
        }
    }

    pub const fn variables(self, variables: fn(&Argument) -> [usize; 2]) -> Self {
        Self { variables, ..self }
    }

    pub fn named(class: &str) -> Option<&'static Self> {
        static BY_NAME: LazyLock<HashMap<&str, &Kind>> = LazyLock::new(|| entries().collect());
        BY_NAME.get(class).copied()
    }
}

fn entries() -> impl Iterator<Item = (&'static str, &'static Kind)> {
    let kinds = layers::KINDS.iter().chain(ops::KINDS).copied().flatten();
    kinds.flat_map(|kind| kind.names.iter().map(move |&name| (name, kind)))
}

/// Every layer, `keras.ops` class and TensorFlow function that a Keras file may use, sorted.
#[cfg(test)]
pub(crate) fn supported_ops() -> Vec<&'static str> {
    let mut names: Vec<_> = entries().map(|(name, _)| name).collect();
    names.sort_unstable();
    names
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    #[test]
    fn no_class_is_listed_twice() {
        assert_eq!(super::supported_ops().into_iter().duplicates().collect_vec(), [""; 0]);
    }
}
