//! The values of options that choose among a few names.

use std::fmt;

use clap::ValueEnum;
use quantize_graph::DType;
use serde::{Deserialize, Serialize};

/// Declares a public enum with one spelling for the command line, recipes and Python, and the inner
/// value that each variant stands for. The inner types stay free to change.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident $(=> $inner:ty)? { $($(#[$meta:meta])* $variant:ident $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$meta])* #[serde(rename = $word)] #[value(name = $word)] $variant,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word,)* })
            }
        }

        choice!(@inner $name [$($inner)?] $($variant)*);
    };
    (@inner $name:ident [] $($variant:ident)*) => {};
    (@inner $name:ident [$inner:ty] $($variant:ident)*) => {
        impl $name {
            pub(crate) fn inner(self) -> $inner {
                match self { $(Self::$variant => <$inner>::$variant,)* }
            }
        }
    };
}

choice! {
    /// What is quantized, and how far.
    Scheme => quantize_quantizer::Scheme {
        /// 8-bit weights and activations
        Int8 "int8",
        /// 8-bit weights, 16-bit activations
        Int16x8 "int16x8",
        /// Integer weights; activations are quantized as the model runs
        Dynamic "dynamic",
        /// Integer weights, float arithmetic
        WeightOnly "weight-only",
        /// Float16 weights, float arithmetic
        Float16 "float16",
        /// Only convert
        Float32 "float32",
    }
}

choice! {
    /// How much time to spend on accuracy.
    Effort => quantize_quantizer::Effort {
        /// Plain min/max ranges
        Fast "fast",
        /// Recover accuracy where that is quick
        Balanced "balanced",
        /// Try everything
        Best "best",
    }
}

choice! {
    /// A way to recover accuracy.
    Technique => quantize_quantizer::Technique {
        /// Scale narrow channels up to their tensor's range
        Equalization "equalization",
        /// Fit ranges to saturating consumers, pixel values and outliers
        RangeSelection "range-selection",
        /// Cancel each layer's mean error; weight-refit needs it
        BiasCorrection "bias-correction",
        /// Fit and round weights so that errors cancel
        WeightRefit "weight-refit",
        /// Keep a transformer's residual stream and norms in int16; the next two need it
        Int16Stream "int16-stream",
        /// Compute the few neurons that make huge values apart, in int16
        HotNeurons "hot-neurons",
        /// Even out the channels of queries, keys and values
        AttentionBalance "attention-balance",
        /// Spread the outliers of a language model's layers with a Hadamard matrix
        Rotation "rotation",
    }
}

choice! {
    /// A way to choose an activation's range.
    Method => quantize_quantizer::Method {
        /// The least and greatest value seen
        MinMax "minmax",
        /// Clip the rarest values
        Percentile "percentile",
        /// Least squared error
        Mse "mse",
        /// Least loss of information
        Entropy "entropy",
    }
}

choice! {
    /// The arithmetic of one layer.
    Precision => quantize_quantizer::Precision {
        /// 8-bit weights and activations
        Int8 "int8",
        /// 8-bit weights, 16-bit activations
        Int16 "int16",
        /// Integer weights; activations are quantized as the model runs
        Dynamic "dynamic",
        /// Integer weights, float arithmetic
        WeightOnly "weight-only",
        /// Float16 weights, float arithmetic
        Float16 "float16",
        /// Not quantized
        Float32 "float32",
    }
}

choice! {
    /// Where the model is to run.
    Target {
        /// LiteRT, formerly TensorFlow Lite
        LiteRt "litert",
        /// TFLite Micro
        Micro "micro",
        /// Arm Ethos-U55, through Vela
        EthosU55 "ethos-u55",
        /// Arm Ethos-U85, through Vela
        EthosU85 "ethos-u85",
        /// LiteRT's GPU accelerator
        Gpu "gpu",
    }
}

choice! {
    /// What MediaPipe Tasks is to do with a model.
    Task {
        /// ImageClassifier
        Classification "classification",
        /// ImageSegmenter
        Segmentation "segmentation",
        /// ObjectDetector
        Detection "detection",
        /// ImageEmbedder
        Embedding "embedding",
    }
}

choice! {
    /// Whose integer arithmetic to reproduce.
    Kernels => quantize_engine::Kernels {
        /// LiteRT's reference kernels
        Reference "reference",
        /// TFLite Micro's portable kernels
        Micro "micro",
    }
}

choice! {
    /// The type that float inputs and outputs take on.
    IoType {
        /// Real numbers
        Float32 "float32",
        /// Signed bytes
        Int8 "int8",
        /// Unsigned bytes
        Uint8 "uint8",
        /// The type that the int16x8 scheme computes in
        Int16 "int16",
    }
}

choice! {
    /// How an image is brought to the input's size.
    Resize {
        /// Scale each side on its own
        Stretch "stretch",
        /// Keep the proportions, and cut out the middle
        Crop "crop",
        /// Keep the proportions, and pad with black
        Letterbox "letterbox",
    }
}

impl IoType {
    pub(crate) fn integer(self) -> Option<DType> {
        match self {
            Self::Float32 => None,
            Self::Int8 => Some(DType::I8),
            Self::Uint8 => Some(DType::U8),
            Self::Int16 => Some(DType::I16),
        }
    }
}

impl Precision {
    pub(crate) fn of(inner: quantize_quantizer::Precision) -> Self {
        let same = Self::value_variants().iter().find(|precision| precision.inner() == inner);
        *same.expect("every inner precision has a public name")
    }
}
