//! How long each op takes on each target, in each precision.
//!
//! The rates were measured on chains of one op: in LiteRT on one AVX2 core, in TFLite Micro's portable kernels on the same
//! core, and by Vela's estimate for a U55 of 128 multipliers. Other devices have other rates, but rank ops much alike.

use quantize_graph::{DType, Graph, Node, Op, Pool};

use crate::profile::Runtime;
use crate::{Precision, Profile};

/// XNNPACK has quick depthwise kernels for up to so many taps.
const MOST_QUICK_TAPS: usize = 25;
/// A board has vendors' kernels for integers, and often no floating-point unit. The portable kernels show neither.
const FLOATS_ON_A_BOARD: f64 = 4.0;
/// How many times slower than that core the processor beside an NPU is taken to be.
const PROCESSOR_BESIDE_NPU: f64 = 20.0;

/// Nanoseconds for int8, int16 and float.
type Rate = [f64; 3];

/// The first five are for a multiply-add, and the others for an element, or for one under a pool's window.
struct Rates {
    dense: Rate,
    convolution: Rate,
    depthwise: Rate,
    large_depthwise: Rate,
    matrices: Rate,
    /// Rescaling a layer's result.
    result: Rate,
    arithmetic: Rate,
    curve: Rate,
    softmax: Rate,
    max_pool: Rate,
    average_pool: Rate,
    reduction: Rate,
    resize: Rate,
    copy: Rate,
    /// From another type, to this one or from it.
    conversion: Rate,
    /// Each byte of a layer's weights takes at least this long to read.
    weight_byte: f64,
}

#[rustfmt::skip]
const LITERT: Rates = Rates {
    dense: [0.020, 0.43, 0.021], convolution: [0.023, 0.60, 0.021], matrices: [0.025, 0.60, 0.023],
    depthwise: [0.065, 1.3, 0.063], large_depthwise: [2.4, 1.5, 0.53], result: [0.3, 9.0, 0.15],
    arithmetic: [0.17, 4.0, 0.12], curve: [0.2, 2.0, 0.37], softmax: [2.4, 6.5, 0.6],
    max_pool: [0.026, 1.6, 0.07], average_pool: [0.54, 1.8, 0.05], reduction: [0.05, 5.0, 0.05],
    resize: [0.28, 0.37, 0.28], copy: [0.05, 0.3, 0.12], conversion: [0.08, 1.0, 0.0], weight_byte: 0.021,
};

#[rustfmt::skip]
const MICRO: Rates = Rates {
    dense: [0.78, 0.80, 0.83], convolution: [0.92, 0.92, 1.1], matrices: [0.95, 0.97, 0.92],
    depthwise: [2.5, 1.7, 1.6], large_depthwise: [2.5, 1.7, 1.6], result: [9.0, 10.0, 5.0],
    arithmetic: [7.0, 7.0, 1.5], curve: [55.0, 2.4, 3.7], softmax: [59.0, 7.8, 5.1],
    max_pool: [1.3, 1.0, 0.8], average_pool: [1.2, 0.8, 0.7], reduction: [5.0, 4.0, 4.0],
    resize: [3.2, 2.4, 2.0], copy: [0.6, 0.6, 0.5], conversion: [3.0, 3.0, 0.0], weight_byte: 0.0,
};

/// It has no floats.
#[rustfmt::skip]
const NPU: Rates = Rates {
    dense: [0.016, 0.031, 0.0], convolution: [0.016, 0.031, 0.0], matrices: [0.03, 0.06, 0.0],
    depthwise: [0.12, 0.28, 0.0], large_depthwise: [0.12, 0.28, 0.0], result: [0.4, 0.5, 0.0],
    arithmetic: [1.5, 2.0, 0.0], curve: [1.0, 1.5, 0.0], softmax: [29.0, 37.0, 0.0],
    max_pool: [0.12, 0.25, 0.0], average_pool: [0.12, 0.25, 0.0], reduction: [3.0, 4.5, 0.0],
    resize: [1.0, 2.0, 0.0], copy: [0.5, 1.0, 0.0], conversion: [1.0, 1.5, 0.0], weight_byte: 1.87,
};

impl Profile {
    /// What `node` takes in `precision`, whatever its types are now.
    pub fn nanoseconds(self, graph: &Graph, node: &Node, precision: Precision) -> f64 {
        let (rates, column, factor) = self.rates(precision);
        let (work, made) =
            (graph.work(node), node.outputs.iter().map(|&it| graph.ty(it).elements() as f64).sum::<f64>());
        let layer = |rate: Rate| {
            let weight_bytes =
                graph.constant(node.input(1)).map_or(0, |it| it.elements() * bytes_at_run_time(precision));
            let products = work.multiply_adds as f64 * rate[column];
            products.max(weight_bytes as f64 * rates.weight_byte) + made * rates.result[column]
        };
        let each = |rate: Rate| rate[column] * made.max(work.others as f64).max(work.multiply_adds as f64);
        let time = match node.op {
            Op::FullyConnected { .. } | Op::Lstm { .. } => layer(rates.dense),
            Op::Conv2d { .. } | Op::TransposeConv { .. } => layer(rates.convolution),
            Op::DepthwiseConv2d { .. } if work.multiply_adds as f64 > made * MOST_QUICK_TAPS as f64 => {
                layer(rates.large_depthwise)
            }
            Op::DepthwiseConv2d { .. } => layer(rates.depthwise),
            Op::BatchMatMul { .. } => layer(rates.matrices),
            Op::Softmax { .. } | Op::LogSoftmax | Op::L2Normalize => rates.softmax[column] * made,
            Op::Pool { kind: Pool::Max, .. } => each(rates.max_pool),
            Op::Pool { kind: Pool::Average, .. } => each(rates.average_pool),
            Op::Reduce { .. } => each(rates.reduction),
            Op::Resize { .. } => each(rates.resize),
            Op::Unary(_) => each(rates.curve),
            Op::Reshape { .. } => 0.0,
            _ if node.op.only_moves() || node.op.steers() => each(rates.copy),
            _ => each(rates.arithmetic),
        };
        time * factor
    }

    /// What it takes to hand so many `elements` from an op of one precision to an op of another.
    pub fn conversion_nanoseconds(self, elements: usize, between: [Precision; 2]) -> f64 {
        let [from, to] = between.map(|precision| {
            let (rates, column, factor) = self.rates(precision);
            (column, rates.conversion[column] * factor)
        });
        if from.0 == to.0 { 0.0 } else { elements as f64 * from.1.max(to.1) }
    }

    /// What one run of a graph whose types are final takes, on the device that the rates were measured on. There is none
    /// for the GPU.
    pub fn milliseconds(self, graph: &Graph) -> Option<f64> {
        let precision_of = |value| match graph.ty(value) {
            ty if !ty.is_quantized() => Precision::Float32,
            ty if ty.dtype == DType::I16 => Precision::Int16,
            _ => Precision::Int8,
        };
        let time = |node: &Node| {
            let data = node.input(node.op.data_operands(node.inputs.len()).start);
            match (&node.op, precision_of(data)) {
                // It runs once, as the model loads.
                (Op::Dequantize, _) if graph.constant(data).is_some() => 0.0,
                (Op::Quantize | Op::Dequantize, from) => {
                    let to = Some(precision_of(node.output())).filter(|&to| to != from).unwrap_or(Precision::Float32);
                    self.conversion_nanoseconds(graph.ty(data).elements(), [from, to])
                }
                (op, Precision::Float32) if op.weight_axis().is_some() && graph.ty(node.input(1)).is_quantized() => {
                    self.nanoseconds(graph, node, Precision::Dynamic)
                }
                (_, precision) => self.nanoseconds(graph, node, precision),
            }
        };
        let total: f64 = graph.nodes().zip(graph.repeats()).map(|(node, repeats)| time(node) * repeats as f64).sum();
        (!self.gpu).then_some(total / 1e6)
    }

    /// The table, its column, and what to multiply by.
    fn rates(self, precision: Precision) -> (&'static Rates, usize, f64) {
        let column = match precision {
            Precision::Int8 => 0,
            Precision::Int16 => 1,
            Precision::Dynamic | Precision::WeightOnly | Precision::Float16 | Precision::Float32 => 2,
        };
        match (self.runtime, self.npu, precision.integer_type()) {
            (Runtime::LiteRt, ..) => (&LITERT, column, 1.0),
            (Runtime::Micro, None, Some(_)) => (&MICRO, column, 1.0),
            (Runtime::Micro, None, None) => (&MICRO, column, FLOATS_ON_A_BOARD),
            (Runtime::Micro, Some(_), Some(_)) => (&NPU, column, 1.0),
            (Runtime::Micro, Some(_), None) => (&MICRO, column, FLOATS_ON_A_BOARD * PROCESSOR_BESIDE_NPU),
        }
    }
}

/// Of one weight. Those that are only stored narrow are widened as the model loads.
fn bytes_at_run_time(precision: Precision) -> usize {
    if precision <= Precision::Dynamic { 1 } else { 4 }
}
