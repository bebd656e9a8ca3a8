//! Stores traces as LiteRT's `debug_metadata`, in the form that `docs/traces.md` describes.

use std::collections::HashMap;

use bytes::Bytes;
use quantize_graph::{Frame, Source, Trace};
use quantize_schemas::debug_metadata::{self as schema, LocationType};

use crate::tflite::TRACE_TAG;

/// A pool of distinct locations, in which each comes after those that it refers to.
#[derive(Default)]
pub(super) struct Locations {
    pool: Vec<schema::Location>,
    positions: HashMap<LocationType, u32>,
    /// The steps of an unrolled layer all have the same source.
    sources: HashMap<Source, [u32; 2]>,
    operators: Vec<schema::OperatorDebugMetadata>,
}

impl Locations {
    /// Returns the operator's `debug_metadata_index`, unless the trace is empty.
    pub fn add(&mut self, trace: &Trace) -> Option<i32> {
        if trace.is_empty() {
            return None;
        }
        let parts = trace.sources().flat_map(|source| self.source(source)).collect();
        let fused = self.intern(LocationType::FusedLoc(Box::new(schema::FusedLoc { location_indexes: Some(parts) })));
        self.operators.push(schema::OperatorDebugMetadata { attribute_metadata_indexes: Some(vec![fused]) });
        Some(self.operators.len() as i32 - 1)
    }

    pub fn finish(self) -> Bytes {
        let conversion = schema::ConversionDebugMetadata {
            subgraphs_debug_metadata: Some(vec![schema::SubgraphDebugMetadata {
                operators_debug_metadata: Some(self.operators),
            }]),
            attributes_type: Some(vec![TRACE_TAG; self.pool.len()]),
            attributes: Some(self.pool),
        };
        let root = schema::DebugMetadata {
            debug_metadata_type: Some(vec![TRACE_TAG]),
            debug_metadata: Some(vec![conversion]),
        };
        Bytes::copy_from_slice(planus::Builder::new().finish(root, None))
    }

    fn source(&mut self, source: &Source) -> [u32; 2] {
        if let Some(&known) = self.sources.get(source) {
            return known;
        }
        let locations = self.kind_and_name(&source.published());
        self.sources.insert(source.clone(), locations);
        locations
    }

    /// Two named locations, as TensorFlow writes them: `Kind:`, then the name with its stack.
    fn kind_and_name(&mut self, source: &Source) -> [u32; 2] {
        let unknown = self.intern(LocationType::UnknownLoc(Box::default()));
        let stack = source.frames.iter().rev().fold(None, |caller, frame| {
            let callee_index = self.frame(frame);
            Some(caller.map_or(callee_index, |caller_index| {
                self.intern(LocationType::CallSiteLoc(Box::new(schema::CallSiteLoc { callee_index, caller_index })))
            }))
        });
        [self.named(&format!("{}:", source.kind), unknown), self.named(&source.name, stack.unwrap_or(unknown))]
    }

    fn frame(&mut self, frame: &Frame) -> u32 {
        let line =
            schema::FileLineColLoc { filename: Some(frame.file.to_string()), line: frame.line, column: frame.column };
        let line = self.intern(LocationType::FileLineColLoc(Box::new(line)));
        if frame.function.is_empty() { line } else { self.named(&frame.function, line) }
    }

    fn named(&mut self, name: &str, child_index: u32) -> u32 {
        self.intern(LocationType::NameLoc(Box::new(schema::NameLoc { name: Some(name.to_owned()), child_index })))
    }

    fn intern(&mut self, location: LocationType) -> u32 {
        *self.positions.entry(location).or_insert_with_key(|location| {
            self.pool.push(schema::Location { location: Some(location.clone()) });
            self.pool.len() as u32 - 1
        })
    }
}
