//! Convolutions, transposed convolutions and dense layers, as products.

use std::borrow::Cow;
use std::convert::identity;
use std::marker::PhantomData;

use itertools::iproduct;
use quantize_graph::{Activation, DType, Op, Padding, Result, TensorType, Window};

use super::panels::Panels;
use super::product::Product;
use super::staging::{Staging, pad_runs};
use crate::buffer::{Buffer, cast, cast_mut, with_scratch};
use crate::kernel::{Operand, Task};
use crate::simd::{Processor, Word};
use crate::walk::{Walk, dense_steps, four};

/// An enormous dilation pads more than this many terms, and an enormous stride makes more products.
const MAX_PADDING: usize = 1 << 26;
const MAX_PRODUCTS: usize = 1 << 14;

/// One product for each group, and for each phase of a transposed convolution.
pub(crate) struct Convolution<W> {
    processor: Processor,
    staging: Staging,
    products: Vec<(Product, Buffer)>,
    word: PhantomData<W>,
}

/// Along one axis, the output pixels that use the same taps.
struct Phase {
    first: usize,
    count: usize,
    /// From one of these pixels to the next, in the input and in the output.
    steps: [usize; 2],
    /// Each tap's index in the kernel, and the padded input pixel that it reads for the first output.
    taps: Vec<(usize, usize)>,
}

impl<W: Word> Convolution<W> {
    pub fn new(task: &Task, weights: &[W::Term], bias: &[W], bounds: (f32, f32)) -> Result<Option<Self>> {
        let (window, [x, kernel, output]) = as_images(task);
        let ([filters, rows, columns, depth], groups) = (kernel, x[3] / kernel[3]);
        let is_transposed = matches!(task.op, Op::TransposeConv { .. });
        if is_transposed && window.stride[0] * window.stride[1] > MAX_PRODUCTS {
            return Ok(None);
        }
        let padded_image = if is_transposed { output } else { x };
        let padding = window.amounts([padded_image[1], padded_image[2]], [rows, columns]);
        let [(vertical, row_phases), (horizontal, column_phases)] = [0, 1].map(|axis| {
            let sizes = [x, kernel, output].map(|shape| shape[axis + 1]);
            match is_transposed {
                true => transposed_phases(sizes, window.stride[axis], padding[axis][0]),
                false => (padding[axis], vec![forward_phase(sizes, window.stride[axis], window.dilation[axis])]),
            }
        });
        let padded_depth = depth.next_multiple_of(W::TERMS);
        let staging = Staging { shape: x, margins: [vertical, horizontal], depth, padded_depth };
        if staging.terms() > MAX_PADDING + 4 * task.input(0).elements() {
            return Ok(None);
        }

        let (words, units) = (padded_depth / W::TERMS, filters / groups);
        let [batch, height, width, _] = staging.padded_shape();
        let steps = [[batch, height, width, groups * words], output].map(|shape| dense_steps(&shape));
        let weights = as_words::<W>(weights, depth);
        let mut products = Vec::new();
        for (down, across, group) in iproduct!(&row_phases, &column_phases, 0..groups) {
            let taps: Vec<_> = iproduct!(&down.taps, &across.taps).collect();
            let offsets = taps.iter().map(|((_, y), (_, x))| (y * width + x) * groups * words).collect();
            let mut filters = Cow::Borrowed(&weights[group * units * rows * columns * words..]);
            if is_transposed {
                let kept = iproduct!(0..units, &taps).flat_map(|(unit, ((row, _), (column, _)))| {
                    &weights[((unit * rows + row) * columns + column) * words..][..words]
                });
                filters = kept.copied().collect();
            }
            let start = [group * words, (down.first * output[2] + across.first) * output[3] + group * units];
            let [from, to] = [0, 1].map(|side| {
                [
                    steps[side][0],
                    steps[side][1] * down.steps[side] as isize,
                    steps[side][2] * across.steps[side] as isize,
                ]
            });
            let pixels = Walk::new(&[batch, down.count, across.count], start, [&from, &to]);
            let panels = Panels::new(task.processor, pixels.count(), taps.len() * words, units);
            let mut packed = Buffer::zeroed(panels.words() * size_of::<W>())?;
            panels.pack(&filters, &bias[group * units..], cast_mut(packed.bytes_mut()));
            let (offsets, run) = join_neighbours(offsets, words);
            products.push((Product::new(pixels, offsets, run, bounds, panels), packed));
        }
        Ok(Some(Self { processor: task.processor, staging, products, word: PhantomData }))
    }

    pub fn reads_in_place(&self) -> bool {
        self.staging.is_dense()
    }

    pub fn run<T: Copy>(&self, x: &[T], convert: impl Fn(T) -> W::Term + Copy, output: &mut [W]) -> Result<()> {
        with_scratch(self.staging.terms() / W::TERMS, |staged: &mut [W]| {
            self.staging.fill(self.processor, x, convert, W::Term::default(), bytemuck::cast_slice_mut(staged));
            self.run_staged(staged, output);
            Ok(())
        })
    }

    pub fn run_staged(&self, staged: &[W], output: &mut [W]) {
        for (product, packed) in &self.products {
            product.run(staged, cast(packed.as_ref()), output);
        }
    }
}

/// An int8 convolution or dense layer on a processor with dot products, which take four bytes to a word. It is planned as
/// one of half the depth, whose terms are pairs of bytes.
pub(crate) struct ByteConvolution {
    halved: Convolution<i32>,
    /// Two bytes each: what turns levels into terms, and the term of the zero point.
    flip: i16,
    zero: i16,
}

impl ByteConvolution {
    /// `zero` is the input's zero point, and the weights have none. Gives nothing if the processor or the shapes do not suit.
    pub fn new(task: &Task, weights: &[i8], bias: &[i32], zero: i32) -> Result<Option<Self>> {
        let is_forward = matches!(task.op, Op::Conv2d { .. } | Op::FullyConnected { .. });
        let depths = [0, 1].map(|operand| task.input(operand).shape.last().copied().unwrap_or(1));
        if !is_forward || depths[0] != depths[1] || !depths[0].is_multiple_of(2) {
            return Ok(None);
        }
        let Some(offset) = task.processor.fitting(bias.len()).byte_offset() else { return Ok(None) };
        let [x, kernel] = [0, 1].map(|operand| {
            let shape = &task.input(operand).shape;
            TensorType::new(DType::I16, [&shape[..shape.len() - 1], &[depths[0] / 2]].concat())
        });
        let halved = Task { inputs: &[Operand::Variable(&x), Operand::Variable(&kernel)], ..*task };
        // Each term is too large by the zero point's, so the bias takes that off again.
        let corrected = |(row, bias): (&[i8], &i32)| {
            let total = row.iter().fold(0, |total: i32, &weight| total.wrapping_add(weight.into()));
            bias.wrapping_sub(total.wrapping_mul(zero + offset))
        };
        let bias: Vec<_> = weights.chunks(weights.len() / bias.len()).zip(bias).map(corrected).collect();
        let pairs: Vec<i16> = bytemuck::pod_collect_to_vec(weights);
        let [flip, zero] = [offset, zero + offset].map(|byte| i16::from_ne_bytes([byte as u8; 2]));
        let bounds = Activation::None.bounds();
        Ok(Convolution::new(&halved, &pairs, &bias, bounds)?.map(|halved| Self { halved, flip, zero }))
    }

    pub fn run(&self, x: &[u8], sums: &mut [i32]) -> Result<()> {
        let Convolution { processor, staging, products, .. } = &self.halved;
        let (flip, pairs) = (self.flip, x.as_chunks::<2>().0);
        with_scratch(staging.terms() / 2, |staged: &mut [i32]| {
            let term = move |pair| i16::from_ne_bytes(pair) ^ flip;
            staging.fill(*processor, pairs, term, self.zero, bytemuck::cast_slice_mut(staged));
            products
                .iter()
                .for_each(|(product, packed)| product.run_on::<i32, true>(staged, cast(packed.as_ref()), sums));
            Ok(())
        })
    }
}

/// The window, and the shapes of input, weights and output. A dense layer is a convolution of one pixel.
fn as_images(task: &Task) -> (Window, [[usize; 4]; 3]) {
    let types = [task.input(0), task.input(1), task.output()];
    match task.op {
        Op::Conv2d { window, .. } | Op::TransposeConv { window, .. } => (*window, types.map(|ty| four(&ty.shape))),
        _ => {
            let (units, depth) = (types[1].shape[0], types[1].shape[1]);
            let rows = types[0].elements() / depth;
            (Window::new([1, 1], Padding::Valid), [[1, 1, rows, depth], [units, 1, 1, depth], [1, 1, rows, units]])
        }
    }
}

fn forward_phase([_, kernel, output]: [usize; 3], stride: usize, dilation: usize) -> Phase {
    Phase { first: 0, count: output, steps: [stride, 1], taps: (0..kernel).map(|tap| (tap, tap * dilation)).collect() }
}

/// The margins that the input needs, and the phases. Output `y` reads input `(y + padding - tap) / stride`.
fn transposed_phases([input, kernel, output]: [usize; 3], stride: usize, padding: usize) -> ([usize; 2], Vec<Phase>) {
    let margins = [(kernel - 1) / stride, ((output - 1 + padding) / stride + 1).saturating_sub(input)];
    let phase = |first: usize| {
        let taps = ((first + padding) % stride..kernel).step_by(stride).rev();
        let taps = taps.map(|tap| (tap, (margins[0] * stride + first + padding - tap) / stride)).collect();
        Phase { first, count: (output - first).div_ceil(stride), steps: [1, stride], taps }
    };
    (margins, (0..stride.min(output)).map(phase).collect())
}

/// Weights in runs of `depth` terms, each run padded to whole words.
fn as_words<W: Word>(weights: &[W::Term], depth: usize) -> Cow<'_, [W]> {
    if !depth.is_multiple_of(W::TERMS) {
        let mut words = vec![W::default(); weights.len() / depth * depth.div_ceil(W::TERMS)];
        pad_runs(weights, depth, identity, bytemuck::cast_slice_mut(&mut words));
        return Cow::Owned(words);
    }
    bytemuck::try_cast_slice(weights).map_or_else(|_| Cow::Owned(bytemuck::pod_collect_to_vec(weights)), Cow::Borrowed)
}

/// Joins taps whose runs follow each other in memory, as those of a kernel row do.
fn join_neighbours(taps: Vec<usize>, run: usize) -> (Vec<usize>, usize) {
    let follows = |a: &usize, b: &usize| a + run == *b;
    let joined = taps.chunk_by(follows).map(<[usize]>::len).reduce(|a, b| if a == b { a } else { 1 }).unwrap_or(1);
    (taps.into_iter().step_by(joined).collect(), run * joined)
}
