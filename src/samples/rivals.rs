//! Tells which are the samples, in a folder that has arrays beside images or sounds.
//!
//! A `labels.npy` among photos is no sample, and nor are plots among arrays. Their numbers prove nothing, so the input
//! decides: arrays that could be its samples always win.

use super::chunk::Chunk;
use super::image::Layout;
use super::sound::window_length;

/// Drops the losing kind from the `chunks` of an input of `shape`. `others` may have been meant for it too.
pub(super) fn drop_strays(chunks: &mut Vec<&Chunk>, others: &[&Chunk], shape: &[usize]) {
    let Some(recording) = chunks.iter().find(|chunk| chunk.has_rivals && is_recording(chunk)) else { return };
    let fits = |shape: &[usize]| {
        if recording.is_sound() { window_length(shape).is_some() } else { Layout::of(shape).is_some() }
    };
    let they_fit = fits(shape) || shape.get(1..).is_some_and(fits);
    let mut rivals = chunks.iter().chain(others).filter(|chunk| chunk.has_rivals);
    let arrays_win = rivals.any(|chunk| chunk.shape().is_some_and(|held| !they_fit || could_be_images(held, shape)));
    chunks.retain(|chunk| !chunk.has_rivals || is_recording(chunk) != arrays_win);
}

pub(super) fn is_recording(chunk: &Chunk) -> bool {
    chunk.is_image() || chunk.is_sound()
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
