//! TensorFlow 1's branches. A `Switch` sends a tensor down one side, and a `Merge` takes whichever side arrives.

use quantize_graph::{Build, Error, Result, Tensor, ValueId};

use super::rules::Rule::Structure;
use super::rules::Rules;
use super::{Call, Datum, Interpreter};
use crate::import::compose;

pub(super) const RULES: Rules = &[("Switch RefSwitch", Structure(switch)), ("Merge RefMerge", Structure(merge))];

/// A tensor exists only if a condition that is computed at run time has this value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Guard {
    pub condition: ValueId,
    pub side: bool,
}

impl Guard {
    pub fn opposite(self) -> Self {
        Self { side: !self.side, ..self }
    }
}

/// The condition of `call`, if it is a `Switch` that has both sides.
pub(super) fn open_condition(run: &Interpreter<'_>, call: &Call<'_, '_>) -> Option<ValueId> {
    let condition = call.def.op.ends_with("Switch").then(|| call.tensor(1).ok())??;
    run.builder.constant_of(condition).is_none().then_some(condition)
}

fn switch<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    let condition = run.condition(call.operand(1)?)?;
    let (taken, data) = (run.builder.graph().truth(condition), call.operand(0)?);
    Ok([false, true].map(|side| if taken == Some(!side) { Datum::Dead } else { data.clone() }).into())
}

fn merge<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    let live: Vec<_> = (0..call.operands.len()).filter(|&place| !matches!(call.operands[place], Datum::Dead)).collect();
    let results = |run: &mut Interpreter<'m>, place: usize| {
        Ok(vec![call.operands[place].clone(), Datum::Tensor(run.builder.literal(Tensor::scalar(place as i32)))])
    };
    let parting = |first: usize, second: usize| {
        call.guards[first].iter().find(|guard| call.guards[second].contains(&guard.opposite()))
    };
    let tangled = || Error::unsupported("its branches are not the two sides of one condition");
    match live[..] {
        [only] => results(run, only),
        [first, second] => run.steering(call, |run| {
            let guard = parting(first, second).ok_or_else(tangled)?;
            compose::choose(run, guard.condition, |run, side| {
                results(run, if side == guard.side { first } else { second })
            })
        }),
        _ => Err(tangled()),
    }
}
