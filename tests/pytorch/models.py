"""What the expressions of the PyTorch tests may name."""

import functools
import math  # noqa: F401

import torch
from torch import nn
from torch.nn import functional as F


@functools.cache
def w(*shape, seed=0):
    """Normally distributed weights. The model is run before it is exported, so the export finds them made."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def lively(model, *example):
    """A new model has zeros and faint gains that would hide a wrong layer, and batch norms that let the signal die."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-3 or bool((parameter == 1).all()):
                parameter += torch.randn_like(parameter) / 8
        norms = [layer for layer in model.modules() if getattr(layer, "running_mean", None) is not None]
        for norm in norms:
            norm.momentum = 0.9
        if norms:
            model.train()(*example)
    return model


def vision(name, side=64, **options):
    import torchvision

    return lively(torchvision.models.get_model(name, num_classes=10, **options), w(4, 3, side, side))


def timm(name, side=64, **options):
    import timm

    return lively(timm.create_model(name, num_classes=10, **options), w(4, 3, side, side))


class Text(nn.Module):
    """A small transformer of Hugging Face's, which takes its arguments by place."""

    def __init__(self, family, **options):
        import transformers

        super().__init__()
        sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=4, num_hidden_layers=2, vocab_size=100)
        config = transformers.AutoConfig.for_model(family, **sizes, **options, use_cache=False, pad_token_id=0)
        self.model = lively(transformers.AutoModel.from_config(config))

    def forward(self, input_ids, attention_mask):
        return {"hidden": self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state}


class With(nn.Module):
    """`function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class OddWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.strided = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
        self.encode, self.decode = nn.Linear(8, 8), nn.Linear(8, 8)
        self.decode.weight = self.encode.weight
        self.brain = nn.Parameter(torch.randn(8, dtype=torch.bfloat16))
        self.half_ = nn.Parameter(torch.randn(8, dtype=torch.float16))
        self.double_ = nn.Parameter(torch.randn(8, dtype=torch.float64))
        storage = torch.randn(200)
        self.register_buffer("spaced", storage[3:27:3], persistent=False)
        self.register_buffer("turned", storage[100:164].view(8, 8).t())
        self.repeated = torch.randn(1).expand(8)

    def forward(self, x):
        y = self.decode(self.encode(self.strided(x).mean((2, 3)))) @ self.turned
        return y * self.brain.float() + self.half_.float() * self.spaced - self.double_.float() * self.repeated


def written_through_views(x):
    y = x * 2
    row, turned, flat = y[1], y.transpose(0, 2), y.view(-1)
    row += 1
    turned[::2, 1] = -3
    flat[5:9].mul_(flat[:4].clone())
    y.unbind(1)[0].relu_()
    y.chunk(2, 2)[1].copy_(x[0, 0, :2])
    copy = turned.reshape(-1)
    copy.zero_()
    y[0].diagonal().fill_(7)
    y[y > 2.5] = 0.25
    return y, row, turned, copy


def without_gradients(x):
    y = x + 1
    with torch.no_grad():
        y.mul_(3)
        z = y.sin()
    with torch.autocast("cpu", enabled=False):
        return y * z


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(1, 4))

    def forward(self, x):
        self.total.mul_(0.5).add_(x)
        return self.total * 2


class Unsupported(nn.Module):
    def forward(self, x):
        spectrum = torch.linalg.svdvals(x)
        gamma = torch.lgamma(x)
        return spectrum + 1, gamma


def in_training(layer):
    """A module that `eval` does not reach."""
    layer.eval = lambda: layer
    return layer


def small_classifier():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU6(inplace=True),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.Hardswish(),
        nn.Conv2d(8, 16, 1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(16, 5),
    )


class Pinned(nn.Module):
    """What `convert_pt2e` leaves: Q/DQ pairs around a convolution whose weights are integers."""

    def __init__(self):
        import torch.ao.quantization.fx._decomposed  # noqa: F401

        super().__init__()
        self.register_buffer("kernel", torch.randint(-100, 100, (4, 3, 3, 3), dtype=torch.int8))
        self.register_buffer("scales", torch.tensor([0.002, 0.003, 0.004, 0.005]))
        self.register_buffer("zeros", torch.zeros(4, dtype=torch.int64))

    def forward(self, x):
        ops = torch.ops.quantized_decomposed

        def snapped(x, *grid):
            integers = ops.quantize_per_tensor(x, *grid, -128, 127, torch.int8)
            return ops.dequantize_per_tensor(integers, *grid, -128, 127, torch.int8)

        kernel = ops.dequantize_per_channel(self.kernel, self.scales, self.zeros, 0, -127, 127, torch.int8)
        return snapped(F.conv2d(snapped(x, 0.01, 5), kernel), 0.03, -7)


def trained_for_integers(*shape):
    """`small_classifier` after torchao's quantization-aware training."""
    from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    scheme = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_qat=True)
    model = torch.export.export(small_classifier(), (w(*shape),)).module()
    model = quantize_pt2e.prepare_qat_pt2e(model, xnnpack.XNNPACKQuantizer().set_global(scheme))
    for _ in range(8):
        model(torch.rand(*shape[:2], 1, 1) * 2 - 1 + torch.randn(shape) / 5)
    return move_exported_model_to_eval(quantize_pt2e.convert_pt2e(model))


class Attention(nn.Module):
    """With one layer for queries, keys and values, taken apart in five axes, or with three layers."""

    def __init__(self, width, is_fused):
        super().__init__()
        self.heads = 4
        self.makers = nn.ModuleList(
            [nn.Linear(width, 3 * width)] if is_fused else [nn.Linear(width, width) for _ in "qkv"]
        )
        self.join = nn.Linear(width, width)

    def forward(self, x, mask=None):
        batch, tokens, width = x.shape
        if len(self.makers) == 1:
            q, k, v = self.makers[0](x).reshape(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        else:
            q, k, v = (make(x).view(batch, tokens, self.heads, -1).transpose(1, 2) for make in self.makers)
        return self.join(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(batch, tokens, width))


class HotBlock(nn.Module):
    """As in trained transformers, one neuron fires on a few tokens, and makes one of their channels huge."""

    def __init__(self, width, norm, is_before, is_gated, is_fused):
        super().__init__()
        self.is_before, self.norms = is_before, nn.ModuleList([norm(width), norm(width)])
        self.attention = Attention(width, is_fused)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.gate = nn.Linear(width, 4 * width) if is_gated else None
        with torch.no_grad():
            for layer in filter(None, [self.up, self.gate]):
                layer.weight[0], layer.bias[0] = 0, 0
            firing = self.gate or self.up
            firing.weight[0, 0], firing.bias[0], self.down.weight[1, 0] = 30, -120, 4
            if is_gated:
                self.up.bias[0] = 1

    def feed_forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x) if self.gate else F.gelu(self.up(x)))

    def forward(self, x, mask=None):
        attend = functools.partial(self.attention, mask=mask)
        for norm, part in zip(self.norms, [attend, self.feed_forward], strict=True):
            x = x + part(norm(x)) if self.is_before else norm(x + part(x))
        return x


def hot_transformer(norm=nn.LayerNorm, is_before=True, is_gated=False, is_fused=False, width=64):
    blocks = (HotBlock(width, norm, is_before, is_gated, is_fused) for _ in range(2))
    return nn.Sequential(*blocks, norm(width))


class Masked(nn.Module):
    def __init__(self, make_mask):
        super().__init__()
        self.make_mask, self.blocks = make_mask, hot_transformer()

    def forward(self, x, is_real):
        mask = self.make_mask(is_real)
        return self.blocks[2](self.blocks[1](self.blocks[0](x, mask), mask))
