"""Samples in tables."""

import json
import os
import threading

import numpy as np
import pytest

from support import convert, onnx_graph, quantize, scratch
from support.samples import complaint, npy, passthrough, read, text

ROWS = [[0.5, -1.25, 3], [1.5, 2000.25, -3]]
TABLES = {
    "plain": "0.5,-1.25,3\n1.5,2000.25,-3",
    "title and heading": "Readings\r\n\r\na,b,c\r\n0.5, -1.25, 3\r\n,,\r\n1.5,2000.25,-3\r\n",
    "decimal commas": "sep=;\na;b;c\n0,5;-1,25;3\n1,5;2000,25;-3\n",
    "savetxt": "# a b c\n5e-1 -1.25e0 3e0\n1.5e0  2.00025e3 -3e0\n",
    "pandas": ",0,1,2\n0,0.5,-1.25,3\n1,1.5,2000.25,-3\n",
    "labels and notes": 'label\ta\tb\tc\tnote\n7\t0.5\t-1.25\t3\t"a, b"\n2\t1.5\t2000.25\t-3\t\n',
    "old Mac": "a,b,c\r0.5,-1.25,3\r1.5,2000.25,-3\r",
    "aligned": "     0.5  -1.25   3\n     1.5 2000.25  -3\n",
    "details of the export": "Device,A7\nRate,100\n\na,b,c\n0.5,-1.25,3\n1.5,2000.25,-3\n",
    "padded title, and units": "Readings,,,\n,a,b,c\n,m,m/s,%\n0,0.5,-1.25,3\n1,1.5,2000.25,-3\n",
    "joined files": "a,b,c\n0.5,-1.25,3\na,b,c\n1.5,2000.25,-3\n",
    "headings in a comment": "# label,a,b,c\n7,0.5,-1.25,3\n# a pause\n2,1.5,2000.25,-3\n",
    "axes and a timestamp": "timestamp,x,y,z\n1000,0.5,-1.25,3\n1016,1.5,2000.25,-3\n",
    "axes and time": "time (s),x,y,z\n0.1,0.5,-1.25,3\n0.2,1.5,2000.25,-3\n",
    "y as the label": "a,b,c,y\n0.5,-1.25,3,1\n1.5,2000.25,-3,0\n",
    "y as a feature": "a,b,y\n0.5,-1.25,3\n1.5,2000.25,-3\n",
    "time as a feature": "Time,V1,V2,Class\n0.5,-1.25,3,0\n1.5,2000.25,-3,1\n",
    "id at the end": "a,b,c,ID\n0.5,-1.25,3,17\n1.5,2000.25,-3,4\n",
    "dates": "2024-01-05 10:00:00,1/5/24,10:00,0.5,-1.25,3\n2024-01-06 11:00:00,1/6/24,11:00,1.5,2000.25,-3\n",
    "dotted dates": "05.01.2024;0,5;-1,25;3\n06.01.2024;1,5;2000,25;-3\n",
    "serial dates": "Date,a,b,c\n45296.5,0.5,-1.25,3\n45290,1.5,2000.25,-3\n",
    "numbered headings and a label": "0,1,2,label\n0.5,-1.25,3,1\n1.5,2000.25,-3,0\n",
    "numbered headings and words": "0,1,2,species\n0.5,-1.25,3,cat\n1.5,2000.25,-3,dog\n",
    "wavelengths": "sample,400,410,420\nleaf,0.5,-1.25,3\nbark,1.5,2000.25,-3\n",
    "wavelengths and an index": ",400.5,410.5,420.5\n0,0.5,-1.25,3\n1,1.5,2000.25,-3\n",
    "other delimiters in text": "0.5,-1.25,3,a;b|c\td\n1.5,2000.25,-3,e;f|g\th\n",
    "commas in text": "0,5;-1,25;3;a, b, c, d, e\n1,5;2000,25;-3;f, g, h, i, j\n",
    "a note without quotes": "a,b,c,note\n0.5,-1.25,3,12\n1.5,2000.25,-3,loose, then fixed\n",
    "quotes after spaces": 'note, a, b, c\n "one, two", 0.5, -1.25, 3\n "say ""so""", 1.5, 2000.25, -3\n',
    "a note of two lines": 'a,b,c,note\n0.5,-1.25,3,"loose,\nthen fixed"\n1.5,2000.25,-3,a 5" nail\n',
    "R's write.table": '"a" "b" "c" "label"\n"1" 0.5 -1.25 3 "cat"\n"2" 1.5 2000.25 -3 "dog"\n',
    "to_string": "     a        b  c\n0  0.5    -1.25  3\n1  1.5  2000.25 -3\n",
    "a comment of three words": "# Date: 5 Jan\n0.5 -1.25 3\n1.5 2000.25 -3\n",
    "joined files with classes": "kind,a,b,c,note\nwalk,0.5,-1.25,3,\n\ufeffkind,a,b,c,note\nrun,1.5,2000.25,-3,\n",
    "appended by pandas": "0,1,2\n0.5,-1.25,3\n0,1,2\n1.5,2000.25,-3\n",
    "a class called target": "0.5,-1.25,3,target\n1.5,2000.25,-3,clutter\n",
    "an id beside words": "PassengerId,Sex,a,b,c\n7,male,0.5,-1.25,3\n4,female,1.5,2000.25,-3\n",
    "a note with a number in its second line": 'a,b,c,note\n0.5,-1.25,3,"moved\nroom, 4, 2, 1"\n1.5,2000.25,-3,\n',
    "all in quotes": '"","a","b","c"\n"1","0.5","-1.25","3"\n"2","1.5","2000.25","-3"\n',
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
    'line 4, column 1: "n/a"': "a,b,c\r\n\r\n1,2,4\r\nn/a,5,6\r\n",
    'line 3, column 3: "1,234.5"': 'a,b,c\r1,2,4\r4,5,"1,234.5"\r',
    "line 2 opens a quote": 'a,b,c,note\n1,2,4,"loose\n4,5,6,ok\n',
    "line 3 opens a quote": 'a,b,c,note\n1,2,4,ok\n1,2,4,"loose\n4,5,6,ok\n4,5,6,"again\n',
    "line 1 opens a quote": '1,2,4,"loose',
    "line 4 looks like a row of totals": "name,a,b,c\nx,1,2,4\ny,4,5,6\nTotal,5,7,10\n",
    "line 1 may be headings or a sample: it starts with 400": "400,410,420\n0.5,0.2,0.7\n",
    "line 1 may be headings or a sample: it starts with 0": "0,1,2\n3,4,5\n",
    "line 3 has 6 columns": "a,b,c,note,label\n1.5,200,3.5,ok,cat\n2.5,1,200,4.5,ok,dog\n",
    "line 1 heads no columns, as it has 5 cells for 6": "time,a,b,c,label\n10:00:00,123,0.5,1.5,0.25,walk\n",
    "line 1 heads no columns, as it has 5 cells for 4": "Time (s) ax ay az\n0.1 0.5 1.5 0.7\n",
    'line 4, column 2: "NA"': "kind,a,b,c,note\nwalk,1,4,2,\nrun,3,1,2,\nwalk,NA,NA,NA,fell off\nrun,5,1,2,\n",
    "column 4 (outcome): numbers, which may": "age,sex,bmi,outcome\n30,male,22.5,0\n",
    "nor UTF-16 with a byte-order mark": "0.5,1.5,2.5\n".encode("utf-16-le").decode(),
    "column 3 (label): labels": "a,b,label\n1,2,4\n",
    "column 1 (timestamp): dates or times": "timestamp,a,b\n1000,2,4\n",
    "column 1: row numbers": ",a,b,member\n0,1,2,yes\n",
    "column 3 (colour): no numbers": "a,b,colour,y\n1,2,red,0\n",
    "column 1 (count): numbers": "count,x,y,z\n1,2,4,8\n",
    "column 1 (time): numbers, which may": "time,a,b,y\n1,2,4,0\n2,3,5,1\n",
    "column 1 (time): numbers\n": "time,a,b,score\n7,2,4,0\n2,3,5,1\n",
}


@pytest.mark.parametrize("cause", BAD_TABLES)
def test_a_bad_table_is_refused_with_the_place(cause):
    assert cause in complaint(passthrough(1, 3), text(BAD_TABLES[cause]))


def test_true_and_false_are_numbers():
    data = text(",a,b,member,label\n0,0.5,1.5,True,7\n1,0.25,1.25,FALSE,8\n")
    assert read(passthrough(1, 3), data).tolist() == [[0.5, 1.5, 1], [0.25, 1.25, 0]]


def test_a_first_row_that_merely_rises_is_a_sample():
    assert read(passthrough(1, 3), text("1,2,3\n4,5,6\n")).tolist() == [[1, 2, 3], [4, 5, 6]]
    assert read(passthrough(1, 2), text("T,2,8\nI,5,12\n")).tolist() == [[2, 8], [5, 12]]
    assert read(passthrough(1, 1), text("0\n1\n2\n")).tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("headings", [np.arange(50), np.linspace(900, 400, 50)], ids=["pandas", "spectrum"])
def test_a_long_series_of_numbers_is_headings(headings):
    samples = np.random.default_rng(0).integers(0, 9, (3, 50))
    np.savetxt(data := scratch("samples.csv"), np.vstack([headings, samples]), "%g", ",")
    np.testing.assert_array_equal(read(passthrough(1, 50), data), samples)


def test_narrow_tables_lose_no_column_and_gain_no_row():
    assert read(passthrough(1, 2), text("x,y,activity\n0.5,1.5,walk\n")).tolist() == [[0.5, 1.5]]
    assert read(passthrough(1, 1), text("Rate,100\ntime,v\n10:00,2.5\n")).tolist() == [[2.5]]
    assert read(passthrough(1, 3), text("0,1,2\n5,7,1\n")).tolist() == [[5, 7, 1]]


def test_a_bad_table_in_a_pipe_is_refused():
    os.mkfifo(pipe := scratch("samples.csv"))
    threading.Thread(target=pipe.write_text, args=["1,5,3\n4,x,6\n"], daemon=True).start()
    assert "line 2, column 2" in complaint(passthrough(1, 3), pipe)


def test_an_open_size_is_that_of_the_features():
    data = text("when,a,b,label\n2024-01-05,1,2,7\n")
    assert read(passthrough(1, None), data).tolist() == [[1, 2]]
    assert read(passthrough(1, None), data, "--columns", "b").tolist() == [[2]]


def test_a_line_past_the_limit_is_refused_with_it():
    assert "line 2 is too long: the limit is 64 MiB and 4000000 columns" in complaint(
        passthrough(1, 3), text("1,2,4\n" + "1," * 4_100_000)
    )


# --columns

WIDE = "count,Vidéo,b,label,d,D\n0,1,2,3,4,5\n1,6,7,8,9,10\n"


@pytest.mark.parametrize(
    "columns, first_row",
    [("b,label,count", [2, 3, 0]), ("3,4,1", [2, 3, 0]), ("2-3,6", [1, 2, 5]), ("VIDE\u0301O, d, D", [1, 4, 5])],
)
def test_columns_are_taken_in_the_order_that_is_given(columns, first_row):
    assert read(passthrough(1, 3), text(WIDE), "--columns", columns)[0].tolist() == first_row


def test_numbers_are_headings_if_all_of_them_are():
    assert read(passthrough(1, 2), text("400,410,420\n.5,.25,.75\n"), "--columns", "420,400").tolist() == [[0.75, 0.5]]
    data = text("0,1,2,label\n.5,.25,.75,cat\n")
    assert read(passthrough(1, 2), data, "--columns", "0,2").tolist() == [[0.5, 0.75]]
    assert read(passthrough(1, 2), data, "--columns", "1,3").tolist() == [[0.5, 0.75]]
    assert "could be headings, or places" in complaint(passthrough(1, 2), data, "--columns", "1,2")
    assert read(passthrough(1, 2), data, "--columns", "2-3").tolist() == [[0.25, 0.75]]
    assert "count from 1 to 4" in complaint(passthrough(1, 2), text("7,5,6,9\n3,2,8,1\n"), "--columns", "5,6")


BAD_COLUMNS = {
    "no column is headed so": "count,b,e",
    "count from 1 to 6": "0,1,2",
    "names 2 columns, but input x takes 3": "b,d",
}


@pytest.mark.parametrize("cause", BAD_COLUMNS)
def test_wrong_columns_are_refused_with_the_list(cause):
    message = complaint(passthrough(1, 3), text(WIDE), "--columns", BAD_COLUMNS[cause])
    assert cause in message and "column 2 (Vidéo): numbers" in message


def test_several_inputs_share_out_the_columns():
    model = onnx_graph("y = Concat <axis = 1> (a, z)", z=(1, 1), a=(1, 2)).path
    assert read(model, text(WIDE), "--columns", "label,count,b").tolist() == [[0, 2, 3], [1, 7, 8]]
    assert "--columns: 1 for z, then 2 for a" in complaint(model, text(WIDE))


def test_a_recipe_keeps_the_columns():
    model, data, recipe = passthrough(1, 3), text(WIDE), scratch("recipe.json")
    convert(model, "--columns", "b,d,1", "--scheme", "float32", "--save-recipe", recipe, data=data)
    assert json.loads(recipe.read_text())["columns"] == ["b", "d", "1"]
    assert read(model, data, "--recipe", recipe)[0].tolist() == [2, 4, 0]


def test_columns_without_a_table_are_not_passed_over_in_silence():
    words = "run", passthrough(1, 3), "--data", npy(ROWS), "--columns", "a,b,c", "-o", scratch("y.npz")
    assert "--columns was not applied" in quantize(*words).stderr
