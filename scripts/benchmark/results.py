"""What the parts measure. It is kept as JSON, so that one part can be run again alone."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

PARTS = ("conversion", "calibration", "latency", "transformers", "language", "photos", "recurrent", "scale")
EFFORTS = {"fast": "quantize --effort fast", "balanced": "quantize", "best": "quantize --effort best"}
TFLITE_CONVERTER, AI_EDGE_QUANTIZER = PEERS = ("TFLiteConverter", "ai-edge-quantizer")
LITERT_TORCH = "litert-torch"


@dataclass
class Conversion:
    """One tool's result on one model. A failure leaves out what it kept from being measured."""

    model: str
    format: str
    tool: str
    seconds: float | None = None
    last_step_seconds: float | None = None
    peak_bytes: int | None = None
    file_bytes: int | None = None
    sqnr: float | None = None
    latency: float | None = None
    failure: str | None = None


@dataclass
class Calibration:
    """Seconds for each sample."""

    model: str
    threads: int
    ours: float
    xnnpack: float


@dataclass
class Part:
    command: str
    setup: str
    conversions: list[Conversion] = field(default_factory=list)
    calibrations: list[Calibration] = field(default_factory=list)
    markdown: str = ""


def save(folder: Path, name: str, part: Part) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(asdict(part), indent=1))


def load(folder: Path) -> dict[str, Part]:
    parts = {}
    for name in PARTS:
        if (path := folder / f"{name}.json").exists():
            fields = json.loads(path.read_text())
            fields["conversions"] = [Conversion(**row) for row in fields["conversions"]]
            fields["calibrations"] = [Calibration(**row) for row in fields["calibrations"]]
            parts[name] = Part(**fields)
    return parts
