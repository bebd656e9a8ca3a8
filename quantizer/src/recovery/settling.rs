//! Stops calibrating a slow model once more samples no longer move its ranges.

use itertools::Itertools;
use quantize_graph::{Graph, Result};

use crate::calibration::{Observed, Observer};
use crate::cost::{affordable_samples, is_quick};
use crate::{Effort, Partition, Progress, Settings};

/// The first round has at least so many times the samples that take a fraction of a second.
const PATIENCE: usize = 2;
/// Each further round adds so many samples, or half as many as there have been.
const ROUND: usize = 16;
/// A round may widen the mean tensor by so much, and the one that grows most by so much.
const SETTLED_GROWTH: [f32; 2] = [1.08, 2.0];

/// Adds fitting samples to `observed`, which is of the held-out ones, and gives all that it is then of. The most unusual
/// inputs come first, as they make the extremes.
pub(super) fn observe_until_settled(
    observed: &mut Observed,
    graph: &Graph,
    observer: &Observer<'_>,
    partition: &Partition<'_>,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<Vec<usize>> {
    let Partition { samples, held_out, most_unusual_first: order, .. } = partition;
    let takes_all = settings.effort == Effort::Best || is_quick(graph);
    let first = if takes_all { order.len() } else { (PATIENCE * affordable_samples(graph)).max(ROUND / 2) };
    let mut count = 0;
    while count < order.len() {
        let more = if count == 0 { first } else { ROUND.max(count / 2) };
        let round = &order[count..order.len().min(count + more)];
        let widened = observer.observe(*samples, round, progress)?.merged(observed);
        let is_settled = count > 0 && has_settled(observed, &widened);
        (*observed, count) = (widened, count + round.len());
        if is_settled {
            break;
        }
    }
    Ok(held_out.iter().chain(&order[..count]).copied().sorted().collect())
}

fn has_settled(before: &Observed, after: &Observed) -> bool {
    let widths = |observed: &Observed| observed.0.iter().flatten().map(|seen| seen.range().width()).collect_vec();
    let pairs = widths(before).into_iter().zip(widths(after));
    let growths = pairs.map(|(before, after)| if before < after { (after / before).ln() } else { 0.0 }).collect_vec();
    let [mean, most] = SETTLED_GROWTH.map(f32::ln);
    growths.iter().sum::<f32>() <= mean * growths.len() as f32 && growths.iter().all(|&growth| growth <= most)
}
