//! A whole graph: kernels planned once, and buffers that are reused as soon as their values die.

mod buffers;
mod session;

use std::collections::HashMap;
use std::sync::Arc;

use quantize_graph::{Body, Error, Graph, Loop, Node, Op, Result, Structure, Tensor, TensorType, Trace, ValueId};

use self::buffers::Buffers;
pub use self::session::Session;
pub(crate) use self::session::never_ends;
use crate::kernel::Task;
use crate::{Kernel, Kernels, Operand, evaluate, movement};

/// Where a value's data is during a run.
#[derive(Clone)]
enum Place {
    Input(usize),
    Constant(Tensor),
    Buffer { index: usize, bytes: usize },
}

/// One node, planned.
struct Instruction {
    action: Action,
    outputs: Vec<(ValueId, Place)>,
    name: &'static str,
    trace: Trace,
}

enum Action {
    /// The output is the input under another shape.
    Alias,
    /// With the places of its variable operands.
    Run(Arc<Kernel>, Vec<Place>),
    Repeat(Box<PlannedLoop>),
    /// The condition, then the true side and the false one.
    Choose(Place, Box<[PlannedBody; 2]>),
}

struct PlannedBody {
    instructions: Vec<Instruction>,
    results: Vec<Place>,
}

struct PlannedLoop {
    /// The operands and the outputs of its start.
    initial: Vec<Place>,
    current: Vec<(ValueId, Place)>,
    /// Its results are the operands of its end.
    body: PlannedBody,
    steps: Option<usize>,
}

/// A graph, planned once and shared between threads.
pub struct Program {
    inputs: Vec<(ValueId, TensorType)>,
    instructions: Vec<Instruction>,
    outputs: Vec<(Place, TensorType)>,
    buffer_sizes: Vec<usize>,
}

impl Program {
    pub fn new(graph: &Graph, kernels: Kernels) -> Result<Self> {
        let structure = Structure::of(graph)?;
        let mut planner = Planner::new(graph, &structure, kernels);
        let instructions = planner.plan_body(structure.main())?;
        let outputs = graph.outputs().iter().map(|port| Ok((planner.place(port.value)?, graph.ty(port.value).clone())));
        Ok(Self {
            inputs: graph.inputs().iter().map(|port| (port.value, graph.ty(port.value).clone())).collect(),
            instructions,
            outputs: outputs.collect::<Result<_>>()?,
            buffer_sizes: planner.buffers.sizes,
        })
    }

    pub fn session(&self) -> Session<'_> {
        Session::new(self)
    }
}

struct Planner<'g> {
    graph: &'g Graph,
    structure: &'g Structure<'g>,
    kernels: Kernels,
    /// By their weights. The steps of an unrolled loop share them, packed once.
    layers: HashMap<ValueId, (&'g Node, Arc<Kernel>)>,
    /// Of the values that are still needed.
    places: Vec<Option<Place>>,
    reads_left: Vec<usize>,
    buffers: Buffers,
}

impl<'g> Planner<'g> {
    fn new(graph: &'g Graph, structure: &'g Structure<'g>, kernels: Kernels) -> Self {
        let mut places: Vec<_> = graph.value_ids().map(|id| graph.constant(id).cloned().map(Place::Constant)).collect();
        for (index, port) in graph.inputs().iter().enumerate() {
            places[port.value.index()] = Some(Place::Input(index));
        }
        let reads_left = graph.value_ids().map(|id| graph.users(id).len() + usize::from(graph.is_output(id))).collect();
        Self { graph, structure, kernels, layers: HashMap::new(), places, reads_left, buffers: Buffers::default() }
    }

    fn place(&self, value: ValueId) -> Result<Place> {
        self.places[value.index()].clone().ok_or_else(|| Error::internal("a value is read before it is computed"))
    }

    fn places(&self, values: &[ValueId]) -> Result<Vec<Place>> {
        values.iter().map(|&value| self.place(value)).collect()
    }

    fn plan_body(&mut self, body: &Body) -> Result<Vec<Instruction>> {
        let (graph, mut instructions) = (self.graph, Vec::new());
        for node in body.nodes.iter().map(|&node| graph.node(node)).filter(|node| node.op != Op::LoopStart) {
            let planned = if node.op.steers() {
                self.plan_steering(node).map(Some)
            } else {
                self.plan(node).map_err(|error| error.context(node.op.name()).at(&node.trace))
            };
            instructions.extend(planned?);
        }
        Ok(instructions)
    }

    /// Its outputs get their buffers first, and what its bodies read from outside outlives them.
    fn plan_steering(&mut self, node: &'g Node) -> Result<Instruction> {
        let (graph, structure) = (self.graph, self.structure);
        let found = Loop::ending_in(graph, node);
        let mut held = structure.captures(node);
        held.extend(found.iter().flat_map(|found| &found.start.outputs));
        held.iter().for_each(|value| self.reads_left[value.index()] += 1);
        let outputs = self.take_buffers(&node.outputs);
        let action = match found {
            Some(Loop { start, steps, .. }) => {
                let (initial, current) = (self.places(&start.inputs)?, self.take_buffers(&start.outputs));
                self.finish(start, current.iter().map(|(_, place)| place.clone()));
                let body = self.plan_with_results(&structure.bodies_of(node)[0], &node.inputs)?;
                Action::Repeat(Box::new(PlannedLoop { initial, current, body, steps }))
            }
            None => {
                let (bodies, (if_true, if_false)) =
                    (structure.bodies_of(node), node.inputs[1..].split_at(node.outputs.len()));
                let sides =
                    [self.plan_with_results(&bodies[0], if_true)?, self.plan_with_results(&bodies[1], if_false)?];
                Action::Choose(self.place(node.input(0))?, Box::new(sides))
            }
        };
        self.finish(node, outputs.iter().map(|(_, place)| place.clone()));
        self.note_read(&held, &[]);
        Ok(Instruction { action, outputs, name: node.op.name(), trace: node.trace.clone() })
    }

    fn plan_with_results(&mut self, body: &Body, results: &[ValueId]) -> Result<PlannedBody> {
        Ok(PlannedBody { instructions: self.plan_body(body)?, results: self.places(results)? })
    }

    fn take_buffers(&mut self, values: &[ValueId]) -> Vec<(ValueId, Place)> {
        values.iter().map(|&value| (value, self.buffers.take(self.graph.ty(value).bytes()))).collect()
    }

    /// The instruction that runs `node`, unless it is evaluated here and now.
    fn plan(&mut self, node: &'g Node) -> Result<Option<Instruction>> {
        let (graph, places) = (self.graph, self.places(&node.inputs)?);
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
        let (action, outputs) = if movement::is_alias(&task) && operands[0].constant().is_none() {
            self.buffers.share(&places[0]);
            (Action::Alias, vec![(node.output(), places[0].clone())])
        } else {
            let variables = places.iter().filter(|place| !matches!(place, Place::Constant(_))).cloned().collect();
            (Action::Run(self.kernel(node, &task)?, variables), self.take_buffers(&node.outputs))
        };
        self.finish(node, outputs.iter().map(|(_, place)| place.clone()));
        Ok(Some(Instruction { action, outputs, name: node.op.name(), trace: node.trace.clone() }))
    }

    fn kernel(&mut self, node: &'g Node, task: &Task<'_>) -> Result<Arc<Kernel>> {
        let graph = self.graph;
        if node.op.weight_axis().is_none() || task.inputs[0].constant().is_some() {
            return Kernel::planned(task).map(Arc::new);
        }
        let ends = |layer: &Node| [layer.input(0), layer.output()].map(|value| graph.ty(value));
        let is_alike =
            |other: &Node| other.op == node.op && other.inputs[1..] == node.inputs[1..] && ends(other) == ends(node);
        if let Some((_, kernel)) = self.layers.get(&node.input(1)).filter(|(other, _)| is_alike(other)) {
            return Ok(kernel.clone());
        }
        let kernel = Arc::new(Kernel::planned(task)?);
        self.layers.insert(node.input(1), (node, kernel.clone()));
        Ok(kernel)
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
        self.note_read(&node.inputs, &node.outputs);
    }

    fn note_read(&mut self, read: &[ValueId], made: &[ValueId]) {
        for input in read {
            self.reads_left[input.index()] -= 1;
        }
        for value in read.iter().chain(made) {
            if let Some(place) = self.places[value.index()].take_if(|_| self.reads_left[value.index()] == 0) {
                self.buffers.release(&place);
            }
        }
    }
}
