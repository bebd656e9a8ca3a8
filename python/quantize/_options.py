"""The keyword arguments. Each is the command-line option of the same name, which `quantize --help` describes."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from ._errors import OptionsError

Path = str | os.PathLike[str]


class ReadOptions(TypedDict, total=False):
    """How to read a model and its samples. Every function takes these."""

    mean: ArrayLike
    std: ArrayLike
    resize: Literal["stretch", "crop", "letterbox"]
    bgr: bool
    columns: str | Sequence[str | int]
    samples: int | None
    labels: Path | ArrayLike | None
    input: str | Sequence[str] | Mapping[str, Sequence[int] | None]
    output: str | Sequence[str]
    value: str | Sequence[str] | Mapping[str, ArrayLike]
    state: str | Sequence[str] | Mapping[str, str]
    size: str | Sequence[str] | Mapping[str, int | Sequence[int]]
    resizable: str | Sequence[str]
    signature: str | Sequence[str] | None
    context: int | None
    debug_info: Path | None
    channels_last: bool
    raw_input: bool
    task: Literal["classification", "segmentation", "detection", "embedding"] | None
    recipe: Path | None
    threads: int | None
    quiet: bool


class CompareOptions(ReadOptions, total=False):
    """Those, and the limits that a converted model must keep."""

    min_sqnr: float | None
    max_drop: float | None
    metric: Callable[[bytes], float] | None


class Options(CompareOptions, total=False):
    """Those, and how to quantize."""

    scheme: Literal["int8", "int16x8", "dynamic", "weight-only", "float16", "float32"]
    weight_bits: Literal[8, 4]
    block_size: int | None
    per_tensor: bool
    io: Literal["float32", "int8", "uint8", "int16"] | None
    effort: Literal["fast", "balanced", "best"]
    method: Literal["minmax", "percentile", "mse", "entropy"] | None
    allow_poor: bool
    without: str | Sequence[str]
    target: Literal["litert", "micro", "ethos-u55", "ethos-u85", "gpu"]
    runtime_version: str | None
    keep_qdq: bool
    strip_traces: bool
    class_names: Path | None
    rules: Sequence[Mapping[str, Any]]


def to_json(options: Mapping[str, Any]) -> str:
    """`None` leaves an option unset."""

    def plain(value: object) -> object:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "__array__") and not isinstance(value, type):
            return np.asarray(value).tolist()
        raise TypeError(f"it cannot be a {type(value).__name__}")

    def encoded(name: str, value: object) -> str:
        try:
            return f"{json.dumps(name)}: {json.dumps(value, default=plain, allow_nan=False)}"
        except (TypeError, ValueError) as error:
            raise OptionsError(f"{name}={value!r} is not valid: {error}") from None

    return "{" + ", ".join(encoded(name, value) for name, value in options.items() if value is not None) + "}"
