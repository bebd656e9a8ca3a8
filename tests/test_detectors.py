"""Suppression, an SSD's post-processing, custom ops, and lengths that a model decides as it runs."""

import json

import flatbuffers
import numpy as np
import pytest

from support import (
    BUILTIN,
    FLOAT_DB,
    LITERT,
    MICRO,
    XNNPACK,
    Tflite,
    assert_close,
    assert_matches,
    call,
    convert,
    float_tflite,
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
from support.detectors import SIDE, ssd

FLOAT = ("--scheme", "float32")
IMAGES = random_samples({"image": (1, SIDE, SIDE, 3)}, count=64)


def boxes(*shape, count=8):
    corners = np.random.default_rng(0).uniform(0, 0.7, (count, *shape, 2))
    return np.float32(np.concatenate([corners, corners + 0.3], -1))


def scores(*shape, count=8):
    """Some samples have hardly a good one."""
    return np.float32([np.random.default_rng(seed).uniform(0, 1 - seed / 10, shape) for seed in range(count)])


def one_by_one(samples):
    return [dict(zip(samples, row, strict=True)) for row in zip(*samples.values(), strict=True)]


def detections(model, kernels=XNNPACK):
    """Boxes, classes, scores and their number, with zeros after the last."""
    model = model if isinstance(model, Tflite) else Tflite(model)
    results = run(model, {next(iter(model.inputs)): IMAGES["image"]}, kernels)
    *rows, count = (results[tensor.name] for tensor in model.operators[-1].outputs)
    is_found = np.arange(rows[1].shape[-1]) < count[..., None]
    return np.where(is_found[..., None], rows[0], 0), *(np.where(is_found, it, 0) for it in rows[1:]), count


@pytest.mark.parametrize("is_by_class", [False, True])
def test_an_ssd_keeps_its_post_processing(is_by_class):
    folder, file = ssd(is_by_class)
    expected = detections(file)
    for source in (folder, file):
        for actual, wanted in zip(detections(convert(source, *FLOAT)), expected, strict=True):
            assert sqnr(wanted, actual) > FLOAT_DB
        model = convert(source, "--io", "uint8", "--json", data={"arr_0": IMAGES["image"]})
        assert {tensor.type for tensor in model.outputs.values()} == {"float32"}
        assert not json.loads(model.stdout)["process"]["raised"]
        assert sqnr(expected[2], detections(model)[2]) > 25
    assert sqnr(expected[2], detections(convert(folder, "--target", "micro", data=IMAGES), MICRO)[2]) > 25

    ours, data = scratch("ours.npz"), scratch("images.npy")
    np.save(data, IMAGES["image"])
    quantize("run", folder, "--data", data, "-o", ours)
    for name, wanted in zip(("boxes", "classes", "scores"), expected, strict=False):
        assert sqnr(wanted[:, 0], np.load(ours)[name]) > FLOAT_DB


@pytest.mark.parametrize(("classes", "is_centred"), [(1, 0), (3, 0), (2, 1)])
def test_onnx_suppression_gives_as_many_rows_as_survive(classes, is_centred):
    import onnxruntime

    body = f"""picks = NonMaxSuppression <center_point_box = {is_centred}> (boxes, scores, most, overlap, least)
        rows = Gather <axis = 1> (picks, two)  y = Gather <axis = 1> (boxes, rows)"""
    constants = {"most": [6], "overlap": np.float32([0.3]), "least": np.float32([0.45]), "two": np.int64(2)}
    samples = {"boxes": boxes(1, 12), "scores": scores(1, classes, 12)}
    source = onnx_graph(body, constants, ("picks", "y"), **{name: rows[:1] for name, rows in samples.items()})
    session, model = onnxruntime.InferenceSession(source.path), convert(source, *FLOAT, data=samples)
    expected = [dict(zip(("picks", "y"), session.run(None, sample), strict=True)) for sample in one_by_one(samples)]
    assert {len(it["picks"]) for it in expected} > {0} and "decides lengths" in model.stderr
    for kernels in LITERT:
        for actual, wanted in zip(call(model, one_by_one(samples), kernels=kernels), expected, strict=True):
            assert_close(actual, wanted, FLOAT_DB)
    assert "LiteRT" in quantize("run", source.path, "--data", source.data, "-o", scratch("y.npz"), status=1).stderr


def test_tensorflow_suppression():
    def padded(boxes, scores):
        places, count = tf.raw_ops.NonMaxSuppressionV4(
            boxes=boxes,
            scores=scores,
            max_output_size=5,
            iou_threshold=0.3,
            score_threshold=0.4,
            pad_to_max_output_size=True,
        )
        return {"places": places, "count": count}

    def by_class(boxes, scores):
        return tf.image.combined_non_max_suppression(boxes, scores, 3, 7, 0.3, 0.4)._asdict()

    for source in (
        saved_model(padded, boxes=boxes(12), scores=scores(12)),
        saved_model(by_class, boxes=boxes(2, 12, 1), scores=scores(2, 12, 3)),
    ):
        assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


def test_a_mask_selects_as_many_rows_as_it_has_truths():
    def best(boxes, scores):
        good = tf.boolean_mask(boxes, scores > 0.5)
        kept = tf.image.non_max_suppression(boxes, scores, 5, 0.3, 0.4)
        return {"good": good, "kept": tf.gather(boxes, kept)}

    samples = {"boxes": boxes(12), "scores": scores(12)}
    model = convert(saved_model(best, **{name: rows[:1] for name, rows in samples.items()}), *FLOAT)
    for sample, actual in zip(one_by_one(samples), call(model, one_by_one(samples)), strict=True):
        assert_close(actual, {name: rows.numpy() for name, rows in best(**sample).items()}, FLOAT_DB)


@pytest.mark.parametrize("classes", [1, 2])
def test_onnx_suppression_follows_a_mask(classes):
    import onnxruntime

    body = """best = ReduceMax <keepdims = 0> (scores, leading)  good = Greater (best, least)  found = NonZero (good)
        at = Reshape (found, flat)  b = Gather <axis = 1> (boxes, at)  s = Gather <axis = 2> (scores, at)
        y = NonMaxSuppression (b, s, most, overlap)"""
    constants = {"most": [2**62], "overlap": np.float32([0.3]), "least": np.float32(0.3)}
    samples = {"boxes": boxes(1, 12), "scores": scores(1, classes, 12)}
    first = {name: rows[:1] for name, rows in samples.items()}
    source = onnx_graph(body, constants | {"leading": [0, 1], "flat": [-1]}, **first)
    session, model = onnxruntime.InferenceSession(source.path), convert(source, *FLOAT, data=samples)
    for sample, actual in zip(one_by_one(samples), call(model, one_by_one(samples)), strict=True):
        assert_close(actual, {"y": session.run(None, sample)[0]}, FLOAT_DB)


def assignment(function):
    body = f"""mask = Greater (x, limit)  found = NonZero (mask)  places = Transpose (found)
        rows = GatherND (x, places)  {function}  y = ScatterND (x, places, new)"""
    return onnx_graph(body, {"limit": np.float32(0.7)}, x=(2, 3))


def test_an_assignment_under_a_mask_holds_where_nothing_is_selected():
    source = assignment("new = Log (rows)")
    assert {bool((sample > 0.7).any()) for sample in source.samples["x"]} == {False, True}
    assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


def test_selected_rows_that_depend_on_each_other_are_refused():
    assert "where(mask, f(x), y)" in refusal(assignment("total = ReduceSum (rows)  new = Div (rows, total)"), *FLOAT)


def test_a_custom_op_passes_through_with_float_edges():
    source = float_tflite(lambda x: tf.sin(x @ weights(8, 6)) @ weights(6, 4), x=(1, 8))
    original = Tflite(source.path)
    operator = original.raw.subgraphs[0].operators[original.ops.index("SIN")]
    code = original.raw.operatorCodes[operator.opcodeIndex]
    code.builtinCode, code.deprecatedBuiltinCode, code.customCode, code.version = 32, 32, "Wobble", 3
    operator.customOptions = np.uint8([1, 2, 3])
    builder, path = flatbuffers.Builder(), scratch("custom.tflite")
    builder.Finish(original.raw.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())

    model = convert(path, data=source.ample_data)
    custom = model.only("CUSTOM")
    assert "custom ops" in model.stderr and custom.version == 3
    assert {tensor.type for tensor in custom.inputs + custom.outputs} == {"float32"}
    assert model.operators[1].inputs[0].type == "int8"
    operator = model.raw.subgraphs[0].operators[model.ops.index("CUSTOM")]
    code = model.raw.operatorCodes[operator.opcodeIndex]
    assert (code.customCode, list(operator.customOptions)) == (b"Wobble", [1, 2, 3])

    # With the kernel that it stood for, it is the source again.
    code.builtinCode, code.deprecatedBuiltinCode, code.customCode, code.version = 66, 66, None, 1
    builder = flatbuffers.Builder()
    builder.Finish(model.raw.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    assert_matches(path, source, 25, [BUILTIN])
