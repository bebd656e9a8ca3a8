//! YOLO's "focus": one strided slice for each pixel of a block, joined along the channels.

use itertools::{Itertools, iproduct};
use quantize_graph::shape::inverse;
use quantize_graph::{Build, Graph, Node, Op, Rewrite, Tensor, ValueId, Window};

use crate::Rules;
use crate::matching::{extent, require};

pub(super) fn rules() -> Rules {
    rules![widen_convolution, recognize_space_to_depth]
}

struct Focus<'g> {
    nodes: Vec<&'g Node>,
    image: ValueId,
    block: usize,
    /// Which pixel of the block each part holds, counting row by row.
    pixels: Vec<usize>,
}

impl<'g> Focus<'g> {
    fn of(graph: &'g Graph, concat: &'g Node) -> Option<Self> {
        require!(concat.op == Op::Concat { axis: 3 });
        let slices: Vec<_> = concat.inputs.iter().map(|&part| graph.producer(part)).collect::<Option<_>>()?;
        let (image, block) = (slices[0].input(0), slices.len().isqrt());
        let [batch, height, width, channels] = *graph.shape(image) else { return None };
        require!(block > 1 && block * block == slices.len() && height % block == 0 && width % block == 0);
        let pixel = |slice: &&Node| {
            let Op::Slice { begin, size, step } = &slice.op else { return None };
            let takes_one_pixel = *size == [batch, height / block, width / block, channels] && step[1..3] == [block; 2];
            (slice.input(0) == image && takes_one_pixel && begin[1].max(begin[2]) < block)
                .then(|| begin[1] * block + begin[2])
        };
        let pixels: Vec<_> = slices.iter().map(pixel).collect::<Option<_>>()?;
        pixels.iter().all_unique().then(|| Self { nodes: [slices, vec![concat]].concat(), image, block, pixels })
    }
}

/// A convolution of the focus is a convolution of the image with a larger kernel and stride.
fn widen_convolution(graph: &Graph, conv: &Node) -> Rewrite {
    let Op::Conv2d { window: narrow @ Window { dilation: [1, 1], .. }, activation } = conv.op else { return None };
    let Focus { nodes, image, block, pixels } = Focus::of(graph, graph.sole_producer(conv.input(0))?)?;
    let weights = graph.constant(conv.input(1))?;
    let [filters, rows, columns, depth] = *weights.shape() else { return None };
    let window = Window { stride: narrow.stride.map(|stride| stride * block), ..narrow };
    let padding =
        narrow.amounts(extent(graph, conv.input(0)), [rows, columns]).map(|sides| sides.map(|side| side * block));
    require!(depth == graph.shape(conv.input(0))[3]);
    require!(window.amounts(extent(graph, image), [rows * block, columns * block]) == padding);

    let (values, channels) = (weights.values::<f32>()?, depth / pixels.len());
    let parts = inverse(&pixels);
    let widened =
        iproduct!(0..filters * rows, 0..block, 0..columns, 0..block).flat_map(|(row, down, column, across)| {
            &values[(row * columns + column) * depth + parts[down * block + across] * channels..][..channels]
        });
    let shape = [filters, rows * block, columns * block, channels];
    let grid = weights.grid().and_then(|grid| grid.reshaped(weights.shape(), &shape));
    let widened = Tensor::new(shape, widened.copied().collect()).with_grid(grid);
    // The layer is listed first as well, so that it keeps its name.
    graph.replace(&[vec![conv], nodes, vec![conv]].concat(), |patch| {
        let weights = patch.literal(widened);
        patch.add(Op::Conv2d { window, activation }, &[image, weights, conv.input(2)])
    })
}

/// A focus that takes the pixels row by row is SpaceToDepth.
fn recognize_space_to_depth(graph: &Graph, concat: &Node) -> Rewrite {
    let Focus { nodes, image, block, pixels } = Focus::of(graph, concat)?;
    require!(pixels.is_sorted());
    graph.replace(&nodes, |patch| patch.add(Op::SpaceToDepth { block }, &[image]))
}
