//! Export followed by import is the identity. The runtimes' view of our files is tested in `tests/`.

use planus::ReadAsRoot;
use quantize_graph::*;
use quantize_op_examples::{Example, described, examples};

use super::*;
use crate::{ImportOptions, ModelSource, import};

fn per_tensor(dtype: DType, shape: &[usize], scale: f32, zero_point: i32) -> TensorType {
    TensorType::quantized(dtype, shape, Quantization::per_tensor(scale, zero_point))
}

fn ramp(ty: TensorType) -> Tensor {
    let count = ty.elements() as i64;
    Tensor::from_i64(ty, (0..count).map(|index| index % 15 - 8))
}

fn read(file: Vec<u8>) -> Result<Module> {
    import(&ModelSource::from_bytes(file), &ImportOptions::default())
}

fn written(model: &Module) -> Vec<u8> {
    export(std::slice::from_ref(model), &ExportOptions::default()).unwrap()
}

fn assert_survives(model: &Module) {
    assert_eq!(described(&read(written(model)).unwrap().graph), described(&model.graph));
}

/// A dense layer in each scheme, all in one graph.
fn every_scheme() -> Module {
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
    Module::new(graph)
}

#[test]
fn every_scheme_survives() {
    assert_survives(&every_scheme());
}

#[test]
fn weights_past_the_limit_move_to_offset_buffers() {
    let model = every_scheme();
    let file = export_within(std::slice::from_ref(&model), &ExportOptions::default(), 0).unwrap();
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
    let model = Module { signature_key: Some("predict".into()), metadata, appended_files, ..Module::new(graph) };
    assert_survives(&model);
    let again = read(written(&model)).unwrap();
    assert_eq!(again.signature_key, model.signature_key);
    assert_eq!((again.metadata, again.appended_files), (model.metadata, model.appended_files));
}

fn traced() -> Module {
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
    Module::new(graph)
}

#[test]
fn traces_survive_unless_stripped() {
    assert_survives(&traced());
    let stripped = export(&[traced()], &ExportOptions { strip_traces: true }).unwrap();
    assert!(!stripped.windows(3).any(|text| text == b"net"));
}

/// The fixture is `traced()` as the first release wrote it, and must never be written again.
#[test]
fn version_1_traces_stay_readable() {
    let file = include_bytes!("../../../../testdata/traces-v1.tflite");
    assert_eq!(described(&read(file.to_vec()).unwrap().graph), described(&traced().graph));
}

#[test]
fn a_transient_op_is_refused_with_its_source() {
    let model = Module::new(Example::on(Op::Unary(Unary::Erf), &[2]).case(DType::F32).unwrap().graph);
    let error = export(&[model], &ExportOptions::default()).unwrap_err();
    assert_eq!(error.to_string(), "ERF of float32[2] has no TFLite form\n  in erf_0");
}

#[test]
fn damage_to_any_byte_is_an_error_or_a_sound_graph() {
    let mut models = vec![every_scheme(), traced()];
    models.extend(examples().iter().filter_map(|example| Some(Module::new(example.case(DType::F32).ok()?.graph))));
    for (model, file) in models.iter().map(written).enumerate() {
        for position in (model % 11..file.len()).step_by(11) {
            assert!(read(file[..position].to_vec()).is_err());
            let mut damaged = file.clone();
            damaged[position] = [0xff, 0x7f, 0x00, file[position] ^ 1, file[position] ^ 4][position % 5];
            read(damaged).into_iter().for_each(|model| model.graph.verify().unwrap());
        }
    }
}
