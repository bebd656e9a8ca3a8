"""`litert_torch_peer.py STEP SOURCE SAMPLES OUTPUT`, in the Python that has litert-torch. Samples have channels last.

`export` saves timm's DeiT-tiny as SOURCE, and its results as OUTPUT. `dynamic` and `int8` convert SOURCE.
"""

import sys
from pathlib import Path

import numpy as np
import torch


def export(source: Path, samples: np.ndarray, output: Path) -> None:
    import timm

    model = timm.create_model("deit_tiny_patch16_224.fb_in1k", pretrained=True).eval()
    images = torch.from_numpy(samples).permute(0, 3, 1, 2).contiguous()
    torch.export.save(torch.export.export(model, (images[:1].clone(),)), source)
    with torch.no_grad():
        np.save(output, model(images).numpy())


def convert(scheme: str, source: Path, samples: np.ndarray, output: Path) -> None:
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    model = litert_torch.to_channel_last_io(torch.export.load(source).module(), args=[0])
    litert_torch.convert(model, (torch.from_numpy(samples[:1]),)).export(str(output))
    tool = quantizer.Quantizer(str(output), recipe.static_wi8_ai8() if scheme == "int8" else recipe.dynamic_wi8_afp32())
    feeds = {"serving_default": [{"args_0": sample[None]} for sample in samples]}
    output.write_bytes(bytes(tool.quantize(tool.calibrate(feeds) if tool.need_calibration else None).quantized_model))


if __name__ == "__main__":
    step, source, samples, output = sys.argv[1:]
    if step == "export":
        export(Path(source), np.load(samples), Path(output))
    else:
        convert(step, Path(source), np.load(samples), Path(output))
