//! Expands the sparse constants of pruned models.
//!
//! Such a tensor is a tree with one level for each axis, in some order, and then one for each axis
//! of its blocks. A level has either all of its indices under each parent, or a list of them.

use bytes::Bytes;
use itertools::Itertools;
use quantize_graph::{DType, TensorType, shape};
use quantize_schemas::tflite::{self, DimensionType, SparseIndexVector};

use super::file::{Budget, Read, damaged, items};

pub(super) fn densify(
    sparsity: tflite::SparsityParametersRef<'_>,
    ty: &TensorType,
    data: &[u8],
    file_size: usize,
) -> Read<Bytes> {
    Budget::for_size(file_size).spend(ty.bytes())?;
    let most_levels = 2 * TensorType::MAX_RANK;
    let axes = |list| -> Read<Vec<_>> { Ok(items(list)?.take(most_levels).map(|axis: i32| axis as usize).collect()) };
    let (order, blocked) = (axes(sparsity.traversal_order())?, axes(sparsity.block_map())?);
    let levels: Vec<tflite::DimensionMetadata> =
        items(sparsity.dim_metadata())?.take(most_levels).map(|level| level?.try_into()).try_collect()?;

    let size = ty.dtype.size();
    let positions = positions(&ty.shape, &order, &blocked, &levels)
        .filter(|positions| ty.dtype != DType::I4 && positions.len() * size <= data.len())
        .ok_or_else(|| damaged("the indices of a sparse tensor do not fit it"))?;
    let mut dense = vec![0; ty.bytes()];
    for (position, element) in positions.into_iter().zip(data.chunks(size)) {
        dense[position * size..][..size].copy_from_slice(element);
    }
    Ok(dense.into())
}

/// Where each stored element lies in the dense tensor.
fn positions(
    shape: &[usize],
    order: &[usize],
    blocked: &[usize],
    levels: &[tflite::DimensionMetadata],
) -> Option<Vec<usize>> {
    let (rank, elements) = (shape.len(), shape.iter().product::<usize>());
    if !shape::is_permutation(order) || [order.len(), levels.len()] != [rank + blocked.len(); 2] {
        return None;
    }
    let (mut sizes, mut strides) = (shape.to_vec(), shape::strides(shape));
    for (block_axis, &axis) in (rank..).zip(blocked) {
        let block = usize::try_from(levels[shape::inverse(order)[block_axis]].dense_size).ok()?;
        if axis >= rank || block == 0 || sizes[axis] == 0 || !sizes[axis].is_multiple_of(block) {
            return None;
        }
        sizes.push(block);
        strides.push(strides[axis]);
        (sizes[axis], strides[axis]) = (sizes[axis] / block, strides[axis] * block);
    }

    let mut positions = vec![0];
    for (level, &axis) in levels.iter().zip(order) {
        let (segments, indices) = (listed(&level.array_segments), listed(&level.array_indices));
        let mut children = Vec::new();
        for (parent, position) in positions.into_iter().enumerate() {
            let at = |index: usize| position + index * strides[axis];
            if level.format == DimensionType::Dense {
                children.extend((0..sizes[axis]).map(at));
            } else {
                let own = indices.get(*segments.get(parent)?..*segments.get(parent + 1)?)?;
                own.iter().all(|&index| index < sizes[axis]).then(|| children.extend(own.iter().copied().map(at)))?;
            }
            (children.len() <= elements).then_some(())?;
        }
        positions = children;
    }
    Some(positions)
}

fn listed(list: &Option<SparseIndexVector>) -> Vec<usize> {
    match list {
        Some(SparseIndexVector::Int32Vector(list)) => {
            list.values.iter().flatten().map(|&value| value as usize).collect()
        }
        Some(SparseIndexVector::Uint16Vector(list)) => {
            list.values.iter().flatten().map(|&value| value.into()).collect()
        }
        Some(SparseIndexVector::Uint8Vector(list)) => list.values.iter().flatten().map(|&value| value.into()).collect(),
        None => Vec::new(),
    }
}
