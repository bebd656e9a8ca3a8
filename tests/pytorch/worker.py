"""Builds, exports and runs models for `support.pytorch_sources`, in the Python that has PyTorch.

Each request on standard input is a pickle of `export`'s arguments, and gets one of its result or of a traceback.
"""

import inspect
import os
import pickle
import sys
import traceback
import warnings

import models
import numpy as np
import torch


def build(code, constants):
    """`code` is an expression for a module or a function, in the terms of `models`."""
    torch.manual_seed(0)
    models.w.cache_clear()
    model = eval(code, vars(models) | {name: torch.tensor(array) for name, array in constants.items()})
    if not inspect.isfunction(model):
        return model if isinstance(model, torch.fx.GraphModule) else model.eval()
    return type("Model", (torch.nn.Module,), {"forward": staticmethod(model)})()


def named(result):
    if isinstance(result, dict):
        return dict(result)
    return {f"output_{place}": leaf for place, leaf in enumerate(torch.utils._pytree.tree_leaves(result))}


def export(code, constants, samples, path, decomposed, open_axes):
    """Saves the model at `path`, if there is one. Returns its outputs for the samples, which it gets in order."""
    rows = [[torch.tensor(array) for array in row] for row in zip(*samples.values(), strict=True)]
    model = build(code, constants)
    with torch.no_grad():
        results = [{name: y.clone() for name, y in named(model(*(x.clone() for x in row))).items()} for row in rows]
    if path:
        shapes = [dict.fromkeys(open_axes.get(name, ()), torch.export.Dim.AUTO) for name in samples]
        model = model if not list(model.buffers()) else build(code, constants)
        program = torch.export.export(model, tuple(rows[0]), dynamic_shapes=shapes if open_axes else None)
        torch.export.save(program.run_decompositions() if decomposed else program, path)
    return {name: np.stack([result[name].numpy() for result in results]) for name in results[0]}


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Whatever PyTorch prints must stay out of the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        try:
            answer = export(*request)
        except Exception:
            answer = traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()
