#!/usr/bin/env python3
"""Converts the smallest member of each family of `keras.applications`, and runs the results in LiteRT.

Each gets random weights, and is saved as `.keras` and as a SavedModel. In float32 it must match Keras. In int8 it must
load and run with no float op; its score is only shown, since an untrained network amplifies every rounding.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmark.random_weights import randomize

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import convert, keras, run, sqnr

# The smallest image that each takes.
FAMILIES = {
    "ConvNeXtTiny": 32,
    "DenseNet121": 32,
    "EfficientNetB0": 32,
    "EfficientNetV2B0": 32,
    "InceptionResNetV2": 75,
    "InceptionV3": 75,
    "MobileNet": 32,
    "MobileNetV2": 32,
    "MobileNetV3Small": 32,
    "NASNetMobile": 32,
    "ResNet50": 32,
    "ResNet50V2": 32,
    "VGG16": 32,
    "Xception": 71,
}
FORMATS = ("model.keras", "saved_model")
FLOAT_DB = 70
IMAGES = 16
SAMPLES = 4


def build(name: str, folder: Path) -> None:
    size, rng = FAMILIES[name], np.random.default_rng(0)
    image = keras.Input((size, size, 3), name="image")
    model = getattr(keras.applications, name)(
        weights=None, input_tensor=image, input_shape=(size, size, 3), classes=10, classifier_activation=None
    )
    images = rng.uniform(0, 255, (IMAGES, size, size, 3)).astype(np.float32)
    randomize(model, images, rng)
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / "model.keras")
    model.export(str(folder / "saved_model"), verbose=False)
    logits = np.asarray(model(images[:SAMPLES], training=False))
    np.savez(folder / "expected.npz", image=images[:SAMPLES, None], logits=logits[:, None])


def check(path: Path) -> tuple[bool, str]:
    expected = np.load(path.parent / "expected.npz")
    samples, logits = {"image": expected["image"]}, expected["logits"]

    def score(*flags: str) -> tuple[float, list[str], int]:
        model = convert(path, *flags, data=samples)
        (actual,) = run(model, samples).values()
        # Only what differs from image to image counts as signal.
        return sqnr(logits - logits.mean(0), actual - logits.mean(0)), model.float_ops, len(model.ops)

    try:
        float_db, _, _ = score("--scheme", "float32")
        int8_db, float_ops, ops = score("--effort", "fast", "--allow-poor")
    except (AssertionError, RuntimeError) as error:
        return False, str(error)
    summary = f"float32 {float_db:5.1f} dB   int8 {int8_db:5.1f} dB, {ops} ops, {len(float_ops)} in float"
    return float_db >= FLOAT_DB and not float_ops, summary


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {', '.join(FAMILIES)}")
    parser.add_argument("--cache", type=Path, help="keep the models in this folder, so that a rerun needs no Keras")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(FAMILIES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    failures = 0
    for name in arguments.models or FAMILIES:
        with tempfile.TemporaryDirectory() as temporary:
            folder = (arguments.cache or Path(temporary)) / name
            if not (folder / "expected.npz").exists():
                build(name, folder)
            for source in FORMATS:
                passed, summary = check(folder / source)
                print(f"{'ok' if passed else 'FAILED':6}  {name:17}  {source:11}  {summary}", flush=True)
                failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
