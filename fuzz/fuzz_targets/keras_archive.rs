//! `.keras` files. Their checksums keep most changes from reaching the config and the weights.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| quantize_fuzz::convert_file(bytes, 0, b"PK"));
