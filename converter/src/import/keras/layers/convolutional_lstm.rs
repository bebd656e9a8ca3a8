//! LSTMs whose products are convolutions, over one or two spatial axes.

use itertools::Itertools;
use quantize_graph::{Binary, Build, DType, Error, OpenLoop, Result, Tensor, TensorType, ValueId, shape};

use super::activation::elementwise_activation;
use super::image::margins;
use super::kernels_and_bias;
use crate::import::compose::{self, Margins, Sliding, from_the_end, lstm_step, row};
use crate::import::keras::call::{Call, INPUT, Signal};
use crate::import::keras::kind::Kind;

pub(super) const KINDS: &[Kind] = &[Kind::many(&["ConvLSTM1D", "ConvLSTM2D"], recur).variables(kernels_and_bias::<2>)];

/// The loop's tensors are NHWC. Those of the source have `axes` spatial ones, after their `leading` axes.
#[derive(Clone, Copy)]
struct Layout {
    axes: usize,
    is_channels_first: bool,
}

impl Layout {
    fn order(self, leading: usize) -> Vec<usize> {
        let mut order = (0..=leading + self.axes).collect_vec();
        order[leading..].rotate_left(self.is_channels_first.into());
        order
    }

    fn enter(self, call: &mut Call, x: ValueId, leading: usize) -> Result<ValueId> {
        let x = call.cast(x, DType::F32).and_then(|x| call.builder.relayout(x, &self.order(leading)))?;
        if self.axes == 1 { compose::expand_dims(call, x, leading as i64) } else { Ok(x) }
    }

    fn leave(self, call: &mut Call, x: ValueId, leading: usize) -> Result<Signal> {
        let x = if self.axes == 1 { compose::squeeze(call, x, &[leading as i64])? } else { x };
        call.builder.relayout(x, &shape::inverse(&self.order(leading))).map(Signal::unmasked)
    }

    fn pair(self, call: &Call, name: &'static str) -> Result<[usize; 2]> {
        let sizes = call.sizes_or(name, self.axes, Some(&[1]))?;
        Ok([if self.axes == 1 { 1 } else { sizes[0] }, sizes[self.axes - 1]])
    }
}

fn recur(call: &mut Call) -> Result<Vec<Signal>> {
    call.ignore("zero_output_for_mask");
    call.mask()?.refuse()?;
    if call.flag("stateful", false)? {
        return Err(call.refusal("stateful"));
    }
    let layout = Layout {
        axes: if call.layer.class.contains("1D") { 1 } else { 2 },
        is_channels_first: call.is_channels_first()?,
    };
    let operands = [call.signals(INPUT)?, call.signals("1|initial_state")?].concat();
    let (x, given) = operands.split_first().ok_or_else(|| Error::model("it has no input"))?;
    let x = layout.enter(call, x.value, 2)?;
    let [batch, steps, height, width, channels] = compose::dimensions(call, x)?;
    let (filters, size) = (call.size("filters")?, layout.pair(call, "kernel_size")?);
    let mut kernel = |inputs: usize| {
        let shape = [size[0], size[1], inputs, 4 * filters];
        let weights = call.weight(&shape[2 - layout.axes..]).and_then(|weights| call.reshape(weights, &shape))?;
        call.transpose(weights, &[3, 0, 1, 2])
    };
    let (input_weights, state_weights) = (kernel(channels)?, kernel(filters)?);
    let bias = call.weight_if("use_bias", &[4 * filters])?;
    let sliding = Sliding {
        stride: layout.pair(call, "strides")?,
        dilation: layout.pair(call, "dilation_rate")?,
        margins: margins(call)?,
    };
    let functions = [
        elementwise_activation(call, "recurrent_activation", "sigmoid")?,
        elementwise_activation(call, "activation", "linear")?,
    ];

    let frames =
        call.transpose(x, &[1, 0, 2, 3, 4]).and_then(|x| call.reshape(x, &[steps * batch, height, width, channels]))?;
    let from_inputs = compose::convolution(call, frames, input_weights, bias, sliding)?;
    let [_, height, width, gates] = compose::dimensions(call, from_inputs)?;
    let from_inputs = call.reshape(from_inputs, &[steps, batch * height, width, gates])?;
    let initial = match given {
        [] => vec![call.literal(Tensor::zeros(TensorType::f32([batch, height, width, filters]))); 2],
        [h, c] => vec![layout.enter(call, h.value, 1)?, layout.enter(call, c.value, 1)?],
        _ => return Err(Error::model("it needs two initial states")),
    };
    let open = OpenLoop::new(call, None, &initial)?;
    let time = if call.flag("go_backwards", false)? { from_the_end(call, open.step, steps)? } else { open.step };
    let from_input = row(call, from_inputs, 0, time).and_then(|it| call.reshape(it, &[batch, height, width, gates]))?;
    let in_place = Sliding { stride: [1, 1], dilation: [1, 1], margins: Margins::Same };
    let from_state = compose::convolution(call, open.current[0], state_weights, None, in_place)?;
    let sums = call.binary(Binary::Add, from_input, from_state)?;
    let next = lstm_step(call, sums, open.current[1], functions, f32::INFINITY)?;
    let (last, stacked) = open.close(call, None, Some(steps), &next, &next[..1])?;

    let mut results = vec![match call.flag("return_sequences", false)? {
        true => call.transpose(stacked[0], &[1, 0, 2, 3, 4]).and_then(|sequence| layout.leave(call, sequence, 2))?,
        false => layout.leave(call, last[0], 1)?,
    }];
    if call.flag("return_state", false)? {
        results.extend([layout.leave(call, last[0], 1)?, layout.leave(call, last[1], 1)?]);
    }
    Ok(results)
}
