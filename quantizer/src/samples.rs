//! What the quantizer needs from its caller: samples, and somewhere to report progress.

use quantize_graph::{Result, Tensor};

/// Samples by number, read when asked for, so that memory does not grow with their count.
pub trait Samples: Sync {
    fn count(&self) -> usize;

    /// How many samples each of those is a batch of.
    fn batch(&self) -> usize {
        1
    }

    /// One tensor for each input of the graph, in its order and of its type.
    fn get(&self, index: usize) -> Result<Vec<Tensor>>;

    /// Where samples are frames of streams: the last `most` that come before the one at `index`, in order.
    fn lead_in(&self, _index: usize, _most: usize) -> Result<Vec<Vec<Tensor>>> {
        Ok(Vec::new())
    }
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

/// At most `most` of the indices below `count`: one from each of as many equal stretches, in order.
///
/// A fixed stride would miss a whole phase of periodic data. The place within each stretch moves on by the golden
/// ratio, which falls in step with no period.
pub fn spread(count: usize, most: usize) -> Vec<usize> {
    const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
    let taken = most.min(count);
    let pick = |stretch: usize| {
        let (start, end) = (stretch * count / taken, (stretch + 1) * count / taken);
        start + ((0.5 + stretch as f64 * GOLDEN_RATIO).fract() * (end - start) as f64) as usize
    };
    (0..taken).map(pick).collect()
}

/// At most `most` of `indices`, [spread] over them.
pub fn some_of(indices: &[usize], most: usize) -> Vec<usize> {
    spread(indices.len(), most).into_iter().map(|position| indices[position]).collect()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::spread;

    #[test]
    fn a_spread_meets_every_phase_of_periodic_data() {
        for (count, most) in [(96, 48), (200, 40), (1000, 100), (240, 24), (120, 40)] {
            let taken = spread(count, most);
            assert!(taken.len() == most && taken.is_sorted_by(|a, b| a < b) && taken[most - 1] < count);
            for period in 2..=6 {
                let phases = taken.iter().map(|index| index % period).unique().count();
                assert_eq!(phases, period, "{most} of {count}");
            }
        }
    }
}
