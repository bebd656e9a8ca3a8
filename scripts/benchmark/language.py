"""Language models in LiteRT-LM: a real one in each form, and one of a billion random weights.

`language.py BUNDLE RESULT` scores a bundle in a process of its own.
"""

import json
import math
import shutil
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import random_llama

from . import process, report

NAME, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", "1024"
FILES = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
JUDGED = ("assignment", "calls", "comparisons", "import", "try")
PROMPT_WORDS, SCORED_WORDS = 20, 120
BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 15}
BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def measure(quantize: Path, scratch: Path) -> str:
    from huggingface_hub import hf_hub_download

    folder, text = scratch / "language", scratch / "text.txt"
    folder.mkdir()
    for name in FILES:
        shutil.copy(hf_hub_download(NAME, name), folder)
    text.write_text("\n\n".join(topics[name] for name in sorted(topics) if name not in JUDGED), encoding="utf-8")
    four_bits = ["--weight-bits", "4"]
    forms: list[process.Command] = [["--scheme", "float32"], [], four_bits, [*four_bits, "--data", text]]
    rows = [["SmolLM2-135M-Instruct", *row(quantize, folder, options)] for options in forms]
    checkpoint = random_llama.write(folder, json.loads((folder / "config.json").read_text()) | BILLION)
    rows.append([f"A billion random weights, {checkpoint / 1e6:,.0f} MB", *row(quantize, folder, four_bits)])
    shutil.rmtree(folder)
    return report.table(["Model", "Options", "Time", "Peak memory", "Size", "Perplexity", "A token"], rows)


def row(quantize: Path, folder: Path, options: process.Command) -> list[str]:
    bundle, result = folder.with_name("model.litertlm"), folder.with_name("scores.json")
    usage = process.typical([quantize, folder, "--context", CONTEXT, "-o", bundle, *options])
    process.run(process.module("language", bundle, result))
    perplexity, seconds = json.loads(result.read_text())
    words = " ".join(option for option in options if isinstance(option, str))
    costs = [
        report.TIME.show(usage.seconds),
        report.MEMORY.show(usage.peak_bytes),
        report.MEMORY.show(bundle.stat().st_size),
    ]
    return [f"`{words}`" if words else "", *costs, f"{perplexity:,.2f}", f"{report.figure(1e3 * seconds)} ms"]


def score(bundle: str) -> tuple[float, float]:
    """The perplexity, and the median seconds for a token."""
    import litert_lm

    surprise, tokens, times = 0.0, 0, []
    with litert_lm.Engine(bundle, backend=litert_lm.Backend.CPU(thread_count=1), cache_dir=":nocache") as engine:
        for words in (topics[name].split() for name in JUDGED):
            with engine.create_session(apply_prompt_template=False) as session:
                session.run_prefill([" ".join(words[:PROMPT_WORDS])])
                start, rest = time.perf_counter(), " ".join(["", *words[PROMPT_WORDS:][:SCORED_WORDS]])
                scored = session.run_text_scoring([rest], store_token_lengths=True)
                times.append((time.perf_counter() - start) / scored.token_lengths[0])
            surprise, tokens = surprise - scored.scores[0], tokens + scored.token_lengths[0]
    return math.exp(surprise / tokens), statistics.median(times)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(score(sys.argv[1])))
