"""Any split of an answer into runs gives each route's events of one token at a time.

SGLang's own streamer, detokenizer, tokenizer manager and routes run in this process. The test takes
the model's place. `response_template` is left out: it has no format but a checkpoint's own.
"""
# ruff: noqa: RUF001

import asyncio
import json
import random
import re
from functools import partialmethod
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
from sglang.srt import runtime_context
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
from sglang.srt.entrypoints.openai import protocol
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.managers.detokenizer_manager import DetokenizerManager
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import PortArgs, prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from starlette.requests import Request

from harness.oracles import formats
from harness.servers.versions import BEFORE_1_0
from harness.soak import chats
from sglang_lilicorr.host.frontend import admission as frontend
from sglang_lilicorr.host.frontend import streams as frontend_streams
from sglang_lilicorr.host.output import runs, streams
from sglang_lilicorr.host.patching import patches_in

NEED_THEIR_TOKENIZER = {"response_template", "ergo"}
TOOL_PARSERS = sorted({*FunctionCallParser.ToolCallParserEnum} - NEED_THEIR_TOKENIZER)
REASONING_PARSERS = sorted({*ReasoningParser.DetectorMap} - NEED_THEIR_TOKENIZER)
MARK = r"<\|[^|<>]+\|>|</?(?!｜DSML)[\w｜▁|:]+>|\[/?[A-Z_]+\]|◁/?think▷|｜DSML｜"
# Its parsers bring their own chat template.
DEEPSEEK = (
    "<｜begin▁of▁sentence｜><｜end▁of▁sentence｜><｜User｜><｜Assistant｜><｜System｜>｜DSML｜"
)
STREAMER = (
    {"disaggregation_mode": DisaggregationMode.NULL}
    if BEFORE_1_0
    else {"skip_tokenizer_init": False}
)
ROUTES = [chats.CHAT, *(pytest.param(one, marks=pytest.mark.matrix) for one in chats.ROUTES[1:])]


class Pipeline:
    """From a route's request to its events, for an answer that the test dictates."""

    def __init__(self, server_args):
        ports = PortArgs.init_new(server_args)
        self.manager = TokenizerManager(server_args, ports)
        self.detokenizer = DetokenizerManager(server_args, ports)
        self.tokenizer = self.detokenizer.tokenizer = self.manager.tokenizer
        texts = [*formats.CALLS.values(), *map(formats.reasoned, REASONING_PARSERS), DEEPSEEK]
        self.tokenizer.add_tokens(sorted({*re.findall(MARK, " ".join(texts))}))
        model, size = self.manager.model_config, len(self.tokenizer)
        model.vocab_size = model.token_id_vocab_size = self.detokenizer.vocab_size = size
        self.manager.max_req_input_len = self.manager.max_req_len = 4096  # As a scheduler says.
        self.manager.event_loop = "No socket is read."
        self.templates = TemplateManager()
        self.templates.initialize_templates(self.manager, server_args.model_path)

    def events(self, route, body, text, run_lengths, tools="qwen", reasoning=None):
        """Without `run_lengths`, the route reads each token before the next one comes."""
        tokens = [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]
        with runtime_context.get_serving().override(
            tool_call_parser=tools, reasoning_parser=reasoning
        ):
            return asyncio.run(self._events(route, body, tokens, run_lengths))

    async def _events(self, route, body, tokens, run_lengths):
        inbox = asyncio.Queue()
        self.manager._dispatch_to_scheduler = lambda x: asyncio.ensure_future(inbox.put(x))

        async def read():
            response = await self._call(route, body)
            return "".join([chunk async for chunk in response.body_iterator])

        events, _ = await asyncio.gather(read(), self._answer(inbox, tokens, run_lengths))
        lines = re.findall(r"^data: (\{.*)$", events, re.MULTILINE)
        return [json.loads(line, object_hook=chats.lasting) for line in lines]

    def _call(self, route, body):
        parts = self.manager, self.templates
        scope = {"type": "http", "method": "POST", "path": route, "headers": []}
        raw = Request(scope, asyncio.Queue().get)
        raw._json = body  # As after FastAPI has parsed it.
        if route == chats.RESPONSES:
            request = protocol.ResponsesRequest(**body)
            return _streaming(OpenAIServingResponses(*parts).create_responses(request, raw))
        if route == chats.MESSAGES:
            serving = AnthropicServing(OpenAIServingChat(*parts))
            return serving.handle_messages(AnthropicMessagesRequest(**body), raw)
        if route == chats.CHAT:
            request = protocol.ChatCompletionRequest(**body)
            return OpenAIServingChat(*parts).handle_request(request, raw)
        request = protocol.CompletionRequest(**body)
        return OpenAIServingCompletion(*parts).handle_request(request, raw)

    async def _answer(self, inbox, tokens, run_lengths):
        order, sent = await inbox.get(), []
        req = Req(order.rid, "", order.input_ids, order.sampling_params, stream=True)
        req.tokenizer = self.tokenizer
        streamer = SchedulerOutputStreamer(
            send_to_detokenizer=SimpleNamespace(send_output=sent.append),
            tree_cache=None,
            server_args=self.manager.server_args,
            is_generation=True,
            spec_algorithm=SpeculativeAlgorithm.NONE,
            enable_hicache_storage=lambda: False,
            **STREAMER,
        )
        state = self.manager.rid_to_state[req.rid]
        while not req.finished():
            length = run_lengths() if run_lengths else 1
            run = runs.cut(req, tokens[len(req.output_ids) :][:length])
            req.output_ids.extend(run)
            req.update_reasoning_tokens(run, [tokens[11]])
            req.update_finish_state()
            streamer.stream_output([req], False)
            if run_lengths and length == 2 and not req.finished():  # As after a retraction.
                streamer.stream_output([req], False)
            while sent:
                output = self.detokenizer.handle_batch_token_id_out(sent.pop(0))
                await self.manager._handle_batch_output(output)
            await asyncio.sleep(0)
            while not run_lengths and state.out_list:
                await asyncio.sleep(0)


async def _streaming(events):
    return SimpleNamespace(body_iterator=await events)


@pytest.fixture(scope="module")
def pipeline(smollm):
    load_plugins()
    server_args = prepare_server_args(["--model-path", smollm, "--served-model-name", chats.MODEL])
    server_args.resolve_once()
    before = runtime_context.snapshot_context()
    runtime_context.publish(server_args, role="tokenizer")
    with runtime_context.get_parallel().override(dp_rank=None, attn_tp_rank=0):
        yield Pipeline(server_args)
    runtime_context.restore_context(before)


def patch(monkeypatch):
    for one in patches_in(streams, frontend, frontend_streams):
        (target,), hook = one.targets, one.hook
        owner, name = target.rsplit(".", 1)
        method = partialmethod(_around, hook, resolve_name(target))
        monkeypatch.setattr(resolve_name(owner), name, method)


def _around(self, hook, original, *args, **kwargs):
    return hook(original, self, *args, **kwargs)


def one_at_a_time_and_in_runs(pipeline, monkeypatch, route, text, more=None, **parsers):
    """Stock's events for single tokens, once ours for any runs have been found equal to them."""
    body = chats.body_for(route, "Add twice", 300, stream=True) | (more or {})
    expected, rng = pipeline.events(route, body, text, None, **parsers), random.Random(text)
    patch(monkeypatch)
    for longest in (3, 16, 300):
        lengths = lambda: rng.randint(1, longest)  # noqa: B023, E731
        assert pipeline.events(route, body, text, lengths, **parsers) == expected
    return expected


def said(events):
    """Of a chat: its reasoning, its text, and each call's name and arguments."""
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    calls = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls") or ()):
        parts = [call["function"].get(key) or "" for key in ("name", "arguments")]
        calls[call["index"]] = calls.get(call["index"], "") + "".join(parts).replace(" ", "")
    texts = ("".join(d.get(key) or "" for d in deltas) for key in ("reasoning_content", "content"))
    return (*texts, list(calls.values()))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("parser", TOOL_PARSERS)
def test_tool_calls(parser, route, pipeline, monkeypatch):
    text = formats.CALLS[parser]
    events = one_at_a_time_and_in_runs(pipeline, monkeypatch, route, text, tools=parser)
    if route == chats.CHAT:
        assert said(events)[2][0].startswith('add{"x":17}')


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("parser", REASONING_PARSERS)
def test_reasoning(parser, route, pipeline, monkeypatch):
    text = formats.reasoned(parser)
    events = one_at_a_time_and_in_runs(pipeline, monkeypatch, route, text, reasoning=parser)
    if route == chats.CHAT:
        assert formats.THOUGHT in said(events)[parser == "minimax-append-think"]


@pytest.mark.parametrize("route", chats.ROUTES)
@pytest.mark.parametrize("stop", ["look 🙂 forever", "28", "好.</think>"])
def test_each_route_with_a_stop_string(stop, route, pipeline, monkeypatch):
    more = {"stop_sequences" if route == chats.MESSAGES else "stop": [stop]}
    text = formats.reasoned("qwen3")
    events = one_at_a_time_and_in_runs(pipeline, monkeypatch, route, text, more, reasoning="qwen3")
    assert len(events) > 6


@pytest.mark.parametrize("flags", [{"stream_interval": 5}, {"incremental_streaming_output": True}])
def test_the_servers_streaming_flags(flags, pipeline, monkeypatch):
    incremental = "incremental_streaming_output" in flags
    monkeypatch.setattr(pipeline.manager, "incremental_streaming_output", incremental)
    with runtime_context.get_serving().override(**flags):
        events = one_at_a_time_and_in_runs(pipeline, monkeypatch, chats.CHAT, formats.SAID * 3)
    assert said(events)[1] == formats.SAID * 3


@pytest.mark.parametrize("thought", ["", "Two calls.</think>"])
def test_runs_lose_text_and_arguments_without_our_patches(thought, pipeline, monkeypatch):
    body = chats.body_for(chats.CHAT, "Add twice", 300, stream=True)
    order = chats.CHAT, body, thought + formats.CALLS["qwen"], lambda: 16
    parser = "deepseek-r1" if thought else None
    right = thought[:10], formats.SAID, ['add{"x":17}', 'add{"x":28}']
    assert said(pipeline.events(*order, reasoning=parser)) != right
    patch(monkeypatch)
    assert said(pipeline.events(*order, reasoning=parser)) == right
