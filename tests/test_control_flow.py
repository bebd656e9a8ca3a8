"""Loops and branches that are no recurrent layers."""

import contextlib

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    MICRO,
    assert_close,
    assert_matches,
    convert,
    float_tflite,
    frozen_graph,
    onnx_graph,
    random_samples,
    refusal,
    run,
    saved_model,
    scratch,
    tf,
    vela,
    weights,
)

A, B = weights(6, 6, seed=1, scale=0.4), weights(6, 6, seed=2, scale=0.4)
ROWS = random_samples({"x": (1, 6)}, 40)["x"]
COUNTS = (np.arange(40, dtype=np.int32) * 3 % 7).reshape(40)


def branch(x):
    return tf.cond(x[0, 0] > 0, lambda: tf.tanh(x @ A), lambda: tf.nn.relu(x @ B))


def open_loop(x, n):
    return tf.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, tf.tanh(h @ A + x)), (0, x))[1]


def nested(x):
    def inner(h):
        return tf.while_loop(lambda j, g: j < 5, lambda j, g: (j + 1, tf.tanh(g @ B + h)), (0, h))[1]

    step = lambda i, h: (i + 1, tf.cond(i % 2 > 0, lambda: inner(h), lambda: tf.tanh(h @ A + x)))  # noqa: E731
    return tf.while_loop(lambda i, h: i < 9, step, (0, x))[1]


def swapping(x):
    return tf.while_loop(lambda i, a, b: i < 11, lambda i, a, b: (i + 1, b, tf.tanh(a @ A + b)), (0, x, x * 0.5))[1]


def indexing(x):
    return tf.while_loop(lambda t, h: t < 6, lambda t, h: (t + 1, tf.tanh(h @ A + x[:, -1 - t])), (0, x))[1]


def scanning(x):
    return tf.scan(lambda h, row: tf.tanh(h @ A + row), tf.tile(x[None], [9, 1, 1]) * weights(9, 1, 6), reverse=True)


def cases(x, n):
    return tf.switch_case(n, [lambda: x @ A, lambda: x @ B, lambda: tf.tanh(x)])


def constant_side(x):
    return tf.cond(x[0, 0] > 0, lambda: tf.tanh(x @ A), lambda: tf.constant(B[:1])) + x


def constant_next(x):
    step = lambda i, h, c: (i + 1, tf.tanh(h @ A + c), tf.constant(B[:1]))  # noqa: E731
    return tf.while_loop(lambda i, *_: i < 9, step, (0, x, x))[1] + x


MODELS = {
    "constant side": (constant_side, "IF"),
    "constant next": (constant_next, "WHILE"),
    "branch": (branch, "IF"),
    "open loop": (open_loop, "WHILE"),
    "nested": (nested, "WHILE"),
    "swapping": (swapping, "WHILE"),
    "indexing": (indexing, "WHILE"),
    "scanning": (scanning, "WHILE"),
    "cases": (cases, "IF"),
}


@contextlib.contextmanager
def tensorflow_1():
    tf.compat.v1.disable_control_flow_v2()
    try:
        yield
    finally:
        tf.compat.v1.enable_control_flow_v2()


def with_frames(build, **inputs):
    with tensorflow_1():
        return frozen_graph(build, **inputs)


@pytest.mark.parametrize("make", [saved_model, frozen_graph, with_frames, float_tflite])
@pytest.mark.parametrize("name", MODELS)
def test_a_loop_or_a_branch_stays_one(name, make):
    build, op = MODELS[name]
    if name == "cases" and make is float_tflite:
        build = lambda x, n: tf.cond(n > 1, lambda: x @ A, lambda: x)  # noqa: E731
    source = make(build, x=ROWS, **({"n": COUNTS} if name in ("open loop", "cases") else {}))
    model = convert(source, "--scheme", "float32")
    assert op in model.ops
    assert_matches(model, source, FLOAT_DB)
    assert_matches(convert(source, "--scheme", "int8"), source, 22)
    assert_matches(convert(source, "--scheme", "int8", "--target", "micro"), source, 22, [MICRO])


def test_a_scan_from_its_first_row_is_unrolled_where_rows_cannot_be_stacked():
    source = saved_model(lambda x: tf.scan(lambda h, row: tf.tanh(h @ A + row), x), x=(9, 1, 6))
    assert_matches(convert(source, "--runtime-version", "2.8"), source, 25)
    assert vela(convert(source, "--target", "ethos-u55", "--io", "int8"), "ethos-u55") == 0


def test_an_onnx_loop_that_gathers_by_its_counter_stays_a_loop_on_a_microcontroller():
    body = """y = Loop <body = step (int64 i, bool again, float[1, 6] h) => (bool on, float[1, 6] next) {
        row = Gather (x, i)  p = MatMul (h, a)  s = Add (p, row)  next = Tanh (s)  on = Identity (again)
    }> (nine, yes, first)"""
    source = onnx_graph(body, ONNX_CONSTANTS | {"first": weights(1, 6)}, x=(9, 1, 6))
    model = convert(source, "--scheme", "float32", "--target", "micro")
    assert "WHILE" in model.ops
    assert_matches(model, source, FLOAT_DB, [MICRO])


def test_a_loop_whose_counter_decides_a_shape_is_unrolled():
    def growing(x):
        shapes = (tf.TensorShape([]), tf.TensorShape([1, None]))
        return tf.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, tf.concat([h, x @ A], 1)), (0, x), shapes)[1]

    source = saved_model(growing, x=ROWS)
    model = convert(source, "--scheme", "float32")
    assert "WHILE" not in model.ops
    assert_matches(model, source, FLOAT_DB)


LOOP = """y = Loop <body = step (int64 i, bool again, float[1, 6] h) => (bool on, float[1, 6] next) {{
    p = MatMul (h, a)  s = Add (p, x)  next = Tanh (s)  {on}
}}> ({trips}, yes, x)"""
ONNX_CONSTANTS = {"a": A, "b": B, "yes": np.array(True), "nine": np.array(9), "half": np.float32(0.3)}


@pytest.mark.parametrize(
    ("trips", "on"),
    [
        ("nine", "on = Identity (again)"),
        ("n", "on = Identity (again)"),
        ("nine", "top = ReduceMean <keepdims = 0> (next)  on = Less (top, half)"),
    ],
)
def test_an_onnx_loop_ends_by_its_trip_count_or_its_condition(trips, on):
    source = onnx_graph(LOOP.format(trips=trips, on=on), ONNX_CONSTANTS, x=ROWS, n=COUNTS.astype(np.int64))
    model = convert(source, "--scheme", "float32")
    assert "WHILE" in model.ops
    assert_matches(model, source, FLOAT_DB)


def test_an_onnx_scan_stacks_its_rows_along_any_axis():
    body = """last, y = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [1], scan_output_directions = [1],
        body = step (float[1, 6] h, float[1, 6] row) => (float[1, 6] next, float[1, 6] out) {
            p = MatMul (h, a)  s = Add (p, row)  next = Tanh (s)  out = MatMul (next, b)
        }> (first, x)"""
    source = onnx_graph(body, ONNX_CONSTANTS | {"first": weights(1, 6)}, ("last", "y"), x=(1, 10, 6))
    model = convert(source, "--scheme", "float32")
    assert "WHILE" in model.ops
    assert_matches(model, source, FLOAT_DB)


def test_a_loop_that_never_ends_on_a_sample_is_stopped():
    source = saved_model(open_loop, x=ROWS, n=COUNTS)
    message = refusal(source, data={"x": ROWS, "n": COUNTS + 2**30})
    assert "a loop has not ended after 65536 steps" in message


def test_a_loop_of_too_many_steps_converts_without_being_followed():
    function = tf.function(lambda x: {"y": tf.while_loop(lambda i, _: i < 10**9, lambda i, h: (i + 1, -h), (0, x))[1]})
    tf.saved_model.save(tf.Module(), str(path := scratch("model")), function.get_concrete_function(tf.TensorSpec([4])))
    model = convert(path, "--scheme", "float32")
    assert "WHILE" in model.ops
    assert "the rewritten model was not checked" in model.stderr


def by_rate(rates):
    body = """wide = Equal (rate, sixteen)
        z = If <then_branch = high () => (float[1, 6] p) { p = MatMul (x, a) },
                else_branch = low () => (float[1, 6] q) { big = Mul (x, hundred)  q = MatMul (big, b) }> (wide)
        y = MatMul (z, a)"""
    constants = ONNX_CONSTANTS | {"sixteen": np.array(16000), "hundred": np.float32(100)}
    return onnx_graph(body, constants, x=ROWS, rate=np.resize(rates, 40))


def test_a_branch_that_no_sample_takes_stays_in_float_with_all_after_it():
    both, one = by_rate([16000, 8000]), by_rate([16000])
    model = convert(one)
    assert "no sample takes one side" in model.stderr
    assert_matches(model, one, 35)
    assert_matches(model, both, 60)
    assert "no sample takes one side" in refusal(one, "--io", "int8")


def test_a_value_folds_the_branch_that_it_decides():
    source = by_rate([8000])
    model = convert(source, "--value", "rate=8000", "--scheme", "float32")
    assert "IF" not in model.ops
    assert_close(run(model, {"x": ROWS}), source.expected, FLOAT_DB)


@pytest.mark.parametrize(
    ("value", "cause"),
    [("speed=1", "no such input"), ("rate=0.5", "cannot hold"), ("x=1,2", "gives 2 numbers for input x")],
)
def test_a_value_must_fit_an_input(value, cause):
    assert cause in refusal(by_rate([8000]), "--value", value)


def test_a_variable_that_a_branch_or_a_loop_assigns_is_kept():
    total, calls = tf.Variable(tf.ones([1, 6])), tf.Variable(0)

    def build(x):
        calls.assign_add(1)
        tf.cond(x[0, 0] > 0, lambda: total.assign(total * 0.5 + x), lambda: total.read_value())
        tf.while_loop(lambda i: i < 8, lambda i: (i + 1 + 0 * tf.size(total.assign(tf.tanh(total @ A + x))),), (0,))
        return {"y": total + 0, "count": calls + 0}

    source = saved_model(build, [total, calls], x=ROWS)
    assert source.expected["count"].tolist() == list(range(1, 41))
    assert_matches(convert(source, "--scheme", "float32"), source, FLOAT_DB)
    assert_matches(convert(source, "--scheme", "int8"), source, 22)
