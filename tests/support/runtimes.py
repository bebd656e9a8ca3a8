"""Runs a `.tflite` on the real runtimes. They abort on some models, so each lives in a child process."""

import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from .flatbuffer import Tflite
from .source import map_samples

XNNPACK, BUILTIN, REFERENCE, MICRO = "xnnpack", "builtin", "reference", "micro"
LITERT = (XNNPACK, BUILTIN, REFERENCE)

_RESOLVERS = {XNNPACK: "AUTO", BUILTIN: "BUILTIN_WITHOUT_DEFAULT_DELEGATES", REFERENCE: "BUILTIN_REF"}
_MICRO_ARENA_BYTES = 64 << 20
_children = {}


class RuntimeCrash(Exception):
    """The runtime took its process down. Its last words are in the captured standard error."""


def run(model, samples, kernels=XNNPACK, raw=False):
    """The outputs of a `Tflite` or a path, by name.

    Float samples are quantized for an integer input, and quantized outputs come back as floats unless `raw`.
    """
    model = model if isinstance(model, Tflite) else Tflite(model)
    assert set(samples) == set(model.inputs)
    feeds = {name: _stored(tensor, samples[name]) for name, tensor in model.inputs.items()}
    if kernels == MICRO:
        results = in_child("micro", _run_micro, model.bytes, feeds, list(model.outputs))
    else:
        results = in_child("litert", _run_litert, model.bytes, feeds, kernels)
    return {
        name: results[name] if raw or not tensor.scales.size else tensor.dequantize(results[name])
        for name, tensor in model.outputs.items()
    }


def call(model, samples, key=None, kernels=XNNPACK):
    """The outputs of a signature for a list of `{name: array}`. One interpreter is resized to each in turn."""
    return in_child("litert", _call_signature, model.bytes, samples, key, kernels)


def undelegated_ops(model):
    """The names of the operators that XNNPACK leaves to the builtin kernels."""
    delegated = in_child("litert", _delegated_spans, model.bytes)
    index = model.tensors.index
    taken = set()
    for inputs, outputs in delegated:
        pending = [tensor for tensor in outputs if tensor not in inputs]
        while pending:
            operator = model.producer(model.tensors[pending.pop()])
            if operator and operator not in taken:
                taken.add(operator)
                pending += [index(tensor) for tensor in operator.inputs if tensor and index(tensor) not in inputs]
    return [operator.name for operator in model.operators if operator not in taken]


def in_child(child, function, *arguments):
    """Calls a module-level function in the named child process, which stays for the next call unless it dies."""
    if child not in _children:
        _children[child] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    try:
        return _children[child].submit(function, *arguments).result()
    except BrokenProcessPool:
        del _children[child]
        raise RuntimeCrash(f"{child} aborted") from None


def _stored(tensor, samples):
    assert samples.shape[1:] == tensor.shape, f"input {tensor.name}"
    if tensor.scales.size and samples.dtype.kind == "f":
        return tensor.quantize(samples)
    return samples.astype(tensor.type)


def _litert(content, kernels):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType[_RESOLVERS[kernels]]
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver, num_threads=1)
    interpreter.allocate_tensors()
    return interpreter


def _delegated_spans(content):
    details = _litert(content, XNNPACK)._get_ops_details()
    return [(list(op["inputs"]), list(op["outputs"])) for op in details if op["op_name"] == "DELEGATE"]


def _run_litert(content, feeds, kernels):
    interpreter = _litert(content, kernels)

    def invoke(sample):
        for detail in interpreter.get_input_details():
            interpreter.set_tensor(detail["index"], sample[detail["name"]])
        interpreter.invoke()
        return {detail["name"]: interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()}

    return map_samples(invoke, feeds)


def _call_signature(content, samples, key, kernels):
    runner = _litert(content, kernels).get_signature_runner(key)
    declared = {name: detail["shape_signature"] for name, detail in runner.get_input_details().items()}
    for sample in samples:
        for name, values in sample.items():
            assert all(size in (-1, own) for size, own in zip(declared[name], values.shape, strict=True)), name
    return [runner(**sample) for sample in samples]


def _run_micro(content, feeds, outputs):
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(content, arena_size=_MICRO_ARENA_BYTES)

    def invoke(sample):
        for position, value in enumerate(sample.values()):
            interpreter.set_input(value, position)
        interpreter.invoke()
        return {name: interpreter.get_output(position).copy() for position, name in enumerate(outputs)}

    return map_samples(invoke, feeds)


def vela(model, target):
    """Compiles a `Tflite` for "ethos-u55" or "ethos-u85", and returns how many operators Vela leaves to the CPU."""
    return int(re.search(r"CPU operators = (\d+)", _compile_with_vela(model, target))[1])


def vela_milliseconds(model):
    """What Vela expects one run to take on a U55."""
    summary = _compile_with_vela(model, "ethos-u55", "--verbose-cycle-estimate")
    return float(re.search(r"Inference time +([\d.]+) ms", summary)[1])


def _compile_with_vela(model, target, *flags):
    command = [sys.executable, "-m", "ethosu.vela", model.path, "--accelerator-config", f"{target}-128", *flags]
    process = subprocess.run([*command, "--output-dir", model.path.parent], capture_output=True, text=True, check=True)
    print(process.stdout)
    return process.stdout


def micro_arena(model):
    """The smallest arena in which TFLite Micro runs a `Tflite`, to within 1%."""
    too_small, enough = 1024, _MICRO_ARENA_BYTES
    while enough > 1.01 * too_small:
        middle = int((too_small * enough) ** 0.5)
        too_small, enough = (too_small, middle) if micro_loads(model, middle) else (middle, enough)
    return enough


def micro_loads(model, arena_bytes):
    try:
        in_child("micro", _load_micro, model.bytes, arena_bytes)
    except (RuntimeError, RuntimeCrash):
        return False
    return True


def _load_micro(content, arena_bytes):
    from tflite_micro.python.tflite_micro import runtime

    runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)
