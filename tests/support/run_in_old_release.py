"""Runs a model in an old runtime, whose packages cannot share a process with today's.

Arguments: the folder of those packages, a `.tflite` of one input and one output, and an `.npy` that is replaced by the
results. It exits with 3 if the model does not load.
"""

import sys

sys.path.insert(0, sys.argv[1])

import numpy as np

try:
    from ai_edge_litert.interpreter import Interpreter
except ImportError:
    from tflite_runtime.interpreter import Interpreter

try:
    interpreter = Interpreter(sys.argv[2])
    interpreter.allocate_tensors()
except (ValueError, RuntimeError):
    sys.exit(3)

results = []
for sample in np.load(sys.argv[3]):
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample)
    interpreter.invoke()
    results.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
np.save(sys.argv[3], results)
