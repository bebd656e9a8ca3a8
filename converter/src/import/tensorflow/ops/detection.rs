//! The ends of detectors, and other ops that select by values.

use itertools::Itertools;
use quantize_graph::{Binary, Build, DType, Error, Op, PadMode, Reduction, Result, Tensor, ValueId};
use quantize_schemas::tensorflow::NodeDef;

use super::Translate::{Many, One};
use super::{Node, Ops, dimensions, known_extent, known_size, single};
use crate::import::builder::Builder;
use crate::import::compose::{self, Survivors, entry, select, stack};
use crate::import::tensorflow::attributes::Attributes;
use crate::tflite::detection::DetectionOptions;

pub(super) const OPS: Ops = &[
    ("TFLite_Detection_PostProcess", Many(|b, node| post_process(b, node, &node.operands))),
    ("NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5", Many(suppress)),
    ("CombinedNonMaxSuppression", Many(suppress_by_class)),
    ("CropAndResize", One(crop_and_resize)),
    ("Where", One(|b, node| compose::indices_of_truths(b, node.x()?))),
];

pub(in crate::import::tensorflow) fn post_process(
    b: &mut Builder,
    options: &NodeDef,
    operands: &[ValueId],
) -> Result<Vec<ValueId>> {
    let count = |name| options.required::<usize>(name).map(|count| count.min(i32::MAX as usize) as u32);
    let options = DetectionOptions {
        num_classes: count("num_classes")?,
        max_detections: count("max_detections")?,
        max_classes_per_detection: count("max_classes_per_detection")?,
        detections_per_class: count("detections_per_class").ok(),
        use_regular_nms: options.optional("use_regular_nms")?,
        nms_score_threshold: options.required("nms_score_threshold")?,
        nms_iou_threshold: options.required("nms_iou_threshold")?,
        y_scale: options.required("y_scale")?,
        x_scale: options.required("x_scale")?,
        h_scale: options.required("h_scale")?,
        w_scale: options.required("w_scale")?,
    };
    b.add_multi(Op::Detect(options.meaning()?), operands)
}

fn suppress(b: &mut Builder, node: &Node<'_>) -> Result<Vec<ValueId>> {
    let [boxes, scores, count, overlap] = node.operands()?;
    let least = node.operands.get(4).copied().unwrap_or_else(|| b.literal(Tensor::scalar(f32::MIN)));
    if node
        .operands
        .get(5)
        .map(|&sigma| single(b, sigma, "sigma"))
        .transpose()?
        .is_some_and(|it| it.splat() != Some(0.0))
    {
        return Err(Error::unsupported("soft suppression is not supported"));
    }
    let (count, is_padded) = (known_size(b, count, "count")?, node.flag("pad_to_max_output_size")?);
    let count = if is_padded { count } else { count.min(b.type_of(scores).elements()) };
    let kept = Survivors::of_boxes(b, [boxes, scores], count, [overlap, least])?;
    let places = if is_padded { kept.places } else { kept.exactly(b, kept.count)? };
    if node.op != "NonMaxSuppressionV5" {
        return Ok(vec![places, kept.count]);
    }
    let scores = if is_padded { kept.rows_of(b, scores)? } else { compose::take(b, scores, 0, places)? };
    Ok(vec![places, scores, kept.count])
}

/// Boxes, scores, classes and their number, for each image.
fn suppress_by_class(b: &mut Builder, node: &Node<'_>) -> Result<Vec<ValueId>> {
    let [boxes, scores, per_class, total, overlap, least] = node.operands()?;
    let ([batch, count, sets, _], [_, _, classes]) = (dimensions(b, boxes)?, dimensions(b, scores)?);
    let (per_class, total) = (known_size(b, per_class, "count")?, known_size(b, total, "count")?);
    let total = if node.flag("pad_per_class")? { total.min(per_class.saturating_mul(classes)) } else { total };
    compose::check_parts(batch.saturating_mul(classes))?;
    let (boxes, scores) = (b.transpose(boxes, &[0, 2, 1, 3])?, b.transpose(scores, &[0, 2, 1])?);
    let mut results = vec![Vec::new(); 4];
    for image in 0..batch {
        let (boxes, scores, mut found) = (entry(b, boxes, image)?, entry(b, scores, image)?, vec![Vec::new(); 3]);
        for class in 0..classes {
            let (boxes, scores) = (entry(b, boxes, if sets == 1 { 0 } else { class })?, entry(b, scores, class)?);
            let kept = Survivors::of_boxes(b, [boxes, scores], per_class.min(count), [overlap, least])?;
            found[0].push(compose::take(b, boxes, 0, kept.places)?);
            found[1].push(compose::take(b, scores, 0, kept.places)?);
            found[2].push(kept.are_meant(b)?);
        }
        let [boxes, scores, are_meant] = [b.concat(&found[0], 0)?, b.concat(&found[1], 0)?, b.concat(&found[2], 0)?];
        let boxes = if node.or("clip_boxes", true)? { b.clamp(boxes, 0.0, 1.0)? } else { boxes };
        let numbers = (0..classes).flat_map(|class| vec![class as f32; per_class.min(count)]).collect_vec();
        let (taken, numbers) = (total.min(numbers.len()), b.literal(Tensor::vector(numbers)));
        let least = b.binary_number(Binary::Maximum, least, f32::MIN.into())?;
        let ranked = select(b, are_meant, scores, least)?;
        let meant = b.cast(are_meant, DType::I32).and_then(|ones| b.reduce(Reduction::Sum, ones, &[0], false))?;
        let best = Survivors {
            places: b.add_multi(Op::TopK { k: taken }, &[ranked])?[1],
            count: b.binary_number(Binary::Minimum, meant, taken as f64)?,
        };
        for (result, table) in results.iter_mut().zip([boxes, scores, numbers]) {
            let amounts = [[0, total - taken], [0; 2]];
            result.push(
                best.rows_of(b, table)
                    .and_then(|rows| b.pad(rows, &amounts[..b.rank_of(rows)], PadMode::Constant(0.0)))?,
            );
        }
        results[3].push(best.count);
    }
    results.iter().map(|parts| stack(b, parts, 0)).collect()
}

fn crop_and_resize(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [image, boxes, images, size] = node.operands()?;
    let size = known_extent(b, size)?;
    let interpolates = node.choice("method", &[("bilinear", true), ("nearest", false)])?;
    compose::crop_and_resize(b, image, [boxes, images], size, interpolates, node.or("extrapolation_value", 0.0)?)
}
