"""Turns a trained PyTorch, TensorFlow, TFLite, Keras or ONNX model into a small, fast, accurate `.tflite`.

    result = quantize.convert("model.onnx", data=samples, channels_last=True)
    result.save("model.tflite")
    print(result.report)

Each function mirrors a command of the `quantize` program, and takes its options as keyword arguments.
"""

from ._commands import calibrate, compare, convert, inspect, merge, run
from ._errors import (
    AccuracyError,
    DataError,
    Error,
    FileError,
    InternalError,
    ModelError,
    OptionsError,
    QuantizeWarning,
    UnsupportedError,
)
from ._native import VERSION as __version__
from ._results import Figures, Inspection, Report, Result, Statistics

__all__ = [
    "AccuracyError",
    "DataError",
    "Error",
    "Figures",
    "FileError",
    "Inspection",
    "InternalError",
    "ModelError",
    "OptionsError",
    "QuantizeWarning",
    "Report",
    "Result",
    "Statistics",
    "UnsupportedError",
    "__version__",
    "calibrate",
    "compare",
    "convert",
    "inspect",
    "merge",
    "run",
]

# Tracebacks and pickles then use the public names.
for _public in (globals()[_name] for _name in __all__):
    if isinstance(_public, type):
        _public.__module__ = __name__
