import os

import pytest

# TensorFlow reads these when it is imported. oneDNN would rewrite the graphs that give the expected values.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

pytest.register_assert_rewrite("support")
