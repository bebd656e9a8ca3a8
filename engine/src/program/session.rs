//! Runs a planned graph.

use quantize_graph::{Error, MAX_OPEN_STEPS, Result, Tensor, ValueId};

use super::{Action, Instruction, Place, PlannedLoop, Program};
use crate::Kernel;
use crate::buffer::{Buffer, copy_to_tensor};

type Observer<'o> = &'o mut dyn FnMut(ValueId, &[u8]);

/// One thread's buffers for running a [`Program`].
pub struct Session<'p> {
    program: &'p Program,
    /// Allocated by the first run, which is able to report a failure.
    buffers: Vec<Buffer>,
    /// Those that loops without a known number have taken in this run.
    open_steps: usize,
}

impl<'p> Session<'p> {
    pub(super) fn new(program: &'p Program) -> Self {
        Self { program, buffers: Vec::new(), open_steps: 0 }
    }

    /// Inputs and outputs are in the graph's order, and of exactly its types.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run_observed(inputs, &mut |_, _| {})
    }

    /// Also shows `observe` the data of every input and node output, while it is in cache.
    ///
    /// A quantized or dequantized constant counts as a constant, and is not shown. A value inside a loop is shown in
    /// each step, and one in a branch that is not taken never.
    pub fn run_observed(&mut self, inputs: &[Tensor], observe: Observer<'_>) -> Result<Vec<Tensor>> {
        let program = self.program;
        self.check(inputs)?;
        if self.buffers.is_empty() {
            self.buffers = program.buffer_sizes.iter().map(|&bytes| Buffer::zeroed(bytes)).collect::<Result<_>>()?;
        }
        for ((value, _), tensor) in program.inputs.iter().zip(inputs) {
            observe(*value, tensor.bytes());
        }
        self.open_steps = 0;
        self.execute(&program.instructions, inputs, observe)?;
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

    fn execute(&mut self, instructions: &[Instruction], inputs: &[Tensor], observe: Observer<'_>) -> Result<()> {
        for instruction in instructions {
            let Instruction { action, outputs, name, trace } = instruction;
            match action {
                Action::Alias => {}
                Action::Run(kernel, operands) => {
                    self.run_kernel(kernel, operands, outputs, inputs)
                        .map_err(|error| error.context(name).at(trace))?;
                }
                Action::Repeat(planned) => self.repeat(planned, instruction, inputs, observe)?,
                Action::Choose(condition, sides) => {
                    let taken = &sides[usize::from(self.data(condition, inputs) == [0])];
                    self.execute(&taken.instructions, inputs, observe)?;
                    self.copy(&taken.results, outputs, inputs);
                }
            }
            outputs.iter().for_each(|(value, place)| observe(*value, self.data(place, inputs)));
        }
        Ok(())
    }

    fn repeat(
        &mut self,
        planned: &PlannedLoop,
        end: &Instruction,
        inputs: &[Tensor],
        observe: Observer<'_>,
    ) -> Result<()> {
        let PlannedLoop { initial, current, body, steps } = planned;
        let (last, stacked) = end.outputs.split_at(current.len() - 1);
        let (next, rows) = body.results[2..].split_at(last.len());
        let last_places: Vec<_> = last.iter().map(|(_, place)| place.clone()).collect();
        // A step's results pass through the loop's outputs, since one of them may be another's current value.
        self.copy(&initial[1..], last, inputs);
        let mut goes_on = self.data(&initial[0], inputs) != [0];
        for step in 0..steps.unwrap_or(usize::MAX) {
            if !goes_on {
                break;
            }
            self.open_steps += usize::from(steps.is_none());
            if self.open_steps > MAX_OPEN_STEPS {
                return Err(never_ends().at(&end.trace));
            }
            self.write(&current[0].1, 0, |_, target| target.copy_from_slice(&(step as i32).to_ne_bytes()));
            self.copy(&last_places, &current[1..], inputs);
            current.iter().for_each(|(value, place)| observe(*value, self.data(place, inputs)));
            self.execute(&body.instructions, inputs, observe)?;
            self.copy(next, last, inputs);
            for (row, (_, stack)) in rows.iter().zip(stacked) {
                let length = self.data(row, inputs).len();
                self.write(stack, step * length, |session, target| {
                    target[..length].copy_from_slice(session.data(row, inputs))
                });
            }
            goes_on = self.data(&body.results[1], inputs) != [0];
        }
        Ok(())
    }

    fn copy(&mut self, sources: &[Place], targets: &[(ValueId, Place)], inputs: &[Tensor]) {
        for (source, (_, target)) in sources.iter().zip(targets) {
            self.write(target, 0, |session, target| target.copy_from_slice(session.data(source, inputs)));
        }
    }

    /// Lets `fill` write to a buffer from `offset` on, and read any other.
    fn write(&mut self, place: &Place, offset: usize, fill: impl FnOnce(&Self, &mut [u8])) {
        let Place::Buffer { index, bytes } = *place else { return };
        let mut buffer = std::mem::take(&mut self.buffers[index]);
        fill(self, &mut buffer.bytes_mut()[offset..bytes]);
        self.buffers[index] = buffer;
    }

    fn run_kernel(
        &mut self,
        kernel: &Kernel,
        operands: &[Place],
        outputs: &[(ValueId, Place)],
        inputs: &[Tensor],
    ) -> Result<()> {
        let written = outputs.iter().filter_map(|(_, place)| match *place {
            Place::Buffer { index, bytes } => Some((index, bytes, std::mem::take(&mut self.buffers[index]))),
            _ => None,
        });
        let mut written: Vec<_> = written.collect();
        let operands: Vec<_> = operands.iter().map(|place| self.data(place, inputs)).collect();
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

pub(crate) fn never_ends() -> Error {
    Error::data(format!("a loop has not ended after {MAX_OPEN_STEPS} steps"))
        .help("check that the samples are ones on which the model ends, or give the loop a most number of steps")
}
