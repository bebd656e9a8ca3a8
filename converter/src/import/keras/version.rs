//! What differs between releases of Keras. A file means what the release that saved it meant.
//!
//! [`Habit::releases`] is the one table: no other module looks at a version's numbers. Where a release computes one
//! thing when called eagerly and another in `predict`, the table follows `predict` on TensorFlow.

use std::ops::Range;

use quantize_graph::{Error, Result};

/// The three code bases that were called Keras, in order. The numbers of the first two overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Line {
    /// The `keras` package up to 2.3.
    Standalone,
    /// `tf.keras`, whose numbers end in `-tf` before 2.4.
    TensorFlow,
    Three,
}

/// The line, and the minor and patch numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(Line, u32, u32);

const FIRST: Version = standalone(0, 0);
const TF_KERAS: Version = tf_keras(0, 0);
const KERAS_3: Version = keras_3(0);
const FUTURE: Version = Version(Line::Three, u32::MAX, u32::MAX);

const fn standalone(minor: u32, patch: u32) -> Version {
    Version(Line::Standalone, minor, patch)
}

const fn tf_keras(minor: u32, patch: u32) -> Version {
    Version(Line::TensorFlow, minor, patch)
}

const fn keras_3(minor: u32) -> Version {
    Version(Line::Three, minor, 0)
}

/// Something that only some releases do.
#[derive(Clone, Copy, Debug)]
pub(super) enum Habit {
    // How a model is written down.
    /// A nested Functional model's calls count from 0 as operands, and from 1 as outputs.
    CountsNestedCallsTwoWays,
    /// A nested model's `OrderedDict` of outputs is numbered as it was filled, and not by sorted key.
    KeepsOrderedDicts,
    /// In an `.h5` file, a frozen model hides what is trainable inside it, but still lists that first.
    FrozenModelsHideTrainables,
    /// A call of an augmentation layer is recorded with `training=True`, its default, which `predict` overrides.
    RecordsDefaultTraining,
    /// A transposed convolution's config leaves out its `output_padding`.
    OmitsOutputPadding,

    // What a layer computes.
    /// `hard_sigmoid` has a slope of 0.2, and not of 1/6.
    SteepHardSigmoid,
    /// Bilinear upsampling lines up the first pixels of both images, and not their edges.
    UpsamplesFromTheCorner,
    /// TensorFlow 1.13 and 1.14 upsample from the corner. 1.15 to 2.1 do not, and state the same version.
    MayUpsampleFromTheCorner,
    /// `Dot` of tensors with over three axes pairs off their leading axes, as if they were the batch.
    MayBatchDotOverLeadingAxes,
    /// `Rescaling` scales the first axis of an image under the global setting `channels_first`.
    RescalesBySetting,
    /// `UnitNormalization` bounds the sum of squares by 1e-12, and not the norm.
    FloorsSquaredNorm,
    /// Floor division takes the floor of the exact quotient, as NumPy does, and not of the rounded one.
    FloorsExactQuotient,

    // Types.
    /// A layer casts floats to its `dtype` on entry even if that is an integer type.
    CastsToIntegerDtypes,
    /// A nested model casts integers to the floats that it declares.
    NestedModelsCastIntegers,
    /// The mean of integers is an integer.
    AveragesInIntegers,
    /// Bilinear resizing gives integers for integers, and not floats.
    ResizingKeepsIntegers,
    /// It rounds to make them, and does not truncate.
    ResizingRounds,

    // Masks.
    /// A layer that takes a list of tensors, such as `Add`, ends their masks.
    ListsEndMasks,
    /// A merge keeps a step that any input keeps, and not just one that all do. `Multiply`, `Maximum` and `Minimum`
    /// leave masked elements out.
    MergesUniteMasks,
    /// Casting a layer's input from one float type to another takes the mask off it, for some layers.
    CastsMayEndMasks,
    /// A mask that is given as `mask=` is used, but not passed on.
    GivenMasksEnd,
    /// `Identity`, `Normalization` and `Rescaling` are known to pass a mask on.
    PreprocessingKeepsMasks,
    /// `ReLU` ends a mask in some releases that state these versions.
    ReluMayEndMasks,
    /// `GroupNormalization` leaves masked elements out of its statistics.
    GroupNormUsesMasks,
    /// Recurrent and `TimeDistributed` layers pass a mask on.
    SequencesKeepMasks,
    /// They end it. Releases after those that we know have neither habit.
    SequencesEndMasks,
    /// `TimeDistributed` asks its inner layer what becomes of the mask.
    TimeDistributedAsksInnerLayer,
    /// A recurrent layer with an initial state does not get the mask of its input.
    InitialStateHidesMask,
    /// A masked step gives the state, even before the first step that counts, unless the layer is unrolled.
    MaskedStepsGiveTheState,
    /// `Bidirectional` makes the masked steps of a sequence zeros.
    BidirectionalZeroesMaskedSteps,
    /// `MultiHeadAttention` takes the masks off its operands, and ignores a `query_mask` that it is given.
    AttentionStripsMasks,
    /// With dropout or returned scores, it gives zeros for a query with nothing to attend to, and not an average.
    AttentionZeroesMaskedScores,
    /// `Attention` and `AdditiveAttention` give zeros for such a query.
    SingleHeadZeroesMaskedScores,
    /// They forget the mask of the values when they have a causal one.
    CausalMaskMayReplaceOthers,
}

impl Habit {
    /// From the first release that has it, to the first that does not.
    #[rustfmt::skip]
    fn releases(self) -> Range<Version> {
        match self {
            Self::CountsNestedCallsTwoWays       => KERAS_3..FUTURE,
            Self::KeepsOrderedDicts              => keras_3(8)..FUTURE,
            Self::FrozenModelsHideTrainables     => FIRST..KERAS_3,
            Self::RecordsDefaultTraining         => KERAS_3..keras_3(16),
            Self::OmitsOutputPadding             => KERAS_3..keras_3(15),

            Self::SteepHardSigmoid               => FIRST..KERAS_3,
            Self::UpsamplesFromTheCorner         => FIRST..TF_KERAS,
            Self::MayUpsampleFromTheCorner       => TF_KERAS..tf_keras(3, 0),
            Self::MayBatchDotOverLeadingAxes     => FIRST..tf_keras(3, 0),
            Self::RescalesBySetting              => KERAS_3..FUTURE,
            Self::FloorsSquaredNorm              => FIRST..keras_3(6),
            Self::FloorsExactQuotient            => keras_3(16)..FUTURE,

            Self::CastsToIntegerDtypes           => KERAS_3..FUTURE,
            Self::NestedModelsCastIntegers       => tf_keras(3, 0)..FUTURE,
            Self::AveragesInIntegers             => FIRST..KERAS_3,
            Self::ResizingKeepsIntegers          => KERAS_3..FUTURE,
            Self::ResizingRounds                 => keras_3(6)..FUTURE,

            Self::ListsEndMasks                  => KERAS_3..keras_3(4),
            Self::MergesUniteMasks               => keras_3(4)..FUTURE,
            Self::CastsMayEndMasks               => KERAS_3..keras_3(14),
            Self::GivenMasksEnd                  => KERAS_3..keras_3(11),
            Self::PreprocessingKeepsMasks        => KERAS_3..FUTURE,
            Self::ReluMayEndMasks                => TF_KERAS..tf_keras(6, 0),
            Self::GroupNormUsesMasks             => FIRST..KERAS_3,
            Self::SequencesKeepMasks             => FIRST..keras_3(16),
            Self::SequencesEndMasks              => keras_3(16)..keras_3(17),
            Self::TimeDistributedAsksInnerLayer  => FIRST..KERAS_3,
            Self::InitialStateHidesMask          => KERAS_3..FUTURE,
            Self::MaskedStepsGiveTheState        => FIRST..standalone(2, 5),
            Self::BidirectionalZeroesMaskedSteps => TF_KERAS..FUTURE,
            Self::AttentionStripsMasks           => keras_3(8)..FUTURE,
            Self::AttentionZeroesMaskedScores    => keras_3(10)..FUTURE,
            Self::SingleHeadZeroesMaskedScores   => keras_3(16)..FUTURE,
            Self::CausalMaskMayReplaceOthers     => KERAS_3..keras_3(1),
        }
    }
}

impl Version {
    /// Reads the `keras_version` of a file, such as `3.8.0`, `2.2.4-tf` or `3.12.0.dev2025090103`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut numbers = text.split(|letter: char| !letter.is_ascii_digit()).map_while(|number| number.parse().ok());
        let (major, minor, patch) = (numbers.next(), numbers.next(), numbers.next().unwrap_or(0));
        match (major, minor) {
            (Some(2), Some(minor)) if minor >= 4 || text.ends_with("-tf") => Ok(tf_keras(minor, patch)),
            (Some(2), Some(minor)) => Ok(standalone(minor, patch)),
            (Some(3), Some(minor)) => Ok(Self(Line::Three, minor, patch)),
            _ => Err(Error::unsupported(format!("the model is from Keras {text:?}, not 2 or 3"))
                .help("load it in a current Keras, and save it again")),
        }
    }

    pub fn has(self, habit: Habit) -> bool {
        habit.releases().contains(&self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_sort_by_line_and_then_by_number() {
        let texts =
            ["2.0.9", "2.2.4", "2.3.1", "2.1.6-tf", "2.2.4-tf", "2.4.0", "2.15.0", "3.9.2", "3.12.0.dev20250901"];
        assert!(texts.map(|text| Version::parse(text).unwrap()).is_sorted_by(|earlier, later| earlier < later));
    }

    #[test]
    fn other_versions_are_refused() {
        for text in ["", "1.2.2", "3", "4.0.0", "v3.1"] {
            assert!(Version::parse(text).unwrap_err().message.contains("not 2 or 3"), "{text}");
        }
    }
}
