//! Compiles a kernel once for each instruction set, and runs the one that this processor has.

#![expect(unsafe_code, reason = "instruction sets are detected at run time")]

use bytemuck::Pod;
use rten_simd::Isa;
#[cfg(target_arch = "aarch64")]
use rten_simd::isa::ArmNeonIsa;
use rten_simd::isa::GenericIsa;
#[cfg(target_arch = "x86_64")]
use rten_simd::isa::{Avx2Isa, Avx512Isa};
use rten_simd::ops::{BitOps, GetNumOps, IntOps, NumOps};

/// An instruction set, with the operations that `rten-simd` lacks.
pub(crate) trait Lanes: Isa {
    /// Of 32 bits each.
    const LANES: usize = size_of::<Self::F32>() / 4;

    /// Passes NaN on.
    #[inline(always)]
    fn clamp(self, x: Self::F32, min: Self::F32, max: Self::F32) -> Self::F32 {
        // The maximum and minimum of x86 give their second operand if either is NaN, and NEON's give NaN.
        self.f32().min(max, self.f32().max(min, x))
    }

    /// The maximum, or NaN if either is.
    #[inline(always)]
    fn greater(self, a: Self::F32, b: Self::F32) -> Self::F32 {
        // The two agree unless one of them is NaN, whose bits survive.
        self.f32().or(self.f32().max(a, b), self.f32().max(b, a))
    }

    /// Adds to each lane of `sums` the products of the two int16 in that lane of `a` and of `b`.
    #[inline(always)]
    fn add_pair_products(self, sums: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32 {
        let ops = self.i32();
        let (a_low, b_low) = (ops.shift_left::<16>(a), ops.shift_left::<16>(b));
        let sums = ops.mul_add(ops.shift_right::<16>(a_low), ops.shift_right::<16>(b_low), sums);
        ops.mul_add(ops.shift_right::<16>(a), ops.shift_right::<16>(b), sums)
    }
}

impl Lanes for GenericIsa {
    #[inline(always)]
    fn clamp(self, x: Self::F32, min: Self::F32, max: Self::F32) -> Self::F32 {
        let ops = self.f32();
        let x = ops.select(min, x, ops.lt(x, min));
        ops.select(max, x, ops.gt(x, max))
    }

    #[inline(always)]
    fn greater(self, a: Self::F32, b: Self::F32) -> Self::F32 {
        let ops = self.f32();
        ops.or(ops.select(a, b, ops.gt(a, b)), ops.select(b, a, ops.gt(b, a)))
    }
}

#[cfg(target_arch = "aarch64")]
impl Lanes for ArmNeonIsa {
    #[inline(always)]
    fn add_pair_products(self, sums: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32 {
        use rten_simd::Simd;
        use std::arch::aarch64::{vaddq_s32, vget_low_s16, vmull_high_s16, vmull_s16, vpaddq_s32};
        let (a, b): (Self::I16, Self::I16) = (a.reinterpret_cast(), b.reinterpret_cast());
        // SAFETY: a value of this type proves that the processor has NEON.
        unsafe { vaddq_s32(sums, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))) }
    }
}

#[cfg(target_arch = "x86_64")]
impl Lanes for Avx2Isa {
    #[inline(always)]
    fn add_pair_products(self, sums: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32 {
        // SAFETY: a value of this type proves that the processor has AVX2.
        self.i32().add(sums, unsafe { std::arch::x86_64::_mm256_madd_epi16(a.0, b.0) }.into())
    }
}

#[cfg(target_arch = "x86_64")]
impl Lanes for Avx512Isa {
    #[inline(always)]
    fn add_pair_products(self, sums: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32 {
        // SAFETY: a value of this type proves that the processor has AVX-512.
        self.i32().add(sums, unsafe { std::arch::x86_64::_mm512_madd_epi16(a.0, b.0) }.into())
    }
}

/// Work that is written once for all instruction sets. `run`, and all that it calls, must be inlined.
pub(crate) trait Vectorized {
    type Output;

    fn run<S: Lanes>(self, simd: S) -> Self::Output;
}

#[derive(Clone, Copy)]
enum InstructionSet {
    Portable,
    #[cfg(target_arch = "aarch64")]
    Neon(ArmNeonIsa),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2Isa),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512Isa),
}

/// What kernels are planned for.
#[derive(Clone, Copy)]
pub(crate) struct Processor {
    set: InstructionSet,
    pub lanes: usize,
    /// Whether it has 32 vector registers rather than 16.
    pub is_roomy: bool,
}

impl Processor {
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    const PORTABLE: Self = Self { set: InstructionSet::Portable, lanes: GenericIsa::LANES, is_roomy: false };

    /// The fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let sets = [
            #[cfg(target_arch = "aarch64")]
            ArmNeonIsa::new().map(|simd| (InstructionSet::Neon(simd), ArmNeonIsa::LANES, true)),
            #[cfg(target_arch = "x86_64")]
            Avx512Isa::new().map(|simd| (InstructionSet::Avx512(simd), Avx512Isa::LANES, true)),
            #[cfg(target_arch = "x86_64")]
            Avx2Isa::new().map(|simd| (InstructionSet::Avx2(simd), Avx2Isa::LANES, false)),
            None,
        ];
        sets.into_iter().flatten().map(|(set, lanes, is_roomy)| Self { set, lanes, is_roomy }).chain([Self::PORTABLE])
    }

    /// The processor for rows of `columns`: AVX-512 gives way to AVX2 where it would be half empty.
    pub fn fitting(self, columns: usize) -> Self {
        let fits = |other: &Self| columns <= other.lanes && other.lanes * 2 == self.lanes && other.lanes > 4;
        Self::available().find(fits).unwrap_or(self)
    }

    pub fn run<V: Vectorized>(self, work: V) -> V::Output {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<V: Vectorized>(simd: Avx2Isa, work: V) -> V::Output {
            work.run(simd)
        }

        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,f16c")]
        fn with_avx512<V: Vectorized>(simd: Avx512Isa, work: V) -> V::Output {
            work.run(simd)
        }

        match self.set {
            InstructionSet::Portable => work.run(GenericIsa::new()),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon(simd) => work.run(simd),
            // SAFETY: `simd` exists only if the processor has the features that the function enables.
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2(simd) => unsafe { with_avx2(simd, work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512(simd) => unsafe { with_avx512(simd, work) },
        }
    }

    /// Lets the compiler vectorize the loops of `work`, which must be marked `#[inline(always)]`.
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        struct Loops<F>(F);

        impl<R, F: FnOnce() -> R> Vectorized for Loops<F> {
            type Output = R;

            #[inline(always)]
            fn run<S: Lanes>(self, _: S) -> R {
                self.0()
            }
        }
        self.run(Loops(work))
    }

    /// Sets each output to `function` of its input.
    pub fn map<T: Copy, U>(self, input: &[T], output: &mut [U], function: impl Fn(T) -> U) {
        self.vectorize(
            #[inline(always)]
            move || map(input, output, function),
        );
    }
}

#[inline(always)]
pub(crate) fn map<T: Copy, U>(input: &[T], output: &mut [U], function: impl Fn(T) -> U) {
    for (output, &input) in output.iter_mut().zip(input) {
        *output = function(input);
    }
}

/// What one lane holds in a sum of products: a float, or two int16 terms that add into an int32.
pub(crate) trait Word: GetNumOps + Pod + Default + Send + Sync {
    type Term: Pod + Default + Send + Sync;
    const TERMS: usize = 4 / size_of::<Self::Term>();

    /// The word whose other term, if it has one, is zero.
    fn single(term: Self::Term) -> Self;

    fn add_products<S: Lanes>(simd: S, sums: Self::Simd<S>, a: Self::Simd<S>, b: Self::Simd<S>) -> Self::Simd<S>;

    /// Integer sums are left as they are: they have yet to be rescaled.
    fn activate<S: Lanes>(simd: S, sums: Self::Simd<S>, bounds: (f32, f32)) -> Self::Simd<S>;
}

impl Word for f32 {
    type Term = f32;

    #[inline(always)]
    fn single(term: f32) -> Self {
        term
    }

    #[inline(always)]
    fn add_products<S: Lanes>(simd: S, sums: S::F32, a: S::F32, b: S::F32) -> S::F32 {
        simd.f32().mul_add(a, b, sums)
    }

    #[inline(always)]
    fn activate<S: Lanes>(simd: S, sums: S::F32, (min, max): (f32, f32)) -> S::F32 {
        simd.clamp(sums, simd.f32().splat(min), simd.f32().splat(max))
    }
}

impl Word for i32 {
    type Term = i16;

    #[inline(always)]
    fn single(term: i16) -> Self {
        term.cast_unsigned().into()
    }

    #[inline(always)]
    fn add_products<S: Lanes>(simd: S, sums: S::I32, a: S::I32, b: S::I32) -> S::I32 {
        simd.add_pair_products(sums, a, b)
    }

    #[inline(always)]
    fn activate<S: Lanes>(_: S, sums: S::I32, _: (f32, f32)) -> S::I32 {
        sums
    }
}

/// Where vector `index` starts in a row of `columns`. The last one overlaps its neighbour rather than the end.
#[inline(always)]
pub(crate) fn vector_start(index: usize, lanes: usize, columns: usize) -> usize {
    (index * lanes).min(columns.saturating_sub(lanes))
}
