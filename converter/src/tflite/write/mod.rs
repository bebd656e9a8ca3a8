//! Writes a graph as a TFLite flatbuffer.

mod buffers;
mod control;
pub(super) mod form;
mod formula;
mod names;
mod sequences;
mod sizes;
mod tensors;
#[cfg(test)]
mod tests;
mod traces;
mod variables;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::io::{Cursor, Write};

use bytes::Bytes;
use itertools::Itertools;
use planus::{Builder, Offset};
use quantize_graph::{Body, Error, Graph, Node, Op, Port, Result, Structure, Tensor, Trace, ValueId};
use quantize_schemas::{builtin, tflite};
use quantize_targets::{Requirement, RuntimeVersion, stored_form};

use self::buffers::Buffers;
use self::form::{Form, Operand};
use self::names::Names;
use self::sizes::Sizes;
use self::tensors::Tensors;
use self::traces::Locations;
use crate::tflite::detection::DetectionOptions;
use crate::tflite::{TRACE_VERSION, entry};
use crate::{DEFAULT_SIGNATURE, Module};

#[derive(Clone, Debug, Default)]
pub struct ExportOptions {
    /// Leaves out the source locations, and numbers all tensors but the inputs and outputs in place of naming them.
    pub strip_traces: bool,
}

/// The most that a flatbuffer can hold. Past it, weights follow the flatbuffer as offset buffers.
const FLATBUFFER_LIMIT: usize = i32::MAX as usize;

/// Each of `signatures` becomes a subgraph, and equal constants are stored once. The metadata is the first one's.
pub fn export(signatures: &[Module], options: &ExportOptions) -> Result<Vec<u8>> {
    export_within(signatures, options, FLATBUFFER_LIMIT)
}

fn export_within(signatures: &[Module], options: &ExportOptions, limit: usize) -> Result<Vec<u8>> {
    let stored: Vec<_> = signatures.iter().map(stored_at_each_size).try_collect()?;
    let structures: Vec<_> = stored.iter().map(|sizes| Structure::of(&sizes[0])).try_collect()?;
    let mut writer = Writer::new(&stored[0][0], &structures[0], signatures.len(), options);
    for ((model, sizes), structure) in signatures.iter().zip(&stored).zip(&structures) {
        (writer.graph, writer.structure) = (&sizes[0], structure);
        writer.at_other_sizes = sizes[1..].iter().map(AsRef::as_ref).collect();
        writer.names = Names::new(writer.graph, options.strip_traces);
        writer.signature(model.signature_key.as_deref().unwrap_or(DEFAULT_SIGNATURE))?;
    }
    let file = writer.finish(&signatures[0], limit)?;
    append_archive(file, &signatures[0].appended_files)
        .map_err(|error| Error::model(format!("the model's appended files cannot be stored: {error}")))
}

fn stored_at_each_size(model: &Module) -> Result<Vec<Cow<'_, Graph>>> {
    let stored: Vec<_> = [&model.graph].into_iter().chain(&model.at_other_sizes).map(stored_form).try_collect()?;
    stored[1..].iter().try_for_each(|other| stored[0].check_in_step(other))?;
    Ok(stored)
}

struct Writer<'g> {
    /// Of the signature that is being written.
    graph: &'g Graph,
    at_other_sizes: Vec<&'g Graph>,
    structure: &'g Structure<'g>,
    builder: Builder,
    buffers: Buffers,
    names: Names,
    /// The one that is being written.
    subgraph: Subgraph,
    /// Those that are done, with their subgraphs.
    signatures: Vec<(tflite::SignatureDef, Offset<tflite::SubGraph>)>,
    signature_count: usize,
    /// The bodies of loops and the like. They follow the subgraphs of all signatures.
    inner_subgraphs: Vec<Offset<tflite::SubGraph>>,
    /// The builtins in use, each with the highest version that an operator needs.
    builtins: Vec<(Code, i32)>,
    runtime: RuntimeVersion,
    locations: Option<Locations>,
}

#[derive(Default)]
struct Subgraph {
    tensors: Tensors,
    /// The tensor of each value that has one.
    written: HashMap<ValueId, i32>,
    operators: Vec<Offset<tflite::Operator>>,
    sizes: Sizes,
}

#[derive(PartialEq)]
enum Code {
    Builtin(&'static str),
    Custom(String),
}

/// One operator of the file.
#[derive(Default)]
struct Operator {
    name: &'static str,
    inputs: Vec<i32>,
    outputs: Vec<i32>,
    intermediates: Option<Vec<i32>>,
    options: Option<tflite::BuiltinOptions>,
    /// The name and the options of one that is no builtin.
    custom: Option<(String, Vec<u8>)>,
}

impl<'g> Writer<'g> {
    fn new(graph: &'g Graph, structure: &'g Structure<'g>, signature_count: usize, options: &ExportOptions) -> Self {
        Self {
            graph,
            structure,
            builder: Builder::new(),
            buffers: Buffers::default(),
            at_other_sizes: Vec::new(),
            signatures: Vec::new(),
            signature_count,
            names: Names::default(),
            subgraph: Subgraph::default(),
            inner_subgraphs: Vec::new(),
            builtins: Vec::new(),
            runtime: RuntimeVersion::OLDEST,
            locations: (!options.strip_traces).then(Locations::default),
        }
    }

    fn signature(&mut self, key: &str) -> Result<()> {
        let given = self.graph.visible_inputs().iter().map(|port| port.value).collect_vec();
        let inputs = self.tensors_of(given.iter().copied())?;
        self.offer_sizes(&given);
        let handles = self.read_variables()?;
        self.body(self.structure.main())?;
        let outputs = self.outputs(&inputs)?;
        self.assign_variables(&handles)?;
        let definition = tflite::SignatureDef {
            inputs: Some(signature_entries(self.graph.inputs(), &inputs)),
            outputs: Some(signature_entries(self.graph.outputs(), &outputs)),
            signature_key: Some(key.to_owned()),
            subgraph_index: self.signatures.len() as u32,
        };
        let name = if self.signatures.is_empty() { "main" } else { key };
        let subgraph = self.end_subgraph(name, &inputs, &outputs, Subgraph::default());
        self.signatures.push((definition, subgraph));
        Ok(())
    }

    fn body(&mut self, body: &Body) -> Result<()> {
        for node in body.nodes.iter().map(|&node| self.graph.node(node)) {
            let written = match node.op {
                Op::LoopStart => Ok(()),
                Op::LoopEnd { .. } => self.write_loop(node),
                Op::If => self.write_branch(node),
                Op::Lstm { .. } => self.write_lstm(node),
                Op::Rfft => self.write_transform(node),
                _ => self.write_plain(node),
            };
            written.map_err(|error| error.at(&node.trace))?;
            self.offer_sizes(&node.outputs);
        }
        Ok(())
    }

    fn write_plain(&mut self, node: &Node) -> Result<()> {
        let outputs = self.tensors_of(node.outputs.iter().copied())?;
        let operator = self.operator_of(node, outputs)?;
        self.push_for(node, operator);
        Ok(())
    }

    fn tensor(&mut self, value: ValueId) -> Result<i32> {
        if let Some(&index) = self.subgraph.written.get(&value) {
            return Ok(index);
        }
        let name = self.names.of_value(value);
        let index = match self.graph.constant(value) {
            Some(tensor) => self.varying_constant(value)?.map_or_else(|| self.named_constant(&name, tensor), Ok)?,
            None => self.tensor_like(&name, value),
        };
        self.subgraph.written.insert(value, index);
        Ok(index)
    }

    fn tensors_of(&mut self, values: impl IntoIterator<Item = ValueId>) -> Result<Vec<i32>> {
        values.into_iter().map(|value| self.tensor(value)).collect()
    }

    fn named_constant(&mut self, name: &str, tensor: &Tensor) -> Result<i32> {
        self.subgraph.tensors.constant(&mut self.builder, &mut self.buffers, &mut self.names, name, tensor)
    }

    /// A constant that is no value of the graph.
    fn extra_constant(&mut self, name: &str, tensor: &Tensor) -> Result<i32> {
        let name = self.names.of_extra(name);
        self.named_constant(&name, tensor)
    }

    /// A further tensor of the type of `like`.
    fn extra_tensor(&mut self, name: &str, like: ValueId) -> i32 {
        let name = self.names.of_extra(name);
        self.tensor_like(&name, like)
    }

    fn tensor_like(&mut self, name: &str, like: ValueId) -> i32 {
        let shape_signature = self.shape_signature(like);
        self.subgraph.tensors.computed(&mut self.builder, name, self.graph.ty(like), shape_signature)
    }

    /// Each output needs a computed tensor of its own to bear its name. A RESHAPE makes one where none is.
    fn outputs(&mut self, inputs: &[i32]) -> Result<Vec<i32>> {
        let mut taken: HashSet<i32> = inputs.iter().copied().collect();
        let mut outputs = Vec::new();
        for Port { name, value, .. } in self.graph.visible_outputs() {
            let mut index = self.tensor(*value)?;
            if self.graph.producer(*value).is_none() || !taken.insert(index) {
                let name = self.names.of_port(name);
                index = self.tensor_like(&name, *value);
                self.copy(*value, index)?;
            }
            outputs.push(index);
        }
        Ok(outputs)
    }

    fn copy(&mut self, value: ValueId, target: i32) -> Result<()> {
        let reshape = |graph: &Graph| Op::Reshape { shape: graph.shape(value).to_vec() };
        let operator = self.operator(reshape, &[value], value, vec![target])?;
        self.push(operator, 1, &Trace::default());
        Ok(())
    }

    fn operator_of(&mut self, node: &Node, outputs: Vec<i32>) -> Result<Operator> {
        self.operator(|graph| graph.node(node.id).op.clone(), &node.inputs, node.output(), outputs)
    }

    /// The op that `op_in` finds in the graph at each size. Its first result is like `result`, and its results go to the
    /// tensors `outputs`.
    fn operator(
        &mut self,
        op_in: impl Fn(&Graph) -> Op,
        operands: &[ValueId],
        result: ValueId,
        outputs: Vec<i32>,
    ) -> Result<Operator> {
        let op = op_in(self.graph);
        let custom = match &op {
            Op::Detect(detection) => Some((op.name().to_owned(), DetectionOptions::stored(detection))),
            Op::Custom(custom) => Some((custom.name.clone(), custom.options.to_vec())),
            _ => None,
        };
        if (builtin::code(op.name()).is_none() && custom.is_none()) || matches!(op, Op::FakeQuant(_)) {
            return Err(Error::unsupported(format!(
                "{} of {} has no TFLite form",
                op.name(),
                self.graph.ty(operands[0])
            )));
        }
        let form_in = |graph: &Graph| super::ops::written(&op_in(graph), &graph.types(operands), graph.ty(result));
        let mut forms: Vec<Form> = self.at_each_size().map(form_in).collect();
        if self.at_other_sizes.iter().any(|graph| op_in(graph).name() != op.name())
            || !forms.iter().map(|form| &form.options).all_equal()
        {
            return Err(sizes::varies(&format!("the options of its {}", op.name())));
        }
        let mut inputs = Vec::new();
        for (place, operand) in forms[0].operands.iter().enumerate() {
            inputs.push(match operand {
                Operand::Input(position) => self.tensor(operands[*position])?,
                Operand::Attribute(_) => self.attribute(&op, place, operands[0], &forms)?,
                Operand::Absent => -1,
            });
        }
        Ok(Operator {
            name: op.name(),
            inputs,
            outputs,
            intermediates: None,
            options: forms.swap_remove(0).options,
            custom,
        })
    }

    /// Adds the `operator` that does the work of `node`.
    fn push_for(&mut self, node: &Node, operator: Operator) {
        let needed = Requirement::of_node(self.graph, node);
        self.runtime = self.runtime.max(needed.runtime);
        let version = if let Op::Custom(custom) = &node.op { custom.version } else { needed.version };
        self.push(operator, version, &node.trace);
        if let Some((guard, version)) = needed.guard {
            self.opcode(Code::Builtin(guard), version);
        }
    }

    fn push(
        &mut self,
        Operator { name, inputs, outputs, intermediates, options, custom }: Operator,
        version: i32,
        trace: &Trace,
    ) {
        let (custom_name, custom_options) = custom.unzip();
        let opcode = self.opcode(custom_name.map_or(Code::Builtin(name), Code::Custom), version);
        let location = self.locations.as_mut().and_then(|locations| locations.add(trace)).unwrap_or(-1);
        let written = tflite::Operator::create(
            &mut self.builder,
            opcode,
            inputs,
            outputs,
            options,
            custom_options,
            intermediates,
            0,
            0,
            location,
        );
        self.subgraph.operators.push(written);
    }

    /// Ends the subgraph that is being written, and goes on with `next`. All share one list of locations.
    fn end_subgraph(
        &mut self,
        name: &str,
        inputs: &[i32],
        outputs: &[i32],
        mut next: Subgraph,
    ) -> Offset<tflite::SubGraph> {
        self.subgraph.tensors.hand_lists_to(&mut next.tensors);
        let Subgraph { tensors, operators, .. } = std::mem::replace(&mut self.subgraph, next);
        let debug_index = if self.locations.is_some() { 0 } else { -1 };
        tflite::SubGraph::create(&mut self.builder, tensors.finish(), inputs, outputs, operators, name, debug_index)
    }

    /// Adds a subgraph that `write` fills, and whose inputs and outputs it returns. Gives its index.
    fn inner_subgraph(&mut self, name: &str, write: impl FnOnce(&mut Self) -> Result<[Vec<i32>; 2]>) -> Result<i32> {
        let mut outer = std::mem::take(&mut self.subgraph);
        outer.tensors.hand_lists_to(&mut self.subgraph.tensors);
        let [inputs, outputs] = write(self)?;
        let name = self.names.of_extra(name);
        let inner = self.end_subgraph(&name, &inputs, &outputs, outer);
        self.inner_subgraphs.push(inner);
        Ok((self.signature_count + self.inner_subgraphs.len() - 1) as i32)
    }

    fn opcode(&mut self, name: Code, needed: i32) -> u32 {
        let index = self.builtins.iter().position(|(known, _)| *known == name).unwrap_or(self.builtins.len());
        match self.builtins.get_mut(index) {
            Some((_, version)) => *version = needed.max(*version),
            None => self.builtins.push((name, needed)),
        }
        index as u32
    }

    fn finish(mut self, model: &Module, limit: usize) -> Result<Vec<u8>> {
        let mut entries =
            vec![(entry::MIN_RUNTIME_VERSION, Bytes::from(format!("{:\0<16}", format!("{}.0", self.runtime))))];
        entries.extend(model.metadata.iter().map(|(name, data)| (name.as_str(), data.clone())));
        let (signatures, mut subgraphs): (Vec<_>, Vec<_>) = std::mem::take(&mut self.signatures).into_iter().unzip();
        subgraphs.append(&mut self.inner_subgraphs);
        if let Some(locations) = self.locations.take().map(Locations::finish) {
            entries.extend([(entry::TRACES, locations), (entry::TRACE_VERSION, Bytes::from_static(TRACE_VERSION))]);
        }
        let mut metadata: Vec<_> = entries.into_iter().map(|(name, data)| self.metadata(name, data)).collect();

        let builder = &mut self.builder;
        let codes: Vec<_> = self.builtins.iter().map(|(code, version)| operator_code(code, *version)).collect();
        let codes = builder.create_vector(codes);
        let signatures = builder.create_vector(signatures);
        let outside = builder.len() + self.buffers.size_bound() > limit;
        if outside {
            let buffer = self.buffers.add_metadata(Bytes::from_static(b"outside flatbuffers"));
            metadata.push(tflite::Metadata::create(builder, entry::BUFFER_LOCATION, buffer));
        }
        let (buffers, payloads) = self.buffers.write_tables(builder, outside);
        let description = concat!("quantize ", env!("CARGO_PKG_VERSION"));
        let root = tflite::Model::create(builder, 3, codes, subgraphs, description, buffers, metadata, signatures);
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

fn operator_code(code: &Code, version: i32) -> tflite::OperatorCode {
    let (name, custom_code) = match code {
        Code::Builtin(name) => (*name, None),
        Code::Custom(name) => ("CUSTOM", Some(name.clone())),
    };
    let code = builtin::code(name).expect("only builtins get an opcode");
    tflite::OperatorCode { deprecated_builtin_code: code.min(127) as i8, custom_code, version, builtin_code: code }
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
