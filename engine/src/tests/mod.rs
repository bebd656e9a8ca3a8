//! Every fast kernel against the plain one, on seeded data and on each instruction set of this machine.

mod floats;
mod integers;
mod known;
mod programs;
mod vectors;

use quantize_graph::{Op, Padding, Tensor, TensorType, Window};

use crate::kernel::{Task, run_once};
use crate::simd::Processor;
use crate::{Kernels, Operand};

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Between -1 and 1.
    fn float(&mut self) -> f32 {
        self.below(1 << 24) as f32 / (1 << 23) as f32 - 1.0
    }

    fn floats(&mut self, shape: &[usize], spread: f32) -> Tensor {
        Tensor::new(shape, (0..shape.iter().product()).map(|_| self.float() * spread).collect())
    }

    /// On both sides of every vector and panel width.
    fn channels(&mut self) -> usize {
        self.pick(&[1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 21, 24, 32, 33, 40, 48, 65, 80])
    }

    fn window(&mut self, dilations: &[usize]) -> Window {
        let (stride, dilation) = ([(); 2].map(|()| self.pick(&[1, 1, 2, 3])), [(); 2].map(|()| self.pick(dilations)));
        Window { stride, dilation, padding: self.pick(&[Padding::Same, Padding::Valid]) }
    }

    /// A kernel size, and an image that it fits in; with `Same` padding the image may be smaller.
    fn kernel_and_image(&mut self, window: &Window) -> ([usize; 2], [usize; 2]) {
        let kernel = [(); 2].map(|()| self.pick(&[1, 2, 3, 3, 5]));
        let least = if window.padding == Padding::Same { [1, 1] } else { window.span(kernel) };
        (kernel, least.map(|least| least + self.below(7)))
    }

    /// An op that multiplies its first two operands, with the shapes of all its operands.
    fn product(&mut self) -> (Op, Vec<Vec<usize>>) {
        use quantize_graph::Activation;
        let activation = self.pick(&[Activation::None, Activation::Relu, Activation::ReluN1To1]);
        let (batch, depth, units) = (self.pick(&[1, 1, 2]), self.channels(), self.channels());
        let kind = self.below(5);
        let window = self.window(if kind == 2 { &[1] } else { &[1, 1, 2, 4] });
        let (kernel @ [rows, columns], size @ [height, width]) = self.kernel_and_image(&window);
        match kind {
            0 => {
                let groups = self.pick(&[1, 1, 1, 2, 3]);
                let (x, weights) =
                    (vec![batch, height, width, depth * groups], vec![units * groups, rows, columns, depth]);
                (Op::Conv2d { window, activation }, vec![x, weights, vec![units * groups]])
            }
            1 => {
                let units = depth * self.pick(&[1, 1, 1, 2]);
                let (x, weights) = (vec![batch, height, width, depth], vec![1, rows, columns, units]);
                (Op::DepthwiseConv2d { window, activation }, vec![x, weights, vec![units]])
            }
            2 => {
                let [height, width] = window.output(size, kernel);
                let (x, weights) = (vec![batch, height, width, depth], vec![units, rows, columns, depth]);
                (Op::TransposeConv { window, size, activation }, vec![x, weights, vec![units]])
            }
            3 => {
                let depth = self.pick(&[depth, depth, 1001]);
                let x = vec![batch, self.pick(&[1, 1, 5, 13]), depth];
                (Op::FullyConnected { activation }, vec![x, vec![units, depth], vec![units]])
            }
            _ => {
                let (transpose_a, transpose_b) = (self.pick(&[false, true]), self.pick(&[false, true]));
                let a = if transpose_a { vec![batch, 3, depth, height] } else { vec![batch, 3, height, depth] };
                let stack = self.pick(&[1, 3]);
                let b = if transpose_b { vec![stack, units, depth] } else { vec![stack, depth, units] };
                (Op::BatchMatMul { transpose_a, transpose_b }, vec![a, b])
            }
        }
    }

    /// Two shapes that broadcast.
    fn broadcasting(&mut self) -> [Vec<usize>; 2] {
        let shape = [self.pick(&[1, 2]), self.pick(&[1, 5, 70]), self.pick(&[1, 3]), self.channels()];
        [(); 2].map(|()| {
            shape[self.pick(&[0, 0, 0, 3, 4])..].iter().map(|&size| self.pick(&[size, size, size, 1])).collect()
        })
    }
}

/// Each instruction set, with the tiles meant for few registers and those meant for many.
fn processors() -> impl Iterator<Item = Processor> {
    Processor::available().flat_map(|processor| {
        [false, true].map(|is_roomy| {
            let mut processor = processor;
            processor.is_roomy = is_roomy;
            processor
        })
    })
}

/// The output of the fast kernel, which must exist, on each processor. Operands after the first are constants.
fn run_fast(op: &Op, inputs: &[&Tensor], output: &TensorType, kernels: Kernels) -> Vec<Tensor> {
    let mut operands: Vec<_> = inputs.iter().map(|&tensor| Operand::Constant(tensor)).collect();
    operands[0] = Operand::Variable(inputs[0].ty());
    let run = |processor| {
        let task = Task { op, inputs: &operands, outputs: &[output], kernels, processor };
        let routine = task.plan_fast().unwrap().unwrap_or_else(|| panic!("{op:?} of {inputs:?} has no fast kernel"));
        run_once(&routine, inputs, &[output]).unwrap().remove(0)
    };
    processors().map(run).collect()
}

fn output_types(op: &Op, inputs: &[&Tensor]) -> Vec<TensorType> {
    quantize_graph::infer(op, &inputs.iter().map(|input| input.ty()).collect::<Vec<_>>()).unwrap()
}

fn run_plain(op: &Op, inputs: &[&Tensor]) -> quantize_graph::Result<Vec<Tensor>> {
    crate::evaluate(op, inputs, &output_types(op, inputs).iter().collect::<Vec<_>>())
}
