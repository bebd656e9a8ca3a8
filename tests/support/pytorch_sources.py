"""`.pt2` sources, with PyTorch's outputs as the expected values. PyTorch has a Python of its own: $PYTORCH_PYTHON.

A model is an expression for a module or a function, such as `nn.Conv2d(3, 4, 1)` or `lambda x, y: x @ y`. It may name
what `tests/pytorch/models.py` defines. Each input is a shape, which gets random float samples, or its array of samples.
"""

import functools
import importlib.util
import os
import pickle
import subprocess
from pathlib import Path

from .source import Source, random_samples, scratch

WORKER = Path(__file__).resolve().parents[1] / "pytorch/worker.py"


def pytorch_source(code, /, *, constants=None, decomposed=False, open_axes=None, **inputs):
    """The inputs are in the order of `forward`'s parameters. `open_axes` lists those that an input leaves open."""
    samples, path = random_samples(inputs), scratch("model.pt2")
    return Source(path, samples, _ask(code, constants or {}, samples, str(path), decomposed, open_axes or {}))


def pytorch_outputs(code, samples):
    return _ask(code, {}, samples, None, False, {})


def run_with_pytorch(*arguments):
    """Runs that Python, in which the installed `quantize` package can then be imported too."""
    package = scratch("quantize")
    package.symlink_to(Path(importlib.util.find_spec("quantize").origin).parent)
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    subprocess.run([os.environ["PYTORCH_PYTHON"], *arguments], env=environment, check=True)


@functools.cache
def _worker():
    return subprocess.Popen([os.environ["PYTORCH_PYTHON"], WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _ask(*request):
    worker = _worker()
    pickle.dump(request, worker.stdin)
    worker.stdin.flush()
    answer = pickle.load(worker.stdout)
    assert isinstance(answer, dict), answer
    return answer
