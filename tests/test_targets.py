"""A model either runs on its target, as the real runtime and Vela confirm, or the conversion says why not."""

import json
import re
import subprocess

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    INT8_DB,
    LITERT,
    MICRO,
    REFERENCE,
    assert_close,
    assert_matches,
    convert,
    frozen_graph,
    micro_arena,
    micro_loads,
    onnx_graph,
    quantize,
    refusal,
    run,
    scratch,
    tf,
    vela,
    weights,
)

IMAGE = (1, 12, 12, 8)
NPUS = ["ethos-u55", "ethos-u85"]
FAST = ("--effort", "fast")


def conv(x, filters=8, kernel=3, stride=1, padding="SAME", groups=1, **options):
    depth = x.shape[-1] // groups
    kernels = weights(kernel, kernel, depth, filters, scale=(kernel * kernel * depth) ** -0.5)
    return tf.nn.conv2d(x, kernels, stride, padding, **options) + weights(filters, scale=0.1)


def depthwise(x, stride=1):
    return tf.nn.depthwise_conv2d(x, weights(3, 3, x.shape[-1], 1, scale=0.4), (1, stride, stride, 1), "SAME")


def transposed(x, stride, size, padding="SAME"):
    return tf.nn.conv2d_transpose(x, weights(4, 3, 8, x.shape[-1], scale=0.2), (1, *size, 8), stride, padding)


def dense(x, units=10):
    x = tf.reshape(x, (1, -1))
    return x @ weights(x.shape[1], units, scale=x.shape[1] ** -0.5) + weights(units, scale=0.1)


def side_by_side(layers):
    """One model with an output for each layer, since starting Vela takes longer than compiling."""
    return frozen_graph(lambda x: {f"{name}_out": layer(x) for name, layer in layers.items()}, x=IMAGE)


MICRO_LACKS = {
    "gelu": lambda x: tf.nn.gelu(4 * x),
    "gelu_tanh": lambda x: tf.nn.gelu(7 * x, approximate=True),
    "tile": lambda x: tf.tile(x, (1, 2, 1, 3)),
    "groups": lambda x: conv(x, groups=2),
    "many_parts": lambda x: tf.concat([x * (1 + part / 64) for part in range(23)], 2),
    "clip": lambda x: tf.clip_by_value(tf.nn.leaky_relu(2 * x, 0.9), -1, 1),
    "cube": lambda x: x**3,
    "deep_slice": lambda x: tf.reshape(x, (2, 6, 3, 4, 8))[:, ::2, 1:, :, ::3],
    "deep_transpose": lambda x: tf.transpose(tf.reshape(x, (2, 6, 3, 4, 2, 4))),
    "gather": lambda x: tf.gather(x, np.int64([3, 0, 3]), axis=2),
}


@pytest.mark.parametrize(("scheme", "min_db"), [("float32", 85), ("int8", 25), ("int16x8", 38)])
def test_what_micro_lacks_is_rewritten(scheme, min_db):
    source = side_by_side(MICRO_LACKS)
    model = convert(source, "--target", "micro", "--scheme", scheme, *FAST)
    assert scheme != "int8" or not model.float_ops
    assert_matches(model, source, min_db, [MICRO, *LITERT])


def test_micro_gets_indices_and_booleans_that_it_can_compute():
    def build(x):
        best = tf.argmax(x, 3)
        hot = tf.one_hot(tf.argmin(x, 1, tf.int32), 12)
        return {
            "best": best,
            "picked": tf.gather(weights(8, 2), best),
            "hot": hot,
            "signs": tf.sign(x),
            "some": tf.reduce_any(x > 0.9, 3),
        }

    source = frozen_graph(build, x=IMAGE)
    model = convert(source, "--target", "micro", "--scheme", "float32")
    assert model.outputs["best"].type == "int32" and "these outputs are int32\n  best" in model.stderr
    assert_matches(model, source, FLOAT_DB, [MICRO])


@pytest.mark.parametrize("flags", [("--weight-bits", "4"), ("--scheme", "weight-only", "--per-tensor")])
def test_micro_agrees_with_litert_on_narrow_weights(flags):
    source = frozen_graph(lambda x: dense(depthwise(conv(x))), x=IMAGE)
    model = convert(source, "--target", "micro", *flags, *FAST)
    assert_close(run(model, source.samples, MICRO), run(model, source.samples, REFERENCE), 40)


def test_an_op_that_micro_lacks_is_refused_with_its_layer():
    source = frozen_graph(lambda x: tf.nn.local_response_normalization(conv(x), name="contrast"), x=IMAGE)
    message = refusal(source, "--target", "micro", *FAST)
    assert "LOCAL_RESPONSE_NORMALIZATION  contrast" in message and "--output" in message


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--target micro --scheme dynamic", "--scheme int8"),
        ("--target micro --scheme float16", "--scheme int8"),
        ("--target micro --scheme weight-only", "--per-tensor"),
        ("--target ethos-u55 --weight-bits 4", "leave out --weight-bits"),
        ("--target ethos-u85 --scheme float32", "--scheme int8"),
        ("--runtime-version new", "--runtime-version 2.13"),
    ],
)
def test_options_that_the_target_rules_out_are_refused(flags, remedy):
    source = frozen_graph(dense, x=(1, 4))
    assert remedy in refusal(source, *flags.split(), status=2)


def test_a_recipe_cannot_slip_a_hybrid_layer_past_micro():
    recipe = scratch("recipe.json")
    recipe.write_text(json.dumps({"version": 1, "rules": [{"op": "FULLY_CONNECTED", "precision": "dynamic"}]}))
    message = refusal(frozen_graph(dense, x=IMAGE), "--target", "micro", "--recipe", recipe, *FAST)
    assert "no integer weights with float activations" in message


VELA_LACKS = {
    "long_stride": lambda x: conv(x, kernel=5, stride=4),
    "long_depthwise": lambda x: depthwise(x, 4),
    "prime_depthwise": lambda x: depthwise(x, 5),
    "long_max_pool": lambda x: tf.nn.max_pool2d(x - 2, 5, 4, "SAME"),
    "wide_average": lambda x: tf.nn.avg_pool2d(x + 1, (9, 10), 2, "SAME"),
    "triple": lambda x: transposed(x, 3, (36, 36)),
    "uneven": lambda x: transposed(x, 2, (23, 24)),
    "padded_output": lambda x: transposed(x, (3, 1), (39, 14), "VALID"),
    "gaps": lambda x: tf.nn.conv2d_transpose(x, weights(1, 1, 8, 8, scale=0.3), (1, 23, 23, 8), 2, "VALID"),
    "to_space": lambda x: tf.nn.depth_to_space(x, 2),
    "to_depth": lambda x: tf.nn.space_to_depth(x, 3),
    "enlarged": lambda x: tf.image.resize(x, (36, 24), "nearest"),
    "broadcast": lambda x: tf.broadcast_to(x[:, :1], IMAGE),
    "channel_mean": lambda x: tf.reduce_mean(x, 3),
    "groups": lambda x: conv(x, groups=2),
}


@pytest.mark.parametrize("target", NPUS)
def test_what_vela_would_leave_on_the_cpu_is_rewritten(target):
    source = side_by_side(VELA_LACKS)
    model = convert(source, "--target", target, *FAST)
    assert {tensor.type for tensor in [*model.inputs.values(), *model.outputs.values()]} == {"int8"}
    assert "on the CPU" not in model.stderr and vela(model, target) == 0
    assert_matches(model, source, INT8_DB)


@pytest.mark.parametrize("target", NPUS)
def test_the_npu_keeps_ops_that_only_micro_lacks(target):
    source = side_by_side(
        {"gelu": tf.nn.gelu, "exp": tf.exp, "log": lambda x: tf.math.log(x + 2), "tile": MICRO_LACKS["tile"]}
    )
    model = convert(source, "--target", target, *FAST)
    assert {"GELU", "EXP", "LOG", "TILE"} <= set(model.ops) and vela(model, target) == 0
    assert_matches(model, source, INT8_DB)


def test_an_op_that_leaves_the_npu_is_named_with_its_rule():
    def build(x):
        return conv(tf.compat.v1.image.resize_bilinear(conv(x), (17, 17), name="stretch"))

    source = frozen_graph(build, x=IMAGE)
    model = convert(source, "--target", "ethos-u55", *FAST)
    assert "RESIZE_BILINEAR  stretch  a resize must be by 2, 4 or 8" in model.stderr
    assert re.findall(r"resolver\.(\w+)", model.stdout) == ["AddEthosU", "AddResizeBilinear"]
    assert vela(model, "ethos-u55") == 1
    assert_matches(model, source, 25, [MICRO])


@pytest.mark.parametrize(
    ("build", "shape", "method"),
    [
        (lambda x: tf.nn.depth_to_space(conv(x, 4, 1), 2), (1, 240, 320, 4), "AddTranspose"),
        (lambda x: x @ np.sign(weights(70_000, 2)), (1, 70_000), "AddFullyConnected"),
    ],
)
def test_what_is_too_large_for_a_u55_is_in_the_resolver(build, shape, method):
    model = convert(frozen_graph(build, x=shape), "--target", "ethos-u55", *FAST)
    assert vela(model, "ethos-u55") == 1 and "1 op will run on the CPU" in model.stderr and method in model.stdout


@pytest.mark.parametrize("target", NPUS)
def test_a_reshape_to_a_scalar_is_in_the_resolver(target):
    source = onnx_graph("y = MatMul (x, w)", {"w": weights(16)}, x=(16,))
    model = convert(source, "--target", target, *FAST)
    assert vela(model, target) == 1 and "AddReshape" in model.stdout


def test_an_int16_gather_that_a_u85_lacks_takes_another_type():
    source = frozen_graph(lambda x: tf.gather(x, [3, 0, 3], axis=1), x=(1, 6, 16))
    assert_matches(convert(source, "--target", "ethos-u85", "--scheme", "int16x8"), source, INT8_DB, [MICRO])


def release(model):
    return tuple(map(int, model.metadata["min_runtime_version"].rstrip(b"\0").split(b".")))


def test_a_dense_layer_keeps_to_what_an_old_runtime_has():
    source = frozen_graph(dense, x=IMAGE)
    assert convert(source, "--scheme", "dynamic").only("FULLY_CONNECTED").version == 12
    model = convert(source, "--scheme", "dynamic", "--runtime-version", "2.13")
    assert model.only("FULLY_CONNECTED").version == 9 and release(model) <= (2, 13, 0)
    assert_matches(model, source, INT8_DB)


def test_ops_newer_than_the_runtime_are_rewritten_or_stay_in_float():
    layers = {name: MICRO_LACKS[name] for name in ("gelu", "groups")}
    source = side_by_side(layers | {"exp": tf.exp, "rectified": lambda x: tf.nn.relu(transposed(x, 2, (24, 24)))})
    model = convert(source, "--runtime-version", "2.8", *FAST)
    assert "GELU" not in model.ops and model.float_ops == ["EXP"] and release(model) <= (2, 8, 0)
    assert {(op.name, op.version) for op in model.operators if "CONV" in op.name} == {
        ("CONV_2D", 3),
        ("TRANSPOSE_CONV", 3),
    }
    assert_matches(model, source, 25)


def test_an_op_that_no_rewrite_saves_names_the_runtime_that_it_needs():
    source = frozen_graph(lambda x: tf.atan2(x, x + 2, name="angle"), x=IMAGE)
    message = refusal(source, "--scheme", "float32", "--runtime-version", "2.9")
    assert "ATAN2  angle" in message and "--runtime-version 2.10" in message


LAYERS = [
    lambda x, pick: conv(x, pick([4, 8, 12]), pick([1, 3]), pick([1, 1, 2, 4])),
    lambda x, pick: tf.nn.relu6(conv(x, dilations=pick([1, 2]), groups=pick([1, 2]))),
    lambda x, pick: depthwise(x, pick([1, 2, 4])),
    lambda x, pick: pick([tf.nn.max_pool2d, tf.nn.avg_pool2d])(x, pick([2, 3, 9]), pick([1, 2]), "SAME"),
    lambda x, pick: pick([tf.add, tf.subtract, tf.multiply, tf.maximum])(x, conv(x, x.shape[-1], 1)),
    lambda x, pick: pick([tf.tanh, tf.sigmoid, tf.nn.relu, tf.nn.leaky_relu, tf.nn.silu, tf.abs])(x),
    lambda x, pick: x * tf.sigmoid(conv(tf.reduce_mean(x, (1, 2), keepdims=True), x.shape[-1], 1)),
    lambda x, pick: tf.concat([x, tf.nn.relu(x)], pick([1, 2, 3])),
    lambda x, pick: tf.pad(x, [[0, 0], [pick([0, 1]), 1], [1, 0], [0, 0]], pick(["CONSTANT", "SYMMETRIC"])),
    lambda x, pick: tf.transpose(x, (0, 2, 1, 3))[:, :: pick([1, 2])],
    lambda x, pick: tf.image.resize(x, np.multiply(x.shape[1:3], pick([2, 3])), "nearest"),
    lambda x, pick: transposed(x, stride := pick([1, 2, 3]), np.multiply(x.shape[1:3], stride)),
]


def random_network(seed):
    def build(x):
        rng = np.random.default_rng(seed)

        def pick(choices):
            return choices[rng.integers(len(choices))]

        for _ in range(5):
            x = pick(LAYERS if np.prod(x.shape) < 8000 else LAYERS[:4])(x, pick)
        return {"features": x, "scores": tf.nn.softmax(dense(x))}

    return frozen_graph(build, x=IMAGE)


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs_load_and_agree_on_every_back_end(seed):
    target, scheme = ["litert", "micro", *NPUS][seed % 4], ["int8", "int16x8"][seed // 4 % 2]
    source = random_network(seed)
    model = convert(source, "--target", target, "--scheme", scheme, *FAST, "--allow-poor")
    assert not model.float_ops
    # Only the NPU has a 16-bit MIRROR_PAD, so Micro can run that model only once Vela has compiled it.
    needs_npu = target in NPUS and scheme == "int16x8" and "MIRROR_PAD" in model.ops
    assert_matches(model, source, 20, LITERT if target == "litert" or needs_npu else [*LITERT, MICRO])
    assert target not in NPUS or vela(model, target) == 0


def estimate(source, *flags):
    model = convert(source, "--target", "micro", "--json", *flags, *FAST)
    return model, json.loads(model.stdout)["process"]["microcontroller"]


@pytest.mark.parametrize("seed", range(6))
def test_the_model_loads_in_its_arena_which_is_within_a_fifth(seed):
    model, needs = estimate(random_network(seed), "--scheme", ["int8", "int16x8", "float32"][seed % 3])
    assert micro_loads(model, needs["arena_bytes"])
    assert needs["arena_bytes"] == pytest.approx(micro_arena(model), rel=0.2)


def attention(x):
    for _ in range(4):
        x = tf.nn.softmax(x) @ x
    return x


ARENAS = {
    "wide dense": (lambda x: dense(x, 4096), (1, 40)),
    "attention": (attention, (1, 64, 64)),
    "tables": (lambda x: tf.nn.softmax(tf.nn.softmax(tf.tanh(x))), (1, 40)),
}


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("name", ARENAS)
def test_the_arena_holds_what_kernels_keep_for_themselves(name, scheme):
    build, shape = ARENAS[name]
    model, needs = estimate(frozen_graph(build, x=shape), "--scheme", scheme, "--allow-poor")
    assert micro_loads(model, needs["arena_bytes"])


def test_the_resolver_lists_each_op_of_the_file_once():
    model, needs = estimate(frozen_graph(lambda x: {"y": depthwise(conv(conv(x))), "copy": x}, x=IMAGE), "--io", "int8")
    assert set(model.ops) == {"CONV_2D", "DEPTHWISE_CONV_2D", "RESHAPE"}
    assert needs["resolver"] == ["AddConv2D", "AddDepthwiseConv2D", "AddReshape"]


@pytest.mark.parametrize(
    ("compiler", "name"), [(["c++", "-std=c++11"], "2-layer net.cc"), (["cc", "-std=c11"], "net.c")]
)
def test_the_c_array_compiles_to_the_model(compiler, name):
    source, array = frozen_graph(dense, x=IMAGE), scratch(name)
    quantize(source.path, "--data", source.data, "--target", "micro", "-o", array)
    symbol = {"2-layer net.cc": "model_2_layer_net_tflite", "net.c": "net_tflite"}[name]
    main, program = array.with_stem("main"), array.with_name("program")
    body = f"fwrite({symbol}, 1, {symbol}_len, stdout); return (size_t){symbol} % 16 != 0;"
    main.write_text(f'#include <stdio.h>\n#include "{array.stem}.h"\nint main(void) {{ {body} }}\n')
    subprocess.run([*compiler, "-Wall", "-Wextra", "-Werror", "-pedantic", array, main, "-o", program], check=True)
    assert subprocess.run(program, capture_output=True, check=True).stdout == convert(source, "--target", "micro").bytes
