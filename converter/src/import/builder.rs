//! The graph under construction, as importers see it.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use itertools::Itertools;
use quantize_graph::{Build, Error, Graph, Node, Op, Result, Structure, Tensor, TensorType, Trace, ValueId};
use quantize_passes::fold;

use super::options::{DecidedSizes, ImportOptions, InputValue, plain_name};
use super::pruning::apply_masks_once;
use super::unsupported::UsefulCuts;

/// Stamps each op with the source node being imported, and folds constants as it goes. That is how
/// shape arithmetic disappears: by the time an op needs a shape, it is a constant.
#[derive(Default)]
pub(crate) struct Builder {
    graph: Graph,
    trace: Trace,
    /// Weights that each step of a loop transposes or slices anew are still stored once.
    folded: HashMap<(String, Vec<ValueId>), Vec<ValueId>>,
    constant_bytes: usize,
    /// The inputs that are to be constants, until they are met.
    values: Vec<InputValue>,
    /// In the order in which they were first read.
    kept: Vec<Kept>,
    has_open_sizes: bool,
    /// With open sizes, the result of an op on constants is only known here. The graph gets the op, whose result this gives.
    unfolded: HashMap<ValueId, ValueId>,
    decided_sizes: Option<Rc<DecidedSizes>>,
    /// Each size that the running model decides: what decides it, and the numbers up to it.
    counts: Vec<(ValueId, ValueId)>,
    noises: usize,
}

/// A state that the model keeps.
struct Kept {
    name: String,
    input: ValueId,
    current: ValueId,
    initial: Tensor,
}

impl Builder {
    pub fn new(options: &ImportOptions<'_>) -> Self {
        Self {
            values: options.values.clone(),
            has_open_sizes: options.has_open_sizes,
            decided_sizes: options.decided_sizes.clone(),
            ..Self::default()
        }
    }

    /// As far as it is built.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Runs `import` on behalf of a source node, whose trace its ops and errors will carry.
    pub fn within<T>(&mut self, trace: &Trace, import: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = self.set_trace(trace.clone());
        let imported = import(self);
        self.trace = outer;
        imported.map_err(|error| error.at(trace))
    }

    /// Stamps the ops that follow with `trace`, and returns the trace that it replaces.
    pub fn set_trace(&mut self, trace: Trace) -> Trace {
        std::mem::replace(&mut self.trace, trace)
    }

    pub fn input(&mut self, name: &str, ty: TensorType) -> Result<ValueId> {
        match self.fixed_input(name, &ty)? {
            Some(constant) => Ok(constant),
            None => self.graph.add_input(name, ty),
        }
    }

    /// The constant that `--value` puts in the place of an input, if it does.
    pub fn fixed_input(&mut self, name: &str, ty: &TensorType) -> Result<Option<ValueId>> {
        let given = self.values.extract_if(.., |value| plain_name(&value.name) == plain_name(name)).last();
        given.map(|value| value.tensor(ty).map(|tensor| self.literal(tensor))).transpose()
    }

    /// The present value of a state that the model keeps. Before the first call, it is `initial`.
    pub fn recall(&mut self, name: &str, ty: &TensorType, initial: Tensor) -> Result<ValueId> {
        if let Some(kept) = self.kept.iter().find(|kept| kept.name == name) {
            return Ok(kept.current);
        }
        let input = self.graph.add_input(&format!("{name}/state"), ty.clone())?;
        self.kept.push(Kept { name: name.to_owned(), input, current: input, initial });
        Ok(input)
    }

    /// Changes a state that has been [recalled](Self::recall).
    pub fn remember(&mut self, name: &str, value: ValueId) -> Result<()> {
        let kept =
            self.kept.iter_mut().find(|kept| kept.name == name && self.graph.ty(kept.input) == self.graph.ty(value));
        kept.ok_or_else(|| Error::unsupported("it changes the shape or the type of a variable"))?.current = value;
        Ok(())
    }

    /// The present values of all such states.
    pub fn memory(&self) -> Vec<ValueId> {
        self.kept.iter().map(|kept| kept.current).collect()
    }

    /// Goes back to an earlier [`Self::memory`]. States that were first read since are as the call found them.
    pub fn set_memory(&mut self, memory: &[ValueId]) {
        for (place, kept) in self.kept.iter_mut().enumerate() {
            kept.current = memory.get(place).copied().unwrap_or(kept.input);
        }
    }

    /// The int32 from 0 up to `limit`, which the running model computes. Those of one `cause` are equally many.
    pub fn count_to(&mut self, limit: ValueId, cause: ValueId, usual: usize) -> Result<ValueId> {
        if let Some(&(_, numbers)) = self.counts.iter().find(|(known, _)| *known == cause) {
            return Ok(numbers);
        }
        self.refuse_in_loop("the shape of its result depends on values")?;
        let length = self.decided_sizes.as_ref().map_or(usual, |decide| decide(self.counts.len(), usual));
        let numbers = self.add_node(Op::Count { length }, &[limit])?[0];
        self.counts.push((cause, numbers));
        Ok(numbers)
    }

    /// Standard normal, or uniform in 0..1.
    pub fn noise(&mut self, is_normal: bool, shape: Vec<usize>) -> Result<ValueId> {
        self.refuse_in_loop("it draws random numbers")?;
        let sample = self.graph.inputs().first().ok_or_else(|| Error::unsupported("the model has no input"))?.value;
        self.noises += 1;
        self.add(Op::Random { is_normal, shape, stream: self.noises }, &[sample])
    }

    /// An op that reads nothing of a loop would move out of it.
    fn refuse_in_loop(&self, why: &str) -> Result<()> {
        let depth =
            |node: &Node| i32::from(node.op == Op::LoopStart) - i32::from(matches!(node.op, Op::LoopEnd { .. }));
        match self.graph.nodes().map(depth).sum() {
            0 => Ok(()),
            _ => Err(Error::unsupported(format!("{why}, inside a loop"))),
        }
    }

    pub fn output(&mut self, name: &str, value: ValueId) {
        self.graph.add_output(name, self.in_graph(value));
    }

    /// Adds an op with stated output types, and never folds it.
    pub fn add_typed(&mut self, op: Op, inputs: &[ValueId], types: Vec<TensorType>) -> Result<Vec<ValueId>> {
        self.graph.add_typed_node(op, &self.operands(inputs), types, self.trace.clone())
    }

    fn add_node(&mut self, op: Op, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        self.graph.add_node(op, &self.operands(inputs), self.trace.clone())
    }

    fn operands(&self, inputs: &[ValueId]) -> Vec<ValueId> {
        inputs.iter().map(|&input| self.in_graph(input)).collect()
    }

    fn in_graph(&self, value: ValueId) -> ValueId {
        self.unfolded.get(&value).copied().unwrap_or(value)
    }

    /// A transpose that only adapts the source's layout to TFLite's. It has no trace, so that it
    /// leaves no name behind when it cancels.
    pub fn relayout(&mut self, x: ValueId, permutation: &[usize]) -> Result<ValueId> {
        self.within(&Trace::default(), |builder| builder.transpose(x, permutation))
    }

    /// The value of an operand that TFLite needs at conversion time; `what` names it in the error.
    pub fn known(&self, value: ValueId, what: &str) -> Result<Tensor> {
        let computed = || Error::unsupported(format!("its {what} must be constant, not computed at run time"));
        self.graph.constant(value).cloned().ok_or_else(computed)
    }

    pub fn known_integers(&self, value: ValueId, what: &str) -> Result<Vec<i64>> {
        Ok(self.known(value, what)?.to_i64())
    }

    /// The size of all constants so far, dead or alive. A loop that makes new ones in every step must pay for them.
    pub fn constant_kilobytes(&self) -> usize {
        self.constant_bytes / 1024
    }

    /// Of an import that has met refusals, and so holds only the ops before them.
    pub fn useful_cuts(&self) -> UsefulCuts {
        let graph = &self.graph;
        let weight_bytes =
            |value| graph.constant(value).filter(|it| it.shape().len() > 1).map_or(0, |it| it.ty().bytes());
        let folded: HashSet<_> = self.folded.values().flatten().collect();
        let all: usize = graph.value_ids().filter(|value| !folded.contains(value)).map(weight_bytes).sum();
        let used: usize = graph.value_ids().filter(|&value| graph.users(value).len() > 0).map(weight_bytes).sum();
        UsefulCuts { ends_before: 5 * used >= 4 * all, starts_after: 5 * used <= all }
    }

    /// Drops dead code and returns the graph.
    pub fn finish(mut self) -> Result<Graph> {
        if let Some(InputValue { name, .. }) = self.values.first() {
            let inputs = self.graph.inputs().iter().map(|port| &port.name).join(", ");
            return Err(Error::options(format!("--value names {name}, but the model has no such input"))
                .help(format!("its inputs are {inputs}")));
        }
        for kept in std::mem::take(&mut self.kept) {
            self.graph.keep_state(kept.input, self.in_graph(kept.current), kept.initial);
        }
        apply_masks_once(&mut self.graph)?;
        self.graph.drop_idle_states()?;
        self.graph.prune()?;
        Structure::of(&self.graph)?;
        Ok(self.graph)
    }
}

impl Build for Builder {
    fn has_open_sizes(&self) -> bool {
        self.has_open_sizes
    }

    fn type_of(&self, value: ValueId) -> &TensorType {
        self.graph.ty(value)
    }

    fn constant_of(&self, value: ValueId) -> Option<&Tensor> {
        self.graph.constant(value)
    }

    fn literal(&mut self, tensor: Tensor) -> ValueId {
        self.constant_bytes += tensor.ty().bytes();
        self.graph.add_constant(tensor)
    }

    fn add_multi(&mut self, op: Op, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let constants: Option<Vec<_>> = inputs.iter().map(|&input| self.graph.constant(input)).collect();
        let Some(constants) = constants else { return self.add_node(op, inputs) };
        let key = (format!("{op:?}"), inputs.to_vec());
        if let Some(results) = self.folded.get(&key) {
            return Ok(results.clone());
        }
        let Some(results) = fold(&op, &constants)? else { return self.add_node(op, inputs) };
        let results: Vec<_> = results.into_iter().map(|tensor| self.literal(tensor)).collect();
        if self.has_open_sizes {
            let computed = self.add_node(op, inputs)?;
            self.unfolded.extend(results.iter().copied().zip(computed));
        } else {
            self.folded.insert(key, results.clone());
        }
        Ok(results)
    }
}
