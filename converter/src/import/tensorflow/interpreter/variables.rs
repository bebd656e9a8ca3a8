//! Variables get their values as they do in TensorFlow: by running the restore op.
//!
//! One that a call assigns is state, which the model keeps.
//!
//! Names cannot tell. Of two variables that are both called `w`, either may be saved under that name.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use quantize_graph::{Binary, Build, Error, Result, Tensor, ValueId};

use super::failures::FailureId;
use super::rules::Rule::{Data, Structure};
use super::rules::Rules;
use super::{Call, Datum, Interpreter};
use crate::import::builder::Builder;
use crate::import::tensorflow::body::{Body, split_name};
use crate::import::tensorflow::checkpoint::{Checkpoint, piece_ranges};

pub(super) const RULES: Rules = &[
    ("Variable VariableV2 VarHandleOp", Structure(|_, call| Ok(vec![Datum::Variable(&call.def.name)]))),
    ("ReadVariableOp", Structure(|run, call| Ok(vec![run.load(call.operand(0)?)?]))),
    ("VarIsInitializedOp IsVariableInitialized", Data(|b, _| Ok(vec![Datum::Tensor(b.literal(truth()))]))),
    ("RestoreV2", Structure(restore)),
    ("Assign AssignVariableOp", Structure(assign)),
    ("AssignAdd AssignAddVariableOp", Structure(|run, call| update(run, call, Binary::Add))),
    ("AssignSub AssignSubVariableOp", Structure(|run, call| update(run, call, Binary::Sub))),
];

/// A tensor's address in the checkpoint.
#[derive(Clone, Copy)]
pub(in crate::import::tensorflow) struct Saved<'m> {
    key: &'m [u8],
    /// Which part of it; empty for the whole.
    piece: &'m [u8],
}

#[derive(Default)]
pub(super) struct Variables<'m> {
    /// A checkpoint that cannot be opened matters only once a value is needed.
    checkpoint: Option<Result<Checkpoint>>,
    loaded: HashMap<&'m [u8], ValueId>,
    pub is_restoring: bool,
    values: HashMap<&'m str, Datum<'m>>,
    uses: BTreeMap<&'m str, Uses>,
    /// Those that a call is known to assign. One that was read before that was known has been taken for a constant.
    pub assigned: BTreeSet<&'m str>,
}

#[derive(Default)]
struct Uses {
    is_read: bool,
    changed_by: Vec<FailureId>,
}

impl<'m> Variables<'m> {
    /// Notes that a node which we could not follow was handed these `operands`.
    pub fn may_be_changed(&mut self, operands: &[Datum<'m>], by: FailureId) {
        for operand in operands.iter().filter(|_| !self.is_restoring) {
            if let Datum::Variable(name) = operand {
                self.uses.entry(name).or_default().changed_by.push(by);
            }
        }
    }

    /// The nodes that change a variable which we took for a constant. No output need depend on them.
    pub fn changes(&self) -> impl Iterator<Item = FailureId> {
        self.uses.values().filter(|uses| uses.is_read).flat_map(|uses| uses.changed_by.iter().copied())
    }
}

impl<'m> Interpreter<'m> {
    /// Runs the `ops` that restore the variables and fill the tables.
    pub fn restore(&mut self, ops: &[&str], checkpoint: Option<Result<Checkpoint>>) -> Result<()> {
        (self.variables.checkpoint, self.variables.is_restoring) = (checkpoint, true);
        for op in ops {
            self.run(&Body::of_graph(self.graph, [split_name(op).0])?, &[], "")?;
        }
        self.variables.is_restoring = false;
        self.variables.uses.clear();
        self.expanded_nodes = 0;
        Ok(())
    }

    /// `datum`, or its value if it is a variable.
    pub(super) fn load(&mut self, datum: &Datum<'m>) -> Result<Datum<'m>> {
        match *datum {
            Datum::Variable(name) => {
                self.variables.uses.entry(name).or_default().is_read = true;
                let stored = self.variables.values.get(name).ok_or_else(|| self.no_value(name))?.clone();
                let stored =
                    if let Datum::Saved(saved) = stored { Datum::Tensor(self.load_saved(saved)?) } else { stored };
                if self.variables.is_restoring || !self.variables.assigned.contains(name) {
                    return Ok(stored);
                }
                let initial = self.builder.known(stored.tensor()?, "variable's first value")?;
                self.builder.recall(name, &initial.ty().clone(), initial).map(Datum::Tensor)
            }
            Datum::Saved(saved) => self.load_saved(saved).map(Datum::Tensor),
            _ => Ok(datum.clone()),
        }
    }

    /// Says which variables a call assigns, as an earlier run found.
    pub fn expect_assignments(&mut self, assigned: BTreeSet<&'m str>) {
        self.variables.assigned = assigned;
    }

    /// Gives a variable the value that `change` makes of its present one and the second operand.
    fn change(
        &mut self,
        call: &Call<'m, '_>,
        change: impl FnOnce(&mut Builder, [ValueId; 2]) -> Result<ValueId>,
    ) -> Result<Vec<Datum<'m>>> {
        let variable @ &Datum::Variable(name) = call.operand(0)? else {
            return Err(Error::unsupported("it assigns to no variable"));
        };
        if call.guards.iter().any(|guards| !guards.is_empty()) {
            return Err(Error::unsupported("it changes a variable inside a TensorFlow 1 branch"));
        }
        self.variables.assigned.insert(name);
        let operands = [self.load(variable)?.tensor()?, self.load(call.operand(1)?)?.tensor()?];
        let changed = self.within(call.trace, |builder| change(builder, operands))?;
        self.builder.remember(name, changed).map(|()| vec![variable.clone()])
    }

    pub(super) fn load_all(&mut self, data: &[Datum<'m>]) -> Result<Vec<Datum<'m>>> {
        data.iter().map(|datum| self.load(datum)).collect()
    }

    fn load_saved(&mut self, Saved { key, piece }: Saved<'m>) -> Result<ValueId> {
        let whole = match (self.variables.loaded.get(key), &mut self.variables.checkpoint) {
            (Some(value), _) => *value,
            (None, Some(Ok(checkpoint))) => self.builder.literal(checkpoint.tensor(key)?),
            (None, Some(Err(error))) => return Err(error.clone()),
            (None, None) => return Err(self.no_value(&String::from_utf8_lossy(key))),
        };
        self.variables.loaded.insert(key, whole);
        if piece.is_empty() {
            return Ok(whole);
        }
        let ranges = piece_ranges(piece, &self.builder.shape_of(whole))?;
        let (begin, size): (Vec<_>, Vec<_>) = ranges.iter().map(|range| (range.start, Range::len(range))).unzip();
        self.builder.slice(whole, &begin, &size)
    }

    fn no_value(&self, name: &str) -> Error {
        match self.variables.checkpoint {
            Some(_) => Error::model(format!("the SavedModel does not restore its variable {name}")),
            None => Error::model(format!("the graph is not frozen: it holds no value for its variable {name}"))
                .help("freeze the graph, or convert a SavedModel"),
        }
    }
}

fn truth() -> Tensor {
    Tensor::from_f64(quantize_graph::DType::Bool, [], [1.0])
}

fn restore<'m>(_: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    let (Datum::Strings(keys), Datum::Strings(pieces)) = (call.operand(1)?, call.operand(2)?) else {
        return Err(Error::unsupported("the names that it restores are not constant"));
    };
    // As in any constant, the last string repeats.
    let piece = |index: usize| pieces.get(index).or(pieces.last()).map_or(&[][..], |piece| piece);
    Ok(keys.iter().enumerate().map(|(index, key)| Datum::Saved(Saved { key, piece: piece(index) })).collect())
}

fn assign<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    match *call.operand(0)? {
        Datum::Variable(name) if run.variables.is_restoring => {
            run.variables.values.insert(name, call.operand(1)?.clone());
            Ok(vec![Datum::Variable(name)])
        }
        _ => run.change(call, |_, [_, new]| Ok(new)),
    }
}

fn update<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>, kind: Binary) -> Result<Vec<Datum<'m>>> {
    run.change(call, |b, [old, amount]| b.binary(kind, old, amount))
}
