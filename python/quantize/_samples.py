"""Turns whatever `data` is into the library's samples."""

import collections
import itertools
import numbers
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import _native
from ._errors import DataError
from ._options import Path
from ._progress import ProgressBar

Data = Path | ArrayLike | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]

# An input's name, its place among the model's inputs, or None for the only one.
_Input = str | int | None


class FirstSample(NamedTuple):
    """What the samples begin with: an item of a stream, or whole arrays or files."""

    value: Any
    # Whether it is likelier to be one sample than a batch.
    is_single: bool


class SampleReader:
    """Arrays that are given whole stay in memory. Those from a stream are read once, into a temporary file."""

    def __init__(self, limit: int | None, signature: str | Sequence[str] | None, bar: ProgressBar) -> None:
        self.data = _native.Data()
        self.limit = limit
        self.signatures = [signature, *signature.split(",")] if isinstance(signature, str) else signature
        self.bar = bar
        self.first: FirstSample | None = None

    def read(self, data: Data, input: _Input = None) -> None:
        if isinstance(data, Mapping):
            for name, samples in data.items():
                self.read(samples, name)
        elif _is_path(data) or _is_array(data):
            self._add(self.data, data, input, spool=False)
            self._note_first(np.asarray(data[:1]) if isinstance(data, list | tuple) else data, input, is_single=False)
        else:
            self._stream(data() if callable(data) else data, input)

    def _note_first(self, sample: Any, input: _Input, is_single: bool) -> None:
        if input is None:
            self.first = self.first or FirstSample(sample, is_single)
        else:
            known = self.first.value if self.first and isinstance(self.first.value, Mapping) else {}
            self.first = FirstSample({input: sample, **known}, is_single)

    def _stream(self, items: Any, input: _Input) -> None:
        if isinstance(items, bytes) or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
            raise DataError(
                f"samples cannot come from a {type(items).__name__}\n"
                "help: give a path, an array, a dict of arrays, an iterable of those, or a function that yields them"
            )
        length = operator.length_hint(items)
        # A stream of unknown length may be endless, so it cannot be read whole to spread a subset over it.
        wanted = itertools.islice(filter(self._is_for_signature, items), None if length else self.limit)
        count, of_signatures = 0, collections.defaultdict[str, _native.Data](_native.Data)
        for count, item in enumerate(wanted, start=1):
            data, item = (of_signatures[item[0]], item[1]) if _names_signature(item) else (self.data, item)
            if count == 1:
                self._note_first(item, input, is_single=hasattr(items, "__getitem__"))
            self._add_item(data, item, input)
            self.bar.show("Reading samples", count, length or self.limit or 0)
        if count == 0:
            raise DataError("the samples are empty\nhelp: a generator can be read only once, so make a new one")
        for key, data in of_signatures.items():
            self.data.add_signature(key, data)

    def _is_for_signature(self, item: Any) -> bool:
        return not _names_signature(item) or not self.signatures or item[0] in self.signatures or "size_" in item[0]

    def _add_item(self, data: _native.Data, item: Any, input: _Input) -> None:
        if isinstance(item, Mapping):
            columns: Iterable[tuple[_Input, Any]] = item.items()
        elif isinstance(item, list | tuple) and input is None and _has_parts(item):
            columns = enumerate(flattened(item))
        else:
            columns = [(input, item)]
        for column, samples in columns:
            if isinstance(samples, Mapping):  # As in a data set of (features, label).
                self._add_item(data, samples, None)
            elif column not in (None, 0) and isinstance(samples, str) and not os.path.isfile(samples):
                data.add_class_names(column, [samples])
            else:
                self._add(data, samples, column, spool=True)

    def _add(self, data: _native.Data, samples: Any, input: _Input, spool: bool) -> None:
        if _is_path(samples):
            data.add_path(input, samples)
            return
        try:
            array = to_numpy(samples)
        except ValueError as error:
            if hasattr(samples, "__array__"):
                raise
            raise DataError(f"the samples do not make an array: {error}\nhelp: give them all one shape") from None
        if (names := _texts(array)) is not None:
            data.add_class_names(input, names)
        else:
            data.add_array(input, array.dtype.str, array.shape, array.tobytes(), spool)


def to_numpy(value: Any) -> np.ndarray:
    """PyTorch's tensors give no array while they have gradients, are on a GPU, or hold bfloat16."""
    if _is_tensor(value):
        value = (value.float() if value.dtype == sys.modules["torch"].bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def label_array(labels: Any) -> np.ndarray:
    """An array that holds no Python objects, as a list or a pandas column of names would."""
    array = to_numpy(list(labels) if isinstance(labels, Iterator) else labels)
    return np.array(array.tolist()) if array.dtype == object else array


def _texts(array: np.ndarray) -> list[str] | None:
    if array.dtype.kind not in "OSU" or not all(isinstance(text, str | bytes) for text in array.flat):
        return None
    return [text.decode(errors="replace") if isinstance(text, bytes) else str(text) for text in array.flat]


def _has_parts(item: Sequence[Any]) -> bool:
    """Whether it holds one thing for each input and perhaps a label, rather than the numbers of one sample."""
    is_labelled_file = isinstance(item, tuple) and len(item) == 2 and _is_path(item[0])
    return is_labelled_file or any(map(_has_array, item))


def flattened(item: Sequence[Any]) -> Sequence[Any]:
    """Keras takes `((first input, second input), label)`, and a `DataLoader` makes lists of tuples."""
    inputs = item[0]
    is_nested = isinstance(inputs, tuple) or (isinstance(inputs, list) and any(map(_is_tensor, inputs)))
    if is_nested and all(hasattr(part, "__array__") and np.ndim(part) > 0 for part in inputs):
        return [*inputs, *item[1:]]
    return item


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _has_array(value: object) -> bool:
    if isinstance(value, tuple) and any(map(_has_array, value)):
        return True
    return isinstance(value, Mapping | list) or (_is_array(value) and not isinstance(value, numbers.Number))


def _is_array(value: object) -> bool:
    """Anything with `__array__`, or nested lists of numbers."""
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return True
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, numbers.Number)


def _names_signature(item: object) -> bool:
    """`TFLiteConverter` takes `(signature key, {name: array})`."""
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], Mapping)
