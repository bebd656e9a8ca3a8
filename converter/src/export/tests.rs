//! Export followed by import is the identity. The runtimes' view of our files is tested in `tests/`.

use planus::ReadAsRoot;
use quantize_graph::*;

use super::*;
use crate::{ImportOptions, ModelSource, import};

const SAME: Window = Window { stride: [2, 1], dilation: [1, 1], padding: Padding::Same };
const DILATED: Window = Window { stride: [1, 1], dilation: [2, 1], padding: Padding::Valid };

/// Operands of the type under test, or else of the stated one.
type Operands = Vec<(Option<DType>, Vec<usize>)>;

/// Every op that a file can hold, with attributes that differ from each other and from their defaults.
fn every_op() -> Vec<(Op, Operands)> {
    use {Binary::*, Comparison::*, Reduction::*, Unary::*};
    let data = |shape: &[usize]| (None, shape.to_vec());
    let indices = |shape: &[usize]| (Some(DType::I32), shape.to_vec());
    let (image, activation) = (data(&[2, 6, 4, 8]), Activation::Relu6);
    let amounts = vec![[0, 0], [1, 2], [3, 0], [0, 1]];
    let mut single = vec![
        Op::Pool { kind: Pool::Max, size: [3, 2], window: SAME, activation },
        Op::Pool { kind: Pool::Average, size: [3, 2], window: SAME, activation },
        Op::Clamp { min: 0.0, max: f32::INFINITY },
        Op::Clamp { min: 0.0, max: 6.0 },
        Op::Clamp { min: -1.0, max: 1.0 },
        Op::Cast(DType::I64),
        Op::Softmax { beta: 0.5 },
        Op::LogSoftmax,
        Op::L2Normalize,
        Op::LocalResponseNorm { radius: 2, bias: 1.5, alpha: 0.25, beta: 0.75 },
        Op::ArgMax { axis: 1, dtype: DType::I64 },
        Op::ArgMin { axis: 3, dtype: DType::I32 },
        Op::Cumsum { axis: 2, exclusive: true, reverse: false },
        Op::TopK { k: 3 },
        Op::Reshape { shape: vec![12, 32] },
        Op::Transpose { permutation: vec![0, 3, 1, 2] },
        Op::Slice { begin: vec![0, 1, 2, 3], size: vec![1, 2, 2, 4], step: vec![1; 4] },
        Op::Slice { begin: vec![0, 1, 0, 1], size: vec![2, 2, 4, 3], step: vec![1, 3, 1, 2] },
        Op::Reverse { axis: 2 },
        Op::Split { axis: 3, sizes: vec![4, 4] },
        Op::Split { axis: 1, sizes: vec![1, 2, 3] },
        Op::Tile { multiples: vec![1, 2, 1, 3] },
        Op::DepthToSpace { block: 2 },
        Op::SpaceToDepth { block: 2 },
        Op::SpaceToBatch { block: vec![2, 3], padding: vec![[1, 1], [0, 2]] },
        Op::BatchToSpace { block: vec![2, 1], crops: vec![[1, 0], [0, 2]] },
        Op::Resize { kind: Resize::Bilinear, size: [7, 9], align_corners: true, half_pixel_centers: false },
        Op::Resize { kind: Resize::Nearest, size: [7, 9], align_corners: false, half_pixel_centers: true },
        Op::Dequantize,
    ];
    let modes = [PadMode::Constant(0.0), PadMode::Constant(1.0), PadMode::Reflect, PadMode::Symmetric];
    single.extend(modes.map(|mode| Op::Pad { amounts: amounts.clone(), mode }));
    single.extend([Abs, Neg, Sign, Square, Sqrt, Rsqrt, Exp, Log, Sin, Cos, Floor, Ceil, Round].map(Op::Unary));
    single.extend([Logistic, Tanh, Elu, HardSwish, Gelu, GeluTanh, LeakyRelu(0.3), LogicalNot].map(Op::Unary));
    let reductions = [Mean, Sum, Max, Min, Product, Any, All];
    single.extend(reductions.map(|kind| Op::Reduce { kind, axes: vec![1, 3], keep_dims: kind == Sum }));

    let mut paired = Vec::from([Add, Sub, Mul, Div].map(|kind| Op::Binary { kind, activation }));
    paired.extend([Maximum, Minimum, Pow, SquaredDifference, FloorDiv, FloorMod, Atan2, PRelu].map(Op::binary));
    paired.extend([LogicalAnd, LogicalOr].map(Op::binary));
    paired.extend([Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual].map(Op::Compare));
    paired.push(Op::Concat { axis: 2 });

    let mut cases: Vec<_> = single.into_iter().map(|op| (op, vec![image.clone()])).collect();
    cases.extend(paired.into_iter().map(|op| (op, vec![image.clone(); 2])));
    cases.extend([
        (Op::Conv2d { window: DILATED, activation }, vec![image.clone(), data(&[6, 3, 2, 4]), data(&[6])]),
        (Op::DepthwiseConv2d { window: DILATED, activation }, vec![image.clone(), data(&[1, 3, 2, 16]), data(&[16])]),
        (
            Op::TransposeConv { window: SAME, size: [11, 4], activation },
            vec![image.clone(), data(&[5, 3, 2, 8]), data(&[5])],
        ),
        (Op::FullyConnected { activation }, vec![data(&[2, 8]), data(&[3, 8]), data(&[3])]),
        (Op::FullyConnected { activation }, vec![image.clone(), data(&[3, 8]), data(&[3])]),
        (Op::BatchMatMul { transpose_a: false, transpose_b: true }, vec![image.clone(), data(&[6, 5, 8])]),
        (Op::Reshape { shape: vec![] }, vec![data(&[1, 1])]),
        (Op::BroadcastTo { shape: vec![3, 2, 4] }, vec![data(&[2, 1])]),
        (Op::Select, vec![(Some(DType::Bool), vec![4, 1]), image.clone(), data(&[8])]),
        (Op::Gather { axis: 2, batch_dims: 1 }, vec![image.clone(), indices(&[2, 5])]),
        (Op::GatherNd, vec![image.clone(), indices(&[5, 2])]),
        (Op::EmbeddingLookup, vec![indices(&[5]), data(&[7, 4])]),
        (Op::ScatterNd { shape: vec![5, 4] }, vec![indices(&[3, 1]), data(&[3, 4])]),
        (Op::OneHot { depth: 5, axis: 1 }, vec![indices(&[2, 3]), data(&[]), data(&[])]),
    ]);
    cases
}

fn per_tensor(dtype: DType, shape: &[usize], scale: f32, zero_point: i32) -> TensorType {
    TensorType::quantized(dtype, shape, Quantization::per_tensor(scale, zero_point))
}

fn ramp(ty: TensorType) -> Tensor {
    let count = ty.elements() as i64;
    Tensor::from_i64(ty, (0..count).map(|index| index % 15 - 8))
}

/// A model of `op` alone, whose operands are all inputs.
fn single_op(op: &Op, operands: &Operands, element: &TensorType) -> Result<Model> {
    let mut graph = Graph::new();
    let mut inputs = Vec::new();
    for (position, (dtype, shape)) in operands.iter().enumerate() {
        let ty = dtype.map_or_else(|| element.with_shape(&shape[..]), |dtype| TensorType::new(dtype, &shape[..]));
        inputs.push(graph.add_input(&format!("x{position}"), ty)?);
    }
    for (position, output) in graph.add_multi(op.clone(), &inputs)?.into_iter().enumerate() {
        graph.add_output(&format!("y{position}"), output);
    }
    Ok(Model::new(graph))
}

fn read(file: Vec<u8>) -> Result<Model> {
    import(&ModelSource::from_bytes(file), &ImportOptions::default())
}

fn written(model: &Model) -> Vec<u8> {
    export(model, &ExportOptions::default()).unwrap()
}

/// Everything about a graph, in a form that does not depend on how its values are numbered.
fn described(graph: &Graph) -> Vec<String> {
    let mut graph = graph.clone();
    graph.prune().unwrap();
    let value = |id| format!("{:?} {:?}", graph.ty(id), graph.constant(id).map(Tensor::bytes));
    let nodes = graph.nodes().map(|node| format!("{:?} {:?} {:?}", node.op, node.inputs, node.trace));
    nodes.chain(graph.value_ids().map(value)).chain([format!("{:?} {:?}", graph.inputs(), graph.outputs())]).collect()
}

pub(crate) fn assert_survives(model: &Model) {
    assert_eq!(described(&read(written(model)).unwrap().graph), described(&model.graph));
}

#[test]
fn every_op_survives_in_each_type_that_it_takes() {
    let plain = [DType::F32, DType::I32, DType::Bool].map(|dtype| TensorType::new(dtype, []));
    let elements = [&plain[..], &[per_tensor(DType::I8, &[], 0.25, -3), per_tensor(DType::I16, &[], 0.25, 0)]].concat();
    for (op, operands) in every_op() {
        let models = elements.iter().filter_map(|element| single_op(&op, &operands, element).ok());
        assert!(models.inspect(assert_survives).count() > 0, "{op:?} was not tried");
    }
}

/// A dense layer in each scheme, all in one graph.
fn every_scheme() -> Model {
    let mut graph = Graph::new();
    let x = graph.add_input("x", TensorType::f32([1, 64])).unwrap();
    let mut add = |op, inputs: &[_], constants: Vec<TensorType>, ty| {
        let constants: Vec<_> = constants.into_iter().map(|ty| graph.add_constant(ramp(ty))).collect();
        let trace = Trace::new(&format!("layer{}", graph.node_count()), "", Vec::new());
        let output = graph.add_typed_node(op, &[inputs, &constants].concat(), vec![ty], trace).unwrap()[0];
        graph.add_output(&format!("y{}", graph.node_count()), output);
        output
    };
    let by_row = |dtype, shape: &[usize]| {
        TensorType::quantized(dtype, shape, Quantization::symmetric(vec![0.5, 0.25, 2.0], Granularity::Channel(0)))
    };
    let dense = || Op::FullyConnected { activation: Activation::None };
    for (activations, weights, bias) in [(DType::I8, DType::I4, DType::I32), (DType::I16, DType::I8, DType::I64)] {
        let x = add(Op::Quantize, &[x], vec![], per_tensor(activations, &[1, 64], 0.1, 0));
        let parameters = vec![by_row(weights, &[3, 64]), by_row(bias, &[3])];
        let y = add(dense(), &[x], parameters, per_tensor(activations, &[1, 3], 0.7, 0));
        add(Op::Quantize, &[y], vec![], per_tensor(DType::U8, &[1, 3], 0.7, 128));
    }
    let blocks = Quantization::symmetric(vec![0.5, 1.0, 1.5, 2.0, 2.5, 3.0], Granularity::Block(32));
    for weights in [by_row(DType::I8, &[3, 64]), TensorType::quantized(DType::I4, [3, 64], blocks)] {
        add(dense(), &[x], vec![weights, TensorType::f32([3])], TensorType::f32([1, 3]));
    }
    for stored in [by_row(DType::I4, &[3, 5]), TensorType::new(DType::F16, [3, 5])] {
        add(Op::Dequantize, &[], vec![stored], TensorType::f32([3, 5]));
    }
    Model::new(graph)
}

#[test]
fn every_scheme_survives() {
    assert_survives(&every_scheme());
}

#[test]
fn weights_past_the_limit_move_to_offset_buffers() {
    let model = every_scheme();
    let file = export_within(&model, &ExportOptions::default(), 0).unwrap();
    let buffers = tflite::ModelRef::read_as_root(&file).unwrap().buffers().unwrap().unwrap();
    let offsets: Vec<_> = buffers.iter().map(|buffer| buffer.unwrap().offset().unwrap()).filter(|&at| at > 0).collect();
    assert!(offsets.len() > 5 && offsets.iter().all(|offset| offset % 16 == 0), "{offsets:?}");
    assert_eq!(described(&read(file).unwrap().graph), described(&model.graph));
}

#[test]
fn buffers_are_aligned_and_equal_ones_are_stored_once() {
    let file = written(&every_scheme());
    let buffers = tflite::ModelRef::read_as_root(&file).unwrap().buffers().unwrap().unwrap();
    let payloads: Vec<_> = buffers.iter().filter_map(|buffer| buffer.unwrap().data().unwrap()).collect();
    assert!(payloads.iter().all(|data| (data.as_ptr().addr() - file.as_ptr().addr()).is_multiple_of(16)));
    assert_eq!(payloads.iter().filter(|data| data.len() == 3 * 64).count(), 1);
}

#[test]
fn the_interface_survives_outputs_that_nothing_computes() {
    let mut graph = Graph::new();
    let [z, a] = ["z", "a"].map(|name| graph.add_input(name, TensorType::f32([2])).unwrap());
    let (sum, constant) = (graph.binary(Binary::Add, z, a).unwrap(), graph.add_constant(Tensor::scalar(3)));
    for (name, value) in [("second", sum), ("same", sum), ("passed", a), ("fixed", constant)] {
        graph.add_output(name, value);
    }
    graph.set_aliases(vec![None, Some("image".into())], vec![Some("logits".into())]);
    let entries = |name: &str| vec![(name.to_owned(), Bytes::from_static(b"cat\ndog\n"))];
    let (metadata, appended_files) = (entries("TFLITE_METADATA"), entries("labels.txt"));
    let model = Model { signature_key: Some("predict".into()), metadata, appended_files, ..Model::new(graph) };
    assert_survives(&model);
    let again = read(written(&model)).unwrap();
    assert_eq!(again.signature_key, model.signature_key);
    assert_eq!((again.metadata, again.appended_files), (model.metadata, model.appended_files));
}

fn traced() -> Model {
    let frame =
        |file: &str, line, function: &str| Frame { file: file.into(), line, column: 8, function: function.into() };
    let conv = Trace::new("net/conv", "Conv2D", vec![frame("net.py", 12, "block"), frame("train.py", 3, "")]);
    let relu = Trace::new("odd;name@here:", "", Vec::new());
    let mut graph = Graph::new();
    let mut x = graph.add_input("x", TensorType::f32([2])).unwrap();
    for trace in [Trace::merged([&conv, &relu]), Trace::default(), conv] {
        x = graph.add_node(Op::Unary(Unary::Abs), &[x], trace).unwrap()[0];
    }
    graph.add_output("y", x);
    Model::new(graph)
}

#[test]
fn traces_survive_unless_stripped() {
    assert_survives(&traced());
    let stripped = export(&traced(), &ExportOptions { strip_traces: true }).unwrap();
    assert!(!stripped.windows(3).any(|text| text == b"net"));
}

/// The fixture is `traced()` as the first release wrote it, and must never be written again.
#[test]
fn version_1_traces_stay_readable() {
    let file = include_bytes!("../../../testdata/traces-v1.tflite");
    assert_eq!(described(&read(file.to_vec()).unwrap().graph), described(&traced().graph));
}

#[test]
fn a_transient_op_is_refused_with_its_source() {
    let model = single_op(&Op::Unary(Unary::Erf), &vec![(None, vec![2])], &TensorType::f32([])).unwrap();
    let error = export(&model, &ExportOptions::default()).unwrap_err();
    assert_eq!(error.to_string(), "ERF of float32[2] has no TFLite form\n  in erf_0");
}

#[test]
fn damage_to_any_byte_is_an_error_or_a_sound_graph() {
    let mut models = vec![every_scheme(), traced()];
    models.extend(every_op().iter().filter_map(|(op, operands)| single_op(op, operands, &TensorType::f32([])).ok()));
    for (model, file) in models.iter().map(written).enumerate() {
        for position in (model % 11..file.len()).step_by(11) {
            assert!(read(file[..position].to_vec()).is_err());
            let mut damaged = file.clone();
            damaged[position] = [0xff, 0x7f, 0x00, file[position] ^ 1, file[position] ^ 4][position % 5];
            read(damaged).into_iter().for_each(|model| model.graph.verify().unwrap());
        }
    }
}
