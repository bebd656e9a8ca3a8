"""`language_models.py FOLDER TEXT` saves a tiny random model of each family, and what `transformers` makes of it.

Beside each model's own files, `expected.npz` has some tokens, their logits and how it goes on from them. FOLDER
itself gets `prompts.json`, with each of the chat templates as `transformers` renders it.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCABULARY, TOKENS, CONTINUED = 384, 60, 24
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
GEMMA_ROTARY = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0, "original_max_position_embeddings": 32}}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "hidden_act": "gelu"}),
    "dynamic": ("llama", {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "qwen2": ("qwen2", WINDOW),
    "qwen3": (
        "qwen3",
        {
            "head_dim": 32,
            "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        },
    ),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 32, "num_key_value_heads": 1, "query_pre_attn_scalar": 20, "final_logit_softcapping": 5.0}
        | {"sliding_window": 5, "sliding_window_pattern": 3, "rope_parameters": GEMMA_ROTARY},
    ),
}

TURNS = "{% for message in messages %}<{{ message['role'] }}>{{ BODY }}{{ eos_token }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<assistant>\n{% endif %}"
TEMPLATES = {
    "sums": "{{ bos_token }}" + TURNS.replace("BODY", "'\n' + message['content'] + '\n'") + PROMPT,
    "filters": "{{- bos_token }}\n  {% if messages[0].role == 'system' %}\n{{ messages[0].content | trim }}\n"
    "  {% set messages = messages[1:] %}\n  {% endif %}\n"
    + TURNS.replace("BODY", "message.content | trim")
    + PROMPT
    + "\n",
    "methods": "<s>"
    + TURNS.replace("BODY", "message.content.split('|')[-1].strip() + message.get('name', '!') + message.role.upper()")
    + "{% if not messages[0].get('tool_calls') and not messages[0].content.startswith('x') %}{% generation %}"
    + "{% endgeneration %}{% endif %}"
    + PROMPT,
    "macros": "{% macro turn(message) %}[{{ message.content if message.content is string else '' }}]{% endmacro %}"
    + "{{ bos_token }}"
    + TURNS.replace("BODY", "turn(message)")
    + PROMPT,
    "tools": "{{ bos_token }}{% if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}"
    + "There is none{{ ' that is not none}}' }}"
    + TURNS.replace("BODY", "message.content")
    + PROMPT,
    "no start": TURNS.replace("BODY", "message.get('content', '').strip()") + PROMPT,
    "thoughts": "{{ bos_token }}"
    + TURNS.replace(
        "BODY", "('<think></think>' if loop.last and message.role == 'assistant' else '') + message.content"
    )
    + PROMPT,
}
CONVERSATION = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "a|What is a name? "}]


def trained_tokenizer(text):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def random_model(kind, options):
    """With gains and biases that matter, and weights that bfloat16 holds."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        noise = torch.randn_like(parameter) * (0.1 if parameter.ndim == 2 else 0.2)
        parameter.data = (noise + parameter.data if "norm" in name else noise).bfloat16().float()
    return model


def main(folder, text):
    tokenizer, prompts = trained_tokenizer(text), {}
    for name, template in TEMPLATES.items():
        prompt = tokenizer.apply_chat_template(
            CONVERSATION, chat_template=template, tokenize=False, add_generation_prompt=True
        )
        prompts[name] = {"template": template, "conversation": CONVERSATION, "prompt": prompt}
    (folder / "prompts.json").write_text(json.dumps(prompts))
    tokenizer.chat_template = TEMPLATES["sums"]
    tokens = torch.tensor([tokenizer(text[:1000]).input_ids[:TOKENS]])
    for name, (kind, options) in MODELS.items():
        model = random_model(kind, options)
        with torch.no_grad():
            logits = model(tokens).logits[0].numpy()
            continued = model.generate(tokens, do_sample=False, max_new_tokens=CONTINUED)[0, TOKENS:]
        dtype = {"biased": torch.float32, "dynamic": torch.float16}.get(name, torch.bfloat16)
        model.to(dtype).save_pretrained(folder / name, max_shard_size="100KB" if name == "qwen2" else "1GB")
        tokenizer.save_pretrained(folder / name)
        texts = {"prompt": tokenizer.decode(tokens[0, 1:]), "continuation": tokenizer.decode(continued)}
        np.savez(folder / name / "expected.npz", tokens=tokens[0].numpy(), logits=logits, **texts)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).read_text())
