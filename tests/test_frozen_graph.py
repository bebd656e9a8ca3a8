"""Frozen graphs: their two encodings, their ends and cuts, source traces, and damage."""

import dataclasses

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    Source,
    assert_close,
    assert_matches,
    convert,
    frozen_graph,
    random_samples,
    refusal,
    run,
    scratch,
    tf,
    weights,
)

FLOAT = ("--scheme", "float32")
INPUT = """node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
                  attr { key: "shape" value { shape { dim { size: 1 } dim { size: 4 } } } } }\n"""


def network(x):
    convolved = tf.nn.conv2d(x, weights(3, 3, 2, 4), 2, "SAME", name="conv")
    hidden = tf.nn.leaky_relu(convolved, name="hidden")
    return tf.matmul(tf.reduce_mean(hidden, [1, 2]), weights(4, 3))


def graph_of(source):
    return tf.compat.v1.GraphDef.FromString(source.path.read_bytes())


def written(content, name="model.pb"):
    path = scratch(name)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def with_graph(source, graph):
    return dataclasses.replace(source, path=written(graph.SerializeToString()))


def node(graph, name):
    return next(node for node in graph.node if node.name == name)


@pytest.fixture(scope="module")
def source():
    return frozen_graph(network, x=(None, 6, 6, 2))


def test_text_with_unknown_fields_gives_the_same_model(source):
    text = "# A comment.\n" + str(graph_of(source)).replace('op: "Conv2D"', 'op: "Conv2D" newer { kind: SOME }')
    assert convert(written(text, "model.pbtxt"), *FLOAT).bytes == convert(source, *FLOAT).bytes


def test_stripped_defaults_are_restored(source):
    with tf.Graph().as_default():
        stripped = tf.compat.v1.train.export_meta_graph(graph_def=graph_of(source), strip_default_attrs=True).graph_def
    assert "alpha" not in node(stripped, "hidden").attr and "data_format" not in node(stripped, "conv").attr
    assert_matches(convert(with_graph(source, stripped), *FLOAT), source, FLOAT_DB)


def test_nodes_may_come_in_any_order(source):
    graph = tf.compat.v1.GraphDef(node=list(graph_of(source).node)[::-1])
    assert_matches(convert(with_graph(source, graph), *FLOAT), source, FLOAT_DB)


def test_channels_first():
    """TensorFlow runs these ops channels-first only on a GPU, so the expected values come from channels-last."""

    def build(x, layout):
        def spatial(height, width):
            return [1, height, width, 1] if layout == "NHWC" else [1, 1, height, width]

        x = tf.nn.conv2d(x, weights(3, 3, 8, 8), spatial(2, 1), "SAME", layout)
        x = tf.nn.bias_add(x, weights(8), layout)
        x = tf.nn.depthwise_conv2d(x, weights(2, 3, 8, 1), spatial(1, 1), "SAME", layout)
        x = tf.nn.max_pool2d(x, spatial(1, 2), spatial(1, 2), "VALID", layout)
        x = tf.nn.depth_to_space(x, 2, layout)
        shape = [1, 8, 16, 3] if layout == "NHWC" else [1, 3, 8, 16]
        return tf.nn.conv2d_transpose(x, weights(3, 3, 3, 2), shape, spatial(1, 2), "SAME", layout)

    source = frozen_graph(
        lambda x: tf.transpose(build(tf.transpose(x, [0, 2, 3, 1]), "NHWC"), [0, 3, 1, 2]), x=(1, 8, 8, 8)
    )
    with tf.Graph().as_default() as graph:
        tf.identity(build(tf.compat.v1.placeholder(tf.float32, (1, 8, 8, 8), "x"), "NCHW"), "y")
    model = convert(with_graph(source, graph.as_graph_def()), *FLOAT)
    assert_matches(model, source, FLOAT_DB)
    assert model.ops.count("TRANSPOSE") == 2


def test_a_convolution_that_tensorflow_fused():
    def build(x):
        return tf.nn.relu6(tf.nn.bias_add(tf.nn.conv2d(x, weights(3, 3, 2, 4), 1, "SAME", name="conv"), weights(4)))

    source = frozen_graph(build, x=(1, 5, 5, 2))
    graph = graph_of(source)
    conv = node(graph, "conv")
    conv.op = "_FusedConv2D"
    conv.input.append(node(graph, "BiasAdd").input[1])
    conv.attr["fused_ops"].list.s.extend([b"BiasAdd", b"Relu6"])
    node(graph, "y").input[0] = "conv"
    assert_matches(convert(with_graph(source, graph), *FLOAT, "--output", "y"), source, FLOAT_DB)


def test_a_short_list_of_values_repeats_its_last():
    constant = """node { name: "c" op: "Const" attr { key: "value" value { tensor {
                  dtype: DT_FLOAT tensor_shape { dim { size: 4 } } float_val: [1, 2] } } } }"""
    model = convert(written(INPUT + constant + 'node { name: "y" op: "Add" input: ["x", "c"] }'), *FLOAT)
    assert run(model, {"x": np.zeros((1, 1, 4), np.float32)})["y"].ravel().tolist() == [1, 2, 2, 2]


def test_half_precision_becomes_float32_with_a_warning():
    source = frozen_graph(lambda x: tf.cast(tf.cast(x, tf.float16) @ weights(4, 3).astype("f2"), tf.float32), x=(1, 4))
    model = convert(source, *FLOAT)
    assert "float16" in model.stderr
    assert_matches(model, source, 55)  # Float16 keeps 11 bits.


def test_ends_are_found_unaided():
    def build(z, unused, a):
        tf.constant(3.0, name="stray")
        tf.debugging.Assert(tf.reduce_all(z < 9), [z])
        return {"second": z - a, "first": z * a}

    model = convert(frozen_graph(build, z=(1, 4), unused=(1,), a=(1, 4)), *FLOAT, data=None)
    assert (list(model.inputs), list(model.outputs)) == (["z", "a"], ["second", "first"])
    assert "choose among them with --output" in model.stderr


def test_a_frozen_function_keeps_the_order_of_its_results():
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    factor = tf.Variable(2.0)
    function = tf.function(lambda x: [x * factor + float(index) for index in range(12)], autograph=False)
    frozen = convert_variables_to_constants_v2(function.get_concrete_function(tf.TensorSpec([1, 4])))
    model = convert(written(frozen.graph.as_graph_def().SerializeToString()), *FLOAT)
    assert list(model.outputs) == [tensor.op.name for tensor in frozen.outputs]


def test_a_cut_takes_its_shape_from_the_graph(source):
    head = convert(source, *FLOAT, "--output", "conv:0", data=None)
    tail = convert(source, *FLOAT, "--input", "conv", data=None)
    assert (list(tail.inputs), tail.inputs["conv"].shape) == (["conv"], (1, 3, 3, 4))
    assert_close(run(tail, run(head, source.samples)), source.expected, FLOAT_DB)


def test_an_input_shape_can_be_changed(source):
    assert convert(source, *FLOAT, "--input", "x=5,9,9,2", data=None).outputs["y"].shape == (5, 3)


def test_unknown_sizes_come_from_the_samples():
    source = frozen_graph(network, x=(None, None, None, 2))
    assert "--input x=1,?,?,2" in refusal(source, *FLOAT, data=None)
    assert convert(source, *FLOAT, data=random_samples({"x": (1, 7, 5, 2)})).inputs["x"].shape == (1, 7, 5, 2)


def test_a_misspelt_end_gets_a_suggestion(source):
    assert "did you mean hidden?" in refusal(source, *FLOAT, "--output", "hiden")


def test_unsupported_ops_are_reported_at_once_with_a_cut_that_works():
    with tf.Graph().as_default() as graph:
        audio = tf.audio.decode_wav(tf.compat.v1.placeholder(tf.string, (), "wav"), 1, 64, name="decoded").audio
        features = tf.math.lgamma(audio, name="features")
        tf.matmul(features, weights(64, 3), transpose_a=True, name="y")
    path = written(graph.as_graph_def(add_shapes=True).SerializeToString())
    message = refusal(path, *FLOAT)
    assert "DecodeWav" in message and "Lgamma" in message
    assert "start the model after them with --input features=64,1" in message
    assert list(convert(path, *FLOAT, "--input", "features=64,1").inputs) == ["features"]


def test_an_unsupported_tail_gets_a_cut_before_it():
    source = frozen_graph(lambda x: tf.math.digamma(tf.nn.relu(x, "scores")), x=(1, 4))
    assert "end the model before it with --output scores" in refusal(source, *FLOAT)


@pytest.fixture
def switches():
    """Makes `cond` and `while_loop` emit TensorFlow 1's nodes."""
    tf.compat.v1.disable_control_flow_v2()
    yield
    tf.compat.v1.enable_control_flow_v2()


@pytest.mark.parametrize("training", [False, True])
def test_a_switch_on_a_constant_folds(switches, training):
    def build(x):
        flag = tf.compat.v1.placeholder_with_default(training, ())
        scale = tf.cond(flag, lambda: tf.constant(2.0), lambda: tf.constant(3.0))
        return tf.cond(flag, lambda: tf.cond(~flag, lambda: tf.math.lgamma(x), lambda: -x), lambda: x * x) * scale

    source = frozen_graph(build, x=(1, 4))
    assert "Merge" in {node.op for node in graph_of(source).node}
    assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


def debug_info(form, key):
    """The stack inner.py:7, called from outer.py:9, for one node."""
    from tensorflow.core.framework.graph_debug_info_pb2 import GraphDebugInfo

    info = GraphDebugInfo(files=["outer.py", "inner.py"])
    inner, outer = GraphDebugInfo.FileLineCol(file_index=1, line=7), GraphDebugInfo.FileLineCol(file_index=0, line=9)
    if form == "old":
        info.traces[key].file_line_cols.extend([inner, outer])
    else:
        info.frames_by_id[0].CopyFrom(outer)
        info.frames_by_id[2**63].CopyFrom(inner)
        info.traces_by_id[0].frame_id.extend([0, 2**63])
        info.name_to_trace_id[key] = 0
    return info


@pytest.mark.parametrize("encode", [str, lambda info: info.SerializeToString()], ids=["text", "binary"])
@pytest.mark.parametrize("form, key", [("old", "conv"), ("old", "conv@"), ("new", "conv@")])
def test_an_error_cites_the_attribute_and_the_stack(source, form, key, encode):
    graph = graph_of(source)
    node(graph, "conv").attr["data_format"].s = b"NDHWC"
    info = written(encode(debug_info(form, key)), "stacks")
    message = refusal(with_graph(source, graph), *FLOAT, "--debug-info", info)
    assert "data_format" in message
    assert "in conv (Conv2D)\n    at inner.py:7\n    called from outer.py:9\n" in message


def test_debug_info_beside_the_graph_is_found():
    path = written(INPUT + 'node { name: "y" op: "Lgamma" input: "x" }', "model.pbtxt")
    path.with_name("model.pbtxt.debug").write_text(str(debug_info("new", "y@")))
    assert "inner.py:7" in refusal(path, *FLOAT)


def plus_constant(tensor):
    constant = (
        f'node {{ name: "c" op: "Const" attr {{ key: "value" value {{ tensor {{ dtype: DT_FLOAT {tensor} }} }} }} }}'
    )
    return constant + 'node { name: "y" op: "Add" input: ["x", "c"] }'


def functions(*bodies):
    """Calls f0, where each of f0, f1, ... has a body that makes `b` of `a`."""
    signature = 'signature {{ name: "f{}" input_arg {{ name: "a" }} output_arg {{ name: "b" }} }}'
    library = "".join(
        f'function {{ {signature.format(index)} {body} ret {{ key: "b" value: "b:b:0" }} }}'
        for index, body in enumerate(bodies)
    )
    return f'node {{ name: "y" op: "f0" input: "x" }} library {{ {library} }}'


def twice(op):
    return f'node_def {{ name: "t" op: "{op}" input: "a" }} node_def {{ name: "b" op: "{op}" input: "t:b:0" }}'


DAMAGE = {
    "has a cycle through": 'node { name: "a" op: "Add" input: ["x", "a"] } node { name: "y" op: "Neg" input: "a" }',
    "its input gone is not in the graph": 'node { name: "y" op: "Add" input: ["x", "gone"] }',
    "its input x:-1 is not in the graph": 'node { name: "y" op: "Add" input: ["x", "x:-1"] }',
    "two nodes are named x": 'node { name: "x" op: "Neg" input: "x" }',
    "it needs 2 inputs": 'node { name: "y" op: "MatMul" input: "x" }',
    "attribute alpha": 'node { name: "y" op: "LeakyRelu" input: "x" attr { key: "alpha" value { s: "big" } } }',
    "not frozen": 'node { name: "w" op: "VariableV2" } node { name: "y" op: "Add" input: ["x", "w"] }',
    "negative size": plus_constant("tensor_shape { dim { size: -4 } }"),
    "elements": plus_constant("tensor_shape { dim { size: 4294967296 } dim { size: 4294967296 } }"),
    "repeat values": plus_constant("tensor_shape { dim { size: 2000000000 } } float_val: [1, 2]"),
    "needs 16 bytes": plus_constant('tensor_shape { dim { size: 4 } } tensor_content: "abc"'),
    "line 3: the text ends too soon": 'node { name: "y"',
    "calls itself": functions(twice("f0")),
    "expand to over": functions(*(twice(f"f{depth + 1}") for depth in range(40)), twice("Identity")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cause):
    assert cause in refusal(written(INPUT + DAMAGE[cause], "model.pbtxt"), *FLOAT)


def test_a_truncated_graph_is_named(source):
    content = source.path.read_bytes()
    assert "truncated" in refusal(written(content[: len(content) // 2]), *FLOAT)


def test_a_long_chain_overflows_no_stack():
    chain = "".join(f'node {{ name: "n{at + 1}" op: "Identity" input: "n{at}" }}\n' for at in range(50_000))
    path = written(INPUT + 'node { name: "n0" op: "Neg" input: "x" }' + chain, "model.pbtxt")
    samples = random_samples({"x": (1, 4)})
    assert_matches(convert(path, *FLOAT), Source(path, samples, {"n50000": -samples["x"]}), FLOAT_DB)


def test_a_learned_scale_needs_no_samples():
    def build(x):
        x = tf.quantization.fake_quant_with_min_max_args(x, -1.0, 1.0)
        kernel = tf.quantization.fake_quant_with_min_max_vars_per_channel(
            weights(3, 3, 2, 2), [-2.0, -3.0], [2.0, 3.0], narrow_range=True
        )
        return tf.quantization.fake_quant_with_min_max_args(tf.nn.conv2d(x, kernel, 1, "SAME"), -6.0, 9.0)

    source = frozen_graph(build, x=(1, 5, 5, 2))
    model = convert(source, data=None)
    x, kernel, _ = model.only("CONV_2D").inputs
    # In exact arithmetic the zero point would be 0. TensorFlow's float32 puts it one level lower.
    assert (x.scales[0], x.zero_points[0]) == (np.float32(2) / np.float32(255), -1)
    assert kernel.scales.tolist() == (np.float32([4, 6]) / np.float32(254)).tolist()
    assert_matches(model, source, 50)  # At most a rare tie rounds the other way.
