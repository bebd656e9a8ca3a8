//! Tensor lists and TensorFlow 1's tensor arrays, in which loops gather their steps. They exist only while we convert.

use std::rc::Rc;

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, MAX_COUNTED_STEPS, Result, TensorType, ValueId};

use super::rules::Rule::Data;
use super::rules::{Made, Rules, one};
use super::{Call, Datum};
use crate::import::builder::Builder;
use crate::import::compose::{expand_dims, row, sizes, squeeze, stack, unstack};
use crate::import::tensorflow::attributes::{Attributes, TypeCode};
use crate::import::tensorflow::ops::{int32, integer};
use crate::import::tensorflow::tensor::{declared, dtype};

pub(super) const RULES: Rules = &[
    ("EmptyTensorList", Data(|b, call| List::unset(0, stated_type(b, call, 0)?).made())),
    (
        "TensorListReserve",
        Data(|b, call| List::unset(position(b, call.tensor(1)?, "length")?, stated_type(b, call, 0)?).made()),
    ),
    ("TensorListFromTensor", Data(|b, call| List::of_rows(b, call.tensor(0)?)?.made())),
    (
        "TensorListGetItem",
        Data(|b, call| one(stated_type(b, call, 2).and_then(|hint| list(call, 0)?.get(b, call.tensor(1)?, hint)))),
    ),
    (
        "TensorListSetItem",
        Data(|b, call| list(call, 0)?.set(b, call, call.def.flag("resize_if_index_out_of_bounds")?)?.made()),
    ),
    ("TensorListPushBack", Data(push_back)),
    ("TensorListLength", Data(|b, call| length(b, list(call, 0)?))),
    ("TensorListStack", Data(|b, call| one(stated_type(b, call, 1).and_then(|hint| list(call, 0)?.stacked(b, hint))))),
    (
        "TensorListGather",
        Data(|b, call| one(stated_type(b, call, 2).and_then(|hint| list(call, 0)?.gather(b, call.tensor(1)?, hint)))),
    ),
    ("TensorListConcatV2", Data(concat)),
    // An array's ops hand on a "flow" to stay in order. Here that is the list, and the handle is nothing.
    ("TensorArrayV3", Data(new_array)),
    ("TensorArrayReadV3", Data(|b, call| one(list(call, 2)?.get(b, call.tensor(1)?, None)))),
    ("TensorArrayWriteV3", Data(|b, call| list(call, 3)?.set(b, call, true)?.made())),
    ("TensorArrayScatterV3", Data(scatter)),
    ("TensorArrayGatherV3", Data(|b, call| one(list(call, 2)?.gather(b, call.tensor(1)?, None)))),
    ("TensorArraySizeV3", Data(|b, call| length(b, list(call, 1)?))),
];

#[derive(Clone)]
pub(in crate::import::tensorflow) enum List {
    /// An item that was never set is zeros, of the type that is stated for all.
    Items(Vec<Option<ValueId>>, Option<TensorType>),
    /// Along the first axis of one tensor, as a loop needs them.
    Stacked(ValueId),
}

impl List {
    fn unset(length: usize, item: Option<TensorType>) -> Self {
        Self::Items(vec![None; length], item)
    }

    fn of_rows(b: &Builder, tensor: ValueId) -> Result<Self> {
        if b.rank_of(tensor) == 0 {
            Err(Error::model("it takes the rows of a scalar"))
        } else {
            Ok(Self::Stacked(tensor))
        }
    }

    fn made<'m>(self) -> Made<'m> {
        Ok(vec![Datum::List(Rc::new(self))])
    }

    /// How many handles a copy of it takes.
    pub fn cost(&self) -> usize {
        if let Self::Items(items, _) = self { items.len() } else { 1 }
    }

    fn len(&self, b: &Builder) -> usize {
        match self {
            Self::Items(items, _) => items.len(),
            Self::Stacked(all) => b.shape_of(*all)[0],
        }
    }

    pub fn item_type(&self, b: &Builder) -> Option<TensorType> {
        match self {
            Self::Items(items, stated) => {
                items.iter().flatten().next().map(|&item| b.type_of(item).clone()).or(stated.clone())
            }
            Self::Stacked(all) => Some(b.type_of(*all).with_shape(&b.shape_of(*all)[1..])),
        }
    }

    /// `hint` is the type of its items, should it not know that itself. So too in the next two.
    pub fn stacked(&self, b: &mut Builder, hint: Option<TensorType>) -> Result<ValueId> {
        match self {
            Self::Stacked(all) => Ok(*all),
            Self::Items(items, _) if items.iter().all(Option::is_none) => self.zeros(b, &[items.len()], hint),
            Self::Items(items, _) => self.stack_of(b, 0..items.len(), hint),
        }
    }

    fn get(&self, b: &mut Builder, index: ValueId, hint: Option<TensorType>) -> Result<ValueId> {
        if b.constant_of(index).is_some() {
            return position(b, index, "index").and_then(|index| self.item(b, index, hint));
        }
        self.stacked(b, hint).and_then(|all| row(b, all, 0, index))
    }

    fn gather(&self, b: &mut Builder, indices: ValueId, hint: Option<TensorType>) -> Result<ValueId> {
        let indices = sizes(&b.known_integers(indices, "indices")?, "indices")?;
        if indices.iter().copied().eq(0..self.len(b)) { self.stacked(b, hint) } else { self.stack_of(b, indices, hint) }
    }

    fn stack_of(
        &self,
        b: &mut Builder,
        indices: impl IntoIterator<Item = usize>,
        hint: Option<TensorType>,
    ) -> Result<ValueId> {
        let items: Vec<_> = indices.into_iter().map(|index| self.item(b, index, hint.clone())).try_collect()?;
        stack(b, &items, 0)
    }

    fn item(&self, b: &mut Builder, index: usize, hint: Option<TensorType>) -> Result<ValueId> {
        match self {
            _ if index >= self.len(b) => Err(self.no_item(b, index)),
            Self::Items(items, _) => items[index].map_or_else(|| self.zeros(b, &[], hint), Ok),
            Self::Stacked(all) => b.narrow(*all, 0, index, 1).and_then(|item| squeeze(b, item, &[0])),
        }
    }

    /// Unset items, along the axes `leading`.
    fn zeros(&self, b: &mut Builder, leading: &[usize], hint: Option<TensorType>) -> Result<ValueId> {
        let ty = self.item_type(b).or(hint).ok_or_else(|| Error::model("it reads an unset item of unknown shape"))?;
        let zero = int32(b, 0);
        b.cast(zero, ty.dtype).and_then(|zero| b.broadcast_to(zero, &[leading, &ty.shape].concat()))
    }

    /// The second operand of `call` is the index, and the third the item.
    fn set(&self, b: &mut Builder, call: &Call<'_, '_>, may_grow: bool) -> Result<Self> {
        let (index, item) = (call.tensor(1)?, call.tensor(2)?);
        if b.constant_of(index).is_none() {
            let ty = b.type_of(item).clone();
            // A step would write past the end in silence, and how far the list grows is not known.
            if self.len(b) == 0
                || self.item_type(b).is_some_and(|own| own != ty)
                || (may_grow && call.def.op != "TensorArrayWriteV3")
            {
                return Err(Error::unsupported("its list changes in size from step to step"));
            }
            let (all, index) = (self.stacked(b, Some(ty))?, b.cast(index, DType::I32)?);
            return b.set_row(all, index, item).map(Self::Stacked);
        }
        let index = position(b, index, "index")?;
        if index >= self.len(b) && !may_grow {
            return Err(self.no_item(b, index));
        }
        if matches!(self, Self::Stacked(_)) && self.len(b) == 1 && index == 0 {
            return expand_dims(b, item, 0).map(Self::Stacked);
        }
        let mut items = self.items(b)?;
        items.resize(items.len().max(index + 1), None);
        items[index] = Some(item);
        Ok(Self::Items(items, None))
    }

    fn items(&self, b: &mut Builder) -> Result<Vec<Option<ValueId>>> {
        match self {
            Self::Items(items, _) => Ok(items.clone()),
            Self::Stacked(all) => Ok(unstack(b, *all, 0)?.into_iter().map(Some).collect()),
        }
    }

    fn no_item(&self, b: &Builder, index: usize) -> Error {
        Error::model(format!("a list of {} tensors has no item {index}", self.len(b)))
    }
}

/// The type of the items, if the operand at `shape_at` states all of their shape.
fn stated_type(b: &Builder, call: &Call<'_, '_>, shape_at: usize) -> Result<Option<TensorType>> {
    let shape = b.constant_of(call.tensor(shape_at)?).and_then(|shape| sizes(&shape.to_i64(), "shape").ok());
    let TypeCode(code) = call.def.required("element_dtype")?;
    shape.map(|shape| Ok(TensorType::new(dtype(code)?, shape))).transpose()
}

fn list<'c>(call: &'c Call<'_, '_>, place: usize) -> Result<&'c List> {
    match call.operand(place)? {
        Datum::List(list) => Ok(list),
        _ => Err(Error::unsupported("its list is not made inside the model")),
    }
}

/// A constant index or length.
fn position(b: &Builder, operand: ValueId, what: &str) -> Result<usize> {
    let number = integer(b, operand, what)?;
    let fitting = usize::try_from(number).ok().filter(|&number| number <= MAX_COUNTED_STEPS);
    fitting.ok_or_else(|| Error::unsupported(format!("its {what} is {number}, not between 0 and {MAX_COUNTED_STEPS}")))
}

fn length<'m>(b: &mut Builder, list: &List) -> Made<'m> {
    let length = list.len(b);
    one(Ok(int32(b, length)))
}

fn push_back<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    List::Items([list(call, 0)?.items(b)?, vec![Some(call.tensor(1)?)]].concat(), None).made()
}

fn concat<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let items: Option<Vec<_>> = list(call, 0)?.items(b)?.into_iter().collect();
    let items = items.ok_or_else(|| Error::unsupported("it joins items that were never set"))?;
    one(b.concat(&items, 0))
}

/// One that may grow starts empty, so that a loop which writes into it is unrolled.
fn new_array<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let length = if call.def.flag("dynamic_size")? { 0 } else { position(b, call.tensor(0)?, "length")? };
    let shape = call
        .def
        .optional("element_shape")?
        .and_then(declared)
        .and_then(|sizes| sizes.into_iter().collect::<Option<Vec<_>>>());
    let TypeCode(code) = call.def.required("dtype")?;
    let item = shape.map(|shape| dtype(code).map(|dtype| TensorType::new(dtype, shape))).transpose()?;
    Ok([vec![Datum::Strings(&[])], List::unset(length, item).made()?].concat())
}

fn scatter<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let (indices, rows) = (b.known_integers(call.tensor(1)?, "indices")?, List::of_rows(b, call.tensor(2)?)?);
    if !indices.into_iter().eq(0..rows.len(b) as i64) || list(call, 3)?.len(b) > rows.len(b) {
        return Err(Error::unsupported("it fills only part of its array, or fills it out of order"));
    }
    rows.made()
}
