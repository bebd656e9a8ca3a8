"""What the commands do to files."""

import json
import os
import resource
import shutil
import signal
import subprocess

import pytest

from support import BINARY, REPOSITORY, convert, quantize
from support.command import HANG_SECONDS

MODEL = REPOSITORY / "testdata/fashion.pb"
DATA = REPOSITORY / "testdata/fashion.npz"
FLOAT = MODEL, "--scheme", "float32"


@pytest.fixture(scope="module")
def converted():
    return convert(*FLOAT).bytes


def test_no_input_is_ever_overwritten(tmp_path):
    model, data = shutil.copy(MODEL, tmp_path), shutil.copy(DATA, tmp_path)
    (tmp_path / "link").symlink_to(model)
    for words in (["-o", model], ["-o", "link"], ["-o", "./fashion.npz"], ["--report", data]):
        assert "overwrite" in quantize(model, "--data", data, *words, status=1, cwd=tmp_path).stderr
    assert "overwrite" in quantize("run", model, "--data", tmp_path, "-o", data, status=1).stderr
    assert (tmp_path / "fashion.pb").read_bytes() == MODEL.read_bytes()
    assert (tmp_path / "fashion.npz").read_bytes() == DATA.read_bytes()


@pytest.fixture
def old_output(tmp_path):
    """A file that must be all there is in its folder afterwards, and unchanged."""
    path = tmp_path / "old.tflite"
    path.write_bytes(b"old")
    yield path
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == b"old"


def test_a_write_that_fails_leaves_the_old_output(old_output):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    process = quantize(MODEL, "--scheme", "float32", "-o", old_output, status=1, preexec_fn=limit_files)
    assert "cannot write" in process.stderr


def test_ctrl_c_in_the_middle_of_writing_leaves_the_old_output(old_output, tmp_path_factory):
    # The model is staged first. The report goes to a pipe, which would hold the program for ever.
    pipe = tmp_path_factory.mktemp("pipe") / "report.html"
    os.mkfifo(pipe)
    command = [BINARY, MODEL, "--scheme", "float32", "-o", old_output, "--report", pipe]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while len(os.listdir(old_output.parent)) == 1:
            assert process.poll() is None
        process.send_signal(signal.SIGINT)
        process.wait(HANG_SECONDS)
    assert process.returncode == 130


@pytest.mark.parametrize(
    "report, cause",
    [
        ("reports/", "names a folder"),
        ("reports/.", "names a folder"),
        ("reports/a.html", "no folder reports"),
        ("r" * 300, "shorter"),
        ("/proc/a.html", "another folder"),
        ("../{folder}/./old.tflite", "written twice"),
    ],
)
def test_a_bad_destination_is_refused_before_the_work(report, cause, old_output):
    words = "--data", "absent.npz", "-o", old_output, "--report", report.format(folder=old_output.parent.name)
    assert cause in quantize(MODEL, *words, status=1, cwd=old_output.parent).stderr


def test_links_to_one_file_are_one_path(tmp_path):
    (tmp_path / "old").touch()
    (tmp_path / "hard").hardlink_to(tmp_path / "old")
    (tmp_path / "dangling").symlink_to("new")
    (tmp_path / "here").symlink_to(".")
    for out, report in [("old", "hard"), ("new", "dangling"), ("new", "here/new"), ("/dev/stdout", "/dev/fd/1")]:
        assert "written twice" in quantize(*FLOAT, "-o", out, "--report", report, status=1, cwd=tmp_path).stderr
    quantize(*FLOAT, "-o", os.devnull, "--report", os.devnull)


def test_a_run_that_fails_at_its_summary_puts_the_files_back(old_output):
    with open("/dev/full", "w") as full:
        command = [BINARY, *FLOAT, "-o", old_output, "--report", old_output.with_name("new.html")]
        assert subprocess.run(command, stdout=full, stderr=subprocess.DEVNULL).returncode == 1


def test_a_device_that_fails_leaves_the_old_output(old_output):
    assert "cannot write /dev/full" in quantize(*FLOAT, "-o", old_output, "--report", "/dev/full", status=1).stderr


def test_links_are_written_through(converted, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/latest").symlink_to("v2.tflite")
    (link := tmp_path / "link").symlink_to("models/latest")
    for _ in ("dangling", "whole"):
        quantize(*FLOAT, "-o", link)
        assert link.is_symlink() and (tmp_path / "models/v2.tflite").read_bytes() == converted
        assert sorted(os.listdir(tmp_path / "models")) == ["latest", "v2.tflite"]


def test_a_pipe_is_written_through(converted, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with subprocess.Popen([BINARY, *FLOAT, "-o", pipe, "--quiet"]):
        assert pipe.read_bytes() == converted
    assert pipe.is_fifo()


def test_standard_output_gets_the_file_alone_after_what_it_held(converted, tmp_path):
    (log := tmp_path / "log").write_bytes(b"earlier\n")
    with log.open("ab") as appended:
        process = subprocess.run([BINARY, *FLOAT, "-o", "/dev/stdout"], stdout=appended, stderr=subprocess.PIPE)
    assert log.read_bytes() == b"earlier\n" + converted and b"Converted" in process.stderr
    assert json.loads(quantize(*FLOAT, "-o", os.devnull, "--save-recipe", "/dev/stdout").stdout)["scheme"] == "float32"


@pytest.mark.parametrize("out", ["model.cc", "model.h"])
def test_only_a_header_of_ours_is_replaced(out, tmp_path):
    for _ in ("made", "replaced"):
        quantize(*FLOAT, "-o", tmp_path / out)
    (header := tmp_path / "model.h").write_text("// by hand\n")
    assert "did not write" in quantize(*FLOAT, "-o", tmp_path / out, status=1).stderr
    assert header.read_text() == "// by hand\n"


@pytest.mark.parametrize("compiler, suffix", [(["c++", "-std=c++11"], ".cc"), (["cc", "-std=c11"], ".c")])
def test_a_header_alone_compiles_to_the_model(compiler, suffix, converted, tmp_path):
    quantize(*FLOAT, "-o", tmp_path / "net.h")
    assert os.listdir(tmp_path) == ["net.h"]
    body = "fwrite(net_tflite, 1, net_tflite_len, stdout); return (size_t)net_tflite % 16 != 0;"
    (tmp_path / f"main{suffix}").write_text(f'#include <stdio.h>\n#include "net.h"\nint main(void) {{ {body} }}\n')
    (tmp_path / f"other{suffix}").write_text('#include "net.h"\n')
    flags = "-Wall", "-Wextra", "-Werror", "-pedantic", f"main{suffix}", f"other{suffix}", "-o", "program"
    subprocess.run([*compiler, *flags], check=True, cwd=tmp_path)
    assert subprocess.run(tmp_path / "program", capture_output=True, check=True).stdout == converted
