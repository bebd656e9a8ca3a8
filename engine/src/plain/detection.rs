//! Non-max suppression, alone and as the end of an SSD.

use itertools::{Itertools, izip};
use quantize_graph::{Detection, Tensor, TensorType};

/// Two opposite corners, each as y and x.
type Corners = [f32; 4];

/// The area that two boxes share, over the one that they cover.
fn overlap(a: &Corners, b: &Corners) -> f32 {
    let ordered = |it: &Corners| [it[0].min(it[2]), it[1].min(it[3]), it[0].max(it[2]), it[1].max(it[3])];
    let area = |[top, left, bottom, right]: Corners| (bottom - top).max(0.0) * (right - left).max(0.0);
    let (a, b) = (ordered(a), ordered(b));
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    if area(a) > 0.0 && area(b) > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

/// Of the boxes whose scores `count`, up to `most` that no better one `hides` by their overlap, best first.
fn survivors(
    boxes: &[Corners],
    scores: &[f32],
    most: usize,
    counts: impl Fn(f32) -> bool,
    hides: impl Fn(f32) -> bool,
) -> Vec<usize> {
    let mut kept: Vec<usize> = Vec::new();
    for place in best_first(scores).filter(|&place| counts(scores[place])) {
        if kept.len() < most && !kept.iter().any(|&better| hides(overlap(&boxes[better], &boxes[place]))) {
            kept.push(place);
        }
    }
    kept
}

fn best_first(scores: &[f32]) -> impl Iterator<Item = usize> {
    (0..scores.len()).sorted_by(|&a, &b| scores[b].total_cmp(&scores[a]))
}

pub(super) fn suppress(inputs: &[&Tensor], count: usize) -> Vec<Tensor> {
    let [boxes, scores, least_overlap, score_to_exceed] = [0, 1, 2, 3].map(|place| inputs[place].to_f32());
    let kept =
        survivors(boxes.as_chunks().0, &scores, count, |score| score > score_to_exceed[0], |it| it >= least_overlap[0]);
    let places = kept.iter().map(|&place| place as i32).pad_using(count, |_| 0).collect();
    vec![Tensor::vector(places), Tensor::scalar(kept.len() as i32)]
}

pub(super) fn detect(inputs: &[&Tensor], detection: &Detection, outputs: &[&TensorType]) -> Vec<Tensor> {
    let &Detection { classes, max_detections, classes_per_detection, least_score, most_overlap, .. } = detection;
    let (boxes, all_scores, width) = (decoded(inputs, detection.scales), inputs[1].to_f32(), inputs[1].shape()[2]);
    let scores = all_scores.chunks(width).map(|row| &row[width - classes..]).collect_vec();
    let kept =
        |scores: Vec<f32>, most| survivors(&boxes, &scores, most, |it| it >= least_score, |it| it > most_overlap);
    let (found, count) = match detection.per_class {
        Some(most) => {
            let of_class = |class: usize| {
                kept(scores.iter().map(|row| row[class]).collect(), most).into_iter().map(move |place| (place, class))
            };
            let all = (0..classes).flat_map(of_class).sorted_by(|a, b| scores[b.0][b.1].total_cmp(&scores[a.0][a.1]));
            let found = all.take(max_detections).collect_vec();
            (found.clone(), found.len())
        }
        None => {
            let places =
                kept(scores.iter().map(|row| row.iter().copied().fold(f32::MIN, f32::max)).collect(), max_detections);
            let best_classes =
                |&place: &usize| best_first(scores[place]).take(classes_per_detection).map(move |class| (place, class));
            (places.iter().flat_map(best_classes).collect(), places.len())
        }
    };
    let values: [Vec<f32>; 4] = [
        found.iter().flat_map(|&(place, _)| boxes[place]).collect(),
        found.iter().map(|&(_, class)| class as f32).collect(),
        found.iter().map(|&(place, class)| scores[place][class]).collect(),
        vec![count as f32],
    ];
    let padded = |(values, ty): (Vec<f32>, &&TensorType)| {
        Tensor::new(ty.shape.clone(), values.into_iter().pad_using(ty.elements(), |_| 0.0).collect())
    };
    values.into_iter().zip(outputs).map(padded).collect()
}

/// Boxes and anchors are a centre and a size.
fn decoded(inputs: &[&Tensor], scales: [f32; 4]) -> Vec<Corners> {
    let corners = |(code, anchor): (&[f32], &[f32])| {
        let [y, x] = [0, 1].map(|axis| code[axis] / scales[axis] * anchor[axis + 2] + anchor[axis]);
        let [down, across] = [2, 3].map(|axis| 0.5 * (code[axis] / scales[axis]).exp() * anchor[axis]);
        [y - down, x - across, y + down, x + across]
    };
    izip!(inputs[0].to_f32().chunks(inputs[0].shape()[2]), inputs[2].to_f32().chunks(4)).map(corners).collect()
}
