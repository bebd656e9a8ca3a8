//! Samples in a table.
#![no_main]

use quantize::Kernels;
use quantize_fuzz::{classifying, judge, options, written};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    judge(classifying(written("samples.csv", bytes), options()).run(Kernels::Reference));
});
