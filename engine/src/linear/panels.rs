//! The order in which a product reads its weights.

use crate::simd::{Processor, Word, vector_start};

/// The weights that stay in the second-level cache while every row passes by.
const GROUP_BYTES: usize = 192 << 10;

/// Panels of the same width that are used together.
pub(super) struct Group {
    /// In vectors.
    pub width: usize,
    pub first_vector: usize,
    pub panels: usize,
}

/// A matrix cut into panels a few vectors wide. Each holds its bias, then its rows, with nothing between them.
pub(super) struct Panels {
    pub processor: Processor,
    pub columns: usize,
    /// In words.
    pub depth: usize,
    /// Whether the other matrix is a single row, which leaves registers for wider panels.
    pub is_for_one_row: bool,
    pub groups: Vec<Group>,
}

impl Panels {
    pub fn new(processor: Processor, rows: usize, depth: usize, columns: usize) -> Self {
        let (processor, is_for_one_row) = (processor.fitting(columns), rows == 1);
        let vectors = columns.div_ceil(processor.lanes);
        let width = if processor.is_roomy || is_for_one_row { 4 } else { 2 };
        // A panel of one vector is slow, so it takes some from its neighbour.
        let last: &[usize] = match vectors % width {
            0 => &[],
            1 if vectors > 1 && width == 2 => &[3],
            1 if vectors > 1 => &[3, 2],
            rest => &[rest],
        };
        let regular = (vectors - last.iter().sum::<usize>()) / width;
        let together = (GROUP_BYTES / ((depth + 1) * width * processor.lanes * 4)).max(1);
        let sizes = (0..regular).step_by(together).map(|first| (width, together.min(regular - first)));
        let groups = sizes.chain(last.iter().map(|&width| (width, 1))).scan(0, |next, (width, panels)| {
            Some(Group { width, panels, first_vector: std::mem::replace(next, *next + width * panels) })
        });
        Self { processor, columns, depth, is_for_one_row, groups: groups.collect() }
    }

    /// The words in all panels before `vector`.
    pub fn offset(&self, vector: usize) -> usize {
        vector * self.processor.lanes * (self.depth + 1)
    }

    pub fn words(&self) -> usize {
        self.offset(self.columns.div_ceil(self.processor.lanes))
    }

    /// Fills `packed` from `weights`, which hold one column after another. No bias means zeros.
    pub fn pack<W: Word>(&self, weights: &[W], bias: &[W], packed: &mut [W]) {
        let lanes = self.processor.lanes;
        for group in &self.groups {
            let width = group.width * lanes;
            let panels = packed[self.offset(group.first_vector)..].chunks_exact_mut(self.offset(group.width));
            for (panel, first_vector) in panels.take(group.panels).zip((group.first_vector..).step_by(group.width)) {
                // Lanes past the last column repeat it; their sums are never stored.
                let column = |lane: usize| {
                    let start = vector_start(first_vector + lane / lanes, lanes, self.columns);
                    (start + lane % lanes).min(self.columns - 1)
                };
                let (head, rows) = panel.split_at_mut(width);
                for (lane, word) in head.iter_mut().enumerate() {
                    *word = bias.get(column(lane)).copied().unwrap_or_default();
                }
                interleave(|lane| &weights[column(lane) * self.depth..][..self.depth], width, rows);
            }
        }
    }
}

/// Transposes `width` columns into `rows`, in blocks of four by four that the compiler turns into shuffles.
fn interleave<'a, W: Word>(column: impl Fn(usize) -> &'a [W], width: usize, rows: &mut [W]) {
    /// Rows that stay in the first-level cache until all their lanes are written.
    const BAND: usize = 128;
    for (band, rows) in rows.chunks_mut(BAND * width).enumerate() {
        for lane in (0..width).step_by(4) {
            let columns = [0, 1, 2, 3].map(|next| &column(lane + next)[band * BAND..][..rows.len() / width]);
            let [a, b, c, d] = columns.map(|column| column.as_chunks::<4>().0);
            let mut blocks = rows.chunks_exact_mut(4 * width);
            for ((((block, a), b), c), d) in blocks.by_ref().zip(a).zip(b).zip(c).zip(d) {
                let (a, b, c, d) = (*a, *b, *c, *d);
                for row in 0..4 {
                    block[row * width + lane..][..4].copy_from_slice(&[a[row], b[row], c[row], d[row]]);
                }
            }
            for (row, at) in blocks.into_remainder().chunks_exact_mut(width).zip(4 * a.len()..) {
                row[lane..][..4].copy_from_slice(&columns.map(|column| column[at]));
            }
        }
    }
}
