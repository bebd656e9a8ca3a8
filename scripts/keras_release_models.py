"""Saves small models with whichever Keras can be imported, each with samples and what `predict` makes of them.

`make_keras_releases.py` runs this under each release, so it must work from Python 3.7 on.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

VERSION = tuple(int(number) for number in keras.__version__.split(".")[:2])
RANDOM = np.random.RandomState(0)

# Padding (0) at the end, at the start and in the middle.
TOKENS = np.array([[3, 1, 0, 0, 0], [0, 0, 2, 5, 4], [1, 0, 6, 0, 2]], np.int32)
OTHER_TOKENS = np.array([[3, 0, 2, 0, 0], [0, 1, 2, 0, 4], [1, 2, 6, 0, 0]], np.int32)
SEQUENCES = RANDOM.normal(size=(3, 5, 4)).astype(np.float32)
VECTORS = RANDOM.normal(size=(3, 4)).astype(np.float32)
IMAGES = RANDOM.normal(size=(3, 4, 7, 2)).astype(np.float32)
BYTES = RANDOM.randint(0, 256, (3, 4, 8, 2)).astype(np.uint8)
SOUNDS = RANDOM.randint(-20000, 20000, (3, 4)).astype(np.int16)


def words(ids: Any) -> Any:
    return layers.Embedding(7, 4, mask_zero=True)(ids)


def with_average(sequence: Any) -> list[Any]:
    """The average shows which mask the sequence has."""
    return [sequence, layers.GlobalAveragePooling1D()(sequence)]


def merges(ids: Any, other_ids: Any, plain: Any) -> list[Any]:
    first, second = words(ids), words(other_ids)
    outputs = with_average(layers.Concatenate(axis=1)([first, second]))
    for merge in (layers.Add, layers.Multiply, layers.Maximum, layers.Concatenate):
        outputs += with_average(merge()([first, second])) + with_average(merge()([first, plain]))
    return outputs


def recurrent(ids: Any, state: Any) -> list[Any]:
    both_ways = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(words(ids))
    from_state = layers.GRU(4, recurrent_activation="hard_sigmoid", return_sequences=True)
    return with_average(both_ways) + with_average(from_state(words(ids), initial_state=state))


def given_mask(sequence: Any, kept: Any) -> list[Any]:
    return with_average(layers.GRU(2, return_sequences=True)(sequence, mask=kept))


def upsampling(image: Any) -> list[Any]:
    return [layers.UpSampling2D((3, 2), interpolation=method)(image) for method in ("nearest", "bilinear")]


def attention(ids: Any, other_ids: Any) -> list[Any]:
    outputs = with_average(layers.Attention()([words(ids), words(other_ids)]))
    outputs += with_average(layers.AdditiveAttention()([words(ids), words(other_ids)], use_causal_mask=True))
    for dropout in (0.0, 0.1):
        outputs += with_average(layers.MultiHeadAttention(2, 2, dropout=dropout)(words(ids), words(other_ids)))
    return outputs


def transformer(ids: Any) -> list[Any]:
    x = words(ids)
    for _ in range(2):
        x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(1, 2, dropout=0.1)(x, x)]))
    return with_average(x)


def preprocessing(image: Any) -> list[Any]:
    augmented = layers.RandomRotation(0.2)(layers.RandomFlip()(image))
    return [
        layers.Rescaling(1 / 255)(layers.Resizing(6, 5)(augmented)),
        layers.Resizing(3, 3, crop_to_aspect_ratio=True)(image),
        layers.CenterCrop(3, 4)(image),
    ]


def resized_bytes(image: Any) -> list[Any]:
    """Doubling makes sixteenths, which every runtime computes exactly, so all of them round alike."""
    return [keras.ops.image.resize(image, (8, 16)), layers.UpSampling2D(interpolation="bilinear")(image)]


def output_padding(image: Any) -> list[Any]:
    return [layers.Activation("tanh")(layers.Conv2DTranspose(1, 3, strides=2, output_padding=1)(image))]


def types(sound: Any, vector: Any) -> list[Any]:
    inner = keras.Input((4,))
    squares = keras.Model(inner, layers.Multiply()([inner, inner]))
    return [squares(sound), layers.Flatten(dtype="int32")(layers.Rescaling(9.0)(vector))]


def dict_outputs(vector: Any, ordered: bool = False) -> list[Any]:
    inner, keys = keras.Input((4,)), (10, 2, 30)
    heads = [(key, layers.Dense(2)(inner)) for key in keys]
    results = keras.Model(inner, OrderedDict(heads) if ordered else dict(heads))(vector)
    return [layers.Concatenate()([results[key] for key in keys])]


def ordered_outputs(vector: Any) -> list[Any]:
    return dict_outputs(vector, ordered=True)


def lora(vector: Any) -> list[Any]:
    return [keras.Sequential([layers.Dense(4, lora_rank=2), layers.Dense(2)])(vector)]


# Each model with the first release that can build it, and its samples.
MODELS: list[tuple[Any, tuple[int, int], list[np.ndarray]]] = [
    (merges, (2, 2), [TOKENS, OTHER_TOKENS, SEQUENCES]),
    (recurrent, (2, 2), [TOKENS, VECTORS]),
    (upsampling, (2, 2), [IMAGES]),
    (output_padding, (2, 2), [IMAGES]),
    (given_mask, (2, 15), [SEQUENCES, TOKENS > 0]),
    (attention, (2, 15), [TOKENS, OTHER_TOKENS]),
    (transformer, (2, 15), [TOKENS]),
    (preprocessing, (2, 15), [BYTES]),
    (types, (2, 15), [SOUNDS, VECTORS]),
    (dict_outputs, (2, 15), [VECTORS]),
    (resized_bytes, (3, 3), [BYTES]),
    (lora, (3, 3), [VECTORS]),
    (ordered_outputs, (3, 8), [VECTORS]),
]


def save(build: Any, samples: list[np.ndarray], folder: Path) -> None:
    feeds = {f"x{index}": rows for index, rows in enumerate(samples)}
    # Some releases cannot merge masked tensors whose batch size is open.
    inputs = [keras.Input(batch_shape=rows[:1].shape, dtype=rows.dtype.name, name=name) for name, rows in feeds.items()]
    model = keras.Model(inputs, build(*inputs))
    model.set_weights([RANDOM.normal(0, 0.5, weight.shape) for weight in model.get_weights()])
    # One sample at a time, as the converted model takes them.
    results = [model.predict([rows[at : at + 1] for rows in samples], verbose=0) for at in range(len(samples[0]))]
    results = [result if isinstance(result, (list, tuple)) else [result] for result in results]
    outputs = {f"y{index}": np.stack([result[index] for result in results]) for index in range(len(results[0]))}
    arrays: dict[str, Any] = {**{name: rows[:, None] for name, rows in feeds.items()}, **outputs}
    np.savez(folder / f"{build.__name__}.npz", **arrays)
    model.save(str(folder / (build.__name__ + (".keras" if VERSION >= (3, 0) else ".h5"))))


def main() -> None:
    release, folder = sys.argv[1:]
    if keras.__version__ != release:
        sys.exit(f"Keras {keras.__version__} was imported in place of {release}")
    for build, since, samples in MODELS:
        if since <= VERSION:
            save(build, samples, Path(folder))


if __name__ == "__main__":
    main()
