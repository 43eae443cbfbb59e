"""Every patch to SGLang's tokenizer manager, through which each route sends its requests."""

import os
import pkgutil
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import cache

from fastapi import Request
from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import BatchStrOutput, GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.runtime_context import get_exec, get_spec

from sglang_lilicorr.host import patching
from sglang_lilicorr.host.v0_5.frontend import checks, streams
from sglang_lilicorr.host.v0_5.launch.selected import is_ours

_APP = "sglang_lilicorr.host.v0_5.frontend.patches:app"
_WRAPPED_APP = "SGLANG_LILICORR_INTERNAL_APP"


async def _admit(
    original: Callable[..., streams.Events],
    manager: TokenizerManager,
    obj: GenerateReqInput,
    request: Request | None = None,
) -> AsyncIterator[streams.Event]:
    """A generator, since the routes look for a request's errors when they first read from it."""
    if isinstance(obj, GenerateReqInput):
        checks.check_fields(obj, manager.model_config)
        streams.choose_interval(manager, obj, request)
    async with aclosing(original(manager, obj, request)) as events:
        async for event in events:
            yield event


def _check_single(
    original: Callable[..., None], manager: TokenizerManager, obj: GenerateReqInput, *args: Request
) -> None:
    if isinstance(obj, GenerateReqInput) and getattr(obj, "is_single", False):
        checks.check_single(obj)
    original(manager, obj, *args)


def _check_prompt(
    original: Callable[..., None],
    manager: TokenizerManager,
    obj: GenerateReqInput,
    input_ids: list[int] | None,
) -> None:
    if isinstance(obj, GenerateReqInput):
        checks.check_prompt(obj, input_ids, manager.model_config)
    original(manager, obj, input_ids)


def _count_proposed_drafts(
    original: Callable[..., None],
    manager: TokenizerManager,
    meta_info: dict[str, object],
    output: BatchStrOutput,
    row: int,
) -> None:
    """SGLang assumes that every step had the largest width. `output.figures` sends the count."""
    original(manager, meta_info, output, row)
    if "spec_num_proposed_drafts" in meta_info:
        proposed = output.spec_num_block_accept_tokens[row]
        meta_info["spec_num_proposed_drafts"] = proposed
        meta_info["spec_accept_rate"] = output.spec_num_correct_drafts[row] / max(proposed, 1)


_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager."
HOOKS: patching.Hooks = {
    _MANAGER + "generate_request": _admit,
    _MANAGER + "_init_req_state": _check_single,
    _MANAGER + "_validate_one_request": _check_prompt,
    _MANAGER + "_stream_one_response": streams.without_merging,
    _MANAGER + "_calculate_spec_decoding_metrics": _count_proposed_drafts,
}


def _while_selected(hook: Callable[..., object]) -> Callable[..., object]:
    """A process may host a plain `sglang.Engine` after one of ours."""

    def gated(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if is_ours(get_spec().speculative_algorithm, get_exec().dllm.dllm_algorithm):
            return hook(original, *args, **kwargs)
        return original(*args, **kwargs)

    return gated


@cache
def install() -> None:
    patching.install({target: _while_selected(hook) for target, hook in HOOKS.items()})


def install_in_workers() -> None:
    """The processes of --tokenizer-worker-num load no plugin, only the app that this names."""
    if (app := envs.SGLANG_HTTP_SERVER_APP_PATH.get()) != _APP:
        os.environ[_WRAPPED_APP] = app
        envs.SGLANG_HTTP_SERVER_APP_PATH.set(_APP)


def __getattr__(name: str) -> object:
    """`app` is the one that the workers would have served, with our patches installed."""
    if name != "app":
        raise AttributeError(name)
    install()
    return pkgutil.resolve_name(os.environ[_WRAPPED_APP])
