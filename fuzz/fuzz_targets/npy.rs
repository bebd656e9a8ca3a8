//! Samples in `.npy` and `.npz` files.
#![no_main]

use quantize::Kernels;
use quantize_fuzz::{classifying, judge, options, written};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let name = if bytes.starts_with(b"PK") { "samples.npz" } else { "samples.npy" };
    judge(classifying(written(name, bytes), options()).run(Kernels::Reference));
});
