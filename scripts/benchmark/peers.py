"""`peers.py STEP SOURCE SAMPLES OUTPUT` runs one step of another tool. A step imports only what it needs."""

import sys
from pathlib import Path

import numpy as np

from . import CORES


def tflite_converter(source: Path, samples: np.ndarray) -> bytes:
    import tensorflow as tf

    from .sources import converter_for

    converter = converter_for(source)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.representative_dataset = lambda: ([np.array(sample[None])] for sample in samples)
    converter.inference_output_type = tf.int8
    if samples.dtype == np.float32:
        converter.inference_input_type = tf.int8
    return converter.convert()


def float_model(source: Path, _: np.ndarray) -> bytes:
    from .sources import float_tflite

    return float_tflite(source)


def ai_edge_quantizer(source: Path, samples: np.ndarray) -> bytes:
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_quantizer import calibrator, quantizer, recipe

    ((signature, ports),) = Interpreter(model_path=str(source)).get_signature_list().items()
    tool = quantizer.Quantizer(str(source), recipe.static_wi8_ai8())
    feeds = [{ports["inputs"][0]: np.asarray(sample[None])} for sample in samples]
    mode = calibrator.CalibrationMode.CALIBRATION_PROFILER_BASED
    ranges = tool.calibrate({signature: feeds}, num_threads=CORES, mode=mode)
    return tool.quantize(ranges, enable_progress_report=False).quantized_model


STEPS = {step.__name__: step for step in (tflite_converter, float_model, ai_edge_quantizer)}

if __name__ == "__main__":
    name, source, samples, output = sys.argv[1:]
    Path(output).write_bytes(STEPS[name](Path(source), np.load(samples, mmap_mode="r")))
