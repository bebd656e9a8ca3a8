"""What a folder of a camera's photos costs, beside decoding each once and converting from an array."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from . import CORES, photos, process, report
from .case import Case

COUNT, WIDTH, HEIGHT = 200, 4000, 3000
RUNS = 3
# The smallest model, beside which decoding weighs most, and an ordinary one.
SCALINGS = {
    "fashion": ["--std", "255"],
    "resnet18": ["--mean", "123.675,116.28,103.53", "--std", "58.395,57.12,57.375"],
}


def measure(quantize: Path, cases: dict[str, Case], scratch: Path) -> str:
    folder, array, rows = scratch / "photos", scratch / "pixels.npy", []
    files = take_photos(folder)
    for name, case in cases.items():
        shape = np.load(case.samples).shape[1:]
        np.save(array, [shrink(file, shape) for file in files])
        times = [
            (decode_once(files), convert(quantize, name, case, array), convert(quantize, name, case, folder))
            for _ in range(RUNS)
        ]
        ratios = [from_folder / (decoding + from_array) for decoding, from_array, from_folder in times]
        medians = [f"{report.figure(statistics.median(seconds))} s" for seconds in zip(*times, strict=True)]
        rows.append([case.title, *medians, f"{statistics.median(ratios):.2f} (at worst {max(ratios):.2f})"])
    megabytes = sum(file.stat().st_size for file in files) / COUNT / 1e6
    heads = ["Model", "Pillow decodes them once", "From an array", "From the folder", "Folder ÷ the other two"]
    method = f"{COUNT} JPEGs of {WIDTH} × {HEIGHT} and {megabytes:.1f} MB, on {CORES} threads: medians of {RUNS} runs."
    return f"{method}\n\n{report.table(heads, rows)}"


def convert(quantize: Path, name: str, case: Case, data: Path) -> float:
    # Fashion was trained on other pictures, and refusing these would end its work early.
    flags = [*SCALINGS[name], *case.flags, "--allow-poor", "--threads", str(CORES)]
    return process.run([quantize, case.source, "--data", data, "-o", data.with_name("int8.tflite"), *flags]).seconds


def take_photos(folder: Path) -> list[Path]:
    """Enlarged crops, with the grain that makes a camera's files as large as they are."""
    folder.mkdir()
    grain = np.random.default_rng(0).normal(0, 4, (HEIGHT, WIDTH, 1)).astype(np.int16)
    files = [folder / f"{number:03}.jpg" for number in range(COUNT)]
    for file, crop in zip(files, photos.crops(photos.built_in(), COUNT, 256), strict=True):
        enlarged = np.asarray(Image.fromarray(crop).resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))
        Image.fromarray((enlarged + grain).clip(0, 255).astype(np.uint8)).save(file, quality=90)
    return files


def shrink(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    height, width, channels = shape[-3:]
    with Image.open(file) as photo:
        return np.asarray(
            photo.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
        )


def decode_once(files: list[Path]) -> float:
    def decode(file: Path) -> None:
        with Image.open(file) as photo:
            photo.load()

    start = time.perf_counter()
    with ThreadPoolExecutor(CORES) as threads:
        list(threads.map(decode, files))
    return time.perf_counter() - start
