"""Recipes: options in a file, and rules for single layers."""

import json

import pytest

from support import REPOSITORY, convert, refusal, scratch

MODEL = REPOSITORY / "testdata/fashion.pb"
DATA = REPOSITORY / "testdata/fashion.npz"
QUICK = {"version": 1, "effort": "fast", "samples": 16}


def recipe(content, encoding="utf-8"):
    path = scratch("recipe.json")
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return path


def with_rules(*rules):
    return convert(MODEL, "--recipe", recipe(QUICK | {"rules": rules}), data=DATA)


def test_the_first_version_still_reads():
    model = convert(MODEL, "--recipe", REPOSITORY / "testdata/recipe-v1.json", data=DATA)
    assert model.only("FULLY_CONNECTED").inputs[1].type == "float32"
    assert model.all("CONV_2D")[0].outputs[0].scales[0] == pytest.approx(5.1 / 255)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_is_its_options_and_the_command_line_overrides_it(encoding):
    path = recipe(QUICK | {"per_tensor": True, "io": "uint8"}, encoding)
    from_recipe = convert(MODEL, "--recipe", path, "--io", "int8", data=DATA)
    from_flags = convert(MODEL, "--effort", "fast", "--samples", 16, "--per-tensor", "--io", "int8", data=DATA)
    assert from_recipe.path.read_bytes() == from_flags.path.read_bytes()


def float_convolutions(model):
    return [op.outputs[0].type == "float32" for op in model.all("CONV_2D")]


def test_a_glob_selects_and_later_rules_win():
    floats = {"name": "block?/pointwise/*", "precision": "float32"}
    assert float_convolutions(with_rules(floats)) == [False, True, True, True]
    exception = {"op": "Conv2D", "name": "block2/*", "precision": "int8"}
    assert float_convolutions(with_rules(floats, exception)) == [False, True, False, True]


@pytest.mark.parametrize("flags", [("--effort", "fast", "--per-tensor"), ("--min-sqnr", 55)])
def test_a_saved_recipe_gives_the_same_bytes(flags):
    saved = scratch("saved.json")
    pinned = recipe({"version": 1, "rules": [{"name": "stem/*", "range": [0, 6]}]})
    first = convert(MODEL, *flags, "--samples", 48, "--recipe", pinned, "--save-recipe", saved, data=DATA)
    assert convert(MODEL, "--recipe", saved, data=DATA).path.read_bytes() == first.path.read_bytes()
    content = json.loads(saved.read_text())
    assert "min_sqnr" not in content and content["rules"][0]["name"] == "stem/*"
    assert (len(content["rules"]) > 1) == ("--min-sqnr" in flags)


BAD_RECIPES = {
    "did you mean per_tensor?": QUICK | {"per-tensor": True},
    "did you mean int16x8?": QUICK | {"scheme": "int16"},
    "samples: invalid type": QUICK | {"samples": "many"},
    "did you mean precision?": QUICK | {"rules": [{"op": "CONV_2D", "percision": "int16"}]},
    "did you mean stem/Conv2D?": QUICK | {"rules": [{"name": "stem/Conv2", "precision": "int16"}]},
    "did you mean FULLY_CONNECTED?": QUICK | {"rules": [{"op": "FULY_CONNECTED", "precision": "int16"}]},
    "did you mean image?": QUICK | {"rules": [{"name": "imag", "range": [0, 1]}]},
    'only the "range"': QUICK | {"rules": [{"name": "image", "precision": "int16"}]},
    "selects nothing": QUICK | {"rules": [{"precision": "int16"}]},
    "sets nothing": QUICK | {"rules": [{"op": "CONV_2D"}]},
    "empty or endless range": QUICK | {"rules": [{"op": "CONV_2D", "range": [1, 1]}]},
    "rule 2: unknown value int9": QUICK | {"rules": [{"op": "ADD", "precision": "int8"}, {"precision": "int9"}]},
    "for a backslash": r'{"version": 1, "debug_info": "C:\models\debug.pb"}',
    "version is 2": {"version": 2},
    "no version": {},
    "line 2": '{"version": 1,\n}',
}


@pytest.mark.parametrize("cause", BAD_RECIPES)
def test_a_bad_recipe_is_refused_with_the_remedy(cause):
    assert cause in refusal(MODEL, "--recipe", recipe(BAD_RECIPES[cause]), data=DATA)


def test_a_recipe_past_the_limit_is_refused_with_both_figures():
    message = refusal(MODEL, "--recipe", recipe('{"version": 1}'.ljust(70_000_000)))
    assert "has 70000000 bytes" in message and "64 MiB" in message


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize("name", ["image", "ima*"])
def test_a_rule_pins_the_range_of_an_input(name, effort):
    path = recipe(QUICK | {"effort": effort, "io": "int8", "rules": [{"name": name, "range": [-1, 3]}]})
    image = convert(MODEL, "--recipe", path, data=DATA).inputs["image"]
    assert (image.scales[0], image.zero_points[0]) == (pytest.approx(4 / 255), -64)
