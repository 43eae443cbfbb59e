"""The model as an SDAR checkpoint that stock SGLang serves too.

Stock fixes that architecture's mask at token 151,669, so the vocabulary is padded to SDAR's size
with copies of one filler token.
"""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.training.small_diffusion.tasks import END, TOKENS

BLOCK = 4
MASK, FILLER = len(TOKENS), len(TOKENS) + 1
"""In training."""
SERVED_MASK, SERVED_VOCABULARY = 151_669, 151_936


def export(model: Any, folder: Path, block_size: int) -> None:
    """The weights come last, so a folder that has them is complete."""
    _tokenizer().save_pretrained(folder)
    config = model.config.to_diff_dict() | {
        "architectures": ["SDARForCausalLM"],
        "vocab_size": SERVED_VOCABULARY,
        "block_size": block_size,
        "mask_token_id": SERVED_MASK,
        "dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    tensors = {name: value.detach() for name, value in model.named_parameters()}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        own = tensors[name]
        padded = tensors[name] = own[FILLER].repeat(SERVED_VOCABULARY, 1)
        padded[:MASK], padded[SERVED_MASK] = own[:MASK], own[MASK]
    with replacing(folder / "model.safetensors") as scratch:
        save_file(tensors, scratch, {"format": "pt"})


def _tokenizer() -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(TOKENS)}, TOKENS[1]))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("sort:|sum:|."), "isolated")
    core.decoder = decoders.Fuse()
    template = "{{ messages[-1].content }}"
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=template)
