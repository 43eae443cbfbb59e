"""The diffusion path against transformers running the whole sequence at every step."""

import random
from collections import Counter

from harness.diffusion import Reference
from harness.soak.traffic import Order, send_all
from sglang_lilicorr.training.small_diffusion import tasks

RULES = {
    "low_confidence": {"threshold": 0.6},
    "top_k": {"count": 2, "rank_by": "margin"},
    "factor": {"factor": 2.0},
    "frechet": {},
    "entropy_bounded": {"gamma": 1.0},
    "hierarchical": {},
    "credit": {"threshold": 0.7},
    "joint_threshold": {},
}


def soak(
    url: str, reference: Reference, rng: random.Random, count: int, clients: int
) -> tuple[Counter, list[str]]:
    orders, wanted = [], []
    for problem in rng.choices(list(tasks.problems(count // 2 + 1, rng)), k=count):
        prompt = (problem.prompt_ids + problem.answer_ids)[: rng.randint(10, 22)]
        rule, length = rng.choice(list(RULES)), rng.randint(1, 14)
        answer = reference.decode(prompt, length, rule, **RULES[rule])
        params = {"temperature": 0, "max_new_tokens": length, "ignore_eos": True}
        params["custom_params"] = {"dllm_algorithm": rule, "return_dllm_steps": True, **RULES[rule]}
        letters = [tasks.TOKENS[one.token] for one in answer if one.token < len(tasks.TOKENS)]
        if len(letters) == length and all(len(x) == 1 for x in letters) and rng.random() < 0.4:
            params["stop"] = rng.choices(letters, k=2)
            answer = answer[: 1 + min(map(letters.index, params["stop"]))]
        body = {"input_ids": prompt, "sampling_params": params, "return_logprob": True}
        orders.append(Order.of(body, rng))
        wanted.append(answer)

    seen, lines = Counter(requests=count), []
    for order, right in zip(send_all(url, orders, clients), wanted, strict=True):
        (answer,) = order.answers
        info = answer["meta_info"]
        if order.leave:
            seen["left early"] += len(answer["output_ids"]) < len(right)
            right = right[: len(answer["output_ids"])]
        got = answer["output_ids"], info.get("dllm_steps", [])
        is_equal = got == ([one.token for one in right], [one.step for one in right]) and all(
            abs(entry[0] - one.log_probs[one.token]) < 1e-3
            for entry, one in zip(info["output_token_logprobs"], right, strict=True)
        )
        seen["equal" if is_equal else "faults"] += 1
        if not is_equal:
            lines.append(f"faults: {got} for {order.body}")
    return seen, lines
