"""Reads a `.tflite` with LiteRT's own generated code."""

from dataclasses import dataclass, field
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .source import scratch


def _names(enum):
    return {code: name for name, code in vars(enum).items() if name.isupper()}


OP_NAMES = _names(schema.BuiltinOperator)
TYPE_NAMES = _names(schema.TensorType)
ACTIVATION_NAMES = _names(schema.ActivationFunctionType)
PADDING_NAMES = _names(schema.Padding)
CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


@dataclass(eq=False)
class Tensor:
    name: str
    type: str  # In lower case: "float32", "int8", "int4".
    shape: tuple[int, ...]
    scales: np.ndarray  # Empty unless quantized.
    zero_points: np.ndarray
    axis: int
    buffer: int
    data: bytes = field(repr=False)  # Empty unless constant.

    @property
    def values(self):
        """A constant's stored values."""
        return np.frombuffer(self.data, self.type).reshape(self.shape)

    def quantize(self, real):
        limits = np.iinfo(self.type)
        return np.clip(np.round(real / self.scales[0]) + self.zero_points[0], limits.min, limits.max).astype(self.type)

    def dequantize(self, stored):
        along_axis = [-1 if axis == self.axis else 1 for axis in range(len(self.shape))]
        return ((stored - self.zero_points.reshape(along_axis)) * self.scales.reshape(along_axis)).astype(np.float32)


@dataclass(eq=False)
class Operator:
    name: str
    version: int
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: object  # The generated options object, with fields such as `strideH`.

    @property
    def activation(self):
        return ACTIVATION_NAMES[self.options.fusedActivationFunction]

    @property
    def padding(self):
        return PADDING_NAMES[self.options.padding]


class Tflite:
    """One subgraph of a model, by default the main one. `raw` is the whole generated object, for all else."""

    def __init__(self, path, subgraph=0):
        self.path = Path(path)
        self.bytes = self.path.read_bytes()
        self.raw = schema.ModelT.InitFromPackedBuf(self.bytes, 0)
        self.buffers = [b"" if buffer.data is None else bytes(buffer.data) for buffer in self.raw.buffers]
        self.metadata = {entry.name.decode(): self.buffers[entry.buffer] for entry in self.raw.metadata or []}
        graph = self.raw.subgraphs[subgraph]
        self.tensors = [self._tensor(tensor) for tensor in graph.tensors]
        self.operators = [self._operator(operator) for operator in graph.operators or []]
        self.inputs = {tensor.name: tensor for tensor in self._at(graph.inputs)}
        self.outputs = {tensor.name: tensor for tensor in self._at(graph.outputs)}

    @property
    def subgraphs(self):
        return [Tflite(self.path, index) for index in range(len(self.raw.subgraphs))]

    @property
    def ops(self):
        """Operator names in execution order."""
        return [operator.name for operator in self.operators]

    @property
    def compute_ops(self):
        """`ops` without QUANTIZE and DEQUANTIZE."""
        return [name for name in self.ops if name not in CONVERSIONS]

    @property
    def float_ops(self):
        """Those of `compute_ops` that read or write floats."""
        return [
            operator.name
            for operator in self.operators
            if operator.name not in CONVERSIONS
            and any(tensor and tensor.type == "float32" for tensor in operator.inputs + operator.outputs)
        ]

    @property
    def signature(self):
        """The only signature's inputs and outputs, each as `{name: tensor}`."""
        (signature,) = self.raw.signatureDefs
        return tuple(
            {entry.name.decode(): self.tensors[entry.tensorIndex] for entry in entries or []}
            for entries in (signature.inputs, signature.outputs)
        )

    @property
    def signature_keys(self):
        return [signature.signatureKey.decode() for signature in self.raw.signatureDefs]

    def all(self, name):
        return [operator for operator in self.operators if operator.name == name]

    def only(self, name):
        assert self.ops.count(name) == 1, self.ops
        return self.all(name)[0]

    def producer(self, tensor):
        return next((operator for operator in self.operators if tensor in operator.outputs), None)

    def _at(self, indices):
        return [self.tensors[index] if index >= 0 else None for index in _listed(indices)]

    def _tensor(self, tensor):
        quantization = tensor.quantization or schema.QuantizationParametersT()
        return Tensor(
            name=(tensor.name or b"").decode(),
            type=TYPE_NAMES[tensor.type].lower(),
            shape=tuple(_listed(tensor.shape)),
            scales=np.array(_listed(quantization.scale), np.float32),
            zero_points=np.array(_listed(quantization.zeroPoint), np.int64),
            axis=quantization.quantizedDimension,
            buffer=tensor.buffer,
            data=self.buffers[tensor.buffer],
        )

    def _operator(self, operator):
        code = self.raw.operatorCodes[operator.opcodeIndex]
        name = OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
        inputs, outputs = self._at(operator.inputs), self._at(operator.outputs)
        return Operator(name, code.version, inputs, outputs, operator.builtinOptions)


def _listed(vector):
    return [] if vector is None else np.asarray(vector).tolist()


def with_metadata(path, metadata):
    """A copy of the model at `path`, with these bytes as its `TFLITE_METADATA`."""
    raw = Tflite(path).raw
    raw.metadata.append(schema.MetadataT(name="TFLITE_METADATA", buffer=len(raw.buffers)))
    raw.buffers.append(schema.BufferT(data=np.frombuffer(metadata, np.uint8)))
    builder = flatbuffers.Builder()
    builder.Finish(raw.Pack(builder), b"TFL3")
    copy = scratch("described.tflite")
    copy.write_bytes(builder.Output())
    return copy
