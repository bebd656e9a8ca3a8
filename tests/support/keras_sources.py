"""Keras models with random weights, built by Keras 3 or by Keras 2, and saved in both file formats."""

import importlib
import warnings

import numpy as np

from .source import Source, declared_shape, map_samples, random_samples, scratch
from .tensorflow_sources import tf

SUFFIXES = (".keras", ".h5")


def keras_module(version):
    return importlib.import_module({2: "tf_keras", 3: "keras"}[version])


def functional(version, build, *inputs):
    """`build` takes the Keras module and one tensor for each input, which is a shape after the batch or its samples."""
    keras = keras_module(version)
    samples = random_samples(
        {f"x{index}": given if isinstance(given, np.ndarray) else (1, *given) for index, given in enumerate(inputs)}
    )
    tensors = [
        keras.Input(declared_shape(rows)[1:], dtype=rows.dtype.name, name=name) for name, rows in samples.items()
    ]
    model = keras.Model(tensors if len(tensors) > 1 else tensors[0], build(keras, *tensors))
    return randomized(model), samples


def randomized(model):
    """Keras starts biases at 0 and scales at 1, which would hide a weight in the wrong place."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if "variance" in weight.name or "gamma" in weight.name:
            weight.assign(rng.uniform(0.5, 2, weight.shape).astype(np.float32))
        elif "count" not in weight.name:
            weight.assign(rng.normal(0, 0.4, weight.shape).astype(np.float32))
    for layer in model.layers:
        if type(layer).__name__ == "Normalization":  # It keeps a copy of its weights.
            layer.finalize_state()
    return model


def saved(model, samples, suffixes=SUFFIXES, names=None, traced=False):
    """One `Source` for each suffix. `names` are those of the outputs, where they are not their layers' own.

    A `traced` model runs as a graph, as it does in `predict`, where preprocessing layers make floats of integers.
    """
    call = tf.function(model, autograph=False) if traced else model

    def predict(sample):
        tensors = [tf.constant(value) for value in sample.values()]
        outputs = tf.nest.flatten(call(tensors if len(tensors) > 1 else tensors[0], training=False))
        return dict(zip(names or _numbered(model.output_names), outputs, strict=True))

    expected = map_samples(predict, samples)
    return [Source(save(model, suffix), samples, expected) for suffix in suffixes]


def save(model, suffix):
    path = scratch("model" + suffix)
    with warnings.catch_warnings(action="ignore"):  # That `.h5` is a legacy format.
        model.save(str(path))
    return path


def _numbered(names):
    return [f"{name}_{names[:at].count(name)}" if name in names[:at] else name for at, name in enumerate(names)]
