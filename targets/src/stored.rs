//! A finished graph as a file holds it. WHILE counts no steps and stacks no rows, and the fused LSTM holds its own state.

use std::borrow::Cow;

use quantize_graph::{
    Binary, Build, Comparison, DType, Graph, Loop, Node, Op, OpenLoop, Patch, Result, Rewrite, Rule, Tensor,
    TensorType, ValueId, lstm, rewrite,
};
use quantize_passes::matching::require;

/// For each variable, the builtins that a file holds and their resolver's methods. Its first value takes a second handle
/// and a second assignment.
pub(crate) const VARIABLE_OPS: [(&str, &str); 5] = [
    ("VAR_HANDLE", "AddVarHandle"),
    ("VAR_HANDLE", "AddVarHandle"),
    ("READ_VARIABLE", "AddReadVariable"),
    ("ASSIGN_VARIABLE", "AddAssignVariable"),
    ("ASSIGN_VARIABLE", "AddAssignVariable"),
];
pub(crate) const INITIALIZER_OP: (&str, &str) = ("CALL_ONCE", "AddCallOnce");

/// Its loops only carry values, and end on a scalar condition. The states that it has left are variables.
pub fn stored_form(graph: &Graph) -> Result<Cow<'_, Graph>> {
    if !graph.nodes().any(|node| matches!(node.op, Op::LoopStart | Op::Lstm { keeps_state: true, .. })) {
        return Ok(Cow::Borrowed(graph));
    }
    let mut stored = graph.clone();
    rewrite(&mut stored, "stored", &[Rule::new(carry_counter_and_stacks), Rule::new(leave_state_to_lstm)])?;
    stored.drop_idle_states()?;
    Ok(Cow::Owned(stored))
}

/// The op that writes a first value into the state of a fused LSTM, in every call. LiteRT would run a RESHAPE of a
/// constant only once, and so the state would last.
pub fn lstm_reset(state: &TensorType) -> Op {
    Op::Split { axis: 0, sizes: vec![state.shape[0]] }
}

/// The name of each operator in the file of `graph`, but for those that only copy.
pub fn stored_ops(graph: &Graph) -> Result<Vec<&'static str>> {
    let stored = stored_form(graph)?;
    let of_nodes = stored.nodes().filter(|node| node.op != Op::LoopStart).map(|node| node.op.name());
    let of_spectra = stored.nodes().filter(|node| node.op == Op::Rfft).flat_map(|_| ["REAL", "IMAG"]);
    Ok(of_nodes.chain(of_spectra).chain(variable_ops(&stored).map(|(name, _)| name)).collect())
}

pub(crate) fn variable_ops(stored: &Graph) -> impl Iterator<Item = (&'static str, &'static str)> {
    let initializer = stored.kept_states().take(1).map(|_| INITIALIZER_OP);
    stored.kept_states().flat_map(|_| VARIABLE_OPS).chain(initializer)
}

fn carry_counter_and_stacks(graph: &Graph, end: &Node) -> Rewrite {
    let old = Loop::ending_in(graph, end)?;
    let counts = old.steps.is_some() || graph.users(old.step).len() > 1;
    require!(counts || [old.begins, old.goes_on].iter().any(|&condition| !graph.shape(condition).is_empty()));
    graph.replace_many(&[end], |patch| {
        let mut initial = vec![patch.literal(Tensor::scalar(0))];
        initial.extend(old.carried.iter().map(|it| it.initial));
        for gathered in &old.gathered {
            let ty = graph.ty(gathered.stacked);
            let element = patch.literal(Tensor::zeros(ty.with_shape([1])));
            initial.push(patch.broadcast_to(element, &ty.shape)?);
        }
        let scalar =
            |patch: &mut Patch<'_>, condition| match patch.constant_of(condition).map(|known| known.reshaped([])) {
                Some(known) => Ok(patch.literal(known)),
                None => patch.reshape(condition, &[]),
            };
        let never = patch.literal(Tensor::from_f64(DType::Bool, [], [0.0]));
        let begins = if old.steps == Some(0) { never } else { scalar(patch, old.begins)? };
        let open = OpenLoop::new(patch, Some(begins), &initial)?;
        let renamed: Vec<_> = old.start.outputs.iter().copied().zip(open.current.iter().copied()).collect();
        let inside = |value: ValueId| renamed.iter().find(|(old, _)| *old == value).map_or(value, |&(_, new)| new);

        let counter = open.current[0];
        let mut next = vec![patch.binary_number(Binary::Add, counter, 1.0)?];
        next.extend(old.carried.iter().map(|it| inside(it.next)));
        for (gathered, &stack) in old.gathered.iter().zip(&open.current[renamed.len()..]) {
            next.push(patch.set_row(stack, counter, inside(gathered.row))?);
        }
        let mut goes_on = scalar(patch, inside(old.goes_on))?;
        if let Some(steps) = old.steps {
            let steps = patch.literal(Tensor::scalar(steps as i32));
            let has_more = patch.add(Op::Compare(Comparison::Less), &[next[0], steps])?;
            let is_always = graph.truth(old.goes_on) == Some(true);
            goes_on = if is_always { has_more } else { patch.binary(Binary::LogicalAnd, goes_on, has_more)? };
        }
        let (last, _) = open.close(patch, Some(goes_on), None, &next, &[])?;
        let results = end.outputs.iter().copied().zip(last[1..].iter().copied());
        renamed.iter().copied().chain(results).for_each(|(old, new)| patch.replace(old, new));
        Ok(())
    })
}

/// The constants that take the place of the state only give its types.
fn leave_state_to_lstm(graph: &Graph, node: &Node) -> Rewrite {
    require!(
        matches!(node.op, Op::Lstm { keeps_state: true, .. }) && graph.constant(node.input(lstm::HIDDEN)).is_none()
    );
    graph.replace_many(&[node], |patch| {
        let mut operands = node.inputs.clone();
        for state in &mut operands[lstm::HIDDEN..] {
            *state = patch.literal(Tensor::zeros(graph.ty(*state).clone()));
        }
        let types = graph.types(&node.outputs).into_iter().cloned().collect();
        let results = patch.add_typed(node.op.clone(), &operands, types)?;
        quantize_passes::matching::replace_outputs(patch, node, results);
        Ok(())
    })
}
