"""Each example of `tests/ops` runs wherever the table of builtins says so, and gives what our engine gives."""

import json
import subprocess

import numpy as np
import pytest

from support import BINARY, BUILTIN, MICRO, RuntimeCrash, Tflite, run


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    command = [BINARY.with_name("op-examples"), tmp_path_factory.mktemp("examples")]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def fault_of(example, kernels):
    model = Tflite(example["path"])
    inputs = zip(model.inputs.items(), example["inputs"], strict=True)
    feeds = {name: np.array(values, tensor.type).reshape(1, *tensor.shape) for (name, tensor), values in inputs}
    try:
        results = run(model, feeds, kernels, raw=True)
    except (RuntimeError, RuntimeCrash, ValueError) as error:
        return str(error)
    for (name, tensor), ours in zip(model.outputs.items(), example["outputs"], strict=True):
        # In levels. The engine only approximates some integer kernels.
        tolerance = 1e-4 if not tensor.scales.size else 4 if tensor.type == "int16" else 2
        error = np.abs(results[name].ravel().astype(float) - ours).max()
        if not error <= tolerance:
            return f"{name} is off by {error}"
    return None


@pytest.mark.parametrize(("runtime", "kernels"), [("litert", BUILTIN), ("micro", MICRO)])
def test_each_op_runs_where_its_row_says(examples, runtime, kernels):
    claimed = [example for example in examples if example[runtime]]
    assert len(claimed) > 150
    faults = [f"{example['name']}: {fault}" for example in claimed if (fault := fault_of(example, kernels))]
    assert not faults, "\n".join(
        ["targets/src/builtins.rs claims these, or the engine computes them wrongly:", *faults]
    )
