//! Describes a model: its interface, its ops and what they cost.

use std::collections::BTreeMap;

use quantize_graph::{self as graph, Graph, Keeper, Node, Result};
use quantize_targets::stored_ops;
use serde::{Deserialize, Serialize};

use crate::samples::Catalog;
use crate::{Job, Model, Warning};

/// A model's interface, ops and costs. It displays as the summary that `quantize inspect` prints.
///
/// A `.tflite` is described op for op, and any other model as it is after folding and fusing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The model's path, unless it is in memory.
    pub path: Option<String>,
    /// `TFLite`, `GraphDef`, `SavedModel`, `Keras` or `ONNX`.
    pub format: String,
    /// The size of its file or folder.
    pub bytes: u64,
    /// In the model's order.
    pub inputs: Vec<Port>,
    /// In the model's order.
    pub outputs: Vec<Port>,
    /// What one call hands to the next.
    #[serde(default)]
    pub states: Vec<CarriedState>,
    /// How often each TFLite op occurs.
    pub ops: BTreeMap<String, usize>,
    /// Elements of all weights, biases and other constants.
    pub parameters: u64,
    /// Operations in one run. A multiply-add counts as two.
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
    /// Of a quantized tensor, where `real = scale · (integer − zero_point)`.
    pub scale: Option<f32>,
    /// Of a quantized tensor.
    pub zero_point: Option<i32>,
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
    let model = job.model.load(&job.options, &Catalog::open(&job.data, &job.options)?)?;
    Ok(Inspection { warnings: Warning::all(model.warnings), ..Inspection::of(&job.model, &model.graph)? })
}

impl Inspection {
    pub(crate) fn of(model: &Model, graph: &Graph) -> Result<Self> {
        let mut ops = BTreeMap::new();
        for name in stored_ops(graph)? {
            *ops.entry(name.to_owned()).or_default() += 1;
        }
        let constants = graph.value_ids().filter_map(|value| graph.constant(value));
        Ok(Self {
            path: model.path().map(|path| path.display().to_string()),
            format: model.format()?.to_string(),
            bytes: model.size(),
            inputs: graph.visible_inputs().iter().map(|port| Port::of(graph, port)).collect(),
            outputs: graph.visible_outputs().iter().map(|port| Port::of(graph, port)).collect(),
            states: graph.states().iter().map(|state| CarriedState::of(graph, state)).collect(),
            ops,
            parameters: constants.map(|tensor| tensor.elements() as u64).sum(),
            arithmetic: graph
                .nodes()
                .zip(graph.repeats())
                .map(|(node, repeats)| graph.work(node).operations().saturating_mul(repeats as u64))
                .fold(0, u64::saturating_add),
            peak_activation_bytes: peak_activation_bytes(graph),
            min_runtime_version: model.oldest_release(graph)?.map(|release| release.to_string()),
            warnings: Vec::new(),
        })
    }
}

impl Port {
    fn of(graph: &Graph, port: &graph::Port) -> Self {
        let ty = graph.ty(port.value);
        let (scale, zero_point) = ty.scale_and_zero().unzip();
        let (name, alias) = (port.name.clone(), port.alias.clone());
        Self { name, alias, dtype: ty.dtype.to_string(), shape: ty.shape.clone(), scale, zero_point }
    }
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
