"""Saves a Keras model in memory in a form that the library reads."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._errors import ModelError, UnsupportedError


def is_model(model: object) -> bool:
    packages = (kind.__module__.partition(".")[0] for kind in type(model).__mro__ if kind.__name__ == "Model")
    return any(package in ("keras", "tf_keras") for package in packages)


def saved(model: Any, folder: str, check: Callable[[bytes], object]) -> bytes | str:
    """The bytes of a `.keras` or, where `check` finds Python code in those, the path of a SavedModel in `folder`."""
    if not model.built:
        raise ModelError(
            "the Keras model has no weights yet\nhelp: call it on a sample first, or give it a keras.Input"
        )
    try:
        model.save(archive := Path(folder, "model.keras"))
        check(content := archive.read_bytes())
    except (ModelError, UnsupportedError, NotImplementedError, TypeError) as refusal:
        try:
            model.export(exported := os.path.join(folder, "model"))
        except Exception as failure:  # Whatever the model's own code raises, or a backend that cannot export.
            raise ModelError(
                f"Keras cannot export the model as a SavedModel: {failure}\nand as a .keras: {refusal}"
            ) from failure
        return exported
    return content
