"""Writes samples as people keep them. Running a model that passes its input through shows what was read."""

import functools
import io

import numpy as np

from .command import quantize
from .onnx_sources import onnx_graph
from .source import scratch


@functools.cache
def passthrough(*shape, dtype=np.float32):
    return onnx_graph("y = Identity (x)", x=shape if None in shape else np.zeros((1, *shape), dtype)).path


def read(model, data, *flags):
    output = scratch("outputs.npz")
    quantize("run", model, "--data", data, "-o", output, *flags)
    return np.load(output)["y"]


def complaint(model, data, *flags):
    message = quantize("run", model, "--data", data, "-o", scratch("outputs.npz"), *flags, status=1).stderr
    assert "help:" in message
    return message


def npy(array):
    path = scratch("samples.npy")
    np.save(path, array)
    return path


def npz(save=np.savez, **arrays):
    path = scratch("samples.npz")
    save(path, **arrays)
    return path


def folder(files):
    root = scratch("samples")
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def text(content, name="samples.csv", encoding="utf-8"):
    return folder({name: content.encode(encoding)}) / name


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()
