"""A drafter on its way through SGLang's weight update."""

import asyncio
from contextlib import nullcontext

from fastapi import Request
from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.runtime_context import get_spec

from sglang_lilicorr.checkpoint.inventory import is_drafter
from sglang_lilicorr.checkpoint.locate import locate
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.patching import Original, patch

BUSY = "The new one needs other KV than the running requests have. Let them end, or retract them."
REFUSED = "Nothing was changed, and the old drafter goes on."
_TRIES = 20
Outcome = tuple[bool, str, object]


@patch(
    "managers.tokenizer_manager.TokenizerManager.update_weights_from_disk",
    remove_when="SGLang can update a drafter alone.",
)
async def _swap_while_serving(
    original: Original,
    manager: TokenizerManager,
    order: UpdateWeightFromDiskReqInput,
    request: Request | None = None,
) -> Outcome:
    """SGLang would hold back all requests, and then name the served model after the drafter."""
    drafts = get_spec().speculative_algorithm is not None
    async with vars(manager).setdefault("lilicorr_update_lock", asyncio.Lock()):
        try:
            is_swap = drafts and await asyncio.to_thread(is_drafter, order.model_path)
            if is_swap:
                order.model_path = str(await asyncio.to_thread(locate, order.model_path))
        except (LiLiCorrError, OSError, ValueError) as error:
            return False, f"{REFUSED} {error}", 0
        if not is_swap:  # The scheduler checks that these are the target's weights.
            return await original(manager, order, request)
        manager.auto_create_handle_loop()
        if order.abort_all_requests:
            manager.abort_request(abort_all=True)
        outcome = await _send(manager, order)
        if BUSY in outcome[1]:
            async with nullcontext() if manager.is_pause else manager.model_update_lock.writer_lock:
                for _ in range(_TRIES):  # The scheduler may still be reading its last step.
                    if BUSY not in (outcome := await _send(manager, order))[1]:
                        break
                    await asyncio.sleep(0.1)
        return outcome


async def _send(manager: TokenizerManager, order: UpdateWeightFromDiskReqInput) -> Outcome:
    names = manager.served_model_name, manager.model_path
    order.load_format = manager.config_value("load_format")
    outcome: Outcome = await manager._wait_for_model_update_from_disk(order)
    manager.served_model_name, manager.model_path = names
    return outcome
