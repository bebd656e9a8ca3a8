//! The fused LSTM. In integers it computes on real numbers, and rounds and saturates where the runtimes do.

use quantize_graph::{Activation, Op, Result, Tensor, TensorType, lstm};

use crate::buffer::copy_to_tensor;
use crate::kernel::{Routine, Task, on_tensors, routine, run_once};
use crate::{Kernel, Kernels, Operand};

/// An integer gate is an int16 with twelve fraction bits.
const GATE_STEP: f32 = 1.0 / 4096.0;
const GATE_LIMIT: f32 = 8.0;

pub(crate) fn plan(task: &Task) -> Result<Option<Routine>> {
    let Op::Lstm { time_major, cell_clip, .. } = *task.op else { return Ok(None) };
    let Some(parameters) =
        task.inputs[1..lstm::HIDDEN].iter().map(|operand| operand.constant()).collect::<Option<Vec<_>>>()
    else {
        return Ok(Some(on_tensors(task, evaluate)));
    };
    let joined = |operands: std::ops::Range<usize>| -> Vec<f32> {
        parameters[operands.start - 1..operands.end - 1].iter().flat_map(|gate| gate.to_f32().into_owned()).collect()
    };
    let [x, hidden, cell] = [0, lstm::HIDDEN, lstm::CELL].map(|operand| task.input(operand).clone());
    let layer = Layer {
        of_input: Dense::new(x.elements() / x.shape[2], joined(lstm::INPUT_WEIGHTS), joined(lstm::BIASES))?,
        of_state: Dense::new(1, joined(lstm::STATE_WEIGHTS), vec![0.0; lstm::GATES * hidden.shape[1]])?,
        results: [task.outputs[0].clone(), task.outputs[1].clone()],
        time_major,
        cell_limit: if cell_clip > 0.0 { cell_clip } else { f32::INFINITY },
    };
    Ok(Some(routine(move |inputs, outputs| {
        let real = |ty, operand: usize| copy_to_tensor(ty, inputs[operand]).map(|tensor| tensor.to_f32().into_owned());
        let results = layer.run(&real(&x, 0)?, real(&hidden, lstm::HIDDEN)?, real(&cell, lstm::CELL)?)?;
        for (output, values, ty) in itertools::izip!(outputs, results, &layer.results) {
            let tensor = if ty.is_quantized() { Tensor::quantize(ty.clone(), &values) } else { Tensor::vector(values) };
            output.copy_from_slice(tensor.bytes());
        }
        Ok(())
    })))
}

pub(crate) fn evaluate(op: &Op, inputs: &[&Tensor], outputs: &[&TensorType]) -> Result<Vec<Tensor>> {
    let operands: Vec<_> = inputs.iter().map(|&tensor| Operand::Constant(tensor)).collect();
    run_once(&Task::new(op, &operands, outputs, Kernels::default()).plan()?, inputs, outputs)
}

/// The four gates' weights as one float layer.
struct Dense {
    kernel: Kernel,
    elements: usize,
}

impl Dense {
    fn new(rows: usize, weights: Vec<f32>, bias: Vec<f32>) -> Result<Self> {
        let (units, depth) = (bias.len(), weights.len() / bias.len());
        let (x, weights, bias) =
            (TensorType::f32([rows, depth]), Tensor::new([units, depth], weights), Tensor::vector(bias));
        let operands = [Operand::Variable(&x), Operand::Constant(&weights), Operand::Constant(&bias)];
        let op = Op::FullyConnected { activation: Activation::None };
        let kernel = Kernel::new(&op, &operands, &[&x.with_shape([rows, units])], Kernels::Reference)?;
        Ok(Self { kernel, elements: rows * units })
    }

    fn run(&self, x: &[f32], sums: &mut Vec<f32>) -> Result<()> {
        sums.resize(self.elements, 0.0);
        self.kernel.run(&[bytemuck::cast_slice(x)], &mut [bytemuck::cast_slice_mut(sums)])
    }
}

struct Layer {
    of_input: Dense,
    of_state: Dense,
    /// The types of `h` and `c` in every step.
    results: [TensorType; 2],
    time_major: bool,
    cell_limit: f32,
}

impl Layer {
    fn run(&self, x: &[f32], mut hidden: Vec<f32>, mut cell: Vec<f32>) -> Result<[Vec<f32>; 2]> {
        let [second, units] = [1, 2].map(|axis| self.results[0].shape[axis]);
        let [round_hidden, round_cell] = self.results.each_ref().map(rounding);
        let (mut of_input, mut of_state) = (Vec::new(), Vec::new());
        self.of_input.run(x, &mut of_input)?;
        let mut results = [Vec::new(), Vec::new()];
        // In either layout, each sequence's steps come in order.
        for (row, of_input) in of_input.chunks_exact(lstm::GATES * units).enumerate() {
            let sequence = if self.time_major { row % second } else { row / second };
            let [hidden, cell] = [&mut hidden, &mut cell].map(|state| &mut state[sequence * units..][..units]);
            self.of_state.run(hidden, &mut of_state)?;
            for unit in 0..units {
                let [input, forget, candidate, output] =
                    [0, 1, 2, 3].map(|gate| self.sum(of_input[gate * units + unit], of_state[gate * units + unit]));
                let memory = round_cell(sigmoid(forget) * cell[unit]) + round_cell(sigmoid(input) * tanh(candidate));
                cell[unit] = round_cell(memory.clamp(-self.cell_limit, self.cell_limit));
                hidden[unit] = round_hidden(sigmoid(output) * tanh(cell[unit]));
            }
            results[0].extend_from_slice(hidden);
            results[1].extend_from_slice(cell);
        }
        Ok(results)
    }

    /// In integers, each of a gate's two terms saturates before they are added.
    fn sum(&self, of_input: f32, of_state: f32) -> f32 {
        if !self.results[0].is_quantized() {
            return of_input + of_state;
        }
        let fixed = |term: f32| (term.clamp(-GATE_LIMIT, GATE_LIMIT) / GATE_STEP).round_ties_even() * GATE_STEP;
        (fixed(of_input) + fixed(of_state)).clamp(-GATE_LIMIT, GATE_LIMIT)
    }
}

/// Takes a real number to the nearest that `ty` holds.
fn rounding(ty: &TensorType) -> impl Fn(f32) -> f32 {
    let (grid, (least, greatest)) = (ty.scale_and_zero(), ty.dtype.limits());
    move |value| match grid {
        Some((scale, zero)) => {
            let zero = i64::from(zero);
            (value / scale).round_ties_even().clamp((least - zero) as f32, (greatest - zero) as f32) * scale
        }
        None => value,
    }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-x))
}

fn tanh(x: f32) -> f32 {
    libm::tanhf(x)
}
