"""Runs a model on LiteRT's GPU accelerator alone, over the software Vulkan driver in $VULKAN_PREFIX."""

import os
from pathlib import Path
from unittest import mock

import numpy as np

from .runtimes import in_child
from .source import map_samples


def run_on_gpu(model, samples):
    """Like `run`, for a model without quantized inputs or outputs. It fails if any op is rejected."""
    prefix = Path(os.environ["VULKAN_PREFIX"])
    driver = {
        "VK_ICD_FILENAMES": str(next(prefix.glob("share/vulkan/icd.d/lvp*.json"))),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
    }
    feeds = {name: samples[name].astype(tensor.type) for name, tensor in model.inputs.items()}
    outputs = {name: (tensor.shape, tensor.type) for name, tensor in model.outputs.items()}
    with mock.patch.dict(os.environ, driver):
        return in_child("gpu", _run, str(model.path), feeds, outputs)


def _run(path, feeds, outputs):
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator

    model = CompiledModel.from_file(path, hardware_accel=HardwareAccelerator.GPU)
    (key,) = model.get_signature_list()
    given = {name: model.create_input_buffer_by_name(key, name) for name in feeds}
    taken = {name: model.create_output_buffer_by_name(key, name) for name in outputs}

    def call(sample):
        for name, buffer in given.items():
            buffer.write(np.ascontiguousarray(sample[name]))
        model.run_by_name(key, given, taken)
        return {
            name: taken[name].read(int(np.prod(shape)), np.dtype(dtype)).reshape(shape)
            for name, (shape, dtype) in outputs.items()
        }

    return map_samples(call, feeds)
