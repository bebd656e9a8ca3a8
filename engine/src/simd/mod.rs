//! Compiles a kernel once for each instruction set, and runs the one that this processor has.

#![expect(unsafe_code, reason = "instruction sets are detected at run time")]

mod lanes;
mod word;

#[cfg(target_arch = "aarch64")]
use rten_simd::isa::ArmNeonIsa;
use rten_simd::isa::GenericIsa;
#[cfg(target_arch = "x86_64")]
use rten_simd::isa::{Avx2Isa, Avx512Isa};

pub(crate) use lanes::Lanes;
pub(crate) use word::Word;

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

    /// If it sums four products of bytes in one instruction, as VNNI and Arm's dot product do: what must be added to
    /// the levels of an int8 input, since x86 takes them unsigned.
    pub fn byte_offset(self) -> Option<i32> {
        match self.set {
            InstructionSet::Portable => Some(128),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon(_) => std::arch::is_aarch64_feature_detected!("dotprod").then_some(0),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2(_) => is_x86_feature_detected!("avxvnni").then_some(128),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512(_) => is_x86_feature_detected!("avx512vnni").then_some(128),
        }
    }

    /// Like [`Processor::run`], for work that needs those instructions.
    pub fn run_with_dot_products<V: Vectorized>(self, work: V) -> V::Output {
        #[cfg(target_arch = "aarch64")]
        #[target_feature(enable = "dotprod")]
        fn with_neon<V: Vectorized>(simd: ArmNeonIsa, work: V) -> V::Output {
            work.run(simd)
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_avx2<V: Vectorized>(simd: Avx2Isa, work: V) -> V::Output {
            work.run(simd)
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,f16c,avx512vnni")]
        fn with_avx512<V: Vectorized>(simd: Avx512Isa, work: V) -> V::Output {
            work.run(simd)
        }

        assert!(self.byte_offset().is_some(), "the processor has no dot products");
        match self.set {
            InstructionSet::Portable => work.run(GenericIsa::new()),
            // SAFETY: `simd` proves the other features, and the assertion the last one.
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon(simd) => unsafe { with_neon(simd, work) },
            // SAFETY: as above.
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

/// Where vector `index` starts in a row of `columns`. The last one overlaps its neighbour rather than the end.
#[inline(always)]
pub(crate) fn vector_start(index: usize, lanes: usize, columns: usize) -> usize {
    (index * lanes).min(columns.saturating_sub(lanes))
}
