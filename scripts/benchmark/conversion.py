"""Converts a model with each tool, and judges what they wrote."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from . import process
from .case import Case
from .process import Command, Failure, module
from .results import AI_EDGE_QUANTIZER, EFFORTS, TFLITE_CONVERTER, Conversion


def warm_up() -> None:
    """Brings the peers' libraries into the page cache, so that the first model does not pay for the disk."""
    process.run([sys.executable, "-c", "import keras, tensorflow"])
    process.run([sys.executable, "-c", "import ai_edge_quantizer"])


def measure(quantize: Path, case: Case, efforts: list[str], scratch: Path) -> Iterator[Conversion]:
    output, float_model = scratch / "int8.tflite", scratch / "float.tflite"
    tools = {EFFORTS[effort]: [case.command(quantize, effort, case.samples, output)] for effort in efforts}
    tools[TFLITE_CONVERTER] = [module("peers", "tflite_converter", case.source, case.samples, output)]
    tools[AI_EDGE_QUANTIZER] = [
        module("peers", "float_model", case.source, case.samples, float_model),
        module("peers", "ai_edge_quantizer", float_model, case.samples, output),
    ]
    for tool, steps in tools.items():
        yield convert(case, tool, steps, output)


def convert(case: Case, tool: str, steps: list[Command], output: Path) -> Conversion:
    row = Conversion(case.title, case.format, tool)
    output.unlink(missing_ok=True)
    try:
        usages = [process.typical(step) for step in steps]
    except Failure as failure:
        row.failure = f"does not convert: {failure}"
        return row
    row.seconds = sum(usage.seconds for usage in usages)
    row.last_step_seconds = usages[-1].seconds if len(steps) > 1 else None
    row.peak_bytes = max(usage.peak_bytes for usage in usages)
    row.file_bytes = output.stat().st_size

    scores = output.with_suffix(".json")
    try:
        process.run(module("litert", output, case.unseen, case.expected, scores))
        row.sqnr, row.latency = json.loads(scores.read_text())
    except Failure as failure:
        row.failure = f"writes a model that fails in LiteRT: {failure}"
    return row
