"""What a failure raises."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._results import Report


class Error(Exception):
    """A job failed. The message gives the cause, where it is in your source, and the remedy."""


class ModelError(Error):
    """The model is damaged or inconsistent."""


class UnsupportedError(Error):
    """The model is sound, but needs something that this library, TFLite or the target lacks."""


class DataError(Error):
    """The samples are missing, damaged or do not fit the model."""


class OptionsError(Error):
    """An option is unknown, or contradicts another or the model."""


class AccuracyError(Error):
    """Quantization ruins the model, or it does not keep the limit that `min_sqnr`, `max_drop` or `metric` sets.

    Attributes:
        report: of a ruined model, what it would have been.
    """

    report: "Report | None" = None


class FileError(Error):
    """A file could not be read or written."""


class InternalError(Error):
    """A bug in this library."""


class QuantizeWarning(UserWarning):
    """Something to know about a result that is still usable."""


_BY_KIND = {
    "Model": ModelError,
    "Unsupported": UnsupportedError,
    "Data": DataError,
    "Options": OptionsError,
    "Accuracy": AccuracyError,
    "Io": FileError,
    "Internal": InternalError,
}


def of(kind: str, message: str) -> Error:
    """The exception for one of the Rust library's `ErrorKind`s."""
    return _BY_KIND.get(kind, Error)(message)
