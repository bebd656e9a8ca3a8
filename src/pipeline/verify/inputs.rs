//! The inputs that the check runs on: a few of the user's samples, or else seeded ones.

use quantize_graph::{DType, Graph, Result, Tensor, TensorType};
use quantize_quantizer::{Samples, spread};

/// One tensor for each input of the graph.
pub(super) type Sample = Vec<Tensor>;

/// Four samples for a small graph, and two for a larger one.
fn count_for(graph: &Graph) -> usize {
    const SMALL_BYTES: usize = 32 << 20;
    let bytes: usize = graph.value_ids().map(|value| graph.ty(value).bytes()).sum();
    if bytes <= SMALL_BYTES { 4 } else { 2 }
}

pub(super) fn chosen(graph: &Graph, samples: &dyn Samples) -> Result<Vec<Sample>> {
    spread(samples.count(), count_for(graph)).into_iter().map(|index| samples.get(index)).collect()
}

/// What made-up integers hold. Nothing says which are valid, so these are tried in turn.
#[derive(Clone, Copy)]
pub(crate) enum Integers {
    /// Indices into any table of two rows or more, and masks.
    ZerosAndOnes,
    /// Divisors and lengths.
    Ones,
    Zeros,
}

impl Integers {
    pub const ALL: [Self; 3] = [Self::ZerosAndOnes, Self::Ones, Self::Zeros];
}

/// Floats are positive in every other sample, so that roots and logarithms are tested too.
pub(crate) fn seeded(graph: &Graph, integers: Integers) -> Vec<Sample> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut sample = |index: usize| {
        let least_float = if index.is_multiple_of(2) { 0.0 } else { -1.0 };
        graph.inputs().iter().map(|port| tensor(graph.ty(port.value), least_float, integers, &mut rng)).collect()
    };
    (0..count_for(graph)).map(&mut sample).collect()
}

fn tensor(ty: &TensorType, least_float: f64, integers: Integers, rng: &mut fastrand::Rng) -> Tensor {
    let elements = 0..ty.elements();
    if ty.dtype.is_float() {
        let values = elements.map(|_| least_float + (1.0 - least_float) * rng.f64());
        return Tensor::from_f64(ty.dtype, ty.shape.clone(), values);
    }
    let range = match integers {
        _ if ty.is_quantized() && ty.dtype != DType::U8 => -128..=127,
        // Bytes are usually pixels.
        Integers::ZerosAndOnes if ty.dtype == DType::U8 => 0..=255,
        Integers::ZerosAndOnes => 0..=1,
        Integers::Ones => 1..=1,
        Integers::Zeros => 0..=0,
    };
    Tensor::from_i64(ty.clone(), elements.map(|_| rng.i64(range.clone())))
}
