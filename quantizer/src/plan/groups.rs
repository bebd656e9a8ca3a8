//! Finds the tensors that must, or had better, share a scale.

use std::collections::HashMap;

use petgraph::unionfind::UnionFind;
use quantize_graph::{Binary, DType, Graph, Node, Op, PadMode, ScaleRule, ValueId};

use crate::range::Range;
use crate::ranges::Ranges;

/// A tensor with other readers takes on a scale up to this much coarser than its own. Past that, a
/// second rounding on one path costs less than a coarser one on all of them.
pub(super) const TOLERABLE_COARSENING: f32 = 1.5;

pub(super) type GroupId = usize;

#[derive(Clone)]
pub(super) struct Group {
    pub dtype: DType,
    /// Covers every member; unknown without calibration.
    pub range: Option<Range>,
    /// A scale and zero point that a kernel, the source model or a recipe dictates.
    pub fixed: Option<(f32, i32)>,
    /// The tensor that it started from, for messages.
    pub first: ValueId,
    /// How many groups were made before it.
    serial: usize,
    /// The width of the narrowest member that more than one op reads.
    finest_shared: f32,
}

/// The group of each real operand and result of a node.
#[derive(Default)]
pub(super) struct Slots {
    pub operands: Vec<Option<GroupId>>,
    pub results: Vec<Option<GroupId>>,
}

pub(super) struct Groups<'a> {
    graph: &'a Graph,
    ranges: &'a Ranges,
    pinned: HashMap<ValueId, Range>,
    sets: UnionFind<GroupId>,
    groups: Vec<Group>,
    of_value: HashMap<(ValueId, DType), GroupId>,
}

impl<'a> Groups<'a> {
    pub fn new(graph: &'a Graph, ranges: &'a Ranges, pinned: HashMap<ValueId, Range>) -> Self {
        Self { graph, ranges, pinned, sets: UnionFind::new_empty(), groups: Vec::new(), of_value: HashMap::new() }
    }

    pub fn count(&self) -> usize {
        self.groups.len()
    }

    /// Groups merge as more nodes are placed; this is the id that `id` goes by now.
    pub fn leader(&mut self, id: GroupId) -> GroupId {
        self.sets.find_mut(id)
    }

    pub fn get(&mut self, id: GroupId) -> &mut Group {
        let leader = self.leader(id);
        &mut self.groups[leader]
    }

    /// The group that `value` has as a `dtype`, whether it is made in that type or converted to it.
    pub fn of(&mut self, value: ValueId, dtype: DType) -> GroupId {
        if let Some(constant) = self.graph.constant(value) {
            let range = Range::of(&constant.to_f32()).clamped(self.ranges.needed(value, dtype));
            let is_table = self.graph.users(value).all(|user| matches!(user.op, Op::Gather { .. }));
            let own = constant.grid().filter(|grid| is_table && dtype == DType::I8 && grid.levels == (-127, 127));
            let own = own.map(|grid| &grid.quantization).filter(|own| own.scales.len() == 1);
            return self.add(value, dtype, Some(range), own.map(|own| (own.scales[0], own.zero_points[0])));
        }
        if let Some(&known) = self.of_value.get(&(value, dtype)) {
            return known;
        }
        let pinned = self.pinned.get(&value).map(|range| range.parameters(dtype, 0.0));
        let group = self.add(value, dtype, self.ranges.of(value, dtype), pinned);
        self.enrol(value, group)
    }

    /// Places a node that computes in `dtype`. Nodes come in execution order.
    pub fn place(&mut self, node: &Node, dtype: DType) -> Slots {
        let graph = self.graph;
        let is_real = |value: ValueId| graph.ty(value).dtype == DType::F32;
        let is_data = |index: usize| is_real(node.input(index)) && (index == 0 || node.op.weight_axis().is_none());
        let mut operands: Vec<_> =
            (0..node.inputs.len()).map(|index| is_data(index).then(|| self.of(node.input(index), dtype))).collect();
        let result = match node.op.scale_rule(dtype) {
            ScaleRule::Free => None,
            ScaleRule::Fixed(scale, zero) => Some(self.add(node.output(), dtype, None, Some((scale, zero)))),
            ScaleRule::Shared => {
                let shared = self.share(node, dtype, &operands);
                operands.iter_mut().flatten().for_each(|operand| *operand = shared);
                Some(shared)
            }
        };
        let mut place_result = |output| match result {
            // Its readers then find no group for it, and requantize it to the pinned range.
            Some(group) if averages(&node.op) && self.pinned.contains_key(&output) => group,
            Some(group) => self.enrol(output, group),
            None => self.of(output, dtype),
        };
        let results = node.outputs.iter().map(|&output| is_real(output).then(|| place_result(output))).collect();
        Slots { operands, results }
    }

    /// Makes two groups one, unless either is fixed.
    pub fn join_if_free(&mut self, a: GroupId, b: GroupId) -> bool {
        let is_free = self.get(a).fixed.is_none() && self.get(b).fixed.is_none();
        if is_free {
            self.join(a, b);
        }
        is_free
    }

    /// Makes `group` fit to hold `value` too. They become one where that costs neither much, and so need no requantizing.
    pub fn admit(&mut self, group: GroupId, value: ValueId) {
        let own = self.get(group).clone();
        let other = self.of(value, own.dtype);
        let theirs = self.get(other).clone();
        let whole = own.range.zip(theirs.range).map(|(own, theirs)| own.hull(theirs));
        let can_join = match theirs.fixed {
            Some(fixed) => whole.is_some_and(|whole| covers(own.dtype, fixed, whole)),
            None => whole.map_or(0.0, Range::width) <= theirs.finest_shared * TOLERABLE_COARSENING,
        };
        if can_join && own.fixed.is_none() { self.join(group, other) } else { self.widen(group, theirs.range) }
    }

    /// Unless its scale is fixed.
    pub fn widen(&mut self, group: GroupId, range: Option<Range>) {
        let group = self.get(group);
        if group.fixed.is_none() {
            group.range = group.range.zip(range).map(|(own, other)| own.hull(other));
        }
    }

    /// The one group for a node that cannot rescale. Operands that stay out of it are requantized.
    fn share(&mut self, node: &Node, dtype: DType, operands: &[Option<GroupId>]) -> GroupId {
        let output = node.output();
        let mut members: Vec<_> = operands.iter().flatten().copied().collect();
        // Padding and bounds saturate harmlessly where they lie beyond every result.
        let reached = self.ranges.of(output, dtype).unwrap_or(self.ranges.needed(output, dtype));
        if let Op::Pad { mode: PadMode::Constant(filler), .. } = node.op
            && filler != 0.0
            && !quantize_targets::masks::pads_maximum(self.graph, node)
        {
            members.push(self.add(output, dtype, Some(Range::new(filler, filler).clamped(reached)), None));
        }
        if let Op::Binary { kind: Binary::Maximum | Binary::Minimum, .. } = node.op {
            for (_, &bound) in
                node.inputs.iter().zip(&members).filter(|(input, _)| self.graph.constant(**input).is_some())
            {
                self.groups[bound].range = self.groups[bound].range.map(|range| range.clamped(reached));
            }
        }
        let dictated = match &node.op {
            Op::FakeQuant(grid) => Some((grid.quantization.scales[0], grid.quantization.zero_points[0])),
            op if averages(op) => None,
            _ => self.pinned.get(&output).map(|range| range.parameters(dtype, 0.0)),
        };
        let found: Vec<_> = members.iter().map(|&member| self.get(member).clone()).collect();
        let whole = found.iter().map(|group| group.range).reduce(|a, b| Some(a?.hull(b?))).flatten();
        // A fixed member's scale serves for all, if it covers them.
        let serves = |&fixed: &(f32, i32)| whole.is_some_and(|whole| covers(dtype, fixed, whole));
        let fixed = dictated.or_else(|| found.iter().filter_map(|group| group.fixed).find(serves));
        let shared = self.add(output, dtype, whole, fixed);
        let width = self.get(shared).range.map_or(0.0, Range::width);
        for (&member, group) in members.iter().zip(&found) {
            let can_join = match (group.fixed, fixed) {
                (Some(_), _) => group.fixed == fixed,
                (None, None) if members.len() == 1 => true,
                (None, _) if dictated.is_some() => group.finest_shared == f32::INFINITY,
                (None, _) => width <= group.finest_shared * TOLERABLE_COARSENING || group.range.is_none(),
            };
            if can_join {
                self.join(shared, member);
            }
        }
        if averages(&node.op) {
            let group = self.get(shared);
            group.finest_shared = group.finest_shared.min(width);
        }
        shared
    }

    pub fn add(&mut self, first: ValueId, dtype: DType, range: Option<Range>, fixed: Option<(f32, i32)>) -> GroupId {
        let range = fixed.map(|fixed| Range::spanned(dtype, fixed)).or(range);
        self.groups.push(Group { dtype, range, fixed, first, serial: self.count(), finest_shared: f32::INFINITY });
        self.sets.new_set()
    }

    pub fn enrol(&mut self, value: ValueId, id: GroupId) -> GroupId {
        let has_siblings = self.graph.producer(value).is_some_and(|maker| maker.outputs.len() > 1);
        let is_shared = has_siblings || self.graph.sole_user(value).is_none();
        let group = self.get(id);
        if is_shared {
            group.finest_shared = group.finest_shared.min(group.range.map_or(0.0, Range::width));
        }
        let dtype = group.dtype;
        self.of_value.insert((value, dtype), id);
        id
    }

    fn join(&mut self, a: GroupId, b: GroupId) {
        let (first, second) = (self.get(a).clone(), self.get(b).clone());
        self.sets.union(a, b);
        let group = self.get(a);
        *group = if first.serial <= second.serial { first.clone() } else { second.clone() };
        group.fixed = first.fixed.or(second.fixed);
        let spanned = group.fixed.map(|fixed| Range::spanned(group.dtype, fixed));
        group.range = spanned.or(first.range.zip(second.range).map(|(a, b)| a.hull(b)));
        group.finest_shared = first.finest_shared.min(second.finest_shared);
    }
}

/// To within a step.
fn covers(dtype: DType, (scale, zero): (f32, i32), whole: Range) -> bool {
    let spanned = Range::spanned(dtype, (scale, zero));
    whole.min >= spanned.min - scale && whole.max <= spanned.max + scale
}

/// Such an op needs its operand's whole range, however narrow its result's may be.
fn averages(op: &Op) -> bool {
    matches!(op, Op::Pool { .. } | Op::Resize { .. }) && !op.only_picks()
}
