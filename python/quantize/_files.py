"""Writes files so that Ctrl-C is heard, also while a pipe waits for its reader."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from ._options import Path


def write(work: Callable[[], None], paths: Iterable[Path]) -> None:
    """Does `work`, which writes `paths`. Plain files are finished first, so that none is left half written."""
    if all(os.path.isfile(path) or not os.path.exists(path) for path in paths):
        work()
        return
    outcome: Future[None] = Future()

    def attempt() -> None:
        try:
            work()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=attempt, name="quantize", daemon=True).start()
    outcome.result()
