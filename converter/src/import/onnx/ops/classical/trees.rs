//! Ensembles of decision trees. All trees are walked at once, a level at a time, by gathers from tables of their nodes.

use std::collections::HashMap;

use itertools::{Itertools, izip};
use quantize_graph::{Binary, Build, Comparison, DType, Error, Op, Reduction, Result, Tensor, ValueId};

use super::{features, for_both_classes, labels_and_scores, transformed};
use crate::import::builder::Builder;
use crate::import::compose::{select, table_size, take};
use crate::import::onnx::call::{Call, Item, required, unsupported_mode};

const MAX_DEPTH: usize = 256;

struct Forest {
    /// Of each node, by its tree and its number there.
    places: HashMap<(i64, i64), usize>,
    roots: Vec<i32>,
    /// Where each node leads if its test fails, and if it holds. A leaf leads to itself.
    children: [Vec<i32>; 2],
    test: Comparison,
}

fn damaged() -> Error {
    Error::model("its lists of nodes and weights do not fit each other")
}

fn list<'m>(call: &Call<'m>, name: &str) -> Result<&'m [i64]> {
    required(call.ints(name)?, name)
}

impl Forest {
    fn of(call: &Call<'_>) -> Result<Self> {
        let (trees, numbers, modes) =
            (list(call, "nodes_treeids")?, list(call, "nodes_nodeids")?, call.texts("nodes_modes")?);
        let places: HashMap<_, _> = izip!(trees, numbers).map(|(&tree, &number)| (tree, number)).zip(0..).collect();
        let children = |name: &str| -> Result<Vec<i32>> {
            let child = |(own, (&tree, &number, &mode))| {
                if mode == "LEAF" { Some(own) } else { places.get(&(tree, number)).copied() }
            };
            let found = izip!(trees, list(call, name)?, &modes).enumerate().map(child).map(|place| Some(place? as i32));
            found.collect::<Option<Vec<_>>>().filter(|found| found.len() == trees.len()).ok_or_else(damaged)
        };
        let children = [children("nodes_falsenodeids")?, children("nodes_truenodeids")?];
        let test = match modes.iter().copied().filter(|&mode| mode != "LEAF").all_equal_value() {
            Ok("BRANCH_LEQ") | Err(None) => Comparison::LessEqual,
            Ok("BRANCH_LT") => Comparison::Less,
            Ok("BRANCH_GTE") => Comparison::GreaterEqual,
            Ok("BRANCH_GT") => Comparison::Greater,
            Ok(other) | Err(Some((_, other))) => return Err(unsupported_mode("mode", other)),
        };
        let roots = trees.iter().zip(0..).unique_by(|(tree, _)| **tree).map(|(_, place)| place).collect();
        call.floats("nodes_hitrates")?;
        Ok(Self { places, roots, children, test })
    }

    fn depth(&self) -> Result<usize> {
        let below = |level: &Vec<i32>| {
            let children =
                level.iter().flat_map(|&node| self.children.iter().map(move |side| (node, side[node as usize])));
            Some(children.filter(|(node, child)| node != child).map(|(_, child)| child).unique().collect_vec())
        };
        let mut levels = std::iter::successors(Some(self.roots.clone()), below).skip(1).take(MAX_DEPTH);
        levels
            .position(|level| level.is_empty())
            .ok_or_else(|| Error::unsupported(format!("a tree is over {MAX_DEPTH} deep")))
    }

    /// `[samples, trees]`.
    fn leaves(&self, b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
        let (x, count) = (features(b, call)?, self.children[0].len());
        let (columns, thresholds) = (list(call, "nodes_featureids")?, call.floats("nodes_values")?);
        if [columns.len(), thresholds.len()] != [count; 2]
            || columns.iter().any(|&it| !(0..b.shape_of(x)[1] as i64).contains(&it))
        {
            return Err(damaged());
        }
        let takes_gaps = call.ints("nodes_missing_value_tracks_true")?.filter(|flags| flags.contains(&1));
        let takes_gaps = takes_gaps
            .map(|flags| b.literal(Tensor::from_f64(DType::Bool, [flags.len()], flags.iter().map(|&it| it as f64))));
        let columns = b.literal(Tensor::vector(columns.iter().map(|&column| column as i32).collect()));
        let thresholds = b.literal(Tensor::vector(thresholds.to_vec()));
        let [if_false, if_true, roots] =
            [&self.children[0], &self.children[1], &self.roots].map(|it| b.literal(Tensor::vector(it.clone())));
        let mut nodes = b.broadcast_to(roots, &[b.shape_of(x)[0], self.roots.len()])?;
        for _ in 0..self.depth()? {
            let values =
                take(b, columns, 0, nodes).and_then(|at| b.add(Op::Gather { axis: 1, batch_dims: 1 }, &[x, at]))?;
            let mut holds =
                take(b, thresholds, 0, nodes).and_then(|limits| b.add(Op::Compare(self.test), &[values, limits]))?;
            if let Some(takes_gaps) = takes_gaps {
                let (is_gap, takes) =
                    (b.add(Op::Compare(Comparison::NotEqual), &[values; 2])?, take(b, takes_gaps, 0, nodes)?);
                holds = b
                    .binary(Binary::LogicalAnd, is_gap, takes)
                    .and_then(|gap| b.binary(Binary::LogicalOr, holds, gap))?;
            }
            let (if_true, if_false) = (take(b, if_true, 0, nodes)?, take(b, if_false, 0, nodes)?);
            nodes = select(b, holds, if_true, if_false)?;
        }
        Ok(nodes)
    }
}

/// `[samples, width]`. The attributes of the leaves' weights start with `prefix`. With a `width` of 1, all count alike.
fn scores(b: &mut Builder, call: &Call<'_>, prefix: &str, width: usize, kind: Reduction) -> Result<ValueId> {
    let (forest, of) = (Forest::of(call)?, |name: &str| list(call, &format!("{prefix}_{name}")));
    let shape = [forest.children[0].len(), width];
    let mut table = vec![0f32; table_size(&shape)?];
    for (&tree, &node, &column, weight) in
        izip!(of("treeids")?, of("nodeids")?, of("ids")?, call.floats(&format!("{prefix}_weights"))?)
    {
        let column = if width == 1 { Some(0) } else { usize::try_from(column).ok().filter(|&column| column < width) };
        let (row, column) = forest.places.get(&(tree, node)).zip(column).ok_or_else(damaged)?;
        table[row * width + column] += weight;
    }
    let (table, leaves) = (b.literal(Tensor::new(shape, table)), forest.leaves(b, call)?);
    let scores = take(b, table, 0, leaves).and_then(|votes| b.reduce(kind, votes, &[1], false))?;
    match call.floats("base_values")? {
        [] => Ok(scores),
        bases if bases.len() == width => {
            let bases = b.literal(Tensor::vector(bases.to_vec()));
            b.binary(Binary::Add, scores, bases)
        }
        bases => Err(Error::unsupported(format!("it has {} base values for {width} scores", bases.len()))),
    }
}

pub(super) fn regress(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let kind = match call.text("aggregate_function", "SUM")? {
        "SUM" => Reduction::Sum,
        "AVERAGE" => Reduction::Mean,
        other => return Err(unsupported_mode("aggregate_function", other)),
    };
    scores(b, call, "target", call.count("n_targets", Some(1))?, kind).and_then(|scores| transformed(b, call, scores))
}

/// Of two classes, only the second may be scored: by a probability, or else by a margin.
pub(super) fn classify(b: &mut Builder, call: &Call<'_>) -> Result<Vec<Item>> {
    const LABELS: &str = "classlabels_int64s";
    let classes = call.ints(LABELS)?.map_or(call.texts("classlabels_strings")?.len(), <[i64]>::len);
    let scores = if classes == 2 && list(call, "class_ids")?.iter().all_equal() {
        let are_shares =
            call.text("post_transform", "NONE")? == "NONE" && call.floats("class_weights")?.iter().all(|&it| it >= 0.0);
        scores(b, call, "class", 1, Reduction::Sum).and_then(|scores| for_both_classes(b, scores, are_shares.into()))?
    } else {
        scores(b, call, "class", classes, Reduction::Sum)?
    };
    labels_and_scores(b, call, scores, LABELS)
}
