//! The fused LSTM as a loop, and the loops that are LSTMs, however their source spells the cell.

use itertools::Itertools;
use ndarray::{Array1, Array2, s};
use quantize_graph::shape::moves_data;
use quantize_graph::{
    Activation, Binary, Build, Carried, DType, Graph, Loop, Node, Op, OpenLoop, Patch, Result, Rewrite, Tensor, Unary,
    ValueId, lstm,
};

use super::counting::runs_backwards;
use super::is_unused;
use crate::matching::{either_order, operand, operands, replace_outputs, require};

/// A gate's sum takes few ops.
const MAX_DEPTH: usize = 12;
/// The two states, and copies of the hidden one.
const MAX_CARRIED: usize = 4;

/// Every pass knows loops. The target fuses this one again, if its precision allows.
pub(super) fn loop_for_lstm(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Lstm { time_major, cell_clip, .. } = node.op else { return None };
    let time_axis = usize::from(!time_major);
    let (steps, units) = (graph.shape(node.input(0))[time_axis], graph.shape(node.output())[2]);
    graph.replace_many(&[node], |patch| {
        let [input_weights, state_weights, bias] =
            [lstm::INPUT_WEIGHTS, lstm::STATE_WEIGHTS, lstm::BIASES].map(|gates| patch.concat(&node.inputs[gates], 0));
        let open = OpenLoop::new(patch, None, &node.inputs[lstm::HIDDEN..])?;
        let (dense, no_bias) =
            (Op::FullyConnected { activation: Activation::None }, patch.zero_bias(lstm::GATES * units));
        let x = patch.add(Op::Gather { axis: time_axis, batch_dims: 0 }, &[node.input(0), open.step])?;
        let of_input = patch.add(dense.clone(), &[x, input_weights?, bias?])?;
        let of_state = patch.add(dense, &[open.current[0], state_weights?, no_bias])?;
        let sums = patch.binary(Binary::Add, of_input, of_state)?;
        let sums = patch.split(sums, 1, &[units; lstm::GATES])?;
        let [input, forget, output] = [0, 1, 3].map(|gate| patch.unary(Unary::Logistic, sums[gate]));
        let candidate = patch.unary(Unary::Tanh, sums[2])?;
        let (kept, added) =
            (patch.binary(Binary::Mul, forget?, open.current[1])?, patch.binary(Binary::Mul, input?, candidate)?);
        let cell = patch.binary(Binary::Add, kept, added)?;
        let cell = if cell_clip > 0.0 { patch.clamp(cell, -cell_clip, cell_clip)? } else { cell };
        let squashed = patch.unary(Unary::Tanh, cell)?;
        let state = [patch.binary(Binary::Mul, output?, squashed)?, cell];
        let (last, stacked) = open.close(patch, None, Some(steps), &state, &state)?;
        let sequences =
            stacked.into_iter().map(|stack| if time_major { Ok(stack) } else { swap_time_and_batch(patch, stack) });
        let sequences = sequences.collect::<Result<_>>()?;
        // A reader takes the state that the op keeps from its last step.
        for (&sequence, &last) in node.outputs.iter().zip(&last) {
            for slice in graph.users(sequence).filter(|user| takes_last_step(graph, user, time_axis)) {
                let last = patch.reshape(last, graph.shape(slice.output()))?;
                patch.replace(slice.output(), last);
            }
        }
        replace_outputs(patch, node, sequences);
        Ok(())
    })
}

fn takes_last_step(graph: &Graph, slice: &Node, time_axis: usize) -> bool {
    let Op::Slice { begin, size, .. } = &slice.op else { return false };
    let whole = graph.shape(slice.input(0));
    (0..whole.len())
        .all(|axis| if axis == time_axis { begin[axis] + 1 == whole[axis] } else { size[axis] == whole[axis] })
}

fn swap_time_and_batch(patch: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let shape = patch.shape_of(x);
    if moves_data(&shape, &[1, 0, 2]) {
        patch.transpose(x, &[1, 0, 2])
    } else {
        patch.reshape(x, &[shape[1], shape[0], shape[2]])
    }
}

/// A loop that the fused op can stand for.
pub struct FusedLstm<'g> {
    found: Loop<'g>,
    hidden: Carried,
    cell: Carried,
    /// The gather that reads each step's input.
    reader: &'g Node,
    is_backwards: bool,
    /// In the op's order.
    gates: [Sum; lstm::GATES],
    cell_clip: f32,
    pub(super) keeps_state: bool,
}

/// `x · of_inputᵀ + h · of_stateᵀ + bias`.
#[derive(Clone)]
struct Sum {
    of_input: Array2<f32>,
    of_state: Array2<f32>,
    bias: Array1<f32>,
}

impl<'g> FusedLstm<'g> {
    /// The op starts from zeros or keeps its own state, and it hands out no cell.
    pub fn of(graph: &'g Graph, end: &'g Node) -> Option<Self> {
        let found = Loop::ending_in(graph, end)?;
        let steps = found.count(graph).filter(|&steps| steps > 0)?;
        let mut pairs = found.carried.iter().copied().take(MAX_CARRIED).permutations(2);
        let (hidden, cell, (sums, cell_clip)) =
            pairs.find_map(|pair| Some((pair[0], pair[1], gate_sums(graph, pair[0], pair[1])?)))?;
        let is_hidden = |row: ValueId| without_reshapes(graph, row) == hidden.next;
        let is_copy = |it: &Carried| is_hidden(it.next) && is_unused(graph, it.current);
        require!(found.carried.iter().all(|it| [hidden.current, cell.current].contains(&it.current) || is_copy(it)));
        require!(found.gathered.iter().all(|it| is_hidden(it.row)));

        let is_zeros = |it: Carried| graph.constant(it.initial).and_then(Tensor::splat) == Some(0.0);
        let keeps_state = is_kept(graph, hidden)
            && is_kept(graph, cell)
            && graph.users(cell.last).len() == 0
            && graph.outputs().iter().filter(|port| port.value == cell.last).count() == 1;
        require!(keeps_state || (is_zeros(hidden) && is_zeros(cell) && is_unused(graph, cell.last)));

        let body = found.body(graph);
        let reader = body.iter().copied().filter(|node| matches!(node.op, Op::Gather { .. })).exactly_one().ok()?;
        let (&Op::Gather { axis: axis @ 0..=1, batch_dims: 0 }, sequence) = (&reader.op, graph.ty(reader.input(0)))
        else {
            return None;
        };
        require!(
            sequence.rank() == 3
                && sequence.shape[axis] == steps
                && sequence.dtype == DType::F32
                && graph.ty(reader.input(1)).elements() == 1
        );
        require!(graph.shape(hidden.current).len() == 2 && graph.shape(hidden.current)[0] == sequence.shape[1 - axis]);
        require!(graph.shape(hidden.current) == graph.shape(cell.current));
        require!([found.start].iter().chain(&body).all(|inside| !inside.outputs.contains(&reader.input(0))));
        let is_backwards = runs_backwards(graph, &found, reader.input(1))?;
        let terms = Terms { graph, x: reader.output(), hidden: hidden.current };
        let gates: Vec<_> = sums.iter().map(|&sum| terms.sum(sum, MAX_DEPTH)).collect::<Option<_>>()?;
        require!(gates.iter().all(|gate| gate.bias.len() == graph.shape(hidden.current)[1]));
        Some(Self { gates: gates.try_into().ok()?, found, hidden, cell, reader, is_backwards, cell_clip, keeps_state })
    }

    /// Its start, its body and its end.
    pub fn nodes(&self, graph: &'g Graph) -> Vec<&'g Node> {
        [vec![self.found.end], self.found.body(graph), vec![self.found.start]].concat()
    }

    pub fn fuse(&self, graph: &'g Graph) -> Rewrite {
        let Op::Gather { axis: time_axis, .. } = self.reader.op else { return None };
        let steps = self.found.steps?;
        graph.replace_many(&self.nodes(graph), |patch| {
            let x = self.reader.input(0);
            let mut operands =
                vec![if self.is_backwards { patch.add(Op::Reverse { axis: time_axis }, &[x])? } else { x }];
            let constant = |matrix: &Array2<f32>| Tensor::new(matrix.shape(), matrix.iter().copied().collect());
            operands.extend(self.gates.iter().map(|gate| patch.literal(constant(&gate.of_input))));
            operands.extend(self.gates.iter().map(|gate| patch.literal(constant(&gate.of_state))));
            operands.extend(self.gates.iter().map(|gate| patch.literal(Tensor::vector(gate.bias.to_vec()))));
            operands.extend([self.hidden.initial, self.cell.initial]);
            let op = Op::Lstm { time_major: time_axis == 0, cell_clip: self.cell_clip, keeps_state: self.keeps_state };
            let sequences = patch.add_multi(op, &operands)?;
            for it in self.found.carried.iter().filter(|it| !is_unused(graph, it.last)) {
                let last = patch.narrow(sequences[usize::from(it.last == self.cell.last)], time_axis, steps - 1, 1)?;
                let last = patch.reshape(last, graph.shape(it.last))?;
                patch.replace(it.last, last);
            }
            for it in &self.found.gathered {
                let stacked = if time_axis == 0 { sequences[0] } else { swap_time_and_batch(patch, sequences[0])? };
                let stacked = patch.reshape(stacked, graph.shape(it.stacked))?;
                patch.replace(it.stacked, stacked);
            }
            Ok(())
        })
    }
}

/// Whether the model keeps `carried` for this loop alone, from zeros on.
fn is_kept(graph: &Graph, carried: Carried) -> bool {
    graph.kept_states().any(|state| {
        let (input, output) = (graph.inputs()[state.input].value, graph.outputs()[state.output].value);
        (input, output) == (carried.initial, carried.last)
            && graph.sole_user(input).is_some()
            && state.initial.splat() == Some(0.0)
    })
}

fn without_reshapes(graph: &Graph, value: ValueId) -> ValueId {
    let before = |&value: &ValueId| {
        graph.producer(value).filter(|maker| matches!(maker.op, Op::Reshape { .. })).map(|maker| maker.input(0))
    };
    std::iter::successors(Some(value), before).last().unwrap_or(value)
}

/// Reads `c′ = σ(f) · c + σ(i) · tanh(g)` and `h′ = σ(o) · tanh(c′)`. Gives `i`, `f`, `g` and `o`, and the bound of `c′`.
fn gate_sums(graph: &Graph, hidden: Carried, cell: Carried) -> Option<([ValueId; lstm::GATES], f32)> {
    let before = |value, kind| operand(graph.producer(value)?, kind);
    let gated = |product| {
        let factors = either_order(operands(graph.producer(product)?, Binary::Mul)?);
        factors.into_iter().find_map(|[gate, other]| Some((before(gate, Unary::Logistic)?, other)))
    };
    let (output, squashed) = gated(hidden.next)?;
    require!(before(squashed, Unary::Tanh)? == cell.next);
    let (sum, cell_clip) = unclipped(graph, cell.next);
    either_order(operands(graph.producer(sum)?, Binary::Add)?).into_iter().find_map(|[kept, added]| {
        let ((forget, _), (input, candidate)) = (gated(kept).filter(|&(_, old)| old == cell.current)?, gated(added)?);
        Some(([input, forget, before(candidate, Unary::Tanh)?, output], cell_clip))
    })
}

/// A clamp is a maximum and a minimum by the time that a target sees it.
fn unclipped(graph: &Graph, value: ValueId) -> (ValueId, f32) {
    let bounded = |value, kind| {
        let [x, bound] = operands(graph.producer(value)?, kind)?;
        Some((x, graph.constant(bound)?.splat()?))
    };
    let spelled_out = || {
        bounded(value, Binary::Minimum)
            .and_then(|(raised, max)| bounded(raised, Binary::Maximum).map(|(x, min)| (x, min, max)))
    };
    let clamp = match graph.producer(value) {
        Some(&Node { op: Op::Clamp { min, max }, ref inputs, .. }) => Some((inputs[0], min, max)),
        _ => spelled_out(),
    };
    clamp.filter(|&(_, min, max)| min == -max && max > 0.0).map_or((value, 0.0), |(x, _, max)| (x, max))
}

/// Reads values of a body as sums of a step's input and its state.
struct Terms<'g> {
    graph: &'g Graph,
    x: ValueId,
    hidden: ValueId,
}

/// The identity matrix is never built, since a wide input would make it huge.
enum Term {
    Input,
    State,
    Sum(Sum),
    /// Along the last axis.
    Joined(Vec<Term>),
}

impl Terms<'_> {
    fn sum(&self, value: ValueId, depth: usize) -> Option<Sum> {
        if let Term::Sum(sum) = self.term(value, depth)? { Some(sum) } else { None }
    }

    fn width(&self, value: ValueId) -> usize {
        self.graph.shape(value).last().copied().unwrap_or(1)
    }

    fn zeros(&self, outputs: usize) -> Sum {
        let [of_input, of_state] = [self.x, self.hidden].map(|value| Array2::zeros((outputs, self.width(value))));
        Sum { of_input, of_state, bias: Array1::zeros(outputs) }
    }

    fn term(&self, value: ValueId, depth: usize) -> Option<Term> {
        let (graph, width, depth) = (self.graph, self.width(value), depth.checked_sub(1)?);
        if let Some(constant) = graph.constant(value) {
            require!(constant.elements() == width);
            return Some(Term::Sum(Sum { bias: constant.to_f32().to_vec().into(), ..self.zeros(width) }));
        }
        require!(graph.ty(value).elements() == width * graph.shape(self.hidden)[0]);
        if value == self.x || value == self.hidden {
            return Some(if value == self.x { Term::Input } else { Term::State });
        }
        let node = graph.producer(value)?;
        let is_last = |axis: usize| axis + 1 == graph.shape(value).len();
        let sum = match &node.op {
            Op::Reshape { .. } if self.width(node.input(0)) == width => return self.term(node.input(0), depth),
            Op::Concat { axis } if is_last(*axis) => {
                return node.inputs.iter().map(|&part| self.term(part, depth)).collect::<Option<_>>().map(Term::Joined);
            }
            Op::FullyConnected { activation: Activation::None } => {
                let [weights, bias] =
                    [1, 2].map(|operand| graph.constant(node.input(operand)).filter(|it| it.grid().is_none()));
                let weights =
                    Array2::from_shape_vec((width, self.width(node.input(0))), weights?.to_f32().into_owned()).ok()?;
                let product = self.product(&weights, &self.term(node.input(0), depth)?)?;
                Sum { bias: product.bias + Array1::from(bias?.to_f32().to_vec()), ..product }
            }
            Op::Binary { kind: Binary::Add, activation: Activation::None } => {
                let [a, b] = [0, 1].map(|operand| self.sum(node.input(operand), depth));
                let (a, b) = (a?, b?);
                let (wide, other) = if a.bias.len() == width { (a, b) } else { (b, a) };
                Sum {
                    of_input: wide.of_input + other.of_input,
                    of_state: wide.of_state + other.of_state,
                    bias: wide.bias + other.bias,
                }
            }
            Op::Split { axis, sizes } if is_last(*axis) => {
                let first = sizes[..node.outputs.iter().position(|&output| output == value)?].iter().sum();
                self.sum(node.input(0), depth)?.rows(first, width)
            }
            Op::Slice { begin, step, .. } if step.last() == Some(&1) => {
                self.sum(node.input(0), depth)?.rows(*begin.last()?, width)
            }
            _ => return None,
        };
        Some(Term::Sum(sum))
    }

    /// A dense layer's `weights` applied to the input, the state, or the two joined.
    fn product(&self, weights: &Array2<f32>, term: &Term) -> Option<Sum> {
        let (zeros, features) = (self.zeros(weights.nrows()), self.width(self.x));
        let part = |first: usize, count: usize| weights.slice(s![.., first..first + count]).to_owned();
        let units = self.width(self.hidden);
        Some(match term {
            Term::Input => Sum { of_input: weights.clone(), ..zeros },
            Term::State => Sum { of_state: weights.clone(), ..zeros },
            Term::Joined(parts) => match parts[..] {
                [Term::Input, Term::State] => {
                    Sum { of_input: part(0, features), of_state: part(features, units), ..zeros }
                }
                [Term::State, Term::Input] => {
                    Sum { of_input: part(units, features), of_state: part(0, units), ..zeros }
                }
                _ => return None,
            },
            Term::Sum(_) => return None,
        })
    }
}

impl Sum {
    fn rows(&self, first: usize, count: usize) -> Self {
        let [of_input, of_state] =
            [&self.of_input, &self.of_state].map(|matrix| matrix.slice(s![first..first + count, ..]).to_owned());
        Self { of_input, of_state, bias: self.bias.slice(s![first..first + count]).to_owned() }
    }
}
