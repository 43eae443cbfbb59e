"""A drafter that is sent to /update_weights_from_disk takes the served one's place."""

import logging
from dataclasses import asdict
from pathlib import Path

import torch
from sglang.srt.managers.io_struct import (
    UpdateWeightFromDiskReqInput,
    UpdateWeightFromDiskReqOutput,
)
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_spec

from sglang_lilicorr.checkpoint.inventory import is_drafter
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.frontend.swap import BUSY, REFUSED
from sglang_lilicorr.host.launch import staging
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.scheduler.ranks import Ranks
from sglang_lilicorr.host.speculative.draft_runner import DraftRunner

logger = logging.getLogger(__name__)


@patch(
    "managers.scheduler_components.weight_updater."
    "SchedulerWeightUpdaterManager.update_weights_from_disk",
    remove_when="SGLang can update a drafter alone.",
)
def _swap_drafters(
    original: Original,
    updater: SchedulerWeightUpdaterManager,
    order: UpdateWeightFromDiskReqInput,
) -> UpdateWeightFromDiskReqOutput:
    """SGLang would load a drafter's folder into the target."""
    draft = updater.draft_worker.draft
    loaded = fault = None
    try:
        if is_drafter(order.model_path):
            loaded = _checked(draft, order.model_path)
            keeps_kv = loaded.kv_fingerprint == draft.model.kv_fingerprint
            _check_moment(updater, order, keeps_kv)
    except Exception as error:  # No file may end the server.
        fault = str(error) or repr(error)
    # Every rank gets here between the same two steps, and all swap or none does.
    ranks = Ranks()
    if len(set(ranks.gather(loaded and loaded.fingerprint))) > 1:
        fault = fault or f"The ranks do not see the same drafter in {order.model_path}."
    if fault := next(filter(None, ranks.gather(fault)), None):
        return UpdateWeightFromDiskReqOutput(success=False, message=f"{REFUSED} {fault}")
    if loaded is None:
        return original(updater, order)
    draft.swap(loaded)
    message = f"The drafter is now {loaded.path}."
    if not keeps_kv:
        updater.flush_cache(empty_cache=order.torch_empty_cache)
        message += " The prefix cache was emptied."
    logger.info("%s", message)
    return UpdateWeightFromDiskReqOutput(success=True, message=message)


def _checked(draft: DraftRunner, path: str) -> staging.Loaded:
    if draft.model.is_packed:
        raise LiLiCorrError(
            "Its weights are quantised, and cannot be replaced in place. Start the server with "
            "--speculative-draft-model-quantization unquant."
        )
    loaded = staging.load(Path(get_spec().speculative_draft_model_path), path)
    served, new = asdict(draft.model.drafter_config), asdict(loaded.fitted.config)
    if changes := [
        f"`{key}` is {new[key]}, not {served[key]}" for key in new if new[key] != served[key]
    ]:
        raise LiLiCorrError(
            f"{path} has another configuration: {'; '.join(changes)}. To serve it, start the "
            "server again with --speculative-draft-model-path."
        )
    for name, tensor in loaded.fitted.tensors.items():
        if not tensor.abs().max() <= torch.finfo(draft.dtype).max:
            raise LiLiCorrError(f"The tensor {name} is not finite. Export or train {path} again.")
    return loaded


def _check_moment(
    updater: SchedulerWeightUpdaterManager, order: UpdateWeightFromDiskReqInput, keeps_kv: bool
) -> None:
    if updater.offload_tags:
        raise LiLiCorrError("The server has released its memory. Resume it first.")
    if order.weight_version is not None:
        raise LiLiCorrError("weight_version names the target's weights. Leave it out.")
    if not (keeps_kv or order.flush_cache):
        raise LiLiCorrError("The new one needs other KV than is cached. Leave out flush_cache.")
    if not (keeps_kv or updater.is_fully_idle()):
        raise LiLiCorrError(BUSY)
