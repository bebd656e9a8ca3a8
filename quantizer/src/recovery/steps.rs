//! Lets the sweep walk through loops and branches, which it cannot run node by node.
//!
//! Each sample stands for one step of a loop: the body starts from what the float model carried into that step. After the
//! loop or the branch, the sweep goes on from the float model's results.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use quantize_engine::{Kernels, Program, Session};
use quantize_graph::{Graph, Loop, Node, NodeId, Result, Structure, Tensor, ValueId};
use rayon::prelude::*;

#[derive(Default)]
pub(super) struct Steps {
    /// The nodes that are not swept: those in branches, in inner loops, and in loops that may not run.
    skipped: HashSet<NodeId>,
    /// What the ends and starts that are swept give, for each sample.
    pub recorded: HashMap<ValueId, Vec<Tensor>>,
}

impl Steps {
    pub fn record(graph: &Graph, samples: &[Vec<Tensor>]) -> Result<Self> {
        if !graph.has_control_flow() {
            return Ok(Self::default());
        }
        let structure = Structure::of(graph)?;
        let outermost = structure.main().nodes.iter().map(|&node| graph.node(node));
        let counted = |end| {
            Loop::ending_in(graph, end).and_then(|found| Some((found.count(graph).filter(|&steps| steps > 0)?, found)))
        };
        let loops = outermost.filter_map(counted).collect_vec();
        let is_flat = |found: &Loop<'_>| found.body(graph).iter().all(|node| !node.op.steers());
        let loops = loops.into_iter().filter(|(_, found)| is_flat(found)).collect_vec();
        let inside = loops.iter().flat_map(|(_, found)| &structure.bodies_of(found.end)[0].nodes);
        let swept: HashSet<_> = structure.main().nodes.iter().chain(inside).copied().collect();

        // For each value to record: in which of its appearances.
        let steering = graph.nodes().filter(|node| node.op.steers() && swept.contains(&node.id));
        let steps_of =
            |node: &Node| loops.iter().find(|(_, found)| found.start.id == node.id).map_or(1, |(steps, _)| *steps);
        let appearances: HashMap<_, _> = steering
            .flat_map(|node| node.outputs.iter().map(move |&output| (output, node)))
            .map(|(output, node)| (output, steps_of(node)))
            .collect();
        let record = |session: &mut Session<'_>, (sample, inputs): (usize, &Vec<Tensor>)| {
            let (mut seen, mut kept) = (HashMap::new(), Vec::new());
            session.run_observed(inputs, &mut |value, data| {
                let Some(&steps) = appearances.get(&value) else { return };
                let count: &mut usize = seen.entry(value).or_default();
                if *count == fastrand::Rng::with_seed(sample as u64).usize(..steps) {
                    kept.push(
                        Tensor::from_bytes(graph.ty(value).clone(), data.to_vec().into()).map(|tensor| (value, tensor)),
                    );
                }
                *count += 1;
            })?;
            kept.into_iter().collect::<Result<Vec<_>>>()
        };
        let program = Program::new(graph, Kernels::Reference)?;
        let runs: Vec<_> =
            samples.par_iter().enumerate().map_init(|| program.session(), record).collect::<Result<_>>()?;
        let skipped = graph.nodes().map(|node| node.id).filter(|node| !swept.contains(node)).collect();
        Ok(Self { skipped, recorded: runs.into_iter().flatten().into_group_map() })
    }

    pub fn skip(&mut self, node: &Node) {
        self.skipped.insert(node.id);
    }

    pub fn skips(&self, node: &Node) -> bool {
        self.skipped.contains(&node.id)
    }
}
