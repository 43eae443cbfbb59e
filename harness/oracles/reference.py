"""Hugging Face transformers as the oracle for every token and probability."""

from typing import NamedTuple

import torch


class Case(NamedTuple):
    prompt: list[int]
    answer: list[int]


def greedy(model, prompt, max_new_tokens):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False
    )
    return Case(prompt, output[0, len(prompt) :].tolist())


@torch.no_grad()
def answer_logits(model, prompt, answer):
    """The logits that each token of the answer was drawn from."""
    return model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]


def answer_logprobs(model, prompt, answer, temperature=1.0):
    logits = answer_logits(model, prompt, answer) / temperature
    return logits.log_softmax(-1).gather(1, torch.tensor(answer)[:, None])[:, 0].tolist()
