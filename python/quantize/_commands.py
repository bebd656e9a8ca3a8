"""One function for each command."""

import functools
import os
from collections.abc import Iterable
from typing import Literal, Unpack

import numpy as np

from . import _native
from ._errors import AccuracyError, DataError, OptionsError
from ._job import Model, content_or_path, start, warn
from ._options import CompareOptions, Options, Path, ReadOptions
from ._results import Inspection, Report, Result, Statistics
from ._samples import Data


def convert(
    model: Model,
    data: Data | None = None,
    *,
    validation: Data | None = None,
    stats: Statistics | Path | None = None,
    report: Path | None = None,
    save_recipe: Path | None = None,
    **options: Unpack[Options],
) -> Result:
    """Converts and quantizes a model, then reads the result back and checks it on some samples.

    Args:
        model: the path of a SavedModel, frozen graph, or `.pt2`, `.tflite`, Keras or ONNX file; such a file's bytes; a
            Keras model; an `ExportedProgram`; a `torch.nn.Module`, which is exported with the first sample; or the
            Hugging Face folder of a language model.
        data: samples in the source model's layout. A path; an array, whose first axis counts samples; a dict of
            those by input name; any iterable of those, such as a `DataLoader` or a `tf.data.Dataset`; or a
            `representative_dataset` function as written for `TFLiteConverter`.
            An array is anything with `__array__`. A language model takes a path, or strings.
        validation: samples in any of those forms that are never fitted. They give the figures and the verdict, and
            `labels` then belongs to them.
        stats: saved calibration, in place of `data` or beside it.
        report: where to write the report as HTML.
        save_recipe: where to write what this run chose.
        options: those of the command line, with `_` for `-`, such as `scheme="int16x8"` or `channels_last=True`.
            Also `metric`, a function that scores the bytes of a `.tflite`, higher being better. It gives the verdict,
            and layers are raised until it is within `max_drop` of the float32 model's score, or else within 1% of it.

    Raises:
        AccuracyError: quantization ruins the model, or a limit is out of reach. `report` is still written.
        Error: a subclass of it, with the cause and the remedy. An exception in your generator or your metric comes
            back as itself.
    """
    saved = stats._native if isinstance(stats, Statistics) else None
    with start(model, data, {**options, "validation": validation, "stats": None if saved else stats}, saved) as job:
        job.check_destinations(report, save_recipe)
        conversion = job.perform(_native.Job.convert)
    if isinstance(conversion, tuple):
        message, facts = conversion
        refusal = AccuracyError(message)
        refusal.report = Report(facts)
        job.write((report, refusal.report.to_html))
        raise refusal
    result = Result(conversion)
    # Warnings may be turned into errors, and a call that fails must write nothing.
    warn(conversion.warnings())
    job.write((report, lambda: result.report.to_html()), (save_recipe, lambda: result.recipe))
    return result


def inspect(model: Model, data: Data | None = None, **options: Unpack[ReadOptions]) -> Inspection:
    """Describes a model's inputs, outputs, ops and costs. `data` only supplies input sizes that the model lacks."""
    with start(model, data, options) as job:
        facts, warnings = job.perform(_native.Job.inspect)
    warn(warnings)
    return Inspection(facts)


def run(
    model: Model, data: Data, *, kernels: Literal["reference", "micro"] = "reference", **options: Unpack[ReadOptions]
) -> dict[str, np.ndarray]:
    """Runs any model on every sample, and gives each output by name, with samples along its first axis.

    Integer ops compute exactly what LiteRT's reference `kernels` do, or TFLite Micro's. Integer samples are fed to an
    integer input as they are, and integer outputs come back as they are.
    """
    if kernels not in ("reference", "micro"):
        raise OptionsError(f'there are no {kernels!r} kernels\nhelp: choose "reference" or "micro"')
    with start(model, data, options) as job:
        outputs, warnings = job.perform(_native.Job.run, kernels)
    warn(warnings)
    return {name: np.frombuffer(content, dtype).reshape(shape) for name, dtype, shape, content in outputs}


def compare(
    source: Model, converted: Model, data: Data, *, report: Path | None = None, **options: Unpack[CompareOptions]
) -> Report:
    """Measures a model from this or any other converter against its source, by output and by layer.

    With `labels`, a path or an array of class numbers or names, or with a labelled data set, it also gives the top-1
    accuracy of both. `report` is where to write the result as HTML.

    Raises:
        AccuracyError: the model is past `min_sqnr`, `max_drop` or `metric`, which are as for `convert`.
    """
    with start(source, data, options) as job:
        job.check_destinations(report)
        facts, warnings, breach = job.perform(_native.Job.compare, content_or_path(converted))
    comparison = Report(facts)
    warn(warnings)
    job.write((report, comparison.to_html))
    if breach is not None:
        error = AccuracyError(breach)
        error.report = comparison
        raise error
    return comparison


def calibrate(
    model: Model, data: Data, *, shard: str | tuple[int, int] = "0/1", **options: Unpack[Options]
) -> Statistics:
    """Runs the float model on the samples, and notes what its tensors hold.

    `shard=(i, n)` or `"i/n"` takes the i-th of n equal parts of the samples. Give the options that `convert` will get.
    """
    with start(model, data, options) as job:
        statistics = job.perform(_native.Job.calibrate, shard if isinstance(shard, str) else "/".join(map(str, shard)))
    warn(statistics.warnings())
    return Statistics(statistics)


def merge(*stats: Statistics | Path | Iterable[Statistics | Path]) -> Statistics:
    """Joins statistics of one model, or their files, given one by one or as a list."""
    groups = ([given] if isinstance(given, Statistics | str | os.PathLike) else given for given in stats)
    parts = [
        part._native if isinstance(part, Statistics) else _native.Statistics.open(part)
        for group in groups
        for part in group
    ]
    if not parts:
        raise DataError("there are no statistics to merge\nhelp: give the results of calibrate")
    return Statistics(functools.reduce(_native.Statistics.merged, parts))
