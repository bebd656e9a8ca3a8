//! The state that an app carries from call to call: as `--state` declares it, or as samples of all zeros betray it.

use itertools::Itertools;
use quantize_graph::{Error, Graph, Port, Result, State};
use quantize_quantizer::{LikelyState, likely_states};

use crate::Options;
use crate::samples::{SampleSet, names, same_name};

pub(crate) fn declare(graph: &mut Graph, options: &Options) -> Result<()> {
    for declared in &options.state {
        let input = find(graph.visible_inputs(), "input", &declared.input)?;
        let output = find(graph.visible_outputs(), "output", &declared.output)?;
        let [going_in, coming_out] =
            [&graph.inputs()[input], &graph.outputs()[output]].map(|port| graph.ty(port.value));
        if (going_in.dtype, &going_in.shape) != (coming_out.dtype, &coming_out.shape) {
            return Err(Error::options(format!("--state {declared} feeds {coming_out} to an input of {going_in}"))
                .help("name an output of the input's type and shape, or set that shape with --input"));
        }
        if graph.states().iter().any(|state| state.input == input) {
            return Err(
                Error::options(format!("--state names the input {} twice", declared.input)).help("leave one out")
            );
        }
        graph.add_state(State::of_app(graph, input, output));
    }
    Ok(())
}

fn find(ports: &[Port], side: &str, name: &str) -> Result<usize> {
    ports.iter().position(|port| names(port).iter().any(|known| same_name(known, name))).ok_or_else(|| {
        Error::options(format!("--state names {name}, but the model has no such {side}")).help(format!(
            "its {side}s are {}; the input comes first, as in --state IN=OUT",
            ports.iter().map(|port| &port.name).join(", ")
        ))
    })
}

/// The inputs that look like state and are zero in every sample, while others are not. Their ranges would be those of a
/// stream's first frame.
pub(crate) fn left_at_zero(graph: &Graph, samples: &SampleSet) -> Result<Vec<LikelyState>> {
    let mut states = likely_states(graph);
    for place in 0..samples.len() {
        if states.is_empty() {
            break;
        }
        let sample = samples.in_source_layout(place)?;
        states.retain(|state| sample[state.input].to_f32().iter().all(|&element| element == 0.0));
    }
    Ok(states)
}

/// As the options would have it.
pub(crate) fn spelled(graph: &Graph, states: &[LikelyState]) -> String {
    let option = |state: &LikelyState| {
        format!("--state {}={}", graph.inputs()[state.input].name, graph.outputs()[state.output].name)
    };
    states.iter().sorted_by_key(|state| state.input).map(option).join(" ")
}
