//! Tells which are the samples, in a folder that has both arrays and images.
//!
//! A `labels.npy` among photos is no sample, and nor are plots among arrays. Their numbers prove nothing, so the input
//! decides: arrays that could be its samples always win.

use super::chunk::Chunk;
use super::image::Layout;

/// Drops the losing kind from the `chunks` of an input of `shape`. `others` may have been meant for it too.
pub(super) fn drop_strays(chunks: &mut Vec<&Chunk>, others: &[&Chunk], shape: &[usize]) {
    if !chunks.iter().any(|chunk| chunk.has_rivals && chunk.is_image()) {
        return;
    }
    let images_fit = Layout::of(shape).or_else(|| Layout::of(shape.get(1..)?)).is_some();
    let mut rivals = chunks.iter().chain(others).filter(|chunk| chunk.has_rivals);
    let arrays_win = rivals.any(|chunk| chunk.shape().is_some_and(|held| !images_fit || could_be_images(held, shape)));
    chunks.retain(|chunk| !chunk.has_rivals || chunk.is_image() != arrays_win);
}

/// Also if they are of another size or layout, which is then reported.
fn could_be_images(held: &[usize], input: &[usize]) -> bool {
    let Some((_, held_sample)) = held.split_first() else { return false };
    let wanted = [elements(input), elements(&input[1..])];
    held.len() >= 4 || wanted.contains(&elements(held)) || wanted.contains(&elements(held_sample))
}

fn elements(shape: &[usize]) -> usize {
    shape.iter().product()
}
