"""What the end-to-end tests share. A typical test builds a source, converts it and judges the result:

    source = frozen_graph(lambda x: tf.nn.relu(x), x=(1, 4))
    model = convert(source, "--scheme", "float32")
    assert model.ops == ["RELU"]
    assert_matches(model, source, FLOAT_DB)

Samples and results are dicts of arrays by tensor name. Each array has the tensor's whole shape, after a first axis
that counts samples.
"""

from .command import BINARY, REPOSITORY, Converted, convert, quantize, refusal
from .flatbuffer import Operator, Tensor, Tflite, with_metadata
from .measures import FLOAT_DB, INT8_DB, assert_close, assert_matches, sqnr
from .onnx_sources import onnx_graph, onnx_source
from .pytorch_sources import pytorch_outputs, pytorch_source, run_with_pytorch
from .random_graphs import random_graph
from .runtimes import (
    BUILTIN,
    LITERT,
    MICRO,
    REFERENCE,
    XNNPACK,
    RuntimeCrash,
    call,
    micro_arena,
    micro_loads,
    run,
    undelegated_ops,
    vela,
)
from .source import Source, random_samples, save_samples, scratch, tinted_images, weights
from .tasks import run_in_mediapipe
from .tensorflow_sources import float_tflite, frozen_graph, keras, keras_source, saved_model, tf

__all__ = [
    "BINARY",
    "BUILTIN",
    "FLOAT_DB",
    "INT8_DB",
    "LITERT",
    "MICRO",
    "REFERENCE",
    "REPOSITORY",
    "XNNPACK",
    "Converted",
    "Operator",
    "RuntimeCrash",
    "Source",
    "Tensor",
    "Tflite",
    "assert_close",
    "assert_matches",
    "call",
    "convert",
    "float_tflite",
    "frozen_graph",
    "keras",
    "keras_source",
    "micro_arena",
    "micro_loads",
    "onnx_graph",
    "onnx_source",
    "pytorch_outputs",
    "pytorch_source",
    "quantize",
    "random_graph",
    "random_samples",
    "refusal",
    "run",
    "run_in_mediapipe",
    "run_with_pytorch",
    "save_samples",
    "saved_model",
    "scratch",
    "sqnr",
    "tf",
    "tinted_images",
    "undelegated_ops",
    "vela",
    "weights",
    "with_metadata",
]
