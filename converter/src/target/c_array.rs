//! A model as source code, for firmware that has no file system.

use std::fmt::Write;

use quantize_graph::{Error, Result};

/// Both files compile as C11 and as C++11.
pub struct CArray {
    pub source: String,
    pub header: String,
}

impl CArray {
    /// The files `STEM.cc` and `STEM.h`, which declare `STEM_tflite` and `STEM_tflite_len` as `xxd -i` would.
    pub fn new(stem: &str, model: &[u8]) -> Result<Self> {
        const BYTES_A_LINE: usize = 16;
        if stem.contains(|c: char| c.is_control() || "\"'\\?".contains(c)) {
            return Err(
                Error::options(format!("C cannot include a header named {stem}.h")).help("choose a plainer name")
            );
        }
        let plain: String = stem.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
        let prefix = if plain.starts_with(|c: char| c.is_ascii_alphabetic()) { "" } else { "model_" };
        let name = format!("{prefix}{plain}_tflite");
        let guard = format!("{}_H_", name.to_uppercase());
        let header = format!(
            "// Written by quantize.\n#ifndef {guard}\n#define {guard}\n\n\
             #ifdef __cplusplus\nextern \"C\" {{\n#endif\n\n\
             extern const unsigned char {name}[];\nextern const unsigned int {name}_len;\n\n\
             #ifdef __cplusplus\n}}\n#endif\n\n#endif  // {guard}\n"
        );
        let mut source = format!(
            "// Written by quantize.\n#include \"{stem}.h\"\n\n#ifndef __cplusplus\n#include <stdalign.h>\n#endif\n\n\
             // The runtime reads weights in place, and needs them aligned.\n\
             alignas(16) const unsigned char {name}[] = {{\n"
        );
        for line in model.chunks(BYTES_A_LINE) {
            source.push(' ');
            line.iter().for_each(|byte| _ = write!(source, " {byte:#04x},"));
            source.push('\n');
        }
        source += &format!("}};\nconst unsigned int {name}_len = {};\n", model.len());
        Ok(Self { source, header })
    }
}
