"""Runs the `quantize` program."""

import os
import subprocess
from pathlib import Path

from .flatbuffer import Tflite
from .source import Source, save_samples, scratch

REPOSITORY = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("QUANTIZE", REPOSITORY / "target/release/quantize")).resolve()
HANG_SECONDS = 600


class Converted(Tflite):
    """A model that `quantize` wrote, and what it printed meanwhile."""

    def __init__(self, path, process):
        super().__init__(path)
        self.stdout = process.stdout
        self.stderr = process.stderr


def quantize(*arguments, status=0, **options):
    """Runs the program, checks its exit status and returns the finished process. Options go to `subprocess.run`."""
    command = [str(part) for part in (BINARY, *arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS, **options)
    transcript = f"{' '.join(command)}\n{process.stdout}{process.stderr}"
    assert process.returncode == status, transcript
    assert "panicked" not in process.stderr, transcript
    return process


def convert(source, *flags, data=True):
    """Converts a `Source` or a path. `data` is a dict of samples, a path, `None`, or `True` for the source's own."""
    output = scratch("converted.tflite")
    return Converted(output, quantize(*_model_and_data(source, data), "-o", output, *flags))


def refusal(source, *flags, data=True, status=1):
    """Like `convert`, but the conversion must fail and write nothing. Returns the message."""
    output = scratch("converted.tflite")
    process = quantize(*_model_and_data(source, data), "-o", output, *flags, status=status)
    assert not list(output.parent.iterdir())
    return process.stderr


def _model_and_data(source, data):
    if data is True:
        data = source.data if isinstance(source, Source) else None
    elif isinstance(data, dict):
        data = save_samples(data)
    path = source.path if isinstance(source, Source) else source
    return [path, "--data", data] if data else [path]
