"""Weight updates are the target's. SGLang would report success for a drafter, and load nothing."""

from pathlib import Path

from sglang.srt.managers.io_struct import (
    UpdateWeightFromDiskReqInput,
    UpdateWeightFromDiskReqOutput,
)
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from transformers.utils import cached_file

from sglang_lilicorr.checkpoint.load import read_json
from sglang_lilicorr.checkpoint.parse import parse_config
from sglang_lilicorr.host.patching import Original, patch


@patch(
    "managers.scheduler_components.weight_updater."
    "SchedulerWeightUpdaterManager.update_weights_from_disk",
    remove_when="A drafter can be swapped while serving.",
)
def _refuse_drafters(
    original: Original,
    updater: SchedulerWeightUpdaterManager,
    order: UpdateWeightFromDiskReqInput,
) -> UpdateWeightFromDiskReqOutput:
    """SGLang would report success for a drafter's folder, and load nothing."""
    if not _is_drafter(order.model_path):
        return original(updater, order)
    message = (
        f"{order.model_path} is a drafter, and only the target's weights can be updated. To change "
        "the drafter, start the server again with --speculative-draft-model-path."
    )
    return UpdateWeightFromDiskReqOutput(success=False, message=message, num_paused_requests=0)


def _is_drafter(source: str) -> bool:
    """Anything else is SGLang's to load, or to refuse."""
    try:
        parse_config(read_json(Path(cached_file(source, "config.json"))), source)
    except (OSError, ValueError):
        return False
    return True
