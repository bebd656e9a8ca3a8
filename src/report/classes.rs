//! Accuracy by class, and the samples whose class the conversion changed.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{OutputError, Report};

/// How one class of the labelled samples fares.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClassAccuracy {
    /// Its number.
    pub label: usize,
    /// How many samples have it.
    pub samples: usize,
    /// The share of those, from 0 to 1, that the source gets right.
    pub source_accuracy: f64,
    /// The share that the converted model gets right.
    pub converted_accuracy: f64,
}

/// A labelled sample whose top class is not the source's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Flip {
    /// Its place among the samples that were given, counted from 0.
    pub sample: usize,
    /// The name of its file, if it is an image.
    pub file: Option<String>,
    /// Its true class.
    pub label: usize,
    /// The source's top class.
    pub source_class: usize,
    /// The converted model's.
    pub converted_class: usize,
}

/// `tops` has the source's and the converted model's class for each sample. The greatest loss comes first.
pub(super) fn by_class(tops: &[[usize; 2]], labels: &[usize]) -> Vec<ClassAccuracy> {
    let of_class = |(label, tops): (usize, Vec<&[usize; 2]>)| {
        let accuracy = |side: usize| tops.iter().filter(|tops| tops[side] == label).count() as f64 / tops.len() as f64;
        ClassAccuracy { label, samples: tops.len(), source_accuracy: accuracy(0), converted_accuracy: accuracy(1) }
    };
    let gain = |class: &ClassAccuracy| class.converted_accuracy - class.source_accuracy;
    let classes = labels.iter().copied().zip(tops).into_group_map().into_iter().map(of_class);
    classes.sorted_by(|a, b| gain(a).total_cmp(&gain(b)).then(a.label.cmp(&b.label))).collect()
}

impl Report {
    /// Its name if the model has one for it, or else its number.
    pub(super) fn class_name(&self, output: &OutputError, class: &usize) -> String {
        let mut ports =
            self.converted.outputs.iter().chain(&self.source.outputs).filter(|port| port.name == output.name);
        ports.find_map(|port| port.class_names.get(*class)).cloned().unwrap_or_else(|| class.to_string())
    }
}
