"""A model and its samples, as files that any tool can read."""

from dataclasses import dataclass
from pathlib import Path

from .process import Command

UNSEEN = 50


@dataclass
class Case:
    title: str
    source: Path
    float_model: Path
    flags: tuple[str, ...]
    samples: Path
    unseen: Path
    expected: Path

    @property
    def format(self) -> str:
        return {".pb": "frozen graph", ".keras": "Keras", ".pt2": "PyTorch", "": "SavedModel"}[self.source.suffix]

    def command(self, quantize: Path, effort: str, samples: Path, output: Path) -> Command:
        # The peers write plain int8 however poor it is, so that is what is compared.
        options = ["--io", "int8", "--effort", effort, "--allow-poor", *self.flags]
        return [quantize, self.source, "--data", samples, "-o", output, *options]
