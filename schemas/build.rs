//! Generates the bindings from our schemas, with no `protoc` or `flatc` installed.

use std::error::Error;
use std::path::PathBuf;

#[path = "build/flatbuffers.rs"]
mod flatbuffers;
#[path = "build/protobuf.rs"]
mod protobuf;

fn main() -> Result<(), Box<dyn Error>> {
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    flatbuffers::generate(&out_dir)?;
    protobuf::generate(&out_dir)
}
