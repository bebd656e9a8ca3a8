"""The time and memory of whole processes."""

import re
import signal
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]
MOST_RUNS, ENOUGH_SECONDS = 5, 4


class Failure(Exception):
    """A process failed. The message is its reason, on one line."""


@dataclass
class Usage:
    seconds: float
    peak_bytes: int


def module(name: str, *arguments: str | Path) -> Command:
    """The command that runs a module of this package."""
    return [sys.executable, "-P", "-m", f"{__package__}.{name}", *arguments]


def run(command: Command) -> Usage:
    launcher = [sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py"))]
    done = subprocess.run([*launcher, *command], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Failure(reason(done.returncode, done.stderr))
    status, seconds, peak_bytes = done.stdout.split()
    if int(status):
        raise Failure(reason(int(status), done.stderr))
    return Usage(float(seconds), int(peak_bytes))


def typical(command: Command) -> Usage:
    """The median of several runs, if the command is quick enough for chance to matter."""
    runs = [run(command)]
    while len(runs) < MOST_RUNS and sum(each.seconds for each in runs) < ENOUGH_SECONDS:
        runs.append(run(command))
    return Usage(statistics.median(each.seconds for each in runs), max(each.peak_bytes for each in runs))


def reason(status: int, output: str) -> str:
    if status < 0:
        return f"killed by {signal.Signals(-status).name}"
    errors = re.findall(r"^(?:error|[\w.]*(?:Error|Exception)): .*", output, re.MULTILINE)
    return errors[-1][:200] if errors else f"exit status {status}"
