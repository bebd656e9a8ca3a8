"""Language models, against `transformers`, in LiteRT and in LiteRT-LM."""

import functools
import json
import pickle

import numpy as np
import pytest

import quantize as package
from support import REPOSITORY, convert, quantize, refusal, run_with_pytorch, scratch, sqnr, undelegated_ops
from support.language import (
    chat_in_litert_lm,
    continue_in_litert_lm,
    copy_of,
    expected_of,
    logits_in_litert,
    text_file,
    tiny_models,
)

pytestmark = [pytest.mark.pytorch, pytest.mark.filterwarnings("ignore::quantize.QuantizeWarning")]

MODELS = ["llama", "llama3", "biased", "dynamic", "smollm3", "qwen2", "qwen3", "gemma3"]
FLOAT32, FOUR_BITS = ("--scheme", "float32"), ("--weight-bits", 4)
FLOAT_DB = 90


def converted(model, *flags, text=False):
    folder = tiny_models() / model if isinstance(model, str) else model
    return convert(folder, "--json", *flags, data=text_file() if text else None)


def report(model):
    return json.loads(model.stdout)


def bundle(folder, *flags):
    path = scratch("model.litertlm")
    quantize(folder, "-o", path, *flags)
    return path


def score(model, name, prefills=()):
    expected = expected_of(name)
    return sqnr(expected["logits"][sum(prefills) :], logits_in_litert(model, expected["tokens"], prefills))


def weight_types(model):
    layers = [layer for layer in model.all("FULLY_CONNECTED") if "rotation" not in layer.outputs[0].name]
    return {layer.outputs[0].name: layer.inputs[1].type for layer in layers}


def recipe_of(*rules):
    path = scratch("recipe.json")
    path.write_text(json.dumps({"version": 1, "rules": rules}))
    return path


@pytest.mark.parametrize("name", MODELS)
def test_decoding_gives_the_logits_of_transformers_with_or_without_prefill(name):
    model = converted(name, *FLOAT32)
    assert score(model, name) > FLOAT_DB
    assert score(model, name, prefills=(16, 5, 30)) > FLOAT_DB


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_only_lookups_and_cache_writes_are_outside_xnnpack(name):
    outside = set(undelegated_ops(converted(name, *FLOAT32)))
    assert outside == {"EMBEDDING_LOOKUP", "GATHER", "DYNAMIC_UPDATE_SLICE"}


@pytest.mark.parametrize("name", ["llama", "biased", "qwen2", "gemma3"])
@pytest.mark.parametrize(
    ("flags", "least"),
    [((), 25), (("--scheme", "weight-only"), 28), (("--scheme", "float16"), 60), (FOUR_BITS, 8)],
    ids=["dynamic", "weight-only", "float16", "4 bits"],
)
def test_each_scheme_runs(name, flags, least):
    assert score(converted(name, *flags), name, prefills=(20,)) > least


def test_a_rotation_keeps_the_float_function():
    """Each stage has one integer layer, and so a rotation, which the float layers beside it have to undo."""
    rules = recipe_of({"name": "*", "precision": "float32"}, {"name": "*.k_proj", "precision": "weight-only"})
    model = converted("biased", "--recipe", rules)
    assert report(model)["process"]["steps"] == ["rotation"]
    assert score(model, "biased") > 38


@pytest.mark.parametrize(
    ("name", "keys", "without"),
    [
        (
            "llama3",
            {
                "rope_theta": 500,
                "rope_scaling": {
                    "rope_type": "llama3",
                    "factor": 8,
                    "low_freq_factor": 1,
                    "high_freq_factor": 4,
                    "original_max_position_embeddings": 32,
                },
            },
            ["head_dim"],
        ),
        (
            "qwen3",
            {
                "rope_theta": 10000.0,
                "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
            },
            ["layer_types"],
        ),
        ("qwen2", {"rope_scaling": None, "use_mrope": False}, ["layer_types"]),
        (
            "gemma3",
            {
                "rope_theta": 5000,
                "rope_local_base_freq": 100,
                "sliding_window_pattern": 3,
                "rope_scaling": {"rope_type": "linear", "factor": 4},
            },
            ["layer_types", "tie_word_embeddings"],
        ),
    ],
)
def test_the_keys_of_earlier_releases_mean_the_same(name, keys, without):
    older = copy_of(name, [*without, "rope_parameters"], **keys)
    assert converted(older, *FLOAT32).bytes == converted(name, *FLOAT32).bytes


def test_signatures_and_a_tied_head_share_their_weights():
    model = converted("llama", *FLOAT32, "--context", 32, "--strip-traces")
    facts = report(model)
    assert [signature["key"] for signature in facts["converted"]["signatures"]] == ["decode", "prefill_16"]
    assert len(model.bytes) < 1.2 * 4 * facts["source"]["parameters"]


@pytest.mark.parametrize("name", ["llama", "biased", "gemma3"])
def test_fitting_to_text_beats_rounding(name):
    fitted = converted(name, *FOUR_BITS, "--allow-poor", text=True)
    assert score(fitted, name) > score(converted(name, *FOUR_BITS), name) + 1.5
    assert report(fitted)["language"]["held_out"]["divergence"] > 0


def test_perplexity_is_that_of_transformers():
    path = scratch("text.jsonl")
    code = f"""import json, torch, transformers as t
folder, text = {str(tiny_models() / "llama")!r}, open({str(text_file())!r}).read()[:900]
tokens = t.AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False).input_ids
passages = torch.tensor([[0, *tokens[start : start + 31]] for start in range(0, len(tokens) - 30, 31)])
loss = t.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(passages, labels=passages).loss
print(json.dumps({{"text": text, "perplexity": loss.exp().item()}}), file=open({str(path)!r}, "w"))"""
    run_with_pytorch("-c", code)
    facts = report(converted("llama", "--context", 32, "--validation", path))["language"]["held_out"]
    assert facts["source_perplexity"] == pytest.approx(json.loads(path.read_text())["perplexity"], rel=1e-4)
    assert facts["converted_perplexity"] == pytest.approx(facts["source_perplexity"], rel=0.02)


def test_four_bits_spare_the_head_and_the_neediest_layers_and_a_recipe_replays_that():
    recipe = scratch("recipe.json")
    model = converted("llama3", *FOUR_BITS, "--save-recipe", recipe, text=True)
    widened = {layer["name"] for layer in report(model)["process"]["raised"]}
    assert widened
    assert {name for name, kind in weight_types(model).items() if kind == "int8"} == widened | {"lm_head"}
    assert converted("llama3", "--recipe", recipe, "--threads", 1, text=True).bytes == model.bytes


def test_rules_go_by_the_checkpoints_names():
    rules = {"name": "model.layers.1.mlp.*", "weight_bits": 4}, {"name": "lm_head", "precision": "float32"}
    types = weight_types(converted("qwen2", "--recipe", recipe_of(*rules)))
    assert {name for name, kind in types.items() if kind == "int4"} == {
        f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")
    }
    assert types["lm_head"] == "float32"
    mistyped = recipe_of({"name": "model.layers.1.mlp.up_prj", "weight_bits": 4})
    assert "did you mean model.layers.1.mlp.up_proj" in refusal(tiny_models() / "qwen2", "--recipe", mistyped)


def test_a_limit_widens_more_layers():
    usual = report(converted("llama", *FOUR_BITS, text=True))
    wanted = usual["outputs"][0]["sqnr"] + 2
    raised = report(converted("llama", *FOUR_BITS, "--min-sqnr", wanted, text=True))
    assert raised["outputs"][0]["sqnr"] >= wanted
    assert len(raised["process"]["raised"]) > len(usual["process"]["raised"])
    assert "out of reach" in refusal(tiny_models() / "llama", "--min-sqnr", 90, data=text_file())


@pytest.mark.parametrize("flags", [("--effort", "fast", "--data"), ("--validation",)], ids=lambda flags: flags[0])
def test_a_limit_holds_without_fitting_too(flags):
    assert score(converted("llama", *FOUR_BITS, "--min-sqnr", 20, *flags, text_file()), "llama") > 19


def test_text_that_is_all_held_out_is_not_fitted_in_silence():
    assert "fitted to only 0 tokens" in converted("llama", "--samples", 1, text=True).stderr


@functools.cache
def overconfident():
    """Its logits are so large that any rounding changes which token is sure to come."""
    folder = copy_of("biased")
    stored = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(stored[:8], "little")
    first, last = json.loads(stored[8:start])["model.norm.weight"]["data_offsets"]
    np.frombuffer(stored, np.float32, (last - first) // 4, start + first)[:] *= 120
    (folder / "model.safetensors").write_bytes(stored)
    return folder


def test_a_ruined_model_is_mended_or_not_written():
    page, strict = scratch("report.html"), (*FOUR_BITS, "--scheme", "dynamic")
    assert "quantization ruins this model" in refusal(overconfident(), *strict, "--report", page, data=text_file())
    assert "the perplexity is" in page.read_text()
    assert "accuracy is poor" in converted(overconfident(), *strict, "--allow-poor", text=True).stderr
    assert report(converted(overconfident(), *FOUR_BITS, text=True))["language"]["held_out"]["divergence"] < 0.4


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_litert_lm_goes_on_from_a_text_as_transformers_does(name):
    expected = expected_of(name)
    continued = continue_in_litert_lm(bundle(tiny_models() / name, *FLOAT32), expected["prompt"], tokens=24)
    # Random tokens are often broken characters, which the two replace differently.
    wanted, got = (text.encode("ascii", "ignore") for text in (str(expected["continuation"]), continued))
    assert got == wanted != b""


@pytest.mark.parametrize("style", ["sums", "filters", "methods", "macros", "tools", "thoughts", "no start"])
def test_litert_lm_renders_a_template_as_transformers_does(style):
    case, folder = json.loads((tiny_models() / "prompts.json").read_text())[style], copy_of("llama")
    (folder / "chat_template.jinja").write_text(case["template"])
    system, question = (message["content"] for message in case["conversation"])
    start, prompts, _ = chat_in_litert_lm(bundle(folder), [question, "And then?"], system)
    assert start + prompts[0] == case["prompt"]
    assert "And then?" in prompts[1]


def test_a_template_that_cannot_work_stops_only_the_bundle():
    folder = copy_of("llama")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content.center(9) }}")
    assert "chat template would fail" in quantize(folder, "-o", scratch("model.litertlm"), status=1).stderr
    assert "only as a .tflite" in converted(folder).stderr


def test_python_gives_the_same_bundle_from_strings_and_after_pickling():
    texts = text_file().read_text(encoding="utf-8").split("\n\n")
    result = package.convert(tiny_models() / "llama", texts, context=64, weight_bits=4)
    pickle.loads(pickle.dumps(result)).save(path := scratch("model.litertlm"))
    flags = "--context", 64, *FOUR_BITS, "--data", text_file()
    assert path.read_bytes() == bundle(tiny_models() / "llama", *flags).read_bytes()
    assert result.report.language.held_out.top1_agreement == result.report.outputs["logits"].top1_agreement
    assert package.inspect(tiny_models() / "llama").parameters == result.report.source.parameters


def test_a_real_model_chats():
    folder = scratch("smol")
    code = "import huggingface_hub as hub, sys\nfor name in sys.argv[2:]:\n"
    code += "    hub.hf_hub_download('HuggingFaceTB/SmolLM2-135M-Instruct', name, local_dir=sys.argv[1])"
    names = "config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    run_with_pytorch("-c", code, folder, *names)
    questions = ["What is the capital of France?", "And what is the capital of Italy?"]
    start, prompts, answers = chat_in_litert_lm(bundle(folder, "--context", 256), questions)
    assert (start + prompts[0]).startswith("<|im_start|>system\n")
    assert prompts[1] == f"\n<|im_start|>user\n{questions[1]}<|im_end|>\n<|im_start|>assistant\n"
    assert "Paris" in answers[0]
    assert "Rome" in answers[1]
    assert "<|im_end|>" not in answers[0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, 'the architecture "mamba" is unknown'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is not LlamaForCausalLM"),
        ({"residual_multiplier": 0.2}, "has residual_multiplier: 0.2"),
        ({"is_causal": False}, "has is_causal: false"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "move its keys into rope_parameters"),
        ({"rope_parameters": {"rope_type": "default", "type": "linear"}}, "it differs from rope_type"),
        ({"rope_interleaved": True}, "has rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "has partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "the model that it was quantized from"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "has rope_type: longrope"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 2}}, "has mscale"),
        ({"hidden_act": "relu2"}, "has hidden_act: relu2"),
        ({"num_hidden_layers": 2}, "no place for the tensor model.layers.2."),
        ({"num_hidden_layers": 4}, "the weights lack model.layers.3."),
        ({"intermediate_size": 100}, "where config.json gives [64, 100]"),
        ({"num_attention_heads": 0}, "num_attention_heads in"),
        ({"hidden_size": "wide"}, "hidden_size in"),
        ({"tie_word_embeddings": True}, "their weights differ"),
    ],
    ids=str,
)
def test_a_config_that_is_not_understood_is_refused_by_name(changes, cause):
    assert cause in refusal(copy_of("llama3", **changes))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "lacks a shard: model-00002"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"", "download it again"),
        (slice(0, -100), "download it again"),
    ],
    ids=["missing", "pointer", "empty", "cut short"],
)
def test_a_bad_shard_is_named(content, cause):
    folder = copy_of("qwen2")
    (shard,) = folder.glob("model-00002-*")
    whole = shard.read_bytes()
    shard.unlink()
    if content is not None:
        shard.write_bytes(whole[content] if isinstance(content, slice) else content)
    message = refusal(folder)
    assert cause in message
    assert shard.name in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--context", 257), "past the 256 tokens"),
        (("--scheme", "int8"), "has float activations"),
        (("--target", "micro"), "--target does not apply"),
        (("--mean", 1), "--mean does not apply"),
        ((*FOUR_BITS, "--block-size", 16), "no multiple of 32"),
        (("--min-sqnr", 20), "need text"),
        (("--data", REPOSITORY / "testdata/fashion.npz"), "is not UTF-8 text"),
        (("--data", REPOSITORY / "rustfmt.toml"), "tokens"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_options_that_cannot_apply_are_refused(flags, cause):
    assert cause in refusal(tiny_models() / "llama", *flags)


def test_other_models_have_no_context_and_no_bundle():
    model = REPOSITORY / "testdata/fashion.pb"
    assert "--context is for a language model" in refusal(model, "--context", 64)
    assert "name the output .tflite" in quantize(model, "-o", scratch("model.litertlm"), status=1).stderr


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_text_from_windows_gives_the_same_model(encoding):
    folder = scratch("texts").parent
    (folder / "text.TXT").write_text(text_file().read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    (folder / ".DS_Store").write_bytes(b"\0")
    assert convert(tiny_models() / "llama", data=folder).bytes == converted("llama", text=True).bytes
