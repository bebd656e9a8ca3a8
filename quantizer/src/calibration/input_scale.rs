//! Notices samples that are scaled unlike the training data.

use quantize_engine::{Kernels, Program};
use quantize_graph::{Graph, Op, Result, Warning};

use crate::Samples;
use crate::samples::spread;

const SAMPLES: usize = 8;

/// Real data strays from a batch norm's statistics by a factor of two or three; 0..255 for −1..1 by 100.
const SUSPICIOUS_FACTOR: f32 = 10.0;

/// Compares what reaches the first batch norm with what it saw in training. `graph` is as imported,
/// since simplifying folds the statistics away.
pub fn check_input_scale(graph: &Graph, samples: &dyn Samples) -> Result<Option<Warning>> {
    let Some((norm, axis)) = graph.nodes().find_map(|node| match node.op {
        Op::BatchNorm { axis, .. } => Some((node, axis)),
        _ => None,
    }) else {
        return Ok(None);
    };
    let (Some(means), Some(variances)) = (graph.constant(norm.input(3)), graph.constant(norm.input(4))) else {
        return Ok(None);
    };
    let (means, variances) = (means.to_f32(), variances.to_f32());
    let is_untrained = variances.iter().all(|variance| *variance == variances[0]);
    if is_untrained || samples.count() == 0 {
        return Ok(None);
    }

    let program = Program::new(&graph.cut_at(&[(String::new(), norm.input(0))])?, Kernels::Reference)?;
    let run: usize = graph.shape(norm.input(0))[axis + 1..].iter().product();
    let (mut session, mut squares, mut count) = (program.session(), vec![0.0; means.len()], 0);
    for index in spread(samples.count(), SAMPLES) {
        let reached = session.run(&samples.get(index)?)?.remove(0);
        for (values, channel) in reached.to_f32().chunks(run.max(1)).zip((0..means.len()).cycle()) {
            squares[channel] += values.iter().map(|value| (value - means[channel]).powi(2)).sum::<f32>();
        }
        count += reached.elements() / means.len();
    }
    let alive = squares.iter().zip(variances.iter()).filter(|(_, variance)| **variance > 1e-10);
    let mut factors: Vec<f32> = alive.map(|(square, variance)| (square / count as f32 / variance).sqrt()).collect();
    factors.sort_by(f32::total_cmp);
    let how = match factors.get(factors.len() / 2) {
        Some(&factor) if factor > SUSPICIOUS_FACTOR => format!("{factor:.0} times larger"),
        Some(&factor) if factor < 1.0 / SUSPICIOUS_FACTOR && factor > 0.0 => {
            format!("{:.0} times smaller", 1.0 / factor)
        }
        _ => return Ok(None),
    };
    let warning = Warning::new(format!(
        "the samples look wrongly scaled: the first batch norm sees values about {how} than in training"
    ));
    Ok(Some(
        warning
            .listing([norm.trace.label()])
            .help("preprocess the samples as in training; for images, set --mean and --std"),
    ))
}
