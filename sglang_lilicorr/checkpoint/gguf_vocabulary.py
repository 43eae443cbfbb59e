"""The target's tokens in a GGUF drafter. llama.cpp compares them with those of its target."""

from pathlib import Path
from typing import Any

import gguf

from sglang_lilicorr.checkpoint.gguf_read import is_gguf, open_gguf
from sglang_lilicorr.checkpoint.load import read_json
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.errors import LiLiCorrError


def add_vocabulary(target: str, writer: Any, size: int) -> None:
    add = _from_gguf if is_gguf(Path(target)) else _from_tokenizer
    if (count := add(target, writer, size)) != size:
        raise LiLiCorrError(
            f"The drafter's `vocab_size` is {size}, but {target} has {count} tokens. "
            "Give --model-path the model that it was trained for."
        )


def _from_gguf(target: str, writer: Any, _size: int) -> int:
    fields = open_gguf(Path(target)).fields
    for key, field in fields.items():
        if key.startswith("tokenizer."):
            element = field.types[-1] if len(field.types) > 1 else None
            writer.add_key_value(key, field.contents(), field.types[0], element)
    return len(fields["tokenizer.ggml.tokens"].data) if "tokenizer.ggml.tokens" in fields else 0


def _from_tokenizer(target: str, writer: Any, size: int) -> int:
    files = TargetFiles(target)
    for name in ("config.json", "tokenizer_config.json"):
        files.find(name)  # The gguf package reads them from the folder.
    path = files.find("tokenizer.json")
    saved = read_json(path) if path else {}
    if not path or "ByteLevel" not in str(saved.get("decoder")):
        raise LiLiCorrError(
            f"{target} has no byte-level BPE tokenizer.json. Give --model-path the target's GGUF."
        )
    kinds = gguf.TokenType
    known = {i: (text, kinds.NORMAL) for text, i in saved["model"]["vocab"].items()}
    for token in saved["added_tokens"]:
        kind = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        known[token["id"]] = token["content"], kind
    count = max(size, max(known) + 1)
    rows = [known.get(i, (f"[PAD{i}]", kinds.UNUSED)) for i in range(count)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")  # A drafter never splits text.
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([int(kind) for _, kind in rows])
    gguf.SpecialVocab(path.parent, load_merges=True).add_to_gguf(writer, quiet=True)
    return count
