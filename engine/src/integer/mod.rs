//! Quantized ops, bit for bit as LiteRT's reference kernels or TFLite Micro compute them.
//!
//! Ratios of scales are formed in float64, as both runtimes now do; older releases used float32 for some.

mod binary;
mod fixed;
mod image;
mod products;
mod reduce;
mod rescale;
mod rows;
mod tables;
mod unary;

use quantize_graph::{Binary, DType, Op, Reduction, Resize, Result, TensorType};

use crate::kernel::{Routine, Task};
use crate::vector::Level;
pub(crate) use fixed::multiply;
pub(crate) use products::Products;

/// A routine, if the runtime's arithmetic for this op and these types is known.
pub(crate) fn plan(task: &Task) -> Result<Option<Routine>> {
    if let Some(products) = Products::of(task) {
        return products.plan(task).map(Some);
    }
    Ok(match (task.input(0).dtype, task.output().dtype) {
        (DType::I8, DType::I8) => plan_uniform::<i8>(task),
        (DType::I16, DType::I16) => plan_uniform::<i16>(task),
        (DType::I8, DType::Bool) => binary::compare(task),

        (DType::I8, DType::I16) => unary::requantize::<i8, i16>(task).or_else(|| rows::softmax::<i16>(task)),
        (DType::I16, DType::I8) => unary::requantize::<i16, i8>(task),
        (DType::I8, DType::U8) => unary::requantize::<i8, u8>(task),
        (DType::U8, DType::I8) => unary::requantize::<u8, i8>(task),
        _ => None,
    })
}

/// Whether [`plan`] takes the op, or it only picks among its inputs, which floats do just as well.
pub(crate) fn is_exact(task: &Task) -> bool {
    let keeps_scale = task.inputs.iter().all(|input| input.ty().quantization == task.output().quantization);
    match task.op {
        Op::ArgMax { .. } | Op::ArgMin { .. } => true,
        Op::TopK { .. }
        | Op::Reduce { kind: Reduction::Max | Reduction::Min, .. }
        | Op::Binary { kind: Binary::Maximum | Binary::Minimum, .. } => keeps_scale,
        _ => Products::of(task).is_some() || matches!(plan(task), Ok(Some(_))),
    }
}

/// The ops whose operands and output have one element type.
fn plan_uniform<T: Level>(task: &Task) -> Option<Routine> {
    let (x, output) = (Affine::of(task.input(0))?, Affine::of(task.output())?);
    match *task.op {
        Op::Quantize => unary::requantize::<T, T>(task),
        Op::Clamp { min, max } => unary::clamp::<T>(task, x, output, (min, max)),
        Op::Unary(kind) => unary::plan::<T>(task, kind, x, output),
        Op::Binary { kind, activation } => binary::plan::<T>(task, kind, Output::new::<T>(output, activation.bounds())),
        Op::Pool { kind, size, window, activation } if x == output => {
            Some(image::pool::<T>(task, kind, size, window, Output::new::<T>(output, activation.bounds())))
        }
        Op::Resize { kind: Resize::Bilinear, size, align_corners, half_pixel_centers } if x == output => {
            Some(image::resize::<T>(task, size, align_corners, half_pixel_centers))
        }
        Op::Reduce { kind: kind @ (Reduction::Mean | Reduction::Sum), ref axes, .. } => {
            Some(reduce::sum::<T>(task, kind, axes, x, output))
        }
        Op::Softmax { .. } if is_wide::<T>() => rows::wide_softmax(task),
        Op::Softmax { .. } => rows::softmax::<i8>(task),
        Op::L2Normalize if !is_wide::<T>() => rows::l2_normalize(task, x, output),
        _ => None,
    }
}

fn is_wide<T>() -> bool {
    size_of::<T>() > 1
}

/// XNNPACK has no kernels for int16.
fn rounds_once<T>(task: &Task) -> bool {
    matches!(task.kernels, crate::Kernels::NearXnnpack | crate::Kernels::NearerXnnpack) && !is_wide::<T>()
}

/// The parameters of an activation.
#[derive(Clone, Copy, PartialEq)]
struct Affine {
    scale: f32,
    zero: i32,
}

impl Affine {
    /// Gives nothing for parameters that no runtime accepts.
    fn of(ty: &TensorType) -> Option<Self> {
        let ((scale, zero), (least, greatest)) = (ty.scale_and_zero()?, ty.dtype.limits());
        let fits = if ty.dtype == DType::I16 { zero == 0 } else { (least..=greatest).contains(&zero.into()) };
        fits.then_some(Self { scale, zero })
    }

    fn wide_scale(self) -> f64 {
        self.scale.into()
    }

    /// How many steps `level` is from zero.
    #[inline(always)]
    fn steps(self, level: impl Into<i32>) -> i32 {
        level.into() - self.zero
    }
}

/// The last stage of a kernel: adding the zero point, and clamping to the activation and the type.
#[derive(Clone, Copy)]
struct Output {
    affine: Affine,
    /// In steps from zero.
    bounds: (i32, i32),
}

impl Output {
    fn new<T: Level>(affine: Affine, (min, max): (f32, f32)) -> Self {
        let steps = |bound: f32| {
            ((bound / affine.scale).round() as i32).clamp(affine.steps(T::LIMITS.0), affine.steps(T::LIMITS.1))
        };
        Self { affine, bounds: (steps(min), steps(max)) }
    }

    fn unclamped<T: Level>(affine: Affine) -> Self {
        Self::new::<T>(affine, (f32::NEG_INFINITY, f32::INFINITY))
    }

    #[inline(always)]
    fn level<T: Level>(self, steps: i32) -> T {
        T::narrow(steps.max(self.bounds.0).min(self.bounds.1) + self.affine.zero)
    }
}
