//! A node's attributes. Exports strip those that are at their default, so readers state the default.

use quantize_graph::{Error, Result};
use quantize_schemas::tensorflow::attr_value::{ListValue, Value};
use quantize_schemas::tensorflow::{NodeDef, TensorProto, TensorShapeProto};

/// A type that an attribute may have.
pub(super) trait Attribute<'m>: Sized {
    fn of(value: &'m Value) -> Option<Self>;
}

/// An element type, by TensorFlow's number for it.
#[derive(Clone, Copy)]
pub(super) struct TypeCode(pub i32);

/// The name of a function in the graph's library.
#[derive(Clone, Copy)]
pub(super) struct FunctionName<'m>(pub &'m str);

macro_rules! attributes {
    ($($rust:ty: $pattern:pat => $read:expr;)*) => {
        $(impl<'m> Attribute<'m> for $rust {
            fn of(value: &'m Value) -> Option<Self> {
                if let $pattern = value { $read } else { None }
            }
        })*
    };
}

attributes! {
    bool: Value::B(flag) => Some(*flag);
    i64: Value::I(number) => Some(*number);
    usize: Value::I(number) => usize::try_from(*number).ok();
    f32: Value::F(number) => Some(*number);
    &'m str: Value::S(text) => str::from_utf8(text).ok();
    TypeCode: Value::Type(code) => Some(TypeCode(*code));
    FunctionName<'m>: Value::Func(function) => Some(FunctionName(&function.name));
    &'m TensorShapeProto: Value::Shape(shape) => Some(shape);
    &'m TensorProto: Value::Tensor(tensor) => Some(&**tensor);
    &'m ListValue: Value::List(list) => Some(&**list);
    Vec<i64>: Value::List(list) => Some(list.i.clone());
    Vec<usize>: Value::List(list) => list.i.iter().map(|&number| usize::try_from(number).ok()).collect();
    Vec<&'m str>: Value::List(list) => list.s.iter().map(|text| str::from_utf8(text).ok()).collect();
}

pub(super) trait Attributes {
    fn optional<'m, T: Attribute<'m>>(&'m self, name: &str) -> Result<Option<T>>;

    fn required<'m, T: Attribute<'m>>(&'m self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| Error::model(format!("attribute {name} is missing")))
    }

    fn or<'m, T: Attribute<'m>>(&'m self, name: &str, default: T) -> Result<T> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    /// A boolean that is false by default.
    fn flag(&self, name: &str) -> Result<bool> {
        self.or(name, false)
    }

    /// What the text of an attribute stands for. The first of `choices` is the default.
    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let text = self.or(name, choices[0].0)?;
        choices.iter().find(|(known, _)| *known == text).map(|(_, meaning)| *meaning).ok_or_else(|| {
            let known: Vec<_> = choices.iter().map(|(known, _)| *known).collect();
            Error::model(format!("attribute {name} is \"{text}\", but must be {}", known.join(" or ")))
        })
    }
}

impl Attributes for NodeDef {
    fn optional<'m, T: Attribute<'m>>(&'m self, name: &str) -> Result<Option<T>> {
        let value = self.attr.get(name).and_then(|attribute| attribute.value.as_ref());
        let invalid = || Error::model(format!("attribute {name} has a value of the wrong type or sign"));
        value.map(|value| T::of(value).ok_or_else(invalid)).transpose()
    }
}
