"""Samples for image models."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from skimage import data

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".webp"}
Photo = Path | np.ndarray


def built_in() -> list[Photo]:
    """The colour photos that come with scikit-image."""
    return [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]


def split(folder: Path | None) -> tuple[list[Photo], list[Photo]]:
    """Photos to calibrate on, and photos to judge by. The built-in ones are too few to keep apart."""
    if folder is None:
        return built_in(), built_in()
    files = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in SUFFIXES)
    if len(files) < 2:
        raise SystemExit(f"error: {folder} must hold at least two photos ({', '.join(sorted(SUFFIXES))})")
    return [path for index, path in enumerate(files) if index % 3], [*files[::3]]


def crops(photos: list[Photo], count: int, size: int, seed: int = 0) -> np.ndarray:
    """Random squares of the photos, as RGB bytes of `size` by `size`."""
    random = np.random.default_rng(seed)

    def crop(picture: Image.Image) -> np.ndarray:
        shortest = min(picture.size)
        side = int(random.integers(size, shortest)) if shortest > size else shortest
        left, top = (int(random.integers(0, max(length - side, 1))) for length in picture.size)
        return np.asarray(picture.crop((left, top, left + side, top + side)).resize((size, size)))

    return np.stack([crop(load(photos[random.integers(len(photos))])) for _ in range(count)])


def load(photo: Photo) -> Image.Image:
    if isinstance(photo, np.ndarray):
        return Image.fromarray(photo)
    try:
        with Image.open(photo) as picture:
            return ImageOps.exif_transpose(picture).convert("RGB")
    except OSError as error:
        raise SystemExit(f"error: cannot read the photo {photo}: {error}") from error
