//! Activations, arithmetic and softmax.

use quantize_graph::{Binary, Op, Unary};
use rten_simd::functional::simd_apply;
use rten_simd::{SimdOp, SimdUnaryOp};
use rten_vecmath::{ApproxGelu, Exp, Gelu, Sigmoid, Softmax, Tanh};

use super::on_floats;
use crate::kernel::{Routine, Task};
use crate::loops::pairwise;
use crate::plain::{binary, clamp, unary};
use crate::simd::{Lanes, Processor, Vectorized};

pub(super) fn plan(task: &Task) -> Option<Routine> {
    let processor = task.processor;
    // Naming the kind as a constant gives each one a loop of its own.
    macro_rules! each {
        ($kind:expr) => {
            on_floats(move |x, output| {
                processor.map(
                    x,
                    output,
                    #[inline(always)]
                    move |x| unary($kind, x),
                )
            })
        };
        ($kind:expr, $activation:expr) => {{
            let bounds = $activation.bounds();
            pairwise(
                task,
                #[inline(always)]
                move |a, b| clamp(binary($kind, a, b), bounds),
            )
        }};
    }
    Some(match *task.op {
        Op::Unary(Unary::Abs) => each!(Unary::Abs),
        Op::Unary(Unary::Neg) => each!(Unary::Neg),
        Op::Unary(Unary::Square) => each!(Unary::Square),
        Op::Unary(Unary::Sqrt) => each!(Unary::Sqrt),
        Op::Unary(Unary::Rsqrt) => each!(Unary::Rsqrt),
        Op::Unary(Unary::HardSwish) => each!(Unary::HardSwish),
        Op::Unary(Unary::LeakyRelu(slope)) => each!(Unary::LeakyRelu(slope)),
        Op::Unary(Unary::Exp) => approximate(processor, Exp {}),
        Op::Unary(Unary::Logistic) => approximate(processor, Sigmoid {}),
        Op::Unary(Unary::Tanh) => approximate(processor, Tanh {}),
        Op::Unary(Unary::Gelu) => approximate(processor, Gelu {}),
        Op::Unary(Unary::GeluTanh) => approximate(processor, ApproxGelu {}),
        Op::Unary(kind) => on_floats(move |x, output| crate::simd::map(x, output, |x| unary(kind, x))),
        Op::Clamp { min, max } => on_floats(move |x, output| processor.map(x, output, move |x| clamp(x, (min, max)))),
        Op::Binary { kind, activation } => match kind {
            Binary::Add => each!(Binary::Add, activation),
            Binary::Sub => each!(Binary::Sub, activation),
            Binary::Mul => each!(Binary::Mul, activation),
            Binary::Div => each!(Binary::Div, activation),
            Binary::Maximum => each!(Binary::Maximum, activation),
            Binary::Minimum => each!(Binary::Minimum, activation),
            Binary::SquaredDifference => each!(Binary::SquaredDifference, activation),
            Binary::PRelu => each!(Binary::PRelu, activation),
            _ => each!(kind, activation),
        },
        Op::Softmax { beta } => {
            let length = *task.output().shape.last()?;
            on_floats(move |x, output| processor.run(SoftmaxRows { x, output, length, beta }))
        }
        _ => return None,
    })
}

/// A transcendental function, to within a few units in the last place.
fn approximate(processor: Processor, function: impl SimdUnaryOp<f32> + Send + Sync + 'static) -> Routine {
    on_floats(move |x, output| processor.run(Mapping { function: &function, x, output }))
}

struct Mapping<'a, F> {
    function: &'a F,
    x: &'a [f32],
    output: &'a mut [f32],
}

impl<F: SimdUnaryOp<f32>> Vectorized for Mapping<'_, F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) {
        /// Copied and then mapped in place, while it is in the first-level cache.
        const BLOCK: usize = 2048;
        for (x, output) in self.x.chunks(BLOCK).zip(self.output.chunks_mut(BLOCK)) {
            output.copy_from_slice(x);
            simd_apply::<_, _, _, 4>(
                simd.f32(),
                output,
                #[inline(always)]
                |x| self.function.eval(simd, x),
            );
        }
    }
}

struct SoftmaxRows<'a> {
    x: &'a [f32],
    output: &'a mut [f32],
    length: usize,
    beta: f32,
}

impl Vectorized for SoftmaxRows<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) {
        crate::simd::map(self.x, self.output, |x| x * self.beta);
        for row in self.output.chunks_exact_mut(self.length) {
            Softmax::new_mut(row).eval(simd);
        }
    }
}
