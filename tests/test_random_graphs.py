"""Random graphs, judged by ONNX Runtime and LiteRT. `RANDOM_GRAPHS=1000` tries more of them."""

import json
import os

import pytest

from support import BUILTIN, XNNPACK, assert_matches, convert, random_graph, run, sqnr

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 60)))
# A layer norm magnifies the rounding of a faint row.
FLOAT_DB = 70
FLOOR_DB = 14
# Each set of kernels rounds in its own way.
KERNELS_DIFFER_DB = 3


@pytest.mark.parametrize("seed", SEEDS)
def test_float_is_the_same_function_and_the_default_is_as_good_as_it_says(seed):
    source = random_graph(seed)
    assert_matches(convert(source, "--scheme", "float32", data=None), source, FLOAT_DB)

    model = convert(source, "--json")
    report = json.loads(model.stdout)
    checked = report["checked_indices"]
    for kernels in (XNNPACK, BUILTIN):
        results = run(model, {"x": source.samples["x"][checked]}, kernels)
        for output in report["outputs"]:
            reached = sqnr(source.expected[output["name"]][checked], results[output["name"]])
            assert reached > max(FLOOR_DB, min(output["sqnr"], 30) - KERNELS_DIFFER_DB), (output["name"], kernels)
