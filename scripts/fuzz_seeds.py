"""Writes the valid files that fuzzing starts from into fuzz/seeds, and a corpus for each target. Takes the program."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx

import random_llama
import small_models

REPOSITORY = Path(__file__).resolve().parents[1]
SEEDS = REPOSITORY / "fuzz/seeds"
CLASSIFIER = """<ir_version: 10, opset_import: ["" : 21]> model (float[1, 3] x) => (float[1, 2] y)
    <float[3, 2] w = {1, -1, 0.5, 2, -2, 0.25}> { scores = MatMul (x, w)  y = Softmax (scores) }"""
LLAMA = {"model_type": "llama", "vocab_size": 8, "hidden_size": 4, "intermediate_size": 8, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8, "tie_word_embeddings": True}
CORPORA = {
    "checkpoint": "saved_model/variables/variables.index",
    "csv": "*samples.csv",
    "graph_def": "model.pb",
    "hdf5": "*.h5",
    "keras_archive": "model.keras",
    "keras_config": "unpacked/config.json",
    "labels": "*labels.*",
    "language_config": "language/config.json",
    "npy": "*samples.np?",
    "onnx": "*.onnx",
    "pt2_archive": "model.pt2",
    "pt2_program": "unpacked/*/models/model.json",
    "recipe": "*recipe.json",
    "safetensors": "language/model.safetensors",
    "statistics": "shard-0.json",
    "text_format": "model.pbtxt",
    "tflite": "*.tflite",
}


def write_samples() -> None:
    samples = np.random.default_rng(0).uniform(-1, 1, (4, 3)).astype(np.float32)
    np.save(SEEDS / "samples.npy", samples)
    np.save(SEEDS / "fortran-samples.npy", np.asfortranarray(samples.astype(">f8")))
    np.savez(SEEDS / "samples.npz", x=samples)
    np.savez_compressed(SEEDS / "compressed-samples.npz", samples.astype(np.float16))
    np.savetxt(SEEDS / "samples.csv", samples, "%.2f", ",")
    np.savetxt(SEEDS / "headed-samples.csv", np.c_[range(4), samples], "%.2f", ";", header="id;a;b;c", comments="")
    np.save(SEEDS / "labels.npy", np.array([0, 1, 1, 0]))
    (SEEDS / "labels.txt").write_text("0\n1\n1\n0\n")
    (SEEDS / "labels.csv").write_text("file,label\n" + "samples.npy,1\n" * 4)


def write_products(program: Path) -> None:
    def quantize(words: str) -> None:
        subprocess.run([program, *words.split(), "--quiet"], cwd=SEEDS, check=True)

    quantize("saved_model --scheme float32 -o traced.tflite")
    quantize("model.onnx --scheme float16 -o halved.tflite")
    with zipfile.ZipFile(SEEDS / "halved.tflite", "a", zipfile.ZIP_DEFLATED) as appended:
        appended.write(SEEDS / "labels.txt", "labels.txt")
    quantize("classifier.onnx --data samples.npy --save-recipe recipe.json -o classifier.tflite")
    for shard in range(2):
        quantize(f"calibrate classifier.onnx --data samples.npy --shard {shard}/2 -o shard-{shard}.json")
    rules = [{"op": "MatMul", "precision": "int16"}, {"name": "sc*", "range": [-1, 1]}]
    (SEEDS / "ruled-recipe.json").write_text(json.dumps({"version": 1, "input": "x=1,3", "rules": rules}))


def main() -> None:
    SEEDS.mkdir()
    small_models.write_all(SEEDS)
    for archive in ("model.keras", "model.pt2"):
        shutil.unpack_archive(SEEDS / archive, SEEDS / "unpacked", "zip")
    onnx.save(onnx.parser.parse_model(CLASSIFIER), SEEDS / "classifier.onnx")
    random_llama.write(SEEDS / "language", LLAMA)
    write_samples()
    write_products(Path(sys.argv[1]).resolve())
    for target, pattern in CORPORA.items():
        corpus = REPOSITORY / "fuzz/corpus" / target
        corpus.mkdir(parents=True)
        for path in SEEDS.glob(pattern):
            shutil.copy(path, corpus)


if __name__ == "__main__":
    main()
