//! Long sums and means. XNNPACK adds the innermost elements of an int8 tensor in 16-bit lanes, which overflow.

use quantize_graph::{Binary, Build, DType, Graph, Node, Op, PadMode, Reduction, Rewrite};

/// With AVX2 the lanes last for 8,192 elements, and narrower vectors have fewer lanes. Vela stops here too.
const LONGEST_RUN: usize = 4095;

/// Shorter parts are not worth a stage of their own.
const SHORTEST_PART: usize = 64;

/// The first of the trailing axes that a float sum or mean reduces, and how many elements those have.
pub fn innermost_run(graph: &Graph, node: &Node) -> Option<(usize, usize)> {
    let Op::Reduce { kind: Reduction::Mean | Reduction::Sum, axes, .. } = &node.op else { return None };
    let ty = Some(graph.ty(node.input(0))).filter(|ty| ty.dtype == DType::F32 && ty.elements() > 0)?;
    let last = ty.rank().checked_sub(1).filter(|last| axes.contains(last))?;
    let first = (0..=last).rev().take_while(|axis| axes.contains(axis) || ty.shape[*axis] == 1).last()?;
    Some((first, ty.shape[first..].iter().product()))
}

/// Reduces equal parts of the run, and then their results. A length with no fit divisor is padded with zeros.
pub(super) fn split_long_sum(graph: &Graph, node: &Node) -> Rewrite {
    let (first, run) = innermost_run(graph, node).filter(|&(_, run)| run > LONGEST_RUN)?;
    let Op::Reduce { kind, ref axes, .. } = node.op else { return None };
    let divisor = (SHORTEST_PART..=LONGEST_RUN).rfind(|length| run.is_multiple_of(*length));
    let length = divisor.unwrap_or(run.div_ceil(run.div_ceil(LONGEST_RUN)));
    let parts = run.div_ceil(length);
    let mut outer = graph.shape(node.input(0))[..first].to_vec();
    let rows: usize = outer.iter().product();
    let mut last_axes: Vec<_> = axes.iter().copied().filter(|&axis| axis < first).collect();
    if last_axes.is_empty() {
        // An NPU reduces only some shapes of more axes.
        outer = vec![rows];
    }
    last_axes.push(outer.len());
    graph.replace(&[node], |patch| {
        let x = patch.reshape(node.input(0), &[rows, run])?;
        let x = patch.pad(x, &[[0, 0], [0, parts * length - run]], PadMode::Constant(0.0))?;
        let x = patch.reshape(x, &[rows * parts, length])?;
        let partial = patch.reduce(kind, x, &[1], true)?;
        let partial = patch.reshape(partial, &[&outer[..], &[parts]].concat())?;
        let whole = patch.reduce(kind, partial, &last_axes, true)?;
        let whole = patch.reshape(whole, graph.shape(node.output()))?;
        if kind == Reduction::Sum || divisor.is_some() {
            return Ok(whole);
        }
        patch.binary_number(Binary::Mul, whole, (parts * length) as f64 / run as f64)
    })
}
