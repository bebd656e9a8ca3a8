"""State that the app carries or a variable keeps, and sound."""

import json
import struct

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    MICRO,
    Source,
    assert_matches,
    convert,
    float_tflite,
    keras,
    keras_source,
    onnx_graph,
    quantize,
    random_samples,
    refusal,
    run,
    saved_model,
    scratch,
    sqnr,
    tf,
    weights,
)

FRAMES = random_samples({"x": (1, 6)}, 120)["x"]
LEAK = np.float32(0.97)
W, HEAD = weights(6, 6, scale=0.5), weights(6, 3)


def integrator(state="memory", next_state="kept"):
    """Its state grows far beyond what one frame gives."""
    body = f"""t = MatMul (x, w)  old = Mul ({state}, leak)  {next_state} = Add (old, t)
        y = MatMul ({next_state}, head)"""
    inputs = {"x": FRAMES, state: np.zeros_like(FRAMES)}
    return onnx_graph(body, {"w": W, "head": HEAD, "leak": LEAK}, ("y", next_state), **inputs)


def integrated(frames):
    state, outputs = np.zeros((1, 6), np.float32), []
    for frame in frames:
        state = state * LEAK + frame @ W
        outputs.append(state @ HEAD)
    return np.stack(outputs)


def streamed(model, frames, state="memory", next_state="kept"):
    """As an app runs it."""
    carried, outputs = np.zeros((1, 1, 6), np.float32), []
    for frame in frames:
        results = run(model, {"x": frame[None], state: carried})
        carried = results[next_state]
        outputs.append(results["y"][0])
    return np.stack(outputs)


@pytest.mark.parametrize("io", ["float32", "int8"])
def test_declared_state_is_carried_and_the_figure_is_that_of_the_stream(io):
    flags = "--state", "memory=kept", "--scheme", "int8", "--io", io, "--json"
    model = convert(integrator(), *flags, data={"x": FRAMES})
    real, report = sqnr(integrated(FRAMES), streamed(model, FRAMES)), json.loads(model.stdout)
    assert real > 20
    assert abs(report["outputs"][0]["sqnr"] - real) < 3
    assert report["source"]["states"] == [{"shape": [1, 6], "input": "memory", "output": "kept"}]
    if io == "int8":
        going_in, coming_out = model.inputs["memory"], model.outputs["kept"]
        assert (going_in.scales, going_in.zero_points) == (coming_out.scales, coming_out.zero_points)


def test_each_file_is_a_stream_that_starts_from_zeros():
    folder, out = scratch("streams"), scratch("out.npz")
    folder.mkdir()
    np.save(folder / "a.npy", FRAMES[:50])
    np.save(folder / "b.npy", FRAMES[50:])
    quantize("run", integrator().path, "--data", folder, "--state", "memory=kept", "-o", out)
    assert sqnr(np.concatenate([integrated(FRAMES[:50]), integrated(FRAMES[50:])])[:, 0], np.load(out)["y"]) > FLOAT_DB


def test_files_of_one_frame_each_are_no_stream():
    folder = scratch("frames")
    folder.mkdir()
    for number, frame in enumerate(FRAMES[:20]):
        np.save(folder / f"{number:02}.npy", frame)
    assert "each file of samples holds one frame" in refusal(integrator(), "--state", "memory=kept", data=folder)


def test_states_of_zeros_are_carried_where_the_names_pair_them():
    model = convert(integrator("h", "next_h"))
    assert "--state h=next_h" in model.stderr
    assert sqnr(integrated(FRAMES), streamed(model, FRAMES, "h", "next_h")) > 20


def test_states_of_zeros_are_refused_where_nothing_pairs_them():
    assert "--state memory=kept" in refusal(integrator())


def test_a_layer_s_own_states_are_paired_in_its_order():
    x, h, c = (keras.Input(shape, batch_size=1, name=name) for name, shape in [("x", (1, 6)), ("a", (8,)), ("b", (8,))])
    model = keras.Model([x, h, c], keras.layers.LSTM(8, return_state=True, name="cell")(x, initial_state=[h, c]))
    zeros = np.zeros((120, 1, 8), np.float32)
    model.save(path := scratch("model.keras"))
    said = convert(path, data={"x": FRAMES[:, None], "a": zeros, "b": zeros}).stderr
    assert "--state a=cell_1 --state b=cell_2" in said


@pytest.mark.parametrize(
    ("state", "cause"),
    [("kept=memory", "no such input"), ("memory=z", "no such output"), ("memory=y", "feeds float32[1, 3]")],
)
def test_a_state_must_join_an_output_to_an_input_like_it(state, cause):
    assert cause in refusal(integrator(), "--state", state)


def ring_buffer():
    past = tf.Variable(weights(1, 18, seed=3, scale=0.3))

    def step(x):
        window = tf.concat([past, x], 1)
        past.assign(window[:, 6:])
        return tf.nn.relu(window @ weights(24, 8, scale=0.3)) @ weights(8, 3)

    return saved_model(step, [past], x=FRAMES)


@pytest.mark.parametrize("flags", ["", "--io int8", "--io uint8", "--scheme int16x8", "--scheme dynamic"])
def test_a_variable_starts_from_its_saved_value_and_is_kept(flags):
    source = ring_buffer()
    model = convert(source, *flags.split())
    assert list(model.inputs) == ["x"]
    assert_matches(model, source, 30)


def test_a_variable_is_kept_on_a_microcontroller():
    source = ring_buffer()
    model = convert(source, "--target", "micro", "--io", "int8")
    assert model.only("READ_VARIABLE").outputs[0].type == "int8"
    assert "MicroResourceVariables::Create(allocator, 1)" in model.stdout
    assert_matches(model, source, 30, [MICRO])


def test_the_variables_of_a_tflite_are_read():
    source = ring_buffer()
    path = scratch("model.tflite")
    path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(source.path)).convert())
    model = convert(path, "--scheme", "float32", data=source.data)
    ((given, _),), ((result, _),) = model.inputs.items(), model.outputs.items()
    assert_matches(model, Source(path, {given: FRAMES}, {result: source.expected["y"]}), FLOAT_DB)


def test_a_stateful_layer_with_a_batch_keeps_a_state_for_each_row():
    x = keras.Input((2, 6), batch_size=3, name="x")
    source = keras_source(keras.Model(x, keras.layers.LSTM(4, stateful=True, name="y")(x)))
    assert_matches(convert(source, "--scheme", "float32"), source, 80)


SOUND = (np.sin(np.arange(1024) * np.linspace(0.05, 2, 8)[:, None, None]) * 0.5 + weights(8, 1, 1024) / 50).astype("f")
MEL = np.abs(weights(129, 20))
SPECTRA = {
    "spectrogram": lambda x: tf.abs(tf.signal.stft(x, 200, 100, 256)),
    "odd length": lambda x: tf.abs(tf.signal.stft(x, 75, 50, 75)),
    "mfcc": lambda x: tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(tf.abs(tf.signal.stft(x, 256, 128)) @ MEL)),
    "inverse": lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 256, 128) * (MEL[:, 0] + 0.5j), 256, 128),
    "odd inverse": lambda x: tf.signal.irfft(tf.signal.rfft(x, [75]) * tf.complex(MEL[:38, 0], MEL[:38, 1]), [75]),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_spectra_use_the_builtin_where_the_target_has_it(name):
    source = saved_model(SPECTRA[name], x=SOUND)
    model = convert(source, "--scheme", "float32")
    assert ("RFFT2D" in model.ops) == ("odd" not in name)
    assert_matches(model, source, 80)
    for_micro = convert(source, "--scheme", "float32", "--target", "micro")
    assert "RFFT2D" not in for_micro.ops
    assert_matches(for_micro, source, 80, [MICRO])


def test_the_spectrogram_of_a_tflite_is_read():
    source = float_tflite(SPECTRA["spectrogram"], x=SOUND)
    assert_matches(convert(source, "--scheme", "float32"), source, 80)


def wav(path, channels, bits=16, rate=16000, is_float=False):
    """`channels` are rows of numbers from -1 to 1."""
    instants = np.transpose(channels)
    if is_float:
        data = instants.astype("<f4").tobytes()
    elif bits == 8:
        data = np.rint(instants * 128 + 128).astype(np.uint8).tobytes()
    else:
        levels = np.ascontiguousarray(np.rint(instants * 2.0 ** (bits - 1)), "<i8")
        data = levels.view(np.uint8).reshape(-1, 8)[:, : bits // 8].tobytes()
    align = len(channels) * bits // 8
    form = struct.pack("<HHIIHH", 3 if is_float else 1, len(channels), rate, rate * align, align, bits)
    chunks = b"WAVE" + b"fmt " + struct.pack("<I", 16) + form + b"data" + struct.pack("<I", len(data)) + data
    path.write_bytes(b"RIFF" + struct.pack("<I", len(chunks)) + chunks)


def heard(folder, length=64):
    """The samples that a folder gives, and what was said of them."""
    out, echo = scratch("out.npz"), onnx_graph("y = Neg (x)", x=(1, length))
    said = quantize("run", echo.path, "--data", folder, "-o", out).stderr
    return -np.load(out)["y"], said


@pytest.fixture
def folder():
    path = scratch("clips")
    path.mkdir()
    return path


TONE = np.rint(np.sin(np.arange(200)) * 100) / 128


@pytest.mark.parametrize(("bits", "is_float"), [(8, False), (16, False), (24, False), (32, False), (32, True)])
def test_every_depth_gives_the_same_windows_and_channels_are_averaged(folder, bits, is_float):
    wav(folder / "a.wav", [TONE], bits, is_float=is_float)
    wav(folder / "b.WAV", [TONE[:64], np.zeros(64)], bits, is_float=is_float)
    samples, said = heard(folder)
    np.testing.assert_array_equal(samples, [*TONE[:192].reshape(3, 64), TONE[:64] / 2])
    assert "1 clip with more gave one sample for each whole window" in said


def test_a_short_clip_ends_in_silence(folder):
    wav(folder / "a.wav", [TONE[:40]])
    np.save(folder / "labels.npy", [3])
    samples, said = heard(folder)
    np.testing.assert_array_equal(samples, [np.pad(TONE[:40], (0, 24))])
    assert "silence added at the end" in said


def test_clips_of_several_rates_or_cut_short_are_refused(folder):
    echo = onnx_graph("y = Neg (x)", x=(1, 64))
    wav(folder / "a.wav", [TONE])
    wav(folder / "b.wav", [TONE], rate=44100)
    assert "b.wav has 44100 Hz" in refusal(echo, data=folder)
    (folder / "b.wav").write_bytes((folder / "a.wav").read_bytes()[:100])
    assert "shorter than its header says" in refusal(echo, data=folder)


def test_a_model_of_features_takes_no_sound(folder):
    wav(folder / "a.wav", [TONE])
    assert "is a sound, but input x has shape [1, 8, 8]" in refusal(onnx_graph("y = Neg (x)", x=(1, 8, 8)), data=folder)


def test_24_bits_in_32_an_odd_chunk_and_an_unknown_size_are_read(folder):
    data = np.rint(TONE[:64] * 2**31).astype("<i4").tobytes()
    pcm = bytes.fromhex("0100000000001000800000aa00389b71")
    form = struct.pack("<HHIIHHHHI", 0xFFFE, 1, 16000, 64000, 4, 32, 22, 24, 4) + pcm
    head = b"WAVEfmt " + struct.pack("<I", len(form)) + form + b"note" + struct.pack("<I", 3) + b"abc\0data"
    for name, size in [("known.wav", len(data)), ("piped.wav", 2**32 - 1)]:
        whole = min(len(head) + 4 + size, 2**32 - 1)
        (folder / name).write_bytes(b"RIFF" + struct.pack("<I", whole) + head + struct.pack("<I", size) + data)
    np.testing.assert_array_equal(heard(folder)[0], [TONE[:64]] * 2)
