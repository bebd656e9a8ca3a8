"""Sources that TensorFlow and Keras build, and run for the expected values.

`build` takes the inputs as keyword arguments and returns a tensor, named `y`, or a dict of tensors by name. Each input
is given as a shape, which gets random float samples, or as its array of samples.
"""

import importlib

from .flatbuffer import Tflite
from .runtimes import BUILTIN, run
from .source import Source, declared_shape, map_samples, random_samples, scratch


class _LazyModule:
    """Imports on first use: TensorFlow takes seconds to load, and many tests do without it."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest probes every global of a test module.
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


tf = _LazyModule("tensorflow")
keras = _LazyModule("keras")


def frozen_graph(build, /, **inputs):
    """A binary GraphDef."""
    samples = random_samples(inputs)
    with tf.Graph().as_default() as graph, _session() as session:
        placeholders, outputs = _build_graph(build, inputs, samples)
        expected = map_samples(
            lambda sample: session.run(outputs, {placeholders[n]: sample[n] for n in sample}), samples
        )
    path = scratch("model.pb")
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return Source(path, samples, expected)


def float_tflite(build, /, **inputs):
    """What TFLiteConverter makes of the graph, with LiteRT's outputs."""
    samples = random_samples(inputs)
    with tf.Graph().as_default(), _session() as session:
        placeholders, outputs = _build_graph(build, inputs, samples)
        ends = list(placeholders.values()), list(outputs.values())
        content = tf.compat.v1.lite.TFLiteConverter.from_session(session, *ends).convert()
    path = scratch("model.tflite")
    path.write_bytes(content)
    return Source(path, samples, run(Tflite(path), samples, BUILTIN))


def saved_model(build, tracked=(), /, **inputs):
    """A TF2 SavedModel with debug info. `tracked` lists the `tf.Variable`s that `build` uses."""
    samples = random_samples(inputs)
    specs = {name: tf.TensorSpec(declared_shape(inputs[name]), samples[name].dtype, name) for name in inputs}
    module = tf.Module()
    module.tracked = list(tracked)
    function = tf.function(lambda **tensors: _named(build(**tensors)), autograph=False).get_concrete_function(**specs)
    path = scratch("saved_model")
    tf.saved_model.save(module, str(path), function, tf.saved_model.SaveOptions(save_debug_info=True))
    expected = map_samples(lambda sample: function(**{name: tf.constant(sample[name]) for name in sample}), samples)
    return Source(path, samples, expected)


def keras_source(model, suffix=".keras", /, **inputs):
    """A Functional model saved as `.keras` or `.h5`. Inputs that are not given get random samples."""
    samples = random_samples({tensor.name: inputs.get(tensor.name, tensor.shape) for tensor in model.inputs})
    path = scratch("model" + suffix)
    model.save(path)

    def predict(sample):
        outputs = model(keras.tree.pack_sequence_as(model.input, list(sample.values())), training=False)
        return dict(zip(model.output_names, keras.tree.flatten(outputs), strict=True))

    return Source(path, samples, map_samples(predict, samples))


def _named(outputs):
    return outputs if isinstance(outputs, dict) else {"y": outputs}


def _build_graph(build, inputs, samples):
    placeholders = {
        name: tf.compat.v1.placeholder(samples[name].dtype, declared_shape(inputs[name]), name) for name in inputs
    }
    outputs = {name: tf.identity(tensor, name) for name, tensor in _named(build(**placeholders)).items()}
    assert [tensor.op.name for tensor in outputs.values()] == list(outputs), "an output's name is taken"
    return placeholders, outputs


def _session():
    """Without graph optimization, which would take longer than running these tiny models."""
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return tf.compat.v1.Session(config=config)
