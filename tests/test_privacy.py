"""What a converted model and its report tell of their author, and of their source."""

import json

import onnx
import pytest

from support import convert, onnx_graph, quantize, refusal, scratch, weights

STACKS = {
    "/home/ada/merger/train.py": "/home/ada/merger/models/net.py",
    r"C:\Users\ada\merger\train.py": r"C:\Users\ada\merger\models\net.py",
}


def traced(source, caller):
    model = onnx.load(source.path)
    stack = f'File "{caller}", line 3, in main\nFile "{STACKS[caller]}", line 41, in forward'
    model.graph.node[-1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=stack)
    onnx.save(model, path := scratch("model.onnx"))
    return path


@pytest.mark.parametrize("caller", STACKS)
def test_files_keep_the_line_and_lose_the_folders(caller):
    source, report = onnx_graph("y = MatMul (x, w)", {"w": weights(8, 4)}, x=(1, 8)), scratch("report.html")
    model = convert(traced(source, caller), "--report", report, "--json", data=source.data)
    assert b"models/net.py" in model.bytes
    assert "models/net.py:41" in report.read_text()
    for shipped in (model.bytes, report.read_bytes(), model.stdout.encode()):
        assert b"merger" not in shipped
    assert str(source.path.parents[1]) not in report.read_text()


def test_an_error_keeps_the_whole_path():
    caller = next(iter(STACKS))
    assert f"{STACKS[caller]}:41" in refusal(traced(onnx_graph("y = Det (x)", x=(3, 3)), caller))


@pytest.mark.parametrize("flags", [(), ("--strip-traces",)])
def test_every_tensor_has_a_name_of_its_own(flags):
    body = "t = Conv (x, w)  u = Transpose (t)  v = Softmax <axis = 1> (u)  y = Reshape (v, shape)  z = Identity (y)"
    source = onnx_graph(body, {"w": weights(4, 3, 1, 1), "shape": [1, -1]}, ["y", "z"], x=(1, 3, 4, 5))
    names = [tensor.name for tensor in convert(source, *flags).tensors]
    assert all(names) and len(set(names)) == len(names)


def test_a_sources_size_counts_its_external_data():
    source, path = onnx_graph("y = MatMul (x, w)", {"w": weights(64, 64)}, x=(1, 64)), scratch("model.onnx")
    onnx.save(onnx.load(source.path), path, save_as_external_data=True, location="weights.bin")
    size = sum(file.stat().st_size for file in path.parent.iterdir())
    assert json.loads(quantize("inspect", path, "--json").stdout)["bytes"] == size
