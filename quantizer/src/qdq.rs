//! Writes a plan into the float graph, as quantize and dequantize pairs around float ops.

use std::collections::HashMap;

use quantize_graph::{
    Build, DType, Graph, Node, Op, Result, Rewrite, Rule, Tensor, TensorType, Trace, ValueId, rewrite,
};

use crate::plan::{Operand, Plan};

pub(crate) struct QdqGraph {
    pub graph: Graph,
    /// By node index: whether the pairs around it stand for an integer op. A float op between two
    /// integer ones looks the same.
    pub is_integer: Vec<bool>,
}

/// `taps` are inner values to give as further float outputs.
pub(crate) fn insert_qdq(float: &Graph, plan: &Plan, taps: &[ValueId]) -> Result<QdqGraph> {
    let mut writer = Writer { graph: Graph::new(), forms: HashMap::new(), constants: HashMap::new() };
    let mut made: HashMap<ValueId, ValueId> = HashMap::new();
    let mut integer_nodes = Vec::new();
    for (port, ty) in float.inputs().iter().zip(&plan.inputs) {
        made.insert(port.value, writer.graph.add_input(&port.name, ty.clone())?);
    }
    for (node, step) in float.nodes().zip(&plan.nodes) {
        // A loop or a branch hands integers on as they are.
        let is_integer = step.precision.integer_type().is_some() && !node.op.steers();
        let mut operands = Vec::new();
        for (input, operand) in node.inputs.iter().zip(&step.operands) {
            operands.push(match operand {
                Operand::Activation(ty) => (writer.convert(made[input], ty, node)?, false),
                Operand::Constant(constant) => {
                    (writer.constant(constant), !is_integer && step.reads_directly(node, constant))
                }
            });
        }
        if let Op::FakeQuant(_) = node.op {
            made.insert(node.output(), operands[0].0);
            continue;
        }
        if node.op.steers() {
            let operands: Vec<_> = operands.into_iter().map(|(operand, _)| operand).collect();
            let results =
                writer.graph.add_typed_node(node.op.clone(), &operands, step.results.clone(), node.trace.clone())?;
            made.extend(node.outputs.iter().copied().zip(results));
            continue;
        }
        let real = |(operand, as_stored)| if as_stored { Ok(operand) } else { writer.dequantize(operand, node) };
        let operands: Vec<_> = operands.into_iter().map(real).collect::<Result<_>>()?;
        integer_nodes.extend(is_integer.then(|| writer.graph.node_count()));
        let results = writer.graph.add_node(node.op.clone(), &operands, node.trace.clone())?;
        for ((&output, result), ty) in node.outputs.iter().zip(results).zip(&step.results) {
            made.insert(output, writer.convert(result, ty, node)?);
        }
    }
    for (port, ty) in float.outputs().iter().zip(&plan.outputs) {
        let value = match float.constant(port.value) {
            Some(constant) if ty.is_quantized() => writer.constant(&Tensor::quantize(ty.clone(), &constant.to_f32())),
            Some(constant) => writer.constant(constant),
            None => writer.convert_for(made[&port.value], ty, float.producer(port.value).map(|maker| &maker.trace))?,
        };
        writer.graph.add_output(&port.name, value);
    }
    for &tap in taps {
        let value = writer.convert_for(made[&tap], float.ty(tap), None)?;
        writer.graph.add_output("", value);
    }
    writer.graph.copy_interface(float);
    let mut is_integer = vec![false; writer.graph.node_count()];
    integer_nodes.into_iter().for_each(|node| is_integer[node] = true);
    Ok(QdqGraph { graph: writer.graph, is_integer })
}

impl QdqGraph {
    /// The graph as a runtime can load it.
    pub fn into_runnable(mut self) -> Result<Graph> {
        rewrite(&mut self.graph, "keep Q/DQ", &[Rule::new(store_bias_as_floats)])?;
        Ok(self.graph)
    }
}

/// No runtime dequantizes 32 or 64 bits, so a bias keeps its rounded values as floats.
fn store_bias_as_floats(graph: &Graph, node: &Node) -> Rewrite {
    let bias = graph.constant(*node.inputs.first()?).filter(|_| node.op == Op::Dequantize)?;
    matches!(bias.dtype(), DType::I32 | DType::I64).then_some(())?;
    graph.replace(&[node], |patch| Ok(patch.literal(Tensor::new(bias.shape(), bias.to_f32().into_owned()))))
}

struct Writer {
    graph: Graph,
    /// The conversions already made of each value.
    forms: HashMap<ValueId, Vec<ValueId>>,
    /// By the address of their data, which shared weights have in common.
    constants: HashMap<(usize, Vec<usize>), ValueId>,
}

impl Writer {
    fn constant(&mut self, tensor: &Tensor) -> ValueId {
        let key = (tensor.bytes().as_ptr().addr(), tensor.shape().to_vec());
        match self.constants.get(&key).filter(|&&known| self.graph.ty(known) == tensor.ty()) {
            Some(&known) => known,
            None => *self.constants.entry(key).insert_entry(self.graph.add_constant(tensor.clone())).get(),
        }
    }

    fn dequantize(&mut self, value: ValueId, user: &Node) -> Result<ValueId> {
        let ty = self.graph.ty(value);
        if ty.is_quantized() || ty.dtype == DType::F16 {
            self.convert(value, &TensorType::f32(ty.shape.clone()), user)
        } else {
            Ok(value)
        }
    }

    fn convert(&mut self, value: ValueId, ty: &TensorType, user: &Node) -> Result<ValueId> {
        self.convert_for(value, ty, Some(&user.trace))
    }

    /// A conversion takes the trace of the op that it serves.
    fn convert_for(&mut self, value: ValueId, ty: &TensorType, trace: Option<&Trace>) -> Result<ValueId> {
        let forms = self.forms.get(&value).into_iter().flatten().chain([&value]);
        if let Some(&known) = forms.into_iter().find(|&&form| self.graph.ty(form) == ty) {
            return Ok(known);
        }
        let (op, from) = match (self.graph.ty(value).is_quantized(), ty.is_quantized()) {
            (true, true) => (Op::Quantize, self.convert_for(value, &TensorType::f32(ty.shape.clone()), trace)?),
            (false, true) => (Op::Quantize, value),
            (_, false) => (Op::Dequantize, value),
        };
        let converted =
            self.graph.add_typed_node(op, &[from], vec![ty.clone()], trace.cloned().unwrap_or_default())?[0];
        self.forms.entry(value).or_default().push(converted);
        Ok(converted)
    }
}
