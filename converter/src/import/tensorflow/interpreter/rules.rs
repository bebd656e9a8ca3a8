//! The table of every op that we read.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use quantize_graph::{Error, Result, ValueId};

use super::{Call, Datum, Interpreter, constants, control_flow, lists, spectra, switches, tables, variables};
use crate::import::builder::Builder;
use crate::import::tensorflow::ops::{self, Translate};

#[derive(Clone, Copy)]
pub(super) enum Rule {
    /// Takes and gives plain tensors.
    Tensors(Translate),
    /// Also handles lists or complex numbers.
    Data(for<'m> fn(&mut Builder, &Call<'m, '_>) -> Result<Vec<Datum<'m>>>),
    /// Steers the run. It sees its operands as they are, even failed ones.
    Structure(for<'m> fn(&mut Interpreter<'m>, &Call<'m, '_>) -> Result<Vec<Datum<'m>>>),
}

/// Rules, each with the names of its ops, separated by spaces.
pub(super) type Rules = &'static [(&'static str, Rule)];

/// For a node whose op is the name of a function.
pub(super) const CALL_BY_NAME: Rule = Rule::Structure(|run, call| run.call(&call.def.op, call));

/// What a rule gives for its node.
pub(super) type Made<'m> = Result<Vec<Datum<'m>>>;

pub(super) fn one<'m>(value: Result<ValueId>) -> Made<'m> {
    Ok(vec![Datum::Tensor(value?)])
}

static RULES: LazyLock<BTreeMap<&str, Rule>> = LazyLock::new(|| {
    let own = [
        constants::RULES,
        control_flow::RULES,
        lists::RULES,
        spectra::RULES,
        switches::RULES,
        tables::RULES,
        variables::RULES,
    ];
    let all = ops::all().map(|&(names, translate)| (names, Rule::Tensors(translate))).chain(own.concat());
    all.flat_map(|(names, rule)| names.split_whitespace().map(move |name| (name, rule))).collect()
});

/// The names of the TensorFlow ops that we read, sorted.
#[cfg(test)]
pub(crate) fn supported_ops() -> Vec<&'static str> {
    RULES.keys().copied().collect()
}

pub(super) fn find(op: &str) -> Option<Rule> {
    RULES.get(op).copied()
}

/// Why an op has no rule, where there is more to say than that.
pub(super) fn refusal(op: &str) -> Error {
    match op.trim_start_matches("Ref").trim_start_matches("Stateless") {
        "Enter" | "Exit" | "NextIteration" => Error::unsupported("part of a TensorFlow 1 loop that is not whole")
            .help("export a TensorFlow 2 SavedModel, or freeze with lower_control_flow=False"),
        "XlaCallModule" => Error::unsupported("a StableHLO program").help("export the model as TensorFlow ops or ONNX"),
        _ => Error::unsupported(""),
    }
}
