"""Turns a PyTorch model in memory into the bytes of a `.pt2`. Only then is PyTorch imported."""

import inspect
import io
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import _native
from ._errors import DataError, ModelError
from ._samples import FirstSample, flattened, to_numpy

# `forward` may take these too, to compute a loss.
_LABEL_KEYS = {"label", "labels", "target", "targets", "start_positions", "end_positions"}

_Arrays = dict[str, np.ndarray]


def is_model(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def archive(model: Any, first: FirstSample | None, options: str) -> bytes:
    """`options` are the job's, as JSON."""
    import torch

    if isinstance(model, torch.jit.ScriptModule):
        raise ModelError(
            "a TorchScript module cannot be exported\nhelp: give the torch.nn.Module that it was made from"
        )
    if isinstance(model, torch.nn.Module):
        model = _exported(model, first, json.loads(_native.Job.resolved_options(options)))
    content = io.BytesIO()
    torch.export.save(model, content)
    return content.getvalue()


def _exported(module: Any, first: FirstSample | None, options: Mapping[str, Any]) -> Any:
    import torch

    dimensions = [*options["resizable"], *(size.rpartition("=")[0] for size in options["size"])]
    failures = []
    for example in _examples(module, first, options):
        open_axes = _open_axes(example, dimensions)
        tensors = {name: _tensor(array, open_axes[name], module, options) for name, array in example.items()}
        shapes = torch.export.ShapesCollection()
        for name, axes in open_axes.items():
            shapes[tensors[name]] = dict.fromkeys(axes, torch.export.Dim.AUTO)
        try:
            with _evaluating(module):
                arguments = _arguments(module, tensors)
                program = torch.export.export(module, *arguments, dynamic_shapes=shapes if dimensions else None)
        except Exception as failure:  # Whatever `forward` raises.
            failures.append((example, failure))
            continue
        for dimension in options["resizable"]:
            _check_other_sizes(module, program, tensors, _open_axes(example, [dimension]), dimension)
        return program
    example, cause = failures[0]
    given = ", ".join(f"{name} {list(array.shape)}" for name, array in example.items())
    raise ModelError(
        f"torch.export cannot follow the module on the first sample ({given}): {str(cause).partition(chr(10))[0]}\n"
        "help: check that the module takes such a sample, or give the ExportedProgram of your own torch.export.export"
    ) from cause


def _arguments(module: Any, tensors: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Hugging Face's models return a cache unless they are told not to, and it cannot be exported."""
    keywords = {"use_cache": False} if "use_cache" in inspect.signature(module.forward).parameters else {}
    by_place = all(name.isdigit() for name in tensors)
    return (tuple(tensors.values()), keywords) if by_place else ((), {**tensors, **keywords})


def _check_other_sizes(
    module: Any, program: Any, tensors: Mapping[str, Any], open_axes: Mapping[str, set[int]], dimension: str
) -> None:
    """An export holds just the branches that `forward` took on the example's sizes."""
    import torch

    def outputs(model: Any, size: int) -> list[Any]:
        resized = dict(tensors)
        for name, axes in open_axes.items():
            for axis in axes:
                places = torch.arange(size, device=tensors[name].device) % tensors[name].shape[axis]
                resized[name] = resized[name].index_select(axis, places)
        args, kwargs = _arguments(module, {name: tensor.clone() for name, tensor in resized.items()})
        return [leaf for leaf in torch.utils._pytree.tree_leaves(model(*args, **kwargs)) if torch.is_tensor(leaf)]

    exported = program.module(check_guards=False)
    exported.validate_inputs = False
    example = next((tensors[name].shape[axis] for name, axes in open_axes.items() for axis in axes), None)
    with _evaluating(module), torch.no_grad():
        for size in (example + 1, example + 2, example // 2 + 1, 2 * example + 3) if example else ():
            try:
                with _buffers_kept(module):
                    expected = outputs(module, size)
            except Exception:  # The module itself does not take that size.
                continue
            try:
                with _buffers_kept(module):
                    torch.testing.assert_close(outputs(exported, size), expected, rtol=1e-2, atol=1e-3, equal_nan=True)
            except Exception as difference:
                raise ModelError(
                    f"{dimension} cannot stay open: at {size}, forward differs from its export at {example}\n"
                    "help: write forward without branching on that size, or convert it once for each size"
                ) from difference


@contextmanager
def _buffers_kept(module: Any) -> Iterator[None]:
    """`forward` may write to them."""
    saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.copy_(values)


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """A module from `ExportedProgram.module()` has no `eval`, and its mode is part of its graph."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        if any(is_training for _, is_training in modes):
            try:
                module.eval()
            except NotImplementedError:
                pass
        yield
    finally:
        for part, is_training in modes:
            part.training = is_training


def _examples(module: Any, first: FirstSample | None, options: Mapping[str, Any]) -> Iterator[_Arrays]:
    """What the first sample may be as a batch of one, the likeliest first."""
    stated = (text.partition("=") for text in options["input"])
    shapes = {name: [int(size) for size in sizes.split(",") if size] for name, is_shaped, sizes in stated if is_shaped}
    arrays = _by_parameter(module, _loaded(first.value)) if first else {}
    if not arrays and not shapes:
        raise DataError(
            "a torch.nn.Module needs an example of its inputs, and no array is among the samples\n"
            'help: give arrays or a DataLoader as data, or each shape, as in input={"x": [1, 3, 224, 224]}'
        )
    arrays = arrays or {name: np.zeros(1, np.float32) for name in shapes}
    forms: list[Callable[[np.ndarray], np.ndarray]] = [lambda batch: batch[:1], lambda sample: sample[None]]
    if first and first.is_single:
        forms.reverse()
    forms.append(lambda batches: batches[0])
    for form in forms:
        example = {name: form(array) if array.ndim else array for name, array in arrays.items()}
        yield {name: np.resize(array, shapes.get(name, array.shape)) for name, array in example.items()}


def _loaded(sample: Any) -> Any:
    """Files of arrays give their content. Images and sounds have no shape before the model says which."""
    if isinstance(sample, Mapping):
        return {name: _loaded(value) for name, value in sample.items()}
    if not isinstance(sample, str | os.PathLike):
        return sample
    is_array = os.path.isfile(sample) and os.fspath(sample).endswith((".npy", ".npz"))
    content = np.load(sample, mmap_mode="r") if is_array else None
    return content["arr_0"] if isinstance(content, Mapping) and list(content) == ["arr_0"] else content


def _by_parameter(module: Any, sample: Any) -> _Arrays:
    """The parts of a sample that `forward` takes, by their names or, where it has none for them, by their places."""
    parameters = inspect.signature(module.forward).parameters.values()
    named = [it for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    parts = flattened(sample) if isinstance(sample, list | tuple) else [sample]
    if isinstance(parts[0], Mapping):
        taken = [it.name for it in named if it.name not in _LABEL_KEYS or it.default is it.empty]
        keys = [key for key in taken if key in parts[0]] or [key for key in parts[0] if key not in _LABEL_KEYS]
        chosen = {key: parts[0][key] for key in keys}
    else:
        # What follows the arguments that it needs is a label, unless `forward` can take it and a label still follows.
        count = max(1, sum(it.default is it.empty for it in named), min(len(parts) - 1, len(named)))
        names = [it.name for it in named if it.kind != it.POSITIONAL_ONLY]
        chosen = dict(
            zip(names if len(names) == len(named) >= count else map(str, range(count)), parts[:count], strict=False)
        )
    return {name: to_numpy(value) for name, value in chosen.items() if value is not None}


def _open_axes(example: _Arrays, dimensions: Sequence[str]) -> dict[str, set[int]]:
    """Axes of the same size in other inputs may be tied to those that are named, so they are left open too."""
    axes: dict[str, set[int]] = {name: set() for name in example}
    for dimension in dimensions:
        name, _, axis = dimension.rpartition(":")
        if dimension == "batch":
            axes = {name: own | ({0} if example[name].ndim else set()) for name, own in axes.items()}
        elif name in example and axis.lstrip("-").isdigit() and -example[name].ndim <= int(axis) < example[name].ndim:
            size = example[name].shape[int(axis)]
            axes[name].add(int(axis) % example[name].ndim)
            for other in example.keys() - {name}:
                axes[other].update(place for place, own in enumerate(example[other].shape) if own == size)
    return axes


def _tensor(array: np.ndarray, open_axes: set[int], module: Any, options: Mapping[str, Any]) -> Any:
    import torch

    # PyTorch fixes any size of 1.
    tensor = torch.tensor(
        np.tile(array, [2 if axis in open_axes and size == 1 else 1 for axis, size in enumerate(array.shape)])
    )
    weight = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.zeros(()))
    is_pixels = array.dtype == np.uint8 and bool(options["mean"] or options["std"])
    return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() or is_pixels else None)
