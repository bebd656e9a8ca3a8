"""Labels as people keep them."""

import functools
import json

import numpy as np
import pytest
from PIL import Image

from support import onnx_graph, quantize, scratch
from support.samples import folder, npy, passthrough, text


def compare(source, converted, data, *flags, **options):
    return json.loads(quantize("compare", source, converted, "--data", data, "--json", *flags, **options).stdout)


# The model scores each of three classes by one colour, and is right about three images of four.

COLOURS = {"blue/a.png": "red", "green/b.png": "lime", "green/c.png": "lime", "red/d.png": "red"}


@functools.cache
def classifier():
    photos = scratch("photos")
    for name, colour in COLOURS.items():
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), colour).save(photos / name)
    return onnx_graph("y = GlobalAveragePool (x)", x=(1, 3, 2, 2)).path, photos


def labels_file(content):
    path = scratch("labels.txt" if isinstance(content, str) else "labels.npy")
    path.write_text(content) if isinstance(content, str) else np.save(path, content)
    return path


def accuracy(*flags):
    model, photos = classifier()
    return compare(model, model, photos, *flags)["outputs"][0]["source_accuracy"]


def test_subfolders_are_classes_in_the_order_of_their_names():
    assert accuracy("--bgr") == 0.75


@pytest.mark.parametrize(
    "labels",
    [
        "2\n1\n1\n0",
        "\ufeffTest set\r\n\r\nLabel\r\n2.0\r\n1.0\r\n1.0\r\n0.0\r\n",
        "2,1,1,0",
        "d.png 0\nc.png 1\nb.png 1\na.png 2\n",
        "class;file\n0;photos\\red\\d.png\n2;a\n1;b\n1;green/c.png\n",
        "red\ngreen\nblue\n",
        "RED\nGreen\nblue\n",
        ",0\n0,2\n1,1\n2,1\n3,0\n",
        "id,label,note\n1,2,dark\n2,1,\n3,1,blurred\n4,0,ok\n",
        "filename,digit\nD.PNG,0\nC.PNG,1\nB.PNG,1\nA.PNG,2\nother.png,1\n",
        "file,class,class_id\nd.png,red,0\nc.png,lime,1\nb.png,lime,1\na.png,blue,2\n",
        "d.png x\nc.png y\nb.png y\na.png z\n",
        "z\ny\ny\nx\n",
        "Grade 3\nGrade 2\nGrade 2\nGrade 1\n",
        "d,Class 1\nc,Class 2\nb,Class 2\na,Class 3\n",
        "0 red\n1 green\n2 blue\n",
        "id,species\n0,fox\n1,dog\n2,dog\n3,cat\n",
        "file,label\na.png,20+\nb.png,10-19\nc.png,10-19\nd.png,0-9\n",
        "filename,class_name,is_valid\na.png,fox,False\nb.png,dog,True\nc.png,dog,False\nd.png,cat,False\n",
        "file,classID,class\na.png,2,ant\nb.png,1,fox\nc.png,1,fox\nd.png,0,dog\n",
        "file,label,label_encoded\na.png,ant,2\nb.png,fox,1\nc.png,fox,1\nd.png,dog,0\n",
        "# file,label,fold\na.png,2,0\nb.png,1,0\nc.png,1,1\nd.png,0,1\n",
        "red/d.jpg 0\ngreen/c.jpg 1\ngreen/b.jpg 1\nblue/a.jpg 2\nred/a.jpg 0\n",
        np.array(["z", "y", "y", "x"]),
        np.array([b"red", b"green", b"blue"]),
        np.array([2, 1, 1, 0]),
        np.eye(3)[[2, 1, 1, 0]],
    ],
)
def test_labels_of_any_form_give_the_same_accuracy(labels):
    assert accuracy("--labels", labels_file(labels)) == 0.75


def test_labels_follow_a_subset():
    assert accuracy("--labels", labels_file("2\n1\n1\n2\n"), "--samples", 2) == 1


BAD_LABELS = {
    "3 labels, for 4 samples": "2\n1\n1\n",
    'line 2, column 1: "1.5"': "2\n1.5\n1\n0\n",
    "up to class 3": "3\n2\n2\n1\n",
    "no label for green/c.png": "a.png,2\nb.png,1\nd.png,0\n",
    "match none of the samples, such as blue/a.png": "file,label\nimg_a.png,2\nimg_b.png,1\nimg_c.png,1\nimg_d.png,0\n",
    'no sample is named "17"': "id,label\n17,2\n4,1\n9,1\n8,0\n",
    'no sample is named "103"': "ImageId,Label\n103,2\n101,1\n104,1\n102,0\n",
    "none is headed label": "file,species,fold\na.png,fox,1\nb.png,dog,1\nc.png,dog,0\nd.png,cat,0\n",
    "no label for blue/a.png": "red/a.png,2\nb.png,1\nc.png,1\nd.png,0\n",
    "more than one label for green/b.png": "a.png,2\nb.png,1\nc.png,1\nd.png,0\nb.png,2\n",
    "not that of the subfolder green": "red\nlime\nblue\n",
    "both class and target": "class,target\n1,2\n2,1\n1,1\n0,0\n",
    "line 2 opens a quote": 'a.png,2\n"b.png,1\nc.png,1\nd.png,0\n',
}


@pytest.mark.parametrize("cause", BAD_LABELS)
def test_bad_labels_are_refused_with_the_cause(cause):
    model, photos = classifier()
    labels = labels_file(BAD_LABELS[cause])
    assert cause in quantize("compare", model, model, "--data", photos, "--labels", labels, status=1).stderr


def test_labels_may_come_through_a_pipe():
    model, photos = classifier()
    report = compare(model, model, photos, "--labels", "/dev/stdin", input="2\n1\n1\n0\n")
    assert report["outputs"][0]["source_accuracy"] == 0.75


# A model that passes on one-hot samples is right whenever the labels are read rightly.


def one_hot_files(classes):
    return folder({name: npy(np.eye(3)[known]).read_bytes() for name, known in classes.items()})


def accuracy_on(data, labels):
    return compare(passthrough(1, 3), passthrough(1, 3), data, "--labels", labels)["outputs"][0]["source_accuracy"]


def refusal_of(data, labels):
    model = passthrough(1, 3)
    return quantize("compare", model, model, "--data", data, "--labels", labels, status=1).stderr


def test_case_and_unicode_form_do_not_matter_where_the_match_is_unique():
    data = one_hot_files({"vide\u0301o.npy": 0, "STRASSE.npy": 1, "007.npy": 2, "a.npy": 1, "A.npy": 2})
    rows = "A.npy;2\r\n7;2\r\na.npy;1\r\nStraße;1\r\nVID\xc9O.NPY;0\r\n"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert accuracy_on(data, text(rows, encoding=encoding)) == 1
    assert "UTF-8" in refusal_of(data, text(rows, encoding="cp1252"))


def test_a_name_that_fits_two_samples_is_refused():
    data = one_hot_files({"left/a.npy": 0, "right/a.npy": 1})
    assert "fits left/a.npy and another" in refusal_of(data, text("a.npy,0\na.npy,1\n"))


def test_the_folder_that_was_given_tells_rows_of_one_name_apart():
    data = one_hot_files({"test/a.npy": 0, "test/b.npy": 1}) / "test"
    assert accuracy_on(data, text("train/a.npy,2\ntest/a.npy,0\ntest/b.npy,1\ntrain/b.npy,0\n")) == 1


def test_a_file_of_several_samples_has_one_row_or_one_for_each():
    data = one_hot_files({"walk.npy": [1, 1, 1], "mixed.npy": [2, 0]})
    assert accuracy_on(data, text("walk.npy,1\nmixed.npy,2\nmixed.npy,0\n")) == 1


def test_samples_in_one_array_go_by_row_whatever_files_they_came_from():
    assert accuracy_on(npy(np.eye(3)[[2, 0]]), text("file,label\nb.jpg,2\na.jpg,0\n")) == 1


def test_numbered_files_are_not_paired_by_row_unless_both_orders_agree():
    classes = np.arange(12) % 3
    rows = "".join(f"{known}\n" for known in classes)
    unpadded = one_hot_files({f"img{number}.npy": known for number, known in enumerate(classes)})
    for labels in (text(rows), npy(classes)):
        assert "img11.npy comes before img2.npy" in refusal_of(unpadded, labels)
    assert accuracy_on(unpadded, text("".join(f"img{number},{known}\n" for number, known in enumerate(classes)))) == 1
    assert accuracy_on(one_hot_files({f"{n:02}.npy": known for n, known in enumerate(classes)}), text(rows)) == 1
    by_class = one_hot_files({f"{'ab'[n // 12]}/{n % 12}.npy": n // 12 for n in range(24)})
    assert accuracy_on(by_class, text("0\n" * 12 + "1\n" * 12)) == 1


def test_numbered_subfolders_can_be_listed_in_the_order_of_keras():
    names, model = sorted(map(str, range(11))), passthrough(1, 11)
    data = folder(
        {f"{name}/{copy}.npy": npy(np.eye(11)[names.index(name)]).read_bytes() for name in names for copy in "ab"}
    )
    assert "put 10 before 2" in compare(model, model, data)["warnings"][0]["message"]
    assert compare(model, model, data, "--labels", text("\n".join(names)))["outputs"][0]["source_accuracy"] == 1


def test_one_table_gives_both_samples_and_labels():
    table = text("x,y,z,label\n0,0,1.5,2\n1.5,0,0,0\n")
    assert accuracy_on(table, table) == 1


def test_appended_labels_are_all_read():
    with open(labels := scratch("labels.npy"), "wb") as file:
        np.save(file, [2, 0])
        np.save(file, [1])
    assert accuracy_on(npy(np.eye(3)[[2, 0, 1]]), labels) == 1


def test_a_spreadsheet_is_named_for_what_it_is():
    assert "spreadsheet" in refusal_of(npy(np.eye(3)), text("PK", "labels.xlsx"))
