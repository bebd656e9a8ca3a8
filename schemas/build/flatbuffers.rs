//! Generates planus bindings for the schemas in `flatbuffers/`.

use std::error::Error;
use std::fs;
use std::path::Path;

pub fn generate(out_dir: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=flatbuffers");
    let mut schemas = Vec::new();
    for name in ["tflite.fbs", "debug_metadata.fbs", "model_metadata.fbs", "bundle.fbs"] {
        let schema = out_dir.join(name);
        fs::write(&schema, with_positional_tags(&fs::read_to_string(Path::new("flatbuffers").join(name))?))?;
        schemas.push(schema);
    }
    let declarations = planus_translation::translate_files(&schemas).ok_or("a flatbuffer schema has errors")?;
    Ok(fs::write(out_dir.join("flatbuffers.rs"), planus_codegen::generate_rust(&declarations, false)?)?)
}

/// planus numbers a union's members by position, so each tag that a schema skips gets a placeholder.
fn with_positional_tags(schema: &str) -> String {
    let mut lines = Vec::new();
    let mut next_tag = 1;
    for line in schema.lines() {
        let member = line.strip_suffix(',').and_then(|member| member.split_once(" = "));
        if let Some((name, Ok(tag))) = member.map(|(name, tag)| (name, tag.parse::<u8>())) {
            lines.extend((next_tag..tag).map(|skipped| format!("Unread{skipped}: Unread,")));
            lines.push(format!("{name},"));
            next_tag = tag + 1;
        } else {
            lines.push(line.to_owned());
            next_tag = 1;
        }
    }
    lines.join("\n")
}
