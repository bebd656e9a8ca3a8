//! `.pt2` files. Their checksums keep most changes from reaching the program.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| quantize_fuzz::convert_file(bytes, 0, b"PK"));
