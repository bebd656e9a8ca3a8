//! The first half of the pipeline, which converting and calibrating share: import, bind samples, simplify.

use std::collections::BTreeMap;

use quantize_converter::{self as converter, Format, PassOptions};
use quantize_graph::{Error, Graph, Result, Warning};
use quantize_quantizer::{self as quantizer, Progress, Samples};

use super::plausibility::{self, Given};
use super::simplify::{Checked, Simplifier};
use super::verify::Reference;
use crate::samples::{Catalog, SampleSet};
use crate::statistics::model_hash;
use crate::{Job, Statistics};

pub(crate) struct Prepared {
    /// Simplified, held against `reference`, and what the result is measured against.
    pub float: converter::Model,
    /// The same function, readied for the quantizer.
    pub graph: Graph,
    /// In the layout of those two.
    pub samples: Option<SampleSet>,
    pub reference: Reference,
    /// In the source's layout.
    pub input_shapes: BTreeMap<String, Vec<usize>>,
    /// Of the model, if statistics are made or used.
    pub hash: String,
    pub ops_fused: usize,
    pub warnings: Vec<Warning>,
}

impl Prepared {
    /// `needs_hash` asks for a pass over all of the weights.
    pub fn new(job: &Job, statistics: Option<&Statistics>, needs_hash: bool) -> Result<Self> {
        let Job { options, watcher, .. } = job;
        watcher.begin("reading the model", 0);
        let format = job.model.format()?;
        let mut catalog = Catalog::open(&job.data)?;
        catalog.known_shapes.extend(statistics.into_iter().flat_map(|statistics| statistics.input_shapes().clone()));
        let mut float = job.model.import(options, &catalog)?;
        let source = &float.graph;
        if format == Format::TfLite && source.value_ids().any(|value| source.ty(value).is_quantized()) {
            return Err(Error::model(format!("{} is already quantized", job.model.name())).help(
                "convert the float model that it was made from; `quantize inspect`, `run` and `compare` take this one",
            ));
        }
        let input_shapes =
            source.inputs().iter().map(|port| (port.name.clone(), source.shape(port.value).to_vec())).collect();
        let hash = if needs_hash { model_hash(&job.model, source) } else { String::new() };
        let mut warnings = std::mem::take(&mut float.warnings);
        let samples = catalog.bind(source, options, &mut warnings)?;
        let given = Given { model: &float, samples: samples.as_ref(), statistics, takes_ranges: needs_hash };
        plausibility::check(&given, options, &mut warnings)?;
        watcher.advance()?;

        watcher.begin("simplifying", 0);
        let passes = PassOptions {
            channels_last: options.channels_last,
            target: options.target(),
            runtime: options.runtime()?,
            assume_sizable_norms: options.needs_ranges(),
        };
        let simplifier = Simplifier { job, catalog: &catalog, passes, scheme: Some(options.scheme().inner()) };
        let Checked { simplified, prepared: graph, reference } =
            simplifier.run(&mut float.graph, samples.as_ref().map(|samples| samples as &dyn Samples))?;
        warnings.extend(simplified.warnings);
        let samples = samples.map(|samples| samples.transposed(simplified.input_permutations));
        watcher.advance()?;
        Ok(Self { float, graph, samples, reference, input_shapes, hash, ops_fused: simplified.ops_fused, warnings })
    }
}

/// A model to run on samples: a `.tflite` op for op, and any other simplified and checked.
pub(crate) struct Loaded {
    pub graph: Graph,
    pub samples: SampleSet,
    pub reference: Reference,
    pub warnings: Vec<Warning>,
}

impl Loaded {
    pub fn new(job: &Job, catalog: &Catalog) -> Result<Self> {
        let converter::Model { mut graph, mut warnings, .. } = job.model.import(&job.options, catalog)?;
        let samples = catalog.bind_required(&graph, &job.options, &mut warnings)?;
        if job.model.format()? == Format::TfLite {
            return Ok(Self { graph, samples, reference: Reference::default(), warnings });
        }
        let simplifier = Simplifier { job, catalog, passes: PassOptions::default(), scheme: None };
        let Checked { simplified, reference, .. } = simplifier.run(&mut graph, Some(&samples))?;
        warnings.extend(simplified.warnings);
        Ok(Self { graph, samples, reference, warnings })
    }
}
