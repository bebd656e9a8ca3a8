"""How time and peak memory grow with a model's weights, with its ops, and with the samples."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from . import litert, process
from . import scale_models as models
from .process import Command
from .report import table

OPS = (10_000, 100_000)
SAMPLES = (200, 2_000)
IMAGE_SIDE = 96
FLOAT32 = ("--scheme", "float32")
FAST = ("--effort", "fast")

Row = list[str]


def measure(quantize: Path, folder: Path) -> str:
    """Three Markdown tables. It needs about 6 GB in `folder` and the system's temporary folder, and leaves nothing."""
    growth = ["Time", "Peak memory"]
    tables = [
        (["Source", "Options", "Time", "Peak memory", "Of the source's size", "Output", "SQNR in LiteRT"], _weights),
        (["Graph", "Source", "Options", *(f"{count:,} ops" for count in OPS), *growth], _ops),
        (["Samples", "Options", *(f"{count:,} samples" for count in SAMPLES), *growth], _samples),
    ]
    texts = []
    for heading, rows in tables:
        with TemporaryDirectory(dir=folder) as own:
            texts.append(table(heading, rows(quantize, Path(own))))
    return "\n\n".join(texts)


def _converting(quantize: Path, model: Path, output: Path, *options: str | Path) -> Command:
    # These models are made for their size, and their accuracy means nothing.
    return [quantize, model, "-o", output, "--quiet", "--allow-poor", *options]


def _label(options: Command) -> str:
    words = " ".join(option for option in options if isinstance(option, str))
    return f"`{words}`"


def _growth(commands: list[Command]) -> Row:
    small, large = map(process.typical, commands)
    costs = [f"{cost.seconds:.2f} s, {cost.peak_bytes / 1e6:.0f} MB" for cost in (small, large)]
    return [*costs, f"{large.seconds / small.seconds:.1f}×", f"{large.peak_bytes / small.peak_bytes:.1f}×"]


def _weights(quantize: Path, folder: Path) -> Iterator[Row]:
    samples = np.random.default_rng(1).standard_normal((32, models.LARGE_WIDTH), np.float32)
    data, output, wanted = folder / "samples.npy", folder / "out.tflite", models.large_result(samples[:1])
    np.save(data, samples)
    dynamic = ("--scheme", "dynamic")
    runs: list[Command] = [dynamic, (*dynamic, "--data", data), FLOAT32]
    for name, write in {"ONNX": models.write_large_onnx, "SavedModel": models.write_large_saved_model}.items():
        with TemporaryDirectory(dir=folder) as source:
            model = write(Path(source))
            size = sum(file.stat().st_size for file in Path(source).rglob("*"))
            for options in runs:
                cost = process.run(_converting(quantize, model, output, *options))
                yield [
                    f"{name}, {size / 1e9:.2f} GB",
                    _label(options),
                    f"{cost.seconds:.1f} s",
                    f"{cost.peak_bytes / 1e9:.2f} GB",
                    f"{cost.peak_bytes / size:.2f}×",
                    f"{output.stat().st_size / 1e9:.2f} GB",
                    f"{litert.sqnr(output, samples[:1], wanted):.1f} dB",
                ]
                output.unlink()


def _ops(quantize: Path, folder: Path) -> Iterator[Row]:
    data, output = folder / "samples.npy", folder / "out.tflite"
    np.save(data, np.random.default_rng(1).standard_normal((16, models.WIDTH), np.float32))
    runs: list[Command] = [FLOAT32, (*FAST, "--data", data), ("--data", data)]
    for shape, build in {"Chain": models.chain, "Fan": models.fan}.items():
        for count in OPS:
            network = build(count)
            models.write_onnx(network, folder / f"{count}.onnx")
            models.write_graph_def(network, folder / f"{count}.pb")
            process.run(_converting(quantize, folder / f"{count}.onnx", folder / f"{count}.tflite", *FLOAT32))
        for name, suffix in {"ONNX": "onnx", "GraphDef": "pb", "TFLite": "tflite"}.items():
            # Past the import, every format takes the same path.
            for options in runs if name == "ONNX" else runs[:1]:
                commands = [_converting(quantize, folder / f"{count}.{suffix}", output, *options) for count in OPS]
                yield [shape, name, _label(options), *_growth(commands)]


def _save_images(path: Path, pixels: np.ndarray) -> None:
    path.mkdir()
    for index, image in enumerate(pixels):
        Image.fromarray(image.transpose(1, 2, 0).astype(np.uint8)).save(path / f"{index}.jpg")


def _samples(quantize: Path, folder: Path) -> Iterator[Row]:
    model, output = folder / "model.onnx", folder / "out.tflite"
    models.write_image_model(IMAGE_SIDE, model)
    # Few levels, so that compressing them is quick.
    levels = np.random.default_rng(1).integers(0, 4, (max(SAMPLES), 3, IMAGE_SIDE // 8, IMAGE_SIDE // 8)) * 85
    pixels = levels.astype(np.float32).repeat(8, axis=2).repeat(8, axis=3)
    forms: list[tuple[str, str, Callable[[Path, np.ndarray], None]]] = [
        ("`.npy`", "x.npy", np.save),
        ("`.npz`", "x.npz", lambda path, x: np.savez(path, x=x)),
        ("Compressed `.npz`", "x.npz", lambda path, x: np.savez_compressed(path, x=x)),
        ("JPEG folder", "images", _save_images),
    ]
    for name, file, save in forms:
        with TemporaryDirectory(dir=folder) as own:
            paths = [Path(own, f"{count}-{file}") for count in SAMPLES]
            for path, count in zip(paths, SAMPLES, strict=True):
                save(path, pixels[:count])
            for effort in (FAST, ()):
                commands = [_converting(quantize, model, output, *effort, "--data", path) for path in paths]
                yield [name, _label((*effort, "--data")), *_growth(commands)]
