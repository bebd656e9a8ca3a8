//! The operators that run other subgraphs, and the variables that all subgraphs share.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{Build, Error, Op, Result, Tensor, TensorType, Trace, ValueId};

use super::file::File;
use super::operator::{Operator, Values, options};
use super::{traces, translate};
use crate::import::builder::Builder;
use crate::import::compose::{self, Stepped};

/// A subgraph may run itself.
const MAX_DEPTH: usize = 32;
/// A loop's body is read a few times over, and so is each loop inside it.
const MAX_OPERATORS_READ: usize = 1 << 20;

#[derive(Default)]
pub(in crate::tflite) struct Shared<'f> {
    subgraphs: HashMap<usize, (File<'f>, Vec<Trace>)>,
    operators_read: Cell<usize>,
    /// A handle is a constant: the place of its variable here.
    variables: RefCell<Vec<Variable>>,
    is_initializing: Cell<bool>,
}

struct Variable {
    name: String,
    initial: Option<Tensor>,
}

impl<'f> Shared<'f> {
    pub fn of(main: &File<'f>) -> Result<Self> {
        let traced = |(index, file)| {
            let traces = traces::of_operators(&file, &mut Vec::new());
            (index, (file, traces))
        };
        Ok(Self { subgraphs: main.inner_subgraphs()?.into_iter().map(traced).collect(), ..Self::default() })
    }
}

/// Reads the subgraph `index` in place, inside that of `outer`.
fn inline(builder: &mut Builder, outer: &Values<'_>, index: usize, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
    let shared = outer.shared;
    let (file, traces) = &shared.subgraphs[&index];
    shared.operators_read.set(shared.operators_read.get() + file.operators.len() + file.tensors.len() / 16 + 1);
    if outer.depth == MAX_DEPTH || shared.operators_read.get() > MAX_OPERATORS_READ {
        return Err(Error::model(format!(
            "its subgraphs nest more than {MAX_DEPTH} deep, or stand for over {MAX_OPERATORS_READ} operators"
        )));
    }
    if inputs.len() != file.inputs.len() {
        return Err(Error::model(format!("its subgraph takes {} inputs, not {}", file.inputs.len(), inputs.len())));
    }
    let mut values = Values::new(file, shared, outer.depth + 1);
    file.inputs.iter().zip(inputs).for_each(|(&tensor, &value)| values.set(tensor, value));
    translate(builder, &mut values, file.operators.iter().zip(traces)).map_err(|error| {
        let causes = error.details.iter().map(|row| row.split_whitespace().join(" ")).join("; ");
        Error { message: format!("inside it, {}: {causes}", error.message), ..error }
    })?;
    file.outputs.iter().map(|&tensor| values.get(builder, tensor)).collect()
}

impl Operator<'_, '_> {
    /// Translates it, if it is one of these.
    pub fn steering(&mut self) -> Result<bool> {
        let results = match &*self.stored.name {
            "WHILE" => self.repeat()?,
            "IF" => self.choose()?,
            "CALL_ONCE" => self.initialize()?,
            "VAR_HANDLE" => vec![self.handle()?],
            "READ_VARIABLE" => vec![self.read_variable()?],
            "ASSIGN_VARIABLE" => self.assign_variable().map(|()| Vec::new())?,
            _ => return Ok(false),
        };
        self.give(&results).map(|()| true)
    }

    fn subgraphs<const N: usize>(&self) -> Result<[usize; N]> {
        self.stored.subgraphs()?.try_into().map_err(|_| Error::model("it names no subgraphs"))
    }

    /// Weights are handed to subgraphs too.
    fn operands(&mut self) -> Result<Vec<ValueId>> {
        (0..self.stored.inputs.len()).map(|position| self.weights(position)).collect()
    }

    fn repeat(&mut self) -> Result<Vec<ValueId>> {
        let ([condition, body], initial) = (self.subgraphs()?, self.operands()?);
        let values = &*self.values;
        let ask = |b: &mut Builder, state: &[ValueId]| match inline(b, values, condition, state)?[..] {
            [answer] => compose::condition(b, answer),
            _ => Err(Error::model("its condition does not give one value")),
        };
        let begins = ask(self.builder, &initial)?;
        if self.builder.graph().truth(begins) == Some(false) {
            return Ok(initial);
        }
        let step = |b: &mut Builder, _, current: &[ValueId]| {
            let next = inline(b, values, body, current)?;
            Ok(Stepped { goes_on: Some(ask(b, &next)?), next, rows: Vec::new() })
        };
        compose::repeat(self.builder, Some(begins), None, &initial, step).map(|(last, _)| last)
    }

    fn choose(&mut self) -> Result<Vec<ValueId>> {
        let (sides, condition, operands) = (self.subgraphs::<2>()?, self.input(0)?, self.operands()?);
        let (values, condition) = (&*self.values, compose::condition(self.builder, condition)?);
        let side = |b: &mut Builder, taken: bool| inline(b, values, sides[usize::from(!taken)], &operands[1..]);
        match self.builder.graph().truth(condition) {
            Some(taken) => side(self.builder, taken),
            None => compose::choose(self.builder, condition, side),
        }
    }

    fn initialize(&mut self) -> Result<Vec<ValueId>> {
        let ([initializer], shared) = (self.subgraphs()?, self.values.shared);
        shared.is_initializing.set(true);
        let results = inline(self.builder, self.values, initializer, &[]);
        shared.is_initializing.set(false);
        results
    }

    fn handle(&mut self) -> Result<ValueId> {
        let it = options!(self, VarHandleOptions);
        let name = [it.container, it.shared_name].into_iter().flatten().filter(|part| !part.is_empty()).join("/");
        let mut variables = self.values.shared.variables.borrow_mut();
        let place = variables.iter().position(|variable| variable.name == name).unwrap_or_else(|| {
            variables.push(Variable { name, initial: None });
            variables.len() - 1
        });
        Ok(self.builder.literal(Tensor::scalar(place as i32)))
    }

    /// The place of the variable that its first operand is the handle of.
    fn variable(&mut self) -> Result<usize> {
        let place = usize::try_from(self.integer(0, "variable")?).ok();
        let known = place.filter(|&place| place < self.values.shared.variables.borrow().len());
        known.ok_or_else(|| Error::unsupported("its variable does not come from VAR_HANDLE"))
    }

    fn read_variable(&mut self) -> Result<ValueId> {
        let (place, stated) = (self.variable()?, self.output_type(0)?);
        let current = self.recall(place, &stated)?;
        self.relabelled(current, &stated)
    }

    /// A variable has the scale of its first use, and the shape of its first value.
    fn recall(&mut self, place: usize, used_as: &TensorType) -> Result<ValueId> {
        let Variable { name, initial } = &self.values.shared.variables.borrow()[place];
        let initial = match initial {
            Some(initial) => Tensor::from_bytes(used_as.with_shape(initial.shape()), initial.bytes().clone())?,
            None => Tensor::zeros(used_as.clone()),
        };
        self.builder.recall(name, &initial.ty().clone(), initial)
    }

    fn assign_variable(&mut self) -> Result<()> {
        let (place, value, shared) = (self.variable()?, self.input(1)?, self.values.shared);
        if shared.is_initializing.get() {
            shared.variables.borrow_mut()[place].initial = Some(self.first_value(value)?);
            return Ok(());
        }
        let current = self.recall(place, &self.builder.type_of(value).clone())?;
        let value = self.relabelled(value, &self.builder.type_of(current).clone())?;
        self.builder.remember(&shared.variables.borrow()[place].name, value)
    }

    /// A constant, which may have been stored in another type.
    fn first_value(&self, value: ValueId) -> Result<Tensor> {
        let (graph, what) = (self.builder.graph(), "variable's first value");
        match graph.producer(value).filter(|maker| matches!(maker.op, Op::Quantize | Op::Dequantize)) {
            Some(maker) => {
                let (stored, ty) = (self.builder.known(maker.input(0), what)?, graph.ty(value));
                let reals = stored.to_f32();
                Ok(if ty.is_quantized() {
                    Tensor::quantize(ty.clone(), &reals)
                } else {
                    Tensor::new(stored.shape(), reals.into_owned())
                })
            }
            None => self.builder.known(value, what),
        }
    }
}
