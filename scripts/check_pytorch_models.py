"""Converts a model of every classifier family of torchvision, many of timm's, and Hugging Face's encoders.

Each has random weights, is saved by `torch.export`, converted in float32, run in LiteRT, and compared with PyTorch.
Run it with the Python of `scripts/pytorch.sh`. It exits with 1 if a model is wrong, or if too many are refused.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

LEAST_DECIBELS = 60
LEAST_CONVERTED_SHARE = 0.95

TORCHVISION = """
alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t mnasnet0_5
mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5
squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32 wide_resnet50_2
"""
TIMM = """
beit_base_patch16_224 botnet26t_256 cait_xxs24_224 caformer_s18 coat_lite_tiny coatnet_nano_rw_224 convit_tiny
convmixer_1024_20_ks9_p14 convnextv2_atto crossvit_tiny_240 cspresnet50 davit_tiny deit_tiny_distilled_patch16_224
dla34 dpn68 eca_nfnet_l0 edgenext_xx_small efficientformer_l1 efficientformerv2_s0 efficientvit_b0 efficientvit_m0
ese_vovnet19b_dw eva02_tiny_patch14_224 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny ghostnetv2_100 gmlp_ti16_224
halonet26t hgnetv2_b0 hiera_tiny_224 hrnet_w18_small inception_next_atto lambda_resnet26t legacy_xception levit_128s
mambaout_femto mixer_s32_224 mixnet_s mobilenetv4_conv_small mobileone_s0 mobilevit_xxs mobilevitv2_050
mvitv2_tiny nest_tiny pit_ti_224 poolformer_s12 pvt_v2_b0 rdnet_tiny repghostnet_050 repvgg_a0 repvit_m0_9
res2net50_26w_4s resnest14d resnetblur18 resnetv2_50d_gn rexnet_100 selecsls42 sequencer2d_s skresnet18 starnet_s050
tf_efficientnet_lite0 tiny_vit_5m_224 tnt_s_patch16_224 tresnet_m twins_svt_small visformer_tiny volo_d1_224
xcit_nano_12_p16_224
"""
TEXT_ENCODERS = """
albert bert convbert deberta-v2 distilbert electra eurobert mobilebert modernbert mpnet roberta roformer squeezebert
xlm-roberta
"""
LIBRARIES = {"torchvision": TORCHVISION, "timm": TIMM, "transformers": TEXT_ENCODERS}
MODELS = [f"{library}.{name}" for library, names in LIBRARIES.items() for name in names.split()]


def text_encoder(name: str) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(name, num_hidden_layers=2, vocab_size=500, pad_token_id=1)
    config.use_cache = False
    if hasattr(config, "layer_types"):
        config.layer_types = config.layer_types[:2]
    mask = torch.ones(2, 24, dtype=torch.long)
    mask[0, 17:] = 0
    return transformers.AutoModel.from_config(config), {
        "input_ids": torch.randint(2, 500, (2, 24)),
        "attention_mask": mask,
    }


def classifier(library: str, name: str) -> tuple[Any, dict[str, Any]]:
    import timm
    import torch
    import torchvision

    if library == "timm":
        model = timm.create_model(name)
        return model, {"x": torch.randn(2, *model.pretrained_cfg["input_size"])}
    side = 299 if name == "inception_v3" else 224
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    return torchvision.models.get_model(name, **options), {"x": torch.randn(2, 3, side, side)}


def enliven(model: Any, batch: dict[str, Any]) -> None:
    """A new model has zeros and faint gains that would hide a wrong layer, and batch norms that let the signal die."""
    import torch

    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-3:
                parameter.normal_(0, 0.1)
        for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
            # A norm that sees one pixel of two images would learn a variance of nearly zero.
            norm.train().momentum = 0.9
        model(**batch)
    model.eval()


def export(name: str, stem: Path, decomposed: bool) -> None:
    import torch

    torch.manual_seed(0)
    library, _, family = name.partition(".")
    model, batch = text_encoder(family) if library == "transformers" else classifier(library, family)
    enliven(model.eval(), batch)
    example = {key: value[:1].clone() for key, value in batch.items()}
    program = torch.export.export(model, (), example)
    torch.export.save(program.run_decompositions() if decomposed else program, f"{stem}.pt2")
    with torch.no_grad():
        result = model(**example)
    np.savez(f"{stem}.inputs.npz", **example)
    np.savez(f"{stem}.outputs.npz", **({"output_0": result} if torch.is_tensor(result) else result))


def lowest_decibels(model: Path, stem: Path) -> float:
    from ai_edge_litert.interpreter import Interpreter

    got = Interpreter(str(model)).get_signature_runner()(**np.load(f"{stem}.inputs.npz"))
    figures = []
    for output, wanted in np.load(f"{stem}.outputs.npz").items():
        noise = np.sum(np.square(wanted - got[output], dtype=np.float64))
        figures.append(10 * np.log10(np.sum(np.square(wanted, dtype=np.float64)) / max(noise, 1e-300)))
    return float(np.min(figures))


def check(name: str, folder: Path, decomposed: bool) -> float | None:
    """The model's lowest SQNR, or `None` if it is refused."""
    stem, converted = folder / (f"{name}.decomposed" if decomposed else name), folder / f"{os.getpid()}.tflite"
    if not Path(f"{stem}.outputs.npz").exists():
        export(name, stem, decomposed)
    binary = os.environ.get("QUANTIZE", "target/release/quantize")
    command = [binary, f"{stem}.pt2", "--scheme", "float32", "--quiet", "-o", str(converted)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 1 and "bug in quantize" not in done.stderr:
        print(f"{name:48} refused: {' '.join(done.stderr.split())[:300]}", flush=True)
        return None
    decibels = lowest_decibels(converted, stem) if done.returncode == 0 else float("nan")
    print(f"{name:48} {decibels:6.1f} dB {' '.join(done.stderr.split())[:300]}", flush=True)
    return decibels


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="such as timm.resnet18; by default all")
    parser.add_argument("--decomposed", action="store_true", help="check the exports after run_decompositions()")
    parser.add_argument("--keep", type=Path, help="a folder to keep the exports in, and to take them from")
    arguments = parser.parse_args()
    figures = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            figures.append(check(name, arguments.keep or Path(scratch), arguments.decomposed))
    converted = [figure for figure in figures if figure is not None]
    right = [figure for figure in converted if figure >= LEAST_DECIBELS]
    print(f"{len(right)} right, {len(figures) - len(converted)} refused, {len(converted) - len(right)} wrong")
    if converted:
        print(f"median {np.median(converted):.1f} dB, worst {np.min(converted):.1f} dB")
    return int(len(right) < max(len(converted), LEAST_CONVERTED_SHARE * len(figures)))


if __name__ == "__main__":
    sys.exit(main())
