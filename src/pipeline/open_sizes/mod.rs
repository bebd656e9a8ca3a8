//! Sizes that stay open. Every pass, the engine and the quantizer see fixed shapes; the model goes through them at several.
//! That holds for the sizes that the app chooses, and for those that the model decides as it runs.
//!
//! 1. [`probes`] imports it at other sizes, and [`constants`] has it compute those constants that differ between them.
//! 2. [`OpenSizes::settle`] vetoes each rewrite that does not apply alike at all sizes.
//! 3. The example is quantized, and [`replay`] gives the result the other sizes.
//! 4. The writer computes what differs between those from the shapes of tensors. It is not shown the first [`WITHHELD`]
//!    sizes, and the file is checked at them.

mod constants;
mod growth;
mod probes;
mod replay;

use itertools::{Itertools, izip};
use quantize_engine::{Kernels, run_by_node};
use quantize_graph::{Error, Graph, Op, Result, Tensor, Trace, Vetoes, cannot_stay_open};
use quantize_passes::{self as passes, PassOptions};
use quantize_quantizer::{Precision, Progress, Settings};

pub(super) use self::probes::{Probes, decided_lengths};
use super::verify::{Integers, is_negligible, seeded};

/// How many of the other sizes only check the result.
pub(super) const WITHHELD: usize = 2;
/// Each round vetoes one rule in one pass.
const MAX_ROUNDS: usize = 500;

pub(super) struct OpenSizes {
    pub vetoes: Vetoes,
    /// The simplified graph at each other size.
    others: Vec<Graph>,
    /// Layers that must stay in float, since their ranges or their integer kernels would fail at some size.
    pub float_layers: Vec<String>,
}

impl OpenSizes {
    pub fn settle(probes: &Probes<'_>, options: &PassOptions, settings: &Settings) -> Result<Self> {
        let mut vetoes = Vetoes::default();
        let literal = [&probes.example].into_iter().chain(probes.others.iter().map(|probe| &probe.graph)).collect_vec();
        let simplify = |graph: &mut Graph| passes::simplify(graph, options).map(drop);
        let mut simplified = rewrite_alike(&literal, &mut vetoes, &simplify, probes.progress())?;

        let float_layers = if settings.needs_ranges() { growth::layers_for_float(&simplified) } else { Vec::new() };
        let settings = settings.raising(float_layers.iter().map(|name| (name.as_str(), Precision::Float32)));
        let expand = |graph: &mut Graph| settings.expanded(graph).map(|expanded| *graph = expanded);
        let mut further = vetoes.clone();
        rewrite_alike(&simplified.iter().collect_vec(), &mut further, &expand, probes.progress())?;
        // A rule that is vetoed on the way to the target may be among those that simplify, too.
        if further != vetoes {
            simplified = rewrite_alike(&literal, &mut further, &simplify, probes.progress())?;
        }
        Ok(Self { vetoes: further, others: simplified.split_off(1), float_layers })
    }

    /// A copy of one size's graph, which takes only the rewrites that all sizes take.
    pub fn in_step(&self, graph: &Graph) -> Graph {
        with_vetoes(graph, &self.vetoes)
    }

    /// `lowered` at its own size, and then at the others. It is one signature, `simplified`, of what `settings` made of
    /// `joined`.
    pub fn at_each_size(
        &self,
        lowered: &Graph,
        simplified: &Graph,
        joined: &Graph,
        settings: &Settings,
    ) -> Result<Vec<Graph>> {
        let vetoes = joined.vetoes();
        let expanded = |graph: &Graph| settings.expanded(&with_vetoes(graph, &vetoes));
        let (example, mut sizes) = (expanded(simplified)?, vec![with_vetoes(lowered, &vetoes)]);
        for other in &self.others {
            sizes.push(with_vetoes(&replay::resized(lowered, &example, &expanded(other)?)?, &vetoes));
        }
        Ok(sizes)
    }
}

fn with_vetoes(graph: &Graph, vetoes: &Vetoes) -> Graph {
    let mut graph = graph.clone();
    graph.keep_in_step(vetoes);
    graph
}

/// What `rewrite` makes of each of `graphs`, once `vetoes` holds all that it would not do to every one.
fn rewrite_alike(
    graphs: &[&Graph],
    vetoes: &mut Vetoes,
    rewrite: &dyn Fn(&mut Graph) -> Result<()>,
    progress: &dyn Progress,
) -> Result<Vec<Graph>> {
    // The size that last differed goes first, so that most rounds end early.
    let mut order = (1..graphs.len()).collect_vec();
    'round: for _ in 0..MAX_ROUNDS {
        let mut done = graphs.iter().map(|graph| with_vetoes(graph, vetoes)).collect_vec();
        let (example, others) = done.split_at_mut(1);
        let example = &mut example[0];
        rewrite(example)?;
        for turn in 0..order.len() {
            progress.poll()?;
            let other = &mut others[order[turn] - 1];
            rewrite(other)?;
            if vetoes.add_first_difference(&[example.patch_log(), other.patch_log()]) {
                order[..=turn].rotate_right(1);
                continue 'round;
            }
            example.check_in_step(other)?;
            other.share_constants_of(example);
        }
        return Ok(done);
    }
    Err(Error::internal("the rewrites of the model's sizes never fall into step"))
}

/// Holds what the file gives at a withheld size against `wanted`, the graph that it should be there.
pub(super) fn check_written(wanted: &Graph, read_back: Result<Graph>) -> Result<()> {
    const WHY: &str = "its sizes follow no formula that we can write";
    let read_back = read_back.map_err(|error| cannot_stay_open(WHY, &Trace::default()).detail(error.to_string()))?;
    let run = |graph: &Graph, sample: &[Tensor]| {
        let given = sample[..graph.visible_inputs().len()].iter().cloned();
        let inputs = given.chain(graph.kept_states().map(|state| graph.initial_value(state))).collect();
        run_by_node(graph, Kernels::Reference, &[inputs]).ok()?.pop()
    };
    let samples = Integers::ALL.into_iter().filter_map(|integers| seeded(wanted, integers).pop());
    // Each draws other noise.
    let samples = samples.filter(|_| !wanted.nodes().any(|node| matches!(node.op, Op::Random { .. })));
    let results = samples.into_iter().find_map(|sample| Some((run(wanted, &sample)?, run(&read_back, &sample))));
    for (place, (port, own)) in izip!(wanted.visible_outputs(), read_back.visible_outputs()).enumerate() {
        let has_values = results
            .as_ref()
            .is_none_or(|(wanted, got)| got.as_ref().is_some_and(|got| is_negligible(&wanted[place], &got[place])));
        if wanted.shape(port.value) != read_back.shape(own.value) || !has_values {
            return Err(cannot_stay_open(WHY, &first_misshapen(wanted, &read_back))
                .detail(format!("at another size, output {} would be wrong", port.name)));
        }
    }
    Ok(())
}

/// The first layer with a result whose shape no op of it has in the file.
fn first_misshapen(wanted: &Graph, read_back: &Graph) -> Trace {
    let shapes =
        read_back.nodes().map(|node| (node.trace.joined_names(), read_back.shape(node.output()))).into_group_map();
    let mut nodes = wanted.nodes();
    let misshapen = nodes.find(|node| {
        shapes.get(&node.trace.joined_names()).is_some_and(|shapes| !shapes.contains(&wanted.shape(node.output())))
    });
    misshapen.map(|node| node.trace.clone()).unwrap_or_default()
}
