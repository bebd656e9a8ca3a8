"""Runs models of one input and one output in LiteRT, with XNNPACK.

`litert.py MODEL SAMPLES EXPECTED RESULT` scores a model in a process of its own, since a bad one can abort LiteRT.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

LEAST_RUNS, LEAST_SECONDS = 20, 1


class Runner:
    def __init__(self, model: Path, threads: int) -> None:
        self.interpreter = Interpreter(model_content=model.read_bytes(), num_threads=threads)
        self.interpreter.allocate_tensors()
        (self.input,) = self.interpreter.get_input_details()
        (self.output,) = self.interpreter.get_output_details()

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        """Takes and gives real numbers, whatever the model's types."""
        scale, zero = self.input["quantization"]
        if scale:
            limits = np.iinfo(self.input["dtype"])
            sample = np.clip(np.round(sample / scale) + zero, limits.min, limits.max)
        self.interpreter.set_tensor(self.input["index"], sample[None].astype(self.input["dtype"]))
        self.interpreter.invoke()
        scale, zero = self.output["quantization"]
        return (self.interpreter.get_tensor(self.output["index"])[0].astype(np.float64) - zero) * (scale or 1)


def sqnr(model: Path, samples: np.ndarray, expected: np.ndarray) -> float:
    run = Runner(model, threads=1)
    actual = np.stack([run(sample) for sample in samples])
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        raise ValueError("the output has the wrong shape, or is not finite")
    return float(10 * np.log10(np.square(expected, dtype=np.float64).sum() / np.square(actual - expected).sum()))


def latency(model: Path, sample: np.ndarray, threads: int, least_runs: int = LEAST_RUNS) -> float:
    """The median seconds of one inference."""
    run = Runner(model, threads)
    run(sample)
    times: list[float] = []
    end = time.perf_counter() + LEAST_SECONDS
    while (start := time.perf_counter()) < end or len(times) < least_runs:
        run.interpreter.invoke()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    model, unseen, expected, result = map(Path, sys.argv[1:])
    samples = np.load(unseen)
    result.write_text(json.dumps([sqnr(model, samples, np.load(expected)), latency(model, samples[0], threads=1)]))
