"""Seeded random ONNX graphs. Their steps read any earlier tensor, so rewrites meet shared and repeated operands."""

import math
import random
from dataclasses import dataclass

import numpy as np

from .onnx_sources import onnx_graph

SAMPLE_COUNT = 40
INPUT_SHAPES = [(1, 3, 8, 8), (1, 4, 4, 4), (2, 2, 5, 7), (1, 6, 6), (2, 5, 8), (3, 12)]
MOST_ELEMENTS = 2048


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int, ...]


def random_graph(seed):
    """A `Source` of 4 to 14 steps. Every tensor that nothing reads is an output."""
    builder = _Builder(seed)
    shape = builder.random.choice(INPUT_SHAPES)
    values, steps = [Value("x", shape)], builder.random.randint(4, 14)
    while len(values) <= steps:
        operand = values[-1] if builder.random.random() < 0.7 else builder.random.choice(values)
        rivals = [value for value in values if value.shape == operand.shape]
        result = builder.random.choice(STEPS)(builder, operand, builder.random.choice(rivals))
        if result:
            values.append(result)
    outputs = [value.name for value in values if value.name not in builder.read]
    print("\n".join(builder.lines))
    samples = builder.numbers.normal(0, 1, (SAMPLE_COUNT, *shape)).astype(np.float32)
    return onnx_graph(" ".join(builder.lines), builder.constants, outputs, x=samples)


class _Builder:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.lines, self.constants, self.read = [], {}, set()

    def node(self, op, operands, shape, **attributes):
        """Operands are values, or arrays that become constants."""
        names = [self._name(operand) for operand in operands]
        self.read.update(names)
        result = Value(f"t{len(self.lines)}", tuple(shape))
        listed = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        self.lines.append(f"[n{len(self.lines)}] {result.name} = {op} {listed and f'<{listed}>'} ({', '.join(names)})")
        return result

    def normal(self, *shape, scale=1.0):
        return self.numbers.normal(0, scale, shape).astype(np.float32)

    def positive(self, *shape):
        return self.numbers.uniform(0.5, 2, shape).astype(np.float32)

    def axis(self, value):
        return self.random.randrange(len(value.shape))

    def _name(self, operand):
        if isinstance(operand, Value):
            return operand.name
        name = f"c{len(self.constants)}"
        self.constants[name] = operand
        return name


def _resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def _function(graph, x, _):
    op = graph.random.choice(["Relu", "Sigmoid", "Tanh", "Abs", "Neg", "LeakyRelu", "HardSwish", "Gelu", "Elu"])
    return graph.node(op, [x], x.shape)


def _clip(graph, x, _):
    return graph.node("Clip", [x, *map(np.float32, graph.random.choice([(0, 6), (-1, 1), (-0.5, 2)]))], x.shape)


def _with_constant(graph, x, _):
    op = graph.random.choice(["Add", "Sub", "Mul", "Div"])
    constant = graph.positive(*(graph.random.choice([1, size]) for size in x.shape))
    return graph.node(op, [constant, x] if op != "Div" and graph.random.random() < 0.3 else [x, constant], x.shape)


def _with_rival(graph, x, rival):
    return graph.node(graph.random.choice(["Add", "Mul", "Max", "Min"]), [x, rival], x.shape)


def _gate(graph, x, rival):
    return graph.node("Mul", [x, graph.node("Sigmoid", [rival], x.shape)], x.shape)


def _leaky_select(graph, x, _):
    is_positive = graph.node("Greater", [x, np.float32(0)], x.shape)
    return graph.node("Where", [is_positive, x, graph.node("Mul", [x, np.float32(0.3)], x.shape)], x.shape)


def _dense(graph, x, _):
    width = graph.random.randint(2, 9)
    matrix = graph.normal(x.shape[-1], width, scale=x.shape[-1] ** -0.5)
    return graph.node("MatMul", [x, matrix], (*x.shape[:-1], width))


def _gram(graph, x, rival):
    *outer, rows, columns = x.shape
    if rows * math.prod(x.shape) > columns * MOST_ELEMENTS:
        return None
    swap = [*range(len(outer)), len(outer) + 1, len(outer)]
    transposed = graph.node("Transpose", [graph.node("Tanh", [rival], x.shape)], (*outer, columns, rows), perm=swap)
    return graph.node("MatMul", [x, transposed], (*outer, rows, rows))


def _convolution(graph, x, _):
    if len(x.shape) != 4:
        return None
    batch, channels, *image = x.shape
    groups, size, stride = (graph.random.choice(among) for among in ([1, channels], [1, 2, 3], [1, 1, 2]))
    filters, pads = groups * graph.random.randint(1, 3), [graph.random.randrange(size) for _ in range(4)]
    image = [(length + pads[axis] + pads[axis + 2] - size) // stride + 1 for axis, length in enumerate(image)]
    if min(image) < 1:
        return None
    kernel = graph.normal(filters, channels // groups, size, size, scale=(channels // groups * size * size) ** -0.5)
    attributes = {"group": groups, "pads": pads, "strides": [stride] * 2}
    return graph.node("Conv", [x, kernel, graph.normal(filters, scale=0.3)], (batch, filters, *image), **attributes)


def _pool(graph, x, _):
    if len(x.shape) != 4 or min(x.shape[2:]) < 2:
        return None
    op, stride = graph.random.choice(["MaxPool", "AveragePool"]), graph.random.choice([1, 2])
    image = [(length - 2) // stride + 1 for length in x.shape[2:]]
    return graph.node(op, [x], (*x.shape[:2], *image), kernel_shape=[2, 2], strides=[stride] * 2)


def _batch_norm(graph, x, _):
    channels = x.shape[1]
    scale, variance, offset, mean = (make(channels) for make in [graph.positive] * 2 + [graph.normal] * 2)
    return graph.node("BatchNormalization", [x, scale, offset, 0.1 * mean, variance], x.shape)


def _layer_norm(graph, x, _):
    width = x.shape[-1]
    return graph.node("LayerNormalization", [x, graph.positive(width)], x.shape) if width >= 6 else None


def _softmax(graph, x, _):
    axis = graph.axis(x)
    return graph.node("Softmax", [x], x.shape, axis=axis) if x.shape[axis] > 1 else None


def _reduction(graph, x, _):
    op, axis = graph.random.choice(["ReduceMean", "ReduceMax", "ReduceSum"]), graph.axis(x)
    return graph.node(op, [x, np.int64([axis])], _resized(x.shape, axis, 1))


def _transpose(graph, x, _):
    order = graph.random.sample(range(len(x.shape)), len(x.shape))
    return graph.node("Transpose", [x], [x.shape[axis] for axis in order], perm=order)


def _reshape(graph, x, _):
    shape, left = [], math.prod(x.shape)
    for _ in range(graph.random.randint(1, 3)):
        shape.append(graph.random.choice([size for size in range(1, 9) if left % size == 0]))
        left //= shape[-1]
    return graph.node("Reshape", [x, np.int64([*shape, left])], (*shape, left))


def _concatenation(graph, x, rival):
    axis = graph.axis(x)
    shape = _resized(x.shape, axis, 2 * x.shape[axis])
    return graph.node("Concat", [x, rival], shape, axis=axis) if math.prod(shape) <= MOST_ELEMENTS else None


def _slice(graph, x, _):
    axis, step = graph.axis(x), graph.random.choice([1, 1, 2])
    start, end = graph.random.randrange((x.shape[axis] + 1) // 2), x.shape[axis]
    shape = _resized(x.shape, axis, len(range(start, end, step)))
    return graph.node("Slice", [x, *(np.int64([number]) for number in (start, end, axis, step))], shape)


def _pad(graph, x, _):
    axis, before, after = graph.axis(x), graph.random.randint(0, 1), graph.random.randint(0, 2)
    operands = [x, np.int64([before, after]), np.float32(graph.random.choice([0, 0, 0.5])), np.int64([axis])]
    return graph.node("Pad", operands, _resized(x.shape, axis, x.shape[axis] + before + after))


STEPS = [
    *[_function, _with_constant, _convolution] * 3,
    *[_with_rival, _dense, _transpose, _reshape] * 2,
    *[_clip, _gate, _leaky_select, _gram, _pool, _batch_norm, _layer_norm, _softmax, _reduction],
    *[_concatenation, _slice, _pad],
]
