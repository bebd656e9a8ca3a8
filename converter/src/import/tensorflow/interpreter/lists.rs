//! Tensor lists, in which loops gather their steps. They exist only while we convert.

use std::rc::Rc;

use quantize_graph::{Build, Error, Result, ValueId};

use super::rules::Rule::Data;
use super::rules::Rules;
use super::{Call, Datum};
use crate::import::builder::Builder;
use crate::import::compose::{sizes, stack, unstack};
use crate::import::tensorflow::attributes::{Attributes, TypeCode};
use crate::import::tensorflow::ops::{int32, integer};
use crate::import::tensorflow::tensor::dtype;

const MAX_LENGTH: usize = 1 << 16;

pub(super) const RULES: Rules = &[
    ("EmptyTensorList", Data(|b, call| List::new(b, call.tensor(0)?, Vec::new()).made())),
    ("TensorListReserve", Data(reserve)),
    ("TensorListFromTensor", Data(from_tensor)),
    ("TensorListGetItem", Data(get_item)),
    ("TensorListSetItem", Data(set_item)),
    ("TensorListPushBack", Data(push_back)),
    ("TensorListLength", Data(|b, call| Ok(vec![Datum::Tensor(int32(b, list(call)?.len()))]))),
    ("TensorListStack", Data(stack_items)),
    ("TensorListGather", Data(gather)),
    ("TensorListConcatV2", Data(concat)),
];

#[derive(Clone)]
pub(super) struct List {
    /// An item that was never set is zeros.
    items: Vec<Option<ValueId>>,
    item_shape: Option<Vec<usize>>,
}

type Made<'m> = Result<Vec<Datum<'m>>>;

impl List {
    fn new(b: &Builder, item_shape: ValueId, items: Vec<Option<ValueId>>) -> Self {
        Self { items, item_shape: stated_shape(b, item_shape) }
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    fn made<'m>(self) -> Made<'m> {
        Ok(vec![Datum::List(Rc::new(self))])
    }

    /// The items at `indices`. The op's operand `shape_at` may state their shape.
    fn read(
        &self,
        b: &mut Builder,
        call: &Call<'_, '_>,
        indices: impl IntoIterator<Item = usize>,
        shape_at: usize,
    ) -> Result<Vec<ValueId>> {
        let item = |index: usize| match self.items.get(index) {
            Some(Some(item)) => Ok(*item),
            Some(None) => {
                let of_others = || self.items.iter().flatten().next().map(|&item| b.shape_of(item));
                let shape = self.item_shape.clone().or(stated_shape(b, call.tensor(shape_at)?)).or_else(of_others);
                let shape = shape.ok_or_else(|| Error::model("it reads an unset item of unknown shape"))?;
                let TypeCode(code) = call.def.required("element_dtype")?;
                let zero = int32(b, 0);
                let zero = b.cast(zero, dtype(code)?)?;
                b.broadcast_to(zero, &shape)
            }
            None => Err(self.no_item(index)),
        };
        indices.into_iter().map(item).collect()
    }

    fn no_item(&self, index: usize) -> Error {
        Error::model(format!("a list of {} tensors has no item {index}", self.len()))
    }
}

fn stated_shape(b: &Builder, shape: ValueId) -> Option<Vec<usize>> {
    sizes(&b.constant_of(shape)?.to_i64(), "shape").ok()
}

fn list<'c>(call: &'c Call<'_, '_>) -> Result<&'c List> {
    match call.operand(0)? {
        Datum::List(list) => Ok(list),
        _ => Err(Error::unsupported("its list is not made inside the model")),
    }
}

/// The second operand, as an index or a length.
fn position(b: &Builder, call: &Call<'_, '_>, what: &str) -> Result<usize> {
    let number = integer(b, call.tensor(1)?, what)?;
    let fitting = usize::try_from(number).ok().filter(|&number| number <= MAX_LENGTH);
    fitting.ok_or_else(|| Error::unsupported(format!("its {what} is {number}, not between 0 and {MAX_LENGTH}")))
}

fn reserve<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    List::new(b, call.tensor(0)?, vec![None; position(b, call, "length")?]).made()
}

fn from_tensor<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let items = unstack(b, call.tensor(0)?, 0)?.into_iter().map(Some).collect();
    List::new(b, call.tensor(1)?, items).made()
}

fn get_item<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let index = position(b, call, "index")?;
    Ok(list(call)?.read(b, call, [index], 2)?.into_iter().map(Datum::Tensor).collect())
}

fn set_item<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let (mut list, index) = (list(call)?.clone(), position(b, call, "index")?);
    if index >= list.len() && !call.def.flag("resize_if_index_out_of_bounds")? {
        return Err(list.no_item(index));
    }
    list.items.resize(list.len().max(index + 1), None);
    list.items[index] = Some(call.tensor(2)?);
    list.made()
}

fn push_back<'m>(_: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let mut list = list(call)?.clone();
    list.items.push(Some(call.tensor(1)?));
    list.made()
}

fn stack_items<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let items = list(call)?.read(b, call, 0..list(call)?.len(), 1)?;
    Ok(vec![Datum::Tensor(stack(b, &items, 0)?)])
}

fn gather<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let indices = sizes(&b.known_integers(call.tensor(1)?, "indices")?, "indices")?;
    let items = list(call)?.read(b, call, indices, 2)?;
    Ok(vec![Datum::Tensor(stack(b, &items, 0)?)])
}

fn concat<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let items: Option<Vec<_>> = list(call)?.items.iter().copied().collect();
    let items = items.ok_or_else(|| Error::unsupported("it joins items that were never set"))?;
    Ok(vec![Datum::Tensor(b.concat(&items, 0)?)])
}
