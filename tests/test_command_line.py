"""The commands and their exit statuses."""

import json
import os
import pickle
import subprocess

import numpy as np
import pytest

from support import BINARY, REFERENCE, REPOSITORY, convert, onnx_graph, quantize, refusal, run, sqnr, weights

MODEL = REPOSITORY / "testdata/fashion.pb"
DATA = REPOSITORY / "testdata/fashion.npz"
QUICK = "--data", DATA, "--samples", 8, "--effort", "fast"


def test_help_opens_with_three_examples():
    lines = quantize("--help").stdout.splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["Examples:", "quantize", "quantize", "quantize"]


def test_completions_are_a_script_that_bash_takes():
    script = quantize("completions", "bash").stdout
    probe = 'COMP_WORDS=(quantize --min); COMP_CWORD=1; _quantize quantize --min quantize; echo "${COMPREPLY[@]}"'
    completed = subprocess.run(["bash"], input=f"{script}\n{probe}", capture_output=True, text=True, check=True)
    assert completed.stdout.split() == ["--min-sqnr"]


@pytest.mark.parametrize(
    "words",
    [
        [],
        [MODEL, "--scheme", "int7"],
        [MODEL, "--weight-bits", "3"],
        [MODEL, "--input", "image=1,-1"],
        [MODEL, "--std", "0"],
        [MODEL, "--scheme", "float16", "--io", "int8"],
        [MODEL, "--output", "out.tflite"],
        ["inspect", MODEL, "--scheme", "int8"],
        ["calibrate", MODEL, "-o", "stats", "--shard", "5/4"],
    ],
)
def test_wrong_usage_exits_with_2(words, tmp_path):
    assert quantize(*words, status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_the_output_is_named_after_the_model_and_the_scheme(tmp_path):
    process = quantize(MODEL, "--scheme", "float16", cwd=tmp_path)
    assert os.listdir(tmp_path) == ["fashion_float16.tflite"]
    assert "Not checked" in process.stdout


def test_quiet_prints_nothing(tmp_path):
    process = quantize(MODEL, "--data", DATA, "--effort", "fast", "--quiet", cwd=tmp_path)
    assert (process.stdout, process.stderr) == ("", "")


def test_the_error_that_is_reported_is_what_litert_gives():
    source = onnx_graph("t = MatMul (x, w)  y = Relu (t)", {"w": weights(16, 12)}, x=(1, 16))
    model = convert(source, "--effort", "fast", "--json")
    report = json.loads(model.stdout)
    assert (report["version"], report["checked_samples"]) == (1, 8)
    assert report["converted"]["bytes"] == model.path.stat().st_size
    measured = sqnr(source.expected["y"], run(model, source.samples, REFERENCE)["y"])
    assert report["outputs"][0]["sqnr"] == pytest.approx(measured, abs=0.1)


def test_inspect_counts_a_convolution():
    constants = {"w": weights(16, 3, 3, 3), "b": weights(16)}
    source = onnx_graph("y = Conv <pads = [1, 1, 1, 1]> (x, w, b)", constants, x=np.zeros((1, 256, 3, 32, 32), "f"))
    assert "230,686,720" in quantize("inspect", source.path).stdout

    model = convert(source, "--scheme", "float32", "--channels-last", data=None)
    facts = json.loads(quantize("inspect", model.path, "--json").stdout)
    assert (facts["ops"], facts["arithmetic"], facts["parameters"]) == ({"CONV_2D": 1}, 230_686_720, 16 * 28)
    assert facts["peak_activation_bytes"] == 4 * 256 * 32 * 32 * (3 + 16)
    assert [port["shape"] for port in facts["inputs"] + facts["outputs"]] == [[256, 32, 32, 3], [256, 32, 32, 16]]


def test_run_feeds_and_saves_integers_as_they_are(tmp_path):
    source = onnx_graph("y = MatMul (x, w)", {"w": weights(16, 12)}, x=(1, 16))
    model = convert(source, "--io", "int8", "--effort", "fast")
    levels = np.random.default_rng(0).integers(-128, 128, (5, 1, 16), np.int8)
    np.save(tmp_path / "levels.npy", levels)
    quantize("run", model.path, "--data", tmp_path / "levels.npy", "-o", tmp_path / "out.npz")
    got = np.load(tmp_path / "out.npz")["y"]
    assert got.dtype == np.int8
    np.testing.assert_array_equal(got, run(model, {"x": levels}, REFERENCE, raw=True)["y"][:, 0])


NOT_MODELS = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "PyTorch checkpoint": pickle.dumps({"state_dict": {}}),
    "help:": MODEL.read_bytes()[:20_000],
}


@pytest.mark.parametrize("cause", NOT_MODELS)
def test_a_file_that_is_no_model_is_named_for_what_it_is(cause, tmp_path):
    (tmp_path / "model.pb").write_bytes(NOT_MODELS[cause])
    assert cause in refusal(tmp_path / "model.pb", data=DATA)


def test_a_missing_model_and_missing_samples_are_refused(tmp_path):
    assert "absent.pb" in refusal(tmp_path / "absent.pb", data=DATA)
    assert "--data" in refusal(MODEL)


@pytest.mark.parametrize("scheme", ["int8", "dynamic", "weight-only"])
def test_a_quantized_model_is_not_quantized_again(scheme):
    model = convert(MODEL, *QUICK, "--scheme", scheme)
    assert "already quantized" in refusal(model.path, data=DATA)


def test_a_closed_pipe_is_no_failure():
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([BINARY, "inspect", MODEL], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (0, b"")


def test_names_cannot_steer_the_terminal(tmp_path):
    for command in ("run", "calibrate"):
        assert "Wrote \\u{1b}[31mred" in quantize(command, MODEL, *QUICK[:4], "-o", "\x1b[31mred", cwd=tmp_path).stdout
    assert "\u202e" not in quantize(MODEL, "\u202esecond.pb", status=2).stderr


def test_an_output_name_that_no_archive_takes_is_refused(tmp_path):
    name = "y" * 70_000
    source = onnx_graph(f"{name} = Relu (x)", None, (name,), x=(1, 4))
    process = quantize("run", source.path, "--data", source.data, "-o", tmp_path / "y.npz", status=1)
    assert "has 70000 bytes, and an .npz takes 65531" in process.stderr
