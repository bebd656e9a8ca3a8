"""Makes the models of the scale benchmark: graphs of many ops, and dense layers of many weights."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 8
LARGE_WIDTH = 4096
# Of 64 MiB each, so together past the 2 GiB that a flatbuffer can hold.
LARGE_LAYERS = 33


@dataclass
class Network:
    """Ops on an input `x` of `WIDTH` floats, each as its name, its ONNX type and its operands."""

    ops: list[tuple[str, str, list[str]]] = field(default_factory=list)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def add(self, kind: str, *operands: str) -> str:
        self.ops.append((f"n{len(self.ops)}", kind, list(operands)))
        return self.ops[-1][0]

    def constant(self, *shape: int, scale: float) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = self.rng.normal(0, scale, shape).astype(np.float32)
        return name

    def layer(self, x: str) -> str:
        product = self.add("MatMul", x, self.constant(WIDTH, WIDTH, scale=0.3))
        return self.add("Tanh", self.add("Add", product, self.constant(WIDTH, scale=0.1)))


def chain(ops: int) -> Network:
    """Residual blocks, one after the other."""
    network, x = Network(), "x"
    while len(network.ops) < ops:
        x = network.add("Add", x, network.add("Mul", network.layer(x), network.constant(WIDTH, scale=0.003)))
    network.outputs.append(x)
    return network


def fan(ops: int) -> Network:
    """Layers that all read one value. Half of them are outputs, and one op joins the others."""
    network = Network()
    hub = network.add("Tanh", "x")
    ends = [network.layer(hub) for _ in range(ops // 3)]
    network.outputs = [*ends[::2], network.add("Concat", *ends[1::2])]
    return network


def _onnx_model(
    nodes: list[onnx.NodeProto], constants: list[TensorProto], shape: list[int], outputs: list[str]
) -> bytes:
    x, *ends = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape if name == "x" else None)
        for name in ["x", *outputs]
    )
    graph = helper.make_graph(nodes, "model", [x], ends, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10).SerializeToString()


def write_onnx(network: Network, path: Path) -> None:
    nodes = [
        helper.make_node(kind, operands, [name], name, axis=1 if kind == "Concat" else None)
        for name, kind, operands in network.ops
    ]
    constants = [numpy_helper.from_array(values, name) for name, values in network.constants.items()]
    path.write_bytes(_onnx_model(nodes, constants, [1, WIDTH], network.outputs))


def write_graph_def(network: Network, path: Path) -> None:
    import tensorflow as tf

    graph, floats = tf.compat.v1.GraphDef(), tf.float32.as_datatype_enum
    x = graph.node.add(name="x", op="Placeholder")
    x.attr["dtype"].type = floats
    x.attr["shape"].shape.CopyFrom(tf.TensorShape([1, WIDTH]).as_proto())
    for name, values in [*network.constants.items(), ("axis", np.int32(1))]:
        node = graph.node.add(name=name, op="Const")
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(values))
        node.attr["dtype"].type = node.attr["value"].tensor.dtype
    for name, kind, operands in network.ops:
        node = graph.node.add(name=name, op={"Add": "AddV2", "Concat": "ConcatV2"}.get(kind, kind), input=operands)
        node.attr["T"].type = floats
        if kind == "Concat":
            node.input.append("axis")
            node.attr["N"].i = len(operands)
    path.write_bytes(graph.SerializeToString())


def write_image_model(side: int, path: Path) -> None:
    """Two small convolutions, so that the samples are what takes the memory."""
    rng = np.random.default_rng(0)
    shapes = {"w1": (16, 3, 3, 3), "w2": (16, 16, 3, 3)}
    constants = [numpy_helper.from_array(rng.normal(0, 0.1, shapes[name]).astype(np.float32), name) for name in shapes]
    nodes = [
        helper.make_node("Conv", ["x", "w1"], ["a"], strides=[2, 2]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "w2"], ["c"], strides=[2, 2]),
        helper.make_node("GlobalAveragePool", ["c"], ["y"]),
    ]
    path.write_bytes(_onnx_model(nodes, constants, [1, 3, side, side], ["y"]))


def large_weights() -> Iterator[np.ndarray]:
    """Different matrices that each keep the size of what they multiply."""
    count = LARGE_WIDTH**2
    pool = np.random.default_rng(0).standard_normal(count + LARGE_LAYERS, np.float32) / np.float32(LARGE_WIDTH**0.5)
    return (pool[first : first + count].reshape(LARGE_WIDTH, -1) for first in range(LARGE_LAYERS))


def large_result(x: np.ndarray) -> np.ndarray:
    """What both large models compute."""
    for weights in large_weights():
        x = np.tanh(x @ weights)
    return x


def write_large_onnx(folder: Path) -> Path:
    """With external data, and layers that take turns at being a MatMul, a Gemm and a transposed Gemm."""
    nodes, constants, x = [], [], "x"
    forms = itertools.cycle([("MatMul", None), ("Gemm", 0), ("Gemm", 1)])
    with (folder / "weights.bin").open("wb") as file:
        for index, (weights, (kind, transposed)) in enumerate(zip(large_weights(), forms, strict=False)):
            tensor = TensorProto(name=f"w{index}", dims=weights.shape, data_type=TensorProto.FLOAT)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": "weights.bin", "offset": file.tell(), "length": weights.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(weights.T if transposed else weights).data)
            constants.append(tensor)
            nodes.append(helper.make_node(kind, [x, tensor.name], [f"p{index}"], transB=transposed))
            x = f"y{index}"
            nodes.append(helper.make_node("Tanh", [f"p{index}"], [x]))
    path = folder / "model.onnx"
    path.write_bytes(_onnx_model(nodes, constants, [1, LARGE_WIDTH], [x]))
    return path


def write_large_saved_model(folder: Path) -> Path:
    import tensorflow as tf

    module = tf.Module()
    module.layers = [tf.Variable(weights) for weights in large_weights()]

    def serve(x: tf.Tensor) -> tf.Tensor:
        for weights in module.layers:
            x = tf.tanh(x @ weights)
        return x

    signature = tf.function(serve, input_signature=[tf.TensorSpec([1, LARGE_WIDTH], name="x")])
    tf.saved_model.save(module, str(folder), signatures=signature)
    return folder
