//! Variables that were saved in pieces.

use std::ops::Range;

use quantize_graph::{Tensor, TensorType, shape};
use quantize_schemas::tensorflow::TensorSliceProto;
use quantize_schemas::tensorflow::tensor_slice_proto::Extent;

/// The key of a piece of the variable `name`: the name and the extents, in TensorFlow's ordered code.
pub(super) fn key(name: &[u8], slice: &TensorSliceProto) -> Vec<u8> {
    let mut key = [&[0], name, &[0, 1]].concat();
    match slice.extent.len() as u8 {
        0 => key.push(0),
        rank => key.extend([1, rank]),
    }
    for number in slice.extent.iter().flat_map(|extent| [extent.start, extent.length.unwrap_or(-1)]) {
        // As many leading bits are flipped as the number has bytes.
        let bytes = (64 - (number ^ (number >> 63)).leading_zeros() as usize) / 7 + 1;
        let coded = i128::from(number) ^ (((1 << bytes) - 1) << (7 * bytes));
        key.extend(&coded.to_be_bytes()[16 - bytes..]);
    }
    key
}

/// Reads the way a restore op asks for a piece: `10 4 0,5:-` is the first five rows of a 10 × 4 matrix.
pub(super) fn parse(text: &str) -> Option<TensorSliceProto> {
    let extent = |axis: &str| match axis.split_once(',') {
        Some((start, length)) => Some(Extent { start: start.parse().ok()?, length: Some(length.parse().ok()?) }),
        None => (axis == "-").then_some(Extent { start: 0, length: None }),
    };
    Some(TensorSliceProto { extent: text.rsplit(' ').next()?.split(':').map(extent).collect::<Option<_>>()? })
}

/// The indices along each axis of `shape` that `slice` covers, if it fits.
pub(super) fn ranges(slice: &TensorSliceProto, shape: &[usize]) -> Option<Vec<Range<usize>>> {
    let range = |(extent, &size): (&Extent, &usize)| {
        let start = usize::try_from(extent.start).ok()?;
        let end = start.checked_add(extent.length.map_or(Some(size), |length| length.try_into().ok())?)?;
        (end <= size).then_some(start..end)
    };
    (slice.extent.len() == shape.len()).then(|| slice.extent.iter().zip(shape).map(range).collect())?
}

/// Puts pieces together, if they make up the whole of a tensor of type `ty`.
pub(super) fn join(ty: TensorType, pieces: &[(&TensorSliceProto, Tensor)]) -> Option<Tensor> {
    if pieces.iter().map(|(_, piece)| piece.ty().bytes()).sum::<usize>() != ty.bytes() {
        return None;
    }
    let (strides, element) = (shape::strides(&ty.shape), ty.dtype.size());
    let mut whole = vec![0; ty.bytes()];
    for (slice, piece) in pieces {
        let ranges = ranges(slice, &ty.shape)?;
        if piece.dtype() != ty.dtype || !ranges.iter().map(Range::len).eq(piece.shape().iter().copied()) {
            return None;
        }
        let width = piece.shape().last().map_or(1, |&size| size.max(1));
        for (row, bytes) in piece.bytes().chunks(width * element).enumerate() {
            let (mut rest, mut offset) = (row * width, 0);
            for (range, stride) in ranges.iter().zip(&strides).rev() {
                offset += (range.start + rest % range.len()) * stride;
                rest /= range.len();
            }
            whole[offset * element..][..bytes.len()].copy_from_slice(bytes);
        }
    }
    Tensor::from_bytes(ty, whole.into()).ok()
}
