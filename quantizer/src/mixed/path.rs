//! The order in which layers rise: each move is the one that removes the most noise for what it costs.

use std::cmp::Ordering;

use itertools::Itertools;
use quantize_graph::{DType, Graph, NodeId, ValueId};
use quantize_targets::{Floats, Profile};

use super::ladder::Rung;
use super::layers::Layer;
use crate::Precision;
use crate::calibration::is_activation;
use crate::plan::{NodePlan, Plan};

/// What any move costs, as a share of the model. Among moves that are free, the noisiest layer goes first.
const LEAST_PRICE: f64 = 1e-3;

/// A move that saves this share of the model, and more time than any estimate can resolve, is made in any case.
const SAVING: f64 = 5e-3;
const LEAST_SAVED_NANOSECONDS: f64 = 1e5;

/// A layer, and the rung that it rises to, both by their places.
#[derive(Clone, Copy)]
pub(super) struct Move {
    pub layer: usize,
    pub rung: usize,
    /// Whether the layer is faster there.
    pub saves_time: bool,
    /// The noise that all layers are then expected to add.
    pub noise_left: f64,
}

/// The time and the bytes of a graph, as its nodes change precision.
pub(super) struct Costs<'g> {
    graph: &'g Graph,
    target: Profile,
    /// These two are by node index.
    precisions: Vec<Precision>,
    weight_bits: Vec<usize>,
}

impl<'g> Costs<'g> {
    pub fn of(graph: &'g Graph, plan: &Plan, target: Profile) -> Self {
        let bits = |step: &NodePlan| match &step.weight_format {
            Some(format) if format.dtype == DType::I4 => 4,
            _ => stored_bits(step.precision),
        };
        let precisions = plan.nodes.iter().map(|step| step.precision).collect();
        Self { graph, target, precisions, weight_bits: plan.nodes.iter().map(bits).collect() }
    }

    pub fn nanoseconds(&self) -> f64 {
        self.of_nodes(&self.graph.nodes().map(|node| node.id).collect_vec())[0]
    }

    /// The nanoseconds of `nodes` and of the conversions around them, and the bytes of their constants.
    fn of_nodes(&self, nodes: &[NodeId]) -> [f64; 2] {
        let nodes = nodes.iter().map(|&node| self.graph.node(node));
        let own = nodes.clone().map(|node| self.target.nanoseconds(self.graph, node, self.precisions[node.id.index()]));
        let values = nodes.clone().flat_map(|node| node.inputs.iter().chain(&node.outputs)).copied().unique();
        let conversions = values.filter(|&value| is_activation(self.graph, value)).map(|value| self.conversions(value));
        let bits = nodes.map(|node| {
            let elements = node.inputs.iter().filter_map(|&input| self.graph.constant(input)).map(|it| it.elements());
            elements.max().unwrap_or(0) * self.weight_bits[node.id.index()]
        });
        [own.chain(conversions).sum(), bits.sum::<usize>() as f64 / 8.0]
    }

    fn conversions(&self, value: ValueId) -> f64 {
        /// Of a tensor with more readers, these stand for all.
        const MOST_READERS: usize = 8;
        let ends = self.graph.producer(value).into_iter().chain(self.graph.users(value).take(MOST_READERS));
        let mut precisions = ends.map(|node| self.precisions[node.id.index()]).unique_by(|it| it.integer_type());
        let made = precisions.next().unwrap_or(Precision::Float32);
        precisions.map(|read| self.target.conversion_nanoseconds(self.graph.ty(value).elements(), [made, read])).sum()
    }

    fn raise(&mut self, nodes: &[NodeId], rung: Rung) {
        for node in nodes {
            let precision = rung.precision.max(self.precisions[node.index()]);
            (self.precisions[node.index()], self.weight_bits[node.index()]) = (precision, stored_bits(precision));
        }
    }

    /// What raising `nodes` would add, to the time and to the bytes.
    fn increase(&mut self, nodes: &[NodeId], rung: Rung) -> [f64; 2] {
        let saved =
            nodes.iter().map(|node| (self.precisions[node.index()], self.weight_bits[node.index()])).collect_vec();
        let before = self.of_nodes(nodes);
        self.raise(nodes, rung);
        let after = self.of_nodes(nodes);
        for (node, saved) in nodes.iter().zip(saved) {
            (self.precisions[node.index()], self.weight_bits[node.index()]) = saved;
        }
        [after[0] - before[0], after[1] - before[1]]
    }
}

fn stored_bits(precision: Precision) -> usize {
    match precision {
        Precision::Int8 | Precision::Int16 | Precision::Dynamic | Precision::WeightOnly => 8,
        Precision::Float16 => 16,
        Precision::Float32 => 32,
    }
}

/// A move that a layer could make next.
#[derive(Clone, Copy)]
struct Offer {
    layer: usize,
    rung: usize,
    saves_time: bool,
    /// Whether it brings floats to a target that may have no hardware for them.
    is_last_resort: bool,
    /// The noise that it removes, over its price.
    worth: f64,
}

impl Offer {
    fn rank(&self, other: &Self) -> Ordering {
        let class = |offer: &Self| (!offer.is_last_resort, offer.saves_time);
        class(self).cmp(&class(other)).then(self.worth.total_cmp(&other.worth))
    }
}

struct Walk<'w> {
    layers: &'w [&'w Layer<'w>],
    rungs: &'w [Rung],
    costs: Costs<'w>,
    /// The nanoseconds and the bytes that the model starts with.
    whole: [f64; 2],
    /// These two are by layer.
    next_rungs: Vec<usize>,
    noises: Vec<f64>,
}

/// Every move, until each layer is on the top rung. A share of the model's time costs as much as that share of its bytes.
/// The conversions around a layer count, so it gets cheaper once its neighbours have risen.
pub(super) fn path(layers: &[&Layer<'_>], rungs: &[Rung], costs: Costs<'_>) -> Vec<Move> {
    /// With more layers, several move between two looks at the prices.
    const MOST_LOOKS: usize = 100;
    let whole = costs.of_nodes(&costs.graph.nodes().map(|node| node.id).collect_vec()).map(|total| total.max(1.0));
    let noises = layers.iter().map(|layer| layer.noise).collect();
    let mut walk = Walk { layers, rungs, costs, whole, next_rungs: vec![0; layers.len()], noises };
    let (mut moves, mut noise_left) = (Vec::new(), 0.0);
    loop {
        let offers =
            (0..layers.len()).filter_map(|layer| walk.best_offer(layer)).sorted_by(|a, b| b.rank(a)).collect_vec();
        if offers.is_empty() {
            break;
        }
        for Offer { layer, rung, saves_time, .. } in offers.into_iter().take(layers.len().div_ceil(MOST_LOOKS)) {
            walk.costs.raise(&layers[layer].nodes, rungs[rung]);
            let removed = (walk.noises[layer] - layers[layer].noises[rung]).max(0.0);
            (walk.next_rungs[layer], walk.noises[layer]) = (rung + 1, walk.noises[layer] - removed);
            moves.push(Move { layer, rung, saves_time, noise_left: removed });
        }
    }
    // Added up from the end, so that the last terms are not lost beside the first.
    for step in moves.iter_mut().rev() {
        noise_left += std::mem::replace(&mut step.noise_left, noise_left);
    }
    let lasting: f64 = walk.noises.iter().sum();
    moves.iter_mut().for_each(|step| step.noise_left += lasting);
    moves
}

impl Walk<'_> {
    fn best_offer(&mut self, layer: usize) -> Option<Offer> {
        let rungs = (self.next_rungs[layer]..self.rungs.len())
            .filter(|&rung| self.suits(layer, self.rungs[rung]))
            .collect_vec();
        let offers = rungs.into_iter().map(|rung| self.offer(layer, rung)).collect_vec();
        // A rung that removes nothing is passed over, for the first of the floats.
        let is_idle = |offer: &Offer| offer.worth <= 0.0 && self.rungs[offer.rung].precision < Precision::Float16;
        offers.into_iter().reduce(|best, offer| {
            if offer.rank(&best).is_gt() || (is_idle(&best) && !offer.is_last_resort) { offer } else { best }
        })
    }

    fn suits(&self, layer: usize, rung: Rung) -> bool {
        let layer = self.layers[layer];
        let least = layer.nodes.iter().map(|node| self.costs.precisions[node.index()]).min();
        match Some(rung.precision).cmp(&least) {
            Ordering::Less => false,
            Ordering::Equal => rung.widens_weights && layer.has_weights(self.costs.graph),
            Ordering::Greater => rung.precision != Precision::Dynamic || layer.has_weights(self.costs.graph),
        }
    }

    fn offer(&mut self, layer: usize, rung: usize) -> Offer {
        let [time, bytes] = self.costs.increase(&self.layers[layer].nodes, self.rungs[rung]);
        let price = time / self.whole[0] + bytes / self.whole[1];
        // Floats count alike, so that the narrowest is tried first.
        let left = if self.rungs[rung].precision >= Precision::Float16 { 0.0 } else { self.layers[layer].noises[rung] };
        let worth = (self.noises[layer] - left) / (price.max(0.0) + LEAST_PRICE);
        let is_last_resort =
            self.costs.target.floats != Floats::Fast && self.rungs[rung].precision.integer_type().is_none();
        let saves_time = price < -SAVING && -time > LEAST_SAVED_NANOSECONDS && self.costs.target.floats == Floats::Fast;
        Offer { layer, rung, saves_time, is_last_resort, worth }
    }
}
