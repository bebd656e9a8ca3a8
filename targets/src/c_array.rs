//! A model as source code, for firmware that has no file system. All of it compiles as C11 and as C++11.

use std::fmt::Write;

use quantize_graph::{Error, Result};

/// A model that is declared as `STEM_tflite` and `STEM_tflite_len`, as `xxd -i` would.
pub struct CArray<'m> {
    name: String,
    model: &'m [u8],
}

impl<'m> CArray<'m> {
    /// The first line of each file, by which a header of ours is told from the user's own.
    pub const FIRST_LINE: &'static str = "// Written by quantize.";

    pub fn new(stem: &str, model: &'m [u8]) -> Self {
        let plain: String = stem.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
        let prefix = if plain.starts_with(|c: char| c.is_ascii_alphabetic()) { "" } else { "model_" };
        Self { name: format!("{prefix}{plain}_tflite"), model }
    }

    /// Refuses a file name that cannot stand in an `#include`.
    pub fn check_includable(header: &str) -> Result<()> {
        if header.contains(|c: char| c.is_control() || "\"'\\?".contains(c)) {
            return Err(
                Error::options(format!("C cannot include a header named {header}")).help("choose a plainer name")
            );
        }
        Ok(())
    }

    /// The header that goes with [`Self::source`].
    pub fn header(&self) -> String {
        let name = &self.name;
        self.guarded(&format!(
            "#ifdef __cplusplus\nextern \"C\" {{\n#endif\n\n\
             extern const unsigned char {name}[];\nextern const unsigned int {name}_len;\n\n\
             #ifdef __cplusplus\n}}\n#endif\n"
        ))
    }

    pub fn source(&self, header: &str) -> Result<String> {
        Self::check_includable(header)?;
        Ok(format!("{}\n#include \"{header}\"\n\n{}", Self::FIRST_LINE, self.definitions("")))
    }

    /// A header that holds the model itself, as Arduino sketches have it.
    pub fn whole_header(&self) -> String {
        self.guarded(&self.definitions("static "))
    }

    fn guarded(&self, body: &str) -> String {
        let guard = format!("{}_H_", self.name.to_uppercase());
        format!("{}\n#ifndef {guard}\n#define {guard}\n\n{body}\n#endif  // {guard}\n", Self::FIRST_LINE)
    }

    fn definitions(&self, linkage: &str) -> String {
        const BYTES_A_LINE: usize = 16;
        let name = &self.name;
        let mut text = format!(
            "#ifndef __cplusplus\n#include <stdalign.h>\n#endif\n\n\
             // The runtime reads weights in place, and needs them aligned.\n\
             alignas(16) {linkage}const unsigned char {name}[] = {{\n"
        );
        for line in self.model.chunks(BYTES_A_LINE) {
            text.push(' ');
            line.iter().for_each(|byte| _ = write!(text, " {byte:#04x},"));
            text.push('\n');
        }
        text + &format!("}};\n{linkage}const unsigned int {name}_len = {};\n", self.model.len())
    }
}
