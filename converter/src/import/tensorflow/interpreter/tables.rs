//! Tables of integer keys, which the SavedModel fills as it is loaded.

use quantize_graph::{Build, Error, Result};

use super::rules::Rule::Structure;
use super::rules::{Made, Rules, one};
use super::{Call, Datum, Interpreter};
use crate::import::compose::look_up;

pub(super) const RULES: Rules = &[
    ("HashTableV2", Structure(|_, call| Ok(vec![Datum::Variable(&call.def.name)]))),
    ("InitializeTableV2 LookupTableImportV2", Structure(fill)),
    ("LookupTableFindV2", Structure(find)),
];

fn name<'m>(call: &Call<'m, '_>) -> Result<&'m str> {
    match call.operand(0)? {
        Datum::Variable(name) => Ok(name),
        _ => Err(Error::unsupported("its table is not a constant one")),
    }
}

fn fill<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Made<'m> {
    if !run.variables.is_restoring {
        return Err(Error::unsupported("it changes a table"));
    }
    let entries = [run.load(call.operand(1)?)?.tensor()?, run.load(call.operand(2)?)?.tensor()?];
    run.tables.insert(name(call)?, entries);
    Ok(Vec::new())
}

fn find<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Made<'m> {
    let unknown = || Error::unsupported("its table holds text, or is not filled from constants");
    let ([keys, values], x, fallback) =
        (*run.tables.get(name(call)?).ok_or_else(unknown)?, call.tensor(1)?, call.tensor(2)?);
    one(run.within(call.trace, |b| {
        let keys = b.known_integers(keys, "keys")?;
        b.reshape(values, &[keys.len()]).and_then(|values| look_up(b, x, &keys, values, fallback))
    }))
}
