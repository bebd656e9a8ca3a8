//! ONNX files.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| quantize_fuzz::convert_file(bytes, 0, b"\x08"));
