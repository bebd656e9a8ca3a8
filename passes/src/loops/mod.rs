//! Loops and branches. Importers give a loop as the source has it, with counters and with lists that it writes into. These
//! rules find how often it runs and what it gathers, and leave it to carry only what changes.

mod counting;
mod lstm;
mod unrolling;

use std::collections::HashMap;

use quantize_graph::{
    Binary, Build, Graph, Loop, Node, Op, OpenLoop, Patch, Result, Rewrite, Tensor, ValueId, rewrite,
};

pub use self::counting::from_the_end;
pub use self::lstm::FusedLstm;
pub use self::unrolling::{MAX_UNROLLED_STEPS, place_rows, unroll};
use crate::Rules;
use crate::matching::{either_order, operands, replace_outputs, require};

pub(crate) fn run(graph: &mut Graph) -> Result<bool> {
    if !graph.nodes().any(|node| node.op.steers() || matches!(node.op, Op::Lstm { .. })) {
        return Ok(false);
    }
    let others =
        || rules![take_known_branch, remove_whole_update, lstm::loop_for_lstm, carry_last_row, counting::index_by_step];
    let has_changed =
        crate::until_settled(|| crate::run(graph, "loops", exact_rules().into_iter().chain(others()).collect()))?;
    let has_unrolled = crate::run(graph, "loops", rules![unrolling::unroll_short])?;
    if has_unrolled {
        place_rows(graph)?;
    }
    Ok(has_changed || has_unrolled)
}

/// Applies the rules that change no other op, and so hold in a quantized graph too.
pub fn tighten(graph: &mut Graph) -> Result<()> {
    crate::until_settled(|| Ok(graph.has_control_flow() && rewrite(graph, "loops", &exact_rules())?)).map(drop)
}

fn exact_rules() -> Rules {
    rules![
        drop_unused_choice,
        drop_invariant,
        step_for_counter,
        drop_unused,
        counting::count_steps,
        counting::gather_rows
    ]
}

/// A loop to put in the place of another. It starts as a copy of that one.
struct Revised<'g> {
    old: Loop<'g>,
    steps: Option<usize>,
    /// Absent where it is always true.
    conditions: Option<[ValueId; 2]>,
    carried: Vec<RevisedValue>,
    /// Each row, and the value that its stack replaces.
    gathered: Vec<(ValueId, Option<ValueId>)>,
}

struct RevisedValue {
    initial: ValueId,
    next: ValueId,
    /// Those of the old loop that it replaces.
    current: Option<ValueId>,
    last: Option<ValueId>,
}

impl<'g> Revised<'g> {
    fn of(old: &Loop<'g>) -> Self {
        let carried = old.carried.iter().map(|it| RevisedValue {
            initial: it.initial,
            next: it.next,
            current: Some(it.current),
            last: Some(it.last),
        });
        Self {
            old: old.clone(),
            steps: old.steps,
            conditions: Some([old.begins, old.goes_on]),
            carried: carried.collect(),
            gathered: old.gathered.iter().map(|it| (it.row, Some(it.stacked))).collect(),
        }
    }

    /// Adds the loop around the old body. Returns its last carried values, and its stacks.
    fn build(self, patch: &mut Patch<'_>) -> Result<(Vec<ValueId>, Vec<ValueId>)> {
        let initial: Vec<_> = self.carried.iter().map(|it| it.initial).collect();
        let open = OpenLoop::new(patch, self.conditions.map(|[begins, _]| begins), &initial)?;
        let currents = self.carried.iter().zip(&open.current).filter_map(|(it, &new)| Some((it.current?, new)));
        let renamed: Vec<_> = [(self.old.step, open.step)].into_iter().chain(currents).collect();
        let by_old: HashMap<_, _> = renamed.iter().copied().collect();
        let inside = |value: ValueId| by_old.get(&value).copied().unwrap_or(value);
        let next: Vec<_> = self.carried.iter().map(|it| inside(it.next)).collect();
        let rows: Vec<_> = self.gathered.iter().map(|&(row, _)| inside(row)).collect();
        let goes_on = self.conditions.map(|[_, goes_on]| inside(goes_on));
        let (last, stacked) = open.close(patch, goes_on, self.steps, &next, &rows)?;

        let olds = self.carried.iter().map(|it| it.last).chain(self.gathered.iter().map(|&(_, stacked)| stacked));
        let results = olds.zip(last.iter().chain(&stacked)).filter_map(|(old, &new)| Some((old?, new)));
        renamed.into_iter().chain(results).for_each(|(old, new)| patch.replace(old, new));
        Ok((last, stacked))
    }
}

fn is_unused(graph: &Graph, value: ValueId) -> bool {
    graph.users(value).len() == 0 && !graph.is_output(value)
}

fn take_known_branch(graph: &Graph, node: &Node) -> Rewrite {
    require!(node.op == Op::If);
    let (side, count) = (usize::from(!graph.truth(node.input(0))?), node.outputs.len());
    graph.replace_many(&[], |patch| {
        replace_outputs(patch, node, node.inputs[1 + side * count..][..count].to_vec());
        Ok(())
    })
}

fn drop_unused_choice(graph: &Graph, node: &Node) -> Rewrite {
    require!(node.op == Op::If);
    let count = node.outputs.len();
    let used: Vec<_> = (0..count).filter(|&place| !is_unused(graph, node.outputs[place])).collect();
    require!((1..count).contains(&used.len()));
    let sides = [1, 1 + count].into_iter().flat_map(|first| used.iter().map(move |place| node.input(first + place)));
    graph.replace_many(&[node], |patch| {
        let results = patch.add_multi(Op::If, &[node.input(0)].into_iter().chain(sides).collect::<Vec<_>>())?;
        used.iter().zip(results).for_each(|(&place, result)| patch.replace(node.outputs[place], result));
        Ok(())
    })
}

/// An update of everything is the update.
fn remove_whole_update(graph: &Graph, node: &Node) -> Rewrite {
    require!(node.op == Op::UpdateSlice && graph.ty(node.input(1)) == graph.ty(node.input(2)));
    graph.replace(&[node], |_| Ok(node.input(2)))
}

/// A value that no step changes is read from outside.
fn drop_invariant(graph: &Graph, end: &Node) -> Rewrite {
    let found = Loop::ending_in(graph, end)?;
    let invariant = found.carried.iter().find(|it| it.next == it.current)?;
    graph.replace_many(&[], |patch| {
        patch.replace(invariant.current, invariant.initial);
        patch.replace(invariant.last, invariant.initial);
        Ok(())
    })
}

/// An integer that grows by a constant follows from the number of the step.
fn step_for_counter(graph: &Graph, end: &Node) -> Rewrite {
    let found = Loop::ending_in(graph, end)?;
    let (counter, stride) = found.carried.iter().find_map(|it| {
        let ty = graph.ty(it.current);
        require!(
            ty.dtype.is_integer() && !ty.is_quantized() && ty.elements() == 1 && graph.constant(it.initial).is_some()
        );
        let [_, stride] = either_order(operands(graph.producer(it.next)?, Binary::Add)?)
            .into_iter()
            .find(|pair| pair[0] == it.current)?;
        Some((it, stride)).filter(|_| graph.constant(stride).is_some())
    })?;
    let is = |value, number: i64| graph.constant(value).is_some_and(|constant| constant.to_i64() == [number]);
    graph.replace_many(&[found.start], |patch| {
        let step = patch.cast(found.step, graph.ty(counter.current).dtype)?;
        let passed = if is(stride, 1) { step } else { patch.binary(Binary::Mul, step, stride)? };
        let value = if is(counter.initial, 0) { passed } else { patch.binary(Binary::Add, passed, counter.initial)? };
        let value = patch.reshape(value, graph.shape(counter.current))?;
        patch.replace(counter.current, value);
        Ok(())
    })
}

fn drop_unused(graph: &Graph, end: &Node) -> Rewrite {
    let found = Loop::ending_in(graph, end)?;
    let mut revised = Revised::of(&found);
    revised.carried.retain(|it| it.current.into_iter().chain(it.last).any(|value| !is_unused(graph, value)));
    revised.gathered.retain(|&(_, stacked)| stacked.is_some_and(|stacked| !is_unused(graph, stacked)));
    require!((1..end.outputs.len()).contains(&(revised.carried.len() + revised.gathered.len())));
    graph.replace_many(&[end], |patch| revised.build(patch).map(drop))
}

/// Where only the last row of a stack is read, the row is carried.
fn carry_last_row(graph: &Graph, slice: &Node) -> Rewrite {
    let Op::Slice { begin, size, step } = &slice.op else { return None };
    let found = Loop::ending_in(graph, graph.sole_producer(slice.input(0))?)?;
    let row = found.gathered.iter().find(|it| it.stacked == slice.input(0))?.row;
    require!(size[0] == 1 && Some(begin[0] + 1) == found.steps);
    graph.replace_many(&[found.end], |patch| {
        let last = match found.carried.iter().find(|it| it.next == row) {
            Some(carried) => carried.last,
            None => {
                let mut revised = Revised::of(&found);
                let initial = patch.literal(Tensor::zeros(graph.ty(row).clone()));
                revised.carried.push(RevisedValue { initial, next: row, current: None, last: None });
                revised.build(patch)?.0[found.carried.len()]
            }
        };
        let only = patch.tracing(&slice.trace).reshape(last, &[&[1], graph.shape(row)].concat())?;
        let op = Op::Slice { begin: [&[0], &begin[1..]].concat(), size: size.clone(), step: step.clone() };
        let sliced = patch.add(op, &[only])?;
        patch.replace(slice.output(), sliced);
        Ok(())
    })
}
