//! Watches one layer over several runs.

use std::borrow::Cow;

use quantize_engine::{Kernel, Operand};
use quantize_graph::{Node, Op, Result, Tensor, TensorType, ValueId};

use super::Tensors;
use super::gains::ChannelSums;
use super::histogram::Bins;
use crate::report::Pair;
use crate::report::noise::Noise;

const MAX_CHANNEL_RANGES: usize = 128;

pub(super) struct Probe<'g> {
    pub node: &'g Node,
    /// The source's tensor that the node's output stands for.
    pub counterpart: Option<ValueId>,
    pub is_output: bool,
    pub range: Option<(f32, f32)>,
    step: f32,
    /// Beyond these bounds, later layers cannot tell values apart.
    telling: (f32, f32),
    reference: Reference,
}

/// What gives the layer's values before they are rounded.
enum Reference {
    /// The op is float already.
    Itself,
    /// The op only changes the type of its input.
    Input,
    /// The same op in float, with the variable operands and the types of its outputs.
    Float(Kernel, Vec<ValueId>, Vec<TensorType>),
}

#[derive(Default)]
pub(super) struct Observed {
    pub accumulated: Option<ChannelSums>,
    pub own: Option<Noise>,
    pub count: usize,
    pub clipped: usize,
    pub bins: Bins,
    pub channel_ranges: Vec<(f32, f32)>,
}

impl<'g> Probe<'g> {
    pub fn new(
        pair: &Pair<'g>,
        node: &'g Node,
        counterpart: Option<ValueId>,
        telling: (f32, f32),
        got: &Tensors,
    ) -> Self {
        let ty = pair.converted.ty(node.output());
        let (least, greatest) = ty.dtype.limits();
        let real = |level: i64, (scale, zero): (f32, i32)| (level - i64::from(zero)) as f32 * scale;
        let range = ty.scale_and_zero().map(|grid| (real(least, grid), real(greatest, grid)));
        // How low a score may be before it stops counting depends on the others, so the range is trusted.
        let are_scores =
            pair.converted.sole_user(node.output()).is_some_and(|user| matches!(user.op, Op::Softmax { .. }));
        Self {
            node,
            telling: range.filter(|_| are_scores).map_or(telling, |(min, _)| (min, telling.1)),
            counterpart,
            is_output: counterpart.is_some_and(|value| pair.source.is_output(value)),
            range,
            step: ty.scale_and_zero().map_or(0.0, |(scale, _)| scale),
            reference: Reference::of(pair, node, got),
        }
    }

    pub fn observe(&self, wanted: &Tensors, got: &Tensors, observed: &mut Observed) -> Result<()> {
        let Some(output) = got.get(self.node.output()) else { return Ok(()) };
        let (values, channels) = (output.to_f32(), output.shape().last().copied().unwrap_or(1));
        let told = self.told(&values);
        if let Some(wanted) = self.counterpart.and_then(|value| wanted.get(value)) {
            observed
                .accumulated
                .get_or_insert_with(|| ChannelSums::new(channels))
                .add(&self.told(&wanted.to_f32()), &told);
        }
        let unrounded = self.reference.values(self.node, got)?;
        observed.count += values.len();
        if let Some(unrounded) = unrounded.as_ref().map(|unrounded| self.told(unrounded)) {
            observed.own.get_or_insert_default().add(Noise::between(&unrounded, &told));
            // Within a step of the range, a value is rounded rather than clipped.
            let (min, max) = self.range.map_or((f32::MIN, f32::MAX), |(min, max)| (min - self.step, max + self.step));
            observed.clipped += unrounded.iter().filter(|&&value| value < min || value > max).count();
        }

        let values = unrounded.as_ref().unwrap_or(&values);
        let joined = channels.div_ceil(MAX_CHANNEL_RANGES);
        observed.channel_ranges.resize(channels.div_ceil(joined), (f32::MAX, f32::MIN));
        for position in values.chunks_exact(channels) {
            for ((min, max), group) in observed.channel_ranges.iter_mut().zip(position.chunks(joined)) {
                for value in group.iter().filter(|value| value.is_finite()) {
                    (*min, *max) = (value.min(*min), value.max(*max));
                }
            }
        }
        let span =
            observed.channel_ranges.iter().fold((0.0, 0.0), |(low, high), (min, max)| (min.min(low), max.max(high)));
        observed.bins.add(values, span);
        Ok(())
    }

    /// `values` as later layers see them.
    fn told<'v>(&self, values: &'v [f32]) -> Cow<'v, [f32]> {
        match self.telling {
            (min, max) if min < max && (min.is_finite() || max.is_finite()) => {
                values.iter().map(|value| value.clamp(min, max)).collect()
            }
            _ => values.into(),
        }
    }
}

impl Reference {
    fn of(pair: &Pair<'_>, node: &Node, got: &Tensors) -> Self {
        let graph = pair.converted;
        if node.op == Op::Quantize {
            return Self::Input;
        }
        let is_known = |&input: &ValueId| graph.constant(input).is_some() || got.get(input).is_some();
        if !node.inputs.iter().any(|&input| graph.ty(input).is_quantized())
            || !node.inputs.iter().all(is_known)
            || matches!(node.op, Op::Cast(_))
        {
            return Self::Itself;
        }
        let float_type = |&value: &ValueId| match graph.ty(value) {
            ty if ty.is_quantized() => TensorType::f32(ty.shape.clone()),
            ty => ty.clone(),
        };
        let inputs: Vec<_> =
            node.inputs.iter().map(|input| (graph.constant(*input).map(dequantized), float_type(input))).collect();
        let operands: Vec<_> = inputs
            .iter()
            .map(|(constant, ty)| constant.as_ref().map_or(Operand::Variable(ty), Operand::Constant))
            .collect();
        let outputs: Vec<_> = node.outputs.iter().map(float_type).collect();
        let variables = node.inputs.iter().copied().filter(|&input| graph.constant(input).is_none()).collect();
        // Another converter's op may have no float form, as with a bias that has no scale.
        let kernel = Kernel::new(&node.op, &operands, &outputs.iter().collect::<Vec<_>>(), pair.kernels);
        kernel.map_or(Self::Itself, |kernel| Self::Float(kernel, variables, outputs))
    }

    fn values<'t>(&self, node: &Node, got: &'t Tensors) -> Result<Option<Cow<'t, [f32]>>> {
        let Self::Float(kernel, variables, types) = self else {
            return Ok(got.get(node.input(0)).filter(|_| matches!(self, Self::Input)).map(Tensor::to_f32));
        };
        let inputs: Vec<_> = variables.iter().filter_map(|&input| got.get(input)).map(dequantized).collect();
        // Eight-byte words are aligned for every type.
        let mut words: Vec<_> = types.iter().map(|ty| vec![0u64; ty.bytes().div_ceil(8)]).collect();
        let mut outputs: Vec<_> =
            words.iter_mut().zip(types).map(|(words, ty)| &mut bytemuck::cast_slice_mut(words)[..ty.bytes()]).collect();
        kernel.run(&inputs.iter().map(|input| &input.bytes()[..]).collect::<Vec<_>>(), &mut outputs)?;
        Ok(Some(bytemuck::cast_slice::<u8, f32>(outputs[0]).to_vec().into()))
    }
}

fn dequantized(tensor: &Tensor) -> Tensor {
    if tensor.ty().is_quantized() { Tensor::new(tensor.shape(), tensor.to_f32().into_owned()) } else { tensor.clone() }
}
