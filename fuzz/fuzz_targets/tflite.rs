//! `.tflite` files, with their traces and appended archives.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| quantize_fuzz::convert_file(bytes, 4, b"TFL3"));
