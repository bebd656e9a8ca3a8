"""Samples in images, held against Pillow."""

import ctypes
import io
import os
import struct
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from support import REPOSITORY, convert, refusal, weights
from support.samples import complaint, encoded, folder, npy, passthrough, read


def photo(width=8, height=6, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def ramp(width, height):
    y, x = np.mgrid[:height, :width]
    return Image.fromarray(np.dstack([x * 255 // width, y * 255 // height, x + y]).astype(np.uint8))


@pytest.mark.parametrize("mode, format", [("RGB", "BMP"), ("L", "PNG"), ("LA", "PNG"), ("RGBA", "PNG"), ("P", "GIF")])
def test_images_are_read_as_pillow_reads_them(mode, format):
    content = encoded(photo().convert(mode), format)
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    np.testing.assert_array_equal(read(passthrough(1, 6, 8, 3), folder({"wrong.JPG": content}))[0], expected)


@pytest.mark.parametrize("mode, format", [("RGB", "JPEG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGB", "WEBP")])
def test_lossy_and_cmyk_images_are_near_what_pillow_reads(mode, format):
    content = encoded(ramp(32, 24).convert(mode), format)
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    np.testing.assert_allclose(read(passthrough(1, 24, 32, 3), folder({"no-extension": content}))[0], expected, atol=4)


def test_sixteen_bit_images_keep_their_values():
    depths = np.random.default_rng(0).integers(300, 9000, (6, 8), np.uint16)
    data = folder({"deep.png": encoded(Image.fromarray(depths))})
    np.testing.assert_allclose(read(passthrough(1, 6, 8, 1), data, "--std", 1000)[0, ..., 0], depths / 1000, rtol=1e-6)
    assert "deep.png has 16 or more bits" in refusal(passthrough(1, 6, 8, 1), "--std", 255, data=data)


def test_plots_do_not_outvote_arrays_nor_labels_photos():
    plots = {f"plot{index}.png": encoded(photo(seed=index)) for index in range(5)}
    arrays = weights(2, 6, 8, 3)
    got = read(passthrough(1, 6, 8, 3), folder(plots | {"samples.npy": npy(arrays).read_bytes()}))
    np.testing.assert_array_equal(got, arrays)
    got = read(passthrough(1, 6, 8, 3), folder(plots | {"labels.npy": npy(np.arange(5)).read_bytes()}), "--std", 1)
    np.testing.assert_array_equal(got, [np.asarray(photo(seed=index)) for index in range(5)])


def test_a_grey_input_gets_pillows_grey():
    got = read(passthrough(1, 1, 6, 8), folder({"a.png": encoded(photo())}))
    np.testing.assert_allclose(got[0, 0], np.asarray(photo().convert("L")), atol=1)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = encoded(ramp(32, 24).rotate(90, expand=True), "JPEG", exif=exif, quality=100, subsampling=0)
    got = read(passthrough(1, 24, 32, 3), folder({"a.jpg": sideways}))
    np.testing.assert_allclose(got[0], np.asarray(ramp(32, 24)), atol=4)


def test_mean_and_std_follow_the_models_channel_order():
    flags = "--bgr", "--mean", "1,2,3", "--std", "2,4,8"
    got = read(passthrough(1, 3, 6, 8), folder({"a.png": encoded(photo())}), *flags)
    expected = (np.asarray(photo())[..., ::-1] - [1, 2, 3]) / [2, 4, 8]
    np.testing.assert_array_equal(got[0], expected.transpose(2, 0, 1))


def test_each_way_to_resize_matches_pillow():
    wide = photo(64, 32)
    boxed = Image.new("RGB", (16, 16))
    boxed.paste(wide.resize((16, 8), Image.BILINEAR), (0, 4))
    expected = {
        "stretch": wide.resize((16, 16), Image.BILINEAR),
        "crop": wide.resize((16, 16), Image.BILINEAR, box=(16, 0, 48, 32)),
        "letterbox": boxed,
    }
    for way, image in expected.items():
        got = read(passthrough(1, 16, 16, 3), folder({"a.png": encoded(wide)}), "--resize", way)
        np.testing.assert_allclose(got[0], np.asarray(image), atol=1, err_msg=way)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_damaged_image_is_named(format):
    whole = encoded(photo(64, 64), format)
    data = folder({"fine.png": encoded(photo()), "torn.jpg": whole[: len(whole) * 2 // 3]})
    assert "torn.jpg" in refusal(passthrough(1, 6, 8, 3), "--std", 255, data=data)


def test_a_messy_folder_gives_the_same_model_as_a_tidy_one():
    pixels = np.round(np.load(REPOSITORY / "testdata/fashion.npz")["image"][:24, ..., 0] * 255).astype(np.uint8)
    images = [Image.fromarray(grey) for grey in pixels]
    tidy = {f"{index:02}.png": encoded(image) for index, image in enumerate(images)}
    forms = [("RGB", "BMP", ".PNG"), ("RGBA", "PNG", ".jpeg"), ("P", "PNG", ""), ("L", "TIFF", ".tif")] * 6
    messy = {
        f"größe {index // 8}/写真{index:02}{suffix}": encoded(image.convert(mode), format)
        for index, (image, (mode, format, suffix)) in enumerate(zip(images, forms, strict=True))
    }
    strays = {
        ".DS_Store": b"\0\0\0\1",
        "größe 0/._写真00.PNG": b"\0\5\26\7",
        "Thumbs.db": b"\xd0\xcf",
        "BMW.txt": b"BMW",
    }
    model = REPOSITORY / "testdata/fashion.pb"
    from_tidy, from_messy = (convert(model, "--std", 255, data=folder(files)) for files in (tidy, messy | strays))
    assert from_messy.path.read_bytes() == from_tidy.path.read_bytes()
    assert "skipped 4 stray files" in from_messy.stderr


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
@pytest.mark.parametrize("mode", ["P", "PA", "LA", "1"])
def test_tiffs_with_a_palette_or_alpha_are_read_as_pillow_reads_them(mode, options):
    image = photo(7, 6).convert(mode.replace("PA", "P")).convert(mode)
    if "A" in mode:
        image.putalpha(photo(7, 6, seed=1).convert("L"))
    content = encoded(image, "TIFF", **options)
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGBA"))
    np.testing.assert_array_equal(read(passthrough(1, 6, 7, 4), folder({"no-extension": content}))[0], expected)


def test_a_big_endian_tiff_with_sixteen_colours_is_read():
    rng = np.random.default_rng(0)
    palette, rows = (rng.integers(0, 256, 48) * 257).astype(">u2").tobytes(), rng.bytes(6 * 4)
    tags = {256: 7, 257: 6, 258: 4, 259: 1, 262: 3, 273: 8, 277: 1, 278: 6, 279: len(rows)}
    entries = [struct.pack(">HHIH2x", tag, 3, 1, value) for tag, value in tags.items()]
    entries.append(struct.pack(">HHII", 320, 3, 48, 8 + len(rows)))
    directory = struct.pack(">H", len(entries)) + b"".join(entries) + bytes(4)
    content = b"MM\0*" + struct.pack(">I", 8 + len(rows) + len(palette)) + rows + palette + directory
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    np.testing.assert_array_equal(read(passthrough(1, 6, 7, 3), folder({"a.tif": content}))[0], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_tiffs_of_measurements_keep_their_values(dtype):
    depths = (weights(6, 8) * 1e5).astype(dtype)
    data = folder({"a.tif": encoded(Image.fromarray(depths), "TIFF")})
    np.testing.assert_array_equal(read(passthrough(1, 6, 8, 1), data, "--std", 1)[0, ..., 0], depths)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_matches_pillow(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(photo(64, 32), exif=exif)
    upright, data = ImageOps.exif_transpose(Image.open(io.BytesIO(content))), folder({"a.png": content})
    np.testing.assert_array_equal(read(passthrough(1, None, None, 3), data)[0], upright)
    for way, fit in [("stretch", Image.Image.resize), ("crop", ImageOps.fit), ("letterbox", ImageOps.pad)]:
        got = read(passthrough(1, 12, 16, 3), data, "--resize", way)[0]
        np.testing.assert_allclose(got, np.asarray(fit(upright, (16, 12), Image.BILINEAR)), atol=1, err_msg=way)


def test_a_photo_of_200_megapixels_is_read():
    data = folder({"a.jpg": encoded(Image.new("RGB", (16320, 12240), (200, 100, 50)), "JPEG")})
    np.testing.assert_allclose(read(passthrough(1, 6, 8, 3), data)[0], np.full((6, 8, 3), (200, 100, 50)), atol=2)


def test_an_image_past_the_limit_is_refused_with_both_figures():
    content = bytearray(encoded(photo(), "BMP"))
    content[18:26] = struct.pack("<II", 40_000, 40_000)
    message = complaint(passthrough(1, 6, 8, 3), folder({"a.bmp": content}))
    assert "takes 4578 MiB" in message and "limit is 2048 MiB" in message


@pytest.mark.skipif(sys.platform != "linux", reason="counts with inotify")
def test_a_conversion_reads_each_photo_once():
    data = folder({f"{index:02}.jpg": encoded(photo(40, 40, index), "JPEG") for index in range(20)})
    libc, opened_or_closed, opened = ctypes.CDLL(None), 0x30, 0x20
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        libc.inotify_add_watch(events.fileno(), bytes(data), opened_or_closed)
        convert(REPOSITORY / "testdata/fashion.pb", "--std", 255, "--allow-poor", data=data)
        log, names = io.BytesIO(events.read(1 << 20)), []
    while header := log.read(16):
        _, mask, _, length = struct.unpack("iIII", header)
        names += [log.read(length).rstrip(b"\0")] * (mask == opened)
    # Once for its first bytes, which tell its format, and once to decode it.
    assert {names.count(path.name.encode()) for path in data.iterdir()} == {2}
