//! The built-in layers. Each module lists the classes that it imports in its `KINDS`.

pub(super) mod activation;
mod attention;
mod categories;
mod containers;
mod convolution;
mod convolutional_lstm;
mod dense;
pub(super) mod image;
pub(super) mod merging;
pub(super) mod normalization;
mod recurrent;
mod reshaping;
mod resizing;
mod volume;

pub(super) use containers::FOLD_TIME;

use super::argument::Argument;
use super::kind::Kind;

pub(super) const KINDS: &[&[Kind]] = &[
    activation::KINDS,
    attention::KINDS,
    categories::KINDS,
    containers::KINDS,
    convolution::KINDS,
    convolutional_lstm::KINDS,
    dense::KINDS,
    image::KINDS,
    merging::KINDS,
    normalization::KINDS,
    recurrent::KINDS,
    reshaping::KINDS,
    resizing::KINDS,
    volume::KINDS,
];

/// The variables of a layer with `N` kernels, and a bias unless it has turned that off.
fn kernels_and_bias<const N: usize>(config: &Argument) -> [usize; 2] {
    [N + usize::from(config.is_set("use_bias", true)), 0]
}
