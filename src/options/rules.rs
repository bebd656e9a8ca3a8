//! Rules that set the precision or range of the layers that they select, or the range of an input.

use quantize_graph::{Error, Result};
use quantize_quantizer::{Raised, Selector};
use serde::{Deserialize, Serialize};

use super::Precision;

/// Selects layers by `op`, by `name` or by both, and sets any of their `precision`, `weight_bits` and `range`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// A TFLite op such as `CONV_2D`, or a type in the source framework such as `Conv`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op: Option<String>,
    /// Any one of a layer's source names. `*` stands for any text and `?` for one character, unless a
    /// layer has exactly this name. With a `range` alone, it may be the name of an input.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The arithmetic that the layers use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<Precision>,
    /// The bits of each of their integer weights: 8 or 4.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight_bits: Option<u8>,
    /// The least and greatest value of their outputs, or of the input, in place of calibration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range: Option<(f32, f32)>,
    /// Whether we chose it, so that a search may raise those layers further.
    #[serde(skip)]
    pub(crate) is_provisional: bool,
}

impl Rule {
    pub(crate) fn raising(raised: &Raised) -> Self {
        Self {
            name: Some(raised.name.clone()),
            precision: Some(Precision::of(raised.precision)),
            weight_bits: raised.widens_weights.then_some(8),
            ..Self::default()
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let refuse = |fault: &str, help: &str| Err(Error::options(format!("{} {fault}", self.title())).help(help));
        match self {
            Self { op: None, name: None, .. } => {
                refuse("selects nothing", r#"add "op" or "name"; "name": "*" is every layer"#)
            }
            Self { precision: None, weight_bits: None, range: None, .. } => {
                refuse("sets nothing", r#"add "precision", "weight_bits" or "range""#)
            }
            Self { weight_bits: Some(bits), .. } if ![4, 8].contains(bits) => {
                refuse("has a number of bits that no runtime takes", r#"give "weight_bits" 8 or 4"#)
            }
            Self { weight_bits: Some(4), precision: Some(Precision::Float16 | Precision::Float32), .. } => refuse(
                "asks for 4-bit weights in a precision that keeps them as floats",
                r#"try "precision": "weight-only""#,
            ),
            Self { range: Some((min, max)), .. } if !(min < max && (max - min).is_finite()) => {
                refuse("has an empty or endless range", "give the least value, then the greatest")
            }
            _ => Ok(()),
        }
    }

    fn title(&self) -> String {
        format!("the rule {}", serde_json::json!(self))
    }

    pub(super) fn selector(&self) -> Selector {
        let Self { op, name, precision, weight_bits, range, is_provisional } = self.clone();
        let (precision, four_bit_weights) = (precision.map(Precision::inner), weight_bits.map(|bits| bits == 4));
        Selector { title: self.title(), op, name, precision, four_bit_weights, range, is_provisional }
    }
}
