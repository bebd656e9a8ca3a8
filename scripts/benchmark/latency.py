"""The cost model's estimate of each model in each scheme, beside its time in LiteRT."""

import json
import statistics
import subprocess
from pathlib import Path

import numpy as np

from . import litert, report
from .case import Case

SCHEMES = ("float32", "dynamic", "int8", "int16x8")
# The slowest of these models take seconds, and do not vary much.
LEAST_RUNS = 3


def measure(quantize: Path, cases: list[Case], scratch: Path) -> str:
    rows, factors = [], []
    for case in cases:
        pairs = [milliseconds(quantize, case, scheme, scratch) for scheme in SCHEMES]
        rows.append([case.title, *(" / ".join(map(report.figure, pair)) for pair in pairs)])
        factors += [max(pair) / min(pair) for pair in pairs]
    summary = (
        "Milliseconds by the cost model, and then in LiteRT on one thread. They differ by a factor of "
        f"{statistics.median(factors):.2f} in the median, and of {max(factors):.2f} at worst."
    )
    return f"{summary}\n\n{report.table(['Model', *(f'`{scheme}`' for scheme in SCHEMES)], rows)}"


def milliseconds(quantize: Path, case: Case, scheme: str, scratch: Path) -> tuple[float, float]:
    output, flags = scratch / "timed.tflite", ["--effort", "fast", "--samples", "4", "--allow-poor", "--json"]
    command = [quantize, case.source, "--data", case.samples, "-o", output, "--scheme", scheme, *flags, *case.flags]
    facts = json.loads(subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout)
    measured = litert.latency(output, np.load(case.samples)[0], threads=1, least_runs=LEAST_RUNS)
    return facts["process"]["estimated_milliseconds"], 1e3 * measured
