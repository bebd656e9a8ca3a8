//! The summaries that the command line prints.

use std::collections::BTreeSet;
use std::fmt;
use std::io::Write;

use indicatif::{DecimalBytes, HumanCount};
use itertools::Itertools;
use quantize_graph::printable;
use tabwriter::TabWriter;

use super::noise::MAX_SQNR;
use super::verdict::GOOD_SQNR;
use super::{Layer, OutputError, Report};
use crate::error::counted;
use crate::{Inspection, Port, Signature};

/// Indented lines with their cells in columns. Empty columns are left out.
pub(crate) fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows = rows.into_iter().collect_vec();
    let filled: BTreeSet<usize> = rows.iter().flat_map(|row| row.iter().positions(|cell| !cell.is_empty())).collect();
    let mut writer = TabWriter::new(Vec::new()).minwidth(0).padding(2);
    for row in &rows {
        let cells = filled.iter().map(|&column| printable(row.get(column).map_or("", String::as_str))).join("\t");
        writeln!(writer, "\t{cells}").expect("memory takes any text");
    }
    let text = writer.into_inner().expect("memory takes any text");
    String::from_utf8_lossy(&text).lines().map(|line| format!("{}\n", line.trim_end())).collect()
}

pub(super) fn decibels(sqnr: f64) -> String {
    if sqnr >= MAX_SQNR { "exact".to_owned() } else { format!("{sqnr:.1} dB") }
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

impl Inspection {
    pub(super) fn name(&self) -> &str {
        self.path.as_deref().unwrap_or("(in memory)")
    }

    /// Whether there is more to its interface than one signature of fixed sizes.
    pub(super) fn has_several_shapes(&self) -> bool {
        self.signatures.len() > 1 || self.inputs.iter().any(|input| input.shape_signature.is_some())
    }

    pub(super) fn op_count(&self) -> usize {
        self.ops.values().sum()
    }
}

impl Signature {
    /// Its inputs in a line, with −1 for each open size.
    pub(super) fn takes(&self) -> String {
        let shape = |port: &Port| {
            port.shape_signature.as_ref().map_or(format!("{:?}", port.shape), |sizes| format!("{sizes:?}"))
        };
        self.inputs
            .iter()
            .map(|port| format!("{} {}", port.alias.as_ref().unwrap_or(&port.name), shape(port)))
            .join(", ")
    }
}

fn port_row(port: &Port) -> Vec<String> {
    let alias = port.alias.as_ref().map(|alias| format!("{alias} in the signature"));
    vec![
        port.name.clone(),
        port.dtype.clone(),
        format!("{:?}", port.shape),
        port.shape_signature.as_ref().map(|sizes| format!("resizable as {sizes:?}")).unwrap_or_default(),
        port.grid().unwrap_or_default(),
        alias.unwrap_or_default(),
        port.meaning(),
    ]
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}, {}", printable(self.name()), self.format, DecimalBytes(self.bytes))?;
        for Signature { key, inputs, outputs } in &self.signatures {
            let of = if self.signatures.len() > 1 { format!(" of {}", printable(key)) } else { String::new() };
            write!(f, "Inputs{of}\n{}", table(inputs.iter().map(port_row)))?;
            write!(f, "Outputs{of}\n{}", table(outputs.iter().map(port_row)))?;
        }
        if !self.states.is_empty() {
            write!(f, "State\n{}", table(self.states.iter().map(state_row)))?;
        }
        let ops = self.ops.iter().sorted_by_key(|(_, count)| std::cmp::Reverse(**count));
        write!(f, "Ops ({})\n{}", self.op_count(), table(ops.map(|(op, count)| vec![op.clone(), count.to_string()])))?;
        if let Some(release) = &self.min_runtime_version {
            writeln!(f, "Oldest runtime    TensorFlow Lite {release}")?;
        }
        writeln!(f, "Parameters        {}", HumanCount(self.parameters))?;
        writeln!(f, "Arithmetic        {} operations", HumanCount(self.arithmetic))?;
        write!(f, "Peak activations  {} bytes", HumanCount(self.peak_activation_bytes))
    }
}

fn state_row(state: &crate::CarriedState) -> Vec<String> {
    let keeper = match state.input.as_ref().zip(state.output.as_ref()) {
        Some((input, output)) => format!("the app feeds {output} to {input}"),
        None => "the model keeps it".to_owned(),
    };
    vec![format!("{:?}", state.shape), keeper]
}

fn layer_row(layer: &Layer) -> Vec<String> {
    let figures = [layer.sqnr, layer.own_sqnr, layer.weight_sqnr].map(|sqnr| sqnr.map_or("-".into(), decibels));
    let about = [layer.op.clone(), layer.name.clone(), layer.location.clone().unwrap_or_default()];
    figures.into_iter().chain(about).collect()
}

impl OutputError {
    /// The judged figure and what gave it, where the plain SQNR would mislead.
    pub(super) fn lower_judgement(&self) -> Option<String> {
        const TELLING_GAP: f64 = 3.0;
        let how = self.judged_by.as_ref().filter(|_| self.judged_sqnr < (self.sqnr - TELLING_GAP).min(GOOD_SQNR))?;
        Some(format!("{} {how}", decibels(self.judged_sqnr)))
    }
}

fn output_row(output: &OutputError) -> Vec<String> {
    vec![
        output.name.clone(),
        format!("SQNR {}", decibels(output.sqnr)),
        output.minmax_sqnr.map(|sqnr| format!("(min/max: {})", decibels(sqnr))).unwrap_or_default(),
        output.lower_judgement().map(|judgement| format!("but {judgement}")).unwrap_or_default(),
        format!("max error {:.2e}", output.max_error),
        output.top1_agreement.map(|share| format!("top-1 agreement {}", percent(share))).unwrap_or_default(),
    ]
}

fn accuracy_row(output: &OutputError) -> Option<Vec<String>> {
    let (before, after) = (percent(output.source_accuracy?), percent(output.converted_accuracy?));
    Some(vec![
        output.name.clone(),
        format!("float {before}"),
        format!("converted {after}"),
        format!("{} changed class", counted(output.flips.len(), "sample")),
    ])
}

impl Report {
    /// Which samples the outputs were compared on.
    pub(super) fn checked_on(&self) -> String {
        let samples = counted(self.checked_samples, "sample");
        match &self.process {
            Some(process) if process.validated => counted(self.checked_samples, "validation sample"),
            Some(process) if process.held_out => format!("{samples} held out of {}", process.samples),
            Some(process) if self.checked_samples > process.samples => format!("{samples}, not held out"),
            Some(process) => format!("{samples} of {}, not held out", process.samples),
            None => samples,
        }
    }

    fn interface(&self) -> String {
        let Inspection { inputs, outputs, signatures, .. } = &self.converted;
        if let Some(language) = &self.language {
            let keys = signatures.iter().map(|signature| &signature.key).join(", ");
            return format!("Signatures {keys}, with a cache of {}\n", counted(language.context, "token"));
        }
        let (feeds, gets) = (table(inputs.iter().map(port_row)), table(outputs.iter().map(port_row)));
        let mut text = format!("The app feeds\n{feeds}The app gets\n{gets}");
        if self.converted.has_several_shapes() {
            let rows = signatures.iter().map(|signature| vec![signature.key.clone(), signature.takes()]);
            text += &format!("Signatures\n{}", table(rows));
        }
        text
    }

    fn summary(&self) -> String {
        let Self { source, converted, process, .. } = self;
        let row = |model: &Inspection, kind: String| {
            vec![model.name().to_owned(), kind, DecimalBytes(model.bytes).to_string(), counted(model.op_count(), "op")]
        };
        let kind = process.as_ref().map_or(converted.format.clone(), |process| process.scheme.to_string());
        let mut rows = [row(source, source.format.clone()), row(converted, kind)];
        rows[1].push(format!("{:.0}% of the size", 100.0 * converted.bytes as f64 / source.bytes.max(1) as f64));
        let mut text = match process {
            Some(process) if self.language.is_some() => format!("Converted in {:.2} s\n", process.seconds),
            Some(process) => format!(
                "Converted in {:.2} s, with {} fused or removed\n",
                process.seconds,
                counted(process.ops_fused, "op")
            ),
            None => "Compared\n".to_owned(),
        };
        text += &table(rows);
        if let Some(process) = process {
            match (&process.microcontroller, &converted.min_runtime_version) {
                (Some(microcontroller), _) => text += &microcontroller.to_string(),
                (None, Some(release)) => {
                    text += &format!("Runs in LiteRT, and in TensorFlow Lite {release} or later\n")
                }
                (None, None) => {}
            }
            text += &self.interface();
            if !source.states.is_empty() {
                text += &format!(
                    "State, with which the error was measured over whole streams\n{}",
                    table(source.states.iter().map(state_row))
                );
            }
            if let Some(count) = process.settled_after {
                text += &format!("The ranges had settled after the {count} most unusual samples\n");
            }
            if !process.steps.is_empty() {
                text += &format!("Accuracy recovered by {}\n", process.steps.join(", "));
            }
            if !process.raised.is_empty() {
                text += &format!("Raised the precision of {}\n", counted(process.raised.len(), "layer"));
                text += &table(process.raised.iter().map(|layer| {
                    let why = format!("quantizing it alone gives {}", decibels(layer.sqnr_alone));
                    vec![layer.name.clone(), layer.form(), why]
                }));
            }
        }
        if process.is_none() && !self.layers.is_empty() {
            let heading = ["accumulated", "own", "weights", "op", "layer"].map(String::from).to_vec();
            text +=
                &format!("SQNR by layer\n{}", table([heading].into_iter().chain(self.layers.iter().map(layer_row))));
        }
        let verdict = |holds| if holds { "Within" } else { "Past" };
        let limits =
            self.limits.iter().map(|it| format!("{} the limit: {}\n", verdict(it.holds), printable(&it.describe())));
        let limits: String = limits.collect();
        if let Some(language) = &self.language {
            return text + &language.summary() + &limits;
        }
        if self.outputs.is_empty() {
            return text + &limits + "Not checked: give samples with --data to measure the error\n";
        }
        text += &format!("Error against the float model, on {}\n", self.checked_on());
        text += &table(self.outputs.iter().map(output_row));
        if self.labelled_samples > 0 {
            text += &format!("Top-1 accuracy, on {}\n", counted(self.labelled_samples, "labelled sample"));
            text += &table(self.outputs.iter().filter_map(accuracy_row));
        }
        text + &limits
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.summary().trim_end())
    }
}
