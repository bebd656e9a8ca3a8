//! What each instruction set does in its own way.

use rten_simd::isa::GenericIsa;
use rten_simd::ops::{BitOps, IntOps, NumOps};
use rten_simd::{Isa, Simd};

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

    /// Adds to each lane of `sums` the products of the four bytes in that lane of `a` and of `b`. Those of `b` are signed,
    /// and those of `a` as [`Processor::byte_offset`](super::Processor::byte_offset) says.
    ///
    /// # Safety
    ///
    /// The processor must have dot products.
    #[inline(always)]
    unsafe fn add_quad_products(self, sums: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32 {
        let dot = |a: i32, b: i32| {
            let pairs = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
            pairs.map(|(a, b)| i32::from(a) * i32::from(b.cast_signed())).sum()
        };
        self.i32().add(sums, each_lane(self, a, b, dot))
    }

    /// `a · b / 2^31`, ties rounding up. They are never both `i32::MIN`.
    #[inline(always)]
    fn multiply_fractions(self, a: Self::I32, b: Self::I32) -> Self::I32 {
        each_lane(self, a, b, crate::integer::multiply)
    }

    #[inline(always)]
    fn shift_right_by(self, x: Self::I32, bits: Self::I32) -> Self::I32 {
        each_lane(self, x, bits, |x, bits| x >> bits)
    }

    /// Has `bits` computed before any later load. A tile that needs every register spills if loads move ahead.
    #[inline(always)]
    fn pin(self, bits: Self::Bits) -> Self::Bits {
        bits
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

#[inline(always)]
fn each_lane<S: Lanes>(simd: S, a: S::I32, b: S::I32, combine: impl Fn(i32, i32) -> i32) -> S::I32 {
    let (mut a, b) = (a.to_array(), b.to_array());
    for lane in 0..S::LANES {
        a[lane] = combine(a[lane], b[lane]);
    }
    simd.i32().load(a.as_ref())
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use rten_simd::Simd;
    use rten_simd::isa::ArmNeonIsa;

    impl super::Lanes for ArmNeonIsa {
        #[inline(always)]
        unsafe fn add_quad_products(self, sums: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32 {
            // The intrinsic is not stable.
            #[inline]
            #[target_feature(enable = "dotprod")]
            fn dot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
                // SAFETY: it touches only these registers.
                unsafe {
                    std::arch::asm!(
                        "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                        inout(vreg) sums, in(vreg) a, in(vreg) b,
                        options(pure, nomem, nostack, preserves_flags),
                    );
                }
                sums
            }
            // SAFETY: the caller's promise.
            unsafe { dot(sums, a, b) }
        }

        #[inline(always)]
        fn add_pair_products(self, sums: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32 {
            let (a, b): (Self::I16, Self::I16) = (a.reinterpret_cast(), b.reinterpret_cast());
            // SAFETY: a value of this type proves that the processor has NEON.
            unsafe { vaddq_s32(sums, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))) }
        }

        #[inline(always)]
        fn multiply_fractions(self, a: Self::I32, b: Self::I32) -> Self::I32 {
            // SAFETY: as above.
            unsafe { vqrdmulhq_s32(a, b) }
        }

        #[inline(always)]
        fn shift_right_by(self, x: Self::I32, bits: Self::I32) -> Self::I32 {
            // SAFETY: as above.
            unsafe { vshlq_s32(x, vnegq_s32(bits)) }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use rten_simd::isa::{Avx2Isa, Avx512Isa};

    impl super::Lanes for Avx2Isa {
        #[inline(always)]
        unsafe fn add_quad_products(self, sums: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32 {
            // SAFETY: the caller's promise.
            unsafe { _mm256_dpbusd_avx_epi32(sums.0, a.0, b.0) }.into()
        }

        #[inline(always)]
        fn add_pair_products(self, sums: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32 {
            // SAFETY: a value of this type proves that the processor has AVX2.
            unsafe { _mm256_add_epi32(sums.0, _mm256_madd_epi16(a.0, b.0)) }.into()
        }

        #[inline(always)]
        fn multiply_fractions(self, a: Self::I32, b: Self::I32) -> Self::I32 {
            // SAFETY: as above.
            unsafe {
                let half = _mm256_set1_epi64x(1 << 30);
                let even = _mm256_add_epi64(_mm256_mul_epi32(a.0, b.0), half);
                let odd = _mm256_mul_epi32(_mm256_shuffle_epi32::<ODD>(a.0), _mm256_shuffle_epi32::<ODD>(b.0));
                let odd = _mm256_add_epi64(odd, half);
                _mm256_blend_epi32::<0xaa>(_mm256_srli_epi64::<31>(even), _mm256_add_epi64(odd, odd)).into()
            }
        }

        #[inline(always)]
        fn shift_right_by(self, x: Self::I32, bits: Self::I32) -> Self::I32 {
            // SAFETY: as above.
            unsafe { _mm256_srav_epi32(x.0, bits.0) }.into()
        }

        #[inline(always)]
        fn pin(self, bits: Self::Bits) -> Self::Bits {
            #[inline]
            #[target_feature(enable = "avx")]
            fn in_register(mut bits: __m256i) -> __m256i {
                // SAFETY: there are no instructions.
                unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) bits, options(nostack, preserves_flags)) };
                bits
            }
            // SAFETY: as above.
            unsafe { in_register(bits.0) }.into()
        }
    }

    impl super::Lanes for Avx512Isa {
        #[inline(always)]
        unsafe fn add_quad_products(self, sums: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32 {
            // SAFETY: the caller's promise.
            unsafe { _mm512_dpbusd_epi32(sums.0, a.0, b.0) }.into()
        }

        #[inline(always)]
        fn add_pair_products(self, sums: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32 {
            // SAFETY: a value of this type proves that the processor has AVX-512.
            unsafe { _mm512_add_epi32(sums.0, _mm512_madd_epi16(a.0, b.0)) }.into()
        }

        #[inline(always)]
        fn multiply_fractions(self, a: Self::I32, b: Self::I32) -> Self::I32 {
            // SAFETY: as above.
            unsafe {
                let half = _mm512_set1_epi64(1 << 30);
                let even = _mm512_add_epi64(_mm512_mul_epi32(a.0, b.0), half);
                let odd = _mm512_mul_epi32(_mm512_shuffle_epi32::<ODD>(a.0), _mm512_shuffle_epi32::<ODD>(b.0));
                let odd = _mm512_add_epi64(odd, half);
                _mm512_mask_blend_epi32(0xaaaa, _mm512_srli_epi64::<31>(even), _mm512_add_epi64(odd, odd)).into()
            }
        }

        #[inline(always)]
        fn shift_right_by(self, x: Self::I32, bits: Self::I32) -> Self::I32 {
            // SAFETY: as above.
            unsafe { _mm512_srav_epi32(x.0, bits.0) }.into()
        }
    }

    /// The shuffle that copies each odd lane onto the even one before it.
    const ODD: i32 = 0b11_11_01_01;
}
