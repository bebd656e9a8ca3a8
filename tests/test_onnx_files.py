"""The structure of ONNX files: external data, functions, control flow, traces, cuts and damage."""

import hashlib

import numpy as np
import onnx
import pytest

from support import (
    FLOAT_DB,
    assert_matches,
    convert,
    onnx_graph,
    onnx_source,
    quantize,
    random_samples,
    refusal,
    scratch,
    weights,
)

FLOAT = ("--scheme", "float32")
HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>'
FUNCTION = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'


def parsed(body, functions=""):
    return onnx.parser.parse_model(f"{HEADER} model (float[2, 4] x) => (float[?, ?] y) {{ {body} }} {functions}")


def saved(model):
    path = scratch("model.onnx")
    path.write_bytes(model.SerializeToString())
    return path


def check(model):
    source = onnx_source(model, random_samples({"x": (2, 4)}))
    assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


@pytest.fixture(scope="module")
def dense():
    body = "product = MatMul (x, w)  sum = Add (product, b)  y = Tanh (sum)"
    return onnx_graph(body, {"w": weights(4, 3), "b": weights(3)}, x=(None, 4))


@pytest.fixture
def external(dense):
    path = scratch("model.onnx")
    onnx.save(onnx.load(dense.path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def with_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data if entry.key == key):
        entry.value = str(value)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_is_read(dense, external):
    assert_matches(convert(external, *FLOAT), dense, FLOAT_DB)


def test_external_data_may_be_linked_within_the_folder(dense, external):
    external.with_name("link.bin").symlink_to("weights.bin")
    assert_matches(convert(with_entry(external, "location", "link.bin"), *FLOAT), dense, FLOAT_DB)


def test_a_model_and_its_data_may_be_links_into_one_store(dense, external):
    snapshot = scratch("model.onnx")
    for name, blob in {"model.onnx": "1f", "weights.bin": "2e"}.items():
        snapshot.with_name(name).symlink_to(external.with_name(name).rename(external.with_name(blob)))
    assert_matches(convert(snapshot, *FLOAT), dense, FLOAT_DB)


def linked(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def moved(path, to):
    to.parent.mkdir(parents=True, exist_ok=True)
    return path.rename(to)


def test_external_data_is_found_through_links_to_the_model(dense, external):
    latest = linked(scratch("latest.onnx"), linked(scratch("stable.onnx"), external))
    assert_matches(convert(latest, *FLOAT), dense, FLOAT_DB)
    assert "overwrite" in quantize(latest, *FLOAT, "-o", external.with_name("weights.bin"), status=1).stderr


def test_a_model_and_its_data_may_be_links_into_the_folders_of_a_cache(dense, external):
    project = external.parent
    for name, stored in {"model.onnx": "cache/aa/1", "weights.bin": "cache/bb/2"}.items():
        moved(project / name, project / stored)
        linked(project / "models" / name, f"../{stored}")
    latest = linked(scratch("latest.onnx"), project / "models/model.onnx")
    for path in (project / "models/model.onnx", latest):
        assert_matches(convert(path, *FLOAT), dense, FLOAT_DB)


def test_data_alone_may_be_a_link_to_a_file_that_is_named_by_its_digest(dense, external):
    data = external.with_name("weights.bin")
    linked(data, moved(data, scratch(hashlib.sha256(data.read_bytes()).hexdigest())))
    assert_matches(convert(external, *FLOAT), dense, FLOAT_DB)


def test_a_link_to_the_model_does_not_open_the_folders_around_it(external):
    home = external.parent
    model = linked(home / "download/sub/model.onnx", moved(external, home / "download/real.onnx"))
    linked(model.with_name("weights.bin"), moved(home / "weights.bin", home / "private/notes"))
    assert "outside the model's folder" in refusal(model, *FLOAT)


def test_other_data_of_the_same_name_beside_a_link_is_not_taken(dense, external):
    latest, content = linked(scratch("latest.onnx"), external), external.with_name("weights.bin").read_bytes()
    latest.with_name("weights.bin").write_bytes(content[::-1])
    assert "two different files" in refusal(latest, *FLOAT)
    latest.with_name("weights.bin").write_bytes(content)
    assert_matches(convert(latest, *FLOAT), dense, FLOAT_DB)


def test_external_data_is_never_overwritten(external):
    data = external.with_name("weights.bin")
    before = data.read_bytes()
    assert "overwrite" in quantize(external, *FLOAT, "-o", data, status=1).stderr
    assert data.read_bytes() == before


@pytest.mark.parametrize("way", ["absolute", "parent", "linked file", "linked folder"])
def test_external_data_outside_the_folder_is_refused(external, way):
    outside = external.with_name("weights.bin").rename(scratch("weights.bin"))
    external.with_name("file").symlink_to(outside)
    external.with_name("folder").symlink_to(outside.parent)
    location = {
        "absolute": outside,
        "parent": f"../{outside.parent.name}/weights.bin",
        "linked file": "file",
        "linked folder": "folder/weights.bin",
    }[way]
    assert "outside the model's folder" in refusal(with_entry(external, "location", location), *FLOAT)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "gone.bin", "copy gone.bin into the model's folder"),
        ("offset", 2**64 - 1, "truncated"),
        ("offset", -4, "offset -4"),
        ("length", 4, "needs 48 bytes"),
    ],
)
def test_damaged_external_data_is_named(external, key, value, message):
    assert message in refusal(with_entry(external, key, value), *FLOAT)


def test_functions_nest_and_pass_their_attributes_on():
    functions = f"""
        {FUNCTION} outer <slope> (a) => (b) {{
            t = local.inner <alpha: float = @slope> (a)  u = local.inner (a)  b = Mul (t, u) }}
        {FUNCTION} inner <alpha: float = 0.5> (a) => (b) {{ b = LeakyRelu <alpha: float = @alpha> (a) }}"""
    check(parsed("a = local.outer <slope = 0.3> (x)  t = Neg (a)  y = local.outer <slope = 2.0> (t)", functions))


def test_a_recursive_function_is_refused():
    model = parsed("y = local.again (x)", f"{FUNCTION} again (a) => (b) {{ b = local.again (a) }}")
    assert "recurse" in refusal(saved(model), *FLOAT)


def test_functions_that_expand_exponentially_are_refused():
    def level(n):
        return f"{FUNCTION} f{n} (a) => (b) {{ t = local.f{n + 1} (a)  b = local.f{n + 1} (t) }}"

    functions = "".join(map(level, range(30))) + f"{FUNCTION} f30 (a) => (b) {{ b = Identity (a) }}"
    assert "expand to more than" in refusal(saved(parsed("y = local.f0 (x)", functions)), *FLOAT)


BRANCHES = """y = If (condition) <then_branch = yes () => (float[2, 4] a) { a = Tanh (x) },
    else_branch = no () => (float[2, 4] b) { b = Exp (x) }>"""


@pytest.mark.parametrize("size", [8, 9])
def test_a_branch_on_a_shape_is_chosen(size):
    check(parsed(f"n = Size (x)  m = Constant <value_int = {size}> ()  condition = Equal (n, m)  {BRANCHES}"))


def loop(trips, condition):
    return parsed(f"""
        trips = Constant <value_int = {trips}> ()  two = Constant <value_int = 2> ()  start = Cast <to = 9> (two)
        last, rows = Loop (trips, start, x) <body = step (int64 i, bool on, float[2, 4] h)
            => (bool more, float[2, 4] next, float[4] row) {{
            more = {condition}  sum = Add (h, x)  next = Tanh (sum)  at = Mod (i, two)  row = Gather (next, at) }}>
        y = Concat <axis = 0> (last, rows)""")


@pytest.mark.parametrize(("trips", "condition"), [(4, "Identity (on)"), (2**62, "Less (i, two)")])
def test_a_loop_that_constants_end_is_unrolled(trips, condition):
    check(loop(trips, condition))


def test_an_endless_loop_is_refused():
    assert "the limit is 1048576" in refusal(saved(loop(2**62, "Identity (on)")), *FLOAT)


def test_a_scan_runs_in_either_direction():
    check(
        parsed("""
        axis = Constant <value_ints = [1]> ()  start = ReduceSum <keepdims = 0> (x, axis)
        last, y = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = step (float[2] h, float[2] column) => (float[2] next, float[2] out) {
                sum = Sub (column, h)  next = Tanh (sum)  out = Exp (next) }>""")
    )


def test_nodes_may_come_in_any_order():
    check(parsed("y = Add (a, b)  b = Tanh (a)  a = Exp (x)"))


TRACEBACK = """File "app/train.py", line 31, in forward
    x = self.block(x)
  File "app/blocks.py", line 7, in forward
    x = self.act(x)
  File "lib/torch/nn/modules/activation.py", line 143, in forward
    return F.relu(input)"""
TORCHSCRIPT = """lib/torch/nn/functional.py(1704): relu
app/blocks.py(7): forward
app/train.py(31): forward
"""


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_an_error_cites_the_python_source(exporter):
    model = parsed("[product] y = MatMul (x, x)")
    (node,) = model.graph.node
    if exporter == "dynamo":
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=TRACEBACK)
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'block', 'block.act', 'matmul']")
    else:
        node.name, node.doc_string = "/block/act/product", TORCHSCRIPT
    lines = [line.strip() for line in refusal(saved(model), *FLOAT).splitlines()]
    name = "block.act/product" if exporter == "dynamo" else "/block/act/product"
    assert lines[1:4] == [f"in {name} (MatMul)", "at app/blocks.py:7", "called from app/train.py:31"]


ODD_ENDS = "[first] a = local.Spectrum (x)  b = Tanh (a)  c = Exp (b)  [second] y = Det (c)"


def test_unsupported_ops_are_reported_together():
    model = parsed(ODD_ENDS)
    model.graph.node[-1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=TRACEBACK)
    message = refusal(saved(model), *FLOAT)
    rows = [line.split() for line in message.splitlines()]
    assert "2 operators" in message
    assert rows[1][:2] == ["Spectrum", "first"]
    assert rows[2] == ["Det", "second", "app/blocks.py:7"]


def test_unsupported_ops_can_be_cut_off():
    model = convert(saved(parsed(ODD_ENDS)), *FLOAT, "--input", "a=3,5", "--output", "c")
    assert_matches(model, onnx_graph("b = Tanh (a)  c = Exp (b)", None, ["c"], a=(3, 5)), FLOAT_DB)


def test_a_cut_finds_its_own_shape(dense):
    model = convert(dense.path, *FLOAT, "--input", "sum")
    assert_matches(model, onnx_graph("y = Tanh (sum)", sum=(1, 3)), FLOAT_DB)


def test_a_misspelled_cut_gets_a_hint(dense):
    assert "did you mean product?" in refusal(dense.path, *FLOAT, "--output", "produkt")


def test_weights_listed_among_the_inputs_stay_constant(dense):
    model = onnx.load(dense.path)
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [4, 3]))
    assert_matches(convert(saved(model), *FLOAT), dense, FLOAT_DB)


def test_half_precision_becomes_float32_with_a_warning():
    source = onnx_graph("y = Tanh (x)", x=weights(4, 2, 3).astype(np.float16))
    model = convert(source.path, *FLOAT)
    assert "x was float16" in model.stderr
    assert_matches(model, source, 60)


def test_an_attribute_that_we_do_not_know_is_refused():
    assert "attribute sharpness" in refusal(saved(parsed("y = Tanh <sharpness = 2.0> (x)")), *FLOAT)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add (x, y)  y = Tanh (a)", "cycle"),
        ("y = Add (x, ghost)", "ghost"),
        ("y = Tanh (x)  y = Exp (x)", "two nodes"),
        ("y = Add (x)", "input 1 is missing"),
        ("y = Softmax <axis = 7> (x)", "axis 7"),
        ("y = Softmax <axis = 1.0> (x)", "not of type INT"),
        ("at = Constant <value_int = 2> ()  y = Gather (x, at)", "index 2"),
        ("s = Constant <value_ints = [2000000000, 2000000000]> ()  y = ConstantOfShape (s)", "more than"),
    ],
)
def test_an_inconsistent_graph_is_refused_by_its_cause(body, message):
    assert message in refusal(saved(parsed(body)), *FLOAT)


@pytest.mark.parametrize(("size", "message"), [(5, "needs 60 bytes"), (-4, "out of range"), (2**30, "more than")])
def test_a_weight_that_does_not_fill_its_shape_is_refused(dense, size, message):
    model = onnx.load(dense.path)
    model.graph.initializer[0].dims[0] = size
    assert message in refusal(saved(model), *FLOAT)


@pytest.mark.parametrize("version", [6, 1000])
def test_an_opset_that_we_do_not_know_is_refused(dense, version):
    model = onnx.load(dense.path)
    model.opset_import[0].version = version
    assert f"opset {version}" in refusal(saved(model), *FLOAT)
