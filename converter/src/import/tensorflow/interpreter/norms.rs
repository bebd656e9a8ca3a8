//! Notes the statistics of `tf.nn.batch_normalization`, which is how Keras 3 exports every batch norm.
//!
//! It is plain arithmetic, known by the names of its nodes: `add` adds epsilon to the variance, `mul_2` scales the mean,
//! and `mul_1` scales the data.

use std::collections::BTreeMap;

use quantize_graph::{Build, SpelledOutNorm, Tensor};

use super::{Call, Interpreter};

/// Both are by the scope of the norm.
#[derive(Default)]
pub(super) struct Norms {
    means: BTreeMap<String, Tensor>,
    variances: BTreeMap<String, Tensor>,
}

impl Norms {
    pub fn finish(mut self) -> Vec<SpelledOutNorm> {
        let norms = self.means.into_iter().filter_map(|(scope, mean)| {
            let variance = self.variances.remove(&scope)?;
            Some(SpelledOutNorm { product: format!("{scope}batchnorm/mul_1"), mean, variance })
        });
        norms.collect()
    }
}

impl<'m> Interpreter<'m> {
    /// Keeps the first operand of the node `name`, if that is a norm's mean or variance.
    pub(super) fn note_norm(&mut self, name: &str, call: &Call<'m, '_>) {
        let Some((scope, role @ ("add" | "mul_2"))) = name.rsplit_once("batchnorm/") else { return };
        let Ok(value) = call.operand(0).and_then(|operand| self.load(operand)?.tensor()) else { return };
        if let Some(constant) = self.builder.constant_of(value) {
            let noted = if role == "add" { &mut self.norms.variances } else { &mut self.norms.means };
            noted.insert(scope.to_owned(), constant.clone());
        }
    }
}
