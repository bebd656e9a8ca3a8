"""`compare` with the cargo feature `onnx-check`. Collected only when $QUANTIZE_ONNX_CHECK names such a build."""

import json
import os
import subprocess

import onnx
import pytest

from support import FLOAT_DB, INT8_DB, convert, onnx_graph, save_samples, scratch, weights
from support.layers import all_layers, build


def compare(source, data, model, *flags):
    command = [os.environ["QUANTIZE_ONNX_CHECK"], "compare", source, model.path, "--data", data, "--json", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def score(source, model, *flags):
    process = compare(source.path, source.data, model, *flags)
    assert process.returncode == 0, process.stderr
    (output,) = json.loads(process.stdout)["outputs"]
    return output["sqnr"]


@pytest.mark.parametrize("layer", list(all_layers()), ids=str)
def test_tract_agrees_with_the_converted_layer(layer):
    source = build(layer, "onnx")
    assert score(source, convert(source, "--scheme", "float32")) >= FLOAT_DB
    assert score(source, convert(source, "--channels-last")) >= INT8_DB


def test_another_model_scores_badly():
    source, other = (onnx_graph("y = MatMul (x, w)", {"w": weights(4, 3, seed=seed)}, x=(1, 4)) for seed in (0, 1))
    assert score(source, convert(other, "--scheme", "float32")) < 10


def test_the_source_is_cut_as_it_was_for_converting():
    source = onnx_graph("a = Neg (x)  b = Tanh (a)  y = Exp (b)", x=(None, 4))
    cuts = ("--input", "a", "--output", "b")
    model = convert(source.path, "--scheme", "float32", *cuts)
    process = compare(source.path, save_samples({"a": source.samples["x"]}), model, *cuts)
    assert json.loads(process.stdout)["outputs"][0]["sqnr"] >= FLOAT_DB


def test_it_is_tract_that_runs_the_source():
    path = scratch("model.onnx")
    header = '<ir_version: 10, opset_import: ["" : 18]>'
    text = "model (float[1, 2, 6] x) => (float[1, 2, 3] y) { y = LpPool <kernel_shape = [2], strides = [2]> (x) }"
    onnx.save(onnx.parser.parse_model(f"{header} {text}"), path)  # We read LpPool, and tract does not.
    process = compare(path, save_samples({"x": weights(4, 1, 2, 6)}), convert(path, "--scheme", "float32"))
    assert process.returncode == 1
    assert "tract cannot run" in process.stderr
