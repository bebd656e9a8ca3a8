//! What the quantizer needs from its caller: samples, and somewhere to report progress.

use quantize_graph::{Result, Tensor};

/// Samples by number, read when asked for, so that memory does not grow with their count.
pub trait Samples: Sync {
    fn count(&self) -> usize;

    /// One tensor for each input of the graph, in its order and of its type.
    fn get(&self, index: usize) -> Result<Vec<Tensor>>;
}

impl Samples for Vec<Vec<Tensor>> {
    fn count(&self) -> usize {
        self.len()
    }

    fn get(&self, index: usize) -> Result<Vec<Tensor>> {
        Ok(self[index].clone())
    }
}

pub trait Progress: Sync {
    /// A stage of `steps` steps begins, and the one before it is over.
    fn begin(&self, stage: &str, steps: usize);

    /// One step is done. An error, such as the user cancelling, stops the work.
    fn advance(&self) -> Result<()>;

    /// Like [`Progress::advance`], in the middle of a step.
    fn poll(&self) -> Result<()> {
        Ok(())
    }
}

/// Reports nothing, and never cancels.
pub struct Silent;

impl Progress for Silent {
    fn begin(&self, _stage: &str, _steps: usize) {}

    fn advance(&self) -> Result<()> {
        Ok(())
    }
}

/// At most `most` of the indices below `count`, evenly spaced.
pub fn spread(count: usize, most: usize) -> Vec<usize> {
    let taken = most.min(count);
    (0..taken).map(|index| (2 * index + 1) * count / (2 * taken)).collect()
}

/// At most `most` of `indices`, evenly spaced.
pub(crate) fn some_of(indices: &[usize], most: usize) -> Vec<usize> {
    spread(indices.len(), most).into_iter().map(|position| indices[position]).collect()
}
