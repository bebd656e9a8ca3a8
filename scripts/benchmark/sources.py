"""Source models in TensorFlow's own hands: a frozen graph, a `.keras` file or a SavedModel, of one input and output."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from . import REPOSITORY

FASHION, FASHION_IMAGES = REPOSITORY / "testdata/fashion.pb", REPOSITORY / "testdata/fashion.npz"
FROZEN_INPUT, FROZEN_SHAPE, FROZEN_OUTPUT = "image", (1, 28, 28, 1), "head/BiasAdd"


def graph_def(source: Path) -> tf.compat.v1.GraphDef:
    return tf.compat.v1.GraphDef.FromString(source.read_bytes())


def outputs_of(source: Path, samples: np.ndarray) -> np.ndarray:
    if source.suffix == ".pb":
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def(source), name="")
        return tf.compat.v1.Session(graph=graph).run(f"{FROZEN_OUTPUT}:0", {f"{FROZEN_INPUT}:0": samples})
    if source.suffix == ".keras":
        return tf.keras.models.load_model(source).predict(samples, batch_size=1, verbose=0)
    model = tf.saved_model.load(str(source))
    serve = model.signatures["serving_default"]
    return np.concatenate([output for sample in samples for output in serve(tf.constant(sample[None])).values()])


def converter_for(source: Path) -> tf.lite.TFLiteConverter:
    if source.suffix == ".pb":
        return tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(str(source), [FROZEN_INPUT], [FROZEN_OUTPUT])
    if source.suffix == ".keras":
        return tf.lite.TFLiteConverter.from_keras_model(tf.keras.models.load_model(source))
    return tf.lite.TFLiteConverter.from_saved_model(str(source))


def float_tflite(source: Path) -> bytes:
    """It has a signature, which ai-edge-quantizer needs and `from_frozen_graph` does not give."""
    if source.suffix != ".pb":
        return converter_for(source).convert()

    @tf.function(autograph=False)
    def serve(image: tf.Tensor) -> tf.Tensor:
        return tf.import_graph_def(graph_def(source), {f"{FROZEN_INPUT}:0": image}, [f"{FROZEN_OUTPUT}:0"])[0]

    function = serve.get_concrete_function(tf.TensorSpec(FROZEN_SHAPE))
    return tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert()
