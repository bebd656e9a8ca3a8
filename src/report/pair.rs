//! A source graph and a converted one, and how their inputs and outputs correspond.

use quantize_engine::Kernels;
use quantize_graph::{Graph, Result, Target, Tensor};

use crate::Options;
use crate::samples::{convert, transpose};

pub(crate) struct Pair<'a> {
    pub source: &'a Graph,
    pub converted: &'a Graph,
    pub kernels: Kernels,
    /// For each input of the converted graph, the source's.
    inputs: Vec<Link>,
    /// For each output of the source, the converted graph's.
    outputs: Vec<Link>,
}

/// A port of the other graph, and the transpose that brings its tensor into this graph's layout.
struct Link {
    port: usize,
    permutation: Option<Vec<usize>>,
}

impl<'a> Pair<'a> {
    /// For graphs with the same interface, types apart.
    pub fn in_order(source: &'a Graph, converted: &'a Graph, options: &Options) -> Self {
        let links = |count: usize| (0..count).map(|port| Link { port, permutation: None }).collect();
        let kernels = if options.target() == Target::LiteRt { Kernels::Reference } else { Kernels::Micro };
        Self {
            source,
            converted,
            kernels,
            inputs: links(source.inputs().len()),
            outputs: links(source.outputs().len()),
        }
    }

    /// The converted graph's inputs, from the source's.
    pub fn converted_inputs(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let links = self.inputs.iter().zip(self.converted.inputs());
        links.map(|(link, port)| convert(&link.follow(inputs)?, self.converted.ty(port.value))).collect()
    }

    /// The converted graph's `outputs`, in the source's order and layout.
    pub fn source_outputs(&self, outputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.outputs.iter().map(|link| link.follow(outputs)).collect()
    }
}

impl Link {
    fn follow(&self, tensors: &[Tensor]) -> Result<Tensor> {
        transpose(tensors[self.port].clone(), self.permutation.as_deref())
    }
}
