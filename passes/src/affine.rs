//! Ops that scale and shift a tensor by constants.

use quantize_graph::{Binary, Build, Graph, Node, Op, Patch, Result, Unary, ValueId};

use super::coefficient::Coefficient;
use super::matching::{is_float, keeps_shape, require};

/// Larger constants are masks or rounding tricks, which regrouping would break.
const MAX_MAGNITUDE: f32 = 4e6;
/// `(x − m) · a` as `x · a − m · a` subtracts two rounded terms of the size of `m · a`. Past this, too much cancels.
pub(super) const MAX_CANCELLED: f32 = 256.0;
/// The same for an input, which has no rounding error of that size already.
const MAX_CANCELLED_IN_INPUT: f32 = 8.0;

/// The map `x · scale + shift`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Affine {
    pub scale: Coefficient,
    pub shift: Coefficient,
}

/// Consecutive nodes that together apply `affine` to `x`.
pub(super) struct Run<'g> {
    pub nodes: Vec<&'g Node>,
    pub x: ValueId,
    pub affine: Affine,
}

impl Affine {
    pub fn scaling(scale: Coefficient) -> Self {
        Self { scale, shift: 0.0.into() }
    }

    pub fn shifting(shift: Coefficient) -> Self {
        Self { scale: 1.0.into(), shift }
    }

    pub fn scales(&self) -> bool {
        !self.scale.is(1.0)
    }

    pub fn shifts(&self) -> bool {
        !self.shift.is(0.0)
    }

    /// Whether it keeps the order of values.
    pub fn is_increasing(&self) -> bool {
        self.scale.all(|scale| scale > 0.0)
    }

    pub fn is_per_channel(&self) -> bool {
        self.scale.is_per_channel() && self.shift.is_per_channel()
    }

    pub fn fits(&self, shape: &[usize]) -> bool {
        self.scale.fits(shape) && self.shift.fits(shape)
    }

    /// The same map on rearranged elements.
    pub fn rearranged(&self, rearrange: impl Fn(&Coefficient) -> Option<Coefficient>) -> Option<Self> {
        Some(Self { scale: rearrange(&self.scale)?, shift: rearrange(&self.shift)? })
    }

    /// This map, and then `next`, unless that takes this one's shift past `max_cancelled`.
    fn then(&self, next: &Self, max_cancelled: f32) -> Option<Self> {
        // A factor and its rounded reciprocal cancel.
        let product = |a: f32, b: f32| if (a * b - 1.0).abs() <= 2.0 * f32::EPSILON { 1.0 } else { a * b };
        let scale = self.scale.zip(&next.scale, product)?;
        let carried = self.shift.zip(&next.scale, |a, b| a * b)?;
        require!(carried.all(|shift| shift.abs() <= max_cancelled));
        let shift = carried.zip(&next.shift, |a, b| a + b)?;
        Self { scale, shift }.if_moderate()
    }

    fn if_moderate(self) -> Option<Self> {
        let is_moderate = |value: f32| value.abs() <= MAX_MAGNITUDE;
        (self.scale.all(is_moderate) && self.shift.all(is_moderate)).then_some(self)
    }

    fn is_one_subtraction(&self) -> bool {
        self.scale.is(-1.0) && self.shifts()
    }

    /// How many ops [`Affine::apply`] adds.
    pub fn op_count(&self) -> usize {
        usize::from(self.scales() && !self.is_one_subtraction()) + usize::from(self.shifts())
    }

    pub fn apply(&self, patch: &mut Patch<'_>, mut x: ValueId) -> Result<ValueId> {
        let [scale, shift] = [&self.scale, &self.shift].map(|coefficient| patch.literal(coefficient.tensor()));
        if self.is_one_subtraction() {
            return patch.binary(Binary::Sub, shift, x);
        }
        if self.scales() {
            x = patch.binary(Binary::Mul, x, scale)?;
        }
        if self.shifts() { patch.binary(Binary::Add, x, shift) } else { Ok(x) }
    }
}

impl<'g> Run<'g> {
    /// The run of `node` alone.
    pub fn of(graph: &Graph, node: &'g Node) -> Option<Self> {
        require!(is_float(graph, node));
        let (x, affine) = match node.op {
            Op::Unary(Unary::Neg) => (node.input(0), Affine::scaling((-1.0).into())),
            Op::Binary { kind, .. } if node.op == Op::binary(kind) => arithmetic(graph, node, kind)?,
            _ => return None,
        };
        require!(keeps_shape(graph, node, x) && graph.constant(x).is_none());
        Some(Self { nodes: vec![node], x, affine: affine.if_moderate()? })
    }

    /// The longest run that ends in `last`, and whose inner values nothing else reads.
    pub fn ending_in(graph: &'g Graph, last: &'g Node) -> Option<Self> {
        /// Any three steps shrink to two, so longer runs do not last.
        const MAX_LENGTH: usize = 3;
        std::iter::successors(Self::of(graph, last), |run| run.extended(graph)).take(MAX_LENGTH).last()
    }

    fn extended(&self, graph: &'g Graph) -> Option<Self> {
        let mut longer = Self::of(graph, graph.sole_producer(self.x)?)?;
        let max_cancelled = match graph.is_moved_input(longer.x) {
            // Without a scale, nothing tells how little is left of an input once it is centred.
            true if !self.affine.scales() => 0.0,
            true => MAX_CANCELLED_IN_INPUT,
            false => MAX_CANCELLED,
        };
        longer.affine = longer.affine.then(&self.affine, max_cancelled)?;
        longer.nodes.extend(&self.nodes);
        Some(longer)
    }
}

fn arithmetic(graph: &Graph, node: &Node, kind: Binary) -> Option<(ValueId, Affine)> {
    let constant_is_first = graph.constant(node.input(1)).is_none();
    let x = node.input(usize::from(constant_is_first));
    let constant = Coefficient::of(graph, node.input(usize::from(!constant_is_first)), graph.shape(x).len())?;
    let affine = match (kind, constant_is_first) {
        (Binary::Add, _) => Affine::shifting(constant),
        (Binary::Mul, _) => Affine::scaling(constant),
        (Binary::Sub, false) => Affine::shifting(constant.map(|value| -value)),
        (Binary::Sub, true) => Affine { scale: (-1.0).into(), shift: constant },
        (Binary::Div, false) => Affine::scaling(constant.map(f32::recip)),
        _ => return None,
    };
    Some((x, affine))
}
