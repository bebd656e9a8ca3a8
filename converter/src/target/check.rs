//! Finds the ops of a finished graph that its target cannot run, or cannot accelerate.

use itertools::Itertools;
use quantize_graph::{DType, Error, Graph, Node, Op, Requirement, Result, RuntimeVersion, Target, TensorType, Warning};

/// Refuses a graph that would not load, or would compute something else, and warns of ops that leave the NPU.
pub fn check_target(graph: &Graph, target: Target, runtime: Option<RuntimeVersion>) -> Result<Vec<Warning>> {
    let on_cpu = || graph.nodes().filter(|node| !runs_on_npu(graph, node, target));
    let faults = on_cpu().filter_map(|node| Some(row(node, &kernel_fault(graph, node, target)?))).collect_vec();
    let remedy = match target.is_microcontroller() {
        true => "end the model before them with --output, change them in the source, or use --target litert",
        false => "end the model before them with --output, or change their types or shapes in the source",
    };
    refuse(&format!("{} cannot run", target.runtime_name()), faults, remedy)?;
    runtime.map_or(Ok(()), |runtime| check_versions(graph, runtime))?;

    let mut warnings = Vec::new();
    let strays = graph.nodes().filter_map(|node| Some(row(node, npu_fault(graph, node, target)?))).collect_vec();
    if !strays.is_empty() {
        let warning =
            Warning::new(format!("{} will run on the CPU, not on the NPU", ops(strays.len()))).listing(strays);
        warnings.push(warning.help("the model is correct, but slower; change or cut off these layers to avoid that"));
    }
    let wide = on_cpu().filter(|node| target.is_microcontroller() && is_wide_softmax(graph, node));
    let wide = wide.map(|node| row(node, "")).collect_vec();
    if !wide.is_empty() {
        let message = "TFLite Micro's int8 softmax aborts on an input that gives no class a probability above 1/512";
        warnings.push(
            Warning::new(message)
                .listing(wide)
                .help("if inputs can be that unclear, end the model at its logits with --output"),
        );
    }
    Ok(warnings)
}

pub(super) fn runs_on_npu(graph: &Graph, node: &Node, target: Target) -> bool {
    target.is_npu() && npu_fault(graph, node, target).is_none()
}

fn ops(count: usize) -> String {
    if count == 1 { "1 op".to_owned() } else { format!("{count} ops") }
}

fn row(node: &Node, rule: &str) -> String {
    let source = if node.trace.is_empty() { String::new() } else { node.trace.label() };
    [node.op.name(), &source, rule].into_iter().filter(|cell| !cell.is_empty()).join("  ")
}

fn refuse(what: &str, rows: Vec<String>, remedy: &str) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let Warning { message, details, .. } =
        Warning::new(format!("{what} {} of this model", ops(rows.len()))).listing(rows);
    Err(Error { details, ..Error::unsupported(message).help(remedy) })
}

fn check_versions(graph: &Graph, runtime: RuntimeVersion) -> Result<()> {
    let needs = |node: &Node| Requirement::of(&node.op, &graph.types(&node.inputs), graph.ty(node.output())).runtime;
    let too_new = graph.nodes().filter(|node| needs(node) > runtime);
    let least = graph.nodes().map(needs).max().unwrap_or(runtime);
    let rows = too_new.map(|node| row(node, &format!("in this form, it came with {}", needs(node)))).collect();
    refuse(
        &format!("runtime {runtime} cannot run"),
        rows,
        &format!("give --runtime-version {least}, or try another --scheme"),
    )
}

/// The operand whose type picks the kernel.
fn data<'g>(graph: &'g Graph, node: &Node) -> &'g TensorType {
    let follows_indices =
        matches!(node.op, Op::Select | Op::EmbeddingLookup | Op::ScatterNd { .. } | Op::OneHot { .. });
    graph.ty(node.input(usize::from(follows_indices)))
}

fn kernel_fault(graph: &Graph, node: &Node, target: Target) -> Option<String> {
    let (op, data) = (&node.op, data(graph, node));
    let has_kernel = match op {
        _ if !data.is_quantized() => target.has_plain_kernel(op, data.dtype),
        Op::Quantize | Op::Dequantize | Op::EmbeddingLookup => true,
        _ => target.has_cpu_integer_kernel(op, data.dtype),
    };
    if !has_kernel {
        return Some(format!("it has no kernel for {}", data.dtype));
    }
    let rank = graph.shape(node.output()).len();
    if rank > target.most_axes(op) {
        return Some(format!("it takes at most {} axes, not {rank}", target.most_axes(op)));
    }
    window_fault(graph, node)
        .or_else(|| target.is_microcontroller().then(|| micro_fault(graph, node))?.map(str::to_owned))
}

fn window_fault(graph: &Graph, node: &Node) -> Option<String> {
    /// XNNPACK fails to prepare a pool that reaches many thousand pixels past its image.
    const MAX_OVERHANG: usize = 4096;
    let plane = |operand| [1, 2].map(|axis| graph.shape(node.input(operand))[axis]);
    match node.op {
        Op::Conv2d { window, .. } | Op::DepthwiseConv2d { window, .. } | Op::TransposeConv { window, .. } => {
            let margins = window.amounts(plane(0), plane(1)).map(|[before, _]| before);
            let largest = [window.stride, window.dilation, margins].into_iter().flatten().max()?;
            (largest > i16::MAX as usize)
                .then(|| format!("its strides, dilations and implicit padding must be at most 32767, not {largest}"))
        }
        Op::Pool { size, .. } => {
            let overhang = size.iter().zip(plane(0)).map(|(size, image)| size.saturating_sub(image)).max()?;
            (overhang > MAX_OVERHANG).then(|| {
                format!("its window is far larger than its image, by {overhang} pixels; the limit is {MAX_OVERHANG}")
            })
        }
        _ => None,
    }
}

fn micro_fault(graph: &Graph, node: &Node) -> Option<&'static str> {
    let (inputs, output) = (graph.types(&node.inputs), graph.ty(node.output()));
    let has_many_scales = |ty: &TensorType| ty.quantization.as_ref().is_some_and(|it| it.scales.len() > 1);
    let data = data(graph, node);
    Some(match node.op {
        Op::Dequantize | Op::EmbeddingLookup if data.dtype == DType::I4 || has_many_scales(data) => {
            "it takes only 8-bit weights with one scale"
        }
        _ if node.op.weight_axis().is_some() && inputs[0].is_quantized() != inputs[1].is_quantized() => {
            "it takes no integer weights with float activations"
        }
        Op::FullyConnected { .. } if inputs[1].dtype == DType::I4 && has_many_scales(inputs[1]) => {
            "its 4-bit weights must have one scale"
        }
        _ if node.op.weight_axis().is_some() && inputs[1].dtype == DType::I4 && data.dtype != DType::I8 => {
            "its 4-bit weights need 8-bit activations"
        }
        Op::Concat { .. } if inputs.len() > Target::MICRO_CONCAT_PARTS => "it joins at most 10 tensors",
        Op::Gather { .. } | Op::GatherNd if inputs[1].dtype == DType::I64 => "its indices must be int32",
        Op::ArgMax { .. } | Op::ArgMin { .. } | Op::Cast(_)
            if matches!(output.dtype, DType::I64 | DType::U8 | DType::F16) =>
        {
            "it cannot give int64, uint8 or float16"
        }
        _ => return None,
    })
}

/// Why Vela would leave `node` to the CPU.
fn npu_fault(graph: &Graph, node: &Node, target: Target) -> Option<&'static str> {
    let (inputs, output, data) = (graph.types(&node.inputs), graph.ty(node.output()), data(graph, node));
    match node.op {
        _ if !target.is_npu() => None,
        _ if !data.is_quantized() || output.dtype.is_float() => Some("the NPU computes only on quantized tensors"),
        Op::Reshape { .. } if output.rank() == 0 && target == Target::EthosU55 => {
            Some("a U55 cannot reshape to a scalar")
        }
        _ if !target.npu_has(&node.op, data.dtype) => Some("the NPU has no such op for its type"),
        _ => target.npu_rule(&node.op, &inputs, output),
    }
}

fn is_wide_softmax(graph: &Graph, node: &Node) -> bool {
    let output = graph.ty(node.output());
    matches!(node.op, Op::Softmax { .. }) && output.dtype == DType::I8 && output.shape.last() >= Some(&512)
}
