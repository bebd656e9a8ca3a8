//! Attention: `softmax(q · kᵀ) · v`, between the layers that make `q`, `k` and `v` and the one that joins the heads.

use itertools::{Itertools, izip};
use quantize_graph::shape::inverse;
use quantize_graph::{Activation, Binary, Build, Graph, Node, Op, Patch, Result, Rewrite, ValueId};
use quantize_passes::matching::{either_order, is_reshape, keeps_shape, number, operands, require};
use quantize_passes::views::{Axis, Spelling, View};

use super::IsFree;
use super::dense::Dense;
use super::survey::{Channels, Survey};
use crate::plan::LONGEST_INT8_ROW;

const LONGEST_PATH: usize = 8;
/// No channel is scaled further from the usual one, since a quiet channel may wake.
const MOST_GAIN: f32 = 8.0;

/// The two products around a softmax.
pub(super) struct Attention<'g> {
    scoring: &'g Node,
    /// What scales, masks and reshapes the scores, and then the softmax.
    pub rows: Vec<&'g Node>,
    weighing: &'g Node,
}

impl<'g> Attention<'g> {
    pub fn around(graph: &'g Graph, softmax: &'g Node) -> Option<Self> {
        require!(matches!(softmax.op, Op::Softmax { .. }));
        let mut rows = rows_from_scores(graph, softmax, LONGEST_PATH)?;
        let scoring = rows.remove(0);
        let mut weighing = graph.sole_user(softmax.output())?;
        if is_reshape(weighing) && graph.shape(weighing.output()).last() == graph.shape(softmax.output()).last() {
            rows.push(weighing);
            weighing = graph.sole_user(weighing.output())?;
        }
        let shares = rows[rows.len() - 1].output();
        require!(matches!(weighing.op, Op::BatchMatMul { transpose_a: false, .. }) && weighing.input(1) != shares);
        Some(Self { scoring, rows, weighing })
    }
}

/// The product that makes the scores, and the ops from there to `last`. Those treat all scores of a row alike, or mask some.
pub(super) fn rows_from_scores<'g>(graph: &'g Graph, last: &'g Node, reach: usize) -> Option<Vec<&'g Node>> {
    let length = graph.shape(last.output()).last();
    let keeps_shifts = match last.op {
        Op::BatchMatMul { .. } => return Some(vec![last]),
        Op::Softmax { .. } | Op::Reshape { .. } => true,
        Op::Binary { kind: Binary::Add, activation: Activation::None } => true,
        Op::Binary { kind: Binary::Mul, activation: Activation::None } => scaling(graph, last).is_some(),
        Op::Select => last.inputs[1..].iter().any(|&side| number(graph, side).is_some_and(is_mask)),
        _ => false,
    };
    require!(keeps_shifts && reach > 0);
    let from = |&scores: &ValueId| {
        require!(
            graph.shape(scores).last() == length && graph.ty(scores).elements() == graph.ty(last.output()).elements()
        );
        rows_from_scores(graph, graph.sole_producer(scores)?, reach - 1)
    };
    Some([last.inputs.iter().find_map(from)?, vec![last]].concat())
}

fn is_mask(number: f32) -> bool {
    number <= quantize_targets::masks::MASKED_BELOW
}

/// The operand and the factor of a product with a number.
fn scaling(graph: &Graph, node: &Node) -> Option<(ValueId, f32)> {
    let with_number = |[x, factor]: [ValueId; 2]| Some((x, number(graph, factor)?));
    either_order(operands(node, Binary::Mul)?)
        .into_iter()
        .find_map(with_number)
        .filter(|&(x, _)| keeps_shape(graph, node, x))
}

/// An operand of attention that is a dense layer's result, cut into heads.
struct Projection<'g, 's> {
    layer: Dense<'g>,
    seen: &'s Channels,
    /// From the layer on.
    nodes: Vec<&'g Node>,
    factor: f32,
    /// The layer's channel for each head and place in it.
    channels: Vec<usize>,
    /// For each leading axis of the operand, its size if it counts heads.
    heads: Vec<usize>,
    /// The operand, from a layer that has only those channels.
    spelling: Spelling,
}

impl<'g, 's> Projection<'g, 's> {
    /// `is_transposed` says that the operand has its tokens last.
    fn of(graph: &'g Graph, operand: ValueId, is_transposed: bool, survey: &'s Survey) -> Option<Self> {
        let (mut path, mut factor, mut value) = (Vec::new(), 1.0, operand);
        let layer = loop {
            let maker = graph.producer(value).filter(|_| path.len() < LONGEST_PATH)?;
            if let Some((x, by)) = scaling(graph, maker) {
                path.push((maker, None));
                (factor, value) = (factor * by, x);
            } else if View::can_follow(maker) {
                path.push((maker, Some(value)));
                value = maker.input(0);
            } else {
                break Dense::unshared(graph, maker).filter(|_| maker.op.activation() == Some(Activation::None))?;
            }
        };
        require!(feeds_only_products(graph, value, LONGEST_PATH));
        let mut moves = path.iter().rev().filter_map(|&(node, result)| Some((node, result?)));
        let view =
            moves.try_fold(View::whole(graph.shape(value)), |view, (node, result)| view.through(node, result))?;
        let width = layer.bias.len();
        let tokens_first = if is_transposed { with_last_axes_swapped(&view) } else { view };
        let (channels, heads) = channels_of(&tokens_first, width)?;
        let mut narrowed = narrowed(&tokens_first, width, channels.len());
        if is_transposed {
            narrowed = with_last_axes_swapped(&narrowed);
        }
        let spelling = narrowed.spelling(graph.ty(value).elements() / width * channels.len())?;
        let nodes = [layer.node].into_iter().chain(path.iter().rev().map(|(node, _)| *node)).collect();
        Some(Self { seen: survey.of(graph, value)?, layer, nodes, factor, channels, heads, spelling })
    }

    /// These two are in the operand's units.
    fn means(&self) -> Vec<f32> {
        self.channels.iter().map(|&channel| self.factor * self.seen.means[channel]).collect()
    }

    fn reaches(&self, centres: &[f32]) -> Vec<f32> {
        let reach =
            |(&channel, centre): (&usize, &f32)| self.factor.abs() * self.seen.reach(channel, centre / self.factor);
        self.channels.iter().zip(centres).map(reach).collect()
    }

    /// Adds `(operand − centres) · gains`.
    fn add(&self, patch: &mut Patch<'_>, centres: &[f32], gains: &[f32]) -> Result<ValueId> {
        let (mut weights, mut bias) = (Vec::new(), Vec::new());
        for (&channel, centre, gain) in izip!(&self.channels, centres, gains) {
            weights.extend(self.layer.row(channel).iter().map(|weight| weight * self.factor * gain));
            bias.push((self.layer.bias[channel] * self.factor - centre) * gain);
        }
        let made = self.layer.add_with(patch, self.layer.node.input(0), weights, bias)?;
        let moves = quantize_graph::Trace::merged(self.nodes[1..].iter().map(|node| &node.trace));
        self.spelling.add(patch.tracing(&moves), made)
    }
}

/// If something else read the layer, as a cache of keys does, it would be computed twice.
fn feeds_only_products(graph: &Graph, value: ValueId, reach: usize) -> bool {
    let leads_there = |user: &Node| {
        let hands_on = reach > 0 && (View::can_follow(user) || scaling(graph, user).is_some());
        matches!(user.op, Op::BatchMatMul { .. })
            || (hands_on && user.outputs.iter().all(|&result| feeds_only_products(graph, result, reach - 1)))
    };
    !graph.is_output(value) && graph.users(value).len() <= 3 && graph.users(value).all(leads_there)
}

fn with_last_axes_swapped(view: &View) -> View {
    let (mut view, rank) = (view.clone(), view.axes.len());
    view.axes.swap(rank - 2, rank - 1);
    view
}

/// For a view `[…, tokens, depth]` of rows that are `width` long: the channels that it covers, in its order, and the size
/// of each leading axis that runs along channels.
fn channels_of(view: &View, width: usize) -> Option<(Vec<usize>, Vec<usize>)> {
    let is_of_rows = |axis: &Axis| axis.size == 1 || axis.stride.is_multiple_of(width);
    let [leading @ .., tokens, depth] = &view.axes[..] else { return None };
    require!(is_of_rows(tokens) && !is_of_rows(depth) && view.offset < width);
    let mut channels = vec![view.offset];
    for axis in view.axes.iter().filter(|axis| !is_of_rows(axis)) {
        let steps = (0..axis.size).map(|index| index * axis.stride);
        channels = channels.into_iter().cartesian_product(steps).map(|(first, step)| first + step).collect();
    }
    require!(channels.iter().all(|&channel| channel < width));
    let heads = leading.iter().map(|axis| if is_of_rows(axis) { 1 } else { axis.size });
    Some((channels, heads.skip_while(|&size| size == 1).collect()))
}

/// The same view, of rows that have only its `channels`, in its order.
fn narrowed(view: &View, width: usize, channels: usize) -> View {
    let mut inner = channels;
    let narrow = |&Axis { size, stride }: &Axis| {
        if size == 1 || stride.is_multiple_of(width) {
            return Axis { size, stride: stride / width * channels };
        }
        inner /= size;
        Axis { size, stride: inner }
    };
    View { offset: 0, axes: view.axes.iter().map(narrow).collect() }
}

/// The layer that reads the weighted values.
struct Joining<'g> {
    /// From the weighted values to the layer.
    path: Vec<&'g Node>,
    layer: Dense<'g>,
    /// Its input for each head and place in it.
    channels: Vec<usize>,
    heads: Vec<usize>,
    /// Whether rows that are wholly masked are made zero on the way, so that their probabilities do not add up to one.
    has_empty_rows: bool,
}

impl<'g> Joining<'g> {
    fn after(graph: &'g Graph, weighing: &'g Node) -> Option<Self> {
        let users = std::iter::successors(graph.sole_user(weighing.output()), |node| graph.sole_user(node.output()));
        let mut path =
            users.take(LONGEST_PATH).take_while_inclusive(|node| node.op.weight_axis().is_none()).collect_vec();
        let layer = Dense::unshared(graph, path.pop()?)?;
        let mut view = View::whole(graph.shape(layer.node.input(0)));
        let mut has_empty_rows = false;
        for node in path.iter().rev() {
            match &node.op {
                Op::Reshape { .. } => view = view.reshaped(graph.shape(node.input(0)))?,
                Op::Transpose { permutation } => view = view.transposed(&inverse(permutation)),
                _ => {
                    let [x, factor] = operands(node, Binary::Mul)?;
                    require!(x == weighing.output() && keeps_shape(graph, node, x));
                    require!(graph.shape(factor).last().is_none_or(|&size| size == 1));
                    has_empty_rows = true;
                }
            }
        }
        let (channels, heads) = channels_of(&view, layer.inputs)?;
        Some(Self { path, layer, channels, heads, has_empty_rows })
    }

    /// Adds the layer, for values that became `(v − centres) · gains`.
    fn add(&self, patch: &mut Patch<'_>, x: ValueId, centres: &[f32], gains: &[f32]) -> Result<ValueId> {
        let (mut shifts, mut undo) = (vec![0.0; self.layer.inputs], vec![1.0; self.layer.inputs]);
        for (&channel, centre, gain) in izip!(&self.channels, centres, gains) {
            (shifts[channel], undo[channel]) = (*centre, gain.recip());
        }
        let weights = self.layer.weights.iter().zip(undo.iter().cycle()).map(|(weight, undo)| weight * undo);
        self.layer.add_with(patch, x, weights.collect(), self.layer.bias_for_shifted(&shifts))
    }
}

/// Evens out the channels of queries, keys and values, which have one scale each.
///
/// A gain on a channel of the queries is undone on the keys', and one on the values' in the next layer. The mean of the
/// keys shifts each row of scores as a whole, which the softmax ignores. The mean of the values moves to the next bias.
pub(super) fn balance(graph: &Graph, softmax: &Node, survey: &Survey, is_free: IsFree<'_>) -> Rewrite {
    let Attention { scoring, rows, weighing } = Attention::around(graph, softmax)?;
    let (Op::BatchMatMul { transpose_a, transpose_b }, Op::BatchMatMul { transpose_b: has_tokens_last, .. }) =
        (&scoring.op, &weighing.op)
    else {
        return None;
    };
    let queries = Projection::of(graph, scoring.input(0), *transpose_a, survey);
    let keys = Projection::of(graph, scoring.input(1), !transpose_b, survey);
    let matching = queries.zip(keys).filter(|(queries, keys)| queries.heads == keys.heads);
    let values = Projection::of(graph, weighing.input(1), *has_tokens_last, survey);
    let joining =
        Joining::after(graph, weighing).filter(|it| values.as_ref().is_some_and(|values| values.heads == it.heads));
    let carrying = values.as_ref().zip(joining);
    require!(matching.is_some() || carrying.is_some());

    let mut nodes = Vec::new();
    matching.iter().for_each(|(queries, keys)| nodes.extend(queries.nodes.iter().chain(&keys.nodes)));
    values.iter().for_each(|values| nodes.extend(&values.nodes));
    nodes.extend([&[scoring], &rows[..], &[weighing]].concat());
    carrying.iter().for_each(|(_, joining)| nodes.extend(joining.path.iter().chain([&joining.layer.node])));
    require!(nodes.iter().all(|node| is_free(graph, node)));

    graph.replace(&nodes, |patch| {
        let mut factors = [scoring.input(0), scoring.input(1)];
        if let Some((queries, keys)) = &matching {
            let (zeros, centres) = (vec![0.0; queries.channels.len()], keys.means());
            let gains = moderate(izip!(keys.reaches(&centres), queries.reaches(&zeros)).map(|(k, q)| (k / q).sqrt()));
            let undo = gains.iter().map(|gain| gain.recip()).collect_vec();
            factors = [queries.add(patch, &zeros, &gains)?, keys.add(patch, &centres, &undo)?];
        }
        let scores = patch.tracing(&scoring.trace).add(scoring.op.clone(), &factors)?;
        let shares = repeat(patch, &rows, scoring.output(), scores)?;
        let Some((values, joining)) = &carrying else {
            // They may come from the same layer as the keys, which can then go.
            let copy = |values: &Projection<'_, '_>| {
                values.add(patch, &vec![0.0; values.channels.len()], &vec![1.0; values.channels.len()])
            };
            let values = values.as_ref().map_or(Ok(weighing.input(1)), copy)?;
            return patch.tracing(&weighing.trace).add(weighing.op.clone(), &[shares, values]);
        };

        let centres = if joining.has_empty_rows { vec![0.0; values.channels.len()] } else { values.means() };
        let weights = joining.layer.column_peaks();
        // Activations have more outliers than weights do, so they get the larger share of the evening out.
        let gain = |(reach, &channel): (f32, &usize)| weights[channel].powf(0.25) / reach.powf(0.75);
        let gains = moderate(values.reaches(&centres).into_iter().zip(&joining.channels).map(gain));
        let evened = values.add(patch, &centres, &gains)?;
        let weighted = patch.tracing(&weighing.trace).add(weighing.op.clone(), &[shares, evened])?;
        let joined = repeat(patch, &joining.path, weighing.output(), weighted)?;
        joining.add(patch, joined, &centres, &gains)
    })
}

/// Adds a chain of `nodes` again, starting from `new` in the place of `old`.
fn repeat(patch: &mut Patch<'_>, nodes: &[&Node], mut old: ValueId, mut new: ValueId) -> Result<ValueId> {
    for node in nodes {
        let operands = node.inputs.iter().map(|&input| if input == old { new } else { input }).collect_vec();
        (old, new) = (node.output(), patch.tracing(&node.trace).add(node.op.clone(), &operands)?);
    }
    Ok(new)
}

/// Relative to their median, and not too far from it.
fn moderate(gains: impl Iterator<Item = f32>) -> Vec<f32> {
    let gains = gains.collect_vec();
    let usable = gains.iter().copied().filter(|gain| gain.is_normal()).sorted_by(f32::total_cmp).collect_vec();
    let median = usable.get(usable.len() / 2).copied().unwrap_or(1.0);
    let bounded = |gain: f32| if gain.is_nan() { 1.0 } else { (gain / median).clamp(MOST_GAIN.recip(), MOST_GAIN) };
    gains.into_iter().map(bounded).collect()
}

/// In a long row most probabilities are under a step of int8, and together they matter. An int16 product is slow, and a
/// U55 has none. So what lies under a threshold and what lies over it are weighed apart, each in int8.
pub(super) fn weigh_in_two_ranges(graph: &Graph, softmax: &Node) -> Rewrite {
    /// The threshold is about so many even shares.
    const EVEN_SHARES: usize = 16;
    require!(matches!(softmax.op, Op::Softmax { .. }));
    let length = *graph.shape(softmax.output()).last().filter(|&&length| length > LONGEST_INT8_ROW)?;
    let users = std::iter::successors(Some(softmax), |node| graph.sole_user(node.output()));
    let [.., last, weighing] =
        users.take(3).take_while_inclusive(|it| it.id == softmax.id || is_reshape(it)).collect_vec()[..]
    else {
        return None;
    };
    let (shares, values) = (last.output(), *weighing.inputs.get(1)?);
    require!(matches!(weighing.op, Op::BatchMatMul { .. }) && values != shares);
    // A power of two lies on a level of the probabilities' int8 form.
    let threshold = EVEN_SHARES as f64 / length.next_power_of_two().min(256 * EVEN_SHARES) as f64;
    graph.replace(&[weighing], |patch| {
        let threshold = patch.number(threshold, shares);
        let under = patch.binary(Binary::Minimum, shares, threshold)?;
        let over = patch.add(Op::Binary { kind: Binary::Sub, activation: Activation::Relu }, &[shares, threshold])?;
        let [under, over] = [under, over].map(|part| patch.add(weighing.op.clone(), &[part, values]));
        patch.binary(Binary::Add, under?, over?)
    })
}
