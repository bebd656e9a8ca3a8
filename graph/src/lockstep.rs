//! Rewrites one model at several sizes in the same way.
//!
//! A rule sees fixed shapes, and may match by a coincidence of them: a transpose moves nothing in a batch of 1. So each
//! graph logs its patches. Where the logs of the sizes part, that rule is vetoed at that place, and all start again.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use itertools::Itertools;

use crate::patch::Edit;
use crate::{Error, Graph, Node, Op, Origin, Result, Tensor, Trace, lstm};

/// A rule at a node, in terms that hold at every size.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    rule: &'static str,
    node: u64,
}

/// The rules that may not be applied, and where.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vetoes(Arc<HashSet<Site>>);

/// For each pass, its patches in order: where each was applied, and a digest of what it adds.
#[derive(Clone, Debug, Default)]
pub struct PatchLog(Vec<Vec<(Site, u64)>>);

#[derive(Clone, Debug, Default)]
pub(crate) struct Lockstep {
    vetoes: Vetoes,
    log: PatchLog,
}

impl Graph {
    /// Says that it is one size of a model whose sizes stay open. It logs its patches from now on.
    pub fn keep_in_step(&mut self, vetoes: &Vetoes) {
        self.history.lockstep = Some(Lockstep { vetoes: vetoes.clone(), log: PatchLog::default() });
    }

    /// A rule that is right at every size that one could try, but not at all sizes, must ask this.
    pub fn has_open_sizes(&self) -> bool {
        self.history.lockstep.is_some()
    }

    /// Those that it is kept in step by.
    pub fn vetoes(&self) -> Vetoes {
        self.history.lockstep.as_ref().map(|lockstep| lockstep.vetoes.clone()).unwrap_or_default()
    }

    pub fn patch_log(&self) -> PatchLog {
        self.history.lockstep.as_ref().map(|lockstep| lockstep.log.clone()).unwrap_or_default()
    }

    pub(crate) fn begin_pass(&mut self) {
        self.history.lockstep.iter_mut().for_each(|lockstep| lockstep.log.0.push(Vec::new()));
    }

    pub(crate) fn is_vetoed(&self, rule: &'static str, node: &Node) -> bool {
        self.history.lockstep.as_ref().is_some_and(|lockstep| lockstep.vetoes.0.contains(&self.site(rule, node)))
    }

    pub(crate) fn log_entry(&self, rule: &'static str, node: &Node, edit: &Edit) -> Option<(Site, u64)> {
        self.has_open_sizes().then(|| (self.site(rule, node), self.digest_of(edit)))
    }

    pub(crate) fn log(&mut self, entry: Option<(Site, u64)>) {
        let pass = self.history.lockstep.as_mut().and_then(|lockstep| lockstep.log.0.last_mut());
        pass.into_iter().for_each(|pass| pass.extend(entry.clone()));
    }

    /// One source node may have many ops of a kind, so their weights tell them apart too.
    fn site(&self, rule: &'static str, node: &Node) -> Site {
        const MAX_GLUE: usize = 8;
        let upstream = std::iter::successors(Some(node), |node| self.producer(node.input(0)));
        let mut hasher = DefaultHasher::new();
        upstream.take(MAX_GLUE).find_map(|node| node.trace.names().next()).hash(&mut hasher);
        outline(&node.op).hash(&mut hasher);
        let constants = node.inputs.iter().filter_map(|&input| self.constant(input));
        constants
            .filter(|constant| constant.dtype().is_float())
            .for_each(|constant| hash_constant(constant, &mut hasher));
        Site { rule, node: hasher.finish() }
    }

    fn digest_of(&self, edit: &Edit) -> u64 {
        let mut hasher = DefaultHasher::new();
        for node in &edit.nodes {
            outline(&node.op).hash(&mut hasher);
            // A file fixes the shape of the state that this op holds.
            if matches!(node.op, Op::Lstm { .. }) {
                let state = node.input(lstm::HIDDEN);
                let added = state.index().checked_sub(self.value_count());
                added.map_or_else(|| self.ty(state), |added| &edit.values[added].ty).shape.hash(&mut hasher);
            }
        }
        for value in &edit.values {
            if let Origin::Constant(constant) = &value.origin {
                hash_constant(constant, &mut hasher);
            }
        }
        hasher.finish()
    }

    /// Fails with the first node that `other`, which is this model at other sizes, does not have too.
    pub fn check_in_step(&self, other: &Graph) -> Result<()> {
        let is_alike = |(own, theirs): &(&Node, &Node)| {
            (own.op == theirs.op || outline(&own.op) == outline(&theirs.op))
                && own.inputs == theirs.inputs
                && own
                    .outputs
                    .iter()
                    .map(|&output| self.ty(output).rank())
                    .eq(theirs.outputs.iter().map(|&output| other.ty(output).rank()))
        };
        let differing = self.nodes().zip(other.nodes()).find(|pair| !is_alike(pair));
        let is_same_interface =
            self.outputs.iter().map(|port| port.value).eq(other.outputs.iter().map(|port| port.value));
        let trace = match differing {
            Some((own, theirs)) => [&own.trace, &theirs.trace].into_iter().find(|trace| !trace.is_empty()),
            None if self.node_count() == other.node_count() && is_same_interface => return Ok(()),
            None => self.nodes().chain(other.nodes()).last().map(|node| &node.trace),
        };
        Err(cannot_stay_open("it takes other ops at other sizes", trace.unwrap_or(&Trace::default())))
    }

    /// Where its constants equal those of `other`, it takes those, so that each size does not hold its own.
    pub fn share_constants_of(&mut self, other: &Graph) {
        for (own, theirs) in self.values.iter_mut().zip(&other.values) {
            if let (Origin::Constant(own), Origin::Constant(theirs)) = (&mut own.origin, &theirs.origin)
                && (own.bytes().as_ptr() == theirs.bytes().as_ptr() && own.ty() == theirs.ty() || own == theirs)
            {
                *own = theirs.clone();
            }
        }
    }
}

impl Vetoes {
    /// Vetoes the rule at which the `logs` first part, at all the places where they differ in it. Returns whether they do.
    pub fn add_first_difference(&mut self, logs: &[PatchLog]) -> bool {
        for pass in 0..logs.iter().map(|log| log.0.len()).max().unwrap_or(0) {
            let patches = logs.iter().map(|log| log.0.get(pass).map_or(&[][..], Vec::as_slice)).collect_vec();
            let counts: Vec<HashMap<_, _>> = patches.iter().map(|patches| patches.iter().counts()).collect();
            let differs =
                |(_, patch): &(usize, &(Site, u64))| !counts.iter().map(|counts| counts.get(patch)).all_equal();
            let differing = patches.iter().flat_map(|patches| patches.iter().enumerate()).filter(differs).collect_vec();
            if let Some((_, (first, _))) = differing.iter().min_by_key(|(place, _)| *place) {
                let sites = differing.iter().map(|(_, (site, _))| site).filter(|site| site.rule == first.rule);
                Arc::make_mut(&mut self.0).extend(sites.cloned());
                return true;
            }
        }
        false
    }

    pub fn extend(&mut self, other: &Self) {
        Arc::make_mut(&mut self.0).extend(other.0.iter().cloned());
    }
}

/// The error for the source nodes of `trace`, which hold only at one size.
pub fn cannot_stay_open(why: &str, trace: &Trace) -> Error {
    let layer = trace.names().next().map_or("an op".to_owned(), |name| format!("layer {name}"));
    Error::unsupported(format!("{layer} cannot follow an open size: {why}"))
        .at(trace)
        .help("leave that size fixed, or list the sizes that you need with --size, which gives a signature for each")
}

/// What must be the same at every size.
fn outline(op: &Op) -> String {
    format!("{:?}", op.without_sizes().as_ref().unwrap_or(op))
}

fn hash_constant(constant: &Tensor, hasher: &mut DefaultHasher) {
    const SAMPLED_BYTES: usize = 1 << 12;
    let bytes = constant.bytes();
    (constant.shape(), &bytes[..bytes.len().min(SAMPLED_BYTES)]).hash(hasher);
}
