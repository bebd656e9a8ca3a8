"""The samples behind the figures are unseen, and all samples reach the ranges."""

import functools
import json

import numpy as np
import pytest

from support import convert, onnx_graph, quantize, run, save_samples, scratch, sqnr, weights

MATRIX = weights(16, 8)


@functools.cache
def dense():
    return onnx_graph("y = MatMul (x, w)", {"w": MATRIX}, x=(1, 16)).path


def uniform(count):
    return np.random.default_rng(count).uniform(-1, 1, (count, 1, 16)).astype(np.float32)


def converted(x, *flags):
    model = convert(dense(), "--json", *flags, data={"x": x})
    return model, json.loads(model.stdout)


def reached(model, x):
    return sqnr(x @ MATRIX, run(model, {"x": x})["y"])


def test_the_figure_is_that_of_the_checked_samples():
    x = uniform(100)
    model, report = converted(x)
    assert report["process"]["held_out"] and len(report["checked_indices"]) == report["checked_samples"]
    assert report["outputs"][0]["sqnr"] == pytest.approx(reached(model, x[report["checked_indices"]]), abs=0.2)


def test_copies_count_once():
    x = uniform(30)
    assert converted(np.tile(x, (4, 1, 1)))[0].bytes == converted(x)[0].bytes
    model, report = converted(np.tile(x[:5], (20, 1, 1)))
    assert not report["process"]["held_out"]
    assert "only 5 of the 100 samples differ" in model.stderr


@pytest.mark.parametrize("period", [2, 4, 5])
def test_every_phase_of_periodic_samples_is_checked_and_taken(period):
    assert {index % period for index in converted(uniform(100))[1]["checked_indices"]} == set(range(period))

    output, model = scratch("y.npz"), onnx_graph("y = Identity (x)", x=(1, 1)).path
    quantize("run", model, "--data", save_samples({"x": np.arange(100.0)[:, None]}), "--samples", 20, "-o", output)
    assert set(np.load(output)["y"].ravel() % period) == set(range(period))


def test_the_extremes_of_held_out_samples_enter_the_ranges():
    x = uniform(100)
    held_out = converted(x)[1]["checked_indices"][0]
    x[held_out] *= 3
    model, report = converted(x)
    assert held_out in report["checked_indices"]
    assert reached(model, x[[held_out]]) > 25


def test_an_outlier_is_named_and_spoils_no_range():
    x = uniform(100)
    x[37] *= 1000
    model, _ = converted(x)
    assert reached(model, uniform(50)) > 35
    assert model.float_ops == []
    assert "counted from 0: 37" in model.stderr


def test_validation_samples_give_the_figures_and_are_not_fitted():
    x, validation = uniform(60), 1.2 * uniform(25)
    labels = scratch("labels.npy")
    np.save(labels, np.argmax(validation @ MATRIX, axis=-1).ravel())
    model, report = converted(x, "--validation", save_samples({"x": validation}), "--labels", labels)
    assert model.bytes == converted(x)[0].bytes
    assert report["checked_indices"] == list(range(25))
    assert report["outputs"][0]["sqnr"] == pytest.approx(reached(model, validation), abs=0.2)
    assert report["outputs"][0]["source_accuracy"] == 1


def test_validation_samples_that_were_fitted_are_not_called_unseen():
    x = uniform(60)
    model, report = converted(x, "--validation", save_samples({"x": x[:10]}))
    assert not report["process"]["held_out"]
    assert "10 of the validation samples" in model.stderr
