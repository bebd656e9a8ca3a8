//! A whole graph: kernels planned once, and buffers that are reused as soon as their values die.

use std::collections::BTreeMap;

use quantize_graph::{Error, Graph, Node, Op, Result, Tensor, TensorType, Trace, ValueId};

use crate::buffer::{Buffer, copy_to_tensor};
use crate::kernel::Task;
use crate::{Kernel, Kernels, Operand, evaluate, movement};

/// Where a value's data is during a run.
#[derive(Clone)]
enum Place {
    Input(usize),
    Constant(Tensor),
    Buffer { index: usize, bytes: usize },
}

struct Step {
    /// Absent when the output is the input under another shape.
    kernel: Option<Kernel>,
    inputs: Vec<Place>,
    outputs: Vec<(ValueId, Place)>,
    name: &'static str,
    trace: Trace,
}

/// A graph, planned once and shared between threads.
pub struct Program {
    inputs: Vec<(ValueId, TensorType)>,
    steps: Vec<Step>,
    outputs: Vec<(Place, TensorType)>,
    buffer_sizes: Vec<usize>,
}

impl Program {
    pub fn new(graph: &Graph, kernels: Kernels) -> Result<Self> {
        let mut planner = Planner::new(graph, kernels);
        let mut steps = Vec::new();
        for node in graph.nodes() {
            steps.extend(planner.plan(node).map_err(|error| error.context(node.op.name()).at(&node.trace))?);
        }
        let outputs = graph.outputs().iter().map(|port| Ok((planner.place(port.value)?, graph.ty(port.value).clone())));
        Ok(Self {
            inputs: graph.inputs().iter().map(|port| (port.value, graph.ty(port.value).clone())).collect(),
            steps,
            outputs: outputs.collect::<Result<_>>()?,
            buffer_sizes: planner.buffers.sizes,
        })
    }

    pub fn session(&self) -> Session<'_> {
        Session { program: self, buffers: Vec::new() }
    }
}

struct Planner<'g> {
    graph: &'g Graph,
    kernels: Kernels,
    /// Of the values that are still needed.
    places: Vec<Option<Place>>,
    reads_left: Vec<usize>,
    buffers: Buffers,
}

impl<'g> Planner<'g> {
    fn new(graph: &'g Graph, kernels: Kernels) -> Self {
        let mut places: Vec<_> = graph.value_ids().map(|id| graph.constant(id).cloned().map(Place::Constant)).collect();
        for (index, port) in graph.inputs().iter().enumerate() {
            places[port.value.index()] = Some(Place::Input(index));
        }
        let reads_left = graph.value_ids().map(|id| graph.users(id).len() + usize::from(graph.is_output(id))).collect();
        Self { graph, kernels, places, reads_left, buffers: Buffers::default() }
    }

    fn place(&self, value: ValueId) -> Result<Place> {
        self.places[value.index()].clone().ok_or_else(|| Error::internal("a value is read before it is computed"))
    }

    /// The step that runs `node`, unless it is evaluated here and now.
    fn plan(&mut self, node: &Node) -> Result<Option<Step>> {
        let graph = self.graph;
        let places = node.inputs.iter().map(|&input| self.place(input)).collect::<Result<Vec<_>>>()?;
        let operands = places.iter().zip(&node.inputs).map(|(place, &input)| match place {
            Place::Constant(tensor) => Operand::Constant(tensor),
            _ => Operand::Variable(graph.ty(input)),
        });
        let (operands, types) = (operands.collect::<Vec<_>>(), graph.types(&node.outputs));
        if let Some(weights) = operands[0].constant().filter(|_| self.only_prepares_weights(node)) {
            let prepared = evaluate(&node.op, &[weights], &types)?;
            self.finish(node, prepared.into_iter().map(Place::Constant));
            return Ok(None);
        }
        let task = Task::new(&node.op, &operands, &types, self.kernels);
        let (kernel, outputs) = if movement::is_alias(&task) && operands[0].constant().is_none() {
            self.buffers.share(&places[0]);
            (None, places.clone())
        } else {
            let kernel = Kernel::planned(&task)?;
            (Some(kernel), types.iter().map(|ty| self.buffers.take(ty.bytes())).collect())
        };
        self.finish(node, outputs.iter().cloned());
        Ok(Some(Step {
            kernel,
            inputs: places.into_iter().filter(|place| !matches!(place, Place::Constant(_))).collect(),
            outputs: node.outputs.iter().copied().zip(outputs).collect(),
            name: node.op.name(),
            trace: node.trace.clone(),
        }))
    }

    /// Whether `node`, given a constant, changes its storage type or rearranges the result of doing so.
    fn only_prepares_weights(&self, node: &Node) -> bool {
        match node.op {
            Op::Quantize | Op::Dequantize => true,
            Op::Reshape { .. } | Op::Transpose { .. } => self.graph.producer(node.input(0)).is_some(),
            _ => false,
        }
    }

    /// Records where the outputs of `node` are, and frees what nothing will read again.
    fn finish(&mut self, node: &Node, outputs: impl Iterator<Item = Place>) {
        for (output, place) in node.outputs.iter().zip(outputs) {
            self.places[output.index()] = Some(place);
        }
        for input in &node.inputs {
            self.reads_left[input.index()] -= 1;
        }
        for value in node.inputs.iter().chain(&node.outputs) {
            if let Some(place) = self.places[value.index()].take_if(|_| self.reads_left[value.index()] == 0) {
                self.buffers.release(&place);
            }
        }
    }
}

#[derive(Default)]
struct Buffers {
    sizes: Vec<usize>,
    /// How many live values each buffer holds.
    tenants: Vec<usize>,
    /// By size, the most recently freed last: it is the likeliest to be in cache.
    free: BTreeMap<usize, Vec<usize>>,
}

impl Buffers {
    /// The smallest free buffer that fits; else the largest, grown; else a new one.
    fn take(&mut self, bytes: usize) -> Place {
        let size = self.free.range(bytes..).next().or(self.free.last_key_value()).map(|(&size, _)| size);
        let reused = size.and_then(|size| {
            let mut peers = self.free.remove(&size)?;
            let index = peers.pop();
            self.free.extend((!peers.is_empty()).then_some((size, peers)));
            index
        });
        let index = reused.unwrap_or_else(|| {
            self.sizes.push(0);
            self.tenants.push(0);
            self.sizes.len() - 1
        });
        self.sizes[index] = self.sizes[index].max(bytes);
        self.tenants[index] = 1;
        Place::Buffer { index, bytes }
    }

    fn share(&mut self, place: &Place) {
        if let Place::Buffer { index, .. } = *place {
            self.tenants[index] += 1;
        }
    }

    fn release(&mut self, place: &Place) {
        if let Place::Buffer { index, .. } = *place {
            self.tenants[index] -= 1;
            if self.tenants[index] == 0 {
                self.free.entry(self.sizes[index]).or_default().push(index);
            }
        }
    }
}

/// One thread's buffers for running a [`Program`].
pub struct Session<'p> {
    program: &'p Program,
    /// Allocated by the first run, which is able to report a failure.
    buffers: Vec<Buffer>,
}

impl Session<'_> {
    /// Inputs and outputs are in the graph's order, and of exactly its types.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run_observed(inputs, &mut |_, _| {})
    }

    /// Also shows `observe` the data of every input and node output, while it is in cache.
    ///
    /// A quantized or dequantized constant counts as a constant, and is not shown.
    pub fn run_observed(&mut self, inputs: &[Tensor], observe: &mut dyn FnMut(ValueId, &[u8])) -> Result<Vec<Tensor>> {
        let program = self.program;
        self.check(inputs)?;
        if self.buffers.is_empty() {
            self.buffers = program.buffer_sizes.iter().map(|&bytes| Buffer::zeroed(bytes)).collect::<Result<_>>()?;
        }
        for ((value, _), tensor) in program.inputs.iter().zip(inputs) {
            observe(*value, tensor.bytes());
        }
        for step in &program.steps {
            if let Some(kernel) = &step.kernel {
                self.run_step(kernel, step, inputs).map_err(|error| error.context(step.name).at(&step.trace))?;
            }
            for (value, place) in &step.outputs {
                observe(*value, self.data(place, inputs));
            }
        }
        program.outputs.iter().map(|(place, ty)| copy_to_tensor(ty, self.data(place, inputs))).collect()
    }

    fn check(&self, inputs: &[Tensor]) -> Result<()> {
        let wanted = self.program.inputs.iter().map(|(_, ty)| (ty.dtype, &ty.shape[..]));
        let given = inputs.iter().map(|tensor| (tensor.dtype(), tensor.shape()));
        if wanted.clone().eq(given.clone()) {
            return Ok(());
        }
        let (wanted, given): (Vec<_>, Vec<_>) = (wanted.collect(), given.collect());
        Err(Error::internal(format!("the model takes {wanted:?}, but was given {given:?}")))
    }

    fn run_step(&mut self, kernel: &Kernel, step: &Step, inputs: &[Tensor]) -> Result<()> {
        let written = step.outputs.iter().filter_map(|(_, place)| match *place {
            Place::Buffer { index, bytes } => Some((index, bytes, std::mem::take(&mut self.buffers[index]))),
            _ => None,
        });
        let mut written: Vec<_> = written.collect();
        let operands: Vec<_> = step.inputs.iter().map(|place| self.data(place, inputs)).collect();
        let mut outputs: Vec<_> =
            written.iter_mut().map(|(_, bytes, buffer)| &mut buffer.bytes_mut()[..*bytes]).collect();
        let result = kernel.run(&operands, &mut outputs);
        for (index, _, buffer) in written {
            self.buffers[index] = buffer;
        }
        result
    }

    fn data<'a>(&'a self, place: &'a Place, inputs: &'a [Tensor]) -> &'a [u8] {
        match place {
            Place::Input(index) => inputs[*index].bytes(),
            Place::Constant(tensor) => tensor.bytes(),
            Place::Buffer { index, bytes } => &self.buffers[*index].as_ref()[..*bytes],
        }
    }
}
