"""Runs the examples of the README and each page of docs/, in order, on small stand-ins for the files they name."""

import os
import re
import shutil
import subprocess
import wave

import numpy as np
import pytest
from PIL import Image

from support import (
    BINARY,
    REPOSITORY,
    convert,
    frozen_graph,
    keras,
    onnx_graph,
    random_samples,
    run_in_mediapipe,
    run_with_pytorch,
    scratch,
    sqnr,
    tf,
    weights,
)
from support.language import copy_of, text_file

PAGES = [*REPOSITORY.glob("README.md"), *sorted(REPOSITORY.glob("docs/*.md"))]
PYTORCH_PAGE, LANGUAGE_PAGE = REPOSITORY / "docs/pytorch.md", REPOSITORY / "docs/language-models.md"
BLOCK = re.compile(r"^```(sh|python|json)\n(.*?)^```", re.MULTILINE | re.DOTALL)
OUR_PROGRAM = re.compile(r"^(cargo run --release --|target/release/quantize|quantize) ")
IMAGE = (1, None, None, 3)


def network(image):
    with tf.name_scope("stem"):
        x = tf.nn.relu(tf.nn.conv2d(image, weights(3, 3, 3, 8, scale=0.3), 4, "SAME"))
    with tf.name_scope("net/pool"):
        x = tf.reduce_mean(x, (1, 2))
    with tf.name_scope("head"):
        return tf.nn.softmax(tf.matmul(x, weights(8, 4)))


def keras_network():
    layers = keras.layers
    pixels = keras.Input(IMAGE[1:])
    x = layers.Conv2D(8, 3, 4, activation="relu")(pixels)
    backbone = keras.Model(pixels, layers.Add(name="block5_add")([x, layers.Conv2D(8, 1)(x)]), name="backbone")
    image = keras.Input(IMAGE[1:], name="image")
    return keras.Model(image, layers.Dense(4)(layers.GlobalAveragePooling2D()(backbone(image))))


def save_voice_detector(folder):
    body = """rate = Cast <to = 1> (sr)  gain = Div (usual, rate)  heard = MatMul (x, w)  scaled = Mul (heard, gain)
        sum = Add (scaled, state)  stateN = Tanh (sum)  y = Sigmoid (stateN)"""
    constants = {"w": weights(64, 4, scale=0.2), "usual": np.float32(16000)}
    detector = onnx_graph(body, constants, ("y", "stateN"), x=(1, 64), state=(1, 4), sr=(1,))
    shutil.copy(detector.path, folder / "vad.onnx")
    (folder / "recordings").mkdir()
    for index, clip in enumerate(random_samples({"x": (640,)}, count=4)["x"]):
        with wave.open(str(folder / f"recordings/{index}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(np.int16(clip * 30000).tobytes())


@pytest.fixture(scope="module")
def stand_ins():
    """A voice detector and classifiers of any size of image, with the names that the examples use, and samples."""
    folder = scratch("examples")
    (folder / "photos").mkdir(parents=True)
    (folder / "testdata").symlink_to(REPOSITORY / "testdata")
    images = random_samples({"image": (16, 16, 3)}, count=16)["image"]
    for index, image in enumerate(images):
        Image.fromarray(np.uint8(127.5 * (image + 1))).save(folder / f"photos/{index}.png")
    for name in ("samples.npz", "test.npz"):
        np.savez(folder / name, image=images)
    shutil.copytree(folder / "photos", folder / "test-photos")
    (folder / "names.txt").write_text("cat\ndog\nnewt\nemu\n")
    np.savetxt(folder / "labels.txt", np.arange(len(images)) % 4, "%d")

    frozen = frozen_graph(network, image=IMAGE)
    for name in ("frozen.pb", "mobilenet.pb", "model.pb"):
        shutil.copy(frozen.path, folder / name)
    function = tf.function(network, [tf.TensorSpec(IMAGE, name="image")], autograph=False)
    tf.saved_model.save(tf.Module(), folder / "export", dict.fromkeys(("serving_default", "classify"), function))
    for name in ("model.keras", "model.h5"):
        keras_network().save(folder / name)
    body = """planes = Transpose <perm = [0, 3, 1, 2]> (image)  features = Conv (planes, kernel)
        pooled = GlobalAveragePool (features)  y = Flatten (pooled)"""
    onnx = onnx_graph(body, {"kernel": weights(4, 3, 3, 3)}, image=images[:, None])
    shutil.copy(onnx.path, folder / "model.onnx")
    shutil.copy(convert(onnx).path, folder / "model.tflite")
    save_voice_detector(folder)
    return folder


def examples(page):
    """Each block's language and code. Of a shell block, the commands that run our program, and not those that build."""
    for language, code in BLOCK.findall(page.read_text()):
        if language != "sh":
            yield language, code
            continue
        for line in code.replace("\\\n", "").splitlines():
            if OUR_PROGRAM.match(line):
                yield language, OUR_PROGRAM.sub('"$QUANTIZE" ', line)


@pytest.mark.pytorch
def test_the_pytorch_examples_run(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "examples", symlinks=True))
    (_, export), (_, command), (_, in_memory) = examples(PYTORCH_PAGE)
    run_with_pytorch("-c", export + in_memory)
    # Its weights are random, so its outputs hardly vary.
    subprocess.run(f"{command} --allow-poor", shell=True, check=True, env=os.environ | {"QUANTIZE": str(BINARY)})


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(examples(page)) and page not in (PYTORCH_PAGE, LANGUAGE_PAGE)],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "examples", symlinks=True))
    namespace = {}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "json":
            (tmp_path / "examples/recipe.json").write_text(code)
        else:
            subprocess.run(code, shell=True, check=True, env=os.environ | {"QUANTIZE": str(BINARY)})


@pytest.mark.pytorch
def test_the_language_examples_run(tmp_path, monkeypatch):
    folder = scratch("examples")
    shutil.copytree(copy_of("llama", max_position_embeddings=1024), folder / "SmolLM2-135M-Instruct")
    shutil.copy(text_file(), folder / "text.txt")
    test_the_examples_run(LANGUAGE_PAGE, folder, tmp_path, monkeypatch)


@pytest.mark.mediapipe
def test_the_android_page_s_model_runs_in_mediapipe(stand_ins, tmp_path, monkeypatch):
    test_the_examples_run(REPOSITORY / "docs/android.md", stand_ins, tmp_path, monkeypatch)
    pixels = np.stack([Image.open(f"photos/{index}.png") for index in range(4)])
    expected = tf.nn.softmax(keras.saving.load_model("model.keras")(pixels / 127.5 - 1))
    results = run_in_mediapipe("classification", "classifier.tflite", pixels)
    assert sqnr(expected, [[scores[name] for name in ("cat", "dog", "newt", "emu")] for scores in results]) > 30
