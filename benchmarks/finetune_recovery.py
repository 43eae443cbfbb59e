"""How much acceptance a fine-tune costs a drafter, and how much `--init` wins back.

Every weight of the target is fine-tuned on its own answers, rewritten in a pirate's dialect. The
prompts are split three ways: for the fine-tune, for measuring, and for adapting the drafter.
A second run in the same --work folder reuses what the first finished.
"""

import json
import re
from pathlib import Path
from typing import Annotated

import torch
import typer

from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.data import Conversation, read_prompts
from sglang_lilicorr.hf_target.generate import generate
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.training.evaluate import replay
from sglang_lilicorr.training.run import train
from sglang_lilicorr.training.settings import Settings

DIALECT = {
    "the": "yon", "is": "be", "are": "be", "we": "ye", "you": "ye", "of": "o'", "and": "an'",
    "to": "fer", "total": "grand", "number": "count", "find": "spy", "need": "must", "so": "arr",
    "has": "holds", "each": "every", "therefore": "aye", "calculate": "reckon", "for": "fer",
}  # fmt: skip
TUNING_PROMPTS, MEASURING_PROMPTS, ANSWER_TOKENS = 48, 32, 96


def in_dialect(text: str) -> str:
    return re.sub(r"[A-Za-z]+", lambda word: DIALECT.get(word[0].lower(), word[0]), text)


def fine_tune(target: Target, prompts: list[Conversation], folder: Path) -> None:
    answers = generate(target, [target.encode(prompt) for prompt in prompts], (), ANSWER_TOKENS)
    model, tokenizer = target.model.requires_grad_(True), target.tokenizer
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    # Twice this rate, held constant, leaves a model that loops, which any drafter predicts.
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(answers))
    for answer in answers:
        text = in_dialect(tokenizer.decode(answer.tokens[answer.start :]))
        reply = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
        tokens = torch.cat([answer.tokens[: answer.start], reply[:-1]])
        logits = model(tokens[None], logits_to_keep=len(reply)).logits[0]
        torch.nn.functional.cross_entropy(logits, reply).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def repeated_share(texts: list[list[int]], size: int = 8) -> float:
    """Of all runs of `size` tokens, those that occur earlier in the same text."""
    runs = [[tuple(ids[at : at + size]) for at in range(len(ids) - size + 1)] for ids in texts]
    return 1 - sum(len(set(one)) for one in runs) / sum(map(len, runs))


def measure(model_path: str, drafters: list[str], prompts: list[Conversation]) -> list[float]:
    """Tokens per verify of each drafter's greedy chain, on the same greedy answers."""
    target = Target.load(model_path, torch.device("cpu"))
    loaded = [load_drafter(drafter) for drafter in drafters]
    encoded = [target.encode(prompt) for prompt in prompts]
    answers = generate(target, encoded, loaded[0][0].target_layer_ids, ANSWER_TOKENS)
    texts = [answer.tokens[answer.start :].tolist() for answer in answers]
    print(f"{model_path} says: {target.tokenizer.decode(texts[0])!r}")
    print(f"{repeated_share(texts):.0%} of its runs of 8 tokens are repeats")
    counts = [replay(Drafter(config, target, tensors), answers) for config, tensors in loaded]
    return [tokens / verifies for tokens, verifies in counts]


def main(
    drafter: Annotated[str, typer.Option()],
    prompts: Annotated[str, typer.Option(help="Some hundreds that the drafter has not seen.")],
    work: Annotated[Path, typer.Option()],
    model_path: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tokens: int = 16_000,
    epochs: float = 2.0,
) -> None:
    every = list(read_prompts(prompts))
    split = TUNING_PROMPTS + MEASURING_PROMPTS
    tuned, adapted, rest = work / "tuned", work / "adapted", work / "adapting.jsonl"
    if not (tuned / "model.safetensors").exists():
        fine_tune(Target.load(model_path, torch.device("cpu")), every[:TUNING_PROMPTS], tuned)
    rest.write_text("".join(json.dumps(prompt) + "\n" for prompt in every[split:]))
    train(
        Settings(
            model_path=str(tuned),
            output=adapted,
            init=drafter,
            prompts=(str(rest),),
            tokens=tokens,
            epochs=epochs,
            max_new_tokens=ANSWER_TOKENS,
        )
    )
    (before,) = measure(model_path, [drafter], every[TUNING_PROMPTS:split])
    dropped, after = measure(str(tuned), [drafter, str(adapted)], every[TUNING_PROMPTS:split])
    print(f"drafter on the base target:      {before:.3f} tokens per verify")
    print(f"drafter on the fine-tune:        {dropped:.3f}")
    print(f"adapted drafter on the fine-tune: {after:.3f}")
    print(f"won back: {(after - dropped) / (before - dropped):.0%} of the loss")


if __name__ == "__main__":
    typer.run(main)
