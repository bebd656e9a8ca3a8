//! Which options a language model takes, and which only it does.

use quantize_graph::{Error, Result};

use super::recipe::{portable, to_object};
use super::{IoType, Options, Target};

#[rustfmt::skip]
const FOR_LANGUAGE: [&str; 15] = [
    "allow_poor", "block_size", "context", "effort", "io", "max_drop", "min_sqnr", "rules", "runtime_version", "samples",
    "scheme", "strip_traces", "target", "weight_bits", "without",
];

impl Options {
    pub(crate) fn check_for_language(&self) -> Result<()> {
        let set = to_object(&portable(self));
        let others = [
            ("labels", self.labels.is_some()),
            ("stats", self.stats.is_some()),
            ("debug_info", self.debug_info.is_some()),
            ("class_names", self.class_names.is_some()),
            ("target", self.target.is_some_and(|target| target != Target::LiteRt)),
            ("io", self.io.is_some_and(|io| io != IoType::Float32)),
        ];
        let others = others.into_iter().filter(|(_, is_set)| *is_set).map(|(key, _)| key);
        if let Some(key) = set.keys().map(String::as_str).filter(|key| !FOR_LANGUAGE.contains(key)).chain(others).next()
        {
            return Err(Error::options(format!("--{} does not apply to a language model", key.replace('_', "-")))
                .help("leave it out"));
        }
        if self.rules.iter().any(|rule| rule.range.is_some()) {
            return Err(
                Error::options("a language model has no ranges to pin").help(r#"leave "range" out of the rules"#)
            );
        }
        self.check()
    }

    /// For any other model, whose scheme is int8 unless one is named.
    pub(crate) fn check_for_graph(&self) -> Result<()> {
        if self.context.is_some() {
            return Err(Error::options("--context is for a language model in a Hugging Face folder")
                .help("leave it out; --size and --input fix other models' sizes"));
        }
        self.check_blocks(Some(self.scheme()))
    }
}
