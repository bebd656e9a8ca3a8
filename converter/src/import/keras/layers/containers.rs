//! The ends of models and wrappers, whose insides are steps of their own, and layers that pass data on.

use quantize_graph::{Build, DType, Error, Result, TensorType, ValueId};

use crate::import::compose::{expand_dims, sizes, squeeze};
use crate::import::keras::argument::Argument;
use crate::import::keras::call::{Call, INPUT, Mask, Signal};
use crate::import::keras::kind::{Kind, Masking};
use crate::import::keras::version::Habit;

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["InputLayer"], input).mask(Masking::Kept),
    Kind::many(&["Functional", "Model", "Sequential"], model_outputs),
    Kind::many(&["TimeDistributed"], unfold_time),
    Kind::new(
        &[
            "ActivityRegularization",
            "AlphaDropout",
            "Dropout",
            "GaussianDropout",
            "GaussianNoise",
            "SpatialDropout1D",
            "SpatialDropout2D",
            "SpatialDropout3D",
        ],
        training_only,
    )
    .mask(Masking::Kept),
    Kind::new(&["Identity"], training_only).mask(Masking::KeptBy(Habit::PreprocessingKeepsMasks)),
    Kind::new(&["StochasticDepth"], training_only).mask(Masking::Uncertain),
    Kind::new(
        &[
            "AugMix",
            "CutMix",
            "MixUp",
            "RandAugment",
            "RandomBrightness",
            "RandomColorDegeneration",
            "RandomColorJitter",
            "RandomContrast",
            "RandomElasticTransform",
            "RandomErasing",
            "RandomFlip",
            "RandomGaussianBlur",
            "RandomGrayscale",
            "RandomHeight",
            "RandomHue",
            "RandomInvert",
            "RandomPerspective",
            "RandomPosterization",
            "RandomRotation",
            "RandomSaturation",
            "RandomSharpness",
            "RandomShear",
            "RandomTranslation",
            "RandomWidth",
            "RandomZoom",
        ],
        augmentation,
    )
    .mask(Masking::Uncertain),
];

/// The step before a TimeDistributed layer's inner one: it makes the time part of the batch.
pub(in crate::import::keras) static FOLD_TIME: Kind = Kind::new(&[], fold_time).mask(Masking::Uncertain);

fn input(call: &mut Call) -> Result<ValueId> {
    const SHAPE: &str = "batch_shape|batch_input_shape";
    let size = |size: &Argument| match size {
        Argument::None => Ok(None),
        _ => Ok(sizes(&call.integers_in(size, SHAPE)?, "shape")?.first().copied()),
    };
    let declared: Vec<_> = call.option(SHAPE).items().iter().map(size).collect::<Result<_>>()?;
    let dtype = call.dtype_or("dtype", "float32")?;
    if !call.has(INPUT) {
        let shape = call.context.options.input_shape(&call.layer.name, call.has(SHAPE).then_some(&declared))?;
        return call.builder.input(&call.layer.name, TensorType::new(dtype, shape));
    }
    // A nested model fits its input to what it declares.
    let x = if dtype == DType::F32 {
        call.held(INPUT)?.value
    } else {
        call.tensor(INPUT).and_then(|x| call.cast(x, dtype))?
    };
    if dtype == DType::F32 && !call.follows(Habit::NestedModelsCastIntegers) {
        call.keep_type()?;
    } else {
        call.give_type(dtype);
    }
    match call.shape_of(x)[..] {
        [ref rest @ .., 1] if rest.len() == declared.len() => squeeze(call, x, &[-1]),
        ref shape if shape.len() + 1 == declared.len() && declared.last() == Some(&Some(1)) => expand_dims(call, x, -1),
        _ => Ok(x),
    }
}

fn model_outputs(call: &mut Call) -> Result<Vec<Signal>> {
    if call.layer.children.is_empty() {
        return Err(Error::unsupported("its layers are not in the file"));
    }
    call.option(INPUT).items().iter().map(|output| call.held_of(output, INPUT)).collect()
}

fn training_only(call: &mut Call) -> Result<ValueId> {
    call.ignore("*");
    call.elements()
}

fn augmentation(call: &mut Call) -> Result<ValueId> {
    call.ignore("*");
    if call.follows(Habit::RecordsDefaultTraining) {
        call.ignore("training");
    }
    call.refuse_integer_dtype()?;
    call.input()
}

fn fold_time(call: &mut Call) -> Result<ValueId> {
    let x = call.elements()?;
    let folded = call.length(x, 0)? * call.length(x, 1)?;
    call.reshape(x, &[&[folded], &call.shape_of(x)[2..]].concat())
}

fn unfold_time(call: &mut Call) -> Result<Vec<Signal>> {
    let (sequence, inner) = (call.held(INPUT)?.value, call.held("1")?);
    let shape = call.shape_of(inner.value).into_iter().skip(1);
    let shape: Vec<_> = call.shape_of(sequence).into_iter().take(2).chain(shape).collect();
    let (outer, inner_mask) = (call.mask()?, inner.mask.obscured());
    let keeps = !call.follows(Habit::TimeDistributedAsksInnerLayer)
        || (outer != Mask::None && inner_mask != Mask::None && call.rank_of(sequence) == 3);
    let mask = if keeps {
        call.mask_after_sequence()?
    } else if outer == Mask::None {
        inner_mask
    } else {
        Mask::Unknown
    };
    Ok(vec![Signal { value: call.reshape(inner.value, &shape)?, mask, ..inner }])
}
