"""Tool calls and reasoning on the OpenAI and Anthropic routes. Every event must be plain's."""

import json
import random

from harness.models.agent import TOOLS, question
from sglang_lilicorr.http_client import local_session

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
MODEL = "tiny"
ROUTES = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
STOPS = ["check that", " now", "ol.", "8}", "世", "🚀", ", 3", "</think>S", "Done!", "the end?"]
# Names, times, and what depends on the requests before.
_VOLATILE = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "model"}
_VOLATILE |= {"metadata", "input_tokens_details", "prompt_tokens_details"}


def body_for(route: str, content: str, length: int, stream: bool) -> dict:
    """A greedy request with the tools, in the route's own words."""
    messages, functions = [{"role": "user", "content": content}], [t["function"] for t in TOOLS]
    usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    own = {
        CHAT: {"messages": messages, "tools": TOOLS, **(usage if stream else {})},
        COMPLETIONS: {"prompt": f"<|im_start|>user\n{content}<|im_end|><|im_start|>assistant\n"},
        RESPONSES: {"input": content, "tools": [{"type": "function", **f} for f in functions]},
        MESSAGES: {
            "messages": messages,
            "tools": [{"name": f["name"], "input_schema": f["parameters"]} for f in functions],
        },
    }[route]
    limit = "max_output_tokens" if route == RESPONSES else "max_tokens"
    stored = {"store": False} if route == RESPONSES else {}
    return {"model": MODEL, "temperature": 0, "stream": stream, limit: length, **own, **stored}


def random_chat(rng: random.Random, has_budgets: bool) -> tuple[str, dict]:
    route = rng.choices(ROUTES, [5, 1, 2, 2])[0]
    body = body_for(route, question(rng), rng.choice([80, rng.randint(3, 60)]), rng.random() < 0.75)
    if rng.random() < 0.3:
        body["stop_sequences" if route == MESSAGES else "stop"] = rng.sample(STOPS, 2)
    if route in (CHAT, COMPLETIONS) and rng.random() < 0.3:
        body |= {"temperature": 1.1, "top_p": 0.98, "seed": rng.getrandbits(31)}
    if route == CHAT:
        forced = {"type": "function", "function": {"name": "add"}}
        for name, values in {
            "tool_choice": ["required", "none", forced],
            "separate_reasoning": [False],
            "stream_reasoning": [False],
            "frequency_penalty": [0.3],
            "custom_params": [{"thinking_budget": rng.randint(0, 12)}] if has_budgets else [None],
        }.items():
            if rng.random() < 0.15:
                body[name] = rng.choice(values)
    return route, body


def ask(url: str, route: str, body: dict) -> list:
    """The status, then the answer or each of its events."""
    response = local_session().post(url + route, json=body, timeout=600)
    texts = [response.content]
    if body["stream"] and response.ok:
        texts = [line[6:] for line in response.content.splitlines() if line.startswith(b"data: {")]
    return [response.status_code, *(json.loads(text, object_hook=lasting) for text in texts)]


def lasting(fields: dict) -> dict:
    return {key: value for key, value in fields.items() if key not in _VOLATILE}
