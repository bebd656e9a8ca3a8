//! Inputs that were integers once, such as pixels, lie on evenly spaced values. A scale that falls in
//! with them adds no noise; min/max can put every one of them on a tie.

use quantize_graph::{Graph, Result, ValueId};

use super::{Range, Ranges};
use crate::Samples;
use crate::calibration::is_activation;
use crate::samples::some_of;

const SAMPLES: usize = 8;
const VALUES_PER_SAMPLE: usize = 8192;

/// The range that fits its lattice, for each input that has one.
pub(crate) fn input_ranges(
    graph: &Graph,
    ranges: &Ranges,
    samples: &dyn Samples,
    indices: &[usize],
) -> Result<Vec<(ValueId, Range)>> {
    let mut seen = vec![Vec::new(); graph.inputs().len()];
    for index in some_of(indices, SAMPLES) {
        for (seen, tensor) in seen.iter_mut().zip(samples.get(index)?) {
            seen.extend(tensor.to_f32().iter().step_by(tensor.elements().div_ceil(VALUES_PER_SAMPLE) | 1));
        }
    }
    let inputs =
        graph.inputs().iter().map(|port| port.value).zip(seen).filter(|(input, _)| is_activation(graph, *input));
    Ok(inputs.filter_map(|(input, seen)| Some((input, fit(seen, ranges.observed(input)?)?))).collect())
}

fn fit(mut values: Vec<f32>, observed: Range) -> Option<Range> {
    values.sort_by(f32::total_cmp);
    values.dedup();
    let gap = values.windows(2).map(|pair| pair[1] - pair[0]).reduce(f32::min).filter(|_| values.len() >= 16)?;
    let (first, span) = (values[0], values[values.len() - 1] - values[0]);
    let spacing = span / (span / gap).round();
    let off_lattice = |steps: f32| (steps - steps.round()).abs() > 0.02;
    let observed = observed.with_zero();
    if observed.width() / spacing > 255.1 || values.iter().any(|value| off_lattice((value - first) / spacing)) {
        return None;
    }
    let scale = match (first / spacing).rem_euclid(1.0) {
        offset if !off_lattice(offset) => spacing,
        // Zero lies midway between two values, as for (pixel − 127.5) / 127.5. A slightly wider step
        // rounds them all towards zero, so that neighbours stay one step apart.
        offset if !off_lattice(offset - 0.5) => spacing * 127.5 / 127.0,
        _ => return None,
    };
    let below = (-observed.min / scale - 0.1).ceil().max(0.0);
    let spare = ((255.0 - observed.width() / scale) / 2.0).floor().max(0.0) * below.min(1.0);
    Some(Range::new(-(below + spare) * scale, (255.0 - below - spare) * scale))
}

#[cfg(test)]
mod tests {
    use quantize_graph::DType;

    use super::*;

    fn levels(values: Vec<f32>) -> Vec<i32> {
        let (scale, zero) = fit(values.clone(), Range::of(&values)).unwrap().parameters(DType::I8, 0.0);
        values.iter().map(|value| (value / scale).round_ties_even() as i32 + zero).collect()
    }

    #[test]
    fn neighbouring_pixels_stay_one_step_apart() {
        let unit = levels((3..200).map(|pixel| pixel as f32 / 255.0).collect());
        assert_eq!(unit, (-125..72).collect::<Vec<_>>());
        let centred = levels((128..256).chain([0]).map(|pixel| (pixel as f32 - 127.5) / 127.5).collect());
        assert!(centred[..128].windows(2).all(|pair| pair[1] == pair[0] + 1), "{centred:?}");
    }
}
