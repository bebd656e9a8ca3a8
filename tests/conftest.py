import os

import pytest

# TensorFlow reads these when it is imported. oneDNN would rewrite the graphs that give the expected values.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

# What is in these two runs in Pythons of their own.
collect_ignore = ["mediapipe_tasks", "pytorch"] + (
    [] if "QUANTIZE_ONNX_CHECK" in os.environ else ["test_onnx_check.py"]
)

pytest.register_assert_rewrite("support")
