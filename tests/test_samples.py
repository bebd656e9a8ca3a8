"""Samples in arrays, and in folders of them."""

import json

import numpy as np
import pytest

from support import convert, onnx_graph, quantize, refusal, scratch, weights
from support.samples import complaint, folder, npy, npz, passthrough, read, text

ARRAY = np.arange(60, dtype=np.float32).reshape(5, 3, 4)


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


def test_arrays_that_were_appended_to_one_file_are_all_read():
    with open(data := scratch("samples.npy"), "wb") as file:
        for part in (ARRAY[:2], ARRAY[2], np.asfortranarray(ARRAY[3:].astype(np.float64))):
            np.save(file, part)
    np.testing.assert_array_equal(read(passthrough(1, 3, 4), data), ARRAY)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_the_header_is_read(version):
    with open(data := scratch("samples.npy"), "wb") as file:
        np.lib.format.write_array(file, ARRAY, version)
    np.testing.assert_array_equal(read(passthrough(1, 3, 4), data), ARRAY)


def test_a_header_from_python_2_is_read():
    data = edited(npy(ARRAY), b"(5, 3, 4), }   ", b"(5L, 3L, 4L), }")
    np.testing.assert_array_equal(read(passthrough(1, 3, 4), data), ARRAY)


def numbered(spelling):
    return folder({f"{spelling.format(number)}.npy": npy([number]).read_bytes() for number in range(12)})


def test_inputs_are_not_paired_where_numbered_files_could_be_in_either_order():
    model = onnx_graph("y = Sub (b, a)", b=(1, 1), a=(1, 1)).path
    for a, b in [("{}", "mask_{}"), ("{:02}", "{:03}")]:
        assert not read(model, f"a={numbered(a)}", "--data", f"b={numbered(b)}").any()
    for other in (numbered("{:02}"), npy(np.arange(12))):
        assert "11.npy comes before 2.npy" in complaint(model, f"a={numbered('{}')}", "--data", f"b={other}")


def test_run_says_in_which_order_it_took_numbered_files():
    for spelling, is_said in [("{}", True), ("{:02}", False)]:
        process = quantize("run", passthrough(1, 1), "--data", numbered(spelling), "-o", scratch("y.npz"))
        assert ("order of the files' names" in process.stderr) == is_said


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


def edited(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


BAD_ARRAYS = {
    "48 bytes after array 1": lambda: edited(npy(ARRAY), b"(5, 3", b"(4, 3"),
    "of type text": lambda: npy(ARRAY.astype(str)),
    "of type record": lambda: npy(np.zeros(5, [("a", "f4", (3, 4))])),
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


def test_a_file_that_has_the_name_of_the_input_does_not_hide_other_files(tmp_path):
    source = onnx_graph("y = Relu (x)", x=(1, 4))
    for name in ("x.npy", "more.npy"):
        np.save(tmp_path / name, weights(5, 4, seed=len(name)))
    model = convert(source, "--data", tmp_path / "x.npy", "--data", tmp_path / "more.npy", "--json", data=None)
    assert json.loads(model.stdout)["process"]["samples"] == 10
