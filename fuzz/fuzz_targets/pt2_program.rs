//! The program of a `.pt2`, in an archive that is otherwise sound.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| quantize_fuzz::convert_archive("model.pt2", ("models/model.json", bytes)));
