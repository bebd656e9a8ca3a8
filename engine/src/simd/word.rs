//! The element of a sum of products.

use bytemuck::Pod;
use rten_simd::ops::{BitOps, GetNumOps, NumOps};

use super::Lanes;

/// What one lane holds in a sum of products: a float, or two int16 terms that add into an int32.
pub(crate) trait Word: GetNumOps + Pod + Default + Send + Sync {
    type Term: Pod + Default + Send + Sync;
    const TERMS: usize = 4 / size_of::<Self::Term>();

    /// The word whose other term, if it has one, is zero.
    fn single(term: Self::Term) -> Self;

    fn add_products<S: Lanes>(simd: S, sums: Self::Simd<S>, a: Self::Simd<S>, b: Self::Simd<S>) -> Self::Simd<S>;

    /// The same, where each integer term is two bytes.
    ///
    /// # Safety
    ///
    /// The processor must have dot products.
    #[inline(always)]
    unsafe fn add_byte_products<S: Lanes>(
        simd: S,
        sums: Self::Simd<S>,
        a: Self::Simd<S>,
        b: Self::Simd<S>,
    ) -> Self::Simd<S> {
        Self::add_products(simd, sums, a, b)
    }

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
    unsafe fn add_byte_products<S: Lanes>(simd: S, sums: S::I32, a: S::I32, b: S::I32) -> S::I32 {
        // SAFETY: the caller's promise.
        unsafe { simd.add_quad_products(sums, a, b) }
    }

    #[inline(always)]
    fn activate<S: Lanes>(_: S, sums: S::I32, _: (f32, f32)) -> S::I32 {
        sums
    }
}
