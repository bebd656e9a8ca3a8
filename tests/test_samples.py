"""Samples as people keep them. Running a model that passes its input through shows what was read."""

import functools
import io

import numpy as np
import pytest
from PIL import Image

from support import REPOSITORY, convert, onnx_graph, quantize, refusal, scratch, weights

ARRAY = np.arange(60, dtype=np.float32).reshape(5, 3, 4)


@functools.cache
def passthrough(*shape, dtype=np.float32):
    return onnx_graph("y = Identity (x)", x=np.zeros((1, *shape), dtype)).path


def read(model, data, *flags):
    output = scratch("outputs.npz")
    quantize("run", model, "--data", data, "-o", output, *flags)
    return np.load(output)["y"]


def complaint(model, data, *flags):
    message = quantize("run", model, "--data", data, "-o", scratch("outputs.npz"), *flags, status=1).stderr
    assert "help:" in message
    return message


def npy(array):
    path = scratch("samples.npy")
    np.save(path, array)
    return path


def npz(save=np.savez, **arrays):
    path = scratch("samples.npz")
    save(path, **arrays)
    return path


def folder(files):
    root = scratch("samples")
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def text(content, name="samples.csv", encoding="utf-8"):
    return folder({name: content.encode(encoding)}) / name


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def photo(width=8, height=6, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def ramp(width, height):
    y, x = np.mgrid[:height, :width]
    return Image.fromarray(np.dstack([x * 255 // width, y * 255 // height, x + y]).astype(np.uint8))


# Arrays

FORMS = {
    "float32": ARRAY,
    "float64": ARRAY.astype(np.float64),
    "float16": ARRAY.astype(np.float16),
    "uint8": ARRAY.astype(np.uint8),
    "big-endian": ARRAY.astype(">f4"),
    "fortran": np.asfortranarray(ARRAY),
    "fortran-big-endian-int": np.asfortranarray(ARRAY.astype(">i8")),
    "batch-axis": ARRAY[:, None],
}


@pytest.mark.parametrize("form", FORMS)
def test_arrays_of_any_form_give_the_same_samples(form):
    for data in (npy(FORMS[form]), npz(x=FORMS[form]), npz(np.savez_compressed, x=FORMS[form])):
        np.testing.assert_array_equal(read(passthrough(1, 3, 4), data), ARRAY)


def test_a_folder_of_arrays_is_read_in_the_order_of_its_names():
    parts = {"b.npy": npy(ARRAY[1:3]), "a.npy": npy(ARRAY[0]), "c/d.npz": npz(x=ARRAY[3:])}
    data = folder({name: path.read_bytes() for name, path in parts.items()} | {"notes.txt": b"five samples"})
    np.testing.assert_array_equal(read(passthrough(1, 3, 4), data), ARRAY)


def test_spare_arrays_in_an_archive_are_never_loaded():
    data = npz(names=np.array([{}, {}], object), x=ARRAY)
    np.testing.assert_array_equal(read(passthrough(1, 3, 4), data), ARRAY)


def test_inputs_bind_by_name():
    model = onnx_graph("y = Sub (b, a)", b=(1, 3, 4), a=(1, 3, 4)).path
    np.testing.assert_array_equal(read(model, npz(a=ARRAY, b=3 * ARRAY)), 2 * ARRAY)
    np.testing.assert_array_equal(read(model, f"a={npy(ARRAY)}", "--data", f"b={npy(3 * ARRAY)}"), 2 * ARRAY)
    assert "no samples for input b" in complaint(model, npz(a=ARRAY, c=ARRAY))
    assert "--data b=PATH" in complaint(model, npy(ARRAY))
    assert "no such input" in complaint(model, f"c={npy(ARRAY)}")
    assert "different numbers of samples" in complaint(model, npz(a=ARRAY, b=ARRAY[:4]))


def test_single_samples_fill_a_fixed_batch():
    np.testing.assert_array_equal(read(passthrough(2, 3, 4), npy(ARRAY)), ARRAY)


def test_unknown_sizes_come_from_the_samples():
    model = onnx_graph("y = Identity (x)", x=(None, None, None)).path
    np.testing.assert_array_equal(read(model, npy(ARRAY)), ARRAY)


def test_a_subset_is_spread_over_the_whole_set():
    classes = np.repeat(np.arange(4.0), 25)[:, None]
    assert read(passthrough(1, 1), npy(classes), "--samples", 4).ravel().tolist() == [0, 1, 2, 3]


def test_an_integer_input_takes_only_what_fits():
    model = passthrough(1, 2, dtype=np.int32)
    assert read(model, npy([[2**31 - 1, -7]])).tolist() == [[2**31 - 1, -7]]
    assert "0.5" in complaint(model, npy([[0.5, 1]]))
    assert str(2**31) in complaint(model, npy([[2**31, 1]]))


def test_mean_and_std_apply_to_arrays_too():
    got = read(passthrough(1, 3, 4), npy(ARRAY.astype(np.uint8)), "--mean", 30, "--std", 8)
    np.testing.assert_array_equal(got, (ARRAY - 30) / 8)


def truncated(path):
    path.write_bytes(path.read_bytes()[:-30])
    return path


BAD_ARRAYS = {
    "pickled": lambda: npy(np.array([{}, {}], object)),
    "not real numbers": lambda: npy(ARRAY.astype(np.complex64)),
    "sample 2 of": lambda: npy(np.where(ARRAY == 30, np.nan, ARRAY)),
    "infinite": lambda: npy(ARRAY.astype(np.float64) * 1e300),
    "no samples": lambda: npy(ARRAY[:0]),
    "[N, 3, 4]": lambda: npy(ARRAY[:, :2]),
    "cut short": lambda: truncated(npy(ARRAY)),
    "damaged": lambda: truncated(npz(x=ARRAY)),
    "no file or folder": lambda: scratch("absent.npz"),
    "known format": lambda: text("{}", "samples.json"),
    "skipped notes.txt": lambda: folder({"notes.txt": b"none yet"}),
}


@pytest.mark.parametrize("cause", BAD_ARRAYS)
def test_bad_samples_are_refused_with_the_cause(cause):
    assert cause in complaint(passthrough(1, 3, 4), BAD_ARRAYS[cause]())


@pytest.mark.parametrize(
    "model, given, axes", [((1, 3, 6, 8), (2, 6, 8, 3), "0, 3, 1, 2"), ((1, 6, 8, 3), (2, 3, 6, 8), "0, 2, 3, 1")]
)
def test_the_other_channel_order_is_named(model, given, axes):
    message = refusal(passthrough(*model), data=npy(weights(*given)))
    assert "channels-first" in message and "channels-last" in message and f"transpose({axes})" in message


# Images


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


# Tables

ROWS = [[0.5, -1.25, 3], [1.5, 2000.25, -3]]
TABLES = {
    "plain": "0.5,-1.25,3\n1.5,2000.25,-3",
    "title and heading": "Readings\r\n\r\na,b,c\r\n0.5, -1.25, 3\r\n,,\r\n1.5,2000.25,-3\r\n",
    "decimal commas": "sep=;\na;b;c\n0,5;-1,25;3\n1,5;2000,25;-3\n",
    "savetxt": "# a b c\n5e-1 -1.25e0 3e0\n1.5e0  2.00025e3 -3e0\n",
    "pandas": ",0,1,2\n0,0.5,-1.25,3\n1,1.5,2000.25,-3\n",
    "labels and notes": 'label\ta\tb\tc\tnote\n7\t0.5\t-1.25\t3\t"a, b"\n2\t1.5\t2000.25\t-3\t\n',
}


@pytest.mark.parametrize("form", TABLES)
def test_tables_of_any_form_give_the_same_samples(form):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read(passthrough(1, 3), text(TABLES[form], encoding=encoding)).tolist() == ROWS


BAD_TABLES = {
    'line 2, column 2: "x"': "1,2,4\n4,x,6\n",
    'line 1, column 1: "#DIV/0!"': "#DIV/0!,2,3\n4,5,6\n",
    'line 2, column 3: ""': "1,2,4\n4,5\n",
    "line 1 has none in that column": "1,,4,7\n4,5,6,7\n",
    "line 2 has 4 columns": "1,2,4\n4,5,6,7\n",
    "separator of thousands": "1,234;2;3\n4;5;6\n",
    "2 columns of numbers": "1,2\n3,4\n",
    "no row of numbers": "a,b,c\n",
}


@pytest.mark.parametrize("cause", BAD_TABLES)
def test_a_bad_table_is_refused_with_the_place(cause):
    assert cause in complaint(passthrough(1, 3), text(BAD_TABLES[cause]))
