"""Recurrent models for a microcontroller: beside TFLiteConverter, and as their sequences grow."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from . import process, report

FEATURES, UNITS, CLASSES = 6, 32, 4
STEPS, MORE_STEPS = 100, 1000
# With fewer, the outputs that lie beyond those of calibration decide the SQNR, for either tool.
FITTED, JUDGED = 500, 200
FLAGS = ["--target", "micro", "--io", "int8", "--strip-traces"]
MOST_ARENA_BYTES = 1 << 20


def measure(quantize: Path, scratch: Path) -> str:
    beside, growth = [], []
    for kind in ("LSTM", "GRU"):
        for steps in (STEPS, MORE_STEPS):
            model, source, samples = prepare(kind, steps, scratch)
            ours = scratch / "ours.tflite"
            usage = process.typical([quantize, source, "--data", samples, "-o", ours, *FLAGS])
            shown = [report.TIME.show(usage.seconds), report.MEMORY.show(usage.peak_bytes)]
            growth.append([kind, f"{steps:,}", f"{ours.stat().st_size:,} bytes", *shown])
            if steps == STEPS:
                beside.append([kind, "`quantize`", *judge(ours, model)])
                beside += [["", *row] for row in peer_rows(source, samples, model)]
    method = (
        f"One layer of {UNITS} units over {STEPS} steps of {FEATURES} features, then a dense layer, with random "
        f"weights, for `{' '.join(FLAGS)}`. The arena is the smallest in which TFLite Micro loads the file, and the "
        f"SQNR is in Micro, on {JUDGED} samples other than the {FITTED} of calibration. TFLiteConverter's state is "
        "reset before each; ours needs no reset."
    )
    tables = [
        report.table(["Layer", "Tool", "Size", "Arena", "SQNR"], beside),
        report.table(["Layer", "Steps", "Size", "Time", "Peak memory"], growth),
    ]
    return "\n\n".join([method, *tables])


def sequences(count: int, steps: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=(count, steps, FEATURES)).astype(np.float32)


def prepare(kind: str, steps: int, scratch: Path) -> tuple[Any, Path, Path]:
    """In Keras 2, from which TFLiteConverter can fuse an LSTM."""
    import tf_keras

    tf_keras.utils.set_random_seed(0)
    x = tf_keras.Input((steps, FEATURES), batch_size=1)
    model = tf_keras.Model(x, tf_keras.layers.Dense(CLASSES)(getattr(tf_keras.layers, kind)(UNITS)(x)))
    source, samples = scratch / "recurrent.keras", scratch / "sequences.npy"
    model.save(source)
    np.save(samples, sequences(FITTED, steps, seed=0))
    return model, source, samples


def peer_rows(source: Path, samples: Path, model: Any) -> list[list[str]]:
    """Its int8 model or, if that fails, its float one too."""
    rows, theirs = [], source.with_name("theirs.tflite")
    for scheme in ("int8", "float32"):
        tool = f"TFLiteConverter, {scheme}"
        try:
            process.run(process.module("recurrent", source, samples, scheme, theirs))
        except process.Failure as failure:
            rows.append([tool, f"Fails: {failure}", "", ""])
        else:
            return [*rows, [tool, *judge(theirs, model, resets=True)]]
    return rows


def convert_with_tensorflow(source: str, samples: str, scheme: str) -> bytes:
    import tensorflow as tf
    import tf_keras

    converter = tf.lite.TFLiteConverter.from_keras_model(tf_keras.models.load_model(source))
    if scheme == "int8":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.representative_dataset = lambda: ([sample[None]] for sample in np.load(samples))
        converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()


def judge(path: Path, model: Any, resets: bool = False) -> list[str]:
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(str(path), arena_size=MOST_ARENA_BYTES)
    going_in, coming_out = interpreter.get_input_details(0), interpreter.get_output_details(0)
    signal = noise = 0.0
    for sample in sequences(JUDGED, STEPS, seed=1)[:, None]:
        if resets:
            interpreter.reset()
        scale, zero = grid(going_in)
        stored = sample if going_in["dtype"] == np.float32 else np.rint(sample / scale + zero).clip(-128, 127)
        interpreter.set_input(stored.astype(going_in["dtype"]), 0)
        interpreter.invoke()
        scale, zero = grid(coming_out)
        wanted, got = model(sample).numpy(), (interpreter.get_output(0).astype(np.float32) - zero) * scale
        signal, noise = signal + np.sum(wanted**2), noise + np.sum((wanted - got) ** 2)
    sqnr = report.SQNR.show(10 * np.log10(signal / noise))
    return [f"{path.stat().st_size:,} bytes", f"{smallest_arena(path):,} bytes", sqnr]


def grid(details: dict[str, Any]) -> tuple[float, int]:
    parameters = details["quantization_parameters"]
    return (1.0, 0) if details["dtype"] == np.float32 else (parameters["scales"][0], parameters["zero_points"][0])


def smallest_arena(path: Path) -> int:
    """Micro may crash in too small a one, so each trial is a process."""
    script = "import sys; from tflite_micro.python.tflite_micro import runtime as r; "
    script += "r.Interpreter.from_file(sys.argv[1], arena_size=int(sys.argv[2]))"
    too_small, enough = 1024, 1 << 15
    while enough - too_small > 16:
        middle = (too_small + enough) // 32 * 16
        try:
            process.run([sys.executable, "-c", script, path, str(middle)])
            enough = middle
        except process.Failure:
            too_small = middle
    return enough


if __name__ == "__main__":
    *given, output = sys.argv[1:]
    Path(output).write_bytes(convert_with_tensorflow(*given))
