//! Functions of one real number.

use quantize_graph::Binary::{Atan2, Div};
use quantize_graph::{Build, Unary};

use super::Translation::One;
use super::{Table, builtin, number_binary};
use crate::import::compose::{acos, asin, cosh, tan};

pub(super) const OPS: Table = &[
    ("Acos", One(|b, call| acos(b, call.input(0)?))),
    ("Acosh", builtin(Unary::Acosh)),
    ("Asin", One(|b, call| asin(b, call.input(0)?))),
    ("Asinh", builtin(Unary::Asinh)),
    ("Atan", One(|b, call| b.binary_number(Atan2, call.input(0)?, 1.0))),
    ("Atanh", builtin(Unary::Atanh)),
    ("Ceil", builtin(Unary::Ceil)),
    ("Cos", builtin(Unary::Cos)),
    ("Cosh", One(|b, call| cosh(b, call.input(0)?))),
    ("Erf", builtin(Unary::Erf)),
    ("Exp", builtin(Unary::Exp)),
    ("Expm1", builtin(Unary::Expm1)),
    ("Floor", builtin(Unary::Floor)),
    ("Log", builtin(Unary::Log)),
    ("Log1p", builtin(Unary::Log1p)),
    ("Reciprocal", One(|b, call| number_binary(b, Div, 1.0, call.input(0)?))),
    ("Round", builtin(Unary::Round)),
    ("Sin", builtin(Unary::Sin)),
    ("Sinh", builtin(Unary::Sinh)),
    ("Sqrt", builtin(Unary::Sqrt)),
    ("Tan", One(|b, call| tan(b, call.input(0)?))),
];
