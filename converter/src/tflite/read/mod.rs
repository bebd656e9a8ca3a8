//! Reads `.tflite` files: float ones to convert, and quantized ones to run and compare.

mod archive;
mod composed;
mod file;
mod interface;
mod layers;
pub(super) mod operator;
mod sequences;
mod sparse;
mod subgraphs;
mod tensors;
mod traces;

use quantize_graph::{Build, Error, ErrorKind, Normalization, Result, Trace, ValueId, Warning};
use quantize_targets::RuntimeVersion;

pub(super) use self::file::MAX_EXPANSION;
use self::file::{File, StoredOperator};
use self::interface::Interface;
use self::operator::{Operator, Values};
use self::subgraphs::Shared;
use crate::import::builder::Builder;
use crate::import::unsupported::Unsupported;
use crate::import::{ImportOptions, ModelSource, SignatureOutline, signatures};
use crate::tflite::entry;
use crate::{Meanings, Module};

/// Entries that describe the file that they are in, and would be wrong in another.
const FILE_METADATA: [&str; 9] = [
    entry::MIN_RUNTIME_VERSION,
    entry::BUFFER_LOCATION,
    entry::TRACES,
    entry::TRACE_VERSION,
    "CONVERSION_METADATA",
    "OfflineMemoryAllocation",
    "model_control_dependencies",
    "reduced_precision_support",
    "keep_stablehlo_constant",
];

/// Each is read with all of the file's tables.
const MAX_SIGNATURES: usize = 256;

pub(crate) fn import(source: &ModelSource, options: &ImportOptions<'_>) -> Result<Module> {
    let file = File::read(&source.bytes, options.signature.as_deref())?;
    let mut model = convert(&file, options)?;
    if options.signature.is_none() {
        let others = file.other_signatures.iter().map(String::as_str);
        model.unread_signatures = signatures::differing(&model, others, |key| {
            convert(&File::read(&source.bytes, Some(key))?, &options.afresh())
        });
    }
    let appended_files = archive::appended_files(&source.bytes)?;
    let entry = model.metadata.iter().find(|(name, _)| name == entry::MEANINGS);
    let meanings = entry.map(|(_, entry)| Meanings::read(entry, &appended_files)).unwrap_or_default();
    Ok(Module { appended_files, meanings, ..model })
}

pub(crate) fn outlines(source: &ModelSource) -> Result<Vec<SignatureOutline>> {
    let main = File::read(&source.bytes, None)?;
    let outline = |key: &String| {
        let file = File::read(&source.bytes, Some(key))?;
        let names = file.inputs.iter().map(|&input| file.tensors[input].name.to_owned());
        Ok(SignatureOutline {
            key: key.clone(),
            inputs: names.chain(file.signature.inputs.iter().map(|(alias, _)| alias.clone())).collect(),
        })
    };
    if main.other_signatures.len() >= MAX_SIGNATURES {
        return Err(Error::unsupported(format!("the model has more than {MAX_SIGNATURES} signatures"))
            .help("save it with fewer"));
    }
    main.signature.key.iter().chain(&main.other_signatures).map(outline).collect()
}

pub(crate) fn stated_release(source: &ModelSource) -> Option<RuntimeVersion> {
    let file = File::read(&source.bytes, None).ok()?;
    str::from_utf8(file.entry(entry::MIN_RUNTIME_VERSION)?).ok()?.trim_end_matches('\0').parse().ok()
}

fn convert(file: &File<'_>, options: &ImportOptions<'_>) -> Result<Module> {
    let mut warnings = Vec::new();
    let interface = Interface::choose(file, options)?;
    let traces = traces::of_operators(file, &mut warnings);

    let (mut builder, shared) = (Builder::new(options), Shared::of(file)?);
    let (mut values, mut inputs) = (Values::new(file, &shared, 0), Vec::new());
    options.seen.declare(interface.inputs.iter().filter_map(|input| input.declared(file)));
    for input in interface.inputs {
        let ty = input.ty(file, options)?;
        let fixed = input.alias.as_ref().map(|alias| builder.fixed_input(alias, &ty)).transpose()?.flatten();
        let value = fixed.map_or_else(|| builder.input(&input.name, ty), Ok)?;
        values.set(input.tensor, value);
        inputs.extend(builder.constant_of(value).is_none().then_some(input));
    }
    let needed = file.operators.iter().zip(&traces).zip(&interface.needed).filter(|(_, needed)| **needed);
    translate(&mut builder, &mut values, needed.map(|(operator, _)| operator))?;
    for output in &interface.outputs {
        let value: ValueId = values.get(&mut builder, output.tensor)?;
        builder.output(&output.name, value);
    }
    let mut graph = builder.finish()?;
    quantize_passes::loops::tighten(&mut graph)?;
    let aliases = |ends: &[interface::End]| ends.iter().map(|end| end.alias.clone()).collect();
    graph.set_aliases(aliases(&inputs), aliases(&interface.outputs));
    for (input, port) in inputs.iter().zip(graph.inputs().to_vec()) {
        if let Some(normalization) = stated_normalization(file, input.tensor) {
            graph.set_normalization(port.value, normalization);
        }
    }

    let mut metadata = file.metadata.clone();
    metadata.retain(|(name, _)| !FILE_METADATA.contains(&name.as_str()));
    if file.signature.subgraph > 0 {
        metadata.retain(|(name, _)| name != entry::MEANINGS);
    }
    let has_other_ports = interface.is_cut || inputs.len() != file.inputs.len();
    if has_other_ports && metadata.extract_if(.., |(name, _)| name == entry::MEANINGS).count() > 0 {
        warnings.push(Warning::new("the model's metadata is left out, as it describes other inputs and outputs"));
    }
    let open_output_axes = interface.outputs.iter().map(|output| output.open_axes(file)).collect();
    let assigns_variables = file.operators.iter().any(|operator| operator.name == "ASSIGN_VARIABLE");
    Ok(Module {
        signature_key: file.signature.key.clone(),
        open_output_axes,
        assigns_variables,
        metadata,
        warnings,
        ..Module::new(graph)
    })
}

fn stated_normalization(file: &File<'_>, tensor: usize) -> Option<Normalization> {
    let position = file.inputs.iter().position(|&input| input == tensor)?;
    let entry = file.entry(entry::MEANINGS).filter(|_| file.signature.subgraph == 0)?;
    Some(Meanings::read(entry, &[]).inputs.into_iter().nth(position)??.normalization)
}

fn translate<'f>(
    builder: &mut Builder,
    values: &mut Values<'f>,
    operators: impl Iterator<Item = (&'f StoredOperator<'f>, &'f Trace)>,
) -> Result<()> {
    let mut unsupported = Unsupported::default();
    let mut first_refused = None;
    for (stored, trace) in operators {
        let translated = builder.within(trace, |builder| Operator { builder, values, stored }.translate());
        let reason = match translated {
            Ok(true) => continue,
            Ok(false) => String::new(),
            Err(error) if error.kind == ErrorKind::Unsupported => error.message,
            // Its operand is missing only because an earlier operator was refused.
            Err(_) if first_refused.is_some() => {
                // Its weights tell how much a cut would lose.
                stored.inputs.iter().flatten().for_each(|&tensor| drop(values.get(builder, tensor)));
                continue;
            }
            Err(error) => return Err(error),
        };
        let name =
            |tensors: &[Option<usize>]| tensors.iter().flatten().next().map(|&index| values.file.tensors[index].name);
        let frames = trace.location().into_iter().cloned().collect();
        unsupported.add(&Trace::new(name(&stored.outputs).unwrap_or_default(), &stored.name, frames), &reason);
        first_refused.get_or_insert(name(&stored.inputs).unwrap_or("NAME"));
    }
    let remedy = || {
        let (useful, before) = (builder.useful_cuts(), first_refused.unwrap_or_default());
        let ways = [
            useful.ends_before.then(|| format!("end the model before them, as with --output {before}")),
            useful.starts_after.then(|| "start the model after them with --input".to_owned()),
            Some("convert the model that this one was made from".to_owned()),
        ];
        ways.into_iter().flatten().collect::<Vec<_>>().join(", or ")
    };
    unsupported.check_own_operators(remedy)
}

/// The operators that the importer knows, found by offering it each builtin in turn.
#[cfg(test)]
pub(crate) fn supported_ops() -> Vec<&'static str> {
    use quantize_graph::{Graph, TensorType, Unary};

    let mut graph = Graph::new();
    let y = graph.add_input("x", TensorType::f32([1])).and_then(|x| graph.unary(Unary::Abs, x)).unwrap();
    graph.add_output("y", y);
    let bytes = crate::export(&[Module::new(graph)], &crate::ExportOptions::default()).unwrap().into();
    let file = File::read(&bytes, None).map_err(|fault| fault.0).unwrap();
    let is_known = |&name: &&'static str| {
        let table = &file.operators[0];
        let stored = StoredOperator {
            name: name.into(),
            custom_options: bytes::Bytes::new(),
            inputs: table.inputs.clone(),
            outputs: table.outputs.clone(),
            ..*table
        };
        let shared = Shared::default();
        let (builder, values) = (&mut Builder::default(), &mut Values::new(&file, &shared, 0));
        !matches!(Operator { builder, values, stored: &stored }.translate(), Ok(false))
    };
    let builtins = (0..).map_while(quantize_schemas::builtin::name).filter(is_known);
    builtins.chain([composed::MEDIAPIPE_TRANSPOSED_CONVOLUTION, quantize_graph::Detection::NAME]).collect()
}
