//! The stage that gives the prepared graph its integers.

use itertools::Itertools;
use quantize_graph::{Graph, Result, Warning};
use quantize_quantizer::{self as quantizer, Partition, Quantized, Raising, Settings, Technique};

use super::Prepared;
use crate::Job;
use crate::error::counted;
use crate::samples::SampleSet;

pub(super) struct Quantizer<'a> {
    job: &'a Job,
    prepared: &'a Prepared,
    settings: Settings,
    partition: Option<Partition<'a>>,
    /// The graph with ops added for equalization's sake. They stay only if the guard keeps equalization.
    freed: Option<Graph>,
}

impl<'a> Quantizer<'a> {
    pub fn new(job: &'a Job, prepared: &'a Prepared, settings: Settings) -> Result<Self> {
        let (graph, watcher) = (&prepared.graph, &job.watcher);
        let partition = prepared.samples.as_ref().map(|samples| Partition::new(graph, samples, &settings, watcher));
        let partition = partition.transpose()?;
        // A rule that selects by op would match the added ops, and miss those that they replace.
        let may_add_ops = job.options.rules.iter().all(|rule| rule.op.is_none());
        let freed = match &partition {
            Some(partition) if may_add_ops => quantizer::free_gates(graph, partition, &settings, watcher)?,
            _ => None,
        };
        Ok(Self { job, prepared, settings, partition, freed })
    }

    pub fn partition(&self) -> Option<&Partition<'a>> {
        self.partition.as_ref()
    }

    pub fn quantize(&self, raising: Option<&Raising<'_>>) -> Result<Quantized> {
        let run = |graph, settings| quantizer::quantize(graph, self.partition(), settings, raising, &self.job.watcher);
        let freed_settings = self.freed.as_ref().map(|freed| self.job.options.settings(freed)).transpose()?;
        let of_freed = self.freed.as_ref().zip(freed_settings.as_ref()).map(|(freed, settings)| run(freed, settings));
        let mut quantized = match of_freed.transpose()? {
            Some(quantized) if quantized.steps.contains(&Technique::Equalization) => quantized,
            _ => run(&self.prepared.graph, &self.settings)?,
        };
        if let Some(samples) = self.prepared.samples.as_ref().filter(|_| !quantized.clipped_outliers.is_empty()) {
            quantized.warnings.push(outlier_notice(samples, &quantized.clipped_outliers));
        }
        Ok(quantized)
    }
}

fn outlier_notice(samples: &SampleSet, runs: &[usize]) -> Warning {
    const SHOWN: usize = 20;
    let numbers = samples.numbers(runs);
    let message = format!(
        "{} far larger than the rest, and left out of the ranges: the model clips inputs like those",
        if numbers.len() == 1 { "1 sample is".to_owned() } else { format!("{} are", counted(numbers.len(), "sample")) }
    );
    let more = if numbers.len() > SHOWN { ", …" } else { "" };
    Warning::new(message)
        .listing([format!("counted from 0: {}{more}", numbers.iter().take(SHOWN).join(", "))])
        .help("if they are faults, mend or remove them; if they matter, give others like them as --validation")
}
