//! Ops that resize images, or move their pixels between axes.

use itertools::iproduct;
use quantize_graph::{Build, DType, Error, Op, PadMode, Padding, Resize, Result, Tensor, ValueId, Window};

use super::Translate::One;
use super::layout::{Layout, amounts};
use super::{Node, Ops, dimensions, known_extent, known_pairs, known_sizes};
use crate::import::builder::Builder;
use crate::import::compose::{Filter, ImageResizing, ResizeFlags, Sliding};
use crate::import::tensorflow::attributes::Attributes;

/// Overlapping patches become one slice for each of their pixels.
const MAX_PATCH_PIXELS: usize = 4096;

pub(super) const OPS: Ops = &[
    ("ResizeBilinear", One(|b, n| b.cast(n.x()?, DType::F32).and_then(|x| resize(b, n, x, Resize::Bilinear)))),
    ("ResizeNearestNeighbor", One(|b, n| resize(b, n, n.x()?, Resize::Nearest))),
    ("ResizeBicubic", One(bicubic)),
    ("ResizeArea", One(by_area)),
    ("ScaleAndTranslate", One(scale)),
    ("DepthToSpace", One(|b, n| on_image(b, n, Op::DepthToSpace { block: n.required("block_size")? }))),
    ("SpaceToDepth", One(|b, n| on_image(b, n, Op::SpaceToDepth { block: n.required("block_size")? }))),
    ("SpaceToBatch SpaceToBatchND", One(|b, n| blocks(b, n, |block, padding| Op::SpaceToBatch { block, padding }))),
    ("BatchToSpace BatchToSpaceND", One(|b, n| blocks(b, n, |block, crops| Op::BatchToSpace { block, crops }))),
    ("ExtractImagePatches", One(patches)),
    ("LRN", One(local_response_norm)),
];

fn resize(b: &mut Builder, node: &Node<'_>, x: ValueId, kind: Resize) -> Result<ValueId> {
    let size = new_size(b, node)?;
    let (align_corners, half_pixel_centers) = (node.flag("align_corners")?, node.flag("half_pixel_centers")?);
    b.add(Op::Resize { kind, size, align_corners, half_pixel_centers }, &[x])
}

fn new_size(b: &Builder, node: &Node<'_>) -> Result<[usize; 2]> {
    let [_, size] = node.operands()?;
    known_extent(b, size)
}

/// TensorFlow 1's has another kernel too.
fn bicubic(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let older = |flags| ImageResizing { flags, ..ImageResizing::centred(Filter::Cubic(-0.75), false) };
    let resizing = match (node.flag("half_pixel_centers")?, node.flag("align_corners")?) {
        (true, _) => ImageResizing::centred(Filter::Cubic(-0.5), false),
        (false, true) => older(ResizeFlags::ALIGNED),
        (false, false) => older(ResizeFlags::CORNER),
    };
    resizing.apply(b, node.x()?, new_size(b, node)?)
}

fn by_area(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    if node.flag("align_corners")? {
        return Err(Error::unsupported("its align_corners is not supported"));
    }
    ImageResizing::centred(Filter::Area, false).apply(b, node.x()?, new_size(b, node)?)
}

/// As `tf.image.resize` uses it.
fn scale(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let ([x, _, scales, shifts], size) = (node.operands()?, new_size(b, node)?);
    let [_, height, width, _] = dimensions(b, x)?;
    let fills = *b.known(scales, "scale")?.to_f32() == [size[0] as f32 / height as f32, size[1] as f32 / width as f32];
    let filter = Filter::named(&node.or("kernel_type", "lanczos3")?.to_lowercase());
    let filter = filter.filter(|_| fills && b.constant_of(shifts).and_then(Tensor::splat) == Some(0.0));
    let filter = filter.ok_or_else(|| Error::unsupported("it does more than resize the whole image"))?;
    ImageResizing { uses_table: false, ..ImageResizing::centred(filter, node.or("antialias", true)?) }.apply(b, x, size)
}

fn on_image(b: &mut Builder, node: &Node<'_>, op: Op) -> Result<ValueId> {
    Layout::<2>::of(node)?.around(b, node.x()?, |b, x| b.add(op, &[x]))
}

fn blocks(b: &mut Builder, node: &Node<'_>, op: fn(Vec<usize>, Vec<[usize; 2]>) -> Op) -> Result<ValueId> {
    let (block, margins) = match node.operands[..] {
        [_, block, margins] => (known_sizes(b, block, "block")?, margins),
        _ => (vec![node.required("block_size")?; 2], node.operands::<2>()?[1]),
    };
    b.add(op(block, known_pairs(b, margins, "margins")?), &[node.x()?])
}

fn patches(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let (x, layout) = (node.x()?, Layout::<2>::of(node)?);
    let kernel = layout.attribute(node, "ksizes")?;
    let sliding = Sliding { dilation: layout.attribute(node, "rates")?, ..layout.sliding(node)? };
    let (Sliding { stride, dilation, .. }, [batch, height, width, channels]) = (sliding, dimensions(b, x)?);
    let [above, beside] = amounts(sliding, [height, width], kernel)?;
    let x = b.pad(x, &[[0; 2], above, beside, [0; 2]], PadMode::Constant(0.0))?;
    let [_, height, width, _] = dimensions(b, x)?;
    let [rows, columns] = Window { stride, dilation, padding: Padding::Valid }.output([height, width], kernel);
    if kernel == stride && kernel[0] == kernel[1] && dilation == [1, 1] {
        let whole_patches = b.slice(x, &[0; 4], &[batch, rows * kernel[0], columns * kernel[1], channels])?;
        return b.add(Op::SpaceToDepth { block: kernel[0] }, &[whole_patches]);
    }
    if kernel[0] * kernel[1] > MAX_PATCH_PIXELS {
        let pixels = kernel[0] * kernel[1];
        return Err(Error::unsupported(format!("its patches have {pixels} pixels; the limit is {MAX_PATCH_PIXELS}")));
    }
    let pixel = |(row, column): (usize, usize)| {
        let (begin, size) = (vec![0, row * dilation[0], column * dilation[1], 0], vec![batch, rows, columns, channels]);
        b.add(Op::Slice { begin, size, step: vec![1, stride[0], stride[1], 1] }, &[x])
    };
    let pixels = iproduct!(0..kernel[0], 0..kernel[1]).map(pixel).collect::<Result<Vec<_>>>()?;
    b.concat(&pixels, 3)
}

fn local_response_norm(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let (radius, bias) = (node.or("depth_radius", 5)?, node.or("bias", 1.0)?);
    let (alpha, beta) = (node.or("alpha", 1.0)?, node.or("beta", 0.5)?);
    b.add(Op::LocalResponseNorm { radius, bias, alpha, beta }, &node.operands)
}
