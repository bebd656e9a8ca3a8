//! The parts of an archive's JSON that we read. A union is an object with one key.

use std::collections::HashMap;

use quantize_graph::{DType, Error, Result};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

/// PyTorch raises the major version where old readers would misread an archive.
pub(super) const MAJOR_VERSION: u64 = 8;

#[derive(Deserialize)]
pub(super) struct Versioned {
    pub schema_version: Version,
    #[serde(default)]
    pub torch_version: String,
}

#[derive(Deserialize)]
pub(super) struct Version {
    pub major: u64,
    pub minor: u64,
}

#[derive(Deserialize)]
pub(super) struct Program {
    pub graph_module: GraphModule,
    pub range_constraints: HashMap<String, Bounds>,
    /// Python expressions that the inputs' sizes must make true.
    #[serde(default)]
    pub guards_code: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Bounds {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

#[derive(Deserialize)]
pub(super) struct GraphModule {
    pub graph: Graph,
    pub signature: Signature,
    pub module_call_graph: Vec<ModuleCall>,
    #[serde(default)]
    pub treespec_namedtuple_fields: HashMap<String, NamedTuple>,
}

#[derive(Deserialize)]
pub(super) struct NamedTuple {
    pub field_names: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct ModuleCall {
    pub signature: Option<CallSignature>,
}

#[derive(Deserialize)]
pub(super) struct CallSignature {
    pub in_spec: String,
    pub out_spec: String,
    pub forward_arg_names: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub(super) struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: HashMap<String, TensorMeta>,
}

#[derive(Deserialize)]
pub(super) struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    pub metadata: Metadata,
}

#[derive(Deserialize)]
pub(super) struct Metadata {
    #[serde(default)]
    pub stack_trace: String,
    #[serde(default)]
    pub nn_module_stack: String,
}

#[derive(Deserialize)]
pub(super) struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Deserialize)]
pub(super) struct Name {
    pub name: String,
}

/// Lists of every kind are read as lists of arguments, and so are the numbers that may be symbolic.
pub(super) enum Argument {
    None,
    /// A tensor, or a number that an earlier node gave.
    Named(String),
    Int(i64),
    Float(f64),
    Bool(bool),
    Text(String),
    Graph(Box<Graph>),
    List(Vec<Argument>),
    /// A type, a device, a layout, or something that no op of ours takes.
    Other,
}

#[derive(Deserialize)]
enum Tag {
    #[serde(rename = "as_none")]
    None,
    #[serde(rename = "as_tensor")]
    Tensor,
    #[serde(rename = "as_tensors")]
    Tensors,
    #[serde(rename = "as_name")]
    Name,
    #[serde(rename = "as_int")]
    Int,
    #[serde(rename = "as_ints")]
    Ints,
    #[serde(rename = "as_float")]
    Float,
    #[serde(rename = "as_floats")]
    Floats,
    #[serde(rename = "as_bool")]
    Bool,
    #[serde(rename = "as_bools")]
    Bools,
    #[serde(rename = "as_string")]
    Text,
    #[serde(rename = "as_graph")]
    Graph,
    #[serde(rename = "as_sym_int", alias = "as_sym_float", alias = "as_sym_bool", alias = "as_optional_tensor")]
    Union,
    #[serde(rename = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools", alias = "as_optional_tensors")]
    Unions,
    #[serde(other)]
    Other,
}

/// JSON has no infinities, so those and NaN are written as text.
#[derive(Deserialize)]
#[serde(untagged)]
enum Float {
    Number(f64),
    Text(String),
}

impl Float {
    fn argument(self) -> Argument {
        match self {
            Self::Number(number) => Argument::Float(number),
            Self::Text(text) => text.parse().map_or(Argument::Other, Argument::Float),
        }
    }
}

#[derive(Deserialize)]
struct Subgraph {
    graph: Box<Graph>,
}

struct ArgumentVisitor;

impl<'de> serde::de::Visitor<'de> for ArgumentVisitor {
    type Value = Argument;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an argument")
    }

    fn visit_map<M: serde::de::MapAccess<'de>>(self, mut map: M) -> Result<Argument, M::Error> {
        fn list<T>(items: Vec<T>, argument: impl Fn(T) -> Argument) -> Argument {
            Argument::List(items.into_iter().map(argument).collect())
        }
        Ok(match map.next_key()?.ok_or_else(|| serde::de::Error::custom("an argument is empty"))? {
            Tag::None => map.next_value().map(|IgnoredAny| Argument::None)?,
            Tag::Tensor => Argument::Named(map.next_value::<Name>()?.name),
            Tag::Tensors => list(map.next_value()?, |Name { name }| Argument::Named(name)),
            Tag::Name => Argument::Named(map.next_value()?),
            Tag::Int => Argument::Int(map.next_value()?),
            Tag::Ints => list(map.next_value()?, Argument::Int),
            Tag::Float => map.next_value::<Float>()?.argument(),
            Tag::Floats => list(map.next_value()?, Float::argument),
            Tag::Bool => Argument::Bool(map.next_value()?),
            Tag::Bools => list(map.next_value()?, Argument::Bool),
            Tag::Text => Argument::Text(map.next_value()?),
            Tag::Graph => Argument::Graph(map.next_value::<Subgraph>()?.graph),
            Tag::Union => map.next_value()?,
            Tag::Unions => Argument::List(map.next_value()?),
            Tag::Other => map.next_value().map(|IgnoredAny| Argument::Other)?,
        })
    }
}

impl<'de> Deserialize<'de> for Argument {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ArgumentVisitor)
    }
}

impl Argument {
    /// Itself, or else its items.
    pub fn flattened(&self) -> &[Argument] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
    }

    pub fn name(&self) -> Option<&str> {
        if let Self::Named(name) = self { Some(name) } else { None }
    }
}

impl Node {
    pub fn results(&self) -> impl Iterator<Item = &Argument> {
        self.outputs.iter().flat_map(Argument::flattened)
    }
}

#[derive(Deserialize)]
pub(super) struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum InputSpec {
    UserInput {
        arg: Argument,
    },
    /// A number or a flag that `forward` took. The graph has it built in.
    ConstantInput(IgnoredAny),
    Parameter(Stored),
    Buffer(Stored),
    TensorConstant(Stored),
    CustomObj(IgnoredAny),
    Token(IgnoredAny),
}

/// A tensor of the graph, and its key among the archive's weights and constants.
#[derive(Deserialize)]
pub(super) struct Stored {
    pub arg: Name,
    #[serde(rename = "parameter_name", alias = "buffer_name", alias = "tensor_constant_name")]
    pub key: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum OutputSpec {
    UserOutput { arg: Argument },
    BufferMutation(Stored),
    ParameterMutation(Stored),
    UserInputMutation { user_input_name: String },
    Token(IgnoredAny),
}

#[derive(Deserialize)]
pub(super) struct TensorMeta {
    pub dtype: ScalarType,
    pub sizes: Vec<Size>,
    pub strides: Vec<Size>,
    pub storage_offset: Size,
    pub layout: i64,
}

pub(super) const STRIDED_LAYOUT: i64 = 7;

#[derive(Deserialize)]
pub(super) enum Size {
    #[serde(rename = "as_int")]
    Fixed(i64),
    #[serde(rename = "as_expr")]
    Open { expr_str: String, hint: Option<Hint> },
}

#[derive(Deserialize)]
pub(super) struct Hint {
    as_int: Option<i64>,
}

impl Size {
    pub fn fixed(&self) -> Option<usize> {
        if let Self::Fixed(size) = self { usize::try_from(*size).ok() } else { None }
    }

    /// What it was when the model was exported, unless it depends on a tensor's values.
    pub fn example(&self) -> Option<usize> {
        match self {
            Self::Fixed(_) => self.fixed(),
            Self::Open { hint, .. } => usize::try_from(hint.as_ref()?.as_int?).ok(),
        }
    }
}

#[derive(Deserialize)]
pub(super) struct Payloads {
    pub config: HashMap<String, Payload>,
}

#[derive(Deserialize)]
pub(super) struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub(super) struct ScalarType(i64);

impl ScalarType {
    pub const UINT8: Self = Self(1);
    pub const INT8: Self = Self(2);
    pub const INT16: Self = Self(3);
    pub const INT32: Self = Self(4);
    pub const INT64: Self = Self(5);
    pub const FLOAT16: Self = Self(6);
    pub const FLOAT32: Self = Self(7);
    pub const FLOAT64: Self = Self(8);
    pub const BOOL: Self = Self(12);
    pub const BFLOAT16: Self = Self(13);

    /// The type that holds it here. Every float is a float32.
    pub fn dtype(self) -> Result<DType> {
        Ok(match self {
            Self::UINT8 => DType::U8,
            Self::INT8 => DType::I8,
            Self::INT16 => DType::I16,
            Self::INT32 => DType::I32,
            Self::INT64 => DType::I64,
            Self::FLOAT16 | Self::FLOAT32 | Self::FLOAT64 | Self::BFLOAT16 => DType::F32,
            Self::BOOL => DType::Bool,
            Self(9..=11) => return Err(Error::unsupported("it has complex numbers")),
            Self(29..=33) => return Err(Error::unsupported("it has 8-bit floats")),
            Self(_) => {
                return Err(Error::unsupported("it has wide unsigned integers, or another type that TFLite lacks"));
            }
        })
    }

    pub fn is_other_float(self) -> bool {
        [Self::FLOAT16, Self::FLOAT64, Self::BFLOAT16].contains(&self)
    }
}
