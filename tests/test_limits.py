"""The user's own goal: `--max-drop`, `metric=`, and `compare` as a release gate."""

import functools
import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import quantize as package
from support import convert, onnx_graph, quantize, refusal, run, save_samples, scratch, weights

FITTED, CLASSES = 200, 8
pytestmark = pytest.mark.filterwarnings("ignore::quantize.QuantizeWarning")


@functools.cache
def close_calls():
    """Its logits share a large term, so int8 has a fine SQNR, and yet often picks another class."""
    body = "[first] a = MatMul (x, w1)  b = Relu (a)  [head] c = MatMul (b, w2)  [lift] y = Add (c, shared)"
    head = weights(32, CLASSES, scale=0.1)
    constants = {"w1": weights(16, 32, scale=0.3), "w2": head - head.mean(axis=0), "shared": np.float32(60)}
    return onnx_graph(body, constants, x=weights(FITTED + 300, 1, 16))


def fitted():
    return {"x": close_calls().samples["x"][:FITTED]}


def validation():
    return {"x": close_calls().samples["x"][FITTED:]}


def labels():
    return close_calls().expected["y"][FITTED:].argmax(-1).ravel()


@functools.cache
def labels_file():
    np.save(path := scratch("labels.npy"), labels())
    return path


def labelled():
    return "--validation", save_samples(validation()), "--labels", labels_file()


def accuracy(model):
    return np.mean(run(model, validation())["y"].argmax(-1).ravel() == labels())


def score(model):
    interpreter = Interpreter(model_content=model).get_signature_runner()
    return np.mean([interpreter(x=x)["y"].argmax() for x in validation()["x"]] == labels())


@functools.cache
def plain():
    return convert(close_calls(), "--json", data=fitted())


def test_max_drop_holds_accuracy_where_decibels_see_no_harm():
    assert json.loads(plain().stdout)["outputs"][0]["sqnr"] > 40
    assert accuracy(plain()) < 0.9
    recipe = scratch("recipe.json")
    model = convert(close_calls(), "--max-drop", 2, *labelled(), "--json", "--save-recipe", recipe, data=fitted())
    assert accuracy(model) >= 0.98
    (limit,) = json.loads(model.stdout)["limits"]
    assert (limit["source"], limit["least"], limit["holds"]) == (100, 98, True)
    assert limit["converted"] == pytest.approx(100 * accuracy(model), abs=0.7)
    assert convert(close_calls(), "--recipe", recipe, data=fitted()).bytes == model.bytes


def test_a_drop_that_int8_keeps_raises_nothing():
    assert convert(close_calls(), "--max-drop", 90, *labelled(), data=fitted()).bytes == plain().bytes


def test_max_drop_holds_under_allow_poor_and_says_when_it_cannot():
    flags = "--max-drop", 1, "--allow-poor", "--io", "int8"
    assert "the limit is out of reach" in refusal(close_calls(), *flags, *labelled(), data=fitted())


@pytest.mark.parametrize(
    ("points", "cause"), [(1, "needs samples with labels"), (-1, "not a number of points"), ("nan", "not a number")]
)
def test_max_drop_names_what_it_lacks(points, cause):
    assert cause in refusal(close_calls(), "--max-drop", points, status=1 if points == 1 else 2)


@pytest.mark.parametrize(
    ("limit", "status"),
    [(("--max-drop", 2), 1), (("--max-drop", 90), 0), (("--min-sqnr", 90), 1), (("--min-sqnr", 30), 0)],
)
def test_compare_is_a_gate_and_still_reports(limit, status):
    page, data = scratch("report.html"), save_samples(validation())
    files = close_calls().path, plain().path, "--data", data, "--labels", labels_file(), "--report", page
    process = quantize("compare", *files, *limit, status=status)
    verdict = "Past the limit" if status else "Within the limit"
    assert verdict in process.stdout + process.stderr
    assert verdict in page.read_text()


def test_a_metric_steers_the_search():
    result = package.convert(close_calls().path, fitted(), metric=score)
    assert score(result.model) >= 0.99
    assert result.report.limits[0].converted == score(result.model)
    assert package.convert(close_calls().path, fitted(), metric=score, max_drop=0.9).model == plain().bytes


def test_a_metric_gives_the_verdict_in_the_place_of_decibels():
    body = "a = Add (x, offset)  b = Relu (a)  y = MatMul (b, w)"
    w = weights(32, 32)
    ruined = onnx_graph(
        body, {"offset": 300 * np.abs(weights(8, 1)) + 10, "w": w - w.mean(axis=0)}, x=weights(60, 8, 32)
    )
    with pytest.raises(package.AccuracyError):
        package.convert(ruined.path, ruined.samples, scheme="int8")
    assert package.convert(ruined.path, ruined.samples, scheme="int8", metric=lambda _: 1).report.process.raised == []


def test_an_exception_in_a_metric_comes_back_as_itself():
    with pytest.raises(ZeroDivisionError):
        package.convert(close_calls().path, fitted(), metric=lambda _: 1 / 0)
    with pytest.raises(package.DataError, match="no finite score"):
        package.convert(close_calls().path, fitted(), metric=lambda _: np.nan)
    with pytest.raises(package.OptionsError, match="not a function"):
        package.convert(close_calls().path, fitted(), metric=0.9)


def test_compare_raises_past_a_metric_with_its_report():
    with pytest.raises(package.AccuracyError, match="past its limit") as raised:
        package.compare(close_calls().path, plain().path, validation(), metric=score)
    assert raised.value.report.limits[0].converted == score(plain().bytes)
