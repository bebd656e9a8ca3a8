"""Strings as the samples of a language model."""

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ._errors import DataError

# An iterable may be endless, and this is many times what is used.
_MOST_CHARACTERS = 1 << 22
_LONGEST_PATH = 1024


def is_language_model(model: object) -> bool:
    if not isinstance(model, str | os.PathLike) or not os.path.isdir(model):
        return False
    names = os.listdir(model)
    return "config.json" in names and any(".safetensors" in name for name in names)


def as_files(data: Any, path: str) -> Any:
    """`data` if it is paths. Strings, or a data set's rows with a `text`, are written to `path`, which is returned."""
    if isinstance(data, str) and not os.path.exists(data) and ("\n" in data or len(data) > _LONGEST_PATH):
        data = [data]
    if data is None or isinstance(data, str | os.PathLike):
        return data
    if not isinstance(data, Iterable):
        raise _no_text(data)
    items = iter(data["text"] if isinstance(data, Mapping) and "text" in data else data)
    first = list(itertools.islice(items, 1))
    if any(isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.isfile(item)) for item in first):
        return {str(place): item for place, item in enumerate([*first, *items])}
    with open(path, "w", encoding="utf-8", errors="replace", newline="") as file:
        written = 0
        for item in itertools.chain(first, items):
            text = item.get("text") if isinstance(item, Mapping) else item
            if not isinstance(text, str):
                raise _no_text(item)
            written += file.write(f"\n\n{text}" if written else text)
            if written > _MOST_CHARACTERS:
                break
    return path


def _no_text(item: object) -> DataError:
    return DataError(
        f"a language model takes text, not a {type(item).__name__}\n"
        "help: give a path, strings, or the rows of a data set with a column named text"
    )
