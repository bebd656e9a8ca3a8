//! Writes a graph as a TFLite flatbuffer.

mod buffers;
pub(super) mod form;
mod names;
mod tensors;
#[cfg(test)]
mod tests;
mod traces;

use std::io::{Cursor, Write};

use bytes::Bytes;
use planus::{Builder, Offset};
use quantize_graph::{Error, Graph, Op, Port, Result, Trace, ValueId};
use quantize_schemas::{builtin, tflite};
use quantize_targets::{Requirement, RuntimeVersion};

use self::buffers::Buffers;
use self::form::{Form, Operand};
use self::names::Names;
use self::tensors::Tensors;
use self::traces::Locations;
use crate::Module;
use crate::tflite::{TRACE_VERSION, entry};

#[derive(Clone, Debug, Default)]
pub struct ExportOptions {
    /// Leaves out the source locations, and numbers all tensors but the inputs and outputs in place of naming them.
    pub strip_traces: bool,
}

/// The most that a flatbuffer can hold. Past it, weights follow the flatbuffer as offset buffers.
const FLATBUFFER_LIMIT: usize = i32::MAX as usize;

pub fn export(model: &Module, options: &ExportOptions) -> Result<Vec<u8>> {
    export_within(model, options, FLATBUFFER_LIMIT)
}

fn export_within(model: &Module, options: &ExportOptions, limit: usize) -> Result<Vec<u8>> {
    let mut writer = Writer::new(&model.graph, options);
    let inputs = writer.inputs()?;
    for node in model.graph.nodes() {
        let outputs = node.outputs.iter().map(|&output| writer.tensor(output)).collect::<Result<Vec<_>>>();
        let written =
            outputs.and_then(|outputs| writer.operator(&node.op, &node.inputs, &node.outputs, &outputs, &node.trace));
        written.map_err(|error| error.at(&node.trace))?;
    }
    let outputs = writer.outputs(&inputs)?;
    let file = writer.finish(model, &inputs, &outputs, limit)?;
    append_archive(file, &model.appended_files)
        .map_err(|error| Error::model(format!("the model's appended files cannot be stored: {error}")))
}

struct Writer<'g> {
    graph: &'g Graph,
    builder: Builder,
    buffers: Buffers,
    tensors: Tensors,
    names: Names,
    /// For each value, its tensor once it is written.
    written: Vec<Option<i32>>,
    operators: Vec<Offset<tflite::Operator>>,
    /// The builtins in use, each with the highest version that an operator needs.
    builtins: Vec<(&'static str, i32)>,
    runtime: RuntimeVersion,
    locations: Option<Locations>,
}

impl<'g> Writer<'g> {
    fn new(graph: &'g Graph, options: &ExportOptions) -> Self {
        Self {
            graph,
            builder: Builder::new(),
            buffers: Buffers::default(),
            tensors: Tensors::default(),
            names: Names::new(graph, options.strip_traces),
            written: vec![None; graph.value_count()],
            operators: Vec::new(),
            builtins: Vec::new(),
            runtime: RuntimeVersion::OLDEST,
            locations: (!options.strip_traces).then(Locations::default),
        }
    }

    fn tensor(&mut self, value: ValueId) -> Result<i32> {
        if let Some(index) = self.written[value.index()] {
            return Ok(index);
        }
        let name = self.names.of_value(value);
        let index = match self.graph.constant(value) {
            Some(tensor) => {
                self.tensors.constant(&mut self.builder, &mut self.buffers, &mut self.names, &name, tensor)?
            }
            None => self.tensors.variable(&mut self.builder, &name, self.graph.ty(value)),
        };
        Ok(*self.written[value.index()].insert(index))
    }

    fn inputs(&mut self) -> Result<Vec<i32>> {
        self.graph.inputs().iter().map(|port| self.tensor(port.value)).collect()
    }

    /// Each output needs a computed tensor of its own to bear its name. A RESHAPE makes one where none is.
    fn outputs(&mut self, inputs: &[i32]) -> Result<Vec<i32>> {
        let mut taken: std::collections::HashSet<i32> = inputs.iter().copied().collect();
        let mut outputs = Vec::new();
        for Port { name, value, .. } in self.graph.outputs() {
            let mut index = self.tensor(*value)?;
            if self.graph.producer(*value).is_none() || !taken.insert(index) {
                let ty = self.graph.ty(*value);
                index = self.tensors.variable(&mut self.builder, &self.names.of_port(name), ty);
                let copy = Op::Reshape { shape: ty.shape.clone() };
                self.operator(&copy, &[*value], &[*value], &[index], &Trace::default())?;
            }
            outputs.push(index);
        }
        Ok(outputs)
    }

    /// Writes `op`, whose `results` go to the tensors `outputs`.
    fn operator(
        &mut self,
        op: &Op,
        operands: &[ValueId],
        results: &[ValueId],
        outputs: &[i32],
        trace: &Trace,
    ) -> Result<()> {
        let (types, result) = (self.graph.types(operands), self.graph.ty(results[0]));
        if builtin::code(op.name()).is_none() || matches!(op, Op::FakeQuant(_)) {
            return Err(Error::unsupported(format!("{} of {} has no TFLite form", op.name(), types[0])));
        }
        let Form { operands: stored, options } = super::ops::written(op, &types, result);
        let mut inputs = Vec::new();
        for operand in stored {
            inputs.push(match operand {
                Operand::Input(position) => self.tensor(operands[position])?,
                Operand::Attribute(tensor) => {
                    let name = self.names.of_extra(&format!("{}/argument", op.name().to_lowercase()));
                    self.tensors.constant(&mut self.builder, &mut self.buffers, &mut self.names, &name, &tensor)?
                }
            });
        }
        let needed = Requirement::of(op, &types, result);
        self.runtime = self.runtime.max(needed.runtime);
        let opcode = self.opcode(op.name(), needed.version);
        if let Some((guard, version)) = needed.guard {
            self.opcode(guard, version);
        }
        let location = self.locations.as_mut().and_then(|locations| locations.add(trace)).unwrap_or(-1);
        let written = tflite::Operator::create(&mut self.builder, opcode, inputs, outputs, options, (), 0, 0, location);
        self.operators.push(written);
        Ok(())
    }

    fn opcode(&mut self, name: &'static str, needed: i32) -> u32 {
        let index = self.builtins.iter().position(|(known, _)| *known == name).unwrap_or(self.builtins.len());
        match self.builtins.get_mut(index) {
            Some((_, version)) => *version = needed.max(*version),
            None => self.builtins.push((name, needed)),
        }
        index as u32
    }

    fn finish(mut self, model: &Module, inputs: &[i32], outputs: &[i32], limit: usize) -> Result<Vec<u8>> {
        let mut entries =
            vec![(entry::MIN_RUNTIME_VERSION, Bytes::from(format!("{:\0<16}", format!("{}.0", self.runtime))))];
        entries.extend(model.metadata.iter().map(|(name, data)| (name.as_str(), data.clone())));
        let locations = self.locations.take().map(Locations::finish);
        let debug_index = if locations.is_some() { 0 } else { -1 };
        if let Some(locations) = locations {
            entries.extend([(entry::TRACES, locations), (entry::TRACE_VERSION, Bytes::from_static(TRACE_VERSION))]);
        }
        let mut metadata: Vec<_> = entries.into_iter().map(|(name, data)| self.metadata(name, data)).collect();

        let builder = &mut self.builder;
        let codes: Vec<_> = self.builtins.iter().map(|&(name, version)| operator_code(name, version)).collect();
        let codes = builder.create_vector(codes);
        let tensors = self.tensors.finish();
        let subgraph =
            tflite::SubGraph::create(builder, tensors, inputs, outputs, &self.operators, "main", debug_index);
        let signature = tflite::SignatureDef {
            inputs: Some(signature_entries(self.graph.inputs(), inputs)),
            outputs: Some(signature_entries(self.graph.outputs(), outputs)),
            signature_key: Some(model.signature_key.clone().unwrap_or_else(|| "serving_default".to_owned())),
            subgraph_index: 0,
        };
        let signatures = builder.create_vector([signature]);

        let outside = builder.len() + self.buffers.size_bound() > limit;
        if outside {
            let buffer = self.buffers.add_metadata(Bytes::from_static(b"outside flatbuffers"));
            metadata.push(tflite::Metadata::create(builder, entry::BUFFER_LOCATION, buffer));
        }
        let (buffers, payloads) = self.buffers.write_tables(builder, outside);
        let description = concat!("quantize ", env!("CARGO_PKG_VERSION"));
        let root = tflite::Model::create(builder, 3, codes, [subgraph], description, buffers, metadata, signatures);
        if builder.len() > FLATBUFFER_LIMIT {
            return Err(
                Error::unsupported("even without its weights, the model is over 2 GB").help("try --strip-traces")
            );
        }
        Ok(payloads.into_file(builder.finish(root, None)))
    }

    fn metadata(&mut self, name: &str, data: Bytes) -> Offset<tflite::Metadata> {
        tflite::Metadata::create(&mut self.builder, name, self.buffers.add_metadata(data))
    }
}

fn operator_code(name: &str, version: i32) -> tflite::OperatorCode {
    let code = builtin::code(name).expect("only builtins get an opcode");
    tflite::OperatorCode {
        deprecated_builtin_code: code.min(127) as i8,
        custom_code: None,
        version,
        builtin_code: code,
    }
}

fn signature_entries(ports: &[Port], tensors: &[i32]) -> Vec<tflite::TensorMap> {
    let entry = |(port, &index): (&Port, &i32)| tflite::TensorMap {
        name: Some(port.alias.as_ref().unwrap_or(&port.name).clone()),
        tensor_index: index as u32,
    };
    ports.iter().zip(tensors).map(entry).collect()
}

/// Uncompressed, and with offsets from the start of the whole file, as the task libraries expect.
fn append_archive(file: Vec<u8>, files: &[(String, Bytes)]) -> zip::result::ZipResult<Vec<u8>> {
    if files.is_empty() {
        return Ok(file);
    }
    let mut cursor = Cursor::new(file);
    cursor.set_position(cursor.get_ref().len() as u64);
    let mut archive = zip::ZipWriter::new(cursor);
    let stored = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, data) in files {
        archive.start_file(name, stored.last_modified_time(zip::DateTime::default()))?;
        archive.write_all(data)?;
    }
    Ok(archive.finish()?.into_inner())
}
