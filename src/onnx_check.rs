//! Runs an ONNX model in tract, which shares no code with our importer, passes or engine.

use std::sync::Arc;

use bytes::Bytes;
use quantize_converter::Format;
use quantize_graph::{DType, Error, Graph, Result, Tensor, TensorType};
use tract_onnx::prelude::{self as tract, DatumType, Framework, InferenceModelExt, IntoRunnable, TractResult};
use tract_onnx::tract_hir::infer::Factoid;

use crate::Model;
use crate::report::Pair;

/// Has tract give the outputs of the pair's source, if that is the ONNX `model`.
pub(crate) fn judged_by_tract<'a>(mut pair: Pair<'a>, model: &Model) -> Result<Pair<'a>> {
    if model.format()? == Format::Onnx {
        let tract = Tract::new(model, pair.source).map_err(refusal)?;
        pair.oracle = Some(Box::new(move |inputs| tract.run(inputs)));
    }
    Ok(pair)
}

struct Tract {
    plan: Arc<tract::TypedRunnableModel>,
    /// What the model itself takes, which may be a float of another width than ours.
    inputs: Vec<DatumType>,
    outputs: Vec<TensorType>,
}

impl Tract {
    /// `imported` only says where the model was cut, and at which sizes.
    fn new(source: &Model, imported: &Graph) -> TractResult<Self> {
        let onnx = tract_onnx::onnx().with_ignore_output_shapes(true).with_ignore_value_info(true);
        let proto = onnx.proto_model_for_read(&mut &source.graph_file()[..])?;
        let parsed = onnx.parse(&proto, source.path().and_then(|path| path.parent()?.to_str()))?;
        let outlets = parsed.outlets_by_name;
        let outlet =
            |name: &str| outlets.get(name).copied().ok_or_else(|| tract::TractError::msg(format!("no tensor {name}")));
        let (mut model, mut sources, mut inputs) = (parsed.model, Vec::new(), Vec::new());
        for port in imported.inputs() {
            let (old, ty) = (outlet(&port.name)?, imported.ty(port.value));
            let datum = model.outlet_fact(old)?.datum_type.concretize().unwrap_or(datum_type(ty.dtype));
            let new = model.add_source(
                format!("{} (input)", port.name),
                tract::InferenceFact::dt_shape(datum, ty.shape.clone()),
            )?;
            for reader in model.outlet_successors(old).to_vec() {
                model.add_edge(new, reader)?;
            }
            sources.push((old, new));
            inputs.push(datum);
        }
        let current = |old| sources.iter().find(|source| source.0 == old).map_or(old, |source| source.1);
        let ends = imported.outputs().iter().map(|port| outlet(&port.name).map(current));
        model.select_output_outlets(&ends.collect::<TractResult<Vec<_>>>()?)?;
        model.set_input_outlets(&sources.iter().map(|source| source.1).collect::<Vec<_>>())?;
        let outputs = imported.outputs().iter().map(|port| imported.ty(port.value).clone()).collect();
        Ok(Self { plan: model.into_optimized()?.into_runnable()?, inputs, outputs })
    }

    fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let inputs = inputs.iter().zip(&self.inputs).map(|(tensor, &datum)| to_tract(tensor, datum));
        let results = inputs.collect::<TractResult<_>>().and_then(|inputs| self.plan.run(inputs)).map_err(refusal)?;
        results.iter().zip(&self.outputs).map(|(result, ty)| from_tract(result, ty)).collect()
    }
}

fn datum_type(dtype: DType) -> DatumType {
    match dtype {
        DType::F32 => DatumType::F32,
        DType::F16 => DatumType::F16,
        DType::I64 => DatumType::I64,
        DType::I32 => DatumType::I32,
        DType::I16 => DatumType::I16,
        DType::I8 | DType::I4 => DatumType::I8,
        DType::U8 => DatumType::U8,
        DType::Bool => DatumType::Bool,
    }
}

fn to_tract(tensor: &Tensor, datum: DatumType) -> TractResult<tract::TValue> {
    let wide = if tensor.dtype().is_float() {
        tract::Tensor::from_shape(tensor.shape(), &tensor.to_f32())?
    } else {
        tract::Tensor::from_shape(tensor.shape(), &tensor.to_i64())?
    };
    Ok(wide.cast_to_dt(datum)?.into_owned().into())
}

fn from_tract(result: &tract::Tensor, ty: &TensorType) -> Result<Tensor> {
    if result.shape() != ty.shape {
        let (theirs, ours) = (result.shape(), &ty.shape);
        return Err(Error::internal(format!("tract gives an output the shape {theirs:?}, and our importer {ours:?}")));
    }
    let result = result.cast_to_dt(datum_type(ty.dtype)).map_err(refusal)?;
    Tensor::from_bytes(ty.clone(), Bytes::copy_from_slice(result.as_bytes()))
}

fn refusal(error: tract::TractError) -> Error {
    let refusal = Error::unsupported("tract cannot run the source model, so there is no independent check");
    let causes = error.chain().map(ToString::to_string);
    causes.fold(refusal, Error::detail).help("compare with a build that lacks the feature onnx-check")
}
