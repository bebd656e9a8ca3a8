"""What the functions give back. All of it can be pickled."""

import functools
import html
import json
from types import SimpleNamespace
from typing import Any

from . import _native
from ._files import write
from ._options import Path


class Figures(SimpleNamespace):
    """One of the objects in a command's `--json` output, with its keys as attributes."""


def _figures(value: Any) -> Any:
    if isinstance(value, list):
        return [_figures(item) for item in value]
    if isinstance(value, dict):
        # Op counts are keyed by data, not by field names.
        return Figures(**{key: item if key == "ops" else _figures(item) for key, item in value.items()})
    return value


class _Facts:
    def __init__(self, text: str) -> None:
        self._json = text
        vars(self).update(vars(_figures(self.to_dict())))

    def to_dict(self) -> dict[str, Any]:
        """The facts that the command prints with `--json`."""
        return json.loads(self._json)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self._json,)


class Inspection(_Facts):
    """A model's interface, ops and costs. It prints as `quantize inspect` does.

    Attributes:
        inputs, outputs: each one's `dtype`, `shape`, `scale` and `zero_point`, by name and in the model's order. Where
            sizes are open, `shape_signature` has -1 for them. They are those of the first signature.
        signatures: by key, each one's `inputs` and `outputs` in that form.
        states: what one call hands to the next: its `shape`, and its `input` and `output` if the app carries it.
        ops: how often each TFLite op occurs.
        arithmetic: operations in one run, where a multiply-add counts as two.
    """

    format: str
    bytes: int
    inputs: dict[str, Figures]
    outputs: dict[str, Figures]
    signatures: dict[str, Figures]
    states: list[Figures]
    ops: dict[str, int]
    parameters: int
    arithmetic: int
    peak_activation_bytes: int
    min_runtime_version: str | None

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.inputs, self.outputs = _by_name(self.inputs), _by_name(self.outputs)
        signatures: Any = self.signatures
        self.signatures = {
            it.key: Figures(inputs=_by_name(it.inputs), outputs=_by_name(it.outputs)) for it in signatures
        }

    def __repr__(self) -> str:
        return _native.inspection_text(self._json)


class Report(_Facts):
    """How a converted model differs from its source. It prints as a summary, and shows as a page in a notebook.

    Attributes:
        outputs: by name, each output's `sqnr` and `judged_sqnr` in dB, and `max_error`; for class scores also
            `top1_agreement` and, with labels, `source_accuracy` and `converted_accuracy`. Empty without samples.
        checked_indices: the places, among the given samples, of those behind these figures.
        language: of a language model, its `context` and its perplexity on `held_out` text.
        limits: those that the options set, each with its `measure`, its `least` value and whether it `holds`.
        layers: each layer's source names, precision, range and error, in execution order.
        advice: what to try next.
    """

    source: Inspection
    converted: Inspection
    process: Figures | None
    checked_samples: int
    checked_indices: list[int]
    outputs: dict[str, Figures]
    language: Figures | None
    limits: list[Figures]
    layers: list[Figures]
    advice: list[str]
    warnings: list[Figures]

    def __init__(self, text: str) -> None:
        super().__init__(text)
        facts = self.to_dict()
        self.source, self.converted = (Inspection(json.dumps(facts[key])) for key in ("source", "converted"))
        self.outputs = _by_name(self.outputs)

    def to_html(self) -> str:
        """The page, as one file that works offline."""
        return _native.report_html(self._json)

    def __repr__(self) -> str:
        return _native.report_text(self._json)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and scripts apart from the notebook's.
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'


def _by_name(items: Any) -> dict[str, Figures]:
    return {item.name: item for item in items}


class Result:
    """A converted model, and what is known about it. Any function that takes a model takes this too."""

    def __init__(self, native: _native.Conversion) -> None:
        self._native = native

    @property
    def model(self) -> bytes:
        """The content of the `.tflite` file."""
        return self._native.model()

    @functools.cached_property
    def report(self) -> Report:
        """What the conversion did, and what it cost in accuracy."""
        return Report(self._native.report())

    @property
    def recipe(self) -> str:
        """The text of a recipe that gives the same model from the same samples."""
        return self._native.recipe()

    def save(self, path: Path) -> None:
        """Writes the model whole or not at all, and never over an input.

        A `.cc` or `.h` path gets a C array, and a `.litertlm` a language model's bundle.
        """
        write(lambda: self._native.save(path), [path])

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


class Statistics:
    """What a model's tensors held on some samples: the result of `calibrate` or `merge`, for `convert(stats=...)`."""

    def __init__(self, native: _native.Statistics) -> None:
        self._native = native

    @property
    def samples(self) -> int:
        """How many samples they cover."""
        return self._native.samples()

    def save(self, path: Path) -> None:
        """Writes the file that `quantize calibrate` would."""
        write(lambda: self._native.save(path), [path])

    def __repr__(self) -> str:
        return f"<{self._native}>"
