"""Measures quantize beside TFLiteConverter, ai-edge-quantizer and litert-torch, as docs/benchmarks.md says."""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from . import (
    REPOSITORY,
    calibration,
    chart,
    conversion,
    folder,
    language,
    latency,
    machine,
    models,
    recurrent,
    report,
    results,
    transformers,
)
from .process import Failure
from .results import PARTS, Part

PAGE = REPOSITORY / "docs/benchmarks.md"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="*", choices=PARTS, default=PARTS, help="what to measure (default: all; none: only report)")
    add("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS), help="default: all")
    add("--samples", type=int, default=100, metavar="N", help="calibration samples for each model (default: 100)")
    add("--photos", type=Path, metavar="FOLDER", help="photos for the image models (default: scikit-image's)")
    add("--best", action="store_true", help="also convert with --effort best")
    add("--write", action="store_true", help="put the latest results of every part into docs/benchmarks.md")
    arguments = parser.parse_args()
    if arguments.samples < 1:
        parser.error("--samples must be at least 1")
    if arguments.photos and not arguments.photos.is_dir():
        parser.error(f"{arguments.photos} is not a folder")
    return arguments


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def measure(arguments: argparse.Namespace, quantize: Path, cache: Path, scratch: Path) -> None:
    command, setup = shlex.join(["scripts/bench", *sys.argv[1:]]), machine.describe(quantize)
    cases = []
    for name in (
        dict.fromkeys(arguments.models) if {"conversion", "calibration", "latency"} & {*arguments.parts} else ()
    ):
        note(f"Preparing {name}")
        cases.append(models.prepare(name, arguments.photos, arguments.samples, cache, scratch))

    for name in (name for name in PARTS if name in arguments.parts):
        note(f"Measuring {name}")
        part = Part(command, setup)
        if name == "conversion":
            conversion.warm_up()
            efforts = ["fast", "balanced", "best"] if arguments.best else ["fast", "balanced"]
            for row in (row for case in cases for row in conversion.measure(quantize, case, efforts, scratch)):
                note(f"  {row.model}, {row.tool}: {row.failure or report.cell(row, report.TIME)}")
                part.conversions.append(row)
        elif name == "calibration":
            part.calibrations = [calibration.measure(quantize, case, scratch) for case in cases]
        elif name == "latency":
            part.markdown = latency.measure(quantize, cases, scratch)
        elif name == "transformers":
            part.markdown = transformers.measure(quantize, arguments.photos, arguments.samples, cache, scratch)
        elif name == "language":
            part.markdown = language.measure(quantize, scratch)
        elif name == "photos":
            subjects = {each: models.prepare(each, None, 1, cache, scratch) for each in folder.SCALINGS}
            part.markdown = folder.measure(quantize, subjects, scratch)
        elif name == "recurrent":
            part.markdown = recurrent.measure(quantize, scratch)
        else:
            from .scale import measure as measure_scale

            part.markdown = measure_scale(quantize, Path(tempfile.mkdtemp(dir=scratch)))
        results.save(cache / "results", name, part)


def main() -> None:
    arguments, cache = parse_arguments(), Path(os.environ["BENCH_CACHE"])
    if not (quantize := shutil.which(os.environ["QUANTIZE"])):
        sys.exit(f"error: $QUANTIZE names {os.environ['QUANTIZE']}, which is not a program")
    # Not in the system's temporary folder, which may be held in memory.
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=cache) as scratch:
        try:
            measure(arguments, Path(quantize).resolve(), cache, Path(scratch))
        except Failure as failure:
            sys.exit(f"error: a measurement failed: {failure}")

    if not (parts := results.load(cache / "results")):
        sys.exit("error: nothing has been measured yet; leave out --parts")
    print(report.figures({name: part for name, part in parts.items() if name in (arguments.parts or PARTS)}))
    if arguments.write:
        PAGE.write_text(report.with_figures(PAGE.read_text(), report.figures(parts)))
        if "conversion" in parts:
            PAGE.with_name(report.CHART).write_text(chart.draw(parts["conversion"].conversions))
        if missing := [name for name in PARTS if name not in parts]:
            note(f"warning: {PAGE.name} lacks what has not been measured: {', '.join(missing)}")


if __name__ == "__main__":
    main()
