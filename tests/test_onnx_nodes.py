"""The ONNX project's own node tests, converted to float32 and run in LiteRT."""

import copy
import functools
import re
import subprocess
import warnings

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from support import BINARY, BUILTIN, REPOSITORY, XNNPACK, RuntimeCrash, run, scratch

# Operands that state a shape, an axis or a mode. The cases feed them at run time; real models have constants there.
SETTINGS = {
    "(Blackman|Hamming|Hann)Window|ConstantOfShape|If": [0],
    "CenterCropPad|Compress|CumSum|Expand|OneHot|Reduce.*|Reshape|Split|SplitToSequence": [1],
    "Squeeze|Tile|TopK|Trilu|Unsqueeze|Upsample": [1],
    "DFT|Dropout": [1, 2],
    "Loop": [0, 1],
    "Pad|Resize|Slice|STFT": [1, 2, 3, 4],
    "Range": [0, 1, 2],
    "(De)?[qQ]uantizeLinear": [1, 2],
    "QLinear(Conv|MatMul)": [1, 2, 4, 5, 6, 7],
}


@functools.cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases()


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def with_constant_settings(case):
    """The case's model, and the inputs that are left to feed it."""
    model = copy.deepcopy(case.model)
    names = [value.name for value in model.graph.input]
    feeds = dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))
    for node in model.graph.node:
        positions = [at for ops, positions in SETTINGS.items() if re.fullmatch(ops, node.op_type) for at in positions]
        for name in [name for at, name in enumerate(node.input) if at in positions and name in feeds]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(feeds.pop(name)), name))
    if not feeds:  # The harness counts samples by their inputs.
        model.graph.input.append(onnx.helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [1]))
        feeds["unused"] = np.zeros(1, np.float32)
    for opset in model.opset_import:  # A case states the opset in which its operator last changed.
        opset.version = max(opset.version, 7) if opset.domain == "" else opset.version
    return model, feeds


def expected_outputs(case):
    """The case's own. If float32 cannot hold its inputs, then those of ONNX's reference for the rounded inputs."""
    inputs, outputs = ([np.asarray(as_array(value)) for value in values] for values in case.data_sets[0])
    rounded = [value.astype(np.float32).astype(np.float64) if value.dtype == np.float64 else value for value in inputs]
    if not all(np.array_equal(*pair, equal_nan=True) for pair in zip(inputs, rounded, strict=True)):
        feeds = {value.name: array for value, array in zip(case.model.graph.input, rounded, strict=True)}
        with np.errstate(all="ignore"):
            outputs = ReferenceEvaluator(case.model).run(None, feeds)
    return {value.name: np.asarray(array) for value, array in zip(case.model.graph.output, outputs, strict=True)}


def kernel_sets(expected, messages):
    """Only XNNPACK's arithmetic gives infinities: the builtin kernels clamp to the greatest float."""
    has_infinity = any(np.isinf(values.astype(np.float64)).any() for values in expected.values())
    return [XNNPACK] if has_infinity or "test for infinity" in messages else [XNNPACK, BUILTIN]


def check_output(case, actual, expected):
    assert actual.shape == expected.shape
    if expected.dtype.kind in "biu":
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual, expected)
        return
    # The cases allow an absolute error of 1e-7, less than one rounding of their own larger values.
    precision = {"float16": 2.0**-10, "bfloat16": 2.0**-7}.get(expected.dtype.name, 2.0**-23)
    expected = expected.astype(np.float64)
    rounding = 4 * precision * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=max(case.atol, rounding))


def check_draws(_, actual, expected):
    """The case holds one draw of NumPy's. How often each comes up is tested in test_long_tail.py."""
    assert actual.shape == expected.shape and np.isin(actual, (0, 1)).all()


def outcome(case):
    """Whether the case matches, is refused or is wrong, and the details."""
    model, feeds = with_constant_settings(case)
    source = scratch("model.onnx")
    source.write_bytes(model.SerializeToString())
    converted = source.with_suffix(".tflite")
    command = [BINARY, source, "-o", converted, "--scheme", "float32", "--threads", "1"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if "depend on no input" in process.stderr:  # As those of Range or Shape do.
        process = subprocess.run([*command, "--allow-poor"], capture_output=True, text=True, timeout=600)
    if process.returncode:
        is_clear = process.returncode == 1 and "\nhelp: " in process.stderr and "bug in quantize" not in process.stderr
        return "refused" if is_clear else "wrong", process.stderr
    expected = expected_outputs(case)
    for kernels in kernel_sets(expected, process.stderr):
        try:
            actual = run(converted, {name: np.asarray(value)[None] for name, value in feeds.items()}, kernels)
            for name, values in expected.items():
                (check_draws if "bernoulli" in case.name else check_output)(case, actual[name][0], values)
        except (AssertionError, RuntimeError, RuntimeCrash, ValueError) as error:
            return "wrong", f"{kernels} kernels: {error}"
    return "matches", ""


@pytest.fixture(scope="module")
def outcomes():
    return [(case, *outcome(case)) for case in node_cases()]


def test_every_case_matches_or_is_refused_clearly(outcomes):
    assert {case.name: details for case, verdict, details in outcomes if verdict == "wrong"} == {}


def test_the_docs_state_how_many_pass(outcomes):
    matching = [case.model.graph.node for case, verdict, _ in outcomes if verdict == "matches"]
    op_types = {nodes[0].op_type for nodes in matching if len(nodes) == 1}
    figures = f"| {len(outcomes):,} | {len(matching):,} | {len(outcomes) - len(matching):,} | 0 | {len(op_types)} |"
    assert len(op_types) >= 110
    assert figures in (REPOSITORY / "docs/onnx.md").read_text()
