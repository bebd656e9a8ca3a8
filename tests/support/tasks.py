"""Runs a model in MediaPipe Tasks, which has a Python of its own."""

import json
import os
import subprocess

import numpy as np

from .command import REPOSITORY
from .source import scratch


def run_in_mediapipe(task, path, pixels):
    """What `tests/mediapipe_tasks/worker.py` prints for each image."""
    images, worker = scratch("images.npy"), REPOSITORY / "tests/mediapipe_tasks/worker.py"
    np.save(images, pixels)
    process = subprocess.run(
        [os.environ["MEDIAPIPE_PYTHON"], worker, task, path, images], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)
