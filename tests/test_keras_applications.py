"""One small family of `keras.applications`. The script that this borrows from checks them all."""

import runpy

from support import REPOSITORY


def test_mobilenet_v3_converts_from_both_formats(tmp_path):
    script = runpy.run_path(str(REPOSITORY / "scripts/check_keras_applications.py"))
    script["build"]("MobileNetV3Small", tmp_path)
    for source in script["FORMATS"]:
        passed, summary = script["check"](tmp_path / source)
        assert passed, summary
