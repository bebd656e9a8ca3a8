"""Runs a job on another thread, so that this one can show progress and hear Ctrl-C."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, Protocol, TypeVar

import numpy as np

from . import _keras, _native, _pytorch, _text
from ._errors import ModelError, OptionsError, QuantizeWarning
from ._files import write
from ._options import Path, to_json
from ._progress import ProgressBar
from ._results import Result
from ._samples import Data, SampleReader, label_array


class _Callable(Protocol):
    """A `torch.nn.Module`, an `ExportedProgram` or a Keras model. Neither framework is imported to name them."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


Model = Path | bytes | Result | _Callable
T = TypeVar("T")

_POLL_SECONDS = 0.1


class Job:
    def __init__(self, native: _native.Job, bar: ProgressBar) -> None:
        self.native = native
        self.bar = bar

    def perform(self, work: Callable[..., T], *arguments: object) -> T:
        """Calls a method of the native job. Ctrl-C cancels it, and waits only for the step that is under way."""
        with ThreadPoolExecutor(1, "quantize") as worker:
            try:
                result = worker.submit(work, self.native, *arguments)
                while not wait([result], _POLL_SECONDS).done:
                    self.bar.show(*self.native.stage())
            except BaseException:
                self.native.cancel()
                raise
        return result.result()

    def check_destinations(self, *paths: Path | None) -> None:
        self.native.check_destinations([path for path in paths if path is not None])

    def write(self, *files: tuple[Path | None, Callable[[], str]]) -> None:
        """Writes all the files that have a path, or none."""
        texts = [(path, text()) for path, text in files if path is not None]
        write(lambda: self.native.write_files(texts), [path for path, _ in texts])


@contextmanager
def start(
    model: Model, data: Data | None, options: Mapping[str, Any], statistics: _native.Statistics | None = None
) -> Iterator[Job]:
    options = dict(options)
    source = None if _keras.is_model(model) or _pytorch.is_model(model) else content_or_path(model)
    with ExitStack() as stack:
        bar = stack.enter_context(closing(ProgressBar(options.pop("quiet", False))))
        labels = options.get("labels")
        if not isinstance(labels, str | os.PathLike | None):
            options["labels"] = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "labels.npy")
            np.save(options["labels"], label_array(labels))
        validation, metric = options.pop("validation", None), options.pop("metric", None)
        if metric is not None and not callable(metric):
            raise OptionsError(
                f"metric={metric!r} is not a function\nhelp: give one that scores the bytes of a .tflite"
            )
        json = to_json(options)
        _native.Job.check_options(json)
        if _text.is_language_model(model):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            data = _text.as_files(data, os.path.join(folder, "data.txt"))
            validation = _text.as_files(validation, os.path.join(folder, "validation.txt"))
        reader = SampleReader(options.get("samples") or None, options.get("signature"), bar)
        if data is not None:
            reader.read(data)
        validation_reader = SampleReader(None, options.get("signature"), bar)
        if validation is not None:
            validation_reader.read(validation)
        if source is None and _keras.is_model(model):
            source = _keras.saved(model, stack.enter_context(tempfile.TemporaryDirectory()), _read)
        elif source is None:
            source = _pytorch.archive(model, reader.first or validation_reader.first, json)
        yield Job(_native.Job(source, json, reader.data, validation_reader.data, statistics, metric), bar)


def _read(model: bytes) -> None:
    """Raises what is wrong with the model itself. Sizes that it leaves open are not."""
    with suppress(OptionsError):
        _native.Job(model, "{}", _native.Data(), _native.Data(), None).inspect()


def content_or_path(model: Model) -> Path | bytes:
    if isinstance(model, Result):
        return model.model
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, str | os.PathLike):
        return model
    raise ModelError(
        f"a model is a path, bytes, or a PyTorch or Keras model to convert, not a {type(model).__name__}\n"
        "help: save it first, as with tf.saved_model.save or onnx.save"
    )


def warn(messages: list[str]) -> None:
    """At the line that called the public function."""
    for message in messages:
        warnings.warn(message, QuantizeWarning, stacklevel=3)
