"""Whole `.pt2` archives: architectures with random weights, interfaces, weights, traces and refusals."""

import json
import zipfile

import numpy as np
import pytest

import small_models
from support import (
    BUILTIN,
    FLOAT_DB,
    INT8_DB,
    LITERT,
    REPOSITORY,
    XNNPACK,
    Source,
    assert_matches,
    convert,
    pytorch_source,
    refusal,
    run_with_pytorch,
    scratch,
    tinted_images,
)

FLOAT = ("--scheme", "float32")
DEEP_DB = 80  # Float arithmetic in another order, through a hundred layers.
needs_pytorch = pytest.mark.pytorch
both_exports = pytest.mark.parametrize("decomposed", [False, True], ids=["default", "decomposed"])


def frozen(name):
    saved = np.load(REPOSITORY / "testdata/pytorch" / f"{name}.npz")
    expected = {name: saved[name] for name in ("y", "map")}
    return Source(REPOSITORY / "testdata/pytorch" / f"{name}.pt2", {"x": saved["x"]}, expected)


@pytest.mark.parametrize("path", small_models.PYTORCH_ARCHIVES, ids=lambda path: path.stem)
def test_the_archives_of_each_release(path):
    source = frozen(path.stem)
    assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


def edited(member, edit):
    """The newest of those archives, with a member changed, or left out if `edit` gives `None`."""
    with (
        zipfile.ZipFile(small_models.PYTORCH_ARCHIVES[-1]) as old,
        zipfile.ZipFile(path := scratch("a.pt2"), "w") as new,
    ):
        for name in old.namelist():
            if (content := edit(old.read(name)) if name.endswith(member) else old.read(name)) is not None:
                new.writestr(name, content)
    return path


def next_schema(text):
    return json.dumps(json.loads(text) | {"schema_version": {"major": 9, "minor": 1}})


@pytest.mark.parametrize(
    ("member", "edit", "cause"),
    [
        ("models/model.json", next_schema, "has the schema 9.1"),
        ("models/model.json", lambda text: text[:-9], "is damaged"),
        ("weight_0", lambda _: None, "it has no data/weights/weight_0"),
        ("weight_0", lambda content: content[:-4], "bytes"),
        ("model_weights_config.json", lambda _: None, "PyTorch 2.8 or earlier"),
    ],
)
def test_an_archive_that_cannot_be_read_is_refused_with_the_cause(member, edit, cause):
    assert cause in refusal(edited(member, edit), *FLOAT)


@pytest.mark.parametrize(
    ("members", "kind"), [(["data.pkl"], "checkpoint"), (["data.pkl", "constants.pkl"], "TorchScript")]
)
def test_a_file_without_a_graph_gets_the_lines_that_export_one(members, kind):
    with zipfile.ZipFile(path := scratch("model.pth"), "w") as archive:
        for member in members:
            archive.writestr(f"model/{member}", b"\x80\x02}.")
    message = refusal(path, *FLOAT)
    assert kind in message and "torch.export.save(torch.export.export(" in message


@needs_pytorch
@both_exports
@pytest.mark.parametrize(
    "code",
    [
        "vision('mobilenet_v3_small')",
        "vision('shufflenet_v2_x0_5')",
        "timm('resnet10t')",
        "timm('convnext_atto')",
        "timm('mobilevit_xxs')",
        "timm('deit_tiny_distilled_patch16_224', img_size=64, depth=2)",
        "timm('swin_tiny_patch4_window7_224', img_size=64, window_size=4, depths=(2, 2), num_heads=(3, 6))",
    ],
)
def test_classifiers(code, decomposed):
    source = pytorch_source(code, decomposed=decomposed, x=(1, 3, 64, 64))
    assert_matches(convert(source, *FLOAT), source, DEEP_DB, [XNNPACK])


@needs_pytorch
@both_exports
@pytest.mark.parametrize("code", ["Text('bert')", "Text('deberta-v2')", "Text('llama', num_key_value_heads=2)"])
def test_transformers(code, decomposed):
    rng = np.random.default_rng(0)
    mask = (np.arange(12) < rng.integers(4, 13, (4, 1, 1))).astype(np.int64)
    source = pytorch_source(
        code, decomposed=decomposed, input_ids=rng.integers(1, 100, (4, 1, 12)), attention_mask=mask
    )
    model = convert(source, *FLOAT)
    assert (list(model.inputs), list(model.outputs)) == (["input_ids", "attention_mask"], ["hidden"])
    assert_matches(model, source, DEEP_DB, (XNNPACK, BUILTIN))


@needs_pytorch
def test_a_classifier_is_all_integer_with_no_transposes_and_knows_its_modules():
    source = pytorch_source("lively(small_classifier(), w(4, 3, 16, 16))", input=tinted_images(64, 1, 3, 16, 16))
    model = convert(source, "--channels-last")
    assert model.compute_ops[:2] == ["PAD", "CONV_2D"] and "TRANSPOSE" not in model.ops and not model.float_ops
    assert model.operators[2].outputs[0].name == "0/conv2d;1/batch_norm;2/hardtanh_"
    turned = Source(source.path, {"input": np.moveaxis(source.samples["input"], 2, -1)}, source.expected)
    assert_matches(model, turned, INT8_DB)


@needs_pytorch
@both_exports
def test_tied_strided_and_narrow_weights(decomposed):
    source = pytorch_source("OddWeights()", decomposed=decomposed, x=(1, 3, 6, 6))
    model = convert(source, *FLOAT)
    assert_matches(model, source, FLOAT_DB)
    assert b"models.py" in model.bytes and str(REPOSITORY).encode() not in model.bytes


@needs_pytorch
@both_exports
def test_a_buffer_that_the_model_writes_is_state(decomposed):
    source = pytorch_source("Running()", decomposed=decomposed, x=(1, 4))
    model = convert(source, *FLOAT)
    assert "ASSIGN_VARIABLE" in model.ops
    assert_matches(model, source, FLOAT_DB)


@needs_pytorch
def test_nested_outputs_are_named_by_their_keys_or_places():
    source = pytorch_source("lambda x: (x + 1, [x * 2, (x - 3,)])", x=(2,))
    assert_matches(convert(source, *FLOAT), source, FLOAT_DB)
    keyed = pytorch_source("lambda x: {'z': x + 1, 'a': x * 2}", x=(2,))
    assert list(convert(keyed, *FLOAT).outputs) == ["z", "a"]


@needs_pytorch
def test_recurrent_layers_and_branches_arrive_whole():
    lstm = pytorch_source("With(lambda x, layer: layer(x)[0], nn.LSTM(4, 6, batch_first=True))", x=(1, 20, 4))
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in convert(lstm, *FLOAT).ops
    branch = pytorch_source("lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))", x=(4,))
    assert "IF" in convert(branch, *FLOAT).ops


@needs_pytorch
def test_the_scales_of_a_quantized_export_are_kept():
    source = pytorch_source("Pinned()", x=(1, 3, 6, 6))
    model = convert(source, data=None)
    (x, kernel, _), (y,) = model.only("CONV_2D").inputs, model.only("CONV_2D").outputs
    assert [(it.scales[0], it.zero_points[0]) for it in (x, y)] == [(np.float32(0.01), 5), (np.float32(0.03), -7)]
    np.testing.assert_array_equal(kernel.scales, np.float32([0.002, 0.003, 0.004, 0.005]))
    assert_matches(model, source, 50, LITERT)  # A sum on the edge of two levels may round the other way.


@needs_pytorch
def test_quantization_aware_training():
    source = pytorch_source("trained_for_integers(4, 3, 16, 16)", input=tinted_images(16, 4, 3, 16, 16))
    model = convert(source)
    assert not model.float_ops
    assert_matches(model, source, INT8_DB)


@needs_pytorch
def test_unsupported_ops_are_listed_at_once_with_the_users_lines():
    message = refusal(pytorch_source("Unsupported()", x=(3, 3)), *FLOAT)
    lines = (REPOSITORY / "tests/pytorch/models.py").read_text().splitlines()
    for op in ("svdvals", "lgamma"):
        number = next(number for number, line in enumerate(lines, 1) if op in line)
        assert op in message and f"models.py:{number}" in message


@needs_pytorch
def test_an_export_in_training_mode_is_refused():
    assert "eval()" in refusal(pytorch_source("in_training(nn.BatchNorm1d(3))", input=(4, 3)), *FLOAT)


@needs_pytorch
def test_a_size_that_the_export_does_not_hold_for_is_refused():
    fixed = pytorch_source("lambda x: x / x.shape[1]", x=(1, 4))
    assert "has 4 built in" in refusal(fixed, *FLOAT, "--input", "x=1,8", data=None)
    branching = pytorch_source("lambda x: x * 2 if x.shape[1] > 6 else x * 3", open_axes={"x": [1]}, x=(1, 8))
    assert convert(branching, *FLOAT, "--input", "x=1,7", data=None).inputs["x"].shape == (1, 7)
    assert "export" in refusal(branching, *FLOAT, "--input", "x=1,6", data=None)


@needs_pytorch
def test_models_in_memory():
    run_with_pytorch("-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", REPOSITORY / "tests/pytorch")
