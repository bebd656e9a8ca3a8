//! Judges a result, and says what to try next.

use quantize_graph::Warning;

use super::Report;
use crate::Options;

/// Below this the error is more than a sixth of the signal, and results tend to change visibly.
const POOR_SQNR: f64 = 15.0;

pub(crate) fn poor_accuracy(report: &Report, options: &Options) -> Option<Warning> {
    let floor = options.min_sqnr.map_or(POOR_SQNR, |asked| asked.min(POOR_SQNR));
    let worst = report.outputs.iter().min_by(|a, b| a.sqnr.total_cmp(&b.sqnr)).filter(|worst| worst.sqnr < floor)?;
    let message = format!("accuracy is poor: output {} has an SQNR of only {:.1} dB", worst.name, worst.sqnr);
    Some(
        Warning::new(message)
            .help("--min-sqnr 20 raises the precision of the layers at fault, and --report FILE.html shows them"),
    )
}
