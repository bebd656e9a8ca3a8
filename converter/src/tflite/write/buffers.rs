//! The data of constants and metadata, and the layout of the file around it.
//!
//! A file is a header, the flatbuffer's tables, and then every payload. Flatbuffer references point
//! forwards, so each `Buffer` table is written with a placeholder and then pointed at its payload.
//! Weights are thus copied once, straight into the file, and aligned there.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use bytes::Bytes;
use planus::{Builder, Offset};
use quantize_graph::storage;
use quantize_schemas::tflite;

const ALIGNMENT: usize = 16;
/// The root's offset, the identifier, and padding.
const HEADER: usize = 16;
/// Of a vector's length, and of the vtable reference that opens a table.
const WORD: usize = 4;

#[derive(Default)]
pub(super) struct Buffers {
    /// Buffer `n` is item `n - 1`: buffer 0 is the empty one.
    payloads: Vec<Payload>,
    by_content: HashMap<Content, u32>,
}

struct Payload {
    data: Bytes,
    is_metadata: bool,
}

#[derive(PartialEq, Eq)]
struct Content(Bytes);

/// Only the ends are hashed, since weights can be gigabytes. Equality still compares everything.
impl Hash for Content {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let end = self.0.len().min(4096);
        (self.0.len(), &self.0[..end], &self.0[self.0.len() - end..]).hash(hasher);
    }
}

impl Buffers {
    /// The buffer that holds `data`, which is shared by all constants with the same bytes.
    pub fn add(&mut self, data: Bytes) -> u32 {
        if data.is_empty() {
            return 0;
        }
        *self.by_content.entry(Content(data.clone())).or_insert_with(|| {
            self.payloads.push(Payload { data, is_metadata: false });
            self.payloads.len() as u32
        })
    }

    /// A buffer of its own, since tools edit metadata in place.
    pub fn add_metadata(&mut self, data: Bytes) -> u32 {
        self.payloads.push(Payload { data, is_metadata: true });
        self.payloads.len() as u32
    }

    /// At least as many bytes as the buffers, and the few tables after them, add to a file.
    pub fn size_bound(&self) -> usize {
        const OVERHEAD: usize = 64;
        self.payloads.iter().map(|payload| payload.data.len() + OVERHEAD).sum::<usize>() + 16 * OVERHEAD
    }

    /// Writes a table for each buffer. With `outside`, those of constants give a file offset.
    pub fn write_tables(self, builder: &mut Builder, outside: bool) -> (Vec<Offset<tflite::Buffer>>, Payloads) {
        let placeholder = builder.create_vector([0u8; 0]);
        let mut tables = vec![tflite::Buffer::create(builder, (), 0, 0)];
        let mut pending = Vec::new();
        for Payload { data, is_metadata } in self.payloads {
            let outside = outside && !is_metadata;
            tables.push(match outside {
                true => tflite::Buffer::create(builder, (), u64::MAX, data.len() as u64),
                false => tflite::Buffer::create(builder, placeholder, 0, 0),
            });
            pending.push(Pending { data, outside, field_from_end: builder.len() - WORD });
        }
        // What the flatbuffer itself refers to must stay within its reach.
        pending.sort_by_key(|payload| payload.outside);
        (tables, Payloads(pending))
    }
}

/// Payloads whose tables are written, and still hold placeholders.
pub(super) struct Payloads(Vec<Pending>);

struct Pending {
    data: Bytes,
    outside: bool,
    /// Where its table's first field is, counted as the builder does: from the end of the tables.
    field_from_end: usize,
}

impl Payloads {
    pub fn into_file(self, tables: &[u8]) -> Vec<u8> {
        let size: usize = self.0.iter().map(|payload| payload.data.len() + WORD + ALIGNMENT).sum();
        let mut file = Vec::with_capacity(HEADER + tables.len() + size);
        // planus misplaces a file identifier, so the header is ours.
        let root = u32::from_le_bytes([tables[0], tables[1], tables[2], tables[3]]) + HEADER as u32;
        file.extend(root.to_le_bytes().iter().chain(b"TFL3"));
        file.resize(HEADER, 0);
        file.extend_from_slice(tables);
        for Pending { data, outside, field_from_end } in self.0 {
            let field = HEADER + tables.len() - field_from_end;
            let start = (file.len() + WORD).next_multiple_of(ALIGNMENT);
            file.resize(start, 0);
            let mut patch = |at: usize, bytes: &[u8]| file[at..at + bytes.len()].copy_from_slice(bytes);
            if outside {
                patch(field, &(start as u64).to_le_bytes());
            } else {
                patch(field, &((start - WORD - field) as u32).to_le_bytes());
                patch(start - WORD, &(data.len() as u32).to_le_bytes());
            }
            for band in data.chunks(storage::BAND) {
                file.extend_from_slice(band);
                storage::release(band);
            }
        }
        file
    }
}
