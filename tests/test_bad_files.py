"""Damaged and hostile files. Each format's own tests name its kinds of damage; `test_command_line.py` has files that
are no model, a full disk and Ctrl-C."""

import resource

import numpy as np
import onnx
import pytest

import damage
import small_models
from support import (
    BINARY,
    INT8_DB,
    REPOSITORY,
    XNNPACK,
    assert_matches,
    convert,
    onnx_graph,
    quantize,
    refusal,
    save_samples,
    scratch,
    tf,
    weights,
)

FLOAT = ("--scheme", "float32")
COPIES = 42


@pytest.fixture(scope="module")
def trial():
    with damage.Runtime() as runtime:
        yield damage.Trial(BINARY, runtime)


@pytest.mark.parametrize(
    "write",
    [small_models.write_tensorflow, small_models.write_keras, small_models.write_onnx, small_models.write_pytorch],
)
def test_damaged_copies_convert_or_are_refused(trial, write, tmp_path):
    for model in write(tmp_path):
        tally = trial.run(model, range(COPIES))
        assert not tally.faults, model
        assert tally.outcomes["refused"]


def test_the_trial_notices_an_output_that_does_not_load(trial):
    path = convert(REPOSITORY / "testdata/fashion.pb", *FLOAT).path
    assert trial.runtime.fault(path) is None
    path.write_bytes(path.read_bytes()[:1000])
    assert "LiteRT" in trial.runtime.fault(path)


def test_a_model_that_one_size_blows_up_is_not_run():
    source = onnx_graph("y = Pad (x, margins)", {"margins": np.int64([0, 0, 1, 1])}, x=(4, 4))
    model = onnx.load(source.path)
    model.graph.initializer[0].raw_data = np.int64([0, 0, 1, 1 << 26]).tobytes()
    onnx.save(model, source.path)
    message = refusal(source)
    assert f"an axis of {4 + (1 << 26)}, out of all proportion" in message
    assert f"the limit for this model is {64 << 20} bytes" in message


TOKENS = np.random.default_rng(0).integers(0, 16, (2, 1, 2048))
LARGE_BY_NATURE = {
    "attention": (
        """e = Gather (table, x)  q = Reshape (e, heads)  k = Transpose <perm = [0, 2, 1]> (q)  scores = MatMul (q, k)
        shares = Softmax (scores)  y = MatMul (shares, q)""",
        {"table": weights(16, 16, scale=0.5), "heads": np.int64([8, 2048, 2])},
        TOKENS,
    ),
    "one-hot": (
        "hot = OneHot (x, depth, values)  y = ReduceMax (hot, rows)",
        {"depth": np.int64(10_000), "values": np.float32([0, 1]), "rows": np.int64([1])},
        TOKENS,
    ),
    "generator": (
        "small = Resize (x, , scales)  large = Resize (small, , scales)  y = GlobalMaxPool (large)",
        {"scales": np.float32([1, 1, 16, 16])},
        weights(2, 1, 20, 4, 4),
    ),
}


@pytest.mark.parametrize("name", LARGE_BY_NATURE)
def test_a_model_that_is_large_by_its_nature_is_run(name):
    body, constants, x = LARGE_BY_NATURE[name]
    source = onnx_graph(body, constants, x=x)
    assert_matches(convert(source, "--effort", "fast"), source, INT8_DB, [XNNPACK])


def test_a_model_that_the_memory_cannot_hold_is_refused():
    path = unrun_graph(lambda x: tf.reduce_max(x[:, None] * x, 1), (40_000,))
    data = save_samples({"x": weights(2, 40_000)})

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (damage.MEMORY_BYTES, damage.MEMORY_BYTES))

    process = quantize(path, "--data", data, "-o", scratch("out.tflite"), "--threads", "1", status=1, preexec_fn=cap)
    assert "takes 11.9 GiB of memory" in process.stderr


def unrun_graph(function, shape):
    path = scratch("model.pb")
    graph = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape)).graph
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def onnx_loop(trips, body):
    path = scratch("model.onnx")
    text = f"""<ir_version: 10, opset_import: ["" : 21]> model (float[4] x) => (float[4] y)
        <int64 trips = {{{trips}}}, int64 one = {{1}}, int64 many = {{1000000}}> {{
            y = Loop (trips, , x) <body = step (int64 i, bool go, float[4] h) => (bool on, float[4] next) {{
                on = Identity (go)  {body}
            }}>
        }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def test_an_endless_loop_is_refused_before_its_body_is_read():
    assert f"{2**40} steps, and the limit is {2**20}" in refusal(onnx_loop(2**40, "next = Tanh (ghost)"), *FLOAT)


def test_an_onnx_loop_pays_for_the_constants_that_it_makes():
    body = "all = Range (i, many, one)  first = Gather (all, one)  real = Cast <to = 1> (first)  next = Add (h, real)"
    assert "expand to more than" in refusal(onnx_loop(4000, body), *FLOAT)


def test_a_tensorflow_loop_pays_for_the_constants_that_it_makes():
    def looping(x):
        def step(i, h):
            return i + 1, h + tf.cast(tf.range(i, 1_000_000, dtype=tf.int64)[1], tf.float32)

        return tf.while_loop(lambda i, _: i < 4000, step, (tf.constant(0, tf.int64), x))[1]

    assert "expand to over" in refusal(unrun_graph(looping, (4,)), *FLOAT)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("flags", [("--scheme", "dynamic"), ("--scheme", "weight-only", "--weight-bits", "4")])
def test_a_weight_that_is_not_finite_is_not_rounded(value, flags):
    matrix = weights(64, 32)
    matrix[3, 5] = value
    source = onnx_graph("y = MatMul (x, w)", {"w": matrix}, x=(1, 64))
    assert "infinite or NaN" in refusal(source, *flags, data=None)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda x: tf.nn.conv2d(x, weights(2, 2, 3, 3), 1, "SAME", dilations=40_000), "at most 32767, not 40000"),
        (lambda x: tf.nn.avg_pool2d(x, (32_767, 2), 1, "SAME"), "by 32759 pixels; the limit is 4096"),
    ],
)
def test_a_window_that_the_runtime_cannot_hold_is_refused(layer, cause):
    assert cause in refusal(unrun_graph(layer, (1, 8, 8, 3)), *FLOAT)
