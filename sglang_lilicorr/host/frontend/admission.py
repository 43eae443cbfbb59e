"""Every patch to SGLang's tokenizer manager, through which each route sends its requests."""

import pkgutil
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import cache

from fastapi import Request
from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import BatchStrOutput, GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.runtime_context import get_exec, get_spec

from sglang_lilicorr.envs import INTERNAL_APP
from sglang_lilicorr.host import patching
from sglang_lilicorr.host.compat.installed import frontend_patches
from sglang_lilicorr.host.compat.versions import is_ours
from sglang_lilicorr.host.frontend import checks, privacy, streams, swap
from sglang_lilicorr.host.patching import Original, patch

_APP = "sglang_lilicorr.host.frontend.admission:app"


@patch(
    "managers.tokenizer_manager.TokenizerManager.generate_request",
    remove_when="SGLang refuses these values itself.",
)
async def _admit(
    original: Original,
    manager: TokenizerManager,
    obj: GenerateReqInput,
    request: Request | None = None,
) -> AsyncIterator[streams.Event]:
    """Some values would end the scheduler. A generator, as the routes expect errors on reading."""
    if isinstance(obj, GenerateReqInput):
        checks.check_fields(obj, manager.model_config)
        streams.choose_interval(manager, obj, request)
    async with aclosing(original(manager, obj, request)) as events:
        async for event in events:
            yield event


@patch(
    "managers.tokenizer_manager.TokenizerManager._init_req_state",
    remove_when="SGLang refuses these values itself.",
)
def _check_single(
    original: Original, manager: TokenizerManager, obj: GenerateReqInput, *args: Request
) -> None:
    """A list in a field of a lone prompt would end the scheduler."""
    if isinstance(obj, GenerateReqInput) and getattr(obj, "is_single", False):
        checks.check_single(obj)
    original(manager, obj, *args)


@patch(
    "managers.tokenizer_manager.TokenizerManager._validate_one_request",
    remove_when="SGLang refuses these values itself.",
)
def _check_prompt(
    original: Original,
    manager: TokenizerManager,
    obj: GenerateReqInput,
    input_ids: list[int] | None,
    **kwargs: object,
) -> None:
    """An empty prompt, or a token outside the vocabulary, would end the scheduler."""
    if isinstance(obj, GenerateReqInput):
        checks.check_prompt(obj, input_ids, manager.model_config)
    original(manager, obj, input_ids, **kwargs)


@patch(
    "managers.tokenizer_manager.TokenizerManager._calculate_spec_decoding_metrics",
    remove_when="SGLang counts the drafts that each step proposed.",
)
def _count_proposed_drafts(
    original: Original,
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


@cache
def install() -> None:
    """A process may host a plain `sglang.Engine` after one of ours."""
    patching.install(
        patching.patches_in(sys.modules[__name__], privacy, streams, swap, frontend_patches),
        only_while=lambda: is_ours(
            get_spec().speculative_algorithm, get_exec().dllm.dllm_algorithm
        ),
    )


def install_in_workers() -> None:
    """The processes of --tokenizer-worker-num load no plugin, only the app that this names."""
    if (app := envs.SGLANG_HTTP_SERVER_APP_PATH.get()) != _APP:
        INTERNAL_APP.set(app)
        envs.SGLANG_HTTP_SERVER_APP_PATH.set(_APP)


def __getattr__(name: str) -> object:
    """`app` is the one that the workers would have served, with our patches installed."""
    if name != "app":
        raise AttributeError(name)
    install()
    return pkgutil.resolve_name(INTERNAL_APP.get())
