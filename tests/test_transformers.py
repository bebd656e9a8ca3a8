"""Transformers: in integers alone, and on a CPU."""

import functools
import json

import numpy as np
import onnx
import pytest

from support import (
    BUILTIN,
    FLOAT_DB,
    MICRO,
    REFERENCE,
    XNNPACK,
    assert_matches,
    convert,
    onnx_graph,
    pytorch_source,
    run,
    saved_model,
    scratch,
    undelegated_ops,
    vela,
    weights,
)
from support.keras_sources import functional, saved

WIDTH = 64
TRANSFORMS = {"int16-stream", "hot-neurons", "attention-balance"}
GOOD_DB = 26
INT8 = ("--scheme", "int8", "--json")
needs_pytorch = pytest.mark.pytorch


def tokens(length=16, count=40):
    """Channel 0 marks the first token, which the hot neurons fire on."""
    x = weights(count, 1, length, WIDTH)
    x[..., 0], x[:, 0, 0, 0] = 0, 12
    return x


def process(model):
    return json.loads(model.stdout)["process"]


def assert_survives_integers(source, transforms=TRANSFORMS, kernels=(XNNPACK, BUILTIN, REFERENCE)):
    model = convert(source, *INT8)
    assert transforms <= set(process(model)["steps"])
    assert model.float_ops == []
    assert_matches(model, source, GOOD_DB, kernels)
    return model


def onnx_block(name, x, length):
    """A block with its norms after the sums. Returns its nodes and constants; its result is called `name`."""
    up, down = (
        weights(WIDTH, 4 * WIDTH, seed=len(name), scale=0.1),
        weights(4 * WIDTH, WIDTH, seed=len(name), scale=0.05),
    )
    shifts = np.zeros(4 * WIDTH, np.float32)
    up[:, 0], up[0, 0], shifts[0], down[0, 1] = 0, 30, -120, 4
    constants = {f"{name}_w{part}": weights(WIDTH, WIDTH, seed=ord(part) * len(name), scale=0.08) for part in "qkvo"}
    constants |= {f"{name}_up": up, f"{name}_shifts": shifts, f"{name}_down": down}
    constants |= {"heads": np.array([1, length, 4, -1]), "joined": np.array([1, length, WIDTH])}
    constants |= {"gain": 1 + weights(WIDTH, scale=0.1), "bias": weights(WIDTH, scale=0.1)}
    orders = {"q": "0, 2, 1, 3", "k": "0, 2, 3, 1", "v": "0, 2, 1, 3"}
    body = " ".join(
        f"N_{it}1 = MatMul ({x}, N_w{it})  N_{it}2 = Reshape (N_{it}1, heads)  "
        f"N_{it} = Transpose <perm = [{order}]> (N_{it}2)"
        for it, order in orders.items()
    )
    body += f"""
        N_s = MatMul (N_q, N_k)  N_m = Add (N_s, mask)  N_p = Softmax (N_m)  N_c = MatMul (N_p, N_v)
        N_t = Transpose <perm = [0, 2, 1, 3]> (N_c)  N_j = Reshape (N_t, joined)  N_o = MatMul (N_j, N_wo)
        N_a = Add ({x}, N_o)  N_n = LayerNormalization (N_a, gain, bias)
        N_u = MatMul (N_n, N_up)  N_b = Add (N_u, N_shifts)  N_g = Gelu (N_b)  N_d = MatMul (N_g, N_down)
        N_r = Add (N_n, N_d)  {name} = LayerNormalization (N_r, gain, bias)
    """
    return body.replace("N_", f"{name}_"), constants


@functools.cache
def encoder(length=16):
    """Like BERT: it takes int64 ids and an int64 mask."""
    table = weights(50, WIDTH)
    table[:, 0], table[0, 0] = 0, 12
    rng = np.random.default_rng(0)
    ids = rng.integers(1, 50, (40, 1, length))
    ids[..., 0] = 0
    is_real = (np.arange(length) < rng.integers(length // 2, length + 1, (40, 1, 1))).astype(np.int64)
    body = """
        x = Gather (table, ids)  m1 = Reshape (is_real, row)  m2 = Cast <to = 1> (m1)
        m3 = Sub (one, m2)  mask = Mul (m3, lowest)
    """
    constants = {"table": table, "row": np.array([1, 1, 1, length])}
    constants |= {"one": np.float32(1), "lowest": np.finfo(np.float32).min}
    for name, x in [("first", "x"), ("y", "first")]:
        nodes, own = onnx_block(name, x, length)
        body, constants = body + nodes, constants | own
    return onnx_graph(body, constants, ids=ids, is_real=is_real)


def test_an_encoder_survives_integers_where_plain_int8_ruins_it():
    assert_survives_integers(encoder())
    plain = convert(encoder(), *INT8, "--allow-poor", "--without", "int16-stream")
    assert json.loads(plain.stdout)["outputs"][0]["sqnr"] < 14


@pytest.mark.parametrize("technique", ["hot-neurons", "attention-balance"])
def test_a_transform_can_be_left_out(technique):
    steps = process(convert(encoder(), *INT8, "--allow-poor", "--without", technique))["steps"]
    assert TRANSFORMS - set(steps) == {technique}


def test_long_rows_of_attention_need_no_floats_and_no_int16_products():
    model = assert_survives_integers(encoder(length=200))
    assert {product.inputs[0].type for product in model.all("BATCH_MATMUL")} == {"int8"}
    assert "BATCH_MATMUL" not in undelegated_ops(model)


@needs_pytorch
@pytest.mark.parametrize(
    "options", ["", "is_before=False", "is_fused=True", "norm=nn.RMSNorm, is_gated=True"], ids=lambda it: it or "usual"
)
@pytest.mark.parametrize("decomposed", [False, True], ids=["default", "decomposed"])
def test_pytorch_blocks_are_recognized(options, decomposed):
    assert_survives_integers(pytorch_source(f"hot_transformer({options})", decomposed=decomposed, input=tokens()))


@needs_pytorch
@pytest.mark.parametrize(
    "mask",
    ["is_real[:, None, None]", "torch.where(is_real[:, None, None], w(4, 16, 16), -3e38)"],
    ids=["plain", "biased"],
)
def test_masks_that_pytorch_guards_need_no_floats(mask):
    code = f"Masked(lambda is_real: {mask})"
    is_real = np.arange(16) < np.random.default_rng(0).integers(8, 17, (40, 1, 1))
    assert_survives_integers(pytorch_source(code, x=tokens(), is_real=is_real))


def keras_transformer(version):
    def build(keras, x):
        normalized = keras.layers.LayerNormalization()(x)
        x = keras.layers.Add()([x, keras.layers.MultiHeadAttention(4, WIDTH // 4)(normalized, normalized)])
        hidden = keras.layers.Dense(4 * WIDTH, "gelu", name="up")(keras.layers.LayerNormalization()(x))
        return keras.layers.LayerNormalization()(
            keras.layers.Add()([x, keras.layers.Dense(WIDTH, name="down")(hidden)])
        )

    model, samples = functional(version, build, tokens())
    for weight in model.weights:
        weight.assign(weight * 0.2 if "kernel" in weight.name else weight)
    (up, shifts), (down, bias) = (model.get_layer(name).get_weights() for name in ("up", "down"))
    up[:, 0], up[0, 0], shifts[0], down[0, 1] = 0, 30, -100, 8
    model.get_layer("up").set_weights([up, shifts])
    model.get_layer("down").set_weights([down, bias])
    return model, samples


@pytest.mark.parametrize("version", [2, 3])
def test_keras_blocks_are_recognized(version):
    assert_survives_integers(saved(*keras_transformer(version), [".keras"])[0])


@pytest.mark.parametrize("version", [2, 3])
def test_saved_model_blocks_are_recognized(version):
    model, samples = keras_transformer(version)
    variables = [weight.value if version == 3 else weight for weight in model.weights]
    assert_survives_integers(saved_model(lambda x: model(x), variables, x=samples["x0"]))


@pytest.mark.parametrize("ratio", [30, 300])
@pytest.mark.parametrize("target", ["litert", "micro"])
def test_a_norm_of_very_uneven_tokens_stays_in_integers(ratio, target):
    x = weights(40, 1, 32, WIDTH)
    x[:, 0, 0] *= ratio
    source = onnx_graph("y = LayerNormalization (x, gain)", {"gain": np.ones(WIDTH, np.float32)}, x=x)
    model = convert(source, "--scheme", "int8", "--target", target)
    assert model.float_ops == []
    assert_matches(model, source, 28, [MICRO if target == "micro" else XNNPACK])


@pytest.mark.parametrize("fault", ["a factor", "a token of zeros"])
def test_a_norm_in_stages_keeps_its_gain(fault):
    x = weights(40, 1, 32, WIDTH)
    x[:, 0, 0] *= 30 if fault == "a factor" else 0
    body = """s = MatMul (x, w)  q = Mul (s, s)  m = ReduceMean (q, last)  e = Add (m, epsilon)  r = Sqrt (e)
        i = Reciprocal (r)  k = Mul (i, factor)  y = Mul (s, k)"""
    constants = {"w": np.eye(WIDTH, dtype=np.float32), "last": np.array([-1]), "epsilon": np.float32(1e-12)}
    source = onnx_graph(body, constants | {"factor": np.float32(1.05 if fault == "a factor" else 1)}, x=x)
    model = convert(source, "--scheme", "int16x8", "--target", "micro", "--json")
    assert "int16-stream" in process(model)["steps"]
    wanted, got = source.expected["y"], run(model, source.samples, MICRO)["y"]
    assert np.sum(got * wanted) / np.sum(wanted**2) == pytest.approx(1, abs=0.003)


def test_neurons_that_feed_their_own_gate_are_not_split():
    up = weights(WIDTH, 128, scale=0.1)
    up[:, 0] *= 100
    body = """n = LayerNormalization (x, gain)  u = MatMul (n, up)  h = Relu (u)  v = MatMul (h, gate)  g = Sigmoid (v)
        m = Mul (h, g)  d = MatMul (m, down)  s = Add (x, d)  y = LayerNormalization (s, gain)"""
    constants = {"up": up, "gate": weights(128, 128, scale=0.01), "down": weights(128, WIDTH, scale=0.05)}
    source = onnx_graph(body, constants | {"gain": np.ones(WIDTH, np.float32)}, x=tokens() * np.exp(weights(16, 1)))
    assert_matches(convert(source), source, 18, [XNNPACK])


def test_signatures_of_several_lengths_share_their_transformed_weights():
    body, constants = onnx_block("y", "x", -1)
    constants |= {"heads": np.array([0, 0, 4, 16]), "joined": np.array([0, 0, WIDTH]), "mask": np.float32(0)}
    source = onnx_graph(body, constants, x=tokens())
    stored = onnx.load(source.path)
    for port in stored.graph.input[0], stored.graph.output[0]:
        port.type.tensor_type.shape.dim[1].dim_param = "length"
    onnx.save(stored, source.path)
    one, both = (convert(source, *INT8, "--strip-traces", "--size", sizes) for sizes in ("length=16", "length=16,8"))
    assert TRANSFORMS <= set(process(both)["steps"])
    assert len(both.bytes) - len(one.bytes) < 12 * WIDTH**2
    assert_matches(both, source, GOOD_DB, [XNNPACK])


def test_counts_far_beyond_the_samples_saturate_and_do_not_wrap():
    body = "a = Cast <to = 1> (counts)  b = Clip (a, zero, one)  y = Mul (x, b)"
    counts = np.random.default_rng(0).integers(0, 4, (40, 1, 6), np.int32)
    source = onnx_graph(body, {"zero": np.float32(0), "one": np.float32(1)}, x=weights(40, 1, 6), counts=counts)
    unseen = {"x": np.ones((1, 1, 6), np.float32), "counts": np.array([[[0, 127, 128, 256, 1000, -200]]], np.int32)}
    assert run(convert(source), unseen)["y"].ravel() == pytest.approx([0, 1, 1, 1, 1, 0], abs=0.05)


def test_a_rule_for_eight_bits_lets_its_layers_rise():
    recipe = scratch("recipe.json")
    recipe.write_text(json.dumps({"version": 1, "rules": [{"op": "FULLY_CONNECTED", "weight_bits": 8}]}))
    assert_matches(convert(encoder(), "--recipe", recipe, "--min-sqnr", 50), encoder(), 48, [XNNPACK])


def with_int32_inputs(source):
    return type(source)(
        source.path, {name: ids.astype(np.int32) for name, ids in source.samples.items()}, source.expected
    )


def test_an_encoder_runs_in_micro_with_its_ids_as_int32():
    model = convert(encoder(), "--target", "micro")
    assert "these inputs are int32" in model.stderr
    assert model.float_ops == []
    assert_matches(model, with_int32_inputs(encoder()), 22, [MICRO])


@pytest.mark.parametrize("length", [16, 200])
def test_an_encoder_runs_wholly_on_an_ethos_u85(length):
    model = convert(encoder(length), "--target", "ethos-u85")
    assert "on the CPU" not in model.stderr
    assert vela(model, "ethos-u85") == 0
    assert_matches(model, with_int32_inputs(encoder(length)), 22, [REFERENCE])


def test_with_no_scheme_a_transformer_is_dynamic_and_the_recipe_says_so():
    recipe = scratch("recipe.json")
    model = convert(encoder(), "--json", "--save-recipe", recipe)
    assert process(model)["scheme"] == "dynamic"
    assert "--scheme int8 gives a model of integers alone" in model.stderr
    assert not {"FULLY_CONNECTED", "BATCH_MATMUL", "SOFTMAX", "GELU"} & set(undelegated_ops(model))
    assert_matches(model, encoder(), 20, [XNNPACK])
    assert convert(encoder(), "--recipe", recipe).bytes == model.bytes
    assert process(convert(encoder(), "--json", "--io", "int8"))["scheme"] == "int8"


def test_a_backbone_before_a_transformer_stays_int8():
    body, constants = onnx_block("y", "x", 16)
    backbone = """
        a = Conv <pads = [1, 1, 1, 1]> (image, w1)  b = Relu (a)  c = Conv <strides = [8, 8]> (b, w2)
        d = Reshape (c, flat)  x = Transpose <perm = [0, 2, 1]> (d)
    """
    constants |= {"w1": weights(32, 8, 3, 3, scale=0.1), "w2": weights(WIDTH, 32, 8, 8, scale=0.02)}
    constants |= {"flat": np.array([1, WIDTH, 16]), "mask": np.float32(0)}
    source, recipe = onnx_graph(backbone + body, constants, image=weights(20, 1, 8, 32, 32)), scratch("recipe.json")
    model = convert(source, "--save-recipe", recipe)
    assert {layer.inputs[0].type for layer in model.all("CONV_2D")} == {"int8"}
    assert {(layer.inputs[0].type, layer.inputs[1].type) for layer in model.all("FULLY_CONNECTED")} == {
        ("float32", "int8")
    }
    assert_matches(model, source, 25, [XNNPACK])
    assert convert(source, "--recipe", recipe).bytes == model.bytes


GUARDED = "p = Softmax (s)  n = IsNaN (p)  g = Where (n, zero, p)  y = MatMul (g, x)"
MASKS = {"zero": np.float32(0), "never": np.float32(-np.inf)}


def has_guard(model):
    return "NOT_EQUAL" in model.ops


def test_the_nan_guard_goes_behind_a_causal_mask():
    causal = np.triu(np.full((8, 8), -np.inf, np.float32), 1)
    source = onnx_graph(f"t = MatMul (x, x)  s = Add (t, mask)  {GUARDED}", MASKS | {"mask": causal}, x=(1, 8, 8))
    model = convert(source, "--scheme", "float32")
    assert not has_guard(model)
    assert_matches(model, source, FLOAT_DB)


@pytest.mark.parametrize(
    "masking",
    ["m = Where (is_open, zero, never)  s = Add (t, m)", "s = Where (is_open, t, never)"],
    ids=["added", "chosen"],
)
def test_a_wholly_masked_row_still_gives_zeros(masking):
    is_open = weights(8, 8, 8) > 0
    is_open[:, 2] = False
    source = onnx_graph(f"t = MatMul (x, x)  {masking}  {GUARDED}", MASKS, x=weights(8, 8, 8, seed=1), is_open=is_open)
    assert not source.expected["y"][:, 2].any()
    model = convert(source, "--scheme", "float32")
    assert not has_guard(model)
    assert_matches(model, source, FLOAT_DB)


@pytest.mark.parametrize(
    "masking",
    [
        "s = Add (t, mask)",
        "m = Add (mask, mask)  s = Add (t, m)",
        "m = Min (mask, zero)  s = Add (t, m)",
        "m = Where (causal, mask, never)  s = Add (t, m)",
    ],
    ids=["added", "scaled", "capped", "chosen"],
)
def test_the_nan_guard_stays_where_a_float_input_is_the_mask(masking):
    mask = np.zeros((8, 1, 8, 8), np.float32)
    mask[:, :, 2] = -np.inf
    constants = MASKS | {"causal": np.tri(8, dtype=bool)}
    source = onnx_graph(f"t = MatMul (x, x)  {masking}  {GUARDED}", constants, x=weights(8, 1, 8, 8), mask=mask)
    assert_matches(convert(source, "--scheme", "float32", data=None), source, FLOAT_DB, [XNNPACK])


def test_a_causal_mask_still_outweighs_one_for_padding():
    body = f"""t = MatMul (x, x)  f = Cast <to = 1> (is_padding)  m = Mul (f, lowest)  u = Add (t, m)
        s = Where (causal, u, never)  {GUARDED}"""
    is_padding = np.broadcast_to(np.arange(8) < 3, (8, 1, 1, 8)).astype(np.int64)
    constants = MASKS | {"causal": np.tri(8, dtype=bool), "lowest": np.finfo(np.float32).min}
    source = onnx_graph(body, constants, x=weights(8, 1, 8, 8), is_padding=is_padding)
    assert_matches(convert(source, "--scheme", "float32", data=None), source, FLOAT_DB, [XNNPACK])


@needs_pytorch
@pytest.mark.parametrize("decomposed", [False, True], ids=["default", "decomposed"])
def test_fused_attention_has_four_axes_and_stays_in_xnnpack(decomposed):
    source = pytorch_source("Attention(64, True)", decomposed=decomposed, x=tokens(count=4))
    model = convert(source, "--scheme", "float32")
    assert max(len(tensor.shape) for tensor in model.tensors) == 4
    assert undelegated_ops(model) == []
    assert_matches(model, source, FLOAT_DB)


@pytest.mark.parametrize("scheme", ["int8", "dynamic", "float16"])
def test_a_tied_embedding_is_stored_once(scheme):
    table = weights(2000, WIDTH) * np.exp(weights(2000, 1, scale=0.5))
    body = "h = Gather (table, ids)  n = LayerNormalization (h, gain)  y = MatMul (n, head)"
    constants = {"table": table, "head": table.T.copy(), "gain": 1 + weights(WIDTH, scale=0.1)}
    source = onnx_graph(body, constants, ids=np.random.default_rng(0).integers(0, 2000, (40, 1, 8)))
    model = convert(source, "--scheme", scheme)
    assert len(model.bytes) < 1.6 * table.size * (2 if scheme == "float16" else 1)
    assert_matches(model, source, 22, [XNNPACK])
