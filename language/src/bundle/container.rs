//! The layout of a `.litertlm` file: a header that lists the sections, and then each on a page of its own.

use planus::Builder;
use quantize_schemas::bundle::{Entry, Header, Section, Sections, StringValue, SystemMetadata, Value};

const MAGIC: &[u8] = b"LITERTLM";
const VERSION: [u32; 3] = [1, 7, 0];
/// The magic, the version, four zeros, and where the header ends.
const PREAMBLE: usize = 32;
const PAGE: usize = 16 << 10;
/// LiteRT-LM's GPU backend aborts on our signatures. With the constraint it refuses them.
const OF_MODEL: [(&str, &str); 2] = [("model_type", "tf_lite_prefill_decode"), ("backend_constraint", "cpu")];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Model = 3,
    LlmMetadata = 5,
    /// A `tokenizer.json`: its length, and then its zlib stream.
    Tokenizer = 6,
    ExecutorMetadata = 9,
}

/// The start of a file with these `sections`. A model of `model_bytes` is to follow it.
pub(super) fn opening(sections: &[(Kind, Vec<u8>)], model_bytes: usize) -> Vec<u8> {
    let entry = |key: &str, text: &str| Entry {
        key: Some(key.to_owned()),
        value: Some(Value::StringValue(Box::new(StringValue { value: Some(text.to_owned()) }))),
    };
    let (mut file, mut listed) = (vec![0; PAGE], Vec::new());
    let mut list = |kind: Kind, begin: usize, length: usize| {
        let items = OF_MODEL.iter().filter(|_| kind == Kind::Model).map(|(key, text)| entry(key, text)).collect();
        listed.push(Section {
            items: Some(items),
            begin: begin as u64,
            end: (begin + length) as u64,
            kind: kind as u8,
        });
    };
    for (kind, content) in sections {
        list(*kind, file.len(), content.len());
        file.extend(content);
        file.resize(file.len().next_multiple_of(PAGE), 0);
    }
    list(Kind::Model, file.len(), model_bytes);

    let entries = vec![entry("Authors", concat!("quantize ", env!("CARGO_PKG_VERSION")))];
    let header = Header {
        system_metadata: Some(Box::new(SystemMetadata { entries: Some(entries) })),
        sections: Some(Box::new(Sections { objects: Some(listed) })),
    };
    let mut builder = Builder::new();
    let header = builder.finish(header, None);
    let version = VERSION.map(u32::to_le_bytes);
    let end = ((PREAMBLE + header.len()) as u64).to_le_bytes();
    let start = [MAGIC, version.as_flattened(), &[0; 4], &end, header].concat();
    file[..start.len()].copy_from_slice(&start);
    file
}
