"""Language models: tiny ones that `transformers` saved, and the two runtimes that run their files."""

import functools
import json
import shutil
from pydoc_data.topics import topics

import numpy as np

from .command import REPOSITORY
from .pytorch_sources import run_with_pytorch
from .runtimes import in_child
from .source import scratch


@functools.cache
def text_file():
    """Python's own help texts."""
    path = scratch("text.txt")
    path.write_text("\n\n".join(topics[name] for name in ("naming", "objects", "types")), encoding="utf-8")
    return path


@functools.cache
def tiny_models():
    """The folder that `tests/pytorch/language_models.py` fills."""
    folder = scratch("models").parent
    run_with_pytorch(REPOSITORY / "tests/pytorch/language_models.py", folder, text_file())
    return folder


def copy_of(name, without=(), **changes):
    """A copy of a tiny model's folder, with `changes` to its config."""
    folder = shutil.copytree(tiny_models() / name, scratch(name))
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))
    return folder


def expected_of(name):
    return np.load(tiny_models() / name / "expected.npz")


def logits_in_litert(model, tokens, prefills=()):
    """The logits of each token that is decoded, after calls of prefill that take so many tokens each."""
    return in_child("litert", _logits_in_litert, model.bytes, np.int32(tokens), prefills)


def _logits_in_litert(content, tokens, prefills):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=content)
    lengths = sorted(int(key.split("_")[1]) for key in interpreter.get_signature_list() if key != "decode")
    inputs = interpreter.get_signature_runner("decode").get_input_details()
    held = {name: np.zeros(details["shape"], details["dtype"]) for name, details in inputs.items()}
    context, start, logits = held["mask"].shape[-1], 0, []
    for place, count in enumerate([*prefills, *[1] * (len(tokens) - sum(prefills))]):
        length = next(length for length in lengths if length >= count) if place < len(prefills) else 1
        # As LiteRT-LM pads them.
        held["tokens"], held["input_pos"] = np.zeros((1, length), np.int32), np.zeros(length, np.int32)
        held["tokens"][0, :count], held["input_pos"][:count] = tokens[start : start + count], start + np.arange(count)
        is_seen = (np.arange(context) <= held["input_pos"][:, None]) & (np.arange(length) < count)[:, None]
        held["mask"] = np.where(is_seen, 0, -0.7 * np.finfo(np.float32).max).astype(np.float32)[None, None]
        outputs = interpreter.get_signature_runner(f"prefill_{length}" if place < len(prefills) else "decode")(**held)
        logits += [outputs.pop("logits")[0, 0]] if "logits" in outputs else []
        held, start = held | outputs, start + count
    return np.stack(logits)


def continue_in_litert_lm(bundle, prompt, tokens):
    """The text that greedy decoding adds to `prompt`."""
    return in_child("litert-lm", _continue, str(bundle), str(prompt), tokens)


def chat_in_litert_lm(bundle, questions, system=None):
    """The text of the start token, what each question adds to the model's context, and each answer."""
    return in_child("litert-lm", _chat, str(bundle), questions, system)


def _engine(bundle):
    import litert_lm

    return litert_lm.Engine(bundle, backend=litert_lm.Backend.CPU(thread_count=1), cache_dir=":nocache")


def _continue(bundle, prompt, tokens):
    with (
        _engine(bundle) as engine,
        engine.create_session(apply_prompt_template=False, max_output_tokens=tokens) as session,
    ):
        session.run_prefill([prompt])
        return session.run_decode().texts[0]


def _chat(bundle, questions, system):
    with _engine(bundle) as engine, engine.create_conversation(system_message=system) as chat:
        prompts, answers = [], []
        for question in questions:
            prompts.append(chat.render_message_to_string(question))
            answers.append(str(chat.send_message(question, max_output_tokens=16)))
        return {None: "", 0: "<s>"}[engine.bos_token_id], prompts, answers
