//! Finds other sizes that the source takes, and imports it at each.

use std::cell::RefCell;
use std::rc::Rc;

use itertools::Itertools;
use quantize_converter::{DeclaredInputs, Dimension, ImportOptions, InputAxis, Module};
use quantize_graph::{Error, ErrorKind, Graph, Op, Result, Warning, cannot_stay_open};
use quantize_quantizer::Progress;

use super::{WITHHELD, constants};
use crate::Job;

/// A model with strides or patches may take only every so many sizes.
const STEPS: [usize; 13] = [1, 2, 3, 4, 5, 7, 8, 10, 14, 16, 32, 64, 128];
/// The small ones are run.
const BATCHES: [usize; 6] = [3, 2, 5, 4, 7, 6];
/// Strided layers round in no size that is a multiple of this.
const ROUND: usize = 32;
/// One probe is at least this large, so that no size seems fixed only because strides have brought it down to 1.
const LARGE: usize = 301;
/// A source may cut a size to some length. So each is also tried very small, and at the first of these that can be imported.
const HUGE: [usize; 3] = [1 << 20, 1 << 16, 2100];
const TRIES_FOR_SHORTEST: usize = 8;
const MOST_FITTED: usize = 9;
const TRIES_PER_PROBE: usize = 4;

/// The turns at which each size that the running model decides is very large, and very small.
const LARGE_TURN: usize = usize::MAX;
const SMALL_TURN: usize = usize::MAX - 1;

#[derive(Clone, PartialEq)]
struct Sizes {
    of_inputs: Vec<(Dimension, usize)>,
    /// Picks the sizes that the running model decides. At 0 they are the usual ones.
    turn: usize,
}

pub(in crate::pipeline) struct Probes<'j> {
    job: &'j Job,
    pub example: Graph,
    /// They have the same ops as the example, and the same constants but for a few integers.
    pub others: Vec<Probe>,
    pub warning: Option<Warning>,
}

pub(in crate::pipeline) struct Probe {
    sizes: Sizes,
    pub graph: Graph,
}

/// Axes that have one open size.
#[derive(Clone)]
struct Group {
    axes: Vec<InputAxis>,
    example: usize,
    /// The other sizes to try, in order.
    sizes: Vec<usize>,
    large: usize,
    step: usize,
}

struct Prober<'a> {
    job: &'a Job,
    inputs: &'a DeclaredInputs,
    example: Graph,
    /// Why the source has ruled sizes out, where no op of it fails on them.
    conditions: RefCell<Vec<Error>>,
}

impl<'j> Probes<'j> {
    /// Absent if `--resizable` names no size of this signature, and the model decides none as it runs.
    pub fn find(job: &'j Job, literal: &Module) -> Result<Option<Self>> {
        let inputs = &literal.declared_inputs;
        let named = job.options.resizable.iter().map(|dimension| inputs.axes_of(&dimension.as_str().into()));
        let named = named
            .map(|axes| axes.into_iter().filter(|&at| size_of(inputs, at).is_some()).collect_vec())
            .filter(|axes| !axes.is_empty())
            .collect_vec();
        if named.is_empty() && decided_lengths(&literal.graph).is_empty() {
            return Ok(None);
        }
        let prober = Prober {
            job,
            inputs,
            example: import(job, &sizes_with(inputs, []), true)?,
            conditions: RefCell::default(),
        };
        let mut groups: Vec<Group> = Vec::new();
        for axes in &named {
            if !groups.iter().any(|group| group.axes.contains(&axes[0])) {
                groups.push(prober.group(axes, &named.concat())?);
            }
        }
        let (sizes, others): (Vec<_>, Vec<_>) =
            prober.probes(&groups)?.into_iter().map(|probe| (probe.sizes, probe.graph)).unzip();
        let warning = prober.conditions.take().into_iter().next().map(|condition| {
            Warning::new("the export holds only for some sizes, and the file does not check that")
                .listing([condition.message].into_iter().chain(condition.details))
                .help("keep to those sizes in the app")
        });
        let mut graphs = [vec![prober.example], others].concat();
        constants::compute_varying(&mut graphs)?;
        let others = sizes.into_iter().zip(graphs.split_off(1)).map(|(sizes, graph)| Probe { sizes, graph }).collect();
        Ok(Some(Self { job, example: graphs.remove(0), others, warning }))
    }

    pub fn withheld(&self) -> &[Probe] {
        &self.others[..WITHHELD]
    }

    /// The model at the sizes of `probe`, as if they were all that it had.
    pub fn fresh_import(&self, probe: &Probe) -> Result<Graph> {
        import(self.job, &probe.sizes, false)
    }

    pub fn progress(&self) -> &dyn Progress {
        &self.job.watcher
    }
}

impl Prober<'_> {
    /// Where `axes` cannot change alone, the source ties them to others of their size without naming that size.
    fn group(&self, axes: &[InputAxis], all_named: &[InputAxis]) -> Result<Group> {
        let example = size_of(self.inputs, axes[0]);
        let may_be_tied = |at: &InputAxis| {
            let is_open = self.inputs.axis(*at).size.is_none() || all_named.contains(at);
            axes.contains(at)
                || (is_open
                    && size_of(self.inputs, *at) == example
                    && self.inputs.is_batch(*at) == self.inputs.is_batch(axes[0]))
        };
        let tied = self.inputs.all_axes().filter(may_be_tied).collect_vec();
        let mut refusal = None;
        for axes in [axes, &tied].into_iter().dedup() {
            match self.sizes_for(axes)? {
                Ok(group) => return Ok(group),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        Err(self.fixed_by_source(axes[0], refusal))
    }

    /// The inner error is why the source takes no other size.
    fn sizes_for(&self, axes: &[InputAxis]) -> Result<Result<Group>> {
        let (example, mut refusal) = (size_of(self.inputs, axes[0]).unwrap_or(1), None);
        let is_batch = self.inputs.is_batch(axes[0]);
        for (&step, sign) in STEPS.iter().cartesian_product([1, -1]) {
            let near =
                [1, 2].map(|steps| example.checked_add_signed(sign * steps * step as isize).filter(|&size| size > 0));
            let [Some(next), Some(after)] = near else { continue };
            let take = |size: usize| self.probe(sizes_with(self.inputs, axes.iter().map(|&at| (at, size))));
            let probe = match take(next)? {
                Ok(_) => take(after)?,
                refused => refused,
            };
            match probe {
                Ok(probe) if is_batch && !self.outputs_follow_batch(axes, &probe.graph) => {
                    return Ok(Err(Error::model("its outputs keep their first axis whatever the batch")));
                }
                Ok(_) if is_batch && step == 1 && sign > 0 => {
                    let sizes = BATCHES.into_iter().filter(|&size| size != example).collect();
                    return Ok(Ok(Group {
                        axes: axes.to_vec(),
                        example,
                        sizes,
                        large: example + BATCHES.len() + 5,
                        step,
                    }));
                }
                Ok(_) => return Ok(Ok(Group::on_lattice(axes, example, step, next))),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        Ok(Err(refusal.expect("a larger size was tried")))
    }

    /// A source that fixes its batch may have put that 1 into its shapes, and would then mix the samples of a larger one.
    fn outputs_follow_batch(&self, axes: &[InputAxis], other: &Graph) -> bool {
        let follows = |port: &quantize_graph::Port| {
            let (own, theirs) = (self.example.shape(port.value), other.shape(port.value));
            own.iter().zip(theirs).all(|(own, theirs)| own == theirs || *own == 1) && own != theirs
        };
        self.inputs.axis(axes[0]).size.is_none() || self.example.visible_outputs().iter().any(follows)
    }

    /// The withheld ones come first.
    fn probes(&self, groups: &[Group]) -> Result<Vec<Probe>> {
        let others = groups.iter().filter(|group| !self.inputs.is_batch(group.axes[0])).count();
        let decided = decided_lengths(&self.example).len();
        let wanted = WITHHELD + (2 + 4 * (others + decided)).min(MOST_FITTED);
        let with = |size: &dyn Fn(&Group) -> usize| {
            sizes_with(self.inputs, groups.iter().flat_map(|group| group.axes.iter().map(|&at| (at, size(group)))))
        };
        let (mut probes, mut refusal) = (Vec::<Probe>::new(), None);
        for turn in 0..wanted * TRIES_PER_PROBE {
            let sizes = with(&|group| group.sizes[turn % group.sizes.len()]);
            let sizes = Sizes { turn: if decided > 0 { turn + 1 } else { 0 }, ..sizes };
            if probes.len() < wanted && probes.iter().all(|probe| probe.sizes != sizes) {
                match self.probe(sizes)? {
                    Ok(probe) => probes.push(probe),
                    Err(error) => refusal = refusal.or(Some(error)),
                }
            }
        }
        if probes.len() < WITHHELD + 2 {
            return Err(match groups.first() {
                Some(group) => self.fixed_by_source(group.axes[0], refusal),
                None => self.fixed_by_later_op(refusal),
            });
        }
        for turn in [LARGE_TURN, SMALL_TURN].into_iter().filter(|_| decided > 0) {
            probes.extend(self.first_alike([Sizes { turn, ..with(&|group| group.example) }].into_iter()));
        }
        for group in groups {
            let alone = |size: usize| with(&|other| if other.axes == group.axes { size } else { other.example });
            probes.extend(self.probe(alone(group.large))?);
            if !self.inputs.is_batch(group.axes[0]) {
                let huge = HUGE.iter().filter_map(|size| size.checked_sub(group.large));
                probes
                    .extend(self.first_alike(huge.map(|more| alone(group.large + more.next_multiple_of(group.step)))));
            }
        }
        let small = |steps: usize| {
            with(&|group| match (2..group.example)
                .filter(|size| (group.example - size).is_multiple_of(group.step))
                .nth(steps)
            {
                Some(size) if !self.inputs.is_batch(group.axes[0]) => size,
                _ => group.example,
            })
        };
        // Most exports rule out an inner size of 1, for which they hold all the same.
        let conditions = self.conditions.take();
        probes.extend(self.first_alike((0..TRIES_FOR_SHORTEST).filter(|_| others > 0).map(small)));
        self.conditions.replace(conditions);
        Ok(probes)
    }

    /// An extreme size may be more than we can import, or take other ops only because of our own limits.
    fn first_alike(&self, mut candidates: impl Iterator<Item = Sizes>) -> Option<Probe> {
        candidates.find_map(|sizes| self.probe(sizes).ok()?.ok())
    }

    /// The inner error says that the source itself does not take these sizes. What only we cannot do at them is the outer one.
    fn probe(&self, sizes: Sizes) -> Result<Result<Probe>> {
        self.job.watcher.poll()?;
        match import(self.job, &sizes, true) {
            Ok(mut graph) => {
                self.example.check_in_step(&graph)?;
                graph.share_constants_of(&self.example);
                Ok(Ok(Probe { sizes, graph }))
            }
            Err(error) if matches!(error.kind, ErrorKind::Model | ErrorKind::Options) => {
                self.conditions.borrow_mut().extend((error.kind == ErrorKind::Options).then(|| error.clone()));
                Ok(Err(error))
            }
            Err(error) if self.job.options.resizable.is_empty() => Err(error),
            Err(error) => {
                let sizes = sizes.of_inputs.iter().map(|(dimension, size)| format!("{dimension}={size}")).join(", ");
                Err(error
                    .context(format!("--resizable, at {sizes}"))
                    .help("leave that size fixed, or list the sizes that you need with --size"))
            }
        }
    }

    fn fixed_by_later_op(&self, refusal: Option<Error>) -> Error {
        let count = self.example.nodes().find(|node| matches!(node.op, Op::Count { .. }));
        let error =
            cannot_stay_open("a later op takes only one length", &count.map(|it| it.trace.clone()).unwrap_or_default());
        refusal.into_iter().fold(error, |error, refusal| error.detail(refusal.message))
    }

    fn fixed_by_source(&self, at: InputAxis, refusal: Option<Error>) -> Error {
        let context =
            format!("{} cannot stay open, as the source takes too few other sizes", self.inputs.dimension(at));
        let error = refusal.map_or_else(|| Error::model(&context), |refusal| refusal.context(&context));
        error.help("export the model with that size open, or leave it fixed")
    }
}

impl Group {
    /// Sizes around the `example` that are whole steps from it. The source takes `next`, and perhaps none on the other side.
    fn on_lattice(axes: &[InputAxis], example: usize, step: usize, next: usize) -> Self {
        const LEAST_STEPS: usize = 16;
        let most = if next > example { example + (example / 2).max(LEAST_STEPS * step) } else { example };
        let least = (example / 2).min(most.saturating_sub(LEAST_STEPS * step)).max(2);
        let mut sizes =
            (least..=most).filter(|&size| size != example && size.abs_diff(example).is_multiple_of(step)).collect_vec();
        fastrand::Rng::with_seed((axes[0].input * ROUND + axes[0].axis) as u64).shuffle(&mut sizes);
        // The withheld sizes are an odd and an even number of steps away. The edge cases of rounding follow them.
        let wishes: [&dyn Fn(usize) -> bool; 4] = [
            &|size| !(size.abs_diff(example) / step).is_multiple_of(2),
            &|size| (size.abs_diff(example) / step).is_multiple_of(2),
            &|size| size.is_multiple_of(ROUND),
            &|size| size % ROUND == 1,
        ];
        for (place, wish) in wishes.into_iter().enumerate() {
            if let Some(found) = sizes.iter().skip(place).position(|&size| wish(size)) {
                sizes.swap(place, place + found);
            }
        }
        if sizes.is_empty() {
            sizes.push(next);
        }
        let large = example + ((2 * example).max(LARGE).div_ceil(step) | 1) * step;
        Self { axes: axes.to_vec(), example, sizes, large, step }
    }
}

fn size_of(inputs: &DeclaredInputs, at: InputAxis) -> Option<usize> {
    Some(inputs.0[at.input].shape.as_ref()?[at.axis])
}

/// The example's sizes but for the `changed` ones. Those that the source works out are left to it.
fn sizes_with(inputs: &DeclaredInputs, changed: impl IntoIterator<Item = (InputAxis, usize)>) -> Sizes {
    let is_chosen = |&(at, size): &(InputAxis, usize)| {
        inputs.axis(at).size.is_none() && (inputs.axis(at).example != Some(size) || inputs.is_batch(at))
    };
    let chosen = inputs.all_axes().filter_map(|at| Some((at, size_of(inputs, at)?))).filter(is_chosen);
    Sizes { of_inputs: chosen.chain(changed).map(|(at, size)| (inputs.dimension(at), size)).collect(), turn: 0 }
}

/// The sizes that the running model decides, as `graph` has them, in the order of execution.
pub(in crate::pipeline) fn decided_lengths(graph: &Graph) -> Vec<usize> {
    graph.nodes().filter_map(|node| if let Op::Count { length } = node.op { Some(length) } else { None }).collect()
}

fn decided_length(turn: usize, place: usize, usual: usize) -> usize {
    const SPREAD: usize = 40;
    match turn {
        0 => usual,
        LARGE_TURN => 2 * usual + LARGE + place,
        SMALL_TURN => 2,
        _ => fastrand::Rng::with_seed((turn * LARGE + place) as u64).usize((usual / 2).max(2)..usual + SPREAD),
    }
}

fn import(job: &Job, &Sizes { ref of_inputs, turn }: &Sizes, has_open_sizes: bool) -> Result<Graph> {
    let base = ImportOptions {
        sizes: of_inputs.clone(),
        decided_sizes: Some(Rc::new(move |place, usual| decided_length(turn, place, usual))),
        has_open_sizes,
        ..ImportOptions::default()
    };
    Ok(job.model.import_with(&job.options, base)?.graph)
}
