"""The trained text encoder all-MiniLM-L6-v2 from Hugging Face, rebuilt as a SavedModel so that every tool reads it."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS, LAYERS, HEADS, WIDTH = 64, 6, 12, 384
START, END = 101, 102


def passages(count: int, unseen: bool) -> np.ndarray:
    """Runs of tokens from Python's own help texts. They fill the input, so no attention mask is needed."""
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).compile()
    lines = dict.fromkeys(line.strip() for name in sorted(topics) for line in topics[name].splitlines())
    prose = " ".join(line for line in lines if line[:1].isalpha())
    encoding = tokenizer.encode(prose, add_special_tokens=False, padding=None, truncation=None)
    tokens = np.array_split(np.array(encoding.ids), 2)[int(unseen)]
    starts = np.random.default_rng(0).integers(0, len(tokens) - TOKENS, count)
    return np.array([[START, *tokens[start : start + TOKENS - 2], END] for start in starts], np.int32)


def save(path: Path) -> None:
    weights = load_file(hf_hub_download(NAME, "model.safetensors"))

    def dense(x: tf.Tensor, name: str) -> tf.Tensor:
        return tf.nn.bias_add(tf.matmul(x, weights[f"{name}.weight"].T), weights[f"{name}.bias"])

    def norm(x: tf.Tensor, name: str) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        scaled = (x - mean) * tf.math.rsqrt(variance + 1e-12)
        return scaled * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def attend(x: tf.Tensor, name: str) -> tf.Tensor:
        query, key, value = (
            tf.transpose(tf.reshape(dense(x, f"{name}.{part}"), (TOKENS, HEADS, -1)), (1, 0, 2))
            for part in ("query", "key", "value")
        )
        shares = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) * (WIDTH / HEADS) ** -0.5)
        return tf.reshape(tf.transpose(tf.matmul(shares, value), (1, 0, 2)), (TOKENS, WIDTH))

    @tf.function(input_signature=[tf.TensorSpec((1, TOKENS), tf.int32, "tokens")], autograph=False)
    def encode(tokens: tf.Tensor) -> tf.Tensor:
        words, places, kinds = (
            weights[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
        )
        x = norm(tf.gather(words, tf.reshape(tokens, [TOKENS])) + (places[:TOKENS] + kinds[0]), "embeddings")
        for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
            context = attend(x, f"{layer}.attention.self")
            x = norm(x + dense(context, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
            hidden = tf.nn.gelu(dense(x, f"{layer}.intermediate.dense"))
            x = norm(x + dense(hidden, f"{layer}.output.dense"), f"{layer}.output")
        return tf.reshape(x, (1, TOKENS, WIDTH))

    tf.saved_model.save(tf.Module(), str(path), encode)
