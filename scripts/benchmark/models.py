"""Obtains the models and their samples. Whatever is slow to make is kept in the cache."""

import hashlib
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import keras
import numpy as np

from . import minilm, photos, resnet, sources
from .case import UNSEEN, Case
from .random_weights import randomize

SIZE = 224
RANDOM_MARK = "random-weights"
Samples = Callable[[Path | None, int, bool], np.ndarray]


@dataclass
class Model:
    title: str
    file: str
    save: Callable[[Path], object]
    samples: Samples
    flags: tuple[str, ...] = ()


def fashion_images(_: Path | None, count: int, unseen: bool) -> np.ndarray:
    images = np.load(sources.FASHION_IMAGES)["image"]
    pool = images[-UNSEEN:] if unseen else images[:-UNSEEN]
    return pool[np.arange(count) % len(pool)]


def photo_crops(scale: Callable[[np.ndarray], np.ndarray]) -> Samples:
    def samples(folder: Path | None, count: int, unseen: bool) -> np.ndarray:
        return scale(photos.crops(photos.split(folder)[unseen], count, SIZE, seed=int(unseen))).astype(np.float32)

    return samples


def save_keras(model: keras.Model, path: Path) -> None:
    if path.suffix == ".keras":
        model.save(path)
    else:
        model.export(str(path), verbose=False, input_signature=[keras.InputSpec("float32", (1, SIZE, SIZE, 3))])


def timm_resnet(depth: int, file: str) -> Model:
    def save(path: Path) -> None:
        save_keras(resnet.as_keras(resnet.download(depth), SIZE), path)

    return Model(f"ResNet-{depth}", file, save, photo_crops(resnet.normalize))


def application(name: str, file: str, scale: Callable[[np.ndarray], np.ndarray]) -> Model:
    samples = photo_crops(scale)

    def save(path: Path) -> None:
        build = partial(getattr(keras.applications, name), input_shape=(SIZE, SIZE, 3), classifier_activation=None)
        try:
            model = build(weights="imagenet")
        except Exception as error:  # Keras reports a failed download as a bare Exception.
            print(f"warning: {name} gets random weights: {error}", file=sys.stderr)
            model = build(weights=None)
            randomize(model, samples(None, 16, False), np.random.default_rng(0))
            path.with_name(RANDOM_MARK).touch()
        image = keras.Input((SIZE, SIZE, 3), batch_size=1, name="image")
        save_keras(keras.Model(image, model(image)), path)

    return Model(name, file, save, samples)


MODELS = {
    "fashion": Model(
        "Fashion",
        "model.pb",
        partial(shutil.copy, sources.FASHION),
        fashion_images,
        ("--output", sources.FROZEN_OUTPUT),
    ),
    "mobilenet": application("MobileNetV2", "model.keras", lambda pixels: pixels / 127.5 - 1),
    "efficientnet": application("EfficientNetB0", "saved_model", lambda pixels: pixels),
    "resnet18": timm_resnet(18, "model.keras"),
    "resnet50": timm_resnet(50, "saved_model"),
    "minilm": Model("MiniLM", "saved_model", minilm.save, lambda _, count, unseen: minilm.passages(count, unseen)),
}


def prepare(name: str, photo_folder: Path | None, count: int, cache: Path, scratch: Path) -> Case:
    model, folder = MODELS[name], cache / "models" / name
    source = folder / model.file
    if not folder.exists():
        # An interrupted build must not pass for a model.
        partial_folder = folder.with_suffix(".partial")
        shutil.rmtree(partial_folder, ignore_errors=True)
        partial_folder.mkdir(parents=True)
        model.save(partial_folder / model.file)
        (partial_folder / "float.tflite").write_bytes(sources.float_tflite(partial_folder / model.file))
        partial_folder.rename(folder)

    unseen = model.samples(photo_folder, UNSEEN, True)
    expected = folder / f"expected-{hashlib.sha256(unseen.tobytes()).hexdigest()[:16]}.npy"
    if not expected.exists():
        np.save(folder / "partial.npy", sources.outputs_of(source, unseen))
        (folder / "partial.npy").rename(expected)

    case = Case(
        title=model.title + (" (random weights)" if (folder / RANDOM_MARK).exists() else ""),
        source=source,
        float_model=folder / "float.tflite",
        flags=model.flags,
        samples=scratch / f"{name}-samples.npy",
        unseen=scratch / f"{name}-unseen.npy",
        expected=expected,
    )
    np.save(case.samples, model.samples(photo_folder, count, False))
    np.save(case.unseen, unseen)
    return case
