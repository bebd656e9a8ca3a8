//! Label files, as text or as an array.
#![no_main]

use quantize_fuzz::{classifier, classifying, judge, options, seed, written};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut options = options();
    options.labels = Some(written(if bytes.starts_with(b"\x93") { "labels.npy" } else { "labels.csv" }, bytes));
    judge(classifying(seed("samples.npy"), options).compare(&classifier()));
});
