//! Calls are inlined, conditions on constants take their branch, and loops are unrolled.

use std::rc::Rc;

use quantize_graph::{Build, Error, Result, Tensor};
use quantize_schemas::tensorflow::FunctionDef;
use quantize_schemas::tensorflow::attr_value::{ListValue, Value};

use super::rules::Rule::Structure;
use super::rules::Rules;
use super::{Call, Datum, Interpreter};
use crate::import::compose::MAX_STEPS;
use crate::import::tensorflow::attributes::{Attributes, FunctionName};
use crate::import::tensorflow::body::Body;

/// This also bounds our own recursion.
const MAX_CALL_DEPTH: usize = 64;

/// The Object Detection API tags a function with this, for TensorFlow's converter to replace with a custom op.
const DETECTION_POST_PROCESS: &str = "TFLite_Detection_PostProcess";

pub(super) const RULES: Rules = &[
    (
        "PartitionedCall StatefulPartitionedCall",
        Structure(|run, call| run.call(call.def.required::<FunctionName<'_>>("f")?.0, call)),
    ),
    ("If StatelessIf", Structure(branch)),
    ("Case StatelessCase", Structure(case)),
    ("While StatelessWhile", Structure(unroll)),
    ("Switch RefSwitch", Structure(switch)),
    ("Merge RefMerge", Structure(merge)),
];

impl<'m> Interpreter<'m> {
    /// Inlines `function`. Its nodes are named after the call, less the part that every call has.
    pub(super) fn call(&mut self, function: &'m str, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
        if self.library.get(function).is_some_and(|function| is_stand_in(function)) {
            return Err(Error::unsupported(format!(
                "it is a stand-in for {DETECTION_POST_PROCESS}, and gives only zeros"
            )));
        }
        let name = call.def.name.as_str();
        let name = if self.depth == 0 { name.trim_end_matches(|c: char| c == '_' || c.is_ascii_digit()) } else { name };
        let scope = match name.strip_suffix("StatefulPartitionedCall").or(name.strip_suffix("PartitionedCall")) {
            Some(telling) => format!("{}{telling}", call.scope),
            None => format!("{}{}/", call.scope, call.def.name),
        };
        self.invoke(function, &call.operands, &scope)
    }

    fn invoke(&mut self, function: &'m str, arguments: &[Datum<'m>], scope: &str) -> Result<Vec<Datum<'m>>> {
        if self.depth == MAX_CALL_DEPTH {
            let message = format!("function {function} calls itself, or calls nest more than {MAX_CALL_DEPTH} deep");
            return Err(self.fatal.insert(Error::unsupported(message)).clone());
        }
        if !self.functions.contains_key(function) {
            self.functions.insert(function, Rc::new(Body::of_function(function, &self.library)?));
        }
        let body = Rc::clone(&self.functions[function]);
        self.spend(1 + body.results.len() / 32);
        self.depth += 1;
        let results = self.run(&body, arguments, scope);
        self.depth -= 1;
        results
    }

    /// The integer that steers a branch or a loop; `what` names it in the error.
    fn decision(&mut self, datum: &Datum<'m>, what: &str) -> Result<i64> {
        let value = self.load(datum)?.tensor()?;
        match self.builder.constant_of(value) {
            Some(tensor) if tensor.elements() != 1 => Err(Error::unsupported(format!("its {what} is not a scalar"))),
            Some(tensor) if tensor.dtype().is_float() => Ok((tensor.to_f32()[0] != 0.0).into()),
            Some(tensor) => Ok(tensor.to_i64()[0]),
            None => Err(Error::unsupported(format!("its {what} is computed at run time"))
                .help("export the model with constant conditions and trip counts, or choose with tf.where")),
        }
    }
}

fn branch<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    let taken = if run.decision(call.operand(0)?, "condition")? != 0 { "then_branch" } else { "else_branch" };
    run.invoke(call.def.required::<FunctionName<'_>>(taken)?.0, &call.operands[1..], call.scope)
}

/// An index out of range takes the last branch.
fn case<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    let branches = &call.def.required::<&ListValue>("branches")?.func;
    let index = usize::try_from(run.decision(call.operand(0)?, "branch index")?).ok();
    let taken = index.and_then(|index| branches.get(index)).or(branches.last());
    run.invoke(&taken.ok_or_else(|| Error::model("it has no branches"))?.name, &call.operands[1..], call.scope)
}

fn unroll<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    let (FunctionName(condition), FunctionName(body)) = (call.def.required("cond")?, call.def.required("body")?);
    let mut state = call.operands.clone();
    for iteration in 0..=MAX_STEPS {
        let before = run.builder.constant_kilobytes();
        match &run.invoke(condition, &state, call.scope)?[..] {
            [failed @ Datum::Failed(_)] => return Ok(vec![failed.clone(); state.len()]),
            [goes_on] if run.decision(goes_on, "trip count")? == 0 => return Ok(state),
            [_] => state = run.invoke(body, &state, call.scope)?,
            _ => return Err(Error::model("its condition does not give one value")),
        }
        // The first iteration also loads the weights.
        if iteration > 0 {
            run.spend(run.builder.constant_kilobytes() - before);
        }
    }
    Err(Error::unsupported(format!("it loops more than {MAX_STEPS} times"))
        .help("convert the model for a shorter sequence, and carry the state from call to call"))
}

fn switch<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    let mut sides = vec![Datum::Dead; 2];
    sides[usize::from(run.decision(call.operand(1)?, "condition")? != 0)] = call.operand(0)?.clone();
    Ok(sides)
}

fn merge<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    let mut live = call.operands.iter().zip(0i32..).filter(|(datum, _)| !matches!(datum, Datum::Dead));
    match (live.next(), live.next()) {
        (Some((datum, index)), None) => {
            Ok(vec![datum.clone(), Datum::Tensor(run.builder.literal(Tensor::scalar(index)))])
        }
        _ => Err(Error::unsupported("its branch is chosen at run time")),
    }
}

fn is_stand_in(function: &FunctionDef) -> bool {
    match function.attr.get("_implements").and_then(|tag| tag.value.as_ref()) {
        Some(Value::Func(tag)) => tag.name == DETECTION_POST_PROCESS,
        Some(Value::S(tag)) => String::from_utf8_lossy(tag).contains(DETECTION_POST_PROCESS),
        _ => false,
    }
}
