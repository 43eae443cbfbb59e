"""A response's acceptance rate counts the drafts that were really proposed for its request."""

from sglang.srt.managers.io_struct import BatchStrOutput
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from sglang_lilicorr.host.patching import Original, patch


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
    """SGLang assumes that every step had the largest width. `output.metrics` sends the count."""
    original(manager, meta_info, output, row)
    if "spec_num_proposed_drafts" in meta_info:
        proposed = output.spec_num_block_accept_tokens[row]
        meta_info["spec_num_proposed_drafts"] = proposed
        meta_info["spec_accept_rate"] = output.spec_num_correct_drafts[row] / max(proposed, 1)
