//! The outputs that each of MediaPipe's tasks expects.

use itertools::Itertools;
use quantize_converter::{MaskActivation, Module, Role};
use quantize_engine::{Kernels, run_by_node};
use quantize_graph::{Build, DType, Ends, Error, Graph, Op, Port, Result, Tensor, Trace, Unary, ValueId};
use quantize_quantizer::is_probability;

use crate::Task;

/// The results of `TFLite_Detection_PostProcess`.
const DETECTIONS: [Role; 4] = [Role::Boxes, Role::Classes, Role::Scores, Role::Count];

fn misfit(graph: &Graph, task: Task, wanted: &str, help: &str) -> Error {
    let ports =
        graph.inputs().iter().chain(graph.outputs()).map(|port| format!("{} is {}", port.name, graph.ty(port.value)));
    ports.fold(Error::options(format!("for {task}, MediaPipe needs {wanted}")).help(help), Error::detail)
}

/// Makes each output of a classifier or an embedder one row, and logits probabilities.
pub(super) fn adapt_outputs(model: &mut Module, task: Task) -> Result<()> {
    let graph = &model.graph;
    if !matches!(graph.inputs(), [only] if matches!(graph.shape(only.value), [1, _, _, _])) || graph.has_control_flow()
    {
        let help = "set the batch with --size batch=1 and other inputs with --value, or use --raw-input in the place of --task";
        return Err(misfit(graph, task, "a model that takes one image, and has no state, loop or branch", help));
    }
    if !matches!(task, Task::Classification | Task::Embedding) {
        return Ok(());
    }
    let is_row = |port: &Port| {
        graph.ty(port.value).dtype == DType::F32
            && graph.shape(port.value).iter().filter(|&&size| size > 1).count() <= 1
    };
    if !graph.outputs().iter().all(is_row) {
        return Err(misfit(graph, task, "outputs that are each one vector of floats", &choose(graph, is_row)));
    }
    let is_said =
        |place: usize| model.meanings.outputs.get(place).is_some_and(|it| it.role == Some(Role::Probabilities));
    let leave = |ends: &mut Ends, place: usize, y: ValueId| {
        ends.trace = Trace::new(&format!("{}/postprocessing", graph.outputs()[place].name), "", Vec::new());
        let length = ends.type_of(y).elements();
        let row = ends.reshape(y, &[1, length])?;
        match length {
            _ if task == Task::Embedding || is_said(place) || gives_probabilities(graph, place) => Ok(row),
            1 => ends.unary(Unary::Logistic, row),
            _ => ends.add(Op::Softmax { beta: 1.0 }, &[row]),
        }
    };
    model.graph = graph.with_ends(|ends, _, port| ends.input(port, graph.ty(port.value).clone()), leave)?;
    Ok(())
}

/// Advice on keeping only the outputs that `fit`.
fn choose(graph: &Graph, fits: impl Fn(&Port) -> bool) -> String {
    match graph.outputs().iter().find(|port| fits(port)) {
        Some(port) => format!("keep only such an output, as with --output {}", port.name),
        None => "end the model at such a tensor with --output, or use --raw-input in the place of --task".to_owned(),
    }
}

/// A softmax may be spelled out, or several averaged. Then the scores of a grey image show it.
fn gives_probabilities(graph: &Graph, output: usize) -> bool {
    const GREY: i64 = 128;
    let ty = graph.ty(graph.inputs()[0].value);
    let sums_to_one = || {
        let image = Tensor::from_i64(ty.clone(), std::iter::repeat_n(GREY, ty.elements()));
        let results = run_by_node(graph, Kernels::Reference, &[vec![image]]).ok()?;
        let scores = results[0][output].to_f32();
        Some(
            scores.len() > 1
                && scores.iter().all(|&score| score >= 0.0)
                && (scores.iter().sum::<f32>() - 1.0).abs() < 1e-3,
        )
    };
    is_probability(graph, graph.outputs()[output].value) || sums_to_one() == Some(true)
}

/// Of a model whose channels have been put last.
pub(super) fn assign_roles(model: &mut Module, task: Task) -> Result<()> {
    let (graph, meanings) = (&model.graph, &mut model.meanings);
    let &[_, height, width, 3 | 4] = graph.shape(graph.inputs()[0].value) else {
        return Err(misfit(graph, task, "an image with its channels last", "transpose the input in the source model"));
    };
    meanings.outputs.resize(graph.outputs().len(), Default::default());
    let roles = match task {
        Task::Classification => vec![Role::Probabilities; graph.outputs().len()],
        Task::Embedding => vec![Role::Embedding; graph.outputs().len()],
        Task::Segmentation => {
            meanings.mask_activation = Some(mask_activation(graph, [height, width])?);
            vec![Role::Masks]
        }
        Task::Detection if meanings.outputs.iter().any(|it| it.role == Some(Role::Boxes)) => return Ok(()),
        Task::Detection => detection_roles(graph).ok_or_else(|| {
            let help = "for another detector, use --raw-input in the place of --task, and call it with LiteRT";
            misfit(graph, task, "the four results of TFLite_Detection_PostProcess", help)
        })?,
    };
    meanings.outputs.iter_mut().zip(roles).for_each(|(meaning, role)| meaning.role = Some(role));
    Ok(())
}

fn mask_activation(graph: &Graph, [height, width]: [usize; 2]) -> Result<MaskActivation> {
    let is_map = |port: &Port| match graph.shape(port.value) {
        // Its sides are the image's, perhaps after strides that round.
        &[1, rows, columns, _] => {
            (rows * width).abs_diff(columns * height) <= height + width && graph.ty(port.value).dtype == DType::F32
        }
        _ => false,
    };
    let Some(port) = graph.outputs().iter().exactly_one().ok().filter(|port| is_map(port)) else {
        return Err(misfit(
            graph,
            Task::Segmentation,
            "one output, with the scores of each pixel's classes",
            &choose(graph, is_map),
        ));
    };
    Ok(match graph.shape(port.value)[3] {
        _ if is_probability(graph, port.value) => MaskActivation::None,
        1 => MaskActivation::Sigmoid,
        _ => MaskActivation::Softmax,
    })
}

fn detection_roles(graph: &Graph) -> Option<Vec<Role>> {
    let role = |port: &Port| {
        let maker = graph.producer(port.value).filter(|maker| matches!(maker.op, Op::Detect(_)))?;
        Some(DETECTIONS[maker.outputs.iter().position(|&result| result == port.value)?])
    };
    let roles: Vec<_> = graph.outputs().iter().map(role).collect::<Option<_>>()?;
    (roles.len() == DETECTIONS.len() && DETECTIONS.iter().all(|role| roles.contains(role))).then_some(roles)
}
