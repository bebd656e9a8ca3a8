"""The benchmark of docs/benchmarks.md. `scripts/bench` sets up its packages and runs it."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
