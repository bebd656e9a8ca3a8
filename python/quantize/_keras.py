"""Saves a Keras model in memory in a form that the library reads."""

import io
import json
import os
import re
import zipfile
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
        check(content := _reproducible(archive))
    except (ModelError, UnsupportedError, NotImplementedError, TypeError) as refusal:
        try:
            model.export(exported := os.path.join(folder, "model"))
        except Exception as failure:  # Whatever the model's own code raises, or a backend that cannot export.
            raise ModelError(
                f"Keras cannot export the model as a SavedModel: {failure}\nand as a .keras: {refusal}"
            ) from failure
        return exported
    return content


def _reproducible(archive: Path) -> bytes:
    """Without the time of saving and the addresses of objects, so that statistics fit the model saved again."""
    ids: dict[bytes, int] = {}
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(packed := io.BytesIO(), "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name == "metadata.json":
                content = json.dumps(json.loads(content) | {"date_saved": ""}).encode()
            elif name == "config.json":
                address = rb'(?<="shared_object_id": )\d+'
                content = re.sub(address, lambda found: b"%d" % ids.setdefault(found[0], len(ids) + 1), content)
            new.writestr(zipfile.ZipInfo(name), content)
    return packed.getvalue()
