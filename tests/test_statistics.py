"""Calibration that is split over machines, and saved."""

import json

import numpy as np
import pytest

from support import (
    INT8_DB,
    REPOSITORY,
    assert_matches,
    convert,
    onnx_graph,
    quantize,
    refusal,
    save_samples,
    scratch,
    weights,
)

MODEL = REPOSITORY / "testdata/fashion.pb"
DATA = REPOSITORY / "testdata/fashion.npz"


def calibrate(*flags, model=MODEL, data=DATA):
    path = scratch("stats.json")
    quantize("calibrate", model, "--data", data, "-o", path, *flags)
    return path


def merge(*parts, status=0):
    path = scratch("merged.json")
    return path, quantize("merge", *parts, "-o", path, status=status).stderr


@pytest.mark.parametrize("indices", [(0, 1, 2), (3, 1, 2)])
def test_merged_shards_give_the_same_bytes_as_one_run(indices):
    merged, warnings = merge(*(calibrate("--shard", f"{index}/3") for index in indices))
    assert warnings == ""
    whole = convert(MODEL, "--effort", "fast", data=DATA)
    assert convert(MODEL, "--effort", "fast", "--stats", merged).path.read_bytes() == whole.path.read_bytes()


def test_the_order_of_merging_changes_nothing():
    a, b, c = (calibrate("--shard", f"{index}/3", "--samples", 9) for index in range(3))
    assert merge(a, b, c)[0].read_bytes() == merge(merge(c, b)[0], a)[0].read_bytes()


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_still_reads(version):
    cut = "--output", "stem/Conv2D", "--effort", "fast"
    from_file = convert(MODEL, *cut, "--stats", REPOSITORY / f"testdata/statistics-v{version}.json")
    assert "another graph" not in from_file.stderr
    from_sample = convert(MODEL, *cut, data={"image": np.load(DATA)["image"][:1]})
    got, wanted = (model.only("CONV_2D").outputs[0] for model in (from_file, from_sample))
    assert (got.scales[0], got.zero_points[0]) == pytest.approx((wanted.scales[0], wanted.zero_points[0]), rel=1e-5)


def test_the_first_version_merges_with_new_samples():
    cut, images = ("--output", "stem/Conv2D"), np.load(DATA)["image"][:1]
    brighter = 2 * images[:, ::-1]
    merged, _ = merge(
        REPOSITORY / "testdata/statistics-v1.json", calibrate(*cut, data=save_samples({"image": brighter}))
    )
    from_file = convert(MODEL, *cut, "--effort", "fast", "--stats", merged)
    from_samples = convert(MODEL, *cut, "--effort", "fast", data={"image": np.concatenate([images, brighter])})
    got, wanted = (model.only("CONV_2D").outputs[0].scales[0] for model in (from_file, from_samples))
    assert got == pytest.approx(wanted, rel=1e-5)
    assert json.loads(merged.read_text())["tensors_by_op"]


def test_tensors_go_by_their_source_nodes_whatever_the_passes_make_of_them():
    body = "[conv] t = Conv (x, w)  [relu] u = Relu (t)  [gate] v = HardSwish (u)  [last] y = Conv (v, w)"
    source = onnx_graph(body, {"w": weights(8, 8, 1, 1)}, x=(1, 8, 16, 16))
    stats = calibrate(model=source.path, data=source.data)
    assert {"relu RELU as [0, 2, 3, 1]", "last CONV_2D"} <= set(json.loads(stats.read_text())["tensors"])

    # In float the hard-swish stays whole, and its result is a tensor that the statistics lack.
    recipe = scratch("recipe.json")
    recipe.write_text(json.dumps({"version": 1, "rules": [{"op": "HARD_SWISH", "precision": "float32"}]}))
    flags = "--effort", "fast", "--recipe", recipe
    model = convert(source, *flags, "--stats", stats, data=None)
    assert "HARD_SWISH" in model.ops and "another graph" not in model.stderr
    assert model.bytes == convert(source, *flags).bytes
    assert_matches(model, source, INT8_DB)


@pytest.mark.parametrize("data", [None, DATA])
def test_a_tensor_that_the_statistics_lack_gets_a_range_all_the_same(data):
    source = onnx_graph("t = MatMul (x, w)  [curve] u = Tanh (t)  y = Abs (u)", {"w": weights(8, 4)}, x=(1, 8))
    stats = calibrate(model=source.path, data=source.data)
    content = json.loads(stats.read_text())
    content["tensors"] = {key: tensor for key, tensor in content["tensors"].items() if "ABS" not in key}
    stats.write_text(json.dumps(content))
    model = convert(source, "--stats", stats, data=data and source.data)
    assert "another graph" in model.stderr
    assert_matches(model, source, INT8_DB)


def test_samples_beside_statistics_check_the_result():
    report = json.loads(convert(MODEL, "--stats", calibrate(), "--samples", 32, "--json", data=DATA).stdout)
    assert report["outputs"][0]["sqnr"] > 25


def test_overlapping_shards_are_refused_and_missing_ones_too():
    half, quarter = calibrate("--shard", "1/2"), calibrate("--shard", "3/4")
    assert "overlap" in merge(half, quarter, status=1)[1]
    assert "overlap" in merge(half, half, status=1)[1]
    assert "missing" in merge(half, calibrate("--shard", "2/4"))[1]
    assert "missing" in refusal(MODEL, "--stats", half)
    assert "missing" in convert(MODEL, "--stats", half, "--allow-poor").stderr


def test_whole_runs_on_different_samples_merge():
    images = np.load(DATA)["image"]
    merged, _ = merge(*(calibrate(data=save_samples({"image": part})) for part in (images[:5], images[5:10])))
    assert json.loads(merged.read_text())["samples"] == 10


def test_statistics_are_tied_to_the_weights_and_keep_the_input_sizes():
    first, second = (
        onnx_graph("y = MatMul (x, w)", {"w": weights(8, 4, seed=seed)}, x=(1, None, 8)) for seed in (0, 1)
    )
    stats = calibrate(model=first.path, data=save_samples({"x": weights(4, 5, 8)}))
    assert convert(first.path, "--stats", stats).inputs["x"].shape == (1, 5, 8)
    assert "different model" in refusal(second.path, "--stats", stats)
    assert "different model" in merge(stats, calibrate(model=second.path, data=second.data), status=1)[1]


def test_a_damaged_or_newer_file_is_refused():
    stats = calibrate("--samples", 1)
    content = stats.read_text()
    stats.write_text(content[:-100])
    assert "damaged" in refusal(MODEL, "--stats", stats)
    stats.write_text(json.dumps(json.loads(content) | {"version": 3}))
    assert "version is 3" in refusal(MODEL, "--stats", stats)


def test_the_statistics_of_very_many_tensors_are_read():
    """A recurrent layer makes over a dozen in each step."""
    path = calibrate()
    statistics = json.loads(path.read_text())
    tensor = {"min": [0.0], "max": [1.0], "lowest_peak": None, "histogram": [[700, 3]]}
    statistics["tensors"] = {f"step {index} ADD": tensor for index in range(150_000)}
    path.write_text(json.dumps(statistics))
    assert json.loads(merge(path)[0].read_text()) == statistics
