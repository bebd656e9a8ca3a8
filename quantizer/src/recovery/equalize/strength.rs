//! How far to equalize. A channel's gain is its headroom to a power between 0 and 1.
//!
//! More gain means less rounding of activations, but coarser weights in the layers that read them, and
//! more clipping on samples unlike those seen. Each connected part of the network takes the power at
//! which an estimate of the three together is least.

use std::collections::{BTreeMap, HashSet};

use quantize_graph::{Graph, Node};
use rayon::prelude::*;

use super::Room;
use super::classes::{LOCKED, absorbs_scales};
use crate::calibration::Observed;
use crate::recovery::layout::WeightLayout;
use crate::sets::Sets;

const POWERS: [f32; 6] = [0.0, 0.3, 0.5, 0.7, 0.85, 0.95];

/// A channel's range is taken to span this many standard deviations.
const DEVIATIONS: f32 = 12.0;

/// How many elements of a channel, in an average sample, overshoot as far as the worst that was seen.
const CLIPPING_RATE: f32 = 0.05;

/// By class.
pub(super) fn choose_gains(
    graph: &Graph,
    room: &Room<'_>,
    observed: &Observed,
    halves: &[Observed; 2],
    is_int8: impl Fn(&Node) -> bool,
) -> Vec<f32> {
    let classes = room.classes;
    let mut parts = Sets::new(classes.count());
    for value in graph.value_ids() {
        let mut free = classes.of(value).iter().filter(|&&class| class != LOCKED);
        free.next().into_iter().for_each(|&first| free.clone().for_each(|&class| _ = parts.join(first, class)));
    }
    let parts = parts.into_leaders();
    let [whole, first, second] =
        [observed, &halves[0], &halves[1]].map(|observed| revive(room.headroom(observed), &parts));

    // Parts that nothing rounds have nothing to gain, and would still clip at a RELU6's ceiling.
    let rounded = graph.nodes().filter(|node| is_int8(node)).flat_map(|node| node.inputs.iter().chain(&node.outputs));
    let rounded: HashSet<_> = rounded.flat_map(|&value| classes.of(value)).map(|&class| parts[class]).collect();
    let part_of =
        |layer: &Node| classes.of(layer.input(0)).iter().find(|&&class| class != LOCKED).map(|&class| parts[class]);
    let readers: Vec<_> = graph
        .nodes()
        .filter(|node| absorbs_scales(graph, node))
        .filter_map(|layer| Some((part_of(layer).filter(|part| rounded.contains(part))?, layer)))
        .collect();
    let noises: Vec<_> = readers
        .par_iter()
        .map(|(_, layer)| noise(room, layer, (observed, &whole), [(&halves[0], &second), (&halves[1], &first)]))
        .collect();
    let mut totals: BTreeMap<usize, [f32; POWERS.len()]> = BTreeMap::new();
    for ((part, _), noise) in readers.iter().zip(noises) {
        totals.entry(*part).or_default().iter_mut().zip(noise).for_each(|(total, noise)| *total += noise);
    }
    let quietest = |totals: &[f32; POWERS.len()]| {
        POWERS.into_iter().zip(totals).min_by(|a, b| a.1.total_cmp(b.1)).map_or(0.0, |(power, _)| power)
    };
    let powers: BTreeMap<_, _> = totals.iter().map(|(part, totals)| (*part, quietest(totals))).collect();
    whole.iter().zip(&parts).map(|(headroom, part)| headroom.powf(powers.get(part).copied().unwrap_or(0.0))).collect()
}

/// Gives dead channels the median headroom of their part. Left alone, their weights would dwarf the others'.
fn revive(mut headroom: Vec<f32>, parts: &[usize]) -> Vec<f32> {
    let mut alive: BTreeMap<usize, Vec<f32>> = BTreeMap::new();
    for (room, part) in headroom.iter().zip(parts).filter(|(room, _)| room.is_finite()) {
        alive.entry(*part).or_default().push(*room);
    }
    alive.values_mut().for_each(|rooms| rooms.sort_by(f32::total_cmp));
    for (room, part) in headroom.iter_mut().zip(parts).filter(|(room, _)| room.is_infinite()) {
        *room = alive.get(part).map_or(1.0, |rooms| rooms[rooms.len() / 2]);
    }
    headroom
}

/// For each power, the noise in the output of `layer` as a share of its signal. `crossed` pairs each
/// half of the samples with the headroom that the other half suggests.
fn noise(
    room: &Room<'_>,
    layer: &Node,
    (observed, headroom): (&Observed, &[f32]),
    crossed: [(&Observed, &Vec<f32>); 2],
) -> [f32; POWERS.len()] {
    let (graph, x) = (room.graph, layer.input(0));
    let (classes, whole, layout) = (room.classes.of(x), room.shared[x.index()], WeightLayout::of(graph, layer));
    let weights = graph.constant(layer.input(1)).map(|weights| weights.to_f32()).unwrap_or_default();
    let variances: Vec<_> =
        room.channels(x, observed).map(|range| ((range.max - range.min) / DEVIATIONS).powi(2)).collect();
    let gains = POWERS.map(|power| classes.iter().map(|&class| headroom[class].powf(power)).collect::<Vec<_>>());

    // How much each input channel matters, and the noise of rounding the weights.
    let (mut influence, mut of_weights) = (vec![0.0; classes.len()], [0.0; POWERS.len()]);
    let mut largest = vec![0.0f32; layout.inputs];
    for output in 0..layout.outputs {
        let inputs = layout.first_input(output)..layout.first_input(output) + layout.inputs;
        largest.fill(0.0);
        for tap in 0..layout.taps {
            let row = &weights[layout.index(output, tap, 0)..][..layout.inputs];
            for ((weight, largest), influence) in row.iter().zip(&mut largest).zip(&mut influence[inputs.clone()]) {
                (*largest, *influence) = (largest.max(weight.abs()), *influence + weight * weight);
            }
        }
        for (noise, gains) in of_weights.iter_mut().zip(&gains) {
            let channels = largest.iter().zip(&gains[inputs.clone()]).zip(&variances[inputs.clone()]);
            let (peak, energy) = channels.fold((0.0f32, 0.0), |(peak, energy), ((weight, gain), variance)| {
                (peak.max(weight / gain), energy + variance * gain * gain)
            });
            *noise += (peak / 127.0).powi(2) / 12.0 * energy * layout.taps as f32;
        }
    }

    let signal: f32 = influence.iter().zip(&variances).map(|(influence, variance)| influence * variance).sum();
    let rounding = (whole.width() / 255.0).powi(2) / 12.0;
    let clipping_weight = CLIPPING_RATE / (graph.ty(x).elements() / classes.len()) as f32;
    std::array::from_fn(|choice| {
        let of_activations: f32 =
            influence.iter().zip(&gains[choice]).map(|(influence, gain)| influence * rounding / (gain * gain)).sum();
        let clipped = |(observed, headroom): (&Observed, &Vec<f32>)| {
            let excess = room.channels(x, observed).zip(classes).map(|(range, &class)| {
                let limits = whole.scaled(headroom[class].powf(-POWERS[choice]));
                (range.max - limits.max).max(limits.min - range.min).max(0.0)
            });
            excess.zip(&influence).map(|(excess, influence)| influence * excess * excess).sum::<f32>()
        };
        let of_clipping = clipping_weight * (clipped(crossed[0]) + clipped(crossed[1]));
        (of_activations + of_weights[choice] + of_clipping) / signal.max(f32::MIN_POSITIVE)
    })
}
