"""This module reads the flags of a DFLASH launch line as their users mean them.

A user should be able to change only the algorithm's name, and still get a working server.
"""

import logging
from types import SimpleNamespace

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.selection import ALGORITHM, is_ours

logger = logging.getLogger(__name__)

_BY_NOISE = "drafts see the target's noise, and the distribution is exact"
_FOR_EAGLE = "it is for EAGLE"
# These flags have no effect under us, each for the reason that its warning gives.
_WITHOUT_EFFECT = {
    "speculative_use_block_verification": _BY_NOISE,
    "speculative_use_rejection_sampling": _BY_NOISE,
    "enable_linear_replayssm_spec": "a tree keeps no recurrent state for each node",
    "enable_multi_layer_eagle": _FOR_EAGLE,
    "speculative_token_map": _FOR_EAGLE,
    "speculative_draft_sink_size": _FOR_EAGLE,
    "speculative_adaptive_config": "the width follows measured step times",
}


def without_effect(server_args: ServerArgs) -> dict[str, object]:
    """Warn of each flag that has no effect, and return the values that turn those flags off.

    SGLang then sets up nothing for them. None of them changes a token.
    """
    given = {name: value for name in _WITHOUT_EFFECT if (value := getattr(server_args, name))}
    for name in given:
        flag = name.replace("_", "-")
        logger.warning("--%s has no effect under %s: %s.", flag, ALGORITHM, _WITHOUT_EFFECT[name])
    neutral = {name: False if value is True else None for name, value in given.items()}
    # Our width policy takes the place of SGLang's adaptive one.
    return neutral | {"speculative_adaptive": False}


def asked_depth(server_args: ServerArgs, drafter: DrafterConfig) -> int | None:
    """Return how many slots the flags ask to draft, or None if they leave that to us."""
    depth = server_args.speculative_num_steps
    block = server_args.speculative_dflash_block_size
    if block is None:
        is_chain = server_args.speculative_eagle_topk == 1
        width = server_args.speculative_num_draft_tokens
        # On a DFLASH launch line, one step means one whole block, and not one slot.
        return None if depth == 1 and is_chain and width else depth
    if block < 2 or depth not in (None, 1, block - 1):
        raise LiLiCorrError(
            f"--speculative-dflash-block-size is {block}, but a block is the root and at least "
            "one slot. Give 2 or more, and leave out --speculative-num-steps."
        )
    return min(block - 1, drafter.num_slots)


@patch(
    "arg_groups.lora_hook.check_lora_speculative_compatibility",
    remove_when="SGLang asks the algorithm, not its name.",
)
def _take_adapters_as_dflash(original: Original, server_args: ServerArgs) -> None:
    """SGLang allows LoRA by the algorithm's name. Its other conditions hold for us too."""
    args = resolving_view(server_args)
    if is_ours(args.speculative_algorithm, None):
        fields = {name: getattr(args, name) for name in server_args.__struct_fields__}
        server_args = SimpleNamespace(**fields | {"speculative_algorithm": "DFLASH"})
    original(server_args)
