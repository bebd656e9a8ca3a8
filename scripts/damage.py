"""Converts truncated and byte-damaged copies of models, and fails unless each is refused cleanly or gives a sound file.

Without MODELs it makes a small one of each format. A copy depends only on the seed, its number and the model.
"""

import argparse
import collections
import contextlib
import io
import json
import multiprocessing
import os
import random
import re
import resource
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import small_models

MEMORY_BYTES = 4 * 10**9
SECONDS = 20
OUTPUT, REPORT = "out.tflite", "out.html"
# The copies take turns. Without flags, the scheme is int8 with accuracy recovery.
# Damage often ruins a model. `--allow-poor` lets it go on to the file and the report.
FLAGS = (
    (),
    ("--report", REPORT, "--allow-poor"),
    ("--effort", "fast", "--allow-poor"),
    ("--scheme", "int16x8", "--effort", "fast"),
    ("--scheme", "dynamic"),
    ("--scheme", "float16"),
    ("--scheme", "float32"),
)
EXTREMES = (0, 1, -1, -2, 127, 255, 4096, 65535, 10**6, 2**31 - 1, -(2**31), 2**32, 2**63 - 1)


class Damager:
    """Makes damaged versions of one file's content."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.structure = structure_of(content)
        self.numbers = [found.span() for found in re.finditer(rb'(?<=[ \[:])-?\d+(?=[,\]}\n"])', content)]
        self.integers = protobuf_integers(content, 0, len(content)) or []
        self.members: dict[str, Damager] = {}
        if content.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                self.members = {name: Damager(archive.read(name)) for name in archive.namelist()}

    def damaged(self, rng: random.Random) -> bytes:
        if self.members and rng.random() < 0.7:
            return self.repacked(rng)
        if rng.random() < 0.1:
            return self.content[: rng.choice([self.place(rng), rng.randrange(len(self.content))])]
        content = bytearray(self.content)
        for _ in range(rng.choice([1, 1, 1, 1, 2, 4, 16])):
            self.change(content, rng)
        return bytes(content)

    def place(self, rng: random.Random) -> int:
        return int(self.structure[rng.randrange(len(self.structure))])

    def change(self, content: bytearray, rng: random.Random) -> None:
        at = self.place(rng) if rng.random() < 0.85 else rng.randrange(len(self.content))
        if self.integers and rng.random() < 0.5:
            at = rng.choice(self.integers)
        old, length = self.content[at], rng.choice([2, 4, 8, 64, 512])
        if len(self.numbers) > 20 and rng.random() < 0.4:
            start, end = rng.choice(self.numbers)
            # Binary files hold the lengths of their texts.
            is_text = self.content.isascii()
            content[start:end] = b"%d" % rng.choice(EXTREMES) if is_text else b"%d" % rng.randrange(10) * (end - start)
            return
        match rng.randrange(12):
            case 0 | 1 | 2:
                new = bytes([old ^ 1 << rng.randrange(8)])
            case 3 | 4:
                new = rng.randbytes(1)
            case 5 | 6:
                new = bytes([(old + rng.choice([-1, 1])) % 256])
            case 7:
                new = bytes([rng.choice([0, 0x7F, 0x80, 0xFF])])
            case 8:
                at, new = at // 4 * 4, struct.pack("<q", rng.choice(EXTREMES))[: rng.choice([4, 8])]
            case 9:
                at, new = at // 4 * 4, struct.pack("<f", rng.choice([float("nan"), float("inf"), 3e38, 1e-44]))
            case 10:
                new = rng.choice([bytes(length), rng.randbytes(length), self.content[self.place(rng) :][:length]])
            case _:
                content[at : at + length] = rng.choice([b"", content[at : at + length] * 2])
                return
        content[at : at + len(new)] = new

    def repacked(self, rng: random.Random) -> bytes:
        """An archive with one damaged member and right checksums, so that the damage gets past them."""
        victim, packed = pick(self.members, rng), io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, member in self.members.items():
                archive.writestr(zipfile.ZipInfo(name), member.damaged(rng) if name == victim else member.content)
        return packed.getvalue()


def structure_of(content: bytes) -> np.ndarray:
    """The places that are neither padding nor weights, which look random. All places, if there are none such."""
    block = 64
    values = np.frombuffer(content + bytes(-len(content) % block), np.uint8)
    distinct = np.count_nonzero(np.diff(np.sort(values.reshape(-1, block))), axis=1)
    is_near_data = np.convolve(values != 0, np.ones(4, bool))[: len(values)]
    places = np.flatnonzero((np.repeat(distinct < 40, block) & is_near_data)[: len(content)])
    return places if len(places) else np.arange(len(content))


def protobuf_integers(content: bytes, at: int, end: int) -> list[int] | None:
    """Where a message keeps its integers and its shortest arrays, which can change and still parse. `None` if it is no
    message."""

    def varint() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            byte = content[at] if at < end else 0
            at, value = at + 1, value | (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    places: list[int] = []
    while at < end:
        number, wire_type = divmod(varint(), 8)
        if number == 0 or wire_type not in (0, 1, 2, 5):
            return None
        if wire_type == 0:
            places.append(at)
            varint()
            continue
        size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        if at + size > end:
            return None
        inner = protobuf_integers(content, at, at + size)
        if inner is None and size <= 64 and min(content[at : at + size]) < ord(" "):
            inner = list(range(at, at + size, 4 if size > 8 else 1))
        places += inner or []
        at += size
    return places if at == end else None


def pick(files: dict[str, Damager], rng: random.Random) -> str:
    """Favours files with much structure, but not so far that small ones are never hit."""
    return rng.choices(list(files), [len(file.structure) ** 0.5 for file in files.values()])[0]


def files_of(model: Path) -> dict[str, Damager]:
    """By their paths from the folder that holds the model."""
    paths = sorted(model.rglob("*")) if model.is_dir() else [model]
    if model.suffix == ".onnx":
        import onnx

        weights = onnx.load(model, load_external_data=False).graph.initializer
        names = {entry.value for weight in weights for entry in weight.external_data if entry.key == "location"}
        paths += [model.parent / name for name in sorted(names)]
    filled = (path for path in paths if path.is_file() and path.stat().st_size)
    return {str(path.relative_to(model.parent)): Damager(path.read_bytes()) for path in filled}


def allocate(path: Path) -> None:
    from ai_edge_litert.interpreter import Interpreter

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    Interpreter(model_content=path.read_bytes(), num_threads=1).allocate_tensors()


class Runtime(contextlib.AbstractContextManager):
    """LiteRT, in a process of its own because it may abort."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self.child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def fault(self, path: Path) -> str | None:
        try:
            self.child.submit(allocate, path).result()
        except BrokenProcessPool:
            self.start()
            return "LiteRT aborts on the output"
        except (RuntimeError, ValueError) as error:
            return f"LiteRT refuses the output: {error}"
        return None

    def __exit__(self, *_: object) -> None:
        self.child.shutdown()


@dataclass
class Tally:
    outcomes: collections.Counter[str] = field(default_factory=collections.Counter)
    faults: list[str] = field(default_factory=list)
    longest_seconds: float = 0


@dataclass
class Trial:
    binary: Path
    runtime: Runtime
    seed: int = 0
    samples: int = 16
    flags: Sequence[str] = ()
    keep: Path | None = None

    def run(self, model: Path, copies: range) -> Tally:
        files, tally = files_of(model), Tally()
        with tempfile.TemporaryDirectory() as temporary:
            data, folder = Path(temporary, "samples.npz"), Path(temporary, "copy")
            self.write_samples(model, data)
            for copy in copies:
                rng = random.Random(f"{self.seed} {copy}")
                victim = pick(files, rng)
                for name, file in files.items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(file.damaged(rng) if name == victim else file.content)
                words = [model.name, "-o", OUTPUT, *FLAGS[copy % len(FLAGS)], *self.flags]
                before = child_seconds()
                outcome = self.convert([*words, "--data", str(data)], folder)
                tally.longest_seconds = max(tally.longest_seconds, child_seconds() - before)
                if outcome in ("converted", "refused"):
                    tally.outcomes[outcome] += 1
                else:
                    tally.faults.append(f"copy {copy} ({shlex.join(words)}): {outcome}")
                    if self.keep:
                        kept = self.keep / f"{model.parent.name}-{model.name}-{copy}"
                        shutil.copy(data, shutil.copytree(folder, kept, dirs_exist_ok=True))
                shutil.rmtree(folder)
        return tally

    def write_samples(self, model: Path, path: Path) -> None:
        described = subprocess.check_output([self.binary, "inspect", model, "--json", *self.flags])
        rng, inputs = np.random.default_rng(0), json.loads(described)["inputs"]
        arrays = {it["name"]: rng.uniform(-1, 1, (self.samples, *it["shape"])).astype(it["dtype"]) for it in inputs}
        np.savez(path, allow_pickle=False, **arrays)

    def convert(self, words: list[str], folder: Path) -> str:
        """`converted`, `refused`, or what went wrong."""
        before = set(folder.rglob("*"))
        command = [str(self.binary), *words, "--threads", "2"]
        process = subprocess.run(command, cwd=folder, capture_output=True, preexec_fn=limit, errors="replace")
        made = {path.name for path in set(folder.rglob("*")) - before}
        if process.returncode not in (0, 1) or re.search("panicked|bug in quantize", process.stderr):
            return f"status {process.returncode}: {process.stderr.strip()[-600:]}"
        if made != ({OUTPUT, REPORT}.intersection(words) if process.returncode == 0 else set()):
            return f"status {process.returncode}, with the new files {sorted(made)}"
        if process.returncode == 1:
            return "refused" if "error: " in process.stderr else "it failed without a message"
        return self.runtime.fault(folder / OUTPUT) or "converted"


def limit() -> None:
    """Time is that of the processor, so that a busy machine fails nothing. The alarm ends a run that only waits."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(20 * SECONDS)


def child_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    parser.add_argument("--binary", type=Path, default=os.environ.get("QUANTIZE", "target/release/quantize"))
    parser.add_argument("--copies", type=int, default=1000, help="of each model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=16, help="random ones; accuracy recovery needs 12")
    parser.add_argument("--flags", type=shlex.split, default=[], help="for quantize: --flags='--input x=1,3,48,192'")
    parser.add_argument("--keep", type=Path, help="a folder for the copies that fail")
    given = parser.parse_args()
    has_failed = False
    with tempfile.TemporaryDirectory() as folder, Runtime() as runtime:
        trial = Trial(given.binary.resolve(), runtime, given.seed, given.samples, given.flags, given.keep)
        for model in given.models or small_models.write_all(Path(folder)):
            tally = trial.run(model.absolute(), range(given.copies))
            counts = f"{tally.outcomes['converted']} converted, {tally.outcomes['refused']} refused"
            summary = f"{model}: {counts}, {len(tally.faults)} failed; longest {tally.longest_seconds:.1f} s"
            print(summary, *tally.faults, sep="\n  ", flush=True)
            has_failed |= bool(tally.faults)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
