"""Only this version needs this patch of a LILICORR scheduler."""

from sglang.srt.runtime_context import get_spec

from sglang_lilicorr.host.patching import Original, patch


@patch(
    "mem_cache.allocation_sizing.get_decode_ahead",
    remove_when="An algorithm can state the slots that a step takes.",
)
def _slots_for_two_steps(_original: Original) -> int:
    """SGLang would reserve EAGLE's steps x top-k, where a step takes only the width."""
    # Like SGLang, this reserves two steps, since overlap scheduling commits a step late.
    return 2 * get_spec().speculative_num_draft_tokens
