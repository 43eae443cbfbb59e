"""Tiny random targets with a word-level tokenizer."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.training.settings import Settings

WORDS = ["<s>", "</s>", "<spare>", "user", "assistant", "be", "brief"]
WORDS += [f"w{i}" for i in range(64 - len(WORDS))]
TEMPLATE = (
    "<s> be brief {% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def tiny_target(kind="llama", template=TEMPLATE, **changes) -> Target:
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<spare>"]})
    shape = {
        "vocab_size": len(WORDS),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **shape | changes)
    return Target(AutoModelForCausalLM.from_config(config), tokenizer)


def save_target(target: Target, folder: Path) -> str:
    target.model.save_pretrained(folder)
    target.tokenizer.save_pretrained(folder)
    return str(folder)


def quick_settings(model_path: str, output: Path, **changes) -> Settings:
    quick = {"tokens": 400, "epochs": 1.0, "max_new_tokens": 16, "batch_size": 8}
    return Settings(model_path=model_path, output=output, **quick | changes)
