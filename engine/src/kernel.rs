//! One op: choosing its routine, and running it.

use quantize_graph::{Error, Graph, Node, Op, Result, Tensor, TensorType};

use crate::buffer::{Buffer, copy_to_tensor};
use crate::simd::Processor;
use crate::{float, integer, lstm, movement, plain, simulated};

/// Whose integer arithmetic to reproduce.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kernels {
    /// LiteRT's reference kernels.
    #[default]
    Reference,
    /// TFLite Micro's portable kernels.
    Micro,
    /// Close to XNNPACK, which LiteRT uses by default: the reference kernels, but a mean or a requantization rounds
    /// once. Rounding twice there adds up to a quarter of a step to every element, which is a bias.
    NearXnnpack,
    /// Closer still, and slower: int8 layers, sums and products round once too, and a requantization has
    /// XNNPACK's coarse ratio.
    NearerXnnpack,
}

/// An operand as known before a run.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    Constant(&'a Tensor),
    Variable(&'a TensorType),
}

impl<'a> Operand<'a> {
    pub(crate) fn ty(self) -> &'a TensorType {
        match self {
            Self::Constant(tensor) => tensor.ty(),
            Self::Variable(ty) => ty,
        }
    }

    pub(crate) fn constant(self) -> Option<&'a Tensor> {
        match self {
            Self::Constant(tensor) => Some(tensor),
            Self::Variable(_) => None,
        }
    }
}

/// What a routine is planned for.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub op: &'a Op,
    pub inputs: &'a [Operand<'a>],
    pub outputs: &'a [&'a TensorType],
    pub kernels: Kernels,
    pub processor: Processor,
}

impl<'a> Task<'a> {
    pub fn new(op: &'a Op, inputs: &'a [Operand<'a>], outputs: &'a [&'a TensorType], kernels: Kernels) -> Self {
        Self { op, inputs, outputs, kernels, processor: Processor::best() }
    }

    pub fn input(&self, index: usize) -> &'a TensorType {
        self.inputs[index].ty()
    }

    pub fn output(&self) -> &'a TensorType {
        self.outputs[0]
    }

    pub fn plan(&self) -> Result<Routine> {
        Ok(self.plan_fast()?.unwrap_or_else(|| on_tensors(self, evaluate)))
    }

    pub fn plan_fast(&self) -> Result<Option<Routine>> {
        if let Some(routine) = movement::plan(self).or_else(|| float::plan_rounding(self)) {
            return Ok(Some(routine));
        }
        if self.inputs.iter().map(|input| input.ty()).chain([self.output()]).any(|ty| ty.elements() == 0) {
            return Ok(None);
        }
        if self.op.weight_axis().is_some() && !self.has_constant_weights() {
            return Ok(Some(self.plan_on_each_run()));
        }
        [lstm::plan, integer::plan, float::plan, simulated::plan]
            .into_iter()
            .find_map(|plan| plan(self).transpose())
            .transpose()
    }

    /// For weights that are computed, and so cannot be packed ahead.
    fn plan_on_each_run(&self) -> Routine {
        let Self { kernels, processor, .. } = *self;
        on_tensors(self, move |op, inputs, outputs| {
            let operands: Vec<_> = inputs.iter().map(|&tensor| Operand::Constant(tensor)).collect();
            run_once(&Task { op, inputs: &operands, outputs, kernels, processor }.plan()?, inputs, outputs)
        })
    }

    fn has_constant_weights(&self) -> bool {
        self.op.weight_axis().is_some() && self.inputs[1..].iter().all(|input| input.constant().is_some())
    }
}

/// Takes the data of every operand, constant or not, and fills the outputs.
pub(crate) type Routine = Box<dyn Fn(&[&[u8]], &mut [&mut [u8]]) -> Result<()> + Send + Sync>;

pub(crate) fn routine(run: impl Fn(&[&[u8]], &mut [&mut [u8]]) -> Result<()> + Send + Sync + 'static) -> Routine {
    Box::new(run)
}

/// One op, planned and with its weights packed. `Send + Sync`; scratch space is per thread.
pub struct Kernel {
    routine: Routine,
    /// One entry an operand.
    constants: Vec<Option<Tensor>>,
    /// The bytes of each variable operand, then of each output.
    sizes: Vec<usize>,
}

impl Kernel {
    pub fn new(op: &Op, inputs: &[Operand<'_>], outputs: &[&TensorType], kernels: Kernels) -> Result<Self> {
        Self::planned(&Task::new(op, inputs, outputs, kernels))
    }

    pub(crate) fn planned(task: &Task) -> Result<Self> {
        let mut constants: Vec<_> = task.inputs.iter().map(|input| input.constant().cloned()).collect();
        if task.has_constant_weights() {
            // The routine holds its weights in the form it needs, so a dequantized copy can go.
            constants[1..].fill(Some(Tensor::zeros(TensorType::f32([0]))));
        }
        let variables = task.inputs.iter().filter(|input| input.constant().is_none()).map(|input| input.ty());
        let sizes = variables.chain(task.outputs.iter().copied()).map(TensorType::bytes).collect();
        Ok(Self { routine: task.plan()?, constants, sizes })
    }

    /// `inputs` has the data of the variable operands alone, in order. Every slice is aligned for its type.
    pub fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        /// Only a wide concatenation has more operands.
        const USUAL_OPERANDS: usize = 16;
        let sizes = inputs.iter().map(|data| data.len()).chain(outputs.iter().map(|data| data.len()));
        if !sizes.eq(self.sizes.iter().copied()) {
            return Err(Error::internal("a kernel was given data of another size than it was planned for"));
        }
        let (mut few, mut many) = ([&[][..]; USUAL_OPERANDS], Vec::new());
        let operands = few.get_mut(..self.constants.len()).unwrap_or_else(|| {
            many.resize(self.constants.len(), &[][..]);
            &mut many
        });
        let mut variables = inputs.iter().copied();
        for (operand, constant) in operands.iter_mut().zip(&self.constants) {
            *operand = constant.as_ref().map_or_else(|| variables.next().unwrap_or_default(), |tensor| tensor.bytes());
        }
        (self.routine)(operands, outputs)
    }
}

/// Runs one op with its plain kernel. `outputs` are the types that it gives.
///
/// A quantized op computes on real numbers; a [`Kernel`] has the integer arithmetic.
pub fn evaluate(op: &Op, inputs: &[&Tensor], outputs: &[&TensorType]) -> Result<Vec<Tensor>> {
    let operands: Vec<_> = inputs.iter().map(|&tensor| Operand::Constant(tensor)).collect();
    let task = Task::new(op, &operands, outputs, Kernels::default());
    if outputs.iter().all(|ty| ty.elements() == 0) {
        return Ok(outputs.iter().map(|&ty| Tensor::zeros(ty.clone())).collect());
    }
    if movement::is_alias(&task) {
        return Ok(vec![Tensor::from_bytes(task.output().clone(), inputs[0].bytes().clone())?]);
    }
    if let Op::Lstm { .. } = op {
        return lstm::evaluate(op, inputs, outputs);
    }
    match movement::plan(&task) {
        Some(routine) => run_once(&routine, inputs, outputs),
        None => plain::evaluate(op, inputs, outputs),
    }
}

pub(crate) fn run_once(routine: &Routine, inputs: &[&Tensor], outputs: &[&TensorType]) -> Result<Vec<Tensor>> {
    let data: Vec<&[u8]> = inputs.iter().map(|tensor| &tensor.bytes()[..]).collect();
    let mut buffers = outputs.iter().map(|ty| Buffer::zeroed(ty.bytes())).collect::<Result<Vec<_>>>()?;
    routine(&data, &mut buffers.iter_mut().map(Buffer::bytes_mut).collect::<Vec<_>>())?;
    buffers.into_iter().zip(outputs).map(|(buffer, ty)| buffer.into_tensor(ty)).collect()
}

/// Copies the data into tensors for `compute`, and its results back.
pub(crate) fn on_tensors(
    task: &Task,
    compute: impl Fn(&Op, &[&Tensor], &[&TensorType]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Routine {
    let op = task.op.clone();
    let operands: Vec<_> = task.inputs.iter().map(|input| (input.ty().clone(), input.constant().cloned())).collect();
    let types: Vec<_> = task.outputs.iter().map(|&ty| ty.clone()).collect();
    routine(move |inputs, outputs| {
        let tensors = operands.iter().zip(inputs).map(|((ty, constant), data)| match constant {
            Some(tensor) => Ok(tensor.clone()),
            None => copy_to_tensor(ty, data),
        });
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let results = compute(&op, &tensors.iter().collect::<Vec<_>>(), &types.iter().collect::<Vec<_>>())?;
        outputs.iter_mut().zip(results).for_each(|(output, result)| output.copy_from_slice(result.bytes()));
        Ok(())
    })
}

/// The nodes of `graph` whose integer arithmetic is only approximated.
pub fn inexact_nodes(graph: &Graph, kernels: Kernels) -> Vec<&Node> {
    let is_inexact = |node: &&Node| {
        let (inputs, outputs) = (graph.types(&node.inputs), graph.types(&node.outputs));
        let operands: Vec<_> = inputs.iter().map(|ty| Operand::Variable(ty)).collect();
        let task = Task::new(&node.op, &operands, &outputs, kernels);
        let only_scales = matches!(node.op, Op::Dequantize | Op::EmbeddingLookup | Op::Cast(_)) || node.op.steers();
        let computes = inputs.iter().any(|ty| ty.is_quantized()) && task.output().elements() > 0 && !only_scales;
        computes && movement::plan(&task).is_none() && !integer::is_exact(&task)
    };
    graph.nodes().filter(is_inexact).collect()
}
