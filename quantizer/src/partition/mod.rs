//! Which samples are fitted, and which are held out to judge by.

mod survey;

use quantize_graph::{Graph, Result, Warning};
use survey::Survey;

use crate::cost::affordable_samples;
use crate::samples::some_of;
use crate::{Progress, Samples, Settings};

/// With fewer distinct samples, a held-out few would say too little to choose by.
const LEAST_SAMPLES: usize = 12;

/// A fifth of the samples is held out, within these bounds. The lower of the two caps is for slow models.
const FEWEST_HELD_OUT: usize = 4;
const MOST_HELD_OUT: (usize, usize) = (16, 40);

/// How many samples check a result where none are held out.
const CHECKED: usize = 16;
/// The fewest that confirm a borderline verdict, if there are so many.
const CONFIRMING: usize = 96;

/// The samples, each with its role. All of them enter the ranges.
pub struct Partition<'a> {
    pub(crate) samples: &'a dyn Samples,
    /// One of each set of copies, without the outliers.
    pub(crate) ordinary: Vec<usize>,
    /// Far larger than the rest. They are neither fitted nor judged.
    pub(crate) outliers: Vec<usize>,
    /// Empty if nothing is to be fitted, or if there are too few.
    pub(crate) held_out: Vec<usize>,
    pub(crate) fitting: Vec<usize>,
    /// The fitting samples again, if some are held out, each as unlike those before it as can be.
    pub(crate) most_unusual_first: Vec<usize>,
    /// How many the model runs in a fraction of a second.
    affordable: usize,
}

impl<'a> Partition<'a> {
    pub(crate) fn new(
        graph: &Graph,
        samples: &'a dyn Samples,
        settings: &Settings,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (all, affordable) = (Vec::from_iter(0..samples.count()), affordable_samples(graph));
        if !settings.recovers(graph) || all.len() < LEAST_SAMPLES {
            return Ok(Self {
                samples,
                ordinary: all.clone(),
                outliers: Vec::new(),
                held_out: Vec::new(),
                fitting: all,
                most_unusual_first: Vec::new(),
                affordable,
            });
        }
        let survey = Survey::new(samples, progress)?;
        let distinct = survey.distinct();
        let outliers = if distinct.len() < LEAST_SAMPLES { Vec::new() } else { survey.outliers(&distinct) };
        let ordinary = without(&distinct, &outliers);
        let unshared = survey.unshared(&ordinary);
        let held_out = if distinct.len() < LEAST_SAMPLES || unshared.len() < FEWEST_HELD_OUT {
            Vec::new()
        } else {
            let most = affordable.clamp(MOST_HELD_OUT.0, MOST_HELD_OUT.1);
            some_of(&unshared, (ordinary.len() / 5).clamp(FEWEST_HELD_OUT, most))
        };
        let fitting = without(&ordinary, &held_out);
        let most_unusual_first = survey.most_unusual_first(&fitting);
        Ok(Self { samples, fitting, most_unusual_first, ordinary, outliers, held_out, affordable })
    }

    pub fn holds_out(&self) -> bool {
        !self.held_out.is_empty()
    }

    /// The samples to check a result on.
    pub fn checked(&self) -> Vec<usize> {
        if self.holds_out() { self.held_out.clone() } else { some_of(&self.ordinary, CHECKED) }
    }

    /// Further samples, for where the checked ones leave a doubt.
    pub fn confirming(&self) -> Vec<usize> {
        let checked = self.checked();
        some_of(&without(&self.ordinary, &checked), self.affordable.max(CONFIRMING) - checked.len())
    }

    /// Says so if there are too few samples for the accuracy recovery that `settings` ask for.
    pub(crate) fn shortage(&self, graph: &Graph, settings: &Settings) -> Option<Warning> {
        if self.holds_out() || !settings.recovers(graph) {
            return None;
        }
        let (given, distinct) = (self.samples.count(), self.ordinary.len() + self.outliers.len());
        let cause = if distinct < given {
            format!("only {distinct} of the {given} samples differ, which is too few to hold some out")
        } else {
            "there are too few samples to hold some out".to_owned()
        };
        let warning =
            Warning::new(format!("{cause}, so no accuracy recovery was tried, and the error figures are optimistic"));
        Some(warning.help(format!("give at least {LEAST_SAMPLES} different samples, and better a few hundred")))
    }
}

/// How many different samples `some` and `others` have in common.
pub fn count_copies(some: &dyn Samples, others: &dyn Samples, progress: &dyn Progress) -> Result<usize> {
    Ok(Survey::new(some, progress)?.hashes().intersection(&Survey::new(others, progress)?.hashes()).count())
}

/// `removed` is in ascending order.
fn without(indices: &[usize], removed: &[usize]) -> Vec<usize> {
    indices.iter().copied().filter(|index| removed.binary_search(index).is_err()).collect()
}
