"""Stand-ins for trained weights."""

import keras
import numpy as np


def randomize(model: keras.Model, images: np.ndarray, rng: np.random.Generator) -> None:
    """Keras's own initial weights let the image fade away, and the output would then test only the last biases."""
    for weight in model.trainable_weights:
        if len(weight.shape) > 1:
            inputs = np.prod(weight.shape[:-1])
            weight.assign(rng.standard_normal(weight.shape, np.float32) * np.float32(np.sqrt(2 / inputs)))
        elif weight.name in ("bias", "beta"):
            # A deep random network is chaotic unless most of its units are active.
            weight.assign(rng.normal(0.7 if weight.name == "beta" else 0, 0.2, weight.shape))
        else:
            weight.assign(rng.uniform(0.3, 0.8, weight.shape))
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)  # Gives each batch norm the statistics of these images.
