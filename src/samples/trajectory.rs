//! The states that a model goes through when it is fed its own, frame after frame.

use std::ops::Range;
use std::sync::Arc;

use quantize_engine::{Kernels, Program};
use quantize_graph::{Graph, Result, State, Tensor, TensorType};
use rayon::prelude::*;

use super::storage::{Spool, Storage};

/// It is kept in a temporary file, so that any frame can be run alone later.
pub(crate) struct Trajectory {
    pub kernels: Kernels,
    /// The place and the type of each state's input.
    inputs: Vec<(usize, TensorType)>,
    /// By frame: all the states that it finds, one after the other.
    frames: Vec<Storage>,
}

impl Trajectory {
    /// `streams` cover the frames in order. `frame` gives one's inputs, with anything in the places of `states`.
    pub fn record(
        graph: &Graph,
        states: &[State],
        kernels: Kernels,
        streams: &[Range<usize>],
        frame: impl Fn(usize) -> Result<Vec<Tensor>> + Sync,
    ) -> Result<Self> {
        let (program, spool) = (Program::new(graph, kernels)?, Arc::new(Spool::default()));
        let follow = |stream: &Range<usize>| {
            let (mut session, mut outputs, mut frames) = (program.session(), None::<Vec<Tensor>>, Vec::new());
            for number in stream.clone() {
                let mut inputs = frame(number)?;
                match &outputs {
                    Some(outputs) => graph.feed_back(states, outputs, &mut inputs),
                    None => states.iter().for_each(|state| inputs[state.input] = graph.initial_value(state)),
                }
                frames.push(spool.append(states.iter().map(|state| Ok(inputs[state.input].bytes())))?.0);
                outputs = Some(session.run(&inputs)?);
            }
            Ok(frames)
        };
        let frames = streams.par_iter().map(follow).collect::<Result<Vec<_>>>()?.concat();
        let inputs = states.iter().map(|state| (state.input, graph.ty(graph.inputs()[state.input].value).clone()));
        Ok(Self { kernels, inputs: inputs.collect(), frames })
    }

    /// Puts the states of a frame into its `inputs`.
    pub fn fill_in(&self, frame: usize, inputs: &mut [Tensor]) -> Result<()> {
        let mut offset = 0;
        for (place, ty) in &self.inputs {
            inputs[*place] = Tensor::from_bytes(ty.clone(), self.frames[frame].read(offset, ty.bytes())?)?;
            offset += ty.bytes();
        }
        Ok(())
    }
}
