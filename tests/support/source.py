"""A model to convert, together with what its own framework makes of some samples."""

import functools
import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SAMPLE_COUNT = 8

_serial = itertools.count()


@dataclass
class Source:
    path: Path
    samples: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]

    @functools.cached_property
    def data(self):
        """The samples as a file for `--data`."""
        return save_samples(self.samples)

    @functools.cached_property
    def ample_data(self):
        """Each sample four times: enough for accuracy recovery to run, and none is lost by being held out."""
        return save_samples({name: _four_of_each(values) for name, values in self.samples.items()})


def _four_of_each(samples):
    """Floats differ in their last digits, since exact copies count once."""
    factors = [1, 0.999999, 0.999998, 0.999997] if samples.dtype.kind == "f" else [1] * 4
    return np.stack([sample * sample.dtype.type(factor) for sample in samples for factor in factors])


@functools.cache
def _scratch_folder():
    return tempfile.TemporaryDirectory(prefix="quantize-tests-")


def scratch(name):
    """A path in a new folder that outlives the test, so that a source can be built once and shared."""
    folder = Path(_scratch_folder().name, str(next(_serial)))
    folder.mkdir()
    return folder / name


def save_samples(samples):
    path = scratch("samples.npz")
    np.savez(path, **samples)
    return path


def weights(*shape, seed=0, scale=1.0):
    """Normally distributed float32 values, the same for the same shape and seed."""
    return np.asarray(np.random.default_rng([seed, *shape]).normal(0, scale, shape), np.float32)


def random_samples(inputs, count=SAMPLE_COUNT, seed=0):
    """Samples for `{name: shape}`, uniform in -1..1. `None` in a shape counts as 1; an array stands for itself."""
    rng = np.random.default_rng(seed)
    return {
        name: shape
        if isinstance(shape, np.ndarray)
        else rng.uniform(-1, 1, (count, *(size or 1 for size in shape))).astype(np.float32)
        for name, shape in inputs.items()
    }


def tinted_images(count, *shape, seed=0):
    """Channels-first noise on a colour that differs between images, so that their averages do."""
    rng = np.random.default_rng(seed)
    return (rng.uniform(-1, 1, (count, *shape[:-2], 1, 1)) + rng.uniform(-0.3, 0.3, (count, *shape))).astype(np.float32)


def declared_shape(shape_or_samples):
    return shape_or_samples.shape[1:] if isinstance(shape_or_samples, np.ndarray) else tuple(shape_or_samples)


def map_samples(function, samples):
    """Calls `function` with each sample's `{name: array}`, and stacks the dicts that it returns."""
    rows = zip(*samples.values(), strict=True)
    results = [function(dict(zip(samples, map(np.asarray, row), strict=True))) for row in rows]
    return {name: np.stack([np.asarray(result[name]) for result in results]) for name in results[0]}
