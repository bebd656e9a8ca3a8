//! Keeps `docs/operators.md` equal to the tables that the importers dispatch on.

use itertools::Itertools;

use super::{keras, onnx, tensorflow, torch};
use crate::tflite::read as tflite;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operators.md");

const INTRODUCTION: &str = "\
# Operators

The operators and layers that each importer reads. Apart from [lengths that the model decides](detectors.md), an operand that states
a shape, an axis or a padding must be computable at conversion time. A form of a listed operator that we cannot reproduce is refused with
the reason, and all refused operators are reported at once. `--input` and `--output` cut a model around them.

This page is generated: `UPDATE_DOCS=1 cargo test -p quantize-converter operators_page` rewrites it.
";

/// One table row for each initial.
fn section(title: &str, mut names: Vec<&str>) -> String {
    names.sort_by_key(|name| name.to_lowercase());
    let initial = |name: &&&str| name.chars().next().unwrap_or(' ').to_ascii_uppercase();
    let row = |(initial, names): (char, Vec<&&str>)| {
        format!("| {initial} | {} |\n", names.iter().map(|name| format!("`{name}`")).join(", "))
    };
    let groups = names.iter().chunk_by(initial);
    let rows: String = groups.into_iter().map(|(initial, names)| row((initial, names.collect()))).collect();
    format!("\n## {title}\n\n| | {} names |\n|---|---|\n{rows}", names.len())
}

#[test]
fn the_page_lists_what_the_importers_read() {
    let page = [
        INTRODUCTION.to_owned(),
        section("TensorFlow: SavedModel and frozen graph", tensorflow::supported_ops()),
        section("Keras", keras::supported_ops()),
        section("ONNX", onnx::supported_ops()),
        section("PyTorch", torch::supported_ops()),
        section("TFLite", tflite::supported_ops()),
    ]
    .concat();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, &page).unwrap();
    }
    assert!(std::fs::read_to_string(PAGE).unwrap() == page, "docs/operators.md is stale: run with UPDATE_DOCS=1");
}
