"""A progress bar for terminals and notebooks."""

import sys

from tqdm import tqdm

_UNCOUNTED = "{desc}"
_COUNTED = "{desc:24} {bar:32} {n}/{total}  {remaining} left"


class ProgressBar:
    def __init__(self, quiet: bool) -> None:
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._bar = tqdm(disable=quiet or not is_watched, leave=False, miniters=0, bar_format=_UNCOUNTED)

    def show(self, stage: str, done: int, steps: int) -> None:
        """Zero `steps` means an unknown number."""
        bar = self._bar
        if bar.disable:
            return
        if (stage, steps) != (bar.desc, bar.total) or done < bar.n:
            bar.desc, bar.bar_format = stage, _COUNTED if steps else _UNCOUNTED
            bar.reset(steps)
        bar.update(min(done, steps) - bar.n)

    def close(self) -> None:
        self._bar.close()
