//! Runs a graph one node at a time, for models too large to have all their weights packed at once.

mod steered;

use itertools::izip;
use quantize_graph::{Error, Graph, Node, Op, Result, Tensor, TensorType, storage};
use rayon::prelude::*;

use crate::kernel::{Task, run_once};
use crate::{Kernels, Operand, Perturbation, Program, evaluate};

/// The weights of a dense layer are packed in blocks of about this many.
const BLOCK_ELEMENTS: usize = 1 << 21;

#[derive(Clone)]
enum Held {
    Constant(Tensor),
    /// One for each sample.
    Varying(Vec<Tensor>),
}

impl Held {
    fn of(&self, sample: usize) -> &Tensor {
        match self {
            Self::Constant(tensor) => tensor,
            Self::Varying(tensors) => &tensors[sample],
        }
    }

    fn operand(&self) -> Operand<'_> {
        match self {
            Self::Constant(tensor) => Operand::Constant(tensor),
            Self::Varying(tensors) => Operand::Variable(tensors[0].ty()),
        }
    }
}

/// The outputs for each of `samples`, as a [`Program`](crate::Program) gives them.
pub fn run_by_node(graph: &Graph, kernels: Kernels, samples: &[Vec<Tensor>]) -> Result<Vec<Vec<Tensor>>> {
    if graph.has_control_flow() {
        // Each step would pack the weights anew.
        let program = Program::new(graph, kernels)?;
        return samples.par_iter().map(|sample| program.session().run(sample)).collect();
    }
    Runner { graph, kernels, block_elements: BLOCK_ELEMENTS, perturbation: None }.run(samples)
}

/// Likewise for a graph without control flow, with each result that depends on the samples as `alter` leaves it.
pub fn run_altered(
    graph: &Graph,
    samples: &[Vec<Tensor>],
    alter: impl FnMut(&Node, &mut Tensor),
) -> Result<Vec<Vec<Tensor>>> {
    Runner { graph, kernels: Kernels::Reference, block_elements: BLOCK_ELEMENTS, perturbation: None }
        .run_altered(samples, alter)
}

/// Likewise, with small random errors in every float op that rounds.
pub fn run_perturbed(graph: &Graph, perturbation: Perturbation, samples: &[Vec<Tensor>]) -> Result<Vec<Vec<Tensor>>> {
    let (kernels, perturbation) = (Kernels::Reference, Some(perturbation));
    let runner = Runner { graph, kernels, block_elements: BLOCK_ELEMENTS, perturbation };
    if graph.has_control_flow() {
        return samples.par_iter().map(|sample| steered::run(&runner, sample)).collect();
    }
    runner.run(samples)
}

struct Runner<'g> {
    graph: &'g Graph,
    kernels: Kernels,
    block_elements: usize,
    perturbation: Option<Perturbation>,
}

impl Runner<'_> {
    fn run(&self, samples: &[Vec<Tensor>]) -> Result<Vec<Vec<Tensor>>> {
        self.run_altered(samples, |_, _| {})
    }

    fn run_altered(
        &self,
        samples: &[Vec<Tensor>],
        mut alter: impl FnMut(&Node, &mut Tensor),
    ) -> Result<Vec<Vec<Tensor>>> {
        if samples.is_empty() {
            return Ok(Vec::new());
        }
        let graph = self.graph;
        let mut held: Vec<_> = graph.value_ids().map(|id| graph.constant(id).cloned().map(Held::Constant)).collect();
        let mut reads_left: Vec<_> =
            graph.value_ids().map(|id| graph.users(id).len() + usize::from(graph.is_output(id))).collect();
        for (index, port) in graph.inputs().iter().enumerate() {
            held[port.value.index()] = Some(Held::Varying(samples.iter().map(|all| all[index].clone()).collect()));
        }
        let missing = || Error::internal("a value is read before it is computed");
        for node in graph.nodes() {
            let operands: Option<Vec<_>> = node.inputs.iter().map(|input| held[input.index()].as_ref()).collect();
            let operands = operands.ok_or_else(missing)?;
            let mut results = self.results(node, &operands, samples.len())?;
            for result in &mut results {
                if let Held::Varying(tensors) = result {
                    tensors.iter_mut().for_each(|tensor| alter(node, tensor));
                }
            }
            node.outputs.iter().zip(results).for_each(|(output, result)| held[output.index()] = Some(result));
            for input in &node.inputs {
                reads_left[input.index()] -= 1;
                held[input.index()].take_if(|_| reads_left[input.index()] == 0);
            }
        }
        let outputs: Option<Vec<_>> = graph.outputs().iter().map(|port| held[port.value.index()].as_ref()).collect();
        let outputs = outputs.ok_or_else(missing)?;
        Ok((0..samples.len()).map(|sample| outputs.iter().map(|output| output.of(sample).clone()).collect()).collect())
    }

    fn results(&self, node: &Node, operands: &[&Held], samples: usize) -> Result<Vec<Held>> {
        let results = match self.perturbation {
            Some(perturbation) => self.perturbed_node(node, operands, perturbation, samples),
            None => self.node(node, operands),
        };
        results.map_err(|error| error.context(node.op.name()).at(&node.trace))
    }

    fn perturbed_node(
        &self,
        node: &Node,
        operands: &[&Held],
        perturbation: Perturbation,
        samples: usize,
    ) -> Result<Vec<Held>> {
        let errors: Option<Vec<_>> = (0..samples).map(|sample| perturbation.of(node, sample)).collect();
        let Some(mut errors) = errors else { return self.node(node, operands) };
        let exact: Vec<Vec<_>> =
            (0..samples).map(|sample| operands.iter().map(|held| held.of(sample)).collect()).collect();
        let read: Vec<_> =
            izip!(&mut errors, &exact).map(|(errors, exact)| errors.in_operands(self.graph, node, exact)).collect();
        let moved = operands.iter().enumerate().map(|(index, &held)| match held {
            Held::Constant(_) => held.clone(),
            Held::Varying(_) => Held::Varying(read.iter().map(|operands| operands[index].clone()).collect()),
        });
        let mut results = self.node(node, &Vec::from_iter(&moved.collect::<Vec<_>>()))?;
        if let Held::Varying(tensors) = &mut results[0] {
            for (tensor, errors, exact) in izip!(tensors, &mut errors, &exact) {
                *tensor = errors.in_result(&node.op, exact, tensor);
            }
        }
        Ok(results)
    }

    fn node(&self, node: &Node, operands: &[&Held]) -> Result<Vec<Held>> {
        let types = self.graph.types(&node.outputs);
        let (Op::FullyConnected { .. }, [x @ Held::Varying(samples), Held::Constant(weights), Held::Constant(bias)]) =
            (&node.op, operands)
        else {
            return self.apply(&node.op, operands, &types);
        };
        if weights.elements() <= self.block_elements {
            return self.apply(&node.op, operands, &types);
        }
        let (units, axis) = (weights.shape()[0], types[0].rank() - 1);
        let step = self.block_elements.div_ceil(weights.shape()[1]);
        let block = |first: usize| {
            let rows = first..units.min(first + step);
            let ty = types[0].with_shape([&types[0].shape[..axis], &[rows.len()]].concat());
            let [weights, bias] = [weights, bias].map(|tensor| Held::Constant(tensor.rows(rows.clone())));
            Ok(self.apply(&node.op, &[x, &weights, &bias], &[&ty])?.remove(0))
        };
        let blocks = (0..units).into_par_iter().step_by(step).map(block).collect::<Result<Vec<_>>>()?;
        storage::release(weights.bytes());
        let join = |sample| {
            let parts: Vec<_> = blocks.iter().map(|block| block.of(sample)).collect();
            Ok(evaluate(&Op::Concat { axis }, &parts, &types)?.remove(0))
        };
        Ok(vec![Held::Varying((0..samples.len()).map(join).collect::<Result<_>>()?)])
    }

    fn apply(&self, op: &Op, operands: &[&Held], types: &[&TensorType]) -> Result<Vec<Held>> {
        let known: Vec<_> = operands.iter().map(|operand| operand.operand()).collect();
        let routine = Task::new(op, &known, types, self.kernels).plan()?;
        let run = |sample| run_once(&routine, &Vec::from_iter(operands.iter().map(|held| held.of(sample))), types);
        let count = operands.iter().find_map(|held| if let Held::Varying(all) = held { Some(all.len()) } else { None });
        let results = match count {
            None => run(0)?.into_iter().map(Held::Constant).collect(),
            Some(count) => {
                let runs = (0..count).into_par_iter().map(run).collect::<Result<Vec<_>>>()?;
                (0..types.len()).map(|at| Held::Varying(runs.iter().map(|run| run[at].clone()).collect())).collect()
            }
        };
        known.iter().filter_map(|operand| operand.constant()).for_each(|tensor| storage::release(tensor.bytes()));
        Ok(results)
    }
}

#[cfg(test)]
mod tests {
    use quantize_graph::{Activation, Binary, Build, DType, Granularity, Quantization};

    use super::*;
    use crate::Program;

    #[test]
    fn layers_in_blocks_give_what_a_program_gives() {
        let wave = |count: usize, rate: f32| (0..count).map(|index| (index as f32 * rate).sin()).collect::<Vec<_>>();
        let scales = |count: usize| (0..count).map(|index| 0.2 + index as f32 / 64.0).collect();
        let integers = |dtype, count, granularity| {
            let ty = TensorType::quantized(dtype, [7, 32], Quantization::symmetric(scales(count), granularity));
            Tensor::quantize(ty, &wave(7 * 32, 0.7))
        };
        let mut graph = Graph::new();
        let x = graph.add_input("x", TensorType::f32([2, 32])).unwrap();
        let (bias, levels) = (Tensor::vector(wave(7, 2.0)), integers(DType::I8, 1, Granularity::Tensor));
        let (bias, stored) = (graph.literal(bias), graph.literal(levels));
        let all_weights = [
            stored,
            graph.add(Op::Dequantize, &[stored]).unwrap(),
            graph.literal(integers(DType::I8, 7, Granularity::Channel(0))),
            graph.literal(integers(DType::I4, 14, Granularity::Block(16))),
        ];
        for weights in all_weights {
            let y = graph.add(Op::FullyConnected { activation: Activation::Relu }, &[x, weights, bias]).unwrap();
            let square = graph.binary(Binary::Mul, y, y).unwrap();
            [y, square].into_iter().for_each(|output| graph.add_output("y", output));
        }
        let samples = [0.3, 1.1].map(|rate| vec![Tensor::new([2, 32], wave(64, rate))]);
        let got = Runner { graph: &graph, kernels: Kernels::Reference, block_elements: 96, perturbation: None }
            .run(&samples)
            .unwrap();
        let program = Program::new(&graph, Kernels::Reference).unwrap();
        assert_eq!(got, samples.map(|inputs| program.session().run(&inputs).unwrap()));
    }
}
