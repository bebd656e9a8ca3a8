"""What one more calibration sample costs, beside one float inference under XNNPACK."""

from pathlib import Path

import numpy as np

from . import CORES, litert, process
from .case import Case
from .results import Calibration

# The final check takes a bounded number of samples. Both runs have more, so that it cancels with the other fixed costs.
BASE_SAMPLES = 64
EXTRA_SECONDS, MOST_EXTRA_SAMPLES, MOST_EXTRA_BYTES = 4, 10_000, 400_000_000


def measure(quantize: Path, case: Case, scratch: Path) -> Calibration:
    samples = np.load(case.samples)
    xnnpack = litert.latency(case.float_model, samples[0], CORES)
    most = min(MOST_EXTRA_SAMPLES, MOST_EXTRA_BYTES // samples[0].nbytes)
    extra = max(BASE_SAMPLES, min(int(EXTRA_SECONDS / xnnpack), most))

    def seconds(count: int) -> float:
        data = scratch / "repeated.npy"
        np.save(data, samples[np.arange(count) % len(samples)])
        command = case.command(quantize, "fast", data, scratch / "int8.tflite")
        return process.typical([*command, "--threads", str(CORES)]).seconds

    return Calibration(case.title, CORES, (seconds(BASE_SAMPLES + extra) - seconds(BASE_SAMPLES)) / extra, xnnpack)
