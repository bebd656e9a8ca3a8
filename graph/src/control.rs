//! Loops and branches.
//!
//! A body is no graph of its own. Its nodes stand among all the others, so every rule, range and report that works on a
//! graph works inside a body too. Which nodes are inside follows from the wiring: a loop holds those that depend on its
//! start, and a branch those that nothing else needs. [`Structure`] works that out for whoever runs or writes the graph.

use std::collections::HashSet;

use itertools::Itertools;

use crate::{Build, DType, Error, Graph, Node, NodeId, Op, Result, Tensor, ValueId};

/// The most steps of a loop whose number of steps is known: a minute of sound at 16 kHz fits.
pub const MAX_COUNTED_STEPS: usize = 1 << 20;
/// The most steps in one run of a model, of all the loops that end on a condition.
pub const MAX_OPEN_STEPS: usize = 1 << 16;
/// The most times that loops within loops repeat a node.
const MAX_REPEATS: usize = 1 << 24;
const MAX_NESTING: usize = 16;
/// What a loop that ends on a condition counts for, in estimates.
const USUAL_OPEN_STEPS: usize = 16;

/// A loop's two nodes, read as one.
#[derive(Clone)]
pub struct Loop<'g> {
    pub start: &'g Node,
    pub end: &'g Node,
    /// The number of the step that is running.
    pub step: ValueId,
    /// Whether there is a first step, and whether there is another.
    pub begins: ValueId,
    pub goes_on: ValueId,
    pub steps: Option<usize>,
    pub carried: Vec<Carried>,
    pub gathered: Vec<Gathered>,
}

/// A value that each step hands to the next.
#[derive(Clone, Copy)]
pub struct Carried {
    pub initial: ValueId,
    /// As a step finds it, and as the step leaves it.
    pub current: ValueId,
    pub next: ValueId,
    pub last: ValueId,
}

/// A value of each step, and those of all steps along a new first axis.
#[derive(Clone, Copy)]
pub struct Gathered {
    pub row: ValueId,
    pub stacked: ValueId,
}

impl<'g> Loop<'g> {
    pub fn ending_in(graph: &'g Graph, end: &'g Node) -> Option<Self> {
        let Op::LoopEnd { carried: count, steps } = end.op else { return None };
        let start = graph
            .producer(end.input(0))
            .filter(|start| start.op == Op::LoopStart && start.outputs.len() == 1 + count)?;
        let carried = |slot: usize| Carried {
            initial: start.input(1 + slot),
            current: start.outputs[1 + slot],
            next: end.input(2 + slot),
            last: end.outputs[slot],
        };
        let gathered = |slot: usize| Gathered { row: end.input(2 + slot), stacked: end.outputs[slot] };
        Some(Self {
            start,
            end,
            step: start.output(),
            begins: start.input(0),
            goes_on: end.input(1),
            steps,
            carried: (0..count).map(carried).collect(),
            gathered: (count..end.outputs.len()).map(gathered).collect(),
        })
    }

    /// Its number of steps, if nothing else can end it.
    pub fn count(&self, graph: &Graph) -> Option<usize> {
        self.steps.filter(|_| [self.begins, self.goes_on].iter().all(|&value| graph.truth(value) == Some(true)))
    }

    /// The nodes between its start and its end, each after its operands. It holds in the middle of a rewrite too.
    pub fn body(&self, graph: &'g Graph) -> Vec<&'g Node> {
        let mut inside = HashSet::new();
        let mut pending = vec![self.start];
        while let Some(node) = pending.pop() {
            let users = node.outputs.iter().flat_map(|&output| graph.users(output));
            pending.extend(users.filter(|user| user.id != self.end.id && inside.insert(user.id)));
        }
        let mut ordered = Vec::new();
        let mut stack = vec![(self.end, false)];
        while let Some((node, is_leaving)) = stack.pop() {
            if is_leaving {
                ordered.push(node);
            } else if node.id == self.end.id || inside.remove(&node.id) {
                stack.push((node, true));
                stack.extend(
                    node.inputs.iter().rev().filter_map(|&input| graph.producer(input)).map(|maker| (maker, false)),
                );
            }
        }
        ordered.pop();
        ordered
    }
}

/// A loop whose body is being added.
pub struct OpenLoop {
    pub step: ValueId,
    pub current: Vec<ValueId>,
}

impl OpenLoop {
    /// Without a condition for its first step, it has one in any case.
    pub fn new(b: &mut (impl Build + ?Sized), begins: Option<ValueId>, initial: &[ValueId]) -> Result<Self> {
        let begins = begins.unwrap_or_else(|| always(b));
        let mut current = b.add_multi(Op::LoopStart, &[&[begins], initial].concat())?;
        Ok(Self { step: current.remove(0), current })
    }

    /// Gives the last carried values, and the stacked `rows`.
    pub fn close(
        &self,
        b: &mut (impl Build + ?Sized),
        goes_on: Option<ValueId>,
        steps: Option<usize>,
        next: &[ValueId],
        rows: &[ValueId],
    ) -> Result<(Vec<ValueId>, Vec<ValueId>)> {
        if let Some(steps) = steps.filter(|&steps| steps > MAX_COUNTED_STEPS) {
            return Err(Error::unsupported(format!("it has {steps} steps, and the limit is {MAX_COUNTED_STEPS}"))
                .help("convert it for a shorter sequence, and carry the state from call to call"));
        }
        if !self.current.iter().map(|&value| b.type_of(value)).eq(next.iter().map(|&value| b.type_of(value))) {
            return Err(Error::unsupported("a value that it carries changes its shape or type from step to step"));
        }
        let goes_on = goes_on.unwrap_or_else(|| always(b));
        if steps.is_none() && b.constant_of(goes_on).is_some_and(|truth| truth.to_i64() == [1]) {
            return Err(Error::unsupported("once it has begun, it never ends"));
        }
        let operands = [&[self.step, goes_on], next, rows].concat();
        let mut last = b.add_multi(Op::LoopEnd { carried: next.len(), steps }, &operands)?;
        let stacked = last.split_off(next.len());
        Ok((last, stacked))
    }
}

fn always(b: &mut (impl Build + ?Sized)) -> ValueId {
    b.literal(Tensor::from_f64(DType::Bool, [], [1.0]))
}

/// A body: nodes that run together.
#[derive(Clone, Debug)]
pub struct Body {
    /// In execution order. A loop's start is in its body, and its end stands for the whole loop.
    pub nodes: Vec<NodeId>,
    /// The most times that it runs in one run of the model, or a guess where that depends on the data.
    pub repeats: usize,
    parent: usize,
    depth: usize,
    /// Of the loop that it is the body of.
    start: Option<NodeId>,
}

/// Which nodes of a pruned graph run in which body.
pub struct Structure<'g> {
    graph: &'g Graph,
    /// The first is the graph's own.
    bodies: Vec<Body>,
    /// By node index: its body, and the first of those that it runs.
    homes: Vec<usize>,
    first_bodies: Vec<usize>,
}

impl<'g> Structure<'g> {
    pub fn of(graph: &'g Graph) -> Result<Self> {
        let main = Body { nodes: Vec::new(), repeats: 1, parent: 0, depth: 0, start: None };
        let zeros = vec![0; graph.node_count()];
        let mut structure = Self { graph, bodies: vec![main], homes: zeros.clone(), first_bodies: zeros };
        if graph.has_control_flow() {
            let open_loops = open_loops(graph);
            for node in graph.nodes().rev() {
                structure.place(node, &open_loops[node.id.index()]).map_err(|error| error.at(&node.trace))?;
            }
        }
        graph.nodes().for_each(|node| structure.bodies[structure.homes[node.id.index()]].nodes.push(node.id));
        Ok(structure)
    }

    pub fn main(&self) -> &Body {
        &self.bodies[0]
    }

    /// Those that `node` runs: one for a loop's end, and two for a branch, the true side first.
    pub fn bodies_of(&self, node: &Node) -> &[Body] {
        let count = if node.op == Op::If { 2 } else { usize::from(matches!(node.op, Op::LoopEnd { .. })) };
        &self.bodies[self.first_bodies[node.id.index()]..][..count]
    }

    pub fn home(&self, node: &Node) -> &Body {
        &self.bodies[self.homes[node.id.index()]]
    }

    /// Whether `node` may run other than once.
    pub fn is_in_body(&self, node: &Node) -> bool {
        self.homes[node.id.index()] != 0
    }

    /// The computed values from outside that the bodies of `node` read, or give as they are.
    pub fn captures(&self, node: &Node) -> Vec<ValueId> {
        let graph = self.graph;
        let handed_out = if node.op == Op::If { &node.inputs[1..] } else { &node.inputs[..] };
        let (mut read, mut made) = (handed_out.to_vec(), HashSet::new());
        for inner in self.bodies_of(node).iter().flat_map(|body| &body.nodes).map(|&inner| graph.node(inner)) {
            made.extend(inner.outputs.iter().copied());
            match inner.op {
                Op::LoopStart => {}
                Op::If => read.extend([inner.input(0)].into_iter().chain(self.captures(inner))),
                Op::LoopEnd { .. } => {
                    read.extend(graph.producer(inner.input(0)).into_iter().flat_map(|start| &start.inputs));
                    read.extend(self.captures(inner));
                }
                _ => read.extend(&inner.inputs),
            }
        }
        read.into_iter().filter(|value| !made.contains(value) && graph.constant(*value).is_none()).unique().collect()
    }

    /// Gives `node`, whose readers have their bodies, the innermost that they have in common.
    fn place(&mut self, node: &Node, open_loops: &[NodeId]) -> Result<()> {
        let graph = self.graph;
        let uses = node.outputs.iter().flat_map(|&output| &graph.value(output).users);
        let by_readers = uses.map(|usage| self.body_of_use(graph.node(usage.node), usage.operand as usize));
        let by_ports = node.outputs.iter().filter(|&&output| graph.is_output(output)).map(|_| 0);
        let mut home = by_readers.chain(by_ports).reduce(|a, b| self.common_body(a, b)).unwrap_or(0);
        // What no step changes is computed once. Runtimes widen weights once wherever they stand.
        let widens_weights = node.op == Op::Dequantize && graph.constant(node.input(0)).is_some();
        while !widens_weights && self.bodies[home].start.is_some_and(|start| !open_loops.contains(&start)) {
            home = self.bodies[home].parent;
        }
        let around = || std::iter::successors(Some(home), |&body| (body != 0).then(|| self.bodies[body].parent));
        if !open_loops.iter().all(|&start| around().any(|body| self.bodies[body].start == Some(start))) {
            return Err(
                Error::unsupported("a tensor inside a loop is read outside it").help("cut the model outside its loops")
            );
        }
        (self.homes[node.id.index()], self.first_bodies[node.id.index()]) = (home, self.bodies.len());
        match node.op {
            Op::If => (0..2).try_for_each(|_| self.add_body(home, 1, None)),
            Op::LoopEnd { steps, .. } => {
                let found = Loop::ending_in(graph, node).ok_or_else(|| Error::internal("a loop has lost its start"))?;
                self.add_body(home, steps.unwrap_or(USUAL_OPEN_STEPS), Some(found.start.id))
            }
            _ => Ok(()),
        }
    }

    fn body_of_use(&self, reader: &Node, operand: usize) -> usize {
        let (home, first) = (self.homes[reader.id.index()], self.first_bodies[reader.id.index()]);
        match reader.op {
            Op::LoopStart => self.bodies[home].parent,
            Op::LoopEnd { .. } => first,
            Op::If if operand > 0 => first + usize::from(operand > reader.outputs.len()),
            _ => home,
        }
    }

    fn common_body(&self, mut a: usize, mut b: usize) -> usize {
        while a != b {
            if self.bodies[a].depth < self.bodies[b].depth {
                std::mem::swap(&mut a, &mut b);
            }
            a = self.bodies[a].parent;
        }
        a
    }

    fn add_body(&mut self, parent: usize, steps: usize, start: Option<NodeId>) -> Result<()> {
        let (depth, repeats) = (self.bodies[parent].depth + 1, self.bodies[parent].repeats.saturating_mul(steps));
        if depth > MAX_NESTING {
            return Err(Error::unsupported(format!("its loops and branches nest more than {MAX_NESTING} deep")));
        }
        if repeats > MAX_REPEATS {
            return Err(Error::unsupported(format!(
                "its nested loops take {repeats} steps, and the limit is {MAX_REPEATS}"
            )));
        }
        self.bodies.push(Body { nodes: Vec::new(), repeats, parent, depth, start });
        Ok(())
    }
}

/// By node index: the starts of the loops whose steps change its results.
fn open_loops(graph: &Graph) -> Vec<Vec<NodeId>> {
    let mut open: Vec<Vec<NodeId>> = vec![Vec::new(); graph.node_count()];
    for node in graph.nodes() {
        let makers = node.inputs.iter().filter_map(|&input| graph.producer(input));
        let mut starts = makers.flat_map(|maker| &open[maker.id.index()]).copied().unique().collect_vec();
        starts.extend((node.op == Op::LoopStart).then_some(node.id));
        if let Some(closed) = Loop::ending_in(graph, node) {
            starts.retain(|&start| start != closed.start.id);
        }
        open[node.id.index()] = starts;
    }
    open
}

impl Graph {
    pub fn has_control_flow(&self) -> bool {
        self.nodes().any(|node| node.op.steers())
    }

    /// By node index: how often it runs, as [`Body::repeats`] has it.
    pub fn repeats(&self) -> Vec<usize> {
        match Structure::of(self) {
            Ok(structure) => self.nodes().map(|node| structure.home(node).repeats).collect(),
            Err(_) => vec![1; self.node_count()],
        }
    }

    /// The value of a constant condition.
    pub fn truth(&self, condition: ValueId) -> Option<bool> {
        Some(self.constant(condition)?.to_i64() == [1])
    }
}
