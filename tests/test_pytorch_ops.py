"""PyTorch's operators, as exported and after `run_decompositions`. PyTorch gives the expected values."""

import re

import numpy as np
import pytest

from support import BUILTIN, FLOAT_DB, XNNPACK, assert_matches, convert, pytorch_source, refusal

pytestmark = pytest.mark.pytorch

rng = np.random.default_rng(0)
COUNT = 3


def uniform(low, high, *shape):
    return rng.uniform(low, high, (COUNT, *shape)).astype(np.float32)


# A case takes those of these that it names.
INPUTS = {
    "x": uniform(-3, 3, 2, 3, 4),
    "y": uniform(-3, 3, 2, 3, 4),
    "p": uniform(0.1, 0.9, 2, 3, 4),
    "a": uniform(-1, 1, 3, 4),
    "b": uniform(-1, 1, 4, 5),
    "v": uniform(-1, 1, 4),
    "line": uniform(-1, 1, 2, 4, 11),
    "image": uniform(-1, 1, 2, 4, 9, 10),
    "volume": uniform(-1, 1, 1, 2, 4, 5, 6),
    "q": uniform(-1, 1, 2, 4, 5, 8),
    "k": uniform(-1, 1, 2, 4, 7, 8),
    "i": rng.integers(0, 3, (COUNT, 2, 3, 4)),
    "j": rng.integers(-9, 9, (COUNT, 2, 3, 4)),
    "order": np.stack([rng.permutation(3)[:2] for _ in range(COUNT)]),
    "m": rng.random((COUNT, 2, 3, 4)) < 0.5,
    "n": rng.random((COUNT, 3, 4)) < 0.5,
}

# Each line is a model, with an output for each expression. An indented one continues the last.
CASES = (
    """
x.relu(), F.relu6(x * 3), x.sigmoid(), x.tanh(), F.silu(x), F.mish(x), F.hardswish(x), F.hardsigmoid(x)
F.gelu(x), F.gelu(x, approximate="tanh"), F.elu(x, 0.7), F.selu(x), F.celu(x, 1.5), F.leaky_relu(x, 0.2), F.rrelu(x)
F.hardtanh(x, -0.5, 2), F.hardshrink(x), F.softshrink(x, 0.8), F.threshold(x, 0.5, -4), F.logsigmoid(x), F.softsign(x)
F.softplus(x), F.softplus(x, 2, 3), F.glu(x), F.prelu(x, w(3)), F.prelu(x, w(1)), F.tanhshrink(x),
    torch.special.expit(x)
x.softmax(-1), x.softmax(0), x.log_softmax(1), F.softmin(x, 2), torch.special.softmax(x, 1)
x.clamp(-1, 2), x.clamp(min=0.5), x.clamp_max(1), x.clamp_min(y), x.clip(y, y + 1), x.clamp(2, 1), j.clamp(-2, 3)
x.abs(), -x, x.sign(), x.sgn(), x.ceil(), x.floor(), x.round(), x.round(decimals=1), x.trunc(), x.frac(), x.square()
x.sin(), x.cos(), p.tan(), p.asin(), p.acos(), x.atan(), x.atan2(y), x.deg2rad(), x.rad2deg(), x.hypot(y)
x.sinh(), x.cosh(), x.asinh(), (p + 1).acosh(), p.atanh(), x.erf(), x.erfc(), x.exp(), x.exp2(), x.expm1()
p.log(), p.log2(), p.log10(), p.log1p(), p.logit(), p.logit(0.3), p.sqrt(), p.rsqrt(), p.reciprocal(), x.logaddexp(y)
x + y, x.add(y, alpha=2), x - 1, 2 - x, x.sub(v, alpha=0.5), x * v, x / p, 1 / p, x.maximum(y), x.minimum(v)
x**2, x**3, p**0.5, p**-1.5, 2**x, p**y, x.addcmul(y, p, value=0.3), x.addcdiv(y, p, value=2), x.lerp(y, 0.3),
    x.lerp(y, p)
x % 0.7, x.fmod(0.7), x // 0.7, x.div(p, rounding_mode="trunc"), x.div(p, rounding_mode="floor")
j + i, j * 2, j // 4, j % 4, j.fmod(4), j.div(4, rounding_mode="trunc"), j / 4, j + 0.5, j * x, j.abs(), -j, j**2, ~j
(x / (y > 0)).nan_to_num(1, 2, -3), (x / (y > 0)).isinf(), x.sqrt().isnan(), x.log().isfinite(), x.sqrt().nan_to_num()
x > y, x >= 0.5, x < v, x <= y, i == 1, i != j, j > 0.5, m == n, (x / (y > 0)).isposinf(), (x / (y > 0)).isneginf()
m & n, m | n, m ^ n, ~m, m.logical_and(j), m.logical_or(x > 0), m.logical_xor(n), j.logical_not(), m + n, m * n, m & i
torch.where(m, x, y), torch.where(n, x, 2.0), torch.where(m, 1, j), x.masked_fill(n, -5), j.masked_fill(m, 3), m * x
x.long(), x.int(), j.float(), m.float(), j.bool(), x.to(torch.float64).float() * 2, j.type_as(x), x.to(j)
x.sum(), x.sum(1), x.sum((0, 2), keepdim=True), x.mean(), x.mean(-1), x.amax((1, 2)), x.amin(0), x.prod(1), m.sum(1)
*x.max(1), *x.min(-1, keepdim=True), x.max(), x.max(y), x.argmax(), x.argmax(1), x.argmin(2, keepdim=True), j.sum(2)
m.any(), m.any(1), m.all(-1, keepdim=True), j.count_nonzero(1), x.cumsum(1), j.cumsum(-1), m.cumsum(0), x.logsumexp(1)
x.var(), x.var(1), x.var(2, unbiased=False, keepdim=True), x.std((0, 1)), *torch.var_mean(x, 1), *torch.std_mean(x, 2)
x.norm(), x.norm(1, 1), x.norm(3, 2), x.norm(math.inf, 0), torch.linalg.norm(x, dim=1), F.normalize(x),
    F.cosine_similarity(x, y)
*x.topk(2), *x.topk(1, 1, largest=False), *x.sort(1), *x.sort(descending=True), x.argsort(0)
x.view(6, 4) * 2, x.reshape(-1, 2), x.flatten(1), x.ravel(), x.unflatten(2, (2, -1)), x.view_as(y.view(4, 6)),
    x.reshape_as(y.view(-1))
x.permute(2, 0, 1), x.transpose(0, -1), a.t(), a.T, x.mT, x.movedim(0, 2), x.swapaxes(1, 2),
    x.transpose(1, 2).contiguous()
x[None, :, None].squeeze(), x.unsqueeze(-1).squeeze(3), x.squeeze(1) + 1, v.expand(2, -1), v.expand_as(x),
    a.broadcast_to(2, 3, 4)
x[1], x[:, -1], x[..., 1:3], x[:, ::2, 1::3], x[:, -2:, :-1], x[:, 1:99], x.narrow(2, -3, 2), x.select(1, 0)
*x.split(3, 2), *x.split([1, 2], 1), *x.chunk(2, 1), *x.unbind(0), *x.tensor_split(3, 2), *x.tensor_split([1, 3], 2)
x.unfold(2, 2, 1), x.diagonal(0, 1, 2), x.diagonal(-1, 1, 2), (x + 1).as_strided((3, 2), (5, 2), 1), x.tril(), x.triu(1)
torch.cat([x, y], 1), torch.cat([x, j], -1), torch.stack([x, y], 2), torch.hstack([x, y]), torch.cat([x, x[:, :0]], 1)
x.repeat(2, 1, 1, 2), x.tile(2), x.repeat_interleave(2, 1), x.repeat_interleave(2), x.flip(0, 2), x.roll(1, 2),
    x.roll((1, -1), (0, 1)), x.roll(5)
x.diff(), x.diff(2, 1, prepend=y), *torch.broadcast_tensors(x, v), *torch.meshgrid(v, a[:, 0], indexing="xy")
F.pad(image, (1, 2, 0, 3)), F.pad(image, (1, -2), value=3), F.pad(image, (2, 1, 1, 3), "reflect"),
    F.pad(image, (2, 1, 1, 3), "replicate")
F.pad(image, (2, 1, 1, 3), "circular"), F.pad(line, (3, 1), "reflect"), F.pad(line, (0, 2), "replicate"),
    F.pad(volume, (1,) * 6, "reflect")
F.pixel_shuffle(image, 2), F.pixel_unshuffle(image[:, :, :8], 2), F.channel_shuffle(image, 2)
x.select_scatter(y[:, 0], 1, 2), x.slice_scatter(y[..., :2], 2, 1, 4, 2), x.diagonal_scatter(y[..., 0], 1, 1, 2),
    x.as_strided_scatter(a[:, :2], (3, 2), (5, 2), 1)
F.embedding(i, w(3, 5)), x.gather(1, i), x.gather(2, i[:1, :2]), x.index_select(1, order), x.take_along_dim(i[:1], 1),
    F.one_hot(i, 4)
x[:, order], x[:, order, order], x[order % 2, :, order], x[:, order - 3], x[:, torch.tensor([2, 0])], a[i]
x.index_put((order % 2, order), v), x.index_put((i[0, 0] % 2,), a, accumulate=True),
    x.index_put((m,), torch.tensor(2.0))
x.index_add(1, order, y[:, :2], alpha=2), x.index_copy(1, order, y[:, :2]), x.index_fill(1, order, 9)
x.scatter(1, i[:, :1], y), x.scatter(2, i, 5.0), x.scatter_add(1, i, y)
x + torch.arange(4), x * torch.arange(0.5, 2.5, 0.5), x + torch.linspace(-1, 2, 4), x + torch.eye(3, 4),
    x + torch.full((4,), 2.5)
x + torch.zeros_like(y), x * torch.ones(3, 1), x + x.new_ones(4), x + x.new_full((4,), 3), x + torch.full_like(j, 2),
    x + x.new_zeros(1)
a @ b, x @ b, x @ v, v @ b, v @ v, x @ y.mT, torch.mm(a, b), torch.bmm(x.mT, y), torch.mv(a, v), torch.outer(v, b[0]),
    j @ i.mT
F.linear(x, w(5, 4), w(5)), F.linear(v, w(5, 4)), F.linear(x, b.T, b[0]), F.bilinear(a, a + 1, w(2, 4, 4), w(2)),
    w(5, 3) @ x
torch.addmm(w(5), a, b, beta=0.5, alpha=2), torch.baddbmm(x, y, b[:, :4].expand(2, 4, 4)), torch.addmv(w(3), a, v)
torch.einsum("bij,bkj->bik", x, y), torch.einsum("...j,jk", x, b), torch.einsum("bij->jb", x), torch.tensordot(x, a, 2)
F.conv2d(image, w(6, 4, 3, 3), w(6), 2, 1), F.conv2d(image, w(6, 2, 3, 2), None, (1, 2), (0, 1), (2, 1), 2),
    F.conv2d(image[0], w(3, 4, 1, 1))
F.conv2d(image, w(8, 1, 3, 3), w(8), padding=1, groups=4), F.conv2d(image, w(3, 4, 4, 2), padding="same"),
    F.conv2d(image, image[:, :, :2, :2])
F.conv1d(line, w(5, 4, 3), w(5), 2, 2, 2), F.conv1d(line, w(4, 1, 4), padding="same", groups=4),
    F.conv3d(volume, w(3, 2, 2, 3, 3), w(3), padding=1)
F.conv_transpose2d(image, w(4, 3, 3, 3), w(3), 2, 1, 1), F.conv_transpose2d(image, w(4, 1, 2, 2), None, 2, groups=2),
    F.conv_transpose1d(line, w(4, 2, 4), w(2), 3, 1)
F.unfold(image, (2, 3), 1, 1, 2), F.unfold(image, 2, 2), F.fold(F.unfold(image, 3, 1, 1, 2), (9, 10), 3, 1, 1, 2)
F.max_pool2d(image, 2), F.max_pool2d(image, 3, 2, 1), F.max_pool2d(image, 3, 2, ceil_mode=True),
    F.max_pool2d(image, 2, 1, 0, 2), F.max_pool1d(line, 3, 2, 1)
F.avg_pool2d(image, 2), F.avg_pool2d(image, 3, 2, 1), F.avg_pool2d(image, 3, 2, 1, True, False),
    F.avg_pool2d(image, 3, 2, 1, True), F.avg_pool2d(image, 2, divisor_override=3)
F.avg_pool1d(line, 4, 3, 2), F.max_pool3d(volume, 2), F.avg_pool3d(volume, 2, 1), F.lp_pool2d(image, 2, 2)
F.adaptive_avg_pool2d(image, 1), F.adaptive_avg_pool2d(image, (3, 5)), F.adaptive_avg_pool2d(image, (4, 7)),
    F.adaptive_avg_pool1d(line, 3), F.adaptive_avg_pool3d(volume, 1)
F.adaptive_max_pool2d(image, 1), F.adaptive_max_pool2d(image, (4, 5)), F.adaptive_max_pool1d(line, 2)
F.interpolate(image, scale_factor=2), F.interpolate(image, (13, 7)), F.interpolate(image, scale_factor=1.7),
    F.interpolate(image, (6, 15), mode="nearest-exact")
F.interpolate(image, scale_factor=2, mode="bilinear"),
    F.interpolate(image, (5, 14), mode="bilinear", align_corners=True),
    F.interpolate(image, scale_factor=1.7, mode="bilinear")
F.interpolate(image, (12, 7), mode="bicubic"), F.interpolate(image, (4, 4), mode="bilinear", antialias=True),
    F.interpolate(image, (4, 5), mode="bicubic", antialias=True)
F.interpolate(line, 20), F.interpolate(line, 7, mode="linear"), F.interpolate(volume, scale_factor=2),
    F.interpolate(volume, (3, 7, 4), mode="trilinear"), F.interpolate(image, 3, mode="area")
F.grid_sample(image, x.view(2, 3, 2, 2) / 2, align_corners=False),
    F.grid_sample(image, x.view(2, 3, 2, 2) / 2, "nearest", "border", True)
F.layer_norm(x, (4,), w(4), w(4, seed=1), 0.1), F.layer_norm(x, (3, 4)), F.rms_norm(x, (4,), w(4), 0.1),
    F.rms_norm(x, (3, 4))
F.batch_norm(image, w(4), w(4) ** 2, w(4, seed=1), w(4, seed=2), eps=0.1), F.batch_norm(a, w(4), w(4) ** 2),
    F.batch_norm(line, None, None, training=True)
F.group_norm(image, 2, w(4), w(4, seed=1), 0.1), F.instance_norm(image, weight=w(4)),
    F.local_response_norm(image, 3, 0.5)
F.scaled_dot_product_attention(q, k, k * 2), F.scaled_dot_product_attention(q, k, k, is_causal=True, scale=0.7),
    F.scaled_dot_product_attention(q, k, k, w(5, 7))
F.scaled_dot_product_attention(q, k, k, q[..., :7] > 0.6),
    F.scaled_dot_product_attention(q, k[:, :2], k[:, 2:], enable_gqa=True)
F.dropout(x, 0.5, False) + 1, F.dropout2d(image, 0.5, False) + 1, F.alpha_dropout(x, 0.5) + 1, x.detach() + 1, x.clone()
(x + 1).relu_(), (x + 1).add_(y).mul_(2), (x + 1).clamp_(0, 1), (x + 1).masked_fill_(m, 0), (x + 1).transpose_(0, 1),
    (x + 1).unsqueeze_(0)
torch.fake_quantize_per_tensor_affine(x, 0.05, 3, -128, 127),
    torch.fake_quantize_per_channel_affine(x, w(3).abs() / 9, torch.zeros(3).int(), 1, -127, 127)
torch.cond(x[0, 0, 0] > 0, lambda x, y: x * y + 1, lambda x, y: (y - x).sin(), (x, y))
*torch.while_loop(lambda count, x: count < 3, lambda count, x: (count + 1, x.sin() * 2), (i[0, 0, 0].clone(), x))
*written_through_views(x), without_gradients(y)
""".replace("\n    ", " ")
    .strip()
    .splitlines()
)

LAYERS = [
    "nn.LSTM(11, 6, 2, batch_first=True, bidirectional=True)",
    "nn.LSTM(11, 6, bias=False)",
    "nn.GRU(11, 6, 2, batch_first=True, bidirectional=True)",
    "nn.RNN(11, 6)",
    "nn.RNN(11, 6, nonlinearity='relu')",
]


def case_source(case, **options):
    inputs = {name: samples for name, samples in INPUTS.items() if re.search(rf"(?<![\w.\"]){name}\b(?![=(\"])", case)}
    return pytorch_source(f"lambda {', '.join(inputs)}: ({case},)", **options, **inputs)


def assert_converts(source):
    assert_matches(convert(source, "--scheme", "float32"), source, FLOAT_DB, (XNNPACK, BUILTIN))


both_exports = pytest.mark.parametrize("decomposed", [False, True], ids=["default", "decomposed"])


@both_exports
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[:40])
def test_ops(case, decomposed):
    assert_converts(case_source(case, decomposed=decomposed))


@both_exports
@pytest.mark.parametrize("layer", LAYERS)
def test_recurrent_layers(layer, decomposed):
    assert_converts(pytorch_source(layer, decomposed=decomposed, input=INPUTS["line"]))


@both_exports
@pytest.mark.parametrize(
    "model",
    [
        "With(lambda x, cell: cell(x[:, 1], cell(x[:, 0])), nn.LSTMCell(11, 5))",
        "With(lambda x, cell: cell(x[:, 1], cell(x[:, 0])), nn.GRUCell(11, 5))",
        "With(lambda x, cell: cell(x[:, 1], cell(x[:, 0])), nn.RNNCell(11, 5))",
        "With(lambda x, layer: layer(x, x, x), nn.MultiheadAttention(11, 1, batch_first=True))",
        "With(lambda x, layer: layer(x[..., :8]), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))",
        "With(lambda x, layer: layer(x), nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 3, 2)))",
    ],
)
def test_modules(model, decomposed):
    assert_converts(pytorch_source(model, decomposed=decomposed, x=INPUTS["line"]))


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("x[m]", "torch.where"),
        ("F.dropout(x, 0.5, True)", "eval()"),
        ("F.max_pool2d(image, 2, return_indices=True)[1]", "max_pool2d_with_indices"),
        ("j & i", "bits of integers"),
        ("x.nonzero().sum()", "nonzero"),
        ("F.grid_sample(image, x.view(2, 3, 2, 2), 'bicubic', align_corners=True)", "bicubic"),
    ],
)
def test_what_cannot_be_converted_is_refused_with_its_cause(case, cause):
    assert cause in refusal(case_source(f"{case}.sum()"), "--scheme", "float32")
