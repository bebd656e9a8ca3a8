"""In a real old runtime, a model is right or does not load. It does load from the release that it names."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import REPOSITORY, assert_close, convert, onnx_graph, quantize, run, scratch, weights
from test_recurrent import LAYERS as LOOPING
from test_recurrent import source_of as recurrent_source

RELEASES = ["2.14", "2.18"]
DOES_NOT_LOAD = 3
DEEP = (2, 3, 4, 5, 6)

LAYERS = {
    "dense": ("y = MatMul (x, w)", (1, 16), (16, 8)),
    "dense on rows": ("y = MatMul (x, w)", (1, 6, 16), (16, 8)),
    "dense on a vector": ("y = MatMul (x, w)", (16,), (16, 8)),
    "one unit": ("y = MatMul (x, w)", (1, 16), (16, 1)),
    "convolution": ("y = Conv (x, w)", (1, 4, 8, 8), (8, 4, 3, 3)),
    "transposed": ("y = ConvTranspose <strides = [2, 2]> (x, w)", (1, 8, 6, 6), (8, 8, 2, 2)),
}
OTHERS = {
    "sum": ("t = Mul (x, w)  y = ReduceSum (t)", (1, 6, 16), (16,)),
    "gelu": ("t = Mul (x, w)  y = Gelu (t)", (1, 16), (16,)),
    "deep softmax": ("t = Add (x, w)  y = Softmax (t)", DEEP, (6,)),
    "deep product": ("y = Mul (x, w)", DEEP, (3, 1, 5, 1)),
    "deep matrices": ("y = MatMul (x, w)", DEEP, (2, 3, 4, 6, 2)),
}
CASES = [
    *((name, f"--scheme {s} --weight-bits {b}") for name in LAYERS for s in ("int8", "int16x8") for b in (8, 4)),
    *((name, "--scheme dynamic") for name in LAYERS),
    *((name, f"--scheme {scheme}") for name in OTHERS for scheme in ("int8", "int16x8")),
]


@functools.cache
def source_of(name):
    body, shape, constant = (LAYERS | OTHERS)[name]
    return onnx_graph(body, {"w": weights(*constant) * np.linspace(0.1, 1, constant[-1], dtype="f")}, x=shape)


def loads_and_is_right(model, source, release):
    """False if it does not load. Any result must be what today's runtime gives."""
    packages = Path(os.environ["OLD_RELEASES"]) / release
    np.save(values := scratch("values.npy"), source.samples["x"])
    runner = REPOSITORY / "tests/support/run_in_old_release.py"
    status = subprocess.run([sys.executable, "-I", "-S", runner, packages, model.path, values]).returncode
    assert status in (0, DOES_NOT_LOAD)
    if status == 0:
        assert_close({"y": np.load(values)}, run(model, source.samples), 30)
    return status == 0


def as_numbers(release):
    return [int(part) for part in release.split(".")]


@pytest.mark.old_releases
@pytest.mark.parametrize(("name", "flags"), CASES)
def test_a_model_is_right_or_does_not_load(name, flags):
    model = convert(source_of(name), *flags.split(), "--effort", "fast", "--allow-poor", "--json")
    named = json.loads(model.stdout)["converted"]["min_runtime_version"]
    for release in RELEASES:
        assert loads_and_is_right(model, source_of(name), release) or as_numbers(release) < as_numbers(named)


@pytest.mark.old_releases
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("name", "flags"), CASES)
def test_a_model_runs_in_the_release_that_it_is_for(name, flags, release):
    model = convert(source_of(name), *flags.split(), "--effort", "fast", "--allow-poor", "--runtime-version", release)
    assert loads_and_is_right(model, source_of(name), release)


def test_the_oldest_release_is_named():
    model = convert(source_of("dense"), "--effort", "fast")
    assert "TensorFlow Lite 2.14 or later" in model.stdout and model.only("FULLY_CONNECTED").version == 10
    assert "TensorFlow Lite 2.14" in quantize("inspect", model.path).stdout
    assert json.loads(quantize("inspect", source_of("dense").path, "--json").stdout)["min_runtime_version"] is None


@pytest.mark.old_releases
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("scheme", ["float32", "int8"])
@pytest.mark.parametrize("layer", LOOPING)
def test_a_recurrent_layer_is_right_call_after_call(layer, scheme, release):
    source = recurrent_source(layer, "keras 3")
    assert loads_and_is_right(convert(source, "--scheme", scheme, "--runtime-version", release), source, release)
