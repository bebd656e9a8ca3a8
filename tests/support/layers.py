"""One weighted layer with its usual companions, built in every source format."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from .onnx_sources import onnx_graph
from .pytorch_sources import pytorch_source
from .source import weights
from .tensorflow_sources import float_tflite, frozen_graph, keras, keras_source, saved_model, tf

HEIGHT, WIDTH, KERNEL = 8, 7, 3
FILTERS, MULTIPLIER = 8, 2
EXPLICIT_PADS = ((1, 0), (2, 1))  # Equivalent to SAME at no stride or dilation.
EPSILON = 0.01  # No framework's default, and large enough to show if it were dropped.


@dataclass(frozen=True)
class Layer:
    kind: str  # conv, depthwise, dense or transposed
    activation: str  # none, relu or relu6
    bias: bool
    batch_norm: bool
    padding: str | None = None  # same, valid or explicit
    stride: int = 1
    dilation: int = 1
    channels: int = 3

    def __str__(self):
        parts = [
            self.kind,
            self.padding,
            self.stride > 1 and f"stride{self.stride}",
            self.dilation > 1 and f"dilation{self.dilation}",
            self.bias and "bias",
            self.batch_norm and "batchnorm",
            self.activation != "none" and self.activation,
        ]
        return "-".join(filter(None, parts))

    @property
    def input_shape(self):
        return (1, self.channels) if self.kind == "dense" else (1, HEIGHT, WIDTH, self.channels)

    @property
    def output_channels(self):
        return self.channels * MULTIPLIER if self.kind == "depthwise" else FILTERS

    @property
    def parameters(self):
        """By name, in TensorFlow's layout. They are large enough for outputs to pass ReLU6's ceiling."""
        shape, summed = {
            "conv": ((KERNEL, KERNEL, self.channels, FILTERS), KERNEL**2 * self.channels),
            "depthwise": ((KERNEL, KERNEL, self.channels, MULTIPLIER), KERNEL**2),
            "dense": ((self.channels, FILTERS), self.channels),
            "transposed": ((KERNEL, KERNEL, FILTERS, self.channels), KERNEL**2 * self.channels / self.stride**2),
        }[self.kind]
        bias, gamma, beta, mean, variance = weights(5, self.output_channels)
        parameters = {"kernel": weights(*shape, scale=7 / np.sqrt(summed))}
        if self.bias:
            parameters |= {"bias": bias}
        if self.batch_norm:
            gamma, variance = np.sign(gamma) + gamma / 4, np.exp(variance / 3)
            parameters |= {"gamma": gamma, "beta": beta, "mean": mean, "variance": variance}
        return parameters


def all_layers():
    """Every combination that TensorFlow can run."""
    paddings = ("same", "valid", "explicit")
    for activation, bias, batch_norm in itertools.product(("none", "relu", "relu6"), (False, True), (False, True)):
        dense = Layer("dense", activation, bias, batch_norm)
        yield dense
        for kind, padding in itertools.product(("conv", "depthwise", "transposed"), paddings):
            plain = replace(dense, kind=kind, padding=padding)
            yield from (plain, replace(plain, stride=2))
            if kind != "transposed":
                yield replace(plain, dilation=2)


def build(layer, source_format):
    """The layer as a source with input `x` and output `y`. ONNX and PyTorch sources are channels-first."""
    match source_format:
        case "frozen":
            return frozen_graph(lambda x: _tensorflow_layer(layer, x, layer.parameters), x=layer.input_shape)
        case "tflite":
            return float_tflite(lambda x: _with_padding_spelled_out(layer, x), x=layer.input_shape)
        case "savedmodel":
            variables = {name: tf.Variable(value) for name, value in layer.parameters.items()}
            return saved_model(
                lambda x: _tensorflow_layer(layer, x, variables), variables.values(), x=layer.input_shape
            )
        case "keras" | "h5":
            return keras_source(_keras_model(layer), f".{source_format}")
        case "onnx":
            return _onnx_source(layer)
        case "pt2":
            return _pytorch_source(layer)


def _tensorflow_layer(layer, x, parameters):
    y = _tensorflow_product(layer, x, parameters["kernel"])
    if layer.bias:
        y = tf.nn.bias_add(y, parameters["bias"])
    if layer.batch_norm:
        gamma, beta, mean, variance = (parameters[name] for name in ("gamma", "beta", "mean", "variance"))
        if layer.kind == "dense":
            y = tf.nn.batch_normalization(y, mean, variance, beta, gamma, EPSILON)
        else:
            y, _, _ = tf.compat.v1.nn.fused_batch_norm(y, gamma, beta, mean, variance, EPSILON, is_training=False)
    return {"none": tf.identity, "relu": tf.nn.relu, "relu6": tf.nn.relu6}[layer.activation](y)


def _with_padding_spelled_out(layer, x):
    """TFLiteConverter refuses or drops the explicit padding attribute on some ops."""
    if layer.padding != "explicit":
        return _tensorflow_layer(layer, x, layer.parameters)
    valid = replace(layer, padding="valid")
    if layer.kind != "transposed":
        return _tensorflow_layer(valid, tf.pad(x, [(0, 0), *EXPLICIT_PADS, (0, 0)]), layer.parameters)
    rows, columns = (slice(before, -after or None) for before, after in EXPLICIT_PADS)
    return _tensorflow_layer(valid, x, layer.parameters)[:, rows, columns]


def _tensorflow_product(layer, x, kernel):
    if layer.kind == "dense":
        return tf.matmul(x, kernel)
    padding = [(0, 0), *EXPLICIT_PADS, (0, 0)] if layer.padding == "explicit" else layer.padding.upper()
    if layer.kind == "conv":
        return tf.nn.conv2d(x, kernel, layer.stride, padding, dilations=layer.dilation)
    if layer.kind == "depthwise":
        strides = [1, layer.stride, layer.stride, 1]
        return tf.nn.depthwise_conv2d(x, kernel, strides, padding, dilations=[layer.dilation] * 2)
    full = [(size - 1) * layer.stride + KERNEL for size in (HEIGHT, WIDTH)]
    cropped = [size - sum(pads) for size, pads in zip(full, _pads(layer), strict=True)]
    return tf.nn.conv2d_transpose(x, kernel, (1, *cropped, FILTERS), layer.stride, padding)


def _pads(layer):
    """What the padding adds before and after each axis, or what it crops from a transposed convolution."""
    if layer.padding != "same":
        return EXPLICIT_PADS if layer.padding == "explicit" else ((0, 0), (0, 0))
    span = (KERNEL - 1) * layer.dilation + 1
    if layer.kind == "transposed":
        totals = [span - layer.stride] * 2
    else:
        totals = [span - (size % layer.stride or layer.stride) for size in (HEIGHT, WIDTH)]
    return tuple((total // 2, total - total // 2) for total in totals)


def _keras_model(layer):
    layers = keras.layers
    window = {
        "kernel_size": KERNEL,
        "strides": layer.stride,
        "dilation_rate": layer.dilation,
        "padding": "same" if layer.padding == "same" else "valid",
        "use_bias": layer.bias,
    }
    padded = [layers.ZeroPadding2D(EXPLICIT_PADS)] if layer.padding == "explicit" else []
    cropped = [layers.Cropping2D(EXPLICIT_PADS)] if layer.padding == "explicit" else []
    chain = {
        "conv": lambda: [*padded, layers.Conv2D(FILTERS, **window)],
        "depthwise": lambda: [*padded, layers.DepthwiseConv2D(depth_multiplier=MULTIPLIER, **window)],
        "dense": lambda: [layers.Dense(FILTERS, use_bias=layer.bias)],
        "transposed": lambda: [layers.Conv2DTranspose(FILTERS, **window), *cropped],
    }[layer.kind]()
    if layer.batch_norm:
        chain.append(layers.BatchNormalization(epsilon=EPSILON))
    chain.append(layers.Activation("linear" if layer.activation == "none" else layer.activation, name="y"))
    y = x = keras.Input(layer.input_shape[1:], name="x")
    for link in chain:
        y = link(y)
    model = keras.Model(x, y)
    model.set_weights(list(layer.parameters.values()))
    return model


def _onnx_source(layer):
    constants = layer.parameters | {"zero": np.float32(0), "six": np.float32(6)}
    operands = "(x, kernel, bias)" if layer.bias else "(x, kernel)"
    if layer.kind == "dense":
        shape, body = layer.input_shape, f"product = Gemm {operands}"
    else:
        shape = (1, layer.channels, HEIGHT, WIDTH)
        kernel, groups = constants["kernel"], 1
        if layer.kind == "depthwise":
            kernel, groups = kernel.reshape(KERNEL, KERNEL, 1, -1), layer.channels
        constants["kernel"] = kernel.transpose(3, 2, 0, 1)
        op = "ConvTranspose" if layer.kind == "transposed" else "Conv"
        window = f"strides = {[layer.stride] * 2}, dilations = {[layer.dilation] * 2}"
        body = f"product = {op} <{window}, pads = {np.ravel(_pads(layer), 'F').tolist()}, group = {groups}> {operands}"
    if layer.batch_norm:
        body += f" linear = BatchNormalization <epsilon = {EPSILON}> (product, gamma, beta, mean, variance)"
    else:
        body += " linear = Identity (product)"
    activation = {"none": "Identity (linear)", "relu": "Relu (linear)", "relu6": "Clip (linear, zero, six)"}
    body += f" y = {activation[layer.activation]}"
    return onnx_graph(body, {name: value for name, value in constants.items() if name in body}, x=shape)


def _pytorch_source(layer):
    constants, bias = layer.parameters, "bias" if layer.bias else "None"
    if layer.kind == "dense":
        shape, y = layer.input_shape, f"F.linear(x, kernel.T, {bias})"
    else:
        shape, groups = (1, layer.channels, HEIGHT, WIDTH), layer.channels if layer.kind == "depthwise" else 1
        kernel = constants["kernel"].reshape(KERNEL, KERNEL, 1, -1) if groups > 1 else constants["kernel"]
        constants["kernel"] = kernel.transpose(3, 2, 0, 1)
        (top, bottom), (left, right) = _pads(layer)
        if layer.kind == "transposed":
            y = f"F.conv_transpose2d(x, kernel, {bias}, {layer.stride})"
            y += f"[:, :, {top}:{-bottom or None}, {left}:{-right or None}]"
        else:
            padded = f"F.pad(x, {left, right, top, bottom})"
            y = f"F.conv2d({padded}, kernel, {bias}, {layer.stride}, 0, {layer.dilation}, {groups})"
    if layer.batch_norm:
        y = f"F.batch_norm({y}, mean, variance, gamma, beta, eps={EPSILON})"
    y = y if layer.activation == "none" else f"F.{layer.activation}({y})"
    return pytorch_source(f"lambda x: {{'y': {y}}}", constants=constants, x=shape)
