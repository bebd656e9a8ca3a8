//! The config of a language model.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    quantize_fuzz::convert_folder("language", ("config.json", bytes), &["model.safetensors"]);
});
