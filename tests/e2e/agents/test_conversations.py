"""Tool calls, reasoning and thinking budgets are those of a plain server."""

import json
import random

import pytest
from openai import DefaultHttpxClient, OpenAI

from harness.models.agent import TOOLS, question
from harness.servers.server import rounds
from harness.soak import agents, chats
from harness.soak.traffic import held_slots

pytestmark = pytest.mark.slow


def reply(client, messages, stream):
    """The thought, the text, the calls, the finish reason and the usage."""
    order = {"model": chats.MODEL, "messages": messages, "tools": TOOLS}
    order |= {"temperature": 0, "max_tokens": 70}
    if stream:
        usage = {"include_usage": True}
        *chunks, whole = client.chat.completions.create(**order, stream=True, stream_options=usage)
        parts, end = [chunk.choices[0].delta for chunk in chunks], chunks[-1].choices[0]
    else:
        whole = client.chat.completions.create(**order)
        parts, end = [whole.choices[0].message], whole.choices[0]
    calls = {}
    for call in (call for part in parts for call in part.tool_calls or ()):
        known = calls.setdefault(call.index if stream else call.id, {"name": "", "arguments": ""})
        for key in known:
            known[key] += getattr(call.function, key) or ""
    thought, text = (
        "".join(getattr(part, key, None) or "" for part in parts)
        for key in ("reasoning_content", "content")
    )
    return thought, text, list(calls.values()), end.finish_reason, whole.usage


def ten_turns(server, stream):
    direct = DefaultHttpxClient(trust_env=False)
    client = OpenAI(base_url=server.url + "/v1", api_key="none", http_client=direct)
    questions = iter(["Add twice 3", "Greet Lima", "What is the weather in Oslo"] * 4)
    messages, replies, calls = [], [], []
    for turn in range(10):
        results = [
            {"role": "tool", "tool_call_id": one["id"], "content": "It gave 4"} for one in calls
        ]
        messages += results or [{"role": "user", "content": next(questions)}]
        replies.append(reply(client, messages, stream))
        _, text, functions, *_ = replies[-1]
        calls = [
            {"id": f"{turn}.{place}", "type": "function", "function": function}
            for place, function in enumerate(functions)
        ]
        messages.append({"role": "assistant", "content": text, "tool_calls": calls or None})
    return replies


@pytest.mark.parametrize("stream", [False, True])
def test_ten_turns_with_tools_through_the_openai_client(stream, ours, plain):
    replies = ten_turns(ours, stream)
    assert replies == ten_turns(plain, stream)
    thought, text, calls, reason, _ = replies[0]
    assert thought.endswith("and then 8.")
    assert (text.strip(), reason) == ("I will call add now.", "tool_calls")
    assert json.loads(calls[1]["arguments"]) == {"x": 8}
    assert sum(bool(one[2]) for one in replies) >= 3


def test_mixed_traffic(ours, plain, tokenizer):
    seen, lines = agents.soak(ours.url, plain.url, tokenizer, random.Random(0), 48, clients=8)
    assert seen["faults"] == 0, lines
    assert seen["equal"] > 40
    assert seen["accepted drafts"] > 30
    assert {"1", "4", "8", "16"} <= {*ours.state()["lilicorr"]["steps"]}
    assert held_slots(ours.url) == 0


def test_a_native_stream_has_an_event_a_step_unless_it_asks_for_an_interval(ours, adding, widths):
    def lengths(**interval):
        text = ours.request(adding, 30, {"stream": True}, **interval).text
        events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
        return [len(event["output_ids"]) for event in events]

    with widths("16"):
        assert len(lengths()) < 25
        assert lengths(stream_interval=1) == list(range(1, 31))
        assert lengths(stream_interval=8) == [1, 9, 17, 25, 30]


def test_a_thinking_budget(strict, zygote, models, tokenizer, adding):
    ours, end = strict, tokenizer.convert_tokens_to_ids("</think>")
    with agents.serve_plain(
        zygote, models, "--enable-strict-thinking --disable-decode-cuda-graph"
    ) as plain:
        answers = []
        for budget in range(6):
            for grammar in ({}, {"regex": "I will call [a-z]+ now"}):
                extra = {"require_reasoning": True, "max_thinking_tokens": budget}
                mine, right = (one.generate(adding, 24, extra, **grammar) for one in (ours, plain))
                assert mine["output_ids"] == right["output_ids"]
                assert mine["output_ids"].index(end) == budget
                assert mine["meta_info"]["reasoning_tokens"] == budget + 1
                answers.append(mine)
    assert sum(rounds(answers)) < 0.8 * sum(len(one["output_ids"]) - 1 for one in answers)


@pytest.mark.matrix
def test_the_workers_of_several_tokenizers_have_our_patches(zygote, models, plain):
    rng = random.Random(0)
    patient = {"SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": 300}  # A worker imports SGLang anew.
    with agents.serve_ours(zygote, models, "--tokenizer-worker-num 2", env=patient) as ours:
        for route in chats.ROUTES:
            body = chats.body_for(route, question(rng), 70, stream=True)
            assert chats.ask(ours.url, route, body) == chats.ask(plain.url, route, body)
        assert "top_k must be" in ours.request([5], 2, top_k=2**31).text
