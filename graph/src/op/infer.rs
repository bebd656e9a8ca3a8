//! The types that an op gives, and the operands that it accepts.

use super::lstm;
use crate::shape::{broadcast, is_permutation, permuted};
use crate::{Activation, Binary, DType, Error, Op, PadMode, Reduction, Result, TensorType, Unary, Window};

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(Error::model(format!($($message)*)));
        }
    };
}

/// The output types of `op`, or why it cannot take `inputs`.
///
/// An output inherits the quantization of its data operand. That is right for ops that move data;
/// other quantized ops are added with their types stated.
pub fn infer(op: &Op, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
    let checked = || {
        let wanted = op.operand_count(inputs.len());
        require!(inputs.len() == wanted, "it takes {wanted} operands, not {}", inputs.len());
        let outputs = output_types(op, inputs)?;
        outputs.iter().try_for_each(TensorType::check)?;
        Ok(outputs)
    };
    checked().map_err(|error: Error| {
        let operands: Vec<_> = inputs.iter().map(|ty| format!("{}{:?}", ty.dtype, ty.shape)).collect();
        error.context(format!("{} of {}", op.name(), operands.join(", ")))
    })
}

#[deny(clippy::wildcard_enum_match_arm)]
fn output_types(op: &Op, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
    let x = inputs[0];
    let output = match op {
        Op::Conv2d { .. } | Op::DepthwiseConv2d { .. } | Op::TransposeConv { .. } | Op::FullyConnected { .. } => {
            weighted(op, x, inputs[1], inputs[2])?
        }
        Op::BatchMatMul { transpose_a, transpose_b } => {
            real(x)?;
            real(inputs[1])?;
            let (batch_a, m, k) = matrices(x, *transpose_a)?;
            let (batch_b, rows, n) = matrices(inputs[1], *transpose_b)?;
            require!(k == rows, "{k} columns cannot multiply {rows} rows");
            x.with_shape([broadcast(batch_a, batch_b)?, vec![m, n]].concat())
        }
        Op::Pool { size, window, .. } => {
            real(x)?;
            require!(window.dilation == [1, 1], "a pool cannot be dilated");
            let [batch, height, width, channels] = image(x)?;
            let [height, width] = slide(window, [height, width], *size)?;
            x.with_shape([batch, height, width, channels])
        }
        Op::BatchNorm { axis, .. } => {
            inputs.iter().try_for_each(|ty| real(ty))?;
            let channels = size_along(x, *axis)?;
            require!(inputs[1..].iter().all(|ty| ty.shape == [channels]), "each statistic needs {channels} values");
            x.clone()
        }

        Op::Unary(Unary::LogicalNot) => boolean(x).map(|()| x.clone())?,
        Op::Unary(Unary::Abs | Unary::Neg | Unary::Sign | Unary::Square) => numeric(x).map(|()| x.clone())?,
        Op::Unary(_) => real(x).map(|()| x.clone())?,
        Op::Binary { kind, activation } => {
            require!(kind.can_fuse() || *activation == Activation::None, "it takes no fused activation");
            if matches!(kind, Binary::LogicalAnd | Binary::LogicalOr) {
                boolean(x)?;
            } else if matches!(kind, Binary::Atan2 | Binary::PRelu) {
                real(x)?;
            } else {
                numeric(x)?;
            }
            x.with_shape(paired(x, inputs[1])?)
        }
        Op::Compare(_) => TensorType::new(DType::Bool, paired(x, inputs[1])?),
        Op::Clamp { min, max } => {
            require!(min <= max, "the bounds {min} and {max} are out of order");
            numeric(x).map(|()| x.clone())?
        }
        Op::Select => {
            boolean(x)?;
            inputs[1].with_shape(broadcast(&x.shape, &paired(inputs[1], inputs[2])?)?)
        }
        Op::Cast(dtype) => TensorType::new(*dtype, x.shape.clone()),
        Op::Softmax { .. } | Op::LogSoftmax | Op::L2Normalize | Op::LocalResponseNorm { .. } => {
            require!(x.rank() > 0, "it needs at least one axis");
            real(x).map(|()| x.clone())?
        }

        Op::Reduce { kind, axes, keep_dims } => {
            if matches!(kind, Reduction::Any | Reduction::All) {
                boolean(x)?
            } else {
                numeric(x)?
            }
            require!(
                axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&axis| axis < x.rank()),
                "the axes {axes:?} do not fit"
            );
            let size = |axis| if axes.contains(&axis) { keep_dims.then_some(1) } else { Some(x.shape[axis]) };
            x.with_shape((0..x.rank()).filter_map(size).collect::<Vec<_>>())
        }
        Op::ArgMax { axis, dtype } | Op::ArgMin { axis, dtype } => {
            require!(size_along(x, *axis)? > 0, "axis {axis} is empty");
            let output = TensorType::new(*dtype, spliced(&x.shape, *axis, &[]));
            indices(&output).map(|()| output)?
        }
        Op::Cumsum { axis, .. } => size_along(x, *axis).and(numeric(x)).map(|()| x.clone())?,
        Op::TopK { k } => {
            require!(x.shape.last().is_some_and(|size| k <= size), "the last axis has fewer than {k} elements");
            let shape = spliced(&x.shape, x.rank() - 1, &[*k]);
            return Ok(vec![x.with_shape(shape.clone()), TensorType::new(DType::I32, shape)]);
        }

        Op::Split { axis, sizes } => {
            let total = sizes.iter().fold(0usize, |total, &size| total.saturating_add(size));
            require!(!sizes.is_empty() && total == size_along(x, *axis)?, "the sizes {sizes:?} do not add up");
            return Ok(sizes.iter().map(|&size| x.with_shape(spliced(&x.shape, *axis, &[size]))).collect());
        }
        Op::Concat { axis } => {
            let mut total = 0;
            for part in inputs {
                total += size_along(part, *axis)?;
                require!(part.dtype == x.dtype, "the types differ");
                require!(
                    spliced(&part.shape, *axis, &[]) == spliced(&x.shape, *axis, &[]),
                    "the shapes differ off axis {axis}"
                );
            }
            x.with_shape(spliced(&x.shape, *axis, &[total]))
        }
        Op::ReverseSequence { axis, batch_axis } => {
            indices(inputs[1])?;
            size_along(x, *axis)?;
            require!(axis != batch_axis, "axis {axis} cannot be both the sequence and the batch");
            let batch = size_along(x, *batch_axis)?;
            require!(inputs[1].shape == [batch], "it needs a vector of {batch} lengths");
            x.clone()
        }
        Op::Gather { axis, batch_dims } => {
            let at = inputs[1];
            indices(at)?;
            size_along(x, *axis)?;
            require!(batch_dims <= axis && at.shape.starts_with(&x.shape[..*batch_dims]), "the batch axes differ");
            x.with_shape(spliced(&x.shape, *axis, &at.shape[*batch_dims..]))
        }
        Op::GatherNd => x.with_shape(addressed(inputs[1], &x.shape)?),
        Op::EmbeddingLookup => {
            require!(x.dtype == DType::I32 && x.rank() == 1, "the indices must be a vector of int32");
            require!(inputs[1].rank() >= 2, "the table needs at least two axes");
            real(inputs[1])?;
            TensorType::f32(spliced(&inputs[1].shape, 0, &x.shape))
        }
        Op::ScatterNd { shape } => {
            require!(addressed(x, shape)? == inputs[1].shape, "the updates do not fit the indices and {shape:?}");
            inputs[1].with_shape(shape.clone())
        }
        Op::OneHot { depth, axis } => {
            indices(x)?;
            require!(*axis <= x.rank(), "there is no axis {axis}");
            require!(paired(inputs[1], inputs[2])?.is_empty(), "the on and off values must be scalars");
            inputs[1].with_shape([&x.shape[..*axis], &[*depth], &x.shape[*axis..]].concat())
        }
        Op::Reshape { .. }
        | Op::Transpose { .. }
        | Op::Slice { .. }
        | Op::Reverse { .. }
        | Op::Pad { .. }
        | Op::Tile { .. }
        | Op::BroadcastTo { .. }
        | Op::Resize { .. }
        | Op::DepthToSpace { .. }
        | Op::SpaceToDepth { .. }
        | Op::SpaceToBatch { .. }
        | Op::BatchToSpace { .. } => x.with_shape(rearranged(op, x)?),

        Op::UpdateSlice => {
            let (whole, update) = (inputs[1], inputs[2]);
            require!(x.dtype == DType::I32 && x.shape == [whole.rank()], "it needs an int32 start for each axis");
            let fits =
                update.rank() == whole.rank() && update.shape.iter().zip(&whole.shape).all(|(part, all)| part <= all);
            require!(fits && update.dtype == whole.dtype && whole.rank() > 0, "the update does not fit");
            whole.clone()
        }
        Op::Rfft => {
            let is_row = matches!(x.shape[..], [.., 1, length] if length > 1 && length.is_power_of_two());
            require!(is_row && x.dtype == DType::F32, "it needs rows of floats, whose length is a power of two");
            return Ok(vec![x.with_shape(spliced(&x.shape, x.rank() - 1, &[x.shape[x.rank() - 1] / 2 + 1])); 2]);
        }
        Op::Random { shape, .. } => TensorType::f32(shape.clone()),
        Op::Count { length } => {
            require!(*x == TensorType::new(DType::I32, []), "its limit must be one int32");
            TensorType::new(DType::I32, [*length])
        }
        Op::NonMaxSuppression { count } => {
            require!(inputs.iter().all(|ty| ty.dtype == DType::F32), "it needs floats");
            let fit = matches!((&x.shape[..], &inputs[1].shape[..]), ([boxes, 4], [scores]) if boxes == scores);
            require!(
                fit && inputs[2..].iter().all(|ty| ty.rank() == 0),
                "it needs boxes, their scores and two numbers"
            );
            return Ok(vec![TensorType::new(DType::I32, [*count]), TensorType::new(DType::I32, [])]);
        }
        Op::Detect(detection) => {
            require!(inputs.iter().all(|ty| ty.dtype == DType::F32), "it needs floats");
            let (classes, rows) = (detection.classes, detection.rows());
            let fit = match (&x.shape[..], &inputs[1].shape[..], &inputs[2].shape[..]) {
                (&[1, boxes, (4..)], &[1, scored, scores], &[anchors, 4]) => {
                    [scored, anchors] == [boxes; 2] && scores.checked_sub(classes).is_some_and(|more| more <= 1)
                }
                _ => false,
            };
            require!(fit && classes > 0 && rows > 0, "its boxes, scores and anchors do not fit {classes} classes");
            return Ok([vec![1, rows, 4], vec![1, rows], vec![1, rows], vec![1]].map(TensorType::f32).into());
        }
        Op::Custom(custom) => {
            require!(!custom.results.is_empty(), "it gives nothing");
            return Ok(custom.results.clone());
        }

        Op::Lstm { time_major, .. } => return fused_lstm(inputs, *time_major),
        Op::LoopStart => {
            condition(x)?;
            let carried = inputs[1..].iter().map(|&ty| ty.clone());
            return Ok([TensorType::new(DType::I32, [])].into_iter().chain(carried).collect());
        }
        Op::LoopEnd { carried, steps } => {
            require!(inputs.len() > 2 && inputs.len() - 2 >= *carried, "it gives nothing, or lacks a carried value");
            condition(inputs[1])?;
            let (carried, rows) = inputs[2..].split_at(*carried);
            require!(rows.is_empty() || steps.is_some(), "it stacks the results of an unknown number of steps");
            let stacked = rows.iter().map(|row| row.with_shape([steps.as_slice(), &row.shape].concat()));
            return Ok(carried.iter().map(|&ty| ty.clone()).chain(stacked).collect());
        }
        Op::If => {
            condition(x)?;
            let (if_true, if_false) = inputs[1..].split_at(inputs.len() / 2);
            require!(!if_true.is_empty() && if_true == if_false, "its branches give different types or shapes");
            return Ok(if_true.iter().map(|&ty| ty.clone()).collect());
        }

        Op::Quantize => real(x).map(|()| TensorType::new(DType::I8, x.shape.clone()))?,
        Op::Dequantize => {
            require!(x.is_quantized() || x.dtype == DType::F16, "it needs a quantized or float16 operand");
            TensorType::f32(x.shape.clone())
        }
        Op::FakeQuant(grid) => {
            require!(x.dtype == DType::F32 && grid.levels.0 < grid.levels.1, "it needs floats and at least two levels");
            grid.quantization.check(&x.shape).map(|()| x.clone())?
        }
    };
    Ok(vec![output])
}

fn weighted(op: &Op, x: &TensorType, weights: &TensorType, bias: &TensorType) -> Result<TensorType> {
    real(x)?;
    real(weights)?;
    let shape = if let Op::Conv2d { window, .. }
    | Op::DepthwiseConv2d { window, .. }
    | Op::TransposeConv { window, .. } = op
    {
        let ([batch, height, width, channels], [filters, rows, columns, depth]) = (image(x)?, image(weights)?);
        require!(channels > 0 && weights.elements() > 0, "it has no channels or no weights");
        let (fits, outputs) = match op {
            Op::Conv2d { .. } => (channels % depth == 0 && filters % (channels / depth) == 0, filters),
            Op::DepthwiseConv2d { .. } => (filters == 1 && depth % channels == 0, depth),
            _ => (channels == depth, filters),
        };
        require!(fits, "the weights do not fit {channels} input channels");
        let [height, width] = if let Op::TransposeConv { size, .. } = op {
            require!(window.dilation == [1, 1], "it cannot be dilated");
            require!(slide(window, *size, [rows, columns])? == [height, width], "it cannot give an image of {size:?}");
            *size
        } else {
            slide(window, [height, width], [rows, columns])?
        };
        vec![batch, height, width, outputs]
    } else {
        require!(weights.rank() == 2 && x.shape.last() == weights.shape.last(), "the weights do not fit the input");
        spliced(&x.shape, x.rank() - 1, &weights.shape[..1])
    };
    require!(bias.shape == shape[shape.len() - 1..], "the bias needs one value for each output channel");
    require!(x.is_quantized() || bias.dtype == DType::F32, "the bias must be float32");
    Ok(x.with_shape(shape))
}

fn fused_lstm(inputs: &[&TensorType], time_major: bool) -> Result<Vec<TensorType>> {
    let (hidden, cell) = (inputs[lstm::HIDDEN], inputs[lstm::CELL]);
    let (&[first, second, features], &[batch, units]) = (&inputs[0].shape[..], &hidden.shape[..]) else {
        return Err(Error::model("it needs a sequence of three axes, and a state of two"));
    };
    inputs.iter().try_for_each(|ty| real(ty))?;
    let have = |operands: std::ops::Range<usize>, shape: &[usize]| inputs[operands].iter().all(|ty| ty.shape == shape);
    require!(
        have(lstm::INPUT_WEIGHTS, &[units, features])
            && have(lstm::STATE_WEIGHTS, &[units, units])
            && have(lstm::BIASES, &[units]),
        "the weights do not fit"
    );
    require!(cell.shape == hidden.shape && batch == if time_major { second } else { first }, "the state does not fit");
    require!(units > 0 && features > 0, "it has no units or no features");
    Ok(vec![hidden.with_shape([first, second, units]), cell.with_shape([first, second, units])])
}

fn condition(ty: &TensorType) -> Result<()> {
    require!(ty.dtype == DType::Bool && ty.elements() == 1, "its condition must be one boolean");
    Ok(())
}

/// The output shape of an op that has one operand and only rearranges it.
fn rearranged(op: &Op, x: &TensorType) -> Result<Vec<usize>> {
    let rank = x.rank();
    let padded = |size: usize, [before, after]: [usize; 2]| size.saturating_add(before).saturating_add(after);
    Ok(match op {
        Op::Reshape { shape } => {
            let output = TensorType::new(x.dtype, shape.clone());
            output.check()?;
            require!(output.elements() == x.elements(), "it cannot take the shape {shape:?}");
            output.shape
        }
        Op::Transpose { permutation } => {
            require!(
                permutation.len() == rank && is_permutation(permutation),
                "{permutation:?} does not permute its axes"
            );
            permuted(&x.shape, permutation)
        }
        Op::Slice { begin, size, step } => {
            let fits = |axis: usize| {
                let last = (size[axis].saturating_sub(1)).saturating_mul(step[axis]).saturating_add(begin[axis]);
                step[axis] > 0 && (size[axis] == 0 || last < x.shape[axis])
            };
            require!(
                [begin.len(), size.len(), step.len()] == [rank; 3] && (0..rank).all(fits),
                "{size:?} elements from {begin:?} on are out of bounds"
            );
            size.clone()
        }
        Op::Reverse { axis } => size_along(x, *axis).map(|_| x.shape.clone())?,
        Op::Pad { amounts, mode } => {
            require!(amounts.len() == rank, "it needs padding for each axis");
            let sizes = x.shape.iter().copied().zip(amounts.iter().copied());
            let fits = |(size, [before, after]): (usize, [usize; 2])| match mode {
                PadMode::Constant(_) => true,
                PadMode::Reflect => before.max(after) < size.max(1),
                PadMode::Symmetric => before.max(after) <= size,
            };
            require!(sizes.clone().all(fits), "the mirrored padding {amounts:?} is wider than the tensor");
            sizes.map(|(size, amount)| padded(size, amount)).collect()
        }
        Op::Tile { multiples } => {
            require!(multiples.len() == rank, "it needs a multiple for each axis");
            x.shape.iter().zip(multiples).map(|(size, &times)| size.saturating_mul(times)).collect()
        }
        Op::BroadcastTo { shape } => {
            require!(broadcast(&x.shape, shape)? == *shape, "it does not broadcast to {shape:?}");
            shape.clone()
        }
        Op::Resize { size, align_corners, half_pixel_centers, .. } => {
            let [batch, height, width, channels] = image(x)?;
            require!(
                !(*align_corners && *half_pixel_centers),
                "align_corners and half_pixel_centers exclude each other"
            );
            require!(![height, width, size[0], size[1]].contains(&0), "an image is empty");
            vec![batch, size[0], size[1], channels]
        }
        Op::DepthToSpace { block } => {
            let ([batch, height, width, channels], area) = (image(x)?, block.saturating_mul(*block));
            require!(
                area > 0 && channels >= area && channels % area == 0,
                "the channels do not fill blocks of {block}"
            );
            vec![batch, height * block, width * block, channels / area]
        }
        Op::SpaceToDepth { block } => {
            let [batch, height, width, channels] = image(x)?;
            require!(
                (1..=height).contains(block) && height % block == 0 && width % block == 0,
                "the image does not fill blocks of {block}"
            );
            vec![batch, height / block, width / block, channels.saturating_mul(block * block)]
        }
        Op::SpaceToBatch { block, padding: margins } | Op::BatchToSpace { block, crops: margins } => {
            require!(
                block.len() < rank && margins.len() == block.len() && !block.contains(&0),
                "the block {block:?} does not fit"
            );
            let mut shape = x.shape.clone();
            for (axis, (&step, &margin)) in (1..).zip(block.iter().zip(margins)) {
                if matches!(op, Op::SpaceToBatch { .. }) {
                    require!(padded(shape[axis], margin) % step == 0, "axis {axis} does not fill blocks of {step}");
                    (shape[0], shape[axis]) = (shape[0].saturating_mul(step), padded(shape[axis], margin) / step);
                } else {
                    let (whole, cropped) = (shape[axis].saturating_mul(step), padded(0, margin));
                    require!(
                        shape[0].is_multiple_of(step) && cropped <= whole,
                        "the batch or the crops do not fit blocks of {step}"
                    );
                    (shape[0], shape[axis]) = (shape[0] / step, whole - cropped);
                }
            }
            shape
        }
        _ => return Err(Error::internal(format!("{} does not only rearrange", op.name()))),
    })
}

fn slide(window: &Window, image: [usize; 2], kernel: [usize; 2]) -> Result<[usize; 2]> {
    let sane = |pair: [usize; 2]| pair.iter().all(|size| (1..=TensorType::MAX_ELEMENTS).contains(size));
    require!(
        [kernel, window.stride, window.dilation].into_iter().all(sane),
        "a kernel size, stride or dilation is out of range"
    );
    let output = window.output(image, kernel);
    require!(!output.contains(&0), "a kernel of {kernel:?} does not fit an image of {image:?}");
    Ok(output)
}

/// The batch axes, rows and columns of a stack of matrices.
fn matrices(ty: &TensorType, transposed: bool) -> Result<(&[usize], usize, usize)> {
    match ty.shape[..] {
        [ref batch @ .., rows, columns] => Ok(if transposed { (batch, columns, rows) } else { (batch, rows, columns) }),
        _ => Err(Error::model("a matrix needs two axes")),
    }
}

/// The shape of the slices of a tensor of `shape` that n-dimensional indices pick.
fn addressed(at: &TensorType, shape: &[usize]) -> Result<Vec<usize>> {
    indices(at)?;
    match at.shape.split_last() {
        Some((&depth, batch)) if depth <= shape.len() => Ok([batch, &shape[depth..]].concat()),
        _ => Err(Error::model(format!("the indices do not address a tensor of shape {shape:?}"))),
    }
}

fn spliced(shape: &[usize], axis: usize, sizes: &[usize]) -> Vec<usize> {
    [&shape[..axis], sizes, &shape[axis + 1..]].concat()
}

fn paired(a: &TensorType, b: &TensorType) -> Result<Vec<usize>> {
    require!(a.dtype == b.dtype, "the types differ");
    broadcast(&a.shape, &b.shape)
}

fn image(ty: &TensorType) -> Result<[usize; 4]> {
    ty.shape[..].try_into().map_err(|_| Error::model("it needs four axes"))
}

fn size_along(ty: &TensorType, axis: usize) -> Result<usize> {
    ty.shape.get(axis).copied().ok_or_else(|| Error::model(format!("there is no axis {axis}")))
}

fn real(ty: &TensorType) -> Result<()> {
    require!(ty.dtype == DType::F32 || ty.is_quantized(), "it needs float32 or quantized operands");
    Ok(())
}

fn numeric(ty: &TensorType) -> Result<()> {
    require!(!matches!(ty.dtype, DType::Bool | DType::F16), "it cannot compute in {}", ty.dtype);
    Ok(())
}

fn boolean(ty: &TensorType) -> Result<()> {
    require!(ty.dtype == DType::Bool, "it needs booleans");
    Ok(())
}

fn indices(ty: &TensorType) -> Result<()> {
    require!(matches!(ty.dtype, DType::I32 | DType::I64), "indices must be int32 or int64");
    Ok(())
}
