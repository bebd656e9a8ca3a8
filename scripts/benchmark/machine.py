"""Describes the hardware and the software that a run used."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

from . import CORES

PACKAGES = {
    "tensorflow": "TensorFlow",
    "keras": "Keras",
    "ai-edge-quantizer": "ai-edge-quantizer",
    "ai-edge-litert": "LiteRT",
}


def processor() -> str:
    path = Path("/proc/cpuinfo")
    facts = path.read_text() if path.exists() else ""
    name = re.search(r"^model name\s*: (.*)", facts, re.MULTILINE)
    vectors = [title for flag, title in (("avx512f", "AVX-512"), ("avx2", "AVX2"), ("asimd", "NEON")) if flag in facts]
    return " with ".join([name[1] if name else platform.machine(), *vectors[:1]])


def describe(quantize: Path) -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    ours = subprocess.run([quantize, "--version"], check=True, capture_output=True, text=True).stdout.strip()
    theirs = ", ".join(f"{title} {version(package)}" for package, title in PACKAGES.items())
    hardware = f"{processor()}, {CORES} core{'s' * (CORES > 1)}, {memory:.0f} GB, {platform.system()}"
    return f"{hardware}; {ours}, {theirs}, Python {platform.python_version()}"
