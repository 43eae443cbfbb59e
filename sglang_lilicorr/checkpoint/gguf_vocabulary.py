"""Writes the target's tokens into a GGUF drafter, since llama.cpp compares the two vocabularies."""

from pathlib import Path

import gguf

from sglang_lilicorr.checkpoint.gguf_read import is_gguf, open_gguf
from sglang_lilicorr.checkpoint.load import read_json
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.errors import LiLiCorrError


def add_vocabulary(target: str, writer: gguf.GGUFWriter, size: int) -> None:
    """Give `writer` the tokens of `target`, and raise unless there are `size` of them."""
    if is_gguf(Path(target)):
        count = _from_gguf(target, writer)
    else:
        count = _from_tokenizer(target, writer, size)
    if count != size:
        raise LiLiCorrError(
            f"The drafter's `vocab_size` is {size}, but {target} has {count} tokens. "
            "Set --model-path to the model that the drafter was trained for."
        )


def _from_gguf(target: str, writer: gguf.GGUFWriter) -> int:
    """Copy the tokenizer of a GGUF target, and return its number of tokens."""
    fields = open_gguf(Path(target)).fields
    for key, field in fields.items():
        if key.startswith("tokenizer."):
            element_type = field.types[-1] if len(field.types) > 1 else None
            writer.add_key_value(key, field.contents(), field.types[0], element_type)
    return len(fields["tokenizer.ggml.tokens"].data) if "tokenizer.ggml.tokens" in fields else 0


def _from_tokenizer(target: str, writer: gguf.GGUFWriter, size: int) -> int:
    """Convert tokenizer.json, padded to at least `size` tokens, and return their number."""
    files = TargetFiles(target)
    for name in ("config.json", "tokenizer_config.json"):
        files.find(name)  # This downloads them, for `SpecialVocab` to read from the folder.
    path = files.find("tokenizer.json")
    tokenizer = read_json(path) if path else {}
    if not path or "ByteLevel" not in str(tokenizer.get("decoder")):
        raise LiLiCorrError(
            f"{target} has no byte-level BPE tokenizer.json. "
            "Set --model-path to a GGUF file of the target."
        )
    kinds = gguf.TokenType
    by_id = {i: (text, kinds.NORMAL) for text, i in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        kind = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        by_id[token["id"]] = token["content"], kind
    count = max(size, max(by_id) + 1)
    rows = [by_id.get(i, (f"[PAD{i}]", kinds.UNUSED)) for i in range(count)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")  # Any will do, since a drafter never tokenises text.
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([int(kind) for _, kind in rows])
    gguf.SpecialVocab(path.parent, load_merges=True).add_to_gguf(writer, quiet=True)
    return count
