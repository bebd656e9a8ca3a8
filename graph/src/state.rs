//! What a model remembers from one call to the next. The graph itself stays pure: a state is an input and an output.

use crate::{Graph, Port, Result, Tensor, TensorType, ValueId};

/// An output that is an input of the next call. Both go by their places in the interface.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub input: usize,
    pub output: usize,
    /// What the first call finds, as real numbers if the input is quantized.
    pub initial: Tensor,
    pub keeper: Keeper,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeper {
    /// It feeds the output back.
    App,
    /// It is a variable in the file. Its two ports come after all those that the app sees.
    Model,
}

impl State {
    /// One that the app carries, from zeros on.
    pub fn of_app(graph: &Graph, input: usize, output: usize) -> Self {
        let ty = graph.ty(graph.inputs[input].value);
        let real = if ty.is_quantized() { TensorType::f32(ty.shape.clone()) } else { ty.clone() };
        Self { input, output, initial: Tensor::zeros(real), keeper: Keeper::App }
    }
}

impl Graph {
    pub fn states(&self) -> &[State] {
        &self.states
    }

    pub fn add_state(&mut self, state: State) {
        self.states.push(state);
    }

    pub fn kept_states(&self) -> impl Iterator<Item = &State> {
        self.states.iter().filter(|state| state.keeper == Keeper::Model)
    }

    pub fn visible_inputs(&self) -> &[Port] {
        &self.inputs[..self.inputs.len() - self.kept_states().count()]
    }

    pub fn visible_outputs(&self) -> &[Port] {
        &self.outputs[..self.kept_states().map(|state| state.output).min().unwrap_or(self.outputs.len())]
    }

    /// The value of `state` before the first call, in its input's type.
    pub fn initial_value(&self, state: &State) -> Tensor {
        match self.ty(self.inputs[state.input].value) {
            ty if ty.is_quantized() => Tensor::quantize(ty.clone(), &state.initial.to_f32()),
            ty => state.initial.reshaped(ty.shape.clone()),
        }
    }

    /// Makes `input` a state that the model keeps, whose value in the next call is `next`. The app's ports must all be there.
    pub fn keep_state(&mut self, input: ValueId, next: ValueId, initial: Tensor) {
        let Some(place) = self.inputs.iter().position(|port| port.value == input) else { return };
        self.inputs[place..].rotate_left(1);
        self.states.iter_mut().filter(|state| state.input > place).for_each(|state| state.input -= 1);
        let (input, output) = (self.inputs.len() - 1, self.outputs.len());
        self.add_output(&format!("{}/next", self.inputs[input].name), next);
        self.states.push(State { input, output, initial, keeper: Keeper::Model });
    }

    /// Drops the kept states that no visible output depends on, in this call or a later one.
    pub fn drop_idle_states(&mut self) -> Result<()> {
        let ends =
            |state: &State| (self.inputs[state.input].value, self.outputs[state.output].value, state.initial.clone());
        let kept: Vec<_> = self.kept_states().map(ends).collect();
        if kept.is_empty() {
            return Ok(());
        }
        let mut is_needed = vec![false; self.value_count()];
        let mut pending: Vec<_> = self.visible_outputs().iter().map(|port| port.value).collect();
        while let Some(value) = pending.pop() {
            if !std::mem::replace(&mut is_needed[value.index()], true) {
                match self.producer(value) {
                    Some(maker) => pending.extend(&maker.inputs),
                    None => pending.extend(kept.iter().filter(|(input, ..)| *input == value).map(|(_, next, _)| next)),
                }
            }
        }
        let visible = self.visible_outputs().to_vec();
        for port in std::mem::take(&mut self.outputs) {
            self.values[port.value.index()].ports.clear();
        }
        visible.into_iter().for_each(|port| self.push_output(port));
        self.states.retain(|state| state.keeper == Keeper::App);
        for (input, next, initial) in kept {
            if is_needed[input.index()] {
                self.keep_state(input, next, initial);
            } else {
                self.inputs.retain(|port| port.value != input);
                self.states.iter_mut().for_each(|state| state.input -= usize::from(state.keeper == Keeper::Model));
            }
        }
        self.prune()
    }

    /// Makes the `inputs` of one call those of the next, as far as `states` go. `outputs` are that call's.
    pub fn feed_back(&self, states: &[State], outputs: &[Tensor], inputs: &mut [Tensor]) {
        for state in states {
            let (ty, next) = (self.ty(self.inputs[state.input].value), &outputs[state.output]);
            inputs[state.input] = match next.reshaped(ty.shape.clone()) {
                next if next.ty() == ty => next,
                next if ty.is_quantized() => Tensor::quantize(ty.clone(), &next.to_f32()),
                next => Tensor::from_f64(ty.dtype, ty.shape.clone(), next.to_f32().iter().map(|&real| real.into())),
            };
        }
    }

    /// Whether the value of the output at `output` follows from the input at `input`.
    pub fn depends_on(&self, output: usize, input: usize) -> bool {
        let (input, output) = (self.inputs[input].value, self.outputs[output].value);
        let mut is_reached = vec![false; self.value_count()];
        is_reached[input.index()] = true;
        for node in self.nodes() {
            let reached = node.inputs.iter().any(|input| is_reached[input.index()]);
            node.outputs.iter().for_each(|output| is_reached[output.index()] = reached);
        }
        is_reached[output.index()]
    }
}
