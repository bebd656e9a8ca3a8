//! Where the model starts and ends: its own inputs and outputs, or the tensors that the user cuts at.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Normalization, Result, TensorType, Trace, Warning};
use quantize_schemas::onnx::tensor_proto::DataType;
use quantize_schemas::onnx::{GraphProto, ModelProto, NodeProto, ValueInfoProto};

use super::call::Item;
use super::schedule::{initializer_names, schedule, tensor_names};
use super::tensor::{data_type, is_other_float, run_time_type, type_name};
use super::trace::trace;
use super::walk::Walker;
use crate::Module;
use crate::import::options::{no_such_tensor, plain_name};
use crate::import::unsupported::UsefulCuts;
use crate::import::{DeclaredAxis, DeclaredInput, ImportOptions, InputSpec, ModelSource};

pub(super) fn import(model: &ModelProto, source: &ModelSource, options: &ImportOptions<'_>) -> Result<Module> {
    let graph = model.graph.as_ref().ok_or_else(|| Error::model("the ONNX file holds no graph"))?;
    let infos = graph.value_info.iter().chain(&graph.output).chain(&graph.input);
    let interface = Interface { model, graph, source, options, infos: infos.map(|info| (info.name(), info)).collect() };
    let cuts: Vec<_> = options.inputs.iter().map(|spec| interface.resolve("--input", &spec.name)).try_collect()?;
    let outputs: Vec<_> = match &options.outputs[..] {
        [] => graph.output.iter().map(ValueInfoProto::name).collect(),
        names => names.iter().map(|name| interface.resolve("--output", name)).try_collect()?,
    };
    if outputs.is_empty() {
        return Err(Error::model("the model has no outputs").help("name one with --output"));
    }
    // Shapes are looked up under the names of tensors.
    let named = options.inputs.iter().zip(&cuts);
    let inputs = named.map(|(spec, name)| InputSpec { name: name.to_string(), shape: spec.shape.clone() }).collect();
    options.seen.declare(interface.own_inputs().into_iter().filter_map(|name| interface.declared_input(name)));
    Interface { options: &ImportOptions { inputs, ..options.clone() }, ..interface }.between(&cuts, &outputs)
}

struct Interface<'m> {
    model: &'m ModelProto,
    graph: &'m GraphProto,
    source: &'m ModelSource,
    options: &'m ImportOptions<'m>,
    infos: HashMap<&'m str, &'m ValueInfoProto>,
}

impl<'m> Interface<'m> {
    fn resolve(&self, option: &str, name: &str) -> Result<&'m str> {
        let names = || tensor_names(self.graph);
        let found = names().find(|known| *known == name);
        let found = found.or_else(|| names().find(|known| plain_name(known) == plain_name(name)));
        found.map_or_else(|| self.result_of_node(option, name), Ok)
    }

    /// Messages and traces name nodes, so a node stands for its result.
    fn result_of_node(&self, option: &str, name: &str) -> Result<&'m str> {
        let is_named = |node: &&NodeProto| node.name() == name || trace(node, &Trace::default()).joined_names() == name;
        let results = self.graph.node.iter().filter(is_named).flat_map(|node| &node.output);
        match results.map(String::as_str).filter(|result| !result.is_empty()).collect_vec()[..] {
            [result] => Ok(result),
            [] => {
                let nodes = self.graph.node.iter().map(NodeProto::name).filter(|node| !node.is_empty());
                Err(no_such_tensor(option, name, tensor_names(self.graph).chain(nodes)))
            }
            ref several => Err(Error::options(format!("{option} names the node {name}, which has several results"))
                .help(format!("name the tensors that you want, of {}", several.join(", ")))),
        }
    }

    /// Old exporters list the weights among the inputs too.
    fn own_inputs(&self) -> Vec<&'m str> {
        let constants: HashSet<_> = initializer_names(self.graph).collect();
        self.graph.input.iter().map(ValueInfoProto::name).filter(|name| !constants.contains(name)).collect()
    }

    fn between(&self, cuts: &[&'m str], outputs: &[&'m str]) -> Result<Module> {
        let (mut walker, mut scope) = Walker::new(self.model, self.source, self.options)?;
        let own_inputs = self.own_inputs();
        let inner_cuts = cuts.iter().copied().filter(|name| !own_inputs.contains(name)).collect_vec();
        let schedule = schedule(&self.graph.node, outputs, &cuts.iter().copied().collect())?;
        let is_whole = inner_cuts.is_empty() && outputs.iter().copied().eq(self.graph.output.iter().map(|o| o.name()));
        if let Some(unused) = inner_cuts.iter().find(|name| !schedule.names.contains(*name)) {
            return Err(Error::options(format!("--input names {unused}, but no output depends on it"))
                .help("leave it out, or name a later tensor with --output"));
        }
        let kept = own_inputs.iter().filter(|name| is_whole || schedule.names.contains(*name));
        let inputs = kept.chain(&inner_cuts).copied().unique().collect_vec();
        for &name in &inputs {
            let ty = if inner_cuts.contains(&name) { self.cut_type(name)? } else { self.declared_type(name)? };
            scope.bind(name, Item::Tensor(walker.builder.input(name, ty)?));
        }
        let results = walker.graph(self.graph, &schedule, outputs, scope)?;
        walker.unsupported.check(|| self.way_around(&walker.refused, walker.builder.useful_cuts()))?;
        for (name, result) in outputs.iter().zip(results) {
            let value = result.tensor().map_err(|error| error.context(format!("output {name}")))?;
            if let Some(&stored) = walker.widened.get(&value) {
                run_time_type(stored).map_err(|error| error.context(format!("output {name}")))?;
            }
            self.check_output(name, walker.builder.dtype_of(value))?;
            walker.builder.output(name, value);
        }
        let assigned = walker.masked_assignments.take().map(|assignments| assignments.results);
        for &result in assigned.iter().flatten().filter(|_| self.options.mask_trial.is_some()) {
            walker.builder.output("", result);
        }
        let retyped = Warning::new("these inputs and outputs become float32")
            .listing(inputs.iter().chain(outputs).filter_map(|name| self.other_float_type(name)));
        let recast =
            Warning::new("the model computes in float16, bfloat16 or float64, and the converted one in float32")
                .listing(std::mem::take(&mut walker.other_float_casts))
                .help("compare the two on your own samples, since float32 keeps only seven digits");
        let dynamic = schedule.nodes.iter().filter(|node| node.op_type() == "DynamicQuantizeLinear");
        let dynamic = Warning::new("the model quantizes at run time, which is imitated in slow float arithmetic")
            .listing(dynamic.map(|node| trace(node, &Trace::default()).label()))
            .help("convert the float model that it was made from, with --scheme dynamic");
        let warnings = [retyped, recast, dynamic].into_iter().filter(|warning| !warning.details.is_empty()).collect();
        let mut graph = walker.builder.finish()?;
        if let ([only], [], Some(normalization)) = (graph.inputs(), &inner_cuts[..], self.normalization()) {
            graph.set_normalization(only.value, normalization);
        }
        Ok(Module { warnings, assigns_under_masks: assigned.is_some(), ..Module::new(graph) })
    }

    /// How pixels are scaled, by ONNX's standard metadata for images.
    fn normalization(&self) -> Option<Normalization> {
        let mut entries = self.model.metadata_props.iter();
        let entry = entries.find(|entry| entry.key().eq_ignore_ascii_case("Image.NominalPixelRange"))?;
        let (mean, std) = match entry.value().to_ascii_lowercase().as_str() {
            "nominalrange_0_255" => (0.0, 1.0),
            "normalized_0_1" => (0.0, 255.0),
            "normalized_1_1" => (127.5, 127.5),
            _ => return None,
        };
        Some(Normalization { mean: vec![mean], std: vec![std] })
    }

    fn check_output(&self, name: &str, computed: DType) -> Result<()> {
        match self.element_type(name).map(run_time_type).transpose() {
            Ok(Some(declared)) if declared != computed => {
                Err(Error::model(format!("output {name} is declared as {declared}, but is computed as {computed}")))
            }
            declared => declared.map(drop).map_err(|error| error.context(format!("output {name}"))),
        }
    }

    fn element_type(&self, name: &str) -> Option<DataType> {
        let code = self.infos.get(name)?.r#type.as_ref()?.tensor_type.as_ref()?.elem_type();
        data_type(code.into()).ok().filter(|&known| known != DataType::Undefined)
    }

    fn declared_input(&self, name: &str) -> Option<DeclaredInput> {
        let shape = self.infos.get(name)?.r#type.as_ref()?.tensor_type.as_ref()?.shape.as_ref()?;
        let axes = shape.dim.iter().map(|axis| {
            let size = axis.dim_value.and_then(|size| usize::try_from(size).ok());
            // Some exporters call every open size `?` or `None`, which ties none to another.
            let is_name = |name: &String| name.contains(char::is_alphabetic) && name != "None" && size.is_none();
            DeclaredAxis { size, name: axis.dim_param.clone().filter(is_name), example: None }
        });
        Some(DeclaredInput::new(name, axes.collect()))
    }

    fn declared_shape(&self, name: &str) -> Option<Vec<Option<usize>>> {
        Some(self.declared_input(name)?.axes.iter().map(|axis| axis.size).collect())
    }

    fn declared_type(&self, name: &str) -> Result<TensorType> {
        let not_tensor = || Error::unsupported("it is not a tensor of a known type");
        let dtype = self.element_type(name).ok_or_else(not_tensor).and_then(run_time_type).map_err(|error| {
            error.context(format!("input {name}")).help("start the model at a later tensor with --input NAME=SHAPE")
        })?;
        Ok(TensorType::new(dtype, self.options.input_shape(name, self.declared_shape(name).as_deref())?))
    }

    /// Few files declare the types of inner tensors, so they are found by importing what leads up to
    /// the cut. That may be just what the user is cutting off because it cannot be imported.
    fn cut_type(&self, name: &'m str) -> Result<TensorType> {
        let (dtype, shape) = match self.between(&[], &[name]) {
            Ok(Module { graph, .. }) => {
                let ty = graph.ty(graph.outputs()[0].value);
                (ty.dtype, Some(ty.shape.iter().copied().map(Some).collect()))
            }
            Err(_) => (self.element_type(name).map_or(Ok(DType::F32), run_time_type)?, self.declared_shape(name)),
        };
        Ok(TensorType::new(dtype, self.options.input_shape(name, shape.as_deref())?))
    }

    /// Advice on cutting the `refused` nodes off.
    fn way_around(&self, refused: &[&NodeProto], useful: UsefulCuts) -> String {
        // Such an op holds the weights in its attributes, so it is the whole model.
        if refused.iter().any(|node| node.domain() == "ai.onnx.ml") {
            return "train a model without them: a linear one, an ensemble of trees or a perceptron".to_owned();
        }
        let computed: HashSet<_> =
            self.graph.node.iter().filter(|node| !node.input.is_empty()).flat_map(|node| &node.output).collect();
        let before = refused.iter().take(1).flat_map(|node| &node.input).filter(|name| computed.contains(name));
        let before = Some(before.unique().join(" --output ")).filter(|names| useful.ends_before && !names.is_empty());
        let after = refused.last().and_then(|node| node.output.first()).filter(|_| useful.starts_after);
        let after = after.filter(|name| self.graph.output.iter().all(|output| output.name() != *name));
        let shape = |name: &str| {
            let sizes: Option<Vec<_>> = self.declared_shape(name).and_then(|sizes| sizes.into_iter().collect());
            sizes.map_or("SHAPE".to_owned(), |sizes| sizes.iter().join(","))
        };
        let cuts = [
            before.map(|name| format!("end the model before them with --output {name}")),
            after.map(|name| format!("start the model after them with --input {name}={}", shape(name))),
            Some("export it without them".to_owned()),
        ];
        cuts.into_iter().flatten().join(", or ")
    }

    fn other_float_type(&self, name: &str) -> Option<String> {
        let stored = self.element_type(name)?;
        is_other_float(stored).then(|| format!("{name} was {}", type_name(stored)))
    }
}
