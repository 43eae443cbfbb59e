"""This is the tokenizer manager's half of swapping the drafter of a running server.

A drafter is sent to /update_weights_from_disk. `speculative.swap` is the scheduler's half.
"""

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

# The scheduler's half answers with these words too. This half recognises `BUSY`, and tries again.
BUSY = "The new one needs other KV than the running requests have. Let them end, or retract them."
REFUSED = "Nothing was changed, and the old drafter goes on."
_TRIES_WHEN_IDLE = 20
Outcome = tuple[bool, str, object]
"""Whether the update succeeded, its message, and SGLang's count of paused requests."""


@patch(
    "managers.tokenizer_manager.TokenizerManager.update_weights_from_disk",
    remove_when="SGLang can update a drafter alone.",
)
async def _swap_while_serving(
    original: Original,
    manager: TokenizerManager,
    update: UpdateWeightFromDiskReqInput,
    request: Request | None = None,
) -> Outcome:
    """SGLang would hold back all requests, and then name the served model after the drafter."""
    has_drafter = get_spec().speculative_algorithm is not None
    # A swap does not take SGLang's lock, but the manager can wait for only one update at a time.
    update_lock = vars(manager).setdefault("lilicorr_update_lock", asyncio.Lock())
    async with update_lock:
        try:
            is_swap = has_drafter and await asyncio.to_thread(is_drafter, update.model_path)
            if is_swap:
                update.model_path = str(await asyncio.to_thread(locate, update.model_path))
        except (LiLiCorrError, OSError, ValueError) as error:
            return False, f"{REFUSED} {error}", 0
        if not is_swap:  # The scheduler checks that these are the target's weights.
            return await original(manager, update, request)
        manager.auto_create_handle_loop()
        if update.abort_all_requests:
            manager.abort_request(abort_all=True)
        outcome = await _send(manager, update)
        return await _send_when_idle(manager, update) if _is_busy(outcome) else outcome


def _is_busy(outcome: Outcome) -> bool:
    message = outcome[1]
    return BUSY in message


async def _send_when_idle(
    manager: TokenizerManager, update: UpdateWeightFromDiskReqInput
) -> Outcome:
    """Hold back new requests and wait for the running ones, unless the server is paused."""
    async with nullcontext() if manager.is_pause else manager.model_update_lock.writer_lock:
        for _ in range(_TRIES_WHEN_IDLE):  # The scheduler may still be reading its last step.
            outcome = await _send(manager, update)
            if not _is_busy(outcome):
                break
            await asyncio.sleep(0.1)
    return outcome


async def _send(manager: TokenizerManager, update: UpdateWeightFromDiskReqInput) -> Outcome:
    """Send the update to the scheduler, and undo SGLang's renaming of the served model."""
    names = manager.served_model_name, manager.model_path
    update.load_format = manager.config_value("load_format")
    outcome: Outcome = await manager._wait_for_model_update_from_disk(update)
    manager.served_model_name, manager.model_path = names
    return outcome
