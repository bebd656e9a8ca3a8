"""A Llama of any size with random weights, written without PyTorch and one tensor at a time."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np


def write(folder: Path, config: dict[str, Any]) -> int:
    """Writes `config`, whose embeddings are tied, and weights of bfloat16. Returns their bytes."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shapes, listed, end = tensor_shapes(config), {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        listed[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header, random = json.dumps(listed).encode(), np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for shape in shapes.values():
            values = 0.02 * random.standard_normal(shape, np.float32) + np.float32(len(shape) == 1)
            file.write(values.view(np.uint16)[..., 1::2].tobytes())
    return end


def tensor_shapes(config: dict[str, Any]) -> dict[str, list[int]]:
    width, neurons = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    of_block = {f"self_attn.{part}_proj": [keys if part in "kv" else width, width] for part in "qkvo"}
    of_block |= {"mlp.gate_proj": [neurons, width], "mlp.up_proj": [neurons, width], "mlp.down_proj": [width, neurons]}
    of_block |= {"input_layernorm": [width], "post_attention_layernorm": [width]}
    of_blocks = {f"layers.{n}.{part}": of_block[part] for n in range(config["num_hidden_layers"]) for part in of_block}
    return {"embed_tokens": [config["vocab_size"], width], "norm": [width]} | of_blocks
