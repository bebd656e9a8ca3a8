//! Attention masks: constants such as −1e9, whose only job is to make a softmax give zero.

use quantize_graph::{
    Activation, Binary, Build, DType, Graph, Node, Op, Result, Rewrite, Rule, Tensor, ValueId, rewrite,
};
use quantize_passes::matching::{either_order, keeps_shape, number, operands, require, with_operand};

use crate::masks::{LEAST_MASK, TAMED_MASK};

/// A softmax that scales its operand by less than this may give more than zero for [`TAMED_MASK`].
const LEAST_GAIN: f32 = 0.1;

/// Makes the masks that only end up in softmaxes moderately negative, so that they can be integers.
pub(super) fn tame_masks(graph: &mut Graph) -> Result<()> {
    // This also prunes, so that the next rewrite keeps the ids that the analysis goes by.
    rewrite(graph, "precision", &[Rule::new(factor_out_mask), Rule::new(add_bias_apart)])?;
    let masks = Masks::of(graph);
    rewrite(graph, "precision", &[Rule::new(|graph, node| tame_mask_constant(graph, node, &masks))]).map(drop)
}

/// `m · c − c` becomes `(m − 1) · c`, which has one huge constant in place of two that must cancel.
fn factor_out_mask(graph: &Graph, sum: &Node) -> Rewrite {
    let (product, term) = split_off_number(graph, sum)?;
    let mul = graph.sole_producer(sum.input(product)).filter(|mul| mul.op == Op::binary(Binary::Mul))?;
    let (indicator, factor) = split_off_number(graph, mul)?;
    let term = term * sign_of_term(&sum.op, 1 - product)?;
    let factor = factor * sign_of_term(&sum.op, product)?;
    if factor.abs() < LEAST_MASK || term != -factor {
        return None;
    }
    graph.replace(&[mul, sum], |patch| {
        let shifted = patch.binary_number(Binary::Sub, mul.input(indicator), 1.0)?;
        patch.binary_number(Binary::Mul, shifted, factor.into())
    })
}

/// `x + where(open, bias, −huge)` becomes `x + bias + where(open, 0, −huge)`, since steps that span the mask would lose the bias.
fn add_bias_apart(graph: &Graph, sum: &Node) -> Rewrite {
    /// Beside this, float32 loses any bias too.
    const ABSORBING: f32 = -1e9;
    let (x, choice, open_side) = either_order(operands(sum, Binary::Add)?).into_iter().find_map(|[x, term]| {
        let choice = graph.producer(term).filter(|maker| maker.op == Op::Select && keeps_shape(graph, sum, x))?;
        let is_open = |&side: &usize| number(graph, choice.input(3 - side)).is_some_and(|mask| mask <= ABSORBING);
        Some((x, choice, [1, 2].into_iter().find(is_open)?))
    })?;
    let bias = choice.input(open_side);
    require!(graph.constant(bias).is_some_and(|bias| bias.splat().is_none() && bias.is_finite()));
    graph.replace(&[choice, sum], |patch| {
        let sides = with_operand(choice, open_side, patch.number(0.0, x));
        let mask = patch.tracing(&choice.trace).add(Op::Select, &sides)?;
        let biased = patch.tracing(&sum.trace).binary(Binary::Add, x, bias)?;
        patch.binary(Binary::Add, biased, mask)
    })
}

/// The position of a float binary op's variable operand, and the one number that the other is.
fn split_off_number(graph: &Graph, node: &Node) -> Option<(usize, f32)> {
    if !matches!(node.op, Op::Binary { .. }) || graph.ty(node.output()).dtype != DType::F32 {
        return None;
    }
    let variable = usize::from(graph.constant(node.input(0)).is_some());
    let number = graph.constant(node.input(1 - variable))?.splat()?;
    (graph.shape(node.input(variable)) == graph.shape(node.output())).then_some((variable, number))
}

/// With what sign a plain sum or difference takes its `operand`.
fn sign_of_term(op: &Op, operand: usize) -> Option<f32> {
    match op {
        Op::Binary { kind: Binary::Sub, activation: Activation::None } if operand == 1 => Some(-1.0),
        Op::Binary { kind: Binary::Add | Binary::Sub, activation: Activation::None } => Some(1.0),
        _ => None,
    }
}

fn tame_mask_constant(graph: &Graph, node: &Node, masks: &Masks) -> Rewrite {
    (0..node.inputs.len()).find_map(|operand| match node.op {
        Op::Binary { kind: Binary::Mul, activation: Activation::None } => tame_factor(graph, node, operand, masks),
        _ => tame_term(graph, node, operand, masks),
    })
}

/// `scores − 1e9 · (1 − mask)`. A huge factor of anything but an indicator may be a temperature.
fn tame_factor(graph: &Graph, mul: &Node, operand: usize, masks: &Masks) -> Rewrite {
    let route = masks.route(mul.output()).filter(|route| route.is_added)?;
    let constant = graph.constant(mul.input(operand))?;
    let is_huge = |factor: f32| (factor * route.gain).abs() >= LEAST_MASK;
    if !masks.is_indicator(mul.input(1 - operand)) || !constant.values()?.iter().copied().any(is_huge) {
        return None;
    }
    let tamed =
        mapped(constant, |factor| if is_huge(factor) { (TAMED_MASK / route.gain).copysign(factor) } else { factor });
    graph.replace(&[mul], |patch| {
        let mut inputs = mul.inputs.clone();
        inputs[operand] = patch.literal(tamed);
        patch.add(mul.op.clone(), &inputs)
    })
}

/// A mask that is added, subtracted or selected. If it also holds a position bias, that is added apart, since steps
/// that span the mask would lose it.
fn tame_term(graph: &Graph, node: &Node, operand: usize, masks: &Masks) -> Rewrite {
    let gain = masks.route_through(graph, node, operand)?.gain;
    let constant = graph.constant(node.input(operand))?;
    let is_huge = |term: f32| term * gain <= -LEAST_MASK;
    let (values, is_sum) = (constant.values::<f32>()?, sign_of_term(&node.op, operand).is_some());
    // A term that lowers every score alike masks none: it cancels another.
    if !values.iter().copied().any(is_huge) || (is_sum && values.iter().copied().all(is_huge)) {
        return None;
    }
    let has_bias = is_sum && values.iter().any(|&term| !is_huge(term) && term != 0.0);
    let others = if has_bias { 0.0 } else { 1.0 };
    graph.replace(&[node], |patch| {
        let mut inputs = node.inputs.clone();
        if has_bias {
            let sign = if node.op == Op::binary(Binary::Sub) { -1.0 } else { 1.0 };
            let bias = patch.literal(mapped(constant, |term| if is_huge(term) { 0.0 } else { sign * term }));
            inputs[1 - operand] = patch.binary(Binary::Add, inputs[1 - operand], bias)?;
        }
        inputs[operand] =
            patch.literal(mapped(constant, |term| if is_huge(term) { TAMED_MASK / gain } else { term * others }));
        patch.add(node.op.clone(), &inputs)
    })
}

fn mapped(constant: &Tensor, function: impl Fn(f32) -> f32) -> Tensor {
    Tensor::new(constant.shape(), constant.to_f32().iter().copied().map(function).collect())
}

/// How a value reaches the softmaxes that are its only end.
#[derive(Clone, Copy)]
struct Route {
    /// The factor that it has by then: negative if it is subtracted. Of several, the least in size.
    gain: f32,
    /// Whether it is a term of a sum on every way there. If not, it may be the scores themselves.
    is_added: bool,
}

impl Route {
    fn merged(self, other: Self) -> Option<Self> {
        let gain = self.gain.abs().min(other.gain.abs()).copysign(self.gain);
        (self.gain * other.gain > 0.0).then_some(Self { gain, is_added: self.is_added && other.is_added })
    }
}

/// Both are by value index.
struct Masks {
    routes: Vec<Option<Route>>,
    /// Whether it is made of inputs and booleans by no more than sums and products with 0 and ±1.
    indicators: Vec<bool>,
}

impl Masks {
    fn of(graph: &Graph) -> Self {
        let mut masks = Self { routes: vec![None; graph.value_count()], indicators: indicators(graph) };
        for &value in graph.nodes().rev().flat_map(|node| &node.outputs).filter(|&&value| !graph.is_output(value)) {
            let by_user = graph.users(value).map(|user| {
                let operand = user.inputs.iter().position(|&input| input == value)?;
                masks.route_through(graph, user, operand)
            });
            let route = by_user.reduce(|a, b| a?.merged(b?)).flatten();
            masks.routes[value.index()] = route;
        }
        masks
    }

    fn route(&self, value: ValueId) -> Option<Route> {
        *self.routes.get(value.index())?
    }

    fn is_indicator(&self, value: ValueId) -> bool {
        self.indicators.get(value.index()) == Some(&true)
    }

    /// The route of one operand, by way of `node`.
    fn route_through(&self, graph: &Graph, node: &Node, operand: usize) -> Option<Route> {
        if let Op::Softmax { beta } = node.op {
            return (beta >= LEAST_GAIN).then_some(Route { gain: 1.0, is_added: false });
        }
        let onward = node.outputs.iter().map(|&output| self.route(output)).reduce(|a, b| a?.merged(b?))??;
        match node.op {
            Op::Binary { kind: Binary::Mul, activation: Activation::None } => {
                let (_, factor) = split_off_number(graph, node).filter(|&(variable, _)| variable == operand)?;
                let gain = onward.gain * factor;
                (LEAST_GAIN..=1.0).contains(&gain.abs()).then_some(Route { gain, ..onward })
            }
            Op::Binary { kind: Binary::Maximum, .. } => Some(onward),
            _ if node.op.only_moves() => Some(onward),
            _ => Some(Route { gain: onward.gain * sign_of_term(&node.op, operand)?, is_added: true }),
        }
    }
}

fn indicators(graph: &Graph) -> Vec<bool> {
    let mut is_indicator = vec![true; graph.value_count()];
    for node in graph.nodes() {
        let is_unit = |&input: &ValueId| match graph.constant(input) {
            _ if graph.ty(input).dtype != DType::F32 => true,
            Some(constant) => constant.to_f32().iter().all(|&value| value == 0.0 || value.abs() == 1.0),
            None => is_indicator[input.index()],
        };
        let keeps_units = node.op.only_picks()
            || matches!(node.op, Op::Binary { kind: Binary::Add | Binary::Sub | Binary::Mul, .. })
            || matches!(node.op, Op::Cast(_) | Op::OneHot { .. } | Op::Clamp { .. } | Op::BatchMatMul { .. });
        let indicates = keeps_units && node.inputs.iter().all(is_unit);
        node.outputs.iter().for_each(|output| is_indicator[output.index()] = indicates);
    }
    is_indicator
}
