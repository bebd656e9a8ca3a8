//! The config of a `.keras` file.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    quantize_fuzz::convert_folder("unpacked", ("config.json", bytes), &["metadata.json", "model.weights.h5"]);
});
