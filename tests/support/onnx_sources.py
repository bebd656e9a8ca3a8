"""ONNX sources, with ONNX Runtime's outputs as the expected values."""

import numpy as np

from .source import Source, declared_shape, map_samples, random_samples, scratch

OTHER_DOMAINS = {"ai.onnx.ml": 3, "com.microsoft": 1}


def onnx_graph(body, constants=None, outputs=("y",), opset=21, /, **inputs):
    """A model from nodes in ONNX's text syntax, such as `t = Conv <pads = [1, 1, 1, 1]> (x, w)  y = Relu (t)`.

    `constants` maps names to arrays. Each input is a shape, which gets random float samples, or its array of samples.
    """
    import onnx

    samples = random_samples(inputs)
    domains = {"": opset} | {name: version for name, version in OTHER_DOMAINS.items() if f"{name}." in body}
    opsets = ", ".join(f'"{name}" : {version}' for name, version in domains.items())
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> model () => () {{ {body} }}")
    for name, shape in inputs.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(samples[name].dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, declared_shape(shape)))
    for name, values in (constants or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    inferred = {value.name: value for value in onnx.shape_inference.infer_shapes(model).graph.value_info}
    model.graph.output.extend(inferred.get(name, onnx.ValueInfoProto(name=name)) for name in outputs)
    return onnx_source(model, samples)


def onnx_source(model, samples):
    """Saves and runs a `ModelProto`."""
    import onnxruntime

    path = scratch("model.onnx")
    path.write_bytes(model.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    expected = map_samples(lambda sample: dict(zip(names, session.run(names, sample), strict=True)), samples)
    return Source(path, samples, expected)
