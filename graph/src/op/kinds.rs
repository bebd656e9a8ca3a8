//! The members of each family of ops.

#[derive(Clone, Copy, Debug, PartialEq, strum::VariantNames)]
pub enum Unary {
    Abs,
    Neg,
    Sign,
    Square,
    Sqrt,
    Rsqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Floor,
    Ceil,
    /// Ties to even.
    Round,
    Logistic,
    Tanh,
    /// With an alpha of 1.
    Elu,
    HardSwish,
    Gelu,
    /// GELU's approximation by tanh.
    GeluTanh,
    LeakyRelu(f32),
    /// *Transient.*
    Erf,
    /// *Transient*, as are the next seven. Their textbook formulas cancel or overflow, so each stays one exact op until
    /// a pass chooses its spelling.
    Erfc,
    Softplus,
    Log1p,
    Expm1,
    Sinh,
    Asinh,
    Acosh,
    Atanh,
    LogicalNot,
}

impl Unary {
    pub fn name(self) -> &'static str {
        match self {
            Self::Abs => "ABS",
            Self::Neg => "NEG",
            Self::Sign => "SIGN",
            Self::Square => "SQUARE",
            Self::Sqrt => "SQRT",
            Self::Rsqrt => "RSQRT",
            Self::Exp => "EXP",
            Self::Log => "LOG",
            Self::Sin => "SIN",
            Self::Cos => "COS",
            Self::Floor => "FLOOR",
            Self::Ceil => "CEIL",
            Self::Round => "ROUND",
            Self::Logistic => "LOGISTIC",
            Self::Tanh => "TANH",
            Self::Elu => "ELU",
            Self::HardSwish => "HARD_SWISH",
            Self::Gelu | Self::GeluTanh => "GELU",
            Self::LeakyRelu(_) => "LEAKY_RELU",
            Self::Erf => "ERF",
            Self::Erfc => "ERFC",
            Self::Softplus => "SOFTPLUS",
            Self::Log1p => "LOG1P",
            Self::Expm1 => "EXPM1",
            Self::Sinh => "SINH",
            Self::Asinh => "ASINH",
            Self::Acosh => "ACOSH",
            Self::Atanh => "ATANH",
            Self::LogicalNot => "LOGICAL_NOT",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantNames)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers truncate towards zero.
    Div,
    Maximum,
    Minimum,
    Pow,
    SquaredDifference,
    /// Of the exact quotient, not of the nearest float32.
    FloorDiv,
    /// The result has the divisor's sign.
    FloorMod,
    /// `(y, x)`.
    Atan2,
    /// `(x, slope)`.
    PRelu,
    LogicalAnd,
    LogicalOr,
}

impl Binary {
    /// Whether the builtin takes a fused activation.
    pub fn can_fuse(self) -> bool {
        matches!(self, Self::Add | Self::Sub | Self::Mul | Self::Div)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Add => "ADD",
            Self::Sub => "SUB",
            Self::Mul => "MUL",
            Self::Div => "DIV",
            Self::Maximum => "MAXIMUM",
            Self::Minimum => "MINIMUM",
            Self::Pow => "POW",
            Self::SquaredDifference => "SQUARED_DIFFERENCE",
            Self::FloorDiv => "FLOOR_DIV",
            Self::FloorMod => "FLOOR_MOD",
            Self::Atan2 => "ATAN2",
            Self::PRelu => "PRELU",
            Self::LogicalAnd => "LOGICAL_AND",
            Self::LogicalOr => "LOGICAL_OR",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantNames)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
}

impl Comparison {
    pub fn name(self) -> &'static str {
        match self {
            Self::Equal => "EQUAL",
            Self::NotEqual => "NOT_EQUAL",
            Self::Less => "LESS",
            Self::LessEqual => "LESS_EQUAL",
            Self::Greater => "GREATER",
            Self::GreaterEqual => "GREATER_EQUAL",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantNames)]
pub enum Reduction {
    Mean,
    Sum,
    Max,
    Min,
    Product,
    Any,
    All,
}

impl Reduction {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mean => "MEAN",
            Self::Sum => "SUM",
            Self::Max => "REDUCE_MAX",
            Self::Min => "REDUCE_MIN",
            Self::Product => "REDUCE_PROD",
            Self::Any => "REDUCE_ANY",
            Self::All => "REDUCE_ALL",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantNames)]
pub enum Pool {
    Max,
    Average,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantNames)]
pub enum Resize {
    Bilinear,
    Nearest,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::VariantNames)]
pub enum PadMode {
    /// A real number, whatever the tensor's type. Being no tensor, it enters no range.
    Constant(f32),
    /// Mirrors without repeating the edge.
    Reflect,
    /// Mirrors, repeating the edge.
    Symmetric,
}
