//! One list of example ops drives the tests that every op must pass. Those of the file format, the engine and layouts are
//! here, that of gradients is in the quantizer, and that of the real runtimes is `tests/test_op_examples.py`.

mod examples;
#[cfg(test)]
mod tests;

pub use examples::examples;
use quantize_engine::evaluate;
use quantize_graph::{
    Binary, DType, Error, Graph, Op, Quantization, Result, ScaleRule, Tensor, TensorType, Trace, Unary, infer,
};

/// The types of data that each example is tried with. Int8 and int16 are quantized.
pub const DTYPES: [DType; 5] = [DType::F32, DType::I32, DType::Bool, DType::I8, DType::I16];

/// Real data lies within this distance of zero.
const SPREAD: f32 = 3.0;

#[derive(Clone, Debug)]
pub struct Example {
    pub op: Op,
    pub operands: Vec<Operand>,
}

/// Each has a shape.
#[derive(Clone, Debug)]
pub enum Operand {
    /// An input of the type under test.
    Data(Vec<usize>),
    /// Weights, or a bias.
    Constant(Vec<usize>),
    /// An input of int32, from 0 on.
    Indices {
        shape: Vec<usize>,
        below: usize,
    },
    Condition(Vec<usize>),
}

/// A graph of one op, and data for it.
pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
    /// The inputs and the constants, in the op's order.
    pub operands: Vec<Tensor>,
}

impl Example {
    pub fn on(op: Op, shape: &[usize]) -> Self {
        Self { op, operands: vec![Operand::Data(shape.to_vec())] }
    }

    /// It is an error if the op does not take `dtype`.
    pub fn case(&self, dtype: DType) -> Result<Case> {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut graph, mut inputs, mut operands, mut values) = (Graph::new(), Vec::new(), Vec::new(), Vec::new());
        for (position, operand) in self.operands.iter().enumerate() {
            let tensor = self.data(operand, dtype, &operands, &mut random);
            if let Operand::Constant(_) = operand {
                values.push(graph.add_constant(tensor.clone()));
            } else {
                values.push(graph.add_input(&format!("x{position}"), tensor.ty().clone())?);
                inputs.push(tensor.clone());
            }
            operands.push(tensor);
        }
        let trace = Trace::new(&format!("{}_0", self.op.name().to_lowercase()), "", Vec::new());
        let outputs = graph.add_typed_node(self.op.clone(), &values, self.result_types(&operands)?, trace)?;
        for (position, output) in outputs.into_iter().enumerate() {
            graph.add_output(&format!("y{position}"), output);
        }
        Ok(Case { graph, inputs, operands })
    }

    /// A case for each of [`DTYPES`] that the op takes.
    pub fn cases(&self) -> impl Iterator<Item = (DType, Case)> {
        DTYPES.into_iter().filter_map(|dtype| Some((dtype, self.case(dtype).ok()?)))
    }

    fn data(&self, operand: &Operand, dtype: DType, earlier: &[Tensor], random: &mut fastrand::Rng) -> Tensor {
        // Evenly spaced, so that no two elements nearly tie.
        let mut draw = |shape: &[usize], least: f32, greatest: f32| -> Vec<f32> {
            let (count, offset) = (shape.iter().product::<usize>(), 0.1 + 0.8 * random.f32());
            let step = (greatest - least) / count as f32;
            let mut values: Vec<_> = (0..count).map(|index| least + (index as f32 + offset) * step).collect();
            random.shuffle(&mut values);
            values
        };
        let plain = |dtype, shape: &[usize], values: Vec<f32>| {
            Tensor::from_f64(dtype, shape, values.into_iter().map(f64::from))
        };
        let is_quantized = matches!(dtype, DType::I8 | DType::I16);
        match operand {
            Operand::Indices { shape, below } => plain(DType::I32, shape, draw(shape, 0.0, *below as f32)),
            Operand::Condition(shape) => truths(shape, draw(shape, -1.0, 1.0)),
            Operand::Data(shape) if dtype == DType::Bool => truths(shape, draw(shape, -1.0, 1.0)),
            Operand::Data(shape) => {
                let values = draw(shape, if self.needs_positive_data() { 1.0 } else { -SPREAD }, SPREAD);
                if is_quantized {
                    Tensor::quantize(activations(dtype, shape, SPREAD), &values)
                } else {
                    plain(dtype, shape, values)
                }
            }
            Operand::Constant(shape) if is_quantized => {
                Tensor::quantize(parameters(shape, earlier), &draw(shape, -0.5, 0.5))
            }
            Operand::Constant(shape) => plain(dtype, shape, draw(shape, -0.5, 0.5)),
        }
    }

    fn needs_positive_data(&self) -> bool {
        matches!(
            self.op,
            Op::Unary(Unary::Sqrt | Unary::Rsqrt | Unary::Log)
                | Op::Binary { kind: Binary::Div | Binary::Pow | Binary::FloorDiv | Binary::FloorMod, .. }
        )
    }

    /// With scales that the op's rule allows, and that hold its results.
    fn result_types(&self, operands: &[Tensor]) -> Result<Vec<TensorType>> {
        let mut types = infer(&self.op, &operands.iter().map(Tensor::ty).collect::<Vec<_>>())?;
        let TensorType { dtype, ref shape, .. } = types[0];
        types[0] = match self.op.scale_rule(dtype) {
            _ if self.op == Op::Quantize => activations(DType::I8, shape, 2.0 * SPREAD),
            _ if !types[0].is_quantized() => return Ok(types),
            ScaleRule::Shared => return Ok(types),
            ScaleRule::Fixed(scale, zero) => {
                TensorType::quantized(dtype, &shape[..], Quantization::per_tensor(scale, zero))
            }
            ScaleRule::Free => {
                let real = evaluate(&self.op, &operands.iter().collect::<Vec<_>>(), &[&TensorType::f32(&shape[..])])?;
                let largest = real[0].to_f32().iter().map(|value| value.abs()).reduce(f32::max);
                activations(dtype, shape, largest.ok_or_else(|| Error::internal("an example has no result"))?)
            }
        };
        Ok(types)
    }
}

fn truths(shape: &[usize], values: Vec<f32>) -> Tensor {
    Tensor::from_f64(DType::Bool, shape, values.into_iter().map(|value| f64::from(value > 0.0)))
}

fn activations(dtype: DType, shape: &[usize], spread: f32) -> TensorType {
    let (levels, zero) = if dtype == DType::I8 { (120.0, -3) } else { (24_576.0, 0) };
    TensorType::quantized(dtype, shape, Quantization::per_tensor(spread / levels, zero))
}

/// Weights follow one operand, and a bias two.
fn parameters(shape: &[usize], earlier: &[Tensor]) -> TensorType {
    let scale = |tensor: &Tensor| tensor.ty().scale_and_zero().map_or(1.0, |(scale, _)| scale);
    let (dtype, scale) = match earlier {
        [x, weights] => (if x.dtype() == DType::I8 { DType::I32 } else { DType::I64 }, scale(x) * scale(weights)),
        _ => (DType::I8, 1.0 / 250.0),
    };
    TensorType::quantized(dtype, shape, Quantization::per_tensor(scale, 0))
}

/// Everything about a graph, in a form that does not depend on how its values are numbered.
pub fn described(graph: &Graph) -> Vec<String> {
    let mut graph = graph.clone();
    graph.prune().unwrap();
    let value = |id| format!("{:?} {:?}", graph.ty(id), graph.constant(id).map(Tensor::bytes));
    let nodes = graph.nodes().map(|node| format!("{:?} {:?} {:?}", node.op, node.inputs, node.trace));
    nodes.chain(graph.value_ids().map(value)).chain([format!("{:?} {:?}", graph.inputs(), graph.outputs())]).collect()
}

/// What is left of `graph` once it is written to a file and read back.
pub fn read_back(graph: &Graph) -> Result<Graph> {
    use quantize_converter::{ModelSource, import};
    Ok(import(&ModelSource::from_bytes(written(graph)?), &Default::default())?.graph)
}

pub fn written(graph: &Graph) -> Result<Vec<u8>> {
    quantize_converter::export(&[quantize_converter::Module::new(graph.clone())], &Default::default())
}
