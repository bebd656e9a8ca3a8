"""Writes testdata/pytorch/RELEASE.pt2 with the PyTorch that runs it, and beside it samples and its outputs.

The model has few weights and many kinds of op, so that most of its bytes are structure.
"""

import io
import re
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

FOLDER = Path(__file__).resolve().parents[1] / "testdata/pytorch"


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU6(inplace=True))
        self.up = nn.ConvTranspose2d(4, 4, 2, 2)
        self.norm, self.gru = nn.LayerNorm(4), nn.GRU(4, 4, batch_first=True)
        self.gain = nn.Parameter(torch.randn(4, dtype=torch.bfloat16))
        self.register_buffer("mix", torch.randn(20)[4:].view(4, 4).t())

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x = self.stem(x)
        large = F.interpolate(x, scale_factor=2, mode="bilinear") + self.up(x)
        tokens = self.norm(F.max_pool2d(large, 4).flatten(2).transpose(1, 2)) * self.gain.float()
        tokens[:, 0, 1:3] += 1
        tokens = F.scaled_dot_product_attention(tokens, tokens @ self.mix, tokens, is_causal=True)
        last = self.gru(tokens)[0][:, -1]
        last = torch.cond(last.sum() > 0, lambda y: y * 2, lambda y: y.sin(), (last,))
        return {"y": last.softmax(-1), "map": large}


def main() -> None:
    torch.manual_seed(0)
    stem, model = FOLDER / ".".join(torch.__version__.split(".")[:2]), Network().eval()
    samples, saved = torch.rand(8, 1, 3, 8, 8) * 2 - 1, io.BytesIO()
    torch.export.save(torch.export.export(model, (samples[0].clone(),)), saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(f"{stem}.pt2", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            content = old.read(name)
            if name.endswith(".json"):  # Stack traces hold this machine's folders.
                content = re.sub(rb'(?<=File \\")/[^"]*/(?=torch/|scripts/)', b"", content)
            new.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    with torch.no_grad():
        results = [model(sample) for sample in samples]
    outputs = {name: torch.stack([result[name] for result in results]).numpy() for name in results[0]}
    np.savez(f"{stem}.npz", allow_pickle=False, x=samples.numpy(), **outputs)


if __name__ == "__main__":
    main()
