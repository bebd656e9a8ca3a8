//! Outputs whose errors are known, so that each figure can be worked out by hand.

use quantize_graph::TensorType;

use super::*;

const SAMPLES: usize = 40;

/// The figure of a model whose only output is `wanted(sample)` in the source, and `got(sample)` after conversion.
fn figure_of(wanted: impl Fn(usize) -> Vec<f32>, got: impl Fn(usize) -> Vec<f32>) -> Figure {
    let mut graph = Graph::new();
    let x = graph.add_input("x", TensorType::f32([1, wanted(0).len()])).unwrap();
    graph.add_output("y", x);
    let measure = Measure::new(&graph, SAMPLES, 1).unwrap();
    let read = |values: Vec<f32>| measure.read(&[Tensor::new([1, values.len()], values)]);
    let (wanted, got) = ((0..SAMPLES).map(wanted).map(read), (0..SAMPLES).map(got).map(read));
    measure.figures(&wanted.collect_vec(), &got.collect_vec()).remove(0)
}

/// −1 and 1 in turn.
fn swing(sample: usize) -> f32 {
    if sample.is_multiple_of(2) { -1.0 } else { 1.0 }
}

fn assert_figure(figure: &Figure, decibels: f64, fault: Fault) {
    assert!((figure.decibels - decibels).abs() < 0.2 && figure.fault == fault, "{figure:?}");
}

#[test]
fn a_plain_output_has_its_plain_sqnr() {
    assert_figure(&figure_of(|n| vec![swing(n)], |n| vec![swing(n) + 0.1]), 20.0, Fault::Noise);
}

#[test]
fn a_large_offset_is_no_signal() {
    assert_figure(&figure_of(|n| vec![1000.0 + swing(n)], |n| vec![1000.5 + swing(n)]), 6.1, Fault::Offset);
}

#[test]
fn a_constant_is_ruin_only_where_the_source_varies() {
    assert_figure(&figure_of(|n| vec![1000.0 + swing(n)], |_| vec![1000.0]), 0.0, Fault::Constant);
    assert_figure(&figure_of(|_| vec![1000.0], |_| vec![1001.0]), 60.0, Fault::Noise);
}

#[test]
fn a_faint_channel_is_judged_apart() {
    let figure = figure_of(|n| vec![500.0 * swing(n), swing(n)], |n| vec![500.0 * swing(n), 0.5 * swing(n)]);
    assert_figure(&figure, 6.0, Fault::Noise);
    assert_eq!(figure.part.as_deref(), Some("channel 1"));
}

#[test]
fn two_huge_samples_do_not_speak_for_the_rest() {
    let wanted = |n: usize| swing(n) * if n < 2 { 1000.0 } else { 1.0 };
    assert_figure(&figure_of(|n| vec![wanted(n)], |n| vec![wanted(n) + 1.0]), 3.0, Fault::MedianSample);
}

#[test]
fn one_new_nan_is_ruin() {
    let figure = figure_of(|n| vec![swing(n)], |n| vec![if n == 7 { f32::NAN } else { swing(n) }]);
    assert_figure(&figure, -BEST_DECIBELS, Fault::NotANumber);
}
