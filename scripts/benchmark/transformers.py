"""A vision transformer from PyTorch, beside litert-torch."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from . import conversion, models, process, report, resnet
from .case import UNSEEN, Case
from .process import Command
from .results import LITERT_TORCH

PEER = Path(__file__).with_name("litert_torch_peer.py")
PEER_PACKAGES = ["litert-torch==0.10.0", "ai-edge-quantizer==0.10.0", "torch==2.14.1", "timm==1.0.32"]


def measure(quantize: Path, photos: Path | None, count: int, cache: Path, scratch: Path) -> str:
    peer: Command = [peer_python(cache), "-I", PEER]
    case, planes, output = prepare(peer, photos, count, scratch), scratch / "planes.npy", scratch / "deit.tflite"
    np.save(planes, np.load(case.samples).transpose(0, 3, 1, 2).copy())
    ours: Command = [quantize, case.source, "--channels-last", "--data", planes, "-o", output]
    tools: dict[str, Command] = {
        "quantize": ours,
        f"{LITERT_TORCH}, dynamic": [*peer, "dynamic", case.source, case.samples, output],
        "quantize --scheme int8": [*ours, "--scheme", "int8"],
        f"{LITERT_TORCH}, int8": [*peer, "int8", case.source, case.samples, output],
    }
    rows = [conversion.convert(case, tool, [command], output) for tool, command in tools.items()]
    return "\n\n".join([report.conversion_table(rows), *report.failures(rows)])


def peer_python(cache: Path) -> Path:
    """It has an environment of its own, since it pins other versions and brings 6 GB."""
    if named := os.environ.get("LITERT_TORCH_PYTHON"):
        return Path(named)
    folder = cache / "litert-torch"
    python, installed = folder / "bin/python", folder / "installed.txt"
    if not installed.exists() or installed.read_text().split() != PEER_PACKAGES:
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-I", "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
        installed.write_text(" ".join(PEER_PACKAGES))
    return python


def prepare(peer: Command, photos: Path | None, count: int, scratch: Path) -> Case:
    source, samples, unseen, expected = (scratch / name for name in ("deit.pt2", "x.npy", "unseen.npy", "y.npy"))
    crops = models.photo_crops(resnet.normalize)
    np.save(samples, crops(photos, count, False))
    np.save(unseen, crops(photos, UNSEEN, True))
    process.run([*peer, "export", source, unseen, expected])
    return Case("DeiT-tiny", source, source, (), samples, unseen, expected)
