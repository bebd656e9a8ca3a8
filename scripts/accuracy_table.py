"""Prints the table of docs/accuracy.md: what each recovery method adds.

The models are the example in testdata/ and timm's ResNet-18 from Hugging Face. The ResNet's samples are random
112-pixel crops of the photos that come with scikit-image. Run it in the tests' environment, after a release build and

    pip install huggingface_hub safetensors scikit-image
"""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmark import REPOSITORY, litert, photos, resnet
from benchmark.sources import FASHION, FASHION_IMAGES, FROZEN_OUTPUT, outputs_of

QUANTIZE = os.environ.get("QUANTIZE", str(REPOSITORY / "target/release/quantize"))
FITTED, UNSEEN, CROP = 200, 100, 112
METHODS = ["bias-correction", "equalization", "weight-refit", "range-selection"]


@dataclass
class Case:
    title: str
    model: Path
    samples: np.ndarray
    expected: np.ndarray
    flags: tuple[str, ...] = ()


def fashion() -> list[Case]:
    images = np.load(FASHION_IMAGES)["image"]
    logits = outputs_of(FASHION, images[FITTED:])
    flags = ("--output", FROZEN_OUTPUT)
    return [
        Case("Fashion", FASHION, images, logits, flags),
        Case("Fashion, 4-bit", FASHION, images, logits, (*flags, "--weight-bits", "4")),
    ]


def resnet18(folder: Path) -> list[Case]:
    model, pixels = folder / "resnet18.onnx", photos.crops(photos.built_in(), FITTED + UNSEEN, CROP)
    images = resnet.normalize(pixels).transpose(0, 3, 1, 2).astype(np.float32)
    onnx.save(resnet.as_onnx(resnet.download(18), CROP), model)
    session = onnxruntime.InferenceSession(model)
    logits = np.concatenate([session.run(None, {"image": image[None]})[0] for image in images[FITTED:]])
    return [Case("ResNet-18", model, images, logits)]


def sqnr(case: Case, flags: list[str], folder: Path) -> float:
    data, output = folder / "samples.npy", folder / "model.tflite"
    np.save(data, case.samples[:FITTED])
    command = [QUANTIZE, str(case.model), "--data", str(data), "-o", str(output), *case.flags, *flags]
    subprocess.run(command, check=True, capture_output=True)
    return litert.sqnr(output, case.samples[FITTED:], case.expected)


def main() -> None:
    rows = {"Min/max (`--effort fast`)": ["--effort", "fast"]}
    for count, method in enumerate(METHODS, 1):
        rows[f"`{method}`"] = [word for later in METHODS[count:] for word in ("--without", later)]
    rows["`--effort best`"] = ["--effort", "best"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cases = fashion() + resnet18(folder)
        print(f"| | {' | '.join(case.title for case in cases)} |\n|{'---|' * (len(cases) + 1)}")
        for title, flags in rows.items():
            print(f"| {title} | {' | '.join(f'{sqnr(case, flags, folder):.1f}' for case in cases)} |", flush=True)


if __name__ == "__main__":
    main()
