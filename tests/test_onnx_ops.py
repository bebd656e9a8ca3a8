"""Small ONNX models whose padding, sampling or layout is easy to get wrong, judged by ONNX Runtime."""

import itertools

import numpy as np
import pytest

from support import FLOAT_DB, INT8_DB, Source, assert_matches, convert, onnx_graph, refusal, run, sqnr, weights


def ints(*values):
    return np.array(values, np.int64)


def ramp(*shape):
    """One sample, whose elements are all different, and half of them negative."""
    return (np.arange(np.prod(shape)) - np.prod(shape) / 2).astype(np.float32).reshape(1, *shape)


def as_float(source, *flags):
    model = convert(source, "--scheme", "float32", *flags, data=None)
    assert_matches(model, source, FLOAT_DB)
    return model


def check_each(expressions, constants=None, opset=21, **inputs):
    """Checks a model with one output for each expression."""
    names = [f"y{index}" for index in range(len(expressions))]
    body = "\n".join(f"{name} = {expression}" for name, expression in zip(names, expressions, strict=True))
    used = {name: value for name, value in (constants or {}).items() if name in body}
    return as_float(onnx_graph(body, used, names, opset, **inputs))


def test_a_channels_last_classifier_has_no_transpose():
    body = """
        a = Conv <pads = [1, 1, 1, 1]> (x, w)  sum = Add (a, x)  joined = Concat <axis = 1> (sum, a)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (joined)  flat = Flatten (pooled)
        y = Gemm <transB = 1> (flat, dense, bias)"""
    source = onnx_graph(body, {"w": weights(4, 4, 3, 3), "dense": weights(5, 32), "bias": weights(5)}, x=(1, 4, 4, 4))
    model = convert(source, "--scheme", "float32", "--channels-last")
    assert "TRANSPOSE" not in model.ops
    assert_matches(
        model, Source(source.path, {"x": np.moveaxis(source.samples["x"], 2, -1)}, source.expected), FLOAT_DB
    )


@pytest.mark.parametrize(
    "middle",
    [
        "rows = Reshape (a, matrix)  soft = Softmax (rows)  b = Reshape (soft, cube)",
        "b = Softmax <axis = 1> (a)",
        "b = Softmax <axis = 2> (a)",
        "b = Slice (a, starts, ends, axes)",
        "b = Mul (a, vector)",
        "b = Add (a, column)",
        "mean = ReduceMean <keepdims = 0> (a, height)  b = Sub (a, mean)",
        "split = Reshape (a, groups)  mixed = Transpose <perm = [0, 2, 1, 3, 4]> (split)  b = Reshape (mixed, cube)",
        "b = InstanceNormalization (a, vector, vector)",
        "b = GroupNormalization <num_groups = 4> (a, vector, vector)",
        "b = PRelu (a, column)",
    ],
)
def test_axes_of_equal_size_are_not_mixed_up(middle):
    constants = {
        "w": weights(20, 20, 1, 1, scale=0.3),
        "vector": weights(20),
        "column": weights(20, 1, 1),
        "matrix": ints(20, 400),
        "cube": ints(1, 20, 20, 20),
        "groups": ints(1, 4, 5, 20, 20),
        "starts": ints(3, 1),
        "ends": ints(9, 7),
        "axes": ints(2, 3),
        "height": ints(2),
    }
    body = f"a = Conv (x, w)  {middle}  y = Conv (b, w)"
    as_float(onnx_graph(body, {name: value for name, value in constants.items() if name in body}, x=(1, 20, 20, 20)))


@pytest.mark.parametrize(
    ("size", "stride", "pads", "is_same"),
    [(7, 1, 1, True), (8, 1, 1, True), (7, 2, 1, True), (8, 2, 1, False), (8, 2, 0, True), (7, 1, 0, False)],
)
def test_padding_becomes_same_only_where_that_is_equivalent(size, stride, pads, is_same):
    body = f"y = Conv <pads = [{pads}, {pads}, 1, 1], strides = [{stride}, {stride}]> (x, w)"
    model = as_float(onnx_graph(body, {"w": weights(4, 3, 3, 3)}, x=(1, 3, size, size)))
    assert ("PAD" not in model.ops, model.only("CONV_2D").padding == "SAME") == (is_same, is_same)


@pytest.mark.parametrize(
    "pool", ["MaxPool <", "AveragePool <count_include_pad = 0,", "AveragePool <count_include_pad = 1,"]
)
def test_pools_keep_their_shape_and_edge_values(pool):
    paddings = [f"ceil_mode = {ceil}, pads = {pads}" for ceil in (0, 1) for pads in ([0] * 4, [1] * 4, [0, 1, 1, 0])]
    paddings += [f'auto_pad = "{mode}"' for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    cases = itertools.product(paddings, ([2, 2], [3, 3], [3, 2]), ([1, 1], [2, 2]))
    expressions = [
        f"{pool} {padding}, kernel_shape = {size}, strides = {stride}> (x)" for padding, size, stride in cases
    ]
    check_each(expressions, x=ramp(1, 2, 5, 6))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kernel", [3, 4])
def test_transposed_convolutions_keep_their_geometry(kernel, groups):
    geometries = [f"pads = [1, 1, 1, 1], output_padding = [{extra}, {extra}]" for extra in (0, 1)]
    geometries += ['auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"', "dilations = [2, 1]", "output_shape = [11, 9]"]
    expressions = [
        f"ConvTranspose <group = {groups}, strides = [{stride}, {stride}], {geometry}> (x, w, bias)"
        for stride, geometry in itertools.product((2, 3), geometries)
    ]
    check_each(expressions, {"w": weights(4, 3, kernel, kernel), "bias": weights(3 * groups)}, x=(1, 4, 5, 4))


@pytest.mark.parametrize("depth", ["strides = [2, 1, 2]", "dilations = [2, 1, 1]"])
def test_a_volume_is_convolved(depth):
    constants = {"w": weights(4, 2, 3, 2, 3), "bias": weights(4)}
    as_float(onnx_graph(f"y = Conv <pads = [2, 0, 1, 1, 1, 0], {depth}> (x, w, bias)", constants, x=(2, 2, 6, 4, 5)))


@pytest.mark.parametrize(
    ("groups", "kernel", "op"), [(2, (6, 4, 3, 3), "CONV_2D"), (8, (16, 1, 3, 3), "DEPTHWISE_CONV_2D")]
)
def test_groups_stay_one_convolution(groups, kernel, op):
    source = onnx_graph(f"y = Conv <group = {groups}> (x, w)", {"w": weights(*kernel)}, x=(1, 8, 6, 6))
    assert [name for name in as_float(source).ops if name != "TRANSPOSE"] == [op]
    assert_matches(convert(source), source, INT8_DB)


@pytest.mark.parametrize("rank", [1, 3])
def test_sequences_and_volumes_are_convolved_and_pooled(rank):
    geometry = f"strides = {[2, 1, 2][:rank]}, pads = {[1, 0, 1][:rank] + [2, 1, 0][:rank]}"
    kernel = [3, 2, 3][:rank]
    expressions = [f"Conv <{geometry}, dilations = {[2] * rank}> (x, w)"]
    expressions += [f"{pool} <{geometry}, kernel_shape = {kernel}> (x)" for pool in ("MaxPool", "AveragePool")]
    check_each(expressions, {"w": weights(4, 3, *kernel)}, x=(2, 3, *[7, 6, 5][:rank]))


ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
COORDINATES = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")


@pytest.mark.parametrize(("before", "after"), [(3, 7), (7, 3), (4, 1), (4, 8), (8, 4)])
def test_resizes_sample_the_same_points(before, after):
    filters = [f'mode = "nearest", nearest_mode = "{rounding}"' for rounding in ROUNDINGS]
    expressions = [
        f'Resize <{kind}, coordinate_transformation_mode = "{coordinates}"> (x, , , size)'
        for kind, coordinates in itertools.product([*filters, 'mode = "linear"', 'mode = "cubic"'], COORDINATES)
    ]
    check_each(expressions, {"size": ints(1, 2, after, after)}, x=ramp(1, 2, before, before))


@pytest.mark.parametrize(("opset", "op"), [(9, "Upsample"), (10, "Resize")])
def test_early_resizes(opset, op):
    scales = {"scales": np.float32([1, 1, 2, 2.5])}
    check_each([f'{op} <mode = "{mode}"> (x, scales)' for mode in ("nearest", "linear")], scales, opset, x=(1, 2, 3, 4))


def test_a_resize_that_crops_is_refused_by_its_mode():
    body = 'y = Resize <coordinate_transformation_mode = "tf_crop_and_resize"> (x, roi, , size)'
    constants = {"roi": np.float32([0, 0, 0.2, 0.2, 1, 1, 0.8, 0.8]), "size": ints(1, 1, 3, 3)}
    assert "tf_crop_and_resize" in refusal(onnx_graph(body, constants, x=(1, 1, 4, 4)))


def test_the_attributes_of_opset_7():
    expressions = [
        "Clip <min = -0.5, max = 0.25> (x)",
        "Softmax <axis = 1> (x)",
        'Pad <pads = [0, 1, 2, 0, 0, 1], mode = "edge"> (x)',
        "Pad <pads = [0, 1, -1, 0, 0, 1], value = 2.0> (x)",
        "Slice <starts = [1, -3], ends = [1000, -1], axes = [1, 2]> (x)",
        "Unsqueeze <axes = [0, 4]> (x)",
        "ReduceSum <axes = [0, 2], keepdims = 0> (x)",
    ]
    check_each(expressions, None, 7, x=(2, 3, 4))


NUMBERS = {"half": 0.5, "one": 1, "three": 3, "six": 6, "zero": 0, "root": 2**0.5, "cubic": 0.044715, "gain": 0.7978846}


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("GELU", "a = Div (x, root)  b = Erf (a)  c = Add (b, one)  d = Mul (x, c)  y = Mul (d, half)"),
        (
            "GELU",
            """a = Pow (x, three)  b = Mul (a, cubic)  c = Add (x, b)  d = Mul (c, gain)  e = Tanh (d)
            f = Add (e, one)  g = Mul (x, half)  y = Mul (g, f)""",
        ),
        ("HARD_SWISH", "a = Add (x, three)  b = Clip (a, zero, six)  c = Mul (x, b)  y = Div (c, six)"),
        ("HARD_SWISH", "a = HardSigmoid <alpha = 0.16666667> (x)  y = Mul (x, a)"),
        ("PRELU", "a = Relu (x)  b = Abs (x)  c = Sub (x, b)  d = Mul (c, slope)  e = Mul (d, half)  y = Add (a, e)"),
    ],
)
def test_spelled_out_activations_become_the_builtin(op, body):
    constants = {name: np.float32(value) for name, value in (NUMBERS | {"slope": weights(8)}).items() if name in body}
    assert as_float(onnx_graph(body, constants, x=weights(4, 2, 8, scale=3))).ops == [op]


GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(op, attributes="", directions=1, lengths="", **inputs):
    rows, states = 4 * GATES[op], ["h", "c"] if op == "LSTM" else ["h"]
    shapes = {"w": (directions, rows, 5), "r": (directions, rows, 4), "b": (directions, 2 * rows)}
    outputs = ["y", *(f"next_{state}" for state in states)]
    body = f"{', '.join(outputs)} = {op} <hidden_size = 4 {attributes}> (x, w, r, b, {lengths}, {', '.join(states)})"
    constants = {name: weights(*shape, scale=0.5) for name, shape in shapes.items()}
    return onnx_graph(body, constants, outputs, x=(3, 2, 5), **dict.fromkeys(states, (directions, 2, 4)), **inputs)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", ', activations = ["Relu", "Tanh"]'),
        ("GRU", ""),
        ("GRU", ", linear_before_reset = 1"),
        ("LSTM", ""),
    ],
)
@pytest.mark.parametrize("lengths", [{}, {"lengths": "n", "n": np.int32([[3, 1], [2, 3]] * 4)}], ids=["full", "ragged"])
def test_bidirectional_recurrent_layers(op, attributes, lengths):
    as_float(recurrent(op, f', direction = "bidirectional" {attributes}', 2, **lengths))


@pytest.mark.parametrize("op", ["GRU", "LSTM"])
def test_a_recurrent_layer_is_integer_and_can_be_fed_its_own_state(op):
    source = recurrent(op)
    model = convert(source)
    assert set(model.float_ops) <= {"CONCATENATION", "RESHAPE"}  # A float output is joined after it is dequantized.
    kernels = {layer.inputs[1].buffer for graph in model.subgraphs for layer in graph.all("FULLY_CONNECTED")}
    assert sum(len(model.buffers[buffer]) for buffer in kernels) == 4 * GATES[op] * (5 + 4)
    assert_matches(model, source, 25)  # Three steps in a row, of about six roundings each.
    assert model.outputs["next_h"].shape == model.inputs["h"].shape


def test_negative_run_time_indices_count_from_the_end():
    at = np.int64([[[-1, 0], [2, -3]], [[-2, -2], [1, 0]]])
    expressions = ["Gather <axis = 1> (x, at)", "GatherElements <axis = 1> (x, at)", "GatherND (x, at)"]
    check_each(expressions, x=weights(2, 3, 3), at=at)


def test_a_negative_token_id_fails_loudly():
    source = onnx_graph("y = Gather (table, ids)", {"table": weights(9, 4)}, ids=np.int64([[[1, 8, 0]]]))
    with pytest.raises(RuntimeError, match="(?i)gather|embedding"):
        run(as_float(source), {"ids": np.int64([[[1, -1, 0]]])})


def test_the_last_of_several_updates_to_one_place_wins():
    at = np.int64([[[1], [-1], [1]]])
    check_each(
        ["ScatterND (x, at, new)", "ScatterND (x, known, new)"],
        {"known": at[0]},
        x=ramp(4, 2),
        at=at,
        new=ramp(3, 2) + 9,
    )


def reversed_sequences(body, time_axis, batch_axis, constants=None, dtype=np.float32):
    """`body` has `{reverse}` for the op. The eight samples have every length, from none to the whole axis."""
    shape = [0, 0, 4, 2]
    shape[time_axis], shape[batch_axis] = 5, 3
    reverse = f"ReverseSequence <time_axis = {time_axis}, batch_axis = {batch_axis}>"
    x, lengths = (weights(8, *shape) * 20).astype(dtype), np.arange(24, dtype=np.int64).reshape(8, 3) * 5 % 6
    return onnx_graph(body.format(reverse=reverse), constants, x=x, lengths=lengths)


@pytest.mark.parametrize(("time_axis", "batch_axis"), [(0, 1), (1, 0)])
def test_sequences_are_reversed_by_run_time_lengths(time_axis, batch_axis):
    body = "a = MatMul (x, w)  b = {reverse} (a, lengths)  y = MatMul (b, w)"
    source = reversed_sequences(body, time_axis, batch_axis, {"w": np.float32([[1, 0.5], [-0.25, 1]])})
    assert "REVERSE_SEQUENCE" in as_float(source).ops
    model = convert(source)
    assert model.float_ops == ["REVERSE_SEQUENCE"]  # It has no int8 kernel.
    assert_matches(model, source, INT8_DB)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.int32, np.int64, bool])
def test_sequences_of_integers_are_reversed(dtype):
    as_float(reversed_sequences("y = {reverse} (x, lengths)", 0, 1, dtype=dtype))


def test_lengths_from_an_arg_max_leave_the_data_in_int8():
    body = "n = ArgMax <keepdims = 0> (ends)  a = ReverseSequence (x, n)  y = Add (a, x)"
    source = onnx_graph(body, x=(5, 3, 4), ends=np.eye(5, 3, -2, np.float32)[None].repeat(8, 0))
    model = convert(source)
    assert "ADD" not in model.float_ops
    assert_matches(model, source, INT8_DB)


def test_transposes_cross_a_reversal_of_sequences():
    swap = "Transpose <perm = [1, 0, 3, 2]>"
    body = f"a = {swap} (x)  b = ReverseSequence (a, lengths)  y = {swap} (b)"
    source = onnx_graph(body, x=ramp(3, 5, 4, 2), lengths=ints(5, 2, 4)[None])
    assert as_float(source).ops == ["REVERSE_SEQUENCE"]


def test_only_constant_sequence_lengths_convert_for_micro():
    body, x, lengths = "y = ReverseSequence (x, lengths)", ramp(5, 3), ints(5, 2, 4)
    assert "GATHER" in as_float(onnx_graph(body, {"lengths": lengths}, x=x), "--target", "micro").ops
    source = onnx_graph(body, x=x, lengths=lengths[None])
    assert "REVERSE_SEQUENCE" in refusal(source, "--scheme", "float32", "--target", "micro", data=None)


@pytest.mark.parametrize("length", [-1, 6])
def test_a_sequence_length_outside_the_axis_is_refused_in_samples(length):
    source = onnx_graph("y = ReverseSequence (x, lengths)", x=ramp(5, 3), lengths=ints(5, 2, 4)[None])
    samples = {**source.samples, "lengths": ints(5, length, 4)[None]}
    assert f"the sequence length {length} is out of range" in refusal(source, data=samples)


def test_pixel_shuffles_in_both_orders():
    expressions = [f'DepthToSpace <blocksize = 2, mode = "{mode}"> (x)' for mode in ("DCR", "CRD")]
    check_each([*expressions, "SpaceToDepth <blocksize = 2> (x)"], x=(1, 12, 4, 6))


def test_grid_sampling_inside_and_outside_the_image():
    expressions = [
        f'GridSample <mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}> (x, grid)'
        for mode, padding, corners in itertools.product(("linear", "nearest"), ("zeros", "border"), (0, 1))
    ]
    check_each(expressions, x=(2, 3, 4, 5), grid=weights(8, 2, 3, 6, 2))


def test_fourier_transforms():
    constants = {"step": np.int64(3), "window": weights(8), "length": np.int64(32), "axis": np.int64(1)}
    expressions = ["STFT (x, step, window)", "DFT <onesided = 1> (x, length, axis)", "DFT <inverse = 1> (z, , axis)"]
    check_each(expressions, constants, x=(2, 20, 1), z=(2, 8, 3, 2))


def test_a_transformer_layer_runs_in_int8():
    body = """
        normal = LayerNormalization (x, gain)  q = MatMul (normal, wq)  k = MatMul (normal, wk)
        attended = Attention <q_num_heads = 2, kv_num_heads = 2> (q, k, normal)  y = Add (x, attended)"""
    constants = {
        "gain": 1 + weights(16, scale=0.1),
        "wq": weights(16, 16, scale=0.2),
        "wk": weights(16, 16, seed=1) / 5,
    }
    source = onnx_graph(body, constants, ("y",), 23, x=(1, 6, 16))
    as_float(source)
    model = convert(source, "--scheme", "int8")
    assert model.float_ops == []
    assert sqnr(source.expected["y"], run(model, source.samples)["y"]) >= INT8_DB
