"""`compare`, and the HTML report in a real browser."""

import functools
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest

from support import (
    REFERENCE,
    REPOSITORY,
    convert,
    onnx_graph,
    onnx_source,
    quantize,
    refusal,
    run,
    saved_model,
    scratch,
    sqnr,
    tf,
    weights,
)

MODEL = REPOSITORY / "testdata/fashion.pb"
DATA = REPOSITORY / "testdata/fashion.npz"
LABELS = REPOSITORY / "testdata/fashion-labels.txt"


def compare(source, converted, data, *flags):
    return json.loads(quantize("compare", source, converted, "--data", data, "--json", *flags).stdout)


def test_compare_gives_the_figures_that_litert_does():
    samples = {"image": np.load(DATA)["image"][:, None]}
    floats, model = convert(MODEL, "--scheme", "float32"), convert(MODEL, "--effort", "fast", data=DATA)
    wanted, got = (run(each, samples, REFERENCE)["probabilities"][:, 0] for each in (floats, model))
    labels = np.loadtxt(LABELS)

    (output,) = compare(MODEL, model.path, DATA, "--labels", LABELS)["outputs"]
    assert output["sqnr"] == pytest.approx(sqnr(wanted, got), abs=0.1)
    assert output["top1_agreement"] == np.mean(wanted.argmax(1) == got.argmax(1))
    assert output["source_accuracy"] == np.mean(wanted.argmax(1) == labels)
    assert output["converted_accuracy"] == np.mean(got.argmax(1) == labels)


def test_compare_takes_the_model_of_another_converter():
    def network(x):
        hidden = tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 3, 8), 1, "SAME"))
        return {"b": tf.nn.conv2d(hidden, weights(1, 1, 8, 4), 1, "SAME"), "a": tf.nn.max_pool2d(hidden, 2, 2, "SAME")}

    source = saved_model(network, x=(1, 8, 8, 3))
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source.path))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([sample] for sample in source.samples["x"])
    theirs = scratch("theirs.tflite")
    theirs.write_bytes(converter.convert())

    report = compare(source.path, theirs, source.data)
    assert [output["name"] for output in report["outputs"]] == ["a", "b"]
    assert all(30 < each["sqnr"] < 55 for each in report["outputs"] + report["layers"])
    assert [layer["op"] for layer in report["layers"]].count("CONV_2D") == 2


def test_compare_follows_a_change_of_layout():
    source = onnx_graph("y = Conv (x, w)", {"w": weights(5, 3, 3, 3)}, x=(1, 3, 7, 7))
    model = convert(source, "--scheme", "float32", "--channels-last")
    assert compare(source.path, model.path, source.data)["outputs"][0]["sqnr"] > 100


@functools.cache
def faulty(name="outlier"):
    """Three dense layers. In the second, one channel is so wide that the others, which matter, round to nothing."""
    wide, narrow = weights(16, 16, seed=1), weights(16, 8)
    wide[:, 0] *= 400
    narrow[0] = 0
    constants = {"u": weights(16, 16), "v": wide, "w": narrow}
    source = onnx_graph(
        "a = MatMul (x, u)  b = Tanh (a)  c = MatMul (b, v)  d = Sin (c)  y = MatMul (d, w)", constants, x=(1, 16)
    )
    model = onnx.load(source.path)
    for node, node_name in zip(model.graph.node, ["first", "tanh", name, "sin", "last"], strict=True):
        node.name = node_name
    model.graph.node[2].metadata_props.add(key="pkg.torch.onnx.stack_trace", value='File "net.py", line 41, in forward')
    return onnx_source(model, source.samples)


def test_a_poor_model_warns_and_names_the_layers():
    warning = convert(faulty(), "--effort", "fast", "--allow-poor").stderr.partition("accuracy is poor")[2]
    assert "outlier at net.py:41" in warning and "--min-sqnr" in warning


def test_own_error_is_that_of_rounding_and_clipping_to_the_range():
    source = onnx_graph("y = MatMul (x, w)", {"w": weights(16, 64)}, x=(1, 16))
    pinned = scratch("recipe.json")
    pinned.write_text(json.dumps({"version": 1, "rules": [{"op": "FULLY_CONNECTED", "range": [-3, 3]}]}))
    model = convert(source, "--effort", "fast", "--recipe", pinned, "--allow-poor", "--json")
    layer, values = json.loads(model.stdout)["layers"][-1], source.expected["y"]
    assert layer["range"] == pytest.approx([-3, 3], abs=0.03)
    assert layer["clipped"] == pytest.approx(np.mean(abs(values) > 3.03), abs=0.01)
    assert layer["own_sqnr"] == pytest.approx(sqnr(values, values.clip(-3, 3)), abs=0.3)
    stored = model.only("FULLY_CONNECTED").inputs[1]
    assert layer["weight_sqnr"] == pytest.approx(sqnr(weights(16, 64).T, stored.dequantize(stored.values)), abs=1)
    assert sum(layer["histogram"]["counts"]) == values.size
    np.testing.assert_allclose(np.array(layer["channel_ranges"])[:, 1], values.max((0, 1)), atol=0.1)


# The page

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>'"

USE_THE_PAGE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const shown = (column) => all("#layers tbody tr:not([hidden])").map((row) => row.cells[column].textContent);
const seen = { title: document.title, images: all("img").length, names: shown(1), verdict: all("h1")[0].textContent };
seen.suspects = all("#suspects .name").map((name) => name.textContent);
seen.overflow = all(".scroll")[0].scrollWidth - all(".scroll")[0].clientWidth;
seen.dots = all("#network circle.own").length;
all("#layers th button").find((button) => button.textContent === "Own dB").click();
seen.sorted = shown(7);
filter.value = "NET.py";
filter.dispatchEvent(new Event("input"));
seen.filtered = shown(3);
all("#layers tbody tr:not([hidden])")[0].click();
seen.detail = [all("#detail-name")[0].textContent, stack.textContent];
seen.bars = [all("#histogram .bar").length, all("#histogram .range").length, all("#channels .bar").length];
document.body.textContent = JSON.stringify(seen);
</script>"""


def in_browser(page):
    """What the script above saw."""
    probed = scratch("probed.html")
    probed.write_text(page.read_text().replace("</body>", f"{USE_THE_PAGE}</body>"))
    browser = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert browser, "install Chromium, or name a browser like it in $CHROMIUM"
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom window-size=1280,800" + " no-sandbox" * (
        hasattr(os, "geteuid") and os.geteuid() == 0
    )
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={scratch('user')}", probed.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


@pytest.mark.browser
def test_the_page_leads_to_the_layer_at_fault_and_keeps_names_as_text():
    page = scratch("report.html")
    refusal(faulty(HOSTILE), "--effort", "fast", "--report", page)
    assert not re.search(r"https?://|<img|<link", page.read_text())

    seen = in_browser(page)
    assert "poor" in seen["verdict"] and HOSTILE in seen["suspects"]
    assert (seen["title"], seen["images"]) == ("model.onnx · quantize", 0)
    assert {"x", "first", "tanh", "last"} <= set(seen["names"]) and seen["dots"] >= 5
    figures = [float(figure) for figure in seen["sorted"] if figure not in ("–", "exact")]
    assert len(figures) >= 5 and figures == sorted(figures)
    assert seen["overflow"] == 0
    assert seen["filtered"] == ["net.py:41"]
    assert seen["detail"][0] == HOSTILE and "net.py:41 in forward" in seen["detail"][1]
    assert seen["bars"][0] > 3 and seen["bars"][1:] == [1, 16]
