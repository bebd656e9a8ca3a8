//! A graph, and what travels with it from the source file to the output.

use bytes::Bytes;
use quantize_graph::{Graph, SpelledOutNorm, Warning};

use crate::{DeclaredInputs, Meanings};

pub const DEFAULT_SIGNATURE: &str = "serving_default";

/// One signature of a model.
#[derive(Clone, Debug, Default)]
pub struct Module {
    pub graph: Graph,
    /// To write it with open sizes: the same ops at other sizes.
    pub at_other_sizes: Vec<Graph>,
    /// [`DEFAULT_SIGNATURE`] when absent.
    pub signature_key: Option<String>,
    /// The source's other signatures, unless the user chose this one. Those that only repeat it do not count.
    pub unread_signatures: Vec<String>,
    /// Its inputs as the source has them, before any size was chosen.
    pub declared_inputs: DeclaredInputs,
    /// Of a `.tflite`: the axes of each output that it says are open.
    pub open_output_axes: Vec<Vec<usize>>,
    /// Whether it assigns to variables, which its other signatures may read.
    pub assigns_variables: bool,
    /// Whether it needs a [`MaskTrial`](crate::MaskTrial).
    pub assigns_under_masks: bool,
    pub meanings: Meanings,
    /// Named buffers of a `.tflite` source that still hold after conversion.
    pub metadata: Vec<(String, Bytes)>,
    /// Files in the archive that was appended to a `.tflite` source, such as labels.
    pub appended_files: Vec<(String, Bytes)>,
    /// Of the graph as it was imported.
    pub spelled_out_norms: Vec<SpelledOutNorm>,
    /// What the importer wants the user to know.
    pub warnings: Vec<Warning>,
}

impl Module {
    pub fn new(graph: Graph) -> Self {
        Self { graph, ..Self::default() }
    }
}
