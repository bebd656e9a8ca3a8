//! Describes a model: its interface, its ops and what they cost.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use quantize_converter::{self as converter, DEFAULT_SIGNATURE, Format, Module};
use quantize_graph::{self as graph, Graph, Keeper, Node, Result};
use quantize_targets::stored_ops;
use serde::{Deserialize, Serialize};

use crate::pipeline::{Opened, Signatures};
use crate::samples::ImageLayout;
use crate::{Job, Model, Warning, language};

/// A model's interface, ops and costs. It displays as the summary that `quantize inspect` prints.
///
/// A `.tflite` is described op for op, and any other model as it is after folding and fusing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The model's path, unless it is in memory.
    pub path: Option<String>,
    /// `TFLite`, `GraphDef`, `SavedModel`, `Keras`, `ONNX` or `PyTorch`.
    pub format: String,
    /// The size of its file or folder.
    pub bytes: u64,
    /// Those of the first signature, in the model's order.
    pub inputs: Vec<Port>,
    /// Those of the first signature, in the model's order.
    pub outputs: Vec<Port>,
    /// Each of the model's signatures. A format that has none gets one, `serving_default`.
    #[serde(default)]
    pub signatures: Vec<Signature>,
    /// What one call hands to the next.
    #[serde(default)]
    pub states: Vec<CarriedState>,
    /// How often each TFLite op occurs, in all signatures together.
    pub ops: BTreeMap<String, usize>,
    /// Elements of all weights, biases and other constants.
    pub parameters: u64,
    /// Operations in one run of the costliest signature. A multiply-add counts as two.
    pub arithmetic: u64,
    /// The most bytes of inputs, outputs and intermediate tensors that are alive at once.
    pub peak_activation_bytes: u64,
    /// Of a `.tflite`: the oldest release of TensorFlow Lite that runs it, such as `2.14`.
    #[serde(default)]
    pub min_runtime_version: Option<String>,
    /// What reading the model brought up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Warning>,
}

/// One way to call a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Signature {
    /// What an app asks for it by.
    pub key: String,
    /// In the model's order.
    pub inputs: Vec<Port>,
    /// In the model's order.
    pub outputs: Vec<Port>,
}

/// An input or output of a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    /// The tensor's name.
    pub name: String,
    /// Its name in the signature, where that is another one.
    pub alias: Option<String>,
    /// NumPy's name for its element type.
    pub dtype: String,
    /// Its shape, batch included.
    pub shape: Vec<usize>,
    /// Where a `.tflite` leaves sizes open: its shape with −1 for each of those.
    #[serde(default)]
    pub shape_signature: Option<Vec<i64>>,
    /// Of a quantized tensor, where `real = scale · (integer − zero_point)`.
    pub scale: Option<f32>,
    /// Of a quantized tensor.
    pub zero_point: Option<i32>,
    /// Of an image input, where the options or the model say how it is scaled.
    #[serde(default)]
    pub pixels: Option<Pixels>,
    /// What an output holds, where metadata says so: `probabilities`, `masks`, `embedding`, `boxes`, `classes`, `scores` or
    /// `count`.
    #[serde(default)]
    pub role: Option<String>,
    /// Of an output's classes, in order.
    #[serde(default)]
    pub class_names: Vec<String>,
}

/// How an image becomes an input: `real = (pixel − mean) / std`, for pixels in 0..255.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pixels {
    /// Whether the channels come before the height and the width.
    pub channels_first: bool,
    /// `RGB`, `BGR`, `RGBA`, `BGRA` or `grey`.
    pub colours: String,
    /// One value, or one for each channel.
    pub mean: Vec<f32>,
    /// Likewise.
    pub std: Vec<f32>,
}

impl Pixels {
    fn of(shape: &[usize], converter::Pixels { normalization, is_bgr }: &converter::Pixels) -> Option<Self> {
        let ImageLayout { channels, channels_first, .. } = ImageLayout::of_input(shape)?;
        let colours = if channels == 1 { "grey" } else { &(if *is_bgr { "BGRA" } else { "RGBA" })[..channels] };
        let graph::Normalization { mean, std } = normalization.clone();
        Some(Self { channels_first, colours: colours.to_owned(), mean, std })
    }
}

/// A tensor that one call of a model hands to the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CarriedState {
    /// Its shape.
    pub shape: Vec<usize>,
    /// The input that the app feeds it to. Absent if the model keeps it itself.
    pub input: Option<String>,
    /// The output that the app takes it from. Absent likewise.
    pub output: Option<String>,
}

impl CarriedState {
    fn of(graph: &Graph, state: &graph::State) -> Self {
        let ports = [&graph.inputs()[state.input], &graph.outputs()[state.output]];
        let [input, output] = ports.map(|port| (state.keeper == Keeper::App).then(|| port.name.clone()));
        Self { shape: graph.shape(ports[0].value).to_vec(), input, output }
    }
}

pub(crate) fn inspect(job: &Job) -> Result<Inspection> {
    if language::is_language_model(&job.model) {
        return language::inspect(job);
    }
    let mut warnings = Vec::new();
    let mut signatures = Signatures::of(job, None)?.open_all(|fault| {
        warnings.push(fault.into());
        Ok(())
    })?;
    for Opened { literal, .. } in &mut signatures {
        job.model.tidy(&mut literal.graph)?;
        warnings.append(&mut literal.warnings);
    }
    let signatures = signatures.iter().map(|signature| &signature.literal).collect_vec();
    Ok(Inspection { warnings: Warning::all(warnings), ..Inspection::of(&job.model, &signatures)? })
}

impl Inspection {
    pub(crate) fn of(model: &Model, modules: &[&Module]) -> Result<Self> {
        let (graphs, format) = (modules.iter().map(|module| &module.graph).collect_vec(), model.format()?);
        let (mut ops, mut release) = (BTreeMap::new(), None);
        for graph in &graphs {
            stored_ops(graph)?.into_iter().for_each(|name| *ops.entry(name.to_owned()).or_default() += 1);
            release = release.max(model.oldest_release(graph)?);
        }
        let signatures = modules.iter().map(|module| Signature::of(module, format)).collect_vec();
        Ok(Self {
            path: model.path().map(|path| path.display().to_string()),
            format: format.to_string(),
            bytes: model.size(),
            inputs: signatures[0].inputs.clone(),
            outputs: signatures[0].outputs.clone(),
            signatures,
            states: graphs[0].states().iter().map(|state| CarriedState::of(graphs[0], state)).collect(),
            ops,
            parameters: parameters(&graphs),
            arithmetic: graphs.iter().copied().map(arithmetic).max().unwrap_or(0),
            peak_activation_bytes: graphs.iter().copied().map(peak_activation_bytes).max().unwrap_or(0),
            min_runtime_version: release.map(|release| release.to_string()),
            warnings: Vec::new(),
        })
    }
}

impl Signature {
    fn of(
        Module { graph, signature_key, declared_inputs, open_output_axes, meanings, .. }: &Module,
        format: Format,
    ) -> Self {
        let mut inputs = graph.visible_inputs().iter().map(|port| Port::of(graph, port)).collect_vec();
        let mut outputs = graph.visible_outputs().iter().map(|port| Port::of(graph, port)).collect_vec();
        for input in inputs.iter_mut().filter(|_| format == Format::TfLite) {
            let axes = declared_inputs.position(&input.name).map_or(&[][..], |place| &declared_inputs.0[place].axes);
            input.leave_open(&axes.iter().positions(|axis| axis.size.is_none()).collect_vec());
        }
        outputs.iter_mut().zip(open_output_axes).for_each(|(output, axes)| output.leave_open(axes));
        for (input, pixels) in inputs.iter_mut().zip(&meanings.inputs) {
            input.pixels = pixels.as_ref().and_then(|pixels| Pixels::of(&input.shape, pixels));
        }
        for (output, meaning) in outputs.iter_mut().zip(&meanings.outputs) {
            output.role = meaning.role.map(|role| format!("{role:?}").to_lowercase());
            output.class_names.clone_from(&meaning.class_names);
        }
        Self { key: signature_key.as_deref().unwrap_or(DEFAULT_SIGNATURE).to_owned(), inputs, outputs }
    }
}

impl Port {
    fn of(graph: &Graph, port: &graph::Port) -> Self {
        let ty = graph.ty(port.value);
        let (scale, zero_point) = ty.scale_and_zero().unzip();
        let (name, alias) = (port.name.clone(), port.alias.clone());
        Self {
            name,
            alias,
            dtype: ty.dtype.to_string(),
            shape: ty.shape.clone(),
            shape_signature: None,
            scale,
            zero_point,
            pixels: None,
            role: None,
            class_names: Vec::new(),
        }
    }

    fn leave_open(&mut self, axes: &[usize]) {
        let sizes =
            self.shape.iter().enumerate().map(|(axis, &size)| if axes.contains(&axis) { -1 } else { size as i64 });
        self.shape_signature = (!axes.is_empty()).then(|| sizes.collect());
    }
}

/// What a signature has in common with an earlier one counts once.
fn parameters(graphs: &[&Graph]) -> u64 {
    let (mut earlier, mut count) = (HashSet::new(), 0);
    for (place, graph) in graphs.iter().enumerate() {
        let constants = graph.value_ids().filter_map(|value| graph.constant(value));
        let own = constants.filter(|tensor| place == 0 || !earlier.contains(tensor.bytes())).collect_vec();
        count += own.iter().map(|tensor| tensor.elements() as u64).sum::<u64>();
        earlier.extend(own.into_iter().filter(|_| place + 1 < graphs.len()).map(|tensor| tensor.bytes()));
    }
    count
}

fn arithmetic(graph: &Graph) -> u64 {
    let of_nodes = graph
        .nodes()
        .zip(graph.repeats())
        .map(|(node, repeats)| graph.work(node).operations().saturating_mul(repeats as u64));
    of_nodes.fold(0, u64::saturating_add)
}

fn peak_activation_bytes(graph: &Graph) -> u64 {
    let bytes = |value| graph.ty(value).bytes() as u64;
    // Weights that are widened when the model loads are no activations.
    let is_weight = |node: &Node| node.inputs.iter().all(|&input| graph.constant(input).is_some());
    let mut made = vec![0; graph.node_count() + 1];
    let mut freed = made.clone();
    for value in graph.value_ids().filter(|&value| graph.constant(value).is_none()) {
        let producer = graph.producer(value);
        if !producer.is_some_and(is_weight) {
            let first = producer.map_or(0, |node| node.id.index());
            let last = graph.users(value).map(|user| user.id.index()).max().unwrap_or(first);
            made[first] += bytes(value);
            freed[if graph.is_output(value) { graph.node_count() } else { last }] += bytes(value);
        }
    }
    let step = |(alive, peak): (u64, u64), (made, freed)| (alive + made - freed, peak.max(alive + made));
    made.into_iter().zip(freed).fold((0, 0), step).1
}
